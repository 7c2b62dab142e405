"""Every stored format. Pickles name this module's attributes, so none may be renamed or removed.

A pickle of format 2 is a call of `restore_object` on the flat records of `records.py`, whose kinds
and field names are those of `schemas.py`. A step rule is the exception: users subclass rules, so it
is stored as its class and its public attributes. `format_1.py` reads the earlier format.
"""

from typing import Any

from symjac.errors import InputError
from symjac.storage import format_1
from symjac.storage.records import BUILDERS, Record, UserCode, decode_records, encode_records

__all__ = [
    "VERSION",
    "UserCode",
    "get_rule_state",
    "reduce_object",
    "restore_function",
    "restore_object",
    "set_rule_state",
]

VERSION = 2
_VERSION_KEY = "symjac_format"


def reduce_object(value: Any) -> tuple[Any, ...]:
    """Return the `__reduce__` tuple of an object that has a schema."""
    return restore_object, (VERSION, encode_records(value))


def restore_object(version: int, records: list[Record]) -> Any:
    """Build the object that `reduce_object` stored."""
    _validate_version(version)
    return decode_records(records, BUILDERS)


def restore_function(description: tuple[int, list[Record]]) -> Any:
    """Build a `Function` from the `(version, records)` of format 1."""
    version, records = description
    _validate_version(version)
    return decode_records(records, BUILDERS | format_1.BUILDERS)


def get_rule_state(rule: Any) -> tuple[dict[str, Any], dict[str, Any]] | dict[str, Any]:
    """Return the default pickle state of a step rule, with the format version added."""
    attributes, slots = _split_state(object.__getstate__(rule))
    attributes = {**attributes, _VERSION_KEY: VERSION}
    return (attributes, slots) if slots else attributes


def set_rule_state(rule: Any, state: Any) -> None:
    """Restore an uninitialised step rule from a state of any format."""
    attributes, slots = _split_state(state)
    version = attributes.pop(_VERSION_KEY, 1)
    _validate_version(version)
    vars(rule).update(format_1.migrate_rule(rule, attributes) if version == 1 else attributes)
    for name, value in slots.items():
        setattr(rule, name, value)


def _split_state(state: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the instance attributes and the slots; a subclass with slots has both."""
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    return dict(attributes or {}), slots


def _validate_version(version: int) -> None:
    if version > VERSION:
        raise InputError(
            f"this object was stored in format {version}, but this release of symjac reads "
            f"formats up to {VERSION}; upgrade symjac to open it"
        )
