"""Combinators for strings of LaTeX."""

import re
from collections.abc import Sequence

from symjac.display.latex.text_metrics import estimate_size


def add_parentheses(tex: str) -> str:
    return rf"\left({tex}\right)"


def format_matrix(rows: Sequence[Sequence[str]]) -> str:
    is_tall = any(estimate_size(cell, False).height > 16 for row in rows for cell in row)
    body = (r" \\[4pt] " if is_tall else r" \\ ").join(" & ".join(row) for row in rows)
    # bmatrix supports at most 10 columns.
    if len(rows[0]) <= 10:
        return rf"\begin{{bmatrix}} {body} \end{{bmatrix}}"
    return rf"\left[\begin{{array}}{{{'c' * len(rows[0])}}} {body} \end{{array}}\right]"


def prefix_signs(terms: Sequence[tuple[bool, str]]) -> list[str]:
    """Return each (is_negative, tex) term prefixed by its sign, omitting a leading plus."""
    signed_terms = []
    for k, (is_negative, tex) in enumerate(terms):
        if is_negative:
            signed_terms.append(f"- {tex}")
        else:
            signed_terms.append(f"+ {tex}" if k > 0 else tex)
    return signed_terms


def add_superscript(base: str, exponent: str) -> str:
    """Return `base` raised to `exponent`, parenthesising a base that has a superscript."""
    depth, has_superscript = 0, False
    for token in re.findall(r"\\left|\\right|\\.|[{}^]", base):
        if token in ("{", r"\left"):
            depth += 1
        elif token in ("}", r"\right"):
            depth -= 1
        elif token == "^" and depth == 0:
            has_superscript = True
    return f"{add_parentheses(base) if has_superscript else base}^{{{exponent}}}"


def format_product(factors: Sequence[str]) -> str:
    """Juxtapose `factors`, with a dot before a number and a thin space around a word."""
    tex = ""
    for previous, factor in zip(["", *factors], factors, strict=False):
        if previous and re.match(r"\d|\\frac\{\d", factor):
            tex += r" \cdot "
        elif previous:
            is_word = factor.startswith(r"\mathrm") or previous.startswith(r"\mathrm")
            tex += r" \, " if is_word or factor.startswith(r"\frac") else " "
        tex += factor
    return tex
