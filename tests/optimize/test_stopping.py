"""A run succeeds exactly when it ends at a stationary point, whatever the units."""

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose

import symjac as sj

x, y = sp.symbols("x y")
ROSENBROCK = (1 - x) ** 2 + 100 * (y - x**2) ** 2
FULL_BATCH_RULES = [None, sj.LBFGS(), sj.Newton(), sj.Newton("products")]
ALL_RULES = [
    *FULL_BATCH_RULES,
    sj.GradientDescent(0.01),
    sj.AdaptiveDescent(),
    sj.Momentum(),
    sj.Adam(0.1),
]


@pytest.fixture
def minimize_expression(backend):
    def minimize_expression(expr, start, rule, **options):
        f = sj.Function(expr, [x, y][: len(start)]).compile(backend)
        return sj.minimize(f, start, rule, **options)

    return minimize_expression


@pytest.mark.parametrize("rule", FULL_BATCH_RULES, ids=repr)
@pytest.mark.parametrize(
    ("factor", "offset", "units"),
    [
        (1e-40, 0, (1, 1)),
        (1e40, 0, (1, 1)),
        (1, 1e15, (1, 1)),
        (1, 0, (1e-12, 1e-12)),
        (1, 1, (1e12, 1e12)),
        (1, 0, (1e-4, 1e4)),
    ],
)
def test_accuracy_does_not_depend_on_units(minimize_expression, rule, factor, offset, units):
    expr = factor * ROSENBROCK.subs({x: x / units[0], y: y / units[1]}) + offset
    result = minimize_expression(expr, np.multiply([-1.2, 1], units), rule)
    assert result.success
    assert_allclose(result.x, units, rtol=1e-9)


def test_descent_stops_at_the_same_step_whatever_the_scale(minimize_expression):
    expr = (x - 1) ** 2 + 3 * (y + x) ** 2
    runs = [
        minimize_expression(k * expr, [4, 4], sj.GradientDescent(0.125 / k))
        for k in (1, 2**80, 2**-80)
    ]
    assert all(run.success for run in runs)
    assert len({run.nit for run in runs}) == 1


@pytest.mark.parametrize(
    "rule", [*FULL_BATCH_RULES, sj.GradientDescent(0.1), sj.AdaptiveDescent()], ids=repr
)
@pytest.mark.parametrize(
    ("expr", "start", "expected"),
    [
        (x**2 + 2 * y**2, [1, 1], [0, 0]),
        (sp.cosh(x) + (y - x - 1) ** 2, [1, 1], [0, 1]),
        (sp.expand((x - 1.1) ** 2 + (y - 0.3) ** 2), [3, 3], [1.1, 0.3]),
        ((x - 1) ** 2, [3, 5], [1, 5]),
        ((x + y - 2) ** 2, [3, 3], [1, 1]),
        ((x - 1) ** 2 + (y - 2) ** 2, [1, 2], [1, 2]),
    ],
    ids=["origin", "one zero", "cancellation", "unused", "singular Hessian", "optimal start"],
)
def test_degenerate_minima_are_converged(minimize_expression, rule, expr, start, expected):
    result = minimize_expression(expr, start, rule)
    assert result.success
    assert_allclose(result.x, expected, atol=1e-6)


@pytest.mark.parametrize("rule", FULL_BATCH_RULES, ids=repr)
@pytest.mark.parametrize("expr", [x**4 + y**2, 1 + (x - 2) ** 4 + y**4], ids=str)
def test_singular_minima_are_converged(minimize_expression, rule, expr):
    result = minimize_expression(expr, [1, 1], rule)
    assert result.success
    assert np.abs(result.jac).max() < 1e-15


def test_minimum_within_rounding_of_zero_is_converged(backend):
    values = np.random.default_rng(0).normal(size=1000)
    f = sj.Function((x - y) ** 2, [x]).compile(backend)
    for rule in (*FULL_BATCH_RULES, sj.GradientDescent(1e-4)):
        assert sj.minimize(f, [0.0], rule, data={y: values - values.mean()}).success


@pytest.mark.parametrize(
    ("expr", "start"),
    [
        ((x - 1) ** 2, [3]),
        (1e12 + (x - 1) ** 2, [3]),
        ((x - 1e9) ** 2, [1e9 + 10]),
        (1e16 * (x - y) ** 2 + (x - 1) ** 2, [3, 3]),
    ],
    ids=["plain", "large f", "large x", "narrow valley"],
)
def test_small_step_is_not_converged(minimize_expression, expr, start):
    assert minimize_expression(expr, start, sj.GradientDescent(1e-30)).status == "stalled"
    assert minimize_expression(expr, start, sj.AdaptiveDescent(1e-30)).status == "stalled"


@pytest.mark.parametrize("rule", ALL_RULES, ids=repr)
@pytest.mark.parametrize(
    ("expr", "start"),
    [
        (x + y**2, [1, 1]),
        (y**2 - x**2, [1, 1]),
        (-sp.log(x), [1]),
        (sp.sqrt(x) + y**2, [1, 1]),
        (10 * abs(x - y) + x + y, [1, 2]),
        (-sp.exp(-(x**2)) + 1, [40]),
    ],
    ids=["linear", "saddle", "logarithmic", "domain boundary", "nonsmooth", "plateau"],
)
def test_run_that_reaches_no_minimum_is_not_converged(minimize_expression, rule, expr, start):
    result = minimize_expression(expr, start, rule, maxiter=150)
    assert not result.success
    assert np.isfinite([*result.x, result.fun]).all()


@pytest.mark.parametrize("rule", FULL_BATCH_RULES, ids=repr)
def test_function_unbounded_below_diverges(minimize_expression, rule):
    assert minimize_expression(y**2 - x**2, [1, 1], rule).status == "diverged"


@pytest.mark.parametrize("rule", FULL_BATCH_RULES, ids=repr)
def test_unreachable_gtol_stalls_at_the_minimum(minimize_expression, rule):
    result = minimize_expression(
        1e20 * (sp.exp(x) - 3.3 * x + sp.cosh(y - x * x)), [0, 0], rule, gtol=1e-30
    )
    assert result.nit < 100
    assert result.success == (np.abs(result.jac).max() <= 1e-30)
    assert result.x[0] == pytest.approx(np.log(3.3), rel=1e-12)
