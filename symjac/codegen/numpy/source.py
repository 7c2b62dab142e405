"""What the scalar and array emitters share: literals, function names and compilation."""

import linecache
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import sympy as sp

from symjac.errors import UnsupportedError
from symjac.ir.node import Node
from symjac.ir.op import Op
from symjac.ir.ops import EQUAL, LESS, LESS_EQUAL
from symjac.lowering.constants import evaluate_constant

COMPARISONS = {LESS: "<", LESS_EQUAL: "<=", EQUAL: "=="}
# Each statement is `target = value`. A value may continue on further, indented lines.
type Statement = tuple[str, str]


def emit_literal(node: Node) -> str:
    """Return the constant `node` as a Python atom. The namespace defines `inf` and `nan`."""
    text = repr(evaluate_constant(node))
    return f"({text})" if text[0] == "-" else text


class FunctionNames:
    """Assigns identifiers to called operations. User-chosen names are never emitted."""

    def __init__(self, user_defined: Sequence[Op]) -> None:
        self._user_defined = set(user_defined)
        self.names: dict[Op, str] = {}

    def get_name(self, op: Op) -> str:
        if op not in self.names:
            if op.array_impl is None:
                raise UnsupportedError(f"{op.name} has no numeric form")
            name = op.array_impl.__name__ if isinstance(op.array_impl, np.ufunc) else op.name
            is_usable = op not in self._user_defined and name not in self.names.values()
            self.names[op] = name if is_usable else f"function{len(self.names)}"
        return self.names[op]


@cache
def _get_argument_symbol(index: int) -> Any:
    return sp.Symbol(f"a{index}")


def _print_verbatim(code: str) -> str:
    return code


def compile_statements(
    argument_count: int, statements: list[Statement], result: str, namespace: dict[str, Any]
) -> Callable[..., Any]:
    """Return the function of a0, a1, ... that runs `statements` and returns `result`.

    The statements are already scheduled and printed, so lambdify's `cse` hook passes them through.
    """
    function: Callable[..., Any] = sp.lambdify(
        [_get_argument_symbol(k) for k in range(argument_count)],
        result,
        modules=[{"inf": math.inf, "nan": math.nan, **namespace}],
        printer=_print_verbatim,
        cse=lambda expr: (statements, expr),
        use_imps=False,
        docstring_limit=0,
    )
    return function


def get_source(function: Callable[..., Any]) -> str:
    return "".join(linecache.getlines(function.__code__.co_filename))
