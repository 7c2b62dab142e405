"""Computes Dask Series and DataFrames so that their rows stay paired.

Dask's disk and peer-to-peer shuffles append rows in order of arrival, so two computations of one
merged or sorted frame can order a partition differently.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any
lazy import uuid

lazy import dask
lazy import dask.dataframe as dd
lazy from dask.dataframe.dask_expr import new_collection
lazy from dask.dataframe.dask_expr._expr import Expr, are_co_aligned
lazy from dask.dataframe.dask_expr._merge import BroadcastJoin
lazy from dask.dataframe.dask_expr._shuffle import (
    DiskShuffle,
    P2PShuffle,
    SimpleShuffle,
    TaskShuffle,
)
lazy from dask.dataframe.methods import concat
lazy from dask.utils import key_split

from symjac.errors import InputError

# Lower-case names of Dask's expression classes, which are also the prefixes of their task keys.
_UNORDERED_SHUFFLES = ("diskshuffle", "p2pshuffle", "hashjoinp2p")
_PARTITION_SORTS = ("sortvaluesblockwise", "sortindexblockwise")


def is_dask(value: Any) -> bool:
    return type(value).__module__.startswith("dask") and hasattr(value, "__dask_graph__")


def is_dask_frame(value: Any) -> bool:
    """Return True for a Dask DataFrame, Series or Index."""
    return is_dask(value) and hasattr(value, "to_dask_array")


def group_aligned_frames[K](values: Mapping[K, Any]) -> list[dict[K, Any]]:
    """Group the Dask frames in `values` that derive, partition by partition, from one frame."""
    groups: list[dict[K, Any]] = []
    for key, frame in values.items():
        if not is_dask_frame(frame):
            continue
        for group in groups:
            first = next(iter(group.values()))
            if first.npartitions == frame.npartitions and are_co_aligned(first.expr, frame.expr):
                group[key] = frame
                break
        else:
            groups.append({key: frame})
    return groups


def zip_partitions(frames: list[Any], is_only_source: bool = False) -> list[Any]:
    """Return one `Delayed` per partition: a tuple with that partition of each aligned frame.

    Shuffles use Dask's task-based method, the only one whose row order is reproducible. Dask's
    optimiser partitions a shuffle according to the columns that are read, so it is skipped if these
    rows may be paired with those of another computation, that is, unless `is_only_source`.
    """
    with dask.config.set({"dataframe.shuffle.method": "tasks"}):
        zipped = dd.map_partitions(
            _pack_partitions,
            *frames,
            meta=(None, object),
            enforce_metadata=False,
            clear_divisions=True,
        )
        expr = _force_task_shuffles(zipped.expr, {})
        # A frame that was already optimised holds lowered shuffles.
        while (shuffle := next(filter(_is_lowered_shuffle, expr.walk()), None)) is not None:
            expr = expr.substitute(shuffle, TaskShuffle(*shuffle.operands))
        lowered = expr.lower_completely()
        shuffle_count = _count_shuffles(lowered)
        if is_only_source or not shuffle_count:
            optimized = expr.optimize()
            # A shuffle that is repeated for each column may order each differently.
            if _count_shuffles(optimized) <= shuffle_count:
                lowered = optimized
        return list(new_collection(lowered).to_delayed(optimize_graph=False))


def _count_shuffles(expr: Any) -> int:
    return sum(isinstance(node, SimpleShuffle | BroadcastJoin) for node in expr.walk())


def _is_lowered_shuffle(expr: Any) -> bool:
    return isinstance(expr, DiskShuffle | P2PShuffle)


def _pack_partitions(*partitions: Any) -> tuple[Any, ...]:
    return partitions


def _force_task_shuffles(expr: Any, cache: dict[str, Any]) -> Any:
    """Replace each explicit shuffle method in `expr`; those override Dask's configuration."""
    if expr._name not in cache:
        operands = [
            _force_task_shuffles(operand, cache) if isinstance(operand, Expr) else operand
            for operand in expr.operands
        ]
        for index, parameter in enumerate(expr._parameters):
            if parameter in ("method", "shuffle_method") and operands[index] in ("disk", "p2p"):
                operands[index] = "tasks"
        is_unchanged = all(new is old for new, old in zip(operands, expr.operands, strict=True))
        cache[expr._name] = expr if is_unchanged else type(expr)(*operands)
    return cache[expr._name]


def compute_together[K](values: Mapping[K, Any]) -> dict[K, Any]:
    """Return `values` with each Dask collection computed, all in one computation."""
    collections = {key: value for key, value in values.items() if is_dask(value)}
    if not collections:
        return dict(values)
    groups = group_aligned_frames(collections)
    arrays = {key: value for key, value in collections.items() if not is_dask_frame(value)}
    zipped = [zip_partitions(list(group.values())) for group in groups]
    # Fusion would give one key different tasks across computations, which can deadlock a cluster.
    computed_arrays, *computed_groups = dask.compute(
        list(arrays.values()), *zipped, optimize_graph=False
    )
    computed = dict(zip(arrays, computed_arrays, strict=True))
    for group, partitions in zip(groups, computed_groups, strict=True):
        for key, parts in zip(group, zip(*partitions, strict=True), strict=True):
            computed[key] = concat(list(parts))
    return {**values, **computed}


def compute_columns[K](values: Mapping[K, Any], get_name: Callable[[K], str]) -> Mapping[K, Any]:
    """Return `compute_together(values)`, validating the row order of equal-length values."""
    if not any(map(is_dask, values.values())):
        return values
    computed = compute_together(values)
    by_length: dict[int, dict[str, Any]] = {}
    for key, value in computed.items():
        if isinstance(value, list | tuple) or len(getattr(value, "shape", ())) > 0:
            by_length.setdefault(len(value), {})[get_name(key)] = values[key]
    for columns in by_length.values():
        validate_row_order(columns)
    return computed


def validate_row_order(columns: Mapping[str, Any]) -> None:
    """Raise if a column whose row order a shuffle leaves unspecified is paired with another's."""
    groups = group_aligned_frames(columns)
    aligned_names = {name for group in groups for name in list(group)[1:]}
    sources = {name: column for name, column in columns.items() if name not in aligned_names}
    if len(sources) < 2:
        return
    validate_shuffles({name: _find_unordered_shuffles(x) for name, x in sources.items()})


def find_shuffles(values: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    """Return the shuffles that leave a value's row order unspecified, for each value with any.

    The values must be computed together. Values with equal shuffles have their rows in one order.
    """
    shuffles, token = {}, None
    for name, value in values.items():
        if shuffle_names := tuple(sorted(_find_unordered_shuffles(value))):
            # An array's shuffle method is fixed, so its order holds for one computation only.
            token = token or uuid.uuid4().hex
            shuffles[name] = shuffle_names if is_dask_frame(value) else (*shuffle_names, token)
    return shuffles


def validate_shuffles(shuffles: Mapping[str, Collection[str]]) -> None:
    """Raise unless the columns, which are paired by position, all have the same shuffles."""
    names = {frozenset(shuffles[name]): name for name in reversed(list(shuffles))}
    if len(names) > 1:
        shuffled, other = (names[key] for key in sorted(names, key=len, reverse=True)[:2])
        raise InputError(
            f"{shuffled} comes from a Dask merge, shuffle or sort that leaves its row order "
            f"unspecified, so it cannot be paired by position with {other}; pass both as columns "
            "of one Dask DataFrame, or persist() the frame before taking columns from it"
        )


def _find_unordered_shuffles(value: Any) -> frozenset[str]:
    """Return the names of the shuffles that leave the row order of `value` unspecified."""
    if not is_dask(value):
        return frozenset()
    if is_dask_frame(value):
        return _find_in_expression(value.expr.lower_completely(), {})
    names = {key[0] for key in value.__dask_graph__() if isinstance(key, tuple)}
    return frozenset(name for name in names if key_split(name) in _UNORDERED_SHUFFLES)


def _find_in_expression(expr: Any, cache: dict[str, frozenset[str]]) -> frozenset[str]:
    if expr._name not in cache:
        kind = type(expr).__name__.lower()
        if kind in _UNORDERED_SHUFFLES:
            names = frozenset([expr._name])
        else:
            # A scalar, such as a column's mean, has no rows.
            inputs = [dependency for dependency in expr.dependencies() if dependency.ndim]
            names = frozenset().union(*(_find_in_expression(x, cache) for x in inputs))
        if names and kind in _PARTITION_SORTS and not _has_tied_keys(expr):
            names = frozenset()
        cache[expr._name] = names
    return cache[expr._name]


def _has_tied_keys(sort: Any) -> bool:
    columns = sort.sort_kwargs["by"] if "sort_kwargs" in sort._parameters else None
    partitions = new_collection(sort).to_delayed()
    return any(dask.compute(*(dask.delayed(_has_duplicates)(x, columns) for x in partitions)))


def _has_duplicates(partition: Any, columns: list[Any] | None) -> bool:
    keys = partition.index if columns is None else partition[columns]
    return bool(keys.duplicated().any())
