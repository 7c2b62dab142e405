"""A function and its data, validated once and then evaluated by unchecked kernels."""

import copy
import math
from collections.abc import Callable
from functools import cached_property, partial
from itertools import accumulate
from operator import and_
from typing import Any

import numpy as np
lazy from numpy.random import Generator

from symjac.data.chunk_evaluator import (
    BatchKernelCache,
    ChunkEvaluator,
    flatten_kernel_output,
    get_objective_kernels,
    has_variable_dependent_index,
)
from symjac.data.chunks import Chunk, ChunkedColumns, Rows, add_results
from symjac.data.dataset import Dataset
from symjac.errors import InputError, import_extra
from symjac.frontend.signature import get_input_name
from symjac.lowering.method import Method
from symjac.optimize.validation import Mask
from symjac.runtime.arguments import CallArguments
from symjac.runtime.array_conversion import Array
from symjac.runtime.compiled import Compiled
from symjac.transforms.minibatch import NotAdditiveError

# An array has a large offset if its range is below this fraction of its entries.
_MAX_OFFSET_SPREAD = 0.1


class Problem:
    """A `Compiled` with its initial point and its data, as a function of one flat vector.

    Kernels take a flat float64 x and return new arrays. They return NaN or infinity instead of
    raising, and leave `np.errstate` to the caller. If the data is `streamed`, `arguments` holds
    only placeholders for it, so each evaluation must go through `Problem.get_kernel`,
    `Problem.get_batch_kernel` or `Problem.chunk_evaluator`.
    """

    def __init__(
        self,
        compiled: Compiled,
        x0: Any,
        data: Any,
        is_least_squares: bool = False,
        sigma: Any = None,
    ) -> None:
        self.compiled, self.is_least_squares = compiled, is_least_squares
        kernel_cache = compiled.kernel_cache
        if not is_least_squares and not kernel_cache.formula.has_one_output:
            raise InputError(
                f"minimize needs exactly one output, but {kernel_cache.name} has shape "
                f"{compiled.function.shape}; for residuals, use least_squares"
            )
        self.data = None if data is None else Dataset(compiled, data, sigma)
        self.row_count = self.data.row_count if self.data else None
        columns = self.data.get_arrays() if self.data else {}
        example_symbols = frozenset(columns if self.data and self.data.is_per_example else ())

        indexes = self.data.indexes if self.data else compiled.indexes
        replaced = set(map(get_input_name, columns))
        shuffles = {name: x for name, x in compiled.shuffles.items() if name not in replaced}
        values = {**compiled.values, **columns}
        initial_call = CallArguments(
            kernel_cache, values, x0, name="x0", indexes=indexes, shuffles=shuffles
        )
        # The pandas indexes of x0, the data and the bound values.
        self.indexes = initial_call.indexes
        inputs = [None, *kernel_cache.signature.inputs]
        batched_names = [
            initial_call.names[k]
            for k in initial_call.batch.batch_shapes
            if inputs[k] not in example_symbols
        ]
        if batched_names:
            shape = initial_call.arrays[0].shape
            raise InputError(
                f"x0 has shape {shape}, but an optimiser starts from one point of shape "
                f"{initial_call.sizes.evaluate_shape(kernel_cache.signature.point.dims)}"
                if batched_names[0] == "x0"
                else f"{batched_names[0]} has batch axes; give arrays with one row per example "
                "as data"
            )
        self._shape = initial_call.arrays[0].shape
        self.x0: Array = initial_call.arrays[0].flatten()
        self._shapes = {x: initial_call.get_variable_shape(x) for x in compiled.variables}
        offsets = [0, *accumulate(map(math.prod, self._shapes.values()))]
        self.slices = {x: slice(offsets[k], offsets[k + 1]) for k, x in enumerate(self._shapes)}

        self.kernel_cache = get_objective_kernels(kernel_cache, example_symbols, is_least_squares)
        self._example_symbols = example_symbols
        self._kernels: dict[tuple[Method, bool], Callable[..., Any]] = {}
        input_values = dict(
            zip(kernel_cache.signature.inputs, initial_call.arrays[1:], strict=True)
        )
        self._bind_inputs(input_values)
        if self.data and self.data.is_streamed:
            try:
                check_chunk = partial(_check_chunk_bounds, self.chunk_evaluator, self.x0)
            except NotAdditiveError as error:
                self.data.load_into_memory(str(error))
                self._bind_inputs(input_values | self.data.columns)
            else:
                if self.kernel_cache.bounds_check.reads:
                    self.data.chunks.map_reduce(
                        check_chunk, and_, self.data.chunks.get_chunk_size()
                    )
        if not self.streamed:
            self.call.validate_index_bounds()
        # A fit's standard deviations, with rows in the order of the data's.
        self.sigma = self.data.sigma if self.data else sigma

    def replace_function(
        self, compiled: Compiled, values: dict[Any, Array], is_least_squares: bool
    ) -> Problem:
        """Return this problem for `compiled`, which has the same inputs and those in `values`."""
        problem = copy.copy(self)
        for name in ("output_count", "batch_kernel_cache", "chunk_evaluator", "is_row_separable"):
            vars(problem).pop(name, None)
        problem.compiled, problem.is_least_squares = compiled, is_least_squares
        problem.kernel_cache = get_objective_kernels(
            compiled.kernel_cache, self._example_symbols, is_least_squares
        )
        problem._kernels = {}
        problem._bind_inputs(self._input_values | values)
        return problem

    def center_offset_inputs(self) -> tuple[Problem, list[Any]] | None:
        """Return this problem without the large offsets of its arrays, and the changed symbols.

        Return None if no array in memory has entries that differ little along its first axis.
        """
        if self.streamed:
            return None
        values, cache = {}, self.compiled.kernel_cache
        for symbol, node in cache.signature.inputs.items():
            array = self._input_values[symbol]
            if array.ndim and array.size and node not in cache.validated_inputs:
                spread = np.ptp(array, axis=0)
                has_offset = (spread > 0) & (spread < _MAX_OFFSET_SPREAD * np.abs(array[0]))
                if has_offset.any():
                    values[symbol] = array - np.where(has_offset, array.min(axis=0) - spread, 0.0)
        if not values:
            return None
        problem = self.replace_function(self.compiled, values, self.is_least_squares)
        problem.is_row_separable = False  # The chunks hold the original data.
        return problem, list(values)

    def _bind_inputs(self, values: dict[Any, Array]) -> None:
        self._input_values = values
        self.call = CallArguments(self.kernel_cache, values, self.x0, name="x0", is_flat=True)
        # The kernels' arguments after x and any direction.
        self.arguments = tuple(self.call.batch.arguments[1:])

    @property
    def streamed(self) -> bool:
        return self.data is not None and self.data.is_streamed

    @property
    def chunks(self) -> ChunkedColumns:
        return self._require_data().chunks

    @cached_property
    def output_count(self) -> int:
        return math.prod(self.call.sizes.evaluate_shape(self.kernel_cache.formula.dims))

    @cached_property
    def linear_mask(self) -> Mask:
        """A mask of components of the flat point in which the outputs are jointly affine."""
        cache, sizes = self.kernel_cache, self.call.sizes
        leaves = cache.signature.point.blocks.values()
        counts = [math.prod(sizes(axis.size) for axis in leaf.axes) for leaf in leaves]
        return np.repeat(cache.linear_point_blocks, counts)

    def reshape_point(self, x: Array) -> Any:
        return x.reshape(self._shape)[()]

    def split_by_variable(self, x: Array) -> dict[Any, Any]:
        return {v: x[span].reshape(self._shapes[v]).copy()[()] for v, span in self.slices.items()}

    def draw_row_order(self, rng: Generator) -> Rows:
        return self.chunks.shuffle_rows(rng)

    def estimate_jacobian_density(self) -> float:
        """Estimate the fraction of the Jacobian's entries that are not structurally zero."""
        return min(
            self.call.count_sparse_terms(Method.SPARSE_JACOBIAN)
            / max(self.output_count * len(self.x0), 1),
            1.0,
        )

    def estimate_hessian_density(self) -> float:
        return min(
            self.call.count_sparse_terms(Method.SPARSE_HESSIAN) / max(len(self.x0) ** 2, 1), 1.0
        )

    def get_kernel(self, method: Method) -> Callable[..., Any]:
        """Return the kernel of `method` on all the data: k(x), or k(x, v) for a product."""
        if (method, False) not in self._kernels:
            self.call.validate_result_size(method)
            build_kernel = (
                self._build_streaming_kernel if self.streamed else self._build_in_memory_kernel
            )
            self._kernels[method, False] = build_kernel(method)
        return self._kernels[method, False]

    def _build_in_memory_kernel(self, method: Method) -> Callable[..., Any]:
        run_kernel, bound_arguments = self.call.get_kernel(method).call, self.arguments
        if has_variable_dependent_index(self.kernel_cache):
            run_kernel = self._add_bounds_check(run_kernel)
        if self.is_least_squares:
            run_kernel = flatten_kernel_output(
                method, run_kernel, self.call.sizes.evaluate_shape(self.kernel_cache.formula.dims)
            )
        if method.spec.is_sparse:
            assemble = self.call.get_assembler(method)
            return lambda *leading: assemble(run_kernel(*leading, *bound_arguments))
        if method.spec.direction_space or method.spec.is_weighted:
            return lambda *leading: run_kernel(*leading, *bound_arguments)
        return (lambda x: run_kernel(x, *bound_arguments)) if bound_arguments else run_kernel

    def _build_streaming_kernel(self, method: Method) -> Callable[..., Any]:
        chunks, outputs_per_row = self.chunks, self.output_count // self.chunks.row_count
        # Each chunk's gradient is as long as x, so a chunk should cost more than adding it.
        chunk_length = max(chunks.get_chunk_size(), 4 * len(self.x0) // (chunks.row_width + 1))

        def sum_over_chunks(task: Callable[..., Any], *arguments: Any) -> Any:
            return chunks.map_reduce(
                partial(task, self.chunk_evaluator, *arguments), add_results, chunk_length
            )

        if not self.is_least_squares:
            return lambda *arguments: sum_over_chunks(_evaluate_chunk, method, arguments)
        if method is Method.VJP:
            return lambda x, v: sum_over_chunks(
                _compute_chunk_vjp, x, v.reshape(-1, outputs_per_row)
            )
        # Every other result has one row per residual. The sum of lists is their concatenation.
        return lambda *arguments: _concatenate_results(
            sum_over_chunks(_evaluate_chunk_as_list, method, arguments)
        )

    def validate_index_bounds(self, x: Array) -> None:
        """Raise `OutOfRangeError` if an index that depends on the variables is invalid at `x`."""
        if not has_variable_dependent_index(self.kernel_cache):
            return
        if self.streamed:
            check_chunk = partial(_check_chunk_bounds, self.chunk_evaluator, x)
            self.chunks.map_reduce(check_chunk, and_, self.chunks.get_chunk_size())
        else:
            self.kernel_cache.run_bounds_check((x, *self.arguments), self.call.sizes)

    def _add_bounds_check(self, run_kernel: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `run_kernel` to check, at every point, the indices that depend on the variables."""

        def run_with_bounds_check(x: Array, *arguments: Any) -> Any:
            self.validate_index_bounds(x)
            return run_kernel(x, *arguments)

        return run_with_bounds_check

    def _require_data(self) -> Dataset:
        if self.data is None:
            raise InputError("mini-batches need data: pass data={symbol: array, ...}")
        return self.data

    def _validate_row_count(self, kernel_cache: BatchKernelCache) -> BatchKernelCache:
        row_counts = {self.call.sizes(size) for size in kernel_cache.batch.row_sizes}
        mismatched_counts = row_counts - {self.row_count}
        if mismatched_counts:
            raise NotAdditiveError(
                f"the objective runs over {mismatched_counts.pop()} rows but the data has "
                f"{self.row_count}, so it cannot be split into batches"
            )
        return kernel_cache

    @cached_property
    def batch_kernel_cache(self) -> BatchKernelCache:
        """The mini-batch kernels, which take `arguments`, the row indices and their count."""
        return self._validate_row_count(
            BatchKernelCache.get_or_create(
                self.kernel_cache, frozenset(self._require_data().columns)
            )
        )

    @cached_property
    def chunk_evaluator(self) -> ChunkEvaluator:
        """The evaluator for one chunk of the data."""
        data = self._require_data()
        evaluator = ChunkEvaluator(
            self.compiled,
            list(data.columns),
            data.is_per_example,
            self.is_least_squares,
            self.arguments,
        )
        self._validate_row_count(evaluator.get_kernel_cache(False))
        return evaluator

    @cached_property
    def is_row_separable(self) -> bool:
        """Whether there is data, and the objective or the residuals are separable by row."""
        try:
            return self.data is not None and bool(self.chunk_evaluator)
        except NotAdditiveError:
            return False

    def get_batch_kernel(self, method: Method) -> Callable[..., Any]:
        """Return the kernel of `method` on a mini-batch: k(x, rows) or k(x, v, rows).

        The batch objectives of one epoch sum to f.
        """
        if (method, True) not in self._kernels:
            self._kernels[method, True] = self._build_batch_kernel(method)
        return self._kernels[method, True]

    def _build_batch_kernel(self, method: Method) -> Callable[..., Any]:
        needs_evaluator = self.is_least_squares or method.spec.is_sparse
        if needs_evaluator or self.streamed or has_variable_dependent_index(self.kernel_cache):
            evaluator, gather = self.chunk_evaluator, self.chunks.gather_rows
            return lambda *arguments: evaluator.evaluate_chunk(
                method, arguments[:-1], gather(arguments[-1])
            )
        run_kernel, bound_arguments = (
            self.batch_kernel_cache.get_kernel(method).call,
            self.arguments,
        )
        if method.spec.direction_space:
            return lambda x, v, rows: run_kernel(x, v, *bound_arguments, rows, len(rows))
        return lambda x, rows: run_kernel(x, *bound_arguments, rows, len(rows))


# Chunk tasks take the evaluator as an argument. Unpickling a bound method would deserialise the
# evaluator on Dask's scheduler, which should only forward it.
def _check_chunk_bounds(evaluator: ChunkEvaluator, x: Array, chunk: Chunk) -> bool:
    return evaluator.check_bounds(x, chunk)


def _evaluate_chunk(
    evaluator: ChunkEvaluator, method: Method, leading_arguments: tuple[Array, ...], chunk: Chunk
) -> Any:
    return evaluator.evaluate_chunk(method, leading_arguments, chunk)


def _evaluate_chunk_as_list(
    evaluator: ChunkEvaluator, method: Method, leading_arguments: tuple[Array, ...], chunk: Chunk
) -> list[Any]:
    return [evaluator.evaluate_chunk(method, leading_arguments, chunk)]


def _compute_chunk_vjp(
    evaluator: ChunkEvaluator, x: Array, cotangents_by_row: Array, chunk: Chunk
) -> Any:
    return evaluator.evaluate_chunk(Method.VJP, (x, cotangents_by_row[chunk.rows].ravel()), chunk)


def _concatenate_results(parts: list[Any]) -> Any:
    if isinstance(parts[0], tuple):
        return tuple(_concatenate_results(list(group)) for group in zip(*parts, strict=True))
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    return import_extra("scipy.sparse", "scipy", "a sparse Jacobian").vstack(parts, "csr")
