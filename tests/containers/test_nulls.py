"""A masked or null entry is an error at every entry point, in every container type."""

import numpy as np
import pandas as pd
import pytest
import sympy as sp

import symjac as sj

pl = pytest.importorskip("polars")
pa = pytest.importorskip("pyarrow")
da = pytest.importorskip("dask.array")
dd = pytest.importorskip("dask.dataframe")

a, p, x, y = sp.symbols("a p x y")
WEIGHTED_SUM = sj.Function(x + 10 * y, [x, y])
RESIDUAL = sj.Function(a * p - 1, [a])
MASKED = np.ma.masked_equal([1, 9], 9)
ENCODED = pa.array([1, None]).dictionary_encode()
VECTORS = {
    "masked constant": [1.0, np.ma.masked],
    "masked scalar": (1, np.ma.array(9, mask=True)),
    "NA": [1, pd.NA],
    "Dask array": da.from_array(MASKED, 1, asarray=False),
    "Dask Series": dd.from_pandas(pd.Series([1, None], dtype="Int64"), 1),
    "Arrow": pa.array([1.0, None]),
    "Arrow scalars": list(pa.array([1.0, None])),
    "Arrow dictionary": pa.chunked_array([ENCODED]),
    "null in Arrow dictionary": pa.array([1, None]).dictionary_encode(null_encoding="encode"),
    "Polars": pl.Series([1.0, None]),
    "nullable": pd.Series([1, None], dtype="Float64"),
    "categorical": pd.Categorical([1, None]),
    "pandas over Arrow": pd.Series(pd.arrays.ArrowExtensionArray(ENCODED)),
}
ENTRY_POINTS = {
    "point": WEIGHTED_SUM,
    "row of a batch": lambda vector: WEIGHTED_SUM([[1.0, 2.0], vector]),
    "value in a dict": lambda vector: WEIGHTED_SUM({x: vector, y: 1.0}),
    "direction": lambda vector: WEIGHTED_SUM.compile().jvp([1.0, 2.0], vector),
    "parameter": lambda vector: RESIDUAL([1.0], p=vector),
    "start": lambda vector: sj.minimize(WEIGHTED_SUM, vector, maxiter=0),
    "data": lambda vector: sj.least_squares(RESIDUAL, [1.0], data={p: vector}),
    "sigma": lambda vector: sj.least_squares(RESIDUAL, [1.0], data={p: [1, 2]}, sigma=vector),
    "bounds": lambda vector: sj.minimize(
        WEIGHTED_SUM, [0, 0], bounds={"lb": vector, "ub": 9}, maxiter=0
    ),
    "taylor": lambda vector: WEIGHTED_SUM.taylor(vector, 1),
    "check_gradient": lambda vector: sj.check_gradient(WEIGHTED_SUM, vector),
    "polynomial": lambda vector: sj.polynomial([vector]),
}


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_null_raises(entry_point):
    evaluate = ENTRY_POINTS[entry_point]
    evaluate([1.0, 2.0])  # installs any fast path
    for vector in VECTORS.values():
        with pytest.raises(sj.SymjacError, match=r"(masked|missing) (value|coefficient)"):
            evaluate(vector)


@pytest.mark.parametrize(
    "batch",
    [
        [np.ma.array([1, 2]), MASKED],
        pd.DataFrame({0: pd.Categorical([1, None]), 1: [1, 2]}),
        pl.Series([[1.0, 2.0], [1.0, None]], dtype=pl.Array(pl.Float64, 2)),
        pa.array([[1.0, 2.0], [1.0, None]]),
        pa.array([{"x": 1, "y": 2}, None]),
        np.ma.array([(1, 2), (3, 4)], [("x", float), ("y", float)], mask=[(0, 0), (0, 1)]),
    ],
    ids=lambda batch: type(batch).__name__,
)
def test_null_in_batch_is_named_by_row(backend, batch):
    compiled = WEIGHTED_SUM.compile(backend)
    compiled([[1.0, 2.0], [3.0, 4.0]])  # installs the fast path
    with pytest.raises(sj.SymjacError, match=r"(masked|missing) value in row 1"):
        compiled(batch)
