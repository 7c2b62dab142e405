"""Sparse Jacobians in COO format, from the sparsity of the tangents at the outputs."""

from typing import NamedTuple

from symjac.autodiff.context import DifferentiationContext
from symjac.autodiff.forward import TangentSparsity
from symjac.autodiff.jacobian import compute_basis_tangents
from symjac.ir.affine import build_range_conditions, is_in_range
from symjac.ir.block_tensor import (
    BlockKey,
    Segment,
    Tensor,
    build_flat_position,
    build_segment_offsets,
)
from symjac.ir.builder import Graph
from symjac.ir.gather_scatter import IndexMap, collect_free_indices
from symjac.ir.instrumentation import compiler_pass
from symjac.ir.node import Node, sort_indices, toposort_nodes
from symjac.ir.ops import AND, INPUT


class Triplets(NamedTuple):
    """COO vectors of equal length. Duplicate entries are summed, and row -1 marks no entry."""

    values: Tensor
    rows: Tensor
    columns: Tensor


class _FlatIndexer:
    """A map from the entries of a tensor to flat indices in C order."""

    def __init__(self, g: Graph, tensor: Tensor) -> None:
        self.g, self.dims = g, tensor.dims
        self.starts = [build_segment_offsets(g, dim) for dim in tensor.dims]

    def build_flat_index(self, key: BlockKey, constraints: IndexMap) -> Node:
        g = self.g
        coordinates = []
        for dim, starts, k in zip(self.dims, self.starts, key, strict=True):
            positions = [constraints.get(index, index) for index in dim[k]]
            coordinates.append(
                g.add((starts[k], build_flat_position(g, positions, [i.size for i in dim[k]])))
            )
        return build_flat_position(g, coordinates, [starts[-1] for starts in self.starts])


@compiler_pass
def sparse_jacobian(g: Graph, value: Tensor, wrt: Tensor) -> Triplets:
    """Return the Jacobian of the flattened `value` with respect to the flattened `wrt`."""
    context = DifferentiationContext(g, value.blocks.values(), wrt.blocks.values(), guarded=True)
    layout, tangents = compute_basis_tangents(context, wrt)
    row_indexer, column_indexer = _FlatIndexer(g, value), _FlatIndexer(g, layout)
    column_keys = list(wrt.blocks)
    segments: list[Segment] = []
    triplets = []
    for key, block in value.blocks.items():
        for tangent_key, entry in tangents.get(block, {}).items():
            column_index, bound_indices, constraint_pairs = (
                TangentSparsity(tangent_key) if isinstance(tangent_key, int) else tangent_key
            )
            constraints, column = dict(constraint_pairs), column_keys[column_index]
            axes = {*value.get_block_axes(key), *layout.get_block_axes(column)} - constraints.keys()
            segments.append(
                sort_indices(axes | collect_free_indices(constraints.values()) | set(bound_indices))
            )
            is_present = g.all_of(
                [
                    *_build_bounds_conditions(g, constraints),
                    *_get_structural_conditions(context, entry),
                ]
            )
            row = g.where(is_present, row_indexer.build_flat_index(key, constraints), g.minus_one)
            triplets.append((entry, row, column_indexer.build_flat_index(column, constraints)))
    values, rows, columns = (
        Tensor(g, (tuple(segments),), {(k,): triplet[part] for k, triplet in enumerate(triplets)})
        for part in range(3)
    )
    return Triplets(values, rows, columns)


def _build_bounds_conditions(g: Graph, constraints: IndexMap) -> list[Node]:
    """Return the bounds conditions for the `constraints` that are not provably in range."""
    return [
        g.all_of(build_range_conditions(g, position, index.size))
        for index, position in constraints.items()
        if not is_in_range(g, position, index.size)
    ]


def _get_structural_conditions(context: DifferentiationContext, entry: Node) -> list[Node]:
    """Return the conjuncts of the support of `entry` that use only indices and sizes (j > i)."""
    if not entry.free:
        return []
    support = context.split_support(entry)[0]
    return [
        condition
        for condition in (support.args if support.op is AND else [support])
        if all(
            node in context.g.length_inputs
            for node in toposort_nodes([condition])
            if node.op is INPUT
        )
    ]
