"""Composition of two function definitions."""

from collections.abc import Sequence
from itertools import product

from symjac.autodiff.jacobian import Mode
from symjac.errors import InputError
from symjac.frontend.convert_indexed import get_entry_symbol
from symjac.frontend.signature import Signature, get_input_name
from symjac.ir.affine import build_affine_sum, get_integer_value, to_affine_form
from symjac.ir.block_tensor import (
    BlockKey,
    Dimension,
    Tensor,
    build_flat_position,
    build_segment_offsets,
    has_length_one,
    make_scalar_tensor,
)
from symjac.ir.builder import Graph
from symjac.ir.clone import GraphCloner
from symjac.ir.gather_scatter import build_scatter, build_take, stack_entries
from symjac.ir.instrumentation import compiler_pass
from symjac.ir.node import Index, Node, by_id
from symjac.ir.ops import INPUT
from symjac.rewrite.array_reads import SUBSTITUTED
from symjac.rewrite.stabilize import stabilize_tensor
from symjac.symbolic.export_scalar import export_shape
from symjac.transforms.definition import FunctionDefinition, SourceDefinition


class Composition(FunctionDefinition):
    """outer(inner(x)). A symbol that occurs in both definitions is a single input."""

    def __init__(self, outer: FunctionDefinition, inner: FunctionDefinition) -> None:
        super().__init__()
        self.outer, self.inner = outer, inner
        self.is_unrolled = outer.is_unrolled or inner.is_unrolled
        inner_point, outer_point = inner.signature.point, outer.signature.point
        graph = inner_point.graph.fork()
        self._cloner = GraphCloner(
            outer_point.graph, graph, _infer_outer_sizes(graph, outer, inner)
        )
        # The layout of the outer variables, in the indices of `graph`.
        self._outer_layout = self._cloner.clone_tensor(Tensor(graph, outer_point.dims, {}))
        expected_shape = _compute_squeezed_shape(graph, self._outer_layout.dims)
        if expected_shape != _compute_squeezed_shape(graph, inner.dims):
            raise _create_shape_error(outer, inner)
        inputs = dict(inner.signature.inputs)
        for symbol, leaf in outer.signature.inputs.items():
            if leaf not in self._cloner.values and not self._unify_with_inner_input(leaf):
                self._cloner.clone_nodes([leaf])
                inputs[symbol] = graph.inputs[symbol]
        point = Tensor(graph, inner_point.dims, inner_point.blocks)
        self.signature = Signature(inner.signature.variables, point, inputs)
        self.dims = self._cloner.clone_tensor(Tensor(graph, outer.dims, {})).dims

    def _unify_with_inner_input(self, leaf: Node) -> bool:
        """Unify the outer input `leaf` with the same input of `inner`; return False if none."""
        cloner, symbol, axes = self._cloner, leaf.symbol, leaf.axes
        graph, inner_signature = cloner.g, self.inner.signature
        is_inner_variable = graph.inputs.get(symbol) in inner_signature.point.blocks.values()
        if symbol in inner_signature.inputs or is_inner_variable:
            inner_shape = [axis.size for axis in graph.inputs[symbol].axes]
            if [cloner.clone_index(axis).size for axis in axes] != inner_shape:
                raise InputError(
                    f"{get_input_name(symbol)} would have one shape in the outer function and "
                    "another in the inner one; give each its own symbol"
                )
            return True
        sizes = [get_integer_value(axis.size) or 0 for axis in axes]
        if (
            not axes
            or not all(sizes)
            or get_entry_symbol(symbol, [0] * len(axes)) not in graph.inputs
        ):
            return False
        # `inner` has a scalar input for each entry of this array.
        entries: dict[tuple[int, ...], Node] = {}
        for index in product(*map(range, sizes)):
            entry = graph.inputs.get(get_entry_symbol(symbol, index))
            if entry is None:
                raise InputError(
                    f"the outer function reads all of {get_input_name(symbol)}, but only some of "
                    "its "
                    f"entries are variables of the inner one; list {get_input_name(symbol)} itself"
                )
            entries[index] = entry
        cloned_axes = tuple(map(cloner.clone_index, axes))
        array = stack_entries(graph, entries, cloned_axes)
        cloner.values = {**cloner.values, leaf: (array, cloned_axes)}
        return True

    def build_tensor(self, mode: Mode) -> Tensor:
        return stabilize_tensor(self.build_unstabilized_tensor(mode), numeric=mode is Mode.NUMERIC)

    @compiler_pass
    def build_unstabilized_tensor(self, mode: Mode) -> Tensor:
        """Return the composition before stabilization: an unstable form may span both operands."""
        graph = self.signature.point.graph.fork()
        outer = _get_unstabilized_tensor(self.outer, mode)
        return self._clone_outer(graph, outer, self._build_inner_blocks(graph, mode))

    @compiler_pass
    def collect_reads(self, mode: Mode) -> Tensor:
        outer_reads, inner_reads = self.outer.collect_reads(mode), self.inner.collect_reads(mode)
        if not (outer_reads.blocks or inner_reads.blocks):
            return self.create_empty_reads()
        graph = self.signature.point.graph.fork()
        if outer_reads.blocks:
            values = {
                key: graph.make_node(SUBSTITUTED, (value, *self._outer_layout.get_block_axes(key)))
                for key, value in self._build_inner_blocks(graph, mode).items()
            }
            outer_reads = self._clone_outer(graph, outer_reads, values)
        terms = [
            outer_reads.as_scalar(graph),
            self._clone_inner(graph, inner_reads).as_scalar(graph),
        ]
        return make_scalar_tensor(graph, graph.add(terms))

    def _clone_inner(self, graph: Graph, tensor: Tensor) -> Tensor:
        """Clone `tensor`, a function of the inner variables, into `graph`."""
        shared_graph = self.inner.signature.point.graph
        return (
            GraphCloner(tensor.graph, graph, {})
            .preserve_shared_nodes(shared_graph)
            .clone_tensor(tensor)
        )

    def _build_inner_blocks(self, graph: Graph, mode: Mode) -> dict[BlockKey, Node]:
        """Return the value of `inner` in `graph`, as a node for each block of outer variables."""
        value = self._clone_inner(graph, _get_unstabilized_tensor(self.inner, mode))
        converter = _LayoutConverter(graph, value, self._outer_layout.dims)
        return {key: converter.build_block(key) for key in self.outer.signature.point.blocks}

    def _clone_outer(self, graph: Graph, tensor: Tensor, values: dict[BlockKey, Node]) -> Tensor:
        """Clone `tensor` into `graph`, substituting `values` for the outer variables."""
        cloner = self._cloner.fork_cloner(tensor.graph, graph)
        cloner.values = dict(cloner.values) | {
            leaf: (values[key], self._outer_layout.get_block_axes(key))
            for key, leaf in self.outer.signature.point.blocks.items()
        }
        return cloner.clone_tensor(tensor)


def _get_unstabilized_tensor(definition: FunctionDefinition, mode: Mode) -> Tensor:
    if isinstance(definition, Composition):
        return definition.build_unstabilized_tensor(mode)
    if isinstance(definition, SourceDefinition):
        return definition.unstabilized_tensor
    return definition.get_tensor(mode)


def _compute_squeezed_shape(graph: Graph, dims: Sequence[Dimension]) -> list[Node]:
    """Return the shape without axes of length 1, so that a row, a column and a vector match."""
    return [_compute_unclamped_offsets(graph, dim)[-1] for dim in dims if not has_length_one(dim)]


def _compute_unclamped_offsets(graph: Graph, dim: Dimension) -> list[Node]:
    """Return the start of each segment of `dim`, then its length, assuming sizes of at least 0.

    A size such as n - 1 that is clamped with `max` is not affine, so lengths could be neither
    compared nor solved for n.
    """
    return build_segment_offsets(
        graph, dim, lambda g, segment: g.mul(sorted((index.size for index in segment), key=by_id))
    )


def _has_same_segment_ranks(first: Dimension, second: Dimension) -> bool:
    return list(map(len, first)) == list(map(len, second))


def _list_index_sizes(dim: Dimension) -> list[Node]:
    return [index.size for segment in dim for index in segment]


def _infer_outer_sizes(
    graph: Graph, outer: FunctionDefinition, inner: FunctionDefinition
) -> dict[Node, tuple[Node, tuple[Index, ...]]]:
    """Return substitutions for the sizes of `outer` that the output shape of `inner` determines."""
    outer_graph = outer.signature.point.graph.fork()
    input_dims = [dim for dim in outer.signature.point.dims if not has_length_one(dim)]
    output_dims = [dim for dim in inner.dims if not has_length_one(dim)]
    if len(input_dims) > len(output_dims):
        scalar_dim: Dimension = ((),)
        output_dims = list(inner.dims) or [scalar_dim]
    equations: list[tuple[Node, Node]] = []
    for input_dim, output_dim in zip(input_dims, output_dims, strict=False):
        if _has_same_segment_ranks(input_dim, output_dim):
            equations += zip(
                _list_index_sizes(input_dim), _list_index_sizes(output_dim), strict=True
            )
        input_length = _compute_unclamped_offsets(outer_graph, input_dim)[-1]
        output_length = _compute_unclamped_offsets(graph, output_dim)[-1]
        equations.append((input_length, output_length))
    solutions: dict[Node, tuple[Node, tuple[Index, ...]]] = {}
    for outer_size, inner_size in equations:
        coefficients = to_affine_form(outer_size)
        unknowns = [atom for atom in coefficients if atom and atom not in solutions]
        if len(unknowns) != 1 or unknowns[0].op is not INPUT:
            continue
        divisor = coefficients.pop(unknowns[0])
        negated_known_terms = (
            graph.mul_pair(graph.const(-coefficient), solutions[atom][0] if atom else graph.one)
            for atom, coefficient in coefficients.items()
        )
        dividend = to_affine_form(build_affine_sum(graph, inner_size, *negated_known_terms))
        if all(coefficient % divisor == 0 for coefficient in dividend.values()):
            terms = (
                graph.mul_pair(graph.const(coefficient // divisor), atom or graph.one)
                for atom, coefficient in dividend.items()
            )
            solutions[unknowns[0]] = (build_affine_sum(graph, *terms), ())
    return solutions


def _create_shape_error(outer: FunctionDefinition, inner: FunctionDefinition) -> InputError:
    point = outer.signature.point
    expected, actual = export_shape(point.graph, point.dims), export_shape(point.graph, inner.dims)
    is_static = all(isinstance(length, int) for length in (*expected, *actual))
    remedy = (
        "list one variable for each output" if is_static else "specialize the symbolic sizes first"
    )
    return InputError(
        f"the outer function's variables have shape {expected}, "
        f"but the inner function's output has shape {actual}; {remedy}"
    )


class _LayoutConverter:
    """Converts the tensor `source` to the block `layout`, which has the same squeezed shape."""

    def __init__(self, graph: Graph, source: Tensor, layout: Sequence[Dimension]) -> None:
        self.graph, self.source, self.layout = graph, source, layout
        self.target_axes = [k for k, dim in enumerate(layout) if not has_length_one(dim)]
        self.source_axes = [k for k, dim in enumerate(source.dims) if not has_length_one(dim)]
        dim_pairs = [
            (layout[target_axis], source.dims[source_axis])
            for target_axis, source_axis in zip(self.target_axes, self.source_axes, strict=True)
        ]
        self.is_aligned = all(
            _has_same_segment_ranks(target_dim, source_dim)
            and _list_index_sizes(target_dim) == _list_index_sizes(source_dim)
            for target_dim, source_dim in dim_pairs
        )
        if not self.is_aligned:
            self.target_offsets = {
                k: _compute_unclamped_offsets(graph, layout[k]) for k in self.target_axes
            }
            self.flat_indices = [
                graph.make_fresh_index(self.target_offsets[k][-1]) for k in self.target_axes
            ]
            self.concatenated = self._concatenate_blocks()

    def _squeeze_block(self, key: BlockKey) -> Node:
        """Return block `key` of `source`, without its axes of length 1."""
        unit_indices = [
            index for dim in self.source.dims if has_length_one(dim) for index in dim[0]
        ]
        block = self.source.blocks.get(key, self.graph.zero)
        return build_take(self.graph, block, dict.fromkeys(unit_indices, self.graph.zero))

    def _build_flat_index(self, offset: Node, segment: Sequence[Index]) -> Node:
        """Return `offset` plus the C-order position in `segment`."""
        sizes = (index.size for index in segment)
        return build_affine_sum(self.graph, offset, build_flat_position(self.graph, segment, sizes))

    def _concatenate_blocks(self) -> Node:
        """Return all the blocks of `source` as one array over `flat_indices`."""
        graph, dims = self.graph, self.source.dims
        source_offsets = {k: _compute_unclamped_offsets(graph, dims[k]) for k in self.source_axes}
        terms = []
        for key in self.source.blocks:
            positions = [
                self._build_flat_index(source_offsets[k][key[k]], dims[k][key[k]])
                for k in self.source_axes
            ]
            block_indices = [index for k in self.source_axes for index in dims[k][key[k]]]
            index_map = dict(zip(self.flat_indices, positions, strict=True))
            terms.append(build_scatter(graph, self._squeeze_block(key), block_indices, index_map))
        return graph.add(terms)

    def build_block(self, key: BlockKey) -> Node:
        """Return block `key` of the result, over the indices of `layout`."""
        index_map: dict[Index, Node] = {}
        if not self.is_aligned:
            positions = [
                self._build_flat_index(self.target_offsets[k][key[k]], self.layout[k][key[k]])
                for k in self.target_axes
            ]
            index_map.update(zip(self.flat_indices, positions, strict=True))
            return build_take(self.graph, self.concatenated, index_map)
        source_key = [0] * len(self.source.dims)
        for target_axis, source_axis in zip(self.target_axes, self.source_axes, strict=True):
            segment_number = key[target_axis]
            source_key[source_axis] = segment_number
            source_segment = self.source.dims[source_axis][segment_number]
            target_segment = self.layout[target_axis][segment_number]
            index_map.update(zip(source_segment, target_segment, strict=True))
        return build_take(self.graph, self._squeeze_block(tuple(source_key)), index_map)
