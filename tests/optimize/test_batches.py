import math

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal

import symjac as sj

i, j, N = sp.symbols("i j N", integer=True)


class RecordingRule:
    """Leaves the point unchanged, and records each batch's rows and gradient."""

    def __init__(self):
        self.rows, self.gradients = [], []

    def init(self, x):
        return None

    def step(self, x, state, objective):
        self.rows.append(objective.rows.copy())
        self.gradients.append(objective.gradient(x))
        return x, state


def build_ridge_objective(backend, feature_count, loss):
    """Return a sum over rows of `loss(score, target)`, with the penalty ½‖w‖² outside it."""
    w = sp.IndexedBase("w", shape=(feature_count,))
    X, y = sp.IndexedBase("X", shape=(N, feature_count)), sp.IndexedBase("y", shape=(N,))
    score = sp.Sum(X[i, j] * w[j], (j, 0, feature_count - 1))
    total = (
        sp.Sum(loss(score, y[i]), (i, 0, N - 1)) + sp.Sum(w[j] ** 2, (j, 0, feature_count - 1)) / 2
    )
    return sj.Function(total, w).compile(backend), X, y


def test_each_epoch_visits_each_row_once_in_a_new_order(linear_regression):
    f, data = linear_regression
    rule = RecordingRule()
    result = sj.minimize(f, [0, 0], rule, data=data, batch_size=16, epochs=2, rng=0)
    assert (result.status, result.nit) == ("completed", 8)
    assert [len(rows) for rows in rule.rows] == [16, 16, 16, 2] * 2
    first, second = np.concatenate(rule.rows).reshape(2, 50)
    assert sorted(first) == sorted(second) == list(range(50))
    assert list(first) != list(second)
    assert_allclose(np.sum(rule.gradients[:4], axis=0), result.jac)


@pytest.mark.parametrize("batch_size", [1, 7, 50, 80])
def test_unshuffled_steps_match_reference_loop(linear_regression, batch_size):
    f, data = linear_regression
    xs, ys = data.values()
    point = previous = np.zeros(2)
    step = 0
    for _ in range(3):
        for rows in np.split(np.arange(50), range(batch_size, 50, batch_size)):
            errors = point[0] * xs[rows] + point[1] - ys[rows]
            gradient = 2 * np.array([errors @ xs[rows], errors.sum()])
            point, previous = point - gradient / (200 + step) + 0.5 * (point - previous), point
            step += 1
    rule = sj.Momentum(1 / (200 + sj.step), 0.5)
    options = {
        "data": data,
        "batch_size": batch_size,
        "epochs": 3,
        "shuffle": False,
        "history": True,
    }
    result = sj.minimize(f, [0, 0], rule, **options)
    assert_allclose(result.x, point, rtol=1e-12)
    assert result.nit == step
    totals = [np.sum((a * xs + b - ys) ** 2) for a, b in result.history.x]
    assert len(totals) == 4
    assert_allclose(result.history.fun, totals)


def test_iterates_depend_only_on_the_seed(linear_regression):
    f, data = linear_regression

    def get_final_point(rng, **options):
        rule = sj.Adam(0.01)
        return sj.minimize(f, [0, 0], rule, data=data, batch_size=4, epochs=9, rng=rng, **options).x

    assert_array_equal(get_final_point(3), get_final_point(np.random.default_rng(3)))
    assert_array_equal(get_final_point(3), get_final_point(3, gtol=0))
    assert_array_equal(get_final_point(3), get_final_point(3, history=True))
    assert not np.array_equal(get_final_point(3), get_final_point(4))


@pytest.mark.parametrize("batch_size", [1, 6, 20])
def test_penalised_minimum_is_independent_of_batch_size(backend, batch_size):
    f, X, y = build_ridge_objective(backend, 2, lambda score, target: (score - target) ** 2 / 2)
    rng = np.random.default_rng(0)
    A = 0.3 * rng.normal(size=(20, 2))
    b = A @ [3.0, -2.0]
    steps_per_epoch = math.ceil(20 / batch_size)
    rule = sj.GradientDescent(0.3 / (1 + sj.step / (5 * steps_per_epoch)))
    result = sj.minimize(
        f, [0, 0], rule, data={X: A, y: b}, batch_size=batch_size, epochs=200, rng=0
    )
    assert_allclose(result.x, np.linalg.solve(A.T @ A + np.eye(2), A.T @ b), rtol=3e-3)


def test_adaptive_descent_accepts_or_rejects_each_epoch(linear_regression):
    f, data = linear_regression
    options = {"data": data, "batch_size": 5, "epochs": 40, "rng": 0, "history": True}
    history = sj.minimize(f, [0, 0], sj.AdaptiveDescent(3.0), **options).history
    assert not history.accepted[1]
    assert_array_equal(np.diff(history.fun) < 0, history.accepted[1:])
    assert history.fun[-1] < 1.01 * np.polyfit(*data.values(), 1, full=True)[1][0]


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_default_learning_rate_adapts_to_objective_scale(backend, linear_regression, scale):
    _, data = linear_regression
    a, b, x, y = sp.symbols("a b x y")
    scaled = sj.Function(scale * (a * x + b - y) ** 2, [a, b]).compile(backend)
    result = sj.minimize(scaled, [0, 0], data=data, batch_size=5, epochs=20, rng=0)
    assert "AdaptiveDescent" in result.message
    assert_allclose(result.x, np.polyfit(*data.values(), 1), rtol=0.01)


@pytest.mark.parametrize("gtol", [None, 0])
def test_divergence_keeps_the_last_finite_epoch(linear_regression, gtol):
    f, data = linear_regression
    options = {"data": data, "batch_size": 10, "epochs": 500, "rng": 0, "gtol": gtol}
    result = sj.minimize(f, [0, 0], sj.GradientDescent(1.0), **options)
    recorded = sj.minimize(f, [0, 0], sj.GradientDescent(1.0), **options, history=True)
    assert result.status == "diverged"
    assert 1e250 < result.fun < np.inf
    assert_array_equal(result.x, recorded.history.x[-1])


def test_momentum_trains_on_the_breast_cancer_data(backend):
    datasets = pytest.importorskip("sklearn.datasets")
    models = pytest.importorskip("sklearn.linear_model")
    A, labels = datasets.load_breast_cancer(return_X_y=True)
    A, signs = (A - A.mean(axis=0)) / A.std(axis=0), 2.0 * labels - 1
    expected_weights = (
        models.LogisticRegression(fit_intercept=False, tol=1e-10).fit(A, signs).coef_[0]
    )
    expected_minimum = (
        np.logaddexp(0, -signs * (A @ expected_weights)).sum()
        + expected_weights @ expected_weights / 2
    )
    f, X, y = build_ridge_objective(
        backend, 30, lambda score, sign: sp.log(1 + sp.exp(-sign * score))
    )
    options = {"data": {X: A, y: signs}, "batch_size": 32, "epochs": 100, "rng": 0}
    result = sj.minimize(f, np.zeros(30), sj.Momentum(2e-3, 0.9), **options)
    assert expected_minimum <= result.fun <= 1.01 * expected_minimum
    assert sj.minimize(f, np.zeros(30), data=options["data"]).fun == pytest.approx(
        expected_minimum, rel=1e-9
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"batch_size": 2.5}, "batch_size must be a whole number"),
        ({"batch_size": 5, "rng": "seed"}, "rng must be"),
        ({"batch_size": 5, "rule": sj.LBFGS()}, "LBFGS needs all the data"),
        ({"epochs": -1}, "epochs must be at least 0"),
    ],
)
def test_invalid_batch_options_raise(linear_regression, options, message):
    f, data = linear_regression
    with pytest.raises(sj.SymjacError, match=message):
        sj.minimize(f, [0, 0], data=data, **options)
