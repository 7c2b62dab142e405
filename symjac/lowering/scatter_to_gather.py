"""Rewrites scatters as gathers where possible, so that each entry is computed where it is stored.

A scatter to neighbouring entries has write conflicts between iterations, which rules out SIMD and
threads. Inverting its index map gives a gather (TAKE), and a gather of cheap elementwise
operations equals those operations applied to gathers.
"""

from collections.abc import Container
from dataclasses import replace

from symjac.ir import ops
from symjac.ir.affine import build_affine_sum, build_range_conditions, to_affine_form
from symjac.ir.builder import Graph
from symjac.ir.gather_scatter import IndexMap, build_take
from symjac.ir.instrumentation import compiler_pass
from symjac.ir.node import Node, by_id, toposort_nodes
from symjac.ir.op import Op
from symjac.ir.ops import get_index_map
from symjac.lowering.lower import FUSED_SCATTER_ADD
from symjac.lowering.program import Program

# Up to this many operations cost less to recompute than to store and load.
MAX_RECOMPUTED_OPS = 48


@compiler_pass
def convert_scatters_to_gathers(program: Program, cheap_ops: Container[Op]) -> Program:
    """Return `program` with scatters as gathers, and gathers pushed through `cheap_ops`."""
    graph = program.graph
    order = toposort_nodes(program.get_roots())
    fused_scatters = {
        scatter for node in order if node.op is FUSED_SCATTER_ADD for scatter in node.args
    }
    replacements: dict[Node, Node] = {}
    for node in order:
        rewritten, args = node, node.args
        if not replacements.keys().isdisjoint(args):
            args = tuple([replacements.get(arg, arg) for arg in args])
            rewritten = graph.replace_operands(node, args)
        if node.op is ops.TAKE:
            rewritten = _push_gather(
                graph, args[0], dict(zip(node.axes, args[1:], strict=True)), cheap_ops
            )
        elif node.op is ops.SCATTER and (node.summed_axes or node not in fused_scatters):
            rewritten = _convert_to_gather(graph, rewritten, cheap_ops) or rewritten
        elif node.op is FUSED_SCATTER_ADD:
            scatters = tuple(x for x in args if x.op is ops.SCATTER)
            other_terms = [x for x in args if x.op is not ops.SCATTER]
            rewritten = graph.add(
                [*other_terms, graph.make_node(FUSED_SCATTER_ADD, scatters)]
                if scatters
                else other_terms
            )
        if rewritten is not node:
            replacements[node] = rewritten
    outputs = tuple(
        output.with_blocks(
            graph, (replacements.get(block, block) for block in output.blocks.values())
        )
        for output in program.outputs
    )
    return replace(program, outputs=outputs)


def _push_gather(graph: Graph, body: Node, index_map: IndexMap, cheap_ops: Container[Op]) -> Node:
    """Return `body` gathered at `index_map`, moving the gather to the leaves if cheap."""
    dependent_nodes, visited = [], {body}
    pending = [body]
    for node in pending:
        if node.free.isdisjoint(index_map):
            continue
        dependent_nodes.append(node)
        is_read = node.op is ops.TAKE and not node.args[0].args
        if is_read or not node.args:
            continue
        if node.op not in cheap_ops or len(dependent_nodes) > MAX_RECOMPUTED_OPS:
            return build_take(graph, body, index_map)
        pending += [arg for arg in dict.fromkeys(node.args) if arg not in visited]
        visited.update(node.args)
    replacements: dict[Node, Node] = {}
    for node in sorted(dependent_nodes, key=by_id):
        if node.op in cheap_ops:
            replacements[node] = graph.make_node(
                node.op, tuple(replacements.get(arg, arg) for arg in node.args)
            )
        else:
            replacements[node] = build_take(graph, node, index_map)
    return replacements.get(body, body)


def _convert_to_gather(graph: Graph, scatter: Node, cheap_ops: Container[Op]) -> Node | None:
    """Return `scatter` as a gather, or None unless each axis has an invertible or a fixed index."""
    summed, index_map, conditions = set(scatter.summed_axes), {}, []
    for key, position in get_index_map(scatter).items():
        free_summed = summed & position.free
        if not free_summed:
            conditions.append(graph.apply_comparison(ops.EQUAL, key, position))
            continue
        index = free_summed.pop()
        is_cyclic = position.op is ops.MOD and position.args[1] is index.size is key.size
        form = to_affine_form(position.args[0] if is_cyclic else position)
        sign = form.pop(index, 0)
        if abs(sign) != 1 or index in index_map or any(atom and atom.free for atom in form):
            return None
        other_terms = [
            graph.mul_pair(graph.const(-sign * scale), atom or graph.one)
            for atom, scale in form.items()
        ]
        inverse = build_affine_sum(graph, graph.mul_pair(graph.const(sign), key), *other_terms)
        index_map[index] = inverse = (
            graph.make_node(ops.MOD, (inverse, key.size)) if is_cyclic else inverse
        )
        conditions += build_range_conditions(graph, key if is_cyclic else inverse, index.size)
    return graph.select_or_zero(
        graph.all_of(conditions), _push_gather(graph, scatter.args[0], index_map, cheap_ops)
    )
