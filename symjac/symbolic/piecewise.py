"""Conversion of guards to `Piecewise` cases, without the guards that the index ranges imply."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sympy as sp

from symjac.frontend.array_comprehension import ArrayComprehension
from symjac.ir.trampoline import Trampoline, map_recursive, run_trampoline
from symjac.symbolic.empty_ranges import Facts, may_be_reversed
from symjac.symbolic.expression_builder import ONE, ZERO, is_leaf
from symjac.symbolic.fourier_motzkin import (
    Condition,
    build_range_conditions,
    get_coefficients,
    is_implied,
    is_infeasible,
)
from symjac.symbolic.summation import IversonBracket, SummationBuilder, is_entry

_MAX_BOUNDARY_CONDITIONS = 8
_MAX_CASES = 9


class PiecewiseSimplifier:
    """A simplifier of expressions under linear facts about their indices.

    The caller registers the symbols that are integers, those that are array lengths, and the
    (first, last) values that bound the entries of each index array.
    """

    def __init__(self, builder: SummationBuilder, size_facts: Facts) -> None:
        self.builder, self.size_facts = builder, size_facts
        self.integer_symbols: set[Any] = set()
        self.array_lengths: set[Any] = set()
        self.entry_ranges: dict[Any, tuple[Any, Any]] = {}
        self._cache: dict[Any, Any] = {}

    def simplify(self, expr: Any, indices: Iterable[Any] = ()) -> Any:
        """Return `expr` without guards, given that the free `indices` lie in their ranges."""
        builder = self.builder
        facts = [Condition.from_expr(length - 1) for length in self.array_lengths]
        facts += [
            Condition.from_expr(length) for length in builder.lengths.values() if length.is_Symbol
        ]
        for index in indices:
            facts += build_range_conditions(*builder.get_full_range(index))
        result = run_trampoline(self._simplify_subexpression, (expr, frozenset(facts)), self._cache)
        return builder.distribute_coefficient(result)

    def is_integer(self, expr: Any) -> bool:
        """Return True if `expr` is known to be an integer."""
        if not expr.args:
            return bool(expr.is_integer) or expr in self.integer_symbols
        if isinstance(expr, sp.floor):
            return self.builder.are_small([expr]) and all(map(self.is_integer, expr.free_symbols))
        return (
            isinstance(expr, (sp.Add, sp.Mul, sp.Mod, sp.Max, sp.Min))
            and self.builder.are_small([expr])
            and all(map(self.is_integer, expr.args))
        )

    def is_linear(self, expr: Any) -> bool:
        """Return True if `expr` is a sum of rational multiples of integers."""
        return self.builder.are_small([expr]) and all(map(self.is_integer, get_coefficients(expr)))

    def parse_condition(self, test: Any) -> Condition | None:
        """Return `test` as a linear condition, or None if it is not a comparison of integers."""
        if not test.is_Relational or not all(map(self.is_linear, test.args)):
            return None
        difference = test.rhs - test.lhs if "<" in test.rel_op else test.lhs - test.rhs
        if test.rel_op in ("==", "!="):
            return Condition.from_expr(difference, test.rel_op)
        if "=" in test.rel_op:
            return Condition.from_expr(difference)
        return Condition.from_expr(-difference).get_negation()

    def _simplify_subexpression(self, key: tuple[Any, Facts]) -> Trampoline:
        expr, facts = key
        builder = self.builder
        if is_leaf(expr):
            return expr
        if self._has_top_level_guards(expr):
            return (yield from self._simplify_guarded(expr, facts))
        if isinstance(expr, sp.Sum | sp.Product):
            return (yield from self._simplify_reduction(expr, facts))
        if isinstance(expr, sp.Piecewise):
            return (yield from self._simplify_piecewise(expr, facts))
        if isinstance(expr, ArrayComprehension):
            if captured := self._get_constrained_indices(facts).intersection(expr.bound_symbols):
                return (yield self._rename_bound_indices(expr, captured), facts)
            inner_facts = facts.union(*(build_range_conditions(*limit) for limit in expr.limits))
            term = yield expr.term, inner_facts
            return builder.rebuild_expr(expr, [term, *expr.args[1:]])
        args = yield from map_recursive((arg, facts) for arg in expr.args)
        if not expr.is_Mul:
            args = [builder.distribute_coefficient(arg) for arg in args]
        if isinstance(expr, sp.Max | sp.Min | sp.Mod) and all(map(self.is_linear, args)):
            if not isinstance(expr, sp.Mod):
                args = self._remove_dominated(args, 1 if isinstance(expr, sp.Max) else -1, facts)
                return args[0] if len(args) == 1 else builder.rebuild_expr(expr, args)
            dividend, modulus = args
            for multiple in (0, 1, -1):
                value = dividend + multiple * modulus
                bounds = build_range_conditions(value, ZERO, modulus - 1)
                if all(is_implied(facts, bound) for bound in bounds):
                    return value
        result = builder.rebuild_if_changed(expr, args)
        if condition := self.parse_condition(result):
            if is_implied(facts, condition):
                return sp.true
            if is_implied(facts, condition.get_negation()):
                return sp.false
            return self._build_comparison(condition)
        return result

    def _has_top_level_guards(self, expr: Any) -> bool:
        if expr.is_Mul:  # A factor common to all cases stays outside them.
            return any(isinstance(factor, IversonBracket) for factor in expr.args)
        return (expr.is_Add or isinstance(expr, IversonBracket)) and any(
            self.builder.split_by_guards(expr)
        )

    def _remove_dominated(self, values: Sequence[Any], sign: int, facts: Facts) -> list[Any]:
        """Return the `values` that may be the maximum, or the minimum if `sign` is -1."""
        candidates = list(dict.fromkeys(values))
        for value in candidates[:]:
            if any(
                other != value and is_implied(facts, Condition.from_expr(sign * (other - value)))
                for other in candidates
            ):
                candidates.remove(value)
        return candidates

    def _get_constrained_indices(self, facts: Iterable[Condition]) -> frozenset[Any]:
        atoms = (atom for fact in facts for atom, _ in fact.row)
        return frozenset().union(*map(self.builder.get_free_indices, atoms))

    def _rename_bound_indices(self, binder: Any, indices: Iterable[Any]) -> Any:
        builder = self.builder
        renames = {index: builder.clone_index(index) for index in indices}
        return builder.rebuild_expr(
            binder, [builder.substitute_indices(x, renames) for x in binder.args]
        )

    def _simplify_reduction(self, expr: Any, facts: Facts) -> Trampoline:
        builder = self.builder
        body, limit = expr.args
        index = limit[0]
        first, last = yield from map_recursive((bound, facts) for bound in limit[1:])
        first, last = builder.distribute_coefficient(first), builder.distribute_coefficient(last)
        # Facts about other indices only affect a reduction that has free indices.
        outer_facts = frozenset(
            fact
            for fact in facts
            if builder.get_free_indices(expr) or not self._get_constrained_indices([fact])
        )
        if index in self._get_constrained_indices(outer_facts):
            return (yield self._rename_bound_indices(expr, [index]), facts)
        inner_facts = outer_facts.union(build_range_conditions(index, first, last))
        identity = ZERO if isinstance(expr, sp.Sum) else ONE
        if is_infeasible(inner_facts):
            return identity
        if first == last:
            return (yield builder.substitute_indices(body, {index: first}), facts)
        # SymPy does not treat a reversed range as empty, so the upper limit is clamped.
        if may_be_reversed(first, last, facts | self.size_facts, builder.lengths):
            last = builder.build_unevaluated(sp.Max, last, first - 1)
        body = builder.distribute_coefficient((yield body, inner_facts))
        if body is identity:
            return identity
        return builder.build_unevaluated(type(expr), body, sp.Tuple(index, first, last))

    def _simplify_piecewise(self, expr: Any, facts: Facts) -> Trampoline:
        cases = []
        for value, test in expr.args:
            test = yield test, facts
            if test is not sp.false:
                conditions = [self.parse_condition(conjunct) for conjunct in sp.And.make_args(test)]
                value = yield value, facts.union(filter(None, conditions))
                cases.append((value, test))
                if len(conditions) == 1 and conditions[0]:
                    facts = facts | {conditions[0].get_negation()}
            if test is sp.true:
                break
        return self.builder.build_piecewise(cases)

    def _simplify_guarded(self, expr: Any, facts: Facts) -> Trampoline:
        """Return the guarded sum `expr` as one `Piecewise`, or as a sum of conditional terms."""
        builder = self.builder
        groups = builder.group_terms((yield from self._collect_feasible_terms(expr, facts)))
        case_table = self._build_case_table(list(groups), facts) if len(groups) > 1 else []
        if case_table:
            cases = []
            for conditions, active_groups, case_facts in case_table:
                total = builder.add(groups[group] for group in active_groups)
                value = yield from self._simplify_under_conditions(total, conditions, case_facts)
                cases.append((value, self._build_conjunction(conditions)))
            return builder.build_piecewise(cases)
        terms = []
        for conditions, value in groups.items():
            value = yield from self._simplify_under_conditions(value, conditions, facts)
            test = self._build_conjunction(conditions)
            if len(groups) > 1 and all(map(self._is_index_equality, sp.And.make_args(test))):
                deltas = (sp.KroneckerDelta(*equality.args) for equality in sp.And.make_args(test))
                terms.append(builder.mul([value, *deltas]))
            elif conditions:
                terms.append(builder.build_piecewise([(value, test), (ZERO, sp.true)]))
            else:
                terms.append(value)
        return terms[0] if len(terms) == 1 else builder.add(terms)

    def _collect_feasible_terms(self, expr: Any, facts: Facts) -> Trampoline:
        """Return (required conditions, term) for each term of `expr` whose guards can be true."""
        builder, terms = self.builder, []
        for guards, value in builder.split_by_guards(expr).items():
            forms = yield from map_recursive((guard.args[0], facts) for guard in guards)
            pairs = zip(guards, map(builder.distribute_coefficient, forms), strict=True)
            conditions = {Condition.from_expr(form, guard.sign) for guard, form in pairs}
            term_facts = facts.union(self._get_index_array_facts(conditions))
            if is_infeasible(term_facts | conditions):
                continue
            required = frozenset(self._remove_redundant(conditions, term_facts))
            # A condition that may read out of bounds is tested inside the other conditions.
            deferred = frozenset(x for x in required if not builder.is_in_bounds(x.expr))
            if deferred:
                test = self._build_conjunction(deferred)
                value = builder.build_piecewise([(value, test), (ZERO, sp.true)])
                required -= deferred
            for term in sp.Add.make_args(builder.distribute_coefficient(value)):
                redundant = (
                    x
                    for x in required
                    if self._is_empty_sum(term, term_facts | (required - {x}) | {x.get_negation()})
                )
                terms.append((required - {next(redundant, None)}, term))
        return terms

    def _is_empty_sum(self, term: Any, facts: Facts) -> bool:
        """Return True if `term` is a sum over an empty range times factors that need no guard."""
        builder = self.builder
        sums, others = sp.sift(sp.Mul.make_args(term), lambda x: isinstance(x, sp.Sum), binary=True)
        is_safe = all(not x.args or (is_entry(x) and builder.is_in_bounds(x)) for x in others)
        if len(sums) != 1 or not is_safe:
            return False
        # `facts` may constrain a free index that has the same name as the bound one.
        index, first, last = sums[0].limits[0]
        return is_infeasible(
            facts.union(build_range_conditions(builder.clone_index(index), first, last))
        )

    def _is_index_equality(self, test: Any) -> bool:
        return isinstance(test, sp.Eq) and all(side in self.builder.lengths for side in test.args)

    def _get_index_array_facts(self, conditions: Iterable[Condition]) -> list[Condition]:
        """Return the bounds of the entries of index arrays that `conditions` read."""
        entries = {atom for condition in conditions for atom, _ in condition.row if is_entry(atom)}
        return [
            fact
            for entry in entries
            if entry.args[0] in self.entry_ranges
            for fact in build_range_conditions(entry, *self.entry_ranges[entry.args[0]])
        ]

    def _remove_redundant(self, conditions: Iterable[Condition], facts: Facts) -> list[Condition]:
        """Return `conditions` without those that `facts` and the other conditions imply."""
        required = sorted(conditions, key=_get_sort_key, reverse=True)
        for condition in required[:]:
            if is_implied(facts.union(x for x in required if x is not condition), condition):
                required.remove(condition)
        return required[::-1]

    def _build_case_table(
        self, groups: Sequence[Facts], facts: Facts
    ) -> list[tuple[Facts, Any, Facts]]:
        """Return each case as (conditions, active groups, facts), or [] if a sum is clearer.

        The boundary cases come first: an equality that is true, or a range guard that is false.
        """
        boundaries = sorted(
            {_get_boundary_condition(x) for group in groups for x in group}, key=_get_sort_key
        )
        if len(boundaries) > _MAX_BOUNDARY_CONDITIONS:
            return []
        # A partition of the index space, as (boundary conditions that are true, all facts).
        regions: list[tuple[Facts, Facts]] = [(frozenset(), facts)]
        for boundary in boundaries:
            regions = [
                (satisfied | added, region_facts | {side})
                for satisfied, region_facts in regions
                for side, added in ((boundary, {boundary}), (boundary.get_negation(), set()))
                if not is_infeasible(region_facts | {side})
            ]
        cases: list[tuple[Facts, list[Facts]]] = []
        # From the last case backwards, so that a case is omitted if a later one has its value.
        for satisfied, region_facts in sorted(regions, key=lambda region: -len(region[0]))[::-1]:
            active = [group for group in groups if group <= region_facts]
            if len({frozenset(filter(self._is_diagonal, group)) for group in active}) > 1:
                return []
            fallthrough = next((x for conditions, x in cases if conditions <= satisfied), None)
            if active != fallthrough:
                cases.insert(0, (satisfied, active))
        if len(cases) > _MAX_CASES:
            return []
        table = []
        for satisfied, active in cases:
            is_default = satisfied is cases[-1][0]
            required = frozenset(() if is_default else self._remove_redundant(satisfied, facts))
            table.append((self._tighten_conditions(required, facts), active, facts))
            if len(required) == 1:
                facts = facts.union(x.get_negation() for x in required)
        return table

    def _is_diagonal(self, condition: Condition) -> bool:
        return condition.sign == "==" and len(self._get_constrained_indices([condition])) > 1

    def _tighten_conditions(self, conditions: Facts, facts: Facts) -> Facts:
        """Return `conditions`, as equalities where they admit one value: k <= 0 becomes k = 0."""
        if len(conditions) > 1:
            all_facts = facts | conditions
            sizes = {atom for x in conditions for atom, _ in x.row if atom in self.array_lengths}
            for size in sorted(sizes, key=sp.default_sort_key):
                for fixed_size in (
                    Condition.from_expr(size - 1, "=="),
                    Condition.from_expr(size - 2, "=="),
                ):
                    if is_implied(all_facts, fixed_size) and all(
                        is_implied(facts | {fixed_size}, x) for x in conditions
                    ):
                        return frozenset([fixed_size])
        equalities = {x: Condition.from_expr(x.expr, "==") for x in conditions if x.sign == ">="}
        tightened = {}
        for inequality, equality in equalities.items():
            if is_implied(facts | {inequality}, equality):
                tightened[inequality] = equality
            elif equality.get_negation() in facts:
                tightened[inequality] = Condition.from_expr(inequality.expr - 1)
        return frozenset(tightened.get(x, x) for x in conditions)

    def _simplify_under_conditions(self, value: Any, conditions: Facts, facts: Facts) -> Trampoline:
        """Return `value` simplified under `conditions`, without the indices that they determine."""
        builder = self.builder
        solutions: dict[Any, Any] = {}
        for condition in sorted(conditions, key=_get_sort_key):
            form = get_coefficients(builder.substitute_indices(condition.expr, solutions))
            indices = [atom for atom in form if atom in builder.lengths]
            is_affine = all(atom is ONE or atom.is_Symbol for atom in form)
            if condition.sign == "==" and indices and is_affine:
                index = max(indices, key=lambda x: (abs(form[x]) == 1, x.name))
                if abs(form[index]) == 1:
                    solution = {index: index - _build_linear_expr(form) / form[index]}
                    solutions = {
                        k: builder.substitute_indices(x, solution) for k, x in solutions.items()
                    }
                    solutions |= solution
        return (yield builder.substitute_indices(value, solutions), facts | conditions)

    def _build_conjunction(self, conditions: Facts) -> Any:
        comparisons = map(self._build_comparison, sorted(conditions, key=_get_sort_key))
        return self.builder.build_connective(sp.And, comparisons)

    def _build_comparison(self, condition: Condition) -> Any:
        """Return `condition` as a SymPy relation, with its newest index alone on the left."""
        builder = self.builder
        form = dict(condition.row)
        index_atoms = [x for x in form if builder.get_free_indices(x) and not is_entry(x)]
        pivot = max(index_atoms or form, key=lambda x: (x is not ONE, x.is_Symbol, x.sort_key()))
        coefficient = form[pivot]
        left = abs(coefficient) * pivot
        right = (coefficient * pivot - condition.expr) * (1 if coefficient > 0 else -1)
        if condition.sign != ">=":
            return builder.build_relation(sp.Eq if condition.sign == "==" else sp.Ne, left, right)
        constant = right.as_coeff_Add()[0]
        if coefficient < 0 and constant < 0:
            return builder.build_relation(sp.Lt, left, right + 1)
        if coefficient > 0 and constant == 1:
            return builder.build_relation(sp.Gt, left, right - 1)
        return builder.build_relation(sp.Ge if coefficient > 0 else sp.Le, left, right)


def _build_linear_expr(form: Mapping[Any, Any]) -> Any:
    return sp.Add(*(k * atom for atom, k in form.items()))


def _get_boundary_condition(condition: Condition) -> Condition:
    return condition if condition.sign == "==" else condition.get_negation()


def _get_sort_key(condition: Condition) -> Any:
    return condition.sign != "==", len(condition.row), condition.expr.sort_key()
