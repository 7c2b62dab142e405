"""Explains a derivative by differentiation rules, one level per step from the root down."""

from itertools import count

import sympy as sp

from symjac.autodiff.context import DifferentiationContext
from symjac.autodiff.jacobian import Mode
from symjac.display.explain.steps import Row, Section, get_last_differentiation
from symjac.display.latex.function import FunctionTypesetter
from symjac.display.latex.left_hand_side import TextLhsFormatter
from symjac.display.latex.subexpressions import (
    SubexpressionExporter,
    count_tree_nodes,
    select_subexpressions,
)
from symjac.errors import InputError
from symjac.ir import ops
from symjac.ir.node import Node, toposort_nodes
from symjac.transforms.definition import Derivative
from symjac.transforms.taylor import OFFSET, SERIES
lazy from symjac.function import Function

# Maximum tree size of an entry: to choose this method by default, and to support it at all.
_MAX_READABLE_NODES, _MAX_SUPPORTED_NODES = 30, 150
_MAX_ENTRIES = 12


def is_suitable_for_rules(f: Function) -> bool:
    """Return True if `f` has few entries, each short, scalar and without large repeated terms."""
    assert isinstance(f.formula, Derivative)
    if (
        not _is_small_scalar_formula(f.operands[0], _MAX_READABLE_NODES)
        or sp.prod(map(len, f.formula.dims)) > _MAX_ENTRIES
    ):
        return False
    blocks = f.operands[0].formula.get_tensor(Mode.SHARED).blocks.values()
    is_repetitive = any(
        select_subexpressions([x], lambda _, use_count, size: use_count > 1 and size > 5)
        for x in blocks
    )
    return not is_repetitive and not any(any(dim) for dim in f.formula.dims)


def _is_small_scalar_formula(operand: Function, max_nodes: int) -> bool:
    blocks = operand.formula.get_tensor(Mode.SHARED).blocks.values()
    is_short = all(count_tree_nodes([block], max_nodes) <= max_nodes for block in blocks)
    return is_short and not any(node.free for node in toposort_nodes(blocks))


def explain_by_rules(f: Function, typesetter: FunctionTypesetter) -> list[Section]:
    """Return one section of rule applications for each entry of the derivative `f`."""
    operand, value, wrt, exporter = get_last_differentiation(f)
    if not (
        _is_small_scalar_formula(operand, _MAX_SUPPORTED_NODES)
        and value.is_scalarized
        and wrt.is_scalarized
    ):
        raise InputError(
            f'method="rules" takes short formulas without sums or matrices; {operand.name} needs '
            'method="passes"'
        )
    assert isinstance(f.formula, Derivative)
    result = f.formula.get_tensor(Mode.CLOSED)
    if not wrt.dims and f.formula.wrt is None:
        typesetter.printer.differential = "d"
    sections = []
    for output_key, block in sorted(value.blocks.items()):
        for wrt_key, leaf in wrt.blocks.items():
            key = (() if f.formula.kind == "gradient" else output_key) + wrt_key
            if f.formula.kind == "hessian" and output_key > wrt_key:
                continue
            if key:
                left = [
                    lhs.format_entry(f, result, key) for lhs in (typesetter.lhs, TextLhsFormatter())
                ]
            else:
                left = [lhs.format_lhs(f) for lhs in (typesetter.lhs, TextLhsFormatter())]
            steps = _RuleExpansion(exporter, block, leaf).build_steps()
            # The entry that autodiff computes, which differs at most in grouping.
            final_expr = SubexpressionExporter(f.formula, result.graph).export_scalar(
                result.blocks.get(key, result.graph.zero)
            )
            if final_expr != steps[-1][0]:
                steps.append((final_expr, "simplify"))
            sections.append(Section("", [Row(left[0], left[1], *step) for step in steps]))
    return sections


class _RuleExpansion:
    """Expands the derivative of `root` with respect to `leaf`, one level per step."""

    def __init__(self, exporter: SubexpressionExporter, root: Node, leaf: Node) -> None:
        self.exporter, self.root, self.leaf = exporter, root, leaf
        self.context = DifferentiationContext(exporter.graph, [root], [leaf], guarded=False)
        self.rules: dict[str, None] = {}
        self.is_done = False

    def build_steps(self) -> list[tuple[sp.Expr, str]]:
        """Return (expression, names of the rules applied) for each step."""
        steps = [(self._create_unevaluated_derivative(self.root).symbol, "")]
        for depth in count(1):
            self.rules, self.is_done = {}, True
            expr = self.exporter.export_scalar(self._differentiate_to_depth(self.root, depth))
            if expr != steps[-1][0]:
                steps.append((expr, ", ".join(self.rules)))
            if self.is_done:
                return steps
        raise AssertionError

    def _create_unevaluated_derivative(self, node: Node) -> Node:
        """Return an input node that prints as the unevaluated derivative of `node`."""
        wrt = sp.Tuple(self.leaf.symbol, 1)
        return self.exporter.graph.add_input(
            sp.Expr.__new__(sp.Derivative, self.exporter.export_scalar(node), wrt)
        )

    def _differentiate_to_depth(self, node: Node, depth: int) -> Node:
        """Return the derivative of `node`, left unevaluated below `depth` levels."""
        graph, context = self.exporter.graph, self.context
        if node is self.leaf or node not in context.active:
            if node is self.root:
                self.rules["the variable itself" if node is self.leaf else "constant"] = None
            return graph.one if node is self.leaf else graph.zero
        active_operands = [k for k, arg in enumerate(node.args) if arg in context.active]
        # A constant factor is pulled out without a step of its own.
        is_scaling = node.op in (ops.NEG, ops.MUL) or (
            node.op is ops.DIV and active_operands == [0]
        )
        is_scaling &= len(active_operands) == 1 and node is not self.root
        if not depth and not is_scaling:
            self.is_done = False
            return self._create_unevaluated_derivative(node)
        if depth == 1 and not is_scaling:
            self.rules |= dict.fromkeys(self._get_rule_name(node, active_operands).split(", "))
        operand_depth = depth if is_scaling else depth - 1
        return context.add_terms(
            [
                context.multiply(
                    context.build_partial(node, k),
                    self._differentiate_to_depth(node.args[k], operand_depth),
                )
                for k in active_operands
            ]
        )

    def _get_rule_name(self, node: Node, active_operands: list[int]) -> str:
        op = node.op
        if op in (ops.ADD, SERIES, OFFSET):
            return "sum rule"
        if op in (ops.MUL, ops.NEG) or (op is ops.DIV and active_operands == [0]):
            return "product rule" if len(active_operands) > 1 else "constant factor"
        if op is ops.DIV:
            return "quotient rule"
        if op is ops.WHERE:
            return "each case in turn"
        is_power = op is ops.POW and active_operands == [0]
        if any(node.args[k] is not self.leaf for k in active_operands):
            return "power rule, chain rule" if is_power else "chain rule"
        name = "".join(char if char.isascii() and char.isalnum() else " " for char in op.name)
        return "power rule" if is_power else f"derivative of {name[:30]}"
