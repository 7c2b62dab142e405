"""Convergence checks: when they run, and which status they give.

Checks that cost more than a gradient run only at iterations that depend on the iterates alone, so a
callback, a history, or stopping and resuming never changes the final point.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from symjac.optimize.convergence.kinks import has_kinks, minimize_across_kinks
from symjac.optimize.convergence.newton_model import get_relative_norm, iter_models
from symjac.optimize.convergence.optimality import assess_point
from symjac.optimize.convergence.refinement import find_minimum_at_zeros, refine_point
from symjac.optimize.linalg.dense_hessian import DenseHessian
from symjac.optimize.objective import Objective
from symjac.optimize.result import Status
from symjac.optimize.validation import EPSILON, Array, inf_norm

_MIN_CHECK_INTERVAL = 16
_LONG_RUN = 100
# The relative distance at which a run that is still progressing may stop.
_CONVERGED_RTOL = 1e-13
# An assessment is worth its cost once the gradient or the step is relatively this small.
_STAGNATION_RTOL = 1e-6
# Kinks are suspected once f falls by less than this fraction of its total decrease between checks.
_SLOW_DECREASE_RTOL = 1e-4
_BLOWUP_FACTOR = 1e6
_UNBOUNDED_FACTOR = 1e100


class Decision(NamedTuple):
    """What a run does after a check."""

    #: The final status, or None to continue.
    status: Status | None = None
    #: A point to move to first. The move counts as a step, and restarts the rule.
    next_point: Array | None = None
    #: The minimum to report, if it differs from the last point by a negligible correction.
    refined_point: Array | None = None
    #: Why the last point is not a minimum.
    cause: str | None = None


@dataclass(frozen=True)
class ConvergenceMonitor:
    """Statistics of a run. Gradient norms are infinity norms of the projected gradient.

    The field names are part of the stored format.
    """

    initial_point: Array
    initial_value: float
    initial_gradient_norm: float
    #: The maxima, over the periodic checks, of each variable's magnitude and of the gradient norm.
    max_magnitudes: Array
    max_gradient_norm: float
    #: The gradient norm at or below which the remaining distance is estimated.
    gradient_threshold: float
    next_check_iteration: int
    last_checked_point: Array
    #: The minima over the periodic checks.
    min_value: float
    min_gradient_norm: float

    @classmethod
    def from_initial_point(cls, objective: Objective, x: Array) -> ConvergenceMonitor:
        value, gradient_norm = objective(x), objective.gradient_inf_norm(x)
        return cls(
            initial_point=x,
            initial_value=value,
            initial_gradient_norm=gradient_norm,
            max_magnitudes=np.abs(x),
            max_gradient_norm=gradient_norm,
            gradient_threshold=1e-12 * gradient_norm,
            next_check_iteration=1,
            last_checked_point=x,
            min_value=value,
            min_gradient_norm=gradient_norm,
        )


def get_early_exit_gtol(monitor: ConvergenceMonitor, gtol: float | None) -> float:
    """Return the gradient norm at which the inner loop must return; negative for never."""
    if gtol is None:
        return monitor.gradient_threshold
    return gtol if gtol > 0 else -1.0


def check_convergence(
    objective: Objective,
    x: Array,
    nit: int,
    is_stalled: bool,
    can_move: bool,
    monitor: ConvergenceMonitor,
    gtol: float | None,
) -> tuple[Decision, ConvergenceMonitor]:
    """Return the decision at `x`, and the updated `monitor`.

    The decision has a `next_point` only if `can_move`. A second call at the same iteration `nit`
    changes nothing.
    """
    if gtol == 0:
        return Decision(), monitor
    gradient_norm = objective.gradient_inf_norm(x)
    if gtol is not None:
        if gradient_norm <= gtol:
            return Decision("converged"), monitor
        status = _classify_failure(objective, x, monitor, "stalled") if is_stalled else None
        return Decision(status), monitor
    if is_stalled:
        return _decide_at_stall(objective, x, monitor, can_move), monitor
    if gradient_norm <= monitor.gradient_threshold:
        distance = _estimate_remaining_distance(objective, x, monitor.max_magnitudes)
        decision = _decide_near_minimum(objective, x, monitor, can_move) if distance <= 1 else None
        if decision and decision.status:
            return decision, monitor
        factor = min(max(0.5 / distance, 1e-4), 0.25) if distance > 1 else 1e-2
        threshold = gradient_norm * factor if gradient_norm else -1.0
        monitor = dataclasses.replace(monitor, gradient_threshold=threshold)
        if decision:
            return decision, monitor
    if nit < monitor.next_check_iteration:
        return Decision(), monitor
    decision = None
    if nit > _MIN_CHECK_INTERVAL:
        decision = _decide_periodically(objective, x, monitor, can_move, nit)
    if decision and decision.status:
        return decision, monitor
    return decision or Decision(), dataclasses.replace(
        monitor,
        max_magnitudes=np.maximum(monitor.max_magnitudes, np.abs(x)),
        max_gradient_norm=max(monitor.max_gradient_norm, gradient_norm),
        next_check_iteration=_get_next_check_iteration(nit),
        last_checked_point=x,
        min_value=min(monitor.min_value, objective(x)),
        min_gradient_norm=min(monitor.min_gradient_norm, gradient_norm),
    )


def decide_at_limit(
    objective: Objective, x: Array, monitor: ConvergenceMonitor, gtol: float | None, default: Status
) -> Decision:
    """Return the final decision for a run that has reached its iteration limit."""
    if gtol is None and default == "budget" and np.array_equal(x, monitor.last_checked_point):
        return _decide_at_stall(objective, x, monitor, can_move=False)
    failure = _classify_failure(objective, x, monitor, default)
    decision = None
    if gtol is None and failure != "diverged" and _is_gradient_small(objective, x, monitor):
        decision = _decide_near_minimum(objective, x, monitor, can_move=False)
    return decision or Decision(failure)


def _get_next_check_iteration(nit: int) -> int:
    return nit + max(min(nit, _MIN_CHECK_INTERVAL), nit // 8)


def _estimate_remaining_distance(objective: Objective, x: Array, magnitudes: Array) -> float:
    """Return the relative norm of the Newton step, in units of `_CONVERGED_RTOL`.

    A variable that tends to zero is measured against its entry in `magnitudes`.
    """
    if not objective.gradient_inf_norm(x):
        return 0.0
    model = next(iter_models(objective, x))
    # Only a dense solver can gain digits beyond this point without drifting along a null space.
    if not isinstance(model.curvature, DenseHessian) and model.is_gradient_noise():
        return 0.0
    if (step := model.step) is None:
        return math.inf
    return get_relative_norm(step, np.abs(x) + EPSILON * magnitudes) / _CONVERGED_RTOL


def _decide_near_minimum(
    objective: Objective, x: Array, monitor: ConvergenceMonitor, can_move: bool
) -> Decision | None:
    """Return the decision that the assessment on `x` gives, or None if it gives none."""
    assessment = assess_point(objective, x)
    if assessment.is_minimum:
        return Decision("converged")
    if assessment.cause:
        return Decision("stalled", cause=assessment.cause)
    minimum = refine_point(objective, x, np.maximum(monitor.max_magnitudes, np.abs(x)))
    if minimum is not None:
        return Decision("converged", refined_point=minimum)
    if can_move and assessment.descent_point is not None:
        return Decision(next_point=assessment.descent_point)
    return None


def _decide_at_stall(
    objective: Objective, x: Array, monitor: ConvergenceMonitor, can_move: bool
) -> Decision:
    if _classify_failure(objective, x, monitor, "stalled") == "diverged":
        return Decision("diverged")
    decision = _decide_near_minimum(objective, x, monitor, can_move)
    if can_move and not (decision and decision.status):
        if (minimum := _find_minimum_at_zeros(objective, x, monitor)) is not None:
            return Decision("converged", minimum)
        if has_kinks(objective):
            at_kinks = _decide_across_kinks(objective, x, monitor, None)
            if at_kinks.status or not decision:
                return at_kinks._replace(status=at_kinks.status or "stalled")
    return decision or Decision("stalled")


def _decide_periodically(
    objective: Objective, x: Array, monitor: ConvergenceMonitor, can_move: bool, nit: int
) -> Decision | None:
    """Return the decision for a run that is still stepping, if it has become slow."""
    value, gradient_norm = objective(x), objective.gradient_inf_norm(x)
    is_gradient_small = _is_gradient_small(objective, x, monitor)
    has_not_improved = gradient_norm >= monitor.min_gradient_norm and value >= monitor.min_value
    has_not_moved = inf_norm(x - monitor.last_checked_point) <= _STAGNATION_RTOL * inf_norm(x)
    has_stagnated = has_not_improved and (is_gradient_small or has_not_moved)
    if has_stagnated and (decision := _decide_near_minimum(objective, x, monitor, can_move)):
        return decision
    is_slow = monitor.min_value - value <= _SLOW_DECREASE_RTOL * (monitor.initial_value - value)
    if not (can_move and is_slow):
        return None
    if nit > _LONG_RUN and objective.problem.is_least_squares:
        point = next(iter_models(objective, x)).find_descent_point()
        if point is not None and value - objective(point) > 10 * (monitor.min_value - value):
            return Decision(next_point=point)
    if is_gradient_small:
        minimum = _find_minimum_at_zeros(objective, x, monitor)
        if minimum is not None:
            return Decision("converged", minimum)
        # Near a singular minimum, a rule may go on taking steps that are mostly rounding error.
        decision = _decide_near_minimum(objective, x, monitor, False) if nit > _LONG_RUN else None
        return decision if decision and decision.status == "converged" else None
    # This search is costly, so it runs once for each doubling of `nit`, with a budget to match.
    has_doubled = _get_next_check_iteration(nit).bit_length() > nit.bit_length()
    if has_doubled and gradient_norm >= 0.1 * monitor.min_gradient_norm and has_kinks(objective):
        return _decide_across_kinks(objective, x, monitor, max_steps=nit)
    return None


def _decide_across_kinks(
    objective: Objective, x: Array, monitor: ConvergenceMonitor, max_steps: int | None
) -> Decision:
    point, is_minimum = minimize_across_kinks(objective, x, monitor.initial_point, max_steps)
    next_point = None if np.array_equal(point, x) else point
    if _classify_failure(objective, point, monitor, "stalled") == "diverged":
        return Decision("diverged", next_point)
    return Decision("converged" if is_minimum else None, next_point)


def _find_minimum_at_zeros(
    objective: Objective, x: Array, monitor: ConvergenceMonitor
) -> Array | None:
    return find_minimum_at_zeros(objective, x, np.maximum(monitor.max_magnitudes, np.abs(x)), 1.0)


def _is_gradient_small(objective: Objective, x: Array, monitor: ConvergenceMonitor) -> bool:
    return objective.gradient_inf_norm(x) <= _STAGNATION_RTOL * monitor.max_gradient_norm


def _classify_failure(
    objective: Objective, x: Array, monitor: ConvergenceMonitor, default: Status
) -> Status:
    """Return "diverged" if the run is diverging but has not overflowed yet, or else `default`."""
    value, point_norm, initial_norm = objective(x), inf_norm(x), inf_norm(monitor.initial_point)
    is_unstable = (
        value > monitor.initial_value
        and objective.gradient_inf_norm(x) > _BLOWUP_FACTOR * monitor.initial_gradient_norm
        and point_norm > _BLOWUP_FACTOR * initial_norm
    )
    is_point_unbounded = point_norm > _UNBOUNDED_FACTOR * max(initial_norm, 1)
    is_value_unbounded = value < -_UNBOUNDED_FACTOR * max(abs(monitor.initial_value), 1)
    return "diverged" if is_unstable or is_point_unbounded or is_value_unbounded else default
