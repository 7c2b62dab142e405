import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose

import symjac as sj
from symjac.data.chunks import add_results
from symjac.lowering.method import Method
from symjac.optimize.problem import Problem

i, j, k, N, M = sp.symbols("i j k N M", integer=True)
a, b, t, u = sp.symbols("a b t u")
w, v = sp.IndexedBase("w", shape=(3,)), sp.IndexedBase("v", shape=(N,))
X, y = sp.IndexedBase("X", shape=(N, 3)), sp.IndexedBase("y", shape=(N,))
group, shapeless = sp.IndexedBase("group", shape=(N,)), sp.IndexedBase("bare")
A, c, q = sp.MatrixSymbol("A", N, 3), sp.MatrixSymbol("c", N, 1), sp.MatrixSymbol("q", 3, 1)
W, Y = sp.MatrixSymbol("W", 3, 2), sp.MatrixSymbol("Y", N, 2)
row = sp.IndexedBase("row", shape=(3,))

ROWS = 23
rng = np.random.default_rng(0)
TABLE, VALUES, PAIRS = rng.normal(size=(ROWS, 3)), rng.normal(size=ROWS), rng.normal(size=(ROWS, 2))
GROUPS, OTHER = rng.integers(0, 3, ROWS), rng.normal(size=ROWS)
COLUMNS = {X: TABLE, A: TABLE, row: TABLE, y: VALUES, c: VALUES, t: VALUES, shapeless: VALUES}
COLUMNS |= {group: GROUPS, Y: PAIRS, u: OTHER}


def sum_over_rows(term):
    return sp.Sum(term, (i, 0, N - 1))


score = sp.Sum(X[i, j] * w[j], (j, 0, 2))
squares, penalty = sum_over_rows((score - y[i]) ** 2), sp.Sum(w[j] ** 2, (j, 0, 2))
error = A * q - c


def compute_rss(p):
    return ((TABLE @ p - VALUES) ** 2).sum()


# The expression, its variables and their size, its data, and its value in NumPy.
ADDITIVE = {
    "one example": ((a * t - u) ** 2 + b**2, [a, b], 2, [t, u],
                    lambda p: ((p[0] * VALUES - OTHER) ** 2 + p[1] ** 2).sum()),
    "one example's vector": ((sp.Sum(row[j] * w[j], (j, 0, 2)) - t) ** 2, w, 3, [row, t],
                             compute_rss),
    "sum": (squares, w, 3, [X, y], compute_rss),
    "penalised mean": (squares / N + penalty / 2, w, 3, [X, y],
                       lambda p: compute_rss(p) / ROWS + p @ p / 2),
    "two sums": (squares - 3 * sp.Sum(w[0] * y[k], (k, 0, N - 1)) + 7, w, 3, [X, y],
                 lambda p: compute_rss(p) - 3 * p[0] * VALUES.sum() + 7),
    "likelihood": (N * w[0] + squares * sp.exp(-2 * w[0]) / 2, w, 3, [X, y],
                   lambda p: ROWS * p[0] + compute_rss(p) * np.exp(-2 * p[0]) / 2),
    "from one": (sp.Sum((a - y[i - 1]) ** 2, (i, 1, N)), [a], 1, [y],
                 lambda p: ((p[0] - VALUES) ** 2).sum()),
    "no shape": (sum_over_rows((a - shapeless[i]) ** 2), [a], 1, [shapeless],
                 lambda p: ((p[0] - VALUES) ** 2).sum()),
    "row number": (sum_over_rows((a * i / N - y[i]) ** 2), [a], 1, [y],
                   lambda p: ((p[0] * np.arange(ROWS) / ROWS - VALUES) ** 2).sum()),
    "lookup": (sum_over_rows((w[group[i]] - y[i]) ** 2), w, 3, [group, y],
               lambda p: ((p[GROUPS] - VALUES) ** 2).sum()),
    "a variable for each row": (
        sum_over_rows((v[i] - y[i]) ** 2) + sp.Sum((v[i + 1] - v[i]) ** 2, (i, 0, N - 2)),
        v, ROWS, [y],
        lambda p: ((p - VALUES) ** 2).sum() + (np.diff(p) ** 2).sum()),
    "rows inside": (sp.Sum(sum_over_rows((X[i, j] - w[j]) ** 2) * (j + 1), (j, 0, 2)), w, 3, [X],
                    lambda p: ((TABLE - p) ** 2 * [1, 2, 3]).sum()),
    "branches": (sum_over_rows(sp.Piecewise((a * y[i], y[i] > 0), (a**2, True))), [a], 1, [y],
                 lambda p: np.where(VALUES > 0, p[0] * VALUES, p[0] ** 2).sum()),
    "matrix": (error.T * error, q, 3, [A, c], compute_rss),
    "penalised matrix mean": (error.T * error / N + q.T * q, q, 3, [A, c],
                              lambda p: compute_rss(p) / ROWS + p @ p),
    "multiplied out": (q.T * A.T * A * q - 2 * c.T * A * q + c.T * c, q, 3, [A, c], compute_rss),
    "trace": (sp.Trace((A * W - Y).T * (A * W - Y)), [W], 6, [A, Y],
              lambda p: ((TABLE @ p.reshape(3, 2) - PAIRS) ** 2).sum()),
    "trace over rows": (sp.Trace((A * W - Y) * (A * W - Y).T), [W], 6, [A, Y],
                        lambda p: ((TABLE @ p.reshape(3, 2) - PAIRS) ** 2).sum()),
    "applyfunc": (c.T * (A * q).applyfunc(sp.tanh), q, 3, [A, c],
                  lambda p: VALUES @ np.tanh(TABLE @ p)),
}  # fmt: skip


@pytest.mark.parametrize("name", ADDITIVE)
def test_batches_of_epoch_sum_to_full_objective(backend, name):
    expr, variables, size, symbols, expected = ADDITIVE[name]
    x, direction = np.random.default_rng(1).normal(size=(2, size))
    data = {symbol: COLUMNS[symbol] for symbol in symbols}
    problem = Problem(sj.Function(expr, variables).compile(backend), x, data)
    batches = np.split(np.random.default_rng(2).permutation(ROWS), [1, 9, 17])
    assert_allclose(problem.get_kernel(Method.VALUE_AND_GRADIENT)(x)[0], expected(x), rtol=1e-12)
    for method, arguments in [(Method.VALUE_AND_GRADIENT, [x]), (Method.HVP, [x, direction])]:
        full_batch = np.hstack(problem.get_kernel(method)(*arguments))
        gathered = [
            problem.chunk_evaluator.evaluate_chunk(method, arguments, problem.chunks.gather_rows(r))
            for r in batches
        ]
        for parts in (gathered, [problem.get_batch_kernel(method)(*arguments, r) for r in batches]):
            total = add_results(add_results(*parts[:2]), add_results(*parts[2:]))
            assert_allclose(np.hstack(total), full_batch, rtol=1e-11, atol=1e-12)


def test_batch_uses_its_rows_and_weighted_penalty(backend):
    f = sj.Function(squares / N + penalty, w).compile(backend)
    x, rows = np.array([1.0, -2.0, 0.5]), np.array([20, 3, 7])
    value, _ = Problem(f, x, {X: TABLE, y: VALUES}).get_batch_kernel(Method.VALUE_AND_GRADIENT)(
        x, rows
    )
    assert_allclose(value, (((TABLE @ x - VALUES)[rows] ** 2).sum() + 3 * x @ x) / ROWS)


def test_bound_array_is_indexed_by_batch_rows(backend):
    f = sj.Function(squares, w).compile(backend).bind({y: VALUES})
    x, rows = np.ones(3), np.array([20, 3, 7])
    for table in (TABLE, np.asfortranarray(TABLE)):
        value, _ = Problem(f, x, {X: table}).get_batch_kernel(Method.VALUE_AND_GRADIENT)(x, rows)
        assert_allclose(value, ((TABLE @ x - VALUES)[rows] ** 2).sum())


deviations = sum_over_rows((a - y[i]) ** 2)
NOT_ADDITIVE = {
    "log": sp.log(deviations),
    "product": deviations * sum_over_rows(y[i] ** 2),
    "ratio": deviations / sum_over_rows(y[i] ** 2),
    "neighbour": sp.Sum((y[i + 1] - a * y[i]) ** 2, (i, 0, N - 2)),
    "reversed": sum_over_rows((y[N - 1 - i] - a * y[i]) ** 2),
    "first row": deviations + (a - y[0]) ** 2,
    "centred": sum_over_rows((a - y[i] + sp.Sum(y[k], (k, 0, N - 1)) / N) ** 2),
    "pairs": sp.Sum((y[i] - a * y[k]) ** 2, (i, 0, N - 1), (k, 0, N - 1)),
    "all but one": sp.Sum((a - y[i]) ** 2, (i, 1, N - 1)),
    "some rows": sp.Sum((a - y[i]) ** 2, (i, 0, 9)),
    "branch": sp.Piecewise((deviations, deviations > 1), (a**2, True)),
}


@pytest.mark.parametrize("name", NOT_ADDITIVE)
def test_non_additive_objective_requires_full_batch(backend, name):
    f = sj.Function(NOT_ADDITIVE[name], [a]).compile(backend)
    assert sj.minimize(f, [0.3], data={y: VALUES}).success
    with pytest.raises(sj.SymjacError, match="cannot be split into batches"):
        sj.minimize(f, [0.3], sj.Momentum(1e-3), data={y: VALUES}, batch_size=4)


RESIDUALS = {
    "vector": (sj.vector(score - y[i], (i, 0, N - 1)), w, [X, y], lambda p: TABLE @ p - VALUES),
    "matrix": (error, q, [A, c], lambda p: TABLE @ p - VALUES),
    "wide": (A * W - Y, [W], [A, Y], lambda p: TABLE @ p.reshape(3, 2) - PAIRS),
    "one example": ([w[0] * t - w[1], w[2], 0], w, [t],
                    lambda p: np.c_[p[0] * VALUES - p[1], np.full(ROWS, p[2]), np.zeros(ROWS)]),
}  # fmt: skip


@pytest.mark.parametrize("name", RESIDUALS)
def test_batch_residuals_match_selected_rows(backend, name):
    expr, variables, symbols, expected = RESIDUALS[name]
    x, rows = np.arange(6.0 if name == "wide" else 3.0), np.array([20, 3, 7])
    data = {symbol: COLUMNS[symbol] for symbol in symbols}
    problem = Problem(sj.Function(expr, variables).compile(backend), x, data, is_least_squares=True)
    value, jacobian = problem.get_batch_kernel(Method.VALUE_AND_JACOBIAN)(x, rows)
    expected_jacobian = np.array(
        [(expected(x + e) - expected(x))[rows].ravel() for e in np.eye(len(x))]
    ).T
    assert_allclose(value, expected(x)[rows].ravel())
    assert_allclose(jacobian, expected_jacobian, atol=1e-13)
    assert_allclose(problem.get_batch_kernel(Method.SPARSE_JACOBIAN)(x, rows).toarray(), jacobian)
    assert_allclose(problem.get_batch_kernel(Method.VJP)(x, value, rows), value @ jacobian)


def test_residuals_with_penalty_require_full_batch(backend):
    f, data = sj.Function([error, q], q).compile(backend), {A: TABLE, c: VALUES}
    ridge = np.linalg.solve(TABLE.T @ TABLE + np.eye(3), VALUES @ TABLE)
    assert_allclose(sj.least_squares(f, np.zeros(3), data=data, sigma=2).x, ridge)
    with pytest.raises(sj.SymjacError, match="there are 26 residuals"):
        sj.least_squares(f, np.zeros(3), data=data, sigma=np.ones(ROWS))
    with pytest.raises(sj.SymjacError, match="cannot be split into batches"):
        sj.least_squares(f, np.zeros(3), sj.Adam(0.1), data=data, batch_size=4)


def test_point_dependent_index_is_checked_in_batch(backend):
    f = sj.Function(sum_over_rows((w[sp.floor(a)] - y[i]) ** 2), [a]).compile(backend)
    kernel = Problem(f.bind(w=[1, 2, 3]), [0.5], {y: VALUES}).get_batch_kernel(Method.VALUE)
    assert_allclose(kernel(np.array([2.5]), np.array([4])), (3 - VALUES[4]) ** 2)
    with pytest.raises(IndexError, match="-1 is outside w"):
        kernel(np.array([-0.5]), np.array([4]))
