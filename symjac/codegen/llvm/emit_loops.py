"""Emits a loop nest as IR. One loop per nest is vectorised; the outermost may run in parallel."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, reduce

from symjac.codegen.llvm import cost_model, parallel_for
from symjac.codegen.llvm.emit_op import as_boolean, get_reducer
from symjac.codegen.llvm.emit_values import ValueEmitter
from symjac.codegen.llvm.ir_builder import INTEGER, POINTER, Int, Value, as_i64
from symjac.codegen.llvm.memory import (
    CACHE_LINE_ELEMENTS,
    Arena,
    Array,
    LaneAddress,
    StorageClass,
    VectorIteration,
    View,
)
from symjac.ir import ops
from symjac.ir.node import Index, Node
from symjac.lowering.contraction import CONTRACT
from symjac.lowering.loop_nest import BufferStore, Loop, ScatterAdd, Step
from symjac.lowering.lower import FUSED_SCATTER_ADD
from symjac.lowering.schedule import Store


class LoopEmitter:
    """Emits a program that reads the arguments bound in `values` and writes to `outputs`.

    Loops over `scalar_indices` are never vectorised.
    """

    def __init__(
        self, values: ValueEmitter, outputs: Sequence[Array], scalar_indices: Collection[Index] = ()
    ):
        self.values, self.memory, self.builder = values, values.memory, values.builder
        self.nest = values.nest
        self.program = values.nest.program
        self.scalar_indices = scalar_indices
        self.outputs = list(outputs)
        self.targets: dict[BufferStore, View] = {}
        # By loop index: emits the prologue of a vector iteration, given its first counter value.
        self.vector_prologues: dict[Index, Callable[[Value], None]] = {}

    def emit_program(self, zero_output: Callable[[Array], None]) -> None:
        """Emit all the steps. `zero_output` emits code that zero-fills an output."""
        tiled = {
            k
            for step in self.nest.steps
            if isinstance(step, Loop)
            for k in self._find_row_outputs(step)
        }
        for output_index, array in enumerate(self.outputs):
            if output_index not in tiled and output_index in self.nest.zero_filled_outputs:
                zero_output(array)
        self._emit_steps(self.nest.steps)

    def _find_row_outputs(self, loop: Loop) -> list[int]:
        """Return the outputs of which the top-level `loop` writes one full row per iteration."""
        store_counts = Counter(sink.output_index for sink in loop.sinks if isinstance(sink, Store))
        output_indices = []
        for output_index, store_count in store_counts.items():
            output = self.program.outputs[output_index]
            if (
                store_count == len(output.blocks)
                and output.dims[0] == ((loop.index_,),)
                and self.outputs[output_index].strides[0] != 1
            ):
                output_indices.append(output_index)
        return output_indices

    # Steps

    def _emit_steps(self, steps: Sequence[Step | Loop]) -> None:
        values = self.values
        for step in steps:
            if isinstance(step, Loop):
                self._emit_loop(step)
            elif isinstance(step, Store):
                self.memory.store_element(
                    self._get_output_view(step), values.counters, values.emit_double(step.node)
                )
            elif isinstance(step, ScatterAdd):
                self._emit_accumulation(step.node, self._get_output_view(step.store))
            elif isinstance(step, BufferStore) and step.accumulates:
                self._emit_accumulation(step.node, self.targets[step])
            elif isinstance(step, BufferStore):
                self.memory.store_element(
                    self.targets[step], values.counters, values.emit_double(step.node)
                )
            elif step.op is ops.SCATTER:
                view = self._get_buffer(step, True)
                self._emit_accumulation(step, view)
                values.views[step] = view
            elif step.op is not FUSED_SCATTER_ADD:
                values.emit_node(step)

    def _get_output_view(self, store: Store) -> View:
        output_index = store.output_index
        return self.values.get_block_view(
            self.outputs[output_index], self.program.outputs[output_index], store.key
        )

    def _get_buffer(self, node: Node, accumulates: bool) -> View:
        """Return the buffer of `node`, whose axes are the indices that no open loop binds."""
        values, merge = self.values, self.nest.fused_scatters.get(node)
        if merge in values.views:
            return values.views[merge]
        storage = StorageClass.PER_LANE if self.memory.iteration else StorageClass.SHARED
        view = values.allocate_view(node.free.difference(values.counters), storage)
        if accumulates:
            self.memory.fill_buffer(view.array, get_reducer(node).identity)
        if merge:
            values.views[merge] = view
        return view

    def _emit_accumulation(self, node: Node, view: View) -> None:
        """Accumulate one term of the reduction or scatter `node` into `view`."""
        builder, values, iteration = self.builder, self.values, self.memory.iteration
        is_scatter = node.op is ops.SCATTER
        operand_count = 2 if node.op is CONTRACT else 1
        terms = [values.emit_double(operand) for operand in node.args[:operand_count]]
        mask = None
        if iteration and not is_scatter and iteration.index in node.axes:
            mask = iteration.mask
        if node.op is CONTRACT and len(node.args) > 2:
            mask = builder.combine_masks(mask, as_boolean(builder, values.emit_node(node.args[2])))

        def accumulate_terms(accumulator: Value, *terms: Value) -> Value:
            if node.op is CONTRACT:
                result = builder.emit_intrinsic("fmuladd", *terms, accumulator)
            else:
                result = get_reducer(node).combine(builder, accumulator, *terms)
            return builder.emit_select(mask, result, accumulator) if mask else result

        self.memory.store_element(
            view,
            values.get_key_addresses(node) if is_scatter else values.counters,
            accumulate_terms,
            *terms,
        )

    # Loops

    @contextmanager
    def _bind_index(self, index: Index, counter: LaneAddress) -> Iterator[None]:
        """Bind `index` to `counter`. Values that are cached meanwhile are discarded on exit."""
        values = self.values
        outer_state = values.node_values, values.views, values.counters
        values.node_values, values.views = values.node_values.copy(), values.views.copy()
        values.counters = values.counters | {index: counter}
        yield
        values.node_values, values.views, values.counters = outer_state

    def _emit_loop(self, loop: Loop) -> None:
        buffers = {
            store: self._get_buffer(store.node, store.accumulates) for store in loop.new_buffers
        }
        self.targets |= buffers
        must_be_scalar = bool(self.memory.iteration) or loop.index_ in self.scalar_indices
        is_scalar = must_be_scalar or cost_model.should_stay_scalar(self.values, loop, buffers)
        if isinstance(is_scalar, bool):
            self._emit_loop_version(loop, is_scalar)
        else:
            with self.builder.emit_if(is_scalar):
                self._emit_loop_version(loop, True)
            with self.builder.emit_if(self.builder.emit_not(is_scalar)):
                self._emit_loop_version(loop, False)
        self.values.views |= {store.node: view for store, view in buffers.items()}

    def _emit_loop_version(self, loop: Loop, is_scalar: bool) -> None:
        if is_scalar and not self.values.counters:
            for output_index in sorted(
                self.nest.zero_filled_outputs.intersection(self._find_row_outputs(loop))
            ):
                self.memory.zero_array(self.outputs[output_index])
        totals = {store: self.targets[store] for store in loop.reductions}
        if cost_model.should_parallelize(self.values, loop):
            self._emit_parallel_loop(loop, totals, is_scalar)
        else:
            emit_range = self._emit_scalar_loop if is_scalar else self._emit_vector_loop
            emit_range(loop, 0, self.values.get_size(loop.index_), totals)

    def _emit_scalar_loop(
        self, loop: Loop, start: Int, stop: Int, totals: dict[BufferStore, View]
    ) -> None:
        outer_targets, self.targets = self.targets, self.targets | totals
        with (
            self.builder.emit_loop(start, stop) as counter,
            self._bind_index(loop.index_, LaneAddress(counter)),
        ):
            self._emit_steps(loop.steps)
        self.targets = outer_targets

    def _emit_vector_loop(
        self, loop: Loop, start: Int, stop: Int, totals: dict[BufferStore, View]
    ) -> None:
        """Emit iterations `start` to `stop`. Reductions accumulate per lane, then into `totals`."""
        builder, memory, values, index = self.builder, self.memory, self.values, loop.index_
        targets, outputs = self.targets, self.outputs.copy()
        unroll_factor = cost_model.get_unroll_factor(values, loop)
        accumulators = [
            {store: self._allocate_lane_accumulator(store.node) for store in totals}
            for _ in range(unroll_factor or 1)
        ]
        tiled = [] if values.counters else self._find_row_outputs(loop)
        for output_index in tiled:
            array = self.outputs[output_index]
            tile = memory.make_contiguous_array(
                memory.allocate_tile(array.strides[0]), array.shape[1:], StorageClass.PER_LANE
            )
            self.outputs[output_index] = tile
            if output_index in self.nest.zero_filled_outputs:
                memory.zero_array(tile)

        def emit_iteration(first: Value, remaining: Int, mask: Value | None, copy: int = 0) -> None:
            self.targets = targets | accumulators[copy]
            with self._bind_index(index, LaneAddress(first, 1)):
                is_streaming = index in self.program.blocked_indices
                memory.iteration = VectorIteration(
                    index, first, builder.emit_smin(remaining, builder.width), mask, is_streaming
                )
                if index in self.vector_prologues:
                    self.vector_prologues[index](first)
                self._emit_steps(loop.steps)
                for output_index in tiled:
                    memory.store_tile(
                        self.outputs[output_index], outputs[output_index], memory.iteration
                    )
                memory.iteration = None

        if unroll_factor:
            step = unroll_factor * builder.width
            end = builder.emit_add(
                start, builder.emit_round_down(builder.emit_sub(stop, start), step)
            )
            with builder.emit_loop(start, end, step) as first:
                for copy in range(unroll_factor):
                    emit_iteration(
                        as_i64(builder.emit_add(first, copy * builder.width)),
                        builder.width,
                        None,
                        copy,
                    )
            start = end
        if start != stop:
            with builder.emit_loop(
                start, stop, builder.width, max_count=unroll_factor or None
            ) as first:
                emit_iteration(
                    first, builder.emit_sub(stop, first), builder.emit_lane_mask(stop, first)
                )
        for store, total in totals.items():
            combine = partial(get_reducer(store.node).combine, builder)
            with self._iterate_elements(accumulators[0][store]) as counters:
                lane_totals = reduce(
                    combine, (memory.load_element(copy[store], counters) for copy in accumulators)
                )
                memory.store_element(
                    total, counters, combine, self._reduce_lanes(lane_totals, combine)
                )
        self.targets, self.outputs = targets, outputs

    def _allocate_lane_accumulator(self, node: Node) -> View:
        view = self.values.allocate_view(
            node.free.difference(self.values.counters), StorageClass.PER_LANE
        )
        self.memory.fill_buffer(view.array, get_reducer(node).identity)
        return view

    def _reduce_lanes(self, vector: Value, combine: Callable[..., Value]) -> Value:
        """Return the horizontal reduction of `vector` by `combine`."""
        builder, distance = self.builder, self.builder.width // 2
        while distance:
            vector = combine(
                vector,
                builder.emit_shuffle(vector, vector, [k ^ distance for k in range(builder.width)]),
            )
            distance //= 2
        return builder.extract_lane(vector, 0)

    @contextmanager
    def _iterate_elements(self, view: View) -> Iterator[dict[Index, LaneAddress]]:
        with ExitStack() as loops:
            yield self.values.counters | {
                index: LaneAddress(
                    loops.enter_context(self.builder.emit_loop(0, self.values.get_size(index)))
                )
                for index, _, _ in view.axes
            }

    def _emit_parallel_loop(
        self, loop: Loop, totals: dict[BufferStore, View], is_scalar: bool
    ) -> None:
        """Emit `loop` as parallel chunks.

        The chunks depend only on the sizes, and their partial results are combined in order.
        """
        builder, memory, size = self.builder, self.memory, self.values.get_size(loop.index_)
        element_counts = {
            store: builder.emit_round_up(
                builder.emit_element_count(view.array.shape), CACHE_LINE_ELEMENTS
            )
            for store, view in totals.items()
        }
        accumulator_size = reduce(builder.emit_add, [*element_counts.values(), 0])
        length, chunk_count, worker_count = cost_model.plan_chunks(
            self.values, loop, accumulator_size, 1 if is_scalar else builder.width
        )
        extra_chunks = builder.emit_smax(builder.emit_add(chunk_count, -1), 0)
        partial_buffers = {
            store: memory.allocate_scratch(builder.emit_element_count([extra_chunks, count]))
            for store, count in element_counts.items()
        }

        def get_chunk_accumulator(store: BufferStore, chunk: Value) -> View:
            """Return the accumulator of `chunk`. Chunk 0 accumulates directly into the total."""
            array = totals[store].array
            private = builder.emit_gep(
                partial_buffers[store],
                builder.emit_mul(builder.emit_add(chunk, -1), element_counts[store]),
            )
            pointer = builder.emit_select(
                builder.emit_compare("eq", chunk, 0), array.pointer, private
            )
            return totals[store]._replace(array=array._replace(pointer=pointer))

        name, shared_arena = f"@chunk.{builder.create_label()}", memory.arena
        captured: list[Value] = []
        with builder.define_function(
            name, "void", [POINTER, INTEGER, POINTER], captured
        ) as parameters:
            _, chunk, base = parameters
            memory.arena = chunk_arena = Arena(base)
            start = builder.emit_mul(chunk, length)
            stop = builder.emit_smin(builder.emit_add(start, length), size)
            chunk_totals = {store: get_chunk_accumulator(store, chunk) for store in totals}
            with builder.emit_if(builder.emit_compare("ne", chunk, 0)):
                for store, view in chunk_totals.items():
                    memory.fill_buffer(view.array, get_reducer(store.node).identity)
            emit_range = self._emit_scalar_loop if is_scalar else self._emit_vector_loop
            emit_range(loop, start, stop, chunk_totals)
            builder.append_instruction("ret void")
        memory.arena = shared_arena
        scratch = memory.allocate_scratch(
            builder.emit_element_count([worker_count, chunk_arena.size])
        )
        parallel_for.emit_parallel_for(
            builder,
            name,
            builder.emit_struct(captured),
            chunk_count,
            worker_count,
            scratch,
            chunk_arena.size,
        )
        builder.add_cost(cost_model.estimate_cost(self.values, [loop]))
        with builder.emit_loop(1, chunk_count if totals else 0) as chunk:
            for store, total in totals.items():
                combine = partial(get_reducer(store.node).combine, builder)
                memory.combine_buffers(
                    total.array, get_chunk_accumulator(store, chunk).array, combine
                )
