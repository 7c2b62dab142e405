"""Finds the minimum that a run has nearly reached, where its last point is not quite one.

The run's history gives the scale of "nearly", but only `assess_point` says what is a minimum.
"""

from collections.abc import Iterator

import numpy as np

from symjac.optimize.convergence.newton_model import (
    STEP_RTOL,
    TERM_RTOL,
    VALUE_RTOL,
    get_relative_norm,
    iter_models,
)
from symjac.optimize.convergence.optimality import assess_point
from symjac.optimize.objective import Objective
from symjac.optimize.validation import Array

_NEWTON_STEPS = 3
_DECREASE_RTOL = 1000 * VALUE_RTOL
# Variables that have shrunk to these fractions of their largest magnitudes may tend to zero.
_VANISHING_RATIOS = (0.5, 1e-3, STEP_RTOL, 1e-12)


def refine_point(objective: Objective, x: Array, magnitudes: Array) -> Array | None:
    """Return a minimum within a few short Newton steps of `x`, or None.

    `magnitudes` are the largest that the variables have had.
    """
    if _is_near_singular_zero(objective, x, magnitudes):
        return x
    point = x
    for _ in range(_NEWTON_STEPS):
        minimum = find_minimum_at_zeros(objective, point, magnitudes, STEP_RTOL)
        if minimum is not None or (step := _get_short_step(objective, point, magnitudes)) is None:
            return minimum
        previous, point = point, objective.project(point + step)
        if np.array_equal(point, previous) or not objective.is_finite(point):
            return None
        if assess_point(objective, point).is_minimum:
            return point
    return None


def _is_near_singular_zero(objective: Objective, x: Array, magnitudes: Array) -> bool:
    """Return True if the Newton step leads to zeros at which f has no gradient.

    That happens at the origin of polar coordinates, so `x` is then the best point to report.
    """
    is_vanishing = np.abs(x) <= _VANISHING_RATIOS[-1] * magnitudes
    point = np.where(is_vanishing, 0.0, x)
    if objective.is_finite(point) or objective(point) > objective(x):
        return False
    if distance := get_relative_norm(x - point, magnitudes):  # Any nearer, derivatives overflow.
        x = point + (x - point) / distance * _VANISHING_RATIOS[-1]
    sizes = np.where(is_vanishing, _VANISHING_RATIOS[-1] * magnitudes, np.abs(x))
    *_, model = iter_models(objective, x)
    return (
        model.step is not None
        and get_relative_norm(x + model.step - point, sizes) <= STEP_RTOL
        and model.find_negative_curvature() is None
    )


def find_minimum_at_zeros(
    objective: Objective, x: Array, magnitudes: Array, max_ratio: float
) -> Array | None:
    """Return a minimum that is `x` with its vanishing variables set to zero, or None.

    No finite number of steps reaches zero by shrinking, and near it all scales look alike.
    """
    for point in iter_zeroed_points(objective, x, magnitudes, max_ratio):
        if assess_point(objective, point).is_minimum:
            return _polish_nonzero_variables(objective, point)
    return None


def _polish_nonzero_variables(objective: Objective, x: Array) -> Array:
    """Return the minimum `x` after a Newton step, which adapts the others to the zeros."""
    step = next(iter_models(objective, x)).step
    if step is None or not step[x != 0].any():
        return x
    point = objective.project(np.where(x == 0, 0.0, x + step))
    is_better = objective.gradient_inf_norm(point) < objective.gradient_inf_norm(x)
    return point if is_better and assess_point(objective, point).is_minimum else x


def iter_zeroed_points(
    objective: Objective, x: Array, magnitudes: Array, max_ratio: float
) -> Iterator[Array]:
    """Yield `x` with ever fewer of its variables set to zero, where f is no higher."""
    value, previous = objective(x), x
    for ratio in _VANISHING_RATIOS:
        point = objective.project(np.where(np.abs(x) <= min(ratio, max_ratio) * magnitudes, 0.0, x))
        if np.array_equal(point, x):
            return
        is_new, previous = not np.array_equal(point, previous), point
        if (
            is_new
            and objective.is_finite(point)
            and objective(point) <= value + TERM_RTOL * abs(value)
        ):
            yield point


def _get_short_step(objective: Objective, x: Array, magnitudes: Array) -> Array | None:
    """Return the Newton step if it is too short for values of f to have guided a rule."""
    for model in iter_models(objective, x):
        if model.step is not None and get_relative_norm(model.step, magnitudes) <= STEP_RTOL:
            roundoff = TERM_RTOL**2 * float(model.curvature.abs_matvec(magnitudes) @ magnitudes)
            is_small = (
                model.get_predicted_decrease() <= _DECREASE_RTOL * abs(model.value) + roundoff
            )
            if is_small or not model.is_decrease_real(uses_gradients=False):
                return model.step
    return None
