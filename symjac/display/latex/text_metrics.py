"""Estimates the typeset size of a formula, in points at 10 pt, without running TeX.

Widths are those of Computer Modern, rounded up, so that the estimate is an upper bound.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from symjac.display.latex.escaping import ACCENTS, GREEK


class Size(NamedTuple):
    width: float
    height: float


_DISPLAY, _TEXT, _SCRIPT, _SCRIPTSCRIPT = range(4)
# Script fonts are wider than a scaled 10 pt font.
_SCALE = (1.0, 1.0, 0.83, 0.74)
_WIDTHS = {
    char: estimate_width
    for chars, estimate_width in [
        ("il.,;:'|![]", 3.5), ("t()j", 4.7), ("0123456789/*bcegopqrs", 5.1), ("adkuvxyzI", 5.8),
        ("fhn", 6.1), ("JLS", 6.9), ("wATZ", 7.5), ("+-=<>BCEFGOPQRUVY", 8.2), ("mDHKNX", 9.2),
    ]
    for char in chars
}  # fmt: skip
_WIDTHS |= {f"\\{name}": 6.9 if name.islower() else 9.1 for name in GREEK.values()}
_WIDTHS |= {r"\,": 1.7, r"\:": 2.3, r"\;": 2.8, "\\ ": 3.4, r"\quad": 10, r"\qquad": 20}
_WIDTHS |= {r"\sum": 14.5, r"\prod": 13, r"\ldots": 14, r"\cdots": 14, r"\cdot": 2.8, r"\top": 7.8}
_WIDTHS |= {r"\theta": 5, r"\partial": 5.9, r"\circ": 5, r"\displaystyle": 0, r"\bmod": 26}
_MAX_GLYPH_WIDTH = 11.0
_BINARY_OPERATORS = {
    "+",
    "-",
    "*",
    r"\cdot",
    r"\times",
    r"\circ",
    r"\odot",
    r"\otimes",
    r"\wedge",
    r"\vee",
}
_RELATIONS = {"=", "<", ">", ":", r"\leq", r"\geq", r"\neq", r"\approx", r"\leftarrow", r"\in"}
_NAMED_OPERATOR = re.compile(r"\\(arc)?(sin|cos|tan|cot|sec|csc)h?|\\(log|ln|exp|max|min|det|arg)")
_WIDE_FONTS = {r"\mathbf", r"\boldsymbol", r"\mathcal", r"\mathbb", r"\mathfrak"}
_UNARY_COMMANDS = {f"\\{name}" for name in [*ACCENTS.values(), "overline", "widehat", "widetilde"]}
_UNARY_COMMANDS |= {*_WIDE_FONTS, r"\mathrm", r"\mathit", r"\mathsf", r"\mathtt", r"\operatorname"}
_TOKEN = re.compile(r"\\(?:begin|end|text)\{[^{}]*\}|\\\\(?:\[\w+\])?|\\[A-Za-z]+|\\.|\S")
_TERMINATORS = ("}", "&", r"\right", r"\end{", "\\\\")


@lru_cache(maxsize=8192)
def estimate_size(tex: str, display: bool = True) -> Size:
    """Return the size of `tex` in display style or, if not `display`, as a matrix cell."""
    return _measure_sequence(_TOKEN.findall(tex)[::-1], _DISPLAY if display else _TEXT)


def estimate_width(tex: str) -> float:
    return estimate_size(tex).width


def _is_terminator(token: str) -> bool:
    return token.startswith(_TERMINATORS) and token != r"\rightarrow"


def _measure_sequence(tokens: list[str], style: int) -> Size:
    total_width = height = 0.0
    while tokens and not _is_terminator(tokens[-1]):
        if tokens[-1] == r"\displaystyle":
            style = _DISPLAY
        has_limits = style == _DISPLAY and tokens[-1] in (r"\sum", r"\prod")
        atom_width, atom_height = Size(0, 0) if tokens[-1] in "_^" else _measure_atom(tokens, style)
        scripts = []
        while tokens and tokens[-1] in "_^":
            tokens.pop()
            scripts.append(_measure_atom(tokens, _SCRIPTSCRIPT if style >= _SCRIPT else _SCRIPT))
        script_width = max((script.width + 0.5 for script in scripts), default=0.0)
        total_width += (
            max(atom_width, script_width + 3.4) if has_limits else atom_width + script_width
        )
        height = max(
            height, atom_height + sum(s.height * (1.3 if has_limits else 0.4) for s in scripts)
        )
    return Size(total_width, height)


def _measure_atom(tokens: list[str], style: int) -> Size:
    token, scale = tokens.pop(), _SCALE[style]
    thin_space = 1.7 if style < _SCRIPT else 0.0
    if token == "{":
        inner = _measure_sequence(tokens, style)
        tokens.pop()
        return inner
    if token == r"\frac":
        numerator, denominator = (
            _measure_atom(tokens, min(style + 1, _SCRIPTSCRIPT)) for _ in range(2)
        )
        return Size(
            max(numerator.width, denominator.width) + 2.4,
            numerator.height + denominator.height + 4 * scale,
        )
    if token == r"\left":
        tokens.pop()
        inner = _measure_sequence(tokens, style)
        del tokens[-2:]
        delimiter_width = min(9.0, 2.2 + 0.24 * inner.height)
        return Size(
            inner.width + 2 * (max(delimiter_width, 5 * scale) + thin_space), inner.height + 1
        )
    if token == r"\sqrt":
        degree_width = 0.0
        while tokens[-1] != "{":
            degree_width += _measure_atom(tokens, _SCRIPTSCRIPT).width
        inner = _measure_atom(tokens, style)
        return Size(degree_width + inner.width + 10.6, inner.height + 3)
    if token in _UNARY_COMMANDS:
        inner = _measure_atom(tokens, style)
        spacing = 2 * thin_space if token == r"\operatorname" else 0.6
        return Size(inner.width * (1.2 if token in _WIDE_FONTS else 1) + spacing, inner.height + 1)
    if token.startswith(r"\begin{"):
        return _measure_environment(tokens, token[7:-1])
    if token.startswith(r"\text{") or _NAMED_OPERATOR.fullmatch(token):
        letters = token[6:-1] if token.endswith("}") else token[1:]
        text_width = sum(
            3.4 if char == " " else _WIDTHS.get(char, _MAX_GLYPH_WIDTH) for char in letters
        )
        return Size(text_width * scale + 2 * thin_space, 9 * scale)
    if token in _BINARY_OPERATORS:
        space = 2.7
    elif token in _RELATIONS:
        space = 3.4
    elif token in ",;":
        space = 1.0
    else:
        space = 0.0
    glyph_height = 16 if token in (r"\sum", r"\prod") else 9
    return Size(
        _WIDTHS.get(token, _MAX_GLYPH_WIDTH) * scale + space * thin_space, glyph_height * scale
    )


def _measure_environment(tokens: list[str], environment: str) -> Size:
    if environment == "array":
        _measure_atom(tokens, _TEXT)
    rows: list[list[Size]] = [[]]
    while True:
        rows[-1].append(_measure_sequence(tokens, _TEXT))
        token = tokens.pop()
        if token.startswith(r"\end"):
            break
        if token != "&":
            rows.append([])
    column_count = max(map(len, rows))
    total_width = sum(
        max(row[k].width for row in rows if k < len(row)) + 10 for k in range(column_count)
    )
    total_height = sum(max(12, *(cell.height + 4 for cell in row)) for row in rows)
    return Size(total_width + {"bmatrix": 7, "cases": 4}.get(environment, 0), total_height)
