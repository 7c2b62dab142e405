"""The product rule for step functions at their discontinuity.

At a kink, the derivative of Abs, Max or Min is the mean of its one-sided limits. A product of such
derivatives is the mean of the one-sided products, not the product of the means: sign(x)·sign(x) is
1 at x = 0. A function that is smooth across the kink, such as cos|x|, therefore has its exact
derivatives there.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from symjac.ir import ops
from symjac.ir.builder import Graph
from symjac.ir.gather_scatter import get_attribute_indices, rebuild_node
from symjac.ir.node import Node, by_id
from symjac.ir.op import Kind, Trait
from symjac.ir.ops import ABS_DERIVATIVE, ADD, MAX_DERIVATIVE, NEG, SIGN, WHERE
from symjac.ir.trampoline import Trampoline, map_recursive, run_trampoline
from symjac.rewrite.product_form import FormAnalysis

_LINEAR_OPS = frozenset(
    (ADD, NEG, ops.MUL, ops.DIV, ops.SCALE, WHERE, ops.SUM, ops.TAKE, ops.SCATTER)
)
# The limit on kinks tracked per node, which keeps the cost linear in the depth of a network.
_MAX_KINKS = 3


class _StepDependencies(NamedTuple):
    """The kinks at which a node is discontinuous.

    `derivative_steps` is the subset of `steps` that comes from differentiation, as opposed to a
    step function that the user wrote.
    """

    steps: frozenset[Node] = frozenset()
    derivative_steps: frozenset[Node] = frozenset()


_NO_STEPS = _StepDependencies()


class NonsmoothProductRule:
    """Multiplication that averages one-sided limits at the kinks that both factors share.

    A kink is identified by a node that is zero on it. `numeric` allows results that are unreadable
    as closed forms.
    """

    def __init__(self, g: Graph, numeric: bool) -> None:
        self.g, self.numeric = g, numeric
        self._factoriser = FormAnalysis(g, numeric=False)
        self._canonical_kinks: dict[frozenset[tuple[Node, Fraction]], tuple[Node, bool]] = {}
        self._dependencies: dict[Node, _StepDependencies] = {}
        self._limits: dict[tuple[Node, Node, bool], Node] = {}

    def multiply_factors(self, x: Node, y: Node) -> Node:
        """Return `x * y`, averaged over both sides of each shared kink."""
        x_kinks = run_trampoline(self._compute_dependencies, x, self._dependencies)
        if not x_kinks.steps:
            return self.g.mul_pair(x, y)
        y_kinks = run_trampoline(self._compute_dependencies, y, self._dependencies)
        if x_kinks.steps.isdisjoint(y_kinks.steps):
            return self.g.mul_pair(x, y)
        shared_kinks = x_kinks.derivative_steps & y_kinks.steps
        shared_kinks |= x_kinks.steps & y_kinks.derivative_steps
        return self._average_one_sided_products(x, y, sorted(shared_kinks, key=by_id))

    def _average_one_sided_products(self, x: Node, y: Node, kinks: Sequence[Node]) -> Node:
        g = self.g
        if not kinks:
            return g.mul_pair(x, y)
        kink, *others = kinks
        above, below = (
            self._average_one_sided_products(
                self._get_one_sided_limit(x, kink, side),
                self._get_one_sided_limit(y, kink, side),
                others,
            )
            for side in (True, False)
        )
        if above is below:
            return above
        if above is g.neg(below):
            return g.mul_pair(g.apply_op(ABS_DERIVATIVE, kink), above)
        if not self.numeric:
            return g.mul_pair(x, y)
        sides = (kink, above), (g.neg(kink), below)
        return g.add([g.mul_pair(g.apply_op(MAX_DERIVATIVE, side), value) for side, value in sides])

    def _get_canonical_kink(self, operand: Node) -> tuple[Node, bool]:
        """Return the canonical kink at `operand` = 0, and whether it has the sign of `operand`."""
        terms = self._factoriser.get_linear_form(operand, depth=3) or {operand: 1}
        scale = Fraction(terms[min(terms, key=by_id)])
        key = frozenset((term, Fraction(weight) / scale) for term, weight in terms.items())
        kink, has_positive_scale = self._canonical_kinks.setdefault(key, (operand, scale > 0))
        return kink, has_positive_scale == (scale > 0)

    def _compute_dependencies(self, node: Node) -> Trampoline:
        """Compute the `_StepDependencies` of `node`, yielding each operand to recurse on."""
        op = node.op
        if Trait.STEP in op.traits and (self.numeric or op in (SIGN, ABS_DERIVATIVE)):
            kinks = frozenset(self._get_canonical_kink(*node.args)[:1])
            return _StepDependencies(
                kinks, kinks if op in (ABS_DERIVATIVE, MAX_DERIVATIVE) else frozenset()
            )
        if op not in _LINEAR_OPS:
            return _NO_STEPS
        parts = []
        for operand in _get_linear_operands(node):
            may_carry_step = operand.op in _LINEAR_OPS or Trait.STEP in operand.op.traits
            if may_carry_step and (part := (yield operand)).steps:
                parts.append(part)
        if not parts or (len(parts) == 1 and op.kind is Kind.ELEMENTWISE):
            return parts[0] if parts else _NO_STEPS
        # Drop the operands with the most kinks: they are the oldest, so any cancellation is done.
        while True:
            steps = frozenset().union(*(part.steps for part in parts))
            if len(steps) <= _MAX_KINKS:
                break
            max_count = max(len(part.steps) for part in parts)
            parts = [part for part in parts if len(part.steps) < max_count]
        if op.kind is not Kind.ELEMENTWISE:
            steps = frozenset(x for x in steps if x.free.isdisjoint(get_attribute_indices(node)))
        return _StepDependencies(
            steps, steps & frozenset().union(*(part.derivative_steps for part in parts))
        )

    def _get_one_sided_limit(self, node: Node, kink: Node, is_above: bool) -> Node:
        """Return the limit of `node` at `kink`, from above if `is_above`, else from below."""
        run_trampoline(self._compute_dependencies, node, self._dependencies)
        limit: Node = run_trampoline(
            self._compute_one_sided_limit, (node, kink, is_above), self._limits
        )
        return limit

    def _compute_one_sided_limit(self, key: tuple[Node, Node, bool]) -> Trampoline:
        g, (node, kink, is_above) = self.g, key
        if kink not in self._dependencies.get(node, _NO_STEPS).steps:
            return node
        if Trait.STEP in node.op.traits:
            if self._get_canonical_kink(*node.args)[1] == is_above:
                return g.one
            return g.minus_one if node.op in (SIGN, ABS_DERIVATIVE) else g.zero
        args = yield from map_recursive((arg, kink, is_above) for arg in _get_linear_operands(node))
        args += node.args[len(args) :]
        return _rebuild_with_factored_sign(g, node, args)


def _get_linear_operands(node: Node) -> tuple[Node, ...]:
    """Return the operands of `node` except a divisor, which may be zero on the inactive side."""
    return node.args[:1] if node.op is ops.DIV else node.args


def _rebuild_with_factored_sign(g: Graph, node: Node, args: Sequence[Node]) -> Node:
    """Rebuild `node` on `args` with the sign factored out, so opposite limits differ by a NEG."""
    linear_indices: Sequence[int]
    if node.op is ADD:
        linear_indices = range(len(args))
    elif node.op is WHERE:
        linear_indices = (1, 2)
    else:
        linear_indices = (0,)
    leading_term = next((args[k] for k in linear_indices if args[k] is not g.zero), g.zero)
    if leading_term.op is not NEG and not (leading_term.op is ops.CONST and leading_term.value < 0):
        return rebuild_node(g, node, tuple(args))
    return g.neg(
        rebuild_node(
            g, node, tuple(g.neg(x) if k in linear_indices else x for k, x in enumerate(args))
        )
    )
