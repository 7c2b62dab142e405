"""A bounded cache keyed by SymPy expressions, so that equal constraints compile once."""

import weakref
from collections import OrderedDict
from threading import Lock
from typing import Any

import sympy as sp

_CAPACITY = 256
_CACHES: weakref.WeakKeyDictionary[Any, ExpressionCache[Any]] = weakref.WeakKeyDictionary()


class ExpressionKey:
    """Nested tuples of SymPy objects, compared in time linear in their distinct subexpressions."""

    def __init__(self, *parts: Any) -> None:
        self.parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: Any) -> bool:
        stack: list[tuple[Any, Any]] = [(self.parts, other.parts)]
        compared: set[tuple[int, int]] = set()
        while stack:
            first, second = stack.pop()
            if type(first) is tuple is type(second):
                if len(first) != len(second):
                    return False
                stack += [
                    pair for pair in zip(first, second, strict=True) if pair[0] is not pair[1]
                ]
            elif type(first) != type(second):  # noqa: E721  (undefined functions are equal by name)
                return False
            elif not isinstance(first, sp.Basic) or not first.args:
                if first != second:
                    return False
            elif (id(first), id(second)) not in compared:
                compared.add((id(first), id(second)))
                stack.append((first._hashable_content(), second._hashable_content()))
        return True


class ExpressionCache[T]:
    """The most recently used values, by `ExpressionKey`. It holds formulas and no data."""

    def __init__(self) -> None:
        self._entries: OrderedDict[ExpressionKey, tuple[ExpressionKey, T]] = OrderedDict()
        self._lock = Lock()

    def get(self, key: ExpressionKey) -> T | None:
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(entry[0])  # The stored key needs no second comparison.
            return entry[1]

    def add(self, key: ExpressionKey, value: T) -> T:
        with self._lock:
            self._entries[key] = key, value
            if len(self._entries) > _CAPACITY:
                self._entries.popitem(last=False)
        return value


def get_expression_cache(owner: Any) -> ExpressionCache[Any]:
    """Return the cache that lives as long as `owner`."""
    return _CACHES.get(owner) or _CACHES.setdefault(owner, ExpressionCache())
