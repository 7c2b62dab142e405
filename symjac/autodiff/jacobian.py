"""Jacobian, gradient, Hessian, JVP and VJP of block tensors.

Each function builds its result in `g`, which is a fork of the graph of the tensor.
"""

from enum import Enum, auto

from symjac.autodiff.context import DifferentiationContext
from symjac.autodiff.forward import Tangent, densify_term, make_tangent_key, propagate_tangents
from symjac.autodiff.reverse import propagate_adjoints
from symjac.errors import TooLargeError
from symjac.ir.block_tensor import BlockKey, Dimension, Tensor, make_scalar_tensor
from symjac.ir.builder import MAX_NODES, Graph
from symjac.ir.gather_scatter import build_take
from symjac.ir.instrumentation import compiler_pass
from symjac.ir.node import NO_INDICES, Index, Node


class Mode(Enum):
    """The intended use of a derivative, which selects its sweep and its guards."""

    CLOSED = auto()  # a formula as sympy.diff would write it
    SHARED = auto()  # a formula with the fewest distinct subexpressions
    NUMERIC = auto()  # generated code, with guards against singular partial derivatives


@compiler_pass
def jacobian(g: Graph, value: Tensor, wrt: Tensor, mode: Mode) -> Tensor:
    """Return d value / d wrt, with the dimensions of `value` followed by those of `wrt`."""
    context = DifferentiationContext(
        g, value.blocks.values(), wrt.blocks.values(), mode is Mode.NUMERIC
    )
    blocks: dict[BlockKey, Node] = {}
    if _should_use_reverse_mode(context, value, wrt, mode):
        rows = list(value.blocks)
        seeds = ((value.blocks[key], row, g.one) for row, key in enumerate(rows))
        adjoints = propagate_adjoints(context, seeds)
        for column, leaf in wrt.blocks.items():
            for row, block in adjoints.get(leaf, {}).items():
                if block is not g.zero:
                    blocks[rows[row] + column] = block
        return Tensor(g, value.dims + wrt.dims, blocks)
    layout, tangents = compute_basis_tangents(context, wrt)
    columns = list(wrt.blocks)
    for key, block in value.blocks.items():
        terms: dict[int, list[Node]] = {}
        for term in tangents.get(block, {}).items():
            column_index, dense = densify_term(context, *term)
            terms.setdefault(column_index, []).append(dense)
        for column_index, parts in terms.items():
            blocks[key + columns[column_index]] = g.add(parts)
    return Tensor(g, value.dims + layout.dims, blocks)


def compute_basis_tangents(
    context: DifferentiationContext, wrt: Tensor
) -> tuple[Tensor, dict[Node, Tangent]]:
    """Run a forward sweep seeded with the identity matrix; column k is block k of `wrt`.

    Return the layout of `wrt` on fresh indices, and the tangent of every active node.
    """
    g = context.g
    layout = Tensor(g, _clone_dims(g, wrt.dims), wrt.blocks)
    seeds: dict[Node, Tangent] = {}
    for column, (key, leaf) in enumerate(wrt.blocks.items()):
        constraints = (
            dict(zip(layout.get_block_axes(key), wrt.get_block_axes(key), strict=True))
            if leaf.free
            else {}
        )
        seeds[leaf] = {make_tangent_key(column, NO_INDICES, constraints): g.one}
    return layout, propagate_tangents(context, seeds)


def _clone_dims(g: Graph, dims: tuple[Dimension, ...]) -> tuple[Dimension, ...]:
    """Return a copy of `dims` with fresh indices of the same sizes."""

    def clone_index(index: Index) -> Index:
        return g.make_fresh_index(index.size)

    return tuple(
        tuple(tuple(map(clone_index, segment)) if segment else () for segment in dim)
        for dim in dims
    )


def _should_use_reverse_mode(
    context: DifferentiationContext, value: Tensor, wrt: Tensor, mode: Mode
) -> bool:
    """Return True if reverse mode should be used instead of forward mode.

    Raise `TooLargeError`, before any node is built, if the estimated cost is far above `MAX_NODES`.
    """
    if not value.is_scalarized:
        return False
    if not wrt.is_scalarized:
        return True
    if len(wrt.blocks) == 1 or (mode is not Mode.CLOSED and len(value.blocks) == 1):
        return len(wrt.blocks) > 1
    if mode is not Mode.CLOSED and len(value.blocks) <= min(len(wrt.blocks) // 4, 8):
        return True
    # Each edge costs one product per variable (forward) or output (reverse) connected to it.
    forward_cost = reverse_cost = 0
    input_masks = {leaf: 1 << k for k, leaf in enumerate(wrt.blocks.values())}
    for node in context.topological_order:
        mask = 0
        for arg in node.args:
            if operand_mask := input_masks.get(arg):
                mask |= operand_mask
                forward_cost += operand_mask.bit_count()
        input_masks[node] = mask
    output_masks = {block: 1 << k for k, block in enumerate(value.blocks.values())}
    for node in reversed(context.topological_order):
        mask = output_masks.get(node, 0)
        for arg in node.args:
            if arg in input_masks:
                output_masks[arg] = output_masks.get(arg, 0) | mask
                reverse_cost += mask.bit_count()
    use_reverse = mode is not Mode.CLOSED and reverse_cost < forward_cost
    # The cost overestimates the node count, because sums are n-ary and products are shared.
    if (cost := reverse_cost if use_reverse else forward_cost) > 4 * MAX_NODES:
        raise TooLargeError(
            f"this derivative needs about {cost:,} operations, and the limit is {MAX_NODES:,}; "
            "use jvp, vjp or hvp, or write repeated terms as a Sum over an IndexedBase"
        )
    return use_reverse


def gradient(g: Graph, value: Tensor, wrt: Tensor, mode: Mode) -> Tensor:
    """Return the gradient of the scalar `value`, with the dimensions of `wrt`."""
    return jacobian(g, make_scalar_tensor(g, value.as_scalar(g)), wrt, mode)


@compiler_pass
def hessian(g: Graph, first_derivative: Tensor, wrt: Tensor, mode: Mode) -> Tensor:
    """Return the Jacobian of `first_derivative`, a gradient.

    If `wrt` is unrolled, the lower triangle reuses the nodes of the upper triangle.
    """
    full = jacobian(g, first_derivative, wrt, mode)
    if not wrt.is_scalarized:
        return full
    rank = len(wrt.dims)
    upper = {key: block for key, block in full.blocks.items() if key[:rank] <= key[rank:]}
    mirrored = {key[rank:] + key[:rank]: block for key, block in upper.items()}
    return Tensor(g, full.dims, upper | mirrored)


@compiler_pass
def jvp(g: Graph, value: Tensor, wrt: Tensor, direction: Tensor) -> Tensor:
    """Return the Jacobian-vector product J·v. `direction` has the layout of `wrt`."""
    context = DifferentiationContext(g, value.blocks.values(), wrt.blocks.values(), guarded=True)
    tangents = propagate_tangents(
        context, {leaf: {0: direction.blocks[k]} for k, leaf in wrt.blocks.items()}
    )
    return value.with_blocks(g, (tangents.get(x, {}).get(0, g.zero) for x in value.blocks.values()))


@compiler_pass
def vjp(g: Graph, value: Tensor, wrt: Tensor, cotangent: Tensor) -> Tensor:
    """Return the vector-Jacobian product vᵀ·J. `cotangent` has the layout of `value`."""
    context = DifferentiationContext(g, value.blocks.values(), wrt.blocks.values(), guarded=True)
    seeds = [
        (block, 0, g.sum_over(cotangent.blocks[key], set(value.get_block_axes(key)) - block.free))
        for key, block in value.blocks.items()
    ]
    adjoints = propagate_adjoints(context, seeds)
    return wrt.with_blocks(g, (adjoints.get(x, {}).get(0, g.zero) for x in wrt.blocks.values()))


@compiler_pass
def select_wrt_entry(g: Graph, derivative: Tensor, positions: list[Node]) -> Tensor:
    """Given a `derivative` by an array, return the derivative by its entry at `positions`."""
    rank = len(derivative.dims) - len(positions)
    reads = {
        dim[0][0]: position for dim, position in zip(derivative.dims[rank:], positions, strict=True)
    }
    blocks = {key[:rank]: build_take(g, block, reads) for key, block in derivative.blocks.items()}
    return Tensor(g, derivative.dims[:rank], blocks)
