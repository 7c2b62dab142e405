"""Seeded random programs over arrays, scalars and matrices, with data for them."""

import random
from typing import NamedTuple

import numpy as np
import sympy as sp
from sympy.matrices.expressions.matexpr import MatrixElement

import symjac as sj

i, j, k, m, n = sp.symbols("i j k m n", integer=True)
s, t = sp.symbols("s t")
# Each is finite and smooth for every real argument.
UNARY_FUNCTIONS = [
    sp.sin,
    sp.tanh,
    lambda u: u**2,
    lambda u: u**3,
    lambda u: sp.exp(sp.sin(u)),
    lambda u: sp.log(2 + u**2),
    lambda u: 1 / (3 + u**2),
    lambda u: sp.sqrt(1 + u**2),
]
# These collide with the term counts of short ranges.
COEFFICIENTS = [-1, 2, 3, 4, -2, *(sp.Rational(1, count) for count in (2, 3, 4)), 0.25, 0.5]


class Program(NamedTuple):
    expr: object
    variables: object
    symbols: list
    # Values of the symbolic sizes, one mapping for each trial.
    sizes: list
    # Whether a read was shifted on purpose, so that it may be out of range.
    has_shifted_read: bool = False


class Loop(NamedTuple):
    """An index that stays `lower_margin` above 0 and `upper_margin` below the last of `size`."""

    index: object
    size: object
    lower_margin: int = 0
    upper_margin: int = 0


def generate_scalable_programs(seed, has_matrices):
    """Yield programs whose size n is symbolic and whose reads are in range at every size."""
    generator = (MatrixGenerator if has_matrices else IndexedGenerator)(seed)
    while True:
        program = generator.generate()
        if generator.n is n and not program.has_shifted_read:
            yield program


def generate_arguments(function, program, size, rng):
    """Return a point and parameters for `function`, which is `program`'s, with n = `size`."""
    sizes = {n: size, m: 3}
    values = generate_values(program, sizes, rng) | sizes
    return {x: values[x] for x in function.variables}, {x: values[x] for x in function.parameters}


def generate_program(seed):
    generator = (MatrixGenerator if seed % 5 == 4 else IndexedGenerator)(seed)
    while True:
        program = generator.generate()
        # SymPy folds the logarithm of a sum of zeros to complex infinity.
        if type(program.expr) is list or not program.expr.has(sp.zoo):
            return program


def generate_values(program, sizes, rng):
    """Return a float array for each symbol of `program` at `sizes`."""
    values = {}
    for symbol in program.symbols:
        shape = [int(sp.S(length).subs(sizes)) for length in getattr(symbol, "shape", ())]
        if isinstance(symbol, sp.MatrixSymbol) and symbol.cols == 1:
            shape.pop()
        if symbol.name == "group":
            values[symbol] = rng.integers(shape[0], size=shape).astype(float)
        elif symbol.name in ("A", "X"):  # well conditioned, with a positive determinant
            values[symbol] = np.eye(shape[0]) + rng.uniform(-0.2, 0.2, shape)
        else:
            values[symbol] = np.array(rng.uniform(*((-1, 1) if shape else (0.5, 1.5)), shape))
    return values


class Generator(random.Random):
    def choose_sizes(self, smallest_fixed):
        """Make each of the two sizes a symbol or an integer, and choose values for the symbols."""
        self.n = n if self.draw(0.65) else self.randint(smallest_fixed, 4)
        self.m = m if self.draw(0.6) else self.randint(smallest_fixed, 4)
        trials = [(1, self.randint(1, 2)), (2, self.randint(1, 3)), (self.randint(3, 4), 3)]
        if self.draw(0.1):
            trials[1] = (self.choice([5, 9]), 2)
        self.sizes = [dict(zip((n, m), trial, strict=True)) for trial in trials]

    def draw(self, probability):
        return self.random() < probability

    def call_weighted(self, *options):
        """Call one of `options`, each (weight, function)."""
        weights, functions = zip(*options, strict=True)
        return self.choices(functions, weights)[0]()


class IndexedGenerator(Generator):
    def generate(self):
        self.choose_sizes(1)
        rows, columns = self.n, self.m
        x, y, self.group = (sp.IndexedBase(name, shape=(rows,)) for name in ("x", "y", "group"))
        w, z = sp.IndexedBase("w", shape=(columns,)), sp.IndexedBase("z", shape=(2 * rows,))
        W = sp.IndexedBase("W", shape=(rows, self.choice([rows, columns])))
        variables = self.choice([x, x, x, x, z, W, [x, s], [x, y], [w, x], [s, t], [s, t], s])
        listed = variables if isinstance(variables, list) else [variables]
        self.operands = [*listed, *listed, self.choice([x, y, y, w, W, s, t])]
        self.data, self.has_shifted_read = y, False
        self.may_shift_reads = self.draw(0.08)
        expr = self.call_weighted(
            (5, lambda: self.generate_reduction([], self.randint(1, 3))),
            (3, lambda: self.generate_term([], 4)),
            (3, self.generate_vector),
            (0.5, lambda: [self.generate_reduction([], 1), self.generate_vector()]),
        )
        symbols = [x, y, z, w, W, s, t, self.group]
        return Program(expr, variables, symbols, self.sizes, self.has_shifted_read)

    def generate_vector(self):
        limit, loops = self.generate_limit([])
        return sj.vector(self.generate_term(loops, self.randint(1, 2)), limit)

    def generate_limit(self, loops):
        index, size = (i, j, k)[len(loops)], self.n if self.draw(0.8) else self.m
        lower, upper = self.choice([*[(0, 0)] * 5, (1, 0), (1, 0), (0, 1), (0, 1), (1, 1), (2, 0)])
        first, last = lower, size - 1 - upper
        if self.draw(0.15):  # a count that no array has, or an empty or a reversed range
            first, size, lower, upper = self.randint(0, 2), None, 0, 0
            last = first + self.randint(-3, 3)
        elif loops and self.draw(0.45):
            outer, size, *_ = self.choice(loops)
            first, last, lower, upper = self.choice(
                [(0, outer, 0, 0), (0, outer - 1, 0, 1), (1, outer, 1, 0), (0, outer - 2, 0, 2)]
                + [(outer + gap, (size or 3) - 1, gap, 0) for gap in (0, 1, 2)]
            )
        return (index, first, last), [*loops, Loop(index, size, lower, upper)]

    def create_reduction(self, cls, term, limit):
        if not term.has(sp.Sum, sp.Product) and self.draw(0.3):
            return cls(term, limit)
        # The constructor would move a Piecewise out of an inner sum, away from its index.
        reduction = sp.Basic.__new__(cls, term, sp.Tuple(*limit))
        reduction.is_commutative = True
        return reduction

    def generate_reduction(self, loops, depth):
        limit, inner = self.generate_limit(loops)
        if self.draw(0.2):  # a term that is independent of its index
            inner = [*loops, Loop(sp.S.Zero, None)]
        term = self.generate_term(inner, depth - 1)
        if inner[-1].index is sp.S.Zero and self.draw(0.5):
            term = self.choice([s, 2 + term**2]) ** self.choice([t, -1, sp.Rational(1, 3)])
        elif self.draw(0.4):
            term *= self.generate_read(inner)
        elif self.draw(0.4):
            term = self.choice(UNARY_FUNCTIONS)(term)
        exponential = sp.exp(term if depth < 2 else sp.sin(term))
        total = self.call_weighted(
            (10, lambda: self.create_reduction(sp.Sum, term, limit)),
            (1.5, lambda: self.create_reduction(sp.Product, term, limit)),
            (1.5, lambda: sp.log(1 + self.create_reduction(sp.Sum, exponential, limit))),
            (0.7, lambda: sp.log(self.create_reduction(sp.Sum, exponential, limit))),
            (0.5, lambda: sp.log(self.create_reduction(sp.Product, 2 + sp.sin(term), limit))),
            (0.3, lambda: sp.log(self.create_reduction(sp.Product, exponential, limit))),
            (0.7, lambda: self.generate_softmax(loops, exponential, limit)),
        )
        term_count = sp.S(limit[2] - limit[1] + 1)
        if term_count.is_positive and self.draw(0.4):
            return total / term_count
        return total * self.choice([*COEFFICIENTS, 1 / sp.S(self.n)]) if self.draw(0.3) else total

    def generate_softmax(self, loops, exponential, limit):
        numerator = sp.exp(self.generate_read(loops))
        return numerator / (
            self.choice([1, numerator]) + self.create_reduction(sp.Sum, exponential, limit)
        )

    def generate_term(self, loops, depth):
        if depth <= 0:
            return self.generate_read(loops) if self.draw(0.85) else self.generate_power()

        def generate_operand():
            return self.generate_term(loops, depth - self.randint(1, 2))

        indices = [loop.index for loop in loops]
        return self.call_weighted(
            (
                0 if len(loops) == 3 else 2 if loops else 5,
                lambda: self.generate_reduction(loops, min(depth, 2)),
            ),
            (2, lambda: self.choice(UNARY_FUNCTIONS)(generate_operand())),
            (2, lambda: generate_operand() * generate_operand()),
            (
                2,
                lambda: (
                    generate_operand() + self.choice(COEFFICIENTS + indices) * generate_operand()
                ),
            ),
            (3 if loops else 0.3, lambda: self.generate_piecewise(loops, depth)),
            (0.7 * bool(loops), lambda: self.generate_mask(loops) * generate_operand()),
            (0.3, lambda: self.choice([sp.Max, sp.Min])(self.generate_read(loops), 0.1)),
            (0.2, lambda: sp.Abs(self.generate_read(loops) - 0.1)),
            (1, lambda: self.generate_read(loops)),
        )

    def generate_power(self):
        return self.choice([s, t]) ** self.choice([s, t, 2, 3, -1, sp.S.Half])

    def generate_mask(self, loops):
        index, other = self.choice(loops).index, self.choice(loops).index
        return self.choice(
            [
                sp.KroneckerDelta(index, 0),
                sp.KroneckerDelta(index, other + self.randint(0, 1)),
                sp.Heaviside(index - other, 1),
                sp.Heaviside(index - 1, 0),
            ]
        )

    def generate_piecewise(self, loops, depth):
        """Return cases whose reads may be in range under their condition only."""
        number = self.randrange(len(loops)) if loops else 0
        loop = loops[number] if loops else Loop(sp.S.Zero, None)
        index, last, other = loop.index, sp.S(loop.size or 3) - 1, self.choice([*loops, loop]).index
        position = self.generate_position(loops, self.n, may_shift=False)
        condition, margins = self.choice(
            [
                *[(index > 0, {"lower_margin": 1}), (index < last, {"upper_margin": 1})] * 3,
                (sp.Ne(index, 0), {"lower_margin": 1}),
                (index >= 2, {"lower_margin": 2}),
                ((index > 0) & (index < last), {"lower_margin": 1, "upper_margin": 1}),
                (sp.Eq(index, 0) | sp.Eq(index, last), {}),
                (sp.Eq(index, other), {}),
                (index <= other, {}),
                (sp.Eq(sp.Mod(index, 2), 1), {"lower_margin": 1}),
                (self.data[position] > 0, {}),
                (sp.S(self.n) > 1, {}),
            ]
        )
        guarded = [x._replace(**margins) if x is loop else x for x in loops]
        taken = self.generate_term(guarded, depth - 1)
        if self.draw(0.6):
            taken *= self.generate_read(guarded)
        otherwise = (
            self.choice([0, 0, 1]) if self.draw(0.4) else self.generate_term(loops, depth - 1)
        )
        if self.draw(0.4):
            otherwise *= self.generate_read([]) * self.generate_read(loops)
        if self.draw(0.25):
            return sp.Piecewise((otherwise, ~condition), (taken, True))
        return sp.Piecewise((taken, condition), (otherwise, True))

    def generate_read(self, loops):
        operand = self.choice(self.operands)
        if operand.is_Symbol:
            return operand
        if operand.name == "z":
            position = self.generate_position(loops, self.n)
            return operand[self.choice([2 * position, 2 * position + 1, position + self.n])]
        return operand[tuple(self.generate_position(loops, size) for size in operand.shape)]

    def generate_position(self, loops, size, may_shift=True):
        if may_shift and self.may_shift_reads and self.draw(0.3):
            self.has_shifted_read = True
            return self.generate_position(loops, size, may_shift=False) + self.choice([-1, 1])
        matching = [loop for loop in loops if loop.size == size]
        if not matching or self.draw(0.15):
            wrapped = [sp.Mod(loop.index, size) for loop in loops]
            return self.choice([0, 0, size - 1, *wrapped])
        index, _, lower, upper = self.choice(matching)
        irregular = [
            size - 1 - index,
            sp.Mod(index + 1, size),
            sp.Mod(index - 2, size),
            sp.floor(index / 2),
        ]
        irregular += [self.group[index]] * (size == self.n)
        shifted = [index - lower, index + upper] * 2
        return self.choice([index, index, *shifted, self.choice(irregular)])


class MatrixGenerator(Generator):
    def generate(self):
        self.choose_sizes(2)
        self.sizes = [{n: min(sizes[n], 3), m: sizes[m]} for sizes in self.sizes]
        self.n = rows = self.n if self.n is n else min(self.n, 3)
        self.A, self.X = sp.MatrixSymbol("A", rows, rows), sp.MatrixSymbol("X", rows, rows)
        self.u, self.v = sp.MatrixSymbol("u", rows, 1), sp.MatrixSymbol("v", rows, 1)
        self.B = sp.MatrixSymbol("B", self.m, rows)
        variables = self.choice(
            [self.X, self.X, self.v, self.v, self.B, [self.X, self.v], [self.v, s]]
        )
        depth = self.randint(1, 2)
        expr = self.call_weighted(
            (
                6,
                lambda: (
                    self.generate_scalar(depth)
                    + self.choice(COEFFICIENTS) * self.generate_scalar(0)
                ),
            ),
            (2, lambda: self.generate_column(depth)),
            (1, lambda: self.B * self.generate_column(depth)),
            (0.5, lambda: self.generate_square(1)),
        )
        return Program(expr, variables, [self.A, self.B, self.X, self.u, self.v, s], self.sizes)

    def apply_function(self, matrix):
        return matrix.applyfunc(self.choice(UNARY_FUNCTIONS))

    def generate_invertible(self):
        A, X, identity = self.A, self.X, sp.Identity(self.n)
        return self.call_weighted(
            (4, lambda: self.choice([X, X.T, X + A, A * X, X + s * identity])),
            (1, lambda: self.generate_square(1).applyfunc(sp.sin) + 5 * identity),
            (1, lambda: self.B.T * self.B + identity),
        )

    def generate_square(self, depth):
        if depth <= 0:
            return self.choice([self.A, self.X, self.X, self.X.T])
        square, column = self.generate_square, self.generate_column
        return self.call_weighted(
            (2, lambda: square(depth - 1) * square(0)),
            (1, lambda: self.choice(COEFFICIENTS) * square(depth - 1) + s * sp.Identity(self.n)),
            (1, lambda: square(depth - 1) + sp.OneMatrix(self.n, self.n)),
            (1.5, lambda: sp.Inverse(self.generate_invertible())),
            (1, lambda: sp.HadamardProduct(square(depth - 1), square(0))),
            (1.5, lambda: self.apply_function(square(depth - 1))),
            (1, lambda: column(depth - 1) * column(0).T),
            (1, lambda: sp.DiagMatrix(column(0)) * square(0)),
            (1, lambda: sp.DiagonalMatrix(square(depth - 1))),
            (1, lambda: self.B.T * self.apply_function(self.B)),
        )

    def generate_column(self, depth):
        if depth <= 0:
            return self.choice([self.u, self.v, self.v])
        square, column = self.generate_square, self.generate_column
        return self.call_weighted(
            (3, lambda: square(depth - self.randint(0, 1)) * column(depth - 1)),
            (1, lambda: column(depth - 1) + self.choice(COEFFICIENTS) * self.u),
            (1, lambda: self.apply_function(column(depth - 1))),
            (1, lambda: sp.HadamardProduct(column(depth - 1), self.v)),
            (1, lambda: self.B.T * self.apply_function(self.B * column(depth - 1))),
            (0.5, lambda: sp.DiagonalOf(square(depth - 1))),
            (0.5, lambda: square(depth - 1) * sp.OneMatrix(self.n, 1)),
            (0.5, lambda: self.X[:, 0:1]),
        )

    def generate_scalar(self, depth):
        square, column, last = self.generate_square, self.generate_column, self.n - 1
        return self.call_weighted(
            (2, lambda: sp.Trace(square(depth))),
            (1, lambda: sp.Determinant(self.generate_invertible())),
            (1, lambda: sp.log(sp.Determinant(self.generate_invertible()))),
            (
                3,
                lambda: self.choice(UNARY_FUNCTIONS)(
                    MatrixElement(column(depth).T * column(0), 0, 0)
                ),
            ),
            (1, lambda: MatrixElement(square(depth), 0, last)),
            (0.5, lambda: sp.Trace(self.X[1:, 1:] * self.A[:last, :last])),
            (0.5, lambda: sp.Sum(MatrixElement(column(depth), i, 0) ** 2, (i, 1, last))),
        )
