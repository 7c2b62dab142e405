"""Objectives over rows of data: the sum of a per-example loss, and its mini-batch restriction."""

from collections.abc import Collection
from typing import Any

from symjac.autodiff.jacobian import Mode
from symjac.errors import InputError
from symjac.frontend.signature import AuxiliarySymbol, Signature, build_input_tensor
from symjac.ir import ops
from symjac.ir.block_tensor import (
    Tensor,
    add_leading_axes,
    build_element_count,
    make_scalar_tensor,
    substitute_inputs,
)
from symjac.ir.clone import GraphCloner
from symjac.ir.gather_scatter import build_take, get_attribute_indices, rebuild_node
from symjac.ir.instrumentation import compiler_pass
from symjac.ir.linearity import find_linear_operands
from symjac.ir.node import Index, Node, by_id, find_dependents, toposort_nodes
from symjac.ir.op import Kind
from symjac.ir.ops import get_index_map
from symjac.transforms.definition import FunctionDefinition

ROW_COUNT, BATCH_SIZE, ROW_INDICES = (
    AuxiliarySymbol("N"),
    AuxiliarySymbol("batch length"),
    AuxiliarySymbol("row numbers"),
)


class NotAdditiveError(InputError):
    """An objective cannot be split by rows."""


class ObjectiveDefinition(FunctionDefinition):
    """`definition` as the optimisers evaluate it: a function of one flat vector and all data rows.

    Each parameter in `per_example_symbols` holds one row, and gains a leading row axis. The rows'
    outputs are stacked if `is_least_squares`, and otherwise summed.
    """

    def __init__(
        self,
        definition: FunctionDefinition,
        per_example_symbols: Collection[Any],
        is_least_squares: bool,
    ) -> None:
        super().__init__()
        self.is_least_squares = is_least_squares
        value, signature = definition.get_tensor(Mode.NUMERIC), definition.signature
        graph, inputs = value.graph.fork(), dict(signature.inputs)
        reads = definition.collect_reads(Mode.NUMERIC)
        if reads.blocks:
            reads = (
                GraphCloner(reads.graph, graph, {})
                .preserve_shared_nodes(signature.point.graph)
                .clone_tensor(reads)
            )
        self.reads = reads.as_scalar(graph)
        if not is_least_squares:
            value = make_scalar_tensor(graph, value.as_scalar(graph))
        if per_example_symbols:
            inputs[ROW_COUNT] = graph.add_input(ROW_COUNT)
            graph.length_inputs.add(inputs[ROW_COUNT])
            row = graph.make_fresh_index(inputs[ROW_COUNT])
            for symbol in signature.inputs:
                if symbol in per_example_symbols:
                    inputs[symbol] = graph.add_input(symbol, (row, *inputs[symbol].axes))
            columns = {signature.inputs[symbol]: inputs[symbol] for symbol in per_example_symbols}
            self.reads = graph.sum_over(
                substitute_inputs(graph, reads, columns).as_scalar(graph), [row]
            )
            value = substitute_inputs(graph, value, columns)
            if is_least_squares:
                value = add_leading_axes(value, row)
            else:
                value = make_scalar_tensor(graph, graph.sum_over(value.as_scalar(graph), [row]))
        self.value, self.dims = Tensor(graph, value.dims, value.blocks), value.dims
        point = build_input_tensor(graph, list(signature.point.blocks.values()), is_single=False)
        self.signature = Signature(signature.variables, point, inputs)

    @compiler_pass
    def build_tensor(self, mode: Mode) -> Tensor:
        return self.value

    @compiler_pass
    def collect_reads(self, mode: Mode) -> Tensor:
        return make_scalar_tensor(self.value.graph, self.reads)


class MiniBatch(FunctionDefinition):
    """The contribution of a batch of rows to `objective`. An epoch's contributions sum to it.

    Sums over the rows of `data` run over the batch, and other terms are weighted |B|/N. Two more
    inputs follow the objective's: the row indices and their count. If `is_gathered`, the data
    inputs hold only the batch's rows. For least squares, the output is those rows' residuals.
    """

    def __init__(
        self, objective: ObjectiveDefinition, data: Collection[Any], is_gathered: bool = False
    ) -> None:
        super().__init__()
        self.graph = graph = objective.value.graph.fork()
        inputs = dict(objective.signature.inputs)
        batch_size = graph.add_input(BATCH_SIZE)
        graph.length_inputs.add(batch_size)
        self.batch_index = graph.make_fresh_index(batch_size)
        self.row_index_input = graph.add_input(ROW_INDICES, (self.batch_index,))
        # Maps each data input of `objective` to the corresponding input of the batch.
        self._data_inputs = {leaf: leaf for symbol, leaf in inputs.items() if symbol in data}
        if is_gathered:
            for leaf in self._data_inputs:
                batch_axes = (self.batch_index, *leaf.axes[1:])
                self._data_inputs[leaf] = inputs[leaf.symbol] = graph.add_input(
                    leaf.symbol, batch_axes
                )
        # The sizes of the indices treated as row indices. The caller validates their values.
        self.row_sizes: set[Node] = set()
        value = objective.value
        nodes = toposort_nodes([*value.blocks.values(), objective.reads])
        self._data_dependents = find_dependents(nodes, self._data_inputs)
        row_axis = next(iter(self._data_inputs)).axes[0]
        self.total_row_count: Node = row_axis.size
        self._batch_fraction = graph.divide(batch_size, build_element_count(graph, [row_axis]))
        if objective.is_least_squares:
            self.value = self._restrict_residuals(value)
        else:
            self.value = make_scalar_tensor(graph, self._restrict_scalar(value.as_scalar(graph)))
        self.dims = self.value.dims
        # Unless the rows are gathered, the full objective's bounds check covers their reads.
        self._reads = self._restrict_scalar(objective.reads) if is_gathered else graph.zero
        inputs |= {ROW_INDICES: self.row_index_input, BATCH_SIZE: batch_size}
        self.signature = Signature(objective.signature.variables, objective.signature.point, inputs)

    @compiler_pass
    def build_tensor(self, mode: Mode) -> Tensor:
        return self.value

    @compiler_pass
    def collect_reads(self, mode: Mode) -> Tensor:
        return make_scalar_tensor(self.graph, self._reads)

    def _restrict_residuals(self, residuals: Tensor) -> Tensor:
        """Return the batch's rows of `residuals`, whose leading index must be the row index."""
        dims = residuals.dims
        if dims and len(dims[0]) == 1 and dims[0][0]:
            row_index, *other_indices = dims[0][0]
            blocks = {}
            for key, block in residuals.blocks.items():
                if row_index not in block.free and block not in self._data_dependents:
                    blocks[key] = block
                elif (restricted := self._reindex_rows(block, row_index)) is not None:
                    blocks[key] = restricted
            self.row_sizes.add(row_index.size)
            if len(blocks) == len(residuals.blocks):
                batch_dim = ((self.batch_index, *other_indices),)
                return Tensor(self.graph, (batch_dim, *dims[1:]), blocks)
        raise NotAdditiveError(
            "the residuals are not the same few for each row of data, so they cannot be split into "
            "batches; one that reads a Sum over rows, a neighbouring row or no row needs the full "
            "batch"
        )

    def _restrict_scalar(self, total: Node) -> Node:
        """Return the batch's contribution to `total`, which must be linear in its row sums."""
        graph = self.graph
        # None marks a node that is not additive over rows.
        contributions: dict[Node, Node | None] = {}

        def get_contribution(node: Node) -> Node | None:
            if node in self._data_dependents:
                return contributions[node]
            return graph.mul_pair(self._batch_fraction, node)

        for node in toposort_nodes([total]):
            if node not in self._data_dependents:
                continue
            contributions[node] = self._restrict_sum(node) if node.op is ops.SUM else None
            reads_data = [operand in self._data_dependents for operand in node.args]
            linear_positions = find_linear_operands(node, reads_data)
            if contributions[node] is None and linear_positions:
                operands = [
                    get_contribution(operand) if k in linear_positions else operand
                    for k, operand in enumerate(node.args)
                ]
                if None not in operands:
                    contributions[node] = rebuild_node(graph, node, tuple(filter(None, operands)))
        result = get_contribution(total)
        if result is None:
            raise NotAdditiveError(
                "the objective is not a sum of one term for each row of data, so it cannot be "
                "split into batches; a function of a Sum, or a term that reads a neighbouring "
                "row, needs the full batch"
            )
        return result

    def _restrict_sum(self, node: Node) -> Node | None:
        """Return the sum `node` over the batch, or None if none of its axes is a row index."""
        for index in node.axes:
            body = self._reindex_rows(node.args[0], index)
            if body is not None:
                self.row_sizes.add(index.size)
                return self.graph.sum_over(body, {*node.axes, self.batch_index} - {index})
        return None

    def _reindex_rows(self, body: Node, row_index: Index) -> Node | None:
        """Return `body` with the batch's rows substituted for `row_index`.

        Return None if it reads a data array at any row other than `row_index`.
        """
        worklist, visited = [body], {body}
        for node in worklist:
            if row_index not in node.free:
                if node in self._data_dependents:
                    return None
                continue
            # `_reindex_node` handles the source of a row gather, which has its own row index.
            operands = node.args[1:] if self._is_row_gather(node, row_index) else node.args
            for operand in operands:
                if operand not in visited:
                    visited.add(operand)
                    worklist.append(operand)
        replacements: dict[Node, Node] = {}
        for node in sorted((node for node in visited if row_index in node.free), key=by_id):
            replacement = self._reindex_node(node, row_index, replacements)
            if replacement is None:
                return None
            replacements[node] = replacement
        return replacements.get(body)

    def _is_row_gather(self, node: Node, row_index: Index) -> bool:
        """Return True if `node` reads a data-dependent array at `row_index`."""
        return (
            node.op is ops.TAKE
            and node.args[0] in self._data_dependents
            and row_index in node.args[1:]
        )

    def _reindex_node(
        self, node: Node, row_index: Index, replacements: dict[Node, Node]
    ) -> Node | None:
        """Return `node` at the batch's rows, given its operands' `replacements`, or None."""
        graph, batch_rows = self.graph, {row_index: self.row_index_input}
        if node in self._data_inputs:
            if row_index is not node.axes[0]:
                return None
            is_gathered = self._data_inputs[node] is not node
            return self._data_inputs[node] if is_gathered else build_take(graph, node, batch_rows)
        if node not in self._data_dependents:
            if not node.args or (
                row_index in get_attribute_indices(node) and node.op is not ops.TAKE
            ):
                return build_take(graph, node, batch_rows)
            return self._replace_operands(node, row_index, replacements)
        if self._is_row_gather(node, row_index):
            index_map = get_index_map(node)
            row_axes = [axis for axis, position in index_map.items() if position is row_index]
            if len(row_axes) > 1:
                return None
            source = self._reindex_rows(node.args[0], row_axes[0])
            if source is None:
                return None
            positions = {
                axis: replacements.get(position, position) for axis, position in index_map.items()
            }
            return build_take(graph, source, positions)
        if row_index in get_attribute_indices(node) and (
            node.op is not ops.TAKE or node.args[0] in self._data_dependents
        ):
            return None
        return self._replace_operands(node, row_index, replacements)

    def _replace_operands(
        self, node: Node, row_index: Index, replacements: dict[Node, Node]
    ) -> Node:
        operands = [replacements.get(operand, operand) for operand in node.args]
        if node.op.kind is Kind.GATHER_SCATTER and row_index in get_attribute_indices(node):
            operands[0] = node.args[0]  # In the source, `row_index` is bound by `node`.
        return rebuild_node(self.graph, node, tuple(operands))
