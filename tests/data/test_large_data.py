"""Memory-mapped and Dask data give the same results as in-memory data."""

import pickle
import tracemalloc
import weakref

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal

import symjac as sj
from symjac.data import chunk_evaluator, chunks, dataset
from symjac.gc_pause import pause_gc

da = pytest.importorskip("dask.array")

a, k, c, t, y = sp.symbols("a k c t y")
i, j, N = sp.symbols("i j N", integer=True)
RESIDUAL = sj.Function(a * sp.exp(-k * t) + c - y, [a, k, c])
LOSS = sj.Function((a * sp.exp(-k * t) + c - y) ** 2, [a, k, c])
START, ROW_COUNT = [2.0, 1.0, 0.0], 1500
rng = np.random.default_rng(0)
TIMES = rng.uniform(0, 4, ROW_COUNT).astype("f4")
SIGMA = rng.uniform(1, 3, ROW_COUNT).astype("f4")
COUNTS = (300 * np.exp(-1.3 * TIMES) + 50 + SIGMA * rng.standard_t(3, ROW_COUNT)).astype("i2")
DATA = {t: TIMES, y: COUNTS}
GROUPS = rng.integers(0, 120, ROW_COUNT)


def create_memmap(directory, array):
    path = directory / f"{len(list(directory.iterdir()))}.npy"
    np.save(path, array)
    return np.load(path, mmap_mode="r")


@pytest.fixture(params=["mapped", "dask"])
def to_out_of_core(request, tmp_path, monkeypatch):
    """A function that moves arrays out of core, with a chunk size that gives several chunks."""
    monkeypatch.setattr(chunks, "CHUNK_ELEMENT_COUNT", 1024)
    monkeypatch.setattr(dataset, "CHUNK_ELEMENT_COUNT", 1024)

    def convert_value(value):
        if isinstance(value, dict):
            return {key: convert_value(column) for key, column in value.items()}
        if request.param == "mapped":
            return create_memmap(tmp_path, value)
        return da.from_array(value, 700)

    with pytest.importorskip("dask").config.set(scheduler="synchronous"):
        yield convert_value


def assert_same_fit(fit, expected):
    assert fit.streamed and not expected.streamed
    assert (fit.status, fit.dof, fit.flags) == (expected.status, expected.dof, expected.flags)
    for name in ("x", "fun", "rss", "robust_rss", "stderr"):
        assert_allclose(getattr(fit, name), getattr(expected, name), rtol=1e-8, err_msg=name)


@pytest.mark.parametrize(
    "rule",
    [None, sj.LBFGS(), sj.Newton("products"), sj.Newton("sparse"), sj.AdaptiveDescent(1e-6)],
    ids=repr,
)
def test_full_batch_rules_match_in_memory(backend, to_out_of_core, rule):
    f, options = LOSS.compile(backend), {"rule": rule, "maxiter": 6}
    result = sj.minimize(f, START, data=to_out_of_core(DATA), **options)
    expected = sj.minimize(f, START, data=DATA, **options)
    assert_allclose([*result.x, result.fun], [*expected.x, expected.fun], rtol=1e-8)


@pytest.mark.parametrize("rule", [None, sj.Adam(0.1), sj.Momentum(1e-7)], ids=repr)
@pytest.mark.parametrize("solve", [sj.minimize, sj.least_squares])
def test_mini_batches_match_in_memory(backend, to_out_of_core, rule, solve):
    f, out_of_core = (
        (LOSS if solve is sj.minimize else RESIDUAL).compile(backend),
        to_out_of_core(DATA),
    )
    options = {"rule": rule, "batch_size": 64, "epochs": 2, "rng": 3}
    options["shuffle"] = isinstance(out_of_core[t], np.memmap)
    expected = solve(f, START, data=DATA, **options)
    assert_allclose(solve(f, START, data=out_of_core, **options).x, expected.x, rtol=1e-9)


@pytest.mark.parametrize("loss", ["linear", "huber", "cauchy"])
def test_fit_and_standard_errors_match_in_memory(backend, to_out_of_core, loss):
    f, start, options = RESIDUAL.compile(backend), [280, 1, 40], {"loss": loss, "f_scale": 2}
    fit = sj.least_squares(
        f, start, data=to_out_of_core(DATA), sigma=to_out_of_core(SIGMA), **options
    )
    expected = sj.least_squares(f, start, data=DATA, sigma=SIGMA, **options)
    assert fit.success
    assert_same_fit(fit, expected)
    assert "std. error" in repr(fit)
    assert not {"residuals", "_jacobian", "sigma"} & vars(fit).keys()
    for name in ("residuals", "jacobian", "sigma"):
        assert_allclose(getattr(fit, name), getattr(expected, name), rtol=1e-7, atol=1e-7)


def test_two_output_fit_with_bounds_or_newton_matches_in_memory(backend, to_out_of_core):
    f = sj.Function([a * sp.exp(-k * t) + c - y, c - 40], [a, k, c]).compile(backend)
    for options in ({"bounds": {k: (0, 1.2)}}, {"rule": sj.Newton()}):
        fit = sj.least_squares(f, [280, 1, 40], data=to_out_of_core(DATA), sigma=[1, 9], **options)
        assert_same_fit(fit, sj.least_squares(f, [280, 1, 40], data=DATA, sigma=[1, 9], **options))


def test_ill_conditioned_fit_is_accurate(backend, to_out_of_core):
    """J's condition number is about 10⁸, so standard errors from JᵀJ would have no accuracy."""
    p = sp.symbols("p:5")
    f = sj.Function(sum(p[n] * t**n for n in range(5)) - y, p).compile(backend)
    times = np.linspace(20, 21, ROW_COUNT)
    values = np.sin(6 * times)
    fit = sj.least_squares(f, np.zeros(5), data=to_out_of_core({t: times, y: values}))
    series = np.polynomial.Polynomial.fit(times, values, 4)
    assert_allclose(fit.x, series.convert().coef, rtol=1e-5)
    centred = np.polyfit(times - 20.5, values, 4, cov=True)[1]
    assert_allclose(fit.stderr[4], np.sqrt(centred[0, 0]), rtol=1e-5)


@pytest.mark.parametrize("form", [None, "products"])
def test_group_indexed_fit_matches_group_means(backend, to_out_of_core, form):
    level, group = sp.IndexedBase("level", shape=(120,)), sp.Symbol("group", integer=True)
    f = sj.Function(level[group] - y, level).compile(backend)
    rule, sizes = sj.LevenbergMarquardt(form), np.bincount(GROUPS)
    fit = sj.least_squares(f, np.zeros(120), rule, data=to_out_of_core({group: GROUPS, y: COUNTS}))
    assert fit.success and fit.streamed and fit.form == (form or "sparse")
    assert_allclose(fit.x, np.bincount(GROUPS, COUNTS) / sizes)
    if form != "products":
        assert_allclose(fit.stderr, np.sqrt(fit.rss / (ROW_COUNT - 120) / sizes))
    with pytest.raises(IndexError, match="120 is outside level"):
        sj.least_squares(f, np.zeros(120), data=to_out_of_core({group: GROUPS + 1, y: COUNTS}))


def test_matrix_expressions_match_closed_form(backend, to_out_of_core):
    A, b, w = sp.MatrixSymbol("A", N, 2), sp.MatrixSymbol("b", N, 1), sp.MatrixSymbol("w", 2, 1)
    table, error = np.c_[TIMES, SIGMA], A * w - b
    out_of_core, exact = to_out_of_core({A: table, b: COUNTS[:, None]}), table.astype(float)
    fit = sj.least_squares(sj.Function(error, w).compile(backend), [0, 0], data=out_of_core)
    assert fit.streamed
    assert_allclose(fit.x, np.linalg.lstsq(exact, COUNTS)[0])
    ridge = np.linalg.solve(exact.T @ exact + ROW_COUNT * np.eye(2), COUNTS @ exact)
    f = sj.Function(error.T * error / N + w.T * w, w).compile(backend)
    assert_allclose(sj.minimize(f, [0, 0], data=out_of_core).x, ridge)


def test_non_additive_objective_loads_data_or_raises(backend, to_out_of_core, monkeypatch):
    z = sp.IndexedBase("z", shape=(N,))
    f = sj.Function(sp.log(sp.Sum((z[i + 1] - a * z[i]) ** 2, (i, 0, N - 2))), a).compile(backend)
    exact, out_of_core = TIMES.astype(float), to_out_of_core({z: TIMES})
    expected = exact[1:] @ exact[:-1] / (exact[:-1] @ exact[:-1])
    assert_allclose(sj.minimize(f, 0.5, data=out_of_core).x, expected)
    monkeypatch.setattr(dataset, "MAX_COPY_SIZE", 1000)
    with pytest.raises(sj.SymjacError, match=r"not a sum .* float64 copy"):
        sj.minimize(f, 0.5, data=out_of_core)


def test_missing_value_error_names_first_row(to_out_of_core):
    times = TIMES.copy()
    times[[1234, 1450]] = np.nan
    with pytest.raises(sj.SymjacError, match=r"column t has a missing value .* row 1234;"):
        sj.minimize(LOSS, START, data=to_out_of_core({t: times, y: COUNTS}))


def test_pickle_of_streamed_fit_omits_data(to_out_of_core):
    out_of_core = to_out_of_core(DATA)
    fit = sj.least_squares(RESIDUAL, [280, 1, 40], data=out_of_core, sigma=to_out_of_core(SIGMA))
    assert len(pickle.dumps(fit)) < TIMES.nbytes
    saved = pickle.loads(pickle.dumps(fit))
    assert saved.summary() == fit.summary()
    with pytest.raises(sj.SymjacError, match="resume=fit"):
        saved.residuals  # noqa: B018
    resumed = sj.least_squares(
        RESIDUAL, None, data=out_of_core, sigma=SIGMA, resume=saved, maxiter=0
    )
    assert_array_equal(resumed.residuals, fit.residuals)


def test_memory_does_not_grow_with_mapped_rows(backend, tmp_path):
    def measure_peak_memory(repeat_count):
        out_of_core = {
            key: create_memmap(tmp_path, np.tile(x, repeat_count)) for key, x in DATA.items()
        }
        options = {"x0": [280, 1, 40], "data": out_of_core, "maxiter": 2}
        runs = [
            lambda: sj.minimize(LOSS.compile(backend), **options),
            lambda: repr(
                sj.least_squares(RESIDUAL.compile(backend), sigma=out_of_core[y], **options)
            ),
            lambda: sj.minimize(LOSS.compile(backend), batch_size=32, rng=0, **options),
        ]
        for run in runs:
            tracemalloc.start()
            run()
            yield tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()

    growth = -np.subtract(list(measure_peak_memory(100)), list(measure_peak_memory(700))) / (
        600 * ROW_COUNT
    )
    assert (growth < [1, 1, 9]).all()  # Bytes per row; the shuffle permutation takes 8.


def test_chunked_in_memory_fit_snapshots_data(backend):
    f, tiled_data = RESIDUAL.compile(backend), {key: np.tile(x, 150) for key, x in DATA.items()}
    fit, short = (sj.least_squares(f, [280, 1, 40], data=d) for d in (tiled_data, DATA))
    tiled_data[y][:] = 0
    assert_allclose(fit.x, short.x, rtol=1e-10)
    assert_allclose(fit.residuals, np.tile(short.residuals, 150), atol=1e-7)
    assert_allclose(fit.stderr**2 * fit.dof, short.stderr**2 * short.dof)


def test_dask_columns_accept_any_chunking():
    is_selected = TIMES > 1
    dask_data = da.from_array(TIMES, 100)
    times, counts = dask_data[dask_data > 1], COUNTS[is_selected]
    expected = sj.least_squares(RESIDUAL, [280, 1, 40], data={t: TIMES[is_selected], y: counts})
    for column in (counts, da.from_array(counts, ((0, 7, 0, len(counts) - 7),))):
        fit = sj.least_squares(RESIDUAL, [280, 1, 40], data={t: times, y: column})
        assert_same_fit(fit, expected)
    assert np.isnan(times.shape[0])


@pytest.mark.parametrize("item", ["n/a", None, np.ma.masked])
def test_invalid_value_in_dask_chunk_reports_global_row(item):
    column = np.ma.array(COUNTS) if item is np.ma.masked else COUNTS.astype(object)
    column[1234] = item
    with pytest.raises(sj.SymjacError, match=r"column y has .* in row 1234"):
        sj.minimize(LOSS, START, data={t: TIMES, y: da.from_array(column, 500, asarray=False)})


def test_dask_frame_matches_pandas():
    pytest.importorskip("pyarrow")
    frame = pytest.importorskip("pandas").DataFrame({"t": TIMES, "y": COUNTS, "note": "text"})
    frame = frame.astype({"y": "Int16"})
    dask_data = pytest.importorskip("dask.dataframe").from_pandas(frame, npartitions=3)
    fit = sj.least_squares(RESIDUAL, [280, 1, 40], data=dask_data[dask_data.t > 1])
    assert_same_fit(fit, sj.least_squares(RESIDUAL, [280, 1, 40], data=frame[frame.t > 1]))


class RecordingRule:
    """A rule that leaves x unchanged and records the rows and the value of each batch."""

    def __init__(self):
        self.rows, self.values = [], []

    def init(self, x):
        return None

    def step(self, x, state, objective):
        self.rows += objective.rows.tolist()
        self.values.append(objective(x))
        return x, state


def test_dask_epoch_visits_each_row_and_chunk_once_in_seeded_order():
    reads = []

    def record_read(chunk):
        reads.append(1)
        return chunk

    times = da.from_array(TIMES, 400).map_blocks(record_read, meta=TIMES[:0])
    options = {"data": {t: times, y: COUNTS}, "batch_size": 64, "epochs": 1, "gtol": 0}
    first, second, other = RecordingRule(), RecordingRule(), RecordingRule()
    result = sj.minimize(LOSS, START, first, rng=0, **options)
    assert len(reads) == 3 * 4  # Validation, the initial evaluation and the epoch.
    sj.minimize(LOSS, START, second, rng=0, **options)
    sj.minimize(LOSS, START, other, rng=1, **options)
    assert sorted(first.rows) == list(range(ROW_COUNT))
    assert first.rows == second.rows != other.rows
    assert_allclose(sum(first.values), result.fun)


@pytest.fixture(scope="module")
def cluster():
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        yield cluster


def test_cluster_matches_in_memory_and_recovers_from_worker_loss(backend, cluster):
    distributed = pytest.importorskip("distributed")
    f, loss, start = RESIDUAL.compile(backend), LOSS.compile(backend), [280, 1, 40]
    with distributed.Client(cluster) as client:
        client.wait_for_workers(2)  # The previous test's lost worker may still be restarting.
        client.run(lambda: chunk_evaluator._deserialize_evaluator.cache_clear())
        dask_data = {key: da.from_array(x, 400).persist() for key, x in DATA.items()}
        expected = sj.least_squares(f, start, data=dask_data, sigma=SIGMA)
        assert_same_fit(expected, sj.least_squares(f, start, data=DATA, sigma=SIGMA))
        deserialization_counts = client.run(
            lambda: chunk_evaluator._deserialize_evaluator.cache_info().misses
        )
        assert max(deserialization_counts.values()) == 1

        options = {"rule": sj.Adam(0.1), "batch_size": 100, "epochs": 1, "shuffle": False}
        result = sj.minimize(loss, start, data=dask_data, **options)
        assert_allclose(result.x, sj.minimize(loss, start, data=DATA, **options).x)

        def kill_worker(iterate):
            if iterate.nit == 2:
                worker_address = next(
                    iter(client.who_has(distributed.futures_of(dask_data[t])).values())
                )[0]
                nanny = next(
                    x for x in cluster.workers.values() if x.worker_address == worker_address
                )
                killed_workers.append(worker_address)
                client.sync(nanny.process.process.kill)

        killed_workers = []
        fit = sj.least_squares(f, start, data=dask_data, sigma=SIGMA, callback=kill_worker)
        assert killed_workers and killed_workers[0] not in client.nthreads()
        assert_array_equal(fit.x, expected.x)
        assert_array_equal(fit.cov, expected.cov)


def test_per_row_bound_array_works_with_streamed_data(backend, tmp_path):
    rows = 140_000
    X, Y = sp.IndexedBase("X", shape=(N, 2)), sp.IndexedBase("Y", shape=(N,))
    Z = sp.IndexedBase("Z", shape=(N,))
    error = sp.Sum(X[i, j], (j, 0, 1)) * a + k * Z[i] - Y[i]
    design, extra = rng.normal(size=(rows, 2)), rng.normal(size=rows)
    data = {Y: create_memmap(tmp_path, 3 * design.sum(1) - extra)}
    for solve, expr in (
        (sj.least_squares, sj.vector(error, (i, 0, N - 1))),
        (sj.minimize, sp.Sum(error**2, (i, 0, N - 1))),
    ):
        f = sj.Function(expr, [a, k]).compile(backend).bind(X=design, Z=extra)
        assert_allclose(solve(f, [0, 0], data=data).x, [3, -1])


@pytest.mark.parametrize("solve", [sj.minimize, sj.least_squares])
def test_run_frees_data_without_garbage_collection(solve):
    f = (LOSS if solve is sj.minimize else RESIDUAL).compile()
    times = TIMES.astype(float)
    reference = weakref.ref(times)
    with pause_gc():
        assert solve(f, START, data={t: times, y: COUNTS}).success
        del times
        assert reference() is None
