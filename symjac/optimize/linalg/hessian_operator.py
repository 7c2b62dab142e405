"""The Hessian H at one point as a linear operator, and the steps of its quadratic model.

The solvers work in variables scaled by `scale`, so they are invariant to the variables' units.
`noise` is the rounding error of each gradient component: along a direction of zero curvature, a
directional derivative below it is treated as zero.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from symjac.optimize.validation import Array, Mask, all_nonzero, inf_norm

_PROBE_COUNT = 6
_ROUGH_RTOL, _MAX_ROUGH_ITERATIONS = 1e-2, 20
# An iterative solve to this residual leaves less than that fraction of a vector in the range of H.
_PROJECTION_RTOL, _MIN_NULL_FRACTION = 1e-9, 1e-4
# An eigenvalue counts as negative below this fraction of the largest one.
NEGATIVE_EIGENVALUE_RTOL = 1e-7


class TrustRegionStep(NamedTuple):
    """A displacement, the decrease that the model predicts, and whether the radius truncated it."""

    displacement: Array
    predicted_decrease: float
    is_truncated: bool


class _CgResult(NamedTuple):
    step: TrustRegionStep
    has_converged: bool
    #: The direction of negative curvature that ended the iteration, if there was no radius.
    negative_direction: Array | None = None


class HessianOperator(ABC):
    """A symmetric n×n matrix H, in any representation."""

    @property
    @abstractmethod
    def scale(self) -> Array:
        """The square roots of |H|'s diagonal, or an estimate of them."""

    @abstractmethod
    def matvec(self, v: Array) -> Array:
        """Return Hv."""

    @abstractmethod
    def abs_matvec(self, magnitudes: Array) -> Array:
        """Return |H| @ `magnitudes`: a bound on the gradient's change over a step of that size."""

    @abstractmethod
    def restrict_to(self, free: Mask) -> HessianOperator:
        """Return the submatrix with the rows and columns of the `free` variables."""

    def estimate_gradient_noise(self, value: float, magnitudes: Array, precision: float) -> Array:
        """Return the rounding error of each gradient component.

        `value` is f, `magnitudes` are those of the variables, and `precision` is the relative
        precision of the variables and of f's terms.
        """
        return precision * (self.abs_matvec(magnitudes) + math.sqrt(abs(value)) * self.scale)

    @abstractmethod
    def solve_trust_region(
        self, gradient: Array, noise: Array, scale: Array, radius: float, rtol: float
    ) -> TrustRegionStep:
        """Return a step p that decreases gᵀp + ½pᵀHp, with ‖scale·p‖ at most about `radius`.

        Iterative solvers stop at the relative residual `rtol`.
        """

    @abstractmethod
    def compute_newton_step(self, gradient: Array, noise: Array) -> Array | None:
        """Return the step to the model's stationary point, or None if it has none."""

    @abstractmethod
    def compute_range_space_step(self, gradient: Array, rtol: float) -> Array:
        """Return the Newton step without its component in H's numerical null space.

        Iterative solvers stop at the relative residual `rtol`.
        """

    @abstractmethod
    def find_negative_curvature(self) -> Array | None:
        """Return a direction v with vᵀHv < 0, or None if there is none beyond rounding error."""

    def project_onto_null_space(self, v: Array, is_strict: bool) -> Array:
        """Return the part of `v` in H's numerical null space; exactly 0 if that is empty.

        Unless `is_strict`, the space includes curvatures that a sum with the largest would lose.
        """
        scale = replace_zero_scales(self.scale)
        remainder: Array = v + self.compute_range_space_step(self.matvec(v), _PROJECTION_RTOL)
        is_significant = inf_norm(remainder * scale) > _MIN_NULL_FRACTION * inf_norm(v * scale)
        return remainder if is_significant else np.zeros(v.size)


class MatrixFreeHessian(HessianOperator):
    """H given only by matrix-vector products, solved by conjugate gradients in O(n) memory."""

    def __init__(self, apply_matrix: Callable[[Array], Array], size: int) -> None:
        self.apply_matrix = apply_matrix
        self.size = size
        self.max_iterations = min(2 * size + 20, 2000)

    @functools.cached_property
    def scale(self) -> Array:
        # Two rounds of equilibration, with row norms estimated from random sign vectors.
        scale = np.ones(self.size)
        for signs in np.sign(get_probe_vectors(self.size)).reshape(2, -1, self.size):
            scale = np.sqrt(
                scale * self._compute_max_abs_product(signs / replace_zero_scales(scale))
            )
        # Snap to the median: the estimate's variance would degrade an already well-scaled matrix.
        median_scale = float(np.median(scale))
        return np.where(
            (scale > median_scale / 2) & (scale < median_scale * 2), median_scale, scale
        )

    def matvec(self, v: Array) -> Array:
        return zero_nonfinite(self.apply_matrix(v))

    def abs_matvec(self, magnitudes: Array) -> Array:
        return self._compute_max_abs_product(
            magnitudes * get_probe_vectors(self.size)[: _PROBE_COUNT // 2]
        )

    def restrict_to(self, free: Mask) -> HessianOperator:
        size = int(np.count_nonzero(free))
        return MatrixFreeHessian(restrict_product(self.apply_matrix, free), size)

    def solve_trust_region(
        self, gradient: Array, noise: Array, scale: Array, radius: float, rtol: float
    ) -> TrustRegionStep:
        return self._run_truncated_cg(gradient, scale, radius, rtol, None).step

    def compute_newton_step(self, gradient: Array, noise: Array) -> Array | None:
        result = self._run_cg(gradient, 0.0, noise)
        return result.step.displacement if result.has_converged else None

    def compute_range_space_step(self, gradient: Array, rtol: float) -> Array:
        return self._run_cg(gradient, rtol).step.displacement

    def find_negative_curvature(self) -> Array | None:
        return self._search_negative_curvature().negative_direction

    def _search_negative_curvature(self) -> _CgResult:
        # On a random right-hand side, the iteration meets any negative curvature before it
        # converges. The shift makes a singular matrix definite.
        scale = replace_zero_scales(self.scale)
        shifts = NEGATIVE_EIGENVALUE_RTOL * scale**2
        shifted = MatrixFreeHessian(lambda v: self.matvec(v) + shifts * v, self.size)
        shifted.max_iterations = self.max_iterations
        probe = get_probe_vectors(self.size)[0] * scale
        return shifted._run_truncated_cg(probe, scale, math.inf, 1e-3 / math.sqrt(self.size), None)

    def _run_cg(self, gradient: Array, rtol: float, noise: Array | None = None) -> _CgResult:
        scale = replace_zero_scales(self.scale)
        return self._run_truncated_cg(gradient, scale, math.inf, rtol, noise)

    def _compute_max_abs_product(self, vectors: Array) -> Array:
        return functools.reduce(np.maximum, (np.abs(self.matvec(v)) for v in vectors))

    def _run_truncated_cg(
        self, gradient: Array, scale: Array, radius: float, rtol: float, noise: Array | None
    ) -> _CgResult:
        """Run Steihaug's truncated conjugate gradients.

        The tolerance is `noise` for each residual component, or `rtol` if `noise` is None.
        """
        inverse_scale = 1 / scale
        step, residual = np.zeros(self.size), gradient * -inverse_scale
        direction, decrease = residual.copy(), 0.0
        norm_squared = float(residual.dot(residual))
        target_norm_squared, negative_direction = rtol**2 * norm_squared, None
        # A rough solve without a radius is one of many in some search, so it is kept short.
        is_rough = radius == math.inf and rtol >= _ROUGH_RTOL
        for iteration in range(_MAX_ROUGH_ITERATIONS if is_rough else self.max_iterations):
            if noise is None:
                has_converged = norm_squared <= target_norm_squared
            else:
                # Always take one step, even below `noise`: only its length reveals a plateau.
                tolerance = noise if iteration else 0.0
                has_converged = bool((np.abs(residual * scale) <= tolerance).all())
            if has_converged:
                return _CgResult(TrustRegionStep(step * inverse_scale, decrease, False), True)
            product = self.matvec(direction * inverse_scale) * inverse_scale
            curvature = float(direction.dot(product))
            max_step = _compute_step_to_boundary(step, direction, radius)
            if not norm_squared < curvature * max_step:
                if max_step == math.inf:
                    negative_direction = direction * inverse_scale if curvature < 0 else None
                    break
                decrease += max_step * (norm_squared - 0.5 * max_step * curvature)
                displacement = (step + max_step * direction) * inverse_scale
                return _CgResult(TrustRegionStep(displacement, decrease, True), True)
            step += norm_squared / curvature * direction
            residual -= norm_squared / curvature * product
            decrease += 0.5 * norm_squared / curvature * norm_squared
            norm_squared, previous_norm_squared = float(residual.dot(residual)), norm_squared
            direction *= norm_squared / previous_norm_squared
            direction += residual
        return _CgResult(
            TrustRegionStep(step * inverse_scale, decrease, False), False, negative_direction
        )


def restrict_product(
    apply_matrix: Callable[[Array], Array], free: Mask
) -> Callable[[Array], Array]:
    return lambda v: apply_matrix(scatter_free_values(v, free))[free]


def _compute_step_to_boundary(start: Array, direction: Array, radius: float) -> float:
    """Return t ≥ 0 with ‖start + t·direction‖ = `radius`, for `start` inside that ball."""
    if radius == math.inf:
        return math.inf
    direction_norm = np.sqrt(direction.dot(direction))
    projection = start.dot(direction) / direction_norm / radius
    slack = 1 - (np.sqrt(start.dot(start)) / radius) ** 2
    return float(
        (np.sqrt(projection * projection + max(slack, 0.0)) - projection) * radius / direction_norm
    )


@functools.lru_cache(maxsize=1)
def get_probe_vectors(size: int) -> Array:
    """Return fixed random vectors, so that no row of a structured matrix cancels against all."""
    return np.random.default_rng(0).uniform(-1.5, 1.5, (_PROBE_COUNT, size))


def zero_nonfinite(values: Array) -> Array:
    """Return `values` with NaN and infinity replaced by 0, so that they do not propagate."""
    is_finite = np.isfinite(values)
    return values if all_nonzero(is_finite) else np.where(is_finite, values, 0.0)


def replace_zero_scales(scale: Array) -> Array:
    """Return `scale` with zeros replaced by 1."""
    return scale if all_nonzero(scale) else np.where(scale > 0, scale, 1.0)


def scatter_free_values(values: Array, free: Mask | None) -> Array:
    """Return a zero vector with `values` at the `free` indices; None selects every index."""
    if free is None:
        return values
    expanded = np.zeros(free.size)
    expanded[free] = values
    return expanded
