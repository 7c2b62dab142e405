"""Quotients such as (exp(k·t) - 1) / k, which are 0/0 at zero and cancel in derivatives near it."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import sympy as sp

from symjac.ir import ops
from symjac.ir.block_tensor import Tensor, rewrite_tensor
from symjac.ir.builder import Graph
from symjac.ir.elementary import (
    POWER_MINUS_ONE,
    build_log_of_power,
    build_polynomial,
    select_stable_form,
)
from symjac.ir.node import Node
from symjac.ir.op import Op
from symjac.ir.ops import DIV, MUL, define_elementwise
from symjac.rewrite.product_form import FormAnalysis, ProductForm, make_factor

# Within this distance of zero, the truncated series is accurate to rounding error.
_SERIES_RADIUS = 1 / 32
_SERIES_TERM_COUNT = 10


def _define_ratio_op(op: Op, get_coefficient: Callable[[int], Any]) -> Op:
    """Define op(z) / z as a series, where `get_coefficient(k)` is that of zᵏ in op(z).

    The second operand of the new operation is the order of differentiation.
    """

    def compute_series(order: int) -> list[Any]:
        degrees = range(order, order + _SERIES_TERM_COUNT + order // 2)
        return [get_coefficient(k + 1) * math.perm(k, order) for k in degrees]

    def build_formula(z: Any, order: Any) -> Any:
        return sp.Add(*(term * z**k for k, term in enumerate(compute_series(int(order)))))

    def expand_series(g: Graph, z: Node, order: Node) -> Node:
        return build_polynomial(g, z, [float(term) for term in compute_series(int(order.value))])

    def differentiate_series(g: Graph, result: Node, z: Node, order: Node) -> Node:
        return g.make_node(result.op, (z, g.const(order.value + 1)))

    return define_elementwise(
        f"{op.name}_ratio", build_formula, differentiate_series, None, expand=expand_series
    )


def _compute_tanh_coefficient(k: int) -> Any:
    power = 2 ** (k + 1)
    return power * (power - 1) * sp.bernoulli(k + 1) / math.factorial(k + 1)


RATIO_OPS = {
    ops.EXPM1: _define_ratio_op(ops.EXPM1, lambda k: Fraction(1, math.factorial(k))),
    ops.LOG1P: _define_ratio_op(ops.LOG1P, lambda k: Fraction(-((-1) ** k), k)),
    # `stabilize_exponentials` rewrites a divisor exp(z) - 1 in terms of tanh.
    ops.TANH: _define_ratio_op(ops.TANH, _compute_tanh_coefficient),
}
RATIO_OPS[POWER_MINUS_ONE] = RATIO_OPS[ops.EXPM1]


def remove_singularities(tensor: Tensor) -> Tensor:
    """Give each such quotient a branch for small operands, with the common factor cancelled."""
    g = tensor.graph
    if RATIO_OPS.keys().isdisjoint({node.op for node in g.node_table.values()}):
        return tensor
    analysis = FormAnalysis(g, numeric=False)
    candidates: set[Node] = set()

    def rewrite_node(node: Node) -> Node:
        op = node.op
        if op in RATIO_OPS:
            candidates.add(node)
        elif op in (MUL, DIV, ops.POW, ops.NEG) and not candidates.isdisjoint(node.args):
            product = analysis.get_product_form(node)
            for base in product.powers:
                if branch := _cancel_common_factor(analysis, product, base):
                    condition, cancelled = branch
                    return select_stable_form(g, condition, analysis.build_product(cancelled), node)
            candidates.add(node)
        return node

    return rewrite_tensor(g, tensor, rewrite_node)


def _cancel_common_factor(
    analysis: FormAnalysis, product: ProductForm, base: Node
) -> tuple[Node, ProductForm] | None:
    """Return the condition that `base` is near zero, and `product` with a series for `base`.

    Return None if no factor of `product` cancels against the series.
    """
    g = analysis.g
    if base.op not in RATIO_OPS:
        return None
    z = build_log_of_power(g, *base.args) if base.op is POWER_MINUS_ONE else base.args[0]
    operand = analysis.get_product_form(z)
    is_near_zero = g.less_than(g.apply_op(ops.ABS, z), g.const(_SERIES_RADIUS))
    series = operand.multiply_by(make_factor(g.make_node(RATIO_OPS[base.op], (z, g.zero))))
    expanded = product.drop_factor(base).multiply_by(series, product.powers[base])
    if not operand.powers.keys() <= expanded.powers.keys():
        return is_near_zero, expanded
    for factor in operand.powers:  # in (1 + r)ⁿ - 1, r is inside a logarithm
        if factor.op is ops.LOG1P and (branch := _cancel_common_factor(analysis, expanded, factor)):
            condition, cancelled = branch
            return g.all_of((is_near_zero, condition)), cancelled
    return None
