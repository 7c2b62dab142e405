"""Validation of scalar and array arguments, and low-overhead array reductions."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from symjac.errors import InputError, InputTypeError
from symjac.runtime.array_conversion import as_real

type Array = NDArray[np.float64]
type Mask = NDArray[np.bool_]
type IndexArray = NDArray[np.intp]

EPSILON = float(np.finfo(np.float64).eps)


def validate_number(
    name: str,
    value: Any,
    *,
    above: float = -math.inf,
    at_least: float = -math.inf,
    below: float = math.inf,
) -> float:
    """Return `value` as a finite float within the given limits."""
    try:
        if isinstance(value, str | bytes | bool):
            raise TypeError
        number = float(value)
    except TypeError, ValueError:
        raise InputTypeError(f"{name} must be a real number, not {value!r}") from None
    if not (above < number < below and number >= at_least):
        limits = {"above": above, "at least": at_least, "below": below}
        conditions = [
            f"{relation} {limit:g}" for relation, limit in limits.items() if math.isfinite(limit)
        ]
        raise InputError(f"{name} must be {' and '.join(['finite', *conditions])}, not {number:g}")
    return number


def copy_as_float64(name: str, value: Any) -> Array:
    """Return a float64 copy of `value`."""
    return np.array(as_real(value, name))


def inf_norm(values: Array) -> float:
    """Return the infinity norm: NaN if `values` contains NaN, and 0 if it is empty."""
    magnitudes = np.abs(values)
    # On short arrays, `argmax` takes a fraction of the time of `max`. It also selects any NaN.
    return float(magnitudes.flat[magnitudes.argmax()]) if magnitudes.size else 0.0


def l2_norm(vector: Array) -> float:
    """Return the Euclidean norm, at a fraction of `numpy.linalg.norm`'s overhead."""
    return math.sqrt(vector.dot(vector))


def any_nonzero(values: Array | Mask) -> bool:
    """Return `values.any()`, at a fraction of its overhead."""
    return bool(np.count_nonzero(values))


def all_nonzero(values: Array | Mask) -> bool:
    """Return `values.all()`, at a fraction of its overhead."""
    return bool(np.count_nonzero(values) == values.size)
