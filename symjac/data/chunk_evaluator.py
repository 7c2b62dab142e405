"""Kernels that evaluate one chunk of rows, in this process or on a worker."""

import math
import pickle
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from threading import Lock
from typing import Any

from symjac.data.chunks import Chunk
from symjac.errors import import_extra
from symjac.frontend.signature import get_input_name
from symjac.lowering.bounds_check import BoundsCheck
from symjac.lowering.method import Method
from symjac.lowering.program import Program
from symjac.runtime.array_conversion import Array
from symjac.runtime.compiled import Compiled
from symjac.runtime.csr_assembly import CsrAssembler
from symjac.runtime.kernel_cache import KernelCache
from symjac.runtime.shape_inference import SizeEnvironment
from symjac.transforms.minibatch import ROW_COUNT, MiniBatch, ObjectiveDefinition

# Kernels for more rows than this use blocked loops, as those for the full dataset do.
_MAX_UNBLOCKED_ROWS = 2048
_DESERIALIZATION_LOCK = Lock()


def get_objective_kernels(
    model: KernelCache, examples: frozenset[Any], residuals: bool
) -> KernelCache:
    """Return the cached kernels of `model` as an objective over the `examples` symbols."""
    key = (examples, residuals)
    if key not in model.derived_caches:
        objective = ObjectiveDefinition(model.formula, examples, residuals)
        model.derived_caches.setdefault(key, KernelCache(objective, model.name, model.backend))
    return model.derived_caches[key]


def has_variable_dependent_index(model: KernelCache) -> bool:
    """Return True if an index depends on the variables, and so needs a check at every point."""
    return not model.bounds_check.inputs.isdisjoint(model.signature.point.blocks.values())


class BatchKernelCache(KernelCache):
    """Kernels for a subset of rows, taking the objective's arguments, row indices and row count.

    If `is_gathered`, the data arguments hold only those rows. If `is_unblocked`, the kernels do not
    use blocked loops.
    """

    def __init__(
        self, parent: KernelCache, data: frozenset[Any], is_gathered: bool, is_unblocked: bool
    ) -> None:
        assert isinstance(parent.formula, ObjectiveDefinition)
        self.batch = MiniBatch(parent.formula, data, is_gathered)
        super().__init__(self.batch, parent.name, parent.backend)
        self._parent, self._is_gathered, self._is_unblocked = parent, is_gathered, is_unblocked

    @classmethod
    def get_or_create(
        cls,
        parent: KernelCache,
        data: frozenset[Any],
        is_gathered: bool = False,
        is_unblocked: bool = True,
    ) -> BatchKernelCache:
        """Return the instance for these arguments, cached in `parent`."""
        key = (data, is_gathered, is_unblocked)
        model = parent.derived_caches.get(key) or parent.derived_caches.setdefault(
            key, cls(parent, *key)
        )
        assert isinstance(model, BatchKernelCache)
        return model

    @cached_property
    def bounds_check(self) -> BoundsCheck:
        if self._is_gathered and self._parent.bounds_check.reads:
            return super().bounds_check
        return self._parent.bounds_check

    def transform_program(self, program: Program) -> Program:
        return replace(
            program,
            blocked_indices=() if self._is_unblocked else (self.batch.batch_index,),
            row_indices=program.row_indices | {self.batch.batch_index},
            row_index_input=self.batch.row_index_input,
            is_unblocked=self._is_unblocked,
        )


class ChunkEvaluator:
    """Evaluates a chunk's term of an objective, or its rows of the residuals, flattened.

    `arguments` are those of the objective's kernels; the entries for the `data` symbols are
    ignored.
    """

    def __init__(
        self,
        compiled: Compiled,
        data: Sequence[Any],
        are_examples: bool,
        residuals: bool,
        arguments: Sequence[Any],
    ) -> None:
        self._compiled, self._flags = compiled, (are_examples, residuals)
        self._data, self._residuals = frozenset(data), residuals
        examples = self._data if are_examples else frozenset()
        self._parent = get_objective_kernels(compiled.kernel_cache, examples, residuals)
        self._symbols = list(self._parent.signature.inputs)
        self._data_indices = list(map(self._symbols.index, data))
        self._arguments = [0.0 if k in self._data_indices else x for k, x in enumerate(arguments)]
        self._kernels: dict[tuple[Method, bool], Callable[..., Any]] = {}
        self._checks_each_point = has_variable_dependent_index(self._parent)

    def get_kernel_cache(self, is_unblocked: bool) -> BatchKernelCache:
        return BatchKernelCache.get_or_create(self._parent, self._data, True, is_unblocked)

    def evaluate_chunk(self, method: Method, leading: Sequence[Array], chunk: Chunk) -> Any:
        """Evaluate `method` on `chunk`, ignoring any extra columns.

        `leading` holds the point and, for a product, the direction.
        """
        row_count = len(chunk.rows)
        if self._checks_each_point:
            self.check_bounds(leading[0], chunk)
        key = (method, row_count <= _MAX_UNBLOCKED_ROWS)
        kernel = self._kernels.get(key) or self._kernels.setdefault(key, self._build_kernel(*key))
        return kernel(*leading, *self._build_arguments(chunk))

    def check_bounds(self, x: Array, chunk: Chunk) -> bool:
        """Raise if an index is out of bounds at `x` on `chunk`. Return True, for `map_reduce`."""
        model = self.get_kernel_cache(False)
        if model.bounds_check.reads:
            model.run_bounds_check((x, *self._build_arguments(chunk)), self._sizes)
        return True

    def _build_arguments(self, chunk: Chunk) -> list[Any]:
        arguments = [*self._arguments, chunk.rows, float(len(chunk.rows))]
        for index, column in zip(self._data_indices, chunk.columns, strict=False):
            arguments[index] = column
        return arguments

    @cached_property
    def _sizes(self) -> SizeEnvironment:
        sizes = SizeEnvironment()
        for node, value in zip(
            self._parent.signature.inputs.values(), self._arguments, strict=True
        ):
            if not node.free:
                sizes.set_value(node, value)
        return sizes

    def _build_kernel(self, method: Method, is_unblocked: bool) -> Callable[..., Any]:
        model = self.get_kernel_cache(is_unblocked)
        kernel = model.get_kernel(method).call
        shape = self._sizes.evaluate_shape(self._parent.formula.dims)
        if self._residuals:
            kernel = flatten_kernel_output(method, kernel, (-1, *shape[1:]))
        if not method.spec.is_sparse:
            return kernel
        pattern_kernel = model.get_kernel(method.pattern_method).call
        outputs_per_row = math.prod(shape) // self._sizes(model.batch.total_row_count)
        weight_count = int(method.spec.is_weighted)

        def evaluate_sparse(x: Array, *arguments: Any) -> Any:
            is_jacobian = method is Method.SPARSE_JACOBIAN
            row_count = int(arguments[-1]) * outputs_per_row if is_jacobian else len(x)
            coordinates: tuple[Array, Array] = pattern_kernel(x, *arguments[weight_count:])
            return CsrAssembler(*coordinates, (row_count, len(x)))(kernel(x, *arguments))

        return evaluate_sparse

    @cached_property
    def _payload(self) -> bytes:
        # Inputs are identified by their rank in name order, since symbols differ between processes.
        name_order = _argsort_by_name(self._symbols)
        data_indices = list(map(name_order.index, self._data_indices))
        arguments = [self._arguments[k] for k in name_order]
        parts = (
            self._compiled.function,
            self._compiled.backend,
            *self._flags,
            data_indices,
            arguments,
        )
        # Unlike pickle, cloudpickle serialises user functions that a worker cannot import.
        return bytes(import_extra("cloudpickle", "dask", "sending work to Dask").dumps(parts))

    def __reduce__(self) -> tuple[Any, ...]:
        return _SerializedEvaluator, (self._payload,)


class _SerializedEvaluator:
    """A serialised `ChunkEvaluator`, which a scheduler forwards and a worker loads once."""

    def __init__(self, payload: bytes) -> None:
        self.payload = payload

    def __getattr__(self, name: str) -> Any:
        if name not in (
            ChunkEvaluator.evaluate_chunk.__name__,
            ChunkEvaluator.check_bounds.__name__,
        ):
            raise AttributeError(name)
        with _DESERIALIZATION_LOCK:
            return getattr(_deserialize_evaluator(self.payload), name)


@lru_cache(maxsize=8)
def _deserialize_evaluator(payload: bytes) -> ChunkEvaluator:
    function, backend, are_examples, residuals, data_indices, sorted_arguments = pickle.loads(
        payload
    )
    compiled = function.compile(backend)
    symbols = list(compiled.kernel_cache.signature.inputs)
    if are_examples:
        symbols.append(ROW_COUNT)
    name_order = _argsort_by_name(symbols)
    arguments = [sorted_arguments[name_order.index(k)] for k in range(len(symbols))]
    data = [symbols[name_order[index]] for index in data_indices]
    return ChunkEvaluator(compiled, data, are_examples, residuals, arguments)


def _argsort_by_name(symbols: Sequence[Any]) -> list[int]:
    return sorted(range(len(symbols)), key=lambda k: get_input_name(symbols[k]))


def flatten_kernel_output(
    method: Method, kernel: Callable[..., Any], shape: tuple[int, ...]
) -> Callable[..., Any]:
    """Wrap `kernel`, a `method` of a function with output `shape`, so the output is a vector."""
    if len(shape) == 1 or method is Method.SPARSE_JACOBIAN:
        return kernel
    if method.spec.is_weighted or method is Method.VJP:
        k = 2 if method is Method.WEIGHTED_HVP else 1  # The argument in the shape of the output.
        return lambda *arguments: kernel(
            *arguments[:k], arguments[k].reshape(shape)[()], *arguments[k + 1 :]
        )

    def evaluate_value_and_jacobian(x: Array, *arguments: Any) -> tuple[Array, Array]:
        value, jacobian = kernel(x, *arguments)
        return value.reshape(-1), jacobian.reshape(-1, len(x))

    wrappers: dict[Method, Callable[..., Any]] = {
        Method.VALUE: lambda *arguments: kernel(*arguments).reshape(-1),
        Method.JACOBIAN: lambda x, *arguments: kernel(x, *arguments).reshape(-1, len(x)),
        Method.VALUE_AND_JACOBIAN: evaluate_value_and_jacobian,
        Method.JVP: lambda *arguments: kernel(*arguments).reshape(-1),
    }
    return wrappers[method]
