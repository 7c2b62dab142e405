"""Labelled containers are read by label at every entry point, and never silently by position."""

from collections import deque, namedtuple

import numpy as np
import pandas as pd
import pytest
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal

import symjac as sj

pl = pytest.importorskip("polars")
pa = pytest.importorskip("pyarrow")
dd = pytest.importorskip("dask.dataframe")

a, b, c, x, y = sp.symbols("a b c x y")
w = sp.IndexedBase("w", shape=(2,))
WEIGHTED_SUM = sj.Function(x + 10 * y, [x, y])
ARRAY_SUM = sj.Function(w[0] + 10 * w[1], w)
QUADRATIC = sj.Function((x - 5) ** 2 + (y - 5) ** 2, [x, y])
RESIDUAL = sj.Function(a * x + b - y, [a, b])
LINEAR_DATA = {"y": [1.0, 3.0, 5.0], "x": [0.0, 1.0, 2.0]}
Pair = namedtuple("Pair", "upper lower")


def build_named_tuple(fields):
    return namedtuple("Record", fields)(**fields)


def build_structured_array(columns):
    return np.rec.fromarrays(list(columns.values()), dtype=[(label, float) for label in columns])


def build_rows(build_record):
    return lambda columns: list(map(build_record, pd.DataFrame(columns).to_dict("records")))


RECORD_BUILDERS = {
    "frozendict": frozendict,
    "named tuple": build_named_tuple,
    "NumPy record": lambda fields: build_structured_array({k: [fields[k]] for k in fields})[0],
    "pandas": pd.Series,
    "Arrow": pa.scalar,
    "Dask": lambda fields: dd.from_pandas(pd.Series(fields), 1, sort=False),
}
TABLE_BUILDERS = {
    "structured array": lambda columns: np.asarray(build_structured_array(columns)),
    "pandas": pd.DataFrame,
    "Polars": pl.DataFrame,
    "lazy Polars": pl.LazyFrame,
    "Polars struct": lambda columns: pl.DataFrame(columns).to_struct(),
    "Arrow table": pa.table,
    "Arrow batch": pa.record_batch,
    "Arrow struct": lambda columns: pa.table(columns).to_struct_array(),
    "Dask": lambda columns: dd.from_pandas(pd.DataFrame(columns), 1),
    "dicts": build_rows(dict),
    "named tuples": build_rows(build_named_tuple),
    "list of Series": build_rows(pd.Series),
}


@pytest.mark.parametrize("kind", RECORD_BUILDERS)
def test_record_is_read_by_label(backend, kind):
    record, compiled = RECORD_BUILDERS[kind]({"y": 1.0, "x": 3.0}), QUADRATIC.compile(backend)
    for plain in ([0.0, 0.0], np.zeros(2)):  # each installs a fast path
        compiled(plain), compiled.jvp(plain, plain)
        assert compiled(record) == 20
        assert compiled.jvp([4.0, 0.0], record) == -2 * 3 - 10 * 1


@pytest.mark.parametrize("kind", RECORD_BUILDERS)
def test_record_as_start_expansion_point_and_parameters(kind):
    record = RECORD_BUILDERS[kind]({"y": 1.0, "x": 3.0})
    assert_array_equal(sj.minimize(QUADRATIC, record, maxiter=0).x, [3, 1])
    assert QUADRATIC.taylor(record, 1)([3, 2]) == 12
    assert_allclose(sj.check_gradient(QUADRATIC, record).numerical, [-4, -8])
    assert RESIDUAL.bind(record)([2, 0]) == 5


@pytest.mark.parametrize("kind", TABLE_BUILDERS)
def test_table_is_read_by_label(backend, kind):
    table, compiled = (
        TABLE_BUILDERS[kind](LINEAR_DATA | {"z": [7.0] * 3}),
        WEIGHTED_SUM.compile(backend),
    )
    compiled(np.zeros((3, 2)))
    assert_array_equal(compiled(table), [10, 31, 52])
    assert_array_equal(compiled(TABLE_BUILDERS[kind](LINEAR_DATA)), [10, 31, 52])


@pytest.mark.parametrize("kind", TABLE_BUILDERS)
def test_table_as_data_and_parameters(kind):
    fit = sj.least_squares(RESIDUAL, [2, 0], data=TABLE_BUILDERS[kind](LINEAR_DATA), maxiter=0)
    assert_array_equal(fit.residuals, [-1, -1, -1])
    assert_array_equal(RESIDUAL.bind(TABLE_BUILDERS[kind](LINEAR_DATA))([2, 0]), [-1, -1, -1])


@pytest.mark.parametrize("kind", TABLE_BUILDERS)
def test_nearly_matching_label_is_named(kind):
    table = TABLE_BUILDERS[kind]({"Y": LINEAR_DATA["y"], "x": LINEAR_DATA["x"]})
    with pytest.raises(sj.SymjacError, match="variable y; nearest labels: 'Y'"):
        WEIGHTED_SUM(table)
    with pytest.raises(sj.SymjacError, match="parameter y; nearest columns: 'Y'"):
        sj.least_squares(RESIDUAL, [0, 0], data=table)


@pytest.mark.parametrize(
    ("function", "point", "message"),
    [
        (WEIGHTED_SUM, pd.Series({"p": 1, "q": 2}), "no value for the variable x"),
        (WEIGHTED_SUM, pd.Series([1, 2], index=[1, 0]), "no value for the variable x"),
        (WEIGHTED_SUM, {"x": 1, " x": 2, "y": 3}, "x twice"),
        (WEIGHTED_SUM, [{"x": 1, "y": 2}, [1, 2]], "mixes labelled and unlabelled"),
        (WEIGHTED_SUM, [{"x": 1, "y": 2}, {"x": 1}], "y has a missing value in row 1"),
        (WEIGHTED_SUM, pd.DataFrame(np.eye(2), index=["y", "x"]), "in its index"),
        (ARRAY_SUM, pd.Series({"W[1]": 1, "W[0]": 2}), r"gives W\[1\], which is not one"),
        (ARRAY_SUM, {"w[1]": 1}, r"no value for the entry w\[0\]"),
        (sj.Function(x, x), pd.DataFrame({"X": [1, 2]}), "nearest labels: 'X'"),
    ],
)
def test_ambiguous_point_raises(function, point, message):
    with pytest.raises(sj.SymjacError, match=message):
        function(point)


def test_default_labels_are_positions():
    rows = np.array([[3.0, 1.0], [4.0, 2.0]])
    for batch in (pd.DataFrame(rows), pl.DataFrame(rows), [pd.Series(row) for row in rows]):
        assert_array_equal(WEIGHTED_SUM(batch), [13, 24])


def test_only_variable_may_have_labels_of_its_own():
    assert ARRAY_SUM(pd.Series({"age": 3, "height": 1})) == 13
    daily = pd.Series([1, 2], index=pd.date_range("2020", periods=2))
    assert_array_equal(sj.Function(2 * x, x)(daily), [2, 4])
    assert_array_equal(ARRAY_SUM([daily, 2 * daily]), [21, 42])


def test_entries_are_read_by_label():
    for point in (pd.Series({"w[1]": 1, "w[0]": 3}), {w[1]: 1, w[0]: 3}):
        assert ARRAY_SUM(point) == ARRAY_SUM.taylor(point, 0)([0, 0]) == 13


def test_whitespace_is_ignored_in_labels_and_in_symbols():
    frame = pd.DataFrame({" y": LINEAR_DATA["y"], "x\t": LINEAR_DATA["x"]})
    assert_array_equal(WEIGHTED_SUM(frame), [10, 31, 52])
    padded = sj.Function(a * x + b - sp.Symbol(" y"), [a, b])
    for residual in (RESIDUAL, padded):
        assert_allclose(sj.least_squares(residual, [0, 0], data=frame).x, [2, 1])


def test_table_column_does_not_replace_bound_parameter():
    residual, frame = sj.Function(a * x + c - y, [a]), pd.DataFrame(LINEAR_DATA).assign(c=100.0)
    assert_allclose(sj.least_squares(residual.bind(c=1), [0], data=frame).x, [2])
    with pytest.raises(sj.SymjacError, match="c is both a bound array and a column"):
        sj.least_squares(residual.bind(c=np.ones(3)), [0], data=frame)
    explicit = LINEAR_DATA | {"c": np.ones(3)}
    assert_allclose(sj.least_squares(residual.bind(c=100), [0], data=explicit).x, [2])


@pytest.mark.parametrize(
    "bounds",
    [
        pd.Series({"y": (0, 1), "x": (0, 2)}),
        build_named_tuple({"y": (0, 1), "x": (0, 2)}),
        frozendict({" y": Pair(1, 0), x: {"max": 2, "min": None}}),
        pl.DataFrame({"y": [0, 1], "x": [None, 2]}),
        pa.table({"y": [0, 1], "x": [0, 2]}),
        pd.DataFrame({"y": [1, 0], "x": [2, 0]}, index=["upper", "lower"]),
        pd.DataFrame({"ub": [1, 2], "lb": [0, 0]}, index=["y", "x"]),
        pd.DataFrame([[0, 1], [0, 2]], index=["y", "x"]),
        (pd.Series({"x": 0, "y": 0}), pd.Series({"y": 1, "x": 2})),
        pl.DataFrame(np.array([[0, 2], [0, 1]])),
        [Pair(2, 0), Pair(1, 0)],
        [Pair(2, 0), (0, 1)],
    ],
    ids=lambda bounds: type(bounds).__name__,
)
def test_bounds_are_read_by_label(bounds):
    assert_allclose(sj.minimize(QUADRATIC, [0, 0], bounds=bounds).x, [2, 1])


@pytest.mark.parametrize(
    "bounds",
    [
        pd.Series({"Y": (0, 1), "x": (0, 2)}),
        build_named_tuple({"Y": (0, 1), "X": (0, 2)}),
        pd.DataFrame({"lower": [0, 0], "upper": [1, 2]}, index=["Y", "x"]),
    ],
    ids=lambda bounds: type(bounds).__name__,
)
def test_unknown_label_in_bounds_is_named(bounds):
    with pytest.raises(sj.SymjacError, match=r"names Y, .* nearest variables: 'y'"):
        sj.minimize(QUADRATIC, [0, 0], bounds=bounds)


class LabelledArray:
    """The part of `xarray.DataArray`'s interface that symjac reads, for one or two axes."""

    def __init__(self, table):
        self._table, self.ndim, self.shape = table, table.ndim, table.shape
        self.dims = ("row", "column")[: table.ndim]
        self.indexes = dict(zip(self.dims, table.axes, strict=True))

    def __array__(self, dtype=None, copy=None):
        return self._table.to_numpy(dtype)

    def to_pandas(self):
        return self._table


def test_xarray_coordinates_are_labels():
    assert WEIGHTED_SUM(LabelledArray(pd.Series({"y": 2, "x": 1}))) == 21
    assert_array_equal(WEIGHTED_SUM(LabelledArray(pd.DataFrame(LINEAR_DATA))), [10, 31, 52])
    table = pd.DataFrame({"y": [0, 2], "x": [0, 1]})
    with pytest.raises(sj.SymjacError, match="transpose"):
        WEIGHTED_SUM(LabelledArray(table.T))
    for bounds in (table, table.T):
        assert_allclose(sj.minimize(QUADRATIC, [0, 0], bounds=LabelledArray(bounds)).x, [1, 2])
    with pytest.raises(sj.SymjacError, match="different pandas indexes"):
        RESIDUAL([1, 1], x=LabelledArray(table.x), y=table.y[::-1])


def test_deque_of_records_is_read_by_label():
    assert_array_equal(WEIGHTED_SUM(deque([build_named_tuple({"y": 2.0, "x": 1.0})])), [21])


def test_sliced_default_labels_are_positions():
    frame = pd.DataFrame([[7, 1, 2]])
    assert_array_equal(WEIGHTED_SUM(frame.iloc[:, 1:]), [21])
    assert WEIGHTED_SUM(frame.iloc[0, 1:]) == 21
    with pytest.raises(sj.SymjacError, match="no value for the variable x"):
        WEIGHTED_SUM(frame.iloc[0, [2, 1]])


def test_row_labels_are_not_misspellings_of_the_only_variable():
    assert_array_equal(sj.Function(2 * x, x)(pd.Series({"TX": 1, "NY": 2})), [2, 4])
    assert ARRAY_SUM(pd.Series({"kw": 1, "age": 2})) == 21


def test_array_variable_with_permuted_labels_raises():
    target = sp.IndexedBase("target", shape=(2,))
    distance = sj.Function((w[0] - target[0]) ** 2 + (w[1] - target[1]) ** 2, w)
    series = pd.Series({"age": 1.0, "height": 2.0})
    compiled, permuted = distance.compile().bind(target=series), series[::-1]
    assert compiled(series) == compiled(series.reset_index(drop=True)) == 0
    for call in (
        lambda: compiled(permuted),
        lambda: compiled(permuted.to_frame().T),
        lambda: compiled.hvp(series, permuted),
        lambda: sj.minimize(compiled, permuted),
        lambda: sj.minimize(compiled, series, bounds={w: (permuted, None)}),
        lambda: sj.minimize(compiled, series, bounds=permuted.to_frame("lower").assign(upper=9)),
    ):
        with pytest.raises(sj.SymjacError, match="different pandas indexes"):
            call()


def test_groupby_is_not_a_mapping():
    with pytest.raises(sj.SymjacError, match="data must be"):
        sj.least_squares(RESIDUAL, [0, 0], data=pd.DataFrame(LINEAR_DATA).groupby("x"))
