"""`Derivation`: the steps that produce a derivative, as text or LaTeX."""

from functools import cached_property
from typing import Any, NamedTuple

from symjac.display.explain.rule_steps import explain_by_rules, is_suitable_for_rules
from symjac.display.explain.steps import Section
from symjac.display.explain.sweep_steps import explain_by_passes
from symjac.display.latex.function import (
    FunctionTypesetter,
    format_notebook_latex,
    reject_unknown_options,
)
from symjac.display.latex.left_hand_side import LhsFormatter, TextLhsFormatter, split_composition
from symjac.display.latex.line_breaking import DEFAULT_WIDTH, Equation, Paragraph, format_math_mode
from symjac.display.text import format_equation_lines, format_function_text
from symjac.errors import InputError
from symjac.pickling import register_reducer
from symjac.transforms.definition import Derivative
lazy from symjac.function import Function
lazy from symjac.storage import format_1

_METHODS = ("rules", "passes", "composition")
_MAX_LINES = 200


@register_reducer
class Step(NamedTuple):
    """`left` equals the SymPy expression `expr`, by `rule`."""

    left: str
    expr: Any
    rule: str


def explain(f: Function, *, method: str | None = None, **unknown_options: Any) -> Derivation:
    """Return the `Derivation` of the derivative `f`, choosing `method` if it is None."""
    reject_unknown_options("explain", unknown_options, "method")
    if not isinstance(f.formula, Derivative):
        raise InputError(
            f"{f.name} is not a derivative, so there is nothing to explain; "
            "call explain on its partial, gradient, jacobian or hessian"
        )
    if method is None:
        if _get_chain_rule_factors(f):
            method = "composition"
        elif is_suitable_for_rules(f):
            method = "rules"
        else:
            method = "passes"
    if method not in _METHODS:
        raise InputError(f"method must be one of {', '.join(_METHODS)}; not {method!r}")
    if method == "composition" and not _get_chain_rule_factors(f):
        raise InputError(
            'method="composition" requires a first derivative of g.compose(f) by its variables, '
            "which is J_g · J_f; omit method to select one that applies"
        )
    return Derivation(f, method)


def _get_chain_rule_factors(f: Function) -> tuple[Function, Function, Function] | None:
    """Return J_g, J_g at f and the derivative of f for a derivative of g∘f, otherwise None."""
    formula, operands = f.formula, f.operands[0].operands
    assert isinstance(formula, Derivative)
    if len(operands) != 2 or formula.kind == "hessian":
        return None
    outer, inner = split_composition(f.operands[0])
    if set(formula.wrt or f.variables) & set(outer.parameters):
        return None
    if formula.wrt and not set(formula.wrt) <= {*inner.variables, *inner.parameters}:
        return None
    return outer.jacobian(), outer.jacobian().compose(inner), inner.jacobian(formula.wrt_argument)


@register_reducer
class Derivation:
    """The derivation of `function`. `steps` end in `result`, which is `function.expr`."""

    def __init__(self, function: Function, method: str) -> None:
        self.function, self.method = function, method
        self._factors = _get_chain_rule_factors(function) if method == "composition" else None
        self._sections = self._build_sections(FunctionTypesetter(function, DEFAULT_WIDTH))

    def __setstate__(self, state: dict[str, Any]) -> None:
        format_1.set_derivation_state(self, state)

    def _build_sections(self, typesetter: FunctionTypesetter) -> list[Section]:
        build_sections = {"rules": explain_by_rules, "passes": explain_by_passes}.get(self.method)
        return build_sections(self.function, typesetter) if build_sections else []

    @property
    def result(self) -> Any:
        return self.function.expr

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        steps = [
            Step(row.left_text, row.expr, row.rule or title)
            for title, rows in self._sections
            for row in rows
        ]
        if self._factors:
            rules = ("outer Jacobian", "at the inner function", "inner Jacobian")
            names = self._format_factor_names(TextLhsFormatter())
            steps = [
                Step(x, f.expr, rule)
                for x, f, rule in zip(names, self._factors, rules, strict=True)
            ]
        rule = "chain rule" if self._factors else "result"
        return (*steps, Step(TextLhsFormatter().format_lhs(self.function), self.result, rule))

    def _format_factor_names(self, lhs: LhsFormatter) -> tuple[str, str, str]:
        assert self._factors
        outer, _, inner = self._factors
        name = lhs.format_without_arguments(outer)
        return (
            name,
            f"{name}({lhs.format_without_arguments(inner.operands[0])})",
            lhs.format_without_arguments(inner),
        )

    def build_paragraphs(self, width: float, row: bool = False) -> list[Paragraph]:
        f, typesetter = self.function, FunctionTypesetter(self.function, width)
        name = typesetter.lhs.format_lhs(f)
        sections = self._build_sections(typesetter)
        if self._factors:
            self._add_factors(typesetter)
        closed_form = None
        if self.method == "rules" and not f.formula.dims:
            closed_form = typesetter.get_single_line_form(f, name)
        to_latex = typesetter.printer.to_latex
        for title, rows in sections:
            equations = []
            for k, line in enumerate(rows):
                left = "" if k and line.left_latex == rows[k - 1].left_latex else line.left_latex
                note = rf"\text{{{line.rule}}}" if line.rule else ""
                equations.append(Equation(left, line.expr, note=note))
            is_result = closed_form is not None and to_latex(closed_form) == to_latex(rows[-1].expr)
            typesetter.layout.add_paragraph(title, equations, is_main=is_result)
            if is_result:
                return typesetter.layout.finalize_paragraphs()
        typesetter.add_function(f, row=row, heading="Altogether,")
        return typesetter.layout.finalize_paragraphs()

    def _add_factors(self, typesetter: FunctionTypesetter) -> None:
        assert self._factors and isinstance(self.function.formula, Derivative)
        names = self._format_factor_names(typesetter.lhs)
        left = typesetter.lhs.format_lhs(self.function)
        if self.function.formula.kind == "gradient" and self.function.formula.dims:
            left = rf"\left({left}\right)^{{\top}}"
        typesetter.layout.add_paragraph(
            "By the chain rule,", [Equation(left, rf"{names[1]} \cdot {names[2]}")]
        )
        for f, name, heading in zip(self._factors, names, ("with", "", ""), strict=True):
            typesetter.add_function(f, heading=heading, left=name, is_main=False)

    def latex(
        self, *, row: bool = False, width: float = DEFAULT_WIDTH, **unknown_options: Any
    ) -> str:
        """Return the steps as a math-mode string."""
        reject_unknown_options("latex", unknown_options, "row and width")
        return format_math_mode(self.build_paragraphs(width, row))

    def _repr_latex_(self) -> str | None:
        is_long = sum(len(rows) for _, rows in self._sections) > _MAX_LINES
        if is_long or format_notebook_latex(self.function) is None:
            return None
        return rf"$\displaystyle {self.latex()}$"

    def __str__(self) -> str:
        return "\n".join(self._format_lines())

    def __repr__(self) -> str:
        lines = self._format_lines()
        if len(lines) > _MAX_LINES:
            omitted_count = len(lines) - _MAX_LINES
            lines = [*lines[:_MAX_LINES], f"... {omitted_count} more lines; print() shows all"]
        return "\n".join(lines)

    def _format_lines(self) -> list[str]:
        lines = []
        if self._factors:
            names = self._format_factor_names(TextLhsFormatter())
            lines.append(f"Chain rule: {names[1]} · {names[2]}")
            for f, name in zip(self._factors, names, strict=True):
                lines += [f"  {line}" for line in format_function_text(f, name).split("\n")]
        for title, rows in self._sections:
            if title:
                lines.append(title)
            indent = "  " if title else ""
            for k, row in enumerate(rows):
                is_continuation = k > 0 and row.left_text == rows[k - 1].left_text
                left = " " * len(row.left_text) if is_continuation else row.left_text
                lines += format_equation_lines(f"{indent}{left} = ", row.expr)
                if row.rule:
                    lines[-1] += f"    [{row.rule}]"
        return [
            *lines,
            "Altogether",
            *(f"  {x}" for x in format_function_text(self.function).split("\n")),
        ]
