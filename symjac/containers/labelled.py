"""Reads every kind of labelled container as a list of labels and a value for each.

A library is only looked up in `sys.modules`: if it is not imported, no value has its types.
"""

import functools
import sys
from collections import deque
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, cast

import numpy as np
import sympy as sp

from symjac.containers.dask_frames import compute_together, is_dask, is_dask_frame
from symjac.containers.plain import is_plain_sequence
from symjac.errors import InputError

# An index may label millions of rows, and comparing them all would slow each call.
_MAX_COMPARED_LABELS = 100


class LabelledContainer(NamedTuple):
    """The labels of a container's columns or fields, and a reader of those at given positions."""

    # A sequence or a pandas index.
    labels: Any
    read_values: Callable[[Sequence[int]], list[Any]]
    # A mapping's keys are chosen for the call, whereas a table or a record may have other fields.
    is_mapping: bool = False

    def read_all(self) -> list[Any]:
        return self.read_values(range(len(self.labels)))

    def has_default_labels(self) -> bool:
        """Return True if the labels only number the positions, as pandas and Polars do.

        Increasing integers count, since slicing a pandas object keeps its default labels.
        """
        if isinstance(self.labels, range):
            return True
        if self.is_mapping:
            return False
        if (
            is_instance(self.labels, "pandas", "Index")
            and (index := self.labels).dtype.kind in "iu"
        ):
            return bool(index.is_monotonic_increasing and index.is_unique)
        if all(isinstance(label, int | np.integer) for label in self.labels):
            return all(first < second for first, second in pairwise(self.labels))
        return all(
            isinstance(label, str) and label in _get_default_names(position)
            for position, label in enumerate(self.labels)
        )


def _get_default_names(position: int) -> tuple[str, ...]:
    """Return the default labels of Polars, of NumPy, and of pandas after a file round trip."""
    return f"column_{position}", f"f{position}", str(position)


def is_instance(value: Any, module_name: str, *class_names: str) -> bool:
    """Return `isinstance` for the classes of an optional library, without importing it."""
    cls: Any = type(value)
    is_loaded = sys.modules.get(module_name) is not None
    return is_loaded and _is_subclass(cls, module_name, class_names)


@functools.lru_cache(maxsize=1024)
def _is_subclass(cls: type, module_name: str, class_names: tuple[str, ...]) -> bool:
    return any(issubclass(cls, getattr(sys.modules[module_name], x)) for x in class_names)


def get_text_labels(labels: Sequence[Any]) -> list[Any]:
    """Return the first labels that are strings or symbols, and so may name a symbol."""
    if isinstance(labels, range) or (hasattr(labels, "dtype") and labels.dtype.kind not in "OU"):
        return []
    return [x for x in labels[:_MAX_COMPARED_LABELS] if isinstance(x, str | sp.Basic)]


def strip_label(label: Any) -> Any:
    return label.strip() if isinstance(label, str) else label


def read_labelled(value: Any, name: str) -> LabelledContainer | None:
    """Return the labels and values of `value`, or None if it has no labels.

    A list of labelled items is read as a table with one row for each item.
    """
    if type(value) is dict:
        return _read_by_key(list(value), value, is_mapping=True)
    if isinstance(value, np.ndarray | np.void):
        fields = value.dtype.names
        return None if fields is None else _read_by_key(fields, value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return _read_by_position(value._fields, value.__getitem__)
    if isinstance(value, list | tuple | deque):
        return None if is_plain_sequence(value) else _read_records(value, name)
    if is_dask_frame(value) and value.ndim == 1:
        value = compute_together({name: value})[name]  # its index has the labels
    if is_instance(value, "pandas", "Series"):
        return _read_by_position(value.index, value.array.__getitem__)
    if is_instance(value, "pyarrow", "StructScalar"):
        return _read_by_key(list(value), value)
    if (table := read_table(value)) is not None:
        return table
    if indexes := get_axis_indexes(value):
        return _read_by_position(indexes[-1], lambda position: np.asarray(value)[..., position])
    if callable(getattr(value, "keys", None)) and hasattr(value, "__getitem__"):
        return _read_by_key(list(value.keys()), value, is_mapping=True)
    return None


def get_axis_indexes(value: Any) -> list[Any]:
    """Return the labels of each axis of a pandas object or of an array like xarray's, else []."""
    if is_instance(value, "pandas", "Series", "DataFrame"):
        return cast(list[Any], value.axes)
    if isinstance(getattr(value, "dims", None), tuple) and hasattr(value, "indexes"):
        axes = zip(value.dims, np.shape(value), strict=False)
        return [value.indexes.get(dimension, range(length)) for dimension, length in axes]
    return []


def read_table(value: Any) -> LabelledContainer | None:
    """Return the columns of a pandas, Dask, Polars or Arrow table, or None for anything else."""
    if is_instance(value, "pandas", "DataFrame") or (is_dask_frame(value) and value.ndim == 2):
        labels = value.columns.to_numpy(object).tolist()  # twice as fast as its own `tolist`
        if value.columns.is_unique:
            return _read_by_key(labels, value)
        return _read_by_position(labels, lambda position: value.iloc[:, position])
    if is_instance(value, "polars", "Series") and hasattr(value.dtype, "fields"):
        value = value.struct.unnest()
    if is_instance(value, "polars", "DataFrame"):
        return _read_by_position(value.columns, value.to_series)
    if is_instance(value, "polars", "LazyFrame"):
        # One collection for all columns, since a join need not repeat its row order.
        select_nth = sys.modules["polars"].nth
        return LabelledContainer(
            value.collect_schema().names(),
            lambda positions: value.select(select_nth(list(positions))).collect().get_columns(),
        )
    if is_instance(value, "pyarrow", "Table", "RecordBatch"):
        return _read_by_position(value.column_names, value.column)
    if is_instance(value, "pyarrow", "Array", "ChunkedArray") and hasattr(value.type, "names"):
        # Unlike `field`, `flatten` applies the nulls of whole rows.
        return _read_by_position(value.type.names, value.flatten().__getitem__)
    if is_dask(value) and (fields := getattr(getattr(value, "dtype", None), "names", None)):
        return _read_by_key(fields, value)
    return None


def _read_by_key(
    labels: Sequence[Any], container: Any, is_mapping: bool = False
) -> LabelledContainer:
    return LabelledContainer(
        labels, lambda positions: [container[labels[k]] for k in positions], is_mapping
    )


def _read_by_position(labels: Sequence[Any], get_value: Callable[[int], Any]) -> LabelledContainer:
    return LabelledContainer(labels, lambda positions: list(map(get_value, positions)))


def _read_records(items: Sequence[Any], name: str) -> LabelledContainer | None:
    """Read `items` as the rows of a table. A label that a row lacks has the value None."""
    records = [read_labelled(item, name) for item in items]
    labelled = [x for x in records if x is not None and not x.has_default_labels()]
    if not labelled:
        return None
    if len(labelled) < len(records):
        raise InputError(f"{name} mixes labelled and unlabelled rows; label all of them or none")
    if not any(x.is_mapping or get_text_labels(x.labels) for x in labelled):
        return labelled[0]  # labels such as dates name no symbol, so no value will be read
    rows = []
    for row_index, record in enumerate(labelled):
        rows.append(dict(zip(map(strip_label, record.labels), record.read_all(), strict=True)))
        if len(rows[-1]) < len(record.labels):
            raise InputError(f"row {row_index} of {name} has a label twice: {list(record.labels)}")
    labels = list(dict.fromkeys(label for row in rows for label in row))
    return _read_by_position(labels, lambda position: [row.get(labels[position]) for row in rows])


def convert_to_python(value: Any) -> Any:
    """Return an array of any library as nested lists of exact scalars, with None for a null."""
    if is_dask(value):
        value = compute_together({0: value})[0]
    if (table := read_table(value)) is not None:
        return [list(row) for row in zip(*map(convert_to_python, table.read_all()), strict=True)]
    if isinstance(value, sp.Expr) and not isinstance(value, sp.MatrixBase):
        return value
    if hasattr(value, "isna"):  # pandas lists a null category as NaN
        pairs = zip(value.tolist(), value.isna(), strict=True)
        value = [None if is_missing else item for item, is_missing in pairs]
    for method in ("to_pylist", "as_py", "tolist", "to_list"):
        if hasattr(value, method):
            value = getattr(value, method)()
            break
    if isinstance(value, list | tuple | range | sp.Tuple):
        return list(map(convert_to_python, value))
    return None if is_null(value) else value


def is_null(item: Any) -> bool:
    return item is None or type(item).__name__ in ("NAType", "NaTType", "MaskedConstant")
