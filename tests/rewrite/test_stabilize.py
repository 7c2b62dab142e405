"""Overflow and cancellation, in values and derivatives."""

import numpy as np
import pytest
import sympy as sp
from sympy import cosh, exp, log, sinh, sqrt, tanh

import symjac as sj
from symjac.autodiff.jacobian import Mode
from symjac.rewrite.stabilize import stabilize_tensor
from tests.mpmath_oracle import (
    assert_derivatives,
    assert_matches_mpmath,
    compute_exact_derivatives,
    get_function,
    x,
    y,
    z,
)

sigmoid = 1 / (1 + exp(-x))
WIDE_RANGE_POINTS = [(-800, 1.5), (-40, 1.5), (-0.3, 1.5), (2, 0.7), (40, 1.5), (800, 1.5)]
POSITIVE_POINTS = [(1e-9, 1.5), (0.3, 1.5), (40, 1.5), (800, 1.5)]
NEAR_ZERO_POINTS = [(1e-18, 1.5), (-1e-9, 1.5), (0.3, 1.5)]
EXPONENT_PAIRS = [(800, 801), (-800, -803), (0.2, -1), (50, 1), (-700, 700)]
CASES = [
    *((form, WIDE_RANGE_POINTS) for form in (
        y * sigmoid, y * exp(x) / (1 + exp(x)), 1 - sigmoid, y - y * sigmoid, sigmoid**3,
        sigmoid * (1 - sigmoid), exp(x) / (1 + exp(x)) ** 2, sqrt(sigmoid), (1 + exp(x)) ** -y,
        3 / (2 + 5 * exp(x - y)), 3 / (2 + y * exp(x)), exp(x) / (y + 2 * exp(x)),
        log(1 + exp(x * y)), log(2 + exp(x)), log(sigmoid), log(1 - sigmoid),
        x - log(1 + exp(x)), y * log(sigmoid) + (1 - y) * log(1 - sigmoid),
        log(sigmoid**y * (1 - sigmoid) ** (1 - y)), log(1 - exp(x) / (1 + exp(x))),
        y / (1 + 10 ** (y - x)), 10**x / (10**x + 10**y), log(1 + 3**x),
        log(cosh(x * y)), sinh(x) / cosh(x), y / cosh(x) ** 2, log(sp.sech(x)), y * sp.sech(x),
        (exp(x) - exp(-x)) / (exp(x) + exp(-x)), (exp(2 * x) - 1) / (exp(2 * x) + 1),
        1 - tanh(x), 1 - tanh(x) ** 2, log(1 + tanh(x)), y * tanh(x), y / (exp(x) - 1),
        log(exp(-((x / y) ** 2) / 2) / sqrt(2 * sp.pi * y**2)),
    )),
    *((form, POSITIVE_POINTS) for form in (
        log(1 - exp(-x)), log(exp(x) - 1), log(sinh(x)), log(tanh(x)), y / sinh(x),
    )),
    *((form, NEAR_ZERO_POINTS) for form in (
        exp(x) - 1, y - y * exp(x), log(1 + x * y), log(1 - x), log(cosh(x)),
        1 - sp.cos(x * y), 3 * sp.cos(x) - 3, y * cosh(x) - y,
    )),
    *((form, EXPONENT_PAIRS) for form in (
        log(exp(x) + exp(y)), exp(x) / (exp(x) + exp(y)), log(exp(x) / 3 + 2 * exp(y) / 3),
        exp(x) / (1 + exp(x) + exp(y)),
        log(exp(x) + exp(y) + exp(x / 2)) - x,
    )),
    *((form, EXPONENT_PAIRS[:3]) for form in (
        exp(x) * exp(-y), sinh(x) / sinh(y), exp(x) / (1 + exp(y)), log(1 + exp(x) + exp(y)),
    )),
]  # fmt: skip


@pytest.mark.parametrize(("expr", "points"), CASES, ids=[str(form) for form, _ in CASES])
def test_unrolled_forms_match_mpmath(backend, expr, points):
    assert_matches_mpmath(backend, expr, points, rtol=1e-10, atol=1e-170)


def test_shifted_sums_lose_only_negligible_curvature(backend):
    assert_matches_mpmath(
        backend, log(exp(y) / (exp(x) + exp(y) + exp(x / 2))), EXPONENT_PAIRS, atol=1e-15
    )
    assert_matches_mpmath(backend, log(1 + y * exp(x)), WIDE_RANGE_POINTS[:4])
    assert_matches_mpmath(backend, log(1 + y * exp(x)), WIDE_RANGE_POINTS[4:], atol=1e-15)


@pytest.mark.parametrize("mode", [Mode.NUMERIC, Mode.CLOSED])
def test_stabilization_is_idempotent(mode):
    for expr, _ in CASES:
        stabilized = sj.Function(expr, [x, y]).formula.get_tensor(mode)
        assert stabilize_tensor(stabilized, mode is Mode.NUMERIC).blocks == stabilized.blocks, expr


def test_closed_forms_preserve_value():
    for expr, _ in CASES:
        point = dict(zip((x, y), (0.3, 1.5), strict=True))
        actual = sj.gradient(expr, [x, y]).xreplace(point)
        expected = [expr.diff(v).xreplace(point) for v in (x, y)]
        np.testing.assert_allclose(
            np.array(actual, float).ravel(), np.array(expected, float), 1e-10, 1e-14
        )


i, k, n = sp.symbols("i k n", integer=True)
v, w = sp.IndexedBase("v", shape=(n,)), sp.IndexedBase("w", shape=(n,))
column = sp.MatrixSymbol("c", n, 1)
exponentials = column.applyfunc(exp)
total, weights = sp.Sum(exp(v[i]), (i, 0, n - 1)), (0.25, 0, 2)


@pytest.mark.parametrize("offset", [-900, 0, 900])
@pytest.mark.parametrize(
    ("expr", "variable", "unrolled"),
    [
        (log(total), v, log(exp(x) + exp(y) + exp(z))),
        (exp(v[1]) / total, v, exp(y) / (exp(x) + exp(y) + exp(z))),
        (
            sp.Sum(w[k] * log(exp(v[k]) / total), (k, 0, n - 1)),
            v,
            x / 4 + 2 * z - 9 * log(exp(x) + exp(y) + exp(z)) / 4,
        ),
        (log(sp.Sum(w[i] * exp(v[i]), (i, 0, n - 1))), v, log(exp(x) / 4 + 2 * exp(z))),
        (
            sp.Sum(log(sp.Sum(exp(v[i]), (i, k, n - 1))), (k, 0, n - 1)),
            v,
            log(exp(x) + exp(y) + exp(z)) + log(exp(y) + exp(z)) + z,
        ),
        (log(sp.Trace(sp.OneMatrix(1, n) * exponentials)), column, log(exp(x) + exp(y) + exp(z))),
        (
            sp.OneMatrix(1, n)
            * (exponentials / sp.Trace(sp.OneMatrix(1, n) * exponentials)).applyfunc(log),
            column,
            x + y + z - 3 * log(exp(x) + exp(y) + exp(z)),
        ),
        (
            log(sp.Product(exp(-(v[i] ** 2)) / 3, (i, 0, n - 1))),
            v,
            -x * x - y * y - z * z - log(27),
        ),
    ],
)
def test_sums_of_exponentials_match_mpmath(backend, expr, variable, unrolled, offset):
    f = get_function(expr, variable).compile(backend)
    f = f.bind({w: weights}) if expr.has(w) else f
    point = [offset + 0.5, offset + 2, offset - 1]
    assert_derivatives(
        f, point, compute_exact_derivatives(unrolled, (x, y, z), point, 50), atol=1e-13
    )


def test_integer_powers_are_exact(backend):
    f = sj.Function([2**x - 1, 2**x * 3**y, 6**y / 2**x], [x, y]).compile(backend)
    np.testing.assert_array_equal(f([3, 5]), [7, 8 * 243, 972])


def test_unevaluated_derivative_is_stable(backend):
    assert sj.Function(sp.Derivative(sigmoid, x), x).compile(backend)(-800.0) == 0


def test_log_of_long_product(backend):
    f = sj.Function(log(sp.Product(x * w[i], (i, 0, n - 1))), [x]).compile(backend)
    assert_derivatives(f.bind(w=np.full(1000, -1e-3)), [2], [1000 * np.log(2e-3), [500], [[-250]]])
    assert np.isnan(f([2.0], w=np.full(999, -1e-3)))


Q = sp.MatrixSymbol("Q", n, n)
det = sp.Determinant(Q)


@pytest.mark.parametrize(
    ("expr", "power", "constant", "sign"),
    [
        (log(3 * det), 1, np.log(3), 1),
        (log(y * det), 1, np.log(2), -1),
        (log(1 / sqrt(det)), -0.5, 0, 1),
        (log(sp.Abs(det)), 1, 0, -1),
        (log(det**2), 2, 0, -1),
        (log(1 / sqrt((2 * sp.pi) ** (20 * n) * det)), -0.5, -500 * np.log(2 * np.pi), 1),
        (log((2 * sp.pi) ** 1000 * det), 1, 1000 * np.log(2 * np.pi), 1),
        (log(exp(y) / sqrt(2 * sp.pi * det)), -0.5, -2 - np.log(2 * np.pi) / 2, 1),
    ],
)
@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_implicit_log_determinants(backend, expr, power, constant, sign, scale):
    f = get_function(expr, Q).compile(backend)
    matrix = scale * np.diag([sign] + [1.0] * 49)
    value, gradient = f.value_and_gradient(matrix, **({"y": -2.0} if expr.has(y) else {}))
    np.testing.assert_allclose(value, power * 50 * np.log(scale) + constant, 1e-13)
    np.testing.assert_allclose(gradient, power * np.linalg.inv(matrix), 1e-13)
