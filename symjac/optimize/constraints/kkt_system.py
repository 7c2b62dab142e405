"""Linear systems in the active constraints and the free variables of a point."""

from collections.abc import Callable

import numpy as np
lazy from scipy import sparse
lazy from scipy.linalg import lapack
lazy from scipy.sparse import linalg

from symjac.optimize.constraints.kkt import KktPoint
from symjac.optimize.validation import Array, IndexArray, Mask

#: Up to this many variables and rows, dense factorisations are faster, and reveal the rank.
MAX_DENSE_SIZE = 300
_EQUILIBRATION_SWEEPS = 4
_RANK_TOLERANCE = 1e-14
# Above this reciprocal condition number, LU gives the same solution as the far slower SVD.
_MIN_LU_RCOND = 1e-10
# Makes a sparse system with dependent rows or a singular Hessian solvable.
_REGULARIZATION = 1e-13

#: Maps the right-hand sides for the variables and the rows to the solution's two parts.
type KktSolver = Callable[[Array, Array], tuple[Array, Array]]


def factorize_kkt(
    point: KktPoint, is_free: Mask, is_active: Mask, units: Array | None = None
) -> KktSolver:
    """Factorise [[H, Jᵀ], [J, 0]], restricted to the free variables and the active rows.

    H is the Lagrangian's Hessian. With `units` it is diag(units)⁻², which makes the solution a
    projection. The solver's arguments and results have full length.
    """
    program, size = point.program, point.x.size
    jacobian_rows = program.constraints.jacobian_rows + size
    jacobian_columns = program.constraints.jacobian_columns
    if units is None:
        rows, columns, values = program.layout.rows, program.layout.columns, point.hessian
    else:
        rows = columns = np.arange(size)
        values = units**-2.0
    rows, columns = (
        np.concatenate((rows, jacobian_rows, jacobian_columns)),
        np.concatenate((columns, jacobian_columns, jacobian_rows)),
    )
    values = np.concatenate((values, point.jacobian, point.jacobian))
    is_unknown = np.concatenate((is_free, is_active))
    is_kept = is_unknown[rows] & is_unknown[columns] & np.isfinite(values) & (values != 0)
    positions = is_unknown.cumsum() - 1
    rows, columns, values = positions[rows[is_kept]], positions[columns[is_kept]], values[is_kept]
    count = int(positions[-1]) + 1
    factors = _equilibrate(rows, columns, values, count)
    values = values * factors[rows] * factors[columns]
    if count <= MAX_DENSE_SIZE:
        solve_scaled = _build_dense_solver(assemble_dense(rows, columns, values, (count, count)))
    else:
        solve_scaled = _factorize_sparse(rows, columns, values, count, int(is_free.sum()))

    def solve(variable_side: Array, row_side: Array) -> tuple[Array, Array]:
        side = np.concatenate((variable_side, row_side))[is_unknown] * factors
        solution = np.zeros(is_unknown.size)
        solution[is_unknown] = factors * solve_scaled(side) if np.isfinite(side).all() else np.nan
        return solution[:size], solution[size:]

    return solve


def assemble_dense(
    rows: IndexArray, columns: IndexArray, values: Array, shape: tuple[int, int]
) -> Array:
    """Return the matrix of COO entries, summing repeated ones."""
    sums = np.bincount(rows * shape[1] + columns, values, shape[0] * shape[1])
    return sums.astype(np.float64, copy=False).reshape(shape)


def _equilibrate(rows: IndexArray, columns: IndexArray, values: Array, count: int) -> Array:
    """Return the symmetric scaling that brings each row's 1-norm near 1, by Ruiz's iteration."""
    factors, magnitudes = np.ones(count), np.abs(values)
    for _ in range(_EQUILIBRATION_SWEEPS):
        norms = factors * np.bincount(rows, magnitudes * factors[columns], count)
        factors /= np.sqrt(np.where(norms, norms, 1.0))
    return factors


def _build_dense_solver(matrix: Array) -> Callable[[Array], Array]:
    """Return a solver for the least-norm solution, which does not drift along a set of minima."""
    if matrix.size:
        factors, pivots, is_singular = lapack.dgetrf(matrix)
        # The equilibrated matrix has a 1-norm near 1.
        if not is_singular and lapack.dgecon(factors, 1.0)[0] > _MIN_LU_RCOND:
            return lambda side: np.asarray(lapack.dgetrs(factors, pivots, side)[0])
    return lambda side: np.asarray(np.linalg.lstsq(matrix, side, _RANK_TOLERANCE)[0], np.float64)


def _factorize_sparse(
    rows: IndexArray, columns: IndexArray, values: Array, count: int, variable_count: int
) -> Callable[[Array], Array]:
    diagonal = np.arange(count)
    shifts = np.where(diagonal < variable_count, _REGULARIZATION, -_REGULARIZATION)
    entries = np.append(values, shifts), (np.append(rows, diagonal), np.append(columns, diagonal))
    try:
        solve: Callable[[Array], Array] = linalg.splu(sparse.csc_array(entries)).solve
    except RuntimeError:  # An exactly singular matrix.
        return lambda side: side * np.nan
    return solve
