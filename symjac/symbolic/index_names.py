"""Assignment of the user's names and start values to bound indices, without shadowing."""

from collections.abc import Collection, Iterable, Sequence
from itertools import chain, count
from typing import Any

import sympy as sp

from symjac.frontend.array_comprehension import ArrayComprehension
from symjac.frontend.convert_scalar import iter_subexpressions
from symjac.ir.trampoline import Trampoline, map_recursive, run_trampoline
from symjac.symbolic.expression_builder import ZERO, is_leaf
from symjac.symbolic.nested_reductions import choose_reduction_class
from symjac.symbolic.summation import BINDERS, SummationBuilder, is_entry, round_subscript

# The value of each free index, and the names that enclosing binders use.
_Scope = tuple[frozenset[tuple[Any, Any]], frozenset[str]]


class IndexRenamer:
    """`reserved_names` belong to the function's symbols; vectors over `zero_based` start at 0."""

    def __init__(
        self,
        builder: SummationBuilder,
        reserved_names: Collection[str],
        zero_based: Collection[Any],
    ) -> None:
        self.builder, self.reserved_names, self.zero_based = builder, reserved_names, zero_based
        self.user_symbols = {str(symbol): symbol for symbol, _ in builder.labels.values()}
        self._cache: dict[Any, Any] = {}

    def rename_indices(self, expr: Any) -> Any:
        """Return `expr`, which has no free indices, with a named symbol for each bound index."""
        return run_trampoline(
            self._rename_subexpression, (expr, (frozenset(), frozenset())), self._cache
        )

    def _choose_symbols(
        self, indices: Sequence[Any], outer_names: frozenset[str], body: Any
    ) -> list[Any]:
        labels, lengths = self.builder.labels, self.builder.lengths
        symbols: dict[Any, Any] = {}
        used_names = {*self.reserved_names, *outer_names}
        for index in indices:
            same_length = (x for x in labels if lengths[x] == lengths[index])
            for source in (index, *same_length):
                if source in labels and str(labels[source][0]) not in used_names:
                    symbols[index] = labels[source][0]
                    used_names.add(str(symbols[index]))
                    break
        # A name that the user gave to another range would be misleading.
        if outer_names or any(isinstance(x, BINDERS) for x in iter_subexpressions([body])):
            used_names.update(self.user_symbols)
        default_names = chain("ijklpqrs", (f"i{k}" for k in count(1)))
        unused_symbols = (
            self.user_symbols.get(name, sp.Symbol(name, integer=True))
            for name in default_names
            if name not in used_names
        )
        return [
            _unwrap_idx(symbols[index] if index in symbols else next(unused_symbols))
            for index in indices
        ]

    def _get_start(self, binder: Any, index: Any) -> Any:
        """Return the user's start for `index`, or 0 if it belongs to another equally long range."""
        start = self.builder.labels.get(index, (None, ZERO))[1]
        if start is ZERO or (isinstance(binder, ArrayComprehension) and index in self.zero_based):
            return ZERO
        sums = [x for x in iter_subexpressions([binder.args[0]]) if x.is_Add and index in x.args]
        is_shifted = any(index not in self.builder.get_free_indices(x - index) for x in sums)
        return start if is_shifted or isinstance(binder, ArrayComprehension) else ZERO

    def _make_key(
        self, expr: Any, values: Iterable[tuple[Any, Any]], outer_names: frozenset[str]
    ) -> Any:
        free = self.builder.get_free_indices(expr)
        return expr, (frozenset(item for item in values if item[0] in free), outer_names)

    def _rename_subexpression(self, key: tuple[Any, _Scope]) -> Trampoline:
        expr, (values, outer_names) = key
        builder = self.builder
        if is_leaf(expr):
            return dict(values).get(expr, expr)
        if not isinstance(expr, BINDERS):
            args = yield from map_recursive(
                self._make_key(arg, values, outer_names) for arg in expr.args
            )
            if is_entry(expr):
                args[1:] = [
                    round_subscript(builder.distribute_coefficient(subscript))
                    for subscript in args[1:]
                ]
            if all(new is old for new, old in zip(args, expr.args, strict=True)):
                return expr
            if isinstance(expr, sp.KroneckerDelta):
                return builder.intern_expr(expr.func(*map(builder.distribute_coefficient, args)))
            if isinstance(expr, sp.Mod | sp.floor):
                # Evaluating these again would only produce an equivalent form.
                return builder.intern_expr(
                    expr.func(*map(builder.distribute_coefficient, args), evaluate=False)
                )
            return builder.rebuild_expr(expr, args)
        indices = [limit[0] for limit in expr.limits]
        symbols = self._choose_symbols(indices, outer_names, expr.args[0])
        inner_values, limits = dict(values), []
        for (index, *bounds), symbol in zip(expr.limits, symbols, strict=True):
            start = self._get_start(expr, index)
            inner_values[index] = symbol - start
            bounds = yield from map_recursive(
                self._make_key(x, values, outer_names) for x in bounds
            )
            limits.append(sp.Tuple(symbol, *(_shift_bound(builder, x, start) for x in bounds)))
        inner_names = outer_names.union(map(str, symbols))
        body = yield self._make_key(expr.args[0], inner_values.items(), inner_names)
        body = builder.distribute_coefficient(body)
        if isinstance(expr, ArrayComprehension):
            return builder.build_unevaluated(
                type(expr), body, *expr.args[1 : -len(limits)], *limits
            )
        cls = type(expr)
        term, *inner_limits = body.args if isinstance(body, cls) else [body]
        limits = [*inner_limits, *limits]
        cls = choose_reduction_class(cls, term, [limit[0] for limit in limits])
        return builder.build_unevaluated(cls, term, *limits)


def _unwrap_idx(symbol: Any) -> Any:
    return symbol.label if isinstance(symbol, sp.Idx) else symbol


def _shift_bound(builder: SummationBuilder, bound: Any, shift: Any) -> Any:
    if isinstance(bound, sp.Max | sp.Min):
        return builder.rebuild_expr(bound, [_shift_bound(builder, x, shift) for x in bound.args])
    return round_subscript(builder.add([bound, shift]))
