"""Unrolling of the sums, products, determinants and inverses whose sizes are constants."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import sympy as sp
from sympy.matrices.expressions.matexpr import MatrixElement

from symjac.errors import TooLargeError
from symjac.frontend.array_comprehension import Entrywise
from symjac.frontend.convert_scalar import iter_subexpressions
from symjac.ir.trampoline import Trampoline, map_recursive, run_trampoline
from symjac.symbolic.expression_builder import ONE, is_leaf
from symjac.symbolic.summation import IversonBracket, SummationBuilder, is_entry

_MAX_TERMS = 1_000_000
_MAX_EXPANDED_ORDER = 6  # a determinant of order n has n! terms


def validate_term_count(count: int) -> None:
    if count > _MAX_TERMS:
        raise TooLargeError(
            f"the closed form would list {count:,} terms, and the limit is {_MAX_TERMS:,}; "
            "keep the size symbolic"
        )


class Unroller:
    """Without `unroll_all`, only the matrices that the user gave entry by entry are unrolled."""

    def __init__(self, builder: SummationBuilder, unroll_all: bool) -> None:
        self.builder, self.unroll_all = builder, unroll_all
        self._cache: dict[Any, Any] = {}

    def unroll_expr(self, expr: Any) -> Any:
        return run_trampoline(self._unroll_subexpression, expr, self._cache)

    def _unroll_subexpression(self, expr: Any) -> Trampoline:
        builder = self.builder
        if is_leaf(expr) or isinstance(expr, IversonBracket):
            return expr
        if self.unroll_all and isinstance(expr, sp.Sum | sp.Product):
            index, first, last = expr.limits[0]
            if first.is_Integer and last.is_Integer:
                validate_term_count(int(last - first + 1))
                values = map(sp.Integer, range(first, last + 1))
                body = expr.args[0]
                terms = yield from map_recursive(
                    builder.substitute_indices(body, {index: k}) for k in values
                )
                return builder.add(terms) if isinstance(expr, sp.Sum) else builder.mul(terms)
        if isinstance(expr, Entrywise) and all(n.is_Integer for n in expr.shape):
            (row, *_), (column, *_) = expr.limits
            is_closed = not builder.get_free_indices(expr)
            if is_closed and (self.unroll_all or self._is_explicit_matrix(expr)):
                entries = yield from map_recursive(
                    builder.substitute_indices(
                        expr.term, {row: sp.Integer(i), column: sp.Integer(j)}
                    )
                    for i in range(expr.rows)
                    for j in range(expr.cols)
                )
                return sp.ImmutableMatrix(
                    *expr.shape, list(map(builder.distribute_coefficient, entries))
                )
        if isinstance(expr, sp.MatrixBase):
            return expr
        args = yield from map_recursive(expr.args)
        if isinstance(expr, sp.Determinant) and _is_expandable(args[0]):
            return self._expand_determinant(args[0].tolist())
        if isinstance(expr, MatrixElement) and isinstance(args[0], sp.Inverse):
            matrix, i, j = args[0].arg, args[1], args[2]
            if _is_expandable(matrix) and i.is_Integer and j.is_Integer:
                rows = matrix.tolist()
                minor = [row[:i] + row[i + 1 :] for k, row in enumerate(rows) if k != j]
                reciprocal = builder.power(self._expand_determinant(rows), -ONE)
                return builder.mul([(-ONE) ** (i + j), self._expand_determinant(minor), reciprocal])
        return builder.rebuild_if_changed(expr, args)

    def _is_explicit_matrix(self, matrix: Any) -> bool:
        """Return True if `matrix` is small and its term reads no array at a free index."""
        return bool(max(matrix.shape) <= _MAX_EXPANDED_ORDER) and not any(
            is_entry(x) and self.builder.get_free_indices(x)
            for x in iter_subexpressions([matrix.term])
        )

    def _expand_determinant(self, rows: Sequence[Sequence[Any]]) -> Any:
        """Return the Laplace expansion of the determinant of `rows`."""
        builder = self.builder

        @cache
        def expand_minor(columns: tuple[int, ...]) -> Any:
            if not columns:
                return ONE
            row = rows[-len(columns)]
            return builder.add(
                builder.mul([(-ONE) ** k, row[j], expand_minor(columns[:k] + columns[k + 1 :])])
                for k, j in enumerate(columns)
            )

        return expand_minor(tuple(range(len(rows))))


def _is_expandable(matrix: Any) -> bool:
    return isinstance(matrix, sp.MatrixBase) and matrix.rows <= _MAX_EXPANDED_ORDER
