"""What the schedulers of all backends share: stores, affine indices and the order of steps."""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from symjac.ir import ops
from symjac.ir.affine import to_affine_form
from symjac.ir.block_tensor import BlockKey
from symjac.ir.builder import Graph
from symjac.ir.node import Index, Node
from symjac.ir.op import Kind
from symjac.lowering.program import Program


@dataclass(frozen=True, eq=False)
class Store:
    """Writes `node` to block `key` of an output. `axes` are the block's, in the node's indices."""

    node: Node
    output_index: int
    key: BlockKey
    axes: tuple[Index, ...]


def list_stores(program: Program) -> list[Store]:
    """Return one store for each block of each output of `program`."""
    return [
        Store(block, output_index, key, output.get_block_axes(key))
        for output_index, output in enumerate(program.outputs)
        for key, block in output.blocks.items()
    ]


class AffineIndex(NamedTuple):
    """Σ stride·index + shift + offset, where `offset` is any other integer-valued node."""

    strides: dict[Index, int]
    shift: int
    offset: Node | None


def decompose_affine_index(
    graph: Graph, node: Node, max_coefficient: float = math.inf
) -> AffineIndex:
    """Split the index expression `node` into strides, a constant shift and an offset.

    If a stride or the shift exceeds `max_coefficient` in magnitude, all of `node` is the offset.
    """
    form = to_affine_form(node)
    shift = form.pop(None, 0)
    strides = {atom: scale for atom, scale in form.items() if isinstance(atom, Index)}
    offset_terms = [
        graph.mul_pair(graph.const(scale), atom)
        for atom, scale in form.items()
        if atom and atom not in strides
    ]
    if max(map(abs, (shift, *strides.values()))) > max_coefficient:
        strides, shift, offset_terms = {}, 0, [node]
    return AffineIndex(strides, shift, graph.add(offset_terms) if offset_terms else None)


def sort_postorder[Step](
    roots: Iterable[Step],
    get_dependencies: Callable[[Step], Sequence[Step]],
    skip: Container[object] = (),
) -> list[Step]:
    """Return the steps reachable from `roots` without entering `skip`, in depth-first postorder.

    A value is then computed just before its use, which keeps live ranges short.
    """
    order: list[Step] = []
    visited: set[Step] = set()
    stack = [(root, False) for root in roots][::-1]
    while stack:
        step, is_finished = stack.pop()
        if is_finished:
            order.append(step)
        elif step not in visited and step not in skip:
            visited.add(step)
            stack.append((step, True))
            stack += [(operand, False) for operand in get_dependencies(step)[::-1]]
    return order


def get_loop_indices(node: Node) -> frozenset[Index]:
    """Return the indices along which the computation of `node` can be split."""
    if node.op is ops.SCATTER:
        return node.free.difference(node.axes).union(node.summed_axes)
    if node.op.kind is Kind.REDUCTION:
        return node.free.union(node.axes)
    return node.free.difference(node.axes) if node.op.kind is Kind.ARRAY_PRIMITIVE else node.free
