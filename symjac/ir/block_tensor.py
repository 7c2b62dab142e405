"""Block tensors: the layout of nodes in the arrays that users pass and receive."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from symjac.ir.affine import build_affine_sum, get_integer_value, is_nonnegative
from symjac.ir.builder import Graph
from symjac.ir.gather_scatter import build_take, rebuild_node
from symjac.ir.instrumentation import compiler_pass
from symjac.ir.node import Index, Node, toposort_nodes
from symjac.ir.ops import MAX

# Consecutive entries along a dimension: its indices, flattened in C order. () is a single entry.
type Segment = tuple[Index, ...]
type Dimension = tuple[Segment, ...]
# Selects one segment of each dimension.
type BlockKey = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Tensor:
    """A block array. Each dimension is a sequence of segments, and each block is one node.

    A scalarized vector is one dimension of single entries, an indexed one is one segment, and
    the concatenated variables [W, b] are ((i, j), (k,)). A missing block is zero. No index
    occurs twice among a block's axes, and the block need not depend on all of them.
    """

    graph: Graph
    dims: tuple[Dimension, ...]
    blocks: Mapping[BlockKey, Node]

    def get_block_axes(self, key: BlockKey) -> tuple[Index, ...]:
        """Return the indices of the segments that `key` selects, in order of dimension."""
        return tuple(index for dim, k in zip(self.dims, key, strict=True) for index in dim[k])

    @cached_property
    def is_scalarized(self) -> bool:
        """Whether every segment is a single entry, so that every block is a scalar."""
        return not any(any(dim) for dim in self.dims)

    @cached_property
    def has_one_entry(self) -> bool:
        return all(map(has_length_one, self.dims))

    @property
    def has_missing_blocks(self) -> bool:
        """Whether any block is missing."""
        return len(self.blocks) < math.prod(map(len, self.dims))

    def as_scalar(self, g: Graph) -> Node:
        """Return the entry of a tensor that has exactly one."""
        for key, block in self.blocks.items():
            return build_take(g, block, dict.fromkeys(self.get_block_axes(key), g.zero))
        return g.zero

    def with_blocks(self, g: Graph, blocks: Iterable[Node]) -> Tensor:
        """Return a tensor with this layout and `blocks`, given in the order of `self.blocks`."""
        pairs = zip(self.blocks, blocks, strict=True)
        return Tensor(g, self.dims, {key: block for key, block in pairs if block is not g.zero})

    def get_index_sizes(self) -> list[Node]:
        return [index.size for dim in self.dims for segment in dim for index in segment]


def has_length_one(dim: Dimension) -> bool:
    return len(dim) == 1 and all(get_integer_value(index.size) == 1 for index in dim[0])


def make_scalar_tensor(g: Graph, node: Node) -> Tensor:
    return Tensor(g, (), {(): node})


def make_dense_tensor(g: Graph, node: Node, axes: Sequence[Index]) -> Tensor:
    """Return the tensor whose only block is `node`, with one dimension for each of `axes`."""
    return Tensor(g, tuple(((axis,),) for axis in axes), {(0,) * len(axes): node})


def build_element_count(g: Graph, indices: Iterable[Index]) -> Node:
    """Return the product of the sizes of `indices`. A negative size counts as 0."""
    sizes = [index.size for index in indices]
    return g.mul([n if is_nonnegative(g, n) else g.apply_op(MAX, n, g.zero) for n in sizes])


def build_segment_offsets(
    g: Graph, dim: Dimension, build_length: Callable[[Graph, Segment], Node] = build_element_count
) -> list[Node]:
    """Return the start offset of each segment of `dim`, followed by the length of `dim`."""
    if not any(dim):
        return [g.const(k) for k in range(len(dim) + 1)]
    starts = [g.zero]
    for segment in dim:
        starts.append(build_affine_sum(g, starts[-1], build_length(g, segment)))
    return starts


def build_flat_position(g: Graph, positions: Iterable[Node], sizes: Iterable[Node]) -> Node:
    """Return the C-order offset of the entry at `positions` in an array of shape `sizes`."""
    flat = g.zero
    for position, size in zip(positions, sizes, strict=True):
        flat = g.add((g.mul_pair(flat, size), position))
    return flat


def rewrite_nodes(
    g: Graph,
    roots: Iterable[Node],
    rule: Callable[[Node], Node] | None,
    input_values: Mapping[Node, Node] = frozendict(),
) -> dict[Node, Node]:
    """Rewrite the graph under `roots` bottom-up. Return the replacement of each changed node.

    Inputs are replaced by `input_values`. Each node is rebuilt on its rewritten operands, and
    then passed to `rule`, if there is one.
    """
    changed = dict(input_values)
    for node in toposort_nodes(roots):
        current = node
        if changed and not changed.keys().isdisjoint(node.args):
            current = rebuild_node(g, node, tuple([changed.get(arg, arg) for arg in node.args]))
        if rule is not None:
            current = rule(current)
        if current is not node:
            changed[node] = current
    return changed


@compiler_pass
def rewrite_tensor(g: Graph, tensor: Tensor, rule: Callable[[Node], Node]) -> Tensor:
    """Apply `rule` bottom-up to every block. `g` is the graph of `tensor` or a fork of it."""
    changed = rewrite_nodes(g, tensor.blocks.values(), rule)
    return tensor.with_blocks(g, (changed.get(block, block) for block in tensor.blocks.values()))


def substitute_inputs(g: Graph, tensor: Tensor, values: Mapping[Node, Node]) -> Tensor:
    """Replace inputs by `values`, except inside sizes. A value's new indices must be fresh."""
    changed = rewrite_nodes(g, tensor.blocks.values(), None, values)
    return tensor.with_blocks(g, (changed.get(block, block) for block in tensor.blocks.values()))


def add_leading_axes(tensor: Tensor, *axes: Index) -> Tensor:
    """Return `tensor` with a leading dimension for each of `axes`."""
    blocks = {(0,) * len(axes) + key: block for key, block in tensor.blocks.items()}
    return Tensor(tensor.graph, (*(((axis,),) for axis in axes), *tensor.dims), blocks)
