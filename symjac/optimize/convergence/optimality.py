"""Decides whether a point is a local minimum, from that point and the derivatives there alone.

The point must be stationary. It is then a strict minimum if the Hessian has no negative curvature,
and if Newton's method returns to it after a small displacement. Where the method does not return,
f is singular or not quadratic, and its values along those directions decide.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from symjac.frontend.signature import format_names
from symjac.optimize.convergence.newton_model import (
    STEP_RTOL,
    NewtonModel,
    get_relative_norm,
    iter_models,
)
from symjac.optimize.convergence.probes import get_probe_magnitudes, probe_direction
from symjac.optimize.convergence.surrogates import build_surrogate_objective, get_surrogate
from symjac.optimize.diagnosis import format_variables
from symjac.optimize.linalg.hessian_operator import get_probe_vectors
from symjac.optimize.objective import Objective
from symjac.optimize.validation import Array, Mask, inf_norm
from symjac.transforms.surrogates import Desaturated

# The fraction of a displacement that a Newton step may fail to undo.
_MAX_DRIFT = 0.3
_SOLVER_RTOL = 1e-3
_MAX_COORDINATE_PROBES = 8
_STEP_MULTIPLES = (1, 4, 16, 64, 256)
# Not integers, under which a periodic f would seem level.
_GROWTH_FACTORS = (math.sqrt(2), math.e)
_SHRINK_FACTORS = (1e-3, 1e-6, 1e-12, 1e-24)


class Assessment(NamedTuple):
    is_minimum: bool = False
    #: A point with a significantly lower f, if one was found.
    descent_point: Array | None = None
    #: Why a point that no step can improve is not a minimum.
    cause: str | None = None


class _Drift(NamedTuple):
    """The result of a small displacement from a point, followed by a Newton step."""

    displacement: Array
    #: The gradient at the displaced point.
    gradient: Array
    #: The part of the displacement that remains because f is not quadratic, and where it is large.
    drift: Array
    is_drifting: Mask


def assess_point(objective: Objective, x: Array) -> Assessment:
    """Return the assessment on `x`. It is the same for every rule, size and matrix form."""
    free_mask = objective.get_free_mask(x)
    if free_mask is not None and not free_mask.any():
        return Assessment(True)
    models = iter_models(objective, x)
    for model in models:
        if model.is_stationary():
            return _assess_stationary_point(model, models)
        # A rule may have stalled on steps too short to change f by more than its rounding error.
        if (point := model.find_descent_point()) is not None:
            return Assessment(descent_point=point)
    if (direction := model.find_negative_curvature()) is not None:
        return Assessment(descent_point=probe_direction(model, direction)[0])
    if model.step is None or not get_surrogate(objective, Desaturated).is_analytic:
        return Assessment()
    # The step is the effect of rounding error if f does not follow a model that is accurate far
    # beyond it. It is also negligible if f's terms cancel, as those of an expanded polynomial do.
    is_noise = not (model.is_decrease_real() or _measure_drift(model).is_drifting.any())
    if not (is_noise or model.measure_cancellation()):
        return Assessment()
    return _assess_stationary_point(model, models)


def _measure_drift(model: NewtonModel) -> _Drift:
    displacement = _choose_displacement(model)
    gradient = model.objective.evaluate_cached(model.x + displacement)[1]
    remainder = gradient - model.gradient - model.curvature.matvec(displacement)
    drift = model.solve(remainder, _SOLVER_RTOL)
    # A direction that involves n variables takes about 1/√n of a random displacement.
    is_small = np.abs(drift) <= _MAX_DRIFT / math.sqrt(drift.size) * np.abs(displacement)
    return _Drift(displacement, gradient, drift, ~is_small)


def _assess_stationary_point(
    model: NewtonModel, remaining_models: Iterator[NewtonModel]
) -> Assessment:
    objective, x = model.objective, model.x
    displacement, gradient, drift, is_drifting = _measure_drift(model)
    is_insensitive = model.free_mask & (gradient == 0) & (model.gradient == 0)
    if (is_saturated := _find_saturated(objective, x, is_insensitive)).any():
        names = format_variables(objective, is_saturated)
        return Assessment(cause=f"the derivative by {names} is zero only through rounding")
    is_receding = _find_receding(model, is_drifting)
    if is_receding.any() and get_surrogate(objective, Desaturated).is_analytic:
        return _describe_asymptote(objective, is_receding)
    # A fit's Gauss-Newton matrix has no negative curvature, but these show that it is inexact.
    null_vector = model.find_null_vector()
    is_inexact = is_drifting.any() or (
        null_vector is not None and model.find_null_vector(is_strict=True) is not None
    )
    lengths = np.abs(displacement)
    directions = [] if model.step is None or model.is_step_within_noise() else [model.step]
    if null_vector is not None:
        null_drift = model.project_onto_null_space(displacement)
        is_drifting |= np.abs(null_drift) > _SOLVER_RTOL * lengths
        drift += null_drift
        directions.append(null_vector)
    is_drifting &= ~(np.abs(drift) < _SOLVER_RTOL * get_relative_norm(drift, lengths) * lengths)
    exact_model = next(remaining_models, model) if is_inexact else model
    if exact_model is not model and null_vector is None and exact_model.is_step_within_noise():
        # The drift may be only the matrix's error, as it is under a robust loss.
        is_drifting &= _measure_drift(exact_model).is_drifting.any()
    if is_drifting.any():
        directions.append(drift)
        # Without second derivatives, the variables' effects may cancel along any one direction.
        indices = np.flatnonzero(is_drifting & ~is_insensitive & (exact_model.curvature.scale == 0))
        directions += [np.eye(1, x.size, k)[0] for k in indices[:_MAX_COORDINATE_PROBES]]
    if (direction := exact_model.find_negative_curvature()) is not None:
        directions.insert(0, direction)
    if not directions:
        return Assessment(True)
    has_asymptote = False
    for direction in directions:
        descent_point, is_one_sided = probe_direction(model, direction)
        if descent_point is not None:
            return Assessment(descent_point=descent_point)
        has_asymptote |= is_one_sided
    if names := _find_offset_inputs(model):
        return Assessment(
            cause=f"the offset of {names} is so large that rounding hides the effect of a "
            "variable; subtract it from the data"
        )
    # Beyond a kink, f may be constant on a region, which is a minimum.
    if (
        get_surrogate(objective, Desaturated).is_analytic
        and (
            has_asymptote
            or _is_level_only_outwards(model, np.where(is_drifting, x, 0.0), _SHRINK_FACTORS)
            # A projection is too inexact to shrink far.
            or _is_level_only_outwards(model, model.project_onto_null_space(x), _SHRINK_FACTORS[:1])
        )
    ):
        return _describe_asymptote(objective, is_drifting if is_drifting.any() else model.free_mask)
    return Assessment(True)


def _describe_asymptote(objective: Objective, mask: Mask) -> Assessment:
    return Assessment(cause=f"f approaches an asymptote in {format_variables(objective, mask)}")


def _find_receding(model: NewtonModel, is_drifting: Mask) -> Mask:
    """Return a mask of the variables whose derivative only decays along the Newton step.

    At a minimum, however singular, it changes sign within a few steps. The gradient shows that long
    after f has become constant to rounding.
    """
    assert model.step is not None
    is_receding: Mask = is_drifting & (np.sign(model.gradient) * model.step < 0)
    previous_ratios = np.ones(model.x.size)
    for multiple in _STEP_MULTIPLES:
        point = model.x + multiple * model.step
        if not (is_receding.any() and model.objective.is_feasible(point)):
            return np.zeros(model.x.size, bool)
        ratios = model.objective.evaluate_cached(point)[1] / model.gradient
        is_receding &= (ratios >= 0) & (ratios <= 0.7 * previous_ratios)
        previous_ratios = ratios
    return is_receding


def _find_offset_inputs(model: NewtonModel) -> str:
    """Return the names of the data arrays whose offsets leave a variable undetermined.

    They do if rounding error is much of f and the Newton step is long, or if they alone make the
    Hessian singular: redundant variables and collinear columns stay so once the data is centred.
    """
    objective, x = model.objective, model.x
    is_coarse = model.resolution < abs(model.value) < 1000 * model.resolution
    is_unresolved = is_coarse and not (objective.problem.is_least_squares or model.is_step_short())
    if not is_unresolved and model.find_null_vector(is_strict=True) is None:
        return ""
    if (centered := objective.problem.center_offset_inputs()) is None:
        return ""
    problem, symbols = centered
    if is_unresolved:
        return format_names(symbols)
    surrogate = objective.replace_problem(problem)
    if not surrogate.is_finite(x):
        return ""
    other = NewtonModel(surrogate, x, next(surrogate.iter_curvatures(x)), ~model.free_mask)
    return format_names(symbols) if other.find_null_vector(is_strict=True) is None else ""


def _choose_displacement(model: NewtonModel) -> Array:
    """Return a small irregular displacement within the bounds, far longer than the Newton step.

    It points away from the origin, as does an asymptote.
    """
    assert model.step is not None
    x, project = model.x, model.objective.project
    first_probe, second_probe, *_ = get_probe_vectors(x.size)
    lengths = np.maximum(STEP_RTOL * get_probe_magnitudes(model), 30 * np.abs(model.step))
    # A variable near zero must change f about as much as the others, or their drift swamps it.
    scale = np.where(model.free_mask, model.curvature.scale, 0.0)
    balanced = np.where(scale > 0, inf_norm(lengths * scale) / scale, 0.0)
    lengths = np.maximum(lengths, np.minimum(balanced, 0.01 * inf_norm(x)))
    lengths = np.where(model.free_mask, lengths * (1 + 0.4 * first_probe), 0.0)
    step = np.copysign(lengths, np.where(x == 0, second_probe, x))
    forward, backward = project(x + step) - x, project(x - step) - x
    return np.where(np.abs(forward) >= 0.5 * np.abs(backward), forward, backward)


def _find_saturated(objective: Objective, x: Array, is_insensitive: Mask) -> Mask:
    """Return those of the variables `is_insensitive` on which f depends in exact arithmetic."""
    if not is_insensitive.any() or not get_surrogate(objective, Desaturated).can_saturate:
        return np.zeros(x.size, bool)
    surrogate = build_surrogate_objective(objective, Desaturated)
    is_saturated: Mask = is_insensitive & (surrogate.projected_gradient(x) != 0)
    return is_saturated


def _is_level_only_outwards(
    model: NewtonModel, part: Array, shrink_factors: Iterable[float]
) -> bool:
    """Return True if f is level as `part` of the point grows, but rises as it shrinks."""
    objective, tolerance = model.objective, model.value_noise

    def compute_change(factor: float) -> float:
        point = (model.x - part) + factor * part
        return objective(point) - model.value if objective.is_feasible(point) else np.nan

    return (
        bool(part.any())
        and all(compute_change(factor) <= tolerance for factor in _GROWTH_FACTORS)
        and any(compute_change(factor) > 100 * tolerance for factor in shrink_factors)
    )
