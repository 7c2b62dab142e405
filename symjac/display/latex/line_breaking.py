"""Lays out equations within a width, breaking sums and products and abbreviating the rest."""

import math
import numbers
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import sympy as sp
from sympy.functions.elementary.piecewise import ExprCondPair
from sympy.matrices.expressions.applyfunc import ElementwiseApplyFunction
from sympy.matrices.expressions.matexpr import MatrixElement

from symjac.display.latex.escaping import escape_literal
from symjac.display.latex.notation import ElementwiseOperand, Series
from symjac.display.latex.printer import ExpressionPrinter
from symjac.display.latex.symbol_names import is_symbol_like
from symjac.display.latex.text_metrics import estimate_size, estimate_width
from symjac.errors import InputError
from symjac.frontend.convert_scalar import iter_subexpressions

# In points at 10 pt. This fits the article class at 10, 11 and 12 pt.
DEFAULT_WIDTH = 325.0
_MIN_WIDTH = 150
_MAX_HEIGHT = 330.0
_RELATION_WIDTH, _INDENT_WIDTH, _SIGN_WIDTH = 17.0, 10.0, 13.0


class Equation(NamedTuple):
    """An equation whose `right` is a SymPy expression or a LaTeX string.

    An empty `left` continues the previous equation.
    """

    left: str
    right: Any
    relation: str = "="
    note: str = ""


class Line(NamedTuple):
    """The LaTeX before and after the alignment point, and a note in a separate column."""

    left: str
    right: str
    note: str = ""

    def __str__(self) -> str:
        return f"{self.left} &{self.right}".lstrip() + (f" && {self.note}" if self.note else "")


class Paragraph(NamedTuple):
    """Aligned lines under a text heading. `is_main` marks the result of a display."""

    heading: str
    lines: list[Line]
    is_main: bool = False


def format_math_mode(paragraphs: Sequence[Paragraph]) -> str:
    """Return `paragraphs` as one math-mode string."""

    def format_aligned(lines: Iterable[Any]) -> str:
        return "\\begin{aligned}\n" + " \\\\\n".join(map(str, lines)) + "\n\\end{aligned}"

    def format_block(lines: list[Line]) -> str:
        return (
            " ".join(filter(None, lines[0]))
            if len(lines) == 1 and not lines[0].note
            else format_aligned(lines)
        )

    def format_heading(heading: str) -> str:
        parts = enumerate(heading.split("$"))
        return " ".join(part if k % 2 else rf"\text{{{part}}}" for k, part in parts)

    rows = []
    for heading, lines, _ in paragraphs:
        if heading:
            rows.append(format_heading(heading))
        if lines:
            rows.append(format_block(lines))
    return rows[0] if len(rows) == 1 else format_aligned(f"&{row}" for row in rows)


def validate_width(value: Any) -> float:
    if not isinstance(value, numbers.Real) or not float(value) >= _MIN_WIDTH:
        raise InputError(f"width is in points and must be at least {_MIN_WIDTH}, not {value!r}")
    return float(value)


class EquationLayout:
    """Collects the paragraphs of one display."""

    def __init__(self, printer: ExpressionPrinter, width: float) -> None:
        self.printer, self.width = printer, validate_width(width)
        self.paragraphs: list[Paragraph] = []
        # An abbreviation is subscripted by those of these symbols that it depends on.
        self.indices: set[Any] = set()
        self._stem = ""
        self._abbreviated: list[Any] = []

    def fits_on_line(self, left: str, right: Any) -> bool:
        """Return True if the equation `left` = `right` fits on one line."""
        if self.width == math.inf:
            return True
        right_width, right_height = estimate_size(
            right if isinstance(right, str) else self.printer.to_latex(right)
        )
        return (
            estimate_width(left) + _RELATION_WIDTH + right_width <= self.width
            and right_height <= _MAX_HEIGHT
        )

    def add_paragraph(
        self, heading: str, equations: Sequence[Equation], is_main: bool = False
    ) -> None:
        self.paragraphs.append(Paragraph(heading, self._layout_equations(equations), is_main))

    def finalize_paragraphs(self) -> list[Paragraph]:
        """Return all paragraphs, followed by the definitions of the abbreviations."""
        aliases = self.printer.aliases
        if self._abbreviated:
            left_width = estimate_width(f"{self._stem}_{{000,i,j}}")
            lines: list[Line] = []
            # Laying out a definition can append further abbreviations to this list.
            for subexpression in self._abbreviated:
                name = aliases.pop(subexpression)
                lines += self._layout_equation(Equation(name, subexpression), left_width)
                aliases[subexpression] = name
            follows_where = self.paragraphs[-1].heading == "where"
            self.paragraphs.append(Paragraph("and" if follows_where else "where", lines))
        return self.paragraphs

    def _layout_equations(self, equations: Sequence[Equation]) -> list[Line]:
        left_widths = [estimate_width(equation.left) for equation in equations]
        if len(equations) == 1 and self.fits_on_line(*equations[0][:2]):
            column_width = left_widths[0]
        else:
            column_width = max(
                (left_width for left_width in left_widths if left_width <= 0.35 * self.width),
                default=0.0,
            )
        lines = [
            line for equation in equations for line in self._layout_equation(equation, column_width)
        ]
        if not any(line.note for line in lines):
            return lines
        available_width = self.width - column_width - _RELATION_WIDTH
        right_width = max(estimate_width(line.right) for line in lines)
        note_width = max(estimate_width(line.note) for line in lines)
        if right_width + note_width + 20 <= available_width:
            return lines
        inline = []
        for left, right, note in lines:
            right_with_note = rf"{right} \qquad {note}" if note else right
            note_lines = _pack_lines(re.split(r"(?<=,) \\;", note), available_width - 20)
            stacked_lines = [
                Line(left, right),
                *(Line("", rf"\qquad {note_line}") for note_line in note_lines),
            ]
            if note and estimate_width(right_with_note) > available_width:
                inline += stacked_lines
            else:
                inline.append(Line(left, right_with_note))
        return inline

    def _layout_equation(self, equation: Equation, column_width: float) -> list[Line]:
        left, right, relation, note = equation
        lines = []
        if estimate_width(left) > column_width:
            lines, left = [Line("", left)], ""
        available_width = self.width - column_width - _RELATION_WIDTH
        first, *rest = (
            [right] if isinstance(right, str) else self._break_expression(right, available_width)
        )
        lines += [Line(left, f"{relation} {first}".strip())]
        lines += [Line("", rf"\quad {{}} {continuation}") for continuation in rest]
        lines[-1] = lines[-1]._replace(note=note)
        return lines

    def _break_expression(self, expr: Any, max_width: float) -> list[str]:
        """Return the LaTeX of `expr` as lines no wider than `max_width`."""
        if self.width == math.inf:
            return [self.printer.to_latex(expr)]
        terms = self.printer.get_ordered_terms(expr)
        if len(terms) == 1 and self._fits_within(tex := self.printer.to_latex(expr), max_width):
            return [tex]
        max_width -= _INDENT_WIDTH
        if expr.is_Atom or is_symbol_like(expr):
            text = str(expr.name if expr.is_Symbol or expr.is_Matrix else expr)
            chunk_length = int(max_width / (5.2 if expr.is_Number else 11))
            return [
                escape_literal(text[k : k + chunk_length])
                for k in range(0, len(text), chunk_length)
            ]
        fragments = []
        for k, term in enumerate(terms):
            parts = self._break_term(term, max_width - _SIGN_WIDTH)
            is_negative = self.printer.format_signed_term(term)[0]
            if is_negative:
                parts[0] = f"- {parts[0]}"
            elif k > 0:
                parts[0] = f"+ {parts[0]}"
            fragments += parts
        return _pack_lines(fragments, max_width)

    def _fits_within(self, tex: str, max_width: float) -> bool:
        tex_width, tex_height = estimate_size(tex)
        return tex_width <= max_width and tex_height <= _MAX_HEIGHT

    def _break_term(self, term: Any, max_width: float) -> list[str]:
        """Return `term` without its sign: one string, or factors that each fit `max_width`."""
        printer = self.printer
        while not self._fits_within(tex := printer.format_signed_term(term)[1], max_width):
            if isinstance(term, sp.Mul):
                _, numerator, denominator, trailing = printer.format_factors(term, grouped=True)
                factors = [*numerator, *(rf"\frac{{1}}{{{x}}}" for x in denominator), *trailing]
                all_factors_fit = all(
                    self._fits_within(x, max_width - _SIGN_WIDTH) for x in factors
                )
                if all_factors_fit and (
                    not denominator or max(map(estimate_width, factors)) < max_width / 4
                ):
                    return [factors[0], *(rf"\cdot {x}" for x in factors[1:])]
            if not self._abbreviate_subexpression(term):
                return self._bisect_operands(term, max_width) or [tex]
        return [tex]

    def _bisect_operands(self, term: Any, max_width: float) -> list[str] | None:
        """Abbreviate each half of the operands of a long Max, Min, And or Or, and break it.

        Return None for any other `term`.
        """
        if not isinstance(term, sp.Max | sp.Min | sp.And | sp.Or) or len(term.args) < 4:
            return None
        half = len(term.args) // 2
        halves = [term.func(*x, evaluate=False) for x in (term.args[:half], term.args[half:])]
        for part in halves:
            self.add_abbreviation(part)
        return self._break_term(sp.Basic.__new__(term.func, *halves), max_width)

    def _abbreviate_subexpression(self, expr: Any) -> bool:
        """Abbreviate the largest suitable subexpression of `expr`. Return False if none exists."""
        for subexpression in iter_subexpressions([expr]):
            self.indices.update(limit[0] for limit in getattr(subexpression, "limits", ()))
        candidate, extent = self._find_largest_subexpression(expr)
        if expr.is_Integer or is_symbol_like(expr):
            candidate, extent = expr, math.inf
        while candidate is not None and not isinstance(candidate, sp.Add | Series):
            # Prefer to abbreviate the operand: exp(u) and u² are more informative than u.
            inner, inner_extent = self._find_largest_subexpression(candidate)
            if inner_extent < 0.7 * extent:
                break
            candidate, extent = inner, inner_extent
        if candidate is None or candidate in self.printer.aliases:
            return False
        self.add_abbreviation(candidate)
        return True

    def _find_largest_subexpression(self, expr: Any) -> tuple[Any, float]:
        printer = self.printer
        candidates = [x for x in _get_abbreviation_candidates(expr) if x not in printer.aliases]
        sizes = [max(estimate_size(printer.to_latex(x))) for x in candidates]
        if max(sizes, default=0) < 30:
            return None, 0.0
        return candidates[sizes.index(max(sizes))], max(sizes)

    def add_abbreviation(self, expr: Any) -> None:
        """Print `expr` as a new name from now on, and queue the definition of that name."""
        printer = self.printer
        self._stem = self._stem or printer.names.reserve_stem(*"uvwrs")
        indices = (
            sorted(map(printer.to_latex, expr.free_symbols & self.indices)) if self.indices else []
        )
        self._abbreviated.append(expr)
        printer.aliases[expr] = (
            f"{self._stem}_{{{','.join([str(len(self._abbreviated)), *indices])}}}"
        )


def _get_abbreviation_candidates(expr: Any) -> list[Any]:
    """Return the subexpressions of `expr` that an abbreviation can replace."""
    if expr.is_Rational:
        return [] if expr.is_Integer else [sp.Integer(abs(expr.p)), sp.Integer(expr.q)]
    if is_symbol_like(expr):
        return []
    if isinstance(expr, sp.Subs):
        return list(expr.point)
    if isinstance(expr, sp.MatrixBase):
        return list(expr.values())
    if isinstance(expr, sp.Derivative | ElementwiseApplyFunction):
        return [expr.expr]
    candidates = []
    for arg in expr.args:
        is_scalar_matrix = isinstance(arg, MatrixElement) and arg.parent.shape == (1, 1)
        # These are never printed as a unit: a fraction is merged into the enclosing product.
        is_split = (arg.is_Rational and not arg.is_Integer) or (arg.is_Pow and arg.exp.is_Number)
        if (
            is_scalar_matrix
            or is_split
            or isinstance(arg, sp.Tuple | ExprCondPair | ElementwiseOperand)
        ):
            candidates += _get_abbreviation_candidates(arg)
        else:
            candidates.append(abs(arg) if arg.is_Integer else arg)
    return candidates


def _pack_lines(fragments: Sequence[str], max_width: float) -> list[str]:
    """Join `fragments` greedily into lines no wider than `max_width`."""
    lines: list[list[str]] = []
    line_width = math.inf
    for fragment in fragments:
        if line_width + estimate_width(fragment) > max_width:
            lines.append([])
            line_width = 0.0
        lines[-1].append(fragment)
        line_width += estimate_width(fragment)
    return [" ".join(line) for line in lines]
