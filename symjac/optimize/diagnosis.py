"""Names the variable or the row of data that made a run fail."""

import numpy as np

from symjac.errors import OutOfRangeError
from symjac.optimize.fitting.objective import FitObjective
from symjac.optimize.objective import Objective
from symjac.optimize.result import flatten_names
from symjac.optimize.validation import Array, IndexArray, Mask, inf_norm

# Rows are searched in blocks of this many, which bounds the memory for streamed data.
_BLOCK_ROW_COUNT = 2**16
_MAX_NAMED_VARIABLES = 3
# A variable has diverged if it has grown by this factor.
_MIN_GROWTH = 1e3


def describe_failure(
    objective: Objective, x: Array, initial_point: Array, trial: Array | None
) -> list[str]:
    """Return clauses that name the causes of a failure at `x`; `trial` is the last point tried."""
    causes = []
    last_point = x if trial is None or np.isnan(trial).any() else trial
    growth = np.abs(last_point) / np.where(initial_point, np.abs(initial_point), 1.0)
    if inf_norm(growth) > _MIN_GROWTH:
        index = int(growth.argmax())
        causes.append(
            f"{get_variable_name(objective, index)} went from {initial_point[index]:.6g} to "
            f"{last_point[index]:.6g}"
        )
    elif trial is not None and np.isnan(trial).any():
        causes.append(f"the next step made {format_variables(objective, np.isnan(trial))} NaN")
    if last_point is trial and np.isfinite(trial).all() and not objective.is_finite(trial):
        causes.append(f"at the next point tried, {describe_nonfinite(objective, trial)}")
    return causes


def describe_nonfinite(objective: Objective, x: Array) -> str:
    """Return a clause that says what is not finite at `x`, where `objective.is_finite` is false."""
    if not np.isfinite(x).all():
        return f"{format_variables(objective, ~np.isfinite(x))} is not finite"
    try:
        objective.problem.validate_index_bounds(x)
    except OutOfRangeError as error:
        return str(error)
    value, gradient = objective(x), objective.projected_gradient(x)
    if np.isfinite(value):
        subject = f"the derivative by {format_variables(objective, ~np.isfinite(gradient))}"
        clause = f"{subject} is not finite"
    else:
        clause = f"the value is {value}"
    if objective.problem.is_row_separable:
        row = _find_nonfinite_row(objective, x)
        return clause if row is None else f"{clause} in row {row} of the data"
    if isinstance(objective, FitObjective):
        indices = np.flatnonzero(~np.isfinite(objective.get_linearization(x).residuals))
        return f"{clause} in residual {indices[0]}" if indices.size else clause
    return clause


def get_variable_name(objective: Objective, index: int) -> str:
    """Return the name of component `index` of the flat point."""
    problem = objective.problem
    variable, span = next(item for item in problem.slices.items() if index < item[1].stop)
    values = {variable: problem.split_by_variable(problem.x0)[variable]}
    return flatten_names(values)[index - span.start]


def format_variables(objective: Objective, mask: Mask) -> str:
    """Return the names of the first few components in `mask`."""
    indices = np.flatnonzero(mask)
    names = [get_variable_name(objective, int(k)) for k in indices[:_MAX_NAMED_VARIABLES]]
    omitted_count = indices.size - len(names)
    return ", ".join(names) + (f" and {omitted_count} more" if omitted_count else "")


def _find_nonfinite_row(objective: Objective, x: Array) -> int | None:
    """Return the first row whose term is not finite, or None if only their sum overflows."""

    def is_finite(rows: IndexArray) -> bool:
        return objective.select_batch(rows).is_finite(x)

    row_count = objective.problem.row_count or 0
    for start in range(0, row_count, _BLOCK_ROW_COUNT):
        rows = np.arange(start, min(start + _BLOCK_ROW_COUNT, row_count))
        if is_finite(rows):
            continue
        while rows.size > 1:
            first_half, second_half = np.array_split(rows, 2)
            rows = second_half if is_finite(first_half) else first_half
        return None if is_finite(rows) else int(rows[0])
    return None
