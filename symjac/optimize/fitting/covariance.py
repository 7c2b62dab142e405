"""First-order covariance and identifiability of a fit's variables."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from symjac.optimize.linalg.factorizations import compute_qr_r, compute_right_svd
from symjac.optimize.linalg.hessian_operator import zero_nonfinite
from symjac.optimize.validation import EPSILON, Array, Mask, l2_norm

MAX_VARIABLES = 5000
# Singular values of the column-normalised Jacobian up to this value count as zero.
_RANK_TOLERANCE = 1e-12
# A quantity is unidentifiable if more than this fraction of its gradient is in the null space.
_NULL_SPACE_TOLERANCE = 1e-6


@dataclass(frozen=True)
class JacobianDecomposition:
    """A fit's Jacobian J, decomposed into its row space and its numerical null space.

    With S = diag(`scale`) and F = `inverse_factor`, the pseudo-inverse of JᵀJ is S⁻¹FFᵀS⁻¹. The
    columns of `null_space` are an orthonormal basis of the null space of JS⁻¹. The rows of `fixed`
    variables are zero.
    """

    inverse_factor: Array
    null_space: Array
    scale: Array
    fixed: Mask

    @property
    def rank(self) -> int:
        return int(self.inverse_factor.shape[1])

    @property
    def unidentifiable(self) -> Mask:
        mask: Mask = np.linalg.norm(self.null_space, axis=1) > _NULL_SPACE_TOLERANCE
        return mask

    def compute_covariance(self, variance: float) -> Array:
        """Return the n×n covariance for the residual variance `variance`.

        Rows and columns of fixed or unidentifiable variables are NaN, except that an unidentifiable
        variable has infinite variance.
        """
        factor = self.inverse_factor / self.scale[:, None]
        covariance: Array = variance * (factor @ factor.T)
        is_undefined = self.fixed | self.unidentifiable
        covariance[is_undefined, :] = covariance[:, is_undefined] = np.nan
        covariance[self.unidentifiable, self.unidentifiable] = np.inf
        return covariance

    def compute_standard_errors(self, gradients: Array, variance: float) -> Array:
        """Return the standard error of each quantity whose gradient is a row of `gradients`."""
        scaled = gradients / self.scale
        errors: Array = np.sqrt(variance) * np.linalg.norm(scaled @ self.inverse_factor, axis=1)
        errors[(gradients[:, self.fixed] != 0).any(axis=1)] = np.nan
        null_component = np.linalg.norm(scaled @ self.null_space, axis=1)
        errors[null_component > _NULL_SPACE_TOLERANCE * np.linalg.norm(scaled, axis=1)] = np.inf
        return errors


def compute_sensitivity(
    statistics: Any, x: Array, rss: float, fixed: Mask, active_jacobian: Any = None
) -> JacobianDecomposition:
    """Decompose J at `x`, excluding the `fixed` variables.

    `statistics` is J, R from its QR factorisation, or a sparse JᵀJ. With the sparse
    `active_jacobian` of some constraints, J is restricted to its null space.
    """
    free = np.flatnonzero(~fixed)
    is_dense = isinstance(statistics, np.ndarray)
    if is_dense:
        r_factor = compute_qr_r(statistics[:, free])
        column_norms = np.sqrt((r_factor * r_factor).sum(axis=0))
    else:
        gram = statistics.toarray()[np.ix_(free, free)]
        column_norms = np.sqrt(gram.diagonal())
    # Normalising a column of rounding errors would make its variable appear well determined.
    contributions, rtol = column_norms * np.abs(x[free]), 100 * EPSILON
    is_negligible = column_norms <= rtol * column_norms.max(initial=0)
    is_negligible &= contributions <= rtol * (l2_norm(contributions) + math.sqrt(rss))
    scale = np.ones(x.size)
    scale[free] = np.where(is_negligible, 1.0, column_norms)
    factors = ~is_negligible / scale[free]
    matrix = r_factor * factors if is_dense else gram * factors * factors[:, None]
    basis = None
    if active_jacobian is not None and active_jacobian.shape[0]:
        basis, scale[free] = _compute_null_space(
            active_jacobian.toarray()[:, free], scale[free], is_negligible
        )
        matrix = matrix @ basis if is_dense else basis.T @ matrix @ basis
    decompose = compute_right_svd if is_dense else _compute_svd_from_gram
    singular_values, free_vectors = decompose(matrix)
    vectors = np.zeros((x.size, singular_values.size))
    vectors[free] = free_vectors if basis is None else basis @ free_vectors
    is_nonzero = singular_values > _RANK_TOLERANCE
    return JacobianDecomposition(
        vectors[:, is_nonzero] / singular_values[is_nonzero], vectors[:, ~is_nonzero], scale, fixed
    )


def _compute_null_space(matrix: Array, scale: Array, is_unscaled: Mask) -> tuple[Array, Array]:
    """Return an orthonormal basis of the null space of `matrix` / scale, and that scale.

    The `is_unscaled` variables do not affect the residuals, so `matrix` sets their scale.
    """
    row_norms = np.linalg.norm(matrix / scale * ~is_unscaled, axis=1, keepdims=True)
    column_norms = np.linalg.norm(matrix / np.where(row_norms, row_norms, np.inf), axis=0)
    scale = np.where(is_unscaled & (column_norms > 0), column_norms, scale)
    matrix = zero_nonfinite(matrix / scale / np.linalg.norm(matrix / scale, axis=1, keepdims=True))
    singular_values, vectors = compute_right_svd(matrix)
    basis = vectors[:, singular_values <= _RANK_TOLERANCE]
    # The constraints determine these variables, so their errors are exactly 0.
    basis[np.linalg.norm(basis, axis=1) <= 100 * EPSILON] = 0.0
    return basis, scale


def _compute_svd_from_gram(gram: Array) -> tuple[Array, Array]:
    """Return the singular values and right singular vectors of J, from `gram` = JᵀJ."""
    eigenvalues, vectors = np.linalg.eigh(gram)
    is_nonzero = eigenvalues > eigenvalues.size * EPSILON * eigenvalues.max(initial=0)
    return np.sqrt(np.where(is_nonzero, eigenvalues, 0.0)), vectors
