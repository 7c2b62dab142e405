"""The machine code at the CPython boundary: it validates arguments and allocates results.

It is compiled once, so that a kernel contains little besides its own arithmetic.
"""

import ctypes
import importlib
import sysconfig
from collections.abc import Callable, Sequence
from string import Template
from typing import Any, NamedTuple

import numpy as np

from symjac.codegen.llvm.abi import OFFSETS, WORD_BYTES, validate_offsets
from symjac.codegen.llvm.interrupts import publish_poll_function
from symjac.codegen.llvm.jit import export_symbol, get_current_target, llvm
from symjac.codegen.llvm.stack import (
    MAX_CALLER_STACK_BYTES,
    get_stack_size,
    publish_stack_functions,
)

_FASTCALL_WITH_KEYWORDS = 0x82

_SOURCE = """
@symjac.None = external global i8
@symjac.ndarray = external global i8
@symjac.float = external global i8
@symjac.float64 = external global i8
@symjac.list = external global i8
@symjac.tuple = external global i8
@symjac.real_dtype = external global i8
@symjac.intp_dtype = external global i8
declare ptr @symjac.PyArray_New(ptr, i32, ptr, i32, ptr, ptr, i32, i32, ptr)
declare ptr @symjac.PyArray_Return(ptr)
declare ptr @symjac.PyArray_Zeros(i32, ptr, ptr, i32)
declare void @symjac.PyCriticalSection_Begin(ptr, ptr)
declare void @symjac.PyCriticalSection_End(ptr)
declare ptr @symjac.PyErr_Occurred()
declare void @symjac.PyEval_RestoreThread(ptr)
declare ptr @symjac.PyEval_SaveThread()
declare ptr @symjac.PyLong_AsVoidPtr(ptr)
declare ptr @symjac.PyObject_Vectorcall(ptr, ptr, i64, ptr)
declare ptr @symjac.PyTuple_New(i64)
declare void @symjac.Py_DecRef(ptr)
declare ptr @symjac.call_on_new_stack(ptr, ptr, i64)

define internal ptr @load_field(ptr %object, i64 %word) alwaysinline {
  %at = getelementptr ptr, ptr %object, i64 %word
  %value = load ptr, ptr %at
  ret ptr %value
}

; Returns whether each argument matches its (rank, flags, is intp) in `signature`. Rank 0 is a
; float, whose value is stored in `numbers`.
define i1 @check_arguments(ptr %arguments, ptr %signature, i64 %count, ptr %numbers) {
start:
  br label %next
next:
  %k = phi i64 [0, %start], [%k1, %number], [%k1, %array]
  %done = icmp eq i64 %k, %count
  br i1 %done, label %success, label %inspect
inspect:
  %k1 = add i64 %k, 1
  %object = call ptr @load_field(ptr %arguments, i64 %k)
  %type = call ptr @load_field(ptr %object, i64 $object_type)
  %descriptor.at = getelementptr [3 x i32], ptr %signature, i64 %k
  %descriptor = load [3 x i32], ptr %descriptor.at
  %rank = extractvalue [3 x i32] %descriptor, 0
  %is.scalar = icmp eq i32 %rank, 0
  br i1 %is.scalar, label %scalar, label %indexed
scalar:
  %is.float = icmp eq ptr %type, @symjac.float
  %is.float64 = icmp eq ptr %type, @symjac.float64
  %is.number = or i1 %is.float, %is.float64
  br i1 %is.number, label %number, label %failure
number:
  %bits = call ptr @load_field(ptr %object, i64 $float_value)
  %slot = getelementptr ptr, ptr %numbers, i64 %k
  store ptr %bits, ptr %slot
  br label %next
indexed:
  %is.array = icmp eq ptr %type, @symjac.ndarray
  br i1 %is.array, label %array, label %failure
array:
  %rank.at = getelementptr ptr, ptr %object, i64 $array_rank
  %actual.rank = load i32, ptr %rank.at
  %flags.at = getelementptr ptr, ptr %object, i64 $array_flags
  %actual.flags = load i32, ptr %flags.at
  %actual.dtype = call ptr @load_field(ptr %object, i64 $array_dtype)
  %flags = extractvalue [3 x i32] %descriptor, 1
  %intp = extractvalue [3 x i32] %descriptor, 2
  %is.intp = trunc i32 %intp to i1
  %dtype = select i1 %is.intp, ptr @symjac.intp_dtype, ptr @symjac.real_dtype
  %common = and i32 %actual.flags, %flags
  %a = icmp eq i32 %actual.rank, %rank
  %b = icmp eq i32 %common, %flags
  %c = icmp eq ptr %actual.dtype, %dtype
  %ab = and i1 %a, %b
  %matches = and i1 %ab, %c
  br i1 %matches, label %next, label %failure
success:
  ret i1 true
failure:
  ret i1 false
}

define internal ptr @allocate_empty(i64 %rank, ptr %shape) alwaysinline {
  %nd = trunc i64 %rank to i32
  %array = call ptr @symjac.PyArray_New(ptr @symjac.ndarray, i32 %nd, ptr %shape, i32 $NPY_DOUBLE,
                                        ptr null, ptr null, i32 0, i32 0, ptr null)
  ret ptr %array
}

define internal ptr @allocate_array(i64 %rank, ptr %shape, i1 %is.zeroed) alwaysinline {
  br i1 %is.zeroed, label %zeroed, label %empty
zeroed:
  %nd = trunc i64 %rank to i32
  %zeros = call ptr @symjac.PyArray_Zeros(i32 %nd, ptr %shape, ptr null, i32 0)
  ret ptr %zeros
empty:
  %array = call ptr @allocate_empty(i64 %rank, ptr %shape)
  ret ptr %array
}

define void @release_objects(ptr %objects, i64 %from, i64 %to) {
start:
  br label %next
next:
  %k = phi i64 [%from, %start], [%k1, %body]
  %more = icmp slt i64 %k, %to
  br i1 %more, label %body, label %end
body:
  %object = call ptr @load_field(ptr %objects, i64 %k)
  call void @symjac.Py_DecRef(ptr %object)
  %k1 = add i64 %k, 1
  br label %next
end:
  ret void
}

; Allocates all the arrays or none. `shapes` holds (is zeroed, rank, *shape) for each.
define i1 @allocate_arrays(ptr %arrays, i64 %count, ptr %shapes) {
start:
  br label %next
next:
  %k = phi i64 [0, %start], [%k1, %body]
  %at = phi ptr [%shapes, %start], [%after, %body]
  %more = icmp slt i64 %k, %count
  br i1 %more, label %body, label %success
body:
  %zeroed = load i64, ptr %at
  %is.zeroed = icmp ne i64 %zeroed, 0
  %rank.at = getelementptr i64, ptr %at, i64 1
  %rank = load i64, ptr %rank.at
  %shape = getelementptr i64, ptr %at, i64 2
  %after = getelementptr i64, ptr %shape, i64 %rank
  %array = call ptr @allocate_array(i64 %rank, ptr %shape, i1 %is.zeroed)
  %slot = getelementptr ptr, ptr %arrays, i64 %k
  store ptr %array, ptr %slot
  %k1 = add i64 %k, 1
  %failed = icmp eq ptr %array, null
  br i1 %failed, label %failure, label %next
success:
  ret i1 true
failure:
  call void @release_objects(ptr %arrays, i64 0, i64 %k)
  ret i1 false
}

; Returns the first `count` arrays, several as a tuple and rank 0 as a scalar, and frees the rest.
define ptr @pack_results(ptr %arrays, i64 %count, i64 %total.count) {
start:
  call void @release_objects(ptr %arrays, i64 %count, i64 %total.count)
  %is.single = icmp eq i64 %count, 1
  br i1 %is.single, label %single, label %multiple
single:
  %first.array = load ptr, ptr %arrays
  %result = call ptr @symjac.PyArray_Return(ptr %first.array)
  ret ptr %result
multiple:
  %tuple = call ptr @symjac.PyTuple_New(i64 %count)
  %items = getelementptr ptr, ptr %tuple, i64 $tuple_items
  br label %next
next:
  %k = phi i64 [0, %multiple], [%k1, %body]
  %last = phi ptr [%tuple, %multiple], [%item, %body]
  %failed = icmp eq ptr %last, null
  br i1 %failed, label %failure, label %test
test:
  %more = icmp slt i64 %k, %count
  br i1 %more, label %body, label %end
body:
  %array = call ptr @load_field(ptr %arrays, i64 %k)
  %item = call ptr @symjac.PyArray_Return(ptr %array)
  %slot = getelementptr ptr, ptr %items, i64 %k
  store ptr %item, ptr %slot
  %k1 = add i64 %k, 1
  br label %next
end:
  ret ptr %tuple
failure:
  call void @release_objects(ptr %arrays, i64 %k, i64 %count)
  call void @symjac.Py_DecRef(ptr %tuple)
  ret ptr null
}

; Copies the items of a list or a tuple to `data`, if there are `length` and all are floats.
define internal i1 @copy_floats(ptr %object, i1 %is.list, i64 %length, ptr %data) alwaysinline {
start:
  %length.at = getelementptr i64, ptr %object, i64 $sequence_length
  %current = load i64, ptr %length.at
  %is.same = icmp eq i64 %current, %length
  br i1 %is.same, label %read, label %failure
read:
  %inline = getelementptr ptr, ptr %object, i64 $tuple_items
  br i1 %is.list, label %list, label %next
list:
  %heap.items = call ptr @load_field(ptr %object, i64 $list_items)
  br label %next
next:
  %items = phi ptr [%inline, %read], [%heap.items, %list], [%items, %copy]
  %k = phi i64 [0, %read], [0, %list], [%k1, %copy]
  %more = icmp slt i64 %k, %length
  br i1 %more, label %inspect, label %success
inspect:
  %item = call ptr @load_field(ptr %items, i64 %k)
  %item.type = call ptr @load_field(ptr %item, i64 $object_type)
  %is.float = icmp eq ptr %item.type, @symjac.float
  br i1 %is.float, label %copy, label %failure
copy:
  %bits = call ptr @load_field(ptr %item, i64 $float_value)
  %slot = getelementptr ptr, ptr %data, i64 %k
  store ptr %bits, ptr %slot
  %k1 = add i64 %k, 1
  br label %next
success:
  ret i1 true
failure:
  ret i1 false
}

; Returns a new array for a list or a tuple that holds only floats, and null for anything else.
; Without the GIL, another thread may resize a list except while its lock is held. Allocating may
; suspend a critical section, so that comes first and the length is read again.
define internal ptr @convert_floats(ptr %object) alwaysinline {
start:
  %shape = alloca i64
  %section = alloca [4 x ptr]  ; larger than PyCriticalSection
  %type = call ptr @load_field(ptr %object, i64 $object_type)
  %is.list = icmp eq ptr %type, @symjac.list
  %is.tuple = icmp eq ptr %type, @symjac.tuple
  %is.either = or i1 %is.list, %is.tuple
  br i1 %is.either, label %sequence, label %failure
sequence:
  %length.at = getelementptr i64, ptr %object, i64 $sequence_length
  %length = load atomic i64, ptr %length.at monotonic, align 8
  store i64 %length, ptr %shape
  %array = call ptr @allocate_empty(i64 1, ptr %shape)
  %failed = icmp eq ptr %array, null
  br i1 %failed, label %failure, label %allocated
allocated:
  %needs.lock = and i1 %is.list, $IS_FREE_THREADED
  br i1 %needs.lock, label %lock, label %copy
lock:
  call void @symjac.PyCriticalSection_Begin(ptr %section, ptr %object)
  br label %copy
copy:
  %data = call ptr @load_field(ptr %array, i64 $array_data)
  %is.copied = call i1 @copy_floats(ptr %object, i1 %is.list, i64 %length, ptr %data)
  br i1 %needs.lock, label %unlock, label %copied
unlock:
  call void @symjac.PyCriticalSection_End(ptr %section)
  br label %copied
copied:
  br i1 %is.copied, label %success, label %discard
success:
  ret ptr %array
discard:
  call void @symjac.Py_DecRef(ptr %array)
  br label %failure
failure:
  ret ptr null
}

; `self` is (fallback, kernel, argument count, owner, stack size, *bound arguments). Runs the
; kernel on `args` and the bound arguments. `caller.stack` is null unless the stack was switched.
define internal ptr @run_kernel(ptr %self, ptr %args, i64 %count, ptr %caller.stack) alwaysinline {
start:
  %items = getelementptr ptr, ptr %self, i64 $tuple_items
  %size.at = getelementptr i64, ptr %self, i64 $sequence_length
  %size = load i64, ptr %size.at
  %bound = sub i64 %size, 5
  %total = add i64 %count, %bound
  %arguments = alloca ptr, i64 %total
  br label %copy
copy:
  %k = phi i64 [0, %start], [%k1, %copy]
  %is.passed = icmp slt i64 %k, %count
  %bound.index = sub i64 %k, %count
  %index = add i64 %bound.index, 5
  %from = select i1 %is.passed, ptr %args, ptr %items
  %source.index = select i1 %is.passed, i64 %k, i64 %index
  %argument = call ptr @load_field(ptr %from, i64 %source.index)
  %slot = getelementptr ptr, ptr %arguments, i64 %k
  store ptr %argument, ptr %slot
  %k1 = add i64 %k, 1
  %more = icmp slt i64 %k1, %total
  br i1 %more, label %copy, label %run
run:
  %point = load ptr, ptr %args
  %converted = call ptr @convert_floats(ptr %point)
  %is.same = icmp eq ptr %converted, null
  %first = select i1 %is.same, ptr %point, ptr %converted
  store ptr %first, ptr %arguments
  %kernel.object = call ptr @load_field(ptr %items, i64 1)
  %kernel = call ptr @symjac.PyLong_AsVoidPtr(ptr %kernel.object)
  %result = call ptr %kernel(ptr %arguments, ptr %caller.stack)
  br i1 %is.same, label %end, label %free
free:
  call void @symjac.Py_DecRef(ptr %converted)
  br label %end
end:
  ret ptr %result
}

define internal ptr @run_packed(ptr %packed, ptr %caller.stack) {
  %self = call ptr @load_field(ptr %packed, i64 0)
  %args = call ptr @load_field(ptr %packed, i64 1)
  %count.at = getelementptr i64, ptr %packed, i64 2
  %count = load i64, ptr %count.at
  %result = call ptr @run_kernel(ptr %self, ptr %args, i64 %count, ptr %caller.stack)
  ret ptr %result
}

; The built-in function. A call that the kernel declines is forwarded unchanged to `fallback`.
define ptr @call_kernel(ptr %self, ptr %args, i64 %count, ptr %keywords) {
start:
  %packed = alloca {ptr, ptr, i64}
  %items = getelementptr ptr, ptr %self, i64 $tuple_items
  %arity.object = call ptr @load_field(ptr %items, i64 2)
  %arity = call ptr @symjac.PyLong_AsVoidPtr(ptr %arity.object)
  %expected = ptrtoint ptr %arity to i64
  %a = icmp eq i64 %count, %expected
  %b = icmp eq ptr %keywords, null
  %is.positional = and i1 %a, %b
  br i1 %is.positional, label %positional, label %decline
positional:
  %stack.object = call ptr @load_field(ptr %items, i64 4)
  %is.small = icmp eq ptr %stack.object, @symjac.None
  br i1 %is.small, label %small, label %large
large:
  %stack.word = call ptr @symjac.PyLong_AsVoidPtr(ptr %stack.object)
  %stack.size = ptrtoint ptr %stack.word to i64
  %with.self = insertvalue {ptr, ptr, i64} poison, ptr %self, 0
  %with.args = insertvalue {ptr, ptr, i64} %with.self, ptr %args, 1
  %with.count = insertvalue {ptr, ptr, i64} %with.args, i64 %count, 2
  store {ptr, ptr, i64} %with.count, ptr %packed
  %switched = call ptr @symjac.call_on_new_stack(ptr @run_packed, ptr %packed, i64 %stack.size)
  br label %returned
small:
  %direct = call ptr @run_kernel(ptr %self, ptr %args, i64 %count, ptr null)
  br label %returned
returned:
  %result = phi ptr [%switched, %large], [%direct, %small]
  %is.missing = icmp eq ptr %result, null
  br i1 %is.missing, label %missing, label %end
missing:
  %error = call ptr @symjac.PyErr_Occurred()
  %declined = icmp eq ptr %error, null
  br i1 %declined, label %decline, label %end
end:
  ret ptr %result
decline:
  %fallback = load ptr, ptr %items
  %output = call ptr @symjac.PyObject_Vectorcall(ptr %fallback, ptr %args, i64 %count,
                                                 ptr %keywords)
  ret ptr %output
}
"""


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def _get_python_api_function(name: str, return_type: Any, *parameter_types: Any) -> Any:
    return ctypes.PYFUNCTYPE(return_type, *parameter_types)((name, ctypes.pythonapi))


_new_builtin = _get_python_api_function(
    "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)


def _load_runtime() -> int:
    validate_offsets(OFFSETS)
    capsule = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API
    get_pointer = _get_python_api_function(
        "PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
    )
    api_table = ctypes.cast(get_pointer(capsule, None), ctypes.POINTER(ctypes.c_void_p))
    for name, slot in {"PyArray_New": 93, "PyArray_Return": 76, "PyArray_Zeros": 183}.items():
        export_symbol(name, api_table[slot])
    for python_type in (np.ndarray, float, np.float64, list, tuple):
        export_symbol(python_type.__name__, id(python_type))
    export_symbol("real_dtype", id(np.dtype(np.float64)))
    export_symbol("intp_dtype", id(np.dtype(np.intp)))
    export_symbol("None", id(None))
    source = Template(_SOURCE).substitute(
        OFFSETS._asdict(),
        NPY_DOUBLE=np.dtype(float).num,
        IS_FREE_THREADED=int(bool(sysconfig.get_config_var("Py_GIL_DISABLED"))),
    )
    publish_stack_functions()
    publish_poll_function()
    get_current_target().publish_module(
        source,
        ("check_arguments", "allocate_arrays", "release_objects", "pack_results", "call_kernel"),
    )
    return int(llvm.address_of_symbol("symjac.call_kernel"))


_CALL_KERNEL_ADDRESS = _load_runtime()
_METHODS: dict[tuple[str, str], _MethodDef] = {}


class _KernelState(tuple[Any, ...]):
    """The `__self__` of a built-in method. It pickles as the owner of the fallback method."""

    __slots__ = ()

    def __reduce__(self) -> Any:
        return self[0].__self__.__reduce__()


class MachineCode(NamedTuple):
    """A kernel's address, the object that keeps it loaded, and a bound on its stack in bytes."""

    address: int
    owner: Any
    stack_bound: int


def make_builtin(
    fallback: Callable[..., Any],
    kernel: MachineCode,
    argument_count: int,
    bound_arguments: Sequence[Any] = (),
) -> Callable[..., Any]:
    """Return a built-in function, named as `fallback`, that runs `kernel` with no Python frame."""
    name, doc = fallback.__name__, fallback.__doc__ or ""
    key = name, doc
    # A built-in function only points to its definition, which must therefore never be freed.
    method = _METHODS.get(key)
    if method is None:
        doc = f"{name}($self, /, *arguments, **parameters)\n--\n\n{doc}"
        method = _MethodDef(
            name.encode(), _CALL_KERNEL_ADDRESS, _FASTCALL_WITH_KEYWORDS, doc.encode()
        )
        method = _METHODS.setdefault(key, method)
        # At exit this module's globals are cleared before the last built-in function is freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(method))
    frame_bytes = kernel.stack_bound + WORD_BYTES * (argument_count + len(bound_arguments))
    stack_size = get_stack_size(frame_bytes) if frame_bytes > MAX_CALLER_STACK_BYTES else None
    state = _KernelState(
        (fallback, kernel.address, argument_count, kernel.owner, stack_size, *bound_arguments)
    )
    function: Callable[..., Any] = _new_builtin(ctypes.addressof(method), state, None)
    return function


def is_kernel(function: object) -> bool:
    """Return True if `function` was made by `make_builtin`."""
    return type(getattr(function, "__self__", None)) is _KernelState
