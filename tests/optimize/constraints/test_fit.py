"""Constrained least squares, against the same fit with the constraint eliminated."""

import pickle

import dask.array as da
import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose

import symjac as sj
from symjac.optimize import api

a, b, c, t, y = sp.symbols("a b c t y")
RNG = np.random.default_rng(0)
TIMES = np.linspace(0, 3, 30)
DATA = {t: TIMES, y: 0.7 * np.exp(-1.5 * TIMES) + 0.3 + 0.02 * RNG.normal(size=30)}
SIGMA = RNG.uniform(0.01, 0.03, 30)
MODEL = sj.Function(a * sp.exp(-b * t) + c - y, [a, b, c])
ELIMINATED = sj.Function(a * sp.exp(-b * t) + 1 - a - y, [a, b])


@pytest.mark.parametrize(
    "options", [{}, {"sigma": SIGMA, "loss": "soft_l1"}], ids=["plain", "robust"]
)
def test_errors_respect_an_equality(backend, options):
    constraints = [sp.Eq(1e6 * (a + c), 1e6), b <= 10]
    fit = sj.least_squares(
        MODEL.compile(backend), [1, 1, 0], data=DATA, constraints=constraints, **options
    )
    fit = pickle.loads(pickle.dumps(fit))
    expected = sj.least_squares(ELIMINATED, [1, 1], data=DATA, **options)
    assert fit.success and fit.dof == expected.dof == 28
    assert_allclose(fit.x[:2], expected.x, rtol=1e-9)
    assert_allclose(fit.cov[:2, :2], expected.cov, rtol=1e-7)
    assert fit.stderr[2] == pytest.approx(expected.stderr[0])
    assert fit.propagate(a + c).stderr < 1e-15
    assert "1 active constraint" in fit.summary()


def test_active_inequality_fixes_a_variable_and_a_slack_one_does_not():
    active = sj.least_squares(MODEL, [1, 1, 0], data=DATA, constraints=b <= 1)
    expected = sj.least_squares(sj.Function(a * sp.exp(-t) + c - y, [a, c]), [1, 0], data=DATA)
    assert_allclose(active.stderr, np.insert(expected.stderr, 1, 0), rtol=1e-8)
    slack = sj.least_squares(MODEL, [1, 1, 0], data=DATA, constraints=b <= 5)
    assert_allclose(slack.cov, sj.least_squares(MODEL, [1, 1, 0], data=DATA).cov, rtol=1e-7)


def test_constraint_identifies_a_variable_that_no_residual_reads():
    model = sj.Function(a * t - y, [a, b])
    fit = sj.least_squares(model, [1, 1], data=DATA, constraints=sp.Eq(b, 1e15 * a))
    assert fit.success and fit.flags == ("", "")
    assert fit.stderr[1] == pytest.approx(1e15 * fit.stderr[0])


def test_constraint_on_each_row_of_the_data():
    line = sj.Function(a * t + b - y, [a, b])
    fit = sj.least_squares(line, [0, 0], data=DATA, constraints=a * t + b >= y)
    assert fit.success and fit.multipliers[0].shape == (30,)
    assert fit.residuals.min() == pytest.approx(0, abs=1e-12)


def test_streamed_data():
    data = {symbol: da.from_array(column, 16) for symbol, column in DATA.items()}
    fit = sj.least_squares(MODEL, [0.7, 1.5, 0.3], data=data, constraints=sp.Eq(a + c, 1))
    expected = sj.least_squares(ELIMINATED, [1, 1], data=DATA)
    assert fit.streamed and fit.success
    assert_allclose(fit.stderr[:2], expected.stderr, rtol=1e-7)


@pytest.mark.parametrize("loss", ["linear", "cauchy"])
def test_lagrangian_hessian_is_exact(loss, monkeypatch):
    programs, build_program = [], api.NonlinearProgram

    def record_program(*arguments):
        programs.append(build_program(*arguments))
        return programs[-1]

    monkeypatch.setattr(api, "NonlinearProgram", record_program)
    data, sigma = {t: [0.5, 2.0], y: [1.0, -1.0]}, [0.5, 2.0]
    rows = [a * b * c, sp.sin(c) * a]
    constraints = [rows[0] <= 1, sj.Constraint(sj.Function(rows[1], [c, a]), 0)]
    options = {"data": data, "sigma": sigma, "loss": loss, "maxiter": 0}
    sj.least_squares(MODEL, [1, 1, 1], constraints=constraints, **options)
    (program,), point = programs, np.array([0.3, 0.8, -0.4])
    squares = [
        (MODEL.expr.subs({t: time, y: value}) / deviation) ** 2
        for time, value, deviation in zip(*data.values(), sigma, strict=True)
    ]
    objective = sum(square if loss == "linear" else sp.log(1 + square) for square in squares) / 2
    hessian = sp.hessian(2 * objective + 3 * rows[0] - 5 * rows[1], [a, b, c])
    actual = np.zeros((3, 3))
    values = program.evaluate_hessian(point, 2.0, np.array([3.0, -5.0]))
    np.add.at(actual, (program.layout.lower_rows, program.layout.lower_columns), values)
    assert_allclose(actual, np.tril(sp.lambdify([a, b, c], hessian)(*point)), rtol=1e-12)
