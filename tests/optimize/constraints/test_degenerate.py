"""Points at which rounding, underflow or a kink makes the KKT conditions misleading."""

import numpy as np
import pytest
import sympy as sp

import symjac as sj
from tests.optimize.constraints.test_optimality import DISC, solve, x, y, z

PEAK = sp.exp(-((x - 50) ** 2))


@pytest.mark.parametrize(("offset", "gap"), [(1.7e12, 1), (1.7e9, 1e-3), (1e6, 1e-6), (1, 1e-13)])
def test_violation_is_rounding_error_at_any_offset(offset, gap):
    objective = (x - offset) ** 2 + (y - offset) ** 2
    result = solve(objective, [offset, offset], [x - y >= gap, x - y <= 0])
    assert result.status == "infeasible" and "is violated by" in result.message
    result = solve(objective, [offset, offset], x - y >= gap)
    assert result.success and result.constraint_violation <= 16 * np.spacing(offset)


@pytest.mark.parametrize(
    ("objective", "constraints"),
    [
        (sp.S.Zero, [sp.Eq(x * y, 1), sp.Eq(x, 0)]),
        (sp.S.Zero, [x / (1 + x) >= 1, x >= 0]),
        (y**2, [sp.sqrt(x**2 + 1) <= x]),
        (x**2 + y**2, [sp.sqrt(x**2 + 1) <= x]),
        (x**2 + y**2, [sp.tanh(x) >= 1]),
        (x**2 + y**2, [1 - sp.tanh(x) <= 0, sp.Eq(y, 2)]),
        (y**2, [sp.exp(-x) <= 0]),
        ((x - 100) ** 2 + y**2, [sp.tanh(x) >= 1]),
        (sp.S.Zero, [sp.tanh(x) >= y, y >= 1]),
        (sp.S.Zero, [sp.sqrt(x**2 + 1) <= y, y <= x]),
        (-x, [x - y >= 1, x - y <= 0, x <= 1e10]),
    ],
    ids=str,
)
def test_problem_that_is_feasible_only_in_a_limit_is_infeasible(objective, constraints):
    result = solve(objective, [1, 1], constraints)
    assert result.status == "infeasible" and "constraints[" in result.message


@pytest.mark.parametrize(
    ("objective", "x0", "constraints"),
    [
        (y - x, [1, 1], [y >= sp.sqrt(x**2 + 1)]),
        (y - x, [1, 2], [y**2 >= x**2 + 1, y >= 0]),
        (y - x, [1e9, 1e9], [y >= sp.sqrt(x**2 + 1)]),
        (y - x + sp.exp(-x), [1, 2], [y >= x]),
        (y - x / (1 + x), [1, 1], [y >= 0, x >= -0.5]),
        (y, [1, 1], [y >= -sp.tanh(x)]),
        (y - PEAK, [0, 0], [y >= 0, x >= -0.5]),
        (y**2 - PEAK, [0, 0], [x + y <= 100]),
        (y, [0, 0], [y >= -PEAK]),
    ],
    ids=str,
)
def test_asymptote_or_underflow_is_not_a_minimum(objective, x0, constraints):
    assert solve(objective, x0, constraints).status == "stalled"


@pytest.mark.parametrize(
    ("objective", "x0", "constraints", "minimum"),
    [
        # Concave kinks.
        (x**2 - abs(x) + y, [0, 0], y >= 0, -0.25),
        (y, [0, 0], y >= x**2 - abs(x), -0.25),
        (x**2 + y**2 - abs(x - y), [0, 0], x + y <= 5, -0.5),
        ((abs(x) - 1) ** 2 + (y - 1) ** 2, [0, 0], x + y <= 5, 0),
        (x**2 + x / 2 - abs(x) + y**2, [0, 0], x >= 0, -1 / 16),
        (x**2 + y**2 - sp.Max(x, y), [0, 0], sp.Eq(x + y, 0), -1 / 8),
        # Degenerate saddles.
        (x**3 + 1000 * x**4 + y**2, [0, 0], DISC, -27 / 256e9),
        (x**3 + 1000 * x**4 + y, [0, 0], y >= 0, -27 / 256e9),
        ((y - x**2) * (y - 2 * x**2) + x**6 + z, [0, 0, 0], z >= 0, -1 / 432),
        # Minima that resemble an asymptote or an underflow.
        (y, [5, 1], [y >= 0, y >= 1 - x], 0),
        (y, [5, 1], [y >= sp.Max(0, 1 - x) ** 2], 0),
        ((y - 50) ** 2, [1, 40], sp.Eq(x + sp.exp(-y), 1), 0),
        (x + (y - 50) ** 2, [2, 50], [x - sp.exp(-y) >= 1, x >= 1], 1),
        ((x - y) ** 2, [5, 1], x * y >= 1, 0),
        (sp.S.Zero, [5, 1], sp.Eq(x**2, 2 * y**2), 0),
        ((sp.exp(x + 1) - sp.E) ** 4 + y, [0, 1], y >= 0, 0),
        ((x / y - 3) ** 2 + z, [5, 1.3, 1], z >= 0, 0),
        ((x / y - 3) ** 2, [5, 1.3], x * y >= -1, 0),
        (sp.exp(y), [3, 1], y >= 0, 1),
        ((x - 1) ** 2, [3, 1], sp.Eq(sp.exp(y) - 1, 1e-9 * x), 0),
    ],
    ids=str,
)
def test_degenerate_start_or_solution_gives_the_minimum(objective, x0, constraints, minimum):
    result = solve(objective, x0, constraints)
    assert result.success and result.fun == pytest.approx(minimum, rel=1e-9, abs=1e-20)


def test_unbounded_objective_diverges():
    assert solve(x**3 + y, [0, 0], y >= 0).status == "diverged"


@pytest.mark.parametrize(
    ("objective", "x0", "constraints"),
    [
        (abs(x) + abs(y), [1, 1], sp.Eq(x + 2 * y, 2)),
        (sp.Max(x, y), [3, 0], x + y >= 2),
        ((x - 2) ** 2 + (y - 0.5) ** 2, [0, 0], abs(x) + abs(y) <= 1),
    ],
    ids=str,
)
def test_convex_kink_names_the_reformulation(objective, x0, constraints):
    result = solve(objective, x0, constraints)
    assert result.status == "stalled" and "a kink; replace Abs(u)" in result.message


def test_infeasible_fit_has_no_standard_errors():
    residuals = sj.Function([x - 1, y - 2, x + y], [x, y])
    fit = sj.least_squares(residuals, [0, 0], constraints=[x >= 1, x <= 0])
    assert fit.status == "infeasible" and "Errors are unknown" in fit.summary()
    assert np.isnan([*fit.stderr, *fit.cov.ravel(), fit.propagate(x + y).stderr]).all()


def test_set_membership_raises():
    with pytest.raises(sj.SymjacError, match="for an interval, write"):
        solve(x**2 + y**2, [1, 1], sp.Contains(x, sp.Interval(0, 1)))
