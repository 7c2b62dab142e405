"""The Hessian as a SciPy sparse array."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from symjac.errors import import_extra
from symjac.optimize.linalg.hessian_operator import (
    NEGATIVE_EIGENVALUE_RTOL,
    HessianOperator,
    MatrixFreeHessian,
    TrustRegionStep,
    get_probe_vectors,
    replace_zero_scales,
    zero_nonfinite,
)
from symjac.optimize.validation import EPSILON, Array, Mask, l2_norm

_Solver = Callable[[Array], Array]

_MAX_CG_ITERATIONS = 100
_INVERSE_ITERATION_COUNT = 40
# Eigenvalues of the scaled matrix that are far below this count as zero.
_NULL_SPACE_SHIFT = 1e-12
# Banded Cholesky is used if band storage is at most this multiple of the matrix's entry count.
_MAX_BAND_FILL = 4
# Up to this size, even a full band is factored faster than a general sparse matrix.
_MAX_FULL_BAND_SIZE = 400
_LONG_ROW_FACTOR = 5


class SparseHessian(MatrixFreeHessian):
    """H as a CSR array.

    A narrow band is factored directly. Any other pattern may fill in, so conjugate gradients are
    tried first: the patterns with the most fill-in are also those on which they converge fastest.
    """

    def __init__(self, matrix: Any) -> None:
        matrix.data = zero_nonfinite(matrix.data)
        super().__init__(matrix.dot, matrix.shape[0])
        self.matrix = matrix
        self.max_iterations = _MAX_CG_ITERATIONS

    @functools.cached_property
    def scale(self) -> Array:
        diagonal_roots: Array = np.sqrt(np.abs(self.matrix.diagonal()))
        return diagonal_roots

    def matvec(self, v: Array) -> Array:
        return self.apply_matrix(v)

    def abs_matvec(self, magnitudes: Array) -> Array:
        bound: Array = abs(self.matrix) @ magnitudes
        return bound

    def restrict_to(self, free: Mask) -> HessianOperator:
        indices = np.flatnonzero(free)
        return SparseHessian(self.matrix[indices][:, indices])

    def solve_trust_region(
        self, gradient: Array, noise: Array, scale: Array, radius: float, rtol: float
    ) -> TrustRegionStep:
        if self._band is None:
            result = self._run_truncated_cg(gradient, scale, radius, rtol, None)
            if result.has_converged:
                return result.step
        return self._solve_by_factorization(gradient, scale, radius)

    def compute_newton_step(self, gradient: Array, noise: Array) -> Array | None:
        step = super().compute_newton_step(gradient, noise)
        if step is None and (
            solve := self._factorize_shifted(8 * EPSILON * replace_zero_scales(self.scale) ** 2)
        ):
            step = -solve(gradient)
            if gradient[self.scale == 0].any():
                return None
        return step

    def compute_range_space_step(self, gradient: Array, rtol: float) -> Array:
        if self._band is None and "_regularized_solver" not in vars(self):
            result = self._run_cg(gradient, rtol)
            if result.has_converged:
                return result.step.displacement
        if self._regularized_solver is None:
            return super().compute_range_space_step(gradient, rtol)
        return -self._regularized_solver(gradient)

    @functools.cached_property
    def _regularized_solver(self) -> _Solver | None:
        return self._factorize_shifted(_NULL_SPACE_SHIFT * replace_zero_scales(self.scale) ** 2)

    def find_negative_curvature(self) -> Array | None:
        if self._band is None:
            result = self._search_negative_curvature()
            if result.has_converged or result.negative_direction is not None:
                return result.negative_direction
        # Inverse iteration, with a shift within a factor of 4 of the lowest eigenvalue.
        scale, shift = replace_zero_scales(self.scale), NEGATIVE_EIGENVALUE_RTOL
        while not (solve := self._factorize_shifted(shift * scale**2)):
            shift *= 4
            if shift == math.inf:
                return None
        if shift == NEGATIVE_EIGENVALUE_RTOL:
            return None
        direction: Array = get_probe_vectors(self.size)[0] / scale
        for _ in range(_INVERSE_ITERATION_COUNT):
            direction = solve(direction * scale**2)
            direction /= l2_norm(direction * scale)
        return direction

    def _solve_by_factorization(
        self, gradient: Array, scale: Array, radius: float
    ) -> TrustRegionStep:
        """Solve (H + μ·scale²)p = −g, with the shift μ from Moré and Sorensen's iteration."""
        weights, shift, step = scale**2, 8 * EPSILON, np.zeros(self.size)
        is_truncated = False
        for _ in range(40):
            solve = self._factorize_shifted(shift * weights)
            if solve is None:
                shift = max(10 * shift, 1e-8) if shift < 1e-8 else 10 * shift
                continue
            step = -solve(gradient)
            step_norm = l2_norm(step * scale)
            if not 1.2 * radius < step_norm < math.inf:
                break
            weighted_step = weights * step / step_norm
            shift += (step_norm / radius - 1) / weighted_step.dot(solve(weighted_step))
            is_truncated = True
        return TrustRegionStep(
            step, -float(step.dot(gradient + 0.5 * self.matvec(step))), is_truncated
        )

    def _factorize_shifted(self, shifts: Array) -> _Solver | None:
        """Return a solver for H + diag(`shifts`), or None if that is not positive definite."""
        if self._band is not None:
            return _factorize_banded(self._band, shifts)
        sparse = import_extra("scipy.sparse", "scipy", "a sparse solve")
        linalg = import_extra("scipy.sparse.linalg", "scipy", "a sparse solve")
        shifted = (self.matrix + sparse.diags_array(shifts)).tocsc()
        # Minimum degree gives less fill-in, but takes quadratic time in the length of a row.
        has_long_rows = np.diff(shifted.indptr).max() > _LONG_ROW_FACTOR * math.sqrt(self.size)
        ordering = "COLAMD" if has_long_rows else "MMD_AT_PLUS_A"
        try:
            factors = linalg.splu(shifted, ordering, 0.0, options={"SymmetricMode": True})
        except RuntimeError:  # An exactly singular matrix.
            return None
        # With symmetric pivoting, the pivots have the signs of the eigenvalues.
        is_symmetric = np.array_equal(factors.perm_r, factors.perm_c)
        return factors.solve if is_symmetric and (factors.U.diagonal() > 0).all() else None

    @functools.cached_property
    def _band(self) -> Array | None:
        """The lower diagonals in LAPACK's band storage, or None if the band is too wide."""
        row_starts, columns = self.matrix.indptr, self.matrix.indices
        rows = np.repeat(np.arange(self.size, dtype=columns.dtype), np.diff(row_starts))
        bandwidth = int((rows - columns).max(initial=0)) + 1
        is_wide = bandwidth * self.size > _MAX_BAND_FILL * (columns.size + self.size)
        if is_wide and self.size > _MAX_FULL_BAND_SIZE:
            return None
        band = np.zeros((bandwidth, self.size))
        if is_wide:
            is_lower = rows >= columns
            band[(rows - columns)[is_lower], columns[is_lower]] = self.matrix.data[is_lower]
        else:
            for k in range(bandwidth):
                band[k, : self.size - k] = self.matrix.diagonal(-k)
        return band


def _factorize_banded(band: Array, shifts: Array) -> _Solver | None:
    """Return a solver for `band` + diag(`shifts`), or None if that is not positive definite."""
    lapack = import_extra("scipy.linalg.lapack", "scipy", "a sparse solve")
    if len(band) == 2:  # The tridiagonal routines are several times faster.
        diagonal, subdiagonal, info = lapack.dpttrf(band[0] + shifts, band[1, :-1])
        return None if info else lambda v: lapack.dpttrs(diagonal, subdiagonal, v)[0]
    shifted = np.array(band, order="F")
    shifted[0] += shifts
    factor, info = lapack.dpbtrf(shifted, lower=True, overwrite_ab=True)
    return None if info else lambda v: lapack.dpbtrs(factor, v, lower=True)[0]
