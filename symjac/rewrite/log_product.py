"""Expands the logarithm of a product into a sum, in which no factor overflows or underflows."""

from symjac.ir import elementary, ops
from symjac.ir.elementary import SHIFTED_EXP
from symjac.ir.linear_algebra import DET, LOGABSDET, LOGDET
from symjac.ir.node import Node
from symjac.ir.ops import ABS, ADD, CONST, LOG, LOG1P, POW, SIGMOID, SOFTPLUS, TANH
from symjac.ir.products import PRODUCT
from symjac.rewrite.erfc_asymptotics import move_tails_to_exponent
from symjac.rewrite.exponent_rescaling import rescale_product
from symjac.rewrite.product_form import (
    FormAnalysis,
    ProductForm,
    add_scaled,
    make_exponential,
    make_factor,
)

# The recursion limit for nested roots and absolute values.
_MAX_DEPTH = 4


def extract_exponent(analysis: FormAnalysis, product: ProductForm) -> ProductForm:
    """Return `product` with its growth, and the decay of sigmoids and tails, in the exponent."""
    g = analysis.g
    product = rescale_product(analysis, product)
    for base, power in product.powers.items():
        if base.op is SIGMOID:
            softplus = g.apply_op(SOFTPLUS, g.neg(base.args[0]))
            product = product.drop_factor(base).multiply_by(make_exponential({softplus: -power}))
    return move_tails_to_exponent(analysis, product)


def has_exponent(analysis: FormAnalysis, product: ProductForm) -> bool:
    return bool(extract_exponent(analysis, product).exponent)


def build_log(analysis: FormAnalysis, x: Node) -> Node:
    """Return log(x) without expanding it, as log1p if `x` is a shifted sum near 1."""
    g = analysis.g
    if x in analysis.log1p_operands:
        return g.apply_op(LOG1P, analysis.log1p_operands[x])
    if x.op is CONST and x.value < 0:
        return g.make_node(LOG, (x,))
    return elementary.build_log(g, x)


def is_tanh(analysis: FormAnalysis, product: ProductForm) -> bool:
    """Return True if the analysis is numeric and the only base is a tanh, to the power ±1."""
    factors = [(base.op, abs(power)) for base, power in product.powers.items()]
    return analysis.numeric and factors == [(TANH, 1)]


def has_size_dependent_factor(
    analysis: FormAnalysis, product: ProductForm, depth: int = _MAX_DEPTH
) -> bool:
    """Return True if a factor grows with a size: a determinant, a product reduction or (2π)ⁿ."""
    if not depth:
        return False
    for base in product.powers:
        if base.op in (DET, PRODUCT):
            return True
        has_variable_exponent = base.op is POW and base.args[1].op is not CONST
        if has_variable_exponent and _is_nonnegative(analysis, base.args[0]):
            return True
        if base.op in (ABS, POW):
            operand = analysis.get_product_form(base.args[0])
            if has_size_dependent_factor(analysis, operand, depth - 1):
                return True
    return False


def expand_log(
    analysis: FormAnalysis, product: ProductForm, absolute: bool = False, depth: int = _MAX_DEPTH
) -> Node:
    """Return log(product) as a sum, or log |product| if `absolute`."""
    g, numeric = analysis.g, analysis.numeric
    remainder = extract_exponent(analysis, product)
    total = remainder.exponent
    signed_bases = []  # factors that may be negative, of which `total` has only the magnitude
    for base, power in remainder.powers.items():
        if base.op is ops.NUMBER and base.expr.is_positive:
            remainder = remainder.drop_factor(base)
            total = add_scaled(total, {g.apply_op(LOG, base): power})
        if not has_size_dependent_factor(analysis, make_factor(base), depth):
            continue
        remainder = remainder.drop_factor(base)
        log_magnitude = _expand_log_of_base(analysis, base, depth - 1)
        total = add_scaled(total, analysis.get_linear_form(log_magnitude, 0), power)
        if base.op in (DET, PRODUCT) and power % 2 and not _is_nonnegative(analysis, base):
            signed_bases.append(base)

    sign = 1 if remainder.scale > 0 else -1
    if sign * remainder.scale != 1:
        total = add_scaled(total, {g.apply_op(LOG, g.const(sign * remainder.scale)): 1})
    remainder = remainder._replace(scale=1 if absolute else sign)
    mantissa = analysis.build_mantissa(remainder)
    is_nonnegative = _is_nonnegative(analysis, mantissa)
    if not absolute and is_nonnegative and [base.op for base in signed_bases] == [DET]:
        determinant = signed_bases.pop()
        log_abs_det = g.apply_over_axes(LOGABSDET, determinant.args[0], determinant.axes)
        log_det = g.apply_over_axes(LOGDET, determinant.args[0], determinant.axes)
        total = add_scaled(total, {log_abs_det: -1, log_det: 1}, total[log_abs_det])
    # A closed form may be defined outside the domain of the original; a numeric result may not.
    if not is_nonnegative and (absolute or (signed_bases and not numeric)):
        log_mantissa = g.apply_op(elementary.LOG_ABS, mantissa)
    elif signed_bases and numeric and not absolute:
        signs = [_build_sign(analysis, base) for base in signed_bases]
        log_mantissa = g.apply_op(LOG, g.mul([mantissa, *signs]))
    elif is_tanh(analysis, remainder):
        ((tanh, power),) = remainder.powers.items()
        rate = -2 if remainder.scale > 0 else 2
        z = analysis.build_sum(add_scaled({}, analysis.get_linear_form(tanh.args[0]), rate))
        log_tanh = {g.apply_op(elementary.LOG_ONE_MINUS_EXP, z): 1, g.apply_op(SOFTPLUS, z): -1}
        total, log_mantissa = add_scaled(total, log_tanh, power), g.zero
    elif list(remainder.powers.values()) == [-1] and remainder.scale > 0:
        log_mantissa = g.neg(build_log(analysis, *remainder.powers))
    else:
        log_mantissa = build_log(analysis, mantissa)
    return g.add((analysis.build_sum(total), log_mantissa))


def _expand_log_of_base(analysis: FormAnalysis, base: Node, depth: int) -> Node:
    """Return log |base| for a determinant, a product reduction, an absolute value or a power."""
    g, operand = analysis.g, analysis.get_product_form(base.args[0])
    if base.op is DET:
        return g.apply_over_axes(LOGABSDET, base.args[0], base.axes)
    if base.op is PRODUCT:
        return g.sum_over(expand_log(analysis, operand, absolute=True, depth=depth), base.axes)
    if base.op is ABS:
        return expand_log(analysis, operand, absolute=True, depth=depth)
    return g.mul_pair(base.args[1], expand_log(analysis, operand, depth=depth))


def _build_sign(analysis: FormAnalysis, base: Node) -> Node:
    """Return the sign of a determinant or a product reduction, even if `base` underflows."""
    g = analysis.g
    if base.op is PRODUCT:
        body = rescale_product(analysis, analysis.get_product_form(base.args[0]))
        return g.apply_over_axes(
            PRODUCT, g.apply_op(ops.SIGN, analysis.build_mantissa(body)), base.axes
        )
    log_det = g.apply_over_axes(LOGDET, base.args[0], base.axes)  # NaN for a negative determinant
    return g.where(g.apply_comparison(ops.EQUAL, log_det, log_det), g.one, g.minus_one)


def _is_nonnegative(analysis: FormAnalysis, node: Node, depth: int = _MAX_DEPTH) -> bool:
    """Return True if `node` is provably never negative."""
    product = analysis.get_product_form(node)
    return product.scale > 0 and all(
        power % 2 == 0 or (depth > 0 and _is_nonnegative_base(analysis, base, depth - 1))
        for base, power in product.powers.items()
    )


def _is_nonnegative_base(analysis: FormAnalysis, base: Node, depth: int) -> bool:
    op = base.op
    if op is ops.NUMBER:
        return bool(base.expr.is_positive)
    if op is ops.INPUT:
        return getattr(base.symbol, "is_nonnegative", None) is True
    if op is ADD:
        return all(_is_nonnegative(analysis, term, depth) for term in base.args)
    if op is POW and base.args[1].op is CONST and base.args[1].value % 1:
        return True
    if op in (POW, PRODUCT, ops.SUM, ops.TAKE):
        return _is_nonnegative(analysis, base.args[0], depth)
    return op in (ABS, SIGMOID, SHIFTED_EXP, ops.COSH)
