"""Display-only SymPy classes, and pattern matching for norms."""

from typing import Any

import sympy as sp
from sympy.matrices.expressions.applyfunc import ElementwiseApplyFunction
from sympy.matrices.expressions.matexpr import MatrixElement

from symjac.pickling import register_reducer


@register_reducer
class sigmoid(sp.Function):  # type: ignore[misc]
    """1 / (1 + exp(-x))"""

    def doit(self, **hints: Any) -> Any:
        return 1 / (1 + sp.exp(-self.args[0].doit(**hints)))


@register_reducer
class softplus(sp.Function):  # type: ignore[misc]
    """log(1 + exp(x))"""

    def doit(self, **hints: Any) -> Any:
        return sp.log(1 + sp.exp(self.args[0].doit(**hints)))


@register_reducer
class Series(sp.Expr):  # type: ignore[misc]
    """An ordered sum, whose terms SymPy never reorders, merges or expands."""

    is_commutative = True
    precedence = sp.printing.precedence.PRECEDENCE["Add"]

    def doit(self, **hints: Any) -> Any:
        return sp.Add(*(term.doit(**hints) for term in self.args))

    def _sympystr(self, printer: Any) -> str:
        first, *rest = (
            f"({printer._print(x)})" if isinstance(x, Series) else printer._print(x)
            for x in self.args
        )
        return str(first + "".join(f" - {x[1:]}" if x[0] == "-" else f" + {x}" for x in rest))


class ElementwiseOperand(sp.Expr):  # type: ignore[misc]
    """A matrix operand of a scalar expression that is applied elementwise."""

    is_commutative = True

    @property
    def precedence(self) -> Any:
        return sp.printing.precedence.precedence(self.args[0]) - 1


def unwrap_for_display(expr: Any) -> Any:
    """Return the expression to print for the wrapper `expr`, or `expr` if it is no wrapper."""
    if isinstance(expr, ElementwiseOperand) or (
        isinstance(expr, MatrixElement) and expr.parent.shape == (1, 1)
    ):
        return expr.args[0]
    if isinstance(expr, ElementwiseApplyFunction):
        (entry,), body = expr.function.variables, expr.function.expr
        # On a square matrix, x² or 1/x would read as a matrix power.
        if 1 in expr.expr.shape or not _occurs_outside_function(entry, body):
            return body.xreplace({entry: ElementwiseOperand(expr.expr)})
    return expr


def _occurs_outside_function(entry: Any, body: Any) -> bool:
    return not body.is_Function and (
        body == entry or any(_occurs_outside_function(entry, x) for x in body.args)
    )


def build_offset(x: Any, shift: Any) -> Any:
    """Return `x + shift`, keeping that order unless `x` is a number."""
    return x + shift if x.is_number else Series(x, shift)


def build_series(*pairs: Any) -> Any:
    """Return c₀·p₀ + c₁·p₁ + ..., in that order, for `pairs` = (c₀, p₀, c₁, p₁, ...)."""
    terms = [
        coefficient * power for coefficient, power in zip(pairs[::2], pairs[1::2], strict=True)
    ]
    return Series(*terms) if len(terms) > 1 else terms[0]


def match_squared_norm(
    expr: Any, match_sum_of_squares: bool = False
) -> tuple[tuple[Any, ...], bool] | None:
    """Return ((v,), is_matrix) if `expr` is ‖v‖², otherwise None.

    With `match_sum_of_squares`, also match an explicit sum of squares, for which the tuple holds
    the entries of v.
    """
    if isinstance(expr, MatrixElement) and expr.parent.shape == (1, 1):
        expr = expr.parent
    product = expr.arg if isinstance(expr, sp.Trace) else expr
    if isinstance(product, sp.MatMul) and len(product.args) == 2:
        left, right = product.args
        is_scalar = product is not expr or product.shape == (1, 1)
        if is_scalar and left.is_Matrix and (left == sp.Transpose(right) or left == right.T):
            return (right,), right.cols != 1
    if isinstance(expr, sp.Sum) and (entry := _match_square(expr.function)) is not None:
        array = _match_reduced_array(entry, expr.limits)
        return None if array is None else ((array,), len(expr.limits) > 1)
    if match_sum_of_squares and expr.is_Add:
        roots = tuple(map(_match_square, expr.as_ordered_terms()))
        return None if any(root is None for root in roots) else (roots, False)
    return None


def _match_square(expr: Any) -> Any:
    """Return x if `expr` is x² or |x|², otherwise None."""
    if not (expr.is_Pow and expr.exp == 2):
        return None
    return expr.base.args[0] if isinstance(expr.base, sp.Abs) else expr.base


def _match_reduced_array(entry: Any, limits: Any) -> Any:
    """Return the array of `entry` if `limits` visit each of its entries once, otherwise None."""
    if not isinstance(entry, sp.Indexed | MatrixElement):
        return None
    array, *indices = entry.args
    if not isinstance(array, sp.IndexedBase | sp.MatrixSymbol) or array.shape is None:
        return None
    ranges = [(index, 0, n - 1) for index, n in zip(indices, array.shape, strict=True) if n != 1]
    return array if len(ranges) == len(limits) < 3 and {*ranges} == {*map(tuple, limits)} else None
