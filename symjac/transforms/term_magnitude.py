"""The magnitude of the terms that each output sums, which sets its rounding error."""

from symjac.autodiff.jacobian import Mode
from symjac.ir import ops
from symjac.ir.block_tensor import Tensor
from symjac.ir.gather_scatter import rebuild_node
from symjac.ir.instrumentation import compiler_pass
from symjac.ir.node import Node, toposort_nodes
from symjac.transforms.definition import FunctionDefinition

# The operands of each operation through which terms are expanded.
_EXPANDED_OPERANDS = {
    **dict.fromkeys((ops.ADD, ops.MUL, ops.SUM, ops.DIV), slice(None)),
    **dict.fromkeys((ops.TAKE, ops.SCATTER), slice(1)),
    ops.WHERE: slice(1, None),
}


class TermMagnitude(FunctionDefinition):
    """`parent` with every term of its sums and products replaced by its absolute value.

    For x² − 2x + 1 it is x² + 2|x| + 1, which does not vanish at the double root.
    """

    def __init__(self, parent: FunctionDefinition) -> None:
        super().__init__()
        self.parent, self.signature, self.dims = parent, parent.signature, parent.dims

    @compiler_pass
    def build_tensor(self, mode: Mode) -> Tensor:
        value = self.parent.get_tensor(mode)
        graph = value.graph.fork()
        magnitudes: dict[Node, Node] = {}
        conditions: set[Node] = set()
        for node in toposort_nodes(value.blocks.values()):
            if node.op.is_boolean or (node.op is ops.TAKE and node.args[0] in conditions):
                conditions.add(node)
            elif node.op is ops.NEG:
                magnitudes[node] = magnitudes[node.args[0]]
            elif node.op in _EXPANDED_OPERANDS:
                operands, expanded = list(node.args), _EXPANDED_OPERANDS[node.op]
                operands[expanded] = [magnitudes[operand] for operand in node.args[expanded]]
                magnitudes[node] = rebuild_node(graph, node, tuple(operands))
            else:
                magnitudes[node] = graph.apply_op(ops.ABS, node)
        return value.with_blocks(graph, [magnitudes[block] for block in value.blocks.values()])

    def collect_reads(self, mode: Mode) -> Tensor:
        return self.parent.collect_reads(mode)
