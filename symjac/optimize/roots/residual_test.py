"""Decides whether each residual is 0 to rounding, in a way that no choice of units changes."""

from functools import partial

import numpy as np

from symjac.errors import OutOfRangeError
from symjac.lowering.method import Method
from symjac.optimize.constraints.probes import (
    MIN_MAGNITUDE,
    RowSystem,
    find_asymptotic_row,
    generate_weights,
    vanishes_by_underflow,
)
from symjac.optimize.constraints.sparse_kernel import evaluate_transform
from symjac.optimize.convergence.surrogates import build_surrogate_objective, get_surrogate
from symjac.optimize.fitting.objective import FitObjective
from symjac.optimize.linalg.hessian_operator import zero_nonfinite
from symjac.optimize.problem import Problem
from symjac.optimize.validation import EPSILON, Array, Mask, inf_norm
from symjac.transforms.surrogates import Desaturated
from symjac.transforms.term_magnitude import TermMagnitude

# A residual is compared with its change when the variables move by this relative amount. Unlike a
# derivative, that change is not large at a pole, or where a period is below the float spacing.
_PERTURBATION = 1e-10
_PERTURBATION_COUNT = 3
# The relative distance to a root that counts as rounding error.
_STRICT_DISTANCE, _LOOSE_DISTANCE = 1e-15, 2e-15
_NEGLIGIBLE_FRACTION = 1e-14
_TERM_TOLERANCE = 16 * EPSILON


def evaluate_residuals(problem: Problem, x: Array) -> Array:
    """Return the flat residuals, or NaN if an index that depends on `x` is out of range."""
    try:
        residuals: Array = problem.get_kernel(Method.VALUE)(x)
    except OutOfRangeError:
        return np.full(problem.output_count, np.nan)
    return residuals


def compute_errors(problem: Problem, x: Array, is_loose: bool = False) -> Array:
    """Return each residual divided by its tolerance, so that at a root none exceeds 1.

    The loose tolerance is for a point that steps no longer improve. It includes the rounding error
    of terms that cancel, and ignores the entries of an array that are negligible beside the others.
    """
    if not is_loose:
        return _divide_by_tolerance(problem, x, _STRICT_DISTANCE, 0.0)
    rounded = x.copy()
    for span in problem.slices.values():
        rounded[span][np.abs(x[span]) <= _NEGLIGIBLE_FRACTION * inf_norm(x[span])] = 0.0
    errors, rounded_errors = (
        _divide_by_tolerance(problem, point, _LOOSE_DISTANCE, _compute_term_errors(problem, point))
        for point in (x, rounded)
    )
    return np.fmin(errors, rounded_errors)


def _divide_by_tolerance(
    problem: Problem, x: Array, distance: float, term_errors: Array | float
) -> Array:
    residuals = evaluate_residuals(problem, x)
    changes = np.zeros(residuals.size)
    for seed in range(_PERTURBATION_COUNT):
        perturbed = x + _PERTURBATION * generate_weights(x.size, seed) * x
        change = np.abs(evaluate_residuals(problem, perturbed) - residuals)
        changes = np.maximum(changes, np.where(change < np.inf, change, 0.0))
    return np.abs(residuals) / (changes * (distance / _PERTURBATION) + term_errors + MIN_MAGNITUDE)


def _compute_term_errors(problem: Problem, x: Array) -> Array | float:
    return 0.0 if problem.streamed else _TERM_TOLERANCE * _evaluate_term_magnitudes(problem, x)


def _evaluate_term_magnitudes(problem: Problem, x: Array) -> Array:
    return zero_nonfinite(evaluate_transform(problem.call, TermMagnitude, x))


def find_rounded_residual(
    objective: FitObjective, x: Array, start: Array
) -> tuple[int, str] | None:
    """Return the index of a residual that is 0 at `x` only through rounding, and the reason."""
    problem = objective.problem
    if (is_underflow := _find_underflows(objective, x, start)).any():
        return int(is_underflow.argmax()), "has underflowed"
    if problem.streamed or not get_surrogate(objective, Desaturated).is_analytic:
        return None
    if objective.form == "products":
        return None
    jacobian = objective.get_linearization(x).jacobian
    rows, columns = jacobian.nonzero()
    entries = np.ravel(jacobian[rows, columns]) if rows.size else np.empty(0)
    zeros = np.zeros(problem.output_count)
    system = RowSystem(
        partial(evaluate_residuals, problem),
        partial(_evaluate_term_magnitudes, problem),
        objective.project,
        zeros,
        zeros,
        (rows, columns, zero_nonfinite(entries)),
    )
    index = find_asymptotic_row(system, x, zeros == 0)
    return None if index is None else (index, "is lost in the rounding error of its terms")


def _find_underflows(objective: FitObjective, x: Array, start: Array) -> Mask:
    """Return a mask of the residuals that are 0 at `x` only because they have underflowed."""
    problem = objective.problem
    # A residual that stays 0 under a large change of the variables may be on a tail.
    step = 1e-6 * np.where(x, x, 1.0) * np.abs(generate_weights(x.size))
    points = (x, objective.project(x + step), objective.project(x - step))
    magnitudes = np.max([np.abs(evaluate_residuals(problem, point)) for point in points], axis=0)
    is_flat: Mask = magnitudes < MIN_MAGNITUDE
    if not is_flat.any():
        return is_flat
    surrogate = get_surrogate(objective, Desaturated)
    if surrogate.is_analytic and surrogate.can_saturate:
        desaturated = build_surrogate_objective(objective, Desaturated).problem
        return is_flat & (np.abs(evaluate_residuals(desaturated, x)) >= MIN_MAGNITUDE)
    # The surrogate moves the edge of a region beyond a kink, and does not bound a power.
    return is_flat & vanishes_by_underflow(
        lambda point: evaluate_residuals(problem, point)[is_flat], x, start
    )
