"""Connects pickle to `symjac.storage`, which loads only when an object is stored or restored."""

import copyreg
import importlib
import inspect
from importlib.machinery import ModuleSpec
from typing import Any


def register_reducer[T: type](cls: T) -> T:
    """Pickle and copy instances of exactly `cls` through its schema in `symjac.storage`."""
    copyreg.pickle(cls, reduce_by_schema)
    return cls


def set_public_module[T](value: T) -> T:
    """Make pickle refer to an exported function, or a class and its methods, through `symjac`."""
    members = vars(value).values() if isinstance(value, type) else ()
    methods = [x for x in members if inspect.isfunction(x) and x.__module__ == value.__module__]
    for member in (value, *methods):
        member.__module__ = "symjac"
    return value


def reduce_by_schema(value: Any) -> tuple[Any, ...]:
    """Return the `__reduce__` tuple that `symjac.storage` defines for `value`."""
    # Imported by name: every package imports this module, and `storage` depends on all of them.
    reduction: tuple[Any, ...] = importlib.import_module("symjac.storage").reduce_object(value)
    return reduction


class StoredModuleFinder:
    """The last import finder. It supplies the modules that only format-1 pickles still name.

    Pickle imports such a module before any other code of symjac runs, so this is the only hook.
    """

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not name.startswith("symjac."):
            return None
        format_1 = importlib.import_module("symjac.storage.format_1")
        spec: ModuleSpec | None = format_1.find_moved_module(name)
        return spec
