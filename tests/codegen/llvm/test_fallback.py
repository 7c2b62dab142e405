"""Which methods of a native `Compiled` run machine code, and which run through NumPy."""

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal

import symjac as sj
from tests.codegen.llvm.execution import runs_machine_code

x = sp.Symbol("x")
i, j, n, N = sp.symbols("i j n N", integer=True)
w, M = sp.IndexedBase("w", shape=(n,)), sp.MatrixSymbol("M", n, n)
POINT = np.array([2.0, 3.0, 5.0])


@pytest.fixture
def forbid_fallback():
    """Override the autouse fixture, since each test here asserts its backend."""


def test_machine_code_is_detected_on_fast_and_general_paths():
    f = sj.Function(sp.Sum(x * w[i] ** 2, (i, 0, n - 1)), w)
    for backend in ("native", "numpy"):
        compiled = f.compile(backend).bind(x=2.0)
        for point in (POINT, POINT, [2, 3, 5], {w: POINT}, np.tile(POINT, (4, 1))):
            assert runs_machine_code(compiled.gradient, point) == (backend == "native")
            assert runs_machine_code(compiled, point, x=1.0) == (backend == "native")


@pytest.mark.parametrize(
    ("expression", "variable", "point", "expected"),
    [
        (sp.Determinant(M), M, np.diag(POINT), np.diag([15, 10, 6])),
        (sp.Product(w[i], (i, 0, n - 1)), w, POINT, [15, 10, 6]),
        (sp.Sum(sp.Sum(w[j], (j, 0, i)) ** 2, (i, 0, n - 1)), w, POINT, [34, 30, 20]),
    ],
    ids=["determinant", "product", "prefix_sum"],
)
def test_gradient_without_native_form_runs_through_numpy(expression, variable, point, expected):
    compiled = sj.Function(expression, variable).compile("native")
    assert_allclose(compiled.gradient(point), expected)
    assert not runs_machine_code(compiled.gradient, point)


def test_special_function_runs_through_numpy():
    special = pytest.importorskip("scipy.special")
    compiled = sj.Function(sp.besselj(0, x), x).compile("native")
    assert_allclose(compiled.gradient([1.0, 2.0]), -special.j1([1.0, 2.0]))
    assert compiled.backend == "native"
    assert not runs_machine_code(compiled.gradient, [1.0, 2.0])


@pytest.mark.parametrize(("size", "is_native"), [(4, True), (100, False)])
def test_only_large_matrix_products_run_through_blas(size, is_native):
    A, B = sp.MatrixSymbol("A", N, size), sp.MatrixSymbol("B", size, size)
    compiled = sj.Function(A * B, B).compile("native")
    a, b = np.arange(3.0 * size).reshape(3, size), np.tri(size)
    assert_array_equal(compiled(b, A=a), a @ b)
    assert runs_machine_code(compiled, b, A=a) == is_native
    assert is_native or " @ " in compiled.source


def test_rule_without_native_form_steps_on_native_gradients():
    special = pytest.importorskip("scipy.special")
    theta, gradient = sj.EquationRule.point, sj.EquationRule.gradient
    rule = sj.EquationRule({theta: theta - sp.besselj(1, gradient)})
    compiled = sj.Function(x**2, [x]).compile("native")
    assert_allclose(sj.minimize(compiled, [0.5], rule, maxiter=1).x, 0.5 - special.j1(1.0))
    assert runs_machine_code(sj.minimize, compiled, [0.5], rule, maxiter=1)
