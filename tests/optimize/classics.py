"""Test problems of Moré, Garbow and Hillstrom (1981): residuals, start point and known minima."""

from typing import NamedTuple

import sympy as sp
from sympy import Rational, cos, exp, sin, sqrt


class ClassicProblem(NamedTuple):
    residuals: list
    variables: tuple
    start: list
    minima: list

    def is_solved(self, rss):
        """Return True if the sum of squares `rss` matches one of the known `minima`."""
        return any(abs(rss - minimum) <= 1e-5 * minimum + 1e-10 for minimum in self.minima)


def build_freudenstein_roth(a, b):
    return [-13 + a + ((5 - b) * b - 2) * b, -29 + a + ((b + 1) * b - 14) * b]


def build_brown_badly_scaled(a, b):
    return [a - 10**6, b - 2e-6, a * b - 2]


def build_jennrich_sampson(a, b):
    return [2 + 2 * i - exp(i * a) - exp(i * b) for i in range(1, 11)]


def build_box(a, b, c):
    times = [i / 10 for i in range(1, 11)]
    return [exp(-t * a) - exp(-t * b) - c * (exp(-t) - exp(-10 * t)) for t in times]


def build_wood(a, b, c, d):
    rosenbrock_terms = [10 * (b - a**2), 1 - a, sqrt(90) * (d - c**2), 1 - c]
    return [*rosenbrock_terms, sqrt(10) * (b + d - 2), (b - d) / sqrt(10)]


def build_brown_dennis(a, b, c, d):
    times = [i / 5 for i in range(1, 21)]
    return [(a + t * b - exp(t)) ** 2 + (c + d * sin(t) - cos(t)) ** 2 for t in times]


def build_biggs(a, b, c, d, e, f):
    def compute_target(t):
        return exp(-t) - 5 * exp(-10 * t) + 3 * exp(-4 * t)

    times = [i / 10 for i in range(1, 14)]
    return [c * exp(-t * a) - d * exp(-t * b) + f * exp(-t * e) - compute_target(t) for t in times]


def build_watson(*x):
    def build_residual(t):
        derivative = sum(j * v * t ** (j - 1) for j, v in enumerate(x))
        return derivative - sum(v * t**j for j, v in enumerate(x)) ** 2 - 1

    return [*(build_residual(i / 29) for i in range(1, 30)), x[0], x[1] - x[0] ** 2 - 1]


def build_extended_powell(*x):
    residuals = []
    for a, b, c, d in zip(x[::4], x[1::4], x[2::4], x[3::4], strict=True):
        residuals += [a + 10 * b, sqrt(5) * (c - d), (b - 2 * c) ** 2, sqrt(10) * (a - d) ** 2]
    return residuals


def build_penalty_2(*x):
    n, weight, exponentials = len(x), 1e-5**0.5, [exp(v / 10) for v in x]
    pairs = [
        exponentials[i] + exponentials[i - 1] - exp((i + 1) / 10) - exp(i / 10) for i in range(1, n)
    ]
    singles = [exponentials[i] - exp(-0.1) for i in range(1, n)]
    last = sum((n - j) * v**2 for j, v in enumerate(x)) - 1
    return [x[0] - 0.2, *(weight * r for r in pairs + singles), last]


def build_trigonometric(*x):
    common_term = len(x) - sum(map(cos, x))
    return [common_term + i * (1 - cos(v)) - sin(v) for i, v in enumerate(x, 1)]


def build_boundary_value(*x):
    h, u = Rational(1, len(x) + 1), [0, *x, 0]
    return [
        2 * u[i] - u[i - 1] - u[i + 1] + h**2 * (u[i] + i * h + 1) ** 3 / 2
        for i in range(1, len(x) + 1)
    ]


def build_broyden_tridiagonal(*x):
    u = [0, *x, 0]
    return [(3 - 2 * u[i]) * u[i] - u[i - 1] - 2 * u[i + 1] + 1 for i in range(1, len(x) + 1)]


def build_linear_full_rank(*x):
    return [v - sum(x) / 10 - 1 for v in [*x, *[0] * 10]]


def build_linear_zero_columns(*x):
    weighted_sum = sum(j * v for j, v in enumerate(x[1:-1], 2))
    return [sp.S(-1), *(i * weighted_sum - 1 for i in range(1, 19)), sp.S(-1)]


_PROBLEMS = {
    "freudenstein_roth": (build_freudenstein_roth, [0.5, -2], [0, 48.9842536]),
    "brown_badly_scaled": (build_brown_badly_scaled, [1, 1], [0]),
    "jennrich_sampson": (build_jennrich_sampson, [0.3, 0.4], [124.362182]),
    "box": (build_box, [0, 10, 20], [0]),
    "wood": (build_wood, [-3, -1, -3, -1], [0]),
    "brown_dennis": (build_brown_dennis, [25, 5, -5, -1], [85822.2]),
    "biggs": (build_biggs, [1, 2, 1, 1, 1, 1], [0, 5.65565e-3]),
    "watson_9": (build_watson, [0] * 9, [1.39976e-6]),
    "extended_powell": (build_extended_powell, [3, -1, 0, 1] * 3, [0]),
    "penalty_2": (build_penalty_2, [0.5] * 10, [2.93660e-4]),
    "trigonometric": (build_trigonometric, [0.1] * 10, [0, 2.79506e-5]),
    "boundary_value": (build_boundary_value, [i / 11 * (i / 11 - 1) for i in range(1, 11)], [0]),
    "broyden_tridiagonal": (build_broyden_tridiagonal, [-1] * 10, [0]),
    "linear_full_rank": (build_linear_full_rank, [1] * 10, [10]),
    "linear_zero_columns": (build_linear_zero_columns, [1] * 10, [454 / 74]),
}
PROBLEM_NAMES = tuple(_PROBLEMS)


def build_classic_problem(name):
    build_residuals, start, minima = _PROBLEMS[name]
    variables = sp.symbols(f"x1:{len(start) + 1}")
    return ClassicProblem(build_residuals(*variables), variables, [float(v) for v in start], minima)


def build_reference_problem(case):
    """Build a problem from a `case` of the reference file, whose residuals are strings."""
    variables = sp.symbols(f"x1:{case['n'] + 1}")
    return ClassicProblem(
        list(map(sp.sympify, case["residuals"])), variables, case["x0"], case["minima"]
    )


def build_nist_problem(case):
    """Return the residual, the variables and the data of a NIST `case`."""
    y = sp.Symbol("y")
    residual = sp.sympify(case["model"]) - (sp.log(y) if case["response_transform"] else y)
    data = {sp.Symbol(name): column for name, column in case["data"].items()}
    return residual, sp.symbols(case["parameters"]), data
