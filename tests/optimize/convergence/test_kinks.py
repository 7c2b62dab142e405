"""Minima on kinks, against linear programs and closed forms."""

import pickle

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

import symjac as sj

a, b, c, k, t, x, y = sp.symbols("a b c k t x y")
j, n = sp.symbols("j n", integer=True)
w, features = sp.IndexedBase("w", shape=(n,)), sp.IndexedBase("features", shape=(n,))
ALL = (j, 0, n - 1)
SCORE = sp.Sum(w[j] * features[j], ALL)
ERROR = y - a - b * t
INCOMES = np.random.default_rng(0).lognormal(7, 0.5, 101)
EXPENSES = 80 + INCOMES * np.random.default_rng(1).uniform(0.4, 0.7, 101)


def solve_quantile_regression(design, targets, quantile):
    row_count, column_count = design.shape
    costs = np.repeat([0, quantile, 1 - quantile], [column_count, row_count, row_count])
    bounds = [(None, None)] * column_count + [(0, None)] * (2 * row_count)
    matrix = np.c_[design, np.eye(row_count), -np.eye(row_count)]
    return optimize.linprog(costs, A_eq=matrix, b_eq=targets, bounds=bounds).x[:column_count]


@pytest.mark.parametrize(
    "loss",
    [
        0.4 * ERROR + abs(ERROR) / 2,
        0.4 * ERROR + sp.sqrt(ERROR**2) / 2,
        sp.Max(0.9 * ERROR, -0.1 * ERROR),
        sp.Piecewise((0.9 * ERROR, ERROR > 0), (-0.1 * ERROR, True)),
        ERROR * (0.9 - sp.Heaviside(-ERROR)),
        ERROR * (0.4 + sp.sign(ERROR) / 2),
    ],
    ids=["Abs", "sqrt", "Max", "Piecewise", "Heaviside", "sign"],
)
def test_quantile_regression_however_it_is_written(loss, backend):
    f = sj.Function(loss, [a, b]).compile(backend)
    result = sj.minimize(f, [0, 0], data={t: INCOMES, y: EXPENSES})
    assert result.success
    expected = solve_quantile_regression(np.vander(INCOMES, 2, True), EXPENSES, 0.9)
    assert_allclose(result.x, expected, rtol=1e-8)


@pytest.mark.parametrize("rule", [None, sj.LBFGS(), sj.Newton()], ids=repr)
@pytest.mark.parametrize(("unit", "origin"), [(1e-12, 0), (1e-20, 0), (1e12, 0), (1, 1.7e9)])
def test_median_regression_in_any_units(unit, origin, rule):
    data = {t: INCOMES + origin, y: unit * EXPENSES}
    result = sj.minimize(sj.Function(abs(ERROR), [a, b]), [0, 0], rule, data=data)
    expected = solve_quantile_regression(np.vander(INCOMES, 2, True), EXPENSES, 0.5)
    assert result.success
    assert result.x[1] == pytest.approx(unit * expected[1], rel=1e-6)


def test_median_regression_on_dask_arrays():
    dask_array = pytest.importorskip("dask.array")
    data = {t: dask_array.from_array(INCOMES, 60), y: dask_array.from_array(EXPENSES, 60)}
    result = sj.minimize(sj.Function(abs(y - a * t), [a]), [0], data=data)
    assert result.success
    assert_allclose(result.x, solve_quantile_regression(INCOMES[:, None], EXPENSES, 0.5))


def test_hinge_loss_matches_its_dual(backend):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(60, 4))
    labels = np.sign(rows.sum(axis=1) + rng.normal(size=60))
    loss = sp.Max(0, 1 - y * SCORE) + sp.Sum(w[j] ** 2, ALL) / 120
    f = sj.Function(loss, w).compile(backend)
    result = sj.minimize(f, np.zeros(4), data={features: rows, y: labels})
    signed = rows * labels[:, None]
    dual = optimize.minimize(
        lambda z: (0.5 * np.sum((z @ signed) ** 2) - z.sum(), signed @ (z @ signed) - 1),
        np.zeros(60),
        jac=True,
        bounds=[(0, 1)] * 60,
        options={"ftol": 0, "gtol": 1e-12},
    )
    assert result.success
    assert result.fun == pytest.approx(-dual.fun, rel=1e-9)


@pytest.mark.parametrize("size", [5, 400])
def test_soft_thresholding_gives_exact_zeros(size):
    targets = np.random.default_rng(0).normal(size=size)
    f = sj.Function(sp.Sum((w[j] - features[j]) ** 2 / 2 + abs(w[j]) / 2, ALL), w)
    result = sj.minimize(f.bind(features=targets), np.ones(size))
    assert result.success
    expected = np.sign(targets) * np.maximum(np.abs(targets) - 0.5, 0)
    assert_allclose(result.x, expected, rtol=0, atol=1e-10)
    assert_array_equal(result.x == 0, expected == 0)


@pytest.mark.parametrize(
    ("expr", "start", "expected"),
    [
        (8 * abs(x**2 - y) + (1 - x) ** 2, [-1.2, 1], [1, 1]),
        (-x + 20 * sp.Max(x**2 + y**2 - 1, 0), [0.8, 0.6], [1, 0]),
        (sp.Max(x**4 + y**2, (2 - x) ** 2 + (2 - y) ** 2, 2 * sp.exp(y - x)), [2, 2], [1, 1]),
        (sp.sqrt((x - 1) ** 2 + (y - 2) ** 2) + x / 2, [3, 3], [1, 2]),
        (abs(x - 1e6) + abs(1e6 * y - 1) + (x / 1e6 + y * 1e6) ** 2 / 10, [1, 1], [1e6, 1e-6]),
    ],
    ids=["curved", "exact penalty", "three pieces", "cone", "mixed units"],
)
def test_nonsmooth_minimum(expr, start, expected, backend):
    result = sj.minimize(sj.Function(expr, [x, y]).compile(backend), start)
    assert result.success
    assert_allclose(result.x, expected, rtol=1e-7, atol=1e-12)


@pytest.mark.parametrize("origin", [0, 1.7e9])
@pytest.mark.parametrize("ramp", [sp.Max(t - k, 0), sp.Piecewise((t - k, t > k), (0, True))])
def test_segmented_regression_reaches_local_minimum(ramp, origin, backend):
    times = np.linspace(0, 10, 50)
    residual = sj.Function(a + b * t + c * ramp - y, [a, b, c, k]).compile(backend)
    kink_count = 0
    for seed in range(8):
        noise = 0.5 * np.random.default_rng(seed).normal(size=50)
        values = 1 + 0.5 * times - np.maximum(times - 5.1, 0) + noise
        start = [-origin, 1, -0.5, origin + 4]
        fit = sj.least_squares(residual, start, data={t: origin + times, y: values})
        knot = fit.x[3] - origin
        profile = [
            np.linalg.lstsq(np.c_[np.ones(50), times, np.maximum(times - z, 0)], values)[1][0]
            for z in (knot - 1e-4, knot, knot + 1e-4)
        ]
        assert fit.success
        assert fit.rss <= min(profile) * (1 + 1e-9 + 1e-14 * origin)
        kink_count += np.abs(times - knot).min() < 1e-5
    assert kink_count


def test_resumed_run_takes_the_same_path():
    f, data = sj.Function(abs(ERROR), [a, b]), {t: INCOMES, y: EXPENSES}
    expected = sj.minimize(f, [0, 0], data=data, history=True)
    assert_array_equal(expected.history.x[-1], expected.x)
    for step_count in (10, expected.nit - 1):
        first = sj.minimize(f, [0, 0], data=data, maxiter=step_count, history=True)
        saved = pickle.loads(pickle.dumps(first))
        actual = sj.minimize(f, None, data=data, resume=saved, history=True)
        assert_array_equal(actual.history.x, expected.history.x)
