"""Checks the invariants of the IR that every pass relies on and must preserve."""

from collections.abc import Collection, Iterator

from symjac.ir import ops
from symjac.ir.block_tensor import Tensor
from symjac.ir.builder import Graph
from symjac.ir.gather_scatter import collect_free_indices
from symjac.ir.node import Index, Node, get_core_axes, toposort_nodes
from symjac.ir.op import Kind
from symjac.ir.printer import format_node

_LOGICAL_OPS = (ops.NOT, ops.AND, ops.OR, ops.ANY)
_REAL_OPS = (ops.ADD, ops.NEG, ops.MUL, ops.DIV, ops.POW, ops.SUM, ops.SCATTER)


class InvalidIRError(AssertionError):
    """A pass broke an invariant of the IR. It is a fault in symjac, not in its input."""


def verify_ir(*tensors: Tensor, inputs: Collection[Node] | None = None) -> None:
    """Raise `InvalidIRError` unless `tensors` are well formed and read no input but `inputs`."""
    for tensor in tensors:
        for key, block in tensor.blocks.items():
            axes = tensor.get_block_axes(key)
            if len(set(axes)) < len(axes):
                raise InvalidIRError(f"block {key} has a repeated axis: {format_node(block)}")
            if not block.free.issubset(axes):
                raise InvalidIRError(f"block {key} has an unbound index: {format_node(block)}")
            if _is_condition(block):
                raise InvalidIRError(f"block {key} is a condition: {format_node(block)}")
        for node in toposort_nodes(tensor.blocks.values()):
            if violation := next(_find_violations(tensor.graph, node), None):
                raise InvalidIRError(f"{violation}: {format_node(node)}")
            if inputs is not None and node.op is ops.INPUT and node not in inputs:
                raise InvalidIRError(f"an input is not an argument: {format_node(node)}")


def _find_violations(g: Graph, node: Node) -> Iterator[str]:
    op, operands = node.op, node.args
    if (
        op is not ops.CONST
        and g.node_table.get((op, operands, *node.attributes.values())) is not node
    ):
        yield "the node is not interned in the tensor's graph"
    if any(operand.id >= node.id for operand in operands):
        yield "an operand is defined after its user"
    if op.operand_count not in (None, len(operands)):
        yield f"expected {op.operand_count} operands"
    if op.operand_count is None and op.simplify and len(operands) < 2:
        yield "expected at least 2 operands"
    if op in _LOGICAL_OPS and not all(map(_is_condition, operands)):
        yield "expected conditions as operands"
    if op in _REAL_OPS and any(map(_is_condition, operands)):
        yield "expected real operands"
    if op is ops.WHERE and list(map(_is_condition, operands)) != [True, False, False]:
        yield "expected a condition and two real operands"
    if isinstance(node, Index) and node.size.free:
        yield "a size depends on an index"
    if op.kind is Kind.ELEMENTWISE and node.free != collect_free_indices(operands):
        yield "the free indices are not those of the operands"
    if op.kind not in (Kind.LEAF, Kind.ELEMENTWISE):
        yield from _find_index_violations(node)


def _find_index_violations(node: Node) -> Iterator[str]:
    op, body = node.op, node.args[0]
    for indices in (node.axes, node.summed_axes):
        if not all(isinstance(x, Index) for x in indices) or len(set(indices)) < len(indices):
            yield "expected distinct indices as attributes"
    operand_indices = collect_free_indices(node.args)
    if op.kind is Kind.GATHER_SCATTER and len(node.args) != 1 + len(node.axes):
        yield "expected one position for each key"
    if op is ops.TAKE:
        if not body.free.issuperset(node.axes):
            yield "a key is not an index of the array"
        expected = body.free.difference(node.axes) | collect_free_indices(node.args[1:])
    elif op is ops.SCATTER:
        expected = operand_indices.difference(node.summed_axes).union(node.axes)
    elif op.kind is Kind.REDUCTION:
        expected = operand_indices.difference(node.axes)
    else:
        operand_axes, result_axes = get_core_axes(node)
        for operand, core_axes in zip(node.args, operand_axes, strict=True):
            if not operand.free.intersection(node.axes).issubset(core_axes):
                yield "an operand has a core axis that the signature does not give it"
        expected = operand_indices.difference(node.axes).union(result_axes)
    if node.free != expected:
        yield "the free indices do not follow from the operands and attributes"


def _is_condition(node: Node) -> bool:
    while node.op is ops.TAKE:
        node = node.args[0]
    return node.op.is_boolean
