"""Identities for sums whose terms cancel, such as exp(z) - 1 = expm1(z)."""

from collections.abc import Hashable, Iterator

import sympy as sp

from symjac.ir import ops
from symjac.ir.builder import Graph
from symjac.ir.elementary import POWER_MINUS_ONE, get_base_and_exponent, is_one_plus
from symjac.ir.node import Node
from symjac.ir.op import Op, Trait
from symjac.ir.ops import CONST, POW, SIGMOID, TANH
from symjac.rewrite.erfc_asymptotics import get_error_function_op, is_error_function
from symjac.rewrite.log_product import expand_log
from symjac.rewrite.product_form import (
    ONE,
    FormAnalysis,
    LinearForm,
    ProductForm,
    add_scaled,
    make_constant,
    make_exponential,
)

# (p, f, z, c) such that term + p = c·p·f(z). If f is sinh, it stands for sinh².
type _Identity = tuple[ProductForm, Op, Node | LinearForm, float]


def get_product_key(product: ProductForm) -> Hashable:
    return product.scale, frozenset(product.powers.items()), frozenset(product.exponent.items())


def may_be_near_one(node: Node) -> bool:
    """Return True for xʸ and (1 + x)ᶜ. Squares and reciprocals are too common to justify a pass."""
    if node.op is not POW or node.args[0].op is CONST:
        return False
    base, exponent = node.args
    return exponent.op is not CONST or (is_one_plus(base) and exponent.value not in (2, -1, -2))


def find_cancelling_terms(analysis: FormAnalysis, term: ProductForm) -> Iterator[_Identity]:
    """Yield an identity for each term p that would cancel against `term`."""
    g, numeric = analysis.g, analysis.numeric
    negated = term._replace(scale=-term.scale)
    if term.exponent and not analysis.has_constant_power(term):
        yield negated._replace(exponent={}), ops.EXPM1, term.exponent, -1
    elif len(term.exponent) == 1:
        ((exponent, weight),) = term.exponent.items()
        base, z = analysis.constant_powers[exponent]
        power_node = g.power(base, g.mul_pair(g.const(weight), z))
        yield negated._replace(exponent={}), POWER_MINUS_ONE, power_node, -1
    for base, power in term.powers.items():
        if base.op is SIGMOID and power == 1:
            yield negated.drop_factor(base), SIGMOID, g.neg(base.args[0]), 1
        elif base.op is ops.COSH and power == 1 and numeric:
            yield negated.drop_factor(base), ops.SINH, {base.args[0]: 0.5}, -2
        elif base.op is TANH and power == 2:
            yield negated.drop_factor(base), ops.TANH_DERIVATIVE, base.args[0], 1
        elif base.op is TANH and power == 1 and numeric:
            yield term.drop_factor(base), SIGMOID, {base.args[0]: 2}, 2
            yield negated.drop_factor(base), SIGMOID, {base.args[0]: -2}, 2
        elif numeric and is_error_function(base.op) and power == 1:
            yield from _find_erf_complements(g, term.drop_factor(base), base)
        elif numeric and _is_power_near_one(analysis, base, power):
            x, exponent = get_base_and_exponent(g, base)
            power_node = g.power(x, g.mul_pair(g.const(power), exponent))
            yield negated.drop_factor(base), POWER_MINUS_ONE, power_node, -1


def _is_power_near_one(analysis: FormAnalysis, base: Node, power: int) -> bool:
    if abs(power) == 1:
        return may_be_near_one(base)
    return abs(power) > 2 and is_one_plus(base) and not analysis.get_growth_depth(base)


def _find_erf_complements(g: Graph, coefficient: ProductForm, base: Node) -> Iterator[_Identity]:
    """Yield 1 ± erf(z) = erfc(∓z), or 1 - erfc(z) = erf(z) and 2 - erfc(z) = erfc(-z)."""
    z, negated = base.args[0], coefficient._replace(scale=-coefficient.scale)
    if Trait.ERF in base.op.traits:
        yield negated, get_error_function_op(g, sp.erfc), z, 1
        yield coefficient, get_error_function_op(g, sp.erfc), g.neg(z), 1
    else:
        yield negated, get_error_function_op(g, sp.erf), z, 1
        yield negated.multiply_by(make_constant(2)), base.op, g.neg(z), 0.5


def absorb_into_logarithm(analysis: FormAnalysis, node: Node) -> Node:
    """Rewrite the sum log(exp(x) + exp(y)) - x as log(1 + exp(y - x))."""
    total = analysis.get_linear_form(node)
    for logarithm, weight in total.items():
        operand = analysis.log_operands.get(logarithm, ONE)
        for base in operand.powers:
            for term in analysis.get_exponential_terms(base):
                remainder = add_scaled(total, term.exponent, weight)
                if not term.exponent or len(remainder) != len(total) - len(term.exponent):
                    continue
                ratio = operand.multiply_by(make_exponential(term.exponent), -1)
                log_ratio = expand_log(analysis, ratio)
                remainder = add_scaled(remainder, {logarithm: -weight})
                return analysis.build_sum(add_scaled(remainder, {log_ratio: weight}))
    return node
