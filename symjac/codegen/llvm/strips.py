"""Strip-mines every loop that can be long, so that it polls for signals between strips.

An iteration gains no instruction, since the end of the strip replaces the end of the loop in its
test. No arithmetic is reordered, so polling changes no result. A cancelled loop exits, and so does
each loop around it or after it, at the end of its own strip; the kernel then discards its results.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, override

from symjac.codegen.llvm.interrupts import POLL, CallState
from symjac.codegen.llvm.ir_builder import (
    BOOL,
    INTEGER,
    POINTER,
    Int,
    IRBuilder,
    Value,
    as_i64,
    get_max_depth,
)

# The IR instructions in a strip: typically tens of microseconds, and well under a second even if
# each iteration calls the slowest function of the C library.
STRIP_INSTRUCTIONS = 2**17
# C's fmod takes microseconds for each lane where the exponents are far apart.
FREM_INSTRUCTIONS = 256
# Branch weights, which keep the spills around a poll out of the loop.
_UNLIKELY_BRANCH = '!prof !{!"branch_weights", i32 1, i32 100000}'
_FALSE = Value("false", BOOL)

# A number of instructions. That of a loop is computed only if another loop encloses it.
type _Cost = Int | _LoopCost


class _LoopCost(NamedTuple):
    start: Int
    stop: Int
    step: int
    iteration_costs: list[_Cost]


def _fits_one_strip(loop: _LoopCost, strip_length: Int) -> bool:
    """Return True if `loop` is known at compile time to fit in one strip."""
    if not (isinstance(loop.start, int) and isinstance(loop.stop, int)):
        return False
    return loop.stop - loop.start <= (strip_length if isinstance(strip_length, int) else loop.step)


class InterruptibleBuilder(IRBuilder):
    """A module whose loops poll. Costs are rounded to powers of two where that saves a division."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.has_polls = False
        # The `CallState` record, which the kernel allocates.
        self.call_state = self.create_register(POINTER, 0)
        # For each open loop or function: its depth, and the costs beyond its own lines.
        self._costs: list[tuple[int, list[_Cost]]] = []

    def get_state_field(self, field: CallState) -> Value:
        return self.emit_gep(self.call_state, field)

    def add_cost(self, cost: _Cost, depth: int | None = None) -> None:
        """Count `cost` in the scope at `depth`. A call to a function with a loop needs this."""
        depth = self.depth if depth is None else depth
        next(costs for opened, costs in reversed(self._costs) if opened <= depth).append(cost)

    @contextmanager
    def _collect_costs(self) -> Iterator[list[_Cost]]:
        self._costs.append((self.depth, []))
        yield self._costs[-1][1]
        self._costs.pop()

    @override
    @contextmanager
    def define_function(
        self, name: str, return_type: str, types: Sequence[str], captured: list[Value] | None = None
    ) -> Iterator[list[Value]]:
        with (
            super().define_function(name, return_type, types, captured) as parameters,
            self._collect_costs(),
        ):
            yield parameters

    @override
    @contextmanager
    def emit_loop(
        self, start: Int, stop: Int, step: int = 1, max_count: int | None = None
    ) -> Iterator[Value]:
        """Emit a strip-mined loop. `max_count` is a known bound on its trip count."""
        with self.open_scope() as lines, self._collect_costs() as costs:
            counter = self.create_register(INTEGER, self.depth)
            yield counter
        costs.insert(0, len(lines) + FREM_INSTRUCTIONS * sum(" frem " in line for line in lines))
        cost = _LoopCost(start, stop, step, costs)
        if max_count is not None:
            cost = cost._replace(start=0, stop=max_count * step)
        self.add_cost(cost)
        length = self._get_strip_length(self._sum_costs(costs), step)
        if _fits_one_strip(cost, length):
            self._emit_loop_blocks(counter, lines, start, stop, step)
        else:
            self._emit_strips(counter, lines, start, stop, step, length)

    @contextmanager
    def emit_polling_loop(self, count: Int) -> Iterator[Value]:
        """Loop with a poll between all iterations. The caller adds their total cost."""
        with self.open_scope() as lines:
            counter = self.create_register(INTEGER, self.depth)
            yield counter
        self._emit_strips(counter, lines, 0, count, 1, 1)

    def _sum_costs(self, costs: list[_Cost]) -> Int:
        """Return the total as a value that the current scope can use."""
        total: Int = 0
        for cost in costs:
            operands = (cost.start, cost.stop) if isinstance(cost, _LoopCost) else (cost,)
            if get_max_depth(*operands) > self.depth:  # It is not known before the loop.
                return STRIP_INSTRUCTIONS
            if isinstance(cost, _LoopCost):
                # The clamp keeps the product of nested sizes from overflowing.
                iteration_cost = self.emit_smin(
                    self._sum_costs(cost.iteration_costs), STRIP_INSTRUCTIONS
                )
                product = self.emit_mul(self.emit_sub(cost.stop, cost.start), iteration_cost)
                total = self.emit_add(total, self._shift_right(product, cost.step.bit_length() - 1))
            else:
                total = self.emit_add(total, cost)
        return total

    def _get_strip_length(self, iteration_cost: Int, step: int) -> Int:
        """Return how far the counter moves in a strip. A strip has one iteration even at 0."""
        if isinstance(iteration_cost, int):
            return step * max(STRIP_INSTRUCTIONS // max(iteration_cost, 1), 1)
        leading_zeros = self.emit_pure_call(INTEGER, "@llvm.ctlz.i64", iteration_cost, _FALSE)
        exponent = self.emit_binary("xor", leading_zeros, as_i64(63))
        return self._shift_right(STRIP_INSTRUCTIONS * step, exponent)

    def _shift_right(self, number: Int, bit_count: Int) -> Int:
        if isinstance(number, int) and isinstance(bit_count, int):
            return number >> bit_count
        return (
            number
            if bit_count == 0
            else self.emit_binary("lshr", as_i64(number), as_i64(bit_count))
        )

    def _emit_strips(
        self, counter: Value, lines: list[str], start: Int, stop: Int, step: int, length: Int
    ) -> None:
        self.has_polls = True
        preheader, strip, header, latch, check, poll, end = (self.create_label() for _ in range(7))
        first, limit, incremented, next_limit = (
            self.create_register(INTEGER, counter.depth) for _ in range(4)
        )
        first_limit = self.emit_smin(self.emit_add(start, length), stop)
        self.branch_if_false(self.emit_compare("slt", start, stop), end)
        self.emit_label(preheader)
        self.emit_label(strip)
        self._emit_phi(first, {preheader: start, poll: incremented})
        self._emit_phi(limit, {preheader: first_limit, poll: next_limit})

        self.emit_label(header)
        self._emit_phi(counter, {strip: first, latch: incremented})
        self.append_lines(lines)
        self.emit_label(latch)
        self.append_instruction(f"{incremented.text} = add nsw {counter}, {step}")
        in_strip = self.emit_ordered(BOOL, f"icmp slt {incremented}, {limit.text}")
        branch = f"br {in_strip}, label %{header}, label %{check}"
        self.append_lines([f"{branch}, !llvm.loop {self._define_alignment()}", f"{check}:"])

        in_loop = self.emit_ordered(BOOL, f"icmp slt {incremented}, {as_i64(stop).text}")
        self.append_lines(
            [f"br {in_loop}, label %{poll}, label %{end}, {_UNLIKELY_BRANCH}", f"{poll}:"]
        )
        self.definitions[POLL] = f"declare {POLL}(ptr) nounwind"
        is_cancelled = self.emit_ordered(BOOL, f"call {POLL}({self.call_state})")
        strip_end = self.emit_ordered(INTEGER, f"add {incremented}, {as_i64(length).text}")
        minimum = self._format_call(INTEGER, "@llvm.smin.i64", [strip_end, as_i64(stop)])
        self.append_instruction(f"{next_limit.text} = {minimum}")
        self.append_lines([f"br {is_cancelled}, label %{end}, label %{strip}", f"{end}:"])

    def _define_alignment(self) -> str:
        """Return metadata that aligns a loop: a tight one across two cache lines is slower."""
        name = f"!{len(self.definitions)}"
        alignment = '!{!"llvm.loop.align", i32 32}'
        self.definitions[name] = f"{name} = distinct !{{{name}, {alignment}}}"
        return name

    def _emit_phi(self, result: Value, values_by_label: dict[str, Int]) -> None:
        incoming = (f"[{as_i64(value).text}, %{label}]" for label, value in values_by_label.items())
        self.append_instruction(f"{result.text} = phi i64 {', '.join(incoming)}")
