"""Assembles SciPy CSR arrays. The sparsity pattern is sorted once, so each call only sums."""

from typing import Any

import numpy as np

from symjac.errors import import_extra
from symjac.runtime.array_conversion import Array


class CsrAssembler:
    """Converts COO values at fixed `rows` and `columns` to a CSR array, summing duplicates.

    Terms with a negative row are skipped.
    """

    def __init__(self, rows: Array, columns: Array, shape: tuple[int, int]) -> None:
        self._csr_array = import_extra("scipy.sparse", "scipy", "a sparse derivative").csr_array
        self._shape = shape
        valid_terms = np.flatnonzero(rows >= 0)
        flat_indices = rows[valid_terms].astype(np.int64) * shape[1] + columns[valid_terms].astype(
            np.int64
        )
        # The terms come as a few sorted runs, which a stable sort merges in linear time.
        order = np.argsort(flat_indices, kind="stable")
        flat_indices = flat_indices[order]
        starts = np.flatnonzero(np.diff(flat_indices, prepend=-1))
        index_dtype = np.int32 if max(len(rows), *shape) < 2**31 else np.int64
        distinct_rows, distinct_columns = np.divmod(flat_indices[starts], max(shape[1], 1))
        self._indices = distinct_columns.astype(index_dtype)
        self._indptr = np.searchsorted(distinct_rows, np.arange(shape[0] + 1)).astype(index_dtype)
        # Summing the terms of each entry is itself a sparse product.
        ends = np.append(starts, len(flat_indices)).astype(index_dtype)
        self._summation_matrix = self._csr_array(
            (np.ones(len(flat_indices)), valid_terms[order].astype(index_dtype), ends),
            (len(starts), len(rows)),
        )

    def __call__(self, values: Array) -> Any:
        parts = (self._summation_matrix @ values, self._indices.copy(), self._indptr.copy())
        matrix = self._csr_array(parts, self._shape)
        matrix.has_canonical_format = True
        return matrix
