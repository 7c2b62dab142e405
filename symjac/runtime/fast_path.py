"""Generates fast paths, which repeat a validated call on new values of the same shapes."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from symjac.containers.plain import NUMBER_TYPES, SEQUENCE_TYPES, is_plain_sequence
from symjac.runtime.array_conversion import FLOAT

# A loop over the values would cost more than a small kernel does, so the guards are unrolled.
_SCALAR_GUARD = """
        if type({v}) is not float and ({v} := coerce({v}, ())) is None:
            return None"""
_ARRAY_GUARD = """
        if type({v}) is not ndarray or {v}.dtype is not FLOAT or {v}.shape != {v}_shape:
            if ({v} := coerce({v}, {v}_shape)) is None:
                return None"""
_ASSIGN = """
        {v} = {source}"""
_RESHAPE = """
        {v} = {source}.reshape({v}_target)"""
_TO_SCALAR = """
        {v} = {source}.item()"""
_TO_ARRAY = """
        {v} = np.array({source}, ndmin=len({v}_target))"""
_UNPACK_POINT = """
        if type(point) is not dict or len(point) != {n}:
            return None
        try:{reads}
        except KeyError:
            return None"""
_FACTORY_TEMPLATE = """
def build_factory(run, {constants}):
    def bind({bound}):{conversions}
        def fast_path({parameters}):{checks}
            return run({arguments})
        return fast_path, ({trailing})
    return bind"""


class FastPathFactory(NamedTuple):
    """Builds the fast path for one call signature, under any binding of the same shapes."""

    # Maps the bound values to the fast path and the trailing arguments of `entry`, if any.
    bind: Callable[..., tuple[Callable[..., Any], tuple[Any, ...]]]
    # The kernel's own `entry`, if the call's values need no conversion.
    entry: Callable[..., Callable[..., Any]] | None


def get_call_signature(values: Sequence[Any]) -> Hashable:
    """Return the point's keys and the shapes of `values`, or None if no fast path reads them."""
    keys: tuple[Any, ...] = ()
    if type(point := values[0]) is dict:
        keys, values = tuple(point), (*point.values(), *values[1:])
    if not all(map(_is_plain, values)):
        return None
    try:
        return keys, *[x.shape if type(x) is np.ndarray else np.shape(x) for x in values]
    except ValueError:  # the slow path will name the ragged argument
        return None


def generate_factory(
    run: Callable[..., Any],
    arguments: list[Any],
    passed: Mapping[int, Any],
    keys: Sequence[Any],
    bound: Mapping[int, Any],
    entry: Callable[..., Any] | None,
) -> FastPathFactory:
    """Return the factory of fast paths for `run(*arguments)`.

    `passed` and `bound` map indices of `arguments` to the values that the caller and `bind`
    supplied. With `keys`, the fast path's first argument is a dict with one variable for each key.
    The fast path returns None for values that need full validation.
    """
    supplied = {**bound, **passed}
    constants = {f"a{k}": argument for k, argument in enumerate(arguments) if k not in supplied}
    constants |= {f"key{k}": key for k, key in enumerate(keys)}
    conversions = checks = ""
    for slot, value in supplied.items():
        name, shape, target = f"a{slot}", np.shape(value), np.shape(arguments[slot])
        constants |= {f"{name}_shape": shape, f"{name}_target": target}
        if not target:
            template = _TO_SCALAR
        elif shape:
            template = _RESHAPE
        else:
            template = _TO_ARRAY
        if slot in passed:
            checks += (_ARRAY_GUARD if shape else _SCALAR_GUARD).format(v=name)
            if shape != target:
                checks += template.format(v=name, source=name)
                entry = None
        elif not shape or (target and _squeeze_shape(shape) == _squeeze_shape(target)):
            if shape and shape == target:
                template = _ASSIGN
            conversions += template.format(v=name, source=f"b{slot}")
        else:  # this may copy, and in-place changes to a bound array must stay visible
            checks += template.format(v=name, source=f"b{slot}")
            entry = None
    parameters = [f"a{k}" for k in passed]
    if keys:
        reads = "".join(f"\n            a{k} = point[key{k}]" for k in range(len(keys)))
        parameters[: len(keys)] = ["point"]
        checks = _UNPACK_POINT.format(n=len(keys), reads=reads) + checks
    names = [f"a{k}" for k in range(len(arguments))]
    source = _FACTORY_TEMPLATE.format(
        constants=", ".join(constants),
        bound=", ".join(f"b{k}" for k in bound),
        conversions=conversions,
        parameters=", ".join(parameters),
        checks=checks.replace("\n", "\n    "),
        arguments=", ".join(names),
        trailing="".join(f"{name}, " for name in names[len(passed) :]) if entry else "",
    )
    return FastPathFactory(_compile_source(source)(run, *constants.values()), entry)


def _squeeze_shape(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


@lru_cache(maxsize=256)
def _compile_source(source: str) -> Any:
    scope: dict[str, Any] = {
        "ndarray": np.ndarray,
        "np": np,
        "FLOAT": FLOAT,
        "coerce": _coerce_argument,
    }
    exec(source, scope)
    return scope["build_factory"]


def _coerce_argument(value: Any, shape: tuple[int, ...]) -> Any:
    """Return `value` as a kernel argument if it is plain and has `shape`, else None."""
    value_type = type(value)
    try:
        if value_type is list or value_type is tuple:
            if shape == (len(value),):
                # A masked item, a null or a row changes the type of the sum, or raises. Summing
                # floats is several times faster than testing their types.
                is_float = value and type(value[0]) is float and type(sum(value)) is float
                is_plain = is_float or NUMBER_TYPES.issuperset(map(type, value))
                return np.fromiter(value, FLOAT, shape[0]) if is_plain else None
            array = _convert_rows(value) if len(shape) > 1 else None
        elif value_type is np.ndarray:
            array = value
        else:
            return float(value) if value_type in NUMBER_TYPES and not shape else None
    except ValueError, TypeError, OverflowError:  # the slow path will name the argument
        return None
    if array is None or array.shape != shape or array.dtype.kind not in "biuf":
        return None
    return (array if array.dtype is FLOAT else array.astype(FLOAT)) if shape else float(array)


def _convert_rows(rows: Any) -> Any:
    """Return a list or tuple of plain rows as an array, or None if they are not plain."""
    row_types = set(map(type, rows))
    if row_types <= SEQUENCE_TYPES and len(set(map(len, rows))) == 1:
        items = list(chain.from_iterable(rows))
        if NUMBER_TYPES.issuperset(map(type, items)):
            return np.fromiter(items, FLOAT, len(items)).reshape(len(rows), len(rows[0]))
    return np.asarray(rows) if row_types == {np.ndarray} or is_plain_sequence(rows) else None


def _is_plain(value: Any) -> bool:
    """Return True if `value` holds only numbers: no labels, masks or nulls."""
    if type(value) is np.ndarray:
        return value.dtype.kind in "biuf"
    return (
        is_plain_sequence(value) if type(value) in SEQUENCE_TYPES else type(value) in NUMBER_TYPES
    )
