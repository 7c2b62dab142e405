"""Signals during long calls. Timers count CPU time, and a CPU limit ends a call that hangs."""

import os
import signal
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_array_equal

import symjac as sj
from symjac.codegen.llvm import parallel_for
from symjac.codegen.llvm.entry import KernelFrame, KernelVariants, Parameter
from symjac.codegen.llvm.ir_builder import INTEGER, POINTER
from symjac.lowering.method import Method
from symjac.optimize.stepper import FullBatchStepper
from tests.codegen.llvm.execution import call_native

x = sp.Symbol("x")
i, j, m, n = sp.symbols("i j m n", integer=True)
SINGLE_SUM = sj.Function(sp.Sum(sp.sin(x * i), (i, 1, n)), [x])
NESTED_SUM = sj.Function(sp.Sum(sp.cos(sp.Sum(sp.sin(x * i + j), (j, 1, m))), (i, 1, n)), [x])
FIXED_SUM = sj.Function(sp.Sum(sp.sin(x * i), (i, 1, 10**11)), [x])
HUGE_COUNT = 10**11


class HandlerError(Exception):
    pass


def raise_error(signal_number, frame):
    raise HandlerError


def start_timer(handler, delay=0.03, interval=0.0):
    signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, delay, interval)


def assert_cancelled(function, *arguments, **parameters):
    start_timer(raise_error)
    with pytest.raises(HandlerError):
        function(*arguments, **parameters)


@pytest.mark.parametrize(
    ("function", "point", "sizes", "thread_count"),
    [
        (SINGLE_SUM, [1.0], {"n": HUGE_COUNT}, 1),
        (SINGLE_SUM, [1.0], {"n": HUGE_COUNT}, 3),
        (SINGLE_SUM, np.ones((100_000, 1)), {"n": 10**5}, 2),
        (NESTED_SUM, [1.0], {"n": HUGE_COUNT, "m": 3}, 1),
        (NESTED_SUM, [1.0], {"n": HUGE_COUNT, "m": 0}, 1),
        (NESTED_SUM, [1.0], {"n": 2, "m": HUGE_COUNT}, 2),
        (NESTED_SUM, np.ones((3000, 1)), {"n": 3000, "m": 3000}, 1),
    ],
    ids=["sum", "threads", "batch", "long_outer", "empty_inner", "long_inner", "three_levels"],
)
def test_raising_handler_cancels_call(function, point, sizes, thread_count, run_in_child):
    compiled, short_sizes = function.compile("native"), dict.fromkeys(sizes, 2)
    expected = call_native(compiled, point, **short_sizes)

    def cancel_call():
        sj.configure_native(threads=thread_count)
        assert_cancelled(compiled, point, **sizes)
        assert_array_equal(compiled(point, **short_sizes), expected)

    run_in_child(cancel_call)


def test_cancelled_fast_entry_leaks_no_memory_or_threads(run_in_child):
    compiled = SINGLE_SUM.compile("native").bind(n=10**5)
    call_native(SINGLE_SUM.compile("native").gradient, np.ones((2, 1)), n=2)

    def cancel_calls():
        sj.configure_native(threads=3)
        points = np.ones((100_000, 1))
        assert_cancelled(compiled.gradient, points)
        assert type(compiled.gradient) is type(len)
        reference_count = sys.getrefcount(points)
        tracemalloc.start()
        assert_cancelled(compiled.gradient, points)
        assert tracemalloc.get_traced_memory()[0] < points.nbytes / 10
        assert sys.getrefcount(points) == reference_count
        while os.path.isdir("/proc/self/task") and len(os.listdir("/proc/self/task")) > 1:
            pass  # A worker that keeps running reaches the CPU limit.

    run_in_child(cancel_calls)


def test_sum_of_fixed_length_is_cancelled(run_in_child):
    FIXED_SUM.compile("native").kernel_cache.get_kernel(Method.VALUE)
    run_in_child(lambda: assert_cancelled(FIXED_SUM.compile("native"), [1.0]))


@pytest.mark.parametrize("thread_count", [1, 2])
def test_returning_handler_may_reenter_and_leaves_result_unchanged(thread_count, run_in_child):
    compiled = SINGLE_SUM.compile("native")
    expected_short = call_native(compiled, [1.0], n=100)

    def compare_results():
        sj.configure_native(threads=thread_count)
        handler_results, size = [], 10**7

        def call_again(signal_number, frame):
            handler_results.append(compiled([1.0], n=100))

        # A call that never polls would run the handler once, on returning.
        while len(handler_results) < 2:
            size *= 2
            handler_results.clear()
            start_timer(call_again, interval=0.03)
            actual = compiled([1.0], n=size)
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        assert set(handler_results) == {expected_short}
        sj.configure_native(threads=2)
        assert actual == compiled([1.0], n=size)

    run_in_child(compare_results)


def test_cancelling_main_thread_leaves_other_calls_running(run_in_child):
    compiled = SINGLE_SUM.compile("native")
    expected = call_native(compiled, [1.0], n=10**7)

    def cancel_main_thread():
        is_done = threading.Event()

        def repeat_call():
            results = {compiled([1.0], n=10**7)}
            while not is_done.is_set():
                results.add(compiled([1.0], n=10**7))
            return results

        with ThreadPoolExecutor(1) as pool:
            results = pool.submit(repeat_call)
            assert_cancelled(compiled, [1.0], n=HUGE_COUNT)
            is_done.set()
            assert results.result() == {expected}

    run_in_child(cancel_main_thread)


def test_caller_polls_while_waiting_for_worker(run_in_child):
    """No program has chunks this uneven, so the kernel is emitted directly."""

    def emit_kernel(frame: KernelFrame):
        builder = frame.builder
        captured = []
        frame.add_result([])
        frame.cost = HUGE_COUNT
        with frame.open_body():
            with builder.define_function(
                "@chunk", "void", [POINTER, INTEGER, POINTER], captured
            ) as inputs:
                # The caller starts at chunk 0, which is long enough for the worker to take chunk 1.
                length = builder.emit_select(
                    builder.emit_compare("eq", inputs[1], 0), 10**8, HUGE_COUNT
                )
                with builder.emit_loop(0, length):
                    pass
                builder.append_instruction("ret void")
            parallel_for.emit_parallel_for(
                builder, "@chunk", builder.emit_struct(captured), 2, 2, builder.call_state, 0
            )

    kernel = KernelVariants([Parameter(0)], emit_kernel).make_entry_point(print)

    def cancel_call():
        start_timer(raise_error, delay=0.25)
        with pytest.raises(HandlerError):
            kernel(0.0)

    run_in_child(cancel_call)


def test_interrupted_optimizer_loop_is_resumable(monkeypatch, run_in_child):
    monkeypatch.setattr(sj.EquationRule, "get_update_kernel", None)  # forbids the NumPy step
    objective = sj.Function(sp.Sum(sp.sin(x + i), (i, 1, n)), [x]).compile("native").bind(n=30_000)
    rule, forward = sj.GradientDescent(1e-6), FullBatchStepper.take_steps
    expected = sj.minimize(objective, [0.0], rule, maxiter=4, gtol=0)

    def run_long_loop(self, state, count, early_exit_gtol):
        if not state.nit:
            return forward(self, state, count, early_exit_gtol)
        start_timer(signal.default_int_handler)
        return forward(self, state, 10**6, early_exit_gtol)

    def interrupt_and_resume():
        FullBatchStepper.take_steps = run_long_loop
        with pytest.raises(sj.Interrupted) as interrupt:
            sj.minimize(objective, [0.0], rule, maxiter=10**7, gtol=0)
        FullBatchStepper.take_steps = forward
        actual = sj.minimize(
            objective, None, rule, resume=interrupt.value.result, maxiter=3, gtol=0
        )
        assert actual.nit == 4
        assert_array_equal(actual.x, expected.x)

    run_in_child(interrupt_and_resume)


def test_results_do_not_depend_on_strip_length(monkeypatch):
    def compute_gradient():
        compiled = sj.Function(NESTED_SUM.expr, [x]).compile("native")
        return call_native(compiled.gradient, [0.3], n=1003, m=21)

    expected = compute_gradient()
    monkeypatch.setattr("symjac.codegen.llvm.strips.STRIP_INSTRUCTIONS", 1)
    assert_array_equal(compute_gradient(), expected)
