"""Lowers sums with an index-dependent bound to one prefix sum, which serves every bound."""

from typing import Any, NamedTuple

import numpy as np

from symjac.ir import ops
from symjac.ir.affine import (
    build_affine_sum,
    get_integer_value,
    is_in_range,
    is_integer_valued,
    to_affine_form,
)
from symjac.ir.block_tensor import build_element_count
from symjac.ir.builder import Graph
from symjac.ir.gather_scatter import build_scatter, build_take
from symjac.ir.node import Index, Node
from symjac.ir.op import Trait


def _accumulate_forward(terms: Any) -> Any:
    return np.add.accumulate(terms, -1)


def _accumulate_backward(terms: Any) -> Any:
    return _accumulate_forward(terms[..., ::-1])[..., ::-1]


# Inclusive prefix sums and suffix sums.
CUMSUM = ops.define_primitive("cumsum", "i->i", _accumulate_forward, [Trait.LOWERED])
REVERSE_CUMSUM = ops.define_primitive(
    "reverse_cumsum", "i->i", _accumulate_backward, [Trait.LOWERED]
)
# Over a fixed range shorter than this, the quadratic sum is as cheap, and LLVM kernels support it.
MIN_PREFIX_SUM_LENGTH = 64


class IndexBound(NamedTuple):
    """The condition `index_ <= bound` if `is_upper`, otherwise `index_ >= bound`."""

    index_: Index
    bound: Node
    is_upper: bool


def match_index_bound(graph: Graph, condition: Node, index: Index) -> IndexBound | None:
    """Return `condition` as a bound on `index` that depends on other indices, or None."""
    if condition.op not in (ops.LESS, ops.LESS_EQUAL) or len(condition.free) < 2:
        return None
    low, high = condition.args
    slack = build_affine_sum(
        graph, high, graph.neg(low), shift=-1 if condition.op is ops.LESS else 0
    )
    coefficient, length = to_affine_form(slack).get(index), get_integer_value(index.size)
    if (
        not coefficient
        or not is_integer_valued(graph, slack)
        or (length is not None and length < MIN_PREFIX_SUM_LENGTH)
    ):
        return None
    remainder = build_affine_sum(graph, slack, graph.mul_pair(graph.const(-coefficient), index))
    if not remainder.free or index in remainder.free:
        return None
    if abs(coefficient) != 1:
        remainder = graph.apply_op(ops.FLOOR_DIVIDE, remainder, graph.const(abs(coefficient)))
    is_upper = coefficient < 0
    return IndexBound(
        index, remainder if is_upper else build_affine_sum(graph, graph.neg(remainder)), is_upper
    )


def build_bounded_sum(graph: Graph, term: Node, index_bound: IndexBound) -> tuple[Node, Node]:
    """Return the sum of `term` within `index_bound`, and the condition that it has any terms.

    `term` must not depend on the indices of the bound.
    """
    index, bound, is_upper = index_bound
    op = CUMSUM if is_upper else REVERSE_CUMSUM
    if is_in_range(graph, bound, index.size):
        return build_take(
            graph, graph.apply_over_axes(op, term, (index,)), {index: bound}
        ), graph.true
    # Pad with one zero entry, which is the value of the empty sum.
    length = build_element_count(graph, [index])
    shift = 1 if is_upper else 0
    padded_index = graph.make_fresh_index(build_affine_sum(graph, length, shift=1))
    padded = build_scatter(
        graph, term, [index], {padded_index: build_affine_sum(graph, index, shift=shift)}
    )
    read_index = build_affine_sum(graph, bound, shift=shift)
    if not is_in_range(graph, read_index, padded_index.size):
        read_index = graph.apply_op(
            ops.MIN, graph.apply_op(ops.MAX, read_index, graph.zero), length
        )
    has_terms = (
        graph.less_than(graph.zero, read_index) if is_upper else graph.less_than(read_index, length)
    )
    return build_take(
        graph, graph.apply_over_axes(op, padded, (padded_index,)), {padded_index: read_index}
    ), has_terms
