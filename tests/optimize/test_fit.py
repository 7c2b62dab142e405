import pickle

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal

import symjac as sj
from symjac.optimize.fitting.fit import Estimate

optimize = pytest.importorskip("scipy.optimize")

a, b, c, t, y, z = sp.symbols("a b c t y z")
rng = np.random.default_rng(5)
TIMES = np.linspace(0, 4, 40)
SIGMA = rng.uniform(0.02, 0.1, 40)
VALUES = 3 * np.exp(-1.3 * TIMES) + 0.5 + SIGMA * rng.normal(size=40)
DATA = {t: TIMES, y: VALUES}
TIGHT_TOLERANCES = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15}


def evaluate_decay(times, amplitude, rate, offset):
    return amplitude * np.exp(-rate * times) + offset


@pytest.fixture
def decay(backend):
    return sj.Function(a * sp.exp(-b * t) + c - y, [a, b, c]).compile(backend)


@pytest.mark.parametrize(
    ("sigma", "absolute", "expected_text"),
    [(None, False, "rss/dof"), (SIGMA, False, "relative weights"), (SIGMA, True, "absolute")],
)
@pytest.mark.parametrize("form", [None, "sparse"])
def test_covariance_matches_curve_fit(decay, form, sigma, absolute, expected_text):
    expected_x, cov = optimize.curve_fit(
        evaluate_decay, TIMES, VALUES, [1, 1, 0], sigma, absolute, **TIGHT_TOLERANCES
    )
    rule = sj.LevenbergMarquardt(form)
    fit = sj.least_squares(decay, [1, 1, 0], rule, data=DATA, sigma=sigma, absolute_sigma=absolute)
    assert_allclose(fit.x, expected_x, rtol=1e-7)
    assert_allclose(fit.cov, cov, rtol=1e-5)
    weighted = (evaluate_decay(TIMES, *expected_x) - VALUES) / (1 if sigma is None else sigma)
    assert_allclose([fit.rss, 2 * fit.fun], weighted @ weighted)
    assert fit.dof == 37
    assert expected_text in repr(fit)


@pytest.mark.parametrize("loss", ["huber", "soft_l1", "cauchy", "arctan"])
def test_robust_losses_match_scipy_and_ignore_outliers(decay, loss):
    with_outliers = VALUES + 5 * (np.arange(40) % 10 == 7)
    options = {"loss": loss, "f_scale": 0.1}
    expected = optimize.least_squares(
        lambda p: evaluate_decay(TIMES, *p) - with_outliers,
        [2.5, 1, 0.4],
        **options,
        **TIGHT_TOLERANCES,
    )
    fit = sj.least_squares(decay, [2.5, 1, 0.4], data={t: TIMES, y: with_outliers}, **options)
    assert fit.success
    assert fit.fun == pytest.approx(expected.cost, rel=1e-10)
    assert_allclose(fit.x, expected.x, rtol=1e-6)
    ratios = fit.stderr / sj.least_squares(decay, fit.x, data=DATA).stderr
    assert ((ratios > 0.7) & (ratios < 2)).all()


@pytest.mark.parametrize(
    "rule",
    [sj.LevenbergMarquardt("products"), sj.Newton(), sj.LBFGS(), sj.Momentum(1e-4)],
    ids=repr,
)
def test_other_rules_match_default_fit(decay, rule):
    expected = sj.least_squares(decay, [2, 1, 0], data=DATA, sigma=SIGMA, loss="soft_l1")
    fit = sj.least_squares(decay, [2, 1, 0], rule, data=DATA, sigma=SIGMA, loss="soft_l1")
    assert fit.success
    assert_allclose(fit.x, expected.x, rtol=1e-8)


def test_mini_batches_use_per_row_sigma(decay):
    options = {"data": DATA, "sigma": 20 * SIGMA}
    rule = sj.Momentum(0.01 / (1 + sj.step / 100))
    fit = sj.least_squares(decay, [2, 1, 0], rule, batch_size=8, epochs=200, rng=0, **options)
    assert_allclose(fit.x, sj.least_squares(decay, [2, 1, 0], **options).x, rtol=3e-3)


@pytest.mark.parametrize("shape", [(), (40,), (2,), (40, 2), (80,)])
def test_sigma_broadcasts_over_rows_and_outputs(backend, shape):
    sigma = np.random.default_rng(0).uniform(0.5, 2, shape)
    table = sigma.reshape(40, -1) if shape in ((40,), (80,)) else sigma
    weights = np.broadcast_to(table, (40, 2)) ** -2.0
    f = sj.Function([a - t, a - y], [a]).compile(backend)
    fit = sj.least_squares(f, [0], data=DATA, sigma=sigma, absolute_sigma=True)
    mean = np.average(np.column_stack([TIMES, VALUES]), weights=weights)
    assert_allclose([fit.x[0], fit.stderr[0]], [mean, weights.sum() ** -0.5])


def test_propagate_uses_full_covariance(decay):
    fit = sj.least_squares(decay, [1, 1, 0], data=DATA)
    amplitude, rate, _ = fit.x
    gradient = np.array([1 / rate, -amplitude / rate**2, 0])
    assert_allclose(
        fit.propagate(a / b), [amplitude / rate, np.sqrt(gradient @ fit.cov @ gradient)]
    )
    curve = fit.propagate(a * sp.exp(-b * t) + c, t=TIMES)
    assert_allclose(curve.value - VALUES, fit.residuals, atol=1e-14)
    assert_allclose(curve.stderr**2, np.diag(fit.jacobian @ fit.cov @ fit.jacobian.T))


def test_unidentifiable_variables_are_flagged_and_their_product_is_not(backend):
    f = sj.Function(a * b * t + c - y, [a, b, c, z]).compile(backend)
    fit = sj.least_squares(f, [1, 2, 0, 7], data=DATA)
    (coefficient, _), cov = np.polyfit(TIMES, VALUES, 1, cov=True)
    assert fit.success
    assert fit.x[3] == 7
    assert fit.flags == ("unidentifiable", "unidentifiable", "", "unidentifiable")
    assert_allclose(fit.stderr, [np.inf, np.inf, np.sqrt(cov[1, 1]), np.inf])
    assert_allclose(fit.propagate(a * b), [coefficient, np.sqrt(cov[0, 0])])
    assert fit.propagate(a + c).stderr == np.inf
    assert repr(fit).count("unidentifiable") == 3


def test_variable_at_bound_is_flagged(backend, decay):
    fit = sj.least_squares(decay, [1, 1, 0], data=DATA, bounds={c: (None, 0.4)})
    fixed_offset = sj.Function(a * sp.exp(-b * t) + 0.4 - y, [a, b]).compile(backend)
    assert fit.flags == ("", "", "at bound")
    assert_allclose(fit.stderr, [*sj.least_squares(fixed_offset, [1, 1], data=DATA).stderr, np.nan])
    assert np.isnan(fit.propagate(a + c).stderr)


def test_fewer_residuals_than_variables(backend):
    f = sj.Function([a**2 + b**2 + c**2 - 4, a - b], [a, b, c]).compile(backend)
    fit = sj.least_squares(f, [3, 1, 2])
    assert fit.success
    assert fit.rss < 1e-28
    assert not np.isfinite(fit.stderr).any()
    assert "no degrees of freedom" in repr(fit)


def test_fit_converges_from_zero_jacobian_column(decay):
    expected = sj.least_squares(decay, [1, 1, 0], data=DATA).x
    assert_allclose(sj.least_squares(decay, [0, 1, 0], data=DATA).x, expected)


def test_rate_does_not_overshoot_to_plateau(backend):
    f = sj.Function(a * (1 - sp.exp(-b * t)) - y, [a, b]).compile(backend)
    times = np.arange(1.0, 9)
    data = {t: times, y: 300 * (1 - np.exp(-0.4 * times))}
    assert_allclose(sj.least_squares(f, [1, 1], data=data).x, [300, 0.4])
    for rate in (100, 2000):
        plateau_fit = sj.least_squares(f, [1, rate], data=data)
        assert plateau_fit.success == (plateau_fit.rss < 1e-12)


def test_large_sparse_fit_converges_without_standard_errors(backend):
    i, n = sp.symbols("i n", integer=True)
    u = sp.IndexedBase("u", shape=(n,))
    roots = sj.vector(u[i + 1] ** 3 + u[i + 1] - u[i] - u[i + 2] + 2 * u[i + 1] - 2, (i, 0, n - 3))
    fit = sj.least_squares(sj.Function(roots, u).compile(backend), np.zeros(20_000))
    assert fit.success
    assert fit.jacobian.nnz == 3 * 19_998
    assert fit.rss < 1e-20
    assert len(repr(fit)) < 500
    with pytest.raises(sj.SymjacError, match="at most 5000 variables"):
        _ = fit.stderr


def test_dataframe_fit_resumes_after_pickling(decay):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"t": TIMES, "y": VALUES, "note": "unused"})
    uninterrupted = sj.least_squares(decay, [1, 4, 0], data=frame)
    saved = pickle.loads(pickle.dumps(sj.least_squares(decay, [1, 4, 0], data=frame, maxiter=3)))
    assert "has not converged" in repr(saved)
    resumed = sj.least_squares(saved.model, None, data=saved.data, resume=saved)
    assert resumed.nit == uninterrupted.nit
    assert_array_equal(resumed.cov, uninterrupted.cov)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sigma": np.ones(7)}, "there are 40 residuals"),
        ({"sigma": 0}, "above 0"),
        ({"loss": "l1"}, "loss must be one of"),
        ({"f_scale": -1}, "f_scale"),
        ({"data": {t: TIMES, y: VALUES[1:]}}, "39"),
        ({"data": {t: TIMES, y: VALUES * np.nan}}, "NaN"),
    ],
)
def test_invalid_argument_error_names_cause(decay, options, message):
    with pytest.raises(sj.SymjacError, match=message):
        sj.least_squares(decay, [1, 1, 0], **{"data": DATA, **options})


@pytest.mark.parametrize(
    ("value", "error", "expected"),
    [
        (301.5678, 3.412, "301.6 ± 3.4"),
        (-0.001234, 0.0456, "-0.001 ± 0.046"),
        (1.23456e12, 4.5e9, "1.2346e+12 ± 4.5e+09"),
        (2.5, np.inf, "2.5 ± inf"),
    ],
)
def test_estimate_repr_has_two_significant_error_digits(value, error, expected):
    assert repr(Estimate(np.float64(value), np.float64(error))) == expected


@pytest.mark.parametrize("form", ["dense", "sparse", "products"])
def test_rule_gets_exact_hessian_of_weighted_robust_fit(form, backend):
    times, values, sigma = np.array([[0.5, 1.0, 2.0], [2.0, 0.1, 1.5], [0.5, 1.0, 2.0]])
    residuals = [a * sp.exp(-b * t) - y, a * b * t]
    total = sum(
        sp.log(1 + (r.subs({t: time, y: value}) / s) ** 2) / 2
        for r in residuals
        for time, value, s in zip(times, values, sigma, strict=True)
    )
    expected = np.array(sp.hessian(total, [a, b]).subs({a: 1.5, b: 0.3}), float)

    class CheckingRule(sj.LevenbergMarquardt):
        def step(self, x, state, objective):
            assert_allclose(objective.hessian(x), expected, rtol=1e-12)
            assert_allclose(objective.hvp(x, np.ones(2)), expected.sum(axis=1), rtol=1e-12)
            return x, state

    f, data = sj.Function(residuals, [a, b]).compile(backend), {t: times, y: values}
    options = {"data": data, "sigma": sigma, "loss": "cauchy", "maxiter": 1}
    assert sj.least_squares(f, [1.5, 0.3], CheckingRule(form), **options).nit == 1
