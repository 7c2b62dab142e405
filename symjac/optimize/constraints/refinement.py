"""Refines a solver's last iterate to working precision, by Newton steps on its active set.

A solver stops at an absolute tolerance, and an interior-point method short of the active bounds.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from symjac.optimize.constraints.kkt import STRICT_TOLERANCE, KktPoint
from symjac.optimize.constraints.kkt_system import factorize_kkt
from symjac.optimize.constraints.program import NonlinearProgram
from symjac.optimize.constraints.scaling import Scaling
from symjac.optimize.validation import Array, Mask, any_nonzero, inf_norm, l2_norm

_MAX_STEPS = 25
_MAX_STEPS_WITHOUT_PROGRESS = 3
#: In scaled units, values below these thresholds are tried as exact zeros.
ZERO_THRESHOLDS = (1e-13, 1e-7, 1e-3)
# Steps that shrink by a constant ratio in this range indicate a singular solution.
_LINEAR_RATE_RANGE = (0.4, 0.95)


def refine_point(point: KktPoint, scaling: Scaling) -> KktPoint | None:
    """Return a point near `point` that satisfies the KKT conditions, or None."""
    if point.error <= STRICT_TOLERANCE:
        return point
    best, best_residual = point, _compute_scaled_residual(point, scaling)
    last, failure_count = point, 0
    for step_count, (last, is_shorter) in enumerate(_iter_newton_points(point, scaling), 1):
        rounded = _round_point(last, scaling, ZERO_THRESHOLDS[0])
        for candidate in (rounded, last):
            if candidate.error <= STRICT_TOLERANCE:
                return candidate
        residual = _compute_scaled_residual(last, scaling)
        failure_count = 0 if is_shorter or residual < 0.7 * best_residual else failure_count + 1
        if residual < best_residual:
            best, best_residual = last, residual
        if step_count == _MAX_STEPS and not is_shorter and not failure_count:
            # Steps that keep reducing the residual, but do not shrink, follow an asymptote.
            return None
        if step_count == _MAX_STEPS or failure_count == _MAX_STEPS_WITHOUT_PROGRESS:
            break
    for unrounded in dict.fromkeys((last, best)):
        roundings = (_round_point(unrounded, scaling, threshold) for threshold in ZERO_THRESHOLDS)
        for candidate in itertools.chain([unrounded], (x for x in roundings if x is not unrounded)):
            if candidate.is_loosely_optimal():
                return candidate
    return None


def _iter_newton_points(point: KktPoint, scaling: Scaling) -> Iterator[tuple[KktPoint, bool]]:
    """Yield the iterates of a primal-dual active-set method, until they are fixed or not finite.

    Each comes with whether its step was shorter than the one before.
    """
    program, constraints = point.program, point.program.constraints
    previous_step, rate = np.full(point.x.size, np.nan), np.nan
    while True:
        x, is_free, limits, is_active = _predict_active_set(point, scaling)
        start = _replace_point(point, x, np.where(is_active, point.multipliers, 0.0))
        step, multiplier_step = factorize_kkt(start, is_free, is_active)(
            -start.lagrangian_gradient, limits - start.constraint_values
        )
        scaled_step, length, previous_rate = step / scaling.variables, 1.0, rate
        rate = scaled_step.dot(previous_step) / previous_step.dot(previous_step)
        is_steady = abs(rate - previous_rate) < 0.01 * (1 - rate)
        if is_steady and _LINEAR_RATE_RANGE[0] < rate < _LINEAR_RATE_RANGE[1]:
            length = 1 / (1 - rate)  # The sum of the remaining steps.
        x = program.box.project(x + length * step)
        multipliers = start.multipliers + length * multiplier_step
        multipliers[np.isinf(np.where(multipliers > 0, constraints.upper, constraints.lower))] = 0.0
        if not np.isfinite(x).all():
            return
        previous_point, point = point, _replace_point(point, x, multipliers)
        if point is previous_point or not point.is_finite:
            return
        yield point, l2_norm(scaled_step) < _LINEAR_RATE_RANGE[1] * l2_norm(previous_step)
        previous_step = scaled_step


def _predict_active_set(point: KktPoint, scaling: Scaling) -> tuple[Array, Mask, Array, Mask]:
    """Return x on its active bounds, the free variables, each row's limit and the active rows.

    A limit is active if its scaled multiplier exceeds the scaled distance to it.
    """
    constraints, box = point.program.constraints, point.program.box
    shifted = point.x - point.lagrangian_gradient * scaling.objective * scaling.variables**2
    is_free = ~box.is_at_bound(shifted) & (box.lower < box.upper)
    x = np.where(is_free, point.x, np.where(shifted >= box.upper, box.upper, box.lower))
    shifted = point.constraint_values + point.multipliers * scaling.objective / scaling.rows**2
    limits = np.clip(shifted, constraints.lower, constraints.upper)
    return x, is_free, limits, (limits != shifted) | constraints.is_equality


def round_to_zero(
    program: NonlinearProgram, x: Array, multipliers: Array, scaling: Scaling, threshold: float
) -> tuple[Array, Array]:
    """Return `x` and `multipliers` with 0 for each entry that is below `threshold`, scaled."""
    if any_nonzero(is_zero := np.abs(x) < threshold * scaling.variables):
        x = np.where(is_zero, 0.0, x)
    x = program.objective.project(x)
    is_small = np.abs(multipliers) < threshold / scaling.objective * scaling.rows
    return x, np.where(is_small, 0.0, multipliers)


def _round_point(point: KktPoint, scaling: Scaling, threshold: float) -> KktPoint:
    rounded = round_to_zero(point.program, point.x, point.multipliers, scaling, threshold)
    return _replace_point(point, *rounded)


def _replace_point(point: KktPoint, x: Array, multipliers: Array) -> KktPoint:
    """Return the point at `x` and `multipliers`, which is `point` itself if they are its own."""
    if x.tobytes() != point.x.tobytes():
        return KktPoint(point.program, x, multipliers)
    is_same = not any_nonzero(multipliers != point.multipliers)
    return point if is_same else point.replace_multipliers(multipliers)


def _compute_scaled_residual(point: KktPoint, scaling: Scaling) -> float:
    """Return the largest scaled residual of the conditions that do not hold yet."""
    residuals = np.concatenate(
        (
            point.residuals * scaling.objective * scaling.variables,
            point.row_residuals * scaling.rows,
        )
    )
    return inf_norm(np.where(point.errors <= STRICT_TOLERANCE, 0.0, residuals))
