"""Implication and infeasibility of linear integer constraints, by Fourier-Motzkin elimination.

The tests are sound but incomplete: True is a proof and False means unknown. A guard is therefore
only removed when it is redundant.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import sympy as sp

from symjac.symbolic.expression_builder import ONE

_MAX_ROWS = 200
# A linear form as (atom, integer coefficient) pairs. The atom of the constant term is 1.
type Row = frozenset[tuple[Any, int]]


def get_coefficients(expr: Any) -> dict[Any, Any]:
    """Return the rational coefficient of each atom (nonlinear subexpression) in the sum `expr`."""
    return {atom: k for k, atom in (x.as_coeff_Mul(rational=True) for x in sp.Add.make_args(expr))}


def _clear_denominators(form: Mapping[Any, Any]) -> dict[Any, int]:
    scale = math.lcm(*(k.denominator for k in form.values()))
    return {atom: int(k * scale) for atom, k in form.items() if k}


def _normalize_inequality(form: Mapping[Any, int]) -> Row:
    """Return the row of `form >= 0` in lowest terms, with its constant rounded down."""
    divisor = math.gcd(*(k for atom, k in form.items() if atom is not ONE)) or 1
    return frozenset((atom, k // divisor) for atom, k in form.items() if k // divisor)


class Condition(NamedTuple):
    """The comparison of the linear form `row` with zero by the operator `sign`."""

    row: Row
    sign: Literal[">=", "==", "!="]

    @classmethod
    def from_expr(cls, expr: Any, sign: Literal[">=", "==", "!="] = ">=") -> Condition:
        """Return the normalized condition that compares `expr` with zero."""
        form = _clear_denominators(get_coefficients(expr))
        if sign == ">=":
            return cls(_normalize_inequality(form), sign)
        leading_atom = min(form, key=lambda atom: (atom is ONE, atom.sort_key()), default=None)
        divisor = math.gcd(*form.values())
        if form.get(leading_atom, 0) < 0:
            divisor = -divisor
        return cls(frozenset((atom, k // divisor) for atom, k in form.items()), sign)

    @property
    def expr(self) -> Any:
        return sp.Add(*(k * atom for atom, k in self.row))

    def get_negation(self) -> Condition:
        if self.sign == ">=":
            return Condition(_transform_row(self.row, -1, -1), ">=")
        return Condition(self.row, "==" if self.sign == "!=" else "!=")


def _transform_row(row: Row, scale: int, shift: int) -> Row:
    """Return the normalized row of `scale * row + shift >= 0`."""
    form = {atom: scale * k for atom, k in row}
    form[ONE] = form.get(ONE, 0) + shift
    return _normalize_inequality(form)


def split_limits(first: Any, last: Any) -> tuple[Sequence[Any], Sequence[Any]]:
    """Return the lower and the upper bounds of a range that may run from a `Max` to a `Min`."""
    lower_bounds = first.args if isinstance(first, sp.Max) else [first]
    upper_bounds = last.args if isinstance(last, sp.Min) else [last]
    return lower_bounds, upper_bounds


def build_range_conditions(value: Any, first: Any, last: Any) -> list[Condition]:
    """Return the conditions that express `first <= value <= last`."""
    lower_bounds, upper_bounds = split_limits(first, last)
    return [
        *(Condition.from_expr(value - bound) for bound in lower_bounds),
        *(Condition.from_expr(bound - value) for bound in upper_bounds),
    ]


def is_implied(facts: Iterable[Condition], conclusion: Condition) -> bool:
    """Return True if `conclusion` provably follows from `facts`."""
    return is_infeasible(frozenset((*facts, conclusion.get_negation())))


@lru_cache(maxsize=4096)
def is_infeasible(conditions: frozenset[Condition]) -> bool:
    """Return True if `conditions` provably have no integer solution."""
    system = set(conditions)
    for atom in {atom for condition in conditions for atom, _ in condition.row}:
        system.update(_get_atom_facts(atom))
    rows = {_transform_row(row, 1, 0) for row, sign in system if sign != "!="}
    rows |= {_transform_row(row, -1, 0) for row, sign in system if sign == "=="}
    disequalities = [row for row, sign in system if sign == "!="]
    while not _has_no_solution(rows):
        # An excluded value at the end of a range shortens the range.
        for row in disequalities:
            sides = [_transform_row(row, 1, -1), _transform_row(row, -1, -1)]
            feasible_sides = [side for side in sides if not _has_no_solution(rows | {side})]
            if len(feasible_sides) < 2:
                break
        else:
            return False
        if not feasible_sides:
            break
        rows.update(feasible_sides)
        disequalities.remove(row)
    return True


def _get_atom_facts(atom: Any) -> list[Condition]:
    """Return the linear conditions that a `Mod`, `floor`, `Max` or `Min` always satisfies."""
    if isinstance(atom, sp.Mod):
        value, modulus = atom.args
        if modulus.is_Integer and modulus > 0:
            quotient = sp.floor(value / modulus, evaluate=False)
            return [
                *build_range_conditions(atom, 0, modulus - 1),
                Condition.from_expr(value - modulus * quotient - atom, "=="),
            ]
        return build_range_conditions(atom, 0, modulus - 1) if modulus.is_Symbol else []
    if isinstance(atom, sp.floor):
        form = get_coefficients(atom.args[0])
        if all(x is ONE or x.is_Symbol for x in form):
            denominator = math.lcm(*(k.q for k in form.values()))
            return build_range_conditions(atom.args[0] - atom, 0, 1 - sp.Rational(1, denominator))
    if isinstance(atom, sp.Max | sp.Min):
        return [
            Condition.from_expr(atom - x if isinstance(atom, sp.Max) else x - atom)
            for x in atom.args
        ]
    return []


def _has_no_solution(rows: set[Row]) -> bool:
    """Return True if elimination derives a contradiction from the inequalities `row >= 0`."""
    while len(rows) <= _MAX_ROWS:
        forms = [dict(row) for row in rows]
        if any(len(form) == 1 and form.get(ONE, 0) < 0 for form in forms):
            return True
        max_coefficients: dict[Any, int] = {}
        for form in forms:
            for atom, k in form.items():
                if atom is not ONE:
                    max_coefficients[atom] = max(max_coefficients.get(atom, 0), abs(k))
        if not max_coefficients:
            break
        # Eliminating an atom whose coefficients are all ±1 is exact over the integers.
        minimum = min(max_coefficients.values())
        candidates = (atom for atom, k in max_coefficients.items() if k == minimum)
        pivot = min(candidates, key=sp.default_sort_key)
        rows = {row for row, form in zip(rows, forms, strict=True) if pivot not in form}
        for lower in (form for form in forms if form.get(pivot, 0) > 0):
            for upper in (form for form in forms if form.get(pivot, 0) < 0):
                a, b = -upper[pivot], lower[pivot]
                combined = {x: a * lower.get(x, 0) + b * upper.get(x, 0) for x in lower | upper}
                rows.add(_normalize_inequality(combined))
    return False
