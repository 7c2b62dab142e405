"""Clones nodes from one graph into another."""

from collections.abc import Mapping, Sequence

from symjac.ir.affine import build_affine_sum, get_integer_value
from symjac.ir.block_tensor import Tensor
from symjac.ir.builder import Graph
from symjac.ir.gather_scatter import build_take, get_attribute_indices, rebuild_node
from symjac.ir.node import Index, Node, toposort_nodes
from symjac.ir.op import Kind
from symjac.ir.ops import CONST, INPUT


class GraphCloner:
    """Clones nodes of `source` into `target`, replacing inputs everywhere, including in sizes.

    `values` maps an input of `source` to (node, axes): its value in `target`, and the axes of
    that value if it is an array.
    """

    def __init__(
        self, source: Graph, target: Graph, values: Mapping[Node, tuple[Node, tuple[Index, ...]]]
    ) -> None:
        self.source, self.g, self.values = source, target, values
        self._node_clones: dict[Node, Node] = {}
        self._index_clones: dict[Index, Index] = {}
        target.custom_ops = source.custom_ops | target.custom_ops

    def preserve_shared_nodes(self, ancestor: Graph) -> GraphCloner:
        """Map each node of `ancestor`, which both graphs were forked from, to itself."""
        self._node_clones = {node: node for node in ancestor.node_table.values()}
        self._index_clones = {node: node for node in self._node_clones if isinstance(node, Index)}
        return self

    def fork_cloner(self, source: Graph, target: Graph) -> GraphCloner:
        """Return a cloner with the same mapping, between forks of this source and target."""
        cloner = GraphCloner(source, target, self.values)
        cloner._node_clones = dict(self._node_clones)
        cloner._index_clones = dict(self._index_clones)
        return cloner

    def clone_tensor(self, tensor: Tensor) -> Tensor:
        dims = tuple(
            tuple(tuple(map(self.clone_index, segment)) for segment in dim) for dim in tensor.dims
        )
        blocks = self.clone_nodes(list(tensor.blocks.values()))
        return Tensor(self.g, dims, tensor.blocks).with_blocks(self.g, blocks)

    def clone_index(self, index: Index) -> Index:
        if index not in self._index_clones:
            # Sizes that differed may now be equal, so slots cannot be kept.
            size, *start = self.clone_nodes(
                [index.size, *self.source.index_labels.get(index, ())[1:]]
            )
            size = build_affine_sum(self.g, size)
            constant_size = get_integer_value(size)
            if constant_size is not None and constant_size < 0:
                size = self.g.zero
            clone = self.g.make_fresh_index(size)
            self._index_clones[index] = clone
            if start:
                self.g.index_labels[clone] = (self.source.index_labels[index][0], start[0])
        return self._index_clones[index]

    def clone_nodes(self, roots: Sequence[Node]) -> list[Node]:
        for node in toposort_nodes(roots):
            if node not in self._node_clones:
                self._node_clones[node] = self._clone_node(node)
        return [self._node_clones[root] for root in roots]

    def _clone_node(self, node: Node) -> Node:
        g = self.g
        if isinstance(node, Index):
            return self.clone_index(node)
        if node.op is INPUT:
            symbol, axes = node.symbol, tuple(map(self.clone_index, node.axes))
            if node in self.values:
                value, value_axes = self.values[node]
            else:
                value = g.inputs.get(symbol) or g.add_input(symbol, axes)
                value_axes = value.axes
                if node in self.source.length_inputs:
                    g.length_inputs.add(value)
            return build_take(g, value, dict(zip(value_axes, axes, strict=True)))
        if not node.args:
            return g.const(node.value) if node.op is CONST else g.replace_operands(node, ())
        renames = {index: self.clone_index(index) for index in get_attribute_indices(node)}
        args = [self._node_clones[arg] for arg in node.args]
        if node.op.kind is Kind.GATHER_SCATTER:
            args[1:] = [build_affine_sum(g, position) for position in args[1:]]
        return rebuild_node(g, node, tuple(args), renames)
