"""Converts the rule state in a result's checkpoint to and from its stored form.

The keys of a checkpoint, and of the states of built-in rules, are part of the stored format and
never change.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

_KIND_KEY = "symjac.kind"

#: Takes the type of a mapping and its converted entries, and returns the mapping's replacement.
type MappingConverter = Callable[[type, dict[Any, Any]], Any]


def encode_checkpoint(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    return convert_rule_state(checkpoint, _encode_mapping)


def decode_checkpoint(stored: Mapping[str, Any]) -> dict[str, Any]:
    return convert_rule_state(stored, _decode_mapping)


def convert_rule_state(checkpoint: Mapping[str, Any], convert: MappingConverter) -> dict[str, Any]:
    """Return `checkpoint` with `convert` applied bottom-up to each mapping in its rule state."""

    def convert_nested(state: Any) -> Any:
        if type(state) in (tuple, list):
            return type(state)(map(convert_nested, state))
        if type(state) not in (dict, frozendict, MappingProxyType):
            return state
        return convert(type(state), {key: convert_nested(value) for key, value in state.items()})

    iteration_state = checkpoint["iteration_state"]
    rule_state = convert_nested(iteration_state["rule_state"])
    return {**checkpoint, "iteration_state": {**iteration_state, "rule_state": rule_state}}


def _encode_mapping(cls: type, entries: dict[Any, Any]) -> Any:
    if cls is MappingProxyType:  # Pickle does not support this type.
        return {_KIND_KEY: "mapping_proxy", "entries": entries}
    return cls(entries)


def _decode_mapping(cls: type, fields: dict[Any, Any]) -> Any:
    if _KIND_KEY not in fields:
        return cls(fields)
    kind, entries = fields.pop(_KIND_KEY), fields.pop("entries")
    # A record of any other kind has further entries beside those in "entries".
    return MappingProxyType(entries) if kind == "mapping_proxy" else cls(entries | fields)
