"""An objective, bounds and constraints, with the Hessian of their Lagrangian."""

import math
from collections.abc import Callable
from weakref import WeakKeyDictionary

import numpy as np

from symjac.errors import TooLargeError
from symjac.lowering.method import Method
from symjac.optimize.bounds import Box
from symjac.optimize.constraints.constraint_set import ConstraintSet
from symjac.optimize.constraints.sparse_kernel import HessianLayout, SparseKernel
from symjac.optimize.convergence.surrogates import get_surrogate
from symjac.optimize.fitting.objective import FitObjective
from symjac.optimize.fitting.weights import flatten_sigma
from symjac.optimize.linalg.hessian_operator import zero_nonfinite
from symjac.optimize.objective import Objective
from symjac.optimize.validation import Array, IndexArray
from symjac.transforms.surrogates import Desaturated

# The Hessian over streamed data is dense.
_MAX_STREAMED_VARIABLES = 2000
# `Surrogate.is_analytic` walks the graph, which is too slow for each re-solve.
_IS_ANALYTIC: WeakKeyDictionary[object, bool] = WeakKeyDictionary()

type _Hessian = tuple[IndexArray, IndexArray, Callable[[Array], Array]]


class NonlinearProgram:
    """min f(x) within `box`, subject to `constraints`. The Lagrangian is σf + λ·c."""

    def __init__(self, objective: Objective, constraints: ConstraintSet) -> None:
        self.objective, self.constraints = objective, constraints
        self.size = size = objective.problem.x0.size
        self.box = objective.box or Box(np.full(size, -np.inf), np.full(size, np.inf))
        rows, columns, evaluate_objective_hessian = _build_objective_hessian(objective)
        # The solver and the tests both evaluate the first and the last point of a run.
        self.evaluate_objective_hessian = _cache_last_result(evaluate_objective_hessian)
        self.evaluate_constraints = _cache_last_result(constraints.evaluate)
        self.evaluate_jacobian = _cache_last_result(constraints.evaluate_jacobian)
        layout = constraints.hessian_layout
        if layout is None or layout.objective_rows is not rows:
            layout = HessianLayout(rows, columns, *constraints.hessian_pattern, size)
        self.layout = constraints.hessian_layout = layout
        #: Whether no function has a kink or a jump.
        self.is_analytic = not constraints.has_kinks and _is_analytic(objective)

    def evaluate_hessian(self, x: Array, objective_weight: float, multipliers: Array) -> Array:
        """Return the entries of the Lagrangian's Hessian, with 0 for any that is not finite."""
        if not self.layout.objective_rows.size:
            values = self.constraints.evaluate_hessian(x, multipliers)
        else:
            values = objective_weight * self.evaluate_objective_hessian(x)
            if values.size < self.layout.lower_rows.size:
                values = np.concatenate((values, self.constraints.evaluate_hessian(x, multipliers)))
        # At the edge of a domain, as for x**1.5 at 0, only the second derivative is infinite.
        return values if math.isfinite(values.dot(values)) else zero_nonfinite(values)


def _cache_last_result(evaluate: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Wrap `evaluate` to reuse its last result, which callers must not modify."""
    last_key: bytes | None = None
    last_result: Array

    def evaluate_cached(x: Array) -> Array:
        nonlocal last_key, last_result
        if (key := x.tobytes()) != last_key:
            last_result, last_key = evaluate(x), key
        return last_result

    return evaluate_cached


def _is_analytic(objective: Objective) -> bool:
    formula = objective.problem.compiled.kernel_cache.formula
    if (is_analytic := _IS_ANALYTIC.get(formula)) is None:
        is_analytic = _IS_ANALYTIC[formula] = get_surrogate(objective, Desaturated).is_analytic
    return is_analytic


def _build_objective_hessian(objective: Objective) -> _Hessian:
    """Return the pattern of the lower triangle of the Hessian, and a function for its entries."""
    problem = objective.problem
    if problem.streamed:
        if problem.x0.size > _MAX_STREAMED_VARIABLES:
            raise TooLargeError(
                f"constraints with streamed data allow {_MAX_STREAMED_VARIABLES} variables, but "
                f"there are {problem.x0.size}; load the data into memory"
            )
        rows, columns = np.tril_indices(problem.x0.size)
        return rows, columns, lambda x: objective.hessian(x)[rows, columns]
    if not isinstance(objective, FitObjective):
        kernel = SparseKernel(problem.call, Method.SPARSE_HESSIAN)
        return kernel.rows, kernel.columns, kernel.evaluate
    kernel = SparseKernel(problem.call, Method.SPARSE_HESSIAN, degree=2)
    evaluate_residuals = problem.get_kernel(Method.VALUE)
    shape = problem.call.sizes.evaluate_shape(problem.kernel_cache.formula.dims)
    sigma = 1.0 if objective.sigma is None else flatten_sigma(objective.sigma, problem.output_count)

    def evaluate_fit_hessian(x: Array) -> Array:
        # The quadratic in each residual that has the loss's first and second derivatives at x.
        residuals = evaluate_residuals(x) / sigma
        terms = objective.loss(residuals)
        curvatures = terms.second_derivatives
        if curvatures is None:
            curvatures = np.ones(residuals.size)
        weights = (terms.derivatives - curvatures * residuals) / sigma, curvatures / (2 * sigma**2)
        return kernel.evaluate(x, *(array.reshape(shape)[()] for array in weights))

    return kernel.rows, kernel.columns, evaluate_fit_hessian
