"""Reverse mode (VJP): propagate adjoints, or cotangents, from the outputs to the variables."""

from collections.abc import Iterable

from symjac.autodiff.context import DifferentiationContext
from symjac.ir.gather_scatter import collect_free_indices
from symjac.ir.node import Node, get_differentiable_operands
from symjac.ir.op import LinearMap
from symjac.ir.ops import ADD


def propagate_adjoints(
    context: DifferentiationContext, seeds: Iterable[tuple[Node, int, Node]]
) -> dict[Node, dict[int, Node]]:
    """Return the adjoint of each variable for each row, given `seeds` of (output, row, adjoint).

    The free indices of an adjoint are a subset of those of its node.
    """
    g, active, multiply = context.g, context.active, context.multiply
    pending: dict[Node, dict[int, list[Node]]] = {}
    for output, row, adjoint in seeds:
        if output in active:
            pending.setdefault(output, {}).setdefault(row, []).append(adjoint)
    for node in reversed(context.topological_order):
        rows = pending.pop(node, None)
        if rows is None:
            continue
        adjoints = [(row, context.add_terms(terms)) for row, terms in rows.items()]
        if node.op.jvp is not None:
            for k, arg in enumerate(get_differentiable_operands(node)):
                for linear_map in node.op.jvp(g, node, k) if arg in active else ():
                    for row, adjoint in adjoints:
                        term = _apply_transpose(context, node, arg, linear_map, adjoint)
                        pending.setdefault(arg, {}).setdefault(row, []).append(term)
            continue
        for k, arg in enumerate(node.args):
            if arg not in active:
                continue
            weight = g.one if node.op is ADD else context.build_partial(node, k)
            if weight is g.zero:
                continue
            operand_terms = pending.setdefault(arg, {})
            for row, adjoint in adjoints:
                term = adjoint if weight is g.one else multiply(weight, adjoint)
                if node.free:
                    term = context.build_scatter(term, node.free - arg.free, {})
                operand_terms.setdefault(row, []).append(term)
    return {
        variable: {row: context.add_terms(terms) for row, terms in rows.items()}
        for variable, rows in pending.items()
    }


def _apply_transpose(
    context: DifferentiationContext, node: Node, operand: Node, linear_map: LinearMap, adjoint: Node
) -> Node:
    """Apply the transpose of `linear_map`, a JVP term of `node` in `operand`, to `adjoint`."""
    reads = {
        key: position for key, position in linear_map.gather_map.items() if key in operand.free
    }
    domain = node.free.difference(linear_map.scatter_map).union(
        linear_map.summed_axes
    ) | collect_free_indices(reads.values())
    term = context.multiply(linear_map.weight, context.build_take(adjoint, linear_map.scatter_map))
    return context.build_scatter(term, domain - operand.free.difference(reads), reads)
