"""`Program`, the input of a backend, and `Kernel`, its output."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from symjac.autodiff import jacobian
from symjac.autodiff.jacobian import Mode
from symjac.autodiff.sparse_jacobian import sparse_jacobian
from symjac.frontend.signature import AuxiliarySymbol, Signature
from symjac.ir.affine import get_integer_value, to_affine_form
from symjac.ir.block_tensor import Tensor, make_dense_tensor, make_scalar_tensor
from symjac.ir.builder import Graph
from symjac.ir.instrumentation import compiler_pass
from symjac.ir.node import Index, Node, toposort_nodes
from symjac.ir.ops import INPUT, TAKE, get_index_map
from symjac.lowering.method import Method, Space
from symjac.transforms.definition import FunctionDefinition
lazy from symjac.transforms.weighted_sum import WeightedSum

# A loop with a constant trip count below this is never blocked.
_MIN_BLOCKED_LENGTH = 1024


@dataclass(frozen=True, eq=False)
class Program:
    """Output tensors as functions of `arguments`, tensors whose blocks are input nodes.

    Its kernel takes one value per argument: a float for rank 0, otherwise a float64 array with any
    strides. It returns newly allocated float64 arrays (a float64 for rank 0), in a tuple if there
    are several. It validates nothing, and returns NaN instead of raising.
    """

    graph: Graph
    arguments: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    # The indices whose loops are blocked.
    blocked_indices: tuple[Index, ...] = ()
    # The indices that range over data rows or batch axes.
    row_indices: frozenset[Index] = frozenset()
    # Whether to clamp indices: a read may be out of bounds where a condition discards its result.
    clamps_indices: bool = False
    # The argument, if any, that is an intp array of row indices that are known to be in bounds.
    row_index_input: Node | None = None
    # Whether all arrays are small, so NumPy code should be unblocked and minimise call overhead.
    is_unblocked: bool = False
    # The symbolic sizes that are known to be small.
    small_dimensions: frozenset[Node] = frozenset()

    def get_roots(self) -> list[Node]:
        """Return the blocks of all the outputs."""
        return [block for output in self.outputs for block in output.blocks.values()]

    @cached_property
    def shapes(self) -> set[tuple[Node, ...]]:
        """The sizes of the axes of each array that is read, computed or returned."""
        if not self.graph.slot_count:
            return set()
        index_sets = {node.free for node in toposort_nodes(self.get_roots())}
        index_sets |= {frozenset(x.get_block_axes(key)) for x in self.outputs for key in x.blocks}
        return {tuple(index.size for index in free) for free in index_sets if free}

    @cached_property
    def stride_rank(self) -> Counter[Index]:
        """A score per index, which is higher if the index tends to have a smaller stride.

        For each input or output array and each of its axes but the last, the indices of the last
        axis gain 1, and the indices of that axis lose 1.
        """
        array_indices = [
            [axis.free for axis in output.get_block_axes(key)]
            for output in self.outputs
            if not output.is_scalarized
            for key in output.blocks
        ]
        nodes = toposort_nodes(self.get_roots()) if self.graph.slot_count else ()
        for node in nodes:
            for operand in node.args:
                if operand.op is INPUT:
                    is_gathered = node.op is TAKE and operand is node.args[0]
                    index_map = get_index_map(node) if is_gathered else {}
                    array_indices.append([index_map.get(axis, axis).free for axis in operand.axes])
        ranks: Counter[Index] = Counter()
        for *outer_axes, last_axis in filter(None, array_indices):
            for outer_axis in outer_axes:
                ranks.update(last_axis)
                ranks.subtract(outer_axis)
        return ranks

    @cached_property
    def loop_order(self) -> list[Index]:
        """The blocked indices, outermost first: row indices, then the others in memory order."""
        return sorted(
            self.blocked_indices,
            key=lambda i: -math.inf if i in self.row_indices else self.stride_rank[i],
        )


class Kernel(NamedTuple):
    """A compiled `Program`, and a function that returns its source code."""

    call: Callable[..., Any]
    source: Callable[[], str]
    # Whether `call` emits floating-point warnings unless it runs under `np.errstate`.
    emits_warnings: bool
    # Native kernels only: `entry(fallback, trailing_arguments)` returns a function of the leading
    # arguments. It creates no Python frame, and calls `fallback` if a type or shape does not match.
    entry: Callable[[Callable[..., Any], Sequence[Any]], Callable[..., Any]] | None = None


def build_method_program(formula: FunctionDefinition, method: Method) -> Program:
    """Return the program of `method`, with arguments (point, [direction], [weights], *inputs).

    The outputs of a sparse method are the values, row indices and column indices of its terms.
    """
    spec = method.spec
    assert not spec.is_auxiliary, method
    if spec.is_weighted:
        formula = WeightedSum(formula, 1)
    value = formula.get_tensor(Mode.NUMERIC)
    g, point = value.graph.fork(), formula.signature.point
    leading_arguments = [point]
    if spec.direction_space:
        primal = value if spec.direction_space is Space.OUTPUTS else point
        blocks = {
            key: g.add_input(AuxiliarySymbol("direction", key), primal.get_block_axes(key))
            for key in primal.blocks
        }
        leading_arguments.append(Tensor(g, primal.dims, blocks))
    outputs: list[Tensor] = []
    if spec.returns_value:
        outputs.append(
            make_scalar_tensor(g, value.as_scalar(g)) if spec.needs_scalar_output else value
        )
    # A second derivative is a first derivative of the gradient.
    operand = (
        jacobian.gradient(g, value, point, Mode.NUMERIC) if spec.needs_scalar_output else value
    )
    if spec.is_sparse:
        outputs += sparse_jacobian(g, operand, point)
    elif spec.direction_space:
        product = jacobian.vjp if spec.direction_space is Space.OUTPUTS else jacobian.jvp
        outputs.append(product(g, operand, point, leading_arguments[1]))
    elif spec.derivative_order == 2:
        outputs.append(jacobian.hessian(g, operand, point, Mode.NUMERIC))
    elif spec.needs_scalar_output:
        outputs.append(operand)
    elif spec.derivative_order == 1:
        outputs.append(jacobian.jacobian(g, operand, point, Mode.NUMERIC))
    leading_arguments += formula.tensor_arguments
    return build_program(g, formula.signature, leading_arguments, outputs)


@compiler_pass
def build_program(
    g: Graph, signature: Signature, leading_arguments: list[Tensor], outputs: list[Tensor]
) -> Program:
    """Return the program of `outputs` that takes `leading_arguments`, then `signature.inputs`."""
    inputs = [make_dense_tensor(g, node, node.axes) for node in signature.inputs.values()]
    program = Program(g, (*leading_arguments, *inputs), tuple(outputs))
    if not g.slot_count:
        return program
    long_indices = [x for x in g.node_table.values() if isinstance(x, Index) and _may_be_long(x)]
    # A row index is a long index whose size is not determined by the sizes of the variables and
    # of the inputs' trailing axes.
    trailing_sizes = [size for array in inputs for size in array.get_index_sizes()[1:]]
    column_sizes = signature.point.get_index_sizes() + trailing_sizes
    column_atoms = {atom for size in column_sizes for atom in _get_size_atoms(size)}
    row_indices = [x for x in long_indices if not column_atoms.issuperset(_get_size_atoms(x.size))]
    return replace(
        program,
        blocked_indices=tuple(row_indices or long_indices),
        row_indices=frozenset(row_indices),
    )


def _may_be_long(index: Index) -> bool:
    length = get_integer_value(index.size)
    return length is None or length >= _MIN_BLOCKED_LENGTH


def _get_size_atoms(size: Node) -> list[Node]:
    """Return the non-constant terms of the affine form of `size`, or `size` if it is constant."""
    return [atom for atom in to_affine_form(size) if atom] or [size]
