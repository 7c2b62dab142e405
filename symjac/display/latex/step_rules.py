"""Typesets a step rule as the assignments of one iteration."""

from typing import Any

import sympy as sp

from symjac.display.latex.escaping import escape_literal
from symjac.display.latex.line_breaking import (
    DEFAULT_WIDTH,
    Equation,
    EquationLayout,
    Paragraph,
    format_math_mode,
)
from symjac.display.latex.notation import Series
from symjac.display.latex.printer import ExpressionPrinter
from symjac.display.latex.symbol_names import NameTable
from symjac.errors import InputTypeError
from symjac.optimize.learning_rate import step
from symjac.optimize.rules.adaptive_descent import AdaptiveDescent
from symjac.optimize.rules.equation import EquationRule

_ASSIGN = r"\leftarrow"


def format_rule_latex(rule: Any, *, width: float = DEFAULT_WIDTH) -> str:
    return format_math_mode(build_rule_paragraphs(rule, width))


def build_rule_paragraphs(rule: Any, width: float) -> list[Paragraph]:
    if isinstance(rule, EquationRule):
        return _build_equation_rule_paragraphs(rule, width)
    latex_step = getattr(rule, "latex_step", None)
    if latex_step is None:
        raise InputTypeError(f"{type(rule).__name__} has no equations; write it as an EquationRule")
    layout = EquationLayout(ExpressionPrinter(NameTable()), width)
    update = Equation(r"\theta", rf"\theta - {latex_step}", _ASSIGN)
    layout.add_paragraph("", [update], is_main=True)
    if remark := getattr(rule, "latex_remark", None):
        layout.add_paragraph(remark, [])
    return layout.finalize_paragraphs()


def _build_equation_rule_paragraphs(rule: EquationRule, width: float) -> list[Paragraph]:
    inputs = [symbol for symbol in rule.arguments if symbol != step]
    printer = ExpressionPrinter(NameTable([*inputs, *(symbol for symbol, _ in rule.equations)]))
    printer.constants = {rule.rate, step, *rule.settings}
    printer.aliases[step] = printer.names.reserve_stem(*"kit")
    layout = EquationLayout(printer, width)
    theta, rate = printer.to_latex(rule.point), printer.to_latex(rule.rate)
    updates = [
        Equation(printer.to_latex(x), _order_update_terms(printer, x, value), _ASSIGN)
        for x, value in rule.equations
    ]
    definitions = [Equation(printer.to_latex(rule.gradient), rf"\nabla f({theta})")]
    initial_note = r"\text{at first}"
    if isinstance(rule, AdaptiveDescent):
        grow, shrink = (printer.to_latex(sp.Float(factor)) for factor in (rule.grow, rule.shrink))
        cases = (
            rf"\begin{{cases}} {grow} \, {rate} & \text{{if }} f \text{{ fell}} \\ "
            rf"{shrink} \, {rate} & \text{{otherwise, undoing the step}} \end{{cases}}"
        )
        updates.append(Equation(rate, cases, _ASSIGN))
    if any(value.has(rule.rate) for _, value in rule.equations):
        rate_note = initial_note if isinstance(rule, AdaptiveDescent) else ""
        definitions.append(Equation(rate, _format_schedule(printer, rule.lr), note=rate_note))
    definitions += [
        Equation(printer.to_latex(x), sp.Float(value)) for x, value in rule.settings.items()
    ]
    definitions += [
        Equation(printer.to_latex(x), initial_value, note=initial_note)
        for x, initial_value in rule.state.items()
    ]
    layout.add_paragraph("", updates, is_main=True)
    uses_step_index = not isinstance(rule.lr, float) or any(x.has(step) for _, x in rule.equations)
    if uses_step_index:
        definitions.append(
            Equation(printer.aliases[step], r"0, 1, 2, \ldots", note=r"\text{counts the steps}")
        )
    layout.add_paragraph("where", definitions)
    return layout.finalize_paragraphs()


def _order_update_terms(printer: ExpressionPrinter, symbol: Any, value: Any) -> Any:
    """Return `value` with the terms in `symbol` first: θ − γg, not −γg + θ."""
    terms = printer.get_ordered_terms(value)
    terms.sort(key=lambda x: (not x.has(symbol), not x.could_extract_minus_sign()))
    return Series(*terms) if len(terms) > 1 and value.has(symbol) else value


def _format_schedule(printer: ExpressionPrinter, lr: Any) -> Any:
    if isinstance(lr, sp.Lambda):
        return lr(step)
    if callable(lr) and not isinstance(lr, sp.Expr):
        name = getattr(lr, "__name__", "")
        return printer.format_call(
            escape_literal(name if name.isidentifier() and len(name) < 20 else "lr"), [step]
        )
    return sp.Float(lr) if isinstance(lr, float) else lr
