"""Splits a graph into named subexpressions that are small enough to export and print."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import sympy as sp

from symjac.display.latex.notation import build_offset, build_series, sigmoid, softplus
from symjac.frontend.array_comprehension import ArrayComprehension
from symjac.ir import ops
from symjac.ir.affine import get_integer_value
from symjac.ir.block_tensor import Tensor, make_dense_tensor
from symjac.ir.builder import Graph
from symjac.ir.gather_scatter import rebuild_node
from symjac.ir.node import Index, Node, sort_indices, toposort_nodes
from symjac.ir.op import Kind
from symjac.symbolic.export_scalar import OpOverrides, export_shape
from symjac.symbolic.export_tensor import TensorExporter
from symjac.transforms.closed_form import get_declared_output_indices
from symjac.transforms.definition import FunctionDefinition
from symjac.transforms.taylor import OFFSET, SERIES

# Operations that are printed with a dedicated name or term order.
_NOTATION: OpOverrides = {
    ops.SIGMOID: sigmoid,
    ops.SOFTPLUS: softplus,
    SERIES: build_series,
    OFFSET: build_offset,
}
_MAX_UNROLLED_SIZE = 200
# These barely lengthen a formula, so their operand is named instead.
_TRANSPARENT_OPS = (ops.NEG, ops.TAKE)


class ExportedArray(NamedTuple):
    """An array as one expression or, with `limits`, as its entry at the indices of `limits`."""

    expr: Any
    limits: tuple[Any, ...] = ()

    @property
    def indices(self) -> list[Any]:
        return [index - first for index, first, _ in self.limits]


def count_tree_nodes(roots: Iterable[Node], limit: int) -> int:
    """Return the node count of `roots` expanded to trees, saturating at `limit` + 1."""
    worklist = list(roots)
    for node in worklist:
        if len(worklist) > limit:
            return limit + 1
        worklist += node.args
    return len(worklist)


def select_subexpressions(
    roots: Sequence[Node], should_extract: Callable[[Node, int, int], bool]
) -> list[Node]:
    """Return the nodes to extract as named subexpressions, in topological order.

    In `should_extract(node, use_count, size)`, an extracted operand has size 1.
    """
    nodes, use_counts = toposort_nodes(roots), Counter(roots)
    for node in reversed(nodes):
        for arg in node.args:
            use_counts[arg] += use_counts[node] if node.op in _TRANSPARENT_OPS else 1
    # Index expressions stay inline, so that they remain recognisable as affine forms.
    index_nodes = set(
        toposort_nodes(
            index
            for node in nodes
            if node.op.kind is Kind.GATHER_SCATTER
            for index in node.args[1:]
        )
    )
    index_nodes.update(
        toposort_nodes(
            node for node in nodes if node.op.is_boolean and node.free and _is_index_condition(node)
        )
    )
    sizes: dict[Node, int] = {}
    selected = []
    for node in nodes:
        size = (
            sizes[node.args[0]]
            if node.op in _TRANSPARENT_OPS
            else 1 + sum(sizes[x] for x in node.args)
        )
        is_nameable = node.args and not node.op.is_boolean and node.op not in _TRANSPARENT_OPS
        if (
            is_nameable
            and node not in index_nodes
            and len(node.free) < 3
            and should_extract(node, use_counts[node], size)
        ):
            selected.append(node)
            size = 1
        sizes[node] = size
    return selected


def _is_index_condition(condition: Node) -> bool:
    return not any(node.op is ops.INPUT and node.free for node in toposort_nodes([condition]))


class SubexpressionExporter:
    """Exports the nodes of a formula's graph, and placeholders for them, to SymPy for printing."""

    def __init__(self, formula: FunctionDefinition, graph: Graph) -> None:
        self.formula, self.graph = formula, graph.fork()
        # At large fixed sizes, index notation is shorter than the unrolled form.
        self.is_unrolled = formula.is_unrolled and all(
            math.prod(get_integer_value(index.size) or 1 for index in node.free)
            <= _MAX_UNROLLED_SIZE
            for node in graph.node_table.values()
        )
        self._uses_matrix_symbols = sp.MatrixSymbol in map(type, graph.inputs)

    def create_placeholder(self, name: str, axes: tuple[Index, ...]) -> Node:
        """Return a new input node over `axes` whose symbol prints as `name` in plain text."""
        shape = (
            export_shape(self.graph, make_dense_tensor(self.graph, self.graph.zero, axes).dims)
            if axes
            else ()
        )
        if not axes:
            symbol = sp.Symbol(name)
        elif self._uses_matrix_symbols and len(axes) < 3:
            symbol = sp.MatrixSymbol(name, *(*shape, 1)[:2])
        else:
            symbol = sp.IndexedBase(sp.Symbol(name), shape=shape)
        if symbol in self.graph.inputs:
            return self.create_placeholder(name + "'", axes)
        return self.graph.add_input(symbol, axes)

    def extract_subexpressions(
        self, tensor: Tensor, names: dict[Node, str]
    ) -> tuple[dict[Node, Node], Tensor]:
        """Replace the nodes in `names` by placeholders.

        Return the definition of each placeholder, and the rewritten `tensor`.
        """
        graph = self.graph
        replacements: dict[Node, Node] = {}
        definitions = {}
        for node in toposort_nodes(tensor.blocks.values()):
            if not replacements.keys().isdisjoint(node.args):
                replacements[node] = rebuild_node(
                    graph, node, tuple(replacements.get(x, x) for x in node.args)
                )
            if node in names:
                placeholder = self.create_placeholder(names[node], sort_indices(node.free))
                definitions[placeholder], replacements[node] = (
                    replacements.get(node, node),
                    placeholder,
                )
        return definitions, tensor.with_blocks(
            graph, (replacements.get(x, x) for x in tensor.blocks.values())
        )

    def _create_converter(self) -> TensorExporter:
        numbered = get_declared_output_indices(self.formula)
        return TensorExporter(self.graph, None, _NOTATION, self.is_unrolled, numbered)

    def export_tensor(self, tensor: Tensor, as_row: bool = False) -> Any:
        return self._create_converter().export_tensor(tensor, as_row)

    def export_scalar(self, node: Node) -> Any:
        return self.export_arrays([(node, ())])[0].expr

    def export_arrays(
        self, arrays: Sequence[tuple[Node, tuple[Index, ...]]]
    ) -> list[ExportedArray]:
        """Export each (node, axes) pair in `arrays`."""
        converter = self._create_converter()
        blocks = [converter.export_block(node, axes) for node, axes in arrays]
        return [
            ExportedArray(x.term, x.limits)
            if isinstance(x, ArrayComprehension)
            else ExportedArray(x)
            for x in blocks
        ]
