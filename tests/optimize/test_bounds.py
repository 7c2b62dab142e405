import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal

import symjac as sj
from tests.optimize.classics import build_classic_problem

x, y = sp.symbols("x y")
FULL_BATCH_RULES = [None, sj.LBFGS(), sj.Newton(), sj.Newton("products"), sj.Newton("sparse")]
EQUATION_RULES = [
    sj.GradientDescent(0.05),
    sj.AdaptiveDescent(),
    sj.Momentum(),
    sj.Nesterov(),
    sj.AdaGrad(1.0),
    sj.RMSProp(0.1 * 0.99**sj.step),
    sj.Adam(0.1),
]


@pytest.mark.parametrize("rule", FULL_BATCH_RULES + EQUATION_RULES, ids=repr)
def test_every_rule_is_feasible_and_finds_the_constrained_minimum(quadratic, rule):
    result = sj.minimize(
        quadratic, [-3, -1], rule, bounds={x: (None, 1), "y": (-0.5, 2)}, history=True
    )
    assert result.success
    assert result.x[0] == 1
    assert result.x[1] == pytest.approx(0.1, abs=1e-7)
    assert_array_equal(result.history.x[0], [-3, -0.5])
    assert ((result.history.trial >= [-np.inf, -0.5]) & (result.history.trial <= [1, 2])).all()


@pytest.mark.parametrize("rule", [*FULL_BATCH_RULES, sj.GradientDescent(0.05)], ids=repr)
def test_converges_at_corner_fixed_variable_and_infinite_derivative(backend, quadratic, rule):
    corner = sj.minimize(quadratic, [0, 3], rule, bounds=[(None, 1), (2, None)])
    fixed = sj.minimize(quadratic, [0, 0], rule, bounds=[(None, None), (1, 1)])
    root = sj.Function(sp.sqrt(x) + (y - 1) ** 2, [x, y]).compile(backend)
    edge = sj.minimize(root, [1, 3], rule, bounds={x: (0, None)})
    assert (corner.status, fixed.status, edge.status) == ("converged",) * 3
    assert_allclose([corner.x, fixed.x, edge.x], [[1, 2], [2, 1], [0, 1]], rtol=1e-9)


@pytest.mark.parametrize("seed", range(6))
def test_random_boxes_match_bounded_linear_least_squares(backend, seed):
    optimize = pytest.importorskip("scipy.optimize")
    rng = np.random.default_rng(seed)
    matrix = rng.normal(size=(20, 12)) @ (np.eye(12) + rng.normal(size=(12, 12)))
    target, lower = 5 * rng.normal(size=20), rng.uniform(-1, 0.2, 12)
    expected = optimize.lsq_linear(matrix, target, (lower, lower + 1), "bvls", tol=1e-14).x
    w, A, b = sp.MatrixSymbol("w", 12, 1), sp.MatrixSymbol("A", 20, 12), sp.MatrixSymbol("b", 20, 1)
    residuals = sj.Function(A * w - b, w).compile(backend).bind(A=matrix, b=target)
    for rule in (None, sj.LevenbergMarquardt("sparse"), sj.LBFGS(), sj.Newton()):
        fit = sj.least_squares(residuals, np.zeros(12), rule, bounds={w: (lower, lower + 1)})
        assert fit.success
        assert_allclose(fit.x, expected, atol=1e-7)


@pytest.mark.parametrize("name", ["wood", "watson_9"])
def test_nonlinear_fits_in_random_boxes_satisfy_kkt_conditions(backend, name):
    problem, rng = build_classic_problem(name), np.random.default_rng(0)
    residuals = sj.Function(problem.residuals, problem.variables).compile(backend)
    for _ in range(20):
        start = rng.normal(size=len(problem.start)) * 2
        lower, upper = start - rng.uniform(0, 2, start.size), start + rng.uniform(0, 2, start.size)
        fit = sj.least_squares(residuals, start, bounds=list(zip(lower, upper, strict=True)))
        gradient = residuals(fit.x) @ residuals.jacobian(fit.x)
        assert fit.success
        assert_allclose(np.clip(fit.x - gradient, lower, upper), fit.x, atol=1e-8)


def test_gtol_applies_to_the_projected_gradient(rosenbrock):
    result = sj.minimize(rosenbrock, [-1.2, 1], bounds=(None, 0.5), gtol=1e-10)
    assert result.success
    assert_allclose([result.x, result.jac], [[0.5, 0.25], [-1, 0]], atol=1e-9)


def test_mini_batches_respect_bounds(linear_regression):
    f, data = linear_regression
    options = {"data": data, "batch_size": 5, "epochs": 20, "rng": 0, "bounds": [(0, 1.5), (0, 1)]}
    assert_allclose(sj.minimize(f, [0, 1], sj.Momentum(1e-3), **options).x, [1.5, 0], atol=0.01)


def test_bounds_accept_array_entry_and_scipy_bounds(backend):
    optimize = pytest.importorskip("scipy.optimize")
    w = sp.IndexedBase("w", shape=(3,))
    f = sj.Function(sum((w[k] - 5) ** 2 for k in range(3)), w).compile(backend)
    for bounds in ({w[1]: (0, 2)}, optimize.Bounds(0, [9, 2, 9])):
        assert_allclose(sj.minimize(f, np.ones(3), bounds=bounds).x, [5, 2, 5])


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ([(0, 1)], "1 items but there are 2 variables"),
        ([(0, 1), (2, 1)], r"bounds of y are \(2, 1\)"),
        ([(0, 1), (np.nan, 1)], "bounds of y"),
        ([(0, 1), (0, 1, 2)], "pair"),
        ({"z": (0, 1)}, "z, which is not among"),
        ({x: 3}, "bounds of x must be"),
        ({x: ([0, 0], 1)}, "shape"),
        (3, "pairs"),
    ],
)
def test_invalid_bounds_raise(quadratic, bounds, message):
    with pytest.raises(sj.SymjacError, match=message):
        sj.minimize(quadratic, [0, 0], bounds=bounds)


@pytest.mark.parametrize(
    "bounds",
    [
        ([0, 0], [5, 5]),
        ([1, 0], [5, np.inf]),
        (np.array([0, 1]), np.array([4, 5])),
        ((0, 0), (5, 5)),
        [[0, 0], [5, 5]],
        ((0, 1), (3, 5)),
        np.array([[0, 1], [3, 5]]),
        (0, [5, 6]),
        ([0, 0, 0], [5, 5, 5]),
    ],
    ids=str,
)
def test_fit_rejects_scipy_style_lowers_and_uppers(bounds):
    variables = sp.symbols(f"v:{len(bounds[1])}")
    f = sj.Function([v - 2 for v in variables], variables)
    with pytest.raises(sj.SymjacError, match=r"scipy\.optimize\.Bounds\(lowers, uppers\)"):
        sj.least_squares(f, np.ones(len(variables)), bounds=bounds)


def test_two_variable_fit_accepts_pairs_and_scipy_bounds():
    optimize = pytest.importorskip("scipy.optimize")
    f, pairs = sj.Function([x - 2, y - 2], [x, y]), [(0, 1), (3, 5)]
    fixed, scipy_bounds = [(1, 1), (3, 3)], optimize.Bounds([0, 3], [1, 5])
    for bounds in (pairs, fixed, scipy_bounds):
        assert_allclose(sj.least_squares(f, [0, 4], bounds=bounds).x, [1, 3])


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [(([0, 1], [0, 5]), [1, 2]), (((0, 1), (1, 5)), [1, 2]), (((0, 1), (3, None)), [1, 3])],
    ids=["empty for SciPy", "same for SciPy", "None"],
)
def test_fit_accepts_pairs_that_scipy_does_not_read_differently(bounds, expected):
    f = sj.Function([x - 2, y - 2], [x, y])
    assert_allclose(sj.least_squares(f, [0, 4], bounds=bounds).x, expected)
