"""Product forms and linear forms of nodes, and the analysis that the stabilizing rewrites share.

A product form keeps all exponentials in one exponent, in which large terms can cancel.
"""

import math
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

from symjac.ir import elementary, ops
from symjac.ir.affine import get_integer_value
from symjac.ir.builder import Graph
from symjac.ir.node import Constant, Node
from symjac.ir.op import Op, Trait
from symjac.ir.ops import ADD, CONST, DIV, EXP, MUL, NEG, POW, TAKE

# Nonzero coefficients by term. The key of the constant term is the node for 1.
type LinearForm = dict[Node, Constant]
# A larger product is one opaque factor, so that the cost stays linear in a heavily shared graph.
_MAX_FACTORS = 64


class ProductForm(NamedTuple):
    """scale · Π baseᵖᵒʷᵉʳ · exp(exponent)"""

    scale: Constant
    powers: dict[Node, int]
    exponent: LinearForm

    def multiply_by(self, other: ProductForm, power: int = 1) -> ProductForm:
        """Return self · otherᵖᵒʷᵉʳ."""
        scale = self.scale
        if other.scale != 1:
            scale = Fraction(scale) * Fraction(other.scale) ** power
            if float in (type(self.scale), type(other.scale)) and 1e-300 < abs(scale) < 1e300:
                scale = float(scale)
        return ProductForm(
            scale,
            add_scaled(self.powers, other.powers, power),
            add_scaled(self.exponent, other.exponent, power),
        )

    def drop_factor(self, base: Node) -> ProductForm:
        return self._replace(powers={x: k for x, k in self.powers.items() if x is not base})


class ErfDifference(NamedTuple):
    """scale · (erf(end) - erf(start))"""

    scale: Constant
    start: Node
    end: Node


ONE = ProductForm(1, {}, {})


def make_constant(value: Constant) -> ProductForm:
    return ProductForm(value, {}, {})


def make_factor(base: Node) -> ProductForm:
    return ProductForm(1, {base: 1}, {})


def make_exponential(exponent: LinearForm) -> ProductForm:
    return ProductForm(1, {}, exponent)


def add_scaled(
    first: dict[Node, Any], second: Mapping[Node, Any], weight: Constant = 1
) -> dict[Node, Any]:
    """Return first + weight·second, without zero entries. Neither argument is mutated."""
    if not second:
        return first
    total = dict(first)
    for node, value in second.items():
        if coefficient := total.get(node, 0) + weight * value:
            total[node] = coefficient
        else:
            total.pop(node, None)
    return total


def compute_log_abs(value: Constant) -> float:
    """Return log |value|, also for a `value` outside the range of floats."""
    numerator, denominator = abs(Fraction(value)).as_integer_ratio()
    if abs(numerator.bit_length() - denominator.bit_length()) < 1000:
        return math.log(numerator / denominator)
    return math.log(numerator) - math.log(denominator)


def is_power_of_constant(node: Node) -> bool:
    if node.op is not POW or node.args[0].op is not CONST:
        return False
    return bool(node.args[0].value > 0 and node.args[0].value != 1)


def is_shift(node: Node) -> bool:
    """Return True if `node` is the shift of a log-sum-exp, up to a sign and a gather."""
    node = ops.strip_negation(node)
    return (node.args[0] if node.op is TAKE else node).op is elementary.STOP_GRADIENT


class FormAnalysis:
    """The analysis of one pass over graph `g`: product forms, linear forms, growth and tails.

    Every stabilizing rewrite takes it as an argument. Only `numeric` allows forms that are hard
    to read as formulas.
    """

    def __init__(self, g: Graph, numeric: bool) -> None:
        self.g, self.numeric = g, numeric
        self._product_forms: dict[Node, ProductForm] = {}
        # (c, z) for each exponent z·log(c) that stands for cᶻ, which is exact only as a power.
        self.constant_powers: dict[Node, tuple[Node, Node]] = {}
        # The original operand of each rewritten logarithm of a sum.
        self.log_operands: dict[Node, ProductForm] = {}
        # The nesting depth of exponentials in each node that can overflow.
        self.growth_depths: dict[Node, int] = {}
        # The rescaled form of each such node.
        self.rescaled_bases: dict[Node, ProductForm] = {}
        # m - 1 for each shifted sum m that is close to 1 when its exponentials are small.
        self.log1p_operands: dict[Node, Node] = {}

    # From nodes to forms

    def get_product_form(self, node: Node, depth: int = 3) -> ProductForm:
        """Return the cached product form of `node`, or factorize it to at most `depth` levels."""
        if node not in self._product_forms:
            if not depth:
                return make_factor(node)
            product = self._factorize_node(node, depth - 1)
            factor_count = sum(map(abs, product.powers.values())) + len(product.exponent)
            if factor_count > _MAX_FACTORS and node.op is not EXP:
                product = make_factor(node)
            self._product_forms[node] = product
        return self._product_forms[node]

    def _factorize_node(self, node: Node, depth: int) -> ProductForm:
        op, args = node.op, node.args
        if op is CONST and node.value:
            return ProductForm(node.value, {}, {})
        if op is EXP:
            return make_exponential(self.get_linear_form(args[0]))
        if op is NEG:
            operand = self.get_product_form(args[0], depth + 1)
            return operand._replace(scale=-operand.scale)
        if op is MUL or op is DIV or op is ops.SCALE:
            product = self.get_product_form(args[0], depth)
            sign = -1 if op is DIV else 1
            for arg in args[1:]:
                product = product.multiply_by(self.get_product_form(arg, depth), sign)
            return product
        if op is POW and (power := get_integer_value(args[1])) and abs(power) <= _MAX_FACTORS:
            return ONE.multiply_by(self.get_product_form(args[0], depth), power)
        if self.numeric and is_power_of_constant(node):
            z = self.build_sum(self.get_linear_form(args[1]))
            exponent = self.g.mul_pair(self.g.apply_op(ops.LOG, args[0]), ops.strip_negation(z))
            self.constant_powers[exponent] = args[0], ops.strip_negation(z)
            return make_exponential({exponent: -1 if z.op is NEG else 1})
        if op.quotient and op.quotient[0] is None and Trait.HYPERBOLIC in op.quotient[1].traits:
            return ProductForm(1, {self.g.apply_op(op.quotient[1], *args): -1}, {})
        return make_factor(node)

    def record_product_form(self, node: Node, original: ProductForm) -> Node:
        """Cache `original` as the product form of the rewritten `node`, and return `node`.

        Later rewrites then start from the user's form, in which more may cancel.
        """
        if node.args:
            self._product_forms[node] = original
            if node.op is ops.NEG:
                self._product_forms[node.args[0]] = original._replace(scale=-original.scale)
        return node

    def get_linear_form(self, node: Node, depth: int = 2) -> LinearForm:
        """Return the linear form of `node`, flattening at most `depth` levels of sums."""
        op, args = node.op, node.args
        if op is CONST:
            return {self.g.one: node.value} if node.value else {}
        if node in self.log_operands:
            return {node: 1}
        if op is NEG:
            return add_scaled({}, self.get_linear_form(args[0], depth), -1)
        if op is MUL and len(args) == 2 and args[0].op is CONST:
            return {args[1]: args[0].value}
        if op is not ADD or not depth:
            return {node: 1}
        total: LinearForm = {}
        for arg in args:
            for term, weight in self.get_linear_form(arg, depth - 1).items():
                total[term] = total.get(term, 0) + weight
        return {term: weight for term, weight in total.items() if weight}

    # From forms to nodes

    def build_sum(self, form: LinearForm) -> Node:
        """Return the node of `form`. Opposite forms share a node, and shifts are added last."""
        shifts = [term for term in form if is_shift(term)]
        unshifted = self._build_signed_sum(form, form.keys() - shifts)
        if not shifts:
            return unshifted
        return self.g.add((unshifted, self._build_signed_sum(form, shifts)))

    def _build_signed_sum(self, form: LinearForm, selected_terms: Iterable[Node]) -> Node:
        g = self.g
        terms = sorted(selected_terms, key=lambda term: (term is g.one, term.id))
        sign = -1 if terms and form[terms[0]] < 0 else 1
        total = g.add([g.mul_pair(g.const(sign * form[term]), term) for term in terms])
        return total if sign == 1 else g.neg(total)

    def build_mantissa(self, product: ProductForm) -> Node:
        """Return the node of `product` without its exponential."""
        return self.build_product(product._replace(exponent={}))

    def build_product(self, product: ProductForm, exp_op: Op = EXP) -> Node:
        """Return the node of `product`, with `exp_op` as its exponential."""
        g = self.g
        numerator = [g.power(x, g.const(k)) for x, k in product.powers.items() if k > 0]
        if product.exponent:
            numerator.append(g.apply_op(exp_op, self.build_sum(product.exponent)))
        result = g.mul(numerator)
        for base, power in product.powers.items():
            if power < 0:
                result = g.divide(result, g.power(base, g.const(-power)))
        return g.mul_pair(g.const(product.scale), result)

    # Growth: factors that can overflow although the result would not

    def get_growth_depth(self, base: Node) -> int:
        """Return the nesting depth of exponentials in `base`, or 0 if it has none."""
        return 1 if Trait.HYPERBOLIC in base.op.traits else self.growth_depths.get(base, 0)

    def is_exponential(self, product: ProductForm) -> bool:
        return bool(product.exponent) or any(map(self.get_growth_depth, product.powers))

    def has_constant_power(self, product: ProductForm) -> bool:
        """Return True if `product` has a power such as 2ⁿ, which may have to stay an integer."""
        return not self.constant_powers.keys().isdisjoint(product.exponent)

    def get_exponential_terms(self, base: Node) -> list[ProductForm]:
        """Return the terms of `base` if it is an unrolled sum with exponential growth, else []."""
        if base.op is ops.EXPM1 and self.get_growth_depth(base):
            return [make_constant(-1), make_exponential(self.get_linear_form(base.args[0]))]
        if base.op is elementary.POWER_MINUS_ONE and self.get_growth_depth(base):
            return [make_constant(-1), self.get_product_form(base.args[0])]
        if base.op is ADD and self.get_growth_depth(base):
            return list(map(self.get_product_form, base.args))
        return []

    # Tails: factors that can underflow although their logarithm would not

    def is_tail(self, base: Node) -> bool:
        """Return True if `numeric` and `base` is erfc or a difference of error functions."""
        if not self.numeric:
            return False
        return Trait.ERFC in base.op.traits or self.match_erf_difference(base) is not None

    def match_erf_difference(self, base: Node) -> ErfDifference | None:
        """Return `base` as a difference of error functions, or None if it is not one."""
        if base.op is not ADD or len(base.args) != 2:
            return None
        first, second = map(self.get_product_form, base.args)
        if first.exponent or second.exponent:
            return None
        if len(first.powers) != 1 or len(second.powers) != 1:
            return None
        ((a, first_power),) = first.powers.items()
        ((b, second_power),) = second.powers.items()
        if a.op is not b.op or first_power != 1 or second_power != 1:
            return None
        if Trait.ERF in a.op.traits and abs(first.scale) == abs(second.scale):
            start = self.g.neg(*a.args) if first.scale == second.scale else a.args[0]
            return ErfDifference(second.scale, start, b.args[0])
        if Trait.ERFC in a.op.traits and first.scale == -second.scale:
            return ErfDifference(first.scale, a.args[0], b.args[0])
        return None
