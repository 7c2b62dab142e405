"""Chunked Dask columns: tasks run where the chunks are, on the current scheduler."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import pairwise
from typing import Any

import numpy as np
lazy from numpy.random import Generator

from symjac.containers.dask_frames import is_dask
from symjac.data.chunks import Chunk, ChunkedColumns, Rows, offset_error_row
from symjac.errors import SymjacError, import_extra
from symjac.runtime.array_conversion import as_numeric

# The number of results that one reduction task combines.
_FAN_IN = 16


class DaskChunkedColumns(ChunkedColumns):
    """Columns that include Dask arrays. All are rechunked to match the widest Dask array."""

    def __init__(self, columns: Sequence[Any], labels: Sequence[str]) -> None:
        super().__init__(columns, labels)
        self._dask = import_extra("dask", "dask", "data in Dask arrays")
        widest = max(filter(is_dask, columns), key=lambda column: column.size)
        chunk_sizes = widest.chunks[0]
        boundaries = np.cumsum([0, *chunk_sizes]).tolist()
        column_chunks = zip(
            *(self._split_column(column, chunk_sizes, boundaries) for column in columns),
            strict=True,
        )
        nonempty = [(k, chunk) for k, chunk in enumerate(column_chunks) if chunk_sizes[k]]
        self._chunks = [chunk for _, chunk in nonempty]
        self._boundaries = [*(boundaries[k] for k, _ in nonempty), self.row_count]
        # The chunks that the latest mini-batch read, by chunk index.
        self._chunk_cache: dict[int, ChunkedColumns] = {}

    def _split_column(
        self, column: Any, chunk_sizes: tuple[int, ...], boundaries: list[int]
    ) -> list[Any]:
        if not is_dask(column):
            return [self._wrap_opaque(column[start:stop]) for start, stop in pairwise(boundaries)]
        # Optimising each column alone would inline, and so repeat, the tasks that columns share.
        chunks = column.rechunk((chunk_sizes, *column.shape[1:])).to_delayed(optimize_graph=False)
        return list(chunks.ravel())

    def _wrap_opaque(self, value: Any) -> Any:
        """Return `value` as a separate graph node, which Dask neither hashes nor traverses."""
        return self._dask.delayed(value, pure=False, traverse=False)

    def map_reduce[T](
        self, task: Callable[[Chunk], T], combine: Callable[[T, T], T], chunk_size: int
    ) -> T:
        process_chunk = partial(
            ChunkedColumns.map_reduce, task=task, combine=combine, chunk_size=chunk_size
        )
        result: T = self._run_reduction(process_chunk, combine)
        return result

    def validate_no_missing(self) -> None:
        # Report the error of the earliest chunk, whichever worker finishes first.
        error = self._run_reduction(
            ChunkedColumns.validate_no_missing, _select_first_error, _run_job_capturing_error
        )
        if error:
            raise error

    def _run_reduction(self, process_chunk: Any, combine: Any, runner: Any = None) -> Any:
        """Run `process_chunk` on every chunk through `runner`, and tree-reduce with `combine`."""
        delayed = partial(self._dask.delayed, pure=False)
        delayed_runner = delayed(runner or _run_job)
        job = self._wrap_opaque(_ChunkJob(process_chunk, self.labels))
        parts = [
            delayed_runner(job, self._boundaries[k], *chunk) for k, chunk in enumerate(self._chunks)
        ]
        delayed_merge = delayed(_merge_results)
        while len(parts) > 1:
            parts = [
                delayed_merge(combine, *parts[k : k + _FAN_IN])
                for k in range(0, len(parts), _FAN_IN)
            ]
        return parts[0].compute()

    def shuffle_rows(self, rng: Generator) -> Rows:
        """Shuffle the chunks and the rows within each, so that an epoch fetches each chunk once."""
        permutation, offset = np.empty(self.row_count, np.intp), 0
        for k in rng.permutation(len(self._chunks)):
            start, stop = self._boundaries[k : k + 2]
            row_count = stop - start
            permutation[offset : offset + row_count] = start + rng.permutation(row_count)
            offset += row_count
        return permutation

    def gather_rows(self, rows: Rows) -> Chunk:
        if len(self._chunk_cache) == 1:
            (chunk,) = self._chunk_cache.values()
            local_rows = rows - chunk.first_row
            # As an unsigned integer, the index of a row before the chunk is also out of range.
            if local_rows.view(np.uintp).max() < chunk.row_count:
                return Chunk(chunk.gather_rows(local_rows).columns, rows)
        chunk_indices = np.searchsorted(self._boundaries, rows, "right") - 1
        self._fetch_chunks(np.unique(chunk_indices).tolist())
        columns = [np.empty((len(rows), *column.shape[1:])) for column in self.columns]
        for k, chunk in self._chunk_cache.items():
            is_in_chunk = chunk_indices == k
            parts = chunk.gather_rows(rows[is_in_chunk] - chunk.first_row).columns
            for column, part in zip(columns, parts, strict=True):
                column[is_in_chunk] = part
        return Chunk(columns, rows)

    def _fetch_chunks(self, chunk_indices: list[int]) -> None:
        self._chunk_cache = {
            k: chunk for k, chunk in self._chunk_cache.items() if k in chunk_indices
        }
        if uncached := [k for k in chunk_indices if k not in self._chunk_cache]:
            fetched = self._dask.compute(*(self._chunks[k] for k in uncached))
            for k, column_chunks in zip(uncached, fetched, strict=True):
                self._chunk_cache[k] = _convert_chunk(
                    column_chunks, self.labels, self._boundaries[k]
                )


class _ChunkJob:
    """The function to apply to each chunk. It is a single graph node, so it is serialised once."""

    def __init__(self, process_chunk: Callable[[ChunkedColumns], Any], labels: list[str]) -> None:
        self.process_chunk, self.labels = process_chunk, labels


def _convert_chunk(
    column_chunks: Sequence[Any], labels: list[str], first_row: int
) -> ChunkedColumns:
    try:
        return ChunkedColumns(list(map(as_numeric, column_chunks, labels)), labels, first_row)
    except SymjacError as error:
        raise offset_error_row(first_row, error) from None


def _run_job(job: _ChunkJob, first_row: int, *column_chunks: Any) -> Any:
    return job.process_chunk(_convert_chunk(column_chunks, job.labels, first_row))


def _run_job_capturing_error(
    job: _ChunkJob, first_row: int, *column_chunks: Any
) -> SymjacError | None:
    try:
        _run_job(job, first_row, *column_chunks)
    except SymjacError as error:
        return error
    return None


def _select_first_error(
    first: SymjacError | None, second: SymjacError | None
) -> SymjacError | None:
    return first or second


def _merge_results[T](combine: Callable[[T, T], T], *parts: T) -> T:
    with np.errstate(all="ignore"):
        return reduce(combine, parts)
