"""Conversion of arrays, indexed reads, and sums and products over a range."""

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import sympy as sp

from symjac.errors import InputError, InputTypeError, OutOfRangeError, UnsupportedError
from symjac.frontend.convert_scalar import (
    Converter,
    Scope,
    converts,
    get_no_operands,
    iter_subexpressions,
)
from symjac.ir.affine import (
    build_affine_sum,
    get_integer_value,
    infer_position_bounds,
    to_affine_form,
)
from symjac.ir.block_tensor import BlockKey, Tensor
from symjac.ir.builder import Graph
from symjac.ir.gather_scatter import build_take, stack_entries
from symjac.ir.node import Index, Node, toposort_nodes
from symjac.ir.ops import CONST, INPUT, LESS_EQUAL, MOD, TAKE, get_index_map
from symjac.ir.products import PRODUCT

ARRAY_TYPES = (sp.IndexedBase, sp.MatrixSymbol)


class DynamicIndexError(Exception):
    """A tentatively scalarized array is read at a non-constant index."""


class AxisLength(NamedTuple):
    """The input symbol for the length of an axis that `array` does not declare."""

    array: Any
    axis: int

    @property
    def name(self) -> str:
        return f"{self.array}.shape[{self.axis}]"


def get_declared_shape(array: Any) -> tuple[Any, ...] | None:
    """Return the shape of `array`, or None if it declares none. An n×1 matrix has shape (n,)."""
    if isinstance(array, sp.MatrixSymbol):
        return tuple(array.shape[:1] if array.cols == 1 else array.shape)
    return None if array.shape is None else tuple(array.shape)


def get_fixed_shape(array: Any) -> tuple[int, ...] | None:
    """Return the declared shape of `array` if every size is an integer, else None."""
    shape = get_declared_shape(array)
    if shape is None or not all(sp.S(size).is_Integer for size in shape):
        return None
    return tuple(map(int, shape))


def get_entry_symbol(array: Any, position: Sequence[int]) -> Any:
    """Return the SymPy symbol for the entry of `array` at `position`."""
    if isinstance(array, sp.MatrixSymbol):
        return array[(*position, 0)[:2]]
    return array[tuple(position)]


def get_entry_symbols(array: Any) -> dict[BlockKey, Any]:
    """Return the entry symbols of a fixed-shape `array`, keyed by position, in C order."""
    return {
        key: get_entry_symbol(array, key)
        for key in product(*map(range, get_declared_shape(array) or ()))
    }


def convert_size(converter: Converter, size: Any, scope: Scope | None = None) -> Node:
    """Return the node of `size`, which must not depend on a summation index."""
    if isinstance(size, AxisLength):
        return converter.get_input(size)
    node = build_affine_sum(
        converter.g, converter.convert_scalar(sp.S(size) if isinstance(size, int) else size, scope)
    )
    if node.free:
        raise UnsupportedError(f"the size {size} depends on a summation index")
    if node.op is CONST and (node.value % 1 or node.value < 0):
        raise InputError(f"a size must be a whole number, not {size}")
    return node


def get_array_input(converter: Converter, array: Any, rank: int | None = None) -> Node:
    """Return the array-valued input node of `array`, which is read with `rank` indices."""
    g = converter.g
    if array not in g.inputs:
        shape = get_declared_shape(array) or converter.inferred_shapes.get(array)
        if shape is None:
            shape = tuple(AxisLength(array, axis) for axis in range(rank or 0))
        axes: list[Index] = []
        for size in shape:
            axes.append(g.get_shared_index(convert_size(converter, size), axes))
            if axes[-1].size.op is INPUT:
                g.length_inputs.add(axes[-1].size)
        g.add_input(array, tuple(axes))
    node = g.inputs[array]
    if rank is not None and rank != len(node.axes):
        raise InputError(f"{array} is read with {rank} and with {len(node.axes)} indices")
    return node


def read_array(converter: Converter, array: Any, positions: Sequence[Node]) -> Node:
    """Return the node of `array[positions]`."""
    g = converter.g
    positions = [build_affine_sum(g, position) for position in positions]
    if array not in converter.scalarized_arrays:
        node = get_array_input(converter, array, len(positions))
        return build_take(g, node, dict(zip(node.axes, positions, strict=True)))
    constant_indices = [
        value for position in positions if (value := get_integer_value(position)) is not None
    ]
    if len(constant_indices) == len(positions):
        if _is_in_range(array, constant_indices):
            return converter.get_input(get_entry_symbol(array, constant_indices))
        return converter.get_input(OutOfRangeRead(array, *constant_indices))
    if array in converter.tentative_arrays:
        raise DynamicIndexError(array)
    extents = _get_extents(converter, array)
    axes = tuple(g.make_fresh_index(g.const(extent)) for extent in extents)
    entries = {
        key: converter.get_input(get_entry_symbol(array, key))
        for key in product(*map(range, extents))
    }
    return build_take(g, stack_entries(g, entries, axes), dict(zip(axes, positions, strict=True)))


class OutOfRangeRead:
    """An out-of-range read of a scalarized array: an error unless a condition eliminates it."""

    def __init__(self, array: Any, *position: int) -> None:
        shape = get_declared_shape(array)
        indices = ", ".join(map(str, position))
        detail = f", whose shape is {shape}" if shape else "; indices start at 0"
        self.error = OutOfRangeError(f"{array}[{indices}] is outside {array}{detail}")


def _is_in_range(array: Any, position: Sequence[int]) -> bool:
    shape = get_declared_shape(array) or [sp.oo] * len(position)
    return all(
        index >= 0 and not (size.is_number and index >= size)
        for index, size in zip(position, map(sp.S, shape), strict=True)
    )


def _get_extents(converter: Converter, array: Any) -> Sequence[int]:
    if get_declared_shape(array) is None:
        entry_indices = [entry.indices for entry in converter.scalarized_arrays[array]]
        return [int(max(column)) + 1 for column in zip(*entry_indices, strict=True)]
    shape = get_fixed_shape(array)
    if shape is None:
        raise InputError(
            f"entries of {array} are listed as variables, but its size is symbolic; "
            f"list {array} itself"
        )
    return shape


@converts(sp.Indexed, operands=lambda expr: expr.indices)
def _convert_indexed(converter: Converter, scope: Scope, expr: Any, positions: list[Node]) -> Node:
    array = expr.base
    if isinstance(array, sp.IndexedBase) and isinstance(array.label, sp.MatrixSymbol):
        array = array.label
    if not isinstance(array, ARRAY_TYPES):
        raise UnsupportedError(f"an index into a {type(array).__name__} has no numeric form")
    return read_array(converter, array, positions)


@converts(sp.IndexedBase, operands=get_no_operands)
def _raise_missing_index(converter: Converter, scope: Scope, expr: Any, _: list[Node]) -> Node:
    raise InputTypeError(f"the array {expr} is used without an index; write {expr}[i] under a Sum")


def narrow_scope(converter: Converter, scope: Scope, expr: Any, limits: Sequence[Any]) -> Scope:
    """Return `scope` without the symbols that `expr` does not use or that `limits` rebind.

    The sums in `expr` can then reuse the dropped indices, and share nodes with the enclosing sums.
    """
    if not scope.bindings:
        return scope
    used_symbols = {
        part for part in iter_subexpressions([expr]) if isinstance(part, sp.Symbol | sp.Idx)
    }
    limit_symbols = {part for limit in limits for part in iter_subexpressions(limit[1:])}
    used_symbols -= {limit[0] for limit in limits} - limit_symbols
    return converter.get_scope(
        {name: node for name, node in scope.bindings.items() if name in used_symbols}
    )


def bind_symbol(converter: Converter, scope: Scope, symbol: Any, value: Node) -> Scope:
    """Return `scope` extended with `symbol` bound to `value`."""
    # SymPy lets a Sum over Idx("i") bind the plain symbol i too.
    names = (symbol, symbol.label) if isinstance(symbol, sp.Idx) else (symbol,)
    return converter.get_scope({**scope.bindings, **dict.fromkeys(names, value)})


def bind_range(converter: Converter, scope: Scope, limit: Any) -> tuple[Scope, Index, Node]:
    """Bind the symbol of `limit`. Return the inner scope, its index and the in-range condition.

    A range whose length depends on an outer index is widened to cover every value of that index.
    """
    g = converter.g
    symbol, first, last = limit[0], *_convert_limits(converter, scope, limit)
    start, size, in_range = first, build_affine_sum(g, last, g.neg(first), shift=1), g.true
    is_ragged = bool(size.free)
    if is_ragged:
        # A modulus is a length, even if the array of that length has not been read yet.
        g.length_inputs.update(
            x.args[1] for x in toposort_nodes([size]) if x.op is MOD and x.args[1].op is INPUT
        )
        first_bounds, last_bounds = infer_position_bounds(g, first), infer_position_bounds(g, last)
        if first_bounds is None or last_bounds is None:
            raise UnsupportedError(
                f"the limits of {symbol} depend on data; sum over the whole range and select "
                "terms with Piecewise, or use an array of group numbers as an index"
            )
        start, size = (
            first_bounds[0],
            build_affine_sum(g, last_bounds[1], g.neg(first_bounds[0]), shift=1),
        )
    index = g.get_shared_index(
        g.zero if (get_integer_value(size) or 0) < 0 else size, scope.indices
    )
    g.index_labels.setdefault(index, (symbol, g.zero if start.free else start))
    value = build_affine_sum(g, index, start)
    if is_ragged:
        inequalities = []
        if first.free:
            inequalities.append((first, value))
        if last.free:
            inequalities.append((value, last))
        in_range = g.all_of(g.apply_comparison(LESS_EQUAL, low, high) for low, high in inequalities)
    return bind_symbol(converter, scope, symbol, value), index, in_range


def _convert_limits(converter: Converter, scope: Scope, limit: Any) -> list[Node]:
    """Return the nodes of the inclusive lower and upper endpoints of `limit`."""
    if len(limit) != 3 or any(endpoint in (sp.oo, -sp.oo) for endpoint in limit[1:]):
        raise UnsupportedError(f"the range of {limit[0]} needs two finite limits")
    endpoints = [
        build_affine_sum(converter.g, converter.convert_scalar(endpoint, scope))
        for endpoint in limit[1:]
    ]
    if any(atom and atom.op is CONST for atom in to_affine_form(converter.g.subtract(*endpoints))):
        raise InputError(f"the limits of {limit[0]} must differ by a whole number")
    return endpoints


@converts(sp.Sum, sp.Product, operands=get_no_operands)
def _convert_reduction(converter: Converter, scope: Scope, expr: Any, _: list[Node]) -> Node:
    converter.g.has_ranges = True
    scalarized = converter.scalarized_arrays.keys() - converter.tentative_arrays
    unroll = bool(scalarized) and any(
        isinstance(part, ARRAY_TYPES) and part in scalarized
        for part in iter_subexpressions([expr.function])
    )
    return _build_reduction(
        converter, narrow_scope(converter, scope, expr, expr.limits), expr, expr.limits, unroll
    )


def _build_reduction(
    converter: Converter, scope: Scope, expr: Any, limits: Any, unroll: bool
) -> Node:
    """Return the sum or product of `expr.function` over `limits`, the outermost last."""
    g = converter.g
    if not limits:
        return converter.convert_scalar(expr.function, scope)
    *inner, limit = limits
    is_sum = isinstance(expr, sp.Sum)
    first, last = map(get_integer_value, _convert_limits(converter, scope, limit))
    if unroll and first is not None and last is not None:
        terms = [
            _build_reduction(
                converter,
                bind_symbol(converter, scope, limit[0], g.const(value)),
                expr,
                inner,
                unroll,
            )
            for value in range(first, last + 1)
        ]
        return g.add(terms) if is_sum else g.mul(terms)
    scope, index, in_range = bind_range(converter, scope, limit)
    body = _build_reduction(converter, scope, expr, inner, unroll)
    if is_sum:
        return g.sum_over(g.select_or_zero(in_range, body), (index,))
    return g.apply_over_axes(PRODUCT, g.where(in_range, body, g.one), (index,))


def infer_shapes(value: Tensor) -> dict[Any, tuple[Any, ...]]:
    """Return shapes for arrays that declare none: x[i] for i from 0 to N - 1 has length N."""
    g = value.graph
    if not any(isinstance(symbol, AxisLength) for symbol in g.inputs):
        return {}
    read_bounds: dict[AxisLength, list[tuple[Node, Node] | None]] = {}
    for node in toposort_nodes(value.blocks.values()):
        if node.op is TAKE:
            for axis, position in get_index_map(node).items():
                if axis.size.op is INPUT and isinstance(axis.size.symbol, AxisLength):
                    read_bounds.setdefault(axis.size.symbol, []).append(
                        infer_position_bounds(g, position)
                    )
    sizes = {
        length: size
        for length, index_bounds in read_bounds.items()
        if (size := _infer_length(g, index_bounds))
    }
    return {
        array: tuple(
            sizes.get(AxisLength(array, k), AxisLength(array, k))
            for k in range(len(g.inputs[array].axes))
        )
        for array in {length.array for length in sizes}
    }


def _infer_length(g: Graph, index_bounds: list[tuple[Node, Node] | None]) -> Any:
    """Return the length N + c that `index_bounds` cover exactly, or None if it is ambiguous."""
    if None in index_bounds:
        return None
    lows, highs = zip(*filter(None, index_bounds), strict=True)
    if g.zero not in lows or any((get_integer_value(low) or 0) < 0 for low in lows):
        return None
    ends = [to_affine_form(build_affine_sum(g, high, shift=1)) for high in highs]
    shifts = {end.pop(None, 0) for end in ends if end.keys() - {None}}
    symbolic_terms = {tuple(end.items()) for end in ends if end.keys() - {None}}
    # Under a condition, the read with the largest index may never execute.
    if len(symbolic_terms) != 1 or (g.has_branches and len(shifts) > 1):
        return None
    (atom, scale), *other_terms = symbolic_terms.pop()
    if other_terms or scale != 1 or atom is None or atom.op is not INPUT:
        return None
    return atom.symbol + max(shifts)
