"""Box constraints: lower and upper bounds on the variables."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from symjac.containers.labelled import (
    LabelledContainer,
    convert_to_python,
    get_axis_indexes,
    is_instance,
    read_labelled,
    read_table,
)
from symjac.containers.matching import LabelMatcher, describe_nearest_labels
from symjac.errors import InputError, InputTypeError
from symjac.frontend.convert_indexed import ARRAY_TYPES
from symjac.frontend.signature import format_names, get_input_name
from symjac.optimize.problem import Problem
from symjac.optimize.result import flatten_symbols
from symjac.optimize.validation import Array, Mask, copy_as_float64
from symjac.runtime.row_indexes import validate_entry_order

_SCIPY_REMEDY = "pass scipy.optimize.Bounds(lowers, uppers)"
# The index in a (lower, upper) pair for each accepted label.
_SIDE_INDICES = frozendict(
    dict.fromkeys(("lower", "lb", "low", "lo", "min"), 0)
    | dict.fromkeys(("upper", "ub", "high", "hi", "max"), 1)
)


@dataclass(frozen=True)
class Box:
    """Bounds on each component of the flat point; a missing bound is infinite."""

    lower: Array
    upper: Array

    def project(self, x: Array) -> Array:
        return np.minimum(np.maximum(x, self.lower), self.upper)

    def is_at_bound(self, x: Array) -> Mask:
        return (x <= self.lower) | (x >= self.upper)

    def get_free_mask(self, x: Array, gradient: Array) -> Mask:
        """Return a mask of the components outside the active set.

        A bound is active if `x` is at it and `-gradient` points outwards, or if it fixes `x`.
        """
        at_lower, at_upper = x <= self.lower, x >= self.upper
        return ~((at_lower & (gradient > 0)) | (at_upper & (gradient < 0)) | (at_lower & at_upper))


def parse_bounds(bounds: Any, problem: Problem) -> Box | None:
    """Read `(lower, upper)` pairs given in order, by variable, or once for all variables."""
    if bounds is None:
        return None
    reader = _BoundsReader(problem)
    reader.read_bounds(bounds)
    box = Box(*reader.limits)
    infeasible = np.flatnonzero(
        ~(box.lower <= box.upper) | (box.lower == np.inf) | (box.upper == -np.inf)
    )
    if infeasible.size:
        index = infeasible[0]
        raise InputError(
            f"the bounds of {flatten_symbols(problem.split_by_variable(problem.x0))[index]} are "
            f"({box.lower[index]:g}, {box.upper[index]:g}), which no number satisfies; "
            "write (lower, upper), with None for an open side"
        )
    return box


class _BoundsReader:
    """Fills `limits`, which holds the lower and the upper limit of each component."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.size = problem, problem.x0.size
        self.variables = list(problem.slices)
        self.matcher = LabelMatcher(self.variables, accepts_entries=True)
        self.limits = np.full(self.size, -np.inf), np.full(self.size, np.inf)
        # One array variable may have labels of its own, such as the names of features.
        self.is_one_array = len(self.variables) == 1 and isinstance(self.variables[0], ARRAY_TYPES)

    def read_bounds(self, bounds: Any) -> None:
        if len(get_axis_indexes(bounds)) == 2 and hasattr(bounds, "to_pandas"):
            bounds = bounds.to_pandas()  # either axis of an xarray may hold the variables
        container = _read_labels(bounds)
        if container and any(map(self.matcher.resolve_label, container.labels)):
            self._read_by_variable(container)
        elif container and (sides := _read_sides(container)):
            self._read_both_sides(sides)
        elif container is None and hasattr(bounds, "lb") and hasattr(bounds, "ub"):  # SciPy's
            self._read_both_sides((bounds.lb, bounds.ub))
        elif is_instance(bounds, "pandas", "DataFrame"):
            self._read_frame_rows(bounds, container)
        elif container and not self._is_positional(bounds, container):
            self._read_by_variable(container)
        else:
            self._read_in_order(bounds)

    def _is_positional(self, bounds: Any, container: LabelledContainer) -> bool:
        """Return True if labels that name no variable may be ignored."""
        if container.is_mapping or self.matcher.is_related(container.labels):
            return False
        # The labels of a list, or of a named tuple of two numbers, are those of a pair's sides.
        is_named_pair = isinstance(bounds, tuple) and _is_scalar_pair(bounds)
        return self.is_one_array or type(bounds) in (list, tuple) or is_named_pair

    def _read_frame_rows(self, frame: Any, columns: LabelledContainer | None) -> None:
        """Read a DataFrame with one row, and so one pair, for each variable."""
        if columns and self.matcher.is_related(columns.labels):
            self._read_by_variable(columns)
        elif frame.shape[1] != 2:
            raise InputError(f"bounds has {frame.shape[1]} columns; give a lower and an upper one")
        else:
            self._read_both_sides((frame.iloc[:, 0], frame.iloc[:, 1]))
            if _read_labels(frame.iloc[:, 0]) is None:
                self._validate_unambiguous(frame.to_numpy())

    def _read_both_sides(self, sides: tuple[Any, Any]) -> None:
        """Read (lowers, uppers). Each is a number, an array, or labelled by variable."""
        if self.is_one_array:
            self._validate_order(sides)
        for side_index, side in enumerate(sides):
            container = _read_labels(side)
            if container is None or (
                self.is_one_array and not self.matcher.is_related(container.labels)
            ):
                self._assign_side(side_index, np.arange(self.size), side, "bounds")
            else:
                for indices, limit, name in self._match_variables(container):
                    self._assign_side(side_index, indices, limit, name)

    def _read_by_variable(self, container: LabelledContainer) -> None:
        for indices, pair, name in self._match_variables(container):
            sides = _read_pair(pair, self.matcher, name)
            self._validate_order(sides)
            for side_index, side in enumerate(sides):
                self._assign_side(side_index, indices, side, name)

    def _validate_order(self, sides: tuple[Any, Any]) -> None:
        """Raise if the sides of an array variable order their pandas labels differently."""
        by_name = dict(zip(("the lower bounds", "the upper bounds"), sides, strict=True))
        validate_entry_order(by_name, self.problem.indexes)

    def _read_in_order(self, bounds: Any) -> None:
        if read_table(bounds) is not None:
            bounds = convert_to_python(bounds)  # Polars and Arrow iterate over columns
        if (
            isinstance(bounds, str)
            or not hasattr(bounds, "__len__")
            or getattr(bounds, "ndim", 1) == 0
        ):
            raise InputTypeError(
                f"bounds must be (lower, upper) pairs or a dict of them: {bounds!r}"
            )
        if _is_scalar_pair(bounds):
            self._read_both_sides(_read_pair(bounds, self.matcher, "bounds"))
            return
        remedy = f"; for (lowers, uppers), {_SCIPY_REMEDY}" if len(bounds) == 2 else ""
        if len(bounds) != self.size:
            raise InputError(
                f"bounds has {len(bounds)} items but there are {self.size} variables; give one "
                f"(lower, upper) pair for each, or a dict by symbol{remedy}"
            )
        pairs = [_read_pair(pair, self.matcher, "each item of bounds", remedy) for pair in bounds]
        self._read_both_sides(([pair[0] for pair in pairs], [pair[1] for pair in pairs]))
        if not (isinstance(bounds, list) and all(isinstance(pair, tuple) for pair in bounds)):
            self._validate_unambiguous(pairs)

    def _validate_unambiguous(self, pairs: Any) -> None:
        """Raise if SciPy's `least_squares` accepts these two pairs as another box."""
        if not self.problem.is_least_squares or self.size != 2:
            return
        lowers, uppers = np.array(pairs, float)  # None becomes NaN, which SciPy rejects
        if (lowers < uppers).all() and lowers[1] != uppers[0]:
            raise InputError(
                f"bounds={tuple(map(tuple, (lowers.tolist(), uppers.tolist())))} is ambiguous with "
                "two variables: symjac reads a (lower, upper) pair for each variable, but SciPy's "
                "least_squares reads (lowers, uppers). Write the pairs as a list of tuples or a "
                f"dict by symbol, or {_SCIPY_REMEDY}"
            )

    def _match_variables(self, container: LabelledContainer) -> list[tuple[Any, Any, str]]:
        """Return each label's indices in the flat point, its value, and its name for errors."""
        positions, unmatched = self.matcher.match_labels(container.labels, "bounds")
        if unmatched:
            label = get_input_name(unmatched[0])
            hint = describe_nearest_labels(
                label, [*map(get_input_name, self.variables)], "variables"
            )
            raise InputError(
                f"bounds names {label}, which is not among the variables "
                f"({format_names(self.variables)}){hint}"
            )
        all_indices = self.problem.split_by_variable(np.arange(self.size, dtype=float))
        values, matched = container.read_values(list(positions.values())), []
        for target, value in zip(positions, values, strict=True):
            indices = all_indices[target.symbol].astype(np.intp)
            if target.entry and (
                len(target.entry) != indices.ndim or not np.less(target.entry, indices.shape).all()
            ):
                raise InputError(
                    f"bounds names {target}, but {get_input_name(target.symbol)} has shape "
                    f"{indices.shape}"
                )
            matched.append((indices[target.entry], value, f"the bounds of {target}"))
        return matched

    def _assign_side(self, side_index: int, indices: Any, side: Any, name: str) -> None:
        infinite_limit = math.inf if side_index else -math.inf
        if isinstance(side, list | tuple):
            side = [infinite_limit if limit is None else limit for limit in side]
        side_array = copy_as_float64(name, infinite_limit if side is None else side)
        try:
            self.limits[side_index][indices] = np.broadcast_to(side_array, indices.shape)
        except ValueError:
            raise InputError(
                f"{name} have shape {side_array.shape}, but need shape {indices.shape}"
            ) from None


def _read_labels(value: Any) -> LabelledContainer | None:
    if type(value) in (list, tuple) and not all(map(_read_labels, value)):
        return None  # named and plain pairs may be mixed
    container = read_labelled(value, "bounds")
    return None if container is None or container.has_default_labels() else container


def _read_sides(container: LabelledContainer) -> tuple[Any, Any] | None:
    """Return (lower, upper) if the labels name the two sides, in either order."""
    if len(container.labels) != 2:
        return None
    positions = [_SIDE_INDICES.get(str(x).strip().casefold()) for x in container.labels]
    if set(positions) != {0, 1}:
        return None
    lower, upper = container.read_values([positions.index(0), positions.index(1)])
    return lower, upper


def _read_pair(pair: Any, matcher: LabelMatcher, name: str, remedy: str = "") -> tuple[Any, Any]:
    container = None if type(pair) in (list, tuple) else _read_labels(pair)
    if container and (sides := _read_sides(container)):
        return sides
    if container and (container.is_mapping or matcher.is_related(container.labels)):
        raise InputError(
            f"{name} has the labels {list(container.labels)}; expected 'lower' and 'upper'"
        )
    try:
        lower, upper = pair
    except TypeError, ValueError:
        raise InputError(f"{name} must be a (lower, upper) pair, not {pair!r}{remedy}") from None
    return lower, upper


def _is_scalar_pair(bounds: Any) -> bool:
    return len(bounds) == 2 and not any(hasattr(side, "__len__") for side in bounds)
