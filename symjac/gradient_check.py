"""Compares derivatives with Richardson-extrapolated central differences."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from symjac.errors import InputError, InputTypeError, SymjacError
from symjac.frontend.signature import get_input_name
from symjac.function import Function
from symjac.pickling import register_reducer
from symjac.runtime.arguments import CallArguments
from symjac.runtime.array_conversion import Array
from symjac.runtime.compiled import Compiled

_EPSILON = float(np.finfo(float).eps)
# Not a power of two, so that steps do not line up with a function's period or its rounding.
_STEP_RATIO = 2.3
_EXTRAPOLATION_COUNT = 3


class GradientMismatchError(SymjacError, AssertionError):
    """A derivative disagrees with the function's values."""


@register_reducer
@dataclass(frozen=True, eq=False)
class GradientCheck:
    """Both Jacobians, and the estimated error of each numerical entry."""

    exact: Array
    numerical: Array
    uncertainty: Array


def check_gradient(
    f: Function | Compiled, point: Any, /, *, rtol: float = 1e-7, **parameters: Any
) -> GradientCheck:
    """Raise `GradientMismatchError` unless f's Jacobian at one point matches its values nearby.

    An entry may differ by `rtol` of its size plus ten times the uncertainty of the numerical
    derivative. Steps of every scale are tried, at about 100 evaluations for each variable.
    """
    if not isinstance(f, Function | Compiled):
        raise InputTypeError(f"expected a Function or a Compiled, not {type(f).__name__}")
    if not rtol >= 0:
        raise InputError(f"rtol must be at least 0, not {rtol}")
    compiled = f.bind(**parameters)
    x, unflatten_point = _flatten_point(compiled, point)
    value, exact = (np.asarray(part) for part in compiled.value_and_jacobian(unflatten_point(x)))
    if not np.isfinite(value).all():
        raise InputError(f"{f.name} is not finite at this point; check it at another")

    def evaluate_outputs(flat_point: Array) -> Array:
        return np.ravel(compiled(unflatten_point(flat_point)))

    columns = [_estimate_derivative(evaluate_outputs, x, k) for k in range(x.size)]
    numerical, uncertainty = (
        np.stack(parts, axis=-1).reshape(exact.shape) for parts in zip(*columns, strict=True)
    )
    if not np.isfinite(uncertainty).all():
        raise InputError(f"{f.name} is not finite on both sides of this point; check it at another")
    is_mismatch = ~(abs(exact - numerical) <= rtol * abs(numerical) + 10 * uncertainty)
    if is_mismatch.any():
        index = tuple(np.argwhere(is_mismatch)[0].tolist())
        column = int(np.flatnonzero(is_mismatch)[0]) % x.size
        variable_name = (
            get_input_name(f.variables[column]) if len(f.variables) == x.size else f"input {column}"
        )
        raise GradientMismatchError(
            f"{is_mismatch.sum()} of {is_mismatch.size} derivatives of {f.name} disagree with its "
            f"values: entry {list(index)}, by {variable_name}, is {exact[index]:.12g}, but "
            f"differences give {numerical[index]:.12g} ± {uncertainty[index]:.1g}; check each "
            "user-defined fdiff, and that the point is not at a kink or a jump"
        )
    return GradientCheck(exact, numerical, uncertainty)


def _flatten_point(compiled: Compiled, point: Any) -> tuple[Array, Callable[[Array], Any]]:
    """Return the point as a vector in the Jacobian's order, and the inverse conversion."""
    call = CallArguments(
        compiled.kernel_cache,
        compiled.values,
        point,
        split_point=True,
        indexes=compiled.indexes,
        shuffles=compiled.shuffles,
    )
    if any(k < call.leading_count for k in call.batch.batch_shapes):
        raise InputError("check_gradient takes one point, not a batch")
    blocks = call.arrays[: call.leading_count]
    ends = np.cumsum([block.size for block in blocks])[:-1]

    def unflatten_point(x: Array) -> Any:
        parts = zip(np.split(x, ends), blocks, strict=True)
        arrays = [part.reshape(block.shape) for part, block in parts]
        return dict(zip(compiled.variables, arrays, strict=True)) if call.keys else arrays[0]

    return np.concatenate([block.ravel() for block in blocks]), unflatten_point


def _estimate_derivative(
    evaluate: Callable[[Array], Array], x: Array, k: int
) -> tuple[Array, Array]:
    """Return the derivative of each output with respect to `x[k]`, and its estimated error."""
    max_step, min_step = 0.3 * max(abs(x[k]), 1.0), 4 * _EPSILON * (abs(x[k]) or 1e-15)
    step_count = int((np.log(max_step) - np.log(max(min_step, 1e-300))) / np.log(_STEP_RATIO))
    steps = max_step * _STEP_RATIO ** -np.arange(step_count, dtype=float)
    endpoints = x[k] + np.array([steps, -steps])
    is_perturbed = np.arange(x.size) == k
    forward, backward = (
        np.array([evaluate(np.where(is_perturbed, coordinate, x)) for coordinate in row])
        for row in endpoints
    )
    widths = (endpoints[0] - endpoints[1])[:, None]
    with np.errstate(all="ignore"):
        estimates = (forward - backward) / widths
        # The rounding error of the values, and of the function's first operation on x[k].
        rounding_error = _EPSILON * (abs(forward) + abs(backward) + abs(x[k] * estimates)) / widths
        for order in range(1, _EXTRAPOLATION_COUNT + 1):
            ratio = (widths[:-order] / widths[order:]) ** 2
            estimates = estimates[1:] + (estimates[1:] - estimates[:-1]) / (ratio - 1)
        differences = abs(np.diff(estimates, axis=0))
        errors = (
            np.maximum(differences[1:], differences[:-1])
            + rounding_error[_EXTRAPOLATION_COUNT + 1 : -1]
        )
        errors[np.isnan(errors)] = np.inf
        estimates = estimates[1:-1]
        step_indices = _select_steps(np.nan_to_num(errors / abs(estimates), nan=np.inf), errors)
    outputs = np.arange(estimates.shape[1])
    return estimates[step_indices, outputs], errors[step_indices, outputs]


def _select_steps(relative_errors: Array, absolute_errors: Array) -> Any:
    """Return the index of the most reliable step for each output.

    The error estimates have shape (steps, outputs), with the longest step first.
    """
    # Long steps can agree with each other and yet step over a narrow feature, so the shortest
    # step that has converged is used. A derivative of zero converges only in absolute terms.
    min_error = relative_errors.min(axis=0)
    converged = relative_errors <= np.maximum(min_error, 1e-9)
    shortest = len(relative_errors) - 1 - converged[::-1].argmax(axis=0)
    return np.where(min_error < 1e-2, shortest, absolute_errors.argmin(axis=0))
