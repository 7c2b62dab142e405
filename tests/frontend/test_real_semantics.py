"""Plain symbols are real; complex intermediates, elementary functions and extreme numbers."""

import math

import mpmath
import numpy as np
import pytest
import sympy as sp
from sympy import Abs, I, exp, log, sqrt
from sympy.codegen import cfunctions, numpy_nodes, scipy_nodes

import symjac as sj
from tests.mpmath_oracle import (
    assert_derivatives,
    assert_matches_mpmath,
    compute_exact_derivatives,
    x,
    y,
)

k = sp.Symbol("k", integer=True)
third = sp.Rational(1, 3)
u = x + I * y


@pytest.mark.parametrize(
    ("expr", "local_equivalent"),
    [
        (Abs(x * y) * sp.sign(x), x * y),
        (Abs(exp(x * y)) + Abs(2**x), exp(x * y) + 2**x),
        (sp.re(x * y) + sp.im(x) + sp.conjugate(y) ** 2, x * y + y**2),
        (sp.arg(x) * y + sp.arg(y), sp.pi * y),
        (sp.Heaviside(y) * x + sp.DiracDelta(x) * y, x),
        (sp.frac(x) * sp.floor(y) + sp.Mod(x, y), 2 * (x + 2) + x + y),
        (sp.real_root(x, 3) * y, -((-x) ** third) * y),
        (cfunctions.Cbrt(x * y), -((-x * y) ** third)),
        (cfunctions.log1p(y) * cfunctions.expm1(x), log(1 + y) * (exp(x) - 1)),
        (cfunctions.log2(y) + cfunctions.log10(-x), log(y) / log(2) + log(-x) / log(10)),
        (cfunctions.fma(x, y, cfunctions.exp2(x)), x * y + 2**x),
        (cfunctions.hypot(x, y) * cfunctions.Sqrt(y), sqrt(x**2 + y**2) * sqrt(y)),
        (numpy_nodes.logaddexp(x, y), log(exp(x) + exp(y))),
        (numpy_nodes.logaddexp2(x, y), log(2**x + 2**y) / log(2)),
        (scipy_nodes.cosm1(x) * scipy_nodes.powm1(y, x), (sp.cos(x) - 1) * (y**x - 1)),
        (Abs(1 / (1 + I * x * y)), 1 / sqrt(1 + x**2 * y**2)),
        (Abs(1 / (1 + I * x * y)) ** 2, 1 / (1 + x**2 * y**2)),
        (sp.arg(u, evaluate=False), sp.atan2(y, x)),
        (u * sp.conjugate(u), x**2 + y**2),
        (exp(I * x * y) + exp(-I * x * y), 2 * sp.cos(x * y)),
        ((exp(I * x) - exp(-I * x)) / (2 * I) * y, sp.sin(x) * y),
        (sp.re(sp.cos(u), evaluate=False), sp.cos(x) * sp.cosh(y)),
        (sp.im(sp.tanh(u), evaluate=False), sp.sin(2 * y) / (sp.cosh(2 * x) + sp.cos(2 * y))),
        (sp.re(sqrt(u), evaluate=False), sqrt((sqrt(x**2 + y**2) + x) / 2)),
        (Abs(sp.Sum(y * exp(I * k * x), (k, 0, 1))) ** 2, y**2 * (2 + 2 * sp.cos(x))),
        (sp.Sum(y * exp(I * k * x), (k, 0, 2)).conjugate() * sp.Sum(exp(I * k * x), (k, 0, 2)),
         y * (1 + 2 * sp.cos(x)) ** 2),
    ],
    ids=str,
)  # fmt: skip
def test_real_results(backend, expr, local_equivalent):
    point = [-1.25, 2.5]
    f = sj.Function(expr, [x, y])
    assert_derivatives(
        f.compile(backend),
        point,
        compute_exact_derivatives(local_equivalent, (x, y), point, 40),
        atol=1e-14,
    )
    assert not f.hessian().expr.has(sp.DiracDelta, sp.Derivative, I)


@pytest.mark.parametrize("expr", [I * x, exp(I * x) + exp(-I * y), sqrt(u), [x, (-8) ** third * y]])
def test_complex_output_raises(expr):
    with pytest.raises(sj.SymjacError, match="complex"):
        sj.Function(expr, [x, y])


@pytest.mark.parametrize(
    "f",
    [sp.sec, sp.csc, sp.cot, sp.sech, sp.csch, sp.coth, sp.acot, sp.asec, sp.acsc, sp.acoth,
     sp.acsch, lambda z: sp.asech(1 / z**2)],
)  # fmt: skip
def test_reciprocal_functions(backend, f):
    assert_matches_mpmath(backend, f(x * y), [(1.5, 2), (-3, 0.5)])
    assert sp.count_ops(sj.gradient(f(x), x)) <= sp.count_ops(f(x).diff(x)) + 1


def test_sinc_to_high_order(backend):
    points = np.array([0, 1e-9, -1e-3, 0.4, 0.99, 1.01, -2.4, 3.1, 30])
    f = sj.Function(sp.sinc(x), x)
    for order in range(8):
        with mpmath.workdps(60):
            expected = [float(mpmath.diff(mpmath.sinc, point, order)) for point in points]
        np.testing.assert_allclose(f.compile(backend)(points), expected, 1e-12, 1e-40)
        f = f.partial(x)


def test_values_at_kinks(backend):
    kinks = [
        Abs(x),
        sp.sign(x),
        sp.Heaviside(x),
        sp.Max(x, y),
        sp.Min(x, y, 0),
        cfunctions.hypot(x, y),
    ]
    value, jacobian = sj.Function(kinks, [x, y]).compile(backend).value_and_jacobian([0, 0])
    np.testing.assert_array_equal(value, [0, 0, 0.5, 0, 0, 0])
    np.testing.assert_allclose(jacobian, [[0, 0]] * 3 + [[0.5, 0.5], [1 / 3, 1 / 3], [0, 0]])
    assert sj.Function(Abs(x) ** 2, x).compile(backend).hessian(0.0) == 2
    assert_derivatives(
        sj.Function(Abs(u) ** 2, [x, y]).compile(backend), [0, 0], [0, 0, 2 * np.eye(2)]
    )


@pytest.mark.parametrize(
    ("expr", "point"),
    [
        (10**400 * x * y, (1e-150, 1e-120)),
        (x * y / 10**400, (1e150, 1e120)),
        (x * y * log(10**400), (2, 3)),
        (sp.Rational(math.factorial(200), math.factorial(198) + 1) * x * y, (2, 3)),
        (x**180 / math.factorial(180) * y, (50, 3)),
        (sp.Float("1e400") * x * y, (1e-150, 1e-120)),
        (sp.Float("0.1234567890123456789012345", 30) * x * y, (2, 3)),
        (cfunctions.hypot(x, y), (3e200, 4e200)),
    ],
    ids=range(8),
)
def test_extreme_numbers(backend, expr, point):
    f = sj.Function(expr, [x, y]).compile(backend)
    expected = compute_exact_derivatives(
        expr.replace(cfunctions.hypot, lambda a, b: sqrt(a * a + b * b)), (x, y), point
    )
    assert_derivatives(f, point, expected[:2], 1e-13)


def test_float_constant_keeps_full_precision(backend):
    number = 0.1 + 0.2
    assert sj.Function(number * x, x).compile(backend).gradient(1.0) == number


def test_nan_and_infinity_are_independent_of_point_type(backend):
    outputs = [
        1 / x, log(x), sqrt(x), x**y, exp(1000 * y), sp.Max(y, sqrt(x)), sp.Mod(y, x),
        sp.floor(1 / x),
        sp.oo * y, sp.nan, sp.zoo * y, sp.Min(y, sp.oo, evaluate=False), sp.acos(y), sp.sinc(1 / x),
        log(1 + x), sp.coth(x), sp.atanh(x), sp.sign(log(x)), sp.Heaviside(log(x)),
    ]  # fmt: skip
    f = sj.Function(outputs, [x, y]).compile(backend)
    np.testing.assert_array_equal(f([0, 2])[:5], [np.inf, -np.inf, 0, 0, np.inf])
    for point in [(0, 2), (-1, 0.5), (np.inf, -1), (np.nan, 0), (2, np.nan), (1, -np.inf)]:
        for call in (f, f.jacobian):
            expected = call(np.array([point] * 3))[1]
            for argument in (list(point), point, np.array(point), [point]):
                np.testing.assert_allclose(call(argument).reshape(expected.shape), expected, 1e-14)
