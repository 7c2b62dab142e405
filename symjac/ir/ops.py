"""The core operations, and the constructors of operation records."""

import math
import operator
from collections.abc import Callable, Iterable
from fractions import Fraction
from itertools import batched
from typing import Any

import numpy as np
import sympy as sp

from symjac.ir.node import Index, Node
from symjac.ir.op import ArraySignature, Kind, LinearMap, Op, Reduction, Trait
lazy from symjac.ir.builder import Graph

# The operations that SymPy functions convert to, operand for operand.
OPS_BY_SYMPY_CLASS: dict[type, Op] = {}


def define_elementwise(
    name: str,
    closed_form: Callable[..., Any],
    *partials: Callable[..., Node] | None,
    expand: Callable[..., Node] | None = None,
    traits: Iterable[Trait] = (),
    **fields: Any,
) -> Op:
    """Declare an elementwise function, with any other `fields` of `Op`.

    There is one of `partials` for each operand. It takes (graph, result, *operands), and None
    stands for zero. `expand` takes (graph, *operands).
    """

    def build_partial(g: Graph, node: Node, k: int) -> Node:
        rule = partials[k]
        return g.zero if rule is None else rule(g, node, *node.args)

    is_constant = not any(partials)
    op = Op(
        name,
        operand_count=len(partials),
        traits=frozenset(traits),
        closed_form=closed_form,
        partial=None if is_constant else build_partial,
        is_locally_constant=is_constant,
        expand=None if expand is None else lambda g, node: expand(g, *node.args),
        **fields,
    )
    if isinstance(closed_form, type):
        OPS_BY_SYMPY_CLASS[closed_form] = op
    return op


def define_reduction(
    name: str,
    combine: Op,
    identity: float,
    weight: Callable[[Graph, Node], Node] | None = None,
    traits: Iterable[Trait] = (),
) -> Op:
    """Declare a reduction. `weight` gives its partial by each entry; None makes it a constant."""

    def build_linear_maps(g: Graph, node: Node, _: int) -> list[LinearMap]:
        assert weight is not None
        return [LinearMap(weight(g, node), summed_axes=node.axes)]

    return Op(
        name,
        Kind.REDUCTION,
        operand_count=1,
        is_boolean=combine.is_boolean,
        traits=frozenset(traits),
        reduction=Reduction(combine, identity),
        jvp=None if weight is None else build_linear_maps,
        is_locally_constant=weight is None,
    )


def define_primitive(
    name: str,
    subscripts: str,
    array_impl: Callable[..., Any],
    traits: Iterable[Trait] = (),
    **fields: Any,
) -> Op:
    """Declare an array primitive with core axes such as "ij,j->i", and any other `fields`."""
    signature = ArraySignature.from_subscripts(subscripts)
    return Op(
        name,
        Kind.ARRAY_PRIMITIVE,
        operand_count=len(signature.operands),
        traits=frozenset(traits),
        signature=signature,
        array_impl=array_impl,
        **fields,
    )


def get_index_map(node: Node) -> dict[Index, Node]:
    """Return the position of each key of the take or scatter `node`."""
    return dict(zip(node.axes, node.args[1:], strict=True))


def _differentiate_product(g: Graph, node: Node, k: int) -> Node:
    """Return the product of all factors of `node` except factor `k`."""
    factors = node.args
    if len(factors) == 2:
        return factors[1 - k]
    if len(factors) == 3:
        return g.mul_pair(*factors[:k], *factors[k + 1 :])
    prefixes, suffixes = g.get_partial_products(node)
    return g.mul_pair(prefixes[k], suffixes[k + 1])


def _differentiate_power_base(g: Graph, result: Node, base: Node, exponent: Node) -> Node:
    return g.mul_pair(exponent, g.power(base, g.add((exponent, g.minus_one))))


def _build_branch_guard(g: Graph, node: Node, k: int) -> Node:
    """Return the condition under which the WHERE `node` selects operand `k`."""
    return node.args[0] if k == 1 else g.logical_not(node.args[0])


def _differentiate_where(g: Graph, node: Node, k: int) -> Node:
    return g.select_or_zero(_build_branch_guard(g, node, k), g.one) if k else g.zero


def _build_extremum_guard(g: Graph, node: Node, k: int) -> Node:
    """Return the condition that operand `k` attains the maximum or minimum `node`."""
    operand = node.args[k]
    other = node.args[1 - k] if len(node.args) == 2 else node
    return g.logical_not(
        g.less_than(operand, other) if node.op is MAX else g.less_than(other, operand)
    )


def _differentiate_extremum(g: Graph, node: Node, k: int) -> Node:
    """Return the partial by operand `k`. Tied operands share the derivative equally."""
    if len(node.args) == 2:
        difference = g.subtract(node.args[k], node.args[1 - k])
        return g.apply_op(MAX_DERIVATIVE, difference if node.op is MAX else g.neg(difference))
    if node not in g.tie_counts:
        ties = (
            g.select_or_zero(_build_extremum_guard(g, node, j), g.one)
            for j in range(len(node.args))
        )
        g.tie_counts[node] = g.add(ties)
    return g.select_or_zero(_build_extremum_guard(g, node, k), g.reciprocal(g.tie_counts[node]))


def reduce_pairwise(combine: Callable[[Node, Node], Node], operands: tuple[Node, ...]) -> Node:
    """Combine `operands` in a balanced tree."""
    while len(operands) > 1:
        pairs = batched(operands, 2, strict=False)
        operands = tuple(combine(*pair) if len(pair) == 2 else pair[0] for pair in pairs)
    return operands[0]


def _define_extremum(name: str, sympy_class: Any, scalar_impl: Any, array_impl: Any) -> Op:
    def expand_pairwise(g: Graph, node: Node) -> Node:
        # A balanced tree, since lowering recurses over the depth of an expansion.
        return reduce_pairwise(lambda *pair: g.make_node(node.op, pair), node.args)

    op = OPS_BY_SYMPY_CLASS[sympy_class] = Op(
        name,
        # Evaluating would compare every pair of operands.
        closed_form=lambda *operands: sympy_class(
            *operands, evaluate=all(x.is_Number for x in operands)
        ),
        partial=_differentiate_extremum,
        guard=_build_extremum_guard,
        traits=frozenset((*_FINITE_TRAITS, Trait.KINK)),
        expand=expand_pairwise,
        scalar_impl=scalar_impl,
        array_impl=array_impl,
    )
    return op


def strip_negation(x: Node) -> Node:
    return x.args[0] if x.op is NEG else x


def _build_half_power(g: Graph, x: Node, numerator: int) -> Node:
    """Return x ** (numerator / 2)."""
    return g.power(x, g.const(Fraction(numerator, 2)))


def _build_one_minus_square(g: Graph, x: Node) -> Node:
    # Factored, since 1 - x² cancels next to ±1.
    return g.mul_pair(g.subtract(g.one, x), g.add((x, g.one)))


def _divide_by_squared_norm(g: Graph, numerator: Node, x: Node, y: Node) -> Node:
    return g.divide(numerator, g.add((g.square(x), g.square(y))))


def _expand_scale(g: Graph, constant: Node, x: Node) -> Node:
    """Return constant·x, with `constant` split into factors that a float can represent.

    The factors are NUMBER nodes, which are never folded together again.
    """
    remainder = Fraction(constant.value)
    factor = Fraction(2) ** (900 if remainder > 1 else -900)
    for _ in range(3):  # beyond 3 factors, the product is out of range for every x
        if 2.0**-900 <= remainder <= 2.0**900:
            break
        x = g.make_node(MUL, (g.make_opaque_number(sp.Rational(factor)), x))
        remainder /= factor
    clamped = min(max(remainder, 2.0**-999), 2.0**999)
    return g.make_node(MUL, (g.make_opaque_number(sp.Rational(clamped)), x))


def _define_comparison(name: str, closed_form: type, scalar_impl: Any, array_impl: Any) -> Op:
    op: Op = Op(
        name,
        operand_count=2,
        is_boolean=True,
        simplify=lambda g, operands: g.apply_comparison(op, *operands),
        closed_form=closed_form,
        scalar_impl=scalar_impl,
        array_impl=array_impl,
    )
    return op


# The traits of a function that is finite, with its partials, at every real operand.
_FINITE_TRAITS = (Trait.FINITE_DERIVATIVE, Trait.DERIVATIVE_SHARES_DOMAIN)
# The traits of exp(x), and of functions that grow like it on one side and saturate on the other.
EXPONENTIAL_TRAITS = (
    Trait.BOUNDED_ON_ONE_SIDE,
    Trait.UNBOUNDED,
    Trait.SATURATES_BELOW,
    Trait.EXPONENTIAL_GROWTH,
)
_HYPERBOLIC_TRAITS = (
    Trait.HYPERBOLIC,
    Trait.UNBOUNDED,
    Trait.EXPONENTIAL_GROWTH,
    Trait.MAY_BE_UNSTABLE,
)
_SIGMOID_TRAITS = (*_FINITE_TRAITS, Trait.BOUNDED, Trait.SATURATES, Trait.MAY_BE_UNSTABLE)

CONST = Op("const", Kind.LEAF, 0)
NUMBER = Op("number", Kind.LEAF, 0)
TRUTH = Op("truth", Kind.LEAF, 0, is_boolean=True)
INPUT = Op("input", Kind.LEAF, 0)
INDEX = Op("index", Kind.LEAF, 0)

# fmt: off
# args = (body, *positions): the body with each key index set to its position.
# A position outside the key's range reads an arbitrary entry, so it must be under a condition.
TAKE = Op("take", Kind.GATHER_SCATTER, traits=frozenset((*_FINITE_TRAITS, Trait.LINEAR)),
          jvp=lambda g, node, _: [LinearMap(g.one, gather_map=get_index_map(node))])
# args = (body, *positions): the transpose of a take. For every value of `summed_axes`, the body
# is added to the entry where each key equals its position.
SCATTER = Op("scatter", Kind.GATHER_SCATTER, traits=TAKE.traits,
             jvp=lambda g, node, _: [LinearMap(g.one, summed_axes=node.summed_axes,
                                               scatter_map=get_index_map(node))])

ADD = Op("add", traits=frozenset(_FINITE_TRAITS), simplify=lambda g, terms: g.add(terms),
         partial=lambda g, node, k: g.one,
         closed_form=sp.Add, scalar_impl=operator.add, array_impl=np.add)
NEG = Op("neg", operand_count=1, traits=TAKE.traits, simplify=lambda g, args: g.neg(*args),
         partial=lambda g, node, k: g.minus_one,
         closed_form=operator.neg, scalar_impl=operator.neg, array_impl=np.negative)
MUL = Op("mul", traits=frozenset((*_FINITE_TRAITS, Trait.MULTIPLICATION)),
         simplify=lambda g, factors: g.mul(factors), partial=_differentiate_product,
         closed_form=sp.Mul, scalar_impl=operator.mul, array_impl=np.multiply)
# A product with a constant beyond the range of floats.
SCALE = define_elementwise(
    "scale", operator.mul, None, lambda g, r, constant, x: constant,
    expand=_expand_scale, traits=[Trait.MULTIPLICATION])
DIV = define_elementwise(
    "div", operator.truediv,
    lambda g, r, x, y: g.reciprocal(y),
    lambda g, r, x, y: g.neg(g.mul_pair(r, g.reciprocal(y))),
    simplify=lambda g, args: g.divide(*args), traits=[Trait.DERIVATIVE_SHARES_DOMAIN],
    scalar_impl=operator.truediv, array_impl=np.divide)
POW = define_elementwise(
    "power", operator.pow, _differentiate_power_base,
    lambda g, r, x, y: g.mul_pair(r, g.apply_op(LOG, x)), simplify=lambda g, args: g.power(*args),
    traits=[Trait.POWER, Trait.EXPONENTIAL_GROWTH, Trait.DERIVATIVE_SHARES_DOMAIN],
    scalar_impl=math.pow, array_impl=np.power, libm_name="pow")

LESS = _define_comparison("less", sp.Lt, operator.lt, np.less)
LESS_EQUAL = _define_comparison("less_equal", sp.Le, operator.le, np.less_equal)
EQUAL = _define_comparison("equal", sp.Eq, operator.eq, np.equal)
NOT = Op("not", operand_count=1, is_boolean=True, simplify=lambda g, args: g.logical_not(*args),
         closed_form=sp.Not, scalar_impl=operator.not_, array_impl=np.logical_not)
AND = Op("and", is_boolean=True, simplify=lambda g, conditions: g.all_of(conditions),
         closed_form=sp.And, scalar_impl=operator.and_, array_impl=np.logical_and)
OR = Op("or", is_boolean=True, simplify=lambda g, conditions: g.any_of(conditions),
        closed_form=sp.Or, scalar_impl=operator.or_, array_impl=np.logical_or)
WHERE = Op(
    "where", operand_count=3, traits=frozenset([Trait.FINITE_DERIVATIVE]),
    simplify=lambda g, args: g.where(*args), partial=_differentiate_where,
    closed_form=lambda condition, x, y: sp.Piecewise((x, condition), (y, True)),
    array_impl=np.where)
# Python's own max and min drop a NaN that comes second.
MAX = _define_extremum("maximum", sp.Max, lambda x, y: x if x >= y or x != x else y, np.maximum)
MIN = _define_extremum("minimum", sp.Min, lambda x, y: x if x <= y or x != x else y, np.minimum)

SUM = define_reduction("sum", ADD, 0.0, weight=lambda g, node: g.one, traits=TAKE.traits)
ANY = define_reduction("any", OR, False, traits=[Trait.NUMERIC_ONLY])
REDUCE_MAX = define_reduction("reduce_max", MAX, -math.inf, traits=[Trait.NUMERIC_ONLY])

SIGN = define_elementwise(
    "sign", sp.sign, None, traits=[Trait.STEP],
    scalar_impl=lambda x: 1.0 if x > 0 else -1.0 if x < 0 else x - x, array_impl=np.sign)
HEAVISIDE = define_elementwise(
    "heaviside", lambda x: sp.Heaviside(x), None, traits=[Trait.STEP],
    scalar_impl=lambda x: 1.0 if x > 0 else 0.0 if x < 0 else x + 0.5,
    array_impl=lambda x: 0.5 * np.sign(x) + 0.5)
# SIGN and HEAVISIDE as derivatives, which have their own product rule: see `autodiff.nonsmooth`.
ABS_DERIVATIVE = define_elementwise(
    "abs_derivative", lambda x: sp.sign(x), None,
    expand=lambda g, x: g.apply_op(SIGN, x), traits=[Trait.STEP])
MAX_DERIVATIVE = define_elementwise(
    "max_derivative", lambda x: sp.Heaviside(x), None,
    expand=lambda g, x: g.apply_op(HEAVISIDE, x), traits=[Trait.STEP])
FLOOR = define_elementwise(
    "floor", sp.floor, None, scalar_impl=lambda x: float(math.floor(x)), array_impl=np.floor)
CEILING = define_elementwise(
    "ceil", sp.ceiling, None, scalar_impl=lambda x: float(math.ceil(x)), array_impl=np.ceil)
ABS = define_elementwise(
    "absolute", sp.Abs, lambda g, r, x: g.apply_op(ABS_DERIVATIVE, x),
    traits=[*_FINITE_TRAITS, Trait.KINK], scalar_impl=abs, array_impl=np.absolute)
MOD = define_elementwise(
    "mod", sp.Mod, lambda g, r, x, y: g.one,
    lambda g, r, x, y: g.neg(g.apply_op(FLOOR_DIVIDE, x, y)), scalar_impl=operator.mod,
    array_impl=np.mod)
FLOOR_DIVIDE: Op = define_elementwise(
    "floor_divide", lambda x, y: sp.floor(x / y), None, None,
    scalar_impl=operator.floordiv, array_impl=np.floor_divide)


def _define_libm(name: str, closed_form: Any, *partials: Callable[..., Node], **fields: Any) -> Op:
    """Declare the function that has this `name` in C and in `math`; NumPy's asin is arcsin."""
    numpy_name = f"arc{name[1:]}" if name.startswith("a") else name
    return define_elementwise(
        numpy_name, closed_form, *partials, scalar_impl=getattr(math, name),
        array_impl=getattr(np, numpy_name), libm_name=name, **fields)


EXP = _define_libm(
    "exp", sp.exp, lambda g, r, x: r,
    traits=[*EXPONENTIAL_TRAITS, Trait.DERIVATIVE_SHARES_DOMAIN, Trait.MAY_BE_UNSTABLE])
EXPM1 = _define_libm(
    "expm1", lambda x: sp.exp(x) - 1, lambda g, r, x: g.apply_op(EXP, x), traits=EXP.traits)
LOG: Op = _define_libm("log", sp.log, lambda g, r, x: g.reciprocal(x), traits=[Trait.LOGARITHM])
LOG1P = _define_libm(
    "log1p", lambda x: sp.log(1 + x), lambda g, r, x: g.reciprocal(g.add((x, g.one))),
    traits=[Trait.UNBOUNDED])
SIGMOID: Op = define_elementwise(
    "sigmoid", lambda x: 1 / (1 + sp.exp(-x)),
    lambda g, r, x: g.mul_pair(r, g.apply_op(SIGMOID, g.neg(x))),
    expand=lambda g, x: g.reciprocal(g.add((g.apply_op(EXP, g.neg(x)), g.one))),
    traits=_SIGMOID_TRAITS)
SOFTPLUS = define_elementwise(
    "softplus", lambda x: sp.log(1 + sp.exp(x)), lambda g, r, x: g.apply_op(SIGMOID, x),
    expand=lambda g, x: g.add((
        g.apply_op(MAX, x, g.zero),
        g.apply_op(LOG1P, g.apply_op(EXP, g.neg(g.apply_op(ABS, strip_negation(x))))))),
    traits=[*_FINITE_TRAITS, Trait.BOUNDED_ON_ONE_SIDE, Trait.UNBOUNDED, Trait.SATURATES_BELOW])

SIN = _define_libm(
    "sin", sp.sin, lambda g, r, x: g.apply_op(COS, x), traits=[*_FINITE_TRAITS, Trait.ODD])
COS: Op = _define_libm(
    "cos", sp.cos, lambda g, r, x: g.neg(g.apply_op(SIN, x)), traits=[*_FINITE_TRAITS, Trait.EVEN])
TAN = _define_libm(
    "tan", sp.tan, lambda g, r, x: g.add((g.square(r), g.one)),
    quotient=(SIN, COS), traits=[Trait.HAS_POLES])
ASIN = _define_libm(
    "asin", sp.asin, lambda g, r, x: _build_half_power(g, _build_one_minus_square(g, x), -1),
    traits=[Trait.SINGULAR_DERIVATIVE])
ACOS = _define_libm(
    "acos", sp.acos, lambda g, r, x: g.neg(_build_half_power(g, _build_one_minus_square(g, x), -1)),
    traits=[Trait.SINGULAR_DERIVATIVE])
ATAN = _define_libm(
    "atan", sp.atan, lambda g, r, x: g.reciprocal(g.add((g.square(x), g.one))),
    traits=[Trait.BOUNDED])
ATAN2 = _define_libm(
    "atan2", sp.atan2,
    lambda g, r, y, x: _divide_by_squared_norm(g, x, x, y),
    lambda g, r, y, x: g.neg(_divide_by_squared_norm(g, y, x, y)), traits=[Trait.ODD])

SINH = _define_libm(
    "sinh", sp.sinh, lambda g, r, x: g.apply_op(COSH, x), traits=[*_HYPERBOLIC_TRAITS, Trait.ODD])
COSH: Op = _define_libm(
    "cosh", sp.cosh, lambda g, r, x: g.apply_op(SINH, x), traits=[*_HYPERBOLIC_TRAITS, Trait.EVEN])
TANH = _define_libm(
    "tanh", sp.tanh, lambda g, r, x: g.apply_op(TANH_DERIVATIVE, x),
    quotient=(SINH, COSH), traits=_SIGMOID_TRAITS)
# Written as 1 - tanh², computed as 1 / cosh², which does not cancel for large |x|.
TANH_DERIVATIVE: Op = define_elementwise(
    "tanh_derivative", lambda x: 1 - sp.tanh(x) ** 2,
    lambda g, r, x: g.mul((g.const(-2), g.apply_op(TANH, x), r)),
    expand=lambda g, x: g.reciprocal(g.square(g.apply_op(COSH, x))),
    traits=[Trait.FINITE_DERIVATIVE, Trait.SATURATES])
ASINH = _define_libm(
    "asinh", sp.asinh, lambda g, r, x: _build_half_power(g, g.add((g.square(x), g.one)), -1))
ACOSH = _define_libm(
    "acosh", sp.acosh,
    lambda g, r, x: _build_half_power(g, g.neg(_build_one_minus_square(g, x)), -1),
    traits=[Trait.SINGULAR_DERIVATIVE])
ATANH = _define_libm("atanh", sp.atanh, lambda g, r, x: g.reciprocal(_build_one_minus_square(g, x)))

# Until lowering, a square root is a power.
SQRT = Op("sqrt", operand_count=1, traits=frozenset([Trait.LOWERED]),
          scalar_impl=math.sqrt, array_impl=np.sqrt)
# fmt: on
