"""Runs a kernel whose frame is large on a stack of its own.

The calling thread's stack may have any size. Switching the stack pointer takes nanoseconds, where
handing the call to another thread would take longer than most large kernels run.
"""

import ctypes
import mmap
from string import Template

from symjac.codegen.llvm.jit import C_LIBRARY, IS_POSIX, export_symbol, get_current_target, llvm

# CPython raises RecursionError before a thread has less than twice this left.
MAX_CALLER_STACK_BYTES = 16 * 1024
# For the C library, signal frames and thread-local storage, beyond a kernel's own frames.
RESERVE_BYTES = 2 * 1024**2

# A pthread_key_t, which has 4 or 8 bytes.
_stack_key = ctypes.c_uint64()

_SWITCH_SOURCE = """
declare ptr @llvm.stacksave.p0()
declare void @llvm.stackrestore.p0(ptr)

; Returns function(argument, the caller's stack pointer), run on the stack that grows from `top`.
define ptr @call_on_stack(ptr %function, ptr %argument, ptr %top) noinline "frame-pointer"="all" {
  %caller = call ptr @llvm.stacksave.p0()
  call void @llvm.stackrestore.p0(ptr %top)
  %result = call ptr %function(ptr %argument, ptr %caller)
  call void @llvm.stackrestore.p0(ptr %caller)
  ret ptr %result
}
"""

# A stack is a mapping that starts with a guard page. It is identified by its top, which stores
# the mapping's size and whether a call is using it. Each thread caches one until it exits.
_ALLOCATION_SOURCE = """
declare ptr @symjac.mmap(ptr, i64, i32, i32, i32, i64)
declare i32 @symjac.mprotect(ptr, i64, i32)
declare i32 @symjac.munmap(ptr, i64)
declare ptr @symjac.PyErr_NoMemory()
declare ptr @symjac.pthread_getspecific(i64)
declare i32 @symjac.pthread_setspecific(i64, ptr)
@symjac.stack_key = external global i64

define void @unmap_stack(ptr %top) {
  %size = load i64, ptr %top
  %offset = sub i64 16, %size
  %base = getelementptr i8, ptr %top, i64 %offset
  call i32 @symjac.munmap(ptr %base, i64 %size)
  ret void
}

define ptr @call_on_new_stack(ptr %function, ptr %argument, i64 %size) {
start:
  %key = load i64, ptr @symjac.stack_key
  %cached = call ptr @symjac.pthread_getspecific(i64 %key)
  %is.missing = icmp eq ptr %cached, null
  br i1 %is.missing, label %map, label %inspect
inspect:
  ; A signal handler may call a kernel while another is running.
  %cached.busy.at = getelementptr i64, ptr %cached, i64 1
  %is.busy = load i1, ptr %cached.busy.at
  br i1 %is.busy, label %map, label %measure
measure:
  %cached.size = load i64, ptr %cached
  %fits = icmp sge i64 %cached.size, %size
  br i1 %fits, label %run, label %discard
discard:
  call i32 @symjac.pthread_setspecific(i64 %key, ptr null)
  call void @unmap_stack(ptr %cached)
  br label %map
map:
  %is.nested = phi i1 [false, %start], [true, %inspect], [false, %discard]
  %base = call ptr @symjac.mmap(ptr null, i64 %size, i32 $PROTECTION, i32 $FLAGS, i32 -1, i64 0)
  %failed = icmp eq ptr %base, inttoptr (i64 -1 to ptr)
  br i1 %failed, label %fail, label %prepare
prepare:
  call i32 @symjac.mprotect(ptr %base, i64 $PAGE_BYTES, i32 0)
  %offset = sub i64 %size, 16
  %mapped = getelementptr i8, ptr %base, i64 %offset
  store i64 %size, ptr %mapped
  br i1 %is.nested, label %run, label %cache
cache:
  %error = call i32 @symjac.pthread_setspecific(i64 %key, ptr %mapped)
  %is.uncached = icmp ne i32 %error, 0
  br label %run
run:
  %top = phi ptr [%cached, %measure], [%mapped, %prepare], [%mapped, %cache]
  %is.temporary = phi i1 [false, %measure], [true, %prepare], [%is.uncached, %cache]
  %busy.at = getelementptr i64, ptr %top, i64 1
  store i1 true, ptr %busy.at
  %result = call ptr @call_on_stack(ptr %function, ptr %argument, ptr %top)
  store i1 false, ptr %busy.at
  br i1 %is.temporary, label %unmap, label %end
unmap:
  call void @unmap_stack(ptr %top)
  br label %end
end:
  ret ptr %result
fail:
  %null = call ptr @symjac.PyErr_NoMemory()
  ret ptr %null
}
"""

# Windows probes each frame against the bounds of the thread's own stack, so it cannot switch.
_NO_ALLOCATION_SOURCE = """
define ptr @call_on_new_stack(ptr %function, ptr %argument, i64 %size) {
  %result = call ptr %function(ptr %argument, ptr null)
  ret ptr %result
}
"""


def get_stack_size(frame_bytes: int) -> int:
    """Return the size of a stack, rounded up to pages, for frames of `frame_bytes` in total."""
    return -(-(frame_bytes + RESERVE_BYTES) // mmap.PAGESIZE) * mmap.PAGESIZE


def publish_stack_functions() -> None:
    names = ["call_on_stack", "call_on_new_stack"]
    if not IS_POSIX:
        get_current_target().publish_module(_SWITCH_SOURCE + _NO_ALLOCATION_SOURCE, names)
        return
    allocation_source = Template(_ALLOCATION_SOURCE).substitute(
        PROTECTION=mmap.PROT_READ | mmap.PROT_WRITE,
        FLAGS=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS,
        PAGE_BYTES=mmap.PAGESIZE,
    )
    export_symbol("stack_key", ctypes.addressof(_stack_key))
    get_current_target().publish_module(_SWITCH_SOURCE + allocation_source, [*names, "unmap_stack"])
    destructor = ctypes.c_void_p(llvm.address_of_symbol("symjac.unmap_stack"))
    if error := C_LIBRARY.pthread_key_create(ctypes.byref(_stack_key), destructor):
        raise OSError(error, "pthread_key_create failed")
