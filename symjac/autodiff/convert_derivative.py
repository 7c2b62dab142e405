"""Evaluate a `sympy.Derivative` in forward mode during conversion to IR."""

from collections.abc import Iterable
from typing import Any

import sympy as sp

from symjac.autodiff.context import DifferentiationContext
from symjac.autodiff.forward import propagate_tangents
from symjac.errors import UnsupportedError
from symjac.frontend.convert_function import is_bindable, try_convert_as_input
from symjac.frontend.convert_scalar import (
    Converter,
    Scope,
    converts,
    get_no_operands,
)
from symjac.frontend.custom_op import (
    TemplateKey,
    is_undefined_function,
)
from symjac.ir.builder import Graph, get_exact_value
from symjac.ir.gather_scatter import rebuild_node
from symjac.ir.node import Node, toposort_nodes
from symjac.ir.ops import CONST, INPUT
from symjac.rewrite.stabilize import stabilize_node


def _differentiate_expr(
    converter: Converter, scope: Scope, expr: Any, variable_counts: Iterable[Any]
) -> Node:
    """Return the node of `expr`, differentiated by each (symbol, order) in `variable_counts`."""
    g = converter.g
    *inner_counts, (symbol, order) = variable_counts
    if not order.is_Integer:
        raise UnsupportedError(f"the order of a Derivative must be a number, not {order}")
    if is_bindable(symbol):
        # Use a placeholder, because `symbol` may be bound to a value or may not be an input.
        leaf = g.make_input(sp.Dummy())
        inner_scope = converter.get_scope({**scope.bindings, symbol: leaf})
    else:
        leaf, inner_scope = converter.convert_scalar(symbol, scope), scope
        if leaf.op is not INPUT or leaf.free:
            raise UnsupportedError(
                f"a Derivative by {symbol} cannot be evaluated here; use Function.jacobian"
            )
    previous_inputs = set(g.inputs)
    if inner_counts:
        node = _differentiate_expr(converter, inner_scope, expr, inner_counts)
    else:
        node = converter.convert_scalar(expr, inner_scope)
    # The partial derivative rules are valid only for real operands.
    parts = [stabilize_node(g, part) for part in converter.complex_splitter.split_node(node)]
    for _ in range(order):
        tangents = propagate_tangents(
            DifferentiationContext(g, parts, [leaf], guarded=True), {leaf: {0: g.one}}
        )
        parts = [tangents.get(part, {}).get(0, g.zero) for part in parts]
    node, imaginary = parts
    if imaginary is not g.zero:
        node = g.add((node, g.mul_pair(g.convert_number(sp.I), imaginary)))
    if inner_scope is scope:
        return node
    node, absorbed = _substitute_placeholder(converter, scope, node, leaf, symbol)
    # x is not a parameter if it appears only in u(x, t), which is itself a parameter.
    if absorbed:
        for unused in absorbed.difference(toposort_nodes([node])):
            if unused.op is INPUT and unused.symbol not in previous_inputs:
                g.inputs.pop(unused.symbol, None)
    return node


def _substitute_placeholder(
    converter: Converter, scope: Scope, root: Node, leaf: Node, symbol: Any
) -> tuple[Node, set[Node]]:
    """Replace the placeholder `leaf` with `symbol` in `root`.

    Return the new root and the operands absorbed into inputs, such as t in q(t).
    """
    g = converter.g
    undefined_ops = _get_undefined_function_ops(g)
    symbols = {node: bound for bound, node in scope.bindings.items()} | {leaf: symbol}
    replacements: dict[Node, Node] = {}
    absorbed: set[Node] = set()

    def get_replacement(node: Node) -> Node:
        return (
            converter.convert_scalar(symbol, scope)
            if node is leaf
            else replacements.get(node, node)
        )

    for node in toposort_nodes([root]):
        if leaf not in node.args and replacements.keys().isdisjoint(node.args):
            continue
        if node.op in undefined_ops and node.op.closed_form:
            operands = [symbols.get(arg, _export_leaf(arg)) for arg in node.args]
            if None not in operands and len(set(operands)) == len(operands):
                call = node.op.closed_form(*operands)
                if is_bindable(call) and (
                    input_node := try_convert_as_input(converter, scope, call)
                ):
                    replacements[node] = input_node
                    absorbed.update(node.args)
                    continue
        replacements[node] = rebuild_node(g, node, tuple(map(get_replacement, node.args)))
    return get_replacement(root), absorbed


def _get_undefined_function_ops(g: Graph) -> set[Any]:
    return {
        op
        for key, op in g.custom_ops.items()
        if isinstance(key, TemplateKey) and is_bindable(key.template)
    }


def _export_leaf(node: Node) -> Any:
    """Return the SymPy expression of a constant or scalar input, or None for other nodes."""
    if node.op is CONST:
        return get_exact_value(node)
    return node.symbol if node.op is INPUT and not node.free else None


@converts(sp.Derivative, operands=get_no_operands)
def _convert_derivative(converter: Converter, scope: Scope, expr: Any, _: list[Node]) -> Node:
    call = expr.expr
    if is_undefined_function(call) and all(
        symbol in call.args for symbol, _ in expr.variable_count
    ):
        input_node = try_convert_as_input(converter, scope, expr)
        if input_node is not None:
            return input_node
    return _differentiate_expr(converter, scope, call, expr.variable_count)
