"""Detects whether a call ran machine code, since `compile("native")` may fall back to NumPy."""

import sys

from symjac.codegen.llvm.cpython_abi import is_kernel


def runs_machine_code(method, /, *arguments, **parameters):
    """Return True if a native kernel returns a result during `method(*arguments, **parameters)`.

    This calls `method` under a profiler, which slows compilation: call it once beforehand.
    """
    previous_event, completed_count = None, 0

    def record_event(frame, event, function):
        nonlocal previous_event, completed_count
        # A kernel that declines its arguments enters a Python frame before it returns.
        if (previous_event, event) == ("c_call", "c_return") and is_kernel(function):
            completed_count += 1
        previous_event = event

    previous_profiler = sys.getprofile()
    sys.setprofile(record_event)
    try:
        method(*arguments, **parameters)
    finally:
        sys.setprofile(previous_profiler)
    return completed_count > 0


def call_native(method, /, *arguments, **parameters):
    """Return `method(*arguments, **parameters)`, asserting that machine code computes it."""
    result = method(*arguments, **parameters)
    assert runs_machine_code(method, *arguments, **parameters), "the call fell back to NumPy"
    return result
