"""Products of gamma functions and powers, whose factors overflow."""

import numpy as np
import pytest
import sympy as sp
from sympy import binomial, exp, factorial, gamma, log, pi, sqrt

import symjac as sj
from tests.mpmath_oracle import (
    assert_derivatives,
    assert_unrolled_and_sum_match_mpmath,
    compute_exact_derivatives,
    x,
    y,
)

poisson = x**y * exp(-x) / factorial(y)
# The logarithmic form is used where the numerator or the denominator exceeds about 1e148.
POINTS = [(3, 2.5), (60, 55), (10, 110), (90, 95), (100, 105), (170, 175), (1000, 1040)]
EXPRESSIONS = [
    poisson,
    gamma(x) / gamma(y),
    binomial(3 * x + y, y) * (x / 2000) ** y * (1 - x / 2000) ** (3 * x),
    gamma((x + 1) / 2) / (gamma(x / 2) * sqrt(pi * x)) * (1 + 9 * y / x) ** (-(x + 1) / 2) / y,
    y * x**200 * exp(-x) / factorial(200),
    log(poisson / 3 + poisson.subs(x, 2 * x)),
    gamma(y) / gamma(y + sp.S.Half) * exp(x) / (1 + exp(x)),
]


@pytest.mark.parametrize("expr", EXPRESSIONS, ids=range(len(EXPRESSIONS)))
def test_large_arguments_match_mpmath(backend, expr):
    assert_unrolled_and_sum_match_mpmath(backend, expr, POINTS, digits=40, rtol=1e-8, atol=1e-30)


def test_mixture_far_from_data(backend):
    mixture = log(poisson + poisson.subs(x, 2 * x))
    f = sj.Function(mixture, [x]).compile(backend).bind(y=3)
    assert_derivatives(f, [900], compute_exact_derivatives(mixture.subs(y, 3), (x,), [900], 40))


@pytest.mark.parametrize(
    "expr",
    [
        poisson.subs(x, exp(x)),
        binomial(y + 900, y) * (1 / (1 + exp(-x))) ** y * (1 - 1 / (1 + exp(-x))) ** 900,
    ],
    ids=["log link", "logit link"],
)
def test_exponential_rates_match_mpmath(backend, expr):
    points = [(-400, 1), (-800, 0.5), (0.1, 1000), (6.9, 1000)]
    assert_unrolled_and_sum_match_mpmath(backend, expr, points, digits=40, rtol=1e-8)


def test_zeros_and_poles(backend):
    f = sj.Function(poisson, x).compile(backend)
    counts = [0, 1, 2, 500]
    np.testing.assert_array_equal(f(0.0, y=counts), [1, 0, 0, 0])
    np.testing.assert_array_equal(f.gradient(0.0, y=counts), [-1, 1, 0, 0])
    np.testing.assert_array_equal(f.hessian(0.0, y=counts), [1, -2, 1, 0])
    np.testing.assert_allclose(f.hessian(1e-200, y=[2, 5, 500]), [1, 0, 0], 1e-14)
    assert f(2.0, y=-1) == 0 and f(1e12, y=500) == 0
    binomial_pmf = sj.Function(binomial(2000, y) * x**y * (1 - x) ** (2000 - y), x).compile(backend)
    np.testing.assert_allclose(
        binomial_pmf([0, 0, 1, 1], y=[0, 1000, 1000, 2000]), [1, 0, 0, 1], 1e-11
    )


def test_small_arguments_are_not_rewritten(backend):
    f = sj.Function(factorial(x) / factorial(y), [x, y]).compile(backend)
    assert f([10, 7]) == 720
    assert f([-1.5, 0.5]) == pytest.approx(-4, 1e-14)


def test_long_power_series_with_negative_terms(backend):
    i = sp.Symbol("i", integer=True)
    f = sj.Function(sp.Sum(x**i / factorial(i), (i, 0, 1000)), [x]).compile(backend)
    assert_derivatives(f, [300], [np.exp(300)] * 3)
    term = sj.Function(x**y / factorial(y), x).compile(backend)
    assert term(-300.0, y=301) == pytest.approx(float((-300) ** 301 / factorial(301)), 1e-11)


def test_precision_loss_gives_nan(backend):
    assert np.isnan(sj.Function(gamma(x + 0.5) / gamma(x), x).compile(backend)(1e12))


def test_taylor_polynomial_matches_mpmath():
    actual = sj.Function(poisson, x).taylor(1000, 2)(1001.0, y=1040)
    value, (derivative,), ((second_derivative,),) = compute_exact_derivatives(
        poisson.subs(y, 1040), (x,), [1000], 40
    )
    assert actual == pytest.approx(value + derivative + second_derivative / 2, 1e-10)


def test_trigamma_at_large_negative_arguments():
    f = sj.Function(sp.polygamma(1, x), x)
    # The reflection formula, whose second term is 1/|x| at this precision.
    assert f(-1e12 - 0.25) == pytest.approx(2 * np.pi**2 - 1e-12, 1e-14)
    for point in (-99.25, -100.25):
        assert_derivatives(
            sj.Function(f.expr, [x]).compile(),
            [point],
            compute_exact_derivatives(f.expr, (x,), [point], 30),
        )
