"""Block transposes between the rows of an array and a tile, which has a vector for each column."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from symjac.codegen.llvm.ir_builder import DOUBLE, INTEGER, POINTER, Int, IRBuilder, Value
from symjac.codegen.llvm.jit import Target


class TileFunctions(NamedTuple):
    """The IR names of the tile functions. A tile is padded to a multiple of square blocks."""

    # (tile, array, offset of each lane's row, column count, column stride, prefetch offset)
    load: str
    # (tile, first row of a contiguous array, row count, column count)
    store: str


@cache
def get_tile_functions(target: Target) -> TileFunctions:
    builder = IRBuilder(target.width)
    _define_load(builder)
    _define_store(builder)
    # Targets may differ in how they pass vectors, so each has functions of its own.
    return TileFunctions(
        *target.publish_module(
            builder.get_source(), ["load_tile", "store_tile"], f".{id(target):x}"
        )
    )


def _transpose_vectors(builder: IRBuilder, rows: list[Value]) -> list[Value]:
    width, distance = builder.width, 1
    while distance < width:
        low = [k - distance + width if k & distance else k for k in range(width)]
        high = [k + width if k & distance else k + distance for k in range(width)]
        rows = [
            builder.emit_shuffle(
                rows[r & ~distance], rows[r | distance], high if r & distance else low
            )
            for r in range(width)
        ]
        distance *= 2
    return rows


def _specialize_column_counts(
    builder: IRBuilder, columns: Value, condition: Value
) -> Iterator[int]:
    """Yield each column count below the vector width, inside a branch that then returns."""
    with builder.emit_if(
        builder.emit_binary("and", condition, builder.emit_compare("slt", columns, builder.width))
    ):
        for count in range(1, builder.width):
            with builder.emit_if(builder.emit_compare("eq", columns, count)):
                yield count
                builder.append_lines(["ret void", f"{builder.create_label()}:"])


def emit_transpose(
    builder: IRBuilder, source: Value, destination: Value, rows: int, columns: int
) -> None:
    """Transpose a small contiguous `rows` × `columns` matrix with one shuffle."""
    elements = builder.emit_load(f"<{rows * columns} x {DOUBLE}>", source)
    indices = [row * columns + column for column in range(columns) for row in range(rows)]
    builder.emit_store(builder.emit_shuffle(elements, elements, indices), destination)


def _define_load(builder: IRBuilder) -> None:
    width, vector = builder.width, builder.get_vector_type(DOUBLE)
    types = [POINTER, POINTER, builder.get_vector_type(INTEGER), INTEGER, INTEGER, INTEGER]
    with builder.define_function("@load_tile", "void", types) as parameters:
        tile, array, offsets, columns, stride, prefetch_offset = parameters
        rows = [builder.emit_gep(array, builder.extract_lane(offsets, k)) for k in range(width)]

        def emit_block(column: Int, mask: Value | None) -> None:
            loaded = [
                builder.emit_load(vector, builder.emit_gep(row, column), mask) for row in rows
            ]
            for row in rows:
                builder.emit_prefetch(
                    builder.emit_gep(builder.emit_gep(row, prefetch_offset), column)
                )
            block_start = builder.emit_gep(tile, builder.emit_mul(column, width))
            for k, value in enumerate(_transpose_vectors(builder, loaded)):
                builder.emit_store(value, builder.emit_gep(block_start, k * width))

        def has_row_stride(distance: Int) -> Value:
            expected_offsets = builder.emit_add(
                builder.extract_lane(offsets, 0), builder.emit_mul(builder.lane_indices, distance)
            )
            return builder.emit_not(
                builder.emit_any_lane(builder.emit_compare("ne", offsets, expected_offsets))
            )

        with builder.emit_if(builder.emit_compare("eq", stride, 1)):
            for count in _specialize_column_counts(builder, columns, has_row_stride(columns)):
                builder.emit_prefetch(builder.emit_gep(rows[0], prefetch_offset))
                emit_transpose(builder, rows[0], tile, width, count)
            full_columns = builder.emit_round_down(columns, width)
            with builder.emit_loop(0, full_columns, width) as column:
                emit_block(column, None)
            with builder.emit_if(builder.emit_compare("slt", full_columns, columns)):
                emit_block(full_columns, builder.emit_lane_mask(columns, full_columns))
        with builder.emit_if(builder.emit_compare("ne", stride, 1)):
            with (
                builder.emit_if(builder.emit_not(has_row_stride(1))),
                builder.emit_loop(0, columns) as column,
            ):
                pointers = [builder.emit_gep(row, builder.emit_mul(column, stride)) for row in rows]
                elements = builder.build_vector(
                    [builder.emit_load(DOUBLE, pointer) for pointer in pointers]
                )
                builder.emit_store(
                    elements, builder.emit_gep(tile, builder.emit_mul(column, width))
                )
            with builder.emit_if(has_row_stride(1)), builder.emit_loop(0, columns) as column:
                first = builder.emit_gep(rows[0], builder.emit_mul(column, stride))
                builder.emit_prefetch(builder.emit_gep(first, prefetch_offset))
                builder.emit_store(
                    builder.emit_load(vector, first),
                    builder.emit_gep(tile, builder.emit_mul(column, width)),
                )
        builder.append_instruction("ret void")


def _define_store(builder: IRBuilder) -> None:
    width, vector = builder.width, builder.get_vector_type(DOUBLE)
    types = [POINTER, POINTER, INTEGER, INTEGER]
    with builder.define_function("@store_tile", "void", types) as (tile, array, row_count, columns):
        rows = [builder.emit_gep(array, builder.emit_mul(columns, k)) for k in range(width)]

        def emit_block(column: Value, is_partial: bool) -> None:
            block_start = builder.emit_gep(tile, builder.emit_mul(column, width))
            loaded = [
                builder.emit_load(vector, builder.emit_gep(block_start, k * width))
                for k in range(width)
            ]
            for k, value in enumerate(_transpose_vectors(builder, loaded)):
                mask = None
                if is_partial:
                    length = builder.emit_select(
                        builder.emit_compare("sgt", row_count, k), columns, 0
                    )
                    mask = builder.emit_lane_mask(length, column)
                builder.emit_store(value, builder.emit_gep(rows[k], column), mask)

        is_full = builder.emit_compare("eq", row_count, width)
        for length in _specialize_column_counts(builder, columns, is_full):
            emit_transpose(builder, tile, array, length, width)
        full_columns = builder.emit_select(is_full, builder.emit_round_down(columns, width), 0)
        with builder.emit_loop(0, full_columns, width) as column:
            emit_block(column, False)
        with builder.emit_loop(full_columns, columns, width) as column:
            emit_block(column, True)
        builder.append_instruction("ret void")
