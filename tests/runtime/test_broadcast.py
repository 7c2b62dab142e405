import tracemalloc

import numpy as np
import pandas as pd
import pytest
import sympy as sp

import symjac as sj
from symjac.codegen.numpy import support
from symjac.runtime import dispatch

x, y, a = sp.symbols("x y a")
i, N = sp.symbols("i N", integer=True)
T, V, M = (
    sp.IndexedBase("T", shape=(N,)),
    sp.IndexedBase("V", shape=(N,)),
    sp.MatrixSymbol("M", 2, 2),
)
EXPR = a * sp.sin(x * M[0, 1]) + M[1, 0] ** 2 + sp.Sum(sp.exp(x * T[i]) * V[i] ** 2, (i, 0, N - 1))
CORE_SHAPES = {"x": (), "M": (2, 2), "V": (3,), "a": (), "T": (3,), "v": (8,)}


def compute_reference(x, M, V, a, T, v):
    """Return the value, the gradient and the directional derivative along `v`."""
    exponential, cosine_term = np.exp(x * T), a * np.cos(x * M[0, 1])
    partial_x = cosine_term * M[0, 1] + (T * exponential) @ V**2
    gradient = np.array([partial_x, 0, cosine_term * x, 2 * M[1, 0], 0, *(2 * exponential * V)])
    return a * np.sin(x * M[0, 1]) + M[1, 0] ** 2 + exponential @ V**2, gradient, gradient @ v


def draw_batch_shape(rng, full_shape):
    shape = [length if rng.random() < 0.4 else 1 for length in full_shape]
    return tuple(shape[rng.integers(len(shape) + 1) // 2 :]) if rng.random() < 0.8 else ()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("layout", "layout_seed"), [("unblocked", 5), ("blocked", 9), ("outer loop", 8)]
)
def test_arguments_broadcast_over_any_batch_axes(backend, layout, layout_seed, seed, monkeypatch):
    if layout != "unblocked":
        monkeypatch.setattr(dispatch, "MAX_UNBLOCKED_LENGTH", 0)
        monkeypatch.setitem(support.NAMESPACE, "block_length", lambda *costs: 2)
    if layout == "outer loop":
        monkeypatch.setattr(dispatch, "MAX_BLOCK_SIZE", 0)
    rng = np.random.default_rng([seed, layout_seed])
    full_shape = [(2, 3), (2, 2, 2), (3, 1, 2), (2, 33), (2, 0, 3)][seed]
    batches = {name: draw_batch_shape(rng, full_shape) for name in CORE_SHAPES}
    compiled = sj.Function(EXPR, [x, M, V]).compile(backend)
    for _ in range(2):  # the second call takes the fast path
        arguments = {
            name: rng.normal(size=batches[name] + CORE_SHAPES[name]) for name in CORE_SHAPES
        }
        point, parameters = ({k: arguments[k] for k in names} for names in ("xMV", "aT"))
        actual = (
            *compiled.value_and_gradient(point, **parameters),
            compiled.jvp(point, arguments["v"], **parameters),
        )
        value_batch = np.broadcast_shapes(*(batches[name] for name in "xMVaT"))
        batch = np.broadcast_shapes(*batches.values())
        assert [np.shape(part) for part in actual] == [value_batch, (*value_batch, 8), batch]
        expanded = {
            name: np.broadcast_to(arguments[name], batch + CORE_SHAPES[name])
            for name in CORE_SHAPES
        }
        for index in np.ndindex(*batch):
            expected = compute_reference(**{name: array[index] for name, array in expanded.items()})
            for part, core_shape, value in zip(actual, [(), (8,), ()], expected, strict=True):
                part = np.broadcast_to(part, batch + core_shape)
                np.testing.assert_allclose(part[index], value, rtol=1e-11, atol=1e-13)


def evaluate_grid(compiled, x_values, y_values):
    """Return the values on the grid, and the peak memory use in bytes."""
    compiled({x: x_values[:, None], y: y_values})
    tracemalloc.start()
    values = compiled({x: x_values[:, None], y: y_values})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return values, peak


def test_grid_peak_memory_is_near_result_size(backend):
    coordinates = np.linspace(0, 1, 1000)
    values, peak = evaluate_grid(
        sj.Function((x + y) * (x - y), [x, y]).compile(backend), coordinates, coordinates
    )
    assert peak < 1.3 * values.nbytes
    np.testing.assert_allclose(values, coordinates[:, None] ** 2 - coordinates**2, atol=1e-15)


def test_grid_over_long_data_does_not_materialize_a_full_axis(backend):
    f = sj.Function(sp.Sum(sp.Abs(x - y * T[i]) * sp.sqrt(y + T[i]), (i, 0, N - 1)), [x, y])
    x_values, y_values, data = (np.linspace(0, 1, length) for length in (2, 100, 100_000))
    values, peak = evaluate_grid(f.compile(backend).bind(T=data), x_values, y_values)
    assert peak < len(y_values) * data.nbytes / 2
    assert values[1, 7] == pytest.approx(
        np.abs(1 - y_values[7] * data) @ np.sqrt(y_values[7] + data)
    )


def test_fast_path_validates_mapping_points(backend):
    compiled = sj.Function(x - 2 * y, [x, y]).compile(backend)
    for point in ({x: 1.0, y: 2.0}, {y: 2, x: 1}, {"y": 2.0, x: 1.0}, {"x": 1.0, "y": 2.0}):
        assert compiled(point) == compiled(point) == compiled([1.0, 2.0]) == compiled(point) == -3
    assert compiled({"x": [1.0, 2.0], "y": 2.0}).tolist() == [-3, -2]
    for point, message in (
        ({"x": 1.0, "y": 2.0, "z": 3.0}, "gives z"),
        ({"x": 1.0, "z": 2.0}, "gives z"),
        ({"x": 1.0}, "no value for the variable y"),
        ({"x": 1.0, "y": 2.0, x: 3.0}, "gives x twice"),
        ({"x": 1.0, "y": None}, "y has a missing value"),
        ({"x": [1.0, 2.0], "y": [1.0, 2.0, 3.0]}, r"x has \(2,\), y has \(3,\)"),
    ):
        compiled({"x": 1.0, "y": 2.0})
        with pytest.raises(sj.SymjacError, match=message):
            compiled(point)


@pytest.mark.parametrize("row_count", [3, 20_000])
@pytest.mark.parametrize("dtype", [float, int, "Float64", object])
def test_dataframe_is_read_by_label(backend, row_count, dtype):
    table = pd.DataFrame({"y": np.arange(row_count), "x": 1}).astype({"y": dtype})
    compiled = sj.Function(x - 2 * y, [x, y]).compile(backend)
    np.testing.assert_array_equal(compiled(table), 1 - 2 * np.arange(row_count))
    assert compiled(table.iloc[2]) == -3
    by_symbol = table.rename(columns={"x": x, "y": y})
    assert compiled(by_symbol)[2] == compiled(by_symbol.iloc[2]) == -3


def test_mismatched_pandas_indexes_raise_at_every_entry_point():
    b = sp.Symbol("b")
    first, other = pd.Series([1.0, 2]), pd.Series([20.0, 10], index=[1, 0])
    compiled = sj.Function(x * a - b, [x]).compile()
    for call in (
        lambda: compiled({x: first}, a=other, b=0),
        lambda: compiled.bind(a=other, b=0)(first.to_frame("x")),
        lambda: sj.Function(x * a, x)(first, a=other),
        lambda: compiled.bind(a=first).bind(b=other),
        lambda: sj.least_squares(compiled.bind(a=first), [1.0], data={b: other}),
        lambda: sj.least_squares(compiled, [1.0], data={a: first, b: first}, sigma=other),
    ):
        with pytest.raises(sj.SymjacError, match="different pandas indexes"):
            call()
    assert compiled.bind(a=other, b=0)({x: first}, a=first).tolist() == [1, 4]
    assert sj.Function(x * a + y, [x, y])(pd.Series({"y": 1, "x": 2}), a=other).tolist() == [41, 21]


@pytest.mark.parametrize("shape", [(1,), (3,), (3, 1), (1, 1), (2, 3)])
def test_mutation_of_bound_array_is_visible(backend, shape):
    values = np.ones(shape, order="F")
    compiled = sj.Function(a * x, x).compile(backend).bind(a=values)
    for value in (1, 5, 7):
        values[...] = value
        np.testing.assert_array_equal(compiled(2.0), np.full(shape, 2.0 * value), strict=True)


def test_index_bounds_are_validated_across_batch_axes(backend):
    k, j = sp.symbols("k j", integer=True)
    compiled = sj.Function(x * y * T[k + j], [x, y]).compile(backend).bind(T=[1.0, 2, 3])
    point, v = {x: [[[1.0]], [[2.0]]], y: 1.0}, np.ones((5, 1, 1, 1, 2))
    assert compiled.jvp(point, v, k=[[0], [1]], j=[0, 1])[4, 1].tolist() == [[3, 6], [6, 9]]
    with pytest.raises(sj.SymjacError, match="index 3"):
        compiled.jvp(point, v, k=[[0], [1]], j=[0, 2])


def test_empty_batch_does_not_cache_bounds_check(backend):
    compiled = sj.Function(sp.Sum(V[i + 1], (i, 0, N - 1)), V).compile(backend)
    assert compiled(np.ones((0, 3))).shape == (0,)
    with pytest.raises(sj.SymjacError, match="index 3 is outside V"):
        compiled(np.ones(3))
