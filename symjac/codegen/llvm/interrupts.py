"""The poll that lets Python's signal handlers run during a kernel, and cancel it by raising."""

import ctypes
import os
import threading
from enum import IntEnum

from symjac.codegen.llvm.jit import IS_POSIX, export_symbol, get_current_target

# Handlers need the GIL, which a busy Python thread keeps for 5 ms, so they run less often.
HANDLER_INTERVAL_NS = 100_000_000
# The prefix of a call or a declaration. Preserving the registers avoids spills in the loops.
POLL = "preserve_mostcc i1 @symjac.poll"


class CallState(IntEnum):
    """The word offsets in the record that a call shares with its workers."""

    IS_CANCELLED = 0
    # When handlers next run; 0 before the first poll.
    DEADLINE = 1
    # Null while the call holds the GIL.
    THREAD_STATE = 2
    # Null unless the kernel runs on a stack of its own.
    CALLER_STACK = 3


# Only the main thread runs handlers, so no other ever takes the GIL to poll.
_main_thread_id = ctypes.c_ulong()

_SOURCE = f"""
@symjac.main_thread_id = external global i32
declare ptr @symjac.call_on_stack(ptr, ptr, ptr)
declare i32 @symjac.PyErr_CheckSignals()
declare void @symjac.PyEval_RestoreThread(ptr)
declare ptr @symjac.PyEval_SaveThread()
declare $ULONG @symjac.PyThread_get_thread_ident()
declare i32 @symjac.PyTime_MonotonicRaw(ptr)

define internal i64 @read_clock() {{
  %slot = alloca i64
  call i32 @symjac.PyTime_MonotonicRaw(ptr %slot)
  %now = load i64, ptr %slot
  ret i64 %now
}}

; A handler's exception stays set in the thread state until the kernel returns null.
define internal ptr @run_handlers(ptr %state, ptr %unused) {{
start:
  %thread.at = getelementptr i64, ptr %state, i64 {CallState.THREAD_STATE}
  %thread = load ptr, ptr %thread.at
  %holds.gil = icmp eq ptr %thread, null
  br i1 %holds.gil, label %check, label %acquire
acquire:
  call void @symjac.PyEval_RestoreThread(ptr %thread)
  br label %check
check:
  %status = call i32 @symjac.PyErr_CheckSignals()
  %raised = sext i32 %status to i64
  store atomic i64 %raised, ptr %state monotonic, align 8
  br i1 %holds.gil, label %end, label %release
release:
  call ptr @symjac.PyEval_SaveThread()
  br label %end
end:
  ret ptr null
}}

; Returns whether the call is cancelled.
define preserve_mostcc i1 @poll(ptr %state) {{
start:
  %before = load atomic i64, ptr %state monotonic, align 8
  %is.running = icmp eq i64 %before, 0
  %id = call $ULONG @symjac.PyThread_get_thread_ident()
  %main.id = load $ULONG, ptr @symjac.main_thread_id
  %is.main = icmp eq $ULONG %id, %main.id
  %may.handle = and i1 %is.running, %is.main
  br i1 %may.handle, label %main, label %end
main:
  %deadline.at = getelementptr i64, ptr %state, i64 {CallState.DEADLINE}
  %deadline = load i64, ptr %deadline.at
  %is.first = icmp eq i64 %deadline, 0
  br i1 %is.first, label %schedule, label %compare
compare:
  %now = call i64 @read_clock()
  %is.due = icmp sge i64 %now, %deadline
  br i1 %is.due, label %due, label %end
due:
  %stack.at = getelementptr i64, ptr %state, i64 {CallState.CALLER_STACK}
  %stack = load ptr, ptr %stack.at
  %is.switched = icmp ne ptr %stack, null
  br i1 %is.switched, label %switched, label %direct
switched:
  ; CPython detects overflow only on the thread's own stack.
  call ptr @symjac.call_on_stack(ptr @run_handlers, ptr %state, ptr %stack)
  br label %schedule
direct:
  call ptr @run_handlers(ptr %state, ptr null)
  br label %schedule
schedule:
  %finished = call i64 @read_clock()
  %next = add i64 %finished, {HANDLER_INTERVAL_NS}
  store i64 %next, ptr %deadline.at
  br label %end
end:
  %after = load atomic i64, ptr %state monotonic, align 8
  %is.cancelled = icmp ne i64 %after, 0
  ret i1 %is.cancelled
}}
""".replace("$ULONG", f"i{8 * ctypes.sizeof(ctypes.c_ulong)}")


def _record_main_thread() -> None:
    _main_thread_id.value = threading.main_thread().ident or 0


def publish_poll_function() -> None:
    _record_main_thread()
    if IS_POSIX:  # The thread that forks becomes the child's main thread.
        os.register_at_fork(after_in_child=_record_main_thread)
    export_symbol("main_thread_id", ctypes.addressof(_main_thread_id))
    get_current_target().publish_module(_SOURCE, ["poll"])
