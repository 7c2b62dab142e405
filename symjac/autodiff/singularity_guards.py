"""Guards that keep singular partial derivatives out of the result.

0·∞ is never evaluated as 0. A partial derivative is dropped only where its node is constant in the
variables, because an inactive factor is zero or infinite, or where the node is a norm at its
origin.
"""

from collections.abc import Collection
from typing import NamedTuple

import sympy as sp

from symjac.ir import elementary, ops
from symjac.ir.builder import Graph
from symjac.ir.gather_scatter import rebuild_node
from symjac.ir.node import Node, sort_indices
from symjac.ir.op import Kind, Op, Trait
from symjac.ir.ops import ADD, CONST, DIV, EQUAL, MUL, NEG, NUMBER, POW, SUM, TAKE

# x == 0, assuming that x is inactive. A later sweep in which it varies makes it false.
ASSUME_ZERO = Op(
    "stays_zero",
    operand_count=1,
    traits=frozenset([Trait.NUMERIC_ONLY]),
    is_boolean=True,
    expand=lambda g, node: g.apply_comparison(EQUAL, node.args[0], g.zero),
)
# Beyond this operand magnitude, the derivative of a saturating function is so small that its
# product with the derivative of an inner exponential is zero, even if the latter overflows.
_SATURATION_THRESHOLD = 1e4
_ARITHMETIC_OPS = (MUL, ops.SCALE, ADD, NEG, DIV, POW, SUM, TAKE)
_MAX_EXPONENTIAL_DEPTH = 5
_MAX_NORM_DEPTH = 6


class _Constancy(NamedTuple):
    """The conditions under which a node is locally constant, locally 0 and locally ±∞."""

    constant: Node
    zero: Node
    infinite: Node


class SingularityAnalysis:
    """The analysis for one sweep. `nodes` are in topological order, and those in `active` vary."""

    def __init__(self, g: Graph, nodes: list[Node], active: Collection[Node]) -> None:
        self.g, self.active = g, active
        self._unvisited = iter(nodes)
        self._last_visited_id = -1
        self._constancy_cache: dict[Node, _Constancy] = {}
        self._never_constant = _Constancy(g.false, g.false, g.false)
        self._may_be_infinite: set[Node] = set()
        self._growth_cache: dict[Node, bool] = {}
        self._double_zero_cache: dict[Node, Node] = {}
        self._has_inactive_inputs = any(
            node.op is not CONST and node not in active and node.op is not NUMBER for node in nodes
        )

    def build_partial(self, node: Node, k: int) -> tuple[Node, Node]:
        """Return d node / d node.args[k], and the condition under which it must be dropped."""
        g, op = self.g, node.op
        assert op.partial is not None
        is_inactive = self._get_inactive_condition(node) if self._has_inactive_inputs else g.false
        saturates = Trait.SATURATES in op.traits or Trait.SATURATES_BELOW in op.traits
        if saturates and self._grows_exponentially(node.args[0], _MAX_EXPONENTIAL_DEPTH):
            x = node.args[0]
            magnitude = g.neg(x) if Trait.SATURATES_BELOW in op.traits else g.apply_op(ops.ABS, x)
            is_inactive = g.any_of(
                (is_inactive, g.less_than(g.const(_SATURATION_THRESHOLD), magnitude))
            )
        if op is not POW or node not in self.active:
            return op.partial(g, node, k), is_inactive
        base, exponent = node.args
        if k == 1 and base.op is not CONST and base.op is not NUMBER:
            return elementary.build_power_log(g, base, exponent, 1), is_inactive
        if k == 1 and base.op is CONST and base.value < 0:
            return g.convert_number(sp.nan), is_inactive
        partial = op.partial(g, node, k)
        if k == 1 or (exponent.op is CONST and not 0 < exponent.value < 1):
            return partial, is_inactive
        is_singular_at_zero = g.all_of(
            (g.less_than(g.zero, exponent), g.less_than(exponent, g.one))
        )
        at_origin = g.all_of(
            (is_singular_at_zero, self._get_double_zero_condition(base, _MAX_NORM_DEPTH))
        )
        if at_origin is not g.false:
            partial = g.make_node(elementary.ZERO_IF, (at_origin, partial))
        return partial, g.any_of((is_inactive, self._assume_zero(exponent)))

    def _grows_exponentially(self, node: Node, depth: int) -> bool:
        """Return True if `node` grows exponentially in the variables, within `depth` levels."""
        op = node.op
        if not depth or node not in self.active:
            return False
        if op in _ARITHMETIC_OPS and (op is not POW or node.args[1].op is CONST):
            if node not in self._growth_cache:
                self._growth_cache[node] = any(
                    self._grows_exponentially(x, depth - 1) for x in node.args
                )
            return self._growth_cache[node]
        return Trait.EXPONENTIAL_GROWTH in op.traits

    def _get_inactive_condition(self, node: Node) -> Node:
        """Return the condition that `node` is locally constant, or false if it needs no guard."""
        g, op = self.g, node.op
        if Trait.POWER in op.traits:
            exponent = node.args[1]
            if exponent.op is CONST and exponent.value >= 1:
                return g.false
            if exponent.op is not CONST or exponent.value % 1:
                return self._get_constancy(node).constant
            return self._get_constancy(node.args[0]).infinite
        if Trait.SINGULAR_DERIVATIVE in op.traits:
            return self._get_constancy(node).constant
        if op is DIV:
            return self._get_constancy(node.args[1]).infinite
        if (
            Trait.BOUNDED in op.traits
            or Trait.BOUNDED_ON_ONE_SIDE in op.traits
            or op in g.custom_ops.values()
        ):
            has_infinite_operand = g.any_of(self._get_constancy(arg).infinite for arg in node.args)
            if len(node.args) == 1 or has_infinite_operand is g.false:
                return has_infinite_operand
            return g.all_of((has_infinite_operand, self._get_constancy(node).constant))
        return g.false

    def _assume_zero(self, node: Node) -> Node:
        """Return the condition `node` == 0, on the assumption that `node` is inactive."""
        g = self.g
        if node.op is CONST or node.op is NUMBER:
            return g.true if node is g.zero else g.false
        g.has_assumptions = True
        return g.make_node(ASSUME_ZERO, (ops.strip_negation(node),))

    def _get_constancy(self, node: Node) -> _Constancy:
        """Return the constancy of `node`, first analysing the nodes that precede it."""
        g = self.g
        while self._last_visited_id < node.id and (predecessor := next(self._unvisited, None)):
            self._last_visited_id = predecessor.id
            self._visit_node(predecessor)
        if node in self.active:
            return self._constancy_cache.get(node, self._never_constant)
        if node not in self._constancy_cache:
            infinite = g.false
            if node in self._may_be_infinite:
                infinite = self._assume_zero(g.reciprocal(node))
            self._constancy_cache[node] = _Constancy(g.true, self._assume_zero(node), infinite)
        return self._constancy_cache[node]

    def _visit_node(self, node: Node) -> None:
        if node not in self.active:
            is_unbounded = _has_poles(node) or not self._may_be_infinite.isdisjoint(node.args)
            if is_unbounded and node.op is not elementary.STOP_GRADIENT and not node.op.is_boolean:
                self._may_be_infinite.add(node)
        elif any(
            x in self._constancy_cache or (x not in self.active and x.op is not CONST)
            for x in node.args
        ):
            constancy = self._compute_constancy(node)
            if constancy.constant is not self.g.false:
                self._constancy_cache[node] = constancy

    def _compute_constancy(self, node: Node) -> _Constancy:
        g, op = self.g, node.op
        if op.kind is not Kind.ELEMENTWISE:
            body = self._get_constancy(node.args[0])
            if op is TAKE:
                return _Constancy(*(rebuild_node(g, node, (x, *node.args[1:])) for x in body))
            if op is not SUM or body.constant is g.false:
                return self._never_constant
            constant = self._build_for_all(body.constant, node)
            return _Constancy(constant, self._conjoin_is_zero(constant, node), g.false)
        if op is ops.WHERE:
            branches = zip(
                self._get_constancy(node.args[1]), self._get_constancy(node.args[2]), strict=True
            )
            taken, other = node.args[0], g.logical_not(node.args[0])
            return _Constancy(
                *(g.any_of((g.all_of((taken, x)), g.all_of((other, y)))) for x, y in branches)
            )
        args = [self._get_constancy(arg) for arg in node.args if not arg.op.is_boolean]
        first = args[0]
        if op is NEG or op is ops.ABS:
            return first
        constant = g.all_of(arg.constant for arg in args)
        if Trait.MULTIPLICATION in op.traits:
            zero = g.any_of(arg.zero for arg in args)
            infinite = g.any_of(arg.infinite for arg in args)
        elif op is DIV:
            zero = g.any_of((first.zero, args[1].infinite))
            infinite = g.any_of((first.infinite, args[1].zero))
        elif op is POW and node.args[1].op is CONST:
            if node.args[1].value > 0:
                zero, infinite = first.zero, first.infinite
            else:
                zero, infinite = first.infinite, first.zero
        elif Trait.POWER in op.traits:
            is_zero_or_infinite = g.any_of((first.zero, first.infinite))
            zero = self._conjoin_is_zero(is_zero_or_infinite, node)
            infinite = self._conjoin_is_zero(is_zero_or_infinite, g.reciprocal(node))
            if node.args[1] not in self.active:
                constant = g.any_of((constant, args[1].zero))
        else:
            zero, infinite = self._conjoin_is_zero(constant, node), g.false
            if op is ADD:
                infinite = g.any_of(arg.infinite for arg in args)
            elif Trait.LOGARITHM in op.traits:
                infinite = g.any_of((first.zero, first.infinite))
            elif Trait.UNBOUNDED in op.traits and len(args) == 1:
                infinite = self._conjoin_is_zero(first.infinite, g.reciprocal(node))
            return _Constancy(g.any_of((constant, infinite)), zero, infinite)
        return _Constancy(g.any_of((constant, zero, infinite)), zero, infinite)

    def _conjoin_is_zero(self, condition: Node, node: Node) -> Node:
        """Return the conjunction of `condition` and `node` == 0."""
        g = self.g
        if condition is g.false:
            return condition
        return g.all_of((condition, g.apply_comparison(EQUAL, node, g.zero)))

    def _build_for_all(self, condition: Node, reduction: Node) -> Node:
        """Return the condition that `condition` holds for every term of `reduction`."""
        g = self.g
        over = sort_indices(condition.free.intersection(reduction.axes))
        return g.logical_not(g.apply_over_axes(ops.ANY, g.logical_not(condition), over))

    def _get_double_zero_condition(self, node: Node, depth: int) -> Node:
        """Return the condition that `node` and its gradient are zero, as for a sum of squares."""
        g = self.g
        if not depth or not node.args or node not in self.active:
            return g.false
        if node not in self._double_zero_cache:
            self._double_zero_cache[node] = self._build_double_zero_condition(node, depth - 1)
        return self._double_zero_cache[node]

    def _build_double_zero_condition(self, node: Node, depth: int) -> Node:
        g, op = self.g, node.op
        if _is_square(node) or (op is ADD and all(map(_is_square, node.args))):
            return g.apply_comparison(EQUAL, node, g.zero)
        if op is SUM and _is_square(node.args[0]):
            return g.apply_comparison(EQUAL, node, g.zero)
        if op is ADD:
            condition = g.all_of(
                self._get_double_zero_condition(x, depth) for x in node.args if x in self.active
            )
            for offset in (x for x in node.args if x not in self.active):
                condition = self._conjoin_is_zero(condition, offset)
            return condition
        if Trait.MULTIPLICATION in op.traits:
            active_operands = [arg for arg in node.args if arg in self.active]
            if any(
                self._get_double_zero_condition(arg, depth) is not g.false
                for arg in active_operands
            ):
                return g.any_of(
                    self._get_double_zero_condition(arg, depth) for arg in active_operands
                )
            if len(active_operands) != 2 or depth == _MAX_NORM_DEPTH - 1:
                return g.false
            return g.all_of(g.apply_comparison(EQUAL, arg, g.zero) for arg in active_operands)
        if op not in (SUM, TAKE, NEG, DIV):
            return g.false
        inner = self._get_double_zero_condition(node.args[0], depth)
        if op is TAKE:
            return rebuild_node(g, node, (inner, *node.args[1:]))
        return self._build_for_all(inner, node) if op is SUM else inner


def _is_square(node: Node) -> bool:
    if node.op is not POW:
        return False
    base, exponent = node.args
    if exponent.op is not CONST:
        return base.op is ops.ABS
    return bool(exponent.value > 1 and (exponent.value % 2 == 0 or base.op is ops.ABS))


def _has_poles(node: Node) -> bool:
    if node.op is POW:
        return node.args[1].op is not CONST or node.args[1].value < 0
    return Trait.LOGARITHM in node.op.traits or (node.op is DIV and node.args[1].op is not CONST)


def relax_conditions(g: Graph, nodes: list[Node], active: Collection[Node]) -> dict[Node, Node]:
    """Map the guards of earlier sweeps to versions without the assumptions that `active` breaks."""
    relaxed: dict[Node, Node] = {}
    for node in nodes:
        if node.op is ASSUME_ZERO:
            if node.args[0] in active:
                relaxed[node] = g.false
        elif not relaxed.keys().isdisjoint(node.args) and (
            node.op.is_boolean or node not in active or node.op is TAKE
        ):
            relaxed[node] = rebuild_node(g, node, tuple(relaxed.get(x, x) for x in node.args))
    return relaxed
