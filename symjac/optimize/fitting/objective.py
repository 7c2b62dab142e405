"""The objective of a fit: half the summed loss of weighted residuals."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np

from symjac.data.chunks import ChunkedColumns, add_results
from symjac.data.dataset import create_chunked_columns
from symjac.errors import import_extra
from symjac.optimize.bounds import Box
from symjac.optimize.fitting.linearization import ChunkLinearizer, Linearization, merge_qr_factors
from symjac.optimize.fitting.robust_loss import Loss
from symjac.optimize.fitting.weights import build_sigma_table, flatten_sigma
from symjac.optimize.linalg.dense_hessian import DenseHessian, GramHessian
from symjac.optimize.linalg.hessian_operator import (
    HessianOperator,
    MatrixFreeHessian,
    scatter_free_values,
    zero_nonfinite,
)
from symjac.optimize.linalg.sparse_hessian import SparseHessian
from symjac.optimize.objective import (
    MAX_SMALL_PROBLEM_SIZE,
    MatrixForm,
    Objective,
    as_contiguous_float64,
    densify_if_small,
    select_matrix_form,
)
from symjac.optimize.problem import Problem
from symjac.optimize.validation import Array, IndexArray

# A sparse JᵀJ is formed if that takes at most this many multiplications per entry of J.
_MAX_GRAM_WORK_PER_ENTRY = 100
# A dense Jacobian with more entries than this is faster in chunks, which fit in the CPU cache.
_MAX_UNCHUNKED_ENTRIES = 2**19
# Up to this many variables, computing JᵀJ eagerly is cheaper than a possible second data pass.
_MAX_EAGER_GRAM_VARIABLES = 16
_LINEAR_RTOL = 1e-6


class FitObjective(Objective):
    """½ Σ ρ(rᵢ/σᵢ), with access to the residuals and the Gauss-Newton matrix.

    If `is_chunked`, each evaluation is one pass over the data, and allocates no array as long as
    the data.
    """

    def __init__(
        self, problem: Problem, box: Box | None, loss: Loss, sigma: Any, form: MatrixForm | None
    ) -> None:
        super().__init__(problem, box)
        self.loss = loss
        self.form = form or select_matrix_form(problem.x0.size, problem.estimate_jacobian_density)
        #: None, or a table that broadcasts to rows × outputs.
        self.sigma = None if sigma is None else build_sigma_table(sigma, problem)
        has_many_entries = problem.output_count * problem.x0.size > _MAX_UNCHUNKED_ENTRIES
        has_few_columns = self.form == "dense" and problem.x0.size <= MAX_SMALL_PROBLEM_SIZE
        self.is_chunked = problem.streamed or (
            has_many_entries and has_few_columns and problem.is_row_separable
        )
        self._computes_gram_eagerly = (
            self.form == "dense" and problem.x0.size <= _MAX_EAGER_GRAM_VARIABLES
        )

    def select_batch(self, rows: IndexArray) -> Objective:
        """Return this objective restricted to the mini-batch `rows`."""
        chunking, batch = self._chunking, cast(FitObjective, super().select_batch(rows))
        batch.is_chunked, batch._chunking = False, chunking
        return batch

    def replace_problem(self, problem: Problem) -> Objective:
        objective = FitObjective(problem, self.box, self.loss, None, self.form)
        objective.sigma, objective.counts = self.sigma, self.counts
        return objective

    def get_linearization(self, x: Array) -> Linearization:
        """Return the residuals and the Jacobian of all rows at `x`, even if `is_chunked`."""
        return self._get_or_compute("linear", x, self._compute_linearization)

    def get_gauss_newton(self, x: Array) -> HessianOperator:
        """Return JᵀWJ at `x`, where W is the diagonal matrix of the robust loss's weights."""
        return self._get_or_compute(
            "gauss-newton", self.get_derivative_point(x), self._compute_gauss_newton
        )

    def solve_linear_variables(self, x: Array) -> Array:
        is_linear = self.problem.linear_mask
        if is_linear.all() or not is_linear.any() or not self.is_finite(x):
            return x
        if (free_mask := self.get_free_mask(x)) is not None:
            is_linear = is_linear & free_mask
        if not is_linear.any():
            return x
        curvature = self.get_gauss_newton(x).restrict_to(is_linear)
        step = curvature.compute_range_space_step(self.gradient(x)[is_linear], _LINEAR_RTOL)
        value, point = self(x), self.project(x + scatter_free_values(step, is_linear))
        return point if self.is_finite(point) and self(point) < value else x

    def compute_second_order_correction(self, x: Array, trial: Array) -> Array:
        """Return JᵀW (r(trial) − r(x) − J (trial − x)), with J and W evaluated at `x`."""
        trial_residuals = None if self.is_chunked else self.get_linearization(trial).residuals
        correction: Array = self.reduce_over_chunks(
            Linearization.compute_second_order_correction, x, trial, trial_residuals
        )
        return correction

    def reduce_over_chunks(
        self, reducer: Callable[..., Any], x: Array, *arguments: Any, combine: Any = add_results
    ) -> Any:
        """Return `reducer(linearization, *arguments)` at `x`, merged over chunks by `combine`."""
        if not self.is_chunked:
            return reducer(self.get_linearization(x), *arguments)
        return self._build_reduction(reducer, x, arguments, combine)()

    def _build_reduction(
        self, reducer: Callable[..., Any], x: Array, arguments: tuple[Any, ...], combine: Any
    ) -> Callable[[], Any]:
        """Return a function that runs one map-reduce pass of `reducer` over the data."""
        linearizer, chunks = self._chunking
        if self.form == "dense":  # A chunk's Jacobian should be larger than its n×n results.
            chunk_size = max(
                chunks.get_chunk_size(linearizer.output_count * (x.size + 1) // 2),
                4 * x.size // linearizer.output_count,
            )
        else:
            chunk_size = max(chunks.get_chunk_size(linearizer.output_count), x.size)
        task = functools.partial(linearizer.apply_reducer, reducer, x, arguments)
        return functools.partial(chunks.map_reduce, task, combine, chunk_size)

    def hessian(self, x: Array) -> Array:
        if self.form == "products":
            return np.array([self.hvp(x, v) for v in np.eye(np.size(x))])
        hessian = self._get_stored_hessian(x)
        return np.array(hessian if self.form == "dense" else hessian.toarray())

    def sparse_hessian(self, x: Array) -> Any:
        hessian = self._get_stored_hessian(x) if self.form == "sparse" else self.hessian(x)
        return import_extra("scipy.sparse", "scipy", "sparse_hessian").csr_array(hessian, copy=True)

    def _get_stored_hessian(self, x: Array) -> Any:
        return self._get_or_compute(
            "hessian", x, lambda x: self.reduce_over_chunks(Linearization.compute_hessian, x)
        )

    def hvp(self, x: Array, v: Array) -> Array:
        product: Array = self.reduce_over_chunks(
            Linearization.apply_hessian, as_contiguous_float64(x), as_contiguous_float64(v)
        )
        return product

    def get_batch_gradient_kernel(self) -> Callable[[Array, IndexArray], Array]:
        linearizer, chunks = self._chunking

        def compute_gradient(x: Array, rows: IndexArray) -> Array:
            linearization = linearizer.linearize_chunk(x, chunks.gather_rows(rows))
            return linearization.apply_transpose(linearization.loss_terms.derivatives)

        return compute_gradient

    @functools.cached_property
    def preferred_form(self) -> MatrixForm:
        if self.problem.x0.size <= MAX_SMALL_PROBLEM_SIZE:
            return "dense"
        return "products" if self.form == "sparse" and self._has_dense_rows else self.form

    def iter_curvatures(self, x: Array) -> Iterator[HessianOperator]:
        # Gauss-Newton omits the curvature along the null space of J. A square J is singular at
        # every minimum that is not a root.
        yield densify_if_small(self.get_gauss_newton(x))
        yield self.get_curvature(x, self.preferred_form)

    @functools.cached_property
    def _chunking(self) -> tuple[ChunkLinearizer, ChunkedColumns]:
        problem, sigma = self.problem, self.sigma
        evaluator, chunks = problem.chunk_evaluator, problem.chunks
        has_sigma_column = sigma is not None and len(sigma) > 1
        if has_sigma_column:
            chunks = create_chunked_columns([*chunks.columns, sigma], [*chunks.labels, "sigma"])
        output_count = problem.output_count // chunks.row_count
        linearizer = ChunkLinearizer(
            evaluator,
            self.form,
            self.loss,
            output_count,
            None if has_sigma_column else sigma,
            has_sigma_column,
        )
        return linearizer, chunks

    @functools.cached_property
    def _flat_sigma(self) -> Array | None:
        return None if self.sigma is None else flatten_sigma(self.sigma, self.problem.output_count)

    def _compute_value_and_gradient(self, x: Array) -> tuple[float, Array]:
        if not self.is_chunked:
            return self.get_linearization(x).compute_value_and_gradient()
        self.counts.add(1)
        reducer = (
            Linearization.compute_value_gradient_and_gram
            if self._computes_gram_eagerly
            else Linearization.compute_value_and_gradient
        )
        value, gradient, *gram = self.reduce_over_chunks(reducer, x)
        if gram:
            self._get_or_compute("gram", x, lambda x: gram[0])
        return value, gradient

    def _compute_linearization(self, x: Array) -> Linearization:
        self.counts.add(0 if self.is_chunked else 1)
        if self.rows is not None:
            linearizer, chunks = self._chunking
            return linearizer.linearize_chunk(x.copy(), chunks.gather_rows(self.rows))
        kernel = self.problem.get_kernel
        return Linearization(
            lambda method, leading: kernel(method)(*leading),
            x.copy(),
            self.form,
            self.loss,
            self._flat_sigma,
        )

    def _compute_gauss_newton(self, x: Array) -> HessianOperator:
        x = x.copy()
        if self.form == "products" or (self.form == "sparse" and self._has_dense_rows):
            return MatrixFreeHessian(
                lambda v: self.reduce_over_chunks(Linearization.apply_gram, x, v), x.size
            )
        self._computes_gram_eagerly = True
        gram = self._get_or_compute(
            "gram", x, lambda x: self.reduce_over_chunks(Linearization.compute_gram, x)
        )
        if self.form == "sparse":
            is_small = x.size <= MAX_SMALL_PROBLEM_SIZE
            return DenseHessian(gram.toarray()) if is_small else SparseHessian(gram.tocsr())
        if self.is_chunked:
            get_factor = self._build_reduction(Linearization.compute_qr_r, x, (), merge_qr_factors)
            return GramHessian(gram, functools.cache(get_factor))
        linearization = self.get_linearization(x)
        return GramHessian(gram, lambda: zero_nonfinite(linearization.compute_weighted_jacobian()))

    @functools.cached_property
    def _has_dense_rows(self) -> bool:
        x = self.project(self.problem.x0)
        work, entry_count = self.reduce_over_chunks(_estimate_gram_work, x)
        return bool(work > _MAX_GRAM_WORK_PER_ENTRY * entry_count)


def _estimate_gram_work(linearization: Linearization) -> tuple[float, int]:
    """Return the multiplication count of a sparse JᵀJ, and the number of stored entries of J."""
    row_sizes = np.diff(linearization.jacobian.indptr).astype(np.float64)
    return float(row_sizes @ row_sizes), linearization.jacobian.nnz
