"""Validation of integer arguments, shared by all packages."""

import operator
from typing import Any

import numpy as np

from symjac.errors import InputError, InputTypeError


def validate_count(name: str, value: Any, minimum: int) -> int:
    """Return the argument `value` as an int of at least `minimum`; errors call it `name`.

    Accept an integer-valued float such as 1e4. Reject a bool.
    """
    if isinstance(value, float | np.floating) and float(value).is_integer():
        value = int(value)
    try:
        if isinstance(value, bool):
            raise TypeError
        count = operator.index(value)
    except TypeError:
        raise InputTypeError(f"{name} must be a whole number (an integer), not {value!r}") from None
    if count < minimum:
        raise InputError(f"{name} must be at least {minimum}, not {count}")
    return count
