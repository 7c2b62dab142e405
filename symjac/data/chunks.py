"""Columns that are read one chunk of rows at a time, so that they need not fit in memory."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy from numpy.random import Generator

from symjac.errors import SymjacError
from symjac.runtime.array_conversion import FLOAT, Array, as_real, raise_if_nan

type Rows = NDArray[np.intp]

# A chunk of this many float64 elements fits in the CPU cache.
CHUNK_ELEMENT_COUNT = 2**17


class Chunk(NamedTuple):
    """A subset of the rows of each column, as float64, and their indices in the full dataset."""

    columns: list[Array]
    rows: Rows


class ChunkedColumns:
    """In-memory or memory-mapped NumPy columns of any dtype and strides.

    `first_row` is the index of their first row in the full dataset.
    """

    def __init__(self, columns: Sequence[Any], labels: Sequence[str], first_row: int = 0) -> None:
        self.columns, self.labels, self.first_row = list(columns), list(labels), first_row
        self.row_count = len(self.columns[0])
        self.row_width = sum(math.prod(column.shape[1:]) for column in self.columns)

    def get_chunk_size(self, extra_width: int = 0) -> int:
        """Return the rows per chunk, for a task that allocates `extra_width` elements per row."""
        return max(CHUNK_ELEMENT_COUNT // (self.row_width + extra_width + 1), 1)

    def map_reduce[T](
        self, task: Callable[[Chunk], T], combine: Callable[[T, T], T], chunk_size: int
    ) -> T:
        """Apply `task` to each chunk of `chunk_size` rows, and `combine` the results in row order.

        The reduction is pairwise, so the rounding error of a sum grows only logarithmically.
        """

        def reduce_range(start: int, stop: int) -> T:
            chunk_count = -((start - stop) // chunk_size)  # Ceiling division.
            if chunk_count <= 1:
                return task(self._read_chunk(start, stop))
            middle = start + chunk_count // 2 * chunk_size
            return combine(reduce_range(start, middle), reduce_range(middle, stop))

        with np.errstate(all="ignore"):
            return reduce_range(0, self.row_count)

    def gather_rows(self, rows: Rows) -> Chunk:
        """Return the chunk with the row indices `rows`."""
        # Unlike indexing, `take` would copy an entire strided column.
        return Chunk([np.asarray(column[rows], FLOAT) for column in self.columns], rows)

    def shuffle_rows(self, rng: Generator) -> Rows:
        """Return a random permutation of the row indices that is cheap to `gather_rows` from."""
        return rng.permutation(self.row_count)

    def _read_chunk(self, start: int, stop: int) -> Chunk:
        rows = np.arange(self.first_row + start, self.first_row + stop, dtype=np.intp)
        return Chunk([as_real(column[start:stop], "data") for column in self.columns], rows)

    def validate_no_missing(self) -> None:
        """Raise an error that names the column and row of the first missing value, if any."""
        chunk_size = self.get_chunk_size()
        for column, label in zip(self.columns, self.labels, strict=True):
            for start in range(0, self.row_count, chunk_size):
                raise_if_nan(column[start : start + chunk_size], label, self.first_row + start)


def offset_error_row(first_row: int, error: SymjacError) -> SymjacError:
    """Return `error` with `first_row` added to the chunk-relative row index in its message."""
    message = re.sub(
        r"(?<= in row )\d+(?=[;,] )", lambda match: str(first_row + int(match[0])), str(error)
    )
    return type(error)(message)


def add_results(first: Any, second: Any) -> Any:
    """Return the sum of two results, each an array, a number or a tuple of them."""
    if isinstance(first, tuple):
        return tuple(map(add_results, first, second))
    return first + second
