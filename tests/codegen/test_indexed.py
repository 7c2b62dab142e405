"""Array kernels against hand-written NumPy, at sizes that span several blocks."""

import tracemalloc

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import rosen, rosen_der, rosen_hess

import symjac as sj
from tests.benchmarks import indexed

i, j, n, N = sp.symbols("i j n N", integer=True)
x = sp.IndexedBase("x", shape=(n,))
y, group = sp.IndexedBase("y"), sp.IndexedBase("group")
A, v = sp.MatrixSymbol("A", n, n), sp.MatrixSymbol("v", n, 1)
ROSENBROCK = sp.Sum(100 * (x[i + 1] - x[i] ** 2) ** 2 + (1 - x[i]) ** 2, (i, 0, n - 2))
rng = np.random.default_rng(0)


@pytest.mark.parametrize(
    "build",
    [
        lambda: indexed.build_logistic(9001, 20),
        lambda: indexed.build_softmax(7001, 11, 4),
        lambda: indexed.build_network(5001, 7, 17),
        lambda: indexed.build_network(5001, 7, 17, relu=True),
        lambda: indexed.build_gaussian(30),
        lambda: indexed.build_rosenbrock(50_001),
    ],
    ids=["logistic", "softmax", "tanh", "relu", "gaussian", "rosenbrock"],
)
def test_models_match_hand_written_gradients(backend, build):
    loss, variables, values, start, compute_expected = build()
    compiled = sj.Function(loss, variables).compile(backend).bind(values)
    for actual, expected in zip(
        compiled.value_and_gradient(start), compute_expected(start), strict=True
    ):
        assert_allclose(actual, expected, 1e-9, 1e-9)
    assert_allclose(
        compiled.gradient(np.stack([2 * start, start]))[1], compute_expected(start)[1], 1e-9, 1e-9
    )


def test_one_compilation_handles_all_sizes(backend):
    compiled = sj.Function(ROSENBROCK, x).compile(backend)
    for size in (5, 2, 40):
        point = rng.normal(size=size)
        assert_allclose(compiled(point), rosen(point))
        assert_allclose(compiled.gradient(point), rosen_der(point))
        assert_allclose(compiled.hessian(point), rosen_hess(point))
        assert_allclose(compiled.sparse_hessian(point).toarray(), rosen_hess(point))
        assert compiled.sparse_hessian(point).nnz == 3 * size - 2
    assert compiled([3.0]) == 0 and compiled.gradient([3.0]) == [0]
    assert len(compiled.kernel_cache.kernels) == 5


@pytest.mark.parametrize(
    ("term", "compute_expected"),
    [
        (x[i] * x[sp.Mod(i + 1, n)], lambda p: np.roll(p, 1) + np.roll(p, -1)),
        (x[i] * x[sp.Mod(i - 3, n)], lambda p: np.roll(p, 3) + np.roll(p, -3)),
        (x[i] * x[n - 1 - i], lambda p: 2 * p[::-1]),
        (i * x[i] ** 2, lambda p: 2 * np.arange(len(p)) * p),
        (x[i] * x[0], lambda p: p[0] + np.r_[p.sum(), 0 * p[1:]]),
        (
            sp.Piecewise((x[i - 1] * x[i], i > 0), (0, True)),
            lambda p: np.r_[p[1:], 0] + np.r_[0, p[:-1]],
        ),
        (x[sp.floor(i / 2)], lambda p: np.bincount(np.arange(len(p)) // 2, minlength=len(p))),
    ],
)
def test_index_patterns(backend, term, compute_expected):
    compiled = sj.Function(sp.Sum(term, (i, 0, n - 1)), x).compile(backend)
    for size in (1, 2, 7, 40_001):
        point = rng.uniform(1, 2, size)
        assert_allclose(compiled.gradient(point), compute_expected(point))


def test_integer_data_as_indices(backend):
    loss = sp.Sum((x[group[i]] - y[i]) ** 2, (i, 0, N - 1))
    groups, targets, point = (
        rng.integers(5, size=40_001),
        rng.normal(size=40_001),
        rng.normal(size=5),
    )
    compiled = sj.Function(loss, x).compile(backend).bind(group=groups, y=targets)
    assert_allclose(compiled.gradient(point), np.bincount(groups, 2 * (point[groups] - targets)))
    assert_allclose(compiled.sparse_hessian(point).toarray(), np.diag(2 * np.bincount(groups)))
    other = compiled.bind(group=[4, 4], y=[0, 0]).sparse_hessian(point)
    assert_array_equal(other.toarray(), np.diag([0, 0, 0, 0, 4]))
    for invalid_indices, message in (
        ([0, 5], "index 5 is outside x"),
        ([-1, 0], "wrap"),
        ([0.5, 1], "0.5"),
    ):
        with pytest.raises(sj.SymjacError, match=message):
            compiled(point, group=invalid_indices, y=[0, 0])


def test_function_of_row_sum_uses_two_passes(backend):
    mean = sp.Sum(y[j] * x[0], (j, 0, N - 1)) / N
    compiled = sj.Function(sp.Sum((y[i] * x[0] - mean) ** 2, (i, 0, N - 1)), x).compile(backend)
    values = rng.normal(size=50_001)
    assert_allclose(compiled.gradient([3.0], y=values), [6 * values.var() * len(values)])


def test_row_sum_has_bounded_memory(backend):
    loss, w, values, start, _ = indexed.build_logistic(400_000, 5)
    compiled = sj.Function(loss, w).compile(backend).bind(values)
    compiled.value_and_gradient(start)
    tracemalloc.start()
    compiled.value_and_gradient(start)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400_000 * 8 / 2


def test_masked_rows_may_contain_nan(backend):
    X = sp.IndexedBase("X", shape=(N, n))
    term = sp.Piecewise((sp.Sum(X[i, j] * x[j], (j, 0, n - 1)) ** 2, y[i] > 0), (0, True))
    compiled = sj.Function(sp.Sum(term, (i, 0, N - 1)), x).compile(backend)
    compiled = compiled.bind(X=[[1, 2], [np.nan, np.inf]], y=[1, -1])
    assert_array_equal(compiled.gradient([1, 1]), [6, 12])
    assert_array_equal(compiled.hessian([1, 1]), [[2, 4], [4, 8]])


def test_inverse_times_vector_compiles_to_solve():
    compiled = sj.Function(v.T * A.I * v, v).compile()
    matrix, point = rng.normal(size=(4, 4)), rng.normal(size=4)
    inverse = np.linalg.inv(matrix)
    assert_allclose(compiled.gradient(point[:, None], A=matrix), (inverse + inverse.T) @ point)
    assert "solve(" in compiled.source and "inverse(" not in compiled.source


def test_large_and_singular_determinants(backend):
    logdet = sj.Function(sp.log(sp.Determinant(A)), A).compile(backend)
    assert_allclose(logdet(1e3 * np.eye(200)), 200 * np.log(1e3))
    det = sj.Function(sp.Determinant(A), A).compile(backend)
    assert_allclose(det.gradient([[1, 2], [2, 4]]), [[4, -2], [-2, 1]])
    inverses = sj.Function(A.I, A).compile(backend)([np.zeros((2, 2)), 2 * np.eye(2)])
    assert np.isnan(inverses[0]).all() and (inverses[1] == np.eye(2) / 2).all()


def test_triangular_sum_has_triangular_sparsity(backend):
    compiled = sj.Function(sj.vector(sp.Sum(x[j] ** 2, (j, 0, i)), (i, 0, n - 1)), x).compile(
        backend
    )
    jacobian = compiled.sparse_jacobian(np.ones(4))
    assert_array_equal(jacobian.toarray(), 2 * np.tri(4))
    assert jacobian.nnz == 10


def test_symbolic_size_blocks_require_mapping(backend):
    b = sp.Symbol("b")
    compiled = sj.Function(b * v.T * A * v, [A, b, v]).compile(backend)
    point = {A: [[1, 2], [3, 4]], b: 2, v: [1, 1]}
    assert_array_equal(compiled.gradient(point), [2, 2, 2, 2, 10, 14, 26])
    with pytest.raises(sj.SymjacError, match="mapping"):
        compiled(np.ones(7))
    with pytest.raises(sj.SymjacError, match="v has length 3, but should have 2"):
        compiled({**point, v: [1, 1, 1]})


@pytest.mark.parametrize(
    ("expr", "parameters", "message"),
    [
        (sp.Sum(x[i - 1], (i, 0, n - 1)), {}, "index -1 is outside x"),
        (sp.Sum(x[i + 1], (i, 0, n - 1)), {}, "index 3 is outside x"),
        (x[3], {}, "index 3 is outside x"),
        (sp.Sum(sp.Piecewise((x[i - 2], i > 0), (0, True)), (i, 0, n - 1)), {}, "index -1"),
        (
            sp.Sum(x[i] * y[i], (i, 0, n - 1)),
            {"y": [1, 2]},
            "has length 3, but should have 2.*from y",
        ),
        (sp.Sum(x[i], (i, 0, n - 1)), {"n": 4}, "n = 4 from the value passed"),
        (sp.Sum(x[i], (i, 0, N - 1)), {}, "parameter N"),
        (sp.Sum(x[i], (i, 0, N - 1)), {"N": 1.5}, "whole number"),
        (sp.Sum(x[i], (i, 0, N - 1)), {"N": 4}, "index 3 is outside x"),
        (y[sp.floor(x[0])], {"y": [1.0]}, "index 1 is outside y"),
    ],
    ids=str,
)
def test_invalid_size_or_index_error_names_array(backend, expr, parameters, message):
    with pytest.raises(sj.SymjacError, match=message):
        sj.Function(expr, x).compile(backend).gradient(np.ones(3), **parameters)


def test_read_in_empty_sum_does_not_raise(backend):
    compiled = sj.Function(sp.Sum(x[i] * x[2], (i, 0, n - 3)), x).compile(backend)
    assert_array_equal(compiled.gradient([1, 2]), [0, 0])
    assert_array_equal(compiled.gradient([1, 2, 3]), [3, 0, 1])


def test_oversized_dense_result_error_suggests_sparse_method(backend):
    f = sj.Function(ROSENBROCK, x)
    for dense in (f.compile(backend).hessian, f.hessian().compile(backend)):
        with pytest.raises(sj.SymjacError, match="sparse_hessian"):
            dense(np.ones(10**6))


def test_oversized_range_raises(backend):
    with pytest.raises(sj.SymjacError, match="limit"):
        sj.Function(sp.Sum(x[0] / i**2, (i, 1, N)), x).compile(backend)([1.0], N=10**15)


def test_sliding_window(backend):
    w = sp.IndexedBase("w", shape=(N,))
    loss = sp.Sum(sp.Sum(w[j] * x[i + j], (j, 0, N - 1)) ** 2, (i, 0, n - N)) / 2
    signal, taps = rng.normal(size=20_001), rng.normal(size=5)
    filtered = np.correlate(signal, taps)
    expected = np.r_[np.convolve(filtered, taps), np.correlate(signal, filtered)]
    compiled = sj.Function(loss, [x, w]).compile(backend)
    assert_allclose(compiled.gradient({x: signal, w: taps}), expected, 1e-9, 1e-9)


def test_pair_potential(backend):
    p = sp.IndexedBase("p", shape=(n, 3))
    k = sp.Symbol("k", integer=True)
    energy = sp.Sum(
        1 / sp.Sum((p[i, k] - p[j, k]) ** 2, (k, 0, 2)), (j, i + 1, n - 1), (i, 0, n - 1)
    )
    points = rng.normal(size=(601, 3))
    displacements = points[:, None] - points
    squared = (displacements**2).sum(-1) + np.diag(np.full(601, np.inf))
    value, gradient = sj.Function(energy, p).compile(backend).value_and_gradient(points)
    assert_allclose(value, (1 / squared).sum() / 2)
    assert_allclose(gradient, (-2 * displacements / squared[..., None] ** 2).sum(1), 1e-9)


def test_diagonal_matrices_are_not_materialized(backend):
    compiled = sj.Function(v.T * (2 * sp.Identity(n) + sp.DiagMatrix(v)) * v, v).compile(backend)
    point = rng.normal(size=10**6)
    assert_allclose(compiled.gradient(point), 4 * point + 3 * point**2, 1e-9, 1e-12)


def test_explicit_matrix_with_matrix_symbols(backend):
    u, a = sp.MatrixSymbol("u", 3, 1), sp.Symbol("a")
    matrix = sp.Matrix([[1, 2, 0], [0, sp.pi, a], [-4, 0, sp.Rational(1, 3)]])
    numbers = np.array(matrix.subs(a, 5), float)
    compiled = sj.Function(u.T * matrix * u, u).compile(backend).bind(a=5)
    assert_allclose(compiled.hessian(np.ones((2, 3))), [numbers + numbers.T] * 2)


PREFIX_SUM_LIMITS = {
    "up to": lambda i, n: (0, i),
    "before": lambda i, n: (0, i - 1),
    "well before": lambda i, n: (1, i - 3),
    "from": lambda i, n: (i, n - 1),
    "after": lambda i, n: (i + 1, n - 1),
    "mirrored": lambda i, n: (0, n - 1 - i),
    "strided": lambda i, n: (2 * i, n - 1),
}


@pytest.mark.parametrize("limits", PREFIX_SUM_LIMITS.values(), ids=PREFIX_SUM_LIMITS)
def test_prefix_sum_is_correct_in_linear_time(backend, limits):
    i, j, n = sp.symbols("i j n", integer=True)
    x, y = sp.IndexedBase("x", shape=(n,)), sp.IndexedBase("y", shape=(n,))
    inner = sp.Sum(y[i] * x[j] ** 2, (j, *limits(i, n)))
    compiled = sj.Function(sp.Sum(sp.sin(inner), (i, 0, n - 1)), x).compile(backend)
    rng = np.random.default_rng(0)
    for size in (0, 1, 2, 7, 600):
        point, weights = rng.normal(size=(2, size))
        first, last = limits(np.arange(size)[:, None], size)
        matrix = weights[:, None] * ((np.arange(size) >= first) & (np.arange(size) <= last))
        sums = matrix @ point**2
        value, gradient = compiled.value_and_gradient(point, y=weights)
        assert value == pytest.approx(np.sin(sums).sum(), abs=1e-9)
        np.testing.assert_allclose(gradient, 2 * point * (np.cos(sums) @ matrix), atol=1e-8)
    # A quadratic algorithm would take hours at this size.
    assert compiled.gradient(np.zeros(10**6), y=np.ones(10**6)).shape == (10**6,)


def test_empty_prefix_sum_ignores_its_factor(backend):
    i, j, n = sp.symbols("i j n", integer=True)
    x = sp.IndexedBase("x", shape=(n,))
    mean = sp.Sum(x[j] / i, (j, 0, i - 1))
    compiled = sj.Function(sp.Sum(mean**2, (i, 0, n - 1)), x).compile(backend)
    value, gradient = compiled.value_and_gradient([2.0, 4.0, np.nan])
    assert (value, gradient.tolist()) == (13, [7, 3, 0])


@pytest.mark.parametrize("step", [1, -1, 2])
@pytest.mark.parametrize("taps, outputs", [(3, 9), (9, 3), (4, 9000), (17_000, 5), (1, 1)])
def test_filter_matches_matrix_form(backend, step, taps, outputs):
    i, k, m, n = sp.symbols("i k m n", integer=True)
    w, x = sp.IndexedBase("w", shape=(m,)), sp.IndexedBase("x")
    shift = m - 1 if step < 0 else 0
    loss = sp.Sum(sp.Sum(w[k] * x[i + step * k + shift], (k, 0, m - 1)) ** 2, (i, 0, n - 1))
    rng = np.random.default_rng(0)
    weights, samples = rng.normal(size=taps), rng.normal(size=2 * (outputs + 2 * taps))
    indices = np.arange(outputs)[:, None] + step * np.arange(taps) + (taps - 1 if step < 0 else 0)
    for signal in (samples, samples[::2]):
        value, gradient = (
            sj.Function(loss, w).compile(backend).value_and_gradient(weights, x=signal, n=outputs)
        )
        filtered = signal[indices] @ weights
        assert value == pytest.approx(filtered @ filtered)
        np.testing.assert_allclose(gradient, 2 * filtered @ signal[indices])


def test_condition_hoisted_out_of_sum_by_sympy_raises(backend):
    i, j, n = sp.symbols("i j n", integer=True)
    x, t = sp.IndexedBase("x", shape=(n,)), sp.IndexedBase("t", shape=(n,))

    def build_risk_set_loss(weight):
        return sp.Sum(sp.log(sp.Sum(weight * sp.exp(x[j]), (j, 0, n - 1))), (i, 0, n - 1))

    with pytest.raises(sj.SymjacError, match="condition on j stands outside"):
        sj.Function(build_risk_set_loss(sp.Piecewise((1, t[j] >= t[i]), (0, True))), x)
    compiled = sj.Function(build_risk_set_loss(sp.Heaviside(t[j] - t[i], 1)), x).compile(backend)
    assert compiled(np.log([1, 2, 4]), t=[2, 1, 2]) == pytest.approx(np.log(5 * 7 * 5))
