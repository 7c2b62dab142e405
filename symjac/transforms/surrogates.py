"""Surrogates of a function that optimisers use where its derivatives mislead.

A *kink* is a node that switches between formulas where some operand, its *switching function*,
changes sign: an absolute value, an extremum, a step, a comparison, or the root of a sum of squares.
"""

from abc import abstractmethod
from fractions import Fraction
from functools import partial

from symjac.autodiff.jacobian import Mode
from symjac.frontend.signature import AuxiliarySymbol, Signature
from symjac.ir import ops
from symjac.ir.block_tensor import Tensor, build_element_count, make_scalar_tensor, rewrite_tensor
from symjac.ir.builder import Graph
from symjac.ir.clone import GraphCloner
from symjac.ir.gather_scatter import rebuild_node
from symjac.ir.instrumentation import compiler_pass
from symjac.ir.node import Node, find_dependents, sort_indices, toposort_nodes
from symjac.ir.op import Kind, Trait
from symjac.rewrite.even_powers import is_sum_of_squares
from symjac.rewrite.stabilize import stabilize_tensor
from symjac.transforms.definition import FunctionDefinition

_MAX_WIDTH_COUNT = 32
# A larger operand may overflow when it is squared.
_MAX_OPERAND = 1e100
# `Desaturated` confines operands to ±π/2 times this, where neither exp(-x²) nor 1 - erf underflows.
_SATURATION_SCALE = 3
_SATURATING_TRAITS = frozenset((Trait.SATURATES, Trait.SATURATES_BELOW, Trait.ERF, Trait.ERFC))


class Surrogate(FunctionDefinition):
    """A rewrite of `parent`, with the same inputs and one more for each group of kinks."""

    def __init__(self, parent: FunctionDefinition) -> None:
        super().__init__()
        # The numeric forms have branches of their own, which are not kinks.
        self.parent, self.source = parent, parent.get_tensor(Mode.SHARED)
        self.dims, point = parent.dims, parent.signature.point
        self.graph = graph = self.source.graph.fork()
        self.nodes = toposort_nodes(self.source.blocks.values())
        self.dependents = find_dependents(self.nodes, point.blocks.values())
        self.switching_functions = self._find_kinks()
        # Kinks of one structure share a width if there are many, as in an unrolled sum over rows.
        is_grouped = len(self.switching_functions) > _MAX_WIDTH_COUNT
        groups: dict[object, int] = {}
        self.widths: dict[Node, Node] = {}
        for kink, u in self.switching_functions.items():
            key = (kink.op, u.op) if is_grouped else kink
            index = groups.setdefault(key, len(groups) % _MAX_WIDTH_COUNT)
            self.widths[kink] = graph.add_input(AuxiliarySymbol(f"kink width {index}"))
        inputs = {width.symbol: width for width in self.widths.values()}
        self.width_symbols = list(inputs)
        self.signature = Signature(
            parent.signature.variables,
            Tensor(graph, point.dims, point.blocks),
            {**parent.signature.inputs, **inputs},
        )

    @property
    def is_analytic(self) -> bool:
        """Whether `parent` has neither a kink nor a jump, so that it is constant on no region."""
        return not self.widths and not any(x.op.is_locally_constant for x in self.dependents)

    def _find_kinks(self) -> dict[Node, Node]:
        """Return the switching function of each kink that depends continuously on the variables."""
        subscripts = [x for n in self.nodes if n.op.kind is Kind.GATHER_SCATTER for x in n.args[1:]]
        discrete = set(toposort_nodes(subscripts))
        continuous, kinks = set(self.parent.signature.point.blocks.values()), {}
        for node in self.nodes:
            if continuous.isdisjoint(node.args):
                continue
            if not (node.op.is_boolean or node.op.is_locally_constant):
                continuous.add(node)
            if node not in discrete and (u := _build_switching_function(self.graph, node)):
                kinks[node] = u
        return kinks

    @abstractmethod
    def rewrite_source(self, graph: Graph) -> Tensor:
        """Return the surrogate's output in `graph`, a fork of `self.graph`."""

    @compiler_pass
    def build_tensor(self, mode: Mode) -> Tensor:
        return stabilize_tensor(self.rewrite_source(self.graph.fork()), mode is Mode.NUMERIC)

    def collect_reads(self, mode: Mode) -> Tensor:
        reads = self.parent.collect_reads(mode)
        cloner = GraphCloner(reads.graph, self.graph.fork(), {})
        return cloner.preserve_shared_nodes(self.parent.signature.point.graph).clone_tensor(reads)


class Smoothed(Surrogate):
    """`parent` with each kink smoothed over its width, in the units of its switching function."""

    def rewrite_source(self, graph: Graph) -> Tensor:
        g, values = graph, dict[Node, Node]()
        # For each smoothed condition, a weight between 0 and 1.
        weights: dict[Node, Node] = {}
        finite_nodes: set[Node] = set()
        for node in self.nodes:
            if _preserves_finiteness(node) and finite_nodes.issuperset(node.args):
                finite_nodes.add(node)
            operands = tuple(values[operand] for operand in node.args)
            value = node if operands == node.args else rebuild_node(g, node, operands)
            if node in self.widths:
                smoothed = _smooth_kink(g, node, operands, self.widths[node])
                if node.op.is_boolean:
                    weights[node] = smoothed
                else:
                    value = smoothed
            elif node.op is ops.WHERE and node.args[0] in weights:
                difference = g.subtract(*operands[1:])
                blend = g.add((operands[2], g.mul_pair(weights[node.args[0]], difference)))
                # The condition is costly in a Hessian, so it is omitted where it is always true.
                is_finite = finite_nodes.issuperset(node.args[1:])
                value = (
                    blend if is_finite else g.where(_build_is_moderate(g, difference), blend, value)
                )
            elif node.op in (ops.NOT, ops.AND, ops.OR) and not weights.keys().isdisjoint(node.args):
                factors = [weights.get(x) or g.select_or_zero(values[x], g.one) for x in node.args]
                complement = partial(g.subtract, g.one)
                total = g.mul(list(map(complement, factors)) if node.op is ops.OR else factors)
                weights[node] = total if node.op is ops.AND else complement(total)
            values[node] = value
        return self.source.with_blocks(g, (values[x] for x in self.source.blocks.values()))


class KinkMagnitude(Surrogate):
    """The sum over the groups of kinks of the width times the mean |switching function|."""

    def __init__(self, parent: FunctionDefinition) -> None:
        super().__init__(parent)
        self.dims = ()

    def rewrite_source(self, graph: Graph) -> Tensor:
        g, means = graph, dict[Node, list[Node]]()
        for kink, u in self.switching_functions.items():
            magnitude = g.select_or_zero(_build_is_moderate(g, u), g.apply_op(ops.ABS, u))
            axes = sort_indices(u.free)
            count = g.apply_op(ops.MAX, build_element_count(g, axes), g.one)
            means.setdefault(self.widths[kink], []).append(
                g.divide(g.sum_over(magnitude, axes), count)
            )
        terms = [g.mul((w, g.const(Fraction(1, len(x))), g.add(x))) for w, x in means.items()]
        return make_scalar_tensor(g, g.add(terms))


class Desaturated(Surrogate):
    """`parent` with bounded operands for exponentials and the like, so that none underflows.

    A derivative that is zero in `parent` but not here is zero only through rounding.
    """

    @property
    def can_saturate(self) -> bool:
        return any(map(_is_saturating, self.dependents))

    def rewrite_source(self, graph: Graph) -> Tensor:
        def bound_operand(node: Node) -> Node:
            if not _is_saturating(node):
                return node
            scale = graph.const(_SATURATION_SCALE)
            angle = graph.apply_op(ops.ATAN, graph.divide(node.args[-1], scale))
            return rebuild_node(graph, node, (*node.args[:-1], graph.mul_pair(scale, angle)))

        return rewrite_tensor(graph, self.source, bound_operand)


def _preserves_finiteness(node: Node) -> bool:
    if node.op is ops.POW:
        return node.args[1].op is ops.CONST and node.args[1].value in (2, 3, 4)
    return not node.args or node.op.is_boolean or Trait.FINITE_DERIVATIVE in node.op.traits


def _is_saturating(node: Node) -> bool:
    """Return True if a derivative of `node` decays exponentially in its last operand."""
    if node.op is ops.POW:
        return node.args[1].op is not ops.CONST
    return bool(node.op.traits & _SATURATING_TRAITS) or Trait.HYPERBOLIC in node.op.traits


def _build_switching_function(g: Graph, node: Node) -> Node | None:
    """Return the switching function of `node`, or None if it is not a kink."""
    op, operands = node.op, node.args
    if op is ops.ABS or Trait.STEP in op.traits:
        return operands[0]
    if op in (ops.MAX, ops.MIN, ops.LESS, ops.LESS_EQUAL):
        return g.subtract(operands[-1], operands[0])
    is_root = op is ops.POW and operands[1].op is ops.CONST and 0 < operands[1].value < 1
    if is_root and is_sum_of_squares(operands[0]):
        return g.power(operands[0], g.const(Fraction(1, 2)))
    return None


def _smooth_kink(g: Graph, kink: Node, operands: tuple[Node, ...], width: Node) -> Node:
    """Return the smooth form of `kink` on `operands`; for a comparison, its weight."""
    op, half = kink.op, g.const(Fraction(1, 2))

    def build_abs(u: Node) -> Node:
        return g.power(g.add((g.square(u), g.square(width))), half)

    if op is ops.ABS:
        return build_abs(operands[0])
    if op is ops.POW:
        return g.power(g.add((operands[0], g.square(width))), operands[1])
    if op in (ops.MAX, ops.MIN):

        def build_extremum(x: Node, y: Node) -> Node:
            gap = build_abs(g.subtract(x, y))
            return g.mul_pair(half, g.add((x, y, gap if op is ops.MAX else g.neg(gap))))

        return ops.reduce_pairwise(build_extremum, operands)
    # With this form of sign(u), u·sign(u) is convex, and its derivative stays between -1 and 1. So
    # a kink that is written with a condition or a step has the same minima as one that is not.
    u = g.subtract(operands[-1], operands[0]) if op.is_boolean else operands[0]
    sign = g.divide(u, g.add((build_abs(u), width)))
    is_signed = op in (ops.SIGN, ops.ABS_DERIVATIVE)
    return sign if is_signed else g.mul_pair(half, g.add((sign, g.one)))


def _build_is_moderate(g: Graph, x: Node) -> Node:
    """Return a condition that is false for a NaN, as in a branch that is not taken."""
    return g.less_than(g.apply_op(ops.ABS, x), g.const(_MAX_OPERAND))
