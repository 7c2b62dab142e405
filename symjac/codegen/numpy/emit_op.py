"""Emits NumPy code for one operation, on full arrays or on one block of them."""

from collections.abc import Collection, Hashable
from functools import reduce
from string import ascii_letters
from typing import Any

import numpy as np

from symjac.codegen.numpy.emit_indexing import ArrayCode, IndexingEmitter
from symjac.codegen.numpy.source import COMPARISONS, FunctionNames, emit_literal
from symjac.errors import UnsupportedError
from symjac.ir import ops
from symjac.ir.node import Index, Node, get_core_axes
from symjac.ir.op import Kind, Op
from symjac.ir.ops import get_index_map
from symjac.lowering.constants import evaluate_constant, evaluate_table
from symjac.lowering.contraction import CONTRACT
from symjac.lowering.lower import CONSTANT_TABLE

INFIX_OPERATORS = {ops.MUL: "*", ops.DIV: "/", ops.AND: "&", ops.OR: "|", **COMPARISONS}
# On scalars, these ufuncs take many times as long as the operators.
_SCALAR_TEMPLATES = {ops.POW: "float64({}) ** {}", ops.NEG: "-{}"}


class OpEmitter:
    """Emits the expression of each node, and collects the names that it refers to."""

    def __init__(self, indexing: IndexingEmitter) -> None:
        self.indexing, self.schedule, self.graph = (
            indexing,
            indexing.schedule,
            indexing.schedule.graph,
        )
        self._functions = FunctionNames(list(self.graph.custom_ops.values()))
        self._constants: dict[str, Any] = {}
        # Sliding-window reads: False for those like x[i + k], True for those like x[i - k].
        self._windows: dict[Node, bool] = {}
        # On short arrays only the overhead of a NumPy call counts. It is lowest for `dot`, fresh
        # results, and constants that are arrays already.
        self._is_unblocked = self.schedule.program.is_unblocked
        # The variable that holds all results of a call, by its loop, operation, operands and axes.
        self._result_tuples: dict[Hashable, str] = {}
        self.loop_number = 0

    def get_reducer(self, op: Op) -> tuple[str, str]:
        """Return the name of the ufunc that the reduction `op` applies, and its identity."""
        assert op.reduction is not None
        return self._functions.get_name(op.reduction.combine), repr(op.reduction.identity)

    def build_namespace(self) -> dict[str, Any]:
        """Return the constants and functions that the emitted code refers to, by name."""
        return self._constants | {name: op.array_impl for op, name in self._functions.names.items()}

    def emit_constant(self, node: Node) -> ArrayCode:
        if node.op is CONSTANT_TABLE:
            return ArrayCode(self._register_constant(node, evaluate_table(node)), node.axes)
        return ArrayCode(str(node.value) if node.op is ops.TRUTH else emit_literal(node))

    def _register_constant(self, node: Node, array: Any) -> str:
        """Add `array` to the namespace as the value of `node`, and return its name."""
        name = f"c{node.id}"
        self._constants[name] = array
        return name

    def emit_node(self, node: Node, reusable: Collection[Node]) -> tuple[ArrayCode, Node | None]:
        """Return the code of `node`, and the operand among `reusable` that it overwrites, if any.

        Code that overwrites an operand is a statement, not an expression.
        """
        if node.op.kind is Kind.ELEMENTWISE:
            return self._emit_elementwise(node, () if self._is_unblocked else reusable)
        if isinstance(node, Index):
            return ArrayCode(
                f"arange({self.indexing.emit_range_arguments(node)}, dtype=float64)", (node,)
            ), None
        if node.op is ops.TAKE:
            return self._emit_gather(node), None
        if node.op is CONTRACT:
            return self._emit_contraction(node), None
        if node.op.reduction:
            return self._emit_reduction(node), None
        return self._emit_primitive_call(node), None

    def _emit_elementwise(
        self, node: Node, reusable: Collection[Node]
    ) -> tuple[ArrayCode, Node | None]:
        op, args, indexing = node.op, self.schedule.get_operands(node), self.indexing
        axes = indexing.order_axes(node.free)
        if op is ops.POW and args[1] is self.graph.minus_one:
            op, args = ops.DIV, (self.graph.one, args[0])
        codes = [self._emit_operand(arg, axes) for arg in args]
        if op is ops.DIV and all(arg.op in (ops.CONST, ops.NUMBER) for arg in args):
            codes[0] = f"float64({codes[0]})"  # Python raises where a literal divisor is 0.
        if op in _SCALAR_TEMPLATES and not axes:
            return ArrayCode(_SCALAR_TEMPLATES[op].format(*codes)), None
        operator, name = INFIX_OPERATORS.get(op), None
        if op is ops.WHERE:
            name, codes = (
                ("select_or_zero", codes[:2])
                if self.graph.is_select_or_zero(node)
                else ("where", codes)
            )
        elif op is ops.ADD:
            operators = ["-" if arg.op is ops.NEG else "+" for arg in node.args]
            if len(args) > 2 or operators[0] == "-":
                terms = (
                    f"{operator} {code}" for operator, code in zip(operators, codes, strict=True)
                )
                return ArrayCode(" ".join(terms).removeprefix("+ "), axes), None
            operator = operators[1]
            name = "add" if operator == "+" else "subtract"
        name = name or self._functions.get_name(op)
        if op in (ops.MAX, ops.MIN):  # a size is not lowered, so it may have more operands
            codes = [codes[0], reduce(lambda x, y: f"{name}({x}, {y})", codes[1:])]
        operands = ", ".join(codes)

        is_ufunc = op.array_impl is None or isinstance(op.array_impl, np.ufunc)
        if axes and is_ufunc and len(args) <= 2 and not op.is_boolean:
            for k, arg in enumerate(args):
                if arg in reusable and indexing[arg].axes == axes:
                    if operator and (k == 0 or operator in "+*"):
                        return ArrayCode(f"{codes[k]} {operator}= {codes[1 - k]}", axes), arg
                    return ArrayCode(f"{name}({operands}, out={codes[k]})", axes), arg
            if len(axes) > 2 and all(arg.free < node.free for arg in args):
                # NumPy would follow the operands' layout, and loop over their short axis.
                return ArrayCode(f"{name}({operands}, order='C')", axes), None
        return ArrayCode(
            f" {operator} ".join(codes) if operator else f"{name}({operands})", axes
        ), None

    def _emit_operand(self, node: Node, axes: tuple[Index, ...]) -> str:
        if node.op is not ops.CONST:
            return self.indexing[node].emit_aligned(axes)
        if self._is_unblocked and axes:
            return self._register_constant(node, np.array(evaluate_constant(node)))
        return emit_literal(node)

    def _emit_gather(self, node: Node) -> ArrayCode:
        indexing, source = self.indexing, node.args[0]
        array = (
            indexing.materialized[source] if indexing.loop_index in node.axes else indexing[source]
        )
        view, index_code, axes = indexing.emit_indexed_view(
            array, get_index_map(node), is_read=True
        )
        if index_code is None:
            return ArrayCode(view, axes)
        if index_code == indexing.slice_block(indexing.row_numbers).code and len(axes) > 1:
            return ArrayCode(f"take_rows({view}, {index_code})", axes)
        is_window = index_code.startswith("WindowIndex")
        if is_window and len(source.free) == 1:
            first, second = self.schedule.decompose_index(node.args[1]).strides.values()
            if abs(first) == abs(second):
                self._windows[node] = first != second
        return ArrayCode(
            f"{index_code}.get_view({view})" if is_window else f"{view}[{index_code}]", axes
        )

    def _emit_reduction(self, node: Node) -> ArrayCode:
        operand_axes = self.indexing[node.args[0]].axes
        axes = (*(index for index in node.axes if index not in operand_axes), *operand_axes)
        body = self.indexing.emit_broadcast(node.args[0], axes)
        reduced = tuple(axes.index(index) for index in node.axes)
        ufunc, identity = self.get_reducer(node.op)
        initial = f", initial={identity}" if node.op is ops.REDUCE_MAX else ""
        result_axes = tuple(axis for axis in axes if axis not in node.axes)
        return ArrayCode(f"{ufunc}.reduce({body}, {reduced}{initial})", result_axes)

    def _emit_primitive_call(self, node: Node) -> ArrayCode:
        """Call an array primitive with its core axes last, once for all of its results."""
        indexing, signature = self.indexing, node.op.signature
        if signature is None:
            raise UnsupportedError(f"the operation {node.op.name} has no numeric form")
        operand_axes, result_axes = get_core_axes(node)
        batch_axes = indexing.order_axes(node.free.difference(result_axes))
        operands = (
            indexing.emit_broadcast(operand, (*batch_axes, *axes))
            for operand, axes in zip(node.args, operand_axes, strict=True)
        )
        code = f"{self._functions.get_name(node.op)}({', '.join(operands)})"
        if len(signature.results) > 1:
            loop_number = None if indexing.loop_index is None else self.loop_number
            key = (loop_number, node.op, node.args, node.axes)
            if key in self._result_tuples:
                code = self._result_tuples[key]
            else:
                self._result_tuples[key] = name = f"results{node.id}"
                code = f"({name} := {code})"
            code += f"[{node.result_index}]"
        return ArrayCode(code, (*batch_axes, *result_axes))

    def _emit_contraction(self, node: Node) -> ArrayCode:
        indexing = self.indexing
        a, b = (indexing[arg] for arg in node.args[:2])
        axes = indexing.order_axes(node.free)
        if axes and axes[-1] not in b.axes:
            a, b = b, a
        summed = tuple(index for index in a.axes if index in node.axes)
        batch = tuple(index for index in axes if index in a.axes and index in b.axes)
        left, right = (tuple(i for i in axes if i in x.axes and i not in batch) for x in (a, b))
        x, y = a.emit_aligned((*batch, *left, *summed)), b.emit_aligned((*batch, *summed, *right))
        reversal_flags = [self._windows[arg] for arg in node.args if arg in self._windows]
        if reversal_flags and not batch and len(summed) == len(axes) == 1:
            windows, weights = (a, b) if left else (b, a)
            operands = (
                f"{windows.emit_aligned((*axes, *summed))}, {weights.code}, {reversal_flags[0]}"
            )
            value = ArrayCode(f"multiply_windows({operands})", axes)
        elif not batch and max(len(summed), len(left), len(right)) == 1:
            value = ArrayCode(
                f"{x}.dot({y})" if self._is_unblocked else f"{x} @ {y}", (*left, *right)
            )
        elif (left and right) or (not batch and (left or right)):
            code = f"contract_batched({x}, {y}, {len(batch)}, {len(summed)})"
            value = ArrayCode(code, (*batch, *left, *right))
        else:
            letters = dict(zip((*axes, *summed), ascii_letters, strict=False))
            x, y, z = (
                "".join(map(letters.__getitem__, term_axes)) for term_axes in (a.axes, b.axes, axes)
            )
            value = ArrayCode(f"einsum('{x},{y}->{z}', {a.code}, {b.code})", axes)
        if len(node.args) == 2:
            return value
        # BLAS multiplies by the mask's zeros, which is only correct if all else is finite.
        x, y, condition = (indexing[arg].emit_aligned((*summed, *value.axes)) for arg in node.args)
        exact = f"add.reduce(select_or_zero({condition}, {x} * {y}), {tuple(range(len(summed)))})"
        return ArrayCode(f"masked if all_finite(masked := {value.code}) else {exact}", value.axes)
