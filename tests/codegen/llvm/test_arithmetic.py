"""Each native operation, compared with NumPy on edge cases and with mpmath for accuracy."""

from itertools import product

import mpmath
import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal

import symjac as sj
from tests.codegen.llvm.execution import call_native

x, y = sp.symbols("x y", real=True)
EDGE_CASES = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -2.5,
    3.0,
    0.1,
    5e-324,
    1e-300,
    -1e300,
    709.5,
    -745.0,
    1e22,
]
EDGE_CASES += [np.inf, -np.inf, np.nan]
FUNCTIONS = [sp.exp, sp.log, sp.sqrt, sp.sin, sp.cos, sp.tan, sp.asin, sp.acos, sp.atan, sp.sinh]
FUNCTIONS += [sp.cosh, sp.tanh, sp.asinh, sp.acosh, sp.atanh, sp.erf, sp.erfc, sp.Abs, sp.sign]
FUNCTIONS += [sp.floor, sp.ceiling, sp.Heaviside]
EXPRESSIONS = [
    *(function(x) for function in FUNCTIONS),
    *(sp.exp(x) - 1, sp.log(1 + x), sp.log(1 + sp.exp(x)), 1 / x, x / y, x**y, sp.atan2(x, y)),
    *(sp.Max(x, y), sp.Min(x, y), sp.Mod(x, y), x * y - 0.1),
    sp.Piecewise((x, (x < y) & (y <= 1)), (y, sp.Ne(x, y) | (x > 2)), (7, True)),
    sp.Piecewise((x, sp.Eq(x > 0, y > 1)), (y, True)),
]


def test_operations_match_numpy_on_edge_cases(target):
    pytest.importorskip("scipy")
    f = sj.Function(EXPRESSIONS, [x, y])
    points = np.array(list(product(EDGE_CASES, repeat=2)))
    native, expected = f.compile("native"), f.compile("numpy")(points)
    assert_allclose(call_native(native, points), expected, 2e-15, 1e-307)
    assert_allclose([native(point) for point in points], expected, 2e-15, 1e-307)


def test_mod_derivative_is_negated_floor_quotient(target):
    points = np.array([[1.0, 0.1], [-1.0, 0.1], [7.5, -2.0], [6.0, 3.0], [-1.0, np.inf], [1, 0]])
    gradients = sj.Function(sp.Mod(x, y), [x, y]).compile("native").gradient(points)
    with np.errstate(all="ignore"):
        assert_array_equal(gradients[:, 1], -np.floor_divide(*points.T))


def test_exp_is_accurate_to_one_ulp_including_subnormals(configure):
    configure(vector_math=True)
    rng = np.random.default_rng(0)
    points = np.concatenate([rng.uniform(-746, 709.78, 2000), rng.normal(size=2000)])
    actual = sj.Function(sp.exp(x), x).compile("native")(points)
    with mpmath.workdps(40):
        errors = [
            abs(mpmath.exp(point) - value) / np.spacing(value)
            for point, value in zip(points, actual, strict=True)
        ]
    assert max(errors) < 1.1


def test_multiply_add_is_not_fused():
    z = sp.Symbol("z", real=True)
    compiled = sj.Function(x * y - z, [x, y, z]).compile("native")
    points = np.random.default_rng(0).random((20, 3))
    points[:, 2] = points[:, 0] * points[:, 1]
    assert not compiled(points).any() and not compiled(points[0])


def test_settings_select_baseline_instructions(configure):
    def compile_source():
        compiled = sj.Function(sp.sin(x), x).compile("native")
        assert_allclose(compiled(np.arange(5.0)), np.sin(np.arange(5.0)), 1e-15)
        return compiled.source

    configure(vector_math=False, generic_cpu=True)
    assert "_ZGV" not in compile_source() and "<2 x double>" in compile_source()
