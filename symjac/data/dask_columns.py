"""Conversion of Dask Series and DataFrames to Dask arrays whose rows stay aligned."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import dask
lazy import dask.array as da
lazy import pandas as pd
lazy from dask.base import tokenize
lazy from dask.highlevelgraph import HighLevelGraph
lazy from dask.task_spec import Task, TaskRef

from symjac.containers.dask_frames import (
    group_aligned_frames,
    is_dask,
    zip_partitions,
)
from symjac.runtime.row_indexes import build_index_error


class DaskIndex:
    """The index of a Dask frame, compared chunk by chunk."""

    def __init__(self, labels: Any) -> None:
        self.labels = labels

    def __len__(self) -> int:
        return len(self.labels)

    def equals(self, other: Any) -> bool:
        """Return True if `other`, a `DaskIndex` or pandas index of the same length, is equal."""
        if isinstance(other, DaskIndex):
            labels = other.labels.rechunk(self.labels.chunks)
        else:
            labels = da.from_array(other.to_numpy(object), self.labels.chunks, name=False)
        pairs = zip(self.labels.to_delayed(), labels.to_delayed(), strict=True)
        return all(dask.compute(*(dask.delayed(_are_labels_equal)(*pair) for pair in pairs)))


def convert_dask_columns(
    columns: Mapping[Any, Any], names: Mapping[Any, str]
) -> tuple[dict[Any, Any], dict[str, DaskIndex]]:
    """Return `columns` with Dask values as arrays of known chunk sizes, and each frame's index.

    The arrays of one frame share their partition tasks.
    """
    converted, indexes = dict(columns), {}
    groups = group_aligned_frames(columns)
    for group in groups:
        group_names = [names[key] for key in group]
        partitions = zip_partitions(list(group.values()), is_only_source=len(groups) == 1)
        count_rows = dask.delayed(_count_rows)
        lengths = dask.compute(*(count_rows(partition, group_names) for partition in partitions))
        for position, (key, frame) in enumerate(group.items()):
            meta = _get_values([frame._meta], 0)
            converted[key] = _build_array(_get_values, partitions, position, lengths, meta)
        labels = _build_array(_get_labels, partitions, 0, lengths, np.empty(0, object))
        indexes[group_names[0]] = DaskIndex(labels)
    for key, column in converted.items():
        if is_dask(column) and math.isnan(column.size):
            # compute_chunk_sizes works in place.
            converted[key] = column.copy().compute_chunk_sizes()
    return converted, indexes


def _build_array(
    extract: Any, partitions: list[Any], position: int, lengths: tuple[int, ...], meta: NDArray[Any]
) -> Any:
    name = f"column-{tokenize(extract.__name__, partitions[0].key, position)}"
    keys = [(name, index, *[0] * (meta.ndim - 1)) for index in range(len(partitions))]
    layer = {
        key: Task(key, extract, TaskRef(partition.key), position)
        for key, partition in zip(keys, partitions, strict=True)
    }
    # Every partition references the entire graph, so one dependency is enough.
    graph = HighLevelGraph.from_collections(name, layer, dependencies=partitions[:1])
    return da.Array(graph, name, (lengths, *((width,) for width in meta.shape[1:])), meta=meta)


def _get_index(part: Any) -> Any:
    return part if isinstance(part, pd.Index) else part.index


def _count_rows(parts: tuple[Any, ...], names: list[str]) -> int:
    for part, name in zip(parts[1:], names[1:], strict=True):
        if not _get_index(part).equals(_get_index(parts[0])):
            raise build_index_error(names[0], name)
    return len(parts[0])


def _get_values(parts: Any, position: int) -> Any:
    """Return `parts[position]` as an array. Nulls become NaN or objects, for later validation."""
    part = parts[position]
    dtypes = list(part.dtypes) if part.ndim == 2 else [part.dtype]
    if all(isinstance(dtype, np.dtype) for dtype in dtypes):
        return part.to_numpy()
    is_numeric = all(dtype.kind in "biuf" for dtype in dtypes)
    return part.astype(float if is_numeric else object).to_numpy()


def _get_labels(parts: tuple[Any, ...], position: int) -> Any:
    return _get_index(parts[position]).to_numpy(object)


def _are_labels_equal(first: NDArray[Any], second: NDArray[Any]) -> bool:
    return bool(pd.Index(first, tupleize_cols=False).equals(pd.Index(second, tupleize_cols=False)))
