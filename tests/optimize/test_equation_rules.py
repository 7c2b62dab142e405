import copy
import pickle

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal

import symjac as sj
from tests.optimize.classics import build_nist_problem

x, y, z = sp.symbols("x y z")
theta, g, rate = sj.EquationRule.point, sj.EquationRule.gradient, sj.EquationRule.rate


def compute_quadratic_gradient(point):
    return np.array([2 * point[0] + point[1] - 5, point[0] + 20 * point[1] - 3])


def test_example_7_1(quadratic):
    result = sj.minimize(quadratic, [-3, -1], sj.GradientDescent(0.085), history=True)
    assert_allclose(result.history.x[:3], [[-3, -1], [-1.98, 1.21], [-1.32125, -0.4237]])
    assert result.success
    assert_allclose(result.x, [97 / 39, 1 / 39], rtol=1e-11)


@pytest.mark.parametrize(("lr", "status"), [(0.099, "converged"), (0.1, "diverged")])
def test_example_7_1_has_a_largest_stable_rate(quadratic, lr, status):
    assert sj.minimize(quadratic, [-3, -1], sj.GradientDescent(lr)).status == status


def test_descent_converges_to_the_nearest_local_minimum(backend):
    f = sj.Function(x**4 + 7 * x**3 + 5 * x**2 - 17 * x + 3, x).compile(backend)
    result = sj.minimize(f, 0.0, sj.GradientDescent(0.01))
    assert np.shape(result.x) == np.shape(result.jac) == ()
    assert result.x == pytest.approx(0.662380877235, abs=1e-11)


# Points after 2 and 40 steps, recorded from Optax 0.2.9 in float64. Its AdaGrad ran with no initial
# accumulator, and its RMSProp with eps_in_sqrt=False.
OPTAX_TRAJECTORIES = [
    (
        sj.Momentum(0.01, 0.8),
        [-0.887030693764631, 1.08600265147709, 0.498942791437203],
        [0.722442871787521, 0.477179958080654, -0.234942016409045],
    ),
    (
        sj.Nesterov(0.01, 0.8),
        [-0.850532902480347, 1.0715259075178, 0.49683597252618],
        [0.712384987937436, 0.466608429992649, -0.226049708709764],
    ),
    (
        sj.AdaGrad(0.3, eps=0),
        [-1.00126741341162, 1.0767853865413, 0.499941392526608],
        [0.182051141648516, 0.0152674770657684, -0.0792981749105363],
    ),
    (
        sj.RMSProp(0.02, 0.9, 1e-3),
        [-1.10199400460866, 1.09360411454821, 0.513066577414961],
        [-0.599012128972384, 0.473555995465723, 0.300969751296968],
    ),
    (
        sj.Adam(0.05, 0.85, 0.99, 1e-3),
        [-1.1014361185876, 1.09777491848297, 0.488512457227606],
        [-0.392341627217893, 0.213407500941535, 0.202181526253547],
    ),
    (
        sj.Adam(),
        [-1.19800017032392, 1.0019997903412, 0.498016466762657],
        [-1.16113230712207, 1.03854555654354, 0.489769152146197],
    ),
]


@pytest.mark.parametrize(
    ("rule", "second", "last"), OPTAX_TRAJECTORIES, ids=[repr(row[0]) for row in OPTAX_TRAJECTORIES]
)
def test_trajectories_match_optax(backend, rule, second, last):
    expr = (1 - x) ** 2 + 5 * (y - x**2) ** 2 + sp.sin(x * z) + z**2
    f, start = sj.Function(expr, [x, y, z]).compile(backend), np.array([-1.2, 1.0, 0.5])
    assert_allclose(sj.minimize(f, start, rule, maxiter=2).x, second, rtol=1e-13)
    assert_allclose(sj.minimize(f, start, rule, maxiter=40).x, last, rtol=1e-10)
    point, state = start, rule.init(start)
    for _ in range(40):
        point, state = rule.step(point, state, f)
    assert_allclose(point, last, rtol=1e-10)


@pytest.mark.parametrize("lr", [0.08 / (1 + sj.step / 10), lambda k: 0.08 / (1 + k / 10)])
@pytest.mark.parametrize("lower", [-np.inf, -0.5])
def test_momentum_follows_its_equation_under_a_schedule_and_bounds(quadratic, lr, lower):
    point = previous = np.array([-0.3, 1.0])
    for k in range(30):
        unprojected = (
            point
            - 0.08 / (1 + k / 10) * compute_quadratic_gradient(point)
            + 0.7 * (point - previous)
        )
        point, previous = np.maximum(unprojected, lower), point
    result = sj.minimize(
        quadratic, [-0.3, 1], sj.Momentum(lr, 0.7), maxiter=30, bounds=(lower, None)
    )
    assert (result.status, result.nit) == ("completed", 30)
    assert_allclose(result.x, point, rtol=1e-12)


def test_schedule_may_start_at_zero(quadratic):
    warm_up = sp.Piecewise((0, sj.step < 100), (0.05, True))
    for rule in (sj.GradientDescent(warm_up), sj.AdaptiveDescent(warm_up)):
        result = sj.minimize(quadratic, [-3, -1], rule)
        assert result.success
        assert result.nit > 100


def test_adaptive_descent_accepts_or_rejects_each_step(quadratic):
    point, lr, expected_iterates, accepted = np.array([-3.0, -1.0]), 0.5, [], []
    for _ in range(25):
        trial = point - lr * compute_quadratic_gradient(point)
        accepted.append(quadratic(trial) < quadratic(point))
        point, lr = (trial, lr * 1.3) if accepted[-1] else (point, lr * 0.4)
        expected_iterates.append((point, trial))
    rule = sj.AdaptiveDescent(0.5, grow=1.3, shrink=0.4)
    history = sj.minimize(quadratic, [-3, -1], rule, maxiter=25, history=True).history
    assert not all(accepted)
    assert_array_equal(history.accepted, [True, *accepted])
    assert_allclose(np.stack([history.x, history.trial], axis=1)[1:], expected_iterates, rtol=1e-11)


@pytest.mark.parametrize("start", ["start1", "start2"])
def test_adaptive_descent_fits_danwood(backend, reference, start):
    case = next(case for case in reference("nist.json") if case["name"] == "DanWood")
    residual, variables, data = build_nist_problem(case)
    f = sj.Function(residual**2, variables).compile(backend)
    result = sj.minimize(f, case[start], sj.AdaptiveDescent(), data=data)
    assert result.success
    assert_allclose(result.x, case["certified_values"], rtol=1e-6)


def test_user_equations_are_evaluated_in_order(quadratic):
    mean, beta, direction = sp.symbols("mean beta direction")
    lion = sj.EquationRule(
        [
            (direction, sp.sign(beta * mean + (1 - beta) * g)),
            (theta, theta - rate * direction / (1 + sj.step)),
            (mean, (mean + g) / 2),
        ],
        lr=0.5,
        state={mean: beta * theta},
        settings={beta: 0.9},
        name="Lion",
    )
    point = np.array([-3.0, -1.0])
    expected_mean = 0.9 * point
    for k in range(20):
        gradient = compute_quadratic_gradient(point)
        point = point - 0.5 * np.sign(0.9 * expected_mean + 0.1 * gradient) / (1 + k)
        expected_mean = (expected_mean + gradient) / 2
    result = sj.minimize(quadratic, [-3, -1], lion, maxiter=20)
    assert_allclose(result.x, point, rtol=1e-13)
    assert result.message.startswith("Lion")
    assert "mean <- g/2 + mean/2" in repr(lion)


RULES = [
    sj.GradientDescent(0.1 / (10 + sj.step)),
    sj.AdaptiveDescent(),
    sj.Adam(0.1),
    sj.EquationRule({theta: theta - rate * sp.tanh(g)}, 0.1),
    sj.LBFGS(4),
    sj.Newton("products"),
]


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: type(rule).__name__)
def test_rules_are_copyable_and_stateless(quadratic, rule):
    first = sj.minimize(quadratic, [-3, -1], rule, maxiter=3)
    for duplicate in (rule, copy.deepcopy(rule), pickle.loads(pickle.dumps(rule))):
        assert repr(duplicate) == repr(rule)
        assert_array_equal(sj.minimize(quadratic, [-3, -1], duplicate, maxiter=3).x, first.x)


def test_rule_repr_is_its_constructor_call():
    assert repr(sj.Momentum(0.1, 0.5)) == "Momentum(lr=0.1, momentum=0.5)"


@pytest.mark.parametrize(
    ("build_rule", "message"),
    [
        (lambda: sj.GradientDescent(0), "lr must be finite and above 0"),
        (lambda: sj.GradientDescent(float("nan")), "lr must be finite"),
        (lambda: sj.GradientDescent("0.1"), "lr must be a real number"),
        (lambda: sj.GradientDescent(1 / sp.Symbol("k")), "only on symjac.step"),
        (lambda: sj.Momentum(0.1, 1.0), "momentum must be"),
        (lambda: sj.AdaptiveDescent(0.1, shrink=1), "shrink must be"),
        (lambda: sj.AdaptiveDescent(0.1, grow=0.5), "grow must be"),
        (lambda: sj.LBFGS(0), "memory must be at least 1"),
        (lambda: sj.Newton("banded"), "form must be"),
        (lambda: sj.EquationRule({theta: theta - x * g}), "reads x"),
        (lambda: sj.EquationRule({x: g}), "no equation assigns"),
        (lambda: sj.EquationRule({theta: "theta - g"}), "needs an expression"),
        (lambda: sj.EquationRule({rate: g, theta: g}), "cannot be assigned"),
        (lambda: sj.EquationRule({theta: x}, state={x: g}), "first value of x reads g"),
        (lambda: sj.EquationRule({theta: x}, state={x: 0}, settings={x: 1}), "of their own"),
    ],
)
def test_invalid_settings_raise(build_rule, message):
    with pytest.raises(sj.SymjacError, match=message):
        build_rule()


def test_schedule_must_be_finite_from_step_zero(quadratic):
    with pytest.raises(sj.SymjacError, match="lr is inf at step 0"):
        sj.minimize(quadratic, [0, 0], sj.GradientDescent(1 / sj.step))
