"""One step of a trust-region method, shared by `Newton` and `LevenbergMarquardt`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from symjac.optimize.linalg.dense_hessian import DenseHessian
from symjac.optimize.linalg.hessian_operator import (
    HessianOperator,
    TrustRegionStep,
    replace_zero_scales,
)
from symjac.optimize.objective import Objective
from symjac.optimize.subproblems.active_set import Subproblem
from symjac.optimize.subproblems.roundoff import (
    compute_decrease,
    estimate_cancellation_error,
    update_stall_count,
)
from symjac.optimize.validation import EPSILON, Array, any_nonzero, inf_norm, l2_norm

#: Maps a trial point with less decrease than predicted, and a solver for the same model, to a
#: corrected trial point or None.
type Correction = Callable[[Array, Callable[[Array], Array]], Array | None]

# A step component above this multiple of ‖x‖∞ indicates a badly scaled variable.
_MAX_RELATIVE_STEP = 1e6
# f has lost sensitivity to a variable whose scale shrinks by this factor in one step.
_MIN_SCALE_RATIO = 1e-3
# A shortfall from a smaller relative decrease may be rounding error, which no correction helps.
_MIN_CORRECTED_DECREASE = 1e-11


def take_trust_region_step(
    x: Array,
    state: dict[str, Any],
    objective: Objective,
    hessian: HessianOperator,
    compute_scale: Callable[[Array], Array],
    correct_trial: Correction | None = None,
) -> tuple[Array, dict[str, Any]]:
    """Try the model's minimiser within the radius, update the radius, and return (x, state).

    The region is ‖scale·step‖ ≤ radius. A zero in `state["scale"]` marks a variable on which f has
    not depended so far. `compute_scale(point)` returns f's sensitivity to each variable.
    """
    value, gradient = objective(x), objective.projected_gradient(x)
    scale = state["scale"]
    positive_scale = replace_zero_scales(scale)
    gradient_norm, x_norm = l2_norm(gradient / positive_scale), l2_norm(scale * x)
    max_gradient_norm = max(state.get("max_scaled_gradient_norm", 0.0), gradient_norm)
    rtol = min(0.1, math.sqrt(gradient_norm / max_gradient_norm)) if gradient_norm else 0.1
    noise = np.zeros(x.size)
    if isinstance(hessian, DenseHessian):  # Only an eigensolver identifies a null space.
        noise = hessian.estimate_gradient_noise(value, np.abs(x), 4 * EPSILON)

    def solve_subproblem(model_gradient: Array) -> TrustRegionStep:
        subproblem = Subproblem(x, hessian, model_gradient, noise, positive_scale, radius, rtol)
        return subproblem.solve(objective)

    def try_step() -> tuple[TrustRegionStep, Array, float, float]:
        """Return the step, the trial point, the step's norm, and actual / predicted decrease."""
        step = solve_subproblem(gradient)
        trial, step_norm = (
            objective.project(x + step.displacement),
            l2_norm(step.displacement * positive_scale),
        )
        if not step.predicted_decrease > 0:
            return step, trial, step_norm, -1.0
        atol = estimate_cancellation_error(step_norm, x_norm)
        actual_decrease = compute_decrease(objective, x, trial, atol)
        return step, trial, step_norm, actual_decrease / step.predicted_decrease

    initial_radius = max(0.3 * x_norm, 0.01 * gradient_norm) if x_norm else (gradient_norm or 1.0)
    radius = state.get("radius", 1e6 * initial_radius)
    step, trial, step_norm, ratio = try_step()
    if "radius" not in state:
        # A first step beyond the initial radius is kept only if f is nearly quadratic along it.
        radius = initial_radius
        if step_norm > radius and (step.is_truncated or not abs(ratio - 1) < 1e-3):
            step, trial, step_norm, ratio = try_step()
    if (
        correct_trial
        and -math.inf < ratio < 0.75
        and step.predicted_decrease
        > _MIN_CORRECTED_DECREASE * abs(value) + (10 * EPSILON * x_norm) ** 2
    ):
        corrected = correct_trial(
            trial, lambda model_gradient: solve_subproblem(model_gradient).displacement
        )
        if corrected is not None:
            corrected_ratio = compute_decrease(objective, x, corrected) / step.predicted_decrease
            if corrected_ratio > ratio:
                trial, ratio = corrected, corrected_ratio
    if ratio > 0 and _loses_sensitivity(objective, x, trial, compute_scale):
        ratio = 0.0
    is_accepted = ratio > 1e-4
    relative_step = None
    if not is_accepted and state.get("rejected") is not None:  # The second rejection in a row.
        relative_step = np.abs(step.displacement) / (inf_norm(x) or math.inf)
    if relative_step is not None and relative_step.max() > _MAX_RELATIVE_STEP:
        # A variable with low sensitivity used the entire radius. Increase its scale, because a
        # smaller radius would also restrict the other variables.
        scale = np.where(relative_step > _MAX_RELATIVE_STEP, positive_scale * relative_step, scale)
    elif not ratio >= 0.25:
        shrink_factor = 0.5 if is_accepted else 0.25
        radius = shrink_factor * (step_norm if 0 < step_norm < radius else radius)
    elif ratio > 0.75:
        growth_factor = 10 if abs(ratio - 1) < 1e-3 else 2
        radius = min(max(radius, growth_factor * step_norm), 1e300)
    # A successful step that the radius truncated does not bound the remaining decrease.
    expected_decrease = math.inf if step.is_truncated and ratio > 0.75 else step.predicted_decrease
    stall_state = update_stall_count(
        state, expected_decrease, value, l2_norm(hessian.scale * x), step.is_truncated
    )
    stall_state["exhausted"] |= radius < 1e-300 or not (
        step.is_truncated or any_nonzero(trial != x)
    )
    state = {**state, **stall_state, "scale": scale, "radius": max(radius, 1e-301)}
    state.update(
        max_scaled_gradient_norm=max_gradient_norm, rejected=None if is_accepted else trial
    )
    return trial if is_accepted else x, state


def _loses_sensitivity(
    objective: Objective, x: Array, trial: Array, compute_scale: Callable[[Array], Array]
) -> bool:
    """Return True if a variable grows at `trial` while its scale drops by `_MIN_SCALE_RATIO`.

    f is then insensitive to that variable, so no later step could move it back.
    """
    has_grown = np.abs(trial) > 1.5 * np.abs(x)
    if not any_nonzero(has_grown):
        return False
    value_ratio = min(abs(objective(trial)) / (abs(objective(x)) or 1.0), 1.0)
    threshold = _MIN_SCALE_RATIO * math.sqrt(value_ratio)
    return any_nonzero(has_grown & (compute_scale(trial) < threshold * compute_scale(x)))
