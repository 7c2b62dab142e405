"""Arrays in generated code, and their vector loads and stores.

Every address that is not a plain loop index is bounds-checked, so no access leaves its array.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from symjac.codegen.llvm.ir_builder import (
    BOOL,
    DOUBLE,
    MAX_ELEMENT_COUNT,
    POINTER,
    Int,
    Value,
    as_i64,
    get_max_depth,
)
from symjac.codegen.llvm.jit import Target
from symjac.codegen.llvm.strips import InterruptibleBuilder
from symjac.codegen.llvm.transpose import emit_transpose, get_tile_functions
from symjac.ir.node import Index

# The elements in a cache line. Buffers are aligned to cache lines.
CACHE_LINE_ELEMENTS = 8
# A few fixed columns of an array wider than this are cheaper to gather than to transpose.
MAX_TRANSPOSED_COLUMNS = 64
# A streaming loop prefetches this many elements ahead.
PREFETCH_DISTANCE = 512
# One memset clears at most this many elements, since it cannot poll for signals.
MAX_MEMSET_ELEMENTS = 2**20


class StorageClass(Enum):
    ARGUMENT = auto()  # read-only
    SHARED = auto()
    PER_LANE = auto()  # each element is a vector


class Array(NamedTuple):
    pointer: Value
    shape: tuple[Int, ...]
    strides: tuple[Int, ...]
    storage: StorageClass
    type: str = DOUBLE


class View(NamedTuple):
    """A block of an array: its start offsets, and each index's dimension and stride in it."""

    array: Array
    starts: tuple[Int, ...]
    axes: tuple[tuple[Index, int, Int], ...]


class LaneAddress(NamedTuple):
    """The element index of each lane: base + lane·lane_stride + lane_offsets[lane].

    `in_bounds` is the mask of the valid lanes, or None if all are valid.
    """

    base: Int
    lane_stride: Int = 0
    lane_offsets: Value | None = None
    in_bounds: Value | None = None

    @property
    def is_varying(self) -> bool:
        # Lane strides along several axes may cancel while only some lanes are in bounds.
        return self.lane_stride != 0 or bool(
            self.lane_offsets or (self.in_bounds and self.in_bounds.is_vector)
        )


@dataclass
class Arena:
    """A bump allocator over one allocation, whose size is known once all code is emitted."""

    base: Value
    size: Int = 0


@dataclass
class VectorIteration:
    """One iteration of the vector loop: its first counter value and its active lanes."""

    index: Index
    first: Value
    active_count: Int
    mask: Value | None
    is_streaming: bool
    # In a streaming loop, the arrays that are already prefetched.
    prefetched: set[Value] = field(default_factory=set)
    tiles: dict[tuple[Value, LaneAddress], Value] = field(default_factory=dict)


class MemoryEmitter:
    def __init__(self, builder: InterruptibleBuilder, target: Target, arena: Arena) -> None:
        self.builder, self.target, self.arena = builder, target, arena
        self.iteration: VectorIteration | None = None

    def allocate_scratch(self, element_count: Int) -> Value:
        builder, arena = self.builder, self.arena
        pointer = builder.emit_gep(arena.base, arena.size)
        end = builder.emit_add(
            arena.size,
            builder.emit_round_up(builder.emit_smax(element_count, 1), CACHE_LINE_ELEMENTS),
        )
        # LLVM's analysis of each loop would otherwise follow the sum back through every buffer.
        arena.size = builder.emit_freeze(builder.emit_smin(end, MAX_ELEMENT_COUNT))
        return pointer

    def make_contiguous_array(
        self, pointer: Value, shape: Sequence[Int], storage: StorageClass
    ) -> Array:
        strides = tuple(self.builder.emit_element_count(shape[k + 1 :]) for k in range(len(shape)))
        return Array(pointer, tuple(shape), strides, storage)

    def _count_elements(self, shape: Sequence[Int], storage: StorageClass) -> Int:
        return self.builder.emit_element_count(
            [*shape, self.builder.width if storage is StorageClass.PER_LANE else 1]
        )

    def allocate_buffer(self, shape: Sequence[Int], storage: StorageClass) -> Array:
        builder = self.builder
        if shape:
            pointer = self.allocate_scratch(self._count_elements(shape, storage))
            return self.make_contiguous_array(pointer, shape, storage)
        type = builder.get_vector_type(DOUBLE) if storage is StorageClass.PER_LANE else DOUBLE
        return Array(builder.emit_alloca(type), (), (), storage)

    def allocate_tile(self, columns: Int) -> Value:
        width = self.builder.width
        return self.allocate_scratch(
            self.builder.emit_mul(self.builder.emit_round_up(columns, width), width)
        )

    def fill_buffer(self, buffer: Array, value: Value) -> None:
        builder = self.builder
        with self._iterate_buffer(buffer) as (offset, type):
            builder.emit_store(
                value if type == DOUBLE else builder.emit_splat(value),
                builder.emit_gep(buffer.pointer, offset),
            )

    def combine_buffers(
        self, buffer: Array, other: Array, combine: Callable[[Value, Value], Value]
    ) -> None:
        """Combine each element of `buffer` in place with that of `other`, of the same shape."""
        builder = self.builder
        with self._iterate_buffer(buffer) as (offset, type):
            pointer = builder.emit_gep(buffer.pointer, offset)
            other_pointer = builder.emit_gep(other.pointer, offset)
            builder.emit_store(
                combine(builder.emit_load(type, pointer), builder.emit_load(type, other_pointer)),
                pointer,
            )

    @contextmanager
    def _iterate_buffer(self, buffer: Array) -> Iterator[tuple[Int, str]]:
        """Loop over `buffer`, which is padded to full vectors. Yield the offset and the type."""
        builder, vector = self.builder, self.builder.get_vector_type(DOUBLE)
        if not buffer.shape:
            yield 0, vector if buffer.storage is StorageClass.PER_LANE else DOUBLE
            return
        element_count = self._count_elements(buffer.shape, buffer.storage)
        with builder.emit_loop(0, element_count, builder.width) as offset:
            yield offset, vector

    def zero_array(self, array: Array) -> None:
        builder = self.builder
        element_count = self._count_elements(array.shape, array.storage)
        is_short = isinstance(element_count, int) and element_count <= MAX_MEMSET_ELEMENTS
        loop = (
            nullcontext(0) if is_short else builder.emit_loop(0, element_count, MAX_MEMSET_ELEMENTS)
        )
        with loop as start:
            remaining = builder.emit_sub(element_count, start)
            byte_count = builder.emit_mul(builder.emit_smin(remaining, MAX_MEMSET_ELEMENTS), 8)
            pointer = builder.emit_gep(array.pointer, start)
            zero, is_volatile = Value("0", "i8"), Value("false", BOOL)
            builder.emit_void_call("@llvm.memset.p0.i64", pointer, zero, byte_count, is_volatile)
            builder.add_cost(element_count if is_short else MAX_MEMSET_ELEMENTS)

    # Addresses

    def add_scaled(self, address: LaneAddress, other: LaneAddress, scale: Int) -> LaneAddress:
        """Return `address` + `scale`·`other`."""
        builder = self.builder
        offsets = builder.emit_add(
            address.lane_offsets or 0, builder.emit_mul(other.lane_offsets or 0, scale)
        )
        return LaneAddress(
            builder.emit_add(address.base, builder.emit_mul(other.base, scale)),
            builder.emit_add(address.lane_stride, builder.emit_mul(other.lane_stride, scale)),
            offsets if isinstance(offsets, Value) else None,
            builder.combine_masks(address.in_bounds, other.in_bounds),
        )

    def get_lane_offsets(self, address: LaneAddress) -> Int:
        builder = self.builder
        steps = builder.emit_mul(builder.lane_indices, address.lane_stride)
        return builder.emit_add(builder.emit_add(address.base, steps), address.lane_offsets or 0)

    def _get_coordinates(
        self, view: View, counters: Mapping[Index, LaneAddress]
    ) -> list[LaneAddress]:
        coordinates = [LaneAddress(start) for start in view.starts]
        for index, dimension, stride in view.axes:
            coordinates[dimension] = self.add_scaled(
                coordinates[dimension], counters[index], stride
            )
        return coordinates

    def _linearize_address(self, array: Array, coordinates: Sequence[LaneAddress]) -> LaneAddress:
        flat = LaneAddress(0)
        for address, stride in zip(coordinates, array.strides, strict=True):
            flat = self.add_scaled(flat, address, stride)
        if array.storage is StorageClass.PER_LANE:
            return self.add_scaled(LaneAddress(0, 1), flat, self.builder.width)
        return flat

    def _get_access_mask(self, array: Array, address: LaneAddress) -> Value | None:
        """Return the mask of an access. In a per-lane buffer, inactive lanes need no masking."""
        is_private = (
            array.storage is StorageClass.PER_LANE
            and address.lane_stride == 1
            and address.lane_offsets is None
        )
        lane_mask = None
        if self.iteration and address.is_varying and not is_private:
            lane_mask = self.iteration.mask
        return self.builder.combine_masks(lane_mask, address.in_bounds)

    def _get_safe_offsets(self, array: Array, address: LaneAddress) -> tuple[Value, Int]:
        """Return a pointer and offsets that are readable even if `address` is out of bounds."""
        builder = self.builder
        mask = self._get_access_mask(array, address)
        offsets = self.get_lane_offsets(address)
        if mask is None:
            return array.pointer, offsets
        pointer, element_count = array.pointer, builder.emit_element_count(array.shape)
        if array.storage is StorageClass.ARGUMENT and (
            element_count == 0 or not isinstance(element_count, int)
        ):
            builder.definitions["@placeholder"] = "@placeholder = private constant double 0.0"
            is_empty = builder.emit_compare("eq", element_count, 0)
            pointer = builder.emit_select(is_empty, Value("@placeholder", POINTER), pointer)
        return pointer, builder.emit_select(mask, offsets, 0)

    # Loads and stores

    def load_element(self, view: View, counters: Mapping[Index, LaneAddress]) -> Value:
        array, coordinates = view.array, self._get_coordinates(view, counters)
        invariant_depth = (
            self.builder.hoist_limit if array.storage is StorageClass.ARGUMENT else None
        )
        if self.iteration and self._should_tile(view, coordinates):
            array, coordinates = self._get_tile(array, coordinates, self.iteration)
            invariant_depth = self.iteration.first.depth
        return self._load_address(
            array, self._linearize_address(array, coordinates), invariant_depth
        )

    def _load_address(
        self, array: Array, address: LaneAddress, invariant_depth: int | None
    ) -> Value:
        builder = self.builder
        if address.lane_stride == 1 and address.lane_offsets is None:
            first = builder.emit_gep(array.pointer, address.base)
            iteration = self.iteration if array.storage is StorageClass.ARGUMENT else None
            if iteration and iteration.is_streaming and array.pointer not in iteration.prefetched:
                iteration.prefetched.add(array.pointer)
                builder.emit_prefetch(builder.emit_gep(first, PREFETCH_DISTANCE))
            return builder.emit_load(
                builder.get_vector_type(array.type),
                first,
                self._get_access_mask(array, address),
                invariant_depth,
            )
        pointer, offsets = self._get_safe_offsets(array, address)
        if not address.is_varying:
            return builder.emit_load(
                array.type, builder.emit_gep(pointer, offsets), None, invariant_depth
            )
        # Separate loads beat the gather instruction on most processors.
        pointers = [
            builder.emit_gep(pointer, builder.extract_lane(as_i64(offsets), k))
            for k in range(builder.width)
        ]
        return builder.build_vector(
            [builder.emit_load(array.type, x, None, invariant_depth) for x in pointers]
        )

    def _should_tile(self, view: View, coordinates: list[LaneAddress]) -> bool:
        array = view.array
        if array.storage is not StorageClass.ARGUMENT or len(coordinates) < 2 or not self.iteration:
            return False
        depth, (row, *others) = self.iteration.first.depth, coordinates
        if (
            not row.is_varying
            or get_max_depth(*row) > depth
            or any(address.is_varying for address in others)
        ):
            return False
        if array.strides[0] == 1 or (len(others) > 1 and array.strides[-1] != 1):
            return False
        columns = self.builder.emit_element_count(array.shape[1:])
        is_traversed = (
            any(get_max_depth(*address) > depth for address in others) or len(view.axes) == 1
        )
        return is_traversed or (isinstance(columns, int) and columns <= MAX_TRANSPOSED_COLUMNS)

    def _get_tile(
        self, array: Array, coordinates: list[LaneAddress], iteration: VectorIteration
    ) -> tuple[Array, list[LaneAddress]]:
        """Return this iteration's rows as a tile, which is transposed once for all loads."""
        key = array.pointer, coordinates[0]
        if key not in iteration.tiles:
            iteration.tiles[key] = self._load_tile(array, coordinates[0], iteration)
        tile = self.make_contiguous_array(
            iteration.tiles[key], array.shape[1:], StorageClass.PER_LANE
        )
        return tile, coordinates[1:]

    def _load_tile(self, array: Array, row: LaneAddress, iteration: VectorIteration) -> Value:
        builder, columns = self.builder, self.builder.emit_element_count(array.shape[1:])
        tile = self.allocate_tile(columns)
        start = self.add_scaled(LaneAddress(0), row, array.strides[0])
        is_packed = start == LaneAddress(start.base, columns) and array.strides[-1] == 1
        count = self._get_inline_column_count(columns, iteration) if is_packed else None
        if count:
            emit_transpose(
                builder, builder.emit_gep(array.pointer, start.base), tile, builder.width, count
            )
            return tile
        pointer, rows = self._get_safe_offsets(array, start)
        if row.in_bounds:  # an array without rows has no columns to read either
            columns = builder.emit_select(builder.emit_compare("eq", array.shape[0], 0), 0, columns)
        iterations_ahead = builder.emit_ceil_div(
            PREFETCH_DISTANCE, builder.emit_smax(builder.emit_mul(columns, builder.width), 1)
        )
        prefetch_offset = builder.emit_mul(
            start.lane_stride, builder.emit_mul(iterations_ahead, builder.width)
        )
        operands = tile, pointer, rows, columns, array.strides[-1], prefetch_offset
        builder.emit_void_call(
            get_tile_functions(self.target).load, *operands, depth=iteration.first.depth
        )
        builder.add_cost(columns, iteration.first.depth)
        return tile

    def store_tile(self, tile: Array, output: Array, iteration: VectorIteration) -> None:
        builder, columns = self.builder, output.strides[0]
        first = builder.emit_gep(output.pointer, builder.emit_mul(iteration.first, columns))
        if count := self._get_inline_column_count(columns, iteration):
            emit_transpose(builder, tile.pointer, first, count, builder.width)
        else:
            builder.emit_void_call(
                get_tile_functions(self.target).store,
                tile.pointer,
                first,
                iteration.active_count,
                columns,
            )
            builder.add_cost(columns)

    def _get_inline_column_count(self, columns: Int, iteration: VectorIteration) -> int | None:
        """Return `columns` if an inline transpose is cheaper than a call, otherwise None."""
        is_full_vector = iteration.mask is None and self.builder.depth == iteration.first.depth
        if is_full_vector and isinstance(columns, int) and columns <= self.builder.width:
            return columns
        return None

    def store_element(
        self,
        view: View,
        counters: Mapping[Index, LaneAddress],
        value: Value | Callable[..., Value],
        *terms: Value,
    ) -> None:
        """Store `value`, or `value(old element, *terms)` if it is callable."""
        builder, array = self.builder, view.array
        address = self._linearize_address(array, self._get_coordinates(view, counters))
        mask = self._get_access_mask(array, address)

        def emit_new_value(type: str, pointer: Value, lane: int | None = None) -> Value:
            operands = (value,) if isinstance(value, Value) else terms
            if lane is not None:
                operands = tuple(builder.extract_lane(x, lane) for x in operands)
            if isinstance(value, Value):
                return operands[0]
            return value(
                builder.emit_load(type, pointer, None if type == DOUBLE else mask), *operands
            )

        if address.lane_stride == 1 and address.lane_offsets is None:
            first = builder.emit_gep(array.pointer, address.base)
            builder.emit_store(
                builder.emit_splat(emit_new_value(builder.get_vector_type(DOUBLE), first)),
                first,
                mask,
            )
        elif not address.is_varying:
            with builder.emit_if(mask):
                pointer = builder.emit_gep(array.pointer, address.base)
                builder.emit_store(emit_new_value(DOUBLE, pointer), pointer)
        else:  # Store lane by lane, since several lanes may accumulate into one element.
            pointers = builder.emit_gep(array.pointer, self.get_lane_offsets(address))
            if mask:  # Inactive lanes store to a dummy slot, which saves a branch per lane.
                pointers = builder.emit_select(mask, pointers, builder.emit_alloca(DOUBLE))
            for lane in range(builder.width):
                pointer = builder.extract_lane(pointers, lane)
                builder.emit_store(emit_new_value(DOUBLE, pointer, lane), pointer)
