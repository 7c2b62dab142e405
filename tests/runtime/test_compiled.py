"""Shapes, batches, parameters and errors of `Compiled`, against SymPy's own evaluation."""

from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import solve_ivp

import symjac as sj

x, y, a, t = sp.symbols("x y a t")
OUTPUTS = sp.Matrix([a * x**2 * y, sp.sin(x) + y, 7])


def evaluate_with_sympy(matrix, point, scale=3.0):
    return np.array(matrix.subs({x: point[0], y: point[1], a: scale}), float)


@pytest.fixture
def vector_function(backend):
    return sj.Function(OUTPUTS, [x, y]).compile(backend)


@pytest.fixture
def scalar_function(backend):
    return sj.Function(a * x**3 * sp.exp(y), [x, y]).compile(backend).bind(a=3.0)


def test_vector_function_methods_match_sympy(vector_function):
    compiled, point = vector_function.bind(a=3.0), [0.7, -1.2]
    value, jacobian = (
        evaluate_with_sympy(OUTPUTS, point)[:, 0],
        evaluate_with_sympy(OUTPUTS.jacobian([x, y]), point),
    )
    for _ in range(2):  # the second call takes the fast path
        assert_allclose(compiled(point), value)
        assert_allclose(compiled.jacobian(point), jacobian)
        assert_allclose(np.column_stack(compiled.value_and_jacobian(point)), np.c_[value, jacobian])
        assert_allclose(compiled.jvp(np.array(point), np.array([1.0, 2.0])), jacobian @ [1, 2])
        assert_allclose(compiled.vjp(np.array(point), np.array([1.0, 2, 3])), [1, 2, 3] @ jacobian)
        assert_allclose(compiled.sparse_jacobian(point).toarray(), jacobian)
    assert compiled.sparse_jacobian(point).nnz == 4


def test_scalar_function_methods_match_sympy(scalar_function):
    expr, point = sp.Matrix([a * x**3 * sp.exp(y)]), [0.7, -1.2]
    gradient, hessian = (
        evaluate_with_sympy(expr.jacobian([x, y]), point)[0],
        evaluate_with_sympy(sp.hessian(expr, [x, y]), point),
    )
    value, actual_gradient = scalar_function.value_and_gradient(point)
    assert type(value) is type(scalar_function(point)) is np.float64
    assert_allclose(value, evaluate_with_sympy(expr, point)[0, 0])
    assert_allclose(
        [actual_gradient, scalar_function.gradient(point), scalar_function.jacobian(point)],
        [gradient] * 3,
    )
    assert_allclose(scalar_function.hessian(point), hessian)
    assert_allclose(scalar_function.hvp(point, [1, -2]), hessian @ [1, -2])
    assert_allclose(scalar_function.sparse_hessian(point).toarray(), hessian)


@pytest.mark.parametrize(
    ("expr", "variables", "point", "shape"),
    [
        (x**2, x, 1.0, ()),
        (x**2, [x], [1.0], (1,)),
        ([x**2], x, 1.0, (1,)),
        (sp.Matrix([[x * y]]), [x, y], [1, 2], (1, 2)),
        (sp.Matrix([[x, y, 0], [1, x * y, y]]), [x, y], [1, 2], (2, 3, 2)),
        (sp.Array([[[x], [y]]]), [x, y], [1, 2], (1, 2, 1, 2)),
        (sp.S(4), [x, y], [1, 2], (2,)),
    ],
)
def test_jacobian_shape_is_output_shape_then_variable_shape(backend, expr, variables, point, shape):
    compiled = sj.Function(expr, variables).compile(backend)
    assert compiled.jacobian(point).shape == shape
    for batch in [(1,), (4,), (2, 3), (0,)]:
        points = np.broadcast_to(point, batch + np.shape(point))
        assert_array_equal(
            compiled.jacobian(points), np.broadcast_to(compiled.jacobian(point), batch + shape)
        )


def test_one_by_one_matrix_has_gradient_and_hessian(backend):
    compiled = sj.Function(sp.Matrix([x * y**2]), [x, y]).compile(backend)
    assert compiled([2, 3]).shape == (1,)
    assert compiled.value_and_gradient([2, 3])[0].shape == ()
    assert_array_equal(compiled.gradient([2, 3]), [9, 12])
    assert_array_equal(compiled.hessian([2, 3]), [[0, 6], [6, 4]])


def test_points_and_parameters_broadcast(vector_function):
    points, scales = np.random.default_rng(0).normal(size=(4, 1, 2)), np.array([1.0, 2.0, 3.0])
    expected = [
        [evaluate_with_sympy(OUTPUTS.jacobian([x, y]), p[0], s) for s in scales] for p in points
    ]
    assert_allclose(vector_function.jacobian(points, a=scales), expected)
    assert_allclose(vector_function.jacobian(points[0, 0], a=scales), expected[0])
    directions = np.eye(2)
    assert_allclose(vector_function.jvp(points[0, 0], directions, a=1.0), expected[0][0].T)


def test_batch_spanning_several_blocks_matches_numpy(vector_function):
    p, q = points = np.random.default_rng(0).normal(size=(2, 40_001))
    expected = np.stack([3 * p**2 * q, np.sin(p) + q, 7 + 0 * p], -1)
    assert_allclose(vector_function(points.T, a=3), expected, atol=1e-14)


def test_keywords_override_bound_values_on_repeated_calls(vector_function):
    compiled = vector_function.bind(a=3.0)
    assert [compiled([1, 1], a=s)[0] for s in (1.0, 2, np.float64(5), Fraction(1, 2))] == [
        1,
        2,
        5,
        0.5,
    ]
    assert compiled([1, 1])[0] == 3
    assert compiled.parameters == () and vector_function.parameters == (a,)


def test_bind_does_not_recompile(monkeypatch):
    compiled = sj.Function(OUTPUTS, [x, y]).compile()
    compiled.jacobian([1, 2], a=1)
    monkeypatch.setattr(sp, "lambdify", None)
    assert compiled.bind({a: 2.0}).jacobian([1, 2])[0, 0] == 8


def test_results_do_not_alias_arguments_or_each_other(backend):
    n = sp.Symbol("n", integer=True)
    v = sp.MatrixSymbol("v", n, 1)
    compiled, point = sj.Function(v, v).compile(backend), np.arange(3.0)
    point.flags.writeable = False
    first, second = compiled(point), compiled(point)
    assert first.flags.writeable and first.flags.c_contiguous
    assert not np.shares_memory(first, point) and not np.shares_memory(first, second)


@pytest.mark.parametrize(
    "point",
    [
        (1, 2),
        np.array([1, 2], np.int8),
        np.array([1, 2], np.float32),
        np.array([1, 2], ">f8"),
        np.array([1.0, 9.0, 2.0])[::2],
        np.array([2.0, 1.0])[::-1],
        np.ma.array([1.0, 2.0]),
        [True, Decimal(2)],
        [sp.S.One, Fraction(2)],
        sp.Matrix([1, 2]),
        {x: 1, "y": 2},
        pd.Series([1, 2]),
        pd.Series({"y": 2, "x": 1}),
    ],
    ids=lambda point: type(point).__name__,
)
def test_jacobian_is_independent_of_point_container(vector_function, point):
    compiled = vector_function.bind(a=3)
    expected = compiled.jacobian(np.array([1.0, 2.0]))
    assert_array_equal(compiled.jacobian(point), expected)


@pytest.mark.parametrize(
    ("point", "parameters", "message"),
    [
        ([1, 2, 3], {"a": 1}, r"point has 3 values but f has 2 variables \(x, y\).*\(N, 2\)"),
        (np.ones((2, 1)), {"a": 1}, r"shape \(2, 1\)"),
        (1.0, {"a": 1}, "2 variables"),
        ([1, 2], {}, "parameter a"),
        ([1, 2], {"a": 1, "b": 2}, "b is not a parameter"),
        ([1, 2], {"a": 1, "x": 2}, "x is a variable"),
        ([1, "2"], {"a": 1}, "text '2' in row 1"),
        ([1, None], {"a": 1}, "missing value in row 1"),
        ([1, 2j], {"a": 1}, "complex"),
        ([[1, 2], [3]], {"a": 1}, "ragged"),
        ([1, t], {"a": 1}, "an expression"),
        ({x: 1}, {"a": 1}, "no value for the variable y"),
        ({x: 1, y: 2, t: 3}, {"a": 1}, "gives t"),
        (np.ones((3, 2)), {"a": [1, 2]}, r"point has \(3,\), a has \(2,\)"),
        ([1, 2], {"a": np.ma.array([1, 2], mask=[0, 1])}, "a has a masked value in row 1"),
    ],
)
def test_error_names_invalid_argument(vector_function, point, parameters, message):
    vector_function([1.0, 2.0], a=1.0)
    with pytest.raises(sj.SymjacError, match=message):
        vector_function(point, **parameters)


def test_scalar_point_is_accepted_for_one_listed_variable(backend):
    compiled = sj.Function(x**2, [x]).compile(backend)
    assert (
        compiled.gradient(3).tolist()
        == compiled.gradient(3.0).tolist()
        == compiled.gradient([3.0]).tolist()
        == [6]
    )


def test_invalid_calls_and_bindings_raise(vector_function):
    with pytest.raises(sj.SymjacError, match="different pandas indexes"):
        vector_function({x: pd.Series([1, 2]), y: pd.Series([1, 2], [1, 0])}, a=1)
    with pytest.raises(sj.SymjacError, match="exactly one output"):
        vector_function.gradient([1, 2], a=1)
    with pytest.raises(sj.SymjacError, match="one point"):
        vector_function.sparse_jacobian(np.ones((3, 2)), a=1)
    with pytest.raises(sj.SymjacError, match="assumptions"):
        vector_function.bind({sp.Symbol("a", positive=True): 1})
    with pytest.raises(sj.SymjacError, match="twice"):
        vector_function.bind({a: 1}, a=2)
    with pytest.raises(sj.SymjacError, match="backend"):
        vector_function.function.compile("fortran")
    with pytest.raises(sj.SymjacError, match="different pandas indexes"):
        sj.Function(a * t * x, x).bind(a=pd.Series([1, 2]), t=pd.Series([1, 2], [1, 0]))


@pytest.mark.parametrize(
    "expr",
    [
        1 / x,
        sp.log(x),
        sp.sqrt(x),
        x**y,
        sp.exp(y * x),
        sp.Max(x, y),
        sp.Mod(y, x),
        sp.floor(x) / y,
    ],
)
def test_point_and_batch_agree_on_nonfinite_values(backend, expr):
    compiled = sj.Function(expr, [x, y]).compile(backend)
    values = [0.0, -1.5, 2.0, 900.0, np.inf, -np.inf, np.nan]
    points = [[p, q] for p in values for q in values]
    for method in (compiled, compiled.gradient):
        assert_allclose([method(point) for point in points], method(points), 1e-14)


def test_division_is_correctly_rounded(backend):
    compiled = sj.Function([sp.floor(x / y), sp.floor(x / 49)], [x, y]).compile(backend)
    assert_array_equal(compiled([49, 49]), [1, 1])
    assert_array_equal(compiled([[49, 49]] * 2), np.ones((2, 2)))


def test_generated_source_omits_symbol_names():
    code_symbol = sp.Symbol("__import__('os')")
    compiled = sj.Function(sp.sin(code_symbol) * a, [code_symbol]).compile()
    compiled.gradient([1.0], a=2.0)
    assert "cos(" in compiled.source and "import" not in compiled.source


@pytest.mark.parametrize("options", [{}, {"vectorized": True}])
def test_ode_callables_work_with_solve_ivp(backend, options):
    compiled = sj.Function([-a * (x - sp.cos(t)), x], [x, y]).compile(backend).bind(a=1000.0)
    fun, jac = compiled.ode(t)
    final_value = solve_ivp(
        fun, (0, 1), [1, 0], "Radau", jac=jac, rtol=1e-9, atol=1e-11, **options
    ).y[0, -1]
    assert_allclose(final_value, (1e6 * np.cos(1) + 1e3 * np.sin(1)) / (1e6 + 1), 1e-7)
    with pytest.raises(sj.SymjacError, match="bind a"):
        compiled.function.compile().ode(t)


def test_fast_path_accepts_all_plain_types(backend):
    u, v, k = sp.symbols("u v k")
    compiled = sj.Function(k * u * v, [u, v]).compile(backend)
    compiled(np.array([1.0, 2.0]), k=3.0)
    for point in ([2, 3], (2.0, 3), np.array([2, 3], np.float32), [np.int8(2), sp.Integer(3)]):
        for factor in (2, 2.0, np.float64(2), np.array(2.0), np.float32(2)):
            assert compiled(point, k=factor) == 12
    assert compiled([1, 1], k=10**400) == np.inf
    assert compiled([2, 3], k=[1, 2]).tolist() == [6, 12]
    for point, message in (([1, "2"], "text"), ([1, None], "missing"), ([1, [2]], "ragged")):
        with pytest.raises(sj.SymjacError, match=f"point .*{message}"):
            compiled(point, k=[1, 2])


def test_alternating_bindings_and_shapes_match_numpy(backend):
    i, k, n = sp.symbols("i k n", integer=True)
    w, table = sp.MatrixSymbol("w", 2, 1), sp.IndexedBase("table")
    compiled = sj.Function(a * x * w[1, 0] + table[k] + sp.Sum(x**i, (i, 1, n)), x).compile(backend)
    rng = np.random.default_rng(0)
    for _ in range(60):
        point, scale = (rng.normal(size=[(), (1,), (3,)][rng.integers(3)]) for _ in range(2))
        weights, entries = rng.normal(size=[(2,), (2, 1)][rng.integers(2)]), rng.normal(size=3)
        index, term_count = rng.integers(3), rng.integers(1, 3)
        expected = (
            scale * point * weights.flat[1] + entries[index] + point + (term_count - 1) * point**2
        )
        sized = compiled.bind(k=index, n=term_count)
        for factor in (1, 2):
            bound = sized.bind(w=weights / factor, a=scale * factor, table=entries)
            np.testing.assert_allclose(bound(point), expected, strict=True)
            np.testing.assert_allclose(bound(point, a=scale * factor), expected, strict=True)
    with pytest.raises(sj.SymjacError, match="index 3 is outside"):
        bound.bind(k=3)(point)
    with pytest.raises(sj.SymjacError, match="outside"):
        bound.bind(table=[])(point)
