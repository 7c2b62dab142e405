"""Compiles a program to machine code, unless it needs NumPy or is faster there."""

import math
from functools import partial

from symjac.codegen.llvm.cost_model import estimate_cost
from symjac.codegen.llvm.emit_loops import LoopEmitter
from symjac.codegen.llvm.emit_op import OP_EMITTERS, has_emitter
from symjac.codegen.llvm.emit_values import ValueEmitter
from symjac.codegen.llvm.entry import KernelFrame, KernelVariants, get_kernel_parameters
from symjac.ir import ops
from symjac.ir.affine import get_integer_value
from symjac.ir.gather_scatter import collect_free_indices
from symjac.ir.node import Node, toposort_nodes
from symjac.ir.op import Kind
from symjac.lowering.contraction import CONTRACT
from symjac.lowering.loop_nest import LoopNest
from symjac.lowering.lower import FUSED_SCATTER_ADD, lower_program
from symjac.lowering.program import Kernel, Program
from symjac.lowering.scatter_to_gather import convert_scatters_to_gathers

# Above this many multiplications per row, a matrix product is faster in BLAS.
MAX_PRODUCTS_PER_ROW = 1024
# Above these node counts, compilation takes too long and spills could overflow a thread's stack.
MAX_SCALAR_NODES, MAX_VECTOR_NODES = 400_000, 60_000
_STRUCTURAL_KINDS = (Kind.LEAF, Kind.REDUCTION, Kind.GATHER_SCATTER)


def compile_native_kernel(program: Program) -> Kernel | None:
    """Return the kernel of `program`, or None if it needs NumPy, SciPy, BLAS or LAPACK."""
    nest = schedule_loop_nest(program)
    if nest is None:
        return None
    variants = KernelVariants(get_kernel_parameters(program), partial(_emit_kernel, nest))
    return Kernel(
        variants.make_entry_point(variants.run_kernel),
        variants.emit_source,
        False,
        variants.make_entry_point,
    )


def schedule_loop_nest(program: Program, uses_blas: bool = True) -> LoopNest | None:
    """Return the loop nest of `program`, or None if it needs NumPy, SciPy, BLAS or LAPACK."""
    program = lower_program(program)
    graph = program.graph
    nodes = toposort_nodes(program.get_roots())
    if len(nodes) > (MAX_VECTOR_NODES if graph.slot_count else MAX_SCALAR_NODES):
        return None
    for node in nodes:
        op = node.op
        if op.kind not in _STRUCTURAL_KINDS and op is not FUSED_SCATTER_ADD and not has_emitter(op):
            return None
        if (uses_blas and _should_use_blas(node)) or _reads_output_index(node):
            return None
    return LoopNest(
        convert_scatters_to_gathers(program, OP_EMITTERS) if graph.slot_count else program
    )


def _should_use_blas(node: Node) -> bool:
    """Return True if a contraction may exceed `MAX_PRODUCTS_PER_ROW` along its longest extent."""
    if node.op is not CONTRACT:
        return False
    left, right = (arg.free for arg in node.args[:2])
    if left <= right or right <= left:
        return False
    extents = [
        math.prod(get_integer_value(index.size) or math.inf for index in indices)
        for indices in (left - right, right - left, node.axes)
    ]
    return math.prod(sorted(extents)[:2]) > MAX_PRODUCTS_PER_ROW


def _reads_output_index(node: Node) -> bool:
    """Return True if the operands of a scatter depend on one of its output indices."""
    if node.op is not ops.SCATTER:
        return False
    return not collect_free_indices(node.args).difference(node.summed_axes).isdisjoint(node.axes)


def _emit_kernel(nest: LoopNest, frame: KernelFrame) -> None:
    values = ValueEmitter(nest, frame.memory)
    frame.bind_arguments(values, dict(enumerate(nest.program.arguments)))
    loops = LoopEmitter(
        values, [frame.add_result(values.get_shape(output)) for output in nest.program.outputs]
    )
    frame.cost = estimate_cost(values, nest.steps)
    with frame.open_body():
        loops.emit_program(frame.zero_result)
