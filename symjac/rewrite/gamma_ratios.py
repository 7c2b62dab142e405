"""Products of gamma functions and powers, whose factors overflow long before the product does."""

from functools import partial

from symjac.frontend.custom_op import TemplateKey, apply_template, get_placeholders
from symjac.frontend.log_gamma import build_log_product_template
from symjac.frontend.special_functions import GAMMA_RATIOS
from symjac.ir import ops
from symjac.ir.block_tensor import Tensor, rewrite_tensor
from symjac.ir.builder import Graph
from symjac.ir.elementary import LOG_ABS, get_base_and_exponent, select_stable_form
from symjac.ir.node import Node
from symjac.ir.op import Op
from symjac.ir.ops import ABS, CONST
from symjac.rewrite.product_form import ONE, FormAnalysis, ProductForm, compute_log_abs

type _GammaOps = dict[Op, TemplateKey]

_PRODUCT_OPS = (ops.MUL, ops.DIV, ops.SCALE, ops.NEG)
# The original product is more accurate. It and the squares in its derivatives stay in range while
# the logarithms of the large factors, and those of the small ones, each sum to at most this.
_MAX_SAFE_LOG = 340
# Above this sum of |logarithms|, the product has fewer than six correct digits.
_MAX_ACCURATE_LOG = 1e9
# A higher power is computed through a logarithm. At a zero base, it vanishes to this order.
_MAX_DIRECT_POWER = 4
# A smaller base counts as zero, since the second derivative of its logarithm would overflow.
_ZERO_THRESHOLD = 1e-150
# Finite, and low enough that no factor that multiplies a power of zero overflows.
_LOG_OF_ZERO = -750


def find_gamma_ops(g: Graph) -> _GammaOps:
    """Return the operations of `g` that are gamma functions or ratios of them, with their keys."""
    return {
        op: key
        for key, op in g.custom_ops.items()
        if isinstance(key, TemplateKey)
        and key.cls in GAMMA_RATIOS
        and list(key.template.args) == get_placeholders(key.operand_count)
    }


def rescale_gamma_ratios(tensor: Tensor) -> Tensor:
    """Move gamma functions and high powers into an exponential, where they would be out of range.

    Each result is a plain product m·exp(z), which `stabilize_exponentials` can rewrite further.
    """
    g = tensor.graph
    analysis = FormAnalysis(g, numeric=False)
    return rewrite_tensor(g, tensor, partial(_rewrite_product, analysis, find_gamma_ops(g)))


def _rewrite_product(analysis: FormAnalysis, gamma_ops: _GammaOps, node: Node) -> Node:
    if node.op not in _PRODUCT_OPS:
        return node
    g, original = analysis.g, analysis.get_product_form(node)
    large_factors = _select_large_factors(g, gamma_ops, original)
    logarithms, sign = _build_logarithms(g, gamma_ops, large_factors)
    log_magnitudes = logarithms
    if original.exponent:
        log_magnitudes = [*logarithms, analysis.build_sum(original.exponent)]
    if not logarithms or len(log_magnitudes) < 2:
        return node
    needs_rescaling = _build_rescaling_condition(g, log_magnitudes)
    mantissa = select_stable_form(g, needs_rescaling, sign, analysis.build_product(large_factors))
    exponent = select_stable_form(g, needs_rescaling, g.add(logarithms), g.zero)
    rescaled = ProductForm(1, {mantissa: 1}, analysis.get_linear_form(exponent))
    result = analysis.build_product(original.multiply_by(large_factors, -1).multiply_by(rescaled))
    return analysis.record_product_form(result, original)


def _build_rescaling_condition(g: Graph, logarithms: list[Node]) -> Node:
    """Return the condition that factors with these `logarithms` need the logarithmic form.

    It is false at a pole, a zero or a negative gamma function, whose logarithm is not finite.
    """
    abs_total, total = g.add(g.apply_op(ABS, x) for x in logarithms), g.add(logarithms)
    is_unsafe = g.less_than(g.const(2 * _MAX_SAFE_LOG), g.add((abs_total, g.apply_op(ABS, total))))
    # A product far below the underflow threshold has no digits to lose.
    limit = g.apply_op(
        ops.MAX, g.const(_MAX_ACCURATE_LOG), g.mul_pair(g.const(-_MAX_ACCURATE_LOG / 1000), total)
    )
    return g.all_of((is_unsafe, g.less_than(abs_total, limit)))


def _select_large_factors(g: Graph, gamma_ops: _GammaOps, product: ProductForm) -> ProductForm:
    """Return the gamma functions and high powers of `product`, or 1 if it has no gamma function."""
    powers, has_gamma = {}, False
    for factor, count in product.powers.items():
        base, exponent = get_base_and_exponent(g, factor)
        is_low_power = exponent.op is CONST and abs(count * exponent.value) <= _MAX_DIRECT_POWER
        has_gamma |= base.op in gamma_ops
        if base.op in gamma_ops or not is_low_power:
            powers[factor] = count
    # The factorial of a constant has already been folded into the scale.
    scale = product.scale if product.scale > 0 else -product.scale
    if g.large_constants and g.const(scale) in g.large_constants:
        return ProductForm(scale, powers, {})
    return ProductForm(1, powers, {}) if has_gamma else ONE


def _build_logarithms(
    g: Graph, gamma_ops: _GammaOps, product: ProductForm
) -> tuple[list[Node], Node]:
    """Return log |factor| for each factor of `product`, and the product of their signs."""
    signs = []
    logarithms = [] if product.scale == 1 else [g.const(compute_log_abs(product.scale))]
    for factor, count in product.powers.items():
        base, exponent = get_base_and_exponent(g, factor)
        power = g.mul_pair(g.const(count), exponent)
        if base.op in gamma_ops:
            logarithms.append(g.mul_pair(power, _build_log_gamma(g, gamma_ops[base.op], base)))
            continue
        # A power of zero stays in the product of signs, where it has its own derivatives.
        is_zero = g.less_than(g.apply_op(ABS, base), g.const(_ZERO_THRESHOLD))
        log_of_zero = g.select_or_zero(
            g.less_than(g.const(_MAX_DIRECT_POWER), power), g.const(_LOG_OF_ZERO)
        )
        logarithms.append(
            g.mul_pair(power, g.where(is_zero, log_of_zero, g.apply_op(LOG_ABS, base)))
        )
        signs.append(g.power(g.where(is_zero, base, g.apply_op(ops.SIGN, base)), power))
    return logarithms, g.mul(signs)


def _build_log_gamma(g: Graph, key: TemplateKey, call: Node) -> Node:
    template, _, spec = build_log_product_template(key.template)
    return apply_template(g, template, [*call.args, g.one], lambda: spec)
