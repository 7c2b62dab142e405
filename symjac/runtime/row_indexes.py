"""Checks that columns which are paired by position have their rows in the same order."""

from collections.abc import Mapping
from typing import Any

from symjac.containers.dask_frames import validate_shuffles
from symjac.containers.labelled import get_axis_indexes
from symjac.errors import InputError


def get_pandas_indexes(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the pandas index of the first axis of each value that has one, by name."""
    return {
        name: index
        for name, value in values.items()
        for index in get_axis_indexes(value)[:1]
        if not isinstance(index, range)
    }


def merge_indexes(values: Mapping[str, Any], known: Mapping[str, Any]) -> dict[str, Any]:
    """Validate and return the indexes of `values` and of the other `known` names."""
    indexes = {name: index for name, index in known.items() if name not in values}
    indexes |= get_pandas_indexes(values)
    validate_indexes(indexes)
    return indexes


def validate_indexes(indexes: Mapping[str, Any]) -> None:
    """Raise if an index differs from an earlier one of the same length."""
    first_names: dict[int, str] = {}
    for name, index in indexes.items():
        first_name = first_names.setdefault(len(index), name)
        if first_name is not name and not index.equals(indexes[first_name]):
            raise build_index_error(first_name, name)


def validate_entry_order(values: Mapping[str, Any], known: Mapping[str, Any]) -> dict[str, Any]:
    """Raise if the last axis of a value has the labels of another index, in another order.

    Each value is an entire array variable. Different labels may name features rather than rows, so
    they are accepted. Return `known` merged with the labels of `values`.
    """
    indexes = dict(known)
    for name, value in values.items():
        for index in get_axis_indexes(value)[-1:]:
            if isinstance(index, range):
                continue
            for other_name, other in indexes.items():
                if (
                    len(other) == len(index)
                    and not index.equals(other)
                    and set(index) == set(other)
                ):
                    raise build_index_error(other_name, name)
            indexes[name] = index
    return indexes


def validate_paired_shuffles(
    arrays: Mapping[str, Any], shuffles: Mapping[str, tuple[str, ...]]
) -> None:
    """Raise if an array that is named in `shuffles` is as long as one with another row order."""
    lengths = {name: array.shape[0] for name, array in arrays.items() if array.shape}
    for length in {lengths[name] for name in shuffles if name in lengths}:
        validate_shuffles({x: shuffles.get(x, ()) for x in lengths if lengths[x] == length})


def build_index_error(first_name: str, second_name: str) -> InputError:
    return InputError(
        f"{first_name} and {second_name} have different pandas indexes, so their rows may not "
        "match; align them, or pair them by position with .to_numpy() or .to_dask_array()"
    )
