"""Emits a block schedule as NumPy code in which each index is an array axis."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from symjac.codegen.numpy.block_schedule import BlockLoop, BlockSchedule, is_boolean
from symjac.codegen.numpy.emit_indexing import ArrayCode, IndexingEmitter, emit_subscript
from symjac.codegen.numpy.emit_op import OpEmitter
from symjac.codegen.numpy.source import Statement, compile_statements, get_source
from symjac.codegen.numpy.support import NAMESPACE
from symjac.ir import ops
from symjac.ir.affine import get_integer_value
from symjac.ir.node import Index, Node
from symjac.ir.op import Kind
from symjac.ir.ops import get_index_map
from symjac.lowering.contraction import CONTRACT
from symjac.lowering.lower import FUSED_SCATTER_ADD
from symjac.lowering.program import Kernel, Program
from symjac.lowering.schedule import Store


class _Scope:
    """The top level or one loop. Names are reused, so that dead arrays are freed or overwritten."""

    def __init__(
        self, schedule: BlockSchedule, steps: Sequence[Node | Store | BlockLoop], prefix: str
    ) -> None:
        self.prefix, self.name_count = prefix, 0
        self.free_names: list[str] = []
        # The arrays that this scope allocated and that have no views.
        self.owned: dict[Node, str] = {}
        self.use_counts: Counter[Node] = Counter()
        for step in steps:
            # Counted but never released, so that the operands of a loop are not overwritten.
            for inner in step.steps if isinstance(step, BlockLoop) else [step]:
                self.use_counts.update(schedule.get_operands(inner))

    def allocate_name(self) -> str:
        if self.free_names:
            return self.free_names.pop()
        self.name_count += 1
        return f"{self.prefix}{self.name_count}"


class _ArrayEmitter:
    """Emits the `statements` and the `return_code` of a schedule."""

    def __init__(self, schedule: BlockSchedule) -> None:
        self.schedule, self.program = schedule, schedule.program
        self.indexing = IndexingEmitter(schedule)
        self.op_emitter = OpEmitter(self.indexing)
        self.statements: list[Statement] = []
        self.loop_body: list[str] | None = None
        self.top_scope = self.scope = _Scope(schedule, [*schedule.sizes, *schedule.steps], "t")
        self.buffers: dict[Node, ArrayCode] = {}
        self.strided: set[Node] = set()
        self.output_names: dict[int, str] = {}
        self.segment_offsets: dict[int, list[list[str]]] = {}

        self._emit_prologue()
        for step in schedule.steps:
            if isinstance(step, BlockLoop):
                self._emit_loop(step)
            else:
                self._emit_step(step)
        self.return_code = ", ".join(map(self._get_output_name, range(len(self.program.outputs))))

    def _emit_assignment(self, target: str, code: str) -> None:
        if self.loop_body is None:
            self.statements.append((target, code))
        else:
            self.loop_body.append(f"{target} = {code}")

    def _emit_statement(self, line: str) -> None:
        """Emit `line`. lambdify takes only assignments, so at the top level it extends the last."""
        if self.loop_body is None:
            target, code = self.statements.pop() if self.statements else ("_", "None")
            self.statements.append((target, f"{code}\n    {line}"))
        else:
            self.loop_body.append(line)

    def _convert_to_float64(self, name: str) -> None:
        """Convert the argument `name`: Python floats raise where NumPy gives infinity or NaN."""
        self._emit_assignment(name, f"float64({name})")

    def _emit_prologue(self) -> None:
        """Emit the sizes, and bind the blocks of the arguments."""
        indexing, arguments = self.indexing, self.program.arguments
        for k, argument in enumerate(arguments):
            if not argument.dims:
                for leaf in argument.blocks.values():
                    indexing.materialized[leaf] = ArrayCode(f"a{k}")
                    if self.top_scope.use_counts[leaf]:
                        self._convert_to_float64(f"a{k}")
        self.top_scope.use_counts.update(
            node for node in self.schedule.sizes if isinstance(node, Node)
        )
        for step in self.schedule.sizes:
            self._emit_step(step)
        for size in dict.fromkeys(index.size for index in self.schedule.indices):
            if get_integer_value(size) is None:
                code = f"int({indexing[size].code})"
                indexing.sizes[size] = name = f"n{len(indexing.sizes)}"
                self._emit_assignment(
                    name, code if size in self.schedule.graph.length_inputs else f"max({code}, 0)"
                )
        for k, argument in enumerate(arguments):
            segment_offsets = list(map(indexing.emit_segment_offsets, argument.dims))
            for key, leaf in argument.blocks.items() if argument.dims else ():
                name = code = indexing.emit_tensor_block(f"a{k}", argument, segment_offsets, key)
                if code != f"a{k}" and self.top_scope.use_counts[leaf]:
                    name = f"x{leaf.id}"
                    self._emit_assignment(name, code)
                    self.strided.add(leaf)
                if leaf is self.program.row_index_input:
                    indexing.row_numbers = ArrayCode(name, argument.get_block_axes(key))
                    name += ".astype(float64)"
                indexing.materialized[leaf] = ArrayCode(name, argument.get_block_axes(key))

    # Loops

    def _emit_loop(self, loop: BlockLoop) -> None:
        indexing, index = self.indexing, loop.index
        for step in loop.steps:
            if isinstance(step, Store):
                self._get_output_name(step.output_index)
        for node in loop.results:
            if node.op is ops.SCATTER:
                self._get_scatter_buffer(node)
                continue
            axes = indexing.order_axes(node.free)
            name = self.top_scope.allocate_name()
            self.buffers[node] = ArrayCode(name, axes)
            if node.op.kind is Kind.REDUCTION and index in node.axes:
                identity, shape = self.op_emitter.get_reducer(node.op)[1], indexing.emit_shape(axes)
                array_code = (
                    f"zeros({shape})" if identity == "0.0" else f"full({shape}, {identity})"
                )
                scalar_code = f"{'bool_' if node.op.is_boolean else 'float64'}({identity})"
                self._emit_assignment(name, array_code if axes else scalar_code)
            else:
                dtype_argument = ", bool" if is_boolean(node) else ""
                self._emit_assignment(name, f"empty({indexing.emit_shape(axes)}{dtype_argument})")

        size = indexing.emit_size(index)
        self.op_emitter.loop_number += 1
        self.loop_body, indexing.loop_index = [], index
        self.scope = _Scope(self.schedule, loop.steps, "b")
        for step in loop.steps:
            self._emit_step(step, is_loop_result=step in self.buffers)
        nodes = [x for step in loop.steps for x in (step, *self.schedule.get_operands(step))]
        shapes = {node.free for node in nodes if isinstance(node, Node) and index in node.free}
        widths = {
            "*".join(map(indexing.emit_size, indexing.order_axes(free - {index})))
            for free in shapes
        }
        width = ", ".join(sorted(widths - {""}))
        lines = [f"hi = min(lo + step, {size})", "rows = hi - lo", *self.loop_body]
        temporary_count = max(self.scope.name_count, 1)
        self.loop_body, self.scope = None, self.top_scope
        indexing.loop_index, indexing.block_local = None, {}
        uses_blas = any(isinstance(x, Node) and x.op is CONTRACT for x in loop.steps)
        width = f"max({width}, 1)" if width else "1"
        is_contiguous = all(indexing.order_axes(free)[-1] is index for free in shapes)
        self._emit_assignment(
            "step", f"block_length({width}, {temporary_count}, {uses_blas}, {is_contiguous})"
        )
        self._emit_statement("\n        ".join([f"for lo in range(0, {size}, step):", *lines]))
        for node in loop.results:
            indexing.materialized[node] = self.buffers[node]
            if node not in self.schedule.fused_scatters:
                self.top_scope.owned[node] = self.buffers[node].code

    def _update_loop_result(self, node: Node, value: ArrayCode) -> None:
        """Accumulate or store the current block's `value` into the buffer of `node`."""
        buffer = self.buffers[node]
        code = value.code
        if value.axes != buffer.axes:
            code = ArrayCode(f"({code})", value.axes).emit_aligned(buffer.axes)
        if node.op.kind is not Kind.REDUCTION or self.indexing.loop_index not in node.axes:
            self._emit_assignment(self.indexing.slice_block(buffer).code, code)
        elif node.op in (ops.SUM, CONTRACT):
            self._emit_statement(f"{buffer.code} += {code}")
        else:
            ufunc, _ = self.op_emitter.get_reducer(node.op)
            self._emit_assignment(buffer.code, f"{ufunc}({buffer.code}, {code})")

    # Steps

    def _emit_step(self, step: Node | Store, is_loop_result: bool = False) -> None:
        scope, indexing = self.scope, self.indexing
        operands = self.schedule.get_operands(step)
        for operand in operands:
            self._copy_strided_column(operand)
            scope.use_counts[operand] -= 1
        dead_operands = [
            x for x in dict.fromkeys(operands) if not scope.use_counts[x] and x in scope.owned
        ]
        if isinstance(step, Store):
            self._emit_store(step)
        elif step.op is ops.SCATTER:
            self._emit_scatter(step, is_loop_result)
        elif step.op is FUSED_SCATTER_ADD:
            indexing.materialized[step] = self.buffers[step]
            scope.owned[step] = self.buffers[step].code
        elif step.args or isinstance(step, Index):
            value, overwritten = self.op_emitter.emit_node(step, dead_operands)
            if overwritten is not None:
                self._emit_statement(value.code)
                scope.owned[step] = scope.owned.pop(overwritten)
                value = ArrayCode(scope.owned[step], value.axes)
            if is_loop_result:
                self._update_loop_result(step, value)
            else:
                self._bind_value(step, value)
        elif step.op is not ops.INPUT:
            indexing.materialized[step] = self.op_emitter.emit_constant(step)
        scope.free_names += [scope.owned.pop(node) for node in dead_operands if node in scope.owned]

    def _bind_value(self, node: Node, value: ArrayCode) -> None:
        """Assign `value` to a variable, and record that as the code of `node`."""
        name = self.scope.owned.get(node) or self.scope.allocate_name()
        if value.code != name:
            self._emit_assignment(name, value.code)
        bindings = (
            self.indexing.materialized if self.loop_body is None else self.indexing.block_local
        )
        bindings[node] = ArrayCode(name, value.axes)
        if node.op is ops.TAKE:  # it may be a view, so neither array may be overwritten
            self.scope.owned.pop(node.args[0], None)
            if self.loop_body is not None and len(value.axes) == 1 and self._is_reused_column(node):
                self._emit_assignment(name, f"ascontiguousarray({name})")
        else:
            self.scope.owned[node] = name

    def _is_reused_column(self, node: Node) -> bool:
        return len(node.args[0].free) > 1 and self.scope.use_counts[node] > 1

    def _copy_strided_column(self, node: Node) -> None:
        """Make the current block of `node` contiguous if it is a strided column read repeatedly."""
        indexing = self.indexing
        is_column = node in self.strided and node.free == {indexing.loop_index}
        if is_column and node not in indexing.block_local and self.scope.use_counts[node] > 1:
            self._bind_value(node, ArrayCode(f"{indexing[node].code}.copy()", indexing[node].axes))

    def _get_scatter_buffer(self, scatter: Node) -> ArrayCode:
        """Return the array that `scatter` accumulates into, allocating zeros on first use."""
        owner = self.schedule.fused_scatters.get(scatter, scatter)
        if owner not in self.buffers:
            axes = self.indexing.order_axes(scatter.free)
            name = self.top_scope.allocate_name()
            self.buffers[owner] = ArrayCode(name, axes)
            self._emit_assignment(name, f"zeros({self.indexing.emit_shape(axes)})")
        self.buffers[scatter] = self.buffers[owner]
        return self.buffers[owner]

    def _emit_scatter(self, node: Node, is_loop_result: bool) -> None:
        indexing = self.indexing
        if is_loop_result or node in self.schedule.fused_scatters:
            target = indexing.materialized[node] = self._get_scatter_buffer(node)
            if indexing.loop_index not in node.axes:
                target = indexing.slice_block(target)
        else:
            axes = indexing.order_axes(node.free)
            self._bind_value(node, ArrayCode(f"zeros({indexing.emit_shape(axes)})", axes))
            target = indexing[node]
        view, index, axes = indexing.emit_indexed_view(target, get_index_map(node), is_read=False)
        if index is not None:
            self._emit_statement(
                f"add_at({view}, {index}, {indexing.emit_broadcast(node.args[0], axes)})"
            )
        else:
            view = view if view.endswith("]") else f"{view}[...]"
            self._emit_statement(f"{view} += {indexing[node.args[0]].emit_aligned(axes)}")

    # Outputs

    def _get_output_name(self, output_index: int) -> str:
        """Return the variable that holds an output, allocating its array on first use."""
        if output_index not in self.output_names:
            output = self.program.outputs[output_index]
            segment_offsets = list(map(self.indexing.emit_segment_offsets, output.dims))
            self.segment_offsets[output_index] = segment_offsets
            shape = "".join(f"{offsets[-1]}, " for offsets in segment_offsets)
            self.output_names[output_index] = name = f"out{output_index}"
            allocator = "zeros" if output.has_missing_blocks else "empty"
            code = f"{allocator}(({shape}))"
            if not shape:
                code += "[()]"
            self._emit_assignment(name, code)
        return self.output_names[output_index]

    def _emit_store(self, store: Store) -> None:
        indexing, node, output = self.indexing, store.node, self.program.outputs[store.output_index]
        code = indexing[node].emit_aligned(store.axes)
        is_single_block = all(len(dim) == 1 and len(dim[0]) == 1 for dim in output.dims)
        is_reusable = (
            self.loop_body is None
            and node in self.top_scope.owned
            and not self.top_scope.use_counts[node]
        )
        has_all_axes = len(node.free) == len(store.axes)
        if not output.dims or (is_single_block and is_reusable and has_all_axes):
            self.output_names[store.output_index] = name = f"out{store.output_index}"
            self._emit_assignment(
                name, f"{'ascontiguousarray' if output.dims else 'float64'}({code})"
            )
            return
        name = self._get_output_name(store.output_index)
        block = indexing.emit_tensor_block(
            name, output, self.segment_offsets[store.output_index], store.key
        )
        if store.axes:
            parts = ["lo:hi" if axis is indexing.loop_index else ":" for axis in store.axes]
            if (
                indexing.loop_index is store.axes[0]
                and block.startswith(f"{name}[:,")
                and "(" not in block
            ):
                block = block.replace(":", "lo:hi", 1)
            elif indexing.loop_index:
                block = emit_subscript(block, parts)
            if not block.endswith("]"):
                block += "[...]"
        self._emit_assignment(block, code)


class _ElementwiseEmitter(_ArrayEmitter):
    """Leaves arguments and results unconverted, so that scalar code runs on any arrays."""

    def _convert_to_float64(self, name: str) -> None:
        pass

    def _emit_store(self, store: Store) -> None:
        self.output_names[store.output_index] = name = f"out{store.output_index}"
        self._emit_assignment(name, self.indexing[store.node].code)


def _compile_function(emitter: _ArrayEmitter, result: str) -> Callable[..., Any]:
    namespace = NAMESPACE | emitter.op_emitter.build_namespace()
    return compile_statements(len(emitter.program.arguments), emitter.statements, result, namespace)


def compile_array_kernel(program: Program) -> Kernel:
    """Compile `program` to a kernel of NumPy array operations."""
    emitter = _ArrayEmitter(BlockSchedule(program))
    call = _compile_function(emitter, emitter.return_code)
    return Kernel(call, partial(get_source, call), emits_warnings=True)


def compile_elementwise_function(program: Program) -> Callable[..., Any]:
    """Compile the scalar `program` to a function that broadcasts and returns a tuple."""
    emitter = _ElementwiseEmitter(BlockSchedule(program))
    return _compile_function(emitter, f"({emitter.return_code},)")
