"""Problems whose scale or conditioning can cause premature termination."""

import numpy as np
import pytest
import sympy as sp

import symjac as sj

a, b, t, x, y = sp.symbols("a b t x y")
TIMES = np.linspace(0, 4, 40)
NOISE = 0.05 * np.random.default_rng(1).normal(size=40)
DECAY = {t: TIMES, y: 3 * np.exp(-1.3 * TIMES) + 0.5 + NOISE}


@pytest.mark.parametrize("origin", [1e8, 1.7e9, 1e11])
def test_linear_fit_with_large_offset(origin, backend):
    seconds = np.arange(40) / 8
    ys = 2 - 0.5 * seconds + 0.3 * np.random.default_rng(0).normal(size=40)
    line = sj.Function(a * t + b - y, [a, b]).compile(backend)
    fit = sj.least_squares(line, [0, 0], data={t: origin + seconds, y: ys})
    (coefficient, _), cov = np.polyfit(seconds, ys, 1, cov=True)
    assert fit.success
    assert fit.x[0] == pytest.approx(coefficient, rel=1e-4)
    assert fit.stderr[0] == pytest.approx(np.sqrt(cov[0, 0]), rel=1e-3)


@pytest.mark.parametrize("start", [1e5, 1e6, 1e7])
def test_curved_valley_is_not_converged_before_minimum(start, backend):
    f = sj.Function((1 - x) ** 2 + 100 * (y - x**2) ** 2, [x, y]).compile(backend)
    result = sj.minimize(f, [start, -start], sj.Newton(), maxiter=100)
    assert not result.success or np.allclose(result.x, 1)


@pytest.mark.parametrize("start", [0.1, 1.0, 30.0])
@pytest.mark.parametrize("rule", [sj.LBFGS(), sj.Newton()], ids=["LBFGS", "Newton"])
def test_pole_is_not_converged(rule, start, backend):
    assert not sj.minimize(sj.Function(sp.log(x), x).compile(backend), start, rule).success


@pytest.mark.parametrize("bounds", [(0, 2), (-2, 0)])
@pytest.mark.parametrize("rule", [None, sj.Newton()], ids=["default", "Newton"])
def test_start_at_maximum_on_either_bound_reaches_minimum(rule, bounds, backend):
    f = sj.Function(x**4 - 2 * x**2 + y**4 - 2 * y**2, [x, y]).compile(backend)
    result = sj.minimize(f, [0, 0], rule, bounds=bounds)
    assert result.success and result.fun == pytest.approx(-2)


@pytest.mark.parametrize("form", ["dense", "products"])
@pytest.mark.parametrize("amplitude", [1e4, 1e5, 1e6, 4e6])
def test_unbounded_valley_is_not_converged(amplitude, form, backend):
    # With a negative rate, the infimum is a straight line, reached as the variables diverge.
    coefficient, intercept = np.polyfit(TIMES, DECAY[y], 1)
    start, residual = (
        [-amplitude, coefficient / amplitude, amplitude + intercept],
        a * sp.exp(-b * t) + x - y,
    )
    f, sum_of_squares = (
        sj.Function(e, [a, b, x]).compile(backend) for e in (residual, residual**2)
    )
    fit = sj.least_squares(f, start, sj.LevenbergMarquardt(form), data=DECAY, maxiter=300)
    result = sj.minimize(sum_of_squares, start, sj.Newton(form), data=DECAY, maxiter=300)
    for run in (fit, result):
        assert not run.success or run.x[1] == pytest.approx(1.3, abs=0.1)


def test_asymptote_is_reported_as_stalled(backend):
    saturating = sj.Function(a * t / (b + t) - y, [a, b]).compile(backend)
    convex = {t: TIMES, y: TIMES + 0.1 * TIMES**2 + NOISE}
    assert sj.least_squares(saturating, [1, 1], data=convex).status == "stalled"


@pytest.mark.parametrize("amplitude", [a * b, a * sp.exp(b), a / b, a + b], ids=str)
def test_redundant_variables_converge(amplitude, backend):
    f = sj.Function(amplitude * sp.exp(-x * t) - y, [a, b, x]).compile(backend)
    expected = sj.least_squares(sj.Function(a * sp.exp(-x * t) - y, [a, x]), [1, 1], data=DECAY)
    for start in np.random.default_rng(0).uniform(0.5, 3, (5, 3)):
        fit = sj.least_squares(f, start, data=DECAY)
        assert fit.success and fit.rss == pytest.approx(expected.rss, rel=1e-12)


@pytest.mark.parametrize("form", ["dense", "sparse", "products"])
@pytest.mark.parametrize("bounds", [None, (0, None)], ids=["unbounded", "positive"])
@pytest.mark.parametrize("unit", [1e-3, 1, 1e3])
def test_fit_converges_from_zero_jacobian(unit, bounds, form, backend):
    rise = sj.Function(a * (1 - sp.exp(-b * t)) - y, [a, b]).compile(backend)
    data = {t: unit * TIMES, y: 3 * (1 - np.exp(-1.3 * TIMES))}
    fit = sj.least_squares(rise, [0, 0], sj.LevenbergMarquardt(form), data=data, bounds=bounds)
    assert fit.success
    assert fit.x == pytest.approx([3, 1.3 / unit])


@pytest.mark.parametrize("rule", [sj.LBFGS(), sj.GradientDescent(), sj.Newton()], ids=repr)
def test_saddle_of_fit_is_not_converged(rule, backend):
    f = sj.Function([a * b - 1, a - b], [a, b]).compile(backend)
    fit = sj.least_squares(f, [0, 0], rule, maxiter=50)
    assert not fit.success or fit.rss < 1e-20


@pytest.mark.parametrize(
    ("residuals", "start", "rss"),
    [
        ([a * b - 1, a - b], [0, 0], 0),
        ([a - 1, b**2 - 4], [5, 0], 0),
        ([a + b - 3, a * b - 2], [1, 1], 0),
        ([a - 1, b**2 + 2], [5, 0], 4),
        ([a + b - 1, (a - b) ** 2 + 2], [5, 1], 4),
    ],
    ids=["full rank", "zero column", "equal columns", "minimum", "oblique minimum"],
)
def test_fit_distinguishes_saddles_from_singular_minima(residuals, start, rss, backend):
    fit = sj.least_squares(sj.Function(residuals, [a, b]).compile(backend), start)
    assert fit.success and fit.rss == pytest.approx(rss, abs=1e-20)


def test_large_fit_escapes_saddle(backend):
    i, u = sp.Symbol("i", integer=True), sp.IndexedBase("u", shape=(150,))
    f = sj.Function(sj.vector(u[i] ** 2 - 4, (i, 0, 149)), u).compile(backend)
    fit = sj.least_squares(f, np.zeros(150))
    assert fit.success and np.allclose(np.abs(fit.x), 2)
