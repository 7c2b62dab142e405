"""The step rule of `root`: Newton's method, with Levenberg-Marquardt where that fails."""

import math

import numpy as np

from symjac.errors import import_extra
from symjac.optimize.constraints.probes import MIN_MAGNITUDE, generate_weights
from symjac.optimize.fitting.objective import FitObjective
from symjac.optimize.objective import Objective
from symjac.optimize.roots.residual_test import compute_errors, evaluate_residuals
from symjac.optimize.rules.levenberg_marquardt import LevenbergMarquardt
from symjac.optimize.rules.protocol import State
from symjac.optimize.validation import Array, inf_norm, l2_norm

_NEWTON_STEP_LENGTHS = (1.0, 0.5, 0.25, 0.125)
_PERTURBATION_LENGTHS = (0.3, -0.3, 0.01, -0.01)
# The equations are weighted again if the residual norm falls by less than 1% in this many steps.
_MAX_SLOW_STEPS = 50
_MAX_REWEIGHTINGS = 3
# A variable is tried at exactly 0 once it is below this fraction of its largest magnitude.
_ZERO_FRACTION = 1e-8


class ResidualObjective(FitObjective):
    """Half the sum of squares. An exact root is a valid point even if a derivative is infinite."""

    def is_finite(self, x: Array) -> bool:
        return super().is_finite(x) or (self(x) == 0 and math.isfinite(inf_norm(x)))


class RootRule:
    """Reduces the norm of the residuals, each divided by the scale `sigma` of its equation.

    A square system first tries Newton's step, since the normal equations of Levenberg-Marquardt
    square the condition number. `"is_slow"` in the state tells that a step has not halved the norm.
    """

    name = "root"

    def __init__(self) -> None:
        self._inner_rule = LevenbergMarquardt()
        self._weighted: tuple[Array, FitObjective] | None = None

    def init(self, x: Array) -> State:
        return {
            "sigma": None,
            "max_magnitudes": np.abs(x),
            "reweighting_count": 0,
            "is_slow": False,
        }

    def step(self, x: Array, state: State, objective: Objective) -> tuple[Array, State]:
        assert isinstance(objective, FitObjective)
        state = {**state, "max_magnitudes": np.maximum(state["max_magnitudes"], np.abs(x))}
        if (rounded := _try_exact_zeros(x, state["max_magnitudes"], objective)) is not None:
            return rounded, {**state, "rejected": None}
        if state["sigma"] is None:
            state |= _reweight_equations(x, objective)
            if state["reweighting_count"] and (moved := _try_perturbations(x, objective, state)):
                return moved
        sigma, point = state["sigma"], None
        norm = _compute_norm(objective, x, sigma)
        if state["rejected"] is None:
            point = _try_newton_step(x, objective, sigma, norm)
        if point is None:
            inner_state = state["inner_state"] or self._inner_rule.init(x)
            point, inner_state = self._inner_rule.step(
                x, inner_state, self._get_weighted_objective(objective, sigma)
            )
            state |= {"inner_state": inner_state, "rejected": inner_state.get("rejected")}
        else:
            state |= {"inner_state": None, "rejected": None}
        new_norm = _compute_norm(objective, point, sigma)
        state["is_slow"] = not new_norm < 0.5 * norm
        return point, _update_progress(state, new_norm)

    def _get_weighted_objective(self, objective: FitObjective, sigma: Array) -> FitObjective:
        if self._weighted is None or self._weighted[0] is not sigma:
            weighted = FitObjective(
                objective.problem, objective.box, objective.loss, sigma, objective.form
            )
            self._weighted = sigma, weighted
        self._weighted[1].counts = objective.counts
        return self._weighted[1]


def _reweight_equations(x: Array, objective: FitObjective) -> State:
    """Return the state entries that start a new descent, with each equation's scale at `x`."""
    linearization, units = objective.get_linearization(x), np.where(x, np.abs(x), 1.0)
    sigma = np.abs(linearization.residuals)
    for seed in range(2):
        change = np.abs(linearization.apply_jacobian(units * generate_weights(x.size, seed)))
        sigma = sigma + np.where(change < np.inf, change, 0.0)
    sigma = np.where(sigma > MIN_MAGNITUDE, sigma, 1.0)
    return {
        "sigma": sigma,
        "inner_state": None,
        "rejected": None,
        "reference_norm": _compute_norm(objective, x, sigma),
        "slow_step_count": 0,
    }


def _update_progress(state: State, norm: float) -> State:
    """Return `state` after a step to `norm`, without `sigma` if that must be computed again."""
    if norm < 0.99 * state["reference_norm"]:
        state |= {"reference_norm": norm, "slow_step_count": 0}
        # The scales have changed over so large a decrease, and the squares would underflow.
        return {**state, "sigma": None} if norm < 1e-20 else state
    state["slow_step_count"] += 1
    is_exhausted = (state["inner_state"] or {}).get("exhausted")
    if not is_exhausted and state["slow_step_count"] < _MAX_SLOW_STEPS:
        return state
    count = state["reweighting_count"] + 1
    return {
        **state,
        "sigma": None,
        "reweighting_count": count,
        "exhausted": count > _MAX_REWEIGHTINGS,
    }


def _compute_norm(objective: Objective, x: Array, sigma: Array) -> float:
    return l2_norm(evaluate_residuals(objective.problem, x) / sigma)


def _try_exact_zeros(x: Array, max_magnitudes: Array, objective: Objective) -> Array | None:
    """Return `x` with its vanishing components at 0 if that is a root. Steps only approach it."""
    thresholds = np.maximum(_ZERO_FRACTION * max_magnitudes, _ZERO_FRACTION**2 * inf_norm(x))
    rounded = objective.project(np.where(np.abs(x) <= thresholds, 0.0, x))
    if np.array_equal(rounded, x) or not inf_norm(compute_errors(objective.problem, rounded)) <= 1:
        return None
    return rounded if objective.is_finite(rounded) else None


def _try_perturbations(x: Array, objective: Objective, state: State) -> tuple[Array, State] | None:
    """Return a nearby point with a lower norm, which exists at a saddle of the squares."""
    direction = np.where(x, np.abs(x), 1.0) * generate_weights(x.size, state["reweighting_count"])
    for length in _PERTURBATION_LENGTHS:
        trial = objective.project(x + length * direction)
        norm = _compute_norm(objective, trial, state["sigma"])
        if norm < (1 - 1e-9) * state["reference_norm"] and objective.is_finite(trial):
            return trial, {**state, "sigma": None}
    return None


def _try_newton_step(x: Array, objective: FitObjective, sigma: Array, norm: float) -> Array | None:
    """Return the first damped Newton point that reduces `norm` enough, or None."""
    if sigma.size != x.size or objective.form == "products":
        return None
    linearization = objective.get_linearization(x)
    matrix, side = linearization.jacobian * (1 / sigma[:, None]), -linearization.residuals / sigma
    try:
        if objective.form == "dense":
            step = np.linalg.solve(matrix, side)
        else:
            linalg = import_extra("scipy.sparse.linalg", "scipy", "a sparse solve")
            step = linalg.splu(matrix.tocsc()).solve(side)
    except np.linalg.LinAlgError, RuntimeError:  # An exactly singular matrix.
        return None
    for length in _NEWTON_STEP_LENGTHS if np.isfinite(step).all() else ():
        trial = objective.project(x + length * step)
        is_lower = _compute_norm(objective, trial, sigma) <= (1 - 0.1 * length) * norm
        if is_lower and objective.is_finite(trial):
            return trial
    return None
