"""The errors symjac raises. Each is a `SymjacError` and the matching built-in exception."""

import importlib
from types import ModuleType
from typing import Any

from symjac.pickling import reduce_by_schema


class SymjacError(Exception):
    """Base of every error that symjac raises deliberately."""

    def __reduce__(self) -> str | tuple[Any, ...]:
        # Not `register_reducer`: importing Dask replaces every exception's `copyreg` entry.
        is_builtin = type(self).__module__.partition(".")[0] == "symjac"
        return reduce_by_schema(self) if is_builtin else super().__reduce__()


class InputError(SymjacError, ValueError):
    """An argument has the right type but a wrong value or shape."""


class InputTypeError(SymjacError, TypeError):
    """An argument has the wrong type."""


class ReadOnlyError(SymjacError, AttributeError):
    """An attribute cannot be assigned, because the new value would have no effect."""


class OutOfRangeError(SymjacError, IndexError, ValueError):
    """An index falls outside its array."""


class UnsupportedError(SymjacError, NotImplementedError, ValueError):
    """An expression has no real value, derivative or numeric form that symjac can give."""


class TooLargeError(SymjacError, MemoryError, ValueError):
    """A graph or a result exceeds a documented size limit."""


class MissingExtraError(SymjacError, ImportError):
    """A feature needs an optional dependency that is not installed."""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import the optional `module`, or raise `MissingExtraError` that names its `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs {module.partition('.')[0]}; install symjac's '{extra}' extra"
        ) from error
