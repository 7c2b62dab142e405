"""Robust loss functions of a residual, with SciPy's names and definitions."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from symjac.errors import InputError
from symjac.optimize.validation import Array, validate_number

_Terms = tuple[Array, Array, Array]


def _evaluate_huber(z: Array) -> _Terms:
    is_quadratic, root = z <= 1, np.sqrt(np.maximum(z, 1))
    return np.where(is_quadratic, z, 2 * root - 1), 1 / root, is_quadratic.astype(np.float64)


def _evaluate_soft_l1(z: Array) -> _Terms:
    root = np.sqrt(1 + z)
    return 2 * z / (root + 1), 1 / root, root**-3


def _evaluate_cauchy(z: Array) -> _Terms:
    weight = 1 / (1 + z)
    return np.log1p(z), weight, (1 - z) * weight**2


def _evaluate_arctan(z: Array) -> _Terms:
    weight = 1 / (1 + z * z)
    return np.arctan(z), weight, (4 * weight - 3) * weight


# Each maps z = (r / f_scale)² to ρ(z), the weight ρ′(z), and the second derivative with respect to
# r, which is ρ′ + 2zρ″.
_ROBUST_LOSSES: dict[str, Callable[[Array], _Terms]] = {
    "huber": _evaluate_huber,
    "soft_l1": _evaluate_soft_l1,
    "cauchy": _evaluate_cauchy,
    "arctan": _evaluate_arctan,
}


@dataclass(slots=True)
class LossTerms:
    """Half the summed loss, and its derivatives with respect to each residual.

    `weights` is `derivatives` / residuals. It and `second_derivatives` are None for the linear
    loss, where both are 1.
    """

    value: float
    derivatives: Array
    weights: Array | None = None
    second_derivatives: Array | None = None


def compute_robust_rss(
    squared_derivative_sum: float, second_derivative_sum: float, count: int
) -> float:
    """Return Huber's robust counterpart of the residual sum of squares.

    The arguments are Σψ² and Σψ′ over `count` residuals, where ψ is the loss's derivative.
    """
    if second_derivative_sum == count:
        return squared_derivative_sum
    return (
        squared_derivative_sum / (second_derivative_sum / count) ** 2
        if second_derivative_sum > 0
        else np.nan
    )


class Loss:
    """A named loss function, which is quadratic for residuals much smaller than `scale`."""

    def __init__(self, name: str, scale: float) -> None:
        if name not in ("linear", *_ROBUST_LOSSES):
            raise InputError(
                f"loss must be one of linear, {', '.join(_ROBUST_LOSSES)}; not {name!r}"
            )
        self.name = name
        self.scale = validate_number("f_scale", scale, above=0)

    def __call__(self, residuals: Array) -> LossTerms:
        if self.name == "linear":
            return LossTerms(0.5 * float(residuals.dot(residuals)), residuals)
        losses, weights, second_derivatives = _ROBUST_LOSSES[self.name](
            (residuals / self.scale) ** 2
        )
        return LossTerms(
            0.5 * self.scale**2 * float(losses.sum()),
            weights * residuals,
            weights,
            second_derivatives,
        )
