"""The columns of a Dask DataFrame stay paired, whatever produced its partitions."""

import copy

import numpy as np
import pandas as pd
import pytest
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal

import symjac as sj

dask = pytest.importorskip("dask")
dd = pytest.importorskip("dask.dataframe")

a, b, x, y = sp.symbols("a b x y")
RESIDUAL = sj.Function(a * x + b - y, [a, b])
ROW_COUNT = 60
rng = np.random.default_rng(0)
FRAME = pd.DataFrame({"id": rng.permutation(ROW_COUNT), "x": rng.normal(size=ROW_COUNT)})
FRAME["s"] = rng.uniform(0.5, 2, ROW_COUNT)
FRAME["y"] = 2 * FRAME.x + 1 + FRAME.s * rng.normal(size=ROW_COUNT)
FRAME["group"] = FRAME.id % 5
WEIGHTED_LINE = np.polyfit(FRAME.x, FRAME.y, 1, w=1 / FRAME.s)


@pytest.fixture(autouse=True)
def synchronous_scheduler():
    with dask.config.set(scheduler="synchronous"):
        yield


def split_frame(frame=FRAME, partition_count=2):
    return dd.from_pandas(frame, npartitions=partition_count, sort=False)


def merge_frames(**options):
    right = split_frame(FRAME[["id", "y", "s"]][::-1])
    return split_frame(FRAME[["id", "x", "group"]]).merge(right, on="id", **options)


def fit_line(data, **options):
    return sj.least_squares(RESIDUAL, [0, 0], data=data, maxiter=2, **options)


FRAME_BUILDERS = {
    "merge": merge_frames,
    "p2p merge": lambda: merge_frames(shuffle_method="p2p"),
    "sort with ties": lambda: split_frame().sort_values("group"),
    "set_index with ties": lambda: split_frame().set_index("group"),
    "disk shuffle": lambda: split_frame().shuffle("id", shuffle_method="disk"),
}


@pytest.mark.parametrize("name", FRAME_BUILDERS)
def test_shuffled_frame_keeps_columns_and_sigma_paired(name):
    frame = FRAME_BUILDERS[name]()
    fit = fit_line(frame, sigma=frame.s)
    assert_allclose(fit.x, WEIGHTED_LINE, rtol=1e-6)
    # Each of these arrays is a separate computation.
    expected = fit.x[0] * np.asarray(fit.data[x]) + fit.x[1] - np.asarray(fit.data[y])
    assert_allclose(fit.residuals * fit.sigma, expected, atol=1e-12)


def test_series_of_one_frame_come_from_one_computation_of_each_partition():
    frame = split_frame().map_partitions(lambda partition: partition.sample(frac=1))
    fit = fit_line({x: frame.x, y: 2 * frame.y}, sigma=frame.s)
    assert_allclose(fit.x, 2 * WEIGHTED_LINE, rtol=1e-6)


def test_seeded_mini_batches_of_merged_frame_are_reproducible():
    loss = sj.Function((a * x + b - y) ** 2, [a, b])
    options = {"rule": sj.Adam(0.1), "batch_size": 16, "epochs": 1, "rng": 0}
    with dask.config.set(scheduler="threads"):
        first = sj.minimize(loss, [0, 0], data=merge_frames(), **options)
        second = sj.minimize(loss, [0, 0], data=merge_frames(), **options)
    assert_array_equal(first.x, second.x)
    assert_allclose(first.fun, np.sum((first.x[0] * FRAME.x + first.x[1] - FRAME.y) ** 2))


def test_parquet_frame_with_fused_partitions(tmp_path):
    split_frame(partition_count=6).to_parquet(tmp_path)
    frame = dd.read_parquet(tmp_path)
    assert_allclose(fit_line(frame, sigma=frame.s).x, WEIGHTED_LINE, rtol=1e-6)


def test_series_with_equal_indexes_are_paired():
    data = {x: split_frame().x, y: split_frame(partition_count=3).y}
    assert_allclose(fit_line(data, sigma=FRAME.s).x, WEIGHTED_LINE, rtol=1e-6)


@pytest.mark.parametrize(
    "build_column",
    [
        lambda frame: FRAME.y[::-1],
        lambda frame: split_frame(FRAME[::-1], 3).y,
        lambda frame: frame.y.map_partitions(lambda partition: partition[::-1]),
    ],
    ids=["pandas", "other frame", "same frame"],
)
def test_series_with_different_indexes_are_rejected(build_column):
    frame = split_frame()
    with pytest.raises(sj.SymjacError, match="different pandas indexes"):
        fit_line({x: frame.x, y: build_column(frame)})


def test_unspecified_row_order_is_not_paired_by_position():
    merged, tied = merge_frames(), split_frame().sort_values("group")
    for data, sigma in (
        (merged, merged.compute().s),
        (tied, np.ones(ROW_COUNT)),
        ({x: merged.x.values, y: merged.y.values}, None),
    ):
        with pytest.raises(sj.SymjacError, match="row order unspecified"):
            fit_line(data, sigma=sigma)


def test_frame_sorted_by_unique_key_is_paired_by_position():
    sigma = FRAME.sort_values("id").s.to_numpy()
    assert_allclose(fit_line(split_frame().set_index("id"), sigma=sigma).x, WEIGHTED_LINE, 1e-6)


def test_series_of_one_frame_stay_paired_as_point_and_parameter():
    merged, difference = merge_frames(), sj.Function(x - y, [x])
    indexed = merged.set_index("group")
    actual = difference({x: indexed.x}, y=indexed.y)
    assert_allclose(np.sort(actual), np.sort(FRAME.x - FRAME.y))
    with pytest.raises(sj.SymjacError, match="row order unspecified"):
        RESIDUAL.bind(x=merged.x, y=merged.compute().y)


def test_shuffled_column_is_not_paired_with_another_argument_by_position():
    merged, function = merge_frames(), sj.Function(x - y, x).compile()
    computed = merged.compute()
    array = computed.x.to_numpy()
    function.bind(y=array)(array)  # Caches a fast path for these shapes.
    bound = function.bind(y=merged.y)
    for call in (
        lambda: function({x: merged.x}, y=computed.y),
        lambda: function(merged.x, y=array),
        lambda: function(merged.x.to_dask_array(), y=merged.y.to_dask_array()),
        lambda: bound(array),
        lambda: copy.deepcopy(bound)(array),
        lambda: sj.least_squares(RESIDUAL.bind(y=merged.y), [0, 0], data={x: array}),
    ):
        with pytest.raises(sj.SymjacError, match="row order unspecified"):
            call()
    assert_allclose(np.sort(bound(merged.x)), np.sort(FRAME.x - FRAME.y))
    assert_array_equal(bound.bind(y=array)(array), 0)


def test_sigma_is_not_paired_with_a_shuffled_parameter_by_position():
    merged, column = merge_frames(), sp.MatrixSymbol("column", ROW_COUNT, 1)
    residuals = sj.Function(a * sp.OneMatrix(ROW_COUNT, 1) - column, [a]).bind(column=merged.y)
    fit = sj.least_squares(residuals, [0], sigma=merged.s)
    assert_allclose(fit.x, np.average(FRAME.y, weights=FRAME.s**-2))
    with pytest.raises(sj.SymjacError, match="row order unspecified"):
        sj.least_squares(residuals, [0], sigma=merged.compute().s)


def test_column_key_has_one_task_in_every_computation():
    """A distributed scheduler can deadlock if one key arrives with different tasks."""
    dependencies = {}

    def compute_graph(graph, keys, **options):
        for key, task in graph.__dask_graph__().items():
            if str(key[0]).startswith("column-"):
                dependencies.setdefault(key, set()).add(frozenset(task.dependencies))
        return dask.get(graph, keys, **options)

    frame = split_frame()
    with dask.config.set(scheduler=compute_graph):
        fit_line(frame, sigma=frame.s)
    assert set(map(len, dependencies.values())) == {1}
