"""Samples f along a direction in which its quadratic model cannot be trusted."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from symjac.optimize.convergence.newton_model import (
    STEP_RTOL,
    VALUE_RTOL,
    NewtonModel,
    get_relative_norm,
)
from symjac.optimize.validation import Array, inf_norm, l2_norm

_GROWTH_FACTOR = 4.0
_MAX_SAMPLE_COUNT = 60
_MAX_RELATIVE_LENGTH = 1e3
_MIN_UNIT = 1e-100
_MAX_CORRECTOR_STEPS = 8
_CORRECTOR_RTOL = 1e-2
# f is one-sided if it stays level this many times as far in one direction as in the other.
_MIN_ASYMMETRY = 30


class Profile(NamedTuple):
    """The first significant change of f along a ray."""

    #: A point with a lower f, if it falls.
    descent_point: Array | None = None
    #: The relative distance at which f rises, or infinity.
    rise_length: float = math.inf
    #: The relative distance up to which f is level, within the bounds and its domain.
    level_length: float = 0.0
    #: Whether f falls as the gradient predicts, if only by about its rounding error.
    is_sloping: bool = False


def probe_direction(model: NewtonModel, direction: Array) -> tuple[Array | None, bool]:
    """Return a lower point along ±`direction`, and whether f approaches an asymptote there."""
    magnitudes = get_probe_magnitudes(model)
    direction = direction / get_relative_norm(direction, magnitudes)
    if not math.isfinite(inf_norm(direction)):
        return None, False
    # A length of 1 takes the dominant variable to zero.
    index = np.abs(direction / magnitudes).argmax()
    direction *= max(abs(model.x[index]) / magnitudes[index], _MIN_UNIT) if model.x[index] else 1
    profiles = []
    # Amplitudes and rates are usually positive, so where both signs decrease f, prefer that one.
    for ray in sorted((direction, -direction), key=np.sum, reverse=True):
        profiles.append(_trace_profile(model, ray, magnitudes))
        if profiles[-1].descent_point is not None:
            return profiles[-1].descent_point, False
    # Beyond a length of 1 the ray passes the origin, where even a homogeneous f changes.
    is_one_sided = any(
        level.is_sloping
        or (
            rising.rise_length < 1
            and level.level_length >= max(_MIN_ASYMMETRY * rising.rise_length, 1)
        )
        for rising, level in (profiles, profiles[::-1])
    )
    return None, is_one_sided


def get_probe_magnitudes(model: NewtonModel) -> Array:
    """Return each variable's magnitude, raised until a small fraction of it exceeds its noise."""
    curvatures = model.curvature.scale**2
    noise = np.where(curvatures > 0, model.gradient_noise / curvatures, 0.0)
    magnitudes = np.maximum(np.abs(model.x), np.where(noise < math.inf, noise, 0.0) / STEP_RTOL)
    return np.where(magnitudes > 0, magnitudes, 1.0)


def _trace_profile(model: NewtonModel, ray: Array, magnitudes: Array) -> Profile:
    """Follow `ray` in growing steps. A rise must persist over two, or else it is noise."""
    noise, derivative = model.value_noise, float(model.gradient @ ray)
    previous_point, previous_length, previous_change = model.x, 0.0, 0.0
    best_point, min_ratio, level_length, match_count = None, 1.0, 0.0, 0
    for length in _iter_lengths(model, ray):
        unprojected, predicted = model.x + length * ray, length * derivative
        is_predictable = predicted < -VALUE_RTOL * abs(model.value) < -1e3 * VALUE_RTOL * noise
        tolerance = min(noise, -0.1 * predicted) if is_predictable else noise
        point, value = _correct_point(model, unprojected, ray, magnitudes, tolerance)
        change = value - model.value
        # Where the decrease no longer follows its power law, a variable may be nearing a plateau.
        if not value > -math.inf or (
            best_point is not None and not change < min_ratio * previous_change
        ):
            break
        match_count += is_predictable and abs(change / predicted - 1) < 0.3
        if best_point is not None:
            best_point = point
        elif change < 2 * previous_change < -2 * noise:
            best_point, min_ratio = point, max(0.5 * change / previous_change, 1.0)
        elif previous_change < -2 * noise:
            return Profile(previous_point)
        elif change >= previous_change > noise:
            return Profile(None, previous_length, level_length, match_count >= 2)
        elif abs(change) <= noise and model.objective.is_feasible(unprojected):
            level_length = length
        previous_point, previous_length, previous_change = point, length, change
    return Profile(best_point, math.inf, level_length, match_count >= 2)


def _iter_lengths(model: NewtonModel, ray: Array) -> Iterator[float]:
    """Yield relative lengths, from one at which curvature cannot yet change f significantly."""
    scaled_norm = l2_norm(model.curvature.scale * ray)
    significant = math.sqrt(model.value_noise) / scaled_norm if scaled_norm else 0.0
    first = min(significant, STEP_RTOL) or STEP_RTOL
    last = min(max(_MAX_RELATIVE_LENGTH, 1e6 * significant), 1e100)
    factor = max(_GROWTH_FACTOR, (last / first) ** (1 / _MAX_SAMPLE_COUNT))
    # One length is just below 1, which takes the largest component almost to zero.
    exponents = range(math.floor(math.log(first, factor)), math.ceil(math.log(last, factor)) + 1)
    return (0.97 * factor**exponent for exponent in exponents)


def _correct_point(
    model: NewtonModel, point: Array, ray: Array, magnitudes: Array, tolerance: float
) -> tuple[Array, float]:
    """Return `point`, moved across `ray` to the floor of a curved valley, and f there."""
    objective, normal = model.objective, ray / magnitudes / magnitudes
    point = objective.project(point)
    if objective(point) - model.value > tolerance:
        point = objective.solve_linear_variables(point)
    value, gradient = objective.evaluate_cached(point)
    decrease = abs(value - model.value)
    for _ in range(_MAX_CORRECTOR_STEPS):
        if not decrease > tolerance:
            break
        step = model.solve(gradient, _CORRECTOR_RTOL)
        trial = objective.project(point + step - ray * (step @ normal) / (ray @ normal))
        if not (objective.is_finite(trial) and objective(trial) < value):
            break
        decrease = value - objective(trial)
        point, (value, gradient) = trial, objective.evaluate_cached(trial)
        if value - model.value > decrease:  # The remaining steps would not undo the rise.
            break
    return point, value
