"""Runs the chunks of a loop on several threads, with work stealing.

Threads start and end with the loop, so none idles and a forked child has no pool to repair. Each
first runs its own range of chunks, so that the threads fault in different pages of a new result,
and then steals from the other ranges. The chunks never depend on the thread count.

On a busy machine a thread may not be scheduled for milliseconds. The caller does not wait for a
thread that has not started; that thread later finds its job revoked, and exits. While it waits for
the others, the caller keeps polling for signals.
"""

import ctypes
from functools import cache

from symjac.codegen.llvm.interrupts import HANDLER_INTERVAL_NS, POLL
from symjac.codegen.llvm.ir_builder import INTEGER, POINTER, Int, IRBuilder, Value
from symjac.codegen.llvm.jit import C_LIBRARY, export_symbol, get_current_target
from symjac.codegen.llvm.settings import MAX_THREADS, thread_count
from symjac.codegen.llvm.stack import get_stack_size
from symjac.codegen.llvm.strips import InterruptibleBuilder

_THREAD_COUNT_SYMBOL = export_symbol("thread_count", ctypes.addressof(thread_count))
HAS_THREADS = hasattr(C_LIBRARY, "pthread_create")
_WAIT_TIMEOUT_US = HANDLER_INTERVAL_NS // 4000

# A job is (body, captures, chunk count, scratch, scratch elements per worker, worker count, call
# state), then (next worker, claimed, pending, lock). `claimed` counts the chunks started in each
# worker's range.
# Each thread subtracts 1 from `pending` as it finishes, and the caller adds the number that began.
# If that leaves any, the thread that brings it to 0 releases `lock`.
_SOURCE = f"""
declare {POLL}(ptr)
declare ptr @symjac.PyThread_allocate_lock()
declare i32 @symjac.PyThread_acquire_lock_timed(ptr, i64, i32)
declare void @symjac.PyThread_release_lock(ptr)
declare void @symjac.PyThread_free_lock(ptr)
declare i32 @symjac.pthread_attr_init(ptr)
declare i32 @symjac.pthread_attr_setstacksize(ptr, i64)
declare i32 @symjac.pthread_attr_destroy(ptr)
declare i32 @symjac.pthread_create(ptr, ptr, ptr, ptr)
declare i32 @symjac.pthread_join(i64, ptr)
declare i32 @symjac.pthread_detach(i64)
declare i64 @symjac.pthread_self()
declare ptr @symjac.malloc(i64)
declare void @symjac.free(ptr)
%config = type {{ptr, ptr, i64, ptr, i64, i64, ptr}}
%job = type {{%config, i64, ptr, i64, ptr}}

define internal void @run_worker(ptr %at) {{
start:
  %job = load %config, ptr %at
  %body = extractvalue %config %job, 0
  %captures = extractvalue %config %job, 1
  %chunks = extractvalue %config %job, 2
  %scratch = extractvalue %config %job, 3
  %scratch.size = extractvalue %config %job, 4
  %workers = extractvalue %config %job, 5
  %state = extractvalue %config %job, 6
  %worker.at = getelementptr %job, ptr %at, i64 0, i32 1
  %claimed.at = getelementptr %job, ptr %at, i64 0, i32 2
  %claimed = load ptr, ptr %claimed.at
  %worker = atomicrmw add ptr %worker.at, i64 1 monotonic
  %before = mul i64 %worker, %scratch.size
  %worker.scratch = getelementptr double, ptr %scratch, i64 %before
  br label %visit
visit:
  %visits = phi i64 [0, %start], [%visits1, %next.range]
  %unwrapped = add i64 %worker, %visits
  %range = urem i64 %unwrapped, %workers
  %low = mul i64 %range, %chunks
  %high = add i64 %low, %chunks
  %first = udiv i64 %low, %workers
  %stop = udiv i64 %high, %workers
  %counter = getelementptr i64, ptr %claimed, i64 %range
  br label %next
next:
  %count = atomicrmw add ptr %counter, i64 1 monotonic
  %chunk = add i64 %first, %count
  %more = icmp slt i64 %chunk, %stop
  br i1 %more, label %run, label %next.range
run:
  call void %body(ptr %captures, i64 %chunk, ptr %worker.scratch)
  %is.cancelled = call {POLL}(ptr %state)
  br i1 %is.cancelled, label %end, label %next
next.range:
  %visits1 = add i64 %visits, 1
  %has.range = icmp slt i64 %visits1, %workers
  br i1 %has.range, label %visit, label %end
end:
  ret void
}}

; A mailbox is a heap cell that holds a job. The thread and the caller both try to claim the job,
; and the second to do so gets null and frees the cell.
define internal ptr @claim_job(ptr %mailbox) {{
start:
  %job = atomicrmw xchg ptr %mailbox, ptr null acq_rel
  %is.second = icmp eq ptr %job, null
  %garbage = select i1 %is.second, ptr %mailbox, ptr null
  call void @symjac.free(ptr %garbage)
  ret ptr %job
}}

define internal ptr @run_thread(ptr %mailbox) {{
start:
  %job = call ptr @claim_job(ptr %mailbox)
  %is.revoked = icmp eq ptr %job, null
  br i1 %is.revoked, label %detach, label %run
run:
  call void @run_worker(ptr %job)
  %pending.at = getelementptr %job, ptr %job, i64 0, i32 3
  %pending = atomicrmw sub ptr %pending.at, i64 1 acq_rel
  %is.last = icmp eq i64 %pending, 1
  br i1 %is.last, label %notify, label %end
notify:
  %lock.at = getelementptr %job, ptr %job, i64 0, i32 4
  %lock = load ptr, ptr %lock.at
  call void @symjac.PyThread_release_lock(ptr %lock)
  br label %end
end:
  ret ptr null
detach:
  %self = call i64 @symjac.pthread_self()
  call i32 @symjac.pthread_detach(i64 %self)
  ret ptr null
}}

define internal void @wait_for_threads(ptr %job, ptr %lock, i64 %count) {{
start:
  %state.at = getelementptr %job, ptr %job, i64 0, i32 0, i32 6
  %state = load ptr, ptr %state.at
  %pending.at = getelementptr %job, ptr %job, i64 0, i32 3
  %before = atomicrmw add ptr %pending.at, i64 %count acq_rel
  %pending = add i64 %before, %count
  %is.done = icmp eq i64 %pending, 0
  br i1 %is.done, label %end, label %wait
wait:
  %status = call i32 @symjac.PyThread_acquire_lock_timed(ptr %lock, i64 {_WAIT_TIMEOUT_US}, i32 0)
  %is.acquired = icmp eq i32 %status, 1
  br i1 %is.acquired, label %end, label %poll
poll:
  call {POLL}(ptr %state)
  br label %wait
end:
  ret void
}}

define void @run_parallel(ptr %job, i64 %workers, i64 %stack.size) {{
start:
  %attributes = alloca [32 x i64], align 16  ; larger than any pthread_attr_t
  %threads = alloca [{MAX_THREADS} x i64]
  %mailboxes = alloca [{MAX_THREADS} x ptr]
  %claimed = alloca [{MAX_THREADS} x i64]
  store [{MAX_THREADS} x i64] zeroinitializer, ptr %claimed
  %claimed.at = getelementptr %job, ptr %job, i64 0, i32 2
  store ptr %claimed, ptr %claimed.at
  %lock = call ptr @symjac.PyThread_allocate_lock()
  %has.lock = icmp ne ptr %lock, null
  br i1 %has.lock, label %configure, label %serial
serial:
  call void @run_worker(ptr %job)
  ret void
configure:
  %lock.at = getelementptr %job, ptr %job, i64 0, i32 4
  store ptr %lock, ptr %lock.at
  call i32 @symjac.PyThread_acquire_lock_timed(ptr %lock, i64 0, i32 0)
  call i32 @symjac.pthread_attr_init(ptr %attributes)
  %size.error = call i32 @symjac.pthread_attr_setstacksize(ptr %attributes, i64 %stack.size)
  %has.stack = icmp eq i32 %size.error, 0
  %limit = select i1 %has.stack, i64 %workers, i64 1
  br label %next
next:
  %started = phi i64 [1, %configure], [%started1, %spawn]
  %more = icmp slt i64 %started, %limit
  br i1 %more, label %prepare, label %run
prepare:
  %mailbox = call ptr @symjac.malloc(i64 8)
  %is.missing = icmp eq ptr %mailbox, null
  br i1 %is.missing, label %run, label %spawn
spawn:
  store ptr %job, ptr %mailbox
  %mailbox.slot = getelementptr ptr, ptr %mailboxes, i64 %started
  store ptr %mailbox, ptr %mailbox.slot
  %slot = getelementptr i64, ptr %threads, i64 %started
  %error = call i32 @symjac.pthread_create(ptr %slot, ptr %attributes, ptr @run_thread,
                                           ptr %mailbox)
  %started1 = add i64 %started, 1
  %failed = icmp ne i32 %error, 0
  br i1 %failed, label %spawn.failed, label %next
spawn.failed:
  call void @symjac.free(ptr %mailbox)
  br label %run
run:
  call i32 @symjac.pthread_attr_destroy(ptr %attributes)
  call void @run_worker(ptr %job)
  br label %scan
scan:
  ; The threads that have begun move to the front of `threads`.
  %k = phi i64 [1, %run], [%k1, %revoke]
  %begun = phi i64 [0, %run], [%begun1, %revoke]
  %remains = icmp slt i64 %k, %started
  br i1 %remains, label %revoke, label %wait
revoke:
  %k1 = add i64 %k, 1
  %thread.at = getelementptr i64, ptr %threads, i64 %k
  %thread = load i64, ptr %thread.at
  %front = getelementptr i64, ptr %threads, i64 %begun
  store i64 %thread, ptr %front
  %mailbox.at = getelementptr ptr, ptr %mailboxes, i64 %k
  %thread.mailbox = load ptr, ptr %mailbox.at
  %unclaimed = call ptr @claim_job(ptr %thread.mailbox)
  %has.begun = icmp eq ptr %unclaimed, null
  %increment = zext i1 %has.begun to i64
  %begun1 = add i64 %begun, %increment
  br label %scan
wait:
  call void @wait_for_threads(ptr %job, ptr %lock, i64 %begun)
  br label %finished
finished:
  %joined = phi i64 [0, %wait], [%joined1, %join]
  %is.joinable = icmp slt i64 %joined, %begun
  br i1 %is.joinable, label %join, label %end
join:
  %joined1 = add i64 %joined, 1
  %handle.at = getelementptr i64, ptr %threads, i64 %joined
  %handle = load i64, ptr %handle.at
  call i32 @symjac.pthread_join(i64 %handle, ptr null)
  br label %finished
end:
  call void @symjac.PyThread_free_lock(ptr %lock)
  ret void
}}
"""


@cache
def _publish_scheduler() -> str:
    return get_current_target().publish_module(_SOURCE, ["run_parallel"])[0]


def load_thread_count(builder: IRBuilder) -> Int:
    """Return the number of threads that this call may use, which is loaded once."""
    if not HAS_THREADS:
        return 1
    builder.definitions[_THREAD_COUNT_SYMBOL] = f"{_THREAD_COUNT_SYMBOL} = external global i64"
    return builder.emit_load(INTEGER, Value(_THREAD_COUNT_SYMBOL, POINTER), invariant_depth=0)


def emit_parallel_for(
    builder: InterruptibleBuilder,
    body: str,
    captures: Value,
    chunk_count: Int,
    worker_count: Int,
    scratch: Value,
    scratch_size: Int,
) -> None:
    """Call body(captures, chunk, scratch) for each chunk.

    Each worker has `scratch_size` elements of `scratch`.
    """
    with (
        builder.emit_if(builder.emit_compare("sle", worker_count, 1)),
        builder.emit_polling_loop(chunk_count) as chunk,
    ):
        builder.emit_void_call(body, captures, chunk, scratch)
    if HAS_THREADS:
        with builder.emit_if(builder.emit_compare("sgt", worker_count, 1)):
            constants = (
                Value(body, POINTER),
                captures,
                chunk_count,
                scratch,
                scratch_size,
                worker_count,
            )
            job = builder.emit_struct([*constants, builder.call_state, 0, 0, 0, 0])
            builder.emit_void_call(
                _publish_scheduler(), job, worker_count, get_stack_size(builder.get_stack_bound())
            )
