"""Prints the IR as text, one node to a line, for debugging passes."""

from collections.abc import Iterable
from typing import Any

from symjac.ir.block_tensor import Tensor
from symjac.ir.node import Index, Node, sort_indices, toposort_nodes
from symjac.ir.ops import CONST, NUMBER, TRUTH


def format_ir(*tensors: Tensor) -> str:
    """Return the nodes of `tensors` in execution order, then the blocks of each tensor.

    A line is `%id[free indices] = operation operands attributes`. Constants appear inline.
    """
    blocks = [block for tensor in tensors for block in tensor.blocks.values()]
    axes = [
        axis for tensor in tensors for dim in tensor.dims for segment in dim for axis in segment
    ]
    nodes = toposort_nodes([*blocks, *axes])
    indices = [
        *axes,
        *(index for node in nodes for index in _find_indices([node, *node.attributes.values()])),
    ]
    nodes = toposort_nodes([*nodes, *indices, *(index.size for index in indices)])
    lines = [format_node(node) for node in nodes if node.op not in (CONST, NUMBER, TRUTH)]
    for number, tensor in enumerate(tensors):
        for key, block in tensor.blocks.items():
            subscript = str(list(key)) if key else ""
            target = f"out{number}{subscript}{_format_indices(tensor.get_block_axes(key))}"
            lines.append(f"{target} = {_format_value(block)}")
    return "\n".join(lines)


def format_node(node: Node) -> str:
    """Return the line that defines `node`."""
    if isinstance(node, Index):
        return f"{_format_value(node)} = range {_format_value(node.size)}"
    parts = [node.op.name, *map(_format_value, node.args)]
    for name, value in node.attributes.items():
        if value not in ((), 0):
            parts.append(f"{name}={_format_value(value)}")
    return f"%{node.id}{_format_indices(sort_indices(node.free))} = {' '.join(parts)}"


def _format_indices(indices: tuple[Index, ...]) -> str:
    return f"[{_format_attributes(indices)}]" if indices else ""


def _format_attributes(values: tuple[Any, ...]) -> str:
    return ", ".join(map(_format_value, values))


def _format_value(value: Any) -> str:
    if isinstance(value, Index):
        return f"i{value.id}"
    if isinstance(value, Node):
        if value.op in (CONST, NUMBER, TRUTH):
            return str(value.expr if value.op is NUMBER else value.value)
        return f"%{value.id}"
    return f"({_format_attributes(value)})" if type(value) is tuple else str(value)


def _find_indices(values: Iterable[Any]) -> list[Index]:
    indices = []
    for value in values:
        if isinstance(value, Index):
            indices.append(value)
        elif type(value) is tuple:
            indices += _find_indices(value)
    return indices
