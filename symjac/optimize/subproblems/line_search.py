"""A strong Wolfe line search along a path that is projected onto the bounds."""

import math
from typing import NamedTuple

import numpy as np

from symjac.optimize.objective import Objective
from symjac.optimize.subproblems.roundoff import compute_decrease, estimate_cancellation_error
from symjac.optimize.validation import Array, l2_norm

# The constants c₁ and c₂ of the strong Wolfe conditions.
_ARMIJO_CONSTANT = 1e-4
_CURVATURE_CONSTANT = 0.9
_MAX_TRIALS = 40


class _Sample(NamedTuple):
    """A trial point, with f(point) − f(x) and the directional derivative there."""

    step_length: float
    value_change: float
    derivative: float
    point: Array


def run_line_search(objective: Objective, x: Array, direction: Array, scale: Array) -> Array | None:
    """Return a point along `direction` from `x` that satisfies the strong Wolfe conditions.

    Fall back to a point with sufficient decrease only, or to None. Step length 1 is tried first.
    `scale` estimates the square roots of the Hessian's diagonal.
    """
    gradient = objective.projected_gradient(x)
    start = low = _Sample(0.0, 0.0, float(gradient @ direction), x)
    high: _Sample | None = None
    step_length = 1.0
    direction_norm, x_norm = l2_norm(scale * direction), l2_norm(scale * x)
    for _ in range(_MAX_TRIALS):
        unprojected = x + step_length * direction
        point = objective.project(unprojected)
        if (high is not None or low is not start) and np.array_equal(point, low.point):
            break
        atol = estimate_cancellation_error(step_length * direction_norm, x_norm)
        value_change = -compute_decrease(objective, x, point, atol)
        tangent = (
            direction if point is unprojected else np.where(point == unprojected, direction, 0.0)
        )
        if value_change < math.inf:
            derivative = float(objective.projected_gradient(point) @ tangent)
        else:
            derivative = math.nan
        sample = _Sample(step_length, value_change, derivative, point)
        armijo_bound = _ARMIJO_CONSTANT * float(gradient @ (point - x))
        if not value_change <= min(armijo_bound, low.value_change):
            high = sample
        elif abs(derivative) <= -_CURVATURE_CONSTANT * start.derivative:
            return point
        else:
            if derivative * (step_length - low.step_length) > 0:
                high = low
            low = sample
        step_length = 8 * step_length if high is None else _interpolate_cubic(low, high)
    return None if np.array_equal(low.point, x) else low.point


def _interpolate_cubic(low: _Sample, high: _Sample) -> float:
    """Return the minimiser of the cubic through both samples, clamped away from either one."""
    width = high.step_length - low.step_length
    low_derivative = np.float64(low.derivative * width)
    high_derivative = np.float64(high.derivative * width)
    theta = low_derivative + high_derivative - 3 * (high.value_change - low.value_change)
    magnitude = max(abs(low_derivative), abs(high_derivative), abs(theta))
    gamma = magnitude * np.sqrt(
        (theta / magnitude) ** 2 - (low_derivative / magnitude) * (high_derivative / magnitude)
    )
    denominator = high_derivative - low_derivative + 2 * gamma
    fraction: float = 1 - (high_derivative + gamma - theta) / denominator
    if not math.isfinite(fraction):
        fraction = 0.5 if math.isfinite(high.value_change) else 0.1
    min_fraction = 0.01 if low.step_length == 0 else 0.1
    return low.step_length + width * min(max(float(fraction), min_fraction), 0.9)
