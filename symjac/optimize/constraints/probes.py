"""Evaluations away from a point, for what its derivatives cannot show."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from symjac.optimize.validation import EPSILON, Array, IndexArray, Mask, inf_norm

_BISECTION_COUNT = 40
#: A smaller magnitude counts as 0, since it is about to lose precision.
MIN_MAGNITUDE = 1e-300
_UNDERFLOW_THRESHOLD = 1e-280
#: Multiples of a variable at which an asymptote is level, and at which it may not be. The first are
#: not integers, under which a periodic function would seem level.
GROWTH_FACTORS = (math.sqrt(2), math.e)
SHRINK_FACTORS = (0.3, 1e-3, 1e-6, 1e-12, 1e-24, 1e-100, 1e-200)
_LEVEL_TOLERANCE = 1e-6
_TERM_TOLERANCE = 64 * EPSILON
_RANK_TOLERANCE = 1e-10
_MAX_DENSE_ENTRY_COUNT = 100_000
_MAX_PINNING_ROUNDS = 3


def generate_weights(count: int, seed: int = 0) -> Array:
    """Return a fixed sequence that has no symmetry, with magnitudes between 0.5 and 1."""
    waves = np.sin((np.arange(count) + 1.0 + seed * count) ** 2)
    return 0.5 * (waves + np.sign(waves))


def vanishes_by_underflow(evaluate: Callable[[Array], Array], x: Array, start: Array) -> bool:
    """Return True if `evaluate`, which is 0 at `x`, underflows on the way from `start`.

    It tells the tail of exp(−x), which has no zero, from a function that reaches 0.
    """
    last_magnitude = inf_norm(evaluate(start))
    for _ in range(_BISECTION_COUNT if last_magnitude else 0):
        midpoint = 0.5 * (start + x)
        if (magnitude := inf_norm(evaluate(midpoint))) >= MIN_MAGNITUDE:
            start, last_magnitude = midpoint, magnitude
        else:
            x = midpoint
    return 0 < last_magnitude < _UNDERFLOW_THRESHOLD


class RowSystem(NamedTuple):
    """`lower <= evaluate(x) <= upper`, with the COO entries of the Jacobian at one point."""

    evaluate: Callable[[Array], Array]
    evaluate_term_magnitudes: Callable[[Array], Array]
    project: Callable[[Array], Array]
    lower: Array
    upper: Array
    jacobian: tuple[IndexArray, IndexArray, Array]


def find_asymptotic_row(system: RowSystem, x: Array, is_tight: Mask) -> int | None:
    """Return the index of a row that holds at `x` only through rounding, or None.

    `is_tight` selects the analytic rows that may be at a limit. An analytic function that is
    constant on a region is constant everywhere. So a row is on an asymptote, as x/(1 + x) = 1 is at
    10¹⁶, if it stays at its limit as some variables grow, but is violated as they shrink.
    """
    values = system.evaluate(x)
    is_growing = _find_growing_variables(system, x, values, is_tight)
    if not is_growing.any():
        return None
    limits = np.where(values - system.lower < system.upper - values, system.lower, system.upper)
    inward_points = [system.project(np.where(is_growing, k * x, x)) for k in SHRINK_FACTORS]
    # The magnitudes of the terms need another kernel, which most problems never compile.
    if not any(_compute_violations(system, point)[is_tight].any() for point in inward_points[::3]):
        return None

    def compute_tolerances(point: Array) -> Array:
        magnitudes = system.evaluate_term_magnitudes(point) + np.abs(limits)
        return _TERM_TOLERANCE * magnitudes + MIN_MAGNITUDE

    is_level = is_tight & np.isfinite(limits)
    for factor in (1.0, *GROWTH_FACTORS):
        point = np.where(is_growing, factor * x, x)
        is_level &= np.abs(system.evaluate(point) - limits) <= compute_tolerances(point)
    scales = compute_tolerances(x) / _TERM_TOLERANCE
    # 1 at an upper limit, -1 at a lower one, and 0 for an equality.
    sides = (limits == system.upper) * 1.0 - (limits == system.lower)
    for point in inward_points:
        violations = _compute_violations(system, point)
        is_violated = is_level & (np.abs(violations) > 100 * compute_tolerances(point))
        if is_violated.any():
            errors = np.where(is_violated, violations, 0.0)
            errors = errors / inf_norm(errors) / scales
            errors /= inf_norm(errors)
            weights = _remove_correctable_part(system, x, is_level, scales, errors)
            # By Farkas' lemma, a weight of the other sign means that a row can leave its limit.
            if inf_norm(weights) > 1e-3 and (sides * weights >= -1e-6).all():
                return int(np.abs(weights * is_violated).argmax())
            break
    return None


def _compute_violations(system: RowSystem, x: Array) -> Array:
    values = system.evaluate(x)
    violations: Array = values - np.clip(values, system.lower, system.upper)
    return np.where(np.isfinite(values), violations, 0.0)


def _find_growing_variables(system: RowSystem, x: Array, values: Array, is_tight: Mask) -> Mask:
    """Return a mask of variables that can grow together while the rows `is_tight` stay level."""
    rows, columns, entries = system.jacobian
    terms = np.abs(entries * x[columns])
    magnitudes = np.bincount(rows, terms, values.size) + np.abs(values)
    is_significant = terms > _LEVEL_TOLERANCE * magnitudes[rows]
    outermost = GROWTH_FACTORS[-1] * x
    is_growing: Mask = (x != 0) & (system.project(outermost) == outermost)
    for _ in range(_MAX_PINNING_ROUNDS):
        if not is_growing.any():
            break
        outward, inward = (
            np.abs(system.evaluate(system.project(np.where(is_growing, k * x, x))) - values)
            for k in (GROWTH_FACTORS[0], 1e-9)
        )
        # Where terms cancel, only the change towards the origin shows the scale of a row.
        tolerances = _LEVEL_TOLERANCE * (magnitudes + np.where(inward < np.inf, inward, 0.0))
        is_changed = is_tight & ~(outward <= tolerances)
        if not is_changed.any():
            return is_growing
        pinned = columns[is_changed[rows] & is_significant]
        if not is_growing[pinned].any():
            break
        is_growing[pinned] = False
    return np.zeros(x.size, bool)


def _remove_correctable_part(
    system: RowSystem, x: Array, is_level: Mask, scales: Array, errors: Array
) -> Array:
    """Return the part of `errors` that no step from `x` corrects in the rows `is_level`."""
    rows, columns, entries = system.jacobian
    entries = entries * np.where(x, np.abs(x), 1.0)[columns] / scales[rows]
    entries = np.where(is_level[rows], np.clip(np.nan_to_num(entries), -1e3, 1e3), 0.0)
    if errors.size * x.size > _MAX_DENSE_ENTRY_COUNT:
        is_insensitive = np.bincount(rows, np.abs(entries), errors.size) <= _RANK_TOLERANCE
        return np.where(is_insensitive, errors, 0.0)
    matrix = np.zeros((errors.size, x.size))
    np.add.at(matrix, (rows, columns), entries)
    vectors, singular_values, _ = np.linalg.svd(matrix, full_matrices=False)
    basis = vectors[:, singular_values > _RANK_TOLERANCE]
    remainder: Array = errors - basis @ (errors @ basis)
    return remainder
