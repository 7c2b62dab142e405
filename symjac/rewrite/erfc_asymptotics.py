"""The tails of the normal distribution, where erfc underflows and its logarithm does not.

Every operation here expands to erfc, exp and log, which the native backend also has.
"""

import math
from typing import Any

import sympy as sp

from symjac.frontend.custom_op import get_placeholder, get_template_op
from symjac.frontend.special_functions import build_special_op_spec
from symjac.ir import ops
from symjac.ir.builder import Graph, get_exact_value
from symjac.ir.elementary import build_polynomial
from symjac.ir.node import Node
from symjac.ir.op import Op, Trait
from symjac.ir.ops import ABS, EXP, LOG, MAX, define_elementwise
from symjac.rewrite.product_form import FormAnalysis, ProductForm, add_scaled, make_constant

_SQRT_PI = math.sqrt(math.pi)
# Above this threshold, the truncated series gives the hazard to rounding error. Below it, the
# cancellation in the hazard's derivatives grows as z⁴ and z⁸.
_ASYMPTOTIC_THRESHOLD = 10
_SERIES_TERM_COUNT = 12
# An infinite endpoint is clamped to this, where its derivatives are 0 and not 0·∞.
_MAX_ENDPOINT = 1e100


def _compute_asymptotic_series() -> list[float]:
    """Return the coefficients of h - 2z = 1/z - 1/z³ + ..., from the hazard's h' = h·(h - 2z)."""
    coefficients = [1.0]
    for k in range(_SERIES_TERM_COUNT - 1):
        square = sum(coefficients[j] * coefficients[k - j] for j in range(k + 1))
        coefficients.append(-((2 * k + 1) * coefficients[k] + square) / 2)
    return coefficients


_ASYMPTOTIC_SERIES = _compute_asymptotic_series()


def get_error_function_op(g: Graph, cls: Any) -> Op:
    """Return the operation of `g` for `cls`, which is `sympy.erf` or `sympy.erfc`."""
    template = cls(get_placeholder(0))
    return get_template_op(g, template, 1, lambda: build_special_op_spec(template, 1))


def is_error_function(op: Op) -> bool:
    return Trait.ERF in op.traits or Trait.ERFC in op.traits


def _build_smaller_tail(g: Graph, z: Node) -> Node:
    return g.mul_pair(
        g.const(0.5), g.apply_op(get_error_function_op(g, sp.erfc), g.apply_op(ABS, z))
    )


def _build_asymptotic_hazard(g: Graph, z: Node) -> Node:
    z = g.apply_op(MAX, g.apply_op(ABS, z), g.const(_ASYMPTOTIC_THRESHOLD))
    reciprocal = g.reciprocal(z)
    leading_term = g.mul_pair(g.two, z)
    series = build_polynomial(g, g.square(reciprocal), _ASYMPTOTIC_SERIES)
    return g.add((leading_term, g.mul_pair(reciprocal, series)))


def _expand_log_tail(g: Graph, z: Node) -> Node:
    is_asymptotic = g.less_than(g.const(_ASYMPTOTIC_THRESHOLD), g.apply_op(ABS, z))
    tail = _build_smaller_tail(g, z)
    scaled = g.where(
        is_asymptotic, g.divide(g.const(1 / _SQRT_PI), _build_asymptotic_hazard(g, z)), tail
    )
    upper = g.subtract(g.apply_op(LOG, scaled), g.select_or_zero(is_asymptotic, g.square(z)))
    return g.where(g.less_than(z, g.zero), g.apply_op(ops.LOG1P, g.neg(tail)), upper)


def _expand_hazard(g: Graph, z: Node) -> Node:
    tail = _build_smaller_tail(g, z)
    density = g.mul_pair(g.const(1 / _SQRT_PI), g.apply_op(EXP, g.neg(g.square(z))))
    direct = g.divide(density, g.where(g.less_than(z, g.zero), g.subtract(g.one, tail), tail))
    is_asymptotic = g.less_than(g.const(_ASYMPTOTIC_THRESHOLD), z)
    return g.where(is_asymptotic, _build_asymptotic_hazard(g, z), direct)


def _expand_scaled_tail(g: Graph, z: Node) -> Node:
    return g.divide(g.const(2 / _SQRT_PI), g.apply_op(HAZARD, z))


def _differentiate_scaled_tail(g: Graph, scaled: Node, z: Node) -> Node:
    asymptotic = g.divide(build_polynomial(g, g.power(z, g.const(-2)), _ASYMPTOTIC_SERIES), z)
    direct = g.subtract(g.apply_op(HAZARD, z), g.mul_pair(g.two, z))
    is_asymptotic = g.less_than(g.const(_ASYMPTOTIC_THRESHOLD), z)
    return g.neg(g.mul_pair(scaled, g.where(is_asymptotic, asymptotic, direct)))


def _differentiate_hazard(g: Graph, hazard: Node, z: Node) -> Node:
    series = [2, *(-(2 * k + 1) * term for k, term in enumerate(_ASYMPTOTIC_SERIES))]
    asymptotic = build_polynomial(g, g.power(z, g.const(-2)), series)
    direct = g.mul_pair(hazard, g.subtract(hazard, g.mul_pair(g.two, z)))
    return g.where(g.less_than(g.const(_ASYMPTOTIC_THRESHOLD), z), asymptotic, direct)


# fmt: off
_TAIL_TRAITS = (Trait.BOUNDED_ON_ONE_SIDE, Trait.UNBOUNDED)
HAZARD: Op = define_elementwise(
    "hazard", lambda z: 2 * sp.exp(-(z**2)) / sp.sqrt(sp.pi) / sp.erfc(z), _differentiate_hazard,
    expand=_expand_hazard, traits=_TAIL_TRAITS)
# The reciprocal of the hazard needs its own derivative rule, since its square may overflow.
SCALED_TAIL: Op = define_elementwise(
    "scaled_tail", lambda z: sp.exp(z**2) * sp.erfc(z), _differentiate_scaled_tail,
    expand=_expand_scaled_tail, traits=_TAIL_TRAITS)
LOG_TAIL: Op = define_elementwise(
    "log_tail", lambda z: sp.log(sp.erfc(z) / 2), lambda g, r, z: g.neg(g.apply_op(HAZARD, z)),
    expand=_expand_log_tail, traits=_TAIL_TRAITS)
# fmt: on


def move_tails_to_exponent(analysis: FormAnalysis, product: ProductForm) -> ProductForm:
    """Move the decay of each erfc, and each difference of error functions, into the exponent."""
    g = analysis.g
    for base, power in product.powers.items():
        if not analysis.is_tail(base):
            continue
        if difference := analysis.match_erf_difference(base):
            rescaled = _rescale_erf_difference(g, difference.start, difference.end)
            tail = make_constant(difference.scale).multiply_by(rescaled)
        else:
            tail = ProductForm(2, {}, {g.apply_op(LOG_TAIL, *base.args): 1})
        product = product.drop_factor(base).multiply_by(tail, power)
    return product


def _rescale_erf_difference(g: Graph, start: Node, end: Node) -> ProductForm:
    """Return erf(end) - erf(start), reflected if necessary into a difference of upper tails."""
    is_upper, is_increasing = g.less_than(g.neg(start), end), g.less_than(start, end)
    low, high = g.where(is_increasing, start, end), g.where(is_increasing, end, start)
    low, high = g.where(is_upper, low, g.neg(high)), g.where(is_upper, high, g.neg(low))
    limit = g.const(_MAX_ENDPOINT)
    low = g.where(g.less_than(low, g.neg(limit)), g.neg(limit), low)
    high = g.where(g.less_than(limit, high), limit, high)
    log_tail, erf = g.apply_op(LOG_TAIL, low), get_error_function_op(g, sp.erf)
    tail_mantissa = g.mul_pair(
        g.const(-2), g.apply_op(ops.EXPM1, g.subtract(g.apply_op(LOG_TAIL, high), log_tail))
    )
    is_in_tail = g.less_than(g.one, low)  # near zero, the difference of tails would cancel
    erf_difference = g.subtract(g.apply_op(erf, high), g.apply_op(erf, low))
    magnitude = g.where(is_in_tail, tail_mantissa, erf_difference)
    mantissa = g.mul_pair(g.where(is_increasing, g.one, g.minus_one), magnitude)
    return ProductForm(1, {mantissa: 1}, {g.select_or_zero(is_in_tail, log_tail): 1})


def fuse_hazards(analysis: FormAnalysis, product: ProductForm) -> ProductForm:
    """Fuse each erfc(z) with the exp(z²) that cancels its decay, as in pdf / cdf."""
    for base, power in product.powers.items():
        if Trait.ERFC not in base.op.traits:
            continue
        square = make_constant(power).multiply_by(analysis.get_product_form(base.args[0]), 2)
        for term, weight in product.exponent.items():
            weighted_term = make_constant(weight).multiply_by(analysis.get_product_form(term))
            if _is_close_to_one(weighted_term.multiply_by(square, -1)):
                exponent = add_scaled(product.exponent, {term: -weight})
                remainder = product._replace(exponent=exponent).drop_factor(base)
                scale, op = (1, SCALED_TAIL) if power > 0 else (_SQRT_PI / 2, HAZARD)
                fused = ProductForm(scale, {analysis.g.apply_op(op, *base.args): 1}, {})
                product = remainder.multiply_by(fused, abs(power))
                break
    return product


def _is_close_to_one(product: ProductForm) -> bool:
    """Return True if `product` is 1 to rounding error, since √2 may be given as a float."""
    if product.exponent or not all(x.op is ops.NUMBER for x in product.powers):
        return False
    value = sp.Mul(
        product.scale, *(get_exact_value(x) ** power for x, power in product.powers.items())
    )
    return bool(value.is_finite and abs(value - 1) < 1e-15)
