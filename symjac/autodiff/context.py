"""Arithmetic on tangents and adjoints, in which an untaken branch contributes an exact zero.

The *support* of a derivative is a condition outside which it is zero. Multiplication keeps that
condition outermost, so a NaN or an infinity in the untaken branch is discarded by a select and
never multiplied by zero.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property

from symjac.autodiff.nonsmooth import NonsmoothProductRule
from symjac.autodiff.singularity_guards import SingularityAnalysis, relax_conditions
from symjac.ir import ops
from symjac.ir.builder import Graph
from symjac.ir.gather_scatter import IndexMap, build_scatter, build_take, rebuild_node
from symjac.ir.node import Index, Node, get_differentiable_operands, sort_indices, toposort_nodes
from symjac.ir.op import Trait
from symjac.ir.ops import ANY, CONST, NEG, SCATTER

type ProductRule = Callable[[Node, Node], Node]


class DifferentiationContext:
    """The state of one forward or reverse sweep over `roots`.

    `active` is the set of nodes that vary with `variables`, and `topological_order` lists those
    that are not variables. If `guarded` is false, results contain only the conditions of the
    user's own branches, as closed forms require. `product_rule` overrides the multiplication of
    derivatives.
    """

    def __init__(
        self,
        g: Graph,
        roots: Iterable[Node],
        variables: Iterable[Node],
        guarded: bool,
        product_rule: ProductRule | None = None,
    ) -> None:
        self.g, self.guarded = g, guarded
        self.active = active = set(variables)
        self.topological_order: list[Node] = []
        nodes = toposort_nodes(roots)
        for node in nodes:
            if not active.isdisjoint(node.args) and (
                node.op.partial is not None
                or not active.isdisjoint(get_differentiable_operands(node))
            ):
                active.add(node)
                self.topological_order.append(node)
        self._supports: dict[Node, Node] = {}
        self._singularities = SingularityAnalysis(g, nodes, active)
        self._relaxed_conditions = relax_conditions(g, nodes, active) if g.has_assumptions else {}
        has_steps = any(Trait.STEP in op.traits for op in {node.op for node in nodes})
        has_active_kinks = has_steps and any(
            Trait.KINK in node.op.traits for node in self.topological_order
        )
        if product_rule is None:
            product_rule = (
                NonsmoothProductRule(g, guarded).multiply_factors
                if has_active_kinks
                else g.mul_pair
            )
        self._multiply = product_rule

    @cached_property
    def _has_finite_partials(self) -> bool:
        """True if no partial derivative can be infinite, so a zero partial needs no guard."""
        return bool(self.topological_order) and all(
            Trait.FINITE_DERIVATIVE in node.op.traits
            or (node.op is ops.DIV and node.args[1] not in self.active)
            or (node.op is ops.POW and node.args[1].op is CONST and node.args[1].value >= 1)
            for node in self.topological_order
        )

    def build_partial(self, node: Node, operand_index: int) -> Node:
        """Return d node / d node.args[operand_index] for an elementwise `node`."""
        g, op = self.g, node.op
        assert op.partial is not None
        if op is ops.MUL or not self.guarded:
            return op.partial(g, node, operand_index)
        if op is ops.WHERE and node.args[0] in self._relaxed_conditions:
            node = g.make_node(op, (self._relaxed_conditions[node.args[0]], *node.args[1:]))
        partial, is_inactive = self._singularities.build_partial(node, operand_index)
        if op.guard is not None and not self._has_finite_partials:
            return g.select_or_zero(op.guard(g, node, operand_index), partial)
        return (
            partial
            if is_inactive is g.false
            else g.select_or_zero(g.logical_not(is_inactive), partial)
        )

    def split_support(self, node: Node) -> tuple[Node, Node]:
        """Return the support of `node` and its value on that support."""
        g = self.g
        inner = node.args[0] if node.op is NEG else node
        if g.is_select_or_zero(inner):
            condition, value = inner.args[:2]
            return condition, value if inner is node else g.neg(value)
        return self._supports.get(node, g.true), node

    def _record_support(self, node: Node, support: Node) -> Node:
        if self.guarded and support is not self.g.true:
            self._supports.setdefault(node, support)
        return node

    def multiply(self, weight: Node, derivative: Node) -> Node:
        """Return `weight * derivative`, restricted to the intersection of their supports."""
        g = self.g
        if not g.has_branches:
            return self._multiply(weight, derivative)
        weight_support, x = self.split_support(weight)
        derivative_support, y = self.split_support(derivative)
        support = g.all_of((derivative_support, weight_support))
        if weight.op is CONST and y is derivative:
            return self._record_support(g.mul_pair(x, y), support)
        return g.select_or_zero(support, self._multiply(x, y))

    def add_terms(self, terms: Sequence[Node]) -> Node:
        """Return the sum of `terms`, with one select for each condition and its negation."""
        g = self.g
        if len(terms) == 1:
            return terms[0]
        if not g.has_branches:
            return g.add(terms)
        groups: dict[Node, list[Node]] = {}
        supports = []
        for term in terms:
            support, value = self.split_support(term)
            supports.append(support)
            # A term that is already zero outside its support needs no second gate.
            groups.setdefault(g.true if value is term else support, []).append(value)
        support = g.any_of(supports)
        parts = []
        while groups:
            condition = next(iter(groups))
            inside, outside = groups.pop(condition), groups.pop(g.logical_not(condition), [])
            parts.append(g.where(condition, g.add(inside), g.add(outside)))
        return self._record_support(g.add(parts), support)

    def build_where(self, condition: Node, taken: Node, otherwise: Node) -> Node:
        """Return the derivative of a select whose branches have these derivatives."""
        g = self.g
        if condition.op is ops.TAKE and condition.args[0] in self._relaxed_conditions:
            body, *positions = condition.args
            condition = rebuild_node(g, condition, (self._relaxed_conditions[body], *positions))
        condition = self._relaxed_conditions.get(condition, condition)
        branches = [(condition, taken), (g.logical_not(condition), otherwise)]
        support = g.any_of(
            g.all_of((guard, self.split_support(value)[0]))
            for guard, value in branches
            if value is not g.zero
        )
        return self._record_support(g.where(condition, taken, otherwise), support)

    def build_take(self, derivative: Node, reads: IndexMap) -> Node:
        """Gather `derivative` and its support at the positions in `reads`."""
        g = self.g
        support, value = self.split_support(derivative)
        if value is not derivative and support.free.isdisjoint(reads):
            return g.select_or_zero(support, build_take(g, value, reads))
        return self._record_support(build_take(g, derivative, reads), build_take(g, support, reads))

    def build_scatter(self, derivative: Node, over: Collection[Index], writes: IndexMap) -> Node:
        """Scatter-add `derivative` to `writes`, summing over `over`. Empty `writes` give a sum."""
        g = self.g
        if not over and not writes:
            return derivative
        support, value = self.split_support(derivative)
        if value is not derivative and support.free.isdisjoint(over):
            return g.select_or_zero(support, build_scatter(g, value, over, writes))
        result = build_scatter(g, derivative, over, writes)
        if not self.guarded:
            return result
        if not writes:
            result_support = g.apply_over_axes(
                ANY, support, sort_indices(support.free.intersection(over))
            )
        elif support is g.true and result.op is not SCATTER:
            return result
        else:
            # Entries that receive no contribution are also outside the support.
            g.has_branches = True
            result_support = g.less_than(
                g.zero, build_scatter(g, g.select_or_zero(support, g.one), over, writes)
            )
        return self._record_support(result, result_support)
