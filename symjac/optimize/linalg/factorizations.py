"""QR and singular value decompositions of matrices of any shape."""

from typing import Any

import numpy as np

from symjac.optimize.validation import Array


def compute_qr_r(matrix: Array) -> Array:
    """Return R with RᵀR = MᵀM for `matrix` M: its QR factor if M is tall, and otherwise M."""
    r_factor: Any = np.linalg.qr(matrix, "r") if len(matrix) > matrix.shape[1] > 0 else matrix
    return np.asarray(r_factor)


def compute_right_svd(matrix: Array) -> tuple[Array, Array]:
    """Return all n singular values of an m×n `matrix`, and right singular vectors as columns."""
    column_count = matrix.shape[1]
    _, singular_values, vectors = np.linalg.svd(compute_qr_r(matrix))
    padding = np.zeros(column_count - singular_values.size)
    return np.concatenate([singular_values, padding]), vectors.T
