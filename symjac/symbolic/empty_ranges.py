"""Clamping of range limits, so that SymPy agrees with symjac on reversed ranges.

symjac treats a reversed range as empty. SymPy follows Karr's convention instead, in which
Sum(f(i), (i, 3, 1)) is -f(2). The two agree on a range that ends one below its start.
"""

from collections.abc import Iterable
from typing import Any

import sympy as sp

from symjac.frontend.array_comprehension import ArrayComprehension
from symjac.ir.builder import Graph
from symjac.ir.trampoline import Trampoline, map_recursive, run_trampoline
from symjac.symbolic.export_scalar import ScalarExporter
from symjac.symbolic.expression_builder import is_leaf
from symjac.symbolic.fourier_motzkin import (
    Condition,
    build_range_conditions,
    get_coefficients,
    is_implied,
    split_limits,
)

type Facts = frozenset[Condition]


def get_size_facts(g: Graph) -> Facts:
    """Return the assumptions of closed forms: every axis of an input array is nonempty."""
    sizes = {axis.size for leaf in g.inputs.values() for axis in leaf.free}
    lengths = ScalarExporter().export_nodes(
        [size for size in sizes if size.args or size in g.length_inputs]
    )
    return frozenset(Condition.from_expr(length - 1) for length in lengths)


def may_be_reversed(first: Any, last: Any, facts: Facts, indices: Iterable[Any]) -> bool:
    """Return False if `last >= first - 1` follows from `facts`.

    A symbol in the limits that is not one of the bound `indices` is a size, so nonnegative.
    """
    lower_bounds, upper_bounds = split_limits(first, last)
    slacks = [upper + 1 - lower for lower in lower_bounds for upper in upper_bounds]
    atoms = {atom for slack in slacks for atom in get_coefficients(sp.expand(slack))}
    atoms.update(atom for fact in facts for atom, _ in fact.row)
    bound_indices = set(indices)
    sizes = [x for x in atoms if x.free_symbols.isdisjoint(bound_indices) and _is_monomial(x)]
    facts = facts.union(map(Condition.from_expr, sizes))
    return not all(is_implied(facts, Condition.from_expr(sp.expand(slack))) for slack in slacks)


def _is_monomial(expr: Any) -> bool:
    return all(factor.as_base_exp()[0].is_Symbol for factor in sp.Mul.make_args(expr))


def clamp_reversed_ranges(expr: Any, g: Graph) -> Any:
    """Return `expr`, with `Max(last, first - 1)` as the end of each range that may be reversed."""
    if not g.has_ranges:
        return expr

    def clamp_subexpression(key: tuple[Any, Facts, frozenset[Any]]) -> Trampoline:
        subexpr, facts, indices = key
        if is_leaf(subexpr):
            return subexpr
        if not isinstance(subexpr, sp.Sum | sp.Product | ArrayComprehension):
            args = yield from map_recursive((arg, facts, indices) for arg in subexpr.args)
        else:
            limits = []
            for limit in reversed(subexpr.limits):
                index, first, last = limit
                if not isinstance(subexpr, ArrayComprehension) and may_be_reversed(
                    first, last, facts, indices
                ):
                    limit = sp.Tuple(index, first, sp.Max(last, first - 1))
                limits.append(limit)
                # An inner range may bind the same symbol again.
                facts = frozenset(x for x in facts if not x.expr.has(index))
                facts = facts.union(build_range_conditions(index, first, last))
                indices = indices | {index}
            body = yield subexpr.args[0], facts, indices
            args = [body, *subexpr.args[1 : -len(limits)], *limits[::-1]]
        if all(new is old for new, old in zip(args, subexpr.args, strict=True)):
            return subexpr
        if not isinstance(subexpr, sp.Sum | sp.Product):
            return subexpr.func(*args)
        # Sum's constructor would move a Piecewise out of an inner sum, away from its index.
        rebuilt = sp.Basic.__new__(type(subexpr), *args)
        rebuilt.is_commutative = subexpr.is_commutative
        return rebuilt

    return run_trampoline(clamp_subexpression, (expr, get_size_facts(g), frozenset()), {})


def remove_clamp(limit: Any) -> Any:
    """Return `limit` without its `Max` clamp, for notation in which a reversed range is empty."""
    if len(limit) != 3 or not isinstance(limit[2], sp.Max) or len(limit[2].args) != 2:
        return limit
    index, first, last = limit
    upper_bounds = [bound for bound in last.args if bound != first - 1]
    return sp.Tuple(index, first, upper_bounds[0]) if len(upper_bounds) == 1 else limit
