"""Loops at sizes that cross vectors, tiles and chunks, on arrays of every layout."""

import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal

import symjac as sj
from symjac.codegen.llvm.backend import schedule_loop_nest
from symjac.lowering.method import Method
from tests.codegen.llvm.execution import call_native
from tests.differential.programs import generate_arguments, generate_scalable_programs

i, j, n, N = sp.symbols("i j n N", integer=True)
w, X = sp.IndexedBase("w", shape=(n,)), sp.IndexedBase("X", shape=(N, n))
y = sp.IndexedBase("y", shape=(N,))
SUM_OF_SQUARES = sp.Sum((sp.Sum(X[i, j] * w[j], (j, 0, n - 1)) - y[i]) ** 2, (i, 0, N - 1))

LAYOUTS = {
    "contiguous": np.array,
    "column_major": np.asfortranarray,
    "strided": lambda array: np.repeat(array, 2, -1)[..., ::2],
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "column_slice": lambda array: np.concatenate([array, array], -1)[..., : array.shape[-1]],
    "unaligned": lambda array: np.frombuffer(b" " + array.tobytes(), offset=1).reshape(array.shape),
}


def draw_native_function(has_matrices, seed):
    """Return the first random function from `seed` whose tested methods all have a native form."""
    for program in generate_scalable_programs(seed, has_matrices):
        f = sj.Function(program.expr, program.variables)
        methods = [Method.VALUE_AND_JACOBIAN]
        if not f.shape:
            methods.append(Method.HESSIAN)
        if all(
            schedule_loop_nest(f.compile("native").kernel_cache.get_program(method))
            for method in methods
        ):
            return f, program


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("has_matrices", [False, True])
def test_random_models_agree_with_numpy(has_matrices, seed, tiny_chunks, monkeypatch):
    monkeypatch.setattr("symjac.codegen.llvm.cost_model.WIDE_ROW_LENGTH", 15)
    monkeypatch.setattr("symjac.codegen.llvm.backend.MAX_PRODUCTS_PER_ROW", np.inf)  # never BLAS
    f, program = draw_native_function(has_matrices, seed)
    rng = np.random.default_rng(seed)
    for size, batch in ((11, ()), (19, ()), (3, (21,)), (17, (3,))):
        point, parameters = generate_arguments(f, program, size, rng)
        point = {
            variable: value + rng.uniform(-0.01, 0.01, batch + value.shape)
            for variable, value in point.items()
        }
        native, reference = (f.compile(backend).bind(parameters) for backend in ("native", "numpy"))
        methods = ["value_and_jacobian"]
        if not f.shape and size < 12:
            methods.append("hessian")
        for method in methods:
            actual = call_native(getattr(native, method), point)
            expected = getattr(reference, method)(point)
            if method == "hessian":
                actual, expected = [actual], [expected]
            for a, b in zip(actual, expected, strict=True):
                assert_allclose(a, b, 1e-8, 1e-10 * max(np.abs(b).max(initial=0), 1))


def test_batches_of_every_length(target, tiny_chunks):
    x = sp.symbols("x:11")
    compiled = sj.Function([x[0] * x[10], 3, sp.sin(x[4])], x).compile("native")
    for count in (*range(20), 1001):
        points = np.random.default_rng(count).random((count, 11))
        expected = np.zeros((count, 3, 11))
        expected[:, 0, [0, 10]], expected[:, 2, 4] = points[:, [10, 0]], np.cos(points[:, 4])
        assert_allclose(compiled.jacobian(points), expected, 1e-15)


def test_batches_of_narrow_rows(target):
    compiled = sj.Function(sp.Sum(w[i] ** 2, (i, 0, n - 1)), w).compile("native")
    for columns in range(1, 10):
        points = np.random.default_rng(columns).normal(size=(601, columns))
        for name, layout in LAYOUTS.items():
            assert_array_equal(compiled.gradient(layout(points)), 2 * points, name)


@pytest.mark.parametrize("columns", [2, 3, 4])
def test_batches_of_few_variables(columns, target):
    x = sp.symbols(f"x:{columns}")
    compiled = sj.Function(sum(symbol**2 for symbol in x), x).compile("native")
    points = np.random.default_rng(0).normal(size=(603, columns))
    for layout in (np.array, np.asfortranarray):
        assert_array_equal(compiled.gradient(layout(points)), 2 * points)


def test_short_sums_of_every_length(target):
    compiled = sj.Function(sp.Sum(w[i] ** 2, (i, 0, n - 1)), w).compile("native")
    for size in range(1, 70):
        assert compiled(np.arange(1.0, size + 1)) == size * (size + 1) * (2 * size + 1) // 6


def test_results_are_bitwise_equal_across_layouts(target):
    rng = np.random.default_rng(0)
    A, b, point = rng.normal(size=(603, 11)), rng.normal(size=603), rng.normal(size=11)
    compiled = sj.Function(SUM_OF_SQUARES, w).compile("native")
    expected = compiled.gradient(point, X=A, y=b)
    assert_allclose(expected, 2 * (A @ point - b) @ A)
    for name, layout in LAYOUTS.items():
        assert_array_equal(
            compiled.gradient(layout(point), X=layout(A), y=layout(b)), expected, name
        )


def test_matrix_batch_in_every_layout():
    M = sp.MatrixSymbol("M", 3, 5)
    compiled = sj.Function(sp.Trace(M.T * M), M).compile("native")
    points = np.random.default_rng(0).normal(size=(50, 3, 5))
    for name, layout in LAYOUTS.items():
        assert_array_equal(compiled.gradient(layout(points)), 2 * points, name)


@pytest.mark.parametrize("shape", [(1, 5), (3, 200), (30, 15), (30, 45), (30, 95), (30, 97)])
def test_wide_rows_and_few_rows(shape, tiny_chunks):
    rng = np.random.default_rng(0)
    A, b, point = rng.normal(size=shape), rng.normal(size=shape[0]), rng.normal(size=shape[1])
    compiled = sj.Function(SUM_OF_SQUARES, w).compile("native").bind(X=A, y=b)
    assert_allclose(compiled.gradient(point), 2 * (A @ point - b) @ A)
    unused = sp.Symbol("unused")
    scores = sj.vector(sp.Sum(X[i, j] * w[j], (j, 0, n - 1)), (i, 0, N - 1))
    compiled = sj.Function(scores, [w, unused]).compile("native").bind(X=A)
    assert_array_equal(compiled.jacobian({w: point, unused: 1.0}), np.pad(A, ((0, 0), (0, 1))))


@pytest.mark.parametrize("shape", [(0, 3), (4, 0), (0, 0)])
def test_empty_ranges(shape):
    compiled = sj.Function(SUM_OF_SQUARES, w).compile("native")
    value, gradient = compiled.value_and_gradient(
        np.ones(shape[1]), X=np.ones(shape), y=np.ones(shape[0])
    )
    assert value == shape[0]
    assert_array_equal(gradient, np.zeros(shape[1]))


def test_stencil_crosses_chunk_boundaries(target, tiny_chunks):
    periodic_sum = sp.Sum(w[i] * w[sp.Mod(i + 3, n)], (i, 0, n - 1))
    adjacent_sum = sp.Sum(sp.cos(w[i + 1] - w[i]), (i, 0, n - 2))
    compiled = sj.Function(periodic_sum + adjacent_sum + w[0] ** 2, w).compile("native")
    for size in (1, 2, 9, 500):
        point = np.random.default_rng(size).normal(size=size)
        expected = np.roll(point, 3) + np.roll(point, -3)
        expected += np.diff(np.sin(np.diff(point)), prepend=0, append=0)
        expected[0] += 2 * point[0]
        assert_allclose(compiled.gradient(point), expected, 1e-12, 1e-14)


def compute_banded_hessian(point):
    """Return the Hessian of the sum of w[i]² w[i + 1]."""
    superdiagonal = np.diag(2 * point[:-1], 1)
    return np.diag(np.append(2 * point[1:], 0)) + superdiagonal + superdiagonal.T


@pytest.mark.parametrize("weight", [0, 1])
def test_hessian_bands_accumulate_without_temporary(weight, tiny_chunks, monkeypatch):
    monkeypatch.setattr("symjac.codegen.llvm.entry.MIN_CALLOC_ELEMENTS", 1000)
    adjacent_sum = sp.Sum(w[i] ** 2 * w[i + 1], (i, 0, n - 2))
    dense = weight * sp.Sum(w[i], (i, 0, n - 1)) ** 2
    compiled = sj.Function(adjacent_sum + dense, w).compile("native")
    for shape in ((1,), (7,), (300,), (9, 7), (1, 7), (3, 100)):
        points = np.random.default_rng(0).normal(size=shape)
        assert_allclose(
            compiled.hessian(points),
            np.apply_along_axis(compute_banded_hessian, -1, points) + 2 * weight,
        )
    point = np.ones(300)
    tracemalloc.start()
    result = compiled.hessian(point)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * result.nbytes


def test_strided_scatter_leaves_other_elements_zero(target):
    pairs = sp.Sum(w[3 * i] * w[3 * i + 2] ** 2, (i, 0, N - 1))
    compiled = sj.Function(pairs, w).compile("native")
    for count in range(1, 19):
        point = np.random.default_rng(count).normal(size=3 * count)
        expected = np.zeros_like(point)
        expected[::3], expected[2::3] = point[2::3] ** 2, 2 * point[::3] * point[2::3]
        assert_allclose(compiled.gradient(point, N=count), expected)


def test_lane_strides_that_cancel_across_axes():
    M = sp.IndexedBase("M", shape=(4, 3))
    term = sp.Piecewise((M[i, 7 - 3 * i] ** 2, sp.Eq(i, 2)), (0, True))
    compiled = sj.Function(sp.Sum(term, (i, 0, n - 1)), M).compile("native")
    point = np.arange(12.0).reshape(4, 3)
    assert_array_equal(compiled.gradient(point, n=4), 14 * (point == 7))


def test_scatter_accumulates_duplicate_indices_in_one_vector(target, tiny_chunks):
    group = sp.IndexedBase("group", shape=(N,))
    compiled = sj.Function(sp.Sum(w[group[i]] * y[i], (i, 0, N - 1)), w).compile("native")
    rng = np.random.default_rng(0)
    groups, weights = rng.integers(3, size=1000), rng.normal(size=1000)
    actual = compiled.gradient(np.zeros(3), group=groups, y=weights)
    assert_allclose(actual, np.bincount(groups, weights))


def test_long_basic_blocks_are_split_inside_and_outside_loops(target, monkeypatch):
    monkeypatch.setattr("symjac.codegen.llvm.ir_builder.MAX_BLOCK_INSTRUCTIONS", 8)
    x = sp.symbols("x:20")
    compiled = sj.Function(sum(a * b**2 for a, b in pairwise(x)), x).compile("native")
    points = np.random.default_rng(0).random((11, 20))
    expected = np.pad(points[:, 1:] ** 2, ((0, 0), (0, 1)))
    expected[:, 1:] += 2 * points[:, 1:] * points[:, :-1]
    assert_allclose(compiled.gradient(points), expected)
    assert_allclose(compiled.gradient(points[0]), expected[0])
    assert "callbr" in compiled.source
