"""A kernel's prologue and epilogue: argument checks, result allocation and layout variants.

A kernel takes Python objects. It declines those that it cannot safely read, by returning null.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from threading import RLock
from typing import Any, NamedTuple

import numpy as np

from symjac.codegen.llvm import cpython_abi
from symjac.codegen.llvm.abi import ALIGNED, CONTIGUOUS, OFFSETS
from symjac.codegen.llvm.emit_values import ValueEmitter
from symjac.codegen.llvm.interrupts import CallState
from symjac.codegen.llvm.ir_builder import BOOL, DOUBLE, INTEGER, POINTER, Int, Value, as_i64
from symjac.codegen.llvm.jit import Target, get_current_target
from symjac.codegen.llvm.memory import (
    CACHE_LINE_ELEMENTS,
    Arena,
    Array,
    MemoryEmitter,
    StorageClass,
)
from symjac.codegen.llvm.strips import InterruptibleBuilder
from symjac.errors import InputError
from symjac.ir.block_tensor import Tensor
from symjac.lowering.program import Program

# A kernel of at least this cost, about 20 µs, releases the GIL.
MIN_GIL_RELEASE_COST = 1_000_000
# Up to this many strided elements are copied, which avoids compiling a variant for their layout.
MAX_COPIED_ELEMENTS = 512
# A result this large is allocated in new pages, which the operating system has already zeroed.
MIN_CALLOC_ELEMENTS = 2**22


class Parameter(NamedTuple):
    """A float if the rank is 0, else an array of float64 or of intp."""

    rank: int
    is_intp: bool = False


def get_kernel_parameters(program: Program) -> Sequence[Parameter]:
    return [
        Parameter(len(tensor.dims), program.row_index_input in tensor.blocks.values())
        for tensor in program.arguments
    ]


class KernelFrame:
    """The kernel function being emitted. Values that do not depend on its body are hoisted."""

    def __init__(
        self, target: Target, parameters: Sequence[Parameter], strided: Collection[int]
    ) -> None:
        self.builder = builder = InterruptibleBuilder(target.width)
        self.parameters, self.strided = parameters, strided
        self.memory = MemoryEmitter(builder, target, Arena(builder.create_register(POINTER, 1)))
        self.cost: Int = 0
        self._shapes_match: Value | None = None
        self._results: list[Array] = []
        self._zeroed: dict[Array, Int] = {}

    @contextmanager
    def define_kernel(self) -> Iterator[None]:
        builder, count = self.builder, len(self.parameters)
        descriptors = []
        for index, (rank, is_intp) in enumerate(self.parameters):
            flags = ALIGNED if index in self.strided else ALIGNED | CONTIGUOUS
            descriptors.append(f"[3 x i32] [i32 {rank}, i32 {flags}, i32 {int(is_intp)}]")
        table = f"[{count} x [3 x i32]] [{', '.join(descriptors)}]"
        builder.definitions["@signature"] = f"@signature = private constant {table}"
        with builder.define_function("@kernel", POINTER, [POINTER] * 2) as registers:
            self._objects, self._caller_stack = registers
            builder.append_instruction(
                f"{builder.call_state.text} = alloca [{len(CallState)} x i64]"
            )
            self._scalars = builder.emit_alloca(f"[{count} x double]")
            operands = self._objects, Value("@signature", POINTER), count, self._scalars
            is_valid = builder.emit_call(BOOL, "@symjac.check_arguments", *operands)
            builder.branch_if_false(is_valid, "decline")
            yield
            builder.append_lines(["decline:", "ret ptr null"])

    def _load_field(self, type: str, pointer: Value, word: int) -> Value:
        return self.builder.emit_load(type, self.builder.emit_gep(pointer, word), invariant_depth=0)

    def load_scalar(self, index: int) -> Value:
        return self._load_field(DOUBLE, self._scalars, index)

    def load_axis_length(self, index: int, axis: int = 0) -> Value:
        argument = self._load_field(POINTER, self._objects, index)
        shape = self._load_field(POINTER, argument, OFFSETS.array_shape)
        return self._load_field(INTEGER, shape, axis)

    def load_array(
        self, index: int, shape: Sequence[Int], storage: StorageClass = StorageClass.ARGUMENT
    ) -> Array:
        """Return argument `index` as an array. The kernel declines it unless it has `shape`."""
        builder, argument = self.builder, self._load_field(POINTER, self._objects, index)
        for axis, length in enumerate(shape):
            self._shapes_match = builder.combine_masks(
                self._shapes_match,
                builder.emit_compare("eq", self.load_axis_length(index, axis), length),
            )
        array = self.memory.make_contiguous_array(
            self._load_field(POINTER, argument, OFFSETS.array_data), shape, storage
        )
        if index in self.strided:
            strides = self._load_field(POINTER, argument, OFFSETS.array_strides)
            byte_strides = (self._load_field(INTEGER, strides, axis) for axis in range(len(shape)))
            element_strides = tuple(builder.emit_binary("ashr", x, as_i64(3)) for x in byte_strides)
            array = array._replace(strides=element_strides)
        return array._replace(type=INTEGER) if self.parameters[index].is_intp else array

    def bind_arguments(self, values: ValueEmitter, arguments: dict[int, Tensor]) -> None:
        """Bind `arguments` in `values`. Scalars come first, since they determine the sizes."""
        for index, tensor in arguments.items():
            if not tensor.dims:
                values.node_values |= dict.fromkeys(tensor.blocks.values(), self.load_scalar(index))
        for index, tensor in arguments.items():
            if tensor.dims:
                array = self.load_array(index, values.get_shape(tensor))
                for key, leaf in tensor.blocks.items():
                    values.views[leaf] = values.get_block_view(array, tensor, key)

    def add_result(self, shape: Sequence[Int]) -> Array:
        pointer = self.builder.create_register(POINTER, 1)
        self._results.append(self.memory.make_contiguous_array(pointer, shape, StorageClass.SHARED))
        return self._results[-1]

    def zero_result(self, result: Array) -> None:
        """Zero-fill `result`, or have it allocated as zeros if it is large."""
        builder = self.builder
        is_small = builder.emit_compare(
            "slt", builder.emit_element_count(result.shape), MIN_CALLOC_ELEMENTS
        )
        self._zeroed[result] = builder.emit_select(is_small, 0, 1)
        with builder.emit_if(is_small):
            self.memory.zero_array(result)

    @contextmanager
    def open_body(self) -> Iterator[None]:
        """Enclose code that runs after the shape checks and the allocation of results and arena."""
        builder, arena = self.builder, self.memory.arena
        with builder.open_scope() as lines:
            builder.hoist_limit = builder.depth
            yield
        builder.hoist_limit = 0
        if self._shapes_match:
            builder.branch_if_false(self._shapes_match, "decline")
        shapes = [(self._zeroed.get(x, 0), len(x.shape), *x.shape) for x in self._results]
        if arena.size != 0:
            shapes.append((0, 1, builder.emit_add(arena.size, CACHE_LINE_ELEMENTS)))
        arrays = builder.emit_alloca(f"[{len(shapes)} x ptr]")
        sizes = builder.emit_struct([n for shape in shapes for n in shape])
        allocated = builder.emit_call(BOOL, "@symjac.allocate_arrays", arrays, len(shapes), sizes)
        builder.branch_if_false(allocated, "decline")
        fields = [
            builder.emit_gep(
                builder.emit_load(POINTER, builder.emit_gep(arrays, index)), OFFSETS.array_data
            )
            for index in range(len(shapes))
        ]
        for result, data in zip(self._results, fields, strict=False):
            builder.append_instruction(f"{result.pointer.text} = load ptr, {data}")
        if arena.size != 0:
            start = builder.emit_gep(builder.emit_load(POINTER, fields[-1]), CACHE_LINE_ELEMENTS)
            aligned = builder.emit_call(
                POINTER, "@llvm.ptrmask.p0.i64", start, -8 * CACHE_LINE_ELEMENTS
            )
            builder.append_instruction(f"{arena.base.text} = bitcast {aligned} to ptr")
        with self._handle_cancellation(arrays, len(shapes)), self._release_gil():
            builder.append_lines(lines)
        results = builder.emit_call(
            POINTER, "@symjac.pack_results", arrays, len(self._results), len(shapes)
        )
        builder.append_instruction(f"ret {results}")

    @contextmanager
    def _handle_cancellation(self, arrays: Value, array_count: int) -> Iterator[None]:
        """Enclose code that polls. If a signal handler raised, free `arrays` and return null."""
        builder = self.builder
        if not builder.has_polls:
            yield
            return
        for field in CallState:
            initial = self._caller_stack if field is CallState.CALLER_STACK else as_i64(0)
            builder.emit_store(initial, builder.get_state_field(field))
        yield
        is_cancelled = builder.emit_load(INTEGER, builder.get_state_field(CallState.IS_CANCELLED))
        with builder.emit_if(builder.emit_compare("ne", is_cancelled, 0)):
            builder.emit_void_call("@symjac.release_objects", arrays, 0, array_count)
            builder.append_lines(["ret ptr null", f"{builder.create_label()}:"])

    @contextmanager
    def _release_gil(self) -> Iterator[None]:
        """Enclose code that runs without the GIL if its cost is at least `MIN_GIL_RELEASE_COST`."""
        builder = self.builder
        if isinstance(self.cost, int) and self.cost < MIN_GIL_RELEASE_COST:
            yield
            return
        state = builder.get_state_field(CallState.THREAD_STATE)
        is_long = builder.emit_compare("sge", self.cost, MIN_GIL_RELEASE_COST)
        with builder.emit_if(is_long):
            builder.emit_store(builder.emit_call(POINTER, "@symjac.PyEval_SaveThread"), state)
        yield
        with builder.emit_if(is_long):
            builder.emit_void_call(
                "@symjac.PyEval_RestoreThread", builder.emit_load(POINTER, state)
            )


class KernelVariants:
    """A kernel compiled for contiguous arrays, and on demand for each set of strided arguments."""

    def __init__(
        self, parameters: Sequence[Parameter], emit_kernel: Callable[[KernelFrame], object]
    ) -> None:
        self._parameters = parameters
        self._emit_kernel = emit_kernel
        self._target = get_current_target()
        self._loaded: dict[tuple[int, ...], cpython_abi.MachineCode] = {}
        self._entry_points: dict[tuple[int, ...], Callable[..., Any]] = {}
        # Emitting adds nodes to the program's graph, so only one thread may do so at a time.
        self._lock = RLock()

    def _emit_code(self, strided: tuple[int, ...]) -> InterruptibleBuilder:
        frame = KernelFrame(self._target, self._parameters, strided)
        with self._lock, frame.define_kernel():
            self._emit_kernel(frame)
        return frame.builder

    def emit_source(self) -> str:
        return self._emit_code(()).get_source()

    def make_entry_point(
        self,
        fallback: Callable[..., Any],
        bound_arguments: Sequence[Any] = (),
        strided: tuple[int, ...] = (),
    ) -> Callable[..., Any]:
        """Return the kernel with its last arguments bound. Declined calls go to `fallback`."""
        if strided not in self._loaded:
            builder = self._emit_code(strided)
            owner, (address,) = self._target.load_module(builder.get_source(), ["kernel"])
            self._loaded[strided] = cpython_abi.MachineCode(
                address, owner, builder.get_stack_bound()
            )
        argument_count = len(self._parameters) - len(bound_arguments)
        return cpython_abi.make_builtin(
            fallback, self._loaded[strided], argument_count, bound_arguments
        )

    def run_kernel(self, *arguments: Any) -> Any:
        """Run the kernel on arguments of any layout."""
        converted = list(map(_convert_argument, arguments, self._parameters))
        strided = tuple(
            k for k, x in enumerate(converted) if type(x) is not float and not x.flags.c_contiguous
        )
        if strided not in self._entry_points:
            self._entry_points[strided] = self.make_entry_point(_raise_shape_error, (), strided)
        return self._entry_points[strided](*converted)


def _convert_argument(value: Any, parameter: Parameter) -> Any:
    if not parameter.rank:
        return float(value)
    dtype = np.dtype(np.intp if parameter.is_intp else np.float64)
    array = np.asarray(value, dtype)
    if not array.flags.aligned or (
        array.size <= MAX_COPIED_ELEMENTS and not array.flags.c_contiguous
    ):
        array = array.copy()
    # An unpickled array's dtype is equal but not identical, and the kernel compares identity.
    return array if array.dtype is dtype else array.view(dtype)


def _raise_shape_error(*arguments: Any) -> Any:
    shapes = ", ".join(str(np.shape(x)) for x in arguments if np.ndim(x))
    raise InputError(
        f"the arrays' shapes ({shapes}) are no longer those that were checked; "
        "bind an array again after reshaping it in place"
    )
