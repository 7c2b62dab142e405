"""Shifting or rescaling a fit gives the centred fit's answer, or is not a success."""

import numpy as np
import pytest
import sympy as sp
from scipy import optimize

import symjac as sj

a, b, c, d, t, y = sp.symbols("a b c d t y")
EPSILON = np.finfo(float).eps
POLYNOMIALS = [a + b * t, a + b * t + c * t**2, a + b * t + c * t**2 + d * t**3]
PEAKS = [
    a * sp.exp(-(((t - b) / c) ** 2)) + d,
    a / (1 + ((t - b) / c) ** 2) + d,
    a / (1 + sp.exp(-(t - b) / c)) + d,
    a * sp.sin((t - b) / c) + d,
]


def generate_case(model, seed):
    """Return the shifted start, data and solution, and the centred fit's sum of squares."""
    rng = np.random.default_rng(seed)
    variables = sorted(model.free_symbols - {t}, key=str)
    evaluate = sp.lambdify([variables, t], model)
    t_unit, y_unit = 10 ** rng.uniform(-15, 15, 2)
    t_origin = t_unit * 10 ** rng.uniform(0, 15) * rng.choice([0, 1, 1, -1])
    y_origin = y_unit * 10 ** rng.uniform(0, 15) * rng.choice([0, 0, 1, -1])
    times = t_origin + t_unit * np.linspace(-5, 5, 40)
    centered_times, truth = (
        (times - t_origin) / t_unit,
        np.array([3, 0.4, 1.5, 1][: len(variables)]),
    )
    values = y_origin + y_unit * (evaluate(truth, centered_times) + 0.1 * rng.normal(size=40))
    centered = optimize.least_squares(
        lambda p: evaluate(p, centered_times) - (values - y_origin) / y_unit, truth, xtol=1e-15
    )
    if model in PEAKS:
        units, origins = np.array([y_unit, t_unit, t_unit, y_unit]), [0, t_origin, 0, y_origin]
        solution = origins + units * centered.x
        start = solution + units * rng.normal(size=4) * [0.5, 0.2, 0.1, 0.3]
    else:
        polynomial = np.polynomial.Polynomial(centered.x)
        shift = np.polynomial.Polynomial([-t_origin / t_unit, 1 / t_unit])
        solution = (y_unit * polynomial(shift) + y_origin).coef
        start = np.full(len(variables), seed % 2)
    return start, {t: times, y: values}, solution, 2 * centered.cost * y_unit**2


@pytest.mark.parametrize("model", POLYNOMIALS + PEAKS, ids=str)
def test_shifted_fit_matches_centered_fit_or_fails(model, backend):
    variables = sorted(model.free_symbols - {t}, key=str)
    residual = sj.Function(model - y, variables).compile(backend)
    for seed in range(25):
        start, data, solution, expected_rss = generate_case(model, seed)
        fit = sj.least_squares(residual, start, data=data)
        terms = np.abs(residual.bind(data).jacobian(solution)) @ np.abs(solution)
        rounding_error = EPSILON * np.linalg.norm(terms)
        if fit.success:
            assert np.sqrt(fit.rss) <= np.sqrt(expected_rss) * (1 + 1e-7) + rounding_error, seed
        else:
            assert rounding_error > 1e-3 * np.sqrt(expected_rss), (seed, fit.message)


@pytest.mark.parametrize("rule", [None, sj.LBFGS(), sj.Newton()], ids=repr)
def test_minimize_fits_line_to_unix_timestamps(rule, backend):
    seconds = np.linspace(0, 10, 40)
    values = 5 + 2 * seconds + 0.1 * np.random.default_rng(0).normal(size=40)
    f = sj.Function((a + b * t - y) ** 2, [a, b]).compile(backend)
    result = sj.minimize(f, [1, 1], rule, data={t: 1.7e9 + seconds, y: values})
    assert result.success
    assert result.x[1] == pytest.approx(np.polyfit(seconds, values, 1)[0], rel=1e-5)


def test_quintic_in_calendar_years_reaches_minimum(backend):
    years = np.arange(1985.0, 2021)
    values = 0.01 * (years - 2000) ** 3 + np.random.default_rng(1).normal(size=years.size)
    coefficients = sp.symbols("c:6")
    model = sum(coefficient * t**power for power, coefficient in enumerate(coefficients))
    residual = sj.Function(model - y, coefficients).compile(backend)
    fit = sj.least_squares(residual, np.ones(6), data={t: years, y: values})
    assert fit.success
    assert fit.rss == pytest.approx(np.polyfit(years - 2000, values, 5, full=True)[1][0], rel=1e-3)


def test_offset_that_hides_a_variable_is_named(backend):
    seconds = np.linspace(-5, 5, 40)
    residual = sj.Function(POLYNOMIALS[1] - y, [a, b, c]).compile(backend)
    fit = sj.least_squares(residual, [0, 0, 0], data={t: 1.7e9 + seconds, y: seconds**2})
    assert not fit.success
    assert "offset of t" in fit.message
