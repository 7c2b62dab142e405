"""The pass that stabilizes the sums, products, powers and logarithms of exponentials."""

from symjac.ir import elementary, ops
from symjac.ir.affine import get_integer_value
from symjac.ir.block_tensor import Tensor, rewrite_tensor
from symjac.ir.builder import Graph
from symjac.ir.elementary import POWER_MINUS_ONE, SHIFTED_EXP
from symjac.ir.node import Node
from symjac.ir.op import Trait
from symjac.ir.ops import ABS, ADD, CONST, DIV, LOG, LOG1P, MUL, POW, SIGMOID
from symjac.rewrite.cancellation import (
    absorb_into_logarithm,
    find_cancelling_terms,
    get_product_key,
    may_be_near_one,
)
from symjac.rewrite.erfc_asymptotics import (
    fuse_hazards,
    is_error_function,
    move_tails_to_exponent,
)
from symjac.rewrite.exponent_rescaling import fuse_sigmoids, record_growth, rescale_product
from symjac.rewrite.log_product import (
    build_log,
    expand_log,
    extract_exponent,
    has_exponent,
    has_size_dependent_factor,
    is_tanh,
)
from symjac.rewrite.product_form import (
    ONE,
    FormAnalysis,
    ProductForm,
    add_scaled,
    is_power_of_constant,
    make_exponential,
    make_factor,
)

# The operations through which an unstable form propagates.
_ALGEBRAIC_OPS = frozenset(
    (ADD, MUL, DIV, POW, ABS, ops.NEG, ops.SCALE, ops.SUM, ops.TAKE, ops.WHERE)
)


def stabilize_exponentials(tensor: Tensor, numeric: bool) -> Tensor:
    """Apply `ExponentialRewriter` to every node of `tensor`."""
    return rewrite_tensor(
        tensor.graph, tensor, ExponentialRewriter(tensor.graph, numeric).rewrite_node
    )


class ExponentialRewriter:
    """Selects the rewrite for each node, bottom-up.

    The rewrites share one traversal, since each one uses the results of the others on its operands.
    """

    def __init__(self, g: Graph, numeric: bool) -> None:
        self._analysis = FormAnalysis(g, numeric)
        # The operations that may be unstable, and the algebraic expressions in them.
        self._candidates: set[Node] = set()

    def rewrite_node(self, node: Node) -> Node:
        analysis, op = self._analysis, node.op
        if op is LOG or op is LOG1P:
            return self._rewrite_log(node)
        if op is elementary.LOG_ABS and node.args[0] in self._candidates:
            operand = analysis.get_product_form(node.args[0])
            if has_exponent(analysis, operand):
                return expand_log(analysis, operand, absolute=True)
            return node
        numeric = analysis.numeric
        is_source = Trait.MAY_BE_UNSTABLE in op.traits or (numeric and is_error_function(op))
        power = node.args[0] if op is POWER_MINUS_ONE else node
        if not is_source and not is_power_of_constant(power):
            if op not in _ALGEBRAIC_OPS or self._candidates.isdisjoint(node.args):
                if op is not POW or not (numeric and may_be_near_one(node)):
                    return node
            elif op is ADD:
                node = self._rewrite_sum(node)
            elif op is POW and get_integer_value(node.args[1]) is None:
                node = _rewrite_real_power(analysis, node)
            elif op in (MUL, DIV, POW):
                node = _rewrite_product(analysis, node, self._candidates)
        # The builder may strip a sign or a constant factor when it rebuilds a user of the node.
        self._candidates.update((node, ops.strip_negation(node)))
        analysis.get_product_form(node)  # cached bottom-up, since its recursion depth is limited
        record_growth(analysis, ops.strip_negation(node))
        return node

    def _rewrite_sum(self, node: Node) -> Node:
        """Fuse pairs of terms that cancel, such as t·exp(z) - t and t - t·σ(z)."""
        analysis = self._analysis
        g = analysis.g
        terms = dict(enumerate(node.args))
        products = [fuse_sigmoids(analysis, analysis.get_product_form(x)) for x in node.args]
        indices = {get_product_key(product): index for index, product in enumerate(products)}
        for index, product in enumerate(products):
            for other_term, op, operand, scale in find_cancelling_terms(analysis, product):
                other_index = indices.get(get_product_key(other_term))
                if other_index is None or other_index not in terms or index not in terms:
                    continue
                z = operand if isinstance(operand, Node) else analysis.build_sum(operand)
                fused = self.rewrite_node(g.apply_op(op, z))
                if op is ops.SINH:
                    fused = self.rewrite_node(g.square(fused))
                coefficient = g.mul_pair(g.const(scale), terms.pop(other_index))
                self._candidates.add(coefficient)
                terms[index] = self.rewrite_node(g.mul_pair(coefficient, fused))
                break
        if len(terms) < len(node.args):
            node = g.add(terms.values())
        if analysis.numeric and analysis.log_operands:
            return absorb_into_logarithm(analysis, node)
        return node

    def _rewrite_log(self, node: Node) -> Node:
        """Expand a log or log1p whose operand may overflow or underflow."""
        analysis = self._analysis
        g, operand = analysis.g, node.args[0]
        is_candidate = operand in self._candidates
        if node.op is LOG1P:
            if not is_candidate or not analysis.numeric:
                return node
            if not analysis.is_exponential(analysis.get_product_form(operand)):
                return node
            operand = self.rewrite_node(g.add((operand, g.one)))
        elif not is_candidate:
            return build_log(analysis, operand)
        product = analysis.get_product_form(operand)
        if not (
            has_exponent(analysis, product)
            or has_size_dependent_factor(analysis, product)
            or is_tanh(analysis, product)
        ):
            return build_log(analysis, operand)
        result = expand_log(analysis, product)
        sums = [base for base in product.powers if analysis.get_exponential_terms(base)]
        is_log_of_sum = bool(sums) and list(product.powers.values()) == [1]
        if is_log_of_sum and result.op not in (ops.NEG, CONST):
            analysis.log_operands[result] = product
            self._candidates.add(result)
        return result


def _rewrite_product(analysis: FormAnalysis, node: Node, candidates: set[Node]) -> Node:
    """Cancel the growth of the factors of a product, a quotient or an integer power."""
    if analysis.numeric and (result := _rewrite_tails(analysis, analysis.get_product_form(node))):
        return result
    exponential_args = [
        arg
        for arg in node.args
        if arg in candidates and analysis.is_exponential(analysis.get_product_form(arg))
    ]
    if node.op is POW:
        has_exponential_divisor = bool(exponential_args) and node.args[1].value < 0
    else:
        has_exponential_divisor = node.op is DIV and node.args[1] in exponential_args
    if len(exponential_args) < 2 and not has_exponential_divisor:
        return node
    original = analysis.get_product_form(node)
    product = fuse_sigmoids(analysis, original)
    can_cancel = any(
        analysis.get_growth_depth(base)
        and (power < 0 or (original.exponent and Trait.HYPERBOLIC in base.op.traits))
        for base, power in original.powers.items()
    )
    if analysis.numeric and can_cancel and any(map(analysis.get_growth_depth, product.powers)):
        result = analysis.build_product(rescale_product(analysis, original), SHIFTED_EXP)
        return analysis.record_product_form(result, original)
    # Exponentials over different indices are cheaper to evaluate separately.
    index_sets = [arg.free for arg in exponential_args if analysis.get_product_form(arg).exponent]
    has_same_indices = len(index_sets) == len(exponential_args) and len(set(index_sets)) == 1
    can_merge = analysis.numeric and has_same_indices and not analysis.has_constant_power(original)
    if product is not original or can_merge:
        return analysis.record_product_form(analysis.build_product(product), original)
    return node


def _rewrite_tails(analysis: FormAnalysis, original: ProductForm) -> Node | None:
    """Rewrite a product that divides by a normal tail, or offsets its decay. Else return None."""
    if not any(map(analysis.is_tail, original.powers)):
        return None
    product = fuse_hazards(analysis, original)
    tail_powers = [power for base, power in product.powers.items() if analysis.is_tail(base)]
    may_grow = any(rate > 0 for rate in product.exponent.values())
    can_cancel = bool(tail_powers) and (may_grow or min(tail_powers) < 0)
    if can_cancel and not analysis.has_constant_power(product):
        product = move_tails_to_exponent(analysis, product)
    if product is original:
        return None
    result = analysis.build_product(rescale_product(analysis, product), SHIFTED_EXP)
    return analysis.record_product_form(result, original)


def _rewrite_real_power(analysis: FormAnalysis, node: Node) -> Node:
    """Rewrite (m·exp(z))ᵃ as mᵃ·exp(a·z)."""
    g, (base, power) = analysis.g, node.args
    original = analysis.get_product_form(base)
    may_underflow = any(x.op is SIGMOID or analysis.is_tail(x) for x in original.powers)
    if not analysis.numeric or not (may_underflow or analysis.is_exponential(original)):
        return node
    if analysis.has_constant_power(original):
        return node
    product = extract_exponent(analysis, original)
    is_root = power.op is CONST and power.value > 0
    if not product.exponent or product.scale < 0 or (product.powers and is_root):
        return node
    if power.op is CONST:
        exponent = add_scaled({}, product.exponent, power.value)
    else:
        exponent = analysis.get_linear_form(g.mul_pair(power, analysis.build_sum(product.exponent)))
    mantissa = analysis.build_mantissa(product)
    result = ONE if mantissa is g.one else make_factor(g.power(mantissa, power))
    result = result.multiply_by(make_exponential(exponent))
    return analysis.record_product_form(analysis.build_product(result, SHIFTED_EXP), result)
