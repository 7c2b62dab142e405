"""Prints a SymPy expression of bounded size as LaTeX, in fragments for line breaking."""

import re
from collections.abc import Sequence
from typing import Any

import sympy as sp
from sympy.core.function import AppliedUndef
from sympy.matrices.expressions.matexpr import MatrixElement
from sympy.printing.latex import LatexPrinter

from symjac.display.latex.escaping import format_name
from symjac.display.latex.fragments import (
    add_parentheses,
    add_superscript,
    format_matrix,
    format_product,
    prefix_signs,
)
from symjac.display.latex.notation import (
    ElementwiseOperand,
    Series,
    match_squared_norm,
    sigmoid,
    softplus,
    unwrap_for_display,
)
from symjac.display.latex.symbol_names import (
    NameTable,
    add_subscript,
    extend_subscript,
    format_derivative_name,
    is_symbol_like,
)
from symjac.symbolic.empty_ranges import remove_clamp

_TRIG_FUNCTIONS = (sp.sin, sp.cos, sp.tan, sp.cot, sp.sec, sp.csc, sp.sinh, sp.cosh, sp.tanh)
# Marks the position of a name in a template. No formatted name contains this character.
PLACEHOLDER = "\0"
_BIG_OPERATORS = (sp.Sum, sp.Product)


class ExpressionPrinter(LatexPrinter):  # type: ignore[misc]
    """A LaTeX printer. `aliases` maps subexpressions to the names printed in their place."""

    def __init__(self, names: NameTable) -> None:
        super().__init__({"inv_trig_style": "full"})
        self.names = names
        self.aliases: dict[Any, str] = {}
        # For generated symbols: the name that takes the indices, and the template around it.
        self.name_templates: dict[Any, tuple[str, str]] = {}
        # In a product, `constants` are printed first and `derivative_symbols` last.
        self.constants: set[Any] = set()
        self.derivative_symbols: set[Any] = set()
        self.differential = r"\partial"

    def to_latex(self, expr: Any) -> str:
        return str(self._print(expr))

    def _unwrap_expression(self, expr: Any) -> Any:
        while expr not in self.aliases and (inner := unwrap_for_display(expr)) is not expr:
            expr = inner
        return expr

    def _print(self, expr: Any, **options: Any) -> Any:
        if isinstance(expr, sp.Basic):
            expr = self._unwrap_expression(expr)
            if expr in self.aliases or is_symbol_like(expr):
                name = self.aliases.get(expr) or self.names.get_latex(expr)
                return add_superscript(name, options["exp"]) if options.get("exp") else name
            if norm := self._format_norm(expr):
                return f"{norm}^{{2}}"
        return super()._print(expr, **options)

    # Sums and products

    def get_ordered_terms(self, expr: Any) -> list[Any]:
        """Return the terms of `expr` in display order, or [expr] if it is not a sum."""
        expr = self._unwrap_expression(expr)
        if expr in self.aliases or not isinstance(expr, sp.Add | Series):
            return [expr]
        if isinstance(expr, Series):
            return [term for part in expr.args for term in self._get_series_terms(part)]
        terms = (
            list(expr.args) if expr.is_Matrix else sorted(expr.args, key=self._get_term_sort_key)
        )
        is_difference = len(terms) == 2 and _is_negative(terms[0]) and not _is_negative(terms[1])
        return terms[::-1] if is_difference else terms

    def _get_term_sort_key(self, term: Any) -> list[Any]:
        """Return a key that sorts by factor name, with higher powers first and numbers last."""
        powers = [
            x.args if x.is_Pow and x.exp.is_Rational else (x, 1) for x in sp.Mul.make_args(term)
        ]
        keys = [(self._get_base_sort_key(base), -k) for base, k in powers if not base.is_Number]
        return [*sorted(keys), ((4,), 0)]

    def _get_base_sort_key(self, base: Any) -> tuple[Any, ...]:
        """Return a key that sorts names (x₉ before x₁₀), then sums, then functions."""
        if (
            base in self.aliases
            or is_symbol_like(base)
            or isinstance(base, sp.Indexed | MatrixElement)
        ):
            tex = self.to_latex(base).replace("\\", "~")  # Latin before Greek
            return (
                0,
                [
                    part.zfill(9) if part.isdigit() else part
                    for part in re.findall(r"\d+|[^\d{}]", tex)
                ],
            )
        if base.is_Function and not isinstance(base, sp.Piecewise):
            return (2, base.class_key(), list(map(self._get_base_sort_key, base.args)))
        return (1, base.sort_key())

    def _get_series_terms(self, part: Any) -> list[Any]:
        return [part] if isinstance(part, Series) else self.get_ordered_terms(part)

    def format_signed_term(self, term: Any) -> tuple[bool, str]:
        """Return whether `term` is negative, and its LaTeX without the sign."""
        term = self._unwrap_expression(term)
        if term in self.aliases or self._format_norm(term):
            return False, self.to_latex(term)
        if not (isinstance(term, sp.Mul) or term.is_Rational or _is_reciprocal(term)):
            tex = self.to_latex(term)
            if isinstance(term, sp.Add | Series | sp.Mod):
                return False, add_parentheses(tex)
            return (True, tex[1:].lstrip()) if tex.startswith("-") else (False, tex)
        is_negative, numerator, denominator, trailing = self.format_factors(term, grouped=False)
        if not denominator:
            return is_negative, format_product([*numerator, *trailing]) or "1"
        return is_negative, format_product(
            [
                rf"\frac{{{format_product(numerator) or 1}}}{{{format_product(denominator)}}}",
                *trailing,
            ]
        )

    def format_factors(
        self, term: Any, grouped: bool
    ) -> tuple[bool, list[str], list[str], list[str]]:
        """Return (is_negative, numerator, denominator, trailing factors) of `term` as LaTeX.

        Unless `grouped`, a sole factor of the numerator or denominator is not parenthesised.
        """
        factors = list(term.args) if isinstance(term, sp.Mul) else [term]
        matrices = [factor for factor in factors if factor.is_Matrix]
        scalars = sorted(
            (factor for factor in factors if not factor.is_Matrix), key=self._get_factor_sort_key
        )
        is_negative, numerator, denominator, trailing = False, [], [], []
        for factor in scalars:
            if factor in self.aliases:
                numerator.append((factor, sp.S.One))
            elif factor.is_Number and factor is not sp.nan:
                is_negative ^= bool(factor.is_negative)
                p, q = (abs(factor.p), factor.q) if factor.is_Rational else (abs(factor), 1)
                if p is not sp.S.One and p != 1:
                    numerator.append((sp.S(p), sp.S.One))
                if q != 1:
                    denominator.append((sp.Integer(q), sp.S.One))
            elif _is_reciprocal(factor):
                denominator.append((factor.base, -factor.exp))
            elif self._is_trailing_factor(factor):
                trailing.append(factor)
            else:
                numerator.append((factor, sp.S.One))

        def format_powers(powers: list[tuple[Any, Any]]) -> list[str]:
            if len(powers) == 1 and powers[0][1] == 1 and denominator and not grouped:
                return [self.to_latex(powers[0][0])]
            return [
                self.format_factor(x) if k == 1 else self._format_power(x, k) for x, k in powers
            ]

        trailing.sort(key=lambda factor: isinstance(factor, _BIG_OPERATORS))
        trailing += matrices
        trailing_latex = [
            self.format_factor(x, is_last=k == len(trailing) - 1) for k, x in enumerate(trailing)
        ]
        if len(matrices) == 2 and (norm := self._format_norm(sp.MatMul(*matrices))):
            trailing_latex[-2:] = [f"{norm}^{{2}}"]
        return is_negative, format_powers(numerator), format_powers(denominator), trailing_latex

    def _get_factor_sort_key(self, factor: Any) -> tuple[Any, ...]:
        """Return a key that sorts numbers, parameters, then variables, each with names first."""
        base = factor.base if factor.is_Pow else factor
        if factor.is_Number or (factor.is_number and not base.args):
            return (0, not factor.is_Number, factor.sort_key())
        return (1 if factor.free_symbols <= self.constants else 2, *self._get_base_sort_key(base))

    def _is_trailing_factor(self, factor: Any) -> bool:
        if isinstance(factor, sp.Derivative):
            return not is_symbol_like(factor)
        return self._is_derivative_symbol(factor) or isinstance(
            factor, (*_BIG_OPERATORS, sp.Piecewise)
        )

    def _is_derivative_symbol(self, factor: Any) -> bool:
        is_entry = isinstance(factor, sp.Indexed | MatrixElement)
        return (factor.args[0] if is_entry else factor) in self.derivative_symbols

    def format_factor(self, expr: Any, is_last: bool = False) -> str:
        """Return the LaTeX of `expr`, parenthesised if it would not parse as one factor."""
        is_matrix, expr = (
            expr.is_Matrix or isinstance(expr, ElementwiseOperand),
            self._unwrap_expression(expr),
        )
        tex = self.to_latex(expr)
        if expr in self.aliases or self._format_norm(expr):
            return tex
        # Elementwise and matrix products must not be confused.
        if is_matrix and isinstance(expr, sp.Mul):
            return add_parentheses(tex)
        low_precedence = (sp.Add, Series, sp.Mod, sp.HadamardProduct, sp.KroneckerProduct, sp.Rel)
        is_unterminated = isinstance(expr, (*_BIG_OPERATORS, sp.Piecewise)) and not is_last
        return (
            add_parentheses(tex)
            if isinstance(expr, low_precedence) or is_unterminated or tex[0] == "-"
            else tex
        )

    def _print_Add(self, expr: Any, order: Any = None) -> str:
        return " ".join(
            prefix_signs([self.format_signed_term(term) for term in self.get_ordered_terms(expr)])
        )

    def _print_Mul(self, expr: Any) -> str:
        return prefix_signs([self.format_signed_term(expr)])[0]

    _print_Series = _print_MatAdd = _print_Add
    _print_MatMul = _print_Mul

    def _print_Rational(self, expr: Any) -> str:
        return str(expr.p) if expr.q == 1 else self._print_Mul(expr)

    def _print_Float(self, expr: Any) -> str:
        return re.sub(r"^(-?)1\.0 \\cdot ", r"\1", super()._print_Float(expr))

    # Powers

    def _print_Pow(self, expr: Any) -> str:
        return self._print_Mul(expr) if _is_reciprocal(expr) else self._format_power(*expr.args)

    def _print_MatPow(self, expr: Any) -> str:
        return self._format_power(*expr.args)

    def _format_power(self, base: Any, exponent: Any) -> str:
        is_half_integer = exponent.is_Rational and exponent.q == 2
        if (is_half_integer or exponent.is_Integer) and (
            norm := self._format_norm(base, match_sum_of_squares=is_half_integer)
        ):
            return norm if 2 * exponent == 1 else f"{norm}^{{{2 * exponent}}}"
        if exponent.is_Rational and exponent.p == 1 and 1 < exponent.q < 10:
            degree = f"[{exponent.q}]" if exponent.q > 2 else ""
            return rf"\sqrt{degree}{{{self.to_latex(base)}}}"
        power = str(exponent) if exponent.is_Rational else self.to_latex(exponent)
        if isinstance(base, _TRIG_FUNCTIONS) and exponent.is_Integer and exponent > 0:
            return str(self._print(base, exp=power))
        return add_superscript(self._format_base(base), power)

    def _format_base(self, expr: Any) -> str:
        """Return the LaTeX of `expr`, parenthesised if a script would bind to only a part."""
        expr = self._unwrap_expression(expr)
        tex = self.to_latex(expr)
        is_atomic = (
            expr in self.aliases
            or is_symbol_like(expr)
            or isinstance(
                expr, sp.Indexed | MatrixElement | sp.NumberSymbol | sp.Abs | sp.MatrixBase
            )
            or (expr.is_Number and tex.replace(".", "").isdigit())
            or isinstance(expr, sigmoid | softplus | sp.Determinant | sp.Trace)
        )
        return tex if is_atomic and not tex.startswith(r"\frac") else add_parentheses(tex)

    def _format_norm(self, expr: Any, match_sum_of_squares: bool = False) -> str | None:
        """Return the LaTeX of ‖v‖ if `expr` is ‖v‖², otherwise None."""
        match = None if expr in self.aliases else match_squared_norm(expr, match_sum_of_squares)
        if match is None:
            return None
        parts, is_matrix = match
        operand = ", ".join(map(self.to_latex, parts))
        operand = add_parentheses(operand) if len(parts) > 1 else operand
        subscript = "_{F}" if is_matrix else ""
        return rf"\left\|{operand}\right\|{subscript}"

    # Functions and constants, distinguished from symbols with the same name

    def format_call(self, name: str, arguments: Sequence[Any], exp: str | None = None) -> str:
        tex = f"{name}{{{add_parentheses(', '.join(map(self.to_latex, arguments)))}}}"
        return f"{tex}^{{{exp}}}" if exp else tex

    def _choose_available_name(self, tex: str, fallback: str) -> str:
        return tex if self.names.is_available(tex) else fallback

    def _print_sigmoid(self, expr: Any, exp: str | None = None) -> str:
        return self.format_call(
            self._choose_available_name(r"\sigma", r"\operatorname{sigmoid}"), expr.args, exp
        )

    def _print_Heaviside(self, expr: Any, exp: str | None = None) -> str:
        return self.format_call(r"\operatorname{step}", expr.pargs, exp)

    def _print_ExpBase(self, expr: Any, exp: str | None = None) -> str:
        power = self.to_latex(expr.args[0])
        is_scalar = not expr.has(ElementwiseOperand)
        if (
            is_scalar
            and self.names.is_available("e")
            and not re.search(r"\\(frac|sum|begin)", power)
        ):
            return str(self._do_exponent(f"e^{{{power}}}", exp))
        return self.format_call(r"\exp", expr.args, exp)

    def _print_Exp1(self, expr: Any) -> str:
        return self._choose_available_name("e", r"\mathrm{e}")

    def _print_Pi(self, expr: Any) -> str:
        return self._choose_available_name(r"\pi", r"\boldsymbol{\pi}")

    def _hprint_Function(self, func: str) -> str:
        if func.isascii() and func.isalnum():
            return str(super()._hprint_Function(func))
        return format_name(func)

    def _print_AppliedUndef(self, expr: Any, exp: str | None = None) -> str:
        return self.format_call(format_name(expr.func.__name__), expr.args, exp)

    def _print_Derivative(self, expr: Any) -> str:
        d = self.differential
        operators = "".join(rf"\frac{{{d}}}{{{d} {self.to_latex(x)}}}" for x in expr.variables)
        return rf"{operators}\left[{self.to_latex(expr.expr)}\right]"

    def _print_Subs(self, expr: Any) -> str:
        """Print g′(xy) or ∂₁g(xy, z), without a dummy variable."""
        inner, values = expr.expr, dict(zip(expr.variables, expr.point, strict=True))
        arguments = inner.expr.args if isinstance(inner, sp.Derivative) else ()
        if not (
            arguments
            and isinstance(inner.expr, AppliedUndef)
            and {*inner.variables} <= {*arguments}
        ):
            return str(super()._print_Subs(expr))
        wrt = sorted(str(arguments.index(x) + 1) for x in inner.variables)
        name = format_derivative_name(format_name(inner.expr.func.__name__), wrt, len(arguments))
        return self.format_call(name, [values.get(x, x) for x in arguments])

    def _print_Piecewise(self, expr: Any) -> str:
        pairs = list(expr.args)
        while (
            isinstance(rest := pairs[-1].expr, sp.Piecewise)
            and pairs[-1].cond is sp.true
            and rest not in self.aliases
        ):
            pairs[-1:] = rest.args
        cases = [
            self.to_latex(value)
            + (
                r" & \text{otherwise}"
                if condition is sp.true
                else rf" & \text{{if }} {self.to_latex(condition)}"
            )
            for value, condition in pairs
        ]
        return r"\begin{cases} " + r" \\ ".join(cases) + r" \end{cases}"

    def _print_Sum(self, expr: Any) -> str:
        operator = r"\sum" if isinstance(expr, sp.Sum) else r"\prod"
        ranges = map(remove_clamp, expr.limits[::-1])
        limits = "".join(operator + self._format_limits(limit) + " " for limit in ranges)
        return limits + self.format_factor(expr.function, is_last=True)

    _print_Product = _print_Sum

    def _format_limits(self, limit: Any) -> str:
        index, first, last = map(self.to_latex, limit)
        return f"_{{{index}={first}}}^{{{last}}}"

    # Arrays

    def _print_Idx(self, expr: Any) -> str:
        return self.to_latex(expr.label)

    def format_entry(self, array: Any, indices: Sequence[Any]) -> str:
        subscript = ",".join(map(self.to_latex, indices))
        if array in self.name_templates:
            tex, template = self.name_templates[array]
            return template.replace(PLACEHOLDER, extend_subscript(tex, subscript))
        return add_subscript(self._format_base(array), subscript)

    def format_ranges(self, limits: Sequence[Any]) -> str:
        """Return `limits` as inequalities, grouping indices that have the same range."""
        indices_by_range: dict[tuple[str, str], list[str]] = {}
        for index, first, last in limits:
            end = f"< {self.to_latex(last + 1)}" if first == 0 else rf"\leq {self.to_latex(last)}"
            indices_by_range.setdefault((self.to_latex(first), end), []).append(
                self.to_latex(index)
            )
        return r", \; ".join(
            rf"{a} \leq {', '.join(x)} {b}" for (a, b), x in indices_by_range.items()
        )

    def _print_Indexed(self, expr: Any) -> str:
        label = getattr(expr.base, "label", None)
        return self.format_entry(
            label if isinstance(label, sp.MatrixSymbol) else expr.base, expr.indices
        )

    def _print_MatrixElement(self, expr: Any) -> str:
        parent, *indices = expr.args
        if not (is_symbol_like(parent) or parent in self.aliases):
            subscripts = [
                self.to_latex(k) for k, n in zip(indices, parent.shape, strict=True) if n != 1
            ]
            return f"{add_parentheses(self.to_latex(parent))}_{{{','.join(subscripts)}}}"
        return self.format_entry(parent, indices[:1] if parent.cols == 1 else indices)

    def _print_Transpose(self, expr: Any) -> str:
        if isinstance(expr.arg, sp.Inverse) and expr.arg not in self.aliases:
            return add_superscript(self._format_base(expr.arg.arg), r"-\top")
        return add_superscript(self._format_base(expr.arg), r"\top")

    def _print_Determinant(self, expr: Any) -> str:
        return self.format_call(r"\det", expr.args)

    def _print_HadamardProduct(self, expr: Any) -> str:
        parts = (
            self._format_base(x) if isinstance(x, sp.MatMul) else self.format_factor(x)
            for x in expr.args
        )
        return r" \odot ".join(parts)

    def _print_HadamardPower(self, expr: Any) -> str:
        return add_superscript(
            self._format_base(expr.base), rf"\odot {self.format_factor(expr.exp)}"
        )

    def _print_ElementwiseApplyFunction(self, expr: Any) -> str:
        (entry,), body = expr.function.variables, expr.function.expr
        mapping = add_parentheses(rf"{self.to_latex(entry)} \mapsto {self.to_latex(body)}")
        return self.format_call(mapping + r"_{\odot}", [expr.expr])

    def _print_Identity(self, expr: Any) -> str:
        return self._choose_available_name("I", r"\mathbb{I}")

    def _print_OneMatrix(self, expr: Any) -> str:
        return r"\mathbf{1}^{\top}" if expr.rows == 1 and expr.cols != 1 else r"\mathbf{1}"

    def _print_DiagMatrix(self, expr: Any) -> str:
        return self.format_call(r"\operatorname{diag}", expr.args)

    _print_DiagonalOf = _print_DiagonalMatrix = _print_DiagMatrix

    def _print_MatrixBase(self, expr: Any) -> str:
        return format_matrix([[self.to_latex(entry) for entry in row] for row in expr.tolist()])

    def _print_BlockMatrix(self, expr: Any) -> str:
        return self._print_MatrixBase(expr.blocks)


def _is_reciprocal(expr: Any) -> bool:
    return bool(expr.is_Pow and expr.exp.is_Number and expr.exp.is_negative)


def _is_negative(term: Any) -> bool:
    first = term.args[0] if isinstance(term, sp.Mul) else term
    return bool(first.is_Number and first.is_negative)
