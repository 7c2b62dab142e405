"""Decides whether a point is feasible to a few ulp of the terms of each row."""

import numpy as np

from symjac.optimize.constraints.kkt import LOOSE_TOLERANCE, KktPoint
from symjac.optimize.constraints.kkt_system import factorize_kkt
from symjac.optimize.constraints.probes import RowSystem, find_asymptotic_row, generate_weights
from symjac.optimize.linalg.hessian_operator import zero_nonfinite
from symjac.optimize.validation import EPSILON, Array, Mask, any_nonzero, inf_norm

_ROUNDING_TOLERANCE = 8 * EPSILON
_MAX_PROJECTION_STEPS = 30
# A variable below the first fraction of the largest may stand for 0. Below the second, it may share
# a row with such a variable, as in a solution that decays geometrically.
_NEGLIGIBLE_FRACTION, _SMALL_FRACTION = 1e-12, 1e-6


def project_to_feasible_set(point: KktPoint) -> KktPoint | None:
    """Return a point next to the nearly feasible `point` that is feasible to rounding, or None."""
    if not any_nonzero(point.violations > _ROUNDING_TOLERANCE * point.row_magnitudes):
        return point
    program, constraints = point.program, point.program.constraints
    is_active = constraints.is_equality | (point.multipliers != 0)
    is_active &= point.row_residuals <= LOOSE_TOLERANCE * point.row_magnitudes
    # The first pass keeps the active set and the exact zeros, and so the stationarity of `point`.
    is_interior = (point.x != 0) & ~program.box.is_at_bound(point.x)
    for is_free in (is_interior, program.box.lower < program.box.upper):
        trial, previous_error = point, np.inf
        for _ in range(_MAX_PROJECTION_STEPS):
            if not (is_violated := _find_inexact_rows(trial)).any():
                return trial
            error = inf_norm((trial.violations / point.row_magnitudes)[is_violated])
            if not error < 0.7 * previous_error:
                break
            previous_error, is_active = error, is_active | is_violated | constraints.is_equality
            values = trial.constraint_values
            residuals = np.clip(values, constraints.lower, constraints.upper) - values
            units = np.where(point.x, np.abs(point.x), inf_norm(point.x) or 1.0)
            solve = factorize_kkt(trial, is_free, is_active, np.maximum(units, 1e-100))
            x = program.box.project(trial.x + solve(np.zeros(units.size), residuals)[0])
            if not (moved := KktPoint(program, x, point.multipliers)).is_finite:
                break
            trial = moved
        for candidate in (point, trial):
            if not find_violated_rows(candidate).any():
                return candidate
        is_active = constraints.is_equality
    return None


def find_violated_rows(point: KktPoint) -> Mask:
    """Return a mask of the rows whose violations exceed their rounding errors."""
    is_violated = _find_inexact_rows(point)
    if not is_violated.any() or not point.is_finite:
        return is_violated
    magnitudes = point.program.constraints.evaluate_term_magnitudes(point.x)
    tolerances = _ROUNDING_TOLERANCE * magnitudes + _measure_row_noise(point)
    return is_violated & (point.violations > tolerances)


def find_rounded_row(point: KktPoint) -> int | None:
    """Return the index of a row that is at its limit only through rounding, or None."""
    constraints, is_tight = point.program.constraints, point.is_tight
    rows, columns = constraints.jacobian_rows, constraints.jacobian_columns
    if not is_tight.any() or not constraints.hessian_pattern[0].size:
        return None
    is_tight &= constraints.is_analytic
    system = RowSystem(
        constraints.evaluate,
        constraints.evaluate_term_magnitudes,
        point.program.objective.project,
        constraints.lower,
        constraints.upper,
        (rows, columns, zero_nonfinite(point.jacobian)),
    )
    return find_asymptotic_row(system, point.x, is_tight)


def _find_inexact_rows(point: KktPoint) -> Mask:
    """Return a mask of the violated rows, without those that only negligible variables violate."""
    tolerances = _ROUNDING_TOLERANCE * point.row_magnitudes
    is_violated: Mask = point.violations > tolerances
    if not is_violated.any():
        return is_violated
    magnitudes = np.abs(point.x)
    if not ((magnitudes > 0) & (magnitudes <= _NEGLIGIBLE_FRACTION * magnitudes.max())).any():
        return is_violated
    negligible, small = (
        _compute_violations_at_zeros(point, fraction)
        for fraction in (_NEGLIGIBLE_FRACTION, _SMALL_FRACTION)
    )
    # A variable is not negligible if another row needs it, as x·y = 1 needs x.
    is_broken = ~(np.fmin(negligible, small) <= LOOSE_TOLERANCE * point.row_magnitudes)
    return is_violated if is_broken.any() else is_violated & ~(negligible <= tolerances)


def _compute_violations_at_zeros(point: KktPoint, fraction: float) -> Array:
    program, x = point.program, point.x
    x = program.box.project(np.where(np.abs(x) <= fraction * inf_norm(x), 0.0, x))
    return program.constraints.compute_violations(program.constraints.evaluate(x))


def _measure_row_noise(point: KktPoint) -> Array:
    """Return the rounding error of each row, as its deviation from linearity next to `point`."""
    program, constraints = point.program, point.program.constraints
    noise, jacobian = np.zeros(constraints.size), zero_nonfinite(point.jacobian)
    for k in range(1, 6):
        x = program.box.project(point.x * (1 + 4**k * EPSILON * generate_weights(point.x.size, k)))
        terms = jacobian * (x - point.x)[constraints.jacobian_columns]
        change = constraints.evaluate(x) - point.constraint_values
        noise = np.fmax(
            noise, np.abs(change - np.bincount(constraints.jacobian_rows, terms, noise.size))
        )
    # A larger deviation is a jump or a pole.
    return np.where(noise <= LOOSE_TOLERANCE * point.row_magnitudes, 2 * noise, 0.0)
