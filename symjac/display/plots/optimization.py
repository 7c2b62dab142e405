"""Plots of optimisation paths and of convergence. Each takes `ax` and returns it."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from symjac.errors import InputError, InputTypeError, import_extra
from symjac.function import Function
from symjac.lowering.method import Method
from symjac.optimize.fitting.fit import Fit
from symjac.optimize.fitting.robust_loss import Loss
from symjac.optimize.history import History
from symjac.optimize.problem import Problem
from symjac.optimize.result import Result
from symjac.optimize.validation import copy_as_float64, validate_number
from symjac.pickling import set_public_module
from symjac.runtime.compiled import Compiled
from symjac.validation import validate_count
lazy from symjac.display.latex.printer import ExpressionPrinter
lazy from symjac.display.latex.symbol_names import NameTable

_GRID_SIZE, _COARSE_GRID_SIZE = 300, 100
_MAX_MARKERS = 200
# A diverging run is shown up to this multiple of the largest decrease above its initial value.
_DIVERGENCE_FACTOR = 10


def get_or_create_axes(ax: Any, caller_name: str) -> Any:
    if ax is None:
        return import_extra("matplotlib.pyplot", "plot", caller_name).subplots()[1]
    if not hasattr(ax, "plot"):
        raise InputTypeError(f"ax must be one matplotlib Axes, not {type(ax).__name__}")
    return ax


def format_axis_label(symbol: Any) -> str:
    """Return `symbol` as matplotlib mathtext if that parses, otherwise as plain text."""
    tex = f"${ExpressionPrinter(NameTable()).to_latex(symbol)}$"
    try:
        import_extra("matplotlib.mathtext", "plot", "plotting").MathTextParser("path").parse(tex)
    except ValueError:
        return _escape_mathtext(str(symbol))
    return tex


def _escape_mathtext(text: str) -> str:
    return text.replace("$", r"\$")


def _collect_runs(results: Sequence[Any]) -> list[tuple[str, Result, History]]:
    """Return (label, result, history) for results, lists of them and dicts of them by label."""
    labelled: list[tuple[Any, Any]] = []
    for item in results:
        if isinstance(item, Mapping):
            labelled += item.items()
        else:
            labelled += [(None, x) for x in (item if isinstance(item, list | tuple) else [item])]
    if not labelled:
        raise InputError("there is nothing to plot; pass at least one result")
    runs, label_counts = [], Counter[str]()
    for label, result in labelled:
        if not isinstance(result, Result):
            raise InputTypeError(f"expected a result of minimize, not {type(result).__name__}")
        if result.history is None:
            raise InputError(f"the run of {result.rule} kept no path; pass history=True to it")
        name = _escape_mathtext(result.rule) if label is None else str(label)
        label_counts[name] += 1
        if label_counts[name] > 1:
            name += f" ({label_counts[name]})"
        # matplotlib leaves a label that starts with an underscore out of the legend.
        if name.startswith("_"):
            name = f" {name}"
        runs.append((name, result, result.history))
    return runs


def _get_visible_masks(runs: list[tuple[str, Result, History]]) -> list[Any]:
    """Return a mask of iterates for each run, without diverged ones that would set the scale."""
    max_decrease = max(np.nanmax(h.fun[0] - h.fun) for _, _, h in runs)
    # No run decreases, so show the first steps of the divergence.
    if not max_decrease:
        return [np.arange(len(h.fun)) < 4 for _, _, h in runs]
    return [h.fun <= h.fun[0] + _DIVERGENCE_FACTOR * max_decrease for _, _, h in runs]


@set_public_module
def plot_paths(
    f: Function | Compiled,
    *results: Any,
    ax: Any = None,
    data: Any = None,
    variables: Sequence[Any] | None = None,
    xlim: tuple[float, float] | None = None,
    ylim: tuple[float, float] | None = None,
    levels: int | Sequence[float] = 16,
) -> Any:
    """Draw runs made with `history=True` on the contours of `f`; a cross is a rejected step.

    `results` are results, lists of them, or dicts of them by label. `data` is that of the runs.
    With one variable, the paths lie on the curve of `f`. With more than two, `variables` picks a
    pair, and the others stay where the best run ended. A fit is drawn on its own loss.
    """
    if not isinstance(f, Function | Compiled):
        raise InputTypeError(f"plot_paths takes the Function first, not {type(f).__name__}")
    runs = _collect_runs(results)
    best = min((result for _, result, _ in runs), key=lambda r: np.nan_to_num(r.fun, nan=np.inf))
    if any(result.names != best.names for _, result, _ in runs):
        raise InputError("the runs have different variables; plot runs of one function together")
    plotted_indices = _get_plotted_indices(best, variables)
    evaluate_objective, grid_size = _build_objective_slice(f, best, data, plotted_indices)
    ax = get_or_create_axes(ax, "plot_paths")

    def to_plot_coordinates(points: Any) -> Any:
        points = points.reshape(len(points), len(best.names))[:, plotted_indices]
        return (
            points
            if len(plotted_indices) == 2
            else np.column_stack([points, evaluate_objective(points)])
        )

    visible_points = [
        h.x[mask] for (_, _, h), mask in zip(runs, _get_visible_masks(runs), strict=True)
    ]
    low, high = _compute_bounding_box(
        to_plot_coordinates(np.concatenate(visible_points)),
        to_plot_coordinates(_get_rejected_points(runs)),
    )
    xlim = (low[0], high[0]) if xlim is None else _validate_axis_limits("xlim", xlim)
    ylim = (low[1], high[1]) if ylim is None else _validate_axis_limits("ylim", ylim)
    xs, ys = np.linspace(*xlim, grid_size), np.linspace(*ylim, grid_size)
    if len(plotted_indices) == 1:
        ax.plot(xs, evaluate_objective(xs[:, None]), color="0.6", linewidth=1)
    else:
        grid = np.stack(np.meshgrid(xs, ys), axis=-1)
        _draw_contours(
            ax,
            xs,
            ys,
            evaluate_objective(grid.reshape(-1, 2)).reshape(grid_size, grid_size),
            levels,
        )
    for label, _, history in runs:
        path, trials = to_plot_coordinates(history.x), to_plot_coordinates(history.trial)
        # matplotlib misplaces line segments between points far outside the axis limits.
        path[(np.abs(path - low) / 1e6 > high - low).any(axis=1)] = np.nan
        _draw_path(ax, label, path, trials, history.accepted)
    if not all(history.accepted.all() for _, _, history in runs):
        ax.plot([], [], "x", color="0.3", label="rejected step")
    labels = [format_axis_label(best.symbols[k]) for k in plotted_indices] + ["objective"]
    ax.set(xlim=xlim, ylim=ylim, xlabel=labels[0], ylabel=labels[1])
    ax.legend()
    return ax


def _validate_axis_limits(name: str, value: Any) -> tuple[float, float]:
    limits = copy_as_float64(name, value)
    if limits.shape != (2,) or not np.isfinite(limits).all() or limits[0] == limits[1]:
        raise InputError(f"{name} must be two different finite numbers, not {value!r}")
    return limits[0], limits[1]


def _get_plotted_indices(result: Result, variables: Sequence[Any] | None) -> list[int]:
    """Return the flat indices of the one or two `variables` to plot."""
    if variables is None:
        return list(range(min(2, len(result.names))))
    index_by_key: dict[Any, int] = {}
    for keys in (range(len(result.names)), result.names, result.symbols):
        index_by_key |= {key: k for k, key in enumerate(keys)}
    requested = (
        variables if np.iterable(variables) and not isinstance(variables, str) else [variables]
    )
    indices = [index_by_key.get(variable, -1) for variable in requested]
    if -1 in indices or not 0 < len(set(indices)) == len(indices) < 3:
        names = ", ".join(result.names[:12])
        raise InputError(f"variables must be one or two of the run's variables ({names})")
    return indices


def _build_objective_slice(
    f: Function | Compiled, result: Result, data: Any, plotted_indices: list[int]
) -> tuple[Callable[[Any], Any], int]:
    """Return a function that evaluates the objective on a slice, and the grid size to use.

    The function maps an array of shape (N, len(plotted_indices)) to shape (N,).
    """
    compiled = f.compile() if isinstance(f, Function) else f
    if [str(variable) for variable in compiled.function.variables] != [*map(str, result.values)]:
        raise InputError(f"the runs are not of {compiled.function.name}: their variables differ")
    fit = result if isinstance(result, Fit) else None
    data = (fit.data or None) if fit and data is None else data
    problem = Problem(compiled, result.values, data, is_least_squares=fit is not None)
    kernel = problem.get_kernel(Method.VALUE)

    def evaluate_point(point: Any) -> Any:
        if fit is None:
            return kernel(point)
        residuals = np.ravel(kernel(point)) / (1.0 if fit.sigma is None else fit.sigma)
        return Loss(fit.loss, fit.f_scale)(residuals).value

    def evaluate_rows(rows: Any) -> Any:
        points = np.tile(problem.x0, (len(rows), 1))
        points[:, plotted_indices] = rows
        with np.errstate(all="ignore"):
            return np.array([evaluate_point(point) for point in points], dtype=float).reshape(
                len(rows)
            )

    input_size = sum(map(np.size, (problem.x0, *problem.arguments)))
    return evaluate_rows, _GRID_SIZE if input_size < 30 else _COARSE_GRID_SIZE


def _get_rejected_points(runs: list[tuple[str, Result, History]]) -> Any:
    return np.concatenate([history.trial[~history.accepted] for _, _, history in runs])


def _compute_bounding_box(points: Any, rejected: Any) -> tuple[Any, Any]:
    """Return the (low, high) corners of a box around `points` and nearby `rejected` points."""
    points = points[np.isfinite(points).all(axis=1)]
    low, high = points.min(axis=0), points.max(axis=0)
    extent = np.where(high > low, high - low, (high - low).max() or max(1, *np.abs(high)))
    nearby = rejected[((rejected > low - extent) & (rejected < high + extent)).all(axis=1)]
    points = np.concatenate([points, nearby])
    return points.min(axis=0) - 0.18 * extent, points.max(axis=0) + 0.18 * extent


def _draw_contours(ax: Any, xs: Any, ys: Any, values: Any, levels: int | Sequence[float]) -> None:
    finite = values[np.isfinite(values)]
    if not finite.size or finite.min() == finite.max():
        return
    if np.iterable(levels):
        levels = list(np.unique(copy_as_float64("levels", levels)))
    else:
        quantiles = np.linspace(0.05, 0.98, validate_count("levels", levels, 1)) ** 2
        # Space levels by enclosed area: evenly spaced values would all miss a narrow valley.
        levels = list(np.unique(np.quantile(finite, quantiles)))
    shades = [str(shade) for shade in np.linspace(0.55, 0.85, len(levels))]
    ax.contour(
        xs,
        ys,
        np.ma.masked_invalid(values),
        levels,
        colors=shades,
        linewidths=0.7,
        linestyles="solid",
    )


def _draw_path(ax: Any, label: str, path: Any, trials: Any, accepted: Any) -> None:
    marker = "o" if len(path) <= _MAX_MARKERS else None
    (line,) = ax.plot(*path.T, marker=marker, markersize=3, linewidth=1.2, label=label)
    color = line.get_color()
    ax.plot(*path[0], "o", color=color, markerfacecolor="white", zorder=3)
    ax.plot(*path[-1], "*", color=color, markersize=11, markeredgecolor="0.2", zorder=3)
    if not accepted.all():
        rejected_segments = np.stack([path, trials, np.full_like(path, np.nan)], axis=1)[~accepted]
        ax.plot(*rejected_segments.reshape(-1, 2).T, ":", color=color, linewidth=0.8)
        ax.plot(*trials[~accepted].T, "x", color=color)


@set_public_module
def plot_convergence(*results: Any, ax: Any = None, minimum: float | None = None) -> Any:
    """Draw f - `minimum` against the step number, for runs made with `history=True`.

    `minimum` is by default the lowest value, if a run converged to it. Otherwise f itself is drawn.
    """
    runs = _collect_runs(results)
    if minimum is None:
        lowest = min(np.nanmin(history.fun) for _, _, history in runs)
        converged_values = [result.fun for _, result, _ in runs if result.success]
        minimum = lowest if converged_values and np.isclose(min(converged_values), lowest) else None
    else:
        minimum = validate_number("minimum", minimum)
    gaps = [history.fun - (minimum or 0.0) for _, _, history in runs]
    # Clip a diverged run well above the other runs, before it overflows.
    max_gap = _DIVERGENCE_FACTOR**3 * max(
        np.abs(gap[:1] if result.status == "diverged" else gap).max()
        for (_, result, _), gap in zip(runs, gaps, strict=True)
    )
    ax = get_or_create_axes(ax, "plot_convergence")
    for (label, _, history), gap in zip(runs, gaps, strict=True):
        gap = np.where(np.abs(gap) > max_gap, np.nan, gap) if max_gap else gap
        # A gap below the rounding error of f is not significant.
        if minimum is not None:
            positive = gap[gap > 0]
            min_gap = np.spacing(abs(minimum)) if minimum else positive.min(initial=1e-16)
            gap = np.maximum(gap, min_gap)
        marker = "." if len(gap) <= 50 else None
        (line,) = ax.plot(history.nit, gap, marker=marker, label=label)
        if not history.accepted.all():
            rejected = ~history.accepted
            ax.plot(history.nit[rejected], gap[rejected], "x", color=line.get_color(), markersize=4)
    if minimum is not None or all((gap > 0).all() for gap in gaps):
        ax.set_yscale("log")
    ax.set(xlabel="step", ylabel="$f$" if minimum is None else r"$f - f_{\min}$")
    ax.xaxis.get_major_locator().set_params(integer=True)
    ax.legend()
    return ax
