"""Finds the array reads that cannot be proved in range, and the condition of each."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from symjac.frontend.signature import get_input_name
from symjac.ir import ops
from symjac.ir.affine import build_range_conditions, get_integer_value, is_in_range
from symjac.ir.block_tensor import Tensor, rewrite_tensor
from symjac.ir.builder import Graph
from symjac.ir.node import Index, Node, find_dependents, sort_indices, toposort_nodes
from symjac.ir.op import Kind, Op, Trait
from symjac.ir.ops import get_index_map

# args = (value, *shape operands): a value substituted for an array. Its own reads are checked
# elsewhere. The other operands keep the array's axes, so that reads of it are still checked.
SUBSTITUTED = Op(
    "substituted",
    traits=frozenset([Trait.NUMERIC_ONLY]),
    is_locally_constant=True,
    expand=lambda g, node: node.args[0],
)
_LOWEST_INDEX = -1e300


class Read(NamedTuple):
    """One axis of a take whose `position` may be outside that axis."""

    take: Node
    axis: Index
    position: Node
    # The condition under which the value read is used, as far as it is free of the variables.
    is_live: Node
    is_guarded: bool

    def build_invalid_index(self, g: Graph, condition: Node) -> Node:
        """Return the largest invalid position at which `condition` holds, or -inf if none is."""
        position = self.position
        is_integer = g.apply_comparison(ops.EQUAL, g.apply_op(ops.FLOOR, position), position)
        is_valid = g.all_of([*build_range_conditions(g, position, self.axis.size), is_integer])
        invalid_index = g.where(
            g.all_of((condition, g.logical_not(is_valid))),
            g.apply_op(ops.MAX, position, g.const(_LOWEST_INDEX)),
            g.const(-math.inf),
        )
        return g.apply_over_axes(ops.REDUCE_MAX, invalid_index, sort_indices(invalid_index.free))

    def format_array(self) -> str:
        """Return the array's name for an error message, with the axis if it has several."""
        source = self.take.args[0]
        while source.op is SUBSTITUTED:
            source = source.args[-1]
        if source.op is not ops.INPUT:
            return "a matrix or a list of entries"
        symbol, axes = source.symbol, source.axes
        if len(axes) == 1:
            return get_input_name(symbol)
        return f"{get_input_name(symbol)} along axis {axes.index(self.axis)}"


def has_unproven_reads(tensor: Tensor) -> bool:
    """Return True if `tensor` reads an array at a position that may be out of range."""
    if not tensor.graph.slot_count:
        return False
    g = tensor.graph.fork()
    return any(_get_unproven_positions(g, x) for x in toposort_nodes(tensor.blocks.values()))


def guard_unproven_reads(tensor: Tensor) -> Tensor:
    """Return `tensor` with each read under its own range check, so that any part stands alone."""
    g = tensor.graph.fork()

    def guard_read(node: Node) -> Node:
        positions = _get_unproven_positions(g, node)
        conditions = (x for axis, at in positions for x in build_range_conditions(g, at, axis.size))
        return g.select_or_zero(g.all_of(conditions), node)

    return rewrite_tensor(g, tensor, guard_read)


def find_unproven_reads(g: Graph, source: Tensor, variables: Iterable[Node]) -> list[Read]:
    """Return the reads under the scalar `source` that may be out of range at some size."""
    root = source.as_scalar(g)
    nodes = toposort_nodes([root])
    varying = find_dependents(nodes, variables)
    reads: list[Read] = []
    uses: dict[Node, list[Node]] = {root: [g.true]}
    guarded: set[Node] = set()
    for node in reversed(nodes):
        if node not in uses or node.op is SUBSTITUTED:
            continue
        is_live = g.any_of(uses[node])
        for axis, position in _get_unproven_positions(g, node):
            reads.append(Read(node, axis, position, is_live, node in guarded))
        if node.op.kind is Kind.REDUCTION:
            is_live = g.all_of([is_live, *(g.less_than(g.zero, index.size) for index in node.axes)])
        for k, operand in enumerate(node.args):
            guard = _get_operand_guard(g, node, k, varying)
            if node in guarded or guard is not g.true:
                guarded.add(operand)
            is_used = g.all_of((is_live, guard))
            dropped = is_used.free - operand.free
            if k == 0 and node.op.kind is Kind.GATHER_SCATTER:
                dropped = is_used.free
            elif node.op.kind is Kind.ARRAY_PRIMITIVE:
                dropped |= is_used.free.intersection(node.axes)
            uses.setdefault(operand, []).append(
                g.apply_over_axes(ops.ANY, is_used, sort_indices(dropped))
            )
    return _drop_implied_reads(g, reads[::-1])


def _get_unproven_positions(g: Graph, node: Node) -> list[tuple[Index, Node]]:
    if node.op is not ops.TAKE:
        return []
    return [
        (axis, at) for axis, at in get_index_map(node).items() if not is_in_range(g, at, axis.size)
    ]


def _get_operand_guard(g: Graph, node: Node, k: int, varying: set[Node]) -> Node:
    """Return a condition, free of `varying` nodes, without which `node.args[k]` is not used."""
    parts: list[Node] = []
    if node.op is ops.WHERE and k:
        test = node.args[0]
        if test.op is (ops.AND if k == 1 else ops.OR):
            parts = list(test.args)
        parts = [part if k == 1 else g.logical_not(part) for part in parts or [test]]
    elif node.op in (ops.AND, ops.OR):
        plain = [x for x in node.args if all(y.op is not ops.TAKE for y in toposort_nodes([x]))]
        parts = [
            x if node.op is ops.AND else g.logical_not(x) for x in plain if x is not node.args[k]
        ]
    return g.all_of(part for part in parts if varying.isdisjoint((part, *part.args)))


def _drop_implied_reads(g: Graph, reads: list[Read]) -> list[Read]:
    """Of the unconditional reads at constant indices along one axis, keep the largest only."""
    largest: dict[tuple[Node, Index], Read] = {}
    others = []
    for read in reads:
        index, key = get_integer_value(read.position), (read.take.args[0], read.axis)
        if index is None or index < 0 or read.is_live is not g.true:
            others.append(read)
        elif index > largest.setdefault(key, read).position.value:
            largest[key] = read
    return [*others, *largest.values()]
