"""The tails of the normal distribution, and of double exponentials."""

import numpy as np
import pytest
import sympy as sp
from sympy import erf, erfc, exp, log, pi, sqrt

import symjac as sj
from tests.mpmath_oracle import (
    assert_derivatives,
    assert_unrolled_and_sum_match_mpmath,
    compute_exact_derivatives,
    x,
    y,
)


def normal_cdf(z):
    return (1 + erf(z / sqrt(2))) / 2


def normal_pdf(z):
    return exp(-(z**2) / 2) / sqrt(2 * pi)


# The asymptotic series starts where erfc's operand is 10. An interval uses the tail form once the
# operand at its limit nearest to zero is 1.
ERFC_POINTS = [(value, 1) for value in (-25, -0.3, 0, 2, 9.9, 10.1, 27, 45)]
NORMAL_POINTS = [
    (sign * value, 1) for value in (0.3, 1.4, 1.45, 2.45, 14.1, 14.2, 40) for sign in (-1, 1)
]
CASES = [
    (log(erfc(x * y)), [*ERFC_POINTS, (1e6, 1)], 1e-11),
    (y * exp(x**2) * erfc(x), [*ERFC_POINTS, (1e6, 1)], 1e-7),
    (y * sqrt(erfc(x)), ERFC_POINTS, 1e-11),
    (x * normal_cdf(x * y), NORMAL_POINTS, 1e-11),
    (log(normal_cdf(x) ** (y / 4) * (1 - normal_cdf(x)) ** (1 - y / 4)), NORMAL_POINTS, 1e-11),
    (log(0.5 + 0.5 * erf(x * y)), ERFC_POINTS, 1e-11),
    (normal_pdf(x / y) / (1 - normal_cdf(x / y)), NORMAL_POINTS, 1e-7),
    (normal_cdf(x) / normal_cdf(x + y), NORMAL_POINTS, 1e-11),
    (log(normal_cdf(x + y) - normal_cdf(x)), NORMAL_POINTS, 1e-10),
    (log(erf(x) + erf(y)), [(1e-20, 2e-20), (3, 4), (-25, 26)], 1e-10),
    (
        (normal_pdf(x) - normal_pdf(x + y)) / (normal_cdf(x + y) - normal_cdf(x)),
        NORMAL_POINTS,
        1e-6,
    ),
]


@pytest.mark.parametrize(("expr", "points", "rtol"), CASES, ids=[str(row[0]) for row in CASES])
def test_normal_tails_match_mpmath(backend, expr, points, rtol):
    assert_unrolled_and_sum_match_mpmath(backend, expr, points, digits=420, rtol=rtol, atol=1e-170)


def test_inverse_mills_ratio_and_derivative_are_accurate(backend):
    expr = normal_pdf(x) / normal_cdf(x)
    f = sj.Function(expr, [x]).compile(backend)
    for value, _ in NORMAL_POINTS:
        assert_derivatives(
            f, [value], compute_exact_derivatives(expr, (x,), [value], 420)[:2], rtol=1e-11
        )


def test_intervals_with_infinite_limits(backend):
    i, n = sp.symbols("i n", integer=True)
    low, high = (sp.IndexedBase(name, shape=(n,)) for name in ("low", "high"))
    likelihood = sp.Sum(
        log(normal_cdf((high[i] - x) / y) - normal_cdf((low[i] - x) / y)), (i, 0, n - 1)
    )
    f = sj.Function(likelihood, [x, y]).compile(backend)
    f = f.bind(low=[-np.inf, 0, 1], high=[0, 1, np.inf])
    first, second = normal_cdf(-x / y), normal_cdf((1 - x) / y)
    unrolled = log(first) + log(second - first) + log(1 - second)
    for point in [(0.3, 2), (40, 1), (-40, 1)]:
        assert_derivatives(f, point, compute_exact_derivatives(unrolled, (x, y), point, 420))


# Derivatives are truncated where the inner exponential exceeds 1e4. It overflows for x > 709.
DOUBLE_EXPONENTIAL_POINTS = [(value, 1.5) for value in (-3, 0, 6, 9.1, 9.3, 400, 800)]


@pytest.mark.parametrize(
    "expr",
    [
        y * exp(-exp(x)), exp(-y * (exp(x) - 1)), exp(x) * exp(-y * exp(x)), exp(-sp.cosh(x * y)),
        log(1 - exp(-exp(x))), y / (1 + exp(-exp(x))), exp(-(y ** (3 * x))),
    ],
    ids=str,
)  # fmt: skip
def test_double_exponentials_match_mpmath(backend, expr):
    assert_unrolled_and_sum_match_mpmath(
        backend, expr, DOUBLE_EXPONENTIAL_POINTS, digits=250, rtol=1e-10
    )
