"""`Function`: what it accepts, and the worked examples of *Mathematics for Machine Learning*."""

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal

import symjac as sj

x, y, a, t = sp.symbols("x y a t")
i, n, N = sp.symbols("i n N", integer=True)
INNER = x**2 + sp.exp(x**2)


@pytest.mark.parametrize(
    ("expr", "variables", "expected_gradient"),
    [
        ((2 * x + 1) ** 4, [x], [8 * (2 * x + 1) ** 3]),
        ((x + 2 * y**3) ** 2, [x, y], [2 * (x + 2 * y**3), 12 * (x + 2 * y**3) * y**2]),
        (x**2 * y + x * y**3, [x, y], [2 * x * y + y**3, x**2 + 3 * x * y**2]),
        (sp.sin(t) ** 2 + 2 * sp.cos(t), [t], [2 * sp.sin(t) * (sp.cos(t) - 1)]),
        (
            sp.sqrt(INNER) + sp.cos(INNER),
            [x],
            [2 * x * (1 / (2 * sp.sqrt(INNER)) - sp.sin(INNER)) * (1 + sp.exp(x**2))],
        ),
    ],
    ids=["5.5", "5.6", "5.7", "5.8", "5.14"],
)
def test_textbook_scalar_examples(backend, expr, variables, expected_gradient):
    expected_gradient, f = sp.Matrix(expected_gradient), sj.Function(expr, variables)
    assert sp.expand(f.gradient().expr - expected_gradient).is_zero_matrix
    assert f.jacobian().expr == f.gradient().expr.T
    point = [0.7, -0.4][: len(variables)]
    expected = [
        float(entry.subs(dict(zip(variables, point, strict=True)))) for entry in expected_gradient
    ]
    assert_allclose(f.compile(backend).gradient(point), expected)


def test_members_and_shortcuts():
    outputs = [a * x**2 * y, sp.sin(x) + y]
    f = sj.Function(outputs, [x, y])
    outputs.clear()
    assert (f.variables, f.parameters, f.shape, f.jacobian().shape) == ((x, y), (a,), (2,), (2, 2))
    assert f.expr == sp.Matrix([a * x**2 * y, sp.sin(x) + y])
    assert sj.jacobian(f.expr, [x, y]) == sp.Matrix([[2 * a * x * y, a * x**2], [sp.cos(x), 1]])
    assert f.partial(y).expr == sp.Matrix([a * x**2, 1])
    assert f.jacobian([a, x]).expr == f.expr.jacobian([a, x])
    assert sj.gradient(x * y**2, [x, y]) == sp.Matrix([y**2, 2 * x * y])
    assert sj.hessian(x * y**2, [x, y]) == sp.hessian(x * y**2, [x, y])
    assert f.jacobian().jacobian().shape == (2, 2, 2)
    assert_array_equal(f.partial(a)([2, 3], a=1), [12, 0])
    assert_array_equal(f.bind(a=2).jacobian([0, 1]), f.jacobian()([0, 1], a=2))
    with pytest.raises(AttributeError):
        f.variables = (x,)


def test_derivatives_by_arrays_and_entries():
    w, u = sp.IndexedBase("w", shape=(n,)), sp.IndexedBase("u", shape=(2,))
    f = sj.Function(sp.Sum(w[i] ** 2, (i, 0, n - 1)) * u[0] * u[1], w)
    assert f.parameters == (u,) and f.gradient().shape == (n,)
    assert f.partial(w[1])([1, 2], u=[3, 5]) == 60
    assert_array_equal(f.jacobian(u)([1, 2], u=[3, 5]), [25, 15])
    fixed_size = sj.Function(u[0] ** 2 * u[1], u)
    assert_array_equal(fixed_size.jacobian(u)([3, 5]), [30, 9])
    assert fixed_size.partial(u[0]).expr == 2 * u[0] * u[1]


def test_shapeless_array_length_sets_sum_limit():
    data = sp.IndexedBase("data")
    f = sj.Function(sp.Sum(a * (data[i + 1] - data[i]), (i, 0, N - 2)), a)
    assert f.parameters == (data,)
    assert f(2.0, data=[1, 4, 9]) == 16
    one_based = sj.Function(sp.Sum(a * data[i], (i, 1, N)), a)
    assert one_based.parameters == (N, data)


@pytest.mark.parametrize(
    ("expr", "variables", "message"),
    [
        ("x**2", [x], "SymPy expression"),
        ([x, "y"], [x], "SymPy expression"),
        (x, {x, y}, "set"),
        (x, ["x"], "'x'"),
        (x, [x, y, x], "x is listed more than once"),
        (x, [], "at least one variable"),
        (x, [x + y], "must be a symbol"),
        ([], [x], "at least one output"),
        (sp.Eq(x, y), [x], "lhs - rhs"),
        (x**3, [sp.Symbol("x", real=True)], "two different symbols are named x"),
        (sp.Sum(x**i, (i, 0, n)), [x, n], "n is a size"),
        (sp.Sum(x**i, (i, 0, sp.oo)), [x], "finite"),
        (sp.sin(sp.MatrixSymbol("A", 2, 2)), [x], "applyfunc"),
        (sp.MatrixSymbol("v", 5, 1)[::2, :], [x], "slice"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_invalid_definition_raises(expr, variables, message):
    with pytest.raises(sj.SymjacError, match=message):
        sj.Function(expr, variables)


def test_invalid_derivative_raises():
    f = sj.Function([x * a, y], [x, y])
    with pytest.raises(sj.SymjacError, match="exactly one output"):
        f.gradient()
    with pytest.raises(sj.SymjacError, match=r"t is not one of .*\(x, y, a\)"):
        f.partial(t)


def test_result_is_independent_of_derivation_order():
    expr = sum(sp.sin(k * x + y) * sp.exp(x * y / k) for k in range(1, 9))
    first, second = (sj.Function(expr, [x, y]).compile() for _ in range(2))
    points = np.random.default_rng(0).normal(size=(20, 2))
    first.hessian(points)
    assert_array_equal(first.gradient(points), second.gradient(points))


def test_oversized_dense_derivative_raises_before_construction():
    variables = sp.symbols("x:6000")
    f = sj.Function(sp.sin(sp.Add(*variables, evaluate=False), evaluate=False), variables)
    chained = sj.Function([f.expr * v for v in variables], variables)
    with pytest.raises(sj.SymjacError, match=r"about .* operations"):
        chained.compile().jacobian(np.zeros(6000))
