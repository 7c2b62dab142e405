"""The Hessian as a dense array, solved by eigendecomposition."""

import math
from collections.abc import Callable

import numpy as np

from symjac.optimize.linalg.factorizations import compute_qr_r, compute_right_svd
from symjac.optimize.linalg.hessian_operator import (
    NEGATIVE_EIGENVALUE_RTOL,
    HessianOperator,
    TrustRegionStep,
    replace_zero_scales,
    restrict_product,
    zero_nonfinite,
)
from symjac.optimize.validation import EPSILON, Array, Mask, inf_norm, l2_norm

# Forming H leaves few digits in an eigenvalue below this fraction of the largest one.
_INACCURATE_EIGENVALUE_RTOL = 1e-11
_MAX_REFINED_COUNT = 8


class DenseHessian(HessianOperator):
    """H as a dense array, solved by eigendecomposition."""

    def __init__(self, matrix: Array) -> None:
        self.matrix = zero_nonfinite(matrix)
        self._scale: Array = np.sqrt(np.abs(self.matrix.diagonal()))
        self._spectrum_cache: dict[bytes, tuple[Array, Array, float]] = {}

    @property
    def scale(self) -> Array:
        return self._scale

    def find_negative_curvature(self) -> Array | None:
        scale = replace_zero_scales(self.scale)
        eigenvalues, eigenvectors, _ = self._get_spectrum(scale)
        is_indefinite = eigenvalues[0] < -NEGATIVE_EIGENVALUE_RTOL * inf_norm(eigenvalues)
        return eigenvectors[:, 0] / scale if is_indefinite else None

    def matvec(self, v: Array) -> Array:
        product: Array = self.matrix @ v
        return product

    def abs_matvec(self, magnitudes: Array) -> Array:
        bound: Array = np.abs(self.matrix).dot(magnitudes)
        return bound

    def restrict_to(self, free: Mask) -> HessianOperator:
        return DenseHessian(self.matrix[np.ix_(free, free)])

    def solve_trust_region(
        self, gradient: Array, noise: Array, scale: Array, radius: float, rtol: float
    ) -> TrustRegionStep:
        eigenvalues, eigenvectors, cutoff = self._get_spectrum(scale)
        coefficients = self._project_gradient(gradient, noise, scale)
        # With |λ|, the step away from a saddle is proportional to the gradient, not to `radius`.
        step, is_truncated = _solve_diagonal_trust_region(
            np.maximum(np.abs(eigenvalues), cutoff), coefficients, radius
        )
        if (
            eigenvalues[0] < -NEGATIVE_EIGENVALUE_RTOL * eigenvalues[-1]
            and l2_norm(step) < 0.1 * radius
        ):
            step[0], is_truncated = math.copysign(0.9 * radius, step[0]), True
        decrease = -float(step.dot(coefficients + 0.5 * eigenvalues * step))
        return TrustRegionStep(eigenvectors.dot(step) / scale, decrease, is_truncated)

    def compute_newton_step(self, gradient: Array, noise: Array) -> Array | None:
        scale = replace_zero_scales(self.scale)
        eigenvalues, _, cutoff = self._get_spectrum(scale)
        if not eigenvalues[0] > cutoff:
            coefficients = self._project_gradient(gradient, noise, scale)
            null_components = coefficients[np.abs(eigenvalues) <= cutoff]
            if null_components.any() or gradient[~self.matrix.any(axis=1)].any():
                return None
        return self.compute_range_space_step(gradient, 0.0)

    def compute_range_space_step(self, gradient: Array, rtol: float) -> Array:
        scale = replace_zero_scales(self.scale)
        eigenvalues, eigenvectors, cutoff = self._get_spectrum(scale)
        divisors = np.where(np.abs(eigenvalues) > cutoff, eigenvalues, np.inf)
        step: Array = eigenvectors @ ((gradient / scale) @ eigenvectors / -divisors) / scale
        return step

    def project_onto_null_space(self, v: Array, is_strict: bool) -> Array:
        scale = replace_zero_scales(self.scale)
        eigenvalues, eigenvectors, cutoff = self._get_spectrum(scale)
        if not is_strict:
            cutoff += _INACCURATE_EIGENVALUE_RTOL * inf_norm(eigenvalues)
        null_space = eigenvectors[:, np.abs(eigenvalues) <= cutoff]
        projection: Array = null_space @ ((v * scale) @ null_space) / scale
        return projection

    def _project_gradient(self, gradient: Array, noise: Array, scale: Array) -> Array:
        """Return the scaled gradient in the eigenbasis; null-space entries within noise are 0."""
        eigenvalues, eigenvectors, cutoff = self._get_spectrum(scale)
        coefficients: Array = (gradient / scale).dot(eigenvectors)
        if eigenvalues[0] <= cutoff:
            projected_noise = (noise / scale) @ np.abs(eigenvectors)
            rounding_error = projected_noise + 4 * EPSILON * l2_norm(coefficients)
            is_null = np.abs(eigenvalues) <= cutoff
            coefficients[is_null & (np.abs(coefficients) <= rounding_error)] = 0.0
        return coefficients

    def _get_spectrum(self, scale: Array) -> tuple[Array, Array, float]:
        """Return the ascending eigenvalues and eigenvectors of the scaled H, and a cutoff.

        An eigenvalue of magnitude at most the cutoff is numerically zero. Results are cached.
        """
        key = scale.tobytes()
        if key not in self._spectrum_cache:
            self._spectrum_cache[key] = self._compute_spectrum(scale)
        return self._spectrum_cache[key]

    def _compute_spectrum(self, scale: Array) -> tuple[Array, Array, float]:
        scaled = zero_nonfinite(self.matrix / scale / scale[:, None])
        eigenvalues, eigenvectors = np.linalg.eigh(scaled)
        cutoff = 2 * EPSILON * max(-eigenvalues[0], eigenvalues[-1]) + 1e-300
        return eigenvalues, eigenvectors, cutoff


class RefinedHessian(DenseHessian):
    """H as a dense array, whose smallest eigenvalues are computed again from exact products.

    For a sum over rows, a product forms each row's Jv first, and so keeps what forming H has lost
    to cancellation: the curvature of a line's slope at Unix timestamps, for example.
    """

    def __init__(self, matrix: Array, apply_matrix: Callable[[Array], Array]) -> None:
        super().__init__(matrix)
        self.apply_matrix = apply_matrix
        self._is_refined = False

    def matvec(self, v: Array) -> Array:
        return zero_nonfinite(self.apply_matrix(v)) if self._is_refined else super().matvec(v)

    def restrict_to(self, free: Mask) -> HessianOperator:
        return RefinedHessian(
            self.matrix[np.ix_(free, free)], restrict_product(self.apply_matrix, free)
        )

    def _compute_spectrum(self, scale: Array) -> tuple[Array, Array, float]:
        eigenvalues, eigenvectors, cutoff = super()._compute_spectrum(scale)
        largest = max(-eigenvalues[0], eigenvalues[-1])
        if eigenvalues[0] > _INACCURATE_EIGENVALUE_RTOL * largest:
            return eigenvalues, eigenvectors, cutoff
        is_small = np.abs(eigenvalues) < _INACCURATE_EIGENVALUE_RTOL * largest
        if not 0 < np.count_nonzero(is_small) <= _MAX_REFINED_COUNT:
            return eigenvalues, eigenvectors, cutoff
        basis = eigenvectors[:, is_small].T / scale
        # Two roundings of the same Rayleigh-Ritz matrix show its accuracy.
        first, second = (
            basis @ np.array([self.apply_matrix(factor * v) / factor for v in basis]).T
            for factor in (1.0, math.sqrt(0.5))
        )
        error = 10 * inf_norm(first - second.T)
        if not error < cutoff:
            return eigenvalues, eigenvectors, cutoff
        self._is_refined = True
        eigenvalues[is_small], rotation = np.linalg.eigh(first)
        eigenvectors[:, is_small] = eigenvectors[:, is_small] @ rotation
        order = np.argsort(eigenvalues)
        cutoff = error + (100 * EPSILON) ** 2 * largest + 1e-300
        return eigenvalues[order], eigenvectors[:, order], cutoff


class GramHessian(DenseHessian):
    """H = JᵀJ, solved by an SVD where forming H has lost the small singular values.

    `get_factor()` returns J, or R from its QR factorisation.
    """

    def __init__(self, gram: Array, get_factor: Callable[[], Array]) -> None:
        super().__init__(gram)
        self.get_factor = get_factor
        self._r_factor: Array | None = None

    def matvec(self, v: Array) -> Array:
        if self._r_factor is None:
            return super().matvec(v)
        product: Array = self._r_factor.T @ (self._r_factor @ v)
        return product

    def restrict_to(self, free: Mask) -> HessianOperator:
        return GramHessian(self.matrix[np.ix_(free, free)], lambda: self._get_r_factor()[:, free])

    def _get_r_factor(self) -> Array:
        if self._r_factor is None:
            self._r_factor = compute_qr_r(self.get_factor())
        return self._r_factor

    def _compute_spectrum(self, scale: Array) -> tuple[Array, Array, float]:
        eigenvalues, eigenvectors, cutoff = super()._compute_spectrum(scale)
        if eigenvalues[0] > _INACCURATE_EIGENVALUE_RTOL * eigenvalues[-1]:
            return eigenvalues, eigenvectors, cutoff
        singular_values, eigenvectors = compute_right_svd(self._get_r_factor() / scale)
        cutoff = (100 * EPSILON * singular_values[0]) ** 2 + 1e-300
        return singular_values[::-1] ** 2, eigenvectors[:, ::-1], cutoff


def _solve_diagonal_trust_region(
    eigenvalues: Array, gradient: Array, radius: float
) -> tuple[Array, bool]:
    """Minimise a diagonal convex model in a ball, by Newton's method on the secular equation.

    Return the step and whether `radius` truncated it.
    """
    step = -gradient / eigenvalues
    if l2_norm(step) <= 1.1 * radius:
        return step, False
    gradient = gradient / radius
    shift = max(0.0, float((np.abs(gradient) - eigenvalues).max()))
    for _ in range(30):
        step = gradient / (eigenvalues + shift)
        step_norm = l2_norm(step)
        if not step_norm > 1.05:
            break
        shift += (step_norm - 1) * step_norm**2 / step.dot(step / (eigenvalues + shift))
    return -radius * step, True
