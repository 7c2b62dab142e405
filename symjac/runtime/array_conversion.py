"""Converts numeric containers to float64 arrays, and raises for values that are not real."""

import math
from collections import deque
from typing import Any

import numpy as np
import sympy as sp
from numpy.typing import NDArray

from symjac.containers.dask_frames import compute_together, is_dask
from symjac.containers.labelled import convert_to_python, is_instance, is_null, read_table
from symjac.containers.plain import NUMBER_TYPES, is_plain_sequence
from symjac.errors import InputError, InputTypeError

type Array = NDArray[np.float64]
FLOAT = np.dtype(np.float64)


def as_real(value: Any, name: str) -> Array:
    """Return `value` as an aligned float64 array, copying only if it is not one already."""
    if type(value) is not np.ndarray or value.dtype is not FLOAT:
        value = as_numeric(value, name)
        if value.dtype is not FLOAT and value.dtype == FLOAT:
            value = value.view(FLOAT)  # an unpickled array has an equal dtype object of its own
    array: Array = value if value.dtype is FLOAT and value.flags.aligned else value.astype(FLOAT)
    return array


def as_numeric(value: Any, name: str) -> NDArray[Any]:
    """Return `value` as an array of booleans, integers or floats, keeping its dtype."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value
    value = _unwrap_container(value, name, ())
    try:
        array = np.asarray(value)
    except ValueError:
        raise InputError(f"{name} is ragged: its rows differ in length") from None
    if array.dtype.kind in "biuf":
        return array
    if array.dtype.kind in "mM":
        raise InputTypeError(f"{name} holds dates or durations; convert them to numbers in a unit")
    if array.dtype.kind in "US":  # one string makes NumPy convert every item to a string
        array = np.asarray(value, object)
    numbers = np.empty(array.shape)
    for index, item in np.ndenumerate(array):
        numbers[index] = _convert_number(item, name, index)
    return numbers


def _unwrap_container(value: Any, name: str, index: tuple[int, ...]) -> Any:
    """Return what `numpy.asarray` reads correctly; it drops masks and turns nulls into numbers.

    `index` is the position of `value` in the argument.
    """
    if type(value) in NUMBER_TYPES:
        return value
    if isinstance(value, list | tuple | deque):
        if is_plain_sequence(value):
            return value
        return [_unwrap_container(item, name, (*index, k)) for k, item in enumerate(value)]
    if isinstance(value, np.ndarray | np.void):
        if fields := value.dtype.names:
            return _stack_columns([value[field] for field in fields], name, index)
        if isinstance(value, np.ma.MaskedArray):
            _validate_mask(np.ma.getmask(value), "masked", name, index)
            return value.data
        return value
    if isinstance(value, sp.MatrixBase):
        return list(value) if value.cols == 1 else value.tolist()
    if isinstance(value, sp.NDimArray):
        return value.tolist()
    if is_instance(value, "pandas", "Series", "Index") or is_instance(
        value, "pandas.api.extensions", "ExtensionArray"
    ):
        return _unwrap_pandas(value, name, index)
    if is_dask(value):
        return _unwrap_container(compute_together({name: value})[name], name, index)
    if is_instance(value, "pandas", "DataFrame") and all(
        isinstance(dtype, np.dtype) for dtype in value.dtypes
    ):
        return value
    if (table := read_table(value)) is not None and table.labels:
        return _stack_columns(table.read_all(), name, index)
    if is_instance(value, "polars", "Series"):
        _validate_mask(value.is_null().to_numpy(), "missing", name, index)
        return value.to_list() if value.dtype.is_nested() else value
    if is_instance(value, "pyarrow", "Array", "ChunkedArray"):
        _validate_mask(np.asarray(value.is_null()), "missing", name, index)
        is_nested = value.type.num_fields or hasattr(value.type, "storage_type")
        return value.to_pylist() if is_nested else value
    if is_instance(value, "pyarrow", "Scalar"):
        return convert_to_python(value)
    if hasattr(value, "toarray"):
        raise InputTypeError(f"{name} is a sparse matrix; pass {name}.toarray()")
    return value


def _unwrap_pandas(value: Any, name: str, index: tuple[int, ...]) -> Any:
    dtype = value.dtype
    if isinstance(dtype, np.dtype):
        return value.to_numpy()  # several times faster than `numpy.asarray`
    _validate_mask(np.asarray(value.isna()), "missing", name, index)
    # A nullable type would otherwise go through Python objects.
    return value.to_numpy(float) if dtype.kind in "biuf" else value


def _stack_columns(columns: list[Any], name: str, index: tuple[int, ...]) -> Any:
    arrays = [np.asarray(_unwrap_container(column, name, index)) for column in columns]
    if len({array.shape for array in arrays}) > 1:
        raise InputError(f"{name} is ragged: its columns differ in shape")
    return np.stack([as_numeric(array, name) for array in arrays], axis=-1)


def _validate_mask(mask: Any, adjective: str, name: str, index: tuple[int, ...]) -> None:
    if mask.any():
        first_index = (*index, *np.argwhere(mask)[0].tolist())
        raise InputError(
            f"{name} has a {adjective} value{_format_row(first_index)}; drop or fill it"
        )


def _convert_number(item: Any, name: str, index: tuple[int, ...]) -> float:
    location = _format_row(index)
    if is_null(item) or (isinstance(item, np.ma.MaskedArray) and np.ma.is_masked(item)):
        raise InputError(f"{name} has a missing value{location}; drop or fill it")
    if isinstance(item, str | bytes):
        raise InputTypeError(f"{name} has the text {item[:40]!r}{location}, not a number")
    if isinstance(item, complex | np.complexfloating):
        if item.imag:
            raise InputError(f"{name} has the complex value {item}{location}; it must be real")
        item = item.real
    try:
        return float(item)
    except OverflowError:
        return math.inf if item > 0 else -math.inf
    except TypeError, ValueError:
        kind = "an expression" if isinstance(item, sp.Basic) else f"a {type(item).__name__}"
        raise InputTypeError(f"{name} has {kind}{location}, not a real number") from None


def _format_row(index: tuple[int, ...]) -> str:
    return f" in row {index[0]}" if index else ""


def raise_if_nan(array: NDArray[Any], name: str, first_row: int = 0) -> None:
    """Raise if `array` holds NaN, which marks a missing value in files and in pandas.

    `first_row` is the offset of `array` in the column `name`.
    """
    if array.dtype.kind == "f" and array.size and np.isnan(array.min()):
        row = next(k for k, part in enumerate(array) if np.isnan(part).any())
        raise InputError(
            f"{name} has a missing value (NaN) in row {first_row + row}; drop or fill it"
        )
