"""The pipeline that rewrites forms that overflow or cancel, before they are differentiated.

Each pass maps a tensor to a tensor, and adds nodes to that tensor's graph.
"""

from typing import NamedTuple

from symjac.ir.block_tensor import Tensor, rewrite_nodes
from symjac.ir.builder import Graph
from symjac.ir.node import Node
from symjac.ir.op import Trait
from symjac.ir.ops import ABS, LOG, POW
from symjac.rewrite.cancellation import may_be_near_one
from symjac.rewrite.erfc_asymptotics import is_error_function
from symjac.rewrite.even_powers import has_square_operand, simplify_even_powers
from symjac.rewrite.exponentials import ExponentialRewriter, stabilize_exponentials
from symjac.rewrite.gamma_ratios import find_gamma_ops, rescale_gamma_ratios
from symjac.rewrite.product_form import is_power_of_constant
from symjac.rewrite.removable_singularities import RATIO_OPS, remove_singularities


def stabilize_tensor(tensor: Tensor, numeric: bool) -> Tensor:
    """Return `tensor` in stable forms. Only `numeric` allows forms that are hard to read."""
    enabled = _select_passes(tensor.graph, numeric)
    if not any(enabled):
        return tensor
    # The passes share one fork, so that the caller's graph is not modified.
    tensor = tensor.with_blocks(tensor.graph.fork(), tensor.blocks.values())
    if enabled.even_powers:
        tensor = simplify_even_powers(tensor)
    if enabled.gamma_ratios:
        tensor = rescale_gamma_ratios(tensor)
    if enabled.exponentials:
        tensor = stabilize_exponentials(tensor, numeric)
    if enabled.singularities:
        tensor = remove_singularities(tensor)
    return tensor


def stabilize_node(g: Graph, node: Node) -> Node:
    """Return `node` in the readable stable forms, for a derivative taken during conversion."""
    rewriter = ExponentialRewriter(g, numeric=False)
    return rewrite_nodes(g, [node], rewriter.rewrite_node).get(node, node)


class _EnabledPasses(NamedTuple):
    exponentials: bool
    even_powers: bool = False
    gamma_ratios: bool = False
    singularities: bool = False


def _select_passes(g: Graph, numeric: bool) -> _EnabledPasses:
    """Return the passes that may change a node of `g`, judging by the operations that it has."""
    used_ops = {node.op for node in g.node_table.values()}
    powers = [node for node in g.node_table.values() if node.op is POW or node.op is ABS]
    has_unstable_op = any(op is LOG or Trait.MAY_BE_UNSTABLE in op.traits for op in used_ops)
    exponentials = has_unstable_op or any(map(is_power_of_constant, powers))
    if not numeric:
        return _EnabledPasses(exponentials)
    gamma_ratios = bool(g.large_constants or find_gamma_ops(g))
    exponentials = (
        exponentials
        or gamma_ratios
        or any(map(is_error_function, used_ops))
        or any(map(may_be_near_one, powers))
    )
    return _EnabledPasses(
        exponentials,
        even_powers=any(map(has_square_operand, powers)),
        gamma_ratios=gamma_ratios,
        # `stabilize_exponentials` introduces expm1, log1p and tanh.
        singularities=exponentials or not used_ops.isdisjoint(RATIO_OPS),
    )
