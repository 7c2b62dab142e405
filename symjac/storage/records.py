"""Encodes an object as a flat list of plain records, for pickle and copy.

A record is (kind, detail, *indices), where each index is that of an earlier record. Nothing nests,
so depth costs no recursion and sharing costs no space. A kind's meaning never changes: a release
that needs another adds a kind and raises the format version.
"""

import inspect
import pickle
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import chain
from typing import Any

import sympy as sp
from sympy.core.function import UndefinedFunction
from sympy.core.singleton import Singleton

from symjac.errors import InputTypeError
from symjac.gc_pause import pause_gc
from symjac.storage.schemas import SCHEMAS, Opaque, find_kind

type Record = tuple[Any, ...]
#: The kind and the detail of a record, and the objects that it refers to.
type Decomposition = tuple[str, Any, Sequence[Any]]

_CONTAINERS = {cls.__name__: cls for cls in (tuple, list, set, frozenset)}


class UserCode:
    """A user's class or numeric body. A copy shares it; a pickle refers to it by name."""

    __module__ = "symjac.storage"

    def __init__(self, name: str, code: Any) -> None:
        self.name, self.code = name, code

    def __deepcopy__(self, memo: Any) -> UserCode:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            pickle.dumps(self.code)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise InputTypeError(
                f"the function {self.name} cannot be pickled ({error}); "
                "define it and its numeric body at the top level of a module"
            ) from error
        return UserCode, (self.name, self.code)


@pause_gc()
def encode_records(root: Any) -> list[Record]:
    """Return the records of `root`, which has a schema or inherits one. Its own record is last."""
    root_kind = next(filter(None, map(find_kind, type(root).__mro__)))
    records: list[Record] = []
    indices: dict[int, int] = {}
    # Keeps every part alive, since an id is only unique while its object lives.
    visited: dict[int, tuple[Any, Decomposition]] = {}
    stack = [root]
    while stack:
        value = stack[-1]
        if id(value) not in visited:
            kind = root_kind if value is root else find_kind(type(value))
            decomposition = _decompose_object(value, kind) if kind else _decompose_value(value)
            visited[id(value)] = value, decomposition
            stack += [part for part in decomposition[2] if id(part) not in indices]
            continue
        stack.pop()
        if id(value) not in indices:
            kind, detail, parts = visited[id(value)][1]
            indices[id(value)] = len(records)
            records.append((kind, detail, *[indices[id(part)] for part in parts]))
    return records


@pause_gc()
def decode_records(records: list[Record], builders: Mapping[str, Callable[..., Any]]) -> Any:
    """Build each record with `builders[kind](detail, *parts)`, and return the last object."""
    objects: list[Any] = []
    for kind, detail, *indices in records:
        objects.append(builders[kind](detail, *[objects[index] for index in indices]))
    return objects[-1]


def _decompose_object(instance: Any, kind: str) -> Decomposition:
    fields = SCHEMAS[kind].get_fields(instance)
    return "object", (kind, tuple(fields)), list(fields.values())


def _decompose_value(value: Any) -> Decomposition:
    if isinstance(value, Opaque):
        return "plain", value.value, ()
    if isinstance(value, sp.MatrixBase):
        return "matrix", (int(value.rows), int(value.cols)), [value.todok()]
    if isinstance(value, sp.Basic):
        return _decompose_expression(value)
    if isinstance(value, UndefinedFunction):
        options = {key: x for key, x in value._kwargs.items() if key != "_imp_"}
        body = UserCode(value.name, value._imp_) if hasattr(value, "_imp_") else None
        return "undefined", (value.name, options, body), ()
    if isinstance(value, type) and not value.__module__.startswith("sympy."):
        return "user", UserCode(value.__name__, value), ()
    if type(value) in _CONTAINERS.values():
        return "container", type(value).__name__, list(value)
    if isinstance(value, Mapping):
        return "dict", None, list(chain.from_iterable(value.items()))
    return "plain", value, ()


def _decompose_expression(expr: Any) -> Decomposition:
    cls = type(expr)
    if isinstance(cls, Singleton):
        return "singleton", cls.__name__, ()
    if isinstance(expr, sp.Rational):
        return "rational", (int(expr.p), int(expr.q)), ()
    if isinstance(expr, sp.Float):
        return "float", (tuple(map(int, expr._mpf_)), expr._prec), ()
    if isinstance(expr, sp.Symbol):
        arguments, assumptions = expr.__getnewargs_ex__()
        return "call", dict(assumptions), [cls, *arguments]
    if isinstance(expr, sp.IndexedBase):
        return (
            "array",
            expr.assumptions0,
            [expr.label, expr.shape, expr.offset, expr.strides],
        )
    if isinstance(expr, sp.Indexed | sp.NDimArray):
        return "call", {}, [cls, *expr.args]
    if isinstance(expr, sp.Poly) or not expr.args:
        return "plain", expr, ()
    state = {
        name: getattr(expr, name) for name in _get_slot_names(expr.__class__) if hasattr(expr, name)
    }
    state |= getattr(expr, "__dict__", {})
    return "expression", tuple(state), [cls, *state.values(), *expr._args]


@cache
def _get_slot_names(cls: type) -> tuple[str, ...]:
    names = {name for base in cls.__mro__ for name in vars(base).get("__slots__", ())}
    members = [name for name in names if inspect.ismemberdescriptor(getattr(cls, name, None))]
    return tuple(sorted(set(members).difference(sp.Basic.__slots__)))


def _build_expression(names: tuple[str, ...], cls: type, *parts: Any) -> Any:
    """Bypasses the class's constructor, which would evaluate, and walk its operands as trees."""
    expr = sp.Basic.__new__(cls, *parts[len(names) :])
    for name, value in zip(names, parts, strict=False):
        setattr(expr, name, value)
    hash(expr)  # now, while its operands' hashes are cached and no recursion is needed
    return expr


def _build_undefined_function(detail: tuple[str, dict[str, Any], UserCode | None]) -> Any:
    name, options, body = detail
    return UndefinedFunction(
        name, **options, **({"_imp_": staticmethod(body.code)} if body else {})
    )


def _build_matrix(shape: tuple[int, int], entries: dict[tuple[int, int], Any]) -> Any:
    return sp.ImmutableMatrix.from_dok(*shape, entries)


def _build_object(detail: tuple[str, tuple[str, ...]], *values: Any) -> Any:
    kind, names = detail
    return SCHEMAS[kind].build_instance(dict(zip(names, values, strict=True)))


BUILDERS: frozendict[str, Callable[..., Any]] = frozendict(
    {
        "plain": lambda value: value,
        "container": lambda name, *items: _CONTAINERS[name](items),
        "dict": lambda _, *items: dict(zip(items[::2], items[1::2], strict=True)),
        "call": lambda keywords, cls, *arguments: cls(*arguments, **keywords),
        "user": lambda user_code: user_code.code,
        "singleton": lambda name: getattr(sp.S, name),
        "rational": lambda ratio: sp.Rational(*ratio),
        "float": lambda detail: sp.Float._new(*detail, zero=False),
        "array": lambda assumptions, label, shape, offset, strides: sp.IndexedBase(
            label, shape, offset=offset, strides=strides, **assumptions
        ),
        "undefined": _build_undefined_function,
        "expression": _build_expression,
        "matrix": _build_matrix,
        "object": _build_object,
    }
)
