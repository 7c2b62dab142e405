"""The struct offsets of CPython and NumPy that machine code reads, and their validation."""

import ctypes
import sys
from typing import Any, NamedTuple

import numpy as np

from symjac.errors import UnsupportedError

WORD_BYTES = 8
CONTIGUOUS, ALIGNED = 0x1, 0x100
# No operating system maps addresses below this.
_MIN_ADDRESS = 4096
# The free-threaded build has a longer object header, which also ends with the type.
_HEADER = object.__basicsize__ // WORD_BYTES


class Offsets(NamedTuple):
    """The offset of each field from the start of its object, in words."""

    object_type: int = _HEADER - 1
    float_value: int = _HEADER
    sequence_length: int = _HEADER
    tuple_items: int = tuple.__basicsize__ // WORD_BYTES
    list_items: int = _HEADER + 1
    array_data: int = _HEADER
    array_rank: int = _HEADER + 1
    array_shape: int = _HEADER + 2
    array_strides: int = _HEADER + 3
    array_dtype: int = _HEADER + 5
    array_flags: int = _HEADER + 6


OFFSETS = Offsets()


def validate_offsets(offsets: Offsets) -> None:
    """Raise UnsupportedError unless `offsets` locate the known fields of sample objects."""
    if invalid_field := _find_invalid_field(offsets):
        raise UnsupportedError(
            f"the native backend does not support the object layout of Python {sys.version} with "
            f"NumPy {np.__version__}: {invalid_field} is not at word offset "
            f'{getattr(offsets, invalid_field)}; use compile("numpy")'
        )


def _find_invalid_field(offsets: Offsets) -> str | None:
    number, scalar, array = 1.5, np.float64(2.5), np.empty((3, 5, 7))
    as_tuple = (number, scalar, array)
    as_list = [*as_tuple, None]
    as_list.pop()  # The capacity now differs from the length.
    samples = number, scalar, array, as_tuple, as_list
    direct_fields: list[tuple[str, object, Any, float]] = [
        *(("object_type", sample, ctypes.c_size_t, id(type(sample))) for sample in samples),
        ("float_value", number, ctypes.c_double, number),
        ("float_value", scalar, ctypes.c_double, scalar),
        ("sequence_length", as_tuple, ctypes.c_int64, len(as_tuple)),
        ("sequence_length", as_list, ctypes.c_int64, len(as_list)),
        ("tuple_items", as_tuple, ctypes.c_size_t, id(number)),
        ("array_data", array, ctypes.c_size_t, array.ctypes.data),
        ("array_rank", array, ctypes.c_int32, array.ndim),
        ("array_dtype", array, ctypes.c_size_t, id(array.dtype)),
        ("array_flags", array, ctypes.c_int32, array.flags.num),
    ]
    for field, sample, field_type, expected in direct_fields:
        if field_type.from_address(_get_address(sample, getattr(offsets, field))).value != expected:
            return field

    # These pointers have no known value, so words that cannot be pointers are excluded first.
    indirect_fields = [
        ("list_items", as_list, list(map(id, as_list)), []),
        ("array_shape", array, list(array.shape), [offsets.array_rank, offsets.array_flags]),
        ("array_strides", array, list(array.strides), [offsets.array_rank, offsets.array_flags]),
    ]
    for field, owner, expected_words, padded_offsets in indirect_fields:
        offset = getattr(offsets, field)
        if (
            offset in padded_offsets
            or not _HEADER <= offset < type(owner).__basicsize__ // WORD_BYTES
        ):
            return field
        pointer = ctypes.c_size_t.from_address(_get_address(owner, offset)).value
        if pointer < _MIN_ADDRESS:
            return field
        if list((ctypes.c_int64 * len(expected_words)).from_address(pointer)) != expected_words:
            return field
    return None


def _get_address(owner: object, offset: int) -> int:
    return id(owner) + offset * WORD_BYTES
