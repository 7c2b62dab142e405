"""Finds the variables in which the derivatives at a point mislead: at a kink, or by underflow."""

import numpy as np

from symjac.optimize.constraints.kkt import KktPoint
from symjac.optimize.constraints.probes import MIN_MAGNITUDE, generate_weights
from symjac.optimize.convergence.surrogates import build_surrogate_objective, get_surrogate
from symjac.optimize.validation import Array, Mask, any_nonzero
from symjac.transforms.surrogates import Desaturated

_KINK_DISTANCE = 1e-7
# The jump of a derivative, as a fraction of its change over one unit, that shows a kink.
_MIN_JUMP = 1e-5
_UNDERFLOW_DISTANCE = 1e-3


def find_kinked_variables(point: KktPoint, units: Array) -> Mask:
    """Return a mask of the variables in which the gradient of the Lagrangian jumps at `point`."""
    program, x = point.program, point.x
    is_kinked = np.zeros(x.size, bool)
    if program.is_analytic:
        return is_kinked
    units, layout = np.maximum(np.abs(x), units), program.layout
    changes = np.bincount(layout.rows, np.abs(point.hessian) * units[layout.columns], x.size)
    tolerances = _MIN_JUMP * (changes + 1e-3 * point.gradient_magnitudes)
    step = _KINK_DISTANCE * units * generate_weights(x.size)
    for neighbor in (x + step, x - step):
        shifted = KktPoint(program, program.box.project(neighbor), point.multipliers)
        is_kinked |= np.abs(shifted.lagrangian_gradient - point.lagrangian_gradient) > tolerances
    return is_kinked


def find_saturated_variables(point: KktPoint, units: Array) -> Mask:
    """Return a mask of the variables whose derivatives are 0 only through underflow."""
    is_flat: Mask = point.column_magnitudes < MIN_MAGNITUDE
    if not any_nonzero(is_flat):
        return is_flat
    program, objective = point.program, point.program.objective
    can_saturate = get_surrogate(objective, Desaturated).can_saturate
    if not can_saturate and not program.constraints.can_saturate:
        return np.zeros(is_flat.size, bool)
    step = _UNDERFLOW_DISTANCE * np.maximum(np.abs(point.x), units) * generate_weights(units.size)
    for neighbor in (point.x + step, point.x - step):
        x = program.box.project(np.where(is_flat, neighbor, point.x))
        is_flat &= KktPoint(program, x, point.multipliers).gradient_magnitudes < MIN_MAGNITUDE
    is_flat &= program.box.lower < program.box.upper
    if not is_flat.any():
        return is_flat
    gradient = program.constraints.evaluate_desaturated_gradient(point.x, point.multipliers)
    if can_saturate:
        gradient += build_surrogate_objective(objective, Desaturated).gradient(point.x)
    return is_flat & (np.abs(gradient) > 0) & program.box.get_free_mask(point.x, gradient)
