"""Assembly of the closed forms of a tensor's blocks into one SymPy scalar, matrix or array."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, product
from typing import Any

import sympy as sp
from sympy.polys.matrices import DomainMatrix

from symjac.frontend.array_comprehension import Entrywise, EntrywiseArray, Flattened, unravel_index
from symjac.frontend.signature import get_input_name
from symjac.ir.block_tensor import BlockKey, Dimension, Tensor
from symjac.ir.builder import Graph
from symjac.ir.node import Index, Node, sort_indices
from symjac.symbolic.export_indexed import IndexedExporter
from symjac.symbolic.export_matrix import MatrixExporter
from symjac.symbolic.export_scalar import OpOverrides, ScalarExporter, export_shape
from symjac.symbolic.expression_builder import ONE, ZERO
from symjac.symbolic.index_names import IndexRenamer
from symjac.symbolic.unroll import Unroller, validate_term_count

_UNIT_DIMENSION: Dimension = ((),)
_MAX_EXPLICIT_ENTRIES = 400  # up to this size, the entries are more readable than their formula


class TensorExporter:
    """An exporter of tensors in the user's symbols. `names` and `overrides` go to `ScalarExporter`.

    Array axes are zero-based, except the indices in `numbered`, which keep the user's start.
    """

    def __init__(
        self,
        g: Graph,
        names: Mapping[Node, Any] | None = None,
        overrides: OpOverrides | None = None,
        unroll_all: bool = False,
        user_start_indices: Collection[Index] = (),
    ) -> None:
        self.g = g
        self._unroll_all = unroll_all
        self._user_start_indices = user_start_indices
        self._names, self._overrides = names or {}, overrides
        self._scalar_exporter = ScalarExporter(names, overrides)

    @cached_property
    def _indexed_exporter(self) -> IndexedExporter:
        return IndexedExporter(self.g, self._names, self._overrides)

    @cached_property
    def _unroller(self) -> Unroller:
        return Unroller(self._indexed_exporter.builder, self._unroll_all)

    @cached_property
    def _matrix_exporter(self) -> MatrixExporter:
        return MatrixExporter(self._indexed_exporter.builder)

    @cached_property
    def _index_renamer(self) -> IndexRenamer:
        g, exporter = self.g, self._indexed_exporter
        reserved_names = {
            *map(get_input_name, g.inputs),
            *map(get_input_name, self._names.values()),
        }
        zero_based = {
            exporter.export_index(axis)
            for leaf in g.inputs.values()
            for axis in leaf.free
            if axis not in self._user_start_indices
        }
        return IndexRenamer(exporter.builder, reserved_names, zero_based)

    @cached_property
    def _uses_matrix_notation(self) -> bool:
        return not self._unroll_all and any(isinstance(x, sp.MatrixSymbol) for x in self.g.inputs)

    def export_tensor(self, tensor: Tensor, as_row: bool = False) -> Any:
        """Return the closed form of `tensor`. A vector is a column unless `as_row` is True."""
        shape, nodes = export_shape(self.g, tensor.dims), list(tensor.blocks.values())
        if not self.g.slot_count:
            entries = dict(
                zip(tensor.blocks, self._scalar_exporter.export_nodes(nodes), strict=True)
            )
            return build_explicit_tensor(entries, shape, as_row)
        blocks = dict(zip(tensor.blocks, self._indexed_exporter.export_nodes(nodes), strict=True))
        is_fixed = all(isinstance(length, int) for length in shape)
        is_small = is_fixed and math.prod(shape) <= _MAX_EXPLICIT_ENTRIES
        if not (tensor.is_scalarized or (is_fixed and self._unroll_all)):
            if len(shape) > 2 and not is_small:
                return self._build_array(tensor, blocks, shape)
            if len(shape) <= 2 and (self._uses_matrix_notation or not is_small):
                matrix = self._build_block_matrix(tensor, blocks, as_row)
                if not is_small or not matrix.has(Entrywise, Flattened):
                    return matrix
        return build_explicit_tensor(self._unroll_entries(tensor, blocks, shape), shape, as_row)

    def _build_block_matrix(
        self, tensor: Tensor, blocks: Mapping[BlockKey, Any], as_row: bool
    ) -> Any:
        dims = (_UNIT_DIMENSION, *tensor.dims) if as_row else tensor.dims
        row_dim, column_dim = (*dims, _UNIT_DIMENSION)[:2]

        def get_block(row: int, column: int) -> Any:
            key = (column,) if as_row else (row, column)
            return blocks.get(key[: len(tensor.dims)], ZERO)

        grid = [
            [
                self._build_matrix(get_block(row, column), row_axes, column_axes)
                for column, column_axes in enumerate(column_dim)
            ]
            for row, row_axes in enumerate(row_dim)
        ]
        return grid[0][0] if len(row_dim) == len(column_dim) == 1 else sp.BlockMatrix(grid)

    def export_block(self, node: Node, axes: Sequence[Index]) -> Any:
        """Return `node` over `axes` as a scalar, or in matrix or index notation, never unrolled."""
        exporter = self._indexed_exporter if self.g.slot_count else self._scalar_exporter
        return self._bind_axes(exporter.export_nodes([node])[0], axes)

    def export_definition(self, node: Node) -> Any:
        """Return the expression that the name of `node` denotes, in the same form as a block."""
        exporter = self._indexed_exporter if self.g.slot_count else self._scalar_exporter
        return self._bind_axes(exporter.export_definition(node), sort_indices(node.free))

    def _bind_axes(self, expr: Any, axes: Sequence[Index]) -> Any:
        """Return the scalar, matrix or array whose entries are `expr` over `axes`."""
        if not axes:
            return self._finalize_scalar(expr) if self.g.slot_count else expr
        if len(axes) <= 2:
            return self._build_matrix(expr, axes[:1], axes[1:])
        indices = [self._indexed_exporter.export_index(axis) for axis in axes]
        return self._build_comprehension(EntrywiseArray, expr, indices)

    def _finalize_scalar(self, expr: Any) -> Any:
        return self._index_renamer.rename_indices(self._simplify_expr(expr, ()))

    def _simplify_expr(self, expr: Any, indices: Sequence[Any]) -> Any:
        simplify = self._indexed_exporter.piecewise_simplifier.simplify
        expr = simplify(expr, indices)
        unrolled = self._unroller.unroll_expr(expr)
        if unrolled is not expr:
            expr = simplify(unrolled, indices)
        return self._matrix_exporter.convert_scalar(expr) if self._uses_matrix_notation else expr

    def _build_comprehension(
        self, cls: Any, expr: Any, indices: Sequence[Any], *extra_args: Any
    ) -> Any:
        limits = map(self._indexed_exporter.builder.get_full_range, indices)
        term = self._simplify_expr(expr, indices)
        return self._index_renamer.rename_indices(cls(term, *extra_args, *limits))

    def _unroll_entries(
        self, tensor: Tensor, blocks: Mapping[BlockKey, Any], shape: Sequence[int]
    ) -> dict[BlockKey, Any]:
        """Return the closed form of each entry of `blocks`, by its index in `tensor`."""
        builder, entries = self._indexed_exporter.builder, {}
        if not tensor.is_scalarized:
            validate_term_count(math.prod(shape))
        offsets = [
            list(accumulate((export_shape(self.g, [(segment,)])[0] for segment in dim), initial=0))
            for dim in tensor.dims
        ]
        for key, expr in blocks.items():
            indices = [
                self._indexed_exporter.export_index(axis) for axis in tensor.get_block_axes(key)
            ]
            tensor_indices = product(
                *(range(start[k], start[k + 1]) for start, k in zip(offsets, key, strict=True))
            )
            block_indices = product(*(map(sp.Integer, range(builder.lengths[x])) for x in indices))
            for tensor_index, block_index in zip(tensor_indices, block_indices, strict=True):
                entry = builder.substitute_indices(
                    expr, dict(zip(indices, block_index, strict=True))
                )
                entries[tensor_index] = self._finalize_scalar(entry)
        return entries

    def _build_matrix(
        self, expr: Any, row_axes: Sequence[Index], column_axes: Sequence[Index]
    ) -> Any:
        """Return one matrix block, whose entries are `expr` over `row_axes` and `column_axes`."""
        exporter = self._indexed_exporter
        indices = [exporter.export_index(axis) for axis in (*row_axes, *column_axes)]
        if expr is ZERO:
            return sp.ZeroMatrix(*export_shape(self.g, [(tuple(row_axes),), (tuple(column_axes),)]))
        if not indices:
            return sp.ImmutableMatrix([self._finalize_scalar(expr)])
        if len(row_axes) > 1 or len(column_axes) > 1:
            return self._build_comprehension(Flattened, expr, indices, len(row_axes))
        if self._uses_matrix_notation:
            row = indices[0] if row_axes else None
            column = indices[-1] if column_axes else None
            term = exporter.piecewise_simplifier.simplify(expr, indices)
            matrix = self._matrix_exporter.convert_matrix(term, row, column)
            if matrix is not None:
                return self._index_renamer.rename_indices(matrix)
        comprehension = self._build_comprehension(Entrywise, expr, indices)
        return comprehension if row_axes else sp.Transpose(comprehension)

    def _build_array(
        self, tensor: Tensor, blocks: Mapping[BlockKey, Any], shape: Sequence[Any]
    ) -> Any:
        """Return an array whose term is the sum of `blocks`, each guarded by its index ranges."""
        exporter = self._indexed_exporter
        builder = exporter.builder
        indices = []
        for dim, length in zip(tensor.dims, shape, strict=True):
            if len(dim) == len(dim[0]) == 1:
                indices.append(exporter.export_index(dim[0][0]))
            else:
                indices.append(builder.create_index(sp.S(length)))
        terms = []
        for key, expr in blocks.items():
            values: dict[Any, Any] = {}
            guards = []
            for dim, k, flat_index in zip(tensor.dims, key, indices, strict=True):
                start, end = export_shape(self.g, [dim[:k], dim[: k + 1]])
                block_indices = [exporter.export_index(axis) for axis in dim[k]]
                block_shape = [builder.lengths[x] for x in block_indices]
                subscripts = unravel_index(flat_index - start, block_shape)
                values.update(zip(block_indices, subscripts, strict=True))
                guards += builder.build_range_guards(flat_index, start, end - ONE)
            terms.append(builder.mul([builder.substitute_indices(expr, values), *guards]))
        return self._build_comprehension(EntrywiseArray, builder.add(terms), indices)


def build_explicit_tensor(
    entries: Mapping[BlockKey, Any], shape: Sequence[int], as_row: bool = False
) -> Any:
    """Return the scalar, `Matrix` or `Array` of `shape` with `entries`, and zeros elsewhere."""
    if not shape:
        return entries.get((), ZERO)
    if len(shape) > 2:
        flat = [entries.get(key, ZERO) for key in product(*map(range, shape))]
        return sp.ImmutableDenseNDimArray(flat, shape)
    rows: dict[int, dict[int, Any]] = {}
    for key, entry in entries.items():
        if entry is not ZERO:
            row, column = (0, *key) if as_row else (*key, 0)[:2]
            rows.setdefault(row, {})[column] = entry
    matrix_shape = (1, *shape) if as_row else (*shape, 1)[:2]
    if all(entry.is_Rational for entry in entries.values()):
        return sp.Matrix(*matrix_shape, lambda i, j: rows.get(i, {}).get(j, ZERO))
    # The public constructors traverse every entry.
    return sp.Matrix._fromrep(DomainMatrix(rows, matrix_shape, sp.EXRAW))
