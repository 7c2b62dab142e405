"""Success exactly at constrained minima, at any scale."""

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose

import symjac as sj
from symjac.optimize.constraints import search
from tests.optimize.constraints.cutest import build_constrained_case

x, y, z = sp.symbols("x y z")
i, n = sp.symbols("i n", integer=True)
w = sp.IndexedBase("w", shape=(n,))
DISC, CIRCLE = x**2 + y**2 <= 1, sp.Eq(x**2 + y**2, 1)
# Rosenbrock's function on the unit disc.
DISC_MINIMUM = [0.786415154168, 0.617698312523]


def solve(objective, x0, constraints, **options):
    f = sj.Function(objective, [x, y, z][: len(x0)])
    return sj.minimize(f, x0, constraints=constraints, **options)


def test_hock_schittkowski_71(backend, capfd):
    v = sp.symbols("v:4")
    f = sj.Function(v[0] * v[3] * sum(v[:3]) + v[2], v).compile(backend)
    constraints = [sp.prod(v) >= 25, sp.Eq(sum(s**2 for s in v), 40)]
    result = sj.minimize(f, [1, 5, 5, 1], bounds=(1, 5), constraints=constraints)
    assert result.success and result.fun == pytest.approx(17.0140173)
    assert_allclose(result.x, [1, 4.7429994, 3.8211503, 1.3794082], rtol=1e-6)
    assert_allclose(result.multipliers, [-0.55229366, 0.16146857], rtol=1e-6)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("objective_scale", "row_scale", "x_unit", "y_unit"),
    [(1e-8, 1e8, 1, 1), (1e8, 1e-8, 1, 1), (1, 1, 1e9, 1e-9), (1, 1, 1e-9, 1e-9)],
)
@pytest.mark.parametrize("start", [(0, 0), (1, 3)])
def test_scale_does_not_change_the_answer(objective_scale, row_scale, x_unit, y_unit, start, capfd):
    u, v, units = x / x_unit, y / y_unit, np.array([x_unit, y_unit])
    objective = objective_scale * ((1 - u) ** 2 + 100 * (v - u**2) ** 2)
    result = solve(objective, start * units, row_scale * (u**2 + v**2) <= row_scale)
    assert result.success
    assert_allclose(result.x / units, DISC_MINIMUM, rtol=1e-10)
    assert result.multipliers[0] * row_scale / objective_scale == pytest.approx(0.1214965570)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("objective", "x0", "constraints", "minimum"),
    [
        # The start is a stationary point of the violation, a maximum or a saddle.
        (x + y, [0, 0], CIRCLE, -(2**0.5)),
        (x**2 + y**2, [0, 0], sp.Eq(x * y, 1), 2),
        (y, [0, 1], CIRCLE, -1),
        (-(x**2) - 2 * y**2, [0, 0], DISC, -2),
        (-x * y, [0, 0], [x + y <= 2, x >= 0, y >= 0], -1),
        (-x * y * z, [0, 0, 0], [x + y + z <= 3, x >= 0, y >= 0, z >= 0], -1),
        (x**3 + y**2, [0, 0], DISC, -1),
        # Every term of a condition vanishes at the solution.
        (sp.Integer(5), [1, 3], [CIRCLE, sp.Eq(x, y)], 5),
        (x**2 + y**2, [1, 3], [x >= 0, x + y >= 0], 0),
        (x**4 + y**4, [1, 3], sp.Eq(x + 2 * y, 0), 0),
        ((x - 1) ** 6 + (y - x) ** 2, [2, 3], x + y <= 10, 0),
        ((x - 0.1) ** 2 + (x - 0.2) ** 2 + (x + 0.3) ** 2 + y, [1, 1], y >= 0, 0.14),
        (sp.Max(0, 1 - x) ** 2 + y, [-3, 1], y >= 0, 0),
        # The multipliers or the minima are not unique.
        (x**2 + y**2, [1, 3], [sp.Eq(x + y, 1), sp.Eq(2 * x + 2 * y, 2)], 0.5),
        (x + y, [3, 3], [x + y >= 1, x >= 0, y >= 0], 1),
        # The first trial point is outside the domain.
        (x - sp.log(x) + y**2, [8, 1], x + y >= 0.5, 1),
        (x + y**2, [8, 1], sp.log(x) >= 0, 1),
        ((x - 1e9) ** 2 + (y - 2) ** 2, [0, 0], x + y <= 1e9 + 1, 0.5),
    ],
    ids=str,
)
def test_degenerate_problem_reaches_its_minimum(objective, x0, constraints, minimum):
    result = solve(objective, x0, constraints)
    assert result.success and result.fun == pytest.approx(minimum, abs=1e-12)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_singular_minimum_in_a_direction_that_couples_the_variables(scale):
    objective = scale * ((x - y) ** 2 + (y - z) ** 4)
    result = solve(objective, [-2, 2, 1.5], sp.Eq(x * (1 + y**2) + z**4, 3))
    assert result.success and result.fun < 1e-20 * scale


def test_infinite_derivative_at_a_bound():
    result = solve(sp.sqrt(x) + (y - 1) ** 2, [1, 0], x + y <= 3, bounds={x: (0, None)})
    assert result.success and result.x.tolist() == pytest.approx([0, 1])
    result = solve(-sp.sqrt(x) - sp.sqrt(y), [0, 1], x + y <= 2, bounds=(0, None))
    assert result.success and result.x.tolist() == pytest.approx([1, 1])


@pytest.mark.parametrize(
    ("objective", "x0", "constraints", "statuses"),
    [
        (-x, [0, 0], sp.Eq(x, y), ["diverged"]),
        (x, [1, 1], [x * y >= 1, y >= 0], ["diverged", "stalled"]),
        (sp.exp(-x) + y**2, [0, 0], x >= y, ["diverged", "stalled"]),
        (1 + sp.exp(-x), [0, 0], sp.Eq(x, y), ["stalled"]),
        (sp.log(1 + sp.exp(-x - y)), [0, 0], x >= y, ["diverged", "stalled"]),
        ((x - y) ** 2 + 1 / x, [1, 1], x >= 0.5, ["diverged", "stalled"]),
        (-1 / (x - 1) ** 2 + y**2, [2, 1], x + y <= 5, ["stalled"]),
    ],
    ids=str,
)
def test_problem_without_a_minimum_is_not_a_success(objective, x0, constraints, statuses):
    assert solve(objective, x0, constraints).status in statuses


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        ([DISC, x + y >= 3], "constraints[1] (x + y >= 3) is violated by 1.59"),
        ([x + y <= 1, x + y >= 1.000001], "is violated by 1e-06"),
        ([x >= -5, sj.Constraint([x, 1e-8 * (y**2 + 1)], upper=0)], "at entry [1] is violated"),
    ],
)
def test_infeasible_problem_names_the_violated_constraint(constraints, message):
    result = solve(x**2 + y**2, [0, 0], constraints)
    assert result.status == "infeasible" and not result.success
    assert message in result.message and result.constraint_violation > 0


def test_huge_multiplier_does_not_excuse_an_unbalanced_gradient():
    # The constraint's gradient vanishes at its only feasible point.
    result = solve(x + 3 * y, [3, 2], (x - 1) ** 2 + (y - 1) ** 2 <= 0)
    residual = result.jac + 2 * result.multipliers[0] * (result.x - 1)
    assert result.status == "stalled" or abs(residual).max() < 1e-5


def test_other_preset_is_tried_after_a_failure(monkeypatch):
    solve_preset, presets = search.UnoRun.solve, []

    def stop_sqp_at_once(run, point, multipliers, preset, options):
        presets.append(preset)
        limit = {"max_iterations": 0} if preset == "filtersqp" else {}
        return solve_preset(run, point, multipliers, preset, {**options, **limit})

    monkeypatch.setattr(search.UnoRun, "solve", stop_sqp_at_once)
    result = solve((1 - x) ** 2 + 100 * (y - x**2) ** 2, [3, 3], DISC)
    assert result.success and presets[0] == "filtersqp" and presets[-1] == "ipopt"
    assert_allclose(result.x, DISC_MINIMUM, rtol=1e-10)


def test_large_isotonic_regression_matches_scikit_learn(backend):
    from sklearn.isotonic import isotonic_regression

    t = sp.IndexedBase("t", shape=(n,))
    targets = np.linspace(-1, 1, 1500) + np.random.default_rng(0).normal(size=1500)
    f = sj.Function(sp.Sum((w[i] - t[i]) ** 2, (i, 0, n - 1)), w).compile(backend)
    steps = sj.Constraint(sj.vector(w[i + 1] - w[i], (i, 0, n - 2)), lower=0)
    result = sj.minimize(f, np.zeros(1500), data={t: targets}, constraints=steps)
    assert result.success
    assert_allclose(result.x, isotonic_regression(targets), atol=1e-11)


def test_large_solution_that_decays_to_underflow():
    u = sp.IndexedBase("u", shape=(n,))
    f = sj.Function(sp.Sum(w[i] ** 2 + u[i] ** 2, (i, 0, n - 1)), [w, u])
    dynamics = sj.vector(w[i + 1] - w[i] - u[i], (i, 0, n - 2))
    constraints = [sj.Constraint(dynamics, 0, 0), sp.Eq(w[0], 1)]
    result = sj.minimize(f, {w: np.ones(1000), u: np.ones(1000)}, constraints=constraints)
    # The Riccati equation's solution is the golden ratio.
    assert result.success and result.fun == pytest.approx((1 + 5**0.5) / 2, rel=1e-12)


def test_large_saddle_is_left():
    f = sj.Function(sp.Sum(w[i] ** 2, (i, 1, n - 1)) - w[0] ** 2, w)
    result = sj.minimize(f, np.zeros(400), constraints=sp.Sum(w[i] ** 2, (i, 0, n - 1)) <= 4)
    assert result.success and result.fun == pytest.approx(-4)


def test_sample_of_the_reference_problems(reference):
    other_minimum_count = 0
    for case in map(build_constrained_case, reference("constrained.json")[:200:4]):
        result = case.build_solver()(case.x0)
        assert result.success and result.constraint_violation < 1e-6, case.name
        other_minimum_count += not case.is_known_minimum(result.fun)
    assert other_minimum_count <= 2
