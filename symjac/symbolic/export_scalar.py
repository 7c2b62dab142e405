"""Export scalar IR nodes to SymPy expressions, converting each distinct node once."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy as sp

from symjac.errors import UnsupportedError
from symjac.frontend.convert_indexed import AxisLength
from symjac.ir import ops
from symjac.ir.block_tensor import Dimension
from symjac.ir.builder import Graph, get_exact_value
from symjac.ir.node import Node, by_id
from symjac.ir.op import Op
from symjac.symbolic.expression_builder import SympyBuilder

type OpOverrides = Mapping[Op, Callable[..., Any]]


class ScalarExporter:
    """An exporter of nodes that have no free indices.

    A node in `names` is exported as its name wherever it is used. `overrides` maps an operation to
    a function of its operands that replaces `Op.closed_form`.
    """

    def __init__(
        self,
        names: Mapping[Node, Any] | None = None,
        overrides: OpOverrides | None = None,
    ) -> None:
        self.names, self.overrides = names or {}, overrides or {}
        self.builder = SympyBuilder()
        self._cache: dict[Node, Any] = {}

    def export_nodes(self, roots: Sequence[Node]) -> list[Any]:
        """Return the SymPy expression of each of `roots`."""
        use_counts = Counter(roots)
        pending = list(use_counts)
        for node in pending:
            if node not in self._cache and node not in self.names:
                for arg in node.args:
                    if arg not in use_counts:
                        pending.append(arg)
                    use_counts[arg] += 1
        # Flatten single-use nested sums and products; building each level takes quadratic time.
        flattened = {
            arg
            for node in pending
            if node.op in (ops.ADD, ops.MUL) and node not in self._cache and node not in self.names
            for arg in node.args
            if arg.op is node.op and use_counts[arg] == 1
        }
        flattened = {
            node for node in flattened if node not in self._cache and node not in self.names
        }
        for node in sorted(pending, key=by_id):
            if node in self._cache or node in flattened:
                continue
            if node in self.names:
                self._cache[node] = self._export_name(node)
                continue
            operands = list(node.args)
            if flattened:
                for operand in operands:
                    if operand in flattened:
                        operands += operand.args
            self._cache[node] = self._export_node(
                node, [self._cache[operand] for operand in operands if operand not in flattened]
            )
        return [self.builder.distribute_coefficient(self._cache[root]) for root in roots]

    def export_definition(self, node: Node) -> Any:
        """Return the expression that defines the named `node`, in terms of the other names."""
        self.export_nodes(node.args)
        return self.builder.distribute_coefficient(
            self._export_node(node, [self._cache[arg] for arg in node.args])
        )

    def _export_name(self, node: Node) -> Any:
        return self.names[node]

    def _export_node(self, node: Node, args: list[Any]) -> Any:
        """Return the expression of `node`, given the expressions `args` of its operands."""
        builder, op = self.builder, node.op
        if op in self.overrides:
            return builder.build_call(self.overrides[op], args)
        if op is ops.MUL:
            return builder.mul(args)
        if op is ops.ADD:
            return builder.add(args)
        if op is ops.NEG:
            return builder.mul([sp.S.NegativeOne, *args])
        if op is ops.DIV:
            return builder.mul([args[0], builder.power(args[1], sp.S.NegativeOne)])
        if op is ops.POW:
            return builder.power(*args)
        if op is ops.CONST or op is ops.NUMBER:
            return get_exact_value(node)
        if op is ops.INPUT:
            return get_input_symbol(node)
        if op is ops.TRUTH:
            return sp.true if node.value else sp.false
        if op in (ops.LESS, ops.LESS_EQUAL, ops.EQUAL):
            return builder.build_relation(op.closed_form, *args)
        if op is ops.NOT:
            return builder.build_negation(*args)
        if op is ops.AND or op is ops.OR:
            return builder.build_connective(op.closed_form, args)
        if op is ops.WHERE:
            return builder.build_piecewise([(args[1], args[0]), (args[2], sp.true)])
        if op.closed_form is None:
            raise UnsupportedError(f"the operation {op.name} has no closed form")
        return builder.build_call(op.closed_form, args)


def get_input_symbol(leaf: Node) -> Any:
    """Return the user's symbol for the input `leaf`, or a new one for an undeclared length."""
    symbol = leaf.symbol
    if isinstance(symbol, AxisLength):
        return sp.Symbol(symbol.name, integer=True)
    return symbol


def export_shape(g: Graph, dims: Sequence[Dimension]) -> tuple[Any, ...]:
    """Return the length of each of `dims`, as an int or a SymPy expression in the sizes."""
    exporter = ScalarExporter()

    def get_length(dim: Dimension) -> Any:
        if not any(dim):
            return len(dim)
        segment_shapes = (
            exporter.export_nodes([index.size for index in segment]) for segment in dim
        )
        segment_lengths = [
            sp.Mul(*(max(size, 0) if size.is_Number else size for size in shape))
            for shape in segment_shapes
        ]
        total = sp.Add(*segment_lengths)
        return int(total) if total.is_Integer else total

    return tuple(map(get_length, dims))
