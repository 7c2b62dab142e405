"""Taylor-mode differentiation: propagate truncated power series through the IR.

Let y_n be the terms of y of total degree n. The chain rule for the Euler operator, which multiplies
each term by its degree, gives n·y_n = Σ_j j·x_j·(dy/dx)_(n-j), where dy/dx is a node with its own
series. No high-order derivative is formed, and each operation needs only its first-order rule.
"""

import operator
from collections.abc import Iterable
from fractions import Fraction

from symjac.autodiff.context import DifferentiationContext, ProductRule
from symjac.autodiff.expansion_point import Point, PointEvaluator
from symjac.autodiff.jacobian import Mode
from symjac.autodiff.nonsmooth import NonsmoothProductRule
from symjac.errors import InputError
from symjac.ir import elementary, ops
from symjac.ir.affine import get_integer_value, infer_position_bounds, is_in_range
from symjac.ir.block_tensor import Tensor, rewrite_nodes, rewrite_tensor
from symjac.ir.builder import Graph
from symjac.ir.node import Node, by_id, get_differentiable_operands, toposort_nodes
from symjac.ir.op import LinearMap, Trait
from symjac.ir.ops import ADD, DIV, MUL, NEG, POW
from symjac.rewrite.collect_terms import TermCollector

# An exponent for each monomial variable. The other variables are part of the coefficient.
type Monomial = tuple[int, ...]
# The terms of one total degree.
type HomogeneousTerms = dict[Monomial, Node]

# The limit on the total power of x - at that is cancelled from removable singularities.
_MAX_CANCELLED_DEGREE = 16


class TaylorExpansion:
    """The truncated power series of nodes about `point`.

    Monomials have one exponent for each of `monomial_variables`. `evaluator` overrides the
    evaluation of nodes at `point`, and `product_rule` overrides the multiplication of terms.
    """

    def __init__(
        self,
        g: Graph,
        point: Point,
        monomial_variables: list[Node],
        mode: Mode,
        *,
        evaluator: PointEvaluator | None = None,
        product_rule: ProductRule | None = None,
    ) -> None:
        self.g = g
        self.evaluator = PointEvaluator(g, point) if evaluator is None else evaluator
        self.context = DifferentiationContext(
            g, (), (), guarded=mode is Mode.NUMERIC, product_rule=product_rule
        )
        self._constant_monomial = (0,) * len(monomial_variables)
        self._series: dict[Node, list[HomogeneousTerms]] = {}
        self._input_tangents: dict[Node, HomogeneousTerms] = {
            leaf: {tuple(int(leaf is other) for other in monomial_variables): g.one}
            if leaf in monomial_variables
            else {self._constant_monomial: g.subtract(leaf, at)}
            for leaf, at in point.items()
        }
        self._jvp_terms: dict[Node, list[tuple[Node, LinearMap]]] = {}

    def compute_series(self, roots: Iterable[Node], order: int) -> list[list[HomogeneousTerms]]:
        """Return the terms of each of `roots`, listed by degree from 0 to `order`."""
        roots = list(roots)
        required_degrees = self.compute_required_degrees(roots, order)
        for degree in range(1, order + 1):
            nodes = [node for node in required_degrees if required_degrees[node] >= degree]
            for node in sorted(nodes, key=by_id):
                self._series[node].append(self._compute_terms(node, degree))
        return [self._series[root] for root in roots]

    def compute_required_degrees(self, roots: list[Node], order: int) -> dict[Node, int]:
        """Return the degree required of each node. Raise `InputError` if one is singular."""
        # A node that first occurs in a k-th derivative is required to degree order - k.
        required_degrees: dict[Node, int] = {}
        frontier = roots
        for degree in range(order, -1, -1):
            new_nodes = self._initialize_series(frontier, order - degree)
            active_nodes = [node for node in new_nodes if node in self.evaluator.active]
            required_degrees |= dict.fromkeys(active_nodes, degree)
            if degree > 0:
                frontier = [
                    linear_map.weight
                    for node in active_nodes
                    for _, linear_map in self._get_jvp_terms(node)
                ]
        return required_degrees

    def _initialize_series(self, roots: list[Node], derivative_order: int) -> list[Node]:
        """Set the constant term of each new node under `roots`, and return those nodes.

        Untaken branches are skipped. `derivative_order` is used in the error message.
        """
        values = self.evaluator.evaluate_nodes(roots)
        if None in values:
            raise _make_singularity_error(derivative_order)
        new_nodes, pending = [], list(roots)
        while pending:
            node = pending.pop()
            if node not in self._series:
                value = self.evaluator.node_values[node] or self.g.zero
                self._series[node] = [
                    {} if value is self.g.zero else {self._constant_monomial: value}
                ]
                new_nodes.append(node)
                if node in self.evaluator.active:
                    pending += [node.args[k] for k in self.evaluator.get_live_operand_indices(node)]
        return new_nodes

    def _get_jvp_terms(self, node: Node) -> list[tuple[Node, LinearMap]]:
        """Return (operand, linear map) for each term of the JVP of `node` in an active operand."""
        if node not in self._jvp_terms:
            active_indices = [
                k
                for k in self.evaluator.get_live_operand_indices(node)
                if node.args[k] in self.evaluator.active
            ]
            if node.op.partial is not None:
                jvp_terms = [
                    (node.args[k], LinearMap(self.context.build_partial(node, k)))
                    for k in active_indices
                ]
            else:
                jvp_terms = [
                    (operand, linear_map)
                    for k, operand in enumerate(get_differentiable_operands(node))
                    if k in active_indices and node.op.jvp is not None
                    for linear_map in node.op.jvp(self.g, node, k)
                ]
            self._jvp_terms[node] = jvp_terms
        return self._jvp_terms[node]

    def _compute_terms(self, node: Node, degree: int) -> HomogeneousTerms:
        """Return the terms of `node` of total degree `degree`, from those of lower degree."""
        g, context = self.g, self.context
        if node in self._input_tangents:
            return self._input_tangents[node] if degree == 1 else {}
        terms: dict[Monomial, list[Node]] = {}
        for operand, linear_map in self._get_jvp_terms(node):
            for weight_degree, weights in enumerate(self._series[linear_map.weight][:degree]):
                if not weights:
                    continue
                operand_terms = self._series[operand][degree - weight_degree]
                if not operand_terms:
                    continue
                degree_ratio = g.const(Fraction(degree - weight_degree, degree))
                for exponents, coefficient in operand_terms.items():
                    if linear_map.gather_map:
                        coefficient = context.build_take(coefficient, linear_map.gather_map)
                    coefficient = context.multiply(degree_ratio, coefficient)
                    for weight_exponents, weight in weights.items():
                        monomial = tuple(map(operator.add, exponents, weight_exponents))
                        term = context.build_scatter(
                            context.multiply(weight, coefficient),
                            linear_map.summed_axes,
                            linear_map.scatter_map,
                        )
                        terms.setdefault(monomial, []).append(term)
        sums = ((monomial, context.add_terms(parts)) for monomial, parts in terms.items())
        return {monomial: total for monomial, total in sums if total is not g.zero}


def expand_across_kinks(
    g: Graph,
    point: Point,
    monomial_variables: list[Node],
    mode: Mode,
    roots: list[Node],
    order: int,
) -> tuple[list[list[HomogeneousTerms]], PointEvaluator]:
    """Return the series of each of `roots`, and the evaluator that was used.

    Derivatives at a kink are multiplied by `NonsmoothProductRule`, as in a Hessian.
    """
    evaluator = PointEvaluator(g, point)
    if not any(Trait.KINK in node.op.traits for node in toposort_nodes(roots)):
        expansion = TaylorExpansion(g, point, monomial_variables, mode, evaluator=evaluator)
        return expansion.compute_series(roots, order), evaluator
    expansion = TaylorExpansion(
        g,
        point,
        monomial_variables,
        mode,
        evaluator=PointEvaluator(g, point, preserve_steps=True),
        product_rule=NonsmoothProductRule(g, mode is Mode.NUMERIC).multiply_factors,
    )
    series = expansion.compute_series(roots, order)

    def evaluate_step(node: Node) -> Node:
        if Trait.STEP not in node.op.traits:
            return node
        return evaluator.evaluate_nodes([node])[0] or node

    terms = [x for parts in series for part in parts for x in part.values()]
    replacements = rewrite_nodes(g, terms, evaluate_step)
    evaluated_series = [
        [{monomial: replacements.get(x, x) for monomial, x in part.items()} for part in parts]
        for parts in series
    ]
    return evaluated_series, expansion.evaluator


def _make_singularity_error(derivative_order: int) -> InputError:
    quantity = f"derivative of order {derivative_order}" if derivative_order else "value"
    remedy = f"an order below {derivative_order} or " if derivative_order else ""
    return InputError(
        f"there is no Taylor polynomial at this point, where a part of the function has no "
        f"finite real {quantity}; choose {remedy}another point"
    )


def build_horner_form(
    g: Graph, parts: list[HomogeneousTerms], monomial_variables: list[Node], point: Point
) -> Node:
    """Return the polynomial with the terms `parts` in Horner form, nested by variable."""
    coefficients: HomogeneousTerms = {}
    for part in reversed(parts):
        for monomial, coefficient in part.items():
            coefficients[monomial] = g.add((coefficients.get(monomial, g.zero), coefficient))
    for leaf in reversed(monomial_variables):
        offset = g.subtract(leaf, point[leaf])
        groups: dict[Monomial, dict[int, Node]] = {}
        for monomial, coefficient in coefficients.items():
            groups.setdefault(monomial[:-1], {})[monomial[-1]] = coefficient
        coefficients = dict.fromkeys(groups, g.zero)
        for prefix, by_power in groups.items():
            for power in range(max(by_power), -1, -1):
                coefficients[prefix] = g.add(
                    (g.mul_pair(coefficients[prefix], offset), by_power.get(power, g.zero))
                )
    return coefficients.get((), g.zero)


def localize_at_point(g: Graph, value: Tensor, point: Point, order: int) -> Tensor:
    """Return `value` specialised to a punctured neighbourhood of `point`, up to `order`.

    A condition such as Eq(x, 0) is false there. The xⁱ of a power series is split into one case for
    each low exponent, because its derivative i·xⁱ⁻¹ would be 0·∞.
    """
    evaluator = PointEvaluator(g, point)

    def localize_node(node: Node) -> Node:
        if (
            node.op is ops.EQUAL
            and evaluator.evaluate_nodes([node])[0] is g.true
            and node in evaluator.active
        ):
            return g.false
        if node.op is elementary.PREFER_STABLE_FORM:
            return node.args[0] if evaluator.evaluate_nodes(node.args)[0] else g.false
        if (
            node.op is POW
            and node.args[1].free
            and evaluator.evaluate_nodes(node.args)[0] is g.zero
        ):
            base, power = node.args
            limits = infer_position_bounds(g, power)
            min_exponent = get_integer_value(limits[0]) if limits else None
            if min_exponent is not None and min_exponent < 0:
                raise _make_singularity_error(0)
            if limits and is_in_range(g, power, g.add((limits[1], g.one))):
                low_exponents = map(g.const, range(order + _MAX_CANCELLED_DEGREE + 1))
                return g.add(
                    [
                        g.select_or_zero(g.apply_comparison(ops.EQUAL, power, k), g.power(base, k))
                        for k in low_exponents
                    ]
                )
        return node

    return rewrite_tensor(g, value, localize_node)


def cancel_removable_singularities(g: Graph, value: Tensor, point: Point, order: int) -> Tensor:
    """Cancel each 0/0 in the univariate `value`, such as sin(x)/x at 0, up to `order`."""
    evaluator, collector, leaves = PointEvaluator(g, point), TermCollector(g, ()), list(point)
    poles: dict[Node, tuple[Node, Node]] = {}
    remaining_degree = _MAX_CANCELLED_DEGREE

    def cancel_pole(node: Node) -> Node:
        nonlocal remaining_degree
        if evaluator.evaluate_nodes([node])[0] is not None:
            return node
        ratio = _split_fraction(g, node, poles)
        if ratio is None or None in evaluator.evaluate_nodes(ratio):
            return node
        expansion = TaylorExpansion(g, point, leaves, Mode.CLOSED)
        numerator, denominator = (
            [collector.collect_terms(g.add(part.values())) for part in parts]
            for parts in expansion.compute_series(ratio, order + remaining_degree)
        )
        leading_degree = next(
            (k for k, x in enumerate(denominator[: remaining_degree + 1]) if x is not g.zero), None
        )
        if leading_degree is None or any(x is not g.zero for x in numerator[:leading_degree]):
            poles[node] = ratio  # This pole may cancel against another in a later node.
            return node
        remaining_degree -= leading_degree
        shifted: list[list[HomogeneousTerms]] = [
            [{(k,): x} for k, x in enumerate(series[leading_degree:])]
            for series in (numerator, denominator)
        ]
        return g.divide(*(build_horner_form(g, parts, leaves, point) for parts in shifted))

    return rewrite_tensor(g, value, cancel_pole)


def _split_fraction(
    g: Graph, node: Node, poles: dict[Node, tuple[Node, Node]]
) -> tuple[Node, Node] | None:
    """Return `node` as (numerator, denominator), or None if it is not a rational operation."""
    if Trait.HAS_POLES in node.op.traits and node.op.quotient:
        numerator, denominator = (
            g.apply_op(op, *node.args) if op else g.one for op in node.op.quotient
        )
        return numerator, denominator
    if node.op not in (ADD, MUL, NEG, DIV, POW):
        return None
    (numerator, denominator), *others = (poles.get(arg, (arg, g.one)) for arg in node.args)
    if node.op is POW:
        if (power := get_integer_value(node.args[1])) is None:
            return None
        numerator, denominator = (
            g.power(base, g.const(abs(power))) for base in (numerator, denominator)
        )
        return (numerator, denominator) if power > 0 else (denominator, numerator)
    if node.op is DIV:
        other_numerator, other_denominator = others[0]
        return g.mul_pair(numerator, other_denominator), g.mul_pair(denominator, other_numerator)
    for other_numerator, other_denominator in others:
        if node.op is ADD:
            numerator = g.add(
                (g.mul_pair(numerator, other_denominator), g.mul_pair(other_numerator, denominator))
            )
        else:
            numerator = g.mul_pair(numerator, other_numerator)
        denominator = g.mul_pair(denominator, other_denominator)
    return g.neg(numerator) if node.op is NEG else numerator, denominator
