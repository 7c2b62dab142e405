"""A textual LLVM IR builder with CSE and loop-invariant hoisting of pure instructions."""

import re
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

DOUBLE, INTEGER, BOOL, POINTER = "double", "i64", "i1", "ptr"
# Element counts saturate at this value, which no allocation can reach, so they never overflow.
MAX_ELEMENT_COUNT = 2**48
# LLVM's scheduler takes quadratic time in the length of a basic block.
MAX_BLOCK_INSTRUCTIONS = 512


class Value(NamedTuple):
    """A constant or a register, and the depth of the scope that defines it."""

    text: str
    type: str
    depth: int = 0

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    @property
    def is_vector(self) -> bool:
        return self.type[0] == "<"


# A Python int is a compile-time constant, so arithmetic on it is constant-folded.
type Int = int | Value
TRUE = Value("true", BOOL)


def as_f64(number: float) -> Value:
    return Value(f"0x{struct.pack('>d', number).hex()}", DOUBLE)


# Adding this to a double rounds it to an integer, which is left in the low mantissa bits.
ROUNDING_BIAS = as_f64(1.5 * 2**52)


def as_i64(number: Int) -> Value:
    return Value(str(number), INTEGER) if isinstance(number, int) else number


def get_max_depth(*numbers: Int | None) -> int:
    return max((x.depth for x in numbers if isinstance(x, Value)), default=0)


def _get_slot_bytes(type: str) -> int:
    """Return 8 for a scalar type, and 8 for each element of a vector or array type."""
    return 8 * int(type[1:].split()[0]) if type[0] in "<[" else 8


class IRBuilder:
    """Builds one module, with vectors of `width` lanes.

    An instruction is appended to the innermost open scope. A pure one is hoisted to the outermost
    scope in which its operands are defined.
    """

    def __init__(self, width: int) -> None:
        self.width = width
        self.definitions: dict[str, str] = {}
        self._scopes: list[tuple[list[str], dict[str, Value]]] = []
        self._registers: dict[str, Value] = {}
        self._allocas: list[str] = []
        self._alloca_types: list[str] = []
        self._label_count = 0
        # Vector instructions and loads are not hoisted above this scope depth.
        self.hoist_limit = 0
        self.lane_indices = self.make_constant_vector(range(width))

    @property
    def depth(self) -> int:
        return len(self._scopes) - 1

    def get_source(self) -> str:
        return "\n".join(self.definitions.values()) + "\n"

    def get_stack_bound(self) -> int:
        """Return the bytes of stack that the module needs if every register so far is spilled."""
        type_counts = Counter(value.type for value in self._registers.values())
        type_counts.update(self._alloca_types)
        return sum(count * _get_slot_bytes(type) for type, count in type_counts.items())

    # Instructions

    def create_register(self, type: str, depth: int) -> Value:
        name = f"%v{len(self._registers)}"
        value = self._registers[name] = Value(name, type, depth)
        return value

    def append_instruction(self, line: str, depth: int = -1) -> None:
        """Append `line` to the scope at `depth`, by default the innermost."""
        self._scopes[depth][0].append(line)

    def emit_ordered(self, type: str, instruction: str) -> Value:
        """Emit `instruction` in the current scope, without CSE or hoisting. Return its register."""
        value = self.create_register(type, self.depth)
        self.append_instruction(f"{value.text} = {instruction}")
        return value

    def emit_pure(self, type: str, instruction: str, *operands: Value, depth: int = 0) -> Value:
        """Emit `instruction` with CSE, hoisted as far as `operands` and `depth` allow."""
        for operand in operands:
            if operand.depth > depth:
                depth = operand.depth
        if depth < self.hoist_limit and type[0] == "<":
            depth = self.hoist_limit
        lines, cse_table = self._scopes[depth]
        value = cse_table.get(instruction)
        if value is None:
            value = cse_table[instruction] = self.create_register(type, depth)
            lines.append(f"{value.text} = {instruction}")
        return value

    def _format_call(self, type: str, name: str, operands: Sequence[Value]) -> str:
        """Return the text of a call instruction, and declare `name` if necessary."""
        if name not in self.definitions:
            types = ", ".join(operand.type for operand in operands)
            self.definitions[name] = f"declare {type} {name}({types}) nounwind"
        return f"call {type} {name}({', '.join(map(str, operands))})"

    def emit_call(self, type: str, name: str, *operands: Int) -> Value:
        return self.emit_ordered(type, self._format_call(type, name, list(map(as_i64, operands))))

    def emit_pure_call(self, type: str, name: str, *operands: Value) -> Value:
        return self.emit_pure(type, self._format_call(type, name, operands), *operands)

    def emit_void_call(self, name: str, *operands: Int, depth: int = -1) -> None:
        self.append_instruction(self._format_call("void", name, list(map(as_i64, operands))), depth)

    def emit_intrinsic(self, name: str, *operands: Value) -> Value:
        operands = self.broadcast_operands(*operands)
        type = operands[0].type
        return self.emit_pure_call(type, f"@llvm.{name}.{self._get_type_suffix(type)}", *operands)

    def _get_type_suffix(self, type: str) -> str:
        element = "f64" if DOUBLE in type else INTEGER
        return f"v{self.width}{element}" if type[0] == "<" else element

    # Scalar or vector operands; scalars are broadcast

    def get_vector_type(self, type: str) -> str:
        return f"<{self.width} x {type}>"

    def make_constant_vector(self, numbers: Sequence[int], type: str = INTEGER) -> Value:
        elements = ", ".join(f"{type} {k}" for k in numbers)
        return Value(f"<{elements}>", f"<{len(numbers)} x {type}>")

    def emit_splat(self, x: Value) -> Value:
        if x.is_vector:
            return x
        type = self.get_vector_type(x.type)
        if x.text[0] != "%":
            return Value(f"splat ({x})", type)
        first = self.emit_pure(type, f"insertelement {type} poison, {x}, i64 0", x)
        return self.emit_shuffle(first, first, [0] * self.width)

    def emit_shuffle(self, x: Value, y: Value, indices: Sequence[int]) -> Value:
        return self.emit_pure(
            x.type, f"shufflevector {x}, {y}, {self.make_constant_vector(indices, 'i32')}", x, y
        )

    def extract_lane(self, x: Value, lane: int) -> Value:
        if not x.is_vector:
            return x
        return self.emit_pure(x.type.split()[-1][:-1], f"extractelement {x}, i64 {lane}", x)

    def build_vector(self, elements: Sequence[Value]) -> Value:
        vector = Value("poison", self.get_vector_type(elements[0].type))
        for lane, element in enumerate(elements):
            vector = self.emit_pure(
                vector.type, f"insertelement {vector}, {element}, i64 {lane}", vector, element
            )
        return vector

    def broadcast_operands(self, *operands: Value) -> tuple[Value, ...]:
        """Splat the scalar `operands` if any operand is a vector."""
        return (
            tuple(map(self.emit_splat, operands))
            if any(x.is_vector for x in operands)
            else operands
        )

    def emit_binary(self, opcode: str, x: Value, y: Value) -> Value:
        if x.type != y.type:
            x, y = self.emit_splat(x), self.emit_splat(y)
        return self.emit_pure(x.type, f"{opcode} {x.type} {x.text}, {y.text}", x, y)

    def emit_compare(self, predicate: str, x: Int, y: Int) -> Value:
        a, b = self.broadcast_operands(as_i64(x), as_i64(y))
        opcode = "fcmp" if DOUBLE in a.type else "icmp"
        type = self.get_vector_type(BOOL) if a.is_vector else BOOL
        return self.emit_pure(type, f"{opcode} {predicate} {a}, {b.text}", a, b)

    def emit_select(self, condition: Value, x: Int, y: Int) -> Value:
        condition, a, b = self.broadcast_operands(condition, as_i64(x), as_i64(y))
        return self.emit_pure(a.type, f"select {condition}, {a}, {b}", condition, a, b)

    def combine_masks(self, x: Value | None, y: Value | None) -> Value | None:
        """Return the conjunction of `x` and `y`, where None means always true."""
        if x is None:
            return y
        if y is None:
            return x
        return self.emit_binary("and", x, y)

    def emit_not(self, condition: Value) -> Value:
        return self.emit_binary("xor", condition, TRUE)

    def emit_lane_mask(self, stop: Int, first: Int) -> Value:
        """Return the mask of the lanes k for which `first` + k < `stop`."""
        return self.emit_compare("slt", self.lane_indices, self.emit_sub(stop, first))

    def emit_cast(self, opcode: str, x: Value, type: str) -> Value:
        type = self.get_vector_type(type) if x.is_vector else type
        return self.emit_pure(type, f"{opcode} {x} to {type}", x)

    # Integers

    def emit_add(self, x: Int, y: Int) -> Int:
        if isinstance(x, int) and isinstance(y, int):
            return x + y
        if x == 0:
            return y
        if y == 0:
            return x
        return self.emit_binary("add", as_i64(x), as_i64(y))

    def emit_mul(self, x: Int, y: Int) -> Int:
        if isinstance(x, int) and isinstance(y, int):
            return x * y
        if x == 0 or y == 0:
            return 0
        if x == 1:
            return y
        if y == 1:
            return x
        return self.emit_binary("mul", as_i64(x), as_i64(y))

    def emit_smin(self, x: Int, y: Int) -> Int:
        if isinstance(x, int) and isinstance(y, int):
            return min(x, y)
        return self.emit_intrinsic("smin", as_i64(x), as_i64(y))

    def emit_smax(self, x: Int, y: Int) -> Int:
        if isinstance(x, int) and isinstance(y, int):
            return max(x, y)
        return self.emit_intrinsic("smax", as_i64(x), as_i64(y))

    def emit_ceil_div(self, dividend: Int, divisor: Int) -> Int:
        """Return `dividend` / `divisor`, rounded up. `divisor` must be positive."""
        if isinstance(dividend, int) and isinstance(divisor, int):
            return -(-dividend // divisor)
        if divisor == 1:
            return dividend
        return self.emit_binary(
            "udiv", as_i64(self.emit_add(dividend, self.emit_add(divisor, -1))), as_i64(divisor)
        )

    def emit_round_up(self, count: Int, multiple: int) -> Int:
        return self.emit_mul(self.emit_ceil_div(count, multiple), multiple)

    def emit_round_down(self, count: Int, power_of_two: int) -> Int:
        if isinstance(count, int):
            return count & -power_of_two
        return self.emit_binary("and", count, as_i64(-power_of_two))

    def emit_sub(self, x: Int, y: Int) -> Int:
        return self.emit_add(x, -y) if isinstance(y, int) else self.emit_binary("sub", as_i64(x), y)

    def emit_element_count(self, sizes: Sequence[Int]) -> Int:
        """Return the product of `sizes`, saturated at `MAX_ELEMENT_COUNT`."""
        total: Int = 1
        if 0 in sizes:
            return 0
        for size in sizes:
            if 1 in (total, size) or (isinstance(total, int) and isinstance(size, int)):
                total = self.emit_mul(total, size)
            else:
                factors = as_i64(total), as_i64(size), Value("0", "i32")
                total = self.emit_pure_call(INTEGER, "@llvm.smul.fix.sat.i64", *factors)
            total = self.emit_smin(total, MAX_ELEMENT_COUNT)
        return total

    def emit_float_to_int(self, x: Value) -> Value:
        """Truncate the double `x` to i64. On overflow the result is arbitrary, but not poison."""
        if x.is_vector and self.width == 4:  # AVX2 would convert one lane at a time
            shifted = self.emit_binary("fadd", self.emit_intrinsic("trunc", x), ROUNDING_BIAS)
            bits = (self.emit_cast("bitcast", value, INTEGER) for value in (shifted, ROUNDING_BIAS))
            return self.emit_binary("sub", *bits)
        return as_i64(self.emit_freeze(self.emit_cast("fptosi", x, INTEGER)))

    def emit_freeze(self, x: Int) -> Int:
        """Return `x` as a value that is opaque to LLVM's analyses."""
        return x if isinstance(x, int) else self.emit_pure(x.type, f"freeze {x}", x)

    # Memory. Every element has 8 bytes.

    def emit_gep(self, pointer: Value, element_offset: Int) -> Value:
        if element_offset == 0:
            return pointer
        index = as_i64(element_offset)
        type = self.get_vector_type(POINTER) if index.is_vector else POINTER
        return self.emit_pure(type, f"getelementptr double, {pointer}, {index}", pointer, index)

    def emit_alloca(self, type: str) -> Value:
        value = self.create_register(POINTER, self.depth)
        self._allocas.append(f"{value.text} = alloca {type}")
        self._alloca_types.append(type)
        return value

    def emit_load(
        self,
        type: str,
        pointer: Value,
        mask: Value | None = None,
        invariant_depth: int | None = None,
    ) -> Value:
        """Emit a load. `invariant_depth` is that of a scope in which the memory is constant."""
        operands = [pointer]
        instruction = f"load {type}, {pointer}, align 8"
        if mask:
            operands += [Value("8", "i32"), self.emit_splat(mask), Value("zeroinitializer", type)]
            name = f"@llvm.masked.load.{self._get_type_suffix(type)}.p0"
            instruction = self._format_call(type, name, operands)
        if invariant_depth is None:
            return self.emit_ordered(type, instruction)
        return self.emit_pure(type, instruction, *operands, depth=invariant_depth)

    def emit_store(self, value: Value, pointer: Value, mask: Value | None = None) -> None:
        if mask:
            operands = [self.emit_splat(value), pointer, Value("8", "i32"), self.emit_splat(mask)]
            self.emit_void_call(f"@llvm.masked.store.v{self.width}f64.p0", *operands)
        else:
            self.append_instruction(f"store {value}, {pointer}, align 8")

    def emit_prefetch(self, pointer: Value) -> None:
        """Prefetch `pointer` for reading. The address need not be valid."""
        hints = [Value(text, "i32") for text in "031"]  # read, high locality, data cache
        self.emit_void_call("@llvm.prefetch.p0", pointer, *hints)

    def emit_any_lane(self, condition: Value) -> Value:
        bits = self.emit_pure(f"i{self.width}", f"bitcast {condition} to i{self.width}", condition)
        return self.emit_compare("ne", bits, Value("0", bits.type))

    def emit_struct(self, values: Sequence[Int]) -> Value:
        """Store `values` in consecutive words on the stack, and return their address."""
        pointer = self.emit_alloca(f"[{len(values)} x i64]")
        for k, value in enumerate(values):
            self.emit_store(as_i64(value), self.emit_gep(pointer, k))
        return pointer

    # Control flow

    def create_label(self) -> str:
        self._label_count += 1
        return f"b{self._label_count}"

    @contextmanager
    def open_scope(self) -> Iterator[list[str]]:
        """Open a scope and yield its lines, which the caller must append to an outer scope."""
        self._scopes.append(([], {}))
        yield self._scopes[-1][0]
        self._scopes.pop()

    def append_lines(self, lines: list[str]) -> None:
        self._scopes[-1][0].extend(lines)

    def branch_if_false(self, condition: Value, label: str) -> None:
        fallthrough = self.create_label()
        self.append_lines(
            [f"br {condition}, label %{fallthrough}, label %{label}", f"{fallthrough}:"]
        )

    def emit_label(self, label: str) -> None:
        self.append_lines([f"br label %{label}", f"{label}:"])

    @contextmanager
    def emit_if(self, condition: Value | None) -> Iterator[None]:
        """Make the enclosed instructions conditional. A `condition` of None is always true."""
        if condition is None:
            yield
            return
        with self.open_scope() as lines:
            yield
        end = self.create_label()
        self.branch_if_false(condition, end)
        self.append_lines(lines)
        self.emit_label(end)

    @contextmanager
    def emit_loop(self, start: Int, stop: Int, step: int = 1) -> Iterator[Value]:
        with self.open_scope() as lines:
            counter = self.create_register(INTEGER, self.depth)
            yield counter
        self._emit_loop_blocks(counter, lines, start, stop, step)

    def _emit_loop_blocks(
        self, counter: Value, lines: list[str], start: Int, stop: Int, step: int
    ) -> None:
        """Emit `lines` as the body of a loop that defines `counter`."""
        initial, limit = as_i64(start), as_i64(stop)
        preheader, header, latch, end = (self.create_label() for _ in range(4))
        incremented = self.create_register(INTEGER, counter.depth)
        if not (isinstance(start, int) and isinstance(stop, int) and start < stop):
            self.branch_if_false(self.emit_compare("slt", initial, limit), end)
        self.emit_label(preheader)
        self.emit_label(header)
        incoming = f"[{initial.text}, %{preheader}], [{incremented.text}, %{latch}]"
        self.append_instruction(f"{counter.text} = phi i64 {incoming}")
        self.append_lines(lines)
        self.emit_label(latch)
        self.append_instruction(f"{incremented.text} = add nsw {counter}, {step}")
        in_range = self.emit_ordered(BOOL, f"icmp slt {incremented}, {limit.text}")
        self.append_lines([f"br {in_range}, label %{header}, label %{end}", f"{end}:"])

    def _split_long_blocks(self, lines: list[str]) -> Iterator[str]:
        """Yield `lines`, split into basic blocks of about `MAX_BLOCK_INSTRUCTIONS` at most.

        A `callbr` on empty inline assembly costs no instruction, and LLVM cannot merge its blocks.
        """
        length = 0
        for line in lines:
            length = 0 if line[-1] == ":" else length + 1
            if length > MAX_BLOCK_INSTRUCTIONS:
                length, label = 0, self.create_label()
                yield f'callbr void asm sideeffect "", ""() to label %{label} []\n{label}:'
            yield line

    @contextmanager
    def define_function(
        self, name: str, return_type: str, types: Sequence[str], captured: list[Value] | None = None
    ) -> Iterator[list[Value]]:
        """Define the function `name` and yield its parameters. The body must emit a `ret`.

        A nested function appends the outer registers that it uses to `captured`, and loads them
        from the struct that its first parameter points to.
        """
        outer_state = self.hoist_limit, self._allocas
        first_register = len(self._registers)
        with self.open_scope() as lines:
            self.hoist_limit, self._allocas = self.depth, []
            parameters = [self.create_register(type, self.depth) for type in types]
            yield parameters
        prologue = self._allocas
        self.hoist_limit, self._allocas = outer_state
        if captured is not None:
            for number in dict.fromkeys(re.findall(r"%v(\d+)", " ".join(lines))):
                value = self._registers[f"%v{number}"]
                if int(number) < first_register or value.depth <= self.depth:
                    slot = len(captured)
                    address = f"%c{slot}"
                    prologue.append(f"{address} = getelementptr i64, {parameters[0]}, i64 {slot}")
                    prologue.append(f"{value.text} = load {value.type}, ptr {address}")
                    captured.append(value)
        body = "\n  ".join([*prologue, *self._split_long_blocks(lines)])
        signature = f"{return_type} {name}({', '.join(map(str, parameters))})"
        self.definitions[name] = f"define {signature} nounwind {{\n  {body}\n}}"
