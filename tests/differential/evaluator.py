"""A slow, obvious evaluator of SymPy expressions: Python loops over object arrays.

It shares no code with the compiler. Entries are numbers, `Jet`s or SymPy expressions.
"""

import math
import operator
from functools import cache, reduce
from itertools import product

import numpy as np
import sympy as sp
from sympy.matrices.expressions.applyfunc import ElementwiseApplyFunction
from sympy.matrices.expressions.matexpr import MatrixElement

from symjac.frontend.array_comprehension import ArrayComprehension
from tests.differential.jet import apply_function


def evaluate(expr, bindings, allow_reversed=False):
    """Return the value of `expr` with `bindings` for its symbols; a matrix is an object array.

    A read outside an array raises IndexError. SymPy gives a reversed range a value, so one is
    an AssertionError unless `allow_reversed`, which makes it empty.
    """
    return Scope(bindings, allow_reversed).evaluate(expr)


class Scope:
    def __init__(self, bindings, allow_reversed):
        self.bindings, self.allow_reversed = bindings, allow_reversed
        self.cache = {}

    def bind(self, bindings):
        return Scope(self.bindings | bindings, self.allow_reversed)

    def evaluate(self, expr):
        if id(expr) not in self.cache:
            self.cache[id(expr)] = expr, self.compute_value(expr)  # keeps the id in use
        return self.cache[id(expr)][1]

    def compute_value(self, expr):
        evaluate = self.evaluate
        if isinstance(expr, sp.MatrixBase | sp.NDimArray):
            return create_array(map(evaluate, sp.flatten(expr)), expr.shape)
        if isinstance(expr, sp.MatrixSymbol):
            array = self.bindings[expr]
            return array if array.ndim == 2 else array[:, None]
        if isinstance(expr, sp.Symbol | sp.IndexedBase):
            return self.bindings[expr]
        if not expr.args:
            if expr.is_Boolean or expr.is_Integer:
                return bool(expr) if expr.is_Boolean else int(expr)
            return math.nan if expr is sp.zoo else float(expr)
        if isinstance(expr, sp.Indexed | MatrixElement):
            array, *position = map(evaluate, expr.args)
            if any(index < 0 or index % 1 for index in position):
                raise IndexError(f"{expr} is read at {position}")
            return array[tuple(map(int, position))]
        if isinstance(expr, sp.Piecewise):
            taken = (value for value, condition in expr.args if evaluate(condition))
            return evaluate(next(taken, sp.nan))
        if isinstance(expr, sp.Sum | sp.Product):
            return self.reduce_range(expr, expr.limits)
        if isinstance(expr, ArrayComprehension):
            ranges = [self.get_range(first, last) for _, first, last in expr.limits]
            scopes = (
                self.bind(dict(zip(expr.bound_symbols, k, strict=True))) for k in product(*ranges)
            )
            entries = [scope.evaluate_entry(expr.term) for scope in scopes]
            return create_array(entries, map(evaluate, expr.shape))
        if isinstance(expr, ElementwiseApplyFunction):
            (symbol,), matrix = expr.function.variables, evaluate(expr.expr)
            entries = (self.bind({symbol: x}).evaluate(expr.function.expr) for x in matrix.flat)
            return create_array(entries, matrix.shape)
        if isinstance(expr, sp.BlockMatrix):
            return np.block([list(map(evaluate, row)) for row in expr.blocks.tolist()])
        operands, name = list(map(evaluate, expr.args)), type(expr).__name__
        if name in OPERATIONS:
            return OPERATIONS[name](*operands)
        if isinstance(operands[0], sp.Basic):
            return expr.func(*operands)
        return apply_function(name, *operands)

    def evaluate_entry(self, term):
        """Return NaN for an undefined entry, which matters only if it is read."""
        try:
            return self.evaluate(term)
        except ValueError, ArithmeticError:
            return math.nan

    def get_range(self, first, last):
        return range(int(self.evaluate(first)), int(self.evaluate(last)) + 1)

    def reduce_range(self, expr, limits):
        if not limits:
            return self.evaluate(expr.function)
        *inner_limits, (index, first, last) = limits
        indices = self.get_range(first, last)
        assert self.allow_reversed or indices.stop >= indices.start, f"{expr} is reversed"
        terms = [self.bind({index: k}).reduce_range(expr, inner_limits) for k in indices]
        return sum(terms) if isinstance(expr, sp.Sum) else math.prod(terms)


def create_array(entries, shape):
    return np.fromiter(entries, object).reshape([max(int(length), 0) for length in shape])


def compute_determinant(matrix):
    @cache
    def compute_minor(columns):
        if not columns:
            return 1
        total = sum(
            (-1) ** k
            * matrix[-len(columns), column]
            * compute_minor(columns[:k] + columns[k + 1 :])
            for k, column in enumerate(columns)
        )
        return total.expand() if isinstance(total, sp.Basic) else total

    return compute_minor(tuple(range(len(matrix))))


def invert_matrix(matrix):
    cofactors = (
        (-1) ** (row + column)
        * compute_determinant(np.delete(np.delete(matrix, column, 0), row, 1))
        for row, column in np.ndindex(matrix.shape)
    )
    return create_array(cofactors, matrix.shape) / compute_determinant(matrix)


def multiply_matrices(*factors):
    matrices = [factor for factor in factors if isinstance(factor, np.ndarray)]
    scalars = [factor for factor in factors if not isinstance(factor, np.ndarray)]
    return reduce(np.dot, matrices) * math.prod(scalars)


def raise_matrix(matrix, exponent):
    return multiply_matrices(*[matrix if exponent > 0 else invert_matrix(matrix)] * abs(exponent))


def raise_number(base, exponent):
    is_plain = isinstance(base, int | float) and isinstance(exponent, float)
    return math.pow(base, exponent) if is_plain else base**exponent  # never a complex number


OPERATIONS = {
    **dict.fromkeys(["Add", "MatAdd"], lambda *terms: sum(terms)),
    **dict.fromkeys(["Mul", "HadamardProduct"], lambda *factors: math.prod(factors)),
    **dict.fromkeys(["Pow", "HadamardPower"], raise_number),
    **dict.fromkeys(["MatPow", "Inverse"], raise_matrix),
    "Equality": operator.eq,
    "KroneckerDelta": lambda i, j: int(i == j),
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "GreaterThan": operator.ge,
    "StrictLessThan": operator.lt,
    "StrictGreaterThan": operator.gt,
    "And": lambda *conditions: all(conditions),
    "Or": lambda *conditions: any(conditions),
    "Not": operator.not_,
    "ITE": lambda condition, taken, otherwise: taken if condition else otherwise,
    "Heaviside": lambda x, at_zero: at_zero if x == 0 else int(x > 0),
    "Max": max,
    "Min": min,
    "Mod": operator.mod,
    "floor": lambda x: math.floor(x + 1e-9),  # k/3 is inexact, but stands for a rational
    "Tuple": slice,
    "MatMul": multiply_matrices,
    "Transpose": np.transpose,
    "Determinant": compute_determinant,
    "Trace": lambda matrix: sum(matrix.diagonal()),
    "Identity": lambda size: np.eye(size, dtype=object),
    "OneMatrix": lambda *shape: np.ones(shape, object),
    "ZeroMatrix": lambda *shape: np.zeros(shape, object),
    "DiagMatrix": lambda vector: np.diag(vector.ravel()),
    "DiagonalMatrix": lambda matrix: np.diag(matrix.diagonal()),
    "DiagonalOf": lambda matrix: matrix.diagonal()[:, None],
    "MatrixSlice": lambda matrix, rows, columns: matrix[rows, columns],
    "KroneckerProduct": lambda *matrices: reduce(np.kron, matrices),
}
