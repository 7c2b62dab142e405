"""The boundary between Python and machine code: checks, memory, threads and processes."""

import gc
import inspect
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
import time
import tracemalloc
import weakref
from collections import namedtuple

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal

import symjac as sj
from symjac.codegen.llvm.settings import _get_default_thread_count
from symjac.lowering.method import Method

a, x, y = sp.symbols("a x y", real=True)
i, n, N = sp.symbols("i n N", integer=True)
t, w = sp.IndexedBase("t", shape=(N,)), sp.IndexedBase("w", shape=(n,))


def make_warmed_up_function():
    compiled = sj.Function([a * x * y, x + y], [x, y]).compile("native").bind(a=3.0)
    compiled.jacobian([0.0, 0.0])
    return compiled


def compile_long_sum(rows=400_000):
    times = np.random.default_rng(0).normal(size=rows)
    f = sj.Function(sp.Sum(sp.sin(a * t[i]), (i, 0, N - 1)), [a])
    return f.compile("native").bind(t=times), times


def test_repeated_call_enters_no_python_frame():
    compiled, events = make_warmed_up_function(), []
    for point in (np.array([1.0, 2.0]), [1.0, 2.0], (1.0, 2.0)):
        sys.setprofile(lambda frame, event, _: events.append(event))
        result = compiled.jacobian(point)
        sys.setprofile(None)
        assert_array_equal(result, [[6, 3], [1, 1]])
    assert "call" not in events
    assert compiled.jacobian.__name__ == "jacobian"


@pytest.mark.parametrize(
    "point",
    [
        [1, 2],
        [1.0, np.float64(2)],
        {x: 1.0, "y": 2.0},
        np.array([1, 2]),
        np.array([1, 2], np.float32),
        np.array([1, 2], ">f8"),
        np.array([1.0, 9.0, 2.0])[::2],
        np.ma.array([1.0, 2.0]),
        pickle.loads(pickle.dumps(np.array([1.0, 2.0]))),
    ],
)
def test_other_point_types_use_validating_path(point):
    assert_array_equal(make_warmed_up_function().jacobian(point), [[6, 3], [1, 1]])


class ListSubclass(list):
    pass


@pytest.mark.parametrize(
    "point",
    [
        namedtuple("Point", "y x")(2.0, 1.0),
        ListSubclass([1.0, 2.0]),
        [1.0, type("FloatSubclass", (float,), {})(2.0)],
        np.ma.array([1.0, 2.0], mask=[False, True]),
        np.array([1.0, 2.0]).view(np.recarray),
        np.zeros(2, [("x", float)]),
    ],
    ids=["named_tuple", "list", "float", "masked", "recarray", "structured"],
)
def test_entry_declines_subclasses_and_structured_arrays(point):
    def report_decline(point):
        return "declined"

    compiled = sj.Function(x * y, [x, y]).compile("native")
    entry = compiled.kernel_cache.get_kernel(Method.VALUE).entry(report_decline)
    assert entry([2.0, 3.0]) == 6
    assert entry(point) == "declined"


def test_list_resized_by_another_thread_is_read_consistently(run_in_child):
    """Only the free-threaded build can interleave the two threads inside the entry."""
    total = sj.Function(sp.Sum(w[i], (i, 0, n - 1)), w).compile("native")
    entry = total.kernel_cache.get_kernel(Method.VALUE).entry(lambda point: None, (2000.0,))
    point, is_done = [1.0] * 2000, threading.Event()
    assert entry(point) == 2000

    def resize_point():
        while not is_done.is_set():
            point[:] = map(float, range(50_000))
            point[:] = [1.0] * 2000

    def read_point():
        threading.Thread(target=resize_point, daemon=True).start()
        results, deadline = set(), time.process_time() + 0.2
        while time.process_time() < deadline:
            results.add(entry(point))
        is_done.set()
        assert results <= {2000, None}

    run_in_child(read_point)


def test_builtin_method_pickles_and_has_signature():
    method = make_warmed_up_function().jacobian
    assert_array_equal(pickle.loads(pickle.dumps(method))([1.0, 2.0]), [[6, 3], [1, 1]])
    assert "parameters" in inspect.signature(method).parameters


def test_fast_path_handles_keywords_batches_and_errors():
    compiled = make_warmed_up_function()
    assert_array_equal(compiled.jacobian([1.0, 2.0], a=1.0), [[2, 1], [1, 1]])
    assert compiled.jacobian(np.ones((4, 2))).shape == (4, 2, 2)
    assert compiled.jacobian(np.ones((5, 2))).shape == (5, 2, 2)
    assert compiled.jacobian(np.ones(2)).shape == (2, 2)
    for point in ([], [1.0], np.ones(3), np.ones((2, 3)), ["1", 2.0], None, 1.0):
        with pytest.raises(sj.SymjacError):
            compiled.jacobian(point)
    for arguments in ((), ([1.0, 2.0], 3.0)):
        with pytest.raises(TypeError):
            compiled.jacobian(*arguments)


def test_array_reshaped_after_binding_raises():
    compiled, times = compile_long_sum(1000)
    compiled.gradient([1.0])
    times.resize((10,), refcheck=False)
    with pytest.raises(sj.SymjacError, match="reshaping"):
        compiled.gradient([1.0])


def test_kernel_never_reads_out_of_bounds():
    """Methods validate index arrays first, so this test calls the kernel directly."""
    compiled = sj.Function(sp.Sum(w[t[i]] ** 2, (i, 0, N - 1)), w).compile("native")
    kernel = compiled.kernel_cache.get_kernel(Method.GRADIENT).call
    indices = np.array([1.0, -1.0, 3.0, 1e9, -1e18, 1e300, np.inf, np.nan, 1.0])
    for point in (np.array([1.0, 2.0, 3.0]), np.empty(0)):
        inputs_by_name = {"N": 9.0, "n": float(len(point)), "t": indices}
        actual = kernel(
            point,
            *(inputs_by_name[str(symbol)] for symbol in compiled.kernel_cache.signature.inputs),
        )
        assert_array_equal(actual[1:], [8, 0][: len(point)])


def test_oversized_result_raises_memory_error():
    compiled = sj.Function(sj.vector(x * i, (i, 0, n - 1)), x).compile("native")
    assert_array_equal(compiled(2.0, n=3), [0, 2, 4])
    for size in (2**47, 2**61, 2**70):
        with pytest.raises(MemoryError):
            compiled(2.0, n=size)


def test_calls_leak_no_memory_or_references():
    compiled, point = compile_long_sum(10)[0], np.ones(1)

    def repeat_calls():
        for _ in range(300):
            compiled.value_and_gradient(point), compiled.gradient([1.0]), compiled.gradient([1])

    repeat_calls()
    reference_count = sys.getrefcount(point)
    tracemalloc.start()
    repeat_calls()
    gc.collect()
    retained_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert retained_bytes < 2000 and sys.getrefcount(point) == reference_count


def test_bound_arrays_are_freed_without_garbage_collection():
    compiled, times = compile_long_sum(1000)
    compiled([1.0]), compiled.gradient([1.0])
    weak_reference = weakref.ref(times)
    del compiled, times
    assert weak_reference() is None


def test_machine_code_is_freed_with_its_last_method():
    compiled = make_warmed_up_function()
    method, engine = compiled.jacobian, weakref.ref(compiled.jacobian.__self__[3])
    del compiled
    gc.collect()
    assert_array_equal(method([1.0, 2.0]), [[6, 3], [1, 1]])
    assert method(np.ones((3, 2))).shape == (3, 2, 2)
    del method
    gc.collect()
    assert engine() is None


def test_results_do_not_depend_on_the_thread_count(configure):
    compiled, times = compile_long_sum()
    results = []
    for threads in (1, 2, 3, 7):
        configure(threads=threads)
        results.append(np.append(*compiled.value_and_gradient([0.5])))
    assert_array_equal(results, [results[0]] * 4)
    assert_allclose(results[0], [np.sin(times / 2).sum(), times @ np.cos(times / 2)], 1e-11)


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads in /proc")
def test_workers_exit_after_job_is_revoked(tiny_chunks, configure):
    compiled, times = compile_long_sum(300)
    configure(threads=16)
    before = len(os.listdir("/proc/self/task"))
    for frequency in np.linspace(0, 1, 50):
        assert_allclose(compiled.gradient([frequency]), times @ np.cos(frequency * times), 1e-9)
    deadline = time.monotonic() + 30
    while len(os.listdir("/proc/self/task")) > before:
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_long_call_releases_gil(configure):
    configure(threads=1)
    compiled, _ = compile_long_sum()
    compiled.gradient([1.0])
    start_event, completions, interval = threading.Event(), [], sys.getswitchinterval()
    thread = threading.Thread(target=lambda: (start_event.wait(), completions.append(True)))
    thread.start()
    sys.setswitchinterval(100)  # The interpreter will not preempt this thread.
    try:
        start_event.set()
        assert any(compiled.gradient([1.0]) is not None and completions for _ in range(1000))
    finally:
        sys.setswitchinterval(interval)
        thread.join()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_and_the_compiler_work_after_fork(configure):
    configure(threads=2)
    compiled, _ = compile_long_sum()
    expected = compiled.gradient([0.5])

    def check_gradients():
        assert_array_equal(compiled.gradient([0.5]), expected)
        assert_array_equal(compile_long_sum()[0].gradient([0.5]), expected)

    process = multiprocessing.get_context("fork").Process(target=check_gradients, daemon=True)
    process.start()
    process.join(30)
    assert process.exitcode == 0


@pytest.mark.parametrize("settings", [{"threads": 0}, {"threads": 1.5}, {"vector_math": "no"}])
def test_invalid_settings_raise(settings):
    with pytest.raises(sj.SymjacError, match=next(iter(settings))):
        sj.configure_native(**settings)


@pytest.mark.parametrize(
    ("variable", "expected"),
    [("3", 3), ("1,1", 1), (" 4 , 2", 4), ("", 7), ("0", 7), ("many", 7), (",2", 7)],
)
def test_default_thread_count_reads_environment(variable, expected, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 7)
    assert _get_default_thread_count() == expected


def test_missing_llvmlite_error_names_extra():
    script = """
import sys, sympy, symjac
sys.modules["llvmlite"] = None
print(symjac.configure_native().threads)
symjac.Function(sympy.Symbol("x"), sympy.Symbol("x")).compile("native")
"""
    environment = os.environ | {"OMP_NUM_THREADS": "5", "PYTHONPATH": os.pathsep.join(sys.path)}
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=environment
    )
    assert process.stdout == "5\n" and "'native' extra" in process.stderr
