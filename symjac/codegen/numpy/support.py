"""Helper functions that generated array code calls by name, through `NAMESPACE`."""

import math
from typing import Any, NamedTuple

import numpy as np

# Rows per block: enough to amortize the cost of a NumPy call, few enough to stay in cache. Not
# a power of two, which would map every temporary to the same cache sets.
MAX_BLOCK_ROWS = 16_000
# BLAS would split a longer dot product over threads, which costs more than it gains.
MAX_BLAS_ROWS = 8000
CACHE_ENTRIES = 64_000
# Both BLAS and a ufunc along its last axis are slow on fewer rows.
MIN_BLOCK_ROWS = 500
MAX_TEMPORARY_ENTRIES = 4_000_000


def choose_block_length(
    width: int, temporary_count: int, uses_blas: bool, is_contiguous: bool
) -> int:
    """Return the rows per block for `temporary_count` live arrays of up to `width` columns."""
    max_rows = MAX_BLAS_ROWS if uses_blas else MAX_BLOCK_ROWS
    min_rows = MIN_BLOCK_ROWS if uses_blas or is_contiguous else 1
    rows = min(max(CACHE_ENTRIES // width, min_rows), max_rows)
    return min(rows, MAX_TEMPORARY_ENTRIES // (width * temporary_count)) or 1


def select_or_zero(condition: Any, value: Any) -> Any:
    """Return `value` where `condition` is true, and 0 elsewhere."""
    if type(value) is np.ndarray and value.size > 500:
        # Multiplying the bits as integers selects without a branch to mispredict.
        return np.multiply(value.view(np.int64), condition).view(np.float64)
    return np.where(condition, value, 0.0)


def all_finite(value: Any) -> bool:
    return math.isfinite(np.add.reduce(value, None))


def to_index(value: Any) -> Any:
    """Convert an integer-valued float, or an array of them, to an index."""
    return value.astype(np.intp) if isinstance(value, np.ndarray | np.generic) else int(value)


def clamp_index(index: Any, size: int) -> Any:
    return np.minimum(np.maximum(index, 0), size - 1)


def pad_if_empty(source: Any) -> Any:
    """Return `source`, or if it is empty, zeros that clamped indices can read."""
    return source if source.size else np.zeros([n or 1 for n in source.shape], source.dtype)


def take_rows(array: Any, rows: Any) -> Any:
    # `take` is faster than indexing, but would first copy all of a strided array.
    return array.take(rows, 0) if array.flags.c_contiguous else array[rows]


def make_slice(start: int, count: int, step: int) -> slice:
    """Return the slice of the `count` indices start, start + step, ..."""
    stop = start + count * step
    return slice(start, stop if stop >= 0 else None, step) if count else slice(0)


def make_strided_index(start: int, count: int, step: int, size: int, wraps: bool) -> Any:
    """Return `count` evenly spaced indices: a slice if all are in range, else an array.

    Indices outside [0, `size`) are reduced modulo `size` if `wraps`, and otherwise clamped.
    """
    if wraps and size:
        start %= size
    if 0 <= start < size and 0 <= start + (count - 1) * step < size:
        return make_slice(start, count, step)
    indices = start + step * np.arange(count)
    return indices % size if wraps else clamp_index(indices, size)


class WindowIndex(NamedTuple):
    """The indices start + steps[0]·i + steps[1]·k, all in range, along the first axis."""

    start: int
    counts: tuple[int, int]
    steps: tuple[int, int]

    def get_view(self, array: Any) -> Any:
        """Return array[self] as a strided view."""
        strides = (*(step * array.strides[0] for step in self.steps), *array.strides[1:])
        shape = (*self.counts, *array.shape[1:])
        if array.flags.c_contiguous and 0 not in shape:  # a tenth of the cost of as_strided
            return np.ndarray(shape, array.dtype, array, self.start * array.strides[0], strides)
        return np.lib.stride_tricks.as_strided(array[self.start :], shape, strides, writeable=False)

    def add_to(self, target: Any, value: Any) -> None:
        """Perform target[self] += value, accumulating overlapping windows."""
        short_axis, long_axis = (0, 1) if self.counts[0] <= self.counts[1] else (1, 0)
        for k, part in enumerate(value.swapaxes(0, short_axis)):
            start = self.start + k * self.steps[short_axis]
            target[make_slice(start, self.counts[long_axis], self.steps[long_axis])] += part


def multiply_windows(windows: Any, weights: Any, is_reversed: bool) -> Any:
    """Return windows @ weights, where each row is the previous one shifted by one entry.

    BLAS cannot read such overlapping rows. `is_reversed` is for a window x[i - k].
    """
    if not windows.size:
        return np.zeros(len(windows))
    if is_reversed:
        windows, weights = windows[:, ::-1], weights[::-1]
    signal, step = np.concatenate((windows[0], windows[1:, -1])), MAX_BLAS_ROWS
    total = np.correlate(signal[: len(windows) + step - 1], weights[:step])
    for start in range(step, len(weights), step):
        total += np.correlate(signal[start:][: len(windows) + step - 1], weights[start:][:step])
    return total


def add_at(target: Any, index: Any, value: Any) -> None:
    """Perform target[index] += value, accumulating repeated indices."""
    if type(index) is slice:
        target[index] += value
    elif type(index) is WindowIndex:
        index.add_to(target, value)
    elif target.size:
        np.add.at(target, index, value)


def contract_batched(a: Any, b: Any, batch_ndim: int, summed_ndim: int) -> Any:
    """Contract a[batch..., left..., summed...] with b[batch..., summed..., right...]."""
    batch_shape, left_shape, right_shape = (
        a.shape[:batch_ndim],
        a.shape[batch_ndim:-summed_ndim],
        b.shape[batch_ndim + summed_ndim :],
    )
    inner_size = math.prod(a.shape[-summed_ndim:])
    a, b = (
        a.reshape(*batch_shape, math.prod(left_shape), inner_size),
        b.reshape(*batch_shape, inner_size, math.prod(right_shape)),
    )
    return (a @ b).reshape(*batch_shape, *left_shape, *right_shape)


_ARITHMETIC_HELPERS = (select_or_zero, all_finite, contract_batched, multiply_windows)
_INDEXING_HELPERS = (
    to_index,
    clamp_index,
    pad_if_empty,
    take_rows,
    make_slice,
    make_strided_index,
    WindowIndex,
    add_at,
)
_NUMPY_NAMES = (
    *("arange", "ascontiguousarray", "broadcast_to", "einsum", "empty", "float64", "full"),
    *("logical_not", "logical_or", "maximum", "multiply", "add", "where", "zeros", "divide"),
    *("negative", "subtract", "bool_"),
)
NAMESPACE: dict[str, Any] = {
    "block_length": choose_block_length,
    **{function.__name__: function for function in (*_ARITHMETIC_HELPERS, *_INDEXING_HELPERS)},
    **{name: getattr(np, name) for name in _NUMPY_NAMES},
}
