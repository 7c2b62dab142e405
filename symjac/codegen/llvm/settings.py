"""The native backend's settings. Reading or changing them does not load LLVM."""

import ctypes
import os
from typing import NamedTuple

from symjac.errors import InputTypeError
from symjac.pickling import register_reducer
from symjac.validation import validate_count

MAX_THREADS = 128


@register_reducer
class NativeSettings(NamedTuple):
    threads: int
    vector_math: bool
    generic_cpu: bool


def _get_default_thread_count() -> int:
    # OpenMP takes a count for each level of nesting, and there is one level here.
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if outermost.isdecimal() and int(outermost):
        return int(outermost)
    return os.process_cpu_count() or 1


# Machine code reads this at every call.
thread_count = ctypes.c_int64(min(_get_default_thread_count(), MAX_THREADS))
_codegen_flags = {"vector_math": True, "generic_cpu": False}


def configure_native(
    *, threads: int | None = None, vector_math: bool | None = None, generic_cpu: bool | None = None
) -> NativeSettings:
    """Change the given settings for this process, and return all the previous settings.

    `threads` applies at once and never changes a result. `vector_math` (glibc's SIMD functions)
    and `generic_cpu` (only the architecture's baseline instructions) apply to later compilations.
    """
    previous = NativeSettings(thread_count.value, **_codegen_flags)
    flags = {"vector_math": vector_math, "generic_cpu": generic_cpu}
    for name, value in flags.items():
        if value not in (None, True, False):
            raise InputTypeError(f"{name} must be True or False, not {value!r}")
    if threads is not None:
        thread_count.value = min(validate_count("threads", threads, 1), MAX_THREADS)
    _codegen_flags.update({name: bool(value) for name, value in flags.items() if value is not None})
    return previous
