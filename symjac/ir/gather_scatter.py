"""Builds takes (gathers) and scatters, and rebuilds a node on new operands."""

from collections.abc import Iterable, Mapping

from symjac.errors import UnsupportedError
from symjac.ir.affine import build_affine_sum
from symjac.ir.builder import Graph
from symjac.ir.node import ArrayNode, Index, Node, sort_indices
from symjac.ir.op import Kind
from symjac.ir.ops import (
    NEG,
    SCATTER,
    SUM,
    TAKE,
    get_index_map,
)

# Maps each key index to the position that is substituted for it.
type IndexMap = Mapping[Index, Node]


def get_index_renaming(node: Node) -> dict[Index, Index]:
    """Return the new index for each key if `node` is a take that only renames, otherwise {}."""
    if node.op is not TAKE or len(node.free) != len(node.args[0].free):
        return {}
    index_map = get_index_map(node).items()
    renames = {
        key: position
        for key, position in index_map
        if isinstance(position, Index) and position.size is key.size
    }
    return renames if len(renames) == len(index_map) else {}


def collect_free_indices(nodes: Iterable[Node]) -> frozenset[Index]:
    return frozenset().union(*(node.free for node in nodes))


def build_take(g: Graph, body: Node, index_map: IndexMap) -> Node:
    """Return `body` with all keys of `index_map` set to their positions simultaneously."""
    index_map = {
        key: position
        for key, position in index_map.items()
        if key in body.free and position is not key
    }
    if not index_map:
        return body
    if isinstance(body, Index):
        return index_map[body]
    if body.op is NEG:
        return g.neg(build_take(g, body.args[0], index_map))
    if body.op is TAKE:
        inner = {
            key: apply_index_map(g, position, index_map)
            for key, position in get_index_map(body).items()
        }
        return build_take(g, body.args[0], {**index_map, **inner})
    keys = sort_indices(index_map)
    positions = [index_map[key] for key in keys]
    free = body.free.difference(keys) | collect_free_indices(positions)
    return g.make_array_node(TAKE, (body, *positions), keys, free)


def apply_index_map(g: Graph, position: Node, index_map: IndexMap) -> Node:
    """Apply `index_map` to `position`, through its arithmetic so that it remains affine."""
    if position.free.isdisjoint(index_map):
        return position
    if position.op.kind is not Kind.ELEMENTWISE:
        return build_take(g, position, index_map)
    result = rebuild_node(
        g, position, tuple(apply_index_map(g, arg, index_map) for arg in position.args)
    )
    return result if result.op.is_boolean else build_affine_sum(g, result)


def build_scatter(g: Graph, body: Node, summed_axes: Iterable[Index], index_map: IndexMap) -> Node:
    """Return the sum over `summed_axes` of `body`, added where each key equals its position.

    Without `summed_axes`, this is `body` times a Kronecker delta for each key of `index_map`.
    """
    summed_axes = frozenset(summed_axes)
    position_axes = summed_axes & collect_free_indices(index_map.values())
    body = g.sum_over(body, summed_axes - position_axes)
    if body is g.zero or not index_map:
        return body
    renames = {
        position: key
        for key, position in index_map.items()
        if isinstance(position, Index) and position in position_axes and position.size is key.size
    }
    if len(renames) == len(index_map):
        return build_take(g, body, renames)
    keys = sort_indices(index_map)
    positions = [index_map[key] for key in keys]
    free = ((body.free | collect_free_indices(positions)) - position_axes).union(keys)
    return g.make_array_node(SCATTER, (body, *positions), keys, free, sort_indices(position_axes))


def stack_entries(
    g: Graph, entries: Mapping[tuple[int, ...], Node], axes: tuple[Index, ...]
) -> Node:
    """Return the array over `axes` that has `entries` at their positions, and zero elsewhere."""
    return g.add(
        build_scatter(g, entry, (), dict(zip(axes, map(g.const, position), strict=True)))
        for position, entry in entries.items()
    )


def rebuild_node(
    g: Graph, node: Node, args: tuple[Node, ...], renames: Mapping[Index, Index] | None = None
) -> Node:
    """Return the operation of `node` on `args`, simplified, with `renames` applied to its axes."""
    op = node.op
    if op.kind is Kind.ELEMENTWISE:
        return g.apply_op(op, *args) if op.simplify is None else op.simplify(g, args)
    axes, summed_axes = node.axes, node.summed_axes
    if renames:
        axes, summed_axes = (
            tuple(renames.get(x, x) for x in indices) for indices in (axes, summed_axes)
        )
    if op is TAKE:
        return build_take(g, args[0], dict(zip(axes, args[1:], strict=True)))
    if op is SCATTER:
        return build_scatter(g, args[0], summed_axes, dict(zip(axes, args[1:], strict=True)))
    if op.kind is Kind.ARRAY_PRIMITIVE:
        return g.apply_primitive(op, args, axes, node.result_index)
    if op.kind is not Kind.REDUCTION or len(args) != 1:
        raise UnsupportedError(f"the operation {op.name} has no rule to rebuild it on new operands")
    return g.sum_over(args[0], axes) if op is SUM else g.apply_over_axes(op, args[0], axes)


def get_attribute_indices(node: Node) -> tuple[Index, ...]:
    """Return the indices that `node` stores as attributes, as opposed to in its operands."""
    return (*node.summed_axes, *node.axes) if type(node) is ArrayNode else ()
