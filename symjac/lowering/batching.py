"""Specializes a program for a call: over a batch, or with one argument for each variable.

A batch axis is one more index, so it needs no dedicated code. A value that is invariant along it
lacks that index, and is computed once.
"""

from dataclasses import replace
from itertools import product
from typing import NamedTuple

from symjac.frontend.convert_indexed import get_declared_shape
from symjac.frontend.signature import AuxiliarySymbol, Signature
from symjac.ir.block_tensor import (
    Tensor,
    add_leading_axes,
    make_dense_tensor,
    make_scalar_tensor,
    substitute_inputs,
)
from symjac.ir.instrumentation import compiler_pass
from symjac.ir.node import Node
from symjac.lowering.program import Program

# Both backends are slow if the innermost axis is shorter than this.
MIN_INNER_AXIS_LENGTH = 8


class CallLayout(NamedTuple):
    """The calling convention of a kernel. The batch lengths are its last arguments."""

    # Whether each variable is a separate argument, instead of a part of one point.
    is_split: bool = False
    # For each batch axis, the indices of the arguments that have it.
    axes: tuple[tuple[int, ...], ...] = ()
    # The batch axis to split into blocks, and the one to keep contiguous.
    outer_axis: int = 0
    inner_axis: int = 0
    # These two set the `Program` fields of the same names.
    is_unblocked: bool = False
    small_dimensions: frozenset[Node] = frozenset()


DEFAULT_LAYOUT = CallLayout()


@compiler_pass
def apply_layout(program: Program, signature: Signature, layout: CallLayout) -> Program:
    """Return `program` specialized for `layout`."""
    if layout.is_split:
        program = replace(program, arguments=(*_split_point(signature), *program.arguments[1:]))
    if small_sizes := layout.small_dimensions:
        rows = frozenset(index for index in program.row_indices if index.size not in small_sizes)
        blocked_indices = tuple(
            index for index in program.blocked_indices if index.size not in small_sizes
        )
        program = replace(
            program, blocked_indices=blocked_indices, row_indices=rows, small_dimensions=small_sizes
        )
    if layout.axes:
        program = _add_batch_axes(program, layout)
    return replace(program, is_unblocked=True) if layout.is_unblocked else program


def _split_point(signature: Signature) -> list[Tensor]:
    """Return one argument tensor for each variable of `signature`."""
    graph, leaves = signature.point.graph, iter(signature.point.blocks.values())
    tensors = []
    for variable in signature.variables:
        if variable in graph.inputs:
            leaf = next(leaves)
            tensors.append(make_dense_tensor(graph, leaf, leaf.axes))
        else:
            shape = [int(size) for size in get_declared_shape(variable) or ()]
            entries = {key: next(leaves) for key in product(*map(range, shape))}
            tensors.append(Tensor(graph, tuple(((),) * size for size in shape), entries))
    return tensors


def _add_batch_axes(program: Program, layout: CallLayout) -> Program:
    """Return `program` with one leading index for each of `layout.axes`."""
    graph, batch_axes = program.graph.fork(), range(len(layout.axes))
    lengths = [graph.add_input(AuxiliarySymbol("batch length", axis)) for axis in batch_axes]
    graph.length_inputs.update(lengths)
    # The row index that is created first is the contiguous one.
    creation_order = sorted(batch_axes, key=lambda axis: axis != layout.inner_axis)
    axis_indices = {axis: graph.make_fresh_index(lengths[axis]) for axis in creation_order}
    rows = [axis_indices[axis] for axis in batch_axes]
    arguments = list(program.arguments)
    batched_leaves: dict[Node, Node] = {}
    for k, argument in enumerate(arguments):
        argument_rows = [
            row
            for row, argument_indices in zip(rows, layout.axes, strict=True)
            if k in argument_indices
        ]
        if argument_rows:
            for leaf in argument.blocks.values():
                batched_leaves[leaf] = graph.add_input(
                    AuxiliarySymbol("rows", leaf.symbol), (*argument_rows, *leaf.axes)
                )
            blocks = [batched_leaves[leaf] for leaf in argument.blocks.values()]
            arguments[k] = add_leading_axes(argument.with_blocks(graph, blocks), *argument_rows)
    return replace(
        program,
        graph=graph,
        arguments=(*arguments, *(make_scalar_tensor(graph, length) for length in lengths)),
        outputs=tuple(
            add_leading_axes(substitute_inputs(graph, output, batched_leaves), *rows)
            for output in program.outputs
        ),
        blocked_indices=tuple(
            dict.fromkeys((rows[layout.outer_axis], *rows, *program.blocked_indices))
        ),
        row_indices=program.row_indices.union(rows),
    )
