"""A run succeeds at a minimum and nowhere else, at every size and in every matrix form."""

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose
from scipy import optimize

import symjac as sj

a, b, c, t, x, y = sp.symbols("a b c t x y")
i, j, n = sp.symbols("i j n", integer=True)
u, features = sp.IndexedBase("u", shape=(n,)), sp.IndexedBase("features", shape=(n,))
ALL = (i, 0, n - 1)
SCORE = sp.Sum(u[j] * features[j], (j, 0, n - 1))
LOGISTIC_LOSS = sp.log(1 + sp.exp(SCORE)) - y * SCORE
RULES = [None, sj.LBFGS(), sj.Newton("dense"), sj.Newton("sparse"), sj.Newton("products")]
FORMS = ["dense", "sparse", "products"]


@pytest.mark.parametrize("rule", RULES, ids=repr)
@pytest.mark.parametrize("size", [3, 101, 300])
@pytest.mark.parametrize(
    ("expr", "minimum"),
    [
        ((sp.Sum(u[i] ** 2, ALL) - 1) ** 2, 0),
        (sp.Sum(u[i] ** 2, (i, 1, n - 1)) + (u[0] ** 2 - 1) ** 2, 0),
        (sp.Sum(u[i] ** 2, (i, 1, n - 1)) + u[0] ** 3 + u[0] ** 4, -27 / 256),
    ],
    ids=["maximum", "saddle", "inflection"],
)
def test_run_leaves_stationary_point_that_is_no_minimum(expr, minimum, size, rule):
    result = sj.minimize(sj.Function(expr, u), np.zeros(size), rule)
    assert result.success
    assert result.fun == pytest.approx(minimum, abs=1e-12)


@pytest.mark.parametrize("size", [2, 150])
def test_first_order_rule_fails_at_saddle(size):
    f = sj.Function(sp.Sum(u[i] ** 2, (i, 1, n - 1)) - u[0] ** 2, u)
    start = np.r_[0, np.ones(size - 1)]
    assert not sj.minimize(f, start, sj.GradientDescent(0.25), maxiter=200).success


def test_saddle_without_second_derivatives_is_left(backend):
    f = sj.Function(x**4 - y**4 + y**6, [x, y]).compile(backend)
    assert sj.minimize(f, [0, 0]).fun == pytest.approx(-4 / 27)


def generate_classification(size, separation):
    rng = np.random.default_rng(size)
    rows = rng.normal(size=(6 * size + 40, size))
    labels = (rng.random(len(rows)) < 0.5).astype(float)
    if separation == "complete":
        labels = (rows.sum(axis=1) > 0).astype(float)
    elif separation != "none":
        rows[:, 0] = np.arange(len(rows)) < 5
        labels[:5] = 1
    if separation == "oblique":
        rows[:, 0] += rows[:, 1]
    return {features: rows, y: labels}


@pytest.mark.parametrize("rule", [None, sj.LBFGS(), sj.Newton()], ids=repr)
@pytest.mark.parametrize("size", [3, 110])
@pytest.mark.parametrize("separation", ["none", "complete", "one feature", "oblique"])
def test_logistic_regression_succeeds_unless_separated(separation, size, rule):
    data = generate_classification(size, separation)
    f = sj.Function(LOGISTIC_LOSS, u)
    result = sj.minimize(f, np.zeros(size), rule, data=data, maxiter=120)
    assert result.success == (separation == "none")


@pytest.mark.parametrize("start", [[0, 1], [1, 0]])
@pytest.mark.parametrize(
    "expr",
    [
        1 + sp.exp(-x) + y**2,
        1 + sp.exp(-x) + (y - 1) ** 2,
        1 + 1 / (1 + x**2) + sp.cosh(y),
        sp.log((x - 0.3) ** 2 + (y - 0.7) ** 2),
        sp.log(abs(x - 0.3)) + y**2,
    ],
    ids=str,
)
def test_asymptote_or_logarithmic_pole_is_not_converged(expr, start, backend):
    assert not sj.minimize(sj.Function(expr, [x, y]).compile(backend), start, maxiter=500).success


def test_likelihood_whose_variance_collapses_is_not_converged(backend):
    f = sj.Function(sp.log(b) + (t - a) ** 2 / (2 * b**2), [a, b]).compile(backend)
    assert not sj.minimize(f, [0, 1], data={t: [0.3] * 4}, maxiter=500).success


@pytest.mark.parametrize("amplitude", [1e-12, 1e2, 1e6, 1e12])
def test_decay_converges_from_amplitude_of_wrong_magnitude(amplitude, backend):
    times = np.linspace(0, 3, 40)
    values = 3 * np.exp(-2 * times) + 0.5 + 0.05 * np.random.default_rng(0).normal(size=40)
    residual = sj.Function(a * sp.exp(-b * t) + c - y, [a, b, c]).compile(backend)
    fit = sj.least_squares(residual, [1, 1, 0], data={t: times, y: amplitude * values})
    expected, _ = optimize.curve_fit(lambda t, a, b, c: a * np.exp(-b * t) + c, times, values)
    assert fit.success
    assert_allclose(fit.x, expected * [amplitude, 1, amplitude], rtol=1e-5)


@pytest.mark.parametrize("size", [4, 110])
def test_zero_and_duplicate_columns_do_not_prevent_success(size):
    data = generate_classification(size, "none")
    data[features][:, 0] = 0
    data[features][:, 1] = data[features][:, 2] = data[features][:, 2] + 100
    assert sj.minimize(sj.Function(LOGISTIC_LOSS, u), np.zeros(size), data=data).success


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "peak", [sp.exp(-((t - b) ** 2) / c), sp.erfc((t - b) / c), 2 ** (b - 9 * t)]
)
def test_start_where_model_underflows_fails_and_names_variables(peak, form, backend):
    times = np.linspace(549, 551, 30)
    residual = sj.Function(a * peak + x - y, [a, b, c, x]).compile(backend)
    data = {t: times, y: np.exp(-((times - 550) ** 2))}
    fit = sj.least_squares(residual, [1, 1, 1, 0], sj.LevenbergMarquardt(form), data=data)
    assert fit.status == "stalled"
    assert "derivative by a, b" in fit.message


def test_amplitude_at_its_bound_makes_rate_irrelevant(backend):
    times = np.linspace(0, 3, 10)
    residual = sj.Function(a * sp.exp(-b * t) - y, [a, b]).compile(backend)
    fit = sj.least_squares(residual, [0, 1], data={t: times, y: -1 - times}, bounds=(0, None))
    assert fit.success and fit.x[0] == 0


@pytest.mark.parametrize("shift", [0, 1.25])
@pytest.mark.parametrize(
    "expr",
    [
        (x + 2 * y) ** 2 + (x - y) ** 4,
        x**4 + (x / (x + 4) + 2 * y**2) ** 2,
        x**6 + (y - x**2) ** 2,
    ],
    ids=["straight", "curved", "sextic"],
)
def test_singular_minimum_terminates_promptly(expr, shift, backend):
    f = sj.Function(expr.subs({x: x - shift, y: y - shift}), [x, y]).compile(backend)
    result = sj.minimize(f, np.add([3, 1], shift))
    assert result.success and result.nit < 500
    assert result.fun < 1e-20


@pytest.mark.parametrize("degree", [4, 6])
@pytest.mark.parametrize("root", [1, 2.1, -0.3])
def test_singular_minimum_of_expanded_polynomial_is_converged(root, degree, backend):
    f = sj.Function(sp.expand((x - root) ** degree), x).compile(backend)
    result = sj.minimize(f, 3.5)
    assert result.success
    assert abs(result.x - root) ** degree < 1e-12


@pytest.mark.parametrize("offset", [0, 20])
def test_softmax_regression_succeeds_unless_separated(offset):
    weights = sp.IndexedBase("weights", shape=(n, 3))
    k, label = sp.symbols("k label", integer=True)
    score = sp.Sum(weights[j, k] * features[j], (j, 0, n - 1))
    loss = sj.Function(sp.log(sp.Sum(sp.exp(score), (k, 0, 2))) - score.subs(k, label), weights)
    for seed in range(5):
        rng = np.random.default_rng(seed)
        rows, labels = np.c_[np.ones(90), rng.normal(size=(90, 2))], rng.integers(0, 3, 90)
        rows[labels == 0, 1] += offset
        data = {features: rows, label: labels}
        assert sj.minimize(loss, np.zeros((3, 3)), data=data, maxiter=200).success == (not offset)


@pytest.mark.parametrize("rule", [None, sj.GradientDescent(0.2)], ids=repr)
def test_minimum_without_gradient_at_origin_is_converged(rule, backend):
    f = sj.Function((x**2 + y**2) * (1 + sp.sin(sp.atan2(y, x)) * x**2), [x, y]).compile(backend)
    result = sj.minimize(f, [0.5, 0.2], rule)
    assert result.success and result.fun < 1e-40


@pytest.mark.parametrize("rule", RULES[:3], ids=repr)
def test_line_search_never_rises_near_pole(rule, backend):
    f = sj.Function((1 + x**2) / (1 + y / 100) + (y + 90) ** 2 / 1e4, [x, y]).compile(backend)
    for start in np.random.default_rng(0).uniform(-300, 300, (8, 2)):
        result = sj.minimize(f, start, rule, history=True, maxiter=200)
        assert (np.diff(result.history.fun) <= 1e-9 * np.abs(result.history.fun[:-1])).all()
        assert not result.success or np.abs(result.jac).max() < 1e-8


@pytest.mark.parametrize("form", FORMS)
def test_infinite_derivative_at_active_bound(form, backend):
    times = np.linspace(0, 5, 12)
    residual = sj.Function(sp.sqrt(1 - a) * t + b - y, [a, b]).compile(backend)
    data, rule = {t: times, y: -1 - 2 * times}, sj.LevenbergMarquardt(form)
    fit = sj.least_squares(residual, [0, 1], rule, data=data, bounds={a: (None, 1)})
    assert fit.success
    assert_allclose(fit.x, [1, -6])


@pytest.mark.parametrize("rule", RULES, ids=repr)
@pytest.mark.parametrize(
    ("expr", "expected"),
    [
        (x * sp.log(x) + (y - x) ** 2, [np.exp(-1), np.exp(-1)]),
        (x - 4 * sp.sqrt(x) + (y - 1) ** 2, [4, 1]),
        (sp.sqrt(x) * (1 + y**2) + (y - 1) ** 2, [0, 1]),
        (sp.sqrt(x) * (1 - y) + x + (y - 2) ** 2, [4 / 9, 7 / 3]),
    ],
    ids=["entropy", "inward", "outward", "outward then inward"],
)
def test_start_on_bound_with_infinite_derivative(expr, expected, rule, backend):
    f = sj.Function(expr, [x, y]).compile(backend)
    result = sj.minimize(f, [0, 0], rule, bounds={x: (0, None)})
    assert result.success
    assert_allclose(result.x, expected, atol=1e-9)


@pytest.mark.parametrize("is_fit", [True, False])
def test_step_outside_lookup_table_is_rejected(is_fit, backend):
    table = sp.IndexedBase("table", shape=(601,))
    position = (t - b + 3) * 100
    index = sp.floor(position)
    residual = a * (table[index] + (position - index) * (table[index + 1] - table[index])) - y
    f = sj.Function(residual if is_fit else residual**2, [a, b]).compile(backend)
    f = f.bind(table=np.exp(-(np.linspace(-3, 3, 601) ** 2)))
    times = np.linspace(-2, 2, 41) + 0.003
    data = {t: times, y: 2 * np.exp(-((times - 0.85) ** 2))}
    result = (sj.least_squares if is_fit else sj.minimize)(f, [0.1, 0], data=data)
    assert result.success
    assert_allclose(result.x, [2, 0.85], atol=1e-3)
    with pytest.raises(IndexError, match="outside table"):
        sj.least_squares(f, [1, 2], data=data)


def test_failure_message_names_diverging_variable(backend):
    result = sj.minimize(sj.Function((x - 1) ** 2 - y, [x, y]).compile(backend), [3, 2])
    assert result.status == "diverged"
    assert "y went from 2 to" in result.message


@pytest.mark.parametrize("solve", [sj.minimize, sj.least_squares])
def test_messages_name_row_that_is_not_finite(solve, backend):
    f = sj.Function(sp.sqrt(t - a) + 5, [a]).compile(backend)
    data = {t: [4e6, 3e6, 1.0, 6e6, 5e6]}
    with pytest.raises(sj.SymjacError, match="nan in row 2 of the data at the start"):
        solve(f, [2], data=data)
    result = solve(f, [0], sj.GradientDescent(0.1), data=data)
    assert result.status == "diverged"
    assert "in row 2 of the data" in result.message
