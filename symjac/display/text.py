"""Plain-text formatting of functions and equations."""

import re
import textwrap
from typing import Any

import sympy as sp

from symjac.autodiff.jacobian import Mode
from symjac.display.latex.left_hand_side import TextLhsFormatter
from symjac.display.latex.notation import unwrap_for_display
from symjac.display.latex.subexpressions import SubexpressionExporter, count_tree_nodes
from symjac.display.latex.symbol_names import is_symbol_like
from symjac.errors import SymjacError
from symjac.ir.node import toposort_nodes
from symjac.transforms.closed_form import is_row_jacobian
from symjac.transforms.taylor import TaylorPolynomial
lazy from symjac.function import Function

_MAX_COLUMNS, _MAX_LINES, _MAX_NODES = 100, 12, 400


def format_function_text(f: Function, name: str = "") -> str:
    """Return the formula of `f` if it is short, otherwise a one-line summary.

    A non-empty `name` replaces the left-hand side.
    """
    lhs = TextLhsFormatter()
    lines = _format_formula_lines(f, name) if is_small_graph(f, _MAX_NODES) else []
    if lines and len(lines) <= _MAX_LINES and max(map(len, lines)) <= _MAX_COLUMNS:
        return "\n".join(lines)
    parts = [
        f"{name or lhs.format_without_arguments(f)} of {lhs.format_arguments(f.variables)}",
        f"shape {f.shape}",
    ]
    if f.parameters:
        parts.append(f"parameters {lhs.format_arguments(f.parameters)}")
    return f"<Function {textwrap.shorten(', '.join(parts), 3 * _MAX_COLUMNS, placeholder=' ...')}>"


def is_small_graph(f: Function, max_nodes: int) -> bool:
    """Return True if the graph of `f` has at most `max_nodes` nodes.

    Operands are checked first, so that a larger graph is never differentiated.
    """
    if len(f.formula.signature.point.graph.node_table) > 3 * max_nodes or f.name.count("∘") > 20:
        return False
    if (
        isinstance(f.formula, TaylorPolynomial)
        and f.formula.order * len(f.formula.signature.point.blocks) > 40
    ):
        return False
    if not all(is_small_graph(operand, max_nodes) for operand in f.operands):
        return False
    try:
        return len(toposort_nodes(f.formula.get_tensor(Mode.SHARED).blocks.values())) <= max_nodes
    # Differentiation errors are raised on use, not on display.
    except SymjacError:
        return False


def _format_formula_lines(f: Function, name: str) -> list[str]:
    """Return the lines of the closed form of `f`, or [] if it exceeds `_MAX_NODES`."""
    lhs, tensor = TextLhsFormatter(), f.formula.get_tensor(Mode.CLOSED)
    if count_tree_nodes(tensor.blocks.values(), _MAX_NODES) > _MAX_NODES:
        return []
    exporter = SubexpressionExporter(f.formula, tensor.graph)
    if tensor.is_scalarized and sp.prod(f.shape) > _MAX_NODES:
        return []
    if tensor.is_scalarized or exporter.is_unrolled or all(len(dim) == 1 for dim in tensor.dims):
        return format_equation_lines(
            f"{name or lhs.format_lhs(f)} = ",
            exporter.export_tensor(tensor, is_row_jacobian(f.formula)),
        )
    lines = []
    for key, block in sorted(tensor.blocks.items()):
        (array,) = exporter.export_arrays([(block, tensor.get_block_axes(key))])
        left = lhs.format_entry(f, tensor, key, array.limits, name)
        lines += format_equation_lines(f"{left} = ", array.expr)
    return lines


def format_equation_lines(left: str, expr: Any) -> list[str]:
    """Return `left` followed by `expr`: a matrix in columns, anything else wrapped at terms."""
    indent = " " * len(left)
    if isinstance(expr, sp.MatrixBase):
        cells = [[format_plain_text(entry) for entry in row] for row in expr.tolist()]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        rows = ["[" + ", ".join(map(str.rjust, row, widths)) + "]" for row in cells]
        return [left + rows[0], *(indent + row for row in rows[1:])]
    lines = [left]
    # Lines break before a term or a case, but not inside an index or a limit.
    for k, fragment in enumerate(
        re.split(r"(?= [-+] (?!\d+[])])| \([^,]{6})", format_plain_text(expr))
    ):
        if k > 0 and len(lines[-1]) + len(fragment) > _MAX_COLUMNS:
            lines.append(indent + fragment.lstrip())
        else:
            lines[-1] += fragment
    return lines


class _PlainTextPrinter(sp.StrPrinter):  # type: ignore[misc]
    def _print_ElementwiseApplyFunction(self, expr: Any) -> str:
        if (body := unwrap_for_display(expr)) is expr:
            return str(super()._print_ElementwiseApplyFunction(expr))
        return str(self._print(body)) if body.is_Function else f"({self._print(body)})"

    def _print_ElementwiseOperand(self, expr: Any) -> str:
        return str(self._print(expr.args[0]))

    def _print_Derivative(self, expr: Any) -> str:
        if is_symbol_like(expr) or len(expr.variables) > 1:
            return str(super()._print_Derivative(expr))
        return f"d/d{self._print(expr.variables[0])}[{self._print(expr.expr)}]"


def format_plain_text(expr: Any) -> str:
    return str(_PlainTextPrinter({"full_prec": False}).doprint(expr))
