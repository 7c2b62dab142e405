"""Emits the value of each node at the current position in the loop nest."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

from symjac.codegen.llvm import emit_op
from symjac.codegen.llvm.emit_op import select_op
from symjac.codegen.llvm.ir_builder import (
    DOUBLE,
    MAX_ELEMENT_COUNT,
    POINTER,
    Int,
    Value,
    as_f64,
    as_i64,
)
from symjac.codegen.llvm.memory import Array, LaneAddress, MemoryEmitter, StorageClass, View
from symjac.ir import ops
from symjac.ir.affine import get_integer_value
from symjac.ir.block_tensor import BlockKey, Dimension, Tensor
from symjac.ir.node import Index, Node, toposort_nodes
from symjac.ir.ops import get_index_map
from symjac.lowering.constants import evaluate_table
from symjac.lowering.loop_nest import LoopNest
from symjac.lowering.lower import CONSTANT_TABLE


class ValueEmitter:
    def __init__(self, nest: LoopNest, memory: MemoryEmitter) -> None:
        self.nest, self.memory, self.builder = nest, memory, memory.builder
        self.node_values: dict[Node, Value] = {}
        # The nodes that are stored in memory, and the counter of each open loop.
        self.views: dict[Node, View] = {}
        self.counters: dict[Index, LaneAddress] = {}
        self._sizes: dict[Node, Int] = {}
        self._starts: dict[int, list[list[Int]]] = {}

    def emit_node(self, node: Node) -> Value:
        """Return the value of `node`, emitting its instructions on first use."""
        value = self.node_values.get(node)
        if value is None:
            value = self.node_values[node] = self._emit_uncached(node)
        return value

    def _emit_uncached(self, node: Node) -> Value:
        builder = self.builder
        if node in self.views or node.op is CONSTANT_TABLE:
            return self._load_node(node, self.counters)
        if isinstance(node, Index):
            counter = self.counters[node]
            first = builder.emit_cast("sitofp", as_i64(counter.base), DOUBLE)
            if not counter.is_varying:
                return first
            return builder.emit_binary(
                "fadd", first, builder.emit_cast("sitofp", builder.lane_indices, DOUBLE)
            )
        if not node.args:
            return emit_op.make_constant(node)
        if node.op is ops.TAKE:
            return self._load_node(node.args[0], self.get_key_addresses(node))
        op = select_op(self.nest.graph, node)
        return emit_op.emit_elementwise(
            builder, self.memory.target, op, [self.emit_node(arg) for arg in node.args]
        )

    def _define_table(self, node: Node) -> View:
        name, elements = f"@table.{node.id}", evaluate_table(node)
        text = ", ".join(str(as_f64(x)) for x in elements.flat)
        constant = f"[{elements.size} x double] [{text}]"
        self.builder.definitions[name] = f"{name} = private constant {constant}"
        array = self.memory.make_contiguous_array(
            Value(name, POINTER), elements.shape, StorageClass.ARGUMENT
        )
        return _make_full_view(array, node.axes)

    def _load_node(self, node: Node, counters: dict[Index, LaneAddress]) -> Value:
        if node.op is CONSTANT_TABLE and node not in self.views:
            self.views[node] = self._define_table(node)
        value = self.memory.load_element(self.views[node], counters)
        return value if DOUBLE in value.type else self.builder.emit_cast("sitofp", value, DOUBLE)

    def emit_double(self, node: Node) -> Value:
        return emit_op.as_double(self.builder, self.emit_node(node))

    def get_key_addresses(self, node: Node) -> dict[Index, LaneAddress]:
        """Return the loop counters, plus the address of each key of the take or scatter `node`."""
        return self.counters | {
            key: self._emit_address(position, key) for key, position in get_index_map(node).items()
        }

    def _emit_address(self, node: Node, key: Index) -> LaneAddress:
        """Return the address that `node` computes along `key`, with a bounds check if needed."""
        builder, memory = self.builder, self.memory
        strides, shift, offset = self.nest.decompose_index(node)
        address, size = LaneAddress(shift), self.get_size(key)
        for index, stride in strides.items():
            address = memory.add_scaled(address, self.counters[index], stride)
        if offset:
            if offset is self.nest.program.row_index_input:
                offset_value = memory.load_element(self.views[offset], self.counters)
            else:
                offset_value = builder.emit_float_to_int(self.emit_node(offset))
            if offset_value.is_vector:
                displacement = LaneAddress(0, lane_offsets=offset_value)
            else:
                displacement = LaneAddress(offset_value)
            address = memory.add_scaled(address, displacement, 1)
        is_counter = isinstance(node, Index) and node.size is key.size
        is_valid_constant = (
            not strides and not offset and isinstance(size, int) and 0 <= shift < size
        )
        if is_counter or is_valid_constant:
            return address
        return address._replace(
            in_bounds=builder.emit_compare("ult", memory.get_lane_offsets(address), size)
        )

    # Sizes and layouts

    def get_size(self, index: Index) -> Int:
        node, builder = index.size, self.builder
        if node not in self._sizes:
            length: Int | None = get_integer_value(node)
            if length is None:
                # Emitting in topological order avoids deep recursion.
                emitted = [self.emit_node(operand) for operand in toposort_nodes([node])]
                length = builder.emit_float_to_int(emitted[-1])
            self._sizes[node] = builder.emit_smin(builder.emit_smax(length, 0), MAX_ELEMENT_COUNT)
        return self._sizes[node]

    def get_segment_starts(self, tensor: Tensor) -> list[list[Int]]:
        """Return, for each dimension, the start of each segment and then the total length."""
        if id(tensor) not in self._starts:
            self._starts[id(tensor)] = list(map(self._compute_segment_starts, tensor.dims))
        return self._starts[id(tensor)]

    def _compute_segment_starts(self, dim: Dimension) -> list[Int]:
        lengths = (
            self.builder.emit_element_count([self.get_size(index) for index in segment])
            for segment in dim
        )
        first: Int = 0
        return list(accumulate(lengths, self.builder.emit_add, initial=first))

    def get_shape(self, tensor: Tensor) -> list[Int]:
        return [starts[-1] for starts in self.get_segment_starts(tensor)]

    def get_block_view(self, array: Array, tensor: Tensor, key: BlockKey) -> View:
        """Return a view of block `key` of `tensor`. A tile `array` lacks the first dimension."""
        omitted_dims = len(tensor.dims) - len(array.shape)
        starts = [
            offsets[k] for offsets, k in zip(self.get_segment_starts(tensor), key, strict=True)
        ]
        axes = [
            (
                index,
                dimension,
                self.builder.emit_element_count([self.get_size(x) for x in dim[k][position + 1 :]]),
            )
            for dimension, (dim, k) in enumerate(zip(tensor.dims, key, strict=True), -omitted_dims)
            for position, index in enumerate(dim[k] if dimension >= 0 else ())
        ]
        return View(array, tuple(starts[omitted_dims:]), tuple(axes))

    def allocate_view(self, indices: Iterable[Index], storage: StorageClass) -> View:
        """Allocate a buffer with outer indices last, so that the vector loop has unit stride."""
        axes = sorted(indices, key=self.nest.get_nesting_key, reverse=True)
        return _make_full_view(
            self.memory.allocate_buffer([self.get_size(index) for index in axes], storage), axes
        )


def _make_full_view(array: Array, axes: Sequence[Index]) -> View:
    return View(array, (0,) * len(axes), tuple((index, k, 1) for k, index in enumerate(axes)))
