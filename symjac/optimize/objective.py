"""The objective function that is passed to a step rule."""

import copy
import functools
import importlib.util
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from symjac.errors import InputError, OutOfRangeError
from symjac.lowering.method import Method
from symjac.optimize.bounds import Box
from symjac.optimize.linalg.dense_hessian import RefinedHessian
from symjac.optimize.linalg.hessian_operator import HessianOperator, MatrixFreeHessian
from symjac.optimize.linalg.sparse_hessian import SparseHessian
from symjac.optimize.one_sided_limits import compute_one_sided_limits
from symjac.optimize.problem import Problem
from symjac.optimize.validation import Array, IndexArray, Mask, all_nonzero, inf_norm
from symjac.runtime.array_conversion import FLOAT

type MatrixForm = Literal["dense", "sparse", "products"]

#: Up to this many variables, a dense factorisation costs about a millisecond or less.
MAX_SMALL_PROBLEM_SIZE = 100
_MAX_DENSE_SIZE = 1000
_MAX_SPARSE_DENSITY = 0.1
# The current point, a trial, and a correction to the trial.
_CACHE_CAPACITY = 3


@dataclass
class EvaluationCounts:
    """The numbers of evaluations so far, shared by an objective and its batches."""

    values: int = 0
    derivatives: int = 0

    def add(self, evaluation_count: int) -> None:
        self.values += evaluation_count
        self.derivatives += evaluation_count


class Objective:
    """f on the current batch, as a function of the flat point.

    It has the methods of `Compiled`, and caches its results at the last few points.
    `rows` are the batch's row indices, or None for all the data. `box` holds the bounds, or None.
    """

    def __init__(self, problem: Problem, box: Box | None) -> None:
        self.problem = problem
        self.box = box
        self.rows: IndexArray | None = None
        self.counts = EvaluationCounts()
        self._cache: list[tuple[bytes, dict[Any, Any]]] = []
        self._pinned_entry: tuple[bytes, dict[Any, Any]] | None = None
        self._used_forms: set[MatrixForm] = set()

    def select_batch(self, rows: IndexArray) -> Objective:
        """Return this objective restricted to the mini-batch `rows`, with an empty cache."""
        batch = copy.copy(self)
        batch.rows, batch._cache, batch._pinned_entry = rows, [], None
        return batch

    def replace_problem(self, problem: Problem) -> Objective:
        """Return an objective like this one for `problem`. Its evaluations count as this one's."""
        objective = Objective(problem, self.box)
        objective.counts = self.counts
        return objective

    def __call__(self, x: Array) -> float:
        return self.evaluate_cached(x)[0]

    def value_and_gradient(self, x: Array) -> tuple[float, Array]:
        value, gradient = self.evaluate_cached(x)
        return value, gradient.copy()

    def gradient(self, x: Array) -> Array:
        return self.evaluate_cached(x)[1].copy()

    def hessian(self, x: Array) -> Array:
        hessian: Array = self._get_or_compute(
            "hessian", x, lambda x: self._run_kernel(Method.HESSIAN, x)
        )
        return hessian.copy()

    def sparse_hessian(self, x: Array) -> Any:
        return self._get_or_compute(
            "csr", x, lambda x: self._run_kernel(Method.SPARSE_HESSIAN, x)
        ).copy()

    def hvp(self, x: Array, v: Array) -> Array:
        product: Array = self._run_kernel(
            Method.HVP, as_contiguous_float64(x), as_contiguous_float64(v)
        )
        return product

    def jvp(self, x: Array, v: Array) -> float:
        return float(self.evaluate_cached(x)[1] @ v)

    def vjp(self, x: Array, v: float) -> Array:
        return self.evaluate_cached(x)[1] * v

    jacobian = gradient
    value_and_jacobian = value_and_gradient

    def project(self, x: Array) -> Array:
        """Return the nearest point to `x` within the bounds."""
        return x if self.box is None else self.box.project(x)

    def is_feasible(self, x: Array) -> bool:
        return self.box is None or np.array_equal(self.box.project(x), x)

    def get_free_mask(self, x: Array) -> Mask | None:
        """Return a mask of the variables outside the active set, or None if the set is empty."""
        return None if self.box is None else self._get_active_set(x, self.box)[0]

    def projected_gradient(self, x: Array) -> Array:
        """Return the gradient, with 0 for each variable in the active set."""
        if self.box is None:
            return self.evaluate_cached(x)[1].copy()
        return self._get_active_set(x, self.box)[1].copy()

    def _get_active_set(self, x: Array, box: Box) -> tuple[Mask | None, Array]:
        """Return the free mask, or None if no bound is active, and the projected gradient."""

        def compute_active_set(x: Array) -> tuple[Mask | None, Array]:
            gradient = self.evaluate_cached(x)[1]
            free_mask = box.get_free_mask(x, gradient)
            return None if all_nonzero(free_mask) else free_mask, np.where(free_mask, gradient, 0.0)

        return self._get_or_compute("active_set", x, compute_active_set)

    def evaluate_cached(self, x: Array) -> tuple[float, Array]:
        """Return the cached value and gradient. The caller must not modify the gradient."""
        cached = self._get_cached_results(x)
        if "value_and_gradient" not in cached:
            value, gradient = self._evaluate_or_nan(as_contiguous_float64(x))
            # A fit reports its residuals, so its value cannot be a limit.
            has_value = math.isfinite(value) or not self.problem.is_least_squares
            if self.box and has_value and not math.isfinite(value + inf_norm(gradient)):
                value, gradient, cached["derivative_point"] = compute_one_sided_limits(
                    self._evaluate_or_nan, self.box, x, value, gradient
                )
            cached["value_and_gradient"] = value, gradient
        value_and_gradient: tuple[float, Array] = cached["value_and_gradient"]
        return value_and_gradient

    def solve_linear_variables(self, x: Array) -> Array:
        """Return `x` with the best values for a fit's linear variables, if that lowers f."""
        return x

    def get_derivative_point(self, x: Array) -> Array:
        """Return `x`, or a point just inside the bounds if the derivatives at `x` are singular."""
        if self.box is None:
            return x
        self.evaluate_cached(x)
        point: Array = self._get_cached_results(x).get("derivative_point", x)
        return point

    def gradient_inf_norm(self, x: Array) -> float:
        """Return the infinity norm of the projected gradient."""
        cached = self._get_cached_results(x)
        if "gradient_inf_norm" not in cached:
            cached["gradient_inf_norm"] = inf_norm(self.projected_gradient(x))
        norm: float = cached["gradient_inf_norm"]
        return norm

    def is_finite(self, x: Array) -> bool:
        """Return True if `x`, the value and the projected gradient are all finite."""
        return self._get_or_compute("finite", x, self._is_finite)

    def _is_finite(self, x: Array) -> bool:
        return math.isfinite(inf_norm(x)) and math.isfinite(self(x) + 0 * self.gradient_inf_norm(x))

    def compute_loop_gradient(self, x: Array) -> Array:
        """Return the gradient at an iterate of the inner loop; it is not finite if f is not."""
        value, gradient = self.evaluate_cached(x)
        return gradient if math.isfinite(value) else gradient * math.nan

    def get_batch_gradient_kernel(self) -> Callable[[Array, IndexArray], Array]:
        """Return the uncached kernel `gradient(x, rows)`, for loops that never revisit a point."""
        return self.problem.get_batch_kernel(Method.GRADIENT)

    @functools.cached_property
    def preferred_form(self) -> MatrixForm:
        """The Hessian representation for a problem of this size and sparsity."""
        return select_matrix_form(self.problem.x0.size, self.problem.estimate_hessian_density)

    def get_curvature(self, x: Array, form: MatrixForm) -> HessianOperator:
        """Return the Hessian at `x` as a solvable operator in the representation `form`."""
        if form != "products":
            self._used_forms.add(form)
        return self._get_or_compute(
            form, self.get_derivative_point(x), lambda x: self._build_curvature(x, form)
        )

    def iter_curvatures(self, x: Array) -> Iterator[HessianOperator]:
        """Yield Hessian operators for the stationarity tests at `x`, cheapest first."""
        # A run needs this only once or twice, so a few products cost less than deriving the
        # Hessian.
        yield densify_if_small(self.get_curvature(x, min(self._used_forms, default="products")))

    def _build_curvature(self, x: Array, form: MatrixForm) -> HessianOperator:
        x = x.copy()  # The operator outlives this call, and a rule may modify its point.
        if form == "dense":
            return RefinedHessian(self.hessian(x), lambda v: self.hvp(x, v))
        if form == "sparse":
            return SparseHessian(self.sparse_hessian(x))
        return MatrixFreeHessian(lambda v: self.hvp(x, v), x.size)

    def _compute_value_and_gradient(self, x: Array) -> tuple[float, Array]:
        # One kernel serves every request: it is compiled once, and each point has one value.
        value, gradient = self._run_kernel(Method.VALUE_AND_GRADIENT, x)
        self.counts.add(1)
        return float(value), gradient

    def _evaluate_or_nan(self, x: Array) -> tuple[float, Array]:
        try:
            return self._compute_value_and_gradient(x)
        except OutOfRangeError:  # An index that depends on x has left its array.
            return math.nan, np.full(x.size, math.nan)

    def clear_cache(self) -> None:
        """Drop cached results, whose reference cycles would keep the data alive until a GC pass."""
        self._cache.clear()
        self._pinned_entry = None

    def pin_point(self, x: Array) -> None:
        """Keep the cached results at `x` from eviction until another point is pinned."""
        self._get_cached_results(x)
        self._pinned_entry = self._cache[0]

    def _run_kernel(self, method: Method, *arguments: Array) -> Any:
        if self.rows is None:
            return self.problem.get_kernel(method)(*arguments)
        return self.problem.get_batch_kernel(method)(*arguments, self.rows)

    def _get_or_compute[T](self, result_key: Any, x: Array, compute: Callable[[Array], T]) -> T:
        cached = self._get_cached_results(x)
        if result_key not in cached:
            cached[result_key] = compute(as_contiguous_float64(x))
        result: T = cached[result_key]
        return result

    def _get_cached_results(self, x: Array) -> dict[Any, Any]:
        """Return the dict of cached results at `x`, and mark it as most recently used."""
        key, cache = np.asarray(x, FLOAT).tobytes(), self._cache
        # Comparing keys stops at their first difference; hashing a long one would not.
        for entry in cache:
            if entry[0] == key:
                if entry is not cache[0]:
                    cache.remove(entry)
                    cache.insert(0, entry)
                return entry[1]
        del cache[_CACHE_CAPACITY - 1 :]
        pinned = self._pinned_entry
        cache.insert(0, pinned if pinned and pinned[0] == key else (key, {}))
        return cache[0][1]


class GradientObjective(Objective):
    """f for a rule that reads only gradients, which come from a gradient-only kernel.

    All gradients use that kernel, so evaluating f at an iterate cannot change the rounding of later
    iterates.
    """

    def __init__(self, problem: Problem, box: Box | None) -> None:
        super().__init__(problem, box)
        self._value_kernel = problem.get_kernel(Method.VALUE)
        self._gradient_kernel = problem.get_kernel(Method.GRADIENT)

    def select_batch(self, rows: IndexArray) -> Objective:
        return self.replace_problem(self.problem).select_batch(rows)

    def compute_loop_gradient(self, x: Array) -> Array:
        self.counts.add(1)
        gradient: Array = self._gradient_kernel(x)
        return gradient

    def _compute_value_and_gradient(self, x: Array) -> tuple[float, Array]:
        return float(self._value_kernel(x)), self.compute_loop_gradient(x)


class StreamedObjective(Objective):
    """f over data that is read in chunks. Each evaluation is one pass, and none can be fused."""

    def iter_curvatures(self, x: Array) -> Iterator[HessianOperator]:
        if x.size <= MAX_SMALL_PROBLEM_SIZE:
            self._used_forms.add("dense")
        return super().iter_curvatures(x)


def densify_if_small(curvature: HessianOperator) -> HessianOperator:
    """Return `curvature` as a dense matrix if it is small, so that its null space is known."""
    if isinstance(curvature, MatrixFreeHessian) and curvature.size <= MAX_SMALL_PROBLEM_SIZE:
        matrix = np.array([curvature.matvec(v) for v in np.eye(curvature.size)])
        return RefinedHessian(matrix, curvature.matvec)
    return curvature


def validate_form(name: str, form: MatrixForm | None) -> MatrixForm | None:
    forms = get_args(MatrixForm.__value__)
    if form is not None and form not in forms:
        raise InputError(f"{name} must be None or one of {', '.join(forms)}; not {form!r}")
    return form


def select_matrix_form(size: int, estimate_density: Callable[[], float]) -> MatrixForm:
    """Return the representation for a matrix with `size` columns.

    `estimate_density` returns the fraction of nonzero entries, and is called only if needed.
    """
    if (
        size > MAX_SMALL_PROBLEM_SIZE
        and importlib.util.find_spec("scipy")
        and estimate_density() <= _MAX_SPARSE_DENSITY
    ):
        return "sparse"
    return "dense" if size <= _MAX_DENSE_SIZE else "products"


def as_contiguous_float64(x: Any) -> Array:
    return np.ascontiguousarray(x, FLOAT)
