"""Tests that distinguish a decrease in the objective from rounding error."""

import math
from typing import Any

from symjac.optimize.objective import Objective
from symjac.optimize.validation import EPSILON, Array

# Values closer than this, relative to their terms, may differ only by rounding error.
_VALUE_RTOL = 1e-13
# Cancellation is assumed only for steps up to this fraction of ‖x‖.
_SHORT_STEP_RATIO = 1e-6


def estimate_cancellation_error(step_norm: float, x_norm: float) -> float:
    """Return the error in f from cancellation among its terms, over a step of `step_norm`.

    `x_norm` is ‖x‖. Both norms are in units in which f has unit curvature. The result is 0 except
    for short steps, because the terms of most functions do not cancel.
    """
    return 100 * _VALUE_RTOL * x_norm * x_norm if step_norm <= _SHORT_STEP_RATIO * x_norm else 0.0


def compute_decrease(objective: Objective, x: Array, trial: Array, atol: float = 0.0) -> float:
    """Return f(x) − f(trial), or −∞ if the objective is not finite at `trial`.

    Near a minimum the values agree to rounding error while the gradients still have half their
    digits. The decrease is then integrated from the gradients by the trapezoidal rule. So is one
    within `atol`, provided that f is quadratic along the step.
    """
    if not objective.is_finite(trial):
        return -math.inf
    start_value, start_gradient = objective.evaluate_cached(x)
    trial_value, trial_gradient = objective.evaluate_cached(trial)
    decrease, rounding_error = start_value - trial_value, _VALUE_RTOL * abs(start_value)
    if abs(decrease) > rounding_error + atol:
        return decrease
    is_changed = trial != x  # A variable at an active bound may have an infinite derivative.
    step = (trial - x)[is_changed]
    start_derivative = float(start_gradient[is_changed] @ step)
    mean_derivative = 0.5 * (start_derivative + float(trial_gradient[is_changed] @ step))
    if abs(decrease) <= rounding_error:
        return -mean_derivative
    if abs(decrease + mean_derivative) <= 0.1 * abs(decrease):
        return decrease
    for fraction in (0.3, 0.7):
        gradient = objective.evaluate_cached(x + fraction * (trial - x))[1]
        expected = start_derivative + 2 * fraction * (mean_derivative - start_derivative)
        if not abs(float(gradient[is_changed] @ step) - expected) <= 0.03 * abs(start_derivative):
            return decrease
    return -mean_derivative


def update_stall_count(
    state: dict[str, Any],
    predicted_decrease: float,
    value: float,
    x_norm: float,
    is_truncated: bool,
) -> dict[str, Any]:
    """Return the stall entries of `state`, updated for a step with `predicted_decrease`.

    A step counts as stalled if rounding x would change f by as much, to second order. Such steps
    are still taken while their predicted decrease keeps shrinking, to refine weakly determined
    variables, but only a bounded number of times. `value` is f(x) and `x_norm` is the scaled ‖x‖.
    """
    rounding_error = 4 * EPSILON * math.hypot(x_norm, math.sqrt(EPSILON * abs(value)))
    stall_count, min_decrease = (
        state.get("stall_count", 0.0),
        state.get("min_predicted_decrease", math.inf),
    )
    if math.sqrt(max(predicted_decrease, 0.0)) > rounding_error:
        return {
            "stall_count": max(stall_count - 0.5, 0.0),
            "min_predicted_decrease": math.inf,
            "exhausted": False,
        }
    stall_count += 0.1 if predicted_decrease < 0.5 * min_decrease and not is_truncated else 1.0
    return {
        "stall_count": stall_count,
        "min_predicted_decrease": min(min_decrease, predicted_decrease),
        "exhausted": stall_count >= 2,
    }
