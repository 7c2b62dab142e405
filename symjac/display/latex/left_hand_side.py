"""Formats the left-hand side of a function's equation, in LaTeX or in plain text."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import groupby, islice
from typing import Any

import sympy as sp

from symjac.display.latex.escaping import format_name
from symjac.display.latex.printer import ExpressionPrinter
from symjac.display.latex.symbol_names import extend_subscript
from symjac.display.latex.text_metrics import estimate_width
from symjac.frontend.convert_indexed import ARRAY_TYPES
from symjac.frontend.signature import get_input_name
from symjac.ir.block_tensor import BlockKey, Tensor
from symjac.transforms.definition import Derivative
from symjac.transforms.taylor import TaylorPolynomial
lazy from symjac.function import Function

_MAX_LISTED_ARGUMENTS = 5
_MAX_COMPOSITION_NAME_LENGTH = 40  # characters
_MAX_ARGUMENTS_WIDTH = 130  # points


def get_derivative_chain(f: Function) -> tuple[Function, list[Derivative]]:
    """Return the undifferentiated function of `f`, and its derivatives in order of application."""
    derivatives = []
    while isinstance(f.formula, Derivative):
        derivatives.append(f.formula)
        f = f.operands[0]
    return f, derivatives[::-1]


def split_composition(f: Function) -> tuple[Function, Function]:
    """Return (outer, inner) of the composition `f`, renaming outer if their names collide."""
    outer, inner = f.operands
    used_names = inner.name.split("∘")
    if outer.name in used_names:
        name = next((x for x in "ghpqrs" if x not in used_names), outer.name)
        outer = outer.from_formula(outer.formula, name, *outer.operands)
    return outer, inner


def get_scalar_wrt(derivative: Derivative) -> Any:
    """Return the single scalar that `derivative` is taken by, or None if it adds a dimension."""
    preserves_rank = len(derivative.dims) == len(derivative.parent.dims) or not derivative.dims
    wrt = derivative.wrt or derivative.signature.variables
    is_list = (
        not derivative.is_single_wrt if derivative.wrt else bool(derivative.signature.point.dims)
    )
    return (
        wrt[0] if preserves_rank and not is_list and not isinstance(wrt[0], ARRAY_TYPES) else None
    )


def _get_order(derivative: Derivative) -> int:
    return 2 if derivative.kind == "hessian" else 1


class LhsFormatter(ABC):
    """Builds left-hand sides from the templates and primitives that a subclass defines."""

    GRADIENT: str
    HESSIAN: str
    JACOBIAN: str
    TAYLOR: str
    GROUP: str
    ELLIPSIS: str
    COMPOSE: str

    @abstractmethod
    def format_function_name(self, name: str) -> str: ...

    @abstractmethod
    def format_symbol(self, symbol: Any) -> str: ...

    @abstractmethod
    def format_leibniz(self, operand: str, wrt: Sequence[str], is_total: bool = False) -> str:
        """Return the derivative of `operand` by each of `wrt` in turn, in Leibniz notation."""

    @abstractmethod
    def format_indexed(self, name: str, indices: Sequence[Any]) -> str: ...

    def format_array_entry(self, array: Any, indices: Sequence[Any]) -> str:
        return self.format_indexed(self.format_symbol(array), indices)

    def format_lhs(self, f: Function) -> str:
        """Return f(x, y) for a function, or the name without arguments for a derivative."""
        if isinstance(f.formula, Derivative):
            return self.format_without_arguments(f)
        return self.format_without_arguments(f) + self.format_arguments(f.variables)

    def format_arguments(self, symbols: Sequence[Any]) -> str:
        if len(symbols) > _MAX_LISTED_ARGUMENTS:
            first, last = self.format_symbol(symbols[0]), self.format_symbol(symbols[-1])
            return f"({first}, {self.ELLIPSIS}, {last})"
        return f"({', '.join(map(self.format_symbol, symbols))})"

    def format_without_arguments(self, f: Function) -> str:
        base, derivatives = get_derivative_chain(f)
        text = self._format_base_function(base)
        is_total = not base.formula.signature.point.dims and not any(d.wrt for d in derivatives)
        for is_scalar, group in groupby(derivatives, lambda d: get_scalar_wrt(d) is not None):
            if is_scalar:
                wrt = [get_scalar_wrt(d) for d in group for _ in range(_get_order(d))]
                text = self.format_leibniz(
                    self.parenthesize_fraction(text), list(map(self.format_symbol, wrt)), is_total
                )
            else:
                for derivative in group:
                    text = self._format_derivative(text, derivative)
        return text

    def format_entry(
        self, f: Function, tensor: Tensor, key: BlockKey, limits: Sequence[Any] = (), name: str = ""
    ) -> str:
        """Return the name of block `key` of `f`, such as ∂f₂/∂x. Outputs are numbered from 1.

        `limits` index the axes of the block. If `name` is given, or the variables do not identify
        the entry, it is named by its indices.
        """
        base, derivatives = get_derivative_chain(f)
        remaining_limits = iter(limits)
        # For each dimension: the segment number (unless implied), and the segment's limits.
        dims = []
        for dim, k in zip(tensor.dims, key, strict=True):
            is_numbered = len(dim) > 1 or not dim[k]
            number = [sp.Integer(k + 1)] if is_numbered else []
            dims.append((number, list(islice(remaining_limits, len(dim[k])))))

        wrt: list[str | None] = []
        end = len(key)
        for derivative in reversed(derivatives):
            order = _get_order(derivative)
            has_output_dims = derivative.kind in ("partial", "jacobian")
            output_rank = len(derivative.parent.dims) if has_output_dims else 0
            rank = (len(derivative.dims) - output_rank) // order
            for _ in range(order):
                indices = [
                    i - first
                    for _, segment_limits in dims[end - rank : end]
                    for i, first, _ in segment_limits
                ]
                wrt.insert(0, self._format_wrt_entry(derivative, key[end - rank : end], indices))
                end -= rank
            if not output_rank and derivative.parent.dims:
                # The derivative is of the only entry of an array-valued function.
                if derivative is not derivatives[0]:
                    wrt.append(None)
                break
        operand = self._format_base_function(base)
        if name or None in wrt:
            operand = name or self.parenthesize_fraction(self.format_without_arguments(f))
            wrt, end = [], len(key)
        indices = [
            x
            for number, segment_limits in dims[:end]
            for x in (*number, *(limit[0] for limit in segment_limits))
        ]
        if indices and not (wrt and base.formula.has_one_output):
            operand = self.format_indexed(operand, indices)
        if not wrt:
            return operand
        return self.format_leibniz(self.parenthesize_fraction(operand), list(filter(None, wrt)))

    def _format_wrt_entry(
        self, derivative: Derivative, key: BlockKey, indices: Sequence[Any]
    ) -> str:
        """Return the differentiation variable in block `key`, or its entry at `indices`."""
        if (scalar := get_scalar_wrt(derivative)) is not None:
            return self.format_symbol(scalar)
        leaf = derivative.get_wrt_inputs(derivative.signature.point.graph).blocks[key]
        return (
            self.format_array_entry(leaf.symbol, indices)
            if indices
            else self.format_symbol(leaf.symbol)
        )

    def _format_base_function(self, f: Function) -> str:
        if isinstance(f.formula, TaylorPolynomial):
            return self.TAYLOR.format(
                f.formula.order,
                self.parenthesize_fraction(self.format_without_arguments(f.operands[0])),
            )
        if len(f.operands) == 1:  # A specialization to fixed sizes.
            return self.format_without_arguments(f.operands[0])
        if f.operands and len(f.name) < _MAX_COMPOSITION_NAME_LENGTH:
            return self.GROUP.format(
                self.COMPOSE.join(map(self.format_without_arguments, split_composition(f)))
            )
        return self.format_function_name("f" if f.operands else f.name)

    def parenthesize_fraction(self, text: str) -> str:
        return self.GROUP.format(text) if r"\frac" in text or "/" in text else text

    def _format_derivative(self, text: str, derivative: Derivative) -> str:
        if derivative.wrt:
            wrt = (
                self.format_symbol(derivative.wrt[0])
                if derivative.is_single_wrt
                else self.format_arguments(derivative.wrt)
            )
            return self.format_leibniz(self.parenthesize_fraction(text), [wrt])
        if derivative.kind == "gradient":
            return self.GRADIENT.format(self.parenthesize_fraction(text))
        return (self.HESSIAN if derivative.kind == "hessian" else self.JACOBIAN).format(text)


class TextLhsFormatter(LhsFormatter):
    GRADIENT, HESSIAN, JACOBIAN = "∇{}", "H_{}", "J_{}"
    TAYLOR, GROUP, ELLIPSIS, COMPOSE = "T{}[{}]", "({})", "...", "∘"

    def format_function_name(self, name: str) -> str:
        return name

    def format_symbol(self, symbol: Any) -> str:
        return get_input_name(symbol)

    def format_indexed(self, name: str, indices: Sequence[Any]) -> str:
        subscript = ", ".join(map(str, indices))
        return f"{name}_{subscript}" if subscript.isdigit() else f"{name}[{subscript}]"

    def format_leibniz(self, operand: str, wrt: Sequence[str], is_total: bool = False) -> str:
        d = "d" if is_total else "∂"
        denominator = "".join(
            f"{d}{x}{_format_superscript(len([*group]))}" for x, group in groupby(wrt[::-1])
        )
        return f"{d}{_format_superscript(len(wrt))}{operand}/{denominator}"


def _format_superscript(exponent: int) -> str:
    if exponent <= 1:
        return ""
    return str(exponent).translate(str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹"))


class LatexLhsFormatter(LhsFormatter):
    GRADIENT, HESSIAN, JACOBIAN = r"\nabla {}", "H_{{{}}}", "J_{{{}}}"
    TAYLOR, GROUP, ELLIPSIS, COMPOSE = "T_{{{}}} {}", "({})", r"\ldots", r" \circ "

    def __init__(self, printer: ExpressionPrinter) -> None:
        self.printer = printer
        self._names: dict[str, str] = {}

    def format_function_name(self, name: str) -> str:
        if name not in self._names:
            # A function and a symbol can have the same name: camera model f, focal length f.
            names = self.printer.names
            candidates = [
                tex
                for tex in (format_name(name), format_name(name.upper()))
                if names.is_available(tex)
            ]
            self._names[name] = (
                names.reserve_name(candidates) if candidates else names.get_latex(sp.Dummy(name))
            )
        return self._names[name]

    def format_symbol(self, symbol: Any) -> str:
        return self.printer.to_latex(symbol)

    def format_arguments(self, symbols: Sequence[Any]) -> str:
        argument_list = super().format_arguments(symbols)
        if len(symbols) > 1 and estimate_width(argument_list) > _MAX_ARGUMENTS_WIDTH:
            return rf"({self.format_symbol(symbols[0])}, \ldots)"
        return argument_list

    def format_leibniz(self, operand: str, wrt: Sequence[str], is_total: bool = False) -> str:
        d = "d" if is_total else r"\partial"
        powers = [(x, len([*group])) for x, group in groupby(wrt[::-1])]
        denominator = r" \, ".join(
            f"{d} {x}" if k == 1 else f"{d} {f'({x})' if '^' in x else x}^{{{k}}}"
            for x, k in powers
        )
        order = f"^{{{len(wrt)}}}" if len(wrt) > 1 else ""
        return rf"\frac{{{d}{order} {operand}}}{{{denominator}}}"

    def format_indexed(self, name: str, indices: Sequence[Any]) -> str:
        subscript = ",".join(map(self.format_symbol, indices))
        if name[0] + name[-1] == "()":
            return f"{name}_{{{subscript}}}"
        return extend_subscript(name, subscript)

    def format_array_entry(self, array: Any, indices: Sequence[Any]) -> str:
        return self.printer.format_entry(array, indices)
