"""Finds a minimum that lies on kinks, by following the minima of ever less smoothed objectives.

At a kink the gradient jumps, so it neither vanishes at the minimum nor leads a rule to it. Newton's
method converges on the smoothed objective, and its minima approach the true one linearly in the
width, so that extrapolation to zero width lands on the kinks.
"""

import math
from typing import NamedTuple

import numpy as np

from symjac.optimize.convergence.newton_model import (
    VALUE_RTOL,
    get_relative_norm,
    iter_models,
)
from symjac.optimize.convergence.optimality import assess_point
from symjac.optimize.convergence.refinement import iter_zeroed_points
from symjac.optimize.convergence.surrogates import (
    build_surrogate_objective,
    build_surrogate_problem,
    get_surrogate,
)
from symjac.optimize.linalg.hessian_operator import get_probe_vectors
from symjac.optimize.objective import Objective
from symjac.optimize.rules.newton import Newton
from symjac.optimize.validation import Array, Mask
from symjac.transforms.surrogates import KinkMagnitude, Smoothed

# Widths relative to the magnitudes of the switching functions. The first initial width may be too
# narrow for Newton's method to follow a curved kink, or so wide that it removes a local minimum.
_INITIAL_WIDTHS = (1e-1, 1e5, 1e-4)
_MAX_FINAL_WIDTH = 2e-6
_WIDTH_RATIO = 0.1
# The sum of all later steps of a linear path, as a multiple of its last step.
_LIMIT_FACTOR = _WIDTH_RATIO / (1 - _WIDTH_RATIO)
_LIMIT_RTOL = 1e-10
# Once the smoothing is negligible, this many more stages may try to make the limit exact.
_MAX_FINAL_STAGES = 5
_MAX_STAGES = 60
_MAX_STAGE_STEPS = 250


class KinkSearchResult(NamedTuple):
    """The lowest point found, and whether it is a minimum."""

    point: Array
    is_minimum: bool


def has_kinks(objective: Objective) -> bool:
    return bool(get_surrogate(objective, Smoothed).width_symbols)


def minimize_across_kinks(
    objective: Objective, x: Array, initial_point: Array, max_steps: int | None
) -> KinkSearchResult:
    """Search from `x`. With `max_steps`, try once, and give up after a stage of that many steps.

    Where `x` is on a kink, `initial_point` gives the scale of that kink.
    """
    reference, scales = np.where(initial_point, initial_point, 1.0), _measure_kinks(objective, x)
    is_on_kink = scales <= 1e-6 * _measure_kinks(objective, _perturb_point(reference, 1e-6))
    if is_on_kink.any():
        reference_scales = _measure_kinks(objective, _perturb_point(reference, 0.1))
        scales = np.where(is_on_kink, 0.01 * reference_scales, scales)
    scales = np.where(scales > 0, scales, 1.0)
    best, widths = x, _INITIAL_WIDTHS[:1] if max_steps else _INITIAL_WIDTHS
    max_steps = min(max_steps or _MAX_STAGE_STEPS, _MAX_STAGE_STEPS)
    for width in widths:
        result, tolerance = _follow_minima(objective, best, width * scales, max_steps)
        if result.is_minimum and objective(result.point) <= objective(best) + tolerance:
            return result
        best = _select_lowest(objective, [best, result.point])
    return KinkSearchResult(best, False)


def _perturb_point(x: Array, relative_length: float) -> Array:
    perturbed: Array = x * (1 + relative_length * get_probe_vectors(x.size)[0])
    return perturbed


def _measure_kinks(objective: Objective, x: Array) -> Array:
    """Return the mean magnitude at `x` of the switching functions of each group of kinks."""
    problem = objective.problem
    selectors = np.eye(len(get_surrogate(objective, Smoothed).width_symbols))
    totals = [
        Objective(build_surrogate_problem(problem, KinkMagnitude, selector, False), None)(x)
        for selector in selectors
    ]
    row_count = problem.row_count if problem.data and problem.data.is_per_example else None
    return np.nan_to_num(np.array(totals) / (row_count or 1))


def _follow_minima(
    objective: Objective, x: Array, widths: Array, max_steps: int
) -> tuple[KinkSearchResult, float]:
    """Return the limit of the minima as `widths` shrink, and the error of f there."""
    path: list[Array] = []
    limit, smoothing_error, magnitudes, final_stage_count = x, math.inf, np.abs(x), 0
    for _ in range(_MAX_STAGES):
        smoothed = build_surrogate_objective(objective, Smoothed, widths)
        starts = [path[-1], _extrapolate_path(objective, path, _WIDTH_RATIO)] if path else [limit]
        point, has_converged = _minimize_stage(
            smoothed, _select_lowest(smoothed, starts), max_steps
        )
        if not has_converged:
            return KinkSearchResult(_select_lowest(objective, [limit, point]), False), 0.0
        path.append(point)
        magnitudes = np.maximum(magnitudes, np.abs(point))
        previous_limit, previous_error = limit, smoothing_error
        limit = _select_lowest(
            objective, [_extrapolate_path(objective, path, _LIMIT_FACTOR), point]
        )
        *_, model = iter_models(smoothed, point)
        smoothing_error = abs(smoothed(point) - objective(limit))
        if is_at_resolution := len(path) > 1 and model.resolution > 1e-4 * smoothing_error:
            break
        is_path_linear = get_relative_norm(limit - previous_limit, magnitudes) <= _LIMIT_RTOL
        if len(path) > 2 and (is_path_linear or len(path) > 5):
            distances = _measure_kinks(objective, point)
            is_sharp = _find_sharp_kinks(objective, limit, widths, distances)
            final_stage_count += bool(is_sharp.all())
            if final_stage_count > (0 if is_path_linear else _MAX_FINAL_STAGES):
                break
            if (is_too_wide := ~is_sharp & (distances < 0.01 * widths)).any():
                widths, path = np.where(is_too_wide, distances, widths), []
        widths = widths * _WIDTH_RATIO
    else:
        return KinkSearchResult(limit, False), 0.0
    tolerance = VALUE_RTOL * abs(objective(limit)) + smoothing_error
    limit = next(iter_zeroed_points(objective, limit, magnitudes, 1e-9), limit)
    is_minimum = (
        (is_at_resolution and _is_within_noise_of_minimum(smoothed, point))
        or assess_point(smoothed, point).is_minimum
        or assess_point(objective, limit).is_minimum
    )
    # At a jump of f, the error falls only as the square root of the width.
    is_continuous = smoothing_error <= 0.2 * previous_error + model.value_noise
    return KinkSearchResult(limit, is_minimum and is_continuous), tolerance


def _find_sharp_kinks(objective: Objective, limit: Array, widths: Array, distances: Array) -> Mask:
    """Return a mask of the groups of kinks whose smoothing no longer moves `limit`.

    `distances` are the magnitudes of their switching functions at the smoothed minimum. Either the
    width is far below those, or the limit lies on the kinks.
    """
    is_narrow = widths <= _MAX_FINAL_WIDTH * distances
    if is_narrow.all():
        return is_narrow
    remainders = _measure_kinks(objective, limit)
    rounding_errors = _measure_kinks(objective, _perturb_point(limit, 1e-13)) - remainders
    is_sharp: Mask = is_narrow | (remainders <= 1e-4 * distances + 0.1 * np.abs(rounding_errors))
    return is_sharp


def _is_within_noise_of_minimum(smoothed: Objective, x: Array) -> bool:
    """Return True if `x` is as near a strict minimum as a kink a few floats wide allows."""
    *_, model = iter_models(smoothed, x)
    return (
        model.is_step_short()
        and model.get_predicted_decrease() <= min(1000 * model.resolution, 1e-6 * abs(model.value))
        and model.find_negative_curvature() is None
        and model.find_null_vector(is_strict=True) is None
    )


def _extrapolate_path(objective: Objective, path: list[Array], factor: float) -> Array:
    """Return the last point of `path`, moved on by `factor` times its last step."""
    return objective.project(path[-1] + factor * (path[-1] - path[-2:][0]))


def _select_lowest(objective: Objective, points: list[Array]) -> Array:
    return min(points, key=lambda x: objective(x) if objective.is_finite(x) else math.inf)


def _minimize_stage(smoothed: Objective, x: Array, max_steps: int) -> tuple[Array, bool]:
    """Return the point that Newton's method reaches from `x`, and whether it stopped there."""
    if not smoothed.is_finite(x):
        return x, False
    rule = Newton()
    state = rule.init(x)
    for _ in range(max_steps):
        x, state = rule.step(x, state, smoothed)
        if state["exhausted"]:
            return x, True
    return x, False
