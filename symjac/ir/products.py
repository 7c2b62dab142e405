"""The product over an index, and its derivatives, which never divide by a factor."""

from typing import Any

import numpy as np

from symjac.ir.builder import Graph
from symjac.ir.gather_scatter import build_take
from symjac.ir.node import Node
from symjac.ir.op import LinearMap, Op, Trait
from symjac.ir.ops import EQUAL, MUL, define_primitive, define_reduction


def multiply_other_entries(factors: Any) -> Any:
    """Return, for each entry of `factors`, the product of the others along the last axis."""
    result = np.ones(factors.shape)
    np.cumprod(factors[..., :-1], -1, out=result[..., 1:])
    result[..., :-1] *= np.cumprod(factors[..., :0:-1], -1)[..., ::-1]
    return result


def _differentiate_exclusive_product(g: Graph, node: Node, _: int) -> list[LinearMap]:
    """Entry k varies with each other entry m, by the product of the entries other than both."""
    (k,) = node.axes
    m = g.make_fresh_index(k.size)
    is_same = g.apply_comparison(EQUAL, k, m)
    factors = g.where(is_same, g.one, build_take(g, node.args[0], {k: m}))
    weight = g.select_or_zero(
        g.logical_not(is_same), g.apply_over_axes(EXCLUSIVE_PRODUCT, factors, (m,))
    )
    return [LinearMap(weight, {k: m}, (m,))]


# Its closed form is two products with limits, which the exporter writes as it does a `PRODUCT`.
EXCLUSIVE_PRODUCT: Op = define_primitive(
    "exclusive_product", "i->i", multiply_other_entries, jvp=_differentiate_exclusive_product
)
# Over one index.
PRODUCT = define_reduction(
    "product",
    MUL,
    1.0,
    weight=lambda g, node: g.apply_over_axes(EXCLUSIVE_PRODUCT, node.args[0], node.axes),
    traits=[Trait.MAY_BE_UNSTABLE],
)
