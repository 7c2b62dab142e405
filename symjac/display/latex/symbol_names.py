"""Assigns a visually distinct LaTeX name to every symbol of one display."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any

import sympy as sp
from sympy.core.function import AppliedUndef
from sympy.matrices.expressions.matexpr import MatrixElement

from symjac.display.latex.escaping import escape_literal, format_name

_TIME_NAMES = ("t", "tau", "τ")
_STEM = re.compile(r"(\\[A-Za-z]+(?:\{[^{}]*\})?|[A-Za-z])(.*)", re.DOTALL)
_SUBSCRIPT = re.compile(r"([^_]*)_\{([^{}]*)\}")


def is_symbol_like(expr: Any) -> bool:
    """Return True if `expr` prints as one name: a symbol, array, q(t) or derivative of q(t)."""
    call, wrt = (expr.expr, expr.variables) if isinstance(expr, sp.Derivative) else (expr, ())
    if isinstance(call, AppliedUndef):
        return all(x.is_Symbol for x in call.args) and set(wrt) <= set(call.args)
    return isinstance(expr, sp.Symbol | sp.MatrixSymbol | sp.IndexedBase)


def format_derivative_name(name: str, wrt: Sequence[str], argument_count: int) -> str:
    """Return the name of a derivative: g′ for one argument, otherwise ∂ subscripted by `wrt`."""
    if not wrt:
        return name
    if argument_count > 1:
        return rf"\partial_{{{','.join(wrt)}}} {name}"
    order = r"\prime" * len(wrt) if len(wrt) < 4 else f"({len(wrt)})"
    return f"{{{name}}}^{{{order}}}"


def add_subscript(tex: str, subscript: str) -> str:
    if re.search(r"_|\^|\)$", tex):
        return rf"\left({tex}\right)_{{{subscript}}}"
    return f"{tex}_{{{subscript}}}"


def extend_subscript(tex: str, subscript: str) -> str:
    """Append `subscript` to the subscript of `tex`, or add it as `add_subscript` does."""
    if parts := _SUBSCRIPT.fullmatch(tex):
        return f"{parts[1]}_{{{parts[2]},{subscript}}}"
    return add_subscript(tex, subscript)


def _normalize_latex(tex: str) -> str:
    """Return a key that is equal for LaTeX strings that render identically."""
    return re.sub(r"[{} ]", "", re.sub(r"\\(text|operatorname)\b", r"\\mathrm", tex))


class NameTable:
    """Maps symbols to LaTeX. On a collision, the earlier symbol keeps its default name."""

    def __init__(self, symbols: Iterable[Any] = ()) -> None:
        self.latex_by_symbol: dict[Any, str] = {}
        self._reserved_names: set[str] = set()
        self._reserved_stems: set[str] = set()
        self._array_names: set[str] = set()
        base_symbols = [
            s.args[0] if isinstance(s, sp.Indexed | MatrixElement) else s for s in symbols
        ]
        # Arrays are registered first, since their entries have no alternative name.
        for symbol in sorted(
            base_symbols, key=lambda s: not isinstance(s, sp.IndexedBase | sp.MatrixExpr)
        ):
            if is_symbol_like(symbol):
                self.get_latex(symbol)

    def get_latex(self, symbol: Any) -> str:
        """Return the LaTeX name of `symbol`, reserving one on first use."""
        if symbol not in self.latex_by_symbol:
            self.latex_by_symbol[symbol] = self.reserve_name(self._generate_candidates(symbol))
            if isinstance(symbol, sp.IndexedBase | sp.MatrixSymbol):
                self._array_names.add(_normalize_latex(self.latex_by_symbol[symbol]))
        return self.latex_by_symbol[symbol]

    def is_available(self, tex: str) -> bool:
        """Return True if `tex` collides with no reserved name and no array entry."""
        array, _, subscript = _normalize_latex(tex).partition("_")
        is_entry = array in self._array_names and re.fullmatch(r"[\d,i-l]+", subscript)
        return _normalize_latex(tex) not in self._reserved_names and not is_entry

    def reserve_name(self, candidates: Iterable[str]) -> str:
        """Reserve and return the first available name in `candidates`."""
        tex = next(filter(self.is_available, candidates))
        self._reserved_names.add(_normalize_latex(tex))
        self._reserved_stems.add(_normalize_latex(tex).partition("_")[0])
        return tex

    def reserve_stem(self, *candidates: str) -> str:
        """Reserve and return a letter that is available with any subscript."""
        accented = (
            rf"\{accent}{{{x}}}" for accent in ("tilde", "check", "breve") for x in candidates
        )
        repeated = (escape_literal(candidates[0] * k) for k in count(2))
        options = (tex for group in (candidates, accented, repeated) for tex in group)
        return self.reserve_name(
            tex for tex in options if _normalize_latex(tex) not in self._reserved_stems
        )

    def _generate_candidates(self, symbol: Any) -> Iterator[str]:
        if isinstance(symbol, sp.Derivative | AppliedUndef):
            default_name = yield from self._generate_function_candidates(symbol)
        else:
            default_name = format_name(str(symbol.name))
            yield default_name
            if not re.fullmatch(r"[A-Za-z]|.*\\.*", str(symbol.name)):
                yield escape_literal(str(symbol.name))
        for k in count(2):
            yield (
                rf"\left({default_name}\right)^{{({k})}}"
                if "^" in default_name
                else f"{default_name}^{{({k})}}"
            )

    def _generate_function_candidates(self, symbol: Any) -> Any:
        """Yield q, q̇ or q̈ for a function of time, then the name with its arguments.

        The generator returns the last candidate.
        """
        call, wrt = (symbol.expr, symbol.variables) if symbol.is_Derivative else (symbol, ())
        name = format_name(call.func.__name__)
        argument_list = ", ".join(map(self.get_latex, call.args))
        arguments = rf"{{\left({argument_list}\right)}}"
        if (
            len(call.args) == 1
            and getattr(call.args[0], "name", None) in _TIME_NAMES
            and len(wrt) < 4
        ):
            stem = _STEM.fullmatch(name)
            head, tail = stem.groups() if stem and stem[2][:1] in "_^" else (name, "")
            if wrt:
                name = rf"\{'d' * (len(wrt) - 1)}dot{{{head}}}{tail}"
            yield name
        else:
            name = format_derivative_name(name, list(map(self.get_latex, wrt)), len(call.args))
        yield name + arguments
        return name + arguments
