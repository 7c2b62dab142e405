"""Elementary functions that expand into the primitive operations, and their stable forms."""

import math
import sys
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import sympy as sp

from symjac.ir import ops
from symjac.ir.builder import Graph
from symjac.ir.node import Node
from symjac.ir.op import Op, Trait
from symjac.ir.ops import ABS, EXP, LOG, LOG1P, MAX, MIN, SIGMOID, TANH, define_elementwise


def _define_composite(
    closed_form: Any, expand: Callable[..., Node], *partials: Any, name: str = "", **fields: Any
) -> Op:
    return define_elementwise(
        name or closed_form.__name__, closed_form, *partials, expand=expand, **fields
    )


def _expand_as_reciprocal(op: Op) -> Callable[[Graph, Node], Node]:
    """Return the expansion rule x -> 1 / op(x)."""
    return lambda g, x: g.reciprocal(g.apply_op(op, x))


def _expand_at_reciprocal(op: Op) -> Callable[[Graph, Node], Node]:
    """Return the expansion rule x -> op(1 / x)."""
    return lambda g, x: g.apply_op(op, g.reciprocal(x))


def _build_sqrt(g: Graph, x: Node) -> Node:
    return g.power(x, g.const(Fraction(1, 2)))


def _build_half(g: Graph, x: Node) -> Node:
    return g.mul_pair(g.const(Fraction(1, 2)), x)


def build_polynomial(g: Graph, x: Node, coefficients: Sequence[float]) -> Node:
    """Return the polynomial in `x` by Horner's rule. `coefficients[0]` is the constant term."""
    result = g.zero
    for coefficient in reversed(coefficients):
        result = g.add((g.mul_pair(result, x), g.const(coefficient)))
    return result


def _differentiate_inverse_secant(g: Graph, x: Node, sign: Node) -> Node:
    """Return 1 / (x² √(1 + sign/x²)): up to sign, the derivative of asec, acsc or acsch."""
    root = _build_sqrt(g, g.add((g.mul_pair(sign, g.power(x, g.const(-2))), g.one)))
    return g.reciprocal(g.mul_pair(g.square(x), root))


def _build_sinc_closed_form(x: Any, order: Any) -> Any:
    if order == 0:
        return sp.sinc(x)
    t = sp.Dummy()
    formula = sp.diff(sp.sin(t) / t, t, order).xreplace({t: x})
    at_zero = sp.cos(order * sp.pi / 2) / (order + 1)
    return sp.Piecewise((formula, sp.Ne(x, 0)), (at_zero, True))


def _expand_sinc(g: Graph, x: Node, order: Node) -> Node:
    """Return derivative `order` of sinc by a recurrence, or near 0, where it cancels, a series."""
    n = int(order.value)
    sine, cosine = g.apply_op(ops.SIN, x), g.apply_op(ops.COS, x)
    recurrence = g.divide(sine, x)
    if n == 0:
        return g.where(g.apply_comparison(ops.EQUAL, x, g.zero), g.one, recurrence)
    for k in range(1, n + 1):
        sine_derivative = (sine, cosine, g.neg(sine), g.neg(cosine))[k % 4]
        recurrence = g.divide(g.subtract(sine_derivative, g.mul_pair(g.const(k), recurrence)), x)
    powers = range(n % 2, 22 + 2 * n, 2)
    terms = [(-1) ** ((k + n) // 2) / ((k + n + 1) * math.factorial(k)) for k in powers]
    series = build_polynomial(g, g.square(x), terms)
    is_small = g.less_than(g.apply_op(ABS, x), g.const(max(1, n / 2)))
    return g.where(is_small, g.mul_pair(series, x) if n % 2 else series, recurrence)


def _expand_cbrt(g: Graph, x: Node) -> Node:
    return g.mul_pair(g.apply_op(ops.SIGN, x), g.power(g.apply_op(ABS, x), g.const(Fraction(1, 3))))


def _expand_hypot(g: Graph, x: Node, y: Node) -> Node:
    scale = g.apply_op(
        STOP_GRADIENT, g.apply_op(MAX, g.apply_op(ABS, x), g.apply_op(ABS, y), g.const(2.0**-1000))
    )
    return g.mul_pair(scale, _build_sqrt(g, g.add([g.square(g.divide(v, scale)) for v in (x, y)])))


def _divide_by_norm(g: Graph, x: Node, norm: Node) -> Node:
    return g.apply_op(ZERO_IF, g.apply_comparison(ops.EQUAL, norm, g.zero), g.divide(x, norm))


def _clamp_to_finite(g: Graph, x: Node) -> Node:
    max_float = sys.float_info.max
    return g.apply_op(MIN, g.apply_op(MAX, x, g.const(-max_float)), g.const(max_float))


def _expand_log_add_exp(g: Graph, x: Node, y: Node) -> Node:
    maximum = g.apply_op(MAX, x, y)
    difference = g.subtract(g.apply_op(MIN, x, y), g.apply_op(STOP_GRADIENT, maximum))
    return g.add((maximum, g.apply_op(LOG1P, g.apply_op(EXP, difference))))


def _expand_log_cosh(g: Graph, x: Node) -> Node:
    magnitude = g.apply_op(ABS, x)
    # Beyond 20, log(cosh(x)) is linear to within rounding.
    clamped = g.apply_op(MIN, magnitude, g.const(20))
    cosh_minus_one = g.mul_pair(g.two, g.square(g.apply_op(ops.SINH, _build_half(g, clamped))))
    return g.add((g.apply_op(LOG1P, cosh_minus_one), g.subtract(magnitude, clamped)))


def _expand_log_one_minus_exp(g: Graph, x: Node) -> Node:
    tail_form = g.apply_op(LOG1P, g.neg(g.apply_op(EXP, x)))
    return g.where(
        g.less_than(x, g.minus_one), tail_form, g.apply_op(LOG, g.neg(g.apply_op(ops.EXPM1, x)))
    )


def is_one_plus(node: Node) -> bool:
    return node.op is ops.ADD and node.args[-1].op is ops.CONST and node.args[-1].value == 1


def build_log(g: Graph, x: Node) -> Node:
    return g.apply_op(LOG1P, g.add(x.args[:-1])) if is_one_plus(x) else g.apply_op(LOG, x)


def get_base_and_exponent(g: Graph, power: Node) -> tuple[Node, ...]:
    return power.args if power.op is ops.POW else (power, g.one)


def build_log_of_power(g: Graph, power: Node) -> Node:
    base, exponent = get_base_and_exponent(g, power)
    return g.mul_pair(exponent, build_log(g, base))


def _expand_power_minus_one(g: Graph, power: Node) -> Node:
    """Return `power` - 1. Away from 1 it is computed directly, so that integers remain exact."""
    direct = g.add((power, g.minus_one))
    base, exponent = get_base_and_exponent(g, power)
    if is_one_plus(base) and exponent.op is ops.CONST and abs(exponent.value) == 0.5:
        x = g.add(base.args[:-1])  # a square root needs no logarithm
        numerator = x if exponent.value > 0 else g.neg(g.divide(x, base))
        return g.where(
            g.less_than(g.apply_op(ABS, x), g.one),
            g.divide(numerator, g.add((power, g.one))),
            direct,
        )
    z = build_log_of_power(g, power)
    return g.where(g.less_than(g.apply_op(ABS, z), g.const(0.5)), g.apply_op(ops.EXPM1, z), direct)


def build_power_log(g: Graph, x: Node, y: Node, log_exponent: int) -> Node:
    """Return x**y · log(x)**log_exponent, defined as 0 wherever x**y is 0."""
    return g.make_node(POWER_LOG, (x, y, g.const(log_exponent))) if log_exponent else g.power(x, y)


def _expand_power_log(g: Graph, x: Node, y: Node, log_exponent: Node) -> Node:
    power = g.power(x, y)
    is_zero = g.apply_comparison(ops.EQUAL, power, g.zero)
    if is_one_plus(x):
        log_x = g.apply_op(LOG1P, g.where(is_zero, g.zero, g.add(x.args[:-1])))
    else:
        log_x = g.apply_op(LOG, g.where(is_zero, g.one, x))
    return g.mul_pair(power, g.power(log_x, log_exponent))


def _differentiate_power_log_base(
    g: Graph, result: Node, x: Node, y: Node, log_exponent: Node
) -> Node:
    exponent = g.add((y, g.minus_one))
    power_term = build_power_log(g, x, exponent, int(log_exponent.value))
    log_term = build_power_log(g, x, exponent, int(log_exponent.value) - 1)
    return g.add((g.mul_pair(y, power_term), g.mul_pair(log_exponent, log_term)))


# fmt: off
SEC = _define_composite(
    sp.sec, _expand_as_reciprocal(ops.COS), lambda g, r, x: g.mul_pair(r, g.apply_op(ops.TAN, x)),
    quotient=(None, ops.COS), traits=[Trait.HAS_POLES])
CSC = _define_composite(
    sp.csc, _expand_as_reciprocal(ops.SIN),
    lambda g, r, x: g.neg(g.mul_pair(r, g.apply_op(COT, x))), quotient=(None, ops.SIN),
    traits=[Trait.HAS_POLES])
COT: Op = _define_composite(
    sp.cot, _expand_as_reciprocal(ops.TAN), lambda g, r, x: g.neg(g.add((g.square(r), g.one))),
    quotient=(ops.COS, ops.SIN), traits=[Trait.HAS_POLES])
SECH = _define_composite(
    sp.sech, _expand_as_reciprocal(ops.COSH),
    lambda g, r, x: g.neg(g.mul_pair(r, g.apply_op(TANH, x))), quotient=(None, ops.COSH),
    traits=[Trait.BOUNDED, Trait.SATURATES, Trait.MAY_BE_UNSTABLE])
CSCH = _define_composite(
    sp.csch, _expand_as_reciprocal(ops.SINH),
    lambda g, r, x: g.neg(g.mul_pair(r, g.apply_op(COTH, x))), quotient=(None, ops.SINH),
    traits=[Trait.BOUNDED, Trait.HAS_POLES, Trait.MAY_BE_UNSTABLE])
COTH: Op = _define_composite(
    sp.coth, _expand_as_reciprocal(TANH), lambda g, r, x: g.neg(g.square(g.apply_op(CSCH, x))),
    quotient=(ops.COSH, ops.SINH), traits=[Trait.BOUNDED, Trait.HAS_POLES])
ACOT = _define_composite(
    sp.acot, _expand_at_reciprocal(ops.ATAN),
    lambda g, r, x: g.neg(g.reciprocal(g.add((g.square(x), g.one)))))
ASEC = _define_composite(
    sp.asec, _expand_at_reciprocal(ops.ACOS),
    lambda g, r, x: _differentiate_inverse_secant(g, x, g.minus_one),
    traits=[Trait.SINGULAR_DERIVATIVE])
ACSC = _define_composite(
    sp.acsc, _expand_at_reciprocal(ops.ASIN),
    lambda g, r, x: g.neg(_differentiate_inverse_secant(g, x, g.minus_one)),
    traits=[Trait.SINGULAR_DERIVATIVE])
ACOTH = _define_composite(
    sp.acoth, _expand_at_reciprocal(ops.ATANH),
    lambda g, r, x: g.reciprocal(g.subtract(g.one, g.square(x))))
ASECH = _define_composite(
    sp.asech, _expand_at_reciprocal(ops.ACOSH),
    lambda g, r, x: g.neg(
        g.reciprocal(g.mul_pair(x, _build_sqrt(g, g.subtract(g.one, g.square(x)))))))
ACSCH = _define_composite(
    sp.acsch, _expand_at_reciprocal(ops.ASINH),
    lambda g, r, x: g.neg(_differentiate_inverse_secant(g, x, g.one)))

# The second operand is how many times sinc has been differentiated.
SINC: Op = _define_composite(
    _build_sinc_closed_form, _expand_sinc,
    lambda g, r, x, n: g.apply_op(SINC, x, g.const(n.value + 1)), None, name="sinc")
CBRT = _define_composite(
    lambda x: sp.sign(x) * sp.Abs(x) ** sp.Rational(1, 3), _expand_cbrt,
    lambda g, r, x: g.reciprocal(g.mul_pair(g.const(3), g.square(r))), name="cbrt",
    traits=[Trait.SINGULAR_DERIVATIVE])
HYPOT = _define_composite(
    lambda x, y: sp.sqrt(x**2 + y**2), _expand_hypot, lambda g, r, x, y: _divide_by_norm(g, x, r),
    lambda g, r, x, y: _divide_by_norm(g, y, r), name="hypot")
LOG_ADD_EXP = _define_composite(
    lambda x, y: sp.log(sp.exp(x) + sp.exp(y)), _expand_log_add_exp,
    lambda g, r, x, y: g.apply_op(SIGMOID, g.subtract(x, y)),
    lambda g, r, x, y: g.apply_op(SIGMOID, g.subtract(y, x)), name="logaddexp",
    traits=[Trait.BOUNDED_ON_ONE_SIDE, Trait.UNBOUNDED])
COSM1 = _define_composite(
    lambda x: sp.cos(x) - 1,
    lambda g, x: g.mul_pair(g.const(-2), g.square(g.apply_op(ops.SIN, _build_half(g, x)))),
    lambda g, r, x: g.neg(g.apply_op(ops.SIN, x)), name="cosm1")
# The operand is the power itself.
POWER_MINUS_ONE = _define_composite(
    lambda power: power - 1, _expand_power_minus_one, lambda g, r, power: g.one, name="powm1",
    traits=[Trait.UNBOUNDED, Trait.EXPONENTIAL_GROWTH])
LOG_COSH = _define_composite(
    lambda x: sp.log(sp.cosh(x)), _expand_log_cosh, lambda g, r, x: g.apply_op(TANH, x),
    name="log_cosh", traits=[Trait.UNBOUNDED])
LOG_ONE_MINUS_EXP = _define_composite(
    lambda x: sp.log(1 - sp.exp(x)), _expand_log_one_minus_exp,
    lambda g, r, x: g.divide(g.apply_op(SIGMOID, x), g.apply_op(TANH, _build_half(g, x))),
    name="log1mexp", traits=[Trait.LOGARITHM, Trait.SATURATES_BELOW])
LOG_ABS = _define_composite(
    lambda x: sp.log(sp.Abs(x)), lambda g, x: g.apply_op(LOG, g.apply_op(ABS, x)),
    lambda g, r, x: g.reciprocal(x), name="log_abs", traits=[Trait.LOGARITHM])
POWER_LOG: Op = _define_composite(
    lambda x, y, log_exponent: x**y * sp.log(x) ** log_exponent, _expand_power_log,
    _differentiate_power_log_base,
    lambda g, r, x, y, log_exponent: build_power_log(g, x, y, int(log_exponent.value) + 1), None,
    name="power_log", traits=[Trait.POWER])

# A finite shift that cancels out of the value, so that derivatives may treat it as a constant.
STOP_GRADIENT: Op = _define_composite(lambda x: x, _clamp_to_finite, None, name="stop_gradient")
# An exponential that is in a stable form already.
SHIFTED_EXP = _define_composite(
    lambda x: sp.exp(x), lambda g, x: g.apply_op(EXP, x), lambda g, r, x: r, name="shifted_exp",
    traits=ops.EXPONENTIAL_TRAITS)
# A derivative that is defined as 0 at a singular point. Unlike a branch, it remains singular when
# it is differentiated, so that the next derivative is NaN there and not a wrong number.
ZERO_IF: Op = _define_composite(
    lambda condition, x: x, lambda g, condition, x: g.select_or_zero(g.logical_not(condition), x),
    None, lambda g, r, condition, x: g.one, name="zero_if")
# fmt: on

# Marks a condition that only chooses the more accurate of two equal forms, so that it may be
# taken as false where it cannot be decided.
PREFER_STABLE_FORM = Op(
    "preferred",
    operand_count=1,
    is_boolean=True,
    traits=frozenset([Trait.NUMERIC_ONLY]),
    expand=lambda g, node: node.args[0],
)


def select_stable_form(g: Graph, condition: Node, stable: Node, original: Node) -> Node:
    """Return `stable` where `condition` is true, and the equal form `original` elsewhere."""
    marked = (
        condition if condition.op is ops.TRUTH else g.make_node(PREFER_STABLE_FORM, (condition,))
    )
    return g.where(marked, stable, original)


def _change_log_base(g: Graph, x: Node, base: int) -> Node:
    return g.divide(x, g.apply_op(LOG, g.const(base)))


def _build_log_add_exp2(g: Graph, x: Node, y: Node) -> Node:
    scale = g.apply_op(LOG, g.two)
    return _change_log_base(
        g, g.apply_op(LOG_ADD_EXP, g.mul_pair(scale, x), g.mul_pair(scale, y)), 2
    )


# The functions of sympy.codegen, by name.
CODEGEN_FUNCTIONS: dict[str, Callable[..., Node]] = {
    "expm1": lambda g, x: g.apply_op(ops.EXPM1, x),
    "log1p": lambda g, x: g.apply_op(LOG1P, x),
    "exp2": lambda g, x: g.power(g.two, x),
    "log2": lambda g, x: _change_log_base(g, g.apply_op(LOG, x), 2),
    "log10": lambda g, x: _change_log_base(g, g.apply_op(LOG, x), 10),
    "fma": lambda g, x, y, z: g.add((g.mul_pair(x, y), z)),
    "Sqrt": _build_sqrt,
    "Cbrt": lambda g, x: g.apply_op(CBRT, x),
    "hypot": lambda g, x, y: g.apply_op(HYPOT, x, y),
    "isnan": lambda g, x: g.logical_not(g.apply_comparison(ops.EQUAL, x, x)),
    "isinf": lambda g, x: g.apply_comparison(
        ops.EQUAL, g.apply_op(ABS, x), g.convert_number(sp.oo)
    ),
    "logaddexp": lambda g, x, y: g.apply_op(LOG_ADD_EXP, x, y),
    "logaddexp2": _build_log_add_exp2,
    "maximum": lambda g, *operands: g.apply_op(MAX, *operands),
    "minimum": lambda g, *operands: g.apply_op(MIN, *operands),
    "cosm1": lambda g, x: g.apply_op(COSM1, x),
    "powm1": lambda g, x, y: g.apply_op(POWER_MINUS_ONE, g.power(x, y)),
}
