"""The plot of a fit: data, fitted curve, confidence band and residuals."""

import math
from typing import Any

import mpmath
import numpy as np
import sympy as sp

from symjac.display.plots.optimization import format_axis_label, get_or_create_axes
from symjac.errors import InputError, InputTypeError, import_extra
from symjac.optimize.fitting.fit import Fit
from symjac.pickling import set_public_module

_CURVE_POINTS = 300
_MAX_NEWTON_ITERATIONS = 30


@set_public_module
def plot_fit(fit: Fit, x: Any = None, y: Any = None, *, ax: Any = None, level: float = 0.95) -> Any:
    """Draw the data and the fitted curve with its confidence band, above a panel of residuals.

    `x` and `y` name columns of the fit's data. The curve is the `y` that makes the residual zero,
    so `model - y`, `y - model` and `model - log(y)` all work. With several predictors, the fitted
    values are drawn at the rows of the data, against `x` or the row number.
    """
    if not isinstance(fit, Fit):
        raise InputTypeError(f"plot_fit takes a result of least_squares, not {type(fit).__name__}")
    if not (isinstance(level, float) and 0 < level < 1):
        raise InputError(f"level must be between 0 and 1, as 0.95 is; not {level!r}")
    columns = {symbol: np.asarray(column, float) for symbol, column in fit.data.items()}
    per_row_columns = [key for key, column in columns.items() if column.size == fit.residuals.size]
    if not per_row_columns or len(columns[per_row_columns[0]]) != fit.residuals.size:
        raise InputError(
            "plot_fit needs one residual for each row of data; pass data={x: xs, y: ys} to the fit"
        )
    response = (
        _infer_response_column(fit, columns, per_row_columns)
        if y is None
        else _find_column(y, per_row_columns)
    )
    predictors = [key for key in columns if key != response]
    is_curve = len(predictors) == 1 and predictors[0] in per_row_columns
    predictor = (
        _find_column(x, per_row_columns) if x is not None else predictors[0] if is_curve else None
    )
    if predictor == response:
        raise InputError(f"x and y are both {response}; name two different columns")
    observed = columns[response].ravel()
    x_values = np.arange(len(observed)) if predictor is None else columns[predictor].ravel()
    t_quantile = _compute_t_quantile(level, math.inf if fit.absolute_sigma else fit.dof)
    fitted, errors, derivative = _predict_response(fit, columns, response)

    ax = get_or_create_axes(ax, "plot_fit")
    error_bars = None if fit.sigma is None else fit.sigma / np.abs(derivative)
    ax.errorbar(
        x_values,
        observed,
        error_bars,
        fmt="o",
        color="0.25",
        markersize=3.5,
        elinewidth=0.7,
        label="data",
    )
    band_label = f"{100 * level:g}% confidence"
    if is_curve:
        has_fixed_length = any(sp.S(n).is_Integer for n in getattr(response, "shape", None) or ())
        grid = np.linspace(
            x_values.min(), x_values.max(), len(x_values) if has_fixed_length else _CURVE_POINTS
        )
        order = np.argsort(x_values)
        initial_guess = np.interp(grid, x_values[order], fitted[order])
        curve, curve_errors, _ = _predict_response(
            fit, {predictor: grid, response: initial_guess}, response
        )
        (line,) = ax.plot(grid, curve, label="fit", zorder=3)
        if np.isfinite(curve_errors).any():
            edges = curve - t_quantile * curve_errors, curve + t_quantile * curve_errors
            ax.fill_between(
                grid, *edges, color=line.get_color(), alpha=0.25, linewidth=0, label=band_label
            )
    else:
        error_bars = np.where(np.isfinite(errors), t_quantile * errors, np.nan)
        ax.errorbar(x_values, fitted, error_bars, fmt="_", label=f"fit, {band_label}")
    ax.set_ylabel(format_axis_label(response))
    ax.tick_params(labelbottom=False)
    ax.legend()

    divider = import_extra("mpl_toolkits.axes_grid1", "plot", "plot_fit").make_axes_locatable(ax)
    residual_ax = divider.append_axes("bottom", "30%", pad=0.1, sharex=ax)
    residual_ax.axhline(0, color="0.6", linewidth=0.8)
    # Plot data minus fit, regardless of the sign convention of the residual.
    residual_ax.plot(x_values, np.sign(derivative) * fit.residuals, "o", color="0.25", markersize=3)
    residual_ax.set_xlabel("row" if predictor is None else format_axis_label(predictor))
    residual_ax.set_ylabel("residual" if fit.sigma is None else r"residual / $\sigma$")
    return ax


def _find_column(key: Any, columns: list[Any]) -> Any:
    for column in columns:
        if isinstance(key, str | sp.Basic) and str(key) == str(column):
            return column
    names = ", ".join(map(str, columns))
    raise InputError(f"x and y must each be a symbol or the name of a column of the data ({names})")


def _differentiate_residuals(fit: Fit, columns: dict[Any, Any], key: Any) -> tuple[Any, Any]:
    """Return the residuals and their row-wise central difference with respect to column `key`."""

    def evaluate_residuals(shift: Any) -> Any:
        return np.ravel(fit.model.bind({**columns, key: columns[key] + shift})(fit.values))

    column = np.abs(columns[key])
    h = 1e-6 * np.maximum(column, 1e-3 * column.max() or 1.0)
    return evaluate_residuals(0.0), (evaluate_residuals(h) - evaluate_residuals(-h)) / (
        2 * h.ravel()
    )


def _infer_response_column(fit: Fit, columns: dict[Any, Any], candidates: list[Any]) -> Any:
    """Return the column that the residual subtracts; otherwise the one named y, or the last."""

    def score_column(key: Any) -> tuple[bool, bool]:
        with np.errstate(all="ignore"):
            is_subtracted = np.allclose(
                np.abs(_differentiate_residuals(fit, columns, key)[1]), 1, rtol=1e-4
            )
        return str(key).lower() == "y" or is_subtracted, str(key).lower().startswith("y")

    return max(reversed(candidates), key=score_column)


def _predict_response(fit: Fit, columns: dict[Any, Any], response: Any) -> tuple[Any, Any, Any]:
    """Solve for the `response` values with zero residual, by Newton's method.

    Return those values, their standard errors, and the derivative of the residuals with respect to
    them.
    """
    columns = dict(columns)
    with np.errstate(all="ignore"):
        for _ in range(_MAX_NEWTON_ITERATIONS):
            residuals, derivative = _differentiate_residuals(fit, columns, response)
            current = columns[response]
            newton_step = (residuals / derivative).reshape(current.shape)
            # Newton's step may leave the domain of a logarithm.
            trial_residuals = _differentiate_residuals(
                fit, {**columns, response: current - newton_step}, response
            )[0]
            columns[response] = np.where(
                np.isfinite(trial_residuals).reshape(current.shape),
                current - newton_step,
                current / 2,
            )
            if not (np.abs(newton_step) > 1e-10 * np.abs(current).max()).any():
                break
        jacobian = fit.model.bind(columns).jacobian(fit.values).reshape(len(derivative), -1)
        return (
            columns[response].ravel(),
            fit.compute_standard_errors(jacobian) / np.abs(derivative),
            derivative,
        )


def _compute_t_quantile(level: float, dof: float) -> float:
    """Return the two-sided quantile of Student's t distribution at `level`, by bisection."""
    if dof <= 0:
        return math.nan
    if dof > 1e4:
        return math.sqrt(2) * float(mpmath.erfinv(level))
    low, high = 0.0, 1e8
    while high - low > 1e-9 * high:
        t = min((low + high) / 2, 2 * low + 1)
        coverage = mpmath.betainc(0.5, dof / 2, 0, t * t / (dof + t * t), regularized=True)
        low, high = (t, high) if coverage < level else (low, t)
    return high
