"""Explains a derivative as autodiff computes it: intermediates, then one sweep over them."""

from symjac.autodiff.context import DifferentiationContext
from symjac.autodiff.forward import propagate_tangents
from symjac.autodiff.reverse import propagate_adjoints
from symjac.display.explain.steps import Row, Section, get_last_differentiation
from symjac.display.latex.function import FunctionTypesetter
from symjac.display.latex.left_hand_side import TextLhsFormatter
from symjac.display.latex.printer import PLACEHOLDER
from symjac.display.latex.subexpressions import ExportedArray, select_subexpressions
from symjac.display.text import format_plain_text
from symjac.ir import ops
from symjac.ir.block_tensor import Tensor
from symjac.ir.node import Node, toposort_nodes
from symjac.ir.op import Kind
lazy from symjac.function import Function

# In a graph with at most this many operations, every operation is named.
_MAX_FULLY_NAMED_NODES = 10
_DIFFERENTIAL = rf"\mathrm{{d}}{PLACEHOLDER}"
_MAX_SUBEXPRESSION_SIZE = 30
_ARITHMETIC_OPS = (ops.ADD, ops.MUL, ops.NEG, ops.SUM)


def explain_by_passes(f: Function, typesetter: FunctionTypesetter) -> list[Section]:
    """Return the forward pass, then a reverse sweep for one output or else a tangent sweep."""
    builder = _SweepBuilder(f, typesetter)
    sweep = (
        builder.build_reverse_section()
        if builder.has_one_output
        else builder.build_tangent_section()
    )
    return [builder.build_forward_section(), sweep]


class _SweepBuilder:
    def __init__(self, f: Function, typesetter: FunctionTypesetter) -> None:
        operand, value, wrt, self.exporter = get_last_differentiation(f)
        self.typesetter, self.graph = typesetter, self.exporter.graph
        self.leaves = list(wrt.blocks.values())
        intermediates = self._select_intermediates(value)
        stem = typesetter.names.reserve_stem(*"vuwsr")
        letter = stem if stem.isalpha() else "v"
        definitions, output_tensor = self.exporter.extract_subexpressions(
            value, {x: f"{letter}{k}" for k, x in enumerate(intermediates, 1)}
        )
        # The (LaTeX, plain text) name of each named node.
        self.names = {
            x: (typesetter.printer.to_latex(x.symbol), format_plain_text(x.symbol))
            for x in self.leaves
        }
        for k, placeholder in enumerate(definitions, 1):
            self._register_name(placeholder, f"{stem}_{{{k}}}")
        self.definitions, self.outputs = dict(definitions), []
        self.has_one_output = value.has_one_entry and value.is_scalarized
        formatters = (typesetter.lhs, TextLhsFormatter())
        zero_block = ((0,) * len(output_tensor.dims), self.graph.zero)
        for key, block in sorted(output_tensor.blocks.items()) or [zero_block]:
            is_single_block = all(len(dim) == 1 for dim in output_tensor.dims)
            tex, text = (
                lhs.parenthesize_fraction(
                    lhs.format_without_arguments(operand)
                    if is_single_block
                    else lhs.format_entry(operand, output_tensor, key)
                )
                for lhs in formatters
            )
            output = self._register_name(
                self.exporter.create_placeholder(text, output_tensor.get_block_axes(key)), tex
            )
            self.definitions[output] = block
            self.outputs.append(output)
        self.active_nodes = set(self.leaves)
        for node, body in self.definitions.items():
            if self._create_context(body)[1]:
                self.active_nodes.add(node)

    def _register_name(self, placeholder: Node, tex: str, template: str = PLACEHOLDER) -> Node:
        self.typesetter.register_placeholder(placeholder, tex, template)
        self.names[placeholder] = (tex, format_plain_text(placeholder.symbol))
        return placeholder

    def _select_intermediates(self, value: Tensor) -> list[Node]:
        roots = list(value.blocks.values())
        context = DifferentiationContext(self.graph, roots, self.leaves, guarded=False)
        name_every_node = len(context.topological_order) <= _MAX_FULLY_NAMED_NODES and not any(
            node.free for node in context.topological_order
        )
        nonlinear_operands: set[Node] = set()
        for node in context.topological_order:
            if node.op not in _ARITHMETIC_OPS and node.op.kind is not Kind.GATHER_SCATTER:
                operands = node.args[1:] if node.op is ops.DIV else node.args
                nonlinear_operands.update(
                    x.args[0] if x.op in (ops.NEG, ops.TAKE) else x for x in operands
                )

        outputs = set(roots)

        def should_extract(node: Node, use_count: int, size: int) -> bool:
            if use_count == 1 and node in outputs:
                return False
            is_step = name_every_node or node in nonlinear_operands or (use_count > 1 and size > 3)
            return size > _MAX_SUBEXPRESSION_SIZE or (node in context.active and is_step)

        return select_subexpressions(roots, should_extract)

    def _create_context(self, body: Node) -> tuple[DifferentiationContext, list[Node]]:
        """Return the differentiation context of `body`, and the active nodes that it reads."""
        active_inputs = [node for node in toposort_nodes([body]) if node in self.active_nodes]
        context = DifferentiationContext(self.graph, [body], active_inputs, guarded=False)
        return context, active_inputs if body in context.active else []

    def _build_rows(self, definitions: dict[Node, Node]) -> list[Row]:
        arrays = self.exporter.export_arrays(
            [(body, placeholder.axes) for placeholder, body in definitions.items()]
        )
        return [
            self._build_row(placeholder.symbol, array)
            for placeholder, array in zip(definitions, arrays, strict=True)
        ]

    def _build_row(self, symbol: object, array: ExportedArray) -> Row:
        subscript = f"[{', '.join(map(format_plain_text, array.indices))}]" if array.limits else ""
        return Row(
            self.typesetter.build_equation(symbol, array).left,
            format_plain_text(symbol) + subscript,
            array.expr,
        )

    def build_forward_section(self) -> Section:
        return Section("Forward pass", self._build_rows(self.definitions))

    def _create_derivative_placeholder(self, node: Node, prefix: str, template: str) -> Node:
        tex, name = self.names[node]
        placeholder = self._register_name(
            self.exporter.create_placeholder(prefix + name, node.axes), tex, template
        )
        self.typesetter.printer.derivative_symbols.add(placeholder.symbol)
        return placeholder

    def build_reverse_section(self) -> Section:
        """Return the section that computes ∂f/∂v for each v from the adjoints of its users."""
        (output,) = self.outputs
        tex, text = self.names[output]
        cotangents: dict[Node, list[Node]] = {}
        adjoints = {}

        def accumulate_adjoint(node: Node) -> Node:
            placeholder = self._create_derivative_placeholder(
                node, f"∂{text}/∂", rf"\frac{{\partial {tex}}}{{\partial {PLACEHOLDER}}}"
            )
            adjoints[placeholder] = self.graph.add(cotangents.get(node, []))
            return placeholder

        for placeholder, body in reversed(self.definitions.items()):
            if placeholder is output or placeholder in cotangents:
                seed = self.graph.one if placeholder is output else accumulate_adjoint(placeholder)
                context, _ = self._create_context(body)
                for operand, rows in propagate_adjoints(context, [(body, 0, seed)]).items():
                    cotangents.setdefault(operand, []).extend(rows.values())
        for leaf in self.leaves:
            accumulate_adjoint(leaf)
        return Section("Backward pass, by the chain rule", self._build_rows(adjoints))

    def build_tangent_section(self) -> Section:
        """Return the section that computes dv for each v from the differentials of its operands."""
        differentials = {
            leaf: self._create_derivative_placeholder(leaf, "d", _DIFFERENTIAL)
            for leaf in self.leaves
        }
        definitions = {}
        for placeholder, body in self.definitions.items():
            if placeholder in self.active_nodes or placeholder in self.outputs:
                context, operands = self._create_context(body)
                tangents = propagate_tangents(
                    context, {operand: {0: differentials[operand]} for operand in operands}
                )
                differentials[placeholder] = self._create_derivative_placeholder(
                    placeholder, "d", _DIFFERENTIAL
                )
                tangent = tangents.get(body, {}).get(0, self.graph.zero)
                definitions[differentials[placeholder]] = tangent
        return Section("Differentials, by the chain rule", self._build_rows(definitions))
