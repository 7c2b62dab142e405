"""Validation and broadcasting of `sigma`, the standard deviations of a fit's residuals."""

import math
from typing import Any

import numpy as np

from symjac.containers.dask_frames import compute_together, find_shuffles
from symjac.data.dataset import convert_column
from symjac.errors import InputError
from symjac.frontend.signature import get_input_name
from symjac.optimize.problem import Problem
from symjac.optimize.validation import Array, copy_as_float64
from symjac.runtime.row_indexes import merge_indexes, validate_paired_shuffles


def build_sigma_table(value: Any, problem: Problem) -> Any:
    """Validate `value` and return it as a 2-D array that broadcasts to rows × outputs.

    If the problem is streamed, a table with several rows is not loaded into memory.
    """
    if not problem.streamed:
        compiled = problem.compiled
        shuffles = compiled.shuffles | find_shuffles({"sigma": value})
        value = compute_together({"sigma": value})["sigma"]
        merge_indexes({"sigma": value}, compiled.indexes)
        if shuffles:
            arrays = {get_input_name(symbol): array for symbol, array in compiled.values.items()}
            validate_paired_shuffles(arrays | {"sigma": convert_column(value, "sigma")}, shuffles)
    sigma, residual_count = convert_column(value, "sigma"), problem.output_count
    row_count = 1
    if problem.row_count and (residual_count == problem.row_count or problem.is_row_separable):
        row_count = problem.row_count
    if sigma.size == residual_count and (sigma.ndim == 1 or row_count in (1, *sigma.shape[:1])):
        table = sigma.reshape(row_count, residual_count // row_count)
    elif sigma.shape == (row_count,):
        table = sigma[:, None]
    else:
        table = sigma.reshape((1,) * (2 - sigma.ndim) + sigma.shape)
    if (
        table.ndim != 2
        or table.shape[0] not in (1, row_count)
        or table.shape[1] not in (1, residual_count // row_count)
    ):
        raise InputError(
            f"sigma has shape {sigma.shape} but there are {residual_count} residuals; give one "
            "standard deviation for all residuals, for each row of data, or for each residual"
        )
    if not problem.streamed or len(table) == 1:
        table = copy_as_float64("sigma", table)
    if residual_count:
        extremes = compute_together({"min": table.min(), "max": table.max()})
        if math.isnan(extremes["min"]):
            raise InputError("sigma has a missing value (NaN); it must be finite and above 0")
        if extremes["min"] <= 0 or extremes["max"] == math.inf:
            invalid = extremes["min" if extremes["min"] <= 0 else "max"]
            raise InputError(f"sigma must be finite and above 0, but it has the value {invalid:g}")
    return table


def flatten_sigma(table: Any, residual_count: int) -> Array:
    """Broadcast `table` to shape (residual_count,), one standard deviation for each residual."""
    row_count, output_count = table.shape
    shape = (
        (row_count, residual_count // row_count)
        if row_count > 1
        else (residual_count // max(output_count, 1), output_count)
    )
    return np.broadcast_to(np.asarray(table, np.float64), shape).ravel()
