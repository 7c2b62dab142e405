"""The units in which the solver sees a problem. They steer the search, but never its assessment."""

from typing import NamedTuple

import numpy as np

from symjac.optimize.constraints.kkt import KktPoint
from symjac.optimize.linalg.hessian_operator import zero_nonfinite
from symjac.optimize.validation import Array, inf_norm


class Scaling(NamedTuple):
    """The solver minimises `objective`·f(`variables`·z), subject to limits on `rows`·c."""

    objective: float
    rows: Array
    variables: Array


def compute_scaling(point: KktPoint, units: Array, curvature_weight: float = 1.0) -> Scaling:
    """Return the scaling that makes each function change by about 1 over a step of `units`.

    Each factor is inversely proportional to its function, so the solver's input does not depend on
    the function's own scale. The objective's curvature and a row's value also count, since a
    gradient may vanish at `point`.
    """
    program, constraints = point.program, point.program.constraints
    curvatures = curvature_weight * program.evaluate_objective_hessian(point.x)
    rows, columns = program.layout.objective_rows, program.layout.objective_columns
    changes = np.concatenate((point.gradient * units, curvatures * units[rows] * units[columns]))
    objective_change = inf_norm(zero_nonfinite(changes)) or abs(point.value) or 1.0
    row_changes = np.maximum(0.1 * point.violations, 1e-10 * np.abs(point.constraint_values))
    terms = np.abs(zero_nonfinite(point.jacobian)) * units[constraints.jacobian_columns]
    np.maximum.at(row_changes, constraints.jacobian_rows, terms)
    return Scaling(1 / objective_change, 1 / np.where(row_changes, row_changes, 1.0), units)
