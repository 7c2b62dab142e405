"""The native optimiser loop, compared with the same driver on NumPy."""

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal

import symjac as sj
from symjac.codegen.llvm.backend import compile_native_kernel

i, j, k, n, N = sp.symbols("i j k n N", integer=True)
w, X = sp.IndexedBase("w", shape=(n,)), sp.IndexedBase("X", shape=(N, n))
y = sp.IndexedBase("y", shape=(N,))
SCORE = sp.Sum(X[i, j] * w[j], (j, 0, n - 1))
PENALTY = sp.Sum(w[j] ** 2, (j, 0, n - 1))
RIDGE = sj.Function(sp.Sum(sp.log(1 + sp.exp(-y[i] * SCORE)), (i, 0, N - 1)) + PENALTY, w)
theta, g, rate = sj.EquationRule.point, sj.EquationRule.gradient, sj.EquationRule.rate
count, scale = sp.symbols("count scale")
CUSTOM_RULE = sj.EquationRule(
    {count: sj.step + 2, theta: theta - rate * scale * sp.tanh(g) / sp.sqrt(count)},
    0.1,
    state={count: 0},
    settings={scale: 0.5},
)


def make_data(order="C"):
    rng = np.random.default_rng(0)
    return {X: np.array(rng.normal(size=(70, 11)), order=order), y: rng.choice([-1.0, 1.0], 70)}


def compare_backends(f, start, rule, monkeypatch, **options):
    expected = sj.minimize(f.compile("numpy"), start, rule, **options)
    # Without its NumPy step, the rule can only run in machine code.
    monkeypatch.setattr(sj.EquationRule, "get_update_kernel", None)
    actual = sj.minimize(f.compile("native"), start, rule, **options)
    assert (actual.status, actual.nit) == (expected.status, expected.nit)
    assert_allclose(actual.x, expected.x, 1e-10, 1e-12)
    return actual, expected


@pytest.mark.parametrize("batch_size", [1, 16, None])
@pytest.mark.parametrize(
    "rule", [sj.Adam(0.05 / (1 + sj.step)), CUSTOM_RULE], ids=["Adam", "custom"]
)
def test_steps_match_numpy_backend(rule, batch_size, monkeypatch):
    options = {"batch_size": batch_size, "epochs": 3, "rng": 0} if batch_size else {"maxiter": 40}
    start = np.zeros(11)
    actual, expected = compare_backends(
        RIDGE, start, rule, monkeypatch, data=make_data(), gtol=0, **options
    )
    assert (actual.nfev, actual.njev) == (expected.nfev, expected.njev)
    assert not start.any()


@pytest.mark.parametrize("batch_size", [1, 16])
def test_bounds_with_column_major_data(batch_size, monkeypatch):
    options = {"data": make_data("F"), "batch_size": batch_size, "epochs": 3, "rng": 0}
    rule = sj.Momentum(0.01)
    actual, _ = compare_backends(
        RIDGE, np.zeros(11), rule, monkeypatch, bounds=(-0.05, 0.1), **options
    )
    assert actual.x.min() >= -0.05


@pytest.mark.parametrize("bounds", [None, (-0.05, 0.1)])
def test_loop_stops_at_first_step_within_gtol(bounds, monkeypatch):
    options = {"data": make_data(), "gtol": 1e-9, "bounds": bounds}
    actual, _ = compare_backends(
        RIDGE, np.zeros(11), sj.GradientDescent(0.01), monkeypatch, **options
    )
    assert actual.success and actual.nit > 20


def test_diverging_run_returns_last_finite_point(monkeypatch):
    x = sp.Symbol("x")
    rule = sj.GradientDescent(1.5)
    actual, _ = compare_backends(
        sj.Function(x**2, [x]), [1.0], rule, monkeypatch, gtol=0, maxiter=5000
    )
    assert actual.status == "diverged" and np.isfinite(actual.fun)


@pytest.mark.parametrize("batch_size", [1, 16])
def test_network_with_several_variable_blocks(batch_size, target, monkeypatch):
    # The full-batch evaluation uses BLAS; compare_backends asserts that the steps are native.
    monkeypatch.setattr("symjac.runtime.kernel_cache.compile_native_kernel", compile_native_kernel)
    W, v = sp.IndexedBase("W", shape=(5, n)), sp.IndexedBase("v", shape=(5,))
    hidden = sp.tanh(sp.Sum(W[k, j] * X[i, j], (j, 0, n - 1)))
    loss = sp.Sum((sp.Sum(v[k] * hidden, (k, 0, 4)) - y[i]) ** 2, (i, 0, N - 1))
    rng = np.random.default_rng(1)
    start = {W: rng.normal(size=(5, 11)) / 3, v: rng.normal(size=5)}
    options = {"data": make_data(), "batch_size": batch_size, "epochs": 2, "rng": 0}
    compare_backends(sj.Function(loss, [W, v]), start, sj.RMSProp(0.01), monkeypatch, **options)


def test_recording_history_does_not_change_result(monkeypatch):
    monkeypatch.setattr(sj.EquationRule, "get_update_kernel", None)  # forbids the NumPy step
    options = {"data": make_data(), "maxiter": 50, "gtol": 0}
    unrecorded, recorded = (
        sj.minimize(
            RIDGE.compile("native"), np.zeros(11), sj.Adam(0.05), history=history, **options
        )
        for history in (False, True)
    )
    assert_array_equal(unrecorded.x, recorded.x)
    assert len(np.unique(recorded.history.x, axis=0)) == 51
