"""Results and fits as tables, in LaTeX and in HTML."""

import html
import math
from collections.abc import Sequence

import numpy as np

from symjac.display.latex.escaping import escape_text
from symjac.display.latex.printer import ExpressionPrinter
from symjac.display.latex.symbol_names import NameTable
from symjac.display.latex.text_metrics import estimate_width
from symjac.optimize.fitting.fit import Fit
from symjac.optimize.result import MAX_DISPLAYED_VARIABLES, Result

_ROWS_PER_PAGE = 32
_MAX_NAME_WIDTH = 130
# With more variables, displaying a fit in a notebook would block on a large factorisation.
_MAX_NOTEBOOK_STDERR_VARIABLES = 500


def _format_number(value: float, digits: int, leading_exponent: int | None = None) -> str:
    """Format `value` to `digits` significant digits, counted from `leading_exponent` if given."""
    if not math.isfinite(value):
        return r"\text{--}"
    exponent = _get_decimal_exponent(value) if leading_exponent is None else leading_exponent
    if -4 <= exponent < min(6, digits + 2):
        return f"{value:.{max(digits - 1 - exponent, 0)}f}"
    return rf"{value / 10.0**exponent:.{digits - 1}f} \times 10^{{{exponent}}}"


def _get_decimal_exponent(value: float) -> int:
    return max(int(f"{value:.12e}".partition("e")[2]), -307)


def _format_with_error(value: float, error: float) -> list[str]:
    """Format `error` to three significant digits, and `value` to the same decimal position."""
    if not (0 < error < math.inf and math.isfinite(value)):
        return [_format_number(value, 6), _format_number(error, 3)]
    leading_exponent = (
        max(_get_decimal_exponent(value), _get_decimal_exponent(error))
        if value
        else _get_decimal_exponent(error)
    )
    return [
        _format_number(
            value, min(leading_exponent - _get_decimal_exponent(error) + 3, 15), leading_exponent
        ),
        _format_number(error, 3),
    ]


def _build_table(result: Result) -> tuple[list[str], list[list[str]]]:
    """Return the column headers, and a row of math-mode cells for each component."""
    printer = ExpressionPrinter(NameTable(result.values))
    names, values = map(printer.to_latex, result.symbols), np.ravel(result.x).tolist()
    if not isinstance(result, Fit):
        return ["variable", "value"], [
            [x, _format_number(v, 10)] for x, v in zip(names, values, strict=True)
        ]
    columns = zip(names, values, np.ravel(result.stderr).tolist(), result.flags, strict=True)
    rows = [
        [x, *_format_with_error(v, error), rf"\text{{{flag}}}"] for x, v, error, flag in columns
    ]
    headers = ["parameter", "estimate", "std. error"]
    if any(result.flags):
        headers.append("")
    return headers, [row[: len(headers)] for row in rows]


def _format_violation(result: Result) -> str:
    if not result.multipliers:
        return ""
    return f" Largest constraint violation {result.constraint_violation:.3g}."


def _format_caption(result: Result) -> str:
    outcome = f"{result.rule}: {result.status} after {result.nit} steps"
    if not isinstance(result, Fit):
        return f"{outcome}, with objective {result.fun:.10g}.{_format_violation(result)}"
    warning = "" if result.success else " The fit has not converged, so its errors are unreliable."
    return (
        f"{outcome}. Residual sum of squares {result.rss:.6g}, with {result.dof} degrees of "
        f"freedom. {result.scaling}{_format_violation(result)}{warning}"
    )


def format_result_latex(result: Result) -> str:
    """Return the table of `result` as one math-mode array."""
    headers, rows = _build_table(result)
    header_row = " & ".join(rf"\text{{{header}}}" for header in headers)
    body = " \\\\\n".join(" & ".join(row) for row in rows)
    alignment = "lrrl"[: len(headers)]
    return f"\\begin{{array}}{{{alignment}}}\n{header_row} \\\\ \\hline\n{body}\n\\end{{array}}"


def format_result_tables(result: Result, label: str) -> str:
    """Return table floats of at most one page each. The first has the caption and `label`."""
    headers, rows = _build_table(result)
    font_size = (
        r"\scriptsize" if max(estimate_width(row[0]) for row in rows) > _MAX_NAME_WIDTH else ""
    )
    lines = []
    for start in range(0, len(rows), _ROWS_PER_PAGE):
        lines += [r"\begin{table}[!htbp]", r"\centering" + font_size]
        if start == 0:
            caption = escape_text(_format_caption(result))
            lines += [rf"\caption{{\raggedright {caption}}}\label{{{label}}}", r"\smallskip"]
        lines += [rf"\begin{{tabular}}{{{'lrrl'[: len(headers)]}}}", r"\hline"]
        lines += [" & ".join(headers) + r" \\", r"\hline\noalign{\smallskip}"]
        for row in rows[start : start + _ROWS_PER_PAGE]:
            lines.append(" & ".join(f"${cell}$" for cell in row) + r" \\")
        lines += [r"\hline", r"\end{tabular}", r"\end{table}"]
        if len(rows) > _ROWS_PER_PAGE:  # LaTeX can defer only a few floats.
            lines.append(r"\clearpage")
    return "\n".join(lines)


def format_result_html(result: Result) -> str:
    def format_row(cells: Sequence[str], tag: str = "td") -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

    headers = ["variable", "value"]
    values = np.ravel(result.x)
    columns = [
        result.names[:MAX_DISPLAYED_VARIABLES],
        [f"{x:.10g}" for x in values[:MAX_DISPLAYED_VARIABLES]],
    ]
    caption = f"{result.status}: {result.message} Objective {result.fun:.12g}, {result.nit} steps."
    caption += _format_violation(result)
    is_small = values.size <= _MAX_NOTEBOOK_STDERR_VARIABLES
    if isinstance(result, Fit) and is_small and result.form != "products":
        errors = [f"{x:.4g}" if x < math.inf else "–" for x in np.ravel(result.stderr)]
        headers, caption = ["parameter", "estimate", "std. error", ""], _format_caption(result)
        columns += [errors, result.flags]
    rows = [format_row(headers, "th"), *map(format_row, zip(*columns, strict=False))]
    if values.size > MAX_DISPLAYED_VARIABLES:
        rows.append(format_row([f"… {values.size - MAX_DISPLAYED_VARIABLES} more"]))
    return f"<div><p>{html.escape(caption)}</p><table>{''.join(rows)}</table></div>"
