"""Export of a function definition to SymPy, with or without common subexpressions (CSE)."""

from collections import Counter
from itertools import count
from typing import Any

import sympy as sp

from symjac.autodiff.jacobian import Mode
from symjac.frontend.array_comprehension import ArrayComprehension
from symjac.frontend.signature import as_sympy, get_input_name
from symjac.gc_pause import pause_gc
from symjac.ir.block_tensor import Segment, Tensor
from symjac.ir.node import Index, Node, sort_indices, toposort_nodes
from symjac.ir.op import Kind
from symjac.ir.ops import ADD, CONST, INPUT, MOD, MUL, NEG, TAKE
from symjac.rewrite.array_reads import find_unproven_reads, guard_unproven_reads
from symjac.symbolic.empty_ranges import clamp_reversed_ranges
from symjac.symbolic.export_scalar import ScalarExporter
from symjac.symbolic.export_tensor import TensorExporter, build_explicit_tensor
from symjac.transforms.definition import Derivative, FunctionDefinition, SourceDefinition

_MAX_SUBEXPRESSION_DEPTH = 30  # SymPy prints and substitutes recursively.


@pause_gc()
def export_closed_form(definition: FunctionDefinition) -> Any:
    """Return `definition` as one SymPy expression, matrix or array."""
    if isinstance(definition, SourceDefinition):
        source_expr = _export_source_expression(definition)
        if source_expr is not None:
            return source_expr
    tensor = definition.get_tensor(Mode.CLOSED)
    exporter = TensorExporter(
        tensor.graph,
        unroll_all=definition.is_unrolled,
        user_start_indices=get_declared_output_indices(definition),
    )
    return exporter.export_tensor(tensor, is_row_jacobian(definition))


def _export_source_expression(definition: SourceDefinition) -> Any:
    """Return the user's expression, or None for a list whose items are not all scalars."""
    expr, graph = definition.expr, definition.unstabilized_tensor.graph

    def export_entry(entry: Any) -> Any:
        return clamp_reversed_ranges(as_sympy(entry), graph)

    if isinstance(expr, sp.MatrixBase):
        return export_entry(expr).as_mutable()
    if not isinstance(expr, tuple):
        return export_entry(expr)
    entries: dict[tuple[int, ...], Any] = {(): expr}
    for _ in definition.dims:
        if not all(isinstance(items, tuple) for items in entries.values()):
            return None
        entries = {
            (*index, k): item for index, items in entries.items() for k, item in enumerate(items)
        }
    if any(isinstance(entry, tuple) or as_sympy(entry).is_Matrix for entry in entries.values()):
        return None
    shape = tuple(map(len, definition.dims))
    return build_explicit_tensor(
        {index: export_entry(entry) for index, entry in entries.items()}, shape
    )


def is_row_jacobian(definition: FunctionDefinition) -> bool:
    """Return True if `definition` is the Jacobian of a scalar by a vector, at any sizes."""
    if isinstance(definition, Derivative):
        is_of_scalar = not definition.parent.dims
        return definition.kind == "jacobian" and is_of_scalar and len(definition.dims) == 1
    operand = getattr(definition, "parent", None) or getattr(definition, "outer", None)
    return operand is not None and is_row_jacobian(operand)


def get_declared_output_indices(definition: FunctionDefinition) -> Segment:
    """Return the output indices that the user declared in a comprehension such as `vector`."""
    while parent := getattr(definition, "parent", None):
        if isinstance(definition, Derivative) and definition.kind in ("gradient", "hessian"):
            return ()
        definition = parent
    if isinstance(definition, SourceDefinition) and isinstance(definition.expr, ArrayComprehension):
        return tuple(index for dim in definition.dims for index in dim[0])
    return ()


@pause_gc()
def export_shared_form(definition: FunctionDefinition) -> tuple[list[tuple[Any, Any]], Any]:
    """Return `(assignments, reduced_expr)`, as `sympy.cse` does.

    A subexpression with free indices is assigned to a MatrixSymbol or an IndexedBase.
    """
    tensor, reads = definition.get_tensor(Mode.SHARED), definition.collect_reads(Mode.SHARED)
    # An assignment is evaluated at every index, also where a guard at its use excludes a read.
    if any(read.is_guarded for read in find_unproven_reads(reads.graph.fork(), reads, ())):
        tensor = guard_unproven_reads(tensor)
    used_names = {get_input_name(symbol) for symbol in tensor.graph.inputs}
    used_names.update(str(symbol) for symbol, _ in tensor.graph.index_labels.values())
    # An entry such as t0[1], or a function t0(x), also reserves the name t0.
    used_names = {name.partition("[")[0].partition("(")[0] for name in used_names}
    fresh_names = (f"t{k}" for k in count() if f"t{k}" not in used_names)
    temporaries = {
        node: _create_temporary(next(fresh_names), node)
        for node in _select_subexpressions(tensor)
        if not (definition.is_unrolled and node.free)
    }
    exporter = TensorExporter(
        tensor.graph,
        temporaries,
        unroll_all=definition.is_unrolled,
        user_start_indices=get_declared_output_indices(definition),
    )
    assignments = [
        (symbol, exporter.export_definition(node)) for node, symbol in temporaries.items()
    ]
    return assignments, exporter.export_tensor(tensor, is_row_jacobian(definition))


def _select_subexpressions(tensor: Tensor) -> list[Node]:
    """Return the nodes with several uses, and enough others to bound each assignment's depth."""
    nodes = toposort_nodes(tensor.blocks.values())
    # Index expressions, conditions and input reads are inlined, so each use of one counts as a
    # use of its operands.
    index_operands = (
        operand
        for node in nodes
        if node.op.kind is Kind.GATHER_SCATTER
        for operand in node.args[1:]
    )
    inlined = set(toposort_nodes(index_operands))
    index_arithmetic: set[Node] = set(tensor.graph.length_inputs)
    for node in nodes:
        is_input_read = node.op is TAKE and node.args[0].op is INPUT
        is_arithmetic = node.op in (ADD, MUL, NEG, MOD) and index_arithmetic.issuperset(node.args)
        if isinstance(node, Index) or node.op is CONST or is_arithmetic:
            index_arithmetic.add(node)
        is_trivial = not node.args or node.op is NEG or is_input_read
        if is_trivial or node.op.is_boolean or node in index_arithmetic:
            inlined.add(node)
    use_counts = Counter(tensor.blocks.values())
    for node in reversed(nodes):
        for operand in node.args:
            use_counts[operand] += min(use_counts[node], 2) if node in inlined else 1
    depths: dict[Node, int] = {}
    selected = []
    for node in nodes:
        depths[node] = 1 + max((depths[operand] for operand in node.args), default=0)
        if node in inlined:
            continue
        if use_counts[node] > 1 or depths[node] > _MAX_SUBEXPRESSION_DEPTH:
            selected.append(node)
            depths[node] = 0
    return selected


def _create_temporary(name: str, node: Node) -> Any:
    """Return a SymPy symbol called `name`, with one axis for each free index of `node`."""
    if not node.free:
        return sp.Symbol(name)
    shape = ScalarExporter().export_nodes([index.size for index in sort_indices(node.free)])
    if len(shape) > 2:
        return sp.IndexedBase(name, shape=tuple(shape))
    column_count = shape[1] if len(shape) == 2 else 1
    return sp.MatrixSymbol(name, shape[0], column_count)
