"""Sparse derivatives as arrays of values at a fixed pattern, straight from the kernels' terms."""

import operator
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from symjac.errors import TooLargeError, UnsupportedError
from symjac.ir.node import Node, toposort_nodes
from symjac.ir.ops import INPUT
from symjac.lowering.bounds_check import BoundsCheck
from symjac.lowering.method import Method
from symjac.optimize.validation import Array, IndexArray
from symjac.runtime.arguments import MAX_RESULT_SIZE, CallArguments
from symjac.runtime.dispatch import choose_kernel
from symjac.runtime.kernel_cache import KernelCache
from symjac.transforms.definition import FunctionDefinition
from symjac.transforms.weighted_sum import WeightedSum


class SparsePattern(NamedTuple):
    """The distinct entries of a matrix, and the function from a kernel's terms to their values."""

    rows: IndexArray
    columns: IndexArray
    sum_terms: Callable[[Array], Array]
    #: Whether the values depend on nothing but the signature's inputs.
    is_constant: bool


class HessianLayout:
    """The entries of the Lagrangian's Hessian: the objective's, then the constraints'.

    `lower_rows` and `lower_columns` list the lower triangle, and `rows` and `columns` both
    triangles. Repeated entries are summed.
    """

    def __init__(
        self,
        objective_rows: IndexArray,
        objective_columns: IndexArray,
        constraint_rows: IndexArray,
        constraint_columns: IndexArray,
        size: int,
    ) -> None:
        self.objective_rows, self.objective_columns = objective_rows, objective_columns
        self.lower_rows = rows = np.concatenate((objective_rows, constraint_rows))
        self.lower_columns = columns = np.concatenate((objective_columns, constraint_columns))
        (mirrored,) = (rows != columns).nonzero()
        self.rows = np.concatenate((rows, columns[mirrored]))
        self.columns = np.concatenate((columns, rows[mirrored]))
        #: The index of each entry in the lower triangle.
        self.lower_indices = np.concatenate((np.arange(rows.size), mirrored))
        #: `rows`, plus `size` for an entry of the constraints.
        self.grouped_rows = self.rows + size * (self.lower_indices >= objective_rows.size)


class DerivedKernelCache(KernelCache):
    """The kernels of a formula that has the signature and the array reads of `parent`."""

    def __init__(self, formula: FunctionDefinition, parent: KernelCache) -> None:
        super().__init__(formula, parent.name, parent.backend)
        self._parent = parent

    @classmethod
    def get_or_create(
        cls, parent: KernelCache, transform: Callable[..., FunctionDefinition], *arguments: Any
    ) -> KernelCache:
        """Return the kernels of `transform(parent.formula, *arguments)`, cached in `parent`."""
        key = (transform, *arguments)
        return parent.derived_caches.get(key) or parent.derived_caches.setdefault(
            key, cls(transform(parent.formula, *arguments), parent)
        )

    @cached_property
    def bounds_check(self) -> BoundsCheck:
        return self._parent.bounds_check


def evaluate_transform(
    call: CallArguments, transform: Callable[..., FunctionDefinition], x: Array
) -> Array:
    """Return the flat outputs at `x` of `transform` of the function of `call`."""
    cache = DerivedKernelCache.get_or_create(call.kernel_cache, transform)
    kernel = choose_kernel(cache, Method.VALUE, call.sizes, call.batch, False)
    values: Array = np.ravel(kernel.call(x, *call.batch.arguments[1:]))
    return values


class SparseKernel:
    """The Jacobian, or the lower triangle of the Hessian, for the arguments of `call`.

    With a `degree`, the function is the `WeightedSum` of the outputs, and `evaluate` takes weights.
    """

    def __init__(self, call: CallArguments, method: Method, degree: int = 0) -> None:
        cache = call.kernel_cache
        point, *self._arguments = call.batch.arguments
        weights = []
        if degree:
            weights = [np.zeros(call.sizes.evaluate_shape(cache.formula.dims))[()]] * degree
            cache = DerivedKernelCache.get_or_create(cache, WeightedSum, degree)
        self.rows, self.columns, self._sum_terms, is_constant = _get_pattern(
            cache, method, call, (point, *weights, *self._arguments)
        )
        self._constant_values = None if self.rows.size else np.empty(0)
        if self.rows.size:
            self._run = choose_kernel(cache, method, call.sizes, call.batch, False).call
            if is_constant:
                self._constant_values = self.evaluate(point, *weights)

    def evaluate(self, *point_and_weights: Any) -> Array:
        """Return the value of each entry of the pattern. The caller must not modify them."""
        if self._constant_values is not None:
            return self._constant_values
        return self._sum_terms(self._run(*point_and_weights, *self._arguments))


def _get_pattern(
    cache: KernelCache, method: Method, call: CallArguments, arguments: tuple[Any, ...]
) -> SparsePattern:
    """Return the pattern of `method`. It is cached if it depends on nothing but the sizes."""
    sizes, pattern_method = call.sizes, method.pattern_method
    cached_sizes, cached = cache.assemblers.get(pattern_method, (None, None))
    if cached_sizes == sizes.known_values:
        return cached  # type: ignore[no-any-return]
    (term_count,) = sizes.evaluate_shape(cache.get_program(method).outputs[0].dims)
    if term_count > MAX_RESULT_SIZE // 4:
        raise TooLargeError(
            f"the {method.spec.result_name} of {cache.name} has {term_count:,} terms, too many for "
            "a constrained problem; introduce a variable for each sum that couples many variables"
        )
    inputs = _collect_inputs(cache, pattern_method)
    is_constant = _collect_inputs(cache, method) <= set(cache.signature.inputs.values())
    if not inputs.isdisjoint(cache.signature.point.blocks.values()):
        raise UnsupportedError(
            f"{cache.name} reads a variable at an index that depends on the variables, but a "
            "constrained problem needs a fixed sparsity pattern"
        )
    rows = columns = np.empty(0, np.intp)
    if term_count:
        kernel = choose_kernel(cache, pattern_method, sizes, call.batch, False)
        rows, columns = (indices.astype(np.intp) for indices in kernel.call(*arguments))
    is_kept = rows >= (columns if method is Method.SPARSE_HESSIAN else 0)
    is_kept &= columns >= 0
    column_count = max(arguments[0].size, 1)
    entries, inverse = np.unique((rows * column_count + columns)[is_kept], return_inverse=True)
    if entries.size == inverse.size:  # No entry has two terms.
        select_terms = np.asarray if is_kept.all() else operator.itemgetter(is_kept.nonzero()[0])
        pattern = SparsePattern(rows[is_kept], columns[is_kept], select_terms, is_constant)
    else:
        entry_indices = np.full(term_count, entries.size)  # Dropped terms go to an extra entry.
        entry_indices[is_kept] = inverse
        sum_terms = partial(_sum_by_entry, entry_indices, entries.size)
        pattern = SparsePattern(
            entries // column_count, entries % column_count, sum_terms, is_constant
        )
    if inputs <= sizes.known_values.keys():
        cache.assemblers[pattern_method] = dict(sizes.known_values), pattern
    return pattern


def _collect_inputs(cache: KernelCache, method: Method) -> set[Node]:
    return {x for x in toposort_nodes(cache.get_program(method).get_roots()) if x.op is INPUT}


def _sum_by_entry(entry_indices: IndexArray, entry_count: int, terms: Array) -> Array:
    return np.bincount(entry_indices, terms, entry_count)[:entry_count]
