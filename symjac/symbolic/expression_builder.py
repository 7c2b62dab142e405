"""Construction of SymPy expressions in SymPy's normal form, without traversing large operands.

SymPy's constructors traverse their operands as trees, which takes exponential time on a shared
expression and overflows the stack on a deep one. Here they only receive small operands.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cmp_to_key
from typing import Any

import sympy as sp
from sympy.concrete.expr_with_intlimits import ExprWithIntLimits
from sympy.core.operations import LatticeOp
from sympy.functions.elementary.piecewise import ExprCondPair

ZERO, ONE = sp.S.Zero, sp.S.One
_MAX_EVALUATED_SIZE = 40  # tree nodes that SymPy may evaluate
_MAX_SORTED_HEIGHT = 100  # comparing two higher operands would recurse too deeply
_MAX_FLATTENED_CASES = 64
_CANONICAL_SORT_KEY = cmp_to_key(sp.Basic.compare)
_COMPLEX_PATTERNS = (sp.re, sp.im, sp.arg, sp.conjugate, sp.I)


def is_leaf(expr: Any) -> bool:
    """Return True if a rewrite stops at `expr`. An array's arguments are its name and shape."""
    return not expr.args or isinstance(expr, sp.IndexedBase | sp.MatrixSymbol)


class SympyBuilder:
    """A builder of interned expressions, so that equal expressions compare by identity.

    A number times a sum stays a product until its coefficient is explicitly distributed, so
    2(x + y) times z is 2z(x + y).
    """

    def __init__(self) -> None:
        self._interned: dict[Any, Any] = {}
        self._tree_metrics: dict[Any, tuple[int, int]] = {}
        self._templates: dict[Any, tuple[Any, Any]] = {}

    def measure_tree(self, expr: Any) -> tuple[int, int]:
        """Return the node count and the height of `expr` as a tree."""
        metrics = self._tree_metrics.get(expr)
        if metrics is None:
            size, height = 1, 0
            for arg in expr._args:
                arg_size, arg_height = self.measure_tree(arg)
                size, height = size + arg_size, max(height, arg_height)
            metrics = self._tree_metrics[expr] = (min(size, 10**9), height + 1)
        return metrics

    def are_small(self, exprs: Iterable[Any]) -> bool:
        """Return True if `exprs` together are small enough for SymPy to evaluate."""
        return sum(self.measure_tree(expr)[0] for expr in exprs) <= _MAX_EVALUATED_SIZE

    def intern_expr(self, expr: Any) -> Any:
        """Return the interned expression that equals `expr`."""
        expr = self._interned.setdefault(expr, expr)
        self.measure_tree(expr)
        return expr

    def build_unevaluated(self, cls: Any, *args: Any) -> Any:
        """Return an instance of `cls` with exactly `args`, bypassing its constructor."""
        expr = sp.Basic.__new__(cls, *args)
        if cls in (sp.Add, sp.Mul, sp.Pow) or issubclass(cls, ExprWithIntLimits):
            expr.is_commutative = True
        elif issubclass(cls, LatticeOp):
            expr._argset = frozenset(args)
        return self.intern_expr(expr)

    def _build_commutative(self, cls: Any, number: Any, operands: list[Any]) -> Any:
        """Return the `Add` or `Mul` of `number` and `operands`, in canonical order."""
        if len(operands) > 1:
            deep_count = sum(self.measure_tree(x)[1] > _MAX_SORTED_HEIGHT for x in operands)
            if deep_count < 2:
                operands.sort(key=_CANONICAL_SORT_KEY)
        if number is not cls.identity or not operands:
            operands.insert(0, number)
        return operands[0] if len(operands) == 1 else self.build_unevaluated(cls, *operands)

    def add(self, terms: Iterable[Any]) -> Any:
        """Return the flattened sum of `terms`, with like terms collected."""
        constant = ZERO
        # By factors: the coefficient, and the original term if it can be reused.
        like_terms: dict[tuple[Any, ...], tuple[Any, Any]] = {}
        pending = [(ONE, term) for term in terms]
        for multiplier, term in pending:
            if term.is_Number:
                constant += multiplier * term
                continue
            coefficient = multiplier
            factors = term._args if term.is_Mul else (term,)
            if factors[0].is_Number:
                coefficient = factors[0] if multiplier is ONE else multiplier * factors[0]
                factors = factors[1:]
            if len(factors) == 1 and factors[0].is_Add:
                pending += [(coefficient, inner) for inner in factors[0]._args]
            elif factors in like_terms:
                like_terms[factors] = (like_terms[factors][0] + coefficient, None)
            else:
                like_terms[factors] = (coefficient, term if multiplier is ONE else None)
        operands = [
            self._build_term(coefficient, factors) if term is None else term
            for factors, (coefficient, term) in like_terms.items()
            if not coefficient.is_zero
        ]
        return self._build_commutative(sp.Add, ZERO if constant.is_zero else constant, operands)

    def _build_term(self, coefficient: Any, factors: tuple[Any, ...]) -> Any:
        factors = factors if coefficient is ONE else (coefficient, *factors)
        return factors[0] if len(factors) == 1 else self.build_unevaluated(sp.Mul, *factors)

    def distribute_coefficient(self, expr: Any) -> Any:
        """Return `expr`, expanded if it is a number times a sum."""
        if expr.is_Mul:
            args = expr._args
            if len(args) == 2 and args[0].is_Number and args[1].is_Add:
                return self.add([expr])
        return expr

    def mul(self, factors: Iterable[Any]) -> Any:
        """Return the flattened product of `factors`, with powers of one base combined."""
        flat = [x for factor in factors for x in (factor._args if factor.is_Mul else (factor,))]
        # SymPy has dedicated rules to combine exponentials and roots of numbers.
        exponentials = [x for x in flat if _is_exponential(x) and self.are_small([x])]
        if len(exponentials) > 1:
            flat = [x for x in flat if x not in exponentials]
            flat += map(self.intern_expr, sp.Mul.make_args(sp.Mul(*exponentials)))
        coefficient = ONE
        # By base: the exponent, and the original factor if it can be reused.
        powers: dict[Any, tuple[Any, Any]] = {}
        for factor in flat:
            if factor.is_Number:
                coefficient = factor if coefficient is ONE else coefficient * factor
                continue
            is_power = factor.is_Pow and factor._args[1].is_Number
            base, exponent = factor._args if is_power else (factor, ONE)
            if base in powers:
                powers[base] = (powers[base][0] + exponent, None)
            else:
                powers[base] = (exponent, factor)
        if coefficient is ZERO or coefficient is sp.nan:
            return coefficient
        operands = [
            self.power(base, exponent) if factor is None else factor
            for base, (exponent, factor) in powers.items()
        ]
        if any(operand.is_Mul or operand.is_Number for operand in operands):
            return self.mul([coefficient, *operands])
        return self._build_commutative(sp.Mul, coefficient, operands)

    def power(self, base: Any, exponent: Any) -> Any:
        is_one = exponent.is_zero if exponent.is_Number else base is ONE
        if is_one:
            return ONE
        if exponent is ONE:
            return base
        if exponent.is_Integer and base.is_Mul:
            return self.mul([self.power(factor, exponent) for factor in base._args])
        if exponent.is_Integer and base.is_Pow:
            return self.power(base._args[0], self.mul([base._args[1], exponent]))
        base, exponent = self.distribute_coefficient(base), self.distribute_coefficient(exponent)
        if not (base.is_Add and exponent.is_Number) and self.are_small([base, exponent]):
            return self.intern_expr(sp.Pow(base, exponent))
        return self.build_unevaluated(sp.Pow, base, exponent)

    def build_call(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """Apply a SymPy function, or a Python one that builds a formula, to real `operands`."""
        operands = [self.distribute_coefficient(operand) for operand in operands]
        if self.are_small(operands):
            value = function(*operands)
            if type(value) is function or not value.has(*_COMPLEX_PATTERNS):
                return self.intern_expr(value)
        if isinstance(function, sp.FunctionClass):
            return self.intern_expr(function(*operands, evaluate=False))
        key = (function, len(operands))
        if key not in self._templates:
            placeholders = [sp.Dummy(real=True) for _ in operands]
            self._templates[key] = placeholders, function(*placeholders)
        placeholders, template = self._templates[key]
        return self._instantiate_template(template, dict(zip(placeholders, operands, strict=True)))

    def _instantiate_template(self, template: Any, values: dict[Any, Any]) -> Any:
        if not template.args:
            return values.get(template, template)
        args = [self._instantiate_template(arg, values) for arg in template.args]
        return self.rebuild_expr(template, args)

    def build_relation(self, cls: Any, left: Any, right: Any) -> Any:
        """Return the comparison `cls(left, right)`, with a number on the right-hand side."""
        left, right = self.distribute_coefficient(left), self.distribute_coefficient(right)
        if left.is_Number and right.is_Number and sp.nan not in (left, right):
            return cls(left, right)
        relation = self.build_unevaluated(cls, left, right)
        return (
            self.build_unevaluated(type(relation.reversed), right, left)
            if left.is_Number
            else relation
        )

    def build_negation(self, condition: Any) -> Any:
        if condition.is_Relational:
            return self.intern_expr(condition.negated)
        if condition in (sp.true, sp.false) or isinstance(condition, sp.Not):
            return ~condition
        return self.build_unevaluated(sp.Not, condition)

    def build_connective(self, cls: Any, conditions: Iterable[Any]) -> Any:
        """Return the flattened `And` or `Or` of `conditions`, as `cls` selects."""
        operands = dict.fromkeys(
            operand
            for condition in conditions
            for operand in (condition.args if type(condition) is cls else (condition,))
        )
        operands.pop(cls.identity, None)
        if cls.zero in operands or any(self.build_negation(x) in operands for x in operands):
            return cls.zero
        if len(operands) < 2:
            return next(iter(operands), cls.identity)
        return self.build_unevaluated(
            cls, *(sp.ordered(operands) if self.are_small(operands) else operands)
        )

    def build_piecewise(self, cases: Iterable[tuple[Any, Any]]) -> Any:
        """Return one flat `Piecewise` of the (value, condition) `cases` that are reachable."""
        branches: dict[Any, Any] = {}
        for value, condition in cases:
            for inner_value, inner_condition in self._flatten_cases(value, condition):
                combined = self.build_connective(sp.And, [condition, inner_condition])
                conjuncts = combined.args if isinstance(combined, sp.And) else (combined,)
                is_reachable = (
                    combined is not sp.false
                    and sp.true not in branches
                    and branches.keys().isdisjoint(conjuncts)
                )
                if is_reachable:
                    required = [x for x in conjuncts if self.build_negation(x) not in branches]
                    branches.setdefault(
                        self.build_connective(sp.And, required),
                        self.distribute_coefficient(inner_value),
                    )
        pairs = [(value, condition) for condition, value in branches.items()]
        while len(pairs) > 1 and pairs[-1][1] is sp.true and pairs[-2][0] == pairs[-1][0]:
            del pairs[-2]
        if not pairs:
            return sp.nan
        if pairs[0][1] is sp.true:
            return pairs[0][0]
        if pairs[-1] == (sp.nan, sp.true):
            pairs.pop()
        return self.build_unevaluated(
            sp.Piecewise, *(self.build_unevaluated(ExprCondPair, *pair) for pair in pairs)
        )

    def _flatten_cases(self, value: Any, condition: Any) -> list[tuple[Any, Any]]:
        """Return the cases to merge into a `Piecewise` that has `value` under `condition`."""
        if not isinstance(value, sp.Piecewise) or len(value.args) > _MAX_FLATTENED_CASES:
            return [(value, sp.true)]
        return [*(pair.args for pair in value.args), (sp.nan, sp.true)]

    def rebuild_if_changed(self, expr: Any, args: Sequence[Any]) -> Any:
        """Return `expr` itself if `args` are its operands, and `rebuild_expr` otherwise."""
        is_unchanged = all(new is old for new, old in zip(args, expr.args, strict=True))
        return expr if is_unchanged else self.rebuild_expr(expr, args)

    def rebuild_expr(self, expr: Any, args: Sequence[Any]) -> Any:
        """Return the operation of `expr` applied to `args`."""
        cls = type(expr)
        if cls is sp.Add:
            return self.add(args)
        if cls is sp.Mul:
            return self.mul(args)
        if cls is sp.Pow:
            return self.power(*args)
        if cls is sp.Piecewise:
            return self.build_piecewise(pair.args for pair in args)
        if cls is sp.And or cls is sp.Or:
            return self.build_connective(cls, args)
        if cls is sp.Not:
            return self.build_negation(*args)
        if expr.is_Relational:
            return self.build_relation(cls, *args)
        args = [self.distribute_coefficient(arg) for arg in args]
        if cls is sp.Max or cls is sp.Min:
            if self.are_small(args):
                return self.intern_expr(cls(*args, evaluate=all(arg.is_Number for arg in args)))
        elif cls in (sp.Indexed, sp.DiagMatrix) or isinstance(expr, sp.MatrixBase):
            # These classes have state that only their constructors set.
            return self.intern_expr(cls(*args))
        elif isinstance(expr, sp.Function):
            return self.build_call(cls, args)
        return self.build_unevaluated(cls, *args)


def _is_exponential(factor: Any) -> bool:
    """Return True for `exp`, and for a power with a numeric base or a symbolic exponent."""
    if factor.is_Pow:
        return bool(factor._args[0].is_Number or not factor._args[1].is_Number)
    return type(factor) is sp.exp
