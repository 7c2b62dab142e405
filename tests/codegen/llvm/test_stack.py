"""Kernels whose frames are larger than a thread's stack."""

import platform
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sympy as sp
from numpy.testing import assert_array_equal

import symjac as sj
from symjac.codegen.llvm.entry import KernelFrame, KernelVariants, Parameter
from symjac.codegen.llvm.ir_builder import DOUBLE, INTEGER, POINTER, IRBuilder
from symjac.codegen.llvm.jit import get_current_target, llvm
from symjac.codegen.llvm.parallel_for import emit_parallel_for
from tests.codegen.llvm.execution import call_native

SMALL_STACK_BYTES = 96 * 1024
# More than the default stack of any platform's threads, and than the reserve.
FRAME_ELEMENTS = 3 * 2**19


def emit_large_frame(builder: IRBuilder, result):
    """Fill a stack array downwards, so that an overflow hits the guard page, and load from it."""
    array = builder.emit_alloca(f"[{FRAME_ELEMENTS} x double]")
    with builder.emit_loop(0, FRAME_ELEMENTS) as step:
        pointer = builder.emit_gep(array, builder.emit_sub(FRAME_ELEMENTS - 1, step))
        builder.emit_store(builder.emit_cast("sitofp", step, DOUBLE), pointer)
    builder.emit_store(builder.emit_load(DOUBLE, array), result)


def emit_serial_kernel(frame: KernelFrame):
    result = frame.add_result([])
    with frame.open_body():
        emit_large_frame(frame.builder, result.pointer)


def emit_threaded_kernel(frame: KernelFrame):
    builder = frame.builder
    captured, result = [], frame.add_result([16])
    with frame.open_body():
        with builder.define_function(
            "@chunk", "void", [POINTER, INTEGER, POINTER], captured
        ) as inputs:
            emit_large_frame(builder, builder.emit_gep(result.pointer, inputs[1]))
            builder.append_instruction("ret void")
        emit_parallel_for(
            builder, "@chunk", builder.emit_struct(captured), 16, 3, result.pointer, 0
        )


def call_on_small_stacks(function, argument):
    threading.stack_size(SMALL_STACK_BYTES)
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(function, [argument] * 4))


@pytest.mark.parametrize("emit_kernel", [emit_serial_kernel, emit_threaded_kernel])
def test_frame_may_exceed_stack_of_caller_and_default_of_workers(emit_kernel, run_in_child):
    kernel = KernelVariants([Parameter(0)], emit_kernel).make_entry_point(print)

    def call_kernel():
        assert_array_equal(call_on_small_stacks(kernel, 0.0), FRAME_ELEMENTS - 1)

    run_in_child(call_kernel)


def test_handler_runs_on_stack_of_thread_during_large_kernel(monkeypatch, run_in_child):
    """On any other stack, CPython would not detect the handler's unbounded C recursion."""
    monkeypatch.setattr("symjac.codegen.llvm.cpython_abi.MAX_CALLER_STACK_BYTES", 0)
    x, i, n = sp.symbols("x i n")
    compiled = sj.Function(sp.Sum(sp.sin(x * i), (i, 1, n)), x).compile("native")
    expected = call_native(compiled, 1.0, n=10)

    def overflow_stack(signal_number, frame):
        assert compiled(1.0, n=10) == expected
        first, second = [], []
        first.append(first), second.append(second)
        assert first != second

    def call_kernel():
        signal.signal(signal.SIGVTALRM, overflow_stack)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.03)
        with pytest.raises(RecursionError):
            compiled(1.0, n=10**11)
        assert compiled(1.0, n=10) == expected

    run_in_child(call_kernel)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads an x86-64 prologue")
def test_stack_bound_covers_spilled_values(target):
    builder, processor = IRBuilder(get_current_target().width), get_current_target()
    with builder.define_function("@reverse", "void", [POINTER]) as (array,):
        pointers = [builder.emit_gep(array, builder.width * index) for index in range(200)]
        vectors = [
            builder.emit_load(builder.get_vector_type(DOUBLE), pointer) for pointer in pointers
        ]
        builder.emit_void_call("@clobber", array)
        for vector, pointer in zip(reversed(vectors), pointers, strict=True):
            builder.emit_store(vector, pointer)
        builder.append_instruction("ret void")
    assembly = processor._machine.emit_assembly(llvm.parse_assembly(builder.get_source()))
    frame_bytes = int(re.search(r"subq\s+\$(\d+), %rsp", assembly)[1])
    assert 200 * 8 * builder.width <= frame_bytes <= builder.get_stack_bound()
