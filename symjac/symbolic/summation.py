"""Index notation: capture-avoiding substitution, and summation that eliminates guards.

Indices are zero-based `Dummy` symbols. A guard on them is an Iverson bracket, which selects
rather than multiplies: where it is false, the term is zero regardless of its other factors.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product, zip_longest
from typing import Any, NamedTuple

import sympy as sp
from sympy.matrices.expressions.matexpr import MatrixElement

from symjac.frontend.array_comprehension import ArrayComprehension
from symjac.frontend.convert_scalar import iter_subexpressions
from symjac.ir.op import Trait
from symjac.ir.ops import OPS_BY_SYMPY_CLASS
from symjac.ir.trampoline import Trampoline, map_recursive, run_trampoline
from symjac.symbolic.expression_builder import ONE, ZERO, SympyBuilder
from symjac.symbolic.fourier_motzkin import Condition, get_coefficients, split_limits

BINDERS = (sp.Sum, sp.Product, ArrayComprehension)
_EMPTY_SET: frozenset[Any] = frozenset()


class IversonBracket(sp.Expr):  # type: ignore[misc]
    """1 where a linear form in integers is nonnegative, and 0 elsewhere.

    Subclasses set `sign` to another comparison with zero.
    """

    is_commutative = True
    sign: Any = ">="


class IversonZero(IversonBracket):
    sign = "=="


class IversonNonzero(IversonBracket):
    sign = "!="


_GUARD_CLASSES = {cls.sign: cls for cls in (IversonBracket, IversonZero, IversonNonzero)}
# A sum, as a mapping from each set of guards to the term that it selects.
type GuardedTerms = dict[frozenset[IversonBracket], Any]


def is_entry(expr: Any) -> bool:
    """Return True if `expr` reads one entry of an array or a matrix."""
    return isinstance(expr, sp.Indexed | MatrixElement)


def round_subscript(subscript: Any) -> Any:
    """Return `subscript` as an expression that is an integer everywhere.

    A subscript such as k/2 is otherwise only an integer where it is read.
    """
    if _has_fraction(subscript):
        return sp.floor(subscript, evaluate=subscript.is_Number)
    return subscript


def _has_fraction(expr: Any) -> bool:
    if isinstance(expr, sp.Add | sp.Mul | sp.Mod | sp.Max | sp.Min):
        return any(map(_has_fraction, expr.args))
    return bool(expr.is_Rational and not expr.is_Integer)


def _has_singularities(expr: Any) -> bool:
    """Return True if the function at the root of `expr` may not be finite at finite operands."""
    if expr.is_Pow:
        return not (expr.exp.is_Number and expr.exp > 0)
    if not isinstance(expr, sp.Function) or isinstance(expr, sp.Piecewise | sp.exp):
        return False
    op = OPS_BY_SYMPY_CLASS.get(type(expr))
    return op is None or not (op.is_locally_constant or Trait.FINITE_DERIVATIVE in op.traits)


class _Solution(NamedTuple):
    """The unique index `values` that satisfy `equation`, valid where `guards` are true."""

    equation: IversonBracket
    values: dict[Any, Any]
    guards: list[Any]


class SummationBuilder(SympyBuilder):
    """An expression builder with indices, guards, sums and products."""

    def __init__(self) -> None:
        super().__init__()
        # By index, in order of creation: its length, and the user's symbol and start for it.
        self.lengths: dict[Any, Any] = {}
        self.labels: dict[Any, tuple[Any, Any]] = {}
        self._undefined_names: set[Any] = {sp.nan, sp.zoo, sp.oo, -sp.oo}
        self._range_dependent_names: set[Any] = set()
        self._free_index_cache: dict[Any, frozenset[Any]] = {}
        self._split_cache: dict[Any, GuardedTerms] = {}
        self._substitution_cache: dict[Any, Any] = {}

    def create_index(self, length: Any, label: tuple[Any, Any] | None = None) -> Any:
        """Return a fresh index over `range(length)`. `label` is the user's (symbol, start)."""
        index = sp.Dummy(f"i{len(self.lengths):06}", integer=True)
        self.lengths[index] = length
        if label:
            self.labels[index] = label
        return index

    def clone_index(self, index: Any) -> Any:
        """Return a fresh index with the length and the label of `index`."""
        return self.create_index(self.lengths[index], self.labels.get(index))

    def get_full_range(self, index: Any) -> Any:
        """Return the limits (index, 0, length - 1)."""
        return sp.Tuple(index, ZERO, self.lengths[index] - 1)

    def get_free_indices(self, expr: Any) -> frozenset[Any]:
        indices: frozenset[Any] = run_trampoline(
            self._collect_free_indices, expr, self._free_index_cache
        )
        return indices

    def _collect_free_indices(self, expr: Any) -> Trampoline:
        if not expr.args:
            return frozenset([expr]) if expr in self.lengths else _EMPTY_SET
        free = _EMPTY_SET.union(*(yield from map_recursive(expr.args)))
        return free.difference(x[0] for x in expr.limits) if isinstance(expr, BINDERS) else free

    def substitute_indices(self, expr: Any, values: Mapping[Any, Any]) -> Any:
        """Return `expr` with its free indices replaced simultaneously by `values`."""
        key = self._make_substitution_key(expr, values)
        return run_trampoline(self._substitute_subexpression, key, self._substitution_cache)

    def _make_substitution_key(self, expr: Any, values: Mapping[Any, Any]) -> Any:
        free = self.get_free_indices(expr)
        return expr, frozenset(item for item in values.items() if item[0] in free)

    def _substitute_subexpression(self, key: Any) -> Trampoline:
        expr, values = key[0], dict(key[1])
        if not values or not expr.args:
            return values.get(expr, expr)
        if isinstance(expr, BINDERS):
            incoming = _EMPTY_SET.union(*map(self.get_free_indices, values.values()))
            values |= {x[0]: self.clone_index(x[0]) for x in expr.limits if x[0] in incoming}
        args = yield from map_recursive(
            self._make_substitution_key(arg, values) for arg in expr.args
        )
        return self.rebuild_expr(expr, args)

    def rebuild_expr(self, expr: Any, args: Sequence[Any]) -> Any:
        if isinstance(expr, IversonBracket):
            # Proofs assume that every atom is an integer; Mod(k/2, 2) is one only for even k.
            form = get_coefficients(self.distribute_coefficient(args[0]))
            total = sp.Add(*(k * self._round_operands(atom) for atom, k in form.items()))
            return self.build_guard(Condition.from_expr(total, expr.sign))
        if isinstance(expr, sp.floor) and self.get_free_indices(args[0]):
            return self.intern_expr(sp.floor(self.distribute_coefficient(args[0]), evaluate=False))
        if isinstance(expr, sp.Mod) and self.are_small(args) and self.get_free_indices(args[0]):
            return self.build_modulo(self.distribute_coefficient(args[0]), args[1])
        return super().rebuild_expr(expr, args)

    def _round_operands(self, atom: Any) -> Any:
        if not _has_fraction(atom):
            return atom
        return self.intern_expr(atom.func(*map(round_subscript, atom.args), evaluate=False))

    def build_modulo(self, value: Any, modulus: Any) -> Any:
        """Return `Mod(value, modulus)` without redundant inner `Mod`s or multiples of `modulus`."""
        terms = []
        for atom, k in get_coefficients(value).items():
            is_multiple = atom.is_Atom and atom.is_integer and (k / modulus).is_Integer
            if is_multiple or (k.is_Integer and atom == modulus):
                continue
            is_nested_mod = k.is_Integer and isinstance(atom, sp.Mod) and atom.args[1] == modulus
            terms.append(k * (atom.args[0] if is_nested_mod else atom))
        value = self.add(terms)
        if value.is_zero:
            return ZERO
        if value.is_Number and modulus.is_Number:
            return value % modulus
        return self.intern_expr(sp.Mod(value, modulus, evaluate=False))

    def power(self, base: Any, exponent: Any) -> Any:
        is_idempotent = isinstance(base, IversonBracket) and exponent.is_Integer and exponent > 0
        return base if is_idempotent else super().power(base, exponent)

    def _flatten_cases(self, value: Any, condition: Any) -> list[tuple[Any, Any]]:
        tests = [pair.cond for pair in value.args] if isinstance(value, sp.Piecewise) else []
        if condition is not sp.true and not all(map(self.is_in_bounds, tests)):
            return [(value, sp.true)]
        return super()._flatten_cases(value, condition)

    def is_in_bounds(self, expr: Any) -> bool:
        """Return True if each read in `expr` is valid without a guard: y[i], but not y[i - 1]."""
        return all(
            subscript is ZERO
            or (subscript in self.lengths and length in (None, self.lengths[subscript]))
            for entry in filter(is_entry, iter_subexpressions([expr]))
            for subscript, length in zip_longest(entry.args[1:], entry.args[0].shape or ())
        )

    def build_guard(self, condition: Condition) -> Any:
        """Return the guard factor for `condition`, or 0 or 1 if it is constant."""
        form = condition.expr
        if form.is_Number:
            is_true = {">=": form >= 0, "==": form == 0, "!=": form != 0}[condition.sign]
            return ONE if is_true else ZERO
        return self.build_unevaluated(_GUARD_CLASSES[condition.sign], form)

    def build_range_guards(self, value: Any, first: Any, last: Any) -> list[Any]:
        """Return the two guards of `first <= value <= last`."""
        return [
            self.build_guard(Condition.from_expr(value - first)),
            self.build_guard(Condition.from_expr(last - value)),
        ]

    def split_by_guards(self, expr: Any) -> GuardedTerms:
        """Return `expr` expanded only as far as is necessary to factor out its guards."""
        terms: GuardedTerms = run_trampoline(self._split_subexpression, expr, self._split_cache)
        return terms

    def _split_subexpression(self, expr: Any) -> Trampoline:
        if isinstance(expr, IversonBracket):
            return {frozenset([expr]): ONE}
        is_piecewise = isinstance(expr, sp.Piecewise)
        if not (is_piecewise or expr.is_Add or expr.is_Mul):
            return {_EMPTY_SET: expr}
        operands = yield from map_recursive(
            [pair.expr for pair in expr.args] if is_piecewise else expr.args
        )
        if all(operand.keys() == {_EMPTY_SET} for operand in operands):
            return {_EMPTY_SET: expr}
        if is_piecewise:
            tests = [pair.cond for pair in expr.args]
            return {
                guards: self.build_piecewise(
                    zip((x.get(guards, ZERO) for x in operands), tests, strict=True)
                )
                for guards in dict.fromkeys(guards for operand in operands for guards in operand)
            }
        if expr.is_Add:
            return self.group_terms(item for operand in operands for item in operand.items())
        return self.group_terms(
            (_EMPTY_SET.union(*(guards for guards, _ in factors)), self.mul(x for _, x in factors))
            for factors in product(*(operand.items() for operand in operands))
        )

    def group_terms(self, terms: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
        """Return the nonzero total for each set of guards in the (guards, value) `terms`."""
        groups: dict[Any, list[Any]] = {}
        for guards, value in terms:
            groups.setdefault(guards, []).append(value)
        totals = {key: x[0] if len(x) == 1 else self.add(x) for key, x in groups.items()}
        return {key: total for key, total in totals.items() if total is not ZERO}

    def build_sum(self, body: Any, indices: Sequence[Any]) -> Any:
        """Return the sum of `body` over the full ranges of `indices`.

        An equality guard eliminates its index, and an inequality guard becomes a limit.
        """
        if not indices or body is ZERO:
            return body
        terms = []
        for guards, value in self.split_by_guards(body).items():
            sorted_guards = sorted(guards, key=sp.default_sort_key)
            equations = [guard for guard in sorted_guards if isinstance(guard, IversonZero)]
            candidates = (
                self._solve_for_index(equation, index, indices)
                for equation in equations
                for index in indices
            )
            solutions = [solution for solution in candidates if solution is not None]
            if not solutions:
                inner_sum = self._sum_over_index(value, sorted_guards, indices[-1])
                terms.append(self.build_sum(inner_sum, indices[:-1]))
                continue
            solution = min(solutions, key=lambda x: (-len(x.values), len(x.guards)))
            term = self.mul([value, *guards - {solution.equation}])
            term = self.substitute_indices(term, solution.values)
            remaining_indices = [index for index in indices if index not in solution.values]
            terms.append(self.build_sum(self.mul([term, *solution.guards]), remaining_indices))
        return self.add(terms)

    def _solve_for_index(
        self, equation: IversonBracket, index: Any, summed_indices: Sequence[Any]
    ) -> _Solution | None:
        """Return the solution of `equation` for `index`, or None if its form is not supported."""
        form, length = get_coefficients(equation.args[0]), self.lengths[index]
        dependent_atoms = [atom for atom in form if index in self.get_free_indices(atom)]
        if len(dependent_atoms) != 1:
            return None
        atom = dependent_atoms[0]
        stride = abs(form[atom])
        value = atom - equation.args[0] / form[atom]
        if atom is index and stride == 1:
            for row in self.get_free_indices(value).intersection(summed_indices):
                flat_index = sp.expand_mul(value + length * row, deep=False)
                if row not in self.get_free_indices(flat_index):  # it equals length·row + index
                    quotient = sp.floor(flat_index / length, evaluate=False)
                    values = {row: quotient, index: flat_index - length * quotient}
                    last = length * self.lengths[row] - 1
                    guards = self.build_range_guards(flat_index, ZERO, last)
                    return _Solution(equation, values, guards)
            guards = []
        elif atom is index:
            constant, variable_part = (value * stride).as_coeff_Add()
            if variable_part.could_extract_minus_sign():
                constant, variable_part = -constant, -variable_part
            residue = self.build_modulo(variable_part, stride) - (-constant) % stride
            guards = [self.build_guard(Condition.from_expr(residue, "=="))]
        elif isinstance(atom, sp.Mod) and stride == 1:
            dividend, modulus = atom.args
            sign, slack = get_coefficients(dividend).get(index, ZERO), modulus - length
            shift = dividend - sign * index
            if abs(sign) != 1 or not slack.is_Integer or slack < 0:
                return None
            if index in self.get_free_indices(shift):
                return None
            guards = self.build_range_guards(value, ZERO, modulus - 1)
            value = self.build_modulo(sign * (value - shift), modulus)
        else:
            return None
        guards += self.build_range_guards(value, ZERO, length - 1)
        return _Solution(equation, {index: value}, guards)

    def _sum_over_index(self, value: Any, guards: Sequence[IversonBracket], index: Any) -> Any:
        """Return the sum of one guarded term over `index`, with invariant factors hoisted."""
        limit, remaining_guards = self._narrow_range(index, guards)
        dependent: list[Any] = []
        invariant: list[Any] = []
        for factor in (*remaining_guards, *sp.Mul.make_args(value)):
            if index in self.get_free_indices(factor):
                dependent.append(factor)
            else:
                invariant.append(factor)
        # Outside an empty sum, an undefined factor would make the product undefined instead of 0.
        if any(map(self._may_be_undefined, invariant)):
            lower_bounds, upper_bounds = split_limits(*limit[1:])
            invariant += [
                self.build_guard(Condition.from_expr(upper - lower))
                for lower, upper in product(lower_bounds, upper_bounds)
            ]
            if ZERO in invariant:
                return ZERO
        if not dependent:
            term_count = self.build_unevaluated(sp.Max, ZERO, self.add([limit[2], -limit[1], ONE]))
            return self.mul([*invariant, term_count])
        return self.mul([*invariant, self.build_unevaluated(sp.Sum, self.mul(dependent), limit)])

    def record_definition(self, name: Any, expr: Any) -> None:
        """Record that the symbol or array `name` stands for `expr`."""
        if self._may_be_undefined(expr):
            self._undefined_names.add(name)
        if self._depends_on_ranges(expr):
            self._range_dependent_names.add(name)

    def _may_be_undefined(self, factor: Any) -> bool:
        """Return True if some indices or sizes may make `factor` undefined, whatever the data."""
        return any(
            expr in self._undefined_names
            or (is_entry(expr) and self.get_free_indices(expr) and not self.is_in_bounds(expr))
            or (_has_singularities(expr) and self._depends_on_ranges(expr))
            for expr in iter_subexpressions([factor])
        )

    def _depends_on_ranges(self, expr: Any) -> bool:
        """Return True if `expr` has a reduction, or an index or a size outside its subscripts."""
        sizes = {size for length in self.lengths.values() for size in length.free_symbols}
        return any(
            isinstance(x, BINDERS)
            or x in self.lengths
            or x in sizes
            or (x.args[0] if is_entry(x) else x) in self._range_dependent_names
            for x in iter_subexpressions([expr], is_leaf=is_entry)
        )

    def _narrow_range(
        self, index: Any, guards: Iterable[IversonBracket]
    ) -> tuple[Any, list[IversonBracket]]:
        """Return the limits of `index` under `guards`, and the guards that are not limits."""
        lower_bounds, upper_bounds, remaining_guards = [ZERO], [self.lengths[index] - 1], []
        for guard in guards:
            stride = get_coefficients(guard.args[0]).get(index, ZERO)
            offset = guard.args[0] - stride * index
            if (
                type(guard) is not IversonBracket
                or not stride
                or index in self.get_free_indices(offset)
            ):
                remaining_guards.append(guard)
                continue
            if abs(stride) == 1:
                bound = -offset / stride
            else:
                quotient = (stride - 1 - offset) / stride if stride > 0 else -offset / stride
                bound = sp.floor(quotient, evaluate=quotient.is_Number)
            if stride > 0:
                lower_bounds.append(bound)
            else:
                upper_bounds.append(bound)
        first = (
            self.build_unevaluated(sp.Max, *lower_bounds)
            if len(lower_bounds) > 1
            else lower_bounds[0]
        )
        last = (
            self.build_unevaluated(sp.Min, *upper_bounds)
            if len(upper_bounds) > 1
            else upper_bounds[0]
        )
        return sp.Tuple(index, first, last), remaining_guards

    def build_product(self, body: Any, index: Any, guards: Sequence[IversonBracket] = ()) -> Any:
        """Return the product of `body` over the values of `index` that satisfy `guards`."""
        limit, remaining_guards = self._narrow_range(index, guards)
        for guard in remaining_guards:
            test = self.build_relation(
                sp.Rel.ValidRelationOperator[guard.sign], guard.args[0], ZERO
            )
            body = self.build_piecewise([(body, test), (ONE, sp.true)])
        return self.build_unevaluated(sp.Product, body, limit)
