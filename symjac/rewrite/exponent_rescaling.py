"""Moves the growth of sums of exponentials, and of hyperbolic functions, into an exponent.

Unless the analysis is `numeric`, only 1 + exp(z) is rewritten.
"""

from collections.abc import Iterable
from fractions import Fraction

from symjac.ir import elementary, ops
from symjac.ir.elementary import POWER_MINUS_ONE, SHIFTED_EXP, STOP_GRADIENT
from symjac.ir.gather_scatter import build_take
from symjac.ir.node import Node, by_id
from symjac.ir.op import Trait
from symjac.ir.ops import ADD, EXPM1, SIGMOID, SUM, TAKE, TANH, WHERE, get_index_map
from symjac.rewrite.product_form import (
    ONE,
    FormAnalysis,
    LinearForm,
    ProductForm,
    add_scaled,
    compute_log_abs,
    is_power_of_constant,
    is_shift,
    make_constant,
    make_exponential,
    make_factor,
)

_MAX_GROWTH_DEPTH = 6
# Dividing a sum by one of its terms gives each of its softmax outputs a separate sum.
_MAX_TERMS_TO_PIVOT = 12
# The lower bound on log |weight| when the shift is chosen, so that no exponential overflows.
_MIN_LOG_WEIGHT = -600


def record_growth(analysis: FormAnalysis, node: Node) -> None:
    """Record the growth depth of `node`. Those of its operands must be recorded already."""
    op = node.op
    if op in (ADD, SUM, TAKE) or analysis.g.is_select_or_zero(node):
        terms = node.args if op is ADD else [node.args[1 if op is WHERE else 0]]
        depth = max(_compute_term_depth(analysis, term) for term in terms)
        if 0 < depth < _MAX_GROWTH_DEPTH:
            analysis.growth_depths[node] = depth + 1
    elif (op is EXPM1 and not is_shift(node.args[0])) or (
        op is POWER_MINUS_ONE and is_power_of_constant(node.args[0])
    ):
        analysis.growth_depths[node] = 1


def _compute_term_depth(analysis: FormAnalysis, term: Node) -> int:
    product = fuse_sigmoids(analysis, analysis.get_product_form(term))
    # A squared sum is nearly always a residual, which should not be rescaled.
    bases = [x for x, k in product.powers.items() if k < 2 or Trait.HYPERBOLIC in x.op.traits]
    return max([1 if product.exponent else 0, *map(analysis.get_growth_depth, bases)])


def _match_exponential_pair(
    analysis: FormAnalysis, base: Node
) -> tuple[ProductForm, ProductForm] | None:
    """Return the terms of `base` if it is a·exp(x) + b·exp(y), for constants of the same sign."""
    if len(base.args) != 2:
        return None
    terms = analysis.get_exponential_terms(base)
    if len(terms) != 2:
        return None
    first, second = terms
    if first.powers or second.powers or (first.scale > 0) != (second.scale > 0):
        return None
    is_readable = first.scale == second.scale and not (first.exponent and second.exponent)
    return (first, second) if analysis.numeric or is_readable else None


def _compute_log_ratio(
    analysis: FormAnalysis, first: ProductForm, second: ProductForm
) -> LinearForm:
    """Return log |first / second|."""
    ratio = first.multiply_by(second, -1)
    return add_scaled(ratio.exponent, {analysis.g.one: 1}, compute_log_abs(ratio.scale) or 0)


def fuse_sigmoids(analysis: FormAnalysis, product: ProductForm) -> ProductForm:
    """Rewrite each divisor a·exp(x) + b·exp(y) as sigmoids, if no exponential then remains."""
    g = analysis.g
    for base, power in product.powers.items():
        if power > 0:
            continue
        pair = _match_exponential_pair(analysis, base)
        if pair is None:
            continue
        first, second = pair
        for first_count in range(1 - power):
            second_count = -power - first_count
            fused = product.drop_factor(base).multiply_by(first, -first_count)
            fused = fused.multiply_by(second, -second_count)
            if not fused.exponent:
                logit = analysis.build_sum(_compute_log_ratio(analysis, first, second))
                for z, count in ((logit, first_count), (g.neg(logit), second_count)):
                    fused = fused.multiply_by(make_factor(g.apply_op(SIGMOID, z)), count)
                product = fused
                break
    return product


def rescale_product(analysis: FormAnalysis, product: ProductForm) -> ProductForm:
    """Return `product` with factors of moderate magnitude and all growth in the exponent."""
    for base, power in product.powers.items():
        if not analysis.get_growth_depth(base):
            continue
        if not analysis.numeric and not _match_exponential_pair(analysis, base):
            continue
        terms = analysis.get_exponential_terms(base)
        if pivot := _select_pivot(product, terms, power):
            ratios = [term.multiply_by(pivot, -1) for term in terms]
            rescaled = _rescale_terms(analysis, ratios).multiply_by(pivot)
        elif base in analysis.rescaled_bases:
            rescaled = analysis.rescaled_bases[base]
        else:
            rescaled = analysis.rescaled_bases[base] = _rescale_base(analysis, base)
        product = product.multiply_by(make_factor(base), -power).multiply_by(rescaled, power)
    return product


def _select_pivot(product: ProductForm, terms: list[ProductForm], power: int) -> ProductForm | None:
    """Return the exponential in `terms` whose `power` cancels most of the exponent of `product`.

    Without a pivot, derivatives by an exponent that is also outside the sum would cancel.
    """
    if len(terms) > _MAX_TERMS_TO_PIVOT:
        return None
    pivot, min_term_count = None, len(product.exponent)
    for term in terms:
        term_count = len(add_scaled(product.exponent, term.exponent, power))
        if term_count < min_term_count:
            pivot, min_term_count = make_exponential(term.exponent), term_count
    return pivot


def _rescale_base(analysis: FormAnalysis, base: Node) -> ProductForm:
    g, op = analysis.g, base.op
    if Trait.HYPERBOLIC in op.traits:
        cosh = make_exponential(
            {g.apply_op(elementary.LOG_COSH, ops.strip_negation(base.args[0])): 1}
        )
        return (
            cosh if op is ops.COSH else cosh.multiply_by(make_factor(g.apply_op(TANH, *base.args)))
        )
    if op in (ADD, EXPM1, POWER_MINUS_ONE):
        return _rescale_terms(analysis, analysis.get_exponential_terms(base))
    operand = base.args[1 if op is WHERE else 0]
    body = rescale_product(analysis, analysis.get_product_form(operand))
    if op is SUM:
        log_magnitude = _estimate_log_magnitude(analysis, body)
        # The maximum over an empty range is -inf. A term that lacks the index is computed even
        # then, and would overflow, so it is shifted by the maximum over its own indices only.
        term_indices = tuple(index for index in base.axes if index in log_magnitude.free)
        shift = g.apply_op(
            STOP_GRADIENT, g.apply_over_axes(ops.REDUCE_MAX, log_magnitude, base.axes)
        )
        term_shift = g.apply_op(
            STOP_GRADIENT, g.apply_over_axes(ops.REDUCE_MAX, log_magnitude, term_indices)
        )
        total = g.sum_over(_build_shifted_term(analysis, body, term_shift), base.axes)
        return ProductForm(1, {total: 1}, {shift: 1})
    if op is WHERE:
        condition = base.args[0]
        exponent = g.where(condition, analysis.build_sum(body.exponent), g.const(-1e300))
        return ProductForm(
            1, {g.select_or_zero(condition, analysis.build_mantissa(body)): 1}, {exponent: 1}
        )
    index_map, gathered = get_index_map(base), make_constant(body.scale)
    for x, power in body.powers.items():
        gathered = gathered.multiply_by(make_factor(build_take(g, x, index_map)), power)
    for x, weight in body.exponent.items():
        gathered = gathered.multiply_by(make_exponential({build_take(g, x, index_map): weight}))
    return gathered


def _rescale_terms(analysis: FormAnalysis, terms: Iterable[ProductForm]) -> ProductForm:
    """Return the sum of `terms` as m·exp(shift), as in log-sum-exp."""
    g = analysis.g
    terms = [rescale_product(analysis, term) for term in terms]
    terms.sort(key=lambda term: bool(term.exponent))
    if len(terms) == 2 and not any(term.powers for term in terms):
        return _rescale_pair(analysis, *terms)
    log_magnitudes = [_estimate_log_magnitude(analysis, term) for term in terms]
    shift = g.apply_op(STOP_GRADIENT, g.apply_op(ops.MAX, *log_magnitudes))
    shifted_terms = [_build_shifted_term(analysis, term, shift) for term in terms if term != ONE]
    unit_count = len(terms) - len(shifted_terms)
    shifted_unit = _build_shifted_term(analysis, ONE, shift)
    total = g.add(shifted_terms + [shifted_unit] * unit_count)
    if unit_count == 1:
        analysis.log1p_operands[total] = g.add([*shifted_terms, g.apply_op(EXPM1, g.neg(shift))])
    return ProductForm(1, {total: 1}, {shift: 1})


def _rescale_pair(analysis: FormAnalysis, first: ProductForm, second: ProductForm) -> ProductForm:
    """Return first + second without a shift. A difference is the matching sum times a tanh."""
    g = analysis.g
    log_ratio = _compute_log_ratio(analysis, second, first)
    if first.exponent:
        exponents = (first.exponent, add_scaled(first.exponent, log_ratio))
        operands = sorted(map(analysis.build_sum, exponents), key=by_id)
        log_sum = g.apply_op(elementary.LOG_ADD_EXP, *operands)
    else:
        log_sum = g.apply_op(ops.SOFTPLUS, analysis.build_sum(log_ratio))
    if (first.scale > 0) == (second.scale > 0):
        return ProductForm(first.scale, {}, {log_sum: 1})
    tanh = g.apply_op(TANH, analysis.build_sum(add_scaled({}, log_ratio, Fraction(1, 2))))
    return ProductForm(-first.scale, {tanh: 1}, {log_sum: 1})


def _estimate_log_magnitude(analysis: FormAnalysis, term: ProductForm) -> Node:
    """Return an approximation of log |term|."""
    g, exponent = analysis.g, analysis.build_sum(term.exponent)
    if not term.powers:
        return exponent
    log_weight = g.apply_op(elementary.LOG_ABS, analysis.build_mantissa(term._replace(scale=1)))
    return g.add((exponent, g.apply_op(ops.MAX, log_weight, g.const(_MIN_LOG_WEIGHT))))


def _build_shifted_term(analysis: FormAnalysis, term: ProductForm, shift: Node) -> Node:
    """Return term·exp(-shift)."""
    return analysis.build_product(term.multiply_by(make_exponential({shift: -1})), SHIFTED_EXP)
