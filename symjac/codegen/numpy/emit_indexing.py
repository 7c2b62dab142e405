"""Emits the indexing of arrays in generated code: axis order, broadcasting, slices and gathers."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from symjac.codegen.numpy.block_schedule import BlockSchedule, get_modulus
from symjac.ir.affine import get_integer_value, is_in_range
from symjac.ir.block_tensor import BlockKey, Dimension, Tensor
from symjac.ir.gather_scatter import IndexMap
from symjac.ir.node import Index, Node
from symjac.ir.ops import INPUT
from symjac.lowering.batching import MIN_INNER_AXIS_LENGTH
from symjac.lowering.schedule import AffineIndex

type Axes = tuple[Index, ...]


class ArrayCode(NamedTuple):
    """Code for an array, and the index that each of its axes runs over."""

    code: str
    axes: Axes = ()

    def emit_aligned(self, target: Sequence[Index]) -> str:
        """Return code for a view that broadcasts against arrays with the axes `target`."""
        code, axes = self
        if not axes or axes == target:
            return code
        permutation = [axes.index(index) for index in target if index in axes]
        if permutation != sorted(permutation):
            code += (
                ".T"
                if permutation == sorted(permutation, reverse=True)
                else f".transpose{tuple(permutation)}"
            )
        subscripts = [":" if index in axes else "None" for index in target]
        subscripts = subscripts[subscripts.index(":") :]
        return f"{code}[{', '.join(subscripts)}]" if "None" in subscripts else code


class IndexedView(NamedTuple):
    """Entries of an array: a view, and an index into it if no view can select them."""

    view: str
    index_code: str | None
    axes: Axes


def emit_subscript(code: str, parts: Sequence[str]) -> str:
    """Return `code` subscripted by `parts`, without trailing full slices."""
    subscripts = list(parts)
    while subscripts and subscripts[-1] == ":":
        subscripts.pop()
    return f"{code}[{', '.join(subscripts)}]" if subscripts else code


def emit_sum(*terms: str | int) -> str:
    """Return code for the sum of `terms`, with the integer literals folded."""
    shift = sum(int(term) for term in terms if str(term).lstrip("-").isdigit())
    names = [str(term) for term in terms if not str(term).lstrip("-").isdigit()]
    return " + ".join([*names, str(shift)] if shift or not names else names).replace("+ -", "- ")


class IndexingEmitter:
    """The code of each node computed so far, at the top level or in the current loop."""

    def __init__(self, schedule: BlockSchedule) -> None:
        self.schedule = schedule
        # The code of the nodes that exist in full, and of those computed for the current block.
        self.materialized: dict[Node, ArrayCode] = {}
        self.block_local: dict[Node, ArrayCode] = {}
        self.sizes: dict[Node, str] = {}
        self.loop_index: Index | None = None
        self.row_numbers = ArrayCode("")

    def order_axes(self, indices: Iterable[Index]) -> Axes:
        """Sort `indices` with short axes first and rows last: NumPy needs a long last axis."""
        program = self.schedule.program

        def get_sort_key(index: Index) -> tuple[int, ...]:
            size = get_integer_value(index.size)
            has_small_constant_size = (
                size is not None and size != 0 and size < MIN_INNER_AXIS_LENGTH
            )
            is_long = not has_small_constant_size and index.size not in program.small_dimensions
            if index in program.row_indices:  # the outermost is the longest
                return True, is_long, -index.id
            return False, is_long, program.stride_rank[index], index.id

        return tuple(sorted(indices, key=get_sort_key))

    def __getitem__(self, node: Node) -> ArrayCode:
        return self.block_local.get(node) or self.slice_block(self.materialized[node])

    def slice_block(self, value: ArrayCode) -> ArrayCode:
        """Return the slice of the materialized `value` that the current iteration covers."""
        if self.loop_index not in value.axes:
            return value
        parts = ["lo:hi" if axis is self.loop_index else ":" for axis in value.axes]
        return ArrayCode(emit_subscript(value.code, parts), value.axes)

    def emit_size(self, index: Index) -> str:
        constant_size = get_integer_value(index.size)
        return self.sizes[index.size] if constant_size is None else str(max(constant_size, 0))

    def emit_block_size(self, index: Index) -> str:
        """Return the length of `index` in this scope: inside its own loop, that of the block."""
        return "rows" if index is self.loop_index else self.emit_size(index)

    def emit_shape(self, axes: Iterable[Index]) -> str:
        return f"({''.join(f'{self.emit_block_size(axis)}, ' for axis in axes)})"

    def emit_broadcast(self, node: Node, axes: Axes) -> str:
        """Return the value of `node` with exactly `axes`, broadcast along those that it lacks."""
        code = self[node].emit_aligned(axes)
        if len(node.free) == len(axes):
            return code
        return f"broadcast_to({code}, {self.emit_shape(axes)})"

    def emit_range_arguments(self, index: Index) -> str:
        """Return the arguments of `arange` for the values of `index` in this scope."""
        return "lo, hi" if index is self.loop_index else self.emit_size(index)

    # Blocks of arguments and outputs

    def emit_segment_offsets(self, dim: Dimension) -> list[str]:
        """Return the offset of each segment of `dim`, followed by the total length."""
        if not any(dim):
            return list(map(str, range(len(dim) + 1)))
        lengths = ["*".join(map(self.emit_size, segment)) or "1" for segment in dim]
        return list(
            accumulate(
                lengths, lambda offset, length: emit_sum(*offset.split(" + "), length), initial="0"
            )
        )

    def emit_tensor_block(
        self, name: str, tensor: Tensor, segment_offsets: list[list[str]], key: BlockKey
    ) -> str:
        """Return code for a view of block `key` of `tensor`, whose array is `name`."""
        parts = []
        for dim, offsets, k in zip(tensor.dims, segment_offsets, key, strict=True):
            if not dim[k]:
                parts.append(offsets[k])
            elif len(dim) == 1:
                parts.append(":")
            else:
                parts.append(f"{offsets[k]}:{offsets[k + 1]}")
        code = emit_subscript(name, parts)
        if any(len(dim[k]) > 1 for dim, k in zip(tensor.dims, key, strict=True)):
            return f"{code}.reshape({', '.join(map(self.emit_size, tensor.get_block_axes(key)))})"
        return code

    # Gathers and scatters

    def emit_indexed_view(
        self, array: ArrayCode, index_map: IndexMap, is_read: bool
    ) -> IndexedView:
        """Return the entries of `array` that `index_map` selects, as a view where possible.

        `array` must be materialized along the axes that are keys of `index_map`.
        """
        affine_indices = {
            axis: self.schedule.decompose_index(node) for axis, node in index_map.items()
        }
        in_bounds = {axis: self._is_in_bounds(axis, node) for axis, node in index_map.items()}
        code = array.code
        if is_read and not all(in_bounds.values()):
            code = f"pad_if_empty({code})"
        free = {axis: index_map.get(axis, axis).free for axis in array.axes}
        # Strided axes have evenly spaced indices that may wrap or be clamped.
        parts, remaining, strided, gathered = [], [], [], []
        for axis in array.axes:
            if not free[axis] and in_bounds[axis]:
                parts.append(self._emit_index_array(axis, index_map[axis], (), True))
                continue
            remaining.append(axis)
            parts.append(":")
            affine_index = affine_indices.get(axis, AffineIndex({axis: 1}, 0, None))
            is_independent = all(x is axis or free[axis].isdisjoint(free[x]) for x in array.axes)
            is_uniform = len(free[axis]) == 1 and not _has_free_indices(affine_index.offset)
            if not (is_independent and is_uniform and affine_index.strides):
                gathered.append(axis)
            elif axis in index_map and (get_modulus(index_map[axis]) or not in_bounds[axis]):
                strided.append(axis)
            elif axis in index_map:
                parts[-1] = self._emit_slice(axis, affine_index)
        code = emit_subscript(code, parts)

        indexed = [axis for axis in remaining if axis in strided or axis in gathered]
        only_axis = indexed[0] if len(indexed) == 1 else None
        index_code: str | None
        if only_axis is not None and strided and _has_axis_modulus(only_axis, index_map[only_axis]):
            index_code = self._emit_strided_index(only_axis, index_map[only_axis])
            leading = tuple(affine_indices[only_axis].strides)
        elif (
            only_axis is not None
            and gathered
            and self._is_sliding_window(only_axis, index_map, in_bounds)
        ):
            affine_index = affine_indices[only_axis]
            leading = self.order_axes(affine_index.strides)
            counts, strides = (
                self.emit_shape(leading),
                tuple(affine_index.strides[i] for i in leading),
            )
            index_code = f"WindowIndex({self._emit_start(affine_index)}, {counts}, {strides})"
        else:
            leading = self.order_axes({index for axis in indexed for index in free[axis]})
            arrays = [
                self._emit_index_array(axis, index_map[axis], leading, in_bounds[axis])
                if axis in index_map
                else ArrayCode(f"arange({self.emit_block_size(axis)})", (axis,)).emit_aligned(
                    leading
                )
                for axis in indexed
            ]
            if len(arrays) > 1:
                index_code = f"({', '.join(arrays)})"
            else:
                index_code = arrays[0] if arrays else None
        sliced = [axis for axis in remaining if axis not in indexed]
        view = ArrayCode(code, tuple(remaining)).emit_aligned((*indexed, *sliced))
        return IndexedView(
            view, index_code, (*leading, *(i for axis in sliced for i in free[axis]))
        )

    def _is_in_bounds(self, axis: Index, node: Node) -> bool:
        """Return True if `node` is a valid index of `axis`.

        Unguarded reads that depend on an index were checked before the call.
        """
        program = self.schedule.program
        if node is program.row_index_input or (node.free and not program.clamps_indices):
            return True
        return is_in_range(self.schedule.graph, node, axis.size)

    def _is_sliding_window(
        self, axis: Index, index_map: IndexMap, in_bounds: dict[Index, bool]
    ) -> bool:
        """Return True if the index is like i + k, which a view with overlapping rows can read."""
        strides, _, offset = self.schedule.decompose_index(index_map[axis])
        modulus = get_modulus(index_map[axis])
        return (
            in_bounds[axis]
            and len(strides) == 2
            and modulus is None
            and not _has_free_indices(offset)
        )

    def _emit_integer(self, node: Node, axes: Axes = ()) -> str:
        if node in self.sizes and node.op is INPUT and node in self.schedule.graph.length_inputs:
            return self.sizes[node]
        constant = get_integer_value(node)
        if constant is not None:
            return str(constant)
        if node is self.schedule.program.row_index_input:
            return self.slice_block(self.row_numbers).emit_aligned(axes)
        return f"to_index({self[node].emit_aligned(axes)})"

    def _emit_start(self, affine_index: AffineIndex) -> str:
        """Return the first value of `affine_index` in the current block."""
        terms: list[str | int] = [affine_index.shift]
        stride = 0 if self.loop_index is None else affine_index.strides.get(self.loop_index, 0)
        if stride:
            terms.append("lo" if stride == 1 else f"{stride}*lo")
        if affine_index.offset:
            terms.append(self._emit_integer(affine_index.offset))
        return emit_sum(*terms)

    def _emit_slice(self, axis: Index, affine_index: AffineIndex) -> str:
        start, ((index, stride),) = self._emit_start(affine_index), affine_index.strides.items()
        if stride != 1:
            return f"make_slice({start}, {self.emit_block_size(index)}, {stride})"
        if index is self.loop_index:
            return f"{start}:{start.replace('lo', 'hi', 1)}"
        if start == "0" and index.size is axis.size:
            return ":"
        return f"{start}:{emit_sum(self.emit_block_size(index), start)}"

    def _emit_strided_index(self, axis: Index, node: Node) -> str:
        affine_index = self.schedule.decompose_index(node)
        start, ((index, stride),) = self._emit_start(affine_index), affine_index.strides.items()
        wraps = get_modulus(node) is not None
        count, size = self.emit_block_size(index), self.emit_size(axis)
        return f"make_strided_index({start}, {count}, {stride}, {size}, {wraps})"

    def _emit_index_array(self, axis: Index, node: Node, axes: Axes, is_in_bounds: bool) -> str:
        """Return the indices `node` into `axis`, aligned to `axes` and clamped if necessary."""
        affine_index, modulus = self.schedule.decompose_index(node), get_modulus(node)
        terms: list[str | int] = [affine_index.shift]
        for index, stride in affine_index.strides.items():
            index_range = ArrayCode(f"arange({self.emit_range_arguments(index)})", (index,))
            counter = index_range.emit_aligned(axes)
            terms.append(counter if stride == 1 else f"{stride}*{counter}")
        if affine_index.offset:
            terms.append(self._emit_integer(affine_index.offset, axes))
        code = emit_sum(*terms)
        if modulus:
            code = f"({code}) % {self._emit_integer(modulus)}"
        return code if is_in_bounds else f"clamp_index({code}, {self.emit_size(axis)})"


def _has_axis_modulus(axis: Index, node: Node) -> bool:
    """Return True if the index expression `node` has no modulus other than the size of `axis`."""
    modulus = get_modulus(node)
    return modulus is None or modulus is axis.size


def _has_free_indices(node: Node | None) -> bool:
    return node is not None and bool(node.free)
