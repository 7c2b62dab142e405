"""Smooth functions that are written with Abs, Max or Min, evaluated exactly at the kink."""

import pickle

import numpy as np
import pytest
import sympy as sp
from sympy import Abs, Max, Min, cos, exp, log, sqrt

import symjac as sj
from tests.mpmath_oracle import (
    assert_derivatives,
    assert_row_sum_derivatives,
    compute_exact_derivatives,
    x,
    y,
    z,
)

POINTS_AROUND_ZERO = [(-0.5, 1.5), (0, 1.5), (0.5, 1.5)]
POINTS_AROUND_TIE = [(1, 1.5), (1.5, 1.5), (2, 1.5)]
r = Abs(x - y)
SMOOTH_CASES = [
    ((1 + Abs(x)) * exp(-Abs(x)), POINTS_AROUND_ZERO),
    (cos(y * Abs(x)), POINTS_AROUND_ZERO),
    (y * sp.sign(x) * sp.sin(Abs(x)), POINTS_AROUND_ZERO),
    (Max(x, 0) + log(1 + exp(-Abs(x))), POINTS_AROUND_ZERO),
    (y * Max(x, 0) ** 2 + y * Min(x, 0) ** 2, POINTS_AROUND_ZERO),
    ((1 + sqrt(3) * r / y) * exp(-sqrt(3) * r / y), POINTS_AROUND_TIE),
    ((1 + sqrt(5) * r + 5 * r**2 / 3) * exp(-sqrt(5) * r), POINTS_AROUND_TIE),
    (exp(Max(x, y)) + exp(Min(x, y)), POINTS_AROUND_TIE),
    (Max(x, y) * Min(x, y), POINTS_AROUND_TIE),
]
SQRT_OF_SQUARE_CASE = (1 + sqrt(3 * (x - y) ** 2)) * exp(-sqrt(3 * (x - y) ** 2)), POINTS_AROUND_TIE


def select_right_branch(expr, point):
    """Return the smooth branch of `expr` that is active at `point` or just to its right."""
    substitutions = {x: point[0] + 1e-9, y: point[1]}
    expr = expr.xreplace({sqrt((x - y) ** 2): r})
    expr = expr.replace(Abs, lambda a: a * sp.sign(a.subs(substitutions)))
    expr = expr.replace(sp.sign, lambda a: sp.sign(a.subs(substitutions)))
    expr = expr.replace(Max, lambda *args: max(args, key=lambda a: a.subs(substitutions)))
    return expr.replace(Min, lambda *args: min(args, key=lambda a: a.subs(substitutions)))


@pytest.mark.parametrize(("expr", "points"), [*SMOOTH_CASES, SQRT_OF_SQUARE_CASE], ids=str)
def test_smooth_function_has_exact_hessian_at_kink(backend, expr, points):
    expected = [
        compute_exact_derivatives(select_right_branch(expr, point), (x, y), point, 30)
        for point in points
    ]
    f = sj.Function(expr, [x, y]).compile(backend)
    for point, parts in zip(points, expected, strict=True):
        assert_derivatives(f, point, parts, atol=1e-14)
    assert_row_sum_derivatives(backend, expr, points, expected, atol=1e-14)


@pytest.mark.parametrize(("expr", "points"), SMOOTH_CASES, ids=str)
def test_taylor_polynomial_at_kink(expr, points):
    point, step = points[1], np.array([0.5, -0.25])
    value, gradient, hessian = compute_exact_derivatives(
        select_right_branch(expr, point), (x, y), point, 30
    )
    expected = value + gradient @ step + step @ hessian @ step / 2
    f = sj.Function(expr, [x, y])
    assert f.taylor(point, 2)(point + step) == pytest.approx(expected, 1e-13)
    assert f.taylor([z, point[1]], 2)(point + step, z=point[0]) == pytest.approx(expected, 1e-13)


def test_derivative_at_kink_is_mean_of_one_sided_limits(backend):
    for expr, point in [(cos(Abs(x) + y), (0, 0.3)), (y * Max(x, 0) ** 2, (0, 2))]:
        sides = [
            compute_exact_derivatives(select_right_branch(expr, (offset, 0)), (x, y), point, 30)
            for offset in (-1, 1)
        ]
        means = [(left + right) / 2 for left, right in zip(*sides, strict=True)]
        assert_derivatives(sj.Function(expr, [x, y]).compile(backend), point, means, atol=1e-15)


def test_simultaneous_kinks(backend):
    f = sj.Function(cos(Abs(x)) * cos(2 * Abs(y)) * cos(3 * Abs(z)), [x, y, z]).compile(backend)
    assert_derivatives(f, [0, 0, 0], [1, [0, 0, 0], -np.diag([1, 4, 9])])


def test_kernel_matrix_hessian_includes_diagonal(backend):
    i, j, n = sp.symbols("i j n", integer=True)
    v = sp.IndexedBase("v", shape=(n,))
    distance = Abs(v[i] - v[j])
    f = sj.Function(sp.Sum((1 + distance) * exp(-distance), (i, 0, n - 1), (j, 0, n - 1)), v)
    point = np.array([0.5, 0.5, 2.0])
    distances = abs(point - point[:, None])
    curvature = 2 * (distances - 1) * np.exp(-distances)
    expected = np.diag(curvature.sum(1)) - curvature
    np.testing.assert_allclose(f.compile(backend).hessian(point), expected, 1e-13)


def test_inactive_side_does_not_divide_by_zero(backend):
    expr = y * Abs(x) * sp.sin(y) / sp.Heaviside(x)
    f = sj.Function(expr, [x, y]).compile(backend)
    assert_derivatives(f, [1, 2], compute_exact_derivatives(y * x * sp.sin(y), (x, y), [1, 2], 30))


def test_closed_form_and_pickle_at_kink():
    hessian = sj.Function((1 + Abs(x)) * exp(-Abs(x)), x).hessian()
    assert sp.expand(hessian.expr - (Abs(x) - 1) * exp(-Abs(x))) == 0
    assert sj.Function(cos(Abs(x)), x).taylor(0, 4).expr == 1 - x**2 / 2 + x**4 / 24
    assert pickle.loads(pickle.dumps(hessian))(0.0) == -1
