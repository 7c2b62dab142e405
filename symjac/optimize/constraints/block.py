"""One compiled function of constraint rows, bound to its parameters and the problem's variables."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, cast

import numpy as np
import sympy as sp
from sympy.matrices.expressions.matexpr import MatrixElement

from symjac.data.chunk_evaluator import get_objective_kernels, has_variable_dependent_index
from symjac.errors import InputError, OutOfRangeError
from symjac.frontend.convert_indexed import ARRAY_TYPES, get_entry_symbols, get_fixed_shape
from symjac.frontend.signature import get_input_name
from symjac.lowering.method import Method
from symjac.optimize.constraints.sparse_kernel import (
    DerivedKernelCache,
    SparseKernel,
    evaluate_transform,
)
from symjac.optimize.problem import Problem
from symjac.optimize.validation import Array, IndexArray
from symjac.runtime.arguments import CallArguments
from symjac.runtime.dispatch import choose_kernel
from symjac.runtime.kernel_cache import KernelCache
from symjac.transforms.surrogates import Desaturated
from symjac.transforms.term_magnitude import TermMagnitude


class Block:
    """The flattened outputs of `model`, as a function of the flat point of `problem`.

    `values` has the parameters of `model`. The outputs are repeated for each row of the values that
    have an extra leading axis.
    """

    def __init__(self, model: KernelCache, values: Mapping[Any, Array], problem: Problem) -> None:
        variables, signature = model.signature.variables, model.signature
        #: The index in the problem's point of each component of this block's; None if equal.
        self._columns: IndexArray | None = None
        point = problem.split_by_variable(problem.x0)
        if variables != problem.compiled.variables:
            indices = problem.split_by_variable(np.arange(problem.x0.size, dtype=float))
            located = [np.asarray(find_variable(x, indices), np.intp) for x in variables]
            self._columns = np.concatenate(located, axis=None)
            point = {x: problem.x0[index] for x, index in zip(variables, located, strict=True)}
        # This call validates the shapes and infers the sizes, which a flat point does not show.
        labelled_call = CallArguments(model, values, point, name="x0")
        inputs = dict(zip(signature.inputs, labelled_call.arrays[1:], strict=True))
        batch_shapes = {
            list(inputs)[k - 1]: shape for k, shape in labelled_call.batch.batch_shapes.items()
        }
        for symbol, shape in batch_shapes.items():
            if shape != labelled_call.batch.shape or len(shape) > 1:
                raise InputError(
                    f"{get_input_name(symbol)} has shape {inputs[symbol].shape}, but the values of "
                    "a constraint may have only one extra axis of rows, of equal length"
                )
        self.has_rows = bool(batch_shapes)
        self._cache = cache = get_objective_kernels(model, frozenset(batch_shapes), True)
        self._call = call = CallArguments(
            cache, inputs, labelled_call.arrays[0].ravel(), is_flat=True
        )
        call.validate_index_bounds()
        self.shape = call.sizes.evaluate_shape(cache.formula.dims)
        self.size = math.prod(self.shape)
        self._arguments = call.batch.arguments[1:]
        self._run_value = call.get_kernel(Method.VALUE).call
        self._checks_indices = has_variable_dependent_index(cache)

    @cached_property
    def segment_lengths(self) -> list[int]:
        """The length of each segment of the output, which must be a vector."""
        evaluate_shape = self._call.sizes.evaluate_shape
        return [evaluate_shape([(x,)])[0] if x else 1 for x in self._cache.formula.dims[0]]

    @cached_property
    def _jacobian(self) -> SparseKernel:
        return SparseKernel(self._call, Method.SPARSE_JACOBIAN)

    @cached_property
    def _hessian(self) -> SparseKernel:
        return SparseKernel(self._call, Method.SPARSE_HESSIAN, degree=1)

    @cached_property
    def jacobian_pattern(self) -> tuple[IndexArray, IndexArray]:
        return self._jacobian.rows, self._map_columns(self._jacobian.columns)

    @cached_property
    def hessian_pattern(self) -> tuple[IndexArray, IndexArray]:
        """The entries of the lower triangle."""
        rows, columns = map(self._map_columns, (self._hessian.rows, self._hessian.columns))
        return np.maximum(rows, columns), np.minimum(rows, columns)

    def evaluate(self, x: Array) -> Array:
        """Return the flattened outputs, or NaN if an index that depends on `x` is out of range."""
        if self._columns is not None:
            x = x[self._columns]
        if self._checks_indices:
            try:
                self._cache.run_bounds_check((x, *self._arguments), self._call.sizes)
            except OutOfRangeError:
                return np.full(self.size, math.nan)
        values: Array = self._run_value(x, *self._arguments).ravel()
        return values

    def evaluate_jacobian(self, x: Array) -> Array:
        """Return the entries at `jacobian_pattern`, where `evaluate` is finite."""
        return self._jacobian.evaluate(x if self._columns is None else x[self._columns])

    def evaluate_hessian(self, x: Array, multipliers: Array) -> Array:
        """Return the entries at `hessian_pattern` of the Hessian of Σ multipliers·outputs."""
        if len(self.shape) != 1:
            multipliers = multipliers.reshape(self.shape)[()]
        return self._hessian.evaluate(x if self._columns is None else x[self._columns], multipliers)

    @cached_property
    def _desaturated_cache(self) -> KernelCache:
        return DerivedKernelCache.get_or_create(self._cache, Desaturated)

    @property
    def desaturated(self) -> Desaturated:
        """The surrogate that does not underflow. It also tells whether there are kinks."""
        return cast(Desaturated, self._desaturated_cache.formula)

    def evaluate_term_magnitudes(self, x: Array) -> Array:
        """Return the sum of the magnitudes of the terms of each output."""
        x = x if self._columns is None else x[self._columns]
        return evaluate_transform(self._call, TermMagnitude, x)

    def evaluate_desaturated_gradient(self, x: Array, multipliers: Array) -> Array:
        """Return the gradient of Σ multipliers·outputs of `desaturated`, or 0 if it has kinks."""
        if not (self.desaturated.can_saturate and self.desaturated.is_analytic):
            return np.zeros(x.size)
        call, columns = self._call, self._map_columns(np.arange(self._call.arrays[0].size))
        kernel = choose_kernel(self._desaturated_cache, Method.VJP, call.sizes, call.batch, False)
        gradient = kernel.call(x[columns], multipliers.reshape(self.shape)[()], *self._arguments)
        return np.bincount(columns, np.ravel(gradient), x.size).astype(np.float64)

    def _map_columns(self, columns: IndexArray) -> IndexArray:
        return columns if self._columns is None else self._columns[columns]


class BlockStack:
    """The concatenated outputs of `blocks`, with the methods of `Block`."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        offsets = [0, *accumulate(block.size for block in blocks)]
        self._spans = list(zip(map(slice, offsets, offsets[1:]), blocks, strict=True))
        self._blocks = blocks
        self.jacobian_pattern = _join_patterns(
            (block.jacobian_pattern[0] + span.start, block.jacobian_pattern[1])
            for span, block in self._spans
        )
        self.hessian_pattern = _join_patterns(block.hessian_pattern for block in blocks)

    def evaluate(self, x: Array) -> Array:
        return np.concatenate([block.evaluate(x) for block in self._blocks])

    def evaluate_jacobian(self, x: Array) -> Array:
        return np.concatenate([block.evaluate_jacobian(x) for block in self._blocks])

    def evaluate_hessian(self, x: Array, multipliers: Array) -> Array:
        return np.concatenate(
            [block.evaluate_hessian(x, multipliers[span]) for span, block in self._spans]
        )


def _join_patterns(
    patterns: Iterable[tuple[IndexArray, IndexArray]],
) -> tuple[IndexArray, IndexArray]:
    rows, columns = map(np.concatenate, zip(*patterns, strict=True))
    return rows, columns


def find_variable(variable: Any, indices: Mapping[Any, Any]) -> Any:
    """Return the flat indices of `variable`, or None if it is not a part of the point.

    `indices` has those of the problem's variables. Either may list an array by its entries.
    """
    if variable in indices:
        return indices[variable]
    if isinstance(variable, sp.Indexed | MatrixElement):
        array, *position = variable.args
        if array in indices:
            index, shape = tuple(position[: indices[array].ndim]), indices[array].shape
            if len(index) < len(shape) or not all(map(sp.Lt, index, shape)):
                raise OutOfRangeError(f"{variable} is outside {array}, whose shape is {shape}")
            return indices[array][tuple(map(int, index))]
    elif isinstance(variable, ARRAY_TYPES) and (fixed_shape := get_fixed_shape(variable)):
        entries = get_entry_symbols(variable).values()
        if all(entry in indices for entry in entries):
            return np.reshape([indices[entry] for entry in entries], fixed_shape)
    return None
