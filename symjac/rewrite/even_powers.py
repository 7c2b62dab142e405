"""Simplifies roots and absolute values of squares, whose chain rule is needlessly singular."""

from functools import partial

from symjac.ir import ops
from symjac.ir.block_tensor import Tensor, rewrite_tensor
from symjac.ir.builder import Graph
from symjac.ir.node import Node
from symjac.ir.op import Op
from symjac.ir.ops import ABS, CONST, POW


def simplify_even_powers(tensor: Tensor) -> Tensor:
    """Rewrite |x²| as x², and √(x²) as |x|."""
    return rewrite_tensor(tensor.graph, tensor, partial(_simplify_node, tensor.graph))


def _is_even_power(node: Node) -> bool:
    return node.op is POW and node.args[1].op is CONST and node.args[1].value % 2 == 0


def _is_square(node: Node, allowed_ops: tuple[Op, ...], depth: int = 3) -> bool:
    """Return True if `node` combines only even powers and positive constants by `allowed_ops`."""
    if node.op in allowed_ops:
        return depth > 0 and all(_is_square(x, allowed_ops, depth - 1) for x in node.args)
    return node.value > 0 if node.op is CONST else _is_even_power(node)


def is_sum_of_squares(node: Node) -> bool:
    """Return True if `node` is a sum of squares without a constant term, so that it can be zero."""
    if node.op is ops.ADD and any(term.op is CONST for term in node.args):
        return False
    return _is_square(node, (ops.MUL, ops.ADD, ops.SUM), depth=4)


def has_square_operand(node: Node) -> bool:
    """Return True if `node` is the absolute value, or a fractional power ≥ 1/2, of a square."""
    if node.op is ABS:
        return _is_square(node.args[0], (ops.MUL, ops.DIV, ops.ADD, ops.SUM))
    if node.op is not POW or node.args[1].op is not CONST:
        return False
    base, exponent = node.args
    return (
        exponent.value >= 0.5 and exponent.value % 1 != 0 and _is_square(base, (ops.MUL, ops.DIV))
    )


def _simplify_node(g: Graph, node: Node) -> Node:
    if not has_square_operand(node):
        return node
    if node.op is ABS:
        return node.args[0]
    return g.power(_build_square_root(g, node.args[0]), g.mul_pair(g.two, node.args[1]))


def _build_square_root(g: Graph, square: Node) -> Node:
    if square.op is CONST:
        return g.power(square, g.const(0.5))
    if square.op is POW:
        return g.power(g.apply_op(ABS, square.args[0]), g.const(int(square.args[1].value) // 2))
    roots = [_build_square_root(g, x) for x in square.args]
    return g.mul(roots) if square.op is ops.MUL else g.divide(*roots)
