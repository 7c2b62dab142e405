"""Derivatives at zeros of the variables and the data, and with inactive branches."""

import numpy as np
import pytest
import sympy as sp
from sympy import exp, log, sqrt

import symjac as sj
from tests.mpmath_oracle import (
    assert_derivatives,
    assert_matches_mpmath,
    compute_exact_derivatives,
    iterate_derivatives,
    x,
    y,
)

t = sp.Symbol("t")
i, n = sp.symbols("i n", integer=True)
times, v = sp.IndexedBase("times", shape=(n,)), sp.IndexedBase("v", shape=(n,))
column, A = sp.MatrixSymbol("c", n, 1), sp.MatrixSymbol("A", n, n)
ZERO_DERIVATIVES = [np.zeros(2), np.zeros((2, 2))]


def assert_correct_or_nan(f, point, expected):
    for order, actual in iterate_derivatives(f, point):
        assert np.all(np.isnan(actual) | np.isclose(actual, expected[order])), (order, actual)


@pytest.mark.parametrize(
    ("model", "value_at_zero"),
    [
        (exp(-((t / x) ** y)), 1),
        (sqrt(x * t) * y, 0),
        (sqrt(1 - exp(-x * t)) * y, 0),
        ((1 - exp(-x * t)) ** y, 0),
        (1 / (1 + (x / t) ** y), 0),
        (t**y / (x**y + t**y), 0),
        (1 / (1 + exp(y * (log(t) - x))), 1),
        (exp(y * (log(t) - x)), 0),
        (exp(-exp(y * log(t / x))), 1),
        (1 / (1 + x * exp(-y * log(t))), 0),
        (y * exp(-x / t), 0),
        (y / (1 + x / t), 0),
        (sp.tanh(y / sqrt(x * t)), 1),
        (sp.erf(y / sqrt(x * t)), 1),
        (sp.acos(exp(-x * y * t)), 0),
        ((1 + sqrt((t / x) ** 2 + (t / y) ** 2)) * exp(-sqrt((t / x) ** 2 + (t / y) ** 2)), 1),
    ],
    ids=str,
)
def test_zero_data_row_has_zero_derivatives(backend, model, value_at_zero):
    point = [2.0, 0.5]
    f = sj.Function(model, [x, y]).compile(backend)
    assert_derivatives(f.bind(t=0.0), point, [value_at_zero, *ZERO_DERIVATIVES], atol=1e-15)
    loss = sp.Sum((model.xreplace({t: times[i]}) - 3) ** 2, (i, 0, n - 1))
    f = sj.Function(loss, [x, y]).compile(backend).bind(times=[0, 1.5])
    unrolled = (model.xreplace({t: sp.Rational(3, 2)}) - 3) ** 2 + (value_at_zero - 3) ** 2
    assert_derivatives(f, point, compute_exact_derivatives(unrolled, (x, y), point, 40))


def test_mixed_derivative_by_zero_data_is_correct_or_nan(backend):
    mixed = sj.Function((t / x) ** y, [x, y]).gradient().partial(t).compile(backend)
    scale_derivative = mixed([2.0, 1.0], t=0.0)[0]
    assert np.isnan(scale_derivative) or scale_derivative == -0.25


def test_powers_of_zero(backend):
    f = sj.Function(x**y, [x, y]).compile(backend)
    assert_derivatives(f, [0, 2], [0, [0, 0], [[2, 0], [0, 0]]])
    assert_derivatives(f, [0, 2.5], [0, *ZERO_DERIVATIVES])
    assert_derivatives(f, [0, 1], [0, [1, 0]])
    assert_matches_mpmath(backend, x**y, [(2, 0), (2, 1), (0.5, -3)])
    series = sj.Function(sp.Sum(v[i] * x**i, (i, 0, n - 1)), [x]).compile(backend)
    assert_derivatives(series.bind(v=[2, 3, 5, 7]), [0], [2, [3], [[10]]])


@pytest.mark.parametrize(
    ("squares", "variables"),
    [
        (x**2 + y**2, [x, y]),
        (t * x**2 + y**2 / 3 + x * y, [x, y]),
        (x**2 + y**2 + (t - 2) ** 2, [x, y]),
        (sp.Sum(v[i] ** 2, (i, 0, n - 1)), v),
        ((column.T * column)[0, 0], column),
        (sp.Trace(column.T * A * column), column),
    ],
)
def test_norms_at_origin(backend, squares, variables):
    def compile_and_bind(expr):
        f = sj.Function(expr, variables)
        return f.compile(backend).bind({p: {t: 2.0, A: np.eye(2)}[p] for p in f.parameters})

    r = sqrt(squares)
    assert_derivatives(compile_and_bind(r), [0, 0], [0, ZERO_DERIVATIVES[0]])
    assert_derivatives(compile_and_bind(r**3), [0, 0], [0, *ZERO_DERIVATIVES])
    matern = compile_and_bind((1 + r) * exp(-r))
    assert_derivatives(matern, [0, 0], [1, ZERO_DERIVATIVES[0]])
    assert_correct_or_nan(
        matern, [0, 0], [1, ZERO_DERIVATIVES[0], -compile_and_bind(squares).hessian([0, 0]) / 2]
    )


def test_zero_times_infinity_is_correct_or_nan(backend):
    f = sj.Function(sp.cos(sqrt(x)), [x]).compile(backend)
    assert_correct_or_nan(f, [0], [1, -1 / 2, 1 / 12])
    f = sj.Function(sp.cos(sqrt(x * y)), [x, y]).compile(backend)
    assert_correct_or_nan(f, [0, 2], [1, [-1, 0], [[1 / 3, -1 / 2], [-1 / 2, 0]]])


@pytest.mark.parametrize(
    "expr",
    [
        sp.Piecewise((sqrt(x) * log(x) * y, x > 0), (x * y**2, True)),
        sp.Piecewise((sp.Piecewise((x**y, y > 1), (1 / (x + 2), True)), x > 0), (x * y**2, True)),
        sqrt(sp.Max(x, 0)) + x * y**2,
        sqrt(sp.Heaviside(x) * x) + x * y**2,
        sp.Max(x, 0) ** y + x * y**2,
        sp.Min(1 / (x + 2) ** 2, 0, y) + x * y**2,
        sp.Max(log(x + 2), x * y**2),
    ],
    ids=str,
)
def test_inactive_branch_does_not_produce_nan(backend, expr):
    f = sj.Function(expr, [x, y])
    assert_derivatives(
        f.compile(backend), [-2, 3], compute_exact_derivatives(x * y**2, (x, y), [-2, 3], 20)
    )
    third_derivative = f.hessian().jacobian().compile(backend)([-2, 3])
    np.testing.assert_array_equal(third_derivative, [[[0, 0], [0, 2]], [[0, 2], [2, 0]]])


def test_mixed_scalar_and_array_conditions(backend):
    term = sp.Piecewise((log(x) * v[i], x > 0), (y * sqrt(v[i] * y), v[i] > 0), (x * x, True))
    f = sj.Function(sp.Sum(term, (i, 0, n - 1)), [x, y]).compile(backend).bind(v=[-1, 0, 4])
    expected = compute_exact_derivatives(2 * x * x + 2 * y * sqrt(y), (x, y), [-1, 2], 20)
    assert_derivatives(f, [-1, 2], expected)
