"""Taylor polynomials of function definitions."""

import math
from typing import Any

import sympy as sp

from symjac.autodiff.expansion_point import Point, convert_point, normalize_point
from symjac.autodiff.jacobian import Mode
from symjac.autodiff.taylor_series import (
    HomogeneousTerms,
    TaylorExpansion,
    build_horner_form,
    cancel_removable_singularities,
    expand_across_kinks,
    localize_at_point,
)
from symjac.frontend.signature import Signature
from symjac.ir.block_tensor import Tensor, make_scalar_tensor, substitute_inputs
from symjac.ir.builder import Graph
from symjac.ir.clone import GraphCloner
from symjac.ir.instrumentation import compiler_pass
from symjac.ir.node import Node, toposort_nodes
from symjac.ir.op import Op, Trait
from symjac.ir.ops import ADD, SCATTER
from symjac.rewrite.array_reads import SUBSTITUTED
from symjac.rewrite.collect_terms import TermCollector
from symjac.transforms.definition import FunctionDefinition
from symjac.validation import validate_count

# Above this many monomials, generated code is faster if it does not enumerate them.
_MAX_MONOMIALS = 500
_MAX_UNROLLED_ENTRIES = 20


class _UndistributedSeries(sp.Function):  # type: ignore[misc]
    """Builds the plain sum c₀·p₀ + c₁·p₁ + ..., in which 4·(x - 1) is not distributed."""

    def __new__(cls, *operands: Any, **options: Any) -> Any:
        terms = []
        for coefficient, power in zip(operands[::2], operands[1::2], strict=True):
            would_distribute = coefficient.is_Number and coefficient != 1 and power.is_Add
            terms.append(sp.Mul(coefficient, power, evaluate=not would_distribute))
        return sp.Add(*terms)


# The operands alternate between a coefficient and its monomial, in order of degree.
SERIES = Op(
    "series",
    traits=frozenset([Trait.SYMBOLIC_ONLY]),
    closed_form=_UndistributedSeries,
    partial=lambda graph, node, k: node.args[k ^ 1],
)
# The operands are a variable and its negated expansion point.
OFFSET = Op(
    "offset",
    operand_count=2,
    traits=SERIES.traits,
    closed_form=lambda x, shift: x + shift,
    partial=ADD.partial,
)


class TaylorPolynomial(FunctionDefinition):
    """The Taylor polynomial of `parent` about the point `at`, up to total degree `order`."""

    parent: FunctionDefinition
    expansion_point: Any
    order: int

    def __init__(self, parent: FunctionDefinition, at: Any, order: int) -> None:
        super().__init__()
        self.parent, self.order = parent, validate_count("order", order, 0)
        self.expansion_point = normalize_point(parent.signature.variables, at)
        self.dims, self.is_unrolled = parent.dims, parent.is_unrolled
        self.signature = signature = parent.signature
        graph = signature.point.graph.fork()
        point_nodes = toposort_nodes(convert_point(graph, signature, self.expansion_point).values())
        entry_count = sum(node.op is SCATTER for node in point_nodes)
        # A short array whose expansion point is given by entries is more readable unrolled.
        if 0 < entry_count <= _MAX_UNROLLED_ENTRIES:
            self.is_unrolled = True
        new_inputs = {
            symbol: node
            for symbol, node in graph.inputs.items()
            if symbol not in signature.point.graph.inputs
        }
        if new_inputs:
            variables = Tensor(graph, signature.point.dims, signature.point.blocks)
            self.signature = Signature(
                signature.variables, variables, {**signature.inputs, **new_inputs}
            )
        # Expand now, so that the constructor raises if the polynomial does not exist.
        graph, value, point = self._prepare_expansion(Mode.SHARED)
        TaylorExpansion(graph, point, [], Mode.SHARED).compute_required_degrees(
            list(value.blocks.values()), self.order
        )

    def _clone_with_point(self, value: Tensor) -> tuple[Graph, Tensor, Point]:
        """Return a new graph, and in it the parent's tensor `value` and the expansion point."""
        if self.signature is self.parent.signature:
            graph = value.graph.fork()
        else:  # The symbols of the expansion point are not in the parent's graphs.
            graph = self.signature.point.graph.fork()
            value = GraphCloner(value.graph, graph, {}).clone_tensor(value)
        return graph, value, convert_point(graph, self.signature, self.expansion_point)

    @compiler_pass
    def collect_reads(self, mode: Mode) -> Tensor:
        reads = self.parent.collect_reads(mode)
        if not self.signature.point.graph.slot_count:
            return self.create_empty_reads()
        graph, reads, point = self._clone_with_point(reads)
        values = {
            leaf: graph.make_node(SUBSTITUTED, (center, leaf)) for leaf, center in point.items()
        }
        terms = [substitute_inputs(graph, reads, values).as_scalar(graph)]
        terms += [graph.sum_over(center, center.free) for center in point.values()]
        return make_scalar_tensor(graph, graph.add(terms))

    def _prepare_expansion(self, mode: Mode) -> tuple[Graph, Tensor, Point]:
        """Return a new graph, and in it `parent` in expandable form and the expansion point."""
        graph, value, point = self._clone_with_point(self.parent.get_tensor(mode))
        value = localize_at_point(graph, value, point, self.order)
        if len(point) == 1 and not next(iter(point)).free:
            value = cancel_removable_singularities(graph, value, point, self.order)
        return graph, value, point

    @compiler_pass
    def build_tensor(self, mode: Mode) -> Tensor:
        graph, value, point = self._prepare_expansion(mode)
        monomial_variables = [leaf for leaf in point if not leaf.free]
        monomial_count = math.comb(len(monomial_variables) + self.order, self.order)
        if mode is Mode.NUMERIC and len(monomial_variables) > 1 and monomial_count > _MAX_MONOMIALS:
            monomial_variables = []
        roots = list(value.blocks.values())
        series, values = expand_across_kinks(
            graph, point, monomial_variables, mode, roots, self.order
        )
        if mode is Mode.NUMERIC:
            return value.with_blocks(
                graph,
                (build_horner_form(graph, parts, monomial_variables, point) for parts in series),
            )
        # A sum that occurs in the function, such as a + b, is more readable unexpanded.
        atomic_sums = {node for node in values.node_values.values() if node and node.op is ADD}
        collector = TermCollector(graph, atomic_sums)
        return value.with_blocks(
            graph,
            (
                _build_series_node(graph, parts, monomial_variables, point, collector)
                for parts in series
            ),
        )


def _build_series_node(
    graph: Graph,
    parts: list[HomogeneousTerms],
    monomial_variables: list[Node],
    point: Point,
    collector: TermCollector,
) -> Node:
    """Return a `SERIES` node of `parts`, the terms of each degree in `monomial_variables`."""
    offsets = [
        leaf
        if point[leaf] is graph.zero
        else graph.make_node(OFFSET, (leaf, graph.neg(point[leaf])))
        for leaf in monomial_variables
    ]
    operands = []
    for part in parts:
        for monomial in sorted(part, reverse=True):
            coefficient = collector.collect_terms(part[monomial])
            powers = graph.mul(
                [
                    graph.power(offset, graph.const(exponent))
                    for offset, exponent in zip(offsets, monomial, strict=True)
                ]
            )
            if coefficient is not graph.zero:
                operands += [coefficient, powers]
    return graph.make_node(SERIES, tuple(operands)) if operands else graph.zero
