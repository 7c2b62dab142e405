import numpy as np
import pandas as pd
import pytest
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal

import symjac as sj

a, b, x, y = sp.symbols("a b x y")
XS = np.array([0, 1, 1, 0, 1, 0, 0, 1])
YS = np.array([3, 7, 6, 2, 9, 1, 3, 8])
LINE = np.polyfit(XS, YS, 1)


def make_read_only(values):
    array = np.array(values, float)
    array.flags.writeable = False
    return array


def make_unaligned(values):
    records = np.zeros(len(values), [("flag", "i1"), ("value", "f8")])
    records["value"] = values
    return records["value"]


COLUMN_CONVERTERS = {
    "list": lambda v: v.tolist(),
    "tuple": lambda v: tuple(v.tolist()),
    "sympy": lambda v: sp.Matrix(v.tolist()),
    "column": lambda v: v[:, None],
    "strided": lambda v: np.repeat(v[::-1], 2).astype(float)[::-2],
    "read-only": make_read_only,
    "unaligned": make_unaligned,
    "nothing masked": lambda v: np.ma.array(v, mask=False),
    "one-column frame": pd.DataFrame,
    "own index": lambda v: pd.Series(v, index=list("hgfedcba")),
    **{
        dtype: lambda v, dtype=dtype: v.astype(dtype)
        for dtype in ("f2", "f4", ">f8", "i1", "u8", "O")
    },
    **{
        dtype: lambda v, dtype=dtype: pd.Series(v, dtype=dtype)
        for dtype in ("Int64", "UInt8", "Float32", "category", "Sparse[int]")
    },
}


@pytest.fixture
def residual(backend):
    return sj.Function(a * x + b - y, [a, b]).compile(backend)


@pytest.fixture
def loss(backend):
    return sj.Function((a * x + b - y) ** 2, [a, b]).compile(backend)


@pytest.mark.parametrize("name", COLUMN_CONVERTERS)
def test_column_container_types_are_accepted(residual, loss, name):
    data = {x: COLUMN_CONVERTERS[name](XS), "y": COLUMN_CONVERTERS[name](YS)}
    assert_allclose(sj.least_squares(residual, [0, 0], data=data).x, LINE)
    options = {"rule": sj.Momentum(0.01), "batch_size": 3, "epochs": 2, "rng": 0}
    expected = sj.minimize(loss, [0, 0], data={x: XS * 1.0, y: YS * 1.0}, **options)
    assert_allclose(sj.minimize(loss, [0, 0], data=data, **options).x, expected.x, rtol=1e-14)
    assert_array_equal(np.ravel(np.asarray(data["y"], float)), YS)


@pytest.mark.parametrize("flags", [XS == 1, (XS == 1).tolist(), pd.array(XS, dtype="boolean")])
def test_booleans_convert_to_zero_and_one(residual, flags):
    assert_allclose(sj.least_squares(residual, [0, 0], data={x: flags, y: YS}).x, LINE)


def test_small_integers_do_not_overflow(backend):
    f = sj.Function(a - x * y, [a]).compile(backend)
    data = {x: np.array([200, 100], "u1"), y: np.array([200, 100], "u1")}
    assert_allclose(sj.least_squares(f, [0], data=data).x, 25_000)


def test_unused_table_columns_are_ignored(residual):
    frame = pd.DataFrame({"note": "text", "y": YS, 7: np.nan, "x": XS, "a": 0})
    records = np.rec.fromarrays([YS, XS, XS], names="y,x,z")
    for table in (frame, frame.rename(columns={"x": x}), frame[::-1], records):
        assert_allclose(sj.least_squares(residual, [0, 0], data=table).x, LINE)


def corrupt_column(item, dtype=object):
    values = YS.astype(dtype)
    values[5] = item
    return values


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (corrupt_column(np.nan, "f4"), "missing value"),
        (corrupt_column(None).tolist(), "missing value"),
        (np.ma.array(YS, mask=np.arange(8) == 5), "masked value"),
        (pd.Series(corrupt_column(None), dtype="Int64"), "missing value"),
        (pd.Series(corrupt_column(None), dtype="Float64"), "missing value"),
        (pd.Series([True] * 5 + [None] * 3, dtype="boolean"), "missing value"),
        (pd.Series(corrupt_column(None)).astype("category"), "missing value"),
        (corrupt_column("n/a").tolist(), "the text 'n/a'"),
        (pd.Series(corrupt_column("1.5")), "the text '1.5'"),
        (corrupt_column(2j, complex), "complex value"),
        (corrupt_column(a), "an expression"),
    ],
)
def test_invalid_value_error_names_column_and_row(residual, column, message):
    with pytest.raises(sj.SymjacError, match=f"column y has .*{message}.* in row 5"):
        sj.least_squares(residual, [0, 0], data={x: XS, y: column})


def test_missing_value_in_later_chunk_reports_global_row(backend):
    features, w = sp.MatrixSymbol("X", 3, 1), sp.MatrixSymbol("w", 3, 1)
    table = np.ones((100_000, 3))
    table[98_765, 1] = np.nan
    with pytest.raises(sj.SymjacError, match=r"column X .* row 98765"):
        sj.least_squares(sj.Function(features.T * w, w), np.ones(3), data={features: table})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({x: XS, y: YS[:5]}, "x has 8, y has 5"),
        ({x: [], y: []}, "no rows"),
        ({x: XS, y: 2.0}, "y is one number"),
        ({x: XS}, "parameter y"),
        ({x: XS, y: YS, "z": YS}, "z is not a parameter"),
        ({x: XS, y: YS, a: YS}, "a is a variable"),
        ({x: XS, y: YS, "y": YS}, "two columns"),
        (pd.DataFrame(np.c_[XS, YS, YS], columns=["x", "y", "y"]), "two columns"),
        ({x: XS, y: np.c_[YS, YS]}, r"y has shape \(8, 2\)"),
        ({x: XS, y: [[1], [1, 2]]}, "y is ragged"),
        ({x: XS, y: pd.date_range("2020", periods=8)}, "y holds dates"),
        ({x: pd.Series(XS), y: pd.Series(YS)[::-1]}, "x and y have different pandas indexes"),
        (np.c_[XS, YS], "must be a dict or a DataFrame"),
        (pd.DataFrame({"p": XS}), r"\(x, y\)"),
    ],
)
def test_invalid_data_is_rejected(residual, data, message):
    with pytest.raises(sj.SymjacError, match=message):
        sj.least_squares(residual, [0, 0], data=data)


def test_sigma_is_validated_like_a_column(residual):
    frame = pd.DataFrame({"x": XS, "y": YS})
    with pytest.raises(sj.SymjacError, match="x and sigma have different pandas indexes"):
        sj.least_squares(residual, [0, 0], data=frame, sigma=frame.y[::-1])
    with pytest.raises(sj.SymjacError, match="sigma has a masked value in row 1"):
        sj.least_squares(residual, [0, 0], data=frame, sigma=np.ma.masked_equal(YS, 7))
    fit = sj.least_squares(residual, [0, 0], data=frame, sigma=frame.y.astype("Int64"))
    assert_allclose(fit.x, np.polyfit(XS, YS, 1, w=1 / YS))


def test_float64_columns_are_not_copied(residual, monkeypatch):
    # Below this size, the finished fit keeps a copy.
    monkeypatch.setattr("symjac.optimize.fitting.fit.MAX_SNAPSHOT_SIZE", XS.size)
    data = {x: XS * 1.0, y: YS * 1.0}
    assert np.shares_memory(sj.least_squares(residual, [0, 0], data=data).data[x], data[x])
