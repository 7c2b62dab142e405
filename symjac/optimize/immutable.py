"""Keeps the arrays and containers of a result from changing after the run."""

import copy
from collections.abc import Callable
from types import MappingProxyType
from typing import Any

import numpy as np


def make_read_only[T](value: T) -> T:
    """Return a read-only view if `value` is a NumPy array, and `value` itself otherwise."""
    if not isinstance(value, np.ndarray):
        return value
    view = value.view()
    view.setflags(write=False)
    return view


def make_fields_read_only(instance: Any, *names: str) -> None:
    """Apply `make_read_only` to fields of a frozen dataclass, and to the values of dict fields."""
    fields = vars(instance)
    for name in names:
        if isinstance(value := fields[name], dict):
            fields[name] = {key: make_read_only(item) for key, item in value.items()}
        else:
            fields[name] = make_read_only(value)


def copy_state(state: Any) -> Any:
    """Return a deep copy of a rule's state. Unlike `copy.deepcopy`, accept a mapping proxy."""
    if isinstance(state, MappingProxyType):
        return MappingProxyType({key: copy_state(value) for key, value in state.items()})
    return copy.deepcopy(state)


class CopiedField[T]:
    """A required dataclass field that returns `copy_value(value)` on each read.

    It is for mutable types that have no read-only equivalent. SymPy's `evalf(subs=...)`, for
    example, accepts a `dict` but not a `frozendict`.
    """

    def __init__(self, copy_value: Callable[[T], T]) -> None:
        self._copy_value = copy_value

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:  # Tells `dataclass` that the field has no default.
            raise AttributeError(self._name)
        return self._copy_value(vars(instance)[self._name])

    def __set__(self, instance: Any, value: T) -> None:
        vars(instance)[self._name] = value
