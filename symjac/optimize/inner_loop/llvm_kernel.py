"""An optimiser's inner loop as one kernel: gather a batch, take its gradient, update the point."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from symjac.codegen.llvm.cost_model import estimate_cost
from symjac.codegen.llvm.emit_loops import LoopEmitter
from symjac.codegen.llvm.emit_op import OP_EMITTERS, ZERO
from symjac.codegen.llvm.emit_values import ValueEmitter
from symjac.codegen.llvm.entry import KernelFrame, KernelVariants, Parameter, get_kernel_parameters
from symjac.codegen.llvm.ir_builder import (
    BOOL,
    DOUBLE,
    INTEGER,
    TRUE,
    Int,
    IRBuilder,
    Value,
    as_f64,
    as_i64,
)
from symjac.codegen.llvm.memory import CACHE_LINE_ELEMENTS, Array, StorageClass
from symjac.ir import ops
from symjac.ir.node import Node, toposort_nodes
from symjac.ir.ops import get_index_map
from symjac.lowering.loop_nest import LoopNest
from symjac.lowering.program import Program

# How many rows ahead of a step its data is prefetched, and the most cache lines of each row.
_PREFETCH_DISTANCE, _MAX_PREFETCH_LINES = 16, 8
# With more arrays than this, the loads for one vector of rows already saturate memory.
_MAX_PREFETCH_ARRAYS = 4


class StepLoopSpec(NamedTuple):
    """The programs and options from which a step loop is compiled.

    `update` is a scalar program of (θ, g, γ, step, *state, *settings) that gives (θ, *state).
    `objective` gives the gradient on a mini-batch, or the value and the gradient on all the data.
    """

    objective: LoopNest
    update: LoopNest
    is_bounded: bool
    # Whether each batch is a single row, in which case the features are vectorised instead.
    is_single_row: bool


def build_step_loop_kernel(spec: StepLoopSpec) -> Callable[..., Any]:
    """Compile the loop of `spec`, and return its kernel.

    The kernel takes (*objective arguments, rates, first step, early_exit_gtol, gradient, *state,
    *settings, *bounds). It updates the point, the gradient and the state in place, and returns the
    number of steps taken.

    For mini-batches, the row indices are those of all the steps, and their count is one batch's. On
    all the data, `gradient` is that at the initial point, and the loop exits early if the value is
    not finite or no entry of the projected gradient exceeds `early_exit_gtol`.
    """
    update = spec.update.program
    state_count = len(update.outputs) - 1
    ranks = [1, 0, 0, 1, *[1] * state_count, *[0] * (len(update.arguments) - 4 - state_count)]
    if spec.is_bounded:
        ranks += [1, 1]
    parameters = [*get_kernel_parameters(spec.objective.program), *map(Parameter, ranks)]
    variants = KernelVariants(parameters, partial(_StepLoopEmitter, spec))
    return variants.make_entry_point(variants.run_kernel)


class _StepLoopEmitter:
    def __init__(self, spec: StepLoopSpec, frame: KernelFrame) -> None:
        self.spec, self.frame, self.code = spec, frame, frame.builder
        program, update = spec.objective.program, spec.update.program
        self.values = values = ValueEmitter(spec.objective, frame.memory)
        self.row_numbers = program.row_index_input
        self.gathered_inputs = _find_gathered_inputs(program)
        bound_arguments = dict(enumerate(program.arguments))
        if self.row_numbers:
            del bound_arguments[len(bound_arguments) - 2]
        frame.bind_arguments(values, bound_arguments)

        parameter_indices = iter(range(len(program.arguments), len(frame.parameters)))
        self.shape = shape = values.get_shape(program.arguments[0])
        rates_index = next(parameter_indices)
        self.step_count = frame.load_axis_length(rates_index)
        self.rates = frame.load_array(rates_index, [self.step_count])
        self.first_step = frame.load_scalar(next(parameter_indices))
        self.early_exit_gtol = frame.load_scalar(next(parameter_indices))
        self.gradient = frame.load_array(next(parameter_indices), shape, StorageClass.SHARED)
        self.updated_arrays = [frame.load_array(0, shape, StorageClass.SHARED)]
        self.updated_arrays += [
            frame.load_array(next(parameter_indices), shape, StorageClass.SHARED)
            for _ in update.outputs[1:]
        ]
        self.settings = [
            frame.load_scalar(next(parameter_indices))
            for _ in update.arguments[3 + len(self.updated_arrays) :]
        ]
        self.bounds = [frame.load_array(k, shape) for k in parameter_indices]

        steps_taken = frame.add_result([])
        with frame.open_body():
            if self.row_numbers:
                self._emit_mini_batch_loop(steps_taken.pointer)
            else:
                self._emit_full_batch_loop(steps_taken.pointer)
            step_cost = self.code.emit_add(estimate_cost(values, spec.objective.steps), shape[0])
            frame.cost = self.code.emit_element_count([self.step_count, step_cost])

    @contextmanager
    def _emit_step_loop(self) -> Iterator[Value]:
        """Emit the loop over steps. The point changes in each, so no load may be hoisted out."""
        code, hoist_limit = self.code, self.code.hoist_limit
        with code.emit_loop(0, self.step_count) as step:
            code.hoist_limit = code.depth
            yield step
        code.hoist_limit = hoist_limit

    def _emit_mini_batch_loop(self, steps_taken: Value) -> None:
        code, values, nest = self.code, self.values, self.spec.objective
        assert self.row_numbers
        (row,), order_parameter = self.row_numbers.free, len(nest.program.arguments) - 2
        batch_size = values.get_size(row)
        order = self.frame.load_array(
            order_parameter, [code.emit_element_count([self.step_count, batch_size])]
        )
        loops = LoopEmitter(values, [self.gradient], [row] if self.spec.is_single_row else [])
        with self._emit_step_loop() as step:
            start = code.emit_mul(step, batch_size)

            def prefetch_vector(first: Value) -> None:
                with code.emit_loop(0, code.width) as lane:
                    self._emit_prefetch(order, code.emit_add(code.emit_add(start, first), lane))

            if len(self.gathered_inputs) <= _MAX_PREFETCH_ARRAYS:
                loops.vector_prologues[row] = prefetch_vector
            if self.spec.is_single_row:
                self._emit_prefetch(order, step)
            pointer = code.emit_gep(order.pointer, code.emit_mul(start, order.strides[0]))
            batch = order._replace(pointer=pointer, shape=(batch_size,))
            values.views[self.row_numbers] = values.get_block_view(
                batch, nest.program.arguments[order_parameter], (0,)
            )
            loops.emit_program(self.frame.memory.zero_array)
            self._emit_update(step)
        code.emit_store(code.emit_cast("sitofp", self.step_count, DOUBLE), steps_taken)

    def _emit_prefetch(self, order: Array, index: Int) -> None:
        """Prefetch a later row of `order`. Steps are serial, so nothing else hides the latency."""
        code = self.code
        prefetch_index = code.emit_smin(
            code.emit_add(index, _PREFETCH_DISTANCE), code.emit_add(order.shape[0], -1)
        )
        row = code.emit_load(
            INTEGER, code.emit_gep(order.pointer, code.emit_mul(prefetch_index, order.strides[0]))
        )
        for input_node in self.gathered_inputs:
            array = self.values.views[input_node].array
            first = code.emit_gep(array.pointer, code.emit_mul(row, array.strides[0]))
            last_column = code.emit_add(code.emit_element_count(array.shape[1:]), -1)
            for column in dict.fromkeys(
                code.emit_smin(k * CACHE_LINE_ELEMENTS, last_column)
                for k in range(_MAX_PREFETCH_LINES)
            ):
                code.emit_prefetch(code.emit_gep(first, column))

    def _emit_full_batch_loop(self, steps_taken: Value) -> None:
        code, end = self.code, self.code.create_label()
        value = self.frame.memory.allocate_buffer([], StorageClass.SHARED)
        loops = LoopEmitter(self.values, [value, self.gradient])
        code.emit_store(ZERO, steps_taken)
        with self._emit_step_loop() as step:
            self._emit_update(step)
            completed_count = as_i64(code.emit_add(step, 1))
            code.emit_store(code.emit_cast("sitofp", completed_count, DOUBLE), steps_taken)
            # The caller evaluates the last point in any case.
            code.branch_if_false(code.emit_compare("slt", completed_count, self.step_count), end)
            loops.emit_program(self.frame.memory.zero_array)
            abs_value = code.emit_intrinsic("fabs", code.emit_load(DOUBLE, value.pointer))
            code.branch_if_false(code.emit_compare("olt", abs_value, as_f64(float("inf"))), end)
            code.branch_if_false(self._emit_gradient_test(), end)
        code.emit_label(end)

    @contextmanager
    def _emit_entry_loop(self) -> Iterator[_EntryVector]:
        code = self.code
        with code.emit_loop(0, self.shape[0], code.width) as first:
            yield _EntryVector(code, first, code.emit_lane_mask(self.shape[0], first))

    def _emit_update(self, step: Value) -> None:
        code, nest = self.code, self.spec.update
        rate = code.emit_load(DOUBLE, code.emit_gep(self.rates.pointer, step))
        step_number = code.emit_binary(
            "fadd", self.first_step, code.emit_cast("sitofp", step, DOUBLE)
        )
        with self._emit_entry_loop() as entries:
            gradient, x, *state = entries.load_arrays([self.gradient, *self.updated_arrays])
            values = ValueEmitter(nest, self.frame.memory)
            inputs = [x, gradient, rate, step_number, *state]
            for tensor, value in zip(nest.program.arguments, inputs + self.settings, strict=True):
                values.node_values |= dict.fromkeys(tensor.blocks.values(), value)
            for node in nest.steps:
                if isinstance(node, Node):
                    values.emit_node(node)
            x, *state = (
                values.emit_node(output.as_scalar(nest.graph)) for output in nest.program.outputs
            )
            for op, bound in zip(
                (ops.MAX, ops.MIN), entries.load_arrays(self.bounds), strict=False
            ):
                x = OP_EMITTERS[op](code, x, bound)
            for array, value in zip(self.updated_arrays, [x, *state], strict=True):
                code.emit_store(value, code.emit_gep(array.pointer, entries.first), entries.mask)

    def _emit_gradient_test(self) -> Value:
        """Emit a test of whether any projected gradient entry exceeds `early_exit_gtol`."""
        code = self.code
        any_exceeds_gtol = code.emit_alloca(BOOL)
        code.emit_store(code.emit_compare("olt", self.early_exit_gtol, ZERO), any_exceeds_gtol)
        with self._emit_entry_loop() as entries:
            gradient, x, *bounds = entries.load_arrays(
                [self.gradient, self.updated_arrays[0], *self.bounds]
            )
            exceeds_gtol = code.emit_compare(
                "ugt", code.emit_intrinsic("fabs", gradient), self.early_exit_gtol
            )
            if bounds:
                at_lower = code.emit_compare("ole", x, bounds[0])
                at_upper = code.emit_compare("oge", x, bounds[1])
                is_positive = code.emit_compare("ogt", gradient, ZERO)
                is_negative = code.emit_compare("olt", gradient, ZERO)
                for active_conditions in (
                    (at_lower, is_positive),
                    (at_upper, is_negative),
                    (at_lower, at_upper),
                ):
                    exceeds_gtol = code.emit_binary(
                        "and",
                        exceeds_gtol,
                        code.emit_not(code.emit_binary("and", *active_conditions)),
                    )
            with code.emit_if(
                code.emit_any_lane(code.emit_binary("and", exceeds_gtol, entries.mask))
            ):
                code.emit_store(TRUE, any_exceeds_gtol)
        return code.emit_load(BOOL, any_exceeds_gtol)


def _find_gathered_inputs(program: Program) -> list[Node]:
    """Return the arguments whose first axis is indexed by a mini-batch's row indices."""
    if program.row_index_input is None:
        return []
    inputs = (
        node.args[0]
        for node in toposort_nodes(program.get_roots())
        if node.op is ops.TAKE
        and node.args[0].op is ops.INPUT
        and get_index_map(node).get(node.args[0].axes[0]) is program.row_index_input
    )
    return list(dict.fromkeys(inputs))


class _EntryVector(NamedTuple):
    """One SIMD vector of entries of the point, and of the arrays of the same shape."""

    code: IRBuilder
    first: Value
    mask: Value

    def load_arrays(self, arrays: Sequence[Array]) -> list[Value]:
        code = self.code
        pointers = [code.emit_gep(array.pointer, self.first) for array in arrays]
        return [
            code.emit_load(code.get_vector_type(DOUBLE), pointer, self.mask) for pointer in pointers
        ]
