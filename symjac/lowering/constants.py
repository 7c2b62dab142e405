"""Rounds exact constants to float64, once, for every backend."""

import math

import numpy as np
import sympy as sp
from numpy.typing import NDArray

from symjac.errors import UnsupportedError
from symjac.ir.node import Node
from symjac.ir.ops import NUMBER


def evaluate_constant(node: Node) -> float:
    """Return the value of a CONST or NUMBER node, rounded once to float64."""
    if node.op is not NUMBER:
        try:
            return float(node.value)
        except OverflowError:
            return math.inf if node.value > 0 else -math.inf
    if node.expr is sp.zoo:
        return math.nan
    try:
        return float(node.expr.evalf(20))
    except TypeError:
        raise UnsupportedError(f"the constant {node.expr} is complex, not real") from None


def evaluate_table(table: Node) -> NDArray[np.float64]:
    """Return the dense array of a `TABLE` node. Entries with equal indices are added."""
    shape = [int(axis.size.value) for axis in table.axes]
    array = np.zeros(shape)
    for value, *indices in table.entries:
        array[tuple(int(index.value) for index in indices)] += evaluate_constant(value)
    return array
