"""Forward mode (JVP): propagate tangents and their sparsity from the variables to the outputs.

The tangent of x[i + 1] with respect to x[q] is stored as the value 1 with the *index constraint*
q = i + 1, instead of a Kronecker delta over (i, q). Constraints propagate until a reduction
eliminates them. Those that remain at an output are its sparsity pattern.
"""

from collections.abc import Mapping
from typing import NamedTuple

from symjac.autodiff.context import DifferentiationContext
from symjac.ir.gather_scatter import IndexMap, apply_index_map, build_take, collect_free_indices
from symjac.ir.node import Index, Node, get_differentiable_operands, sort_indices
from symjac.ir.op import LinearMap
from symjac.ir.ops import ADD, WHERE


class TangentSparsity(NamedTuple):
    """The key of a tangent term that represents scatter(value, bound_indices, constraints).

    `column` identifies the seed. The indices in `bound_indices` are fresh.
    """

    column: int
    bound_indices: tuple[Index, ...] = ()
    constraints: tuple[tuple[Index, Node], ...] = ()


# A sum of terms, each keyed by its sparsity, or by its column if it has no constraints.
type Tangent = dict[int | TangentSparsity, Node]


def make_tangent_key(
    column: int, bound_indices: frozenset[Index], constraints: IndexMap
) -> int | TangentSparsity:
    """Return the canonical key of a tangent term: `column` alone if there are no `constraints`."""
    if not constraints:
        return column
    return TangentSparsity(
        column,
        sort_indices(bound_indices),
        tuple((key, constraints[key]) for key in sort_indices(constraints)),
    )


def propagate_tangents(
    context: DifferentiationContext, seeds: Mapping[Node, Tangent]
) -> dict[Node, Tangent]:
    """Return the tangent of every active node, given the tangents `seeds` of the inputs."""
    g, multiply = context.g, context.multiply
    tangents = dict(seeds)
    index_aliases: dict[Index, list[Index]] = {}
    for node in context.topological_order:
        terms: dict[int | TangentSparsity, list[Node]] = {}
        if node.op is WHERE:
            taken, otherwise = (tangents.get(arg, {}) for arg in node.args[1:])
            for key in taken | otherwise:
                branches = taken.get(key, g.zero), otherwise.get(key, g.zero)
                condition = _apply_constraints(context, key, node.args[0])
                terms[key] = [context.build_where(condition, *branches)]
        elif node.op.jvp is not None:
            for k, arg in enumerate(get_differentiable_operands(node)):
                for linear_map in node.op.jvp(g, node, k) if arg in tangents else ():
                    for key, value in tangents[arg].items():
                        key, value = _apply_jvp(context, key, value, linear_map, index_aliases)
                        terms.setdefault(key, []).append(value)
        else:
            for k, arg in enumerate(node.args):
                tangent = tangents.get(arg)
                if not tangent:
                    continue
                weight = g.one if node.op is ADD else context.build_partial(node, k)
                if weight is g.zero:
                    continue
                for key, value in tangent.items():
                    if weight is not g.one:
                        factor = _apply_constraints(context, key, weight) if node.free else weight
                        value = multiply(factor, value)
                    terms.setdefault(key, []).append(value)
        tangents[node] = {
            key: total
            for key, parts in terms.items()
            if (total := context.add_terms(parts)) is not g.zero
        }
    return tangents


def densify_term(
    context: DifferentiationContext, key: int | TangentSparsity, value: Node
) -> tuple[int, Node]:
    """Return the column of a tangent term and its `value` with the constraints scattered out."""
    if isinstance(key, int):
        return key, value
    return key.column, context.build_scatter(value, key.bound_indices, dict(key.constraints))


def _apply_constraints(
    context: DifferentiationContext, key: int | TangentSparsity, node: Node
) -> Node:
    """Return `node` with the index constraints of `key` substituted."""
    return node if isinstance(key, int) else build_take(context.g, node, dict(key.constraints))


def _apply_jvp(
    context: DifferentiationContext,
    key: int | TangentSparsity,
    value: Node,
    linear_map: LinearMap,
    index_aliases: dict[Index, list[Index]],
) -> tuple[int | TangentSparsity, Node]:
    """Apply `linear_map` to one tangent term, keeping the constraints that still give sparsity."""
    g = context.g
    weight, reads, over, writes = linear_map
    remapped_indices = collect_free_indices([*reads.values(), *writes.values()]).union(reads, over)
    if isinstance(key, TangentSparsity) and any(
        index in remapped_indices for index, _ in key.constraints
    ):
        key, value = densify_term(context, key, value)
    value = context.multiply(
        _apply_constraints(context, key, weight), context.build_take(value, reads)
    )
    if isinstance(key, int):
        return key, context.build_scatter(value, over, writes)

    constraints = {
        index: apply_index_map(g, position, reads) for index, position in key.constraints
    }
    if collect_free_indices(constraints.values()).isdisjoint(over):
        bound_indices = frozenset(key.bound_indices)
        result_key = make_tangent_key(key.column, bound_indices, constraints)
        return result_key, context.build_scatter(value, over, writes)

    # A constraint that depends only on summed indices gives no sparsity after the reduction.
    summed_indices = frozenset((*key.bound_indices, *over))
    eliminated = {
        index: position
        for index, position in constraints.items()
        if not writes and position.free <= summed_indices and not position.free.isdisjoint(over)
    }
    remaining = {
        index: position for index, position in constraints.items() if index not in eliminated
    }
    remaining |= writes
    if not collect_free_indices(eliminated.values()).isdisjoint(
        collect_free_indices(remaining.values())
    ):
        eliminated, remaining = {}, remaining | eliminated
    bound_indices = summed_indices & collect_free_indices(remaining.values())
    value = context.build_scatter(value, summed_indices - bound_indices, eliminated)

    # Rename newly bound indices to avoid capture: later weights may use the originals.
    renames = {}
    for index in sort_indices(bound_indices.difference(key.bound_indices)):
        aliases = index_aliases.setdefault(index, [])
        if all(alias in bound_indices for alias in aliases):
            aliases.append(g.make_fresh_index(index.size))
            if index in g.index_labels:
                g.index_labels[aliases[-1]] = g.index_labels[index]
        renames[index] = next(alias for alias in aliases if alias not in bound_indices)
    remaining = {
        index: apply_index_map(g, position, renames) for index, position in remaining.items()
    }
    bound_indices = bound_indices.difference(renames).union(renames.values())
    result_key = make_tangent_key(key.column, bound_indices, remaining)
    return result_key, context.build_take(value, renames)
