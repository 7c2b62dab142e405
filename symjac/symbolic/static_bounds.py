"""Static bounds check for closed forms: reject reads that are out of range at every size.

A closed form has no call at which to check its reads, and a derivative would drop their terms. The
bounds check is evaluated on a grid of small and large sizes instead. A long range is sampled at its
two ends, where affine indices take their extremes.
"""

import math
from collections.abc import Container, Iterable
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from symjac.errors import OutOfRangeError
from symjac.ir import ops
from symjac.ir.affine import build_affine_sum, infer_position_bounds
from symjac.ir.block_tensor import Tensor
from symjac.ir.builder import Graph
from symjac.ir.node import Index, Node, sort_indices, toposort_nodes
from symjac.ir.op import Kind, Op
from symjac.rewrite.array_reads import Read, find_unproven_reads
from symjac.symbolic.export_scalar import ScalarExporter

_SMALL_SIZES = (1, 4)
# A product of three such sizes is still exact in float64.
_LARGE_SIZE = 2**17
_MAX_SIZE_SYMBOLS = 5
_MAX_ARRAY_ENTRIES = 2**14


def validate_static_bounds(
    source: Tensor, variables: Iterable[Node], ignored_arrays: Container[Node]
) -> None:
    """Raise `OutOfRangeError` if the scalar `source` has a read that no sizes make valid."""
    if not source.blocks:
        return
    g = source.graph.fork()
    reads = find_unproven_reads(g, source, variables)
    size_nodes = _expand_sizes(node for node in g.node_table.values() if isinstance(node, Index))
    size_inputs = {node for node in size_nodes if node.op is ops.INPUT}
    for read in reads:
        if read.take.args[0] not in ignored_arrays:
            _validate_read(g, read, size_inputs)


def _expand_sizes(roots: Iterable[Node]) -> list[Node]:
    """Return the nodes under `roots` and under the sizes of the indices that they use."""
    nodes = toposort_nodes(roots)
    reduced = [
        index for node in nodes if node.op in (ops.ANY, ops.REDUCE_MAX) for index in node.axes
    ]
    indices = [node for node in (*nodes, *reduced) if isinstance(node, Index)]
    return toposort_nodes([*nodes, *indices, *(index.size for index in indices)])


def _can_evaluate(op: Op) -> bool:
    if op.kind is Kind.ELEMENTWISE:
        return isinstance(op.array_impl, np.ufunc) or op is ops.WHERE
    return op in (ops.ANY, ops.REDUCE_MAX, ops.CONST, ops.TRUTH, ops.INDEX)


def _validate_read(g: Graph, read: Read, size_inputs: set[Node]) -> None:
    invalid_index = read.build_invalid_index(g, read.is_live)
    is_reached = g.apply_over_axes(
        ops.ANY, read.is_live, sort_indices(read.is_live.free | read.position.free)
    )
    nodes = _expand_sizes([invalid_index, is_reached, read.axis.size])
    symbols = [node for node in nodes if node in size_inputs]
    depends_on_data = not all(x in size_inputs or _can_evaluate(x.op) for x in nodes)
    if depends_on_data or len(symbols) > _MAX_SIZE_SYMBOLS:
        return
    constants = [
        abs(float(x.value)) for x in nodes if x.op is ops.CONST and -(2**40) < x.value < 2**40
    ]
    large_size = max(_LARGE_SIZE, 4 * math.ceil(max(constants, default=0)))
    axis_symbols = set(toposort_nodes([read.axis.size])).intersection(symbols)
    # A read that is valid only in an array of a few entries, such as x[2*i], is still rejected.
    grid = [
        sizes
        for sizes in product((*_SMALL_SIZES, large_size), repeat=len(symbols))
        if not axis_symbols
        or any(x in axis_symbols and n == large_size for x, n in zip(symbols, sizes, strict=True))
    ]
    values = _evaluate_on_grid(nodes, dict(zip(symbols, np.array(grid, float).T, strict=True)))
    indices, reached = np.broadcast_arrays(values[invalid_index], values[is_reached])
    indices = indices[reached]
    is_above = indices >= 0
    if not indices.size or np.isneginf(indices).any() or is_above.any() != is_above.all():
        return
    last_index = build_affine_sum(g, read.axis.size, shift=-1)
    if (indices == indices[0]).all() and abs(indices[0]) < large_size / 2:
        index = f"{indices[0]:.15g}"
    elif limits := infer_position_bounds(g, read.position):
        index = str(ScalarExporter().export_nodes([limits[1] if is_above[0] else limits[0]])[0])
    else:
        index = "an index that depends on the sizes"
    raise OutOfRangeError(
        f"{read.format_array()} is read at {index}, but its indices run from 0 to "
        f"{ScalarExporter().export_nodes([last_index])[0]}; change the limits or guard the read "
        "with Piecewise"
    )


def _evaluate_on_grid(nodes: list[Node], sizes: dict[Node, NDArray[np.float64]]) -> dict[Node, Any]:
    """Return an array for each of `nodes`: one axis for each index, then one along `sizes`."""
    indices = [node for node in nodes if isinstance(node, Index)]
    axis_of = {index: -2 - k for k, index in enumerate(indices)}
    rank = max(len(node.free) for node in nodes) or 1
    grid_length = max(map(len, sizes.values()), default=1)
    end_length = max(int((_MAX_ARRAY_ENTRIES / grid_length) ** (1 / rank)) // 2, 2)
    offsets = np.arange(-end_length, end_length)
    values: dict[Node, Any] = dict(sizes)
    with np.errstate(all="ignore"):
        for node in nodes:
            op, operands = node.op, [values[operand] for operand in node.args]
            if isinstance(node, Index):
                size = values[node.size]
                offset = offsets.reshape(-1, *[1] * (-1 - axis_of[node]))
                values[node] = np.clip(np.where(offset < 0, size + offset, offset), 0, size - 1)
            elif op.array_impl is not None:
                values[node] = op.call_implementation(op.array_impl, operands)
            elif op.reduction is not None:
                result = operands[0]
                for index in node.axes:
                    if index in node.args[0].free:
                        result = result.max(axis_of[index], keepdims=True)
                    is_empty = values[index.size] <= 0
                    result = np.where(is_empty, op.reduction.identity, result)
                values[node] = result
            elif op is not ops.INPUT:
                values[node] = np.array([node.value], bool if op is ops.TRUTH else float)
    return values
