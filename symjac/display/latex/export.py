"""Writes functions, derivations, step rules and fits to a LaTeX file."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from symjac.errors import InputError, InputTypeError
from symjac.function import Function
from symjac.optimize.result import Result
from symjac.optimize.rules.protocol import get_rule_name
from symjac.pickling import set_public_module
from symjac.runtime.compiled import Compiled
from symjac.transforms.definition import Derivative
lazy from symjac.display.explain.derivation import Derivation
lazy from symjac.display.latex.escaping import escape_text
lazy from symjac.display.latex.function import build_function_paragraphs
lazy from symjac.display.latex.line_breaking import DEFAULT_WIDTH, Line, Paragraph, format_math_mode
lazy from symjac.display.latex.step_rules import build_rule_paragraphs
lazy from symjac.display.latex.tables import format_result_tables
lazy from symjac.display.latex.text_metrics import estimate_size

_PREAMBLE = r"""\documentclass{article}
\usepackage{amsmath,amssymb}
\usepackage[a4paper,margin=2.5cm]{geometry}
\setlength{\parindent}{0pt}
\raggedright
\begin{document}
"""
_FRAGMENT_HEADER = "% Needs \\usepackage{amsmath,amssymb}.\n"
# The text width of that page is 455 points, which includes the equation number.
_STANDALONE_WIDTH = 420.0
# A longer display may break across pages.
_MAX_UNBROKEN_LINES = 6
# TeX holds an entire display in memory.
_MAX_DISPLAY_LINES = 100


@set_public_module
def export_latex(
    items: Any,
    path: str | os.PathLike[str],
    standalone: bool = True,
    *,
    width: float | None = None,
    row: bool = False,
) -> Path:
    """Write functions, derivations, step rules and results as labelled equations and tables.

    `items` is one of these, a list of them, or a dict of them by label. The label "loss" becomes
    `\\label{eq:loss}`, or `tab:loss` for a result, and heads its item in a standalone document.
    With `standalone=False` the file is a fragment to `\\input`. `width` is the maximum line width
    in points, and `row` writes gradients as rows. On failure, an existing file is left unchanged.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputTypeError(f"path must be a file name, not {type(path).__name__}")
    if width is None:
        width = _STANDALONE_WIDTH if standalone else DEFAULT_WIDTH
    labels: set[str] = set()
    parts = [
        _format_item(key, item, labels, width, row, standalone)
        for key, item in _normalize_items(items)
    ]
    if not parts:
        raise InputError("there is nothing to export; pass at least one item")
    body = "\n\n".join(parts) + "\n"
    _write_atomically(
        Path(path),
        _PREAMBLE + body + "\\end{document}\n" if standalone else _FRAGMENT_HEADER + body,
    )
    return Path(path)


def _normalize_items(items: Any) -> list[tuple[str | None, Any]]:
    """Return `items` as (label or None, item) pairs."""
    if isinstance(items, Mapping):
        return [(str(key), item) for key, item in items.items()]
    if isinstance(items, str | Derivation) or not isinstance(items, Iterable):
        items = [items]
    return [
        x if isinstance(x, tuple) and len(x) == 2 and isinstance(x[0], str) else (None, x)
        for x in items
    ]


def _format_item(
    key: str | None, item: Any, labels: set[str], width: float, row: bool, with_title: bool
) -> str:
    def get_default_label(f: Function) -> str:
        return f"{f.name}-{f.formula.kind}" if isinstance(f.formula, Derivative) else f.name

    title = key if key and ":" not in key else None
    item = item.function if isinstance(item, Compiled) else item
    if isinstance(item, Result):
        return format_result_tables(item, _reserve_label("tab", key or "fit", labels))
    if isinstance(item, Function):
        paragraphs, default_label = (
            build_function_paragraphs(item, width=width, row=row),
            get_default_label(item),
        )
    elif isinstance(item, Derivation):
        paragraphs, default_label = (
            item.build_paragraphs(width, row),
            f"{get_default_label(item.function)}-steps",
        )
    elif callable(getattr(item, "init", None)) and not isinstance(item, type):
        paragraphs, default_label = build_rule_paragraphs(item, width), get_rule_name(item)
        title = title or default_label
    else:
        raise InputTypeError(
            f"export_latex takes functions, derivations, step rules and results, not "
            f"{type(item).__name__}; wrap a SymPy expression as symjac.Function(expr, variables)"
        )
    heading = [rf"\subsection*{{{escape_text(title)}}}"] if with_title and title else []
    return "\n".join(
        [
            *heading,
            *_format_paragraphs(paragraphs, _reserve_label("eq", key or default_label, labels)),
        ]
    )


def _reserve_label(prefix: str, key: str, used_labels: set[str]) -> str:
    """Return a unique label derived from `key`, and add it to `used_labels`."""
    stem = re.sub(r"[^A-Za-z0-9:._-]+", "-", key).strip("-") or "item"
    stem = stem if ":" in stem else f"{prefix}:{stem}"
    label, suffix = stem, 1
    while label in used_labels:
        suffix += 1
        label = f"{stem}-{suffix}"
    used_labels.add(label)
    return label


def _format_paragraphs(paragraphs: list[Paragraph], label: str) -> Iterator[str]:
    for heading, lines, is_main in paragraphs:
        if heading:
            yield rf"\noindent {heading}" + (r"\nopagebreak" if lines else r"\par")
        for start in range(0, len(lines), _MAX_DISPLAY_LINES):
            yield _format_display(
                lines[start : start + _MAX_DISPLAY_LINES], label if is_main and not start else ""
            )


def _format_display(lines: list[Line], label: str) -> str:
    label_command, star = (rf"\label{{{label}}}", "") if label else ("", "*")
    if (
        len(lines) <= _MAX_UNBROKEN_LINES
        and sum(estimate_size(line.right).height for line in lines) < 350
    ):
        body = format_math_mode([Paragraph("", lines)])
        return f"\\begin{{equation{star}}}{label_command}\n{body}\n\\end{{equation{star}}}"
    notag = r" \notag" if label else ""
    rows = [f"{lines[0]} {label_command}", *(f"{line}{notag}" for line in lines[1:])]
    # alignat adds no space of its own between the columns.
    body = " \\\\\n".join(rows).replace(" && ", r" &\qquad& ")
    return (
        f"{{\\allowdisplaybreaks\n\\begin{{alignat{star}}}{{2}}\n{body}\n\\end{{alignat{star}}}}}%"
    )


def _write_atomically(path: Path, text: str) -> None:
    """Write `text` to a temporary file and rename it to `path`, so that no write is partial."""
    target = path.resolve()
    temporary_path = target.with_name(f".{target.name}.{os.urandom(4).hex()}.tmp")
    try:
        try:
            temporary_path.write_text(text, encoding="ascii")
            if target.exists():
                temporary_path.chmod(target.stat().st_mode & 0o7777)
            os.replace(temporary_path, target)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise WriteError(f"cannot write {path}: {error.strerror}; choose another path") from error


class WriteError(InputError, OSError):
    """A file could not be written."""
