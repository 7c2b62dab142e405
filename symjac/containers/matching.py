"""Matches the labels of a container to symbols, and names the labels that do not match."""

import functools
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple
lazy import difflib

import sympy as sp

from symjac.containers.dask_frames import compute_columns
from symjac.containers.labelled import (
    LabelledContainer,
    get_axis_indexes,
    get_text_labels,
    is_instance,
    read_labelled,
)
from symjac.errors import InputError
from symjac.frontend.convert_indexed import ARRAY_TYPES
from symjac.frontend.signature import format_names, get_input_name

_ENTRY_PATTERN = re.compile(r"(.+)\[(\d+(?:, *\d+)*)\]")
# As in W[0] or w_1, which resemble the array w.
_INDEX_SUFFIX_PATTERN = re.compile(r"[\W\d_]+$")


class LabelTarget(NamedTuple):
    """What a label names: a symbol, or the entry of an array symbol at the index `entry`."""

    symbol: Any
    entry: tuple[int, ...] = ()

    def __str__(self) -> str:
        return get_input_name(self.symbol) + (str(list(self.entry)) if self.entry else "")


class ArrayEntries(NamedTuple):
    """An array variable that has one label for each entry. `values` is in C order."""

    shape: tuple[int, ...]
    values: list[Any]


class LabelMatcher:
    """Resolves a label: a symbol, its name, `u` for u(t), or with `accepts_entries`, `w[0]`."""

    def __init__(self, symbols: Iterable[Any], accepts_entries: bool = False) -> None:
        self.symbols, self._accepts_entries = dict.fromkeys(symbols), accepts_entries
        self._by_name: dict[str, list[Any]] = {}
        aliases: dict[str, list[Any]] = {}
        for symbol in self.symbols:
            self._by_name.setdefault(get_input_name(symbol).strip(), []).append(symbol)
            if isinstance(symbol, sp.Function):
                aliases.setdefault(symbol.func.__name__, []).append(symbol)
        self._by_name = aliases | self._by_name

    def resolve_label(self, label: Any) -> LabelTarget | None:
        if isinstance(label, sp.Basic) and label in self.symbols:
            return LabelTarget(label)
        if isinstance(label, str) and (symbol := self._find_symbol(label.strip())) is not None:
            return LabelTarget(symbol)
        is_text = self._accepts_entries and isinstance(label, str | sp.Basic)
        if is_text and (match := _ENTRY_PATTERN.fullmatch(str(label).strip())):
            symbol = self._find_symbol(match[1])
            if isinstance(symbol, ARRAY_TYPES):
                entry = tuple(map(int, match[2].split(",")))
                is_column = isinstance(symbol, sp.MatrixSymbol) and symbol.cols == 1
                return LabelTarget(symbol, entry[:1] if is_column and entry[1:] == (0,) else entry)
        return None

    def _find_symbol(self, name: str) -> Any:
        first, *others = self._by_name.get(name) or [None]
        if others:
            raise InputError(f"several symbols are named {name}; give them by symbol")
        return first

    def match_labels(
        self, labels: Sequence[Any], name: str
    ) -> tuple[dict[LabelTarget, int], list[Any]]:
        """Return the position of each target in `labels`, and the labels that name nothing."""
        positions: dict[LabelTarget, int] = {}
        unmatched = []
        for position, label in enumerate(labels):
            if (target := self.resolve_label(label)) is None:
                unmatched.append(label)
            elif positions.setdefault(target, position) != position:
                raise InputError(
                    f"{name} gives {target} twice, in two columns or keys: "
                    f"{labels[positions[target]]!r} and {label!r}"
                )
        return positions, unmatched

    def is_related(self, labels: Sequence[Any]) -> bool:
        """Return True if some label names a symbol or nearly does."""
        compared = get_text_labels(labels)
        if not compared:
            return False
        if len(self.symbols) == 1 < len(labels) and is_instance(labels, "pandas", "Index"):
            # Several rows cannot each be the only variable, so "TX" is no misspelling of x.
            names = {name.casefold() for name in self._by_name}
            compared = [
                label
                for label in compared
                if _INDEX_SUFFIX_PATTERN.search(text := get_input_name(label).strip())
                or text.casefold() in names
            ]
        stems = {_INDEX_SUFFIX_PATTERN.sub("", get_input_name(label)) for label in compared}
        return any(map(self.resolve_label, compared)) or any(
            find_nearest_labels(name, stems.union(compared)) for name in self._by_name
        )


@functools.lru_cache(maxsize=32)
def get_matcher(symbols: tuple[Any, ...], accepts_entries: bool = False) -> LabelMatcher:
    return LabelMatcher(symbols, accepts_entries)


def find_nearest_labels(name: str, labels: Iterable[Any], cutoff: float = 0.6) -> list[Any]:
    """Return up to three labels that resemble `name`, ignoring case, the nearest first."""
    by_text = {get_input_name(label).strip().casefold(): label for label in labels}
    return [by_text[x] for x in difflib.get_close_matches(name.casefold(), by_text, cutoff=cutoff)]


def describe_nearest_labels(name: str, labels: Sequence[Any], noun: str) -> str:
    """Return the end of an error message about a missing label, or "" if there are no `labels`."""
    nearest = find_nearest_labels(name, labels) or find_nearest_labels(name, labels, cutoff=0)
    if any(isinstance(label, sp.Basic) and get_input_name(label) == name for label in nearest):
        return f"; its symbol {name} has other assumptions, type or shape"
    return f"; nearest {noun}: {', '.join(map(repr, nearest))}" if nearest else ""


def read_variable_labels(
    value: Any, variables: Sequence[Any], name: str
) -> LabelledContainer | None:
    """Return the container to read by label, or None if `value` is an array of the variables.

    Labels are positions if they are the default ones. They belong to the value of a function's
    only variable if they resemble nothing in it, as dates or the names of features do.
    """
    container = read_labelled(value, name)
    if container is None or container.is_mapping:
        return container
    matcher, text_labels = get_matcher(tuple(variables), True), get_text_labels(container.labels)
    indexes = get_axis_indexes(value)
    if container.has_default_labels():
        is_positional = not any(map(matcher.resolve_label, text_labels))
    else:
        # For a scalar variable, they can only be the labels of a batch.
        is_batch = hasattr(value, "iloc") or bool(indexes) or not text_labels
        may_label_value = isinstance(variables[0], ARRAY_TYPES) or is_batch
        is_positional = (
            len(variables) == 1 and may_label_value and not matcher.is_related(container.labels)
        )
    if not is_positional:
        return container
    if any(map(matcher.is_related, indexes[:-1])):
        raise InputError(
            f"{name} has the variables ({format_names(variables)}) in its index, but its columns "
            "must be the variables; pass its transpose, or one of its columns"
        )
    return None


def read_variables(
    value: Any, variables: Sequence[Any], name: str
) -> tuple[list[Any], list[Any]] | None:
    """Return the label and the value of each variable, or None if `value` is read by position.

    A variable that is given entry by entry has the label None, and `ArrayEntries` as its value.
    """
    container = read_variable_labels(value, variables, name)
    if container is None:
        return None
    positions, unmatched = get_matcher(tuple(variables), True).match_labels(container.labels, name)
    entries: dict[Any, list[tuple[int, ...]]] = {}
    for target in positions:
        entries.setdefault(target.symbol, []).append(target.entry)
    missing = [variable for variable in variables if variable not in entries]
    # A Series may also be a batch of the only variable, with that name among its row labels.
    may_be_batch = len(variables) == 1 and len(get_axis_indexes(value)) == 1
    if unmatched and (container.is_mapping or may_be_batch):
        label = get_input_name(unmatched[0])
        has_same_name = label in map(get_input_name, variables)
        hint = "; the two symbols differ in assumptions, type or shape" if has_same_name else ""
        raise InputError(
            f"{name} gives {label}, which is not one of the variables "
            f"({format_names(variables)}){hint}"
        )
    if missing:
        hint = describe_nearest_labels(get_input_name(missing[0]), unmatched, "labels")
        remedy = "; rename them, or pass an array to read by position" if unmatched else ""
        raise InputError(
            f"{name} has no value for the variable {get_input_name(missing[0])}{hint}{remedy}"
        )
    raw_values = container.read_values(list(positions.values()))
    by_target = compute_columns(dict(zip(positions, raw_values, strict=True)), str)
    labels, values = [], []
    for variable in variables:
        if entries[variable] == [()]:
            labels.append(container.labels[positions[LabelTarget(variable)]])
            values.append(by_target[LabelTarget(variable)])
        else:
            labels.append(None)
            values.append(_collect_entries(variable, entries[variable], by_target, name))
    return labels, values


def _collect_entries(
    variable: Any, entries: list[tuple[int, ...]], by_target: Mapping[LabelTarget, Any], name: str
) -> ArrayEntries:
    if len(set(map(len, entries))) > 1:
        raise InputError(
            f"{name} must give {get_input_name(variable)} under one label, or under one for each "
            "entry"
        )
    shape = tuple(max(axis) + 1 for axis in zip(*entries, strict=True))
    values = []
    for entry in itertools.product(*map(range, shape)):
        if (target := LabelTarget(variable, entry)) not in by_target:
            raise InputError(f"{name} has no value for the entry {target}")
        values.append(by_target[target])
    return ArrayEntries(shape, values)
