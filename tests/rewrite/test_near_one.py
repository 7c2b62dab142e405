"""Expressions of the form x**y - 1, and quotients that are 0/0 at zero."""

import numpy as np
import pytest
import sympy as sp
from sympy import exp, log, sqrt

import symjac as sj
from tests.mpmath_oracle import (
    assert_derivatives,
    assert_unrolled_and_sum_match_mpmath,
    compute_exact_derivatives,
    x,
    y,
)

# The series is used up to an exponent of 1/32, and expm1 up to an exponent of 1/2.
RATES = [(rate, n) for rate in (1e-18, -1e-6, 0.031, 0.033, 0.6, 0.7, 3) for n in (1.01, -30)]
SHAPES = [
    (point, shape) for point in (0.01, 2.7) for shape in (1e-30, -1e-6, 0.031, 0.032, 0.5, 0.51, 3)
]
CASES = [
    *((form, RATES) for form in (
        (1 + x) ** y - 1, x / (1 - (1 + x) ** -y), y * sqrt(1 + x) - y, 1 - (1 + x) ** -5,
        (1 - exp(-x * y)) / x, y * x / (exp(x) - 1), log(1 + x * y**2) / x,
    )),
    *((form, SHAPES) for form in ((x**y - 1) / y, x**y / y - 1 / y, x * (3**y - 1) / y)),
]  # fmt: skip


@pytest.mark.parametrize(("expr", "points"), CASES, ids=[str(form) for form, _ in CASES])
def test_cancelling_forms_match_mpmath_near_zero(backend, expr, points):
    assert_unrolled_and_sum_match_mpmath(backend, expr, points, digits=150, rtol=1e-9, atol=1e-100)


@pytest.mark.parametrize("expr", [(y**x - 1) / x, x / (1 - (1 + x) ** -y), (1 - exp(-x * y)) / x])
def test_limit_at_zero(backend, expr):
    f = sj.Function(expr, [x, y]).compile(backend)
    assert_derivatives(
        f, [0, 3], compute_exact_derivatives(expr, (x, y), [1e-40, 3], 200), atol=1e-30
    )


def test_box_cox_of_data_containing_zero(backend):
    i = sp.Symbol("i", integer=True)
    t = sp.IndexedBase("t", shape=(3,))
    f = sj.Function(sp.Sum((t[i] ** y - 1) / y, (i, 0, 2)), [y]).compile(backend).bind(t=[0, 1, 5])
    for point in (0.01, 2):
        assert_derivatives(f, [point], compute_exact_derivatives((5**y - 2) / y, (y,), [point], 50))


def test_integer_powers_and_negative_bases(backend):
    f = sj.Function([x**y - 1, (1 + x) ** y - 1], [x, y]).compile(backend)
    np.testing.assert_array_equal(f([[3, 4], [-3, 3], [0, 0]]), [[80, 255], [-28, -9], [0, 0]])


def test_overflowing_power(backend):
    assert_unrolled_and_sum_match_mpmath(
        backend, y - y / (1 + sp.cosh(x)) ** 3, [(1, 1), (900, 1)], digits=30
    )
    assert_unrolled_and_sum_match_mpmath(
        backend, y * log(2**x - 1), [(1e-9, 1), (2000, 1)], atol=1e-200
    )


@pytest.mark.parametrize(
    ("expr", "point"), [((2**x - 1) / x, 0), ((2**x - 1) / x, 1), (((1 + x) ** 3 - 1) / x, -2)]
)
def test_taylor_polynomial_matches_sympy_series(expr, point):
    actual, expected = sj.Function(expr, x).taylor(point, 3), sp.series(expr, x, point, 4).removeO()
    assert actual(point + 0.5) == pytest.approx(float(expected.subs(x, point + 0.5)), 1e-13)


def test_closed_forms_are_not_rewritten():
    box_cox = (x**y - 1) / y
    assert sj.Function(box_cox, [x, y]).partial(y).expr.equals(box_cox.diff(y))
