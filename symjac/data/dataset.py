"""Validation of an optimiser's `data`: arrays with one row for each example."""

import mmap
from typing import Any

import numpy as np
import sympy as sp

from symjac.containers.dask_frames import compute_together, is_dask, validate_row_order
from symjac.containers.labelled import read_labelled
from symjac.containers.matching import describe_nearest_labels
from symjac.data.chunks import CHUNK_ELEMENT_COUNT, ChunkedColumns
from symjac.data.dask_chunks import DaskChunkedColumns
from symjac.data.dask_columns import convert_dask_columns
from symjac.errors import InputError, InputTypeError, TooLargeError
from symjac.frontend.signature import format_names, get_input_name
from symjac.ir.affine import get_integer_value
from symjac.runtime.array_conversion import FLOAT, Array, as_numeric, as_real
from symjac.runtime.compiled import Compiled
from symjac.runtime.kernel_cache import KernelCache
from symjac.runtime.parameters import read_parameters
from symjac.runtime.row_indexes import merge_indexes, validate_indexes

# The maximum element count of a float64 copy of the data (1 GiB).
MAX_COPY_SIZE = 2**27
# The key of `sigma` among the columns, whose other keys are symbols.
_SIGMA_KEY = "sigma"


class Dataset:
    """Validated data columns by symbol. If `is_per_example`, the function is defined on one row.

    If `streamed`, the columns keep their original storage and are read through `blocks`. Otherwise
    they are float64 arrays. A fit's `sigma` is read with them, since it may be a column of the same
    frame.
    """

    def __init__(self, compiled: Compiled, data: Any, sigma: Any = None) -> None:
        model = compiled.kernel_cache
        raw_columns = _read_columns(compiled, data)
        names = {symbol: get_input_name(symbol) for symbol in raw_columns}
        labels = {symbol: f"the data column {name}" for symbol, name in names.items()}
        self._labels = labels
        if sigma is not None:
            raw_columns[_SIGMA_KEY], names[_SIGMA_KEY] = sigma, "sigma"
        arrays, dask_indexes = convert_dask_columns(raw_columns, names)
        by_name = {names[key]: column for key, column in raw_columns.items()}
        self.indexes = merge_indexes(by_name, compiled.indexes)
        validate_indexes(self.indexes | dask_indexes)
        self.sigma: Any = None if sigma is None else convert_column(arrays.pop(_SIGMA_KEY), "sigma")
        self.columns = {symbol: convert_column(x, labels[symbol]) for symbol, x in arrays.items()}
        for symbol, column in self.columns.items():
            if not column.ndim:
                raise InputError(f"{labels[symbol]} is one number; give constants with bind")
        row_counts = {symbol: len(column) for symbol, column in self.columns.items()}
        if len(set(row_counts.values())) > 1:
            description = ", ".join(f"{names[symbol]} has {n}" for symbol, n in row_counts.items())
            raise InputError(f"the data columns differ in length: {description} rows")
        self.row_count = max(row_counts.values())
        if not self.row_count:
            raise InputError("the data has no rows")
        if any(map(is_dask, raw_columns.values())):
            bound = {
                get_input_name(x): v
                for x, v in compiled.values.items()
                if v.shape[:1] == (self.row_count,)
            }
            if self.sigma is not None and self.sigma.size < self.row_count:
                del by_name["sigma"]
            validate_row_order(bound | by_name)
        self.is_per_example = self._infer_row_axis(model)
        columns = list(self.columns.values())
        self.chunks = create_chunked_columns(columns, list(labels.values()))
        self.chunks.validate_no_missing()
        exceeds_one_chunk = self.row_count * self.chunks.row_width > CHUNK_ELEMENT_COUNT
        self.is_streamed = any(
            is_dask(x) or (exceeds_one_chunk and _is_memory_mapped(x)) for x in columns
        )
        self.is_streamed |= self._count_copied_elements() > MAX_COPY_SIZE
        if not self.is_streamed:
            self.load_into_memory("")

    def load_into_memory(self, reason: str) -> None:
        """Stop streaming and convert every column to an in-memory float64 array.

        Raise `TooLargeError`, starting with `reason`, if the copy would exceed `MAX_COPY_SIZE`.
        """
        element_count = self._count_copied_elements()
        if element_count > MAX_COPY_SIZE:
            size_gib = element_count / 2**27
            raise TooLargeError(
                f"{reason}. That would take a float64 copy of {size_gib:,.1f} GiB of data; "
                "rewrite the function, or pass float64 arrays, which may be memory-mapped"
            )
        labels = self._labels
        computed = compute_together({**self.columns, _SIGMA_KEY: self.sigma})
        self.sigma = computed.pop(_SIGMA_KEY)
        self.columns = {symbol: as_real(x, labels[symbol]) for symbol, x in computed.items()}
        self.chunks = ChunkedColumns(list(self.columns.values()), list(labels.values()))
        self.is_streamed = False

    def get_arrays(self) -> dict[Any, Array]:
        """Return the columns, or if `streamed`, zero-stride placeholders of the same shapes."""
        if not self.is_streamed:
            return self.columns
        return {symbol: np.broadcast_to(np.nan, x.shape) for symbol, x in self.columns.items()}

    def _count_copied_elements(self) -> int:
        """Return the number of elements that conversion to aligned float64 arrays would copy."""
        columns = self.columns.values()
        return sum(x.size for x in columns if is_dask(x) or x.dtype != FLOAT or not x.flags.aligned)

    def _infer_row_axis(self, model: KernelCache) -> bool:
        """Return True if rows are an extra axis, or False if they are the first declared axis.

        In the second case a Sum runs over them. Redundant trailing axes of `columns` are removed.
        """
        extra_ndim = {}
        for symbol, column in self.columns.items():
            axes = model.signature.inputs[symbol].axes
            if _has_redundant_axis(model, symbol, column):
                self.columns[symbol] = column = column[..., 0]
            extra_ndim[symbol] = column.ndim - len(axes)
            if extra_ndim[symbol] not in (0, 1):
                noun = "axes" if axes else "axis"
                raise InputError(
                    f"the data column {get_input_name(symbol)} has shape {column.shape}, but needs "
                    f"{len(axes) + 1} {noun}: one of rows, then its own shape"
                )
        if len(set(extra_ndim.values())) > 1:
            per_example = [symbol for symbol in extra_ndim if extra_ndim[symbol] == 1]
            all_rows = [symbol for symbol in extra_ndim if extra_ndim[symbol] == 0]
            raise InputError(
                f"the data gives {format_names(per_example)} for one example at a time, but "
                f"{format_names(all_rows)} for all rows at once; give values that are the same for "
                "every row with bind"
            )
        return 1 in extra_ndim.values()


def convert_column(value: Any, label: str) -> Any:
    """Return `value` as a Dask array or a numeric NumPy array, keeping its dtype and storage."""
    return value if is_dask(value) else as_numeric(value, label)


def create_chunked_columns(columns: list[Any], labels: list[str]) -> ChunkedColumns:
    if any(map(is_dask, columns)):
        return DaskChunkedColumns(columns, labels)
    return ChunkedColumns(columns, labels)


def _is_memory_mapped(array: Any) -> bool:
    while isinstance(array, np.ndarray | memoryview):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return isinstance(array, mmap.mmap)


def _has_redundant_axis(model: KernelCache, symbol: Any, column: Array) -> bool:
    """Return True if `column` has a trailing axis of length 1 that only marks a column vector."""
    axes = model.signature.inputs[symbol].axes
    if column.ndim < 2 or column.shape[-1] != 1 or len(axes) > 1:
        return False
    if not axes or column.ndim == 3:
        return column.ndim == 2 or isinstance(symbol, sp.MatrixSymbol)
    size = axes[0].size
    return get_integer_value(size) != 1 and size not in model.signature.point.get_index_sizes()


def _read_columns(compiled: Compiled, data: Any) -> dict[Any, Any]:
    """Return the columns of `data` by parameter symbol.

    A table's other columns are ignored. An unknown key of a mapping is probably a mistake, and
    raises.
    """
    model, parameters = compiled.kernel_cache, compiled.kernel_cache.signature.parameters
    expected = f"parameters of {model.name} ({format_names(parameters) or 'it has none'})"
    container = read_labelled(data, "data")
    if container is None:
        raise InputTypeError(f"data must be a dict or a DataFrame with columns for {expected}")
    # A bound scalar is a constant, so a table's column of that name is unrelated to it.
    constants = {symbol for symbol, value in compiled.values.items() if not value.ndim}
    accepted = None if container.is_mapping else tuple(x for x in parameters if x not in constants)
    columns, unmatched = read_parameters(model, container, "data", accepted)
    bound = [symbol for symbol in columns if symbol in compiled.values]
    if bound and not container.is_mapping:
        raise InputError(
            f"{get_input_name(bound[0])} is both a bound array and a column of data; drop the "
            "column to use the bound array, or pass data as a dict to replace it"
        )
    if missing := [symbol for symbol in compiled.parameters if symbol not in columns]:
        hint = describe_nearest_labels(get_input_name(missing[0]), unmatched, "columns")
        raise InputError(
            f"data has no column for the parameter {get_input_name(missing[0])}{hint}; give each "
            f"of the {expected} as a column or with bind"
        )
    if not columns:
        raise InputError(f"data has no column for any of the unbound {expected}")
    return columns
