"""The cost model: whether to vectorise each loop, its unroll factor and its chunk count.

Each decision depends only on the sizes. If they are symbolic, the kernel decides at run time.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from symjac.codegen.llvm import parallel_for
from symjac.codegen.llvm.emit_values import ValueEmitter
from symjac.codegen.llvm.ir_builder import Int, Value
from symjac.codegen.llvm.memory import StorageClass, View
from symjac.ir import ops
from symjac.ir.node import Index, Node
from symjac.ir.ops import get_index_map
from symjac.lowering.loop_nest import BufferStore, Loop, Step, get_step_node
from symjac.lowering.schedule import Store

# Costs are in operations, about 50 per nanosecond. A thread takes 30 µs to start.
CALL_COST, STORE_COST, ACCUMULATOR_COST = 16, 8, 128
CHUNK_COST, THREAD_COST = 500_000, 6_000_000
MAX_CHUNKS = 128
# A loop this short, or over rows this wide, stays scalar so that its inner loops are vectorised.
MAX_SCALAR_TRIP_COUNT, WIDE_ROW_LENGTH = 2, 96
# The same holds for narrower rows, down to this length, if little runs outside the inner loops.
MIN_ROW_LENGTH = 16
# Without hardware masks, a loop of up to this many steps also gets an unmasked version.
MAX_VERSIONED_STEPS = 200
# A reduction of very few steps is bound by the latency of addition, so it has several accumulators.
ACCUMULATOR_COUNT, MAX_UNROLLED_STEPS = 4, 4


def estimate_cost(values: ValueEmitter, steps: Sequence[Step | Loop]) -> Int:
    """Return the estimated number of operations in `steps`."""
    builder, constant_cost = values.builder, 0
    total: Int = 0
    for step in steps:
        if isinstance(step, Loop):
            trip_count = values.get_size(step.index_)
            total = builder.emit_add(
                total, builder.emit_element_count([trip_count, estimate_cost(values, step.steps)])
            )
        elif isinstance(step, Node):
            is_call = step.op.libm_name and step.args[-1] is not values.nest.graph.minus_one
            constant_cost += CALL_COST if is_call else len(step.args)
        else:
            constant_cost += STORE_COST
    return builder.emit_add(total, constant_cost)


def should_stay_scalar(
    values: ValueEmitter, loop: Loop, buffers: Mapping[BufferStore, View]
) -> bool | Value:
    """Return whether `loop` should stay scalar. `buffers` are those that it allocates."""
    builder, index = values.builder, loop.index_
    size = values.get_size(index)
    if isinstance(size, int) and size <= MAX_SCALAR_TRIP_COUNT:
        return True
    inner_loops = [step for step in loop.steps if isinstance(step, Loop)]
    if not inner_loops or values.counters:
        return False
    max_row_length: Int = 0
    for step in loop.iterate_steps():
        if isinstance(step, Store) and index in step.axes[:-1]:
            max_row_length = builder.emit_smax(max_row_length, values.get_size(step.axes[-1]))
    for view, varying in _find_array_accesses(loop, values.views, buffers):
        if view.array.storage is not StorageClass.ARGUMENT:
            return False  # a buffer is laid out for vectors along this loop
        last_index = view.axes[-1][0]
        if view.array.strides[-1] == 1 and last_index not in varying:
            max_row_length = builder.emit_smax(max_row_length, values.get_size(last_index))
    # The loop stays scalar if any of these margins is non-negative.
    margins = [builder.emit_sub(max_row_length, WIDE_ROW_LENGTH)]
    if max_row_length != 0 and all(step.is_innermost for step in inner_loops):
        outer_cost = estimate_cost(
            values, [step for step in loop.steps if not isinstance(step, Loop)]
        )
        trip_counts = [values.get_size(step.index_) for step in inner_loops]
        min_length = reduce(builder.emit_smin, trip_counts, max_row_length)
        threshold = builder.emit_add(outer_cost, max(MIN_ROW_LENGTH, 4 * builder.width))
        margins.append(builder.emit_sub(min_length, threshold))
    streamed = values.nest.program.blocked_indices
    if not isinstance(size, int) and any(step.index_ in streamed for step in inner_loops):
        # Most lanes would be inactive.
        margins.append(builder.emit_sub(builder.width // 2 - 1, size))
    margin = reduce(builder.emit_smax, margins)
    return margin >= 0 if isinstance(margin, int) else builder.emit_compare("sge", margin, 0)


def _find_array_accesses(
    loop: Loop, views: Mapping[Node, View], buffers: Mapping[BufferStore, View]
) -> Iterator[tuple[View, set[Index]]]:
    """Yield each multi-axis array that `loop` accesses, and the axes that vary with its index."""
    index = loop.index_
    accesses = [(view, {index}) for store, view in buffers.items() if index in store.node.free]
    users = map(get_step_node, loop.iterate_steps())
    for node in dict.fromkeys(operand for user in users for operand in (user, *user.args)):
        if node in views and index in node.free:
            accesses.append((views[node], {index}))
        elif node.op is ops.TAKE and node.args[0] in views and index in node.free:
            varying_keys = {
                key for key, position in get_index_map(node).items() if index in position.free
            }
            accesses.append((views[node.args[0]], varying_keys or {index}))
    return ((view, varying) for view, varying in accesses if len(view.axes) > 1)


def get_unroll_factor(values: ValueEmitter, loop: Loop) -> int:
    """Return the unroll factor of the unmasked loop before the masked one, or 0 to omit it."""
    size, width = values.get_size(loop.index_), values.builder.width
    step_count = len(list(loop.iterate_steps()))
    if isinstance(size, int) and size < width:
        return 0
    is_short = isinstance(size, int) and size < 2 * ACCUMULATOR_COUNT * width
    if loop.reductions and loop.is_innermost and step_count <= MAX_UNROLLED_STEPS and not is_short:
        return ACCUMULATOR_COUNT
    if not values.memory.target.has_masks and step_count <= MAX_VERSIONED_STEPS:
        return 1
    return 0


def should_parallelize(values: ValueEmitter, loop: Loop) -> bool:
    if (
        values.nest.program.row_index_input is not None
        or values.counters
        or loop.has_write_conflicts
    ):
        return False
    total_cost = estimate_cost(values, [loop])
    return not isinstance(total_cost, int) or total_cost > THREAD_COST


class ChunkPlan(NamedTuple):
    chunk_length: Int
    chunk_count: Int
    worker_count: Int


def plan_chunks(values: ValueEmitter, loop: Loop, accumulator_size: Int, step: int) -> ChunkPlan:
    """Partition `loop`, which advances by `step` and reduces into `accumulator_size` elements."""
    builder, size = values.builder, values.get_size(loop.index_)
    total_cost = builder.emit_smax(estimate_cost(values, [loop]), 1)
    # Initialising and combining a chunk's private accumulators must not cost more than the chunk.
    overhead = builder.emit_mul(
        builder.emit_element_count([accumulator_size, step]), ACCUMULATOR_COST
    )
    chunk_cost = builder.emit_smax(overhead, CHUNK_COST)
    target_count = builder.emit_smin(builder.emit_ceil_div(total_cost, chunk_cost), MAX_CHUNKS)
    min_length = builder.emit_smax(builder.emit_ceil_div(size, target_count), 1)
    length = builder.emit_round_up(min_length, step)
    chunk_count = builder.emit_ceil_div(size, length)
    worker_count = builder.emit_smin(builder.emit_ceil_div(total_cost, THREAD_COST), chunk_count)
    worker_count = builder.emit_smin(worker_count, parallel_for.load_thread_count(builder))
    return ChunkPlan(length, chunk_count, worker_count)
