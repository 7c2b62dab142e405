"""Which operands and inputs a computation is linear in."""

from collections.abc import Collection, Iterable, Sequence
from functools import reduce
from operator import or_

from symjac.ir import ops
from symjac.ir.node import Node, toposort_nodes


def find_linear_operands(node: Node, is_variable: Sequence[bool]) -> Collection[int]:
    """Return the positions of the operands in which `node` is jointly linear.

    The result is empty unless it includes every operand that `is_variable` marks.
    """
    if node.op in (ops.ADD, ops.NEG, ops.SUM):
        return range(len(is_variable))
    if node.op is ops.MUL and sum(is_variable) == 1:
        return [is_variable.index(True)]
    if node.op in (ops.DIV, ops.TAKE, ops.SCATTER) and not any(is_variable[1:]):
        return [0]
    if node.op is ops.WHERE and not is_variable[0]:
        return [1, 2]
    return []


def find_linear_inputs(roots: Iterable[Node], inputs: Sequence[Node]) -> list[bool]:
    """Return a flag for each of `inputs`, such that `roots` are jointly affine in those flagged."""
    nodes = toposort_nodes(roots)
    # Sets of inputs are bit masks.
    masks = {leaf: 1 << k for k, leaf in enumerate(inputs)}
    for node in nodes:
        masks[node] = reduce(or_, map(masks.__getitem__, node.args), masks.get(node, 0))
    nonlinear = 0
    # Products come last, since only one of their factors can stay, and the others may be gone.
    for node in sorted(nodes, key=lambda node: node.op is ops.MUL):
        if node.op is ops.ADD:  # It may have thousands of operands.
            continue
        is_variable = [False] * len(node.args)
        for k, operand in enumerate(node.args):
            is_variable[k] = bool(masks[operand] & ~nonlinear)
            if is_variable[k] and not find_linear_operands(node, is_variable):
                is_variable[k] = False
                nonlinear |= masks[operand]
    return [not nonlinear >> k & 1 for k in range(len(inputs))]
