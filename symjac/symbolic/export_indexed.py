"""Export IR nodes with free indices to SymPy expressions in index notation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy as sp
from sympy.matrices.expressions.matexpr import MatrixElement

from symjac.errors import UnsupportedError
from symjac.frontend.array_comprehension import Entrywise
from symjac.ir import ops
from symjac.ir.builder import Graph
from symjac.ir.node import Index, Node, get_core_axes, sort_indices
from symjac.ir.op import Kind
from symjac.ir.products import EXCLUSIVE_PRODUCT, PRODUCT
from symjac.symbolic.empty_ranges import get_size_facts
from symjac.symbolic.export_scalar import OpOverrides, ScalarExporter, get_input_symbol
from symjac.symbolic.expression_builder import ONE, ZERO
from symjac.symbolic.fourier_motzkin import Condition, get_coefficients
from symjac.symbolic.piecewise import PiecewiseSimplifier
from symjac.symbolic.summation import IversonBracket, IversonNonzero, SummationBuilder, is_entry


class IndexedExporter(ScalarExporter):
    """An exporter of any node, with the dummy indices and Iverson brackets of `SummationBuilder`.

    The name of a node with free indices is an array, indexed by `ordered(node.free)`.
    """

    builder: SummationBuilder

    def __init__(
        self,
        g: Graph,
        names: Mapping[Node, Any] | None = None,
        overrides: OpOverrides | None = None,
    ) -> None:
        super().__init__(names, overrides)
        self.g, self.builder = g, SummationBuilder()
        self.piecewise_simplifier = PiecewiseSimplifier(self.builder, get_size_facts(g))
        self._indices: dict[Index, Any] = {}
        self.piecewise_simplifier.array_lengths.update(map(get_input_symbol, g.length_inputs))
        self.piecewise_simplifier.integer_symbols.update(self.piecewise_simplifier.array_lengths)
        for index in g.index_labels:
            self.export_index(index)

    def export_index(self, index: Index) -> Any:
        """Return the SymPy dummy for `index`, creating it on first use."""
        if index not in self._indices:
            label = self.g.index_labels.get(index)
            if label:
                length, start = ScalarExporter().export_nodes([index.size, label[1]])
                exported_label = (label[0], start)
            else:
                (length,) = ScalarExporter().export_nodes([index.size])
                exported_label = None
            self.piecewise_simplifier.integer_symbols.update(
                x for x in get_coefficients(length) if x.is_Symbol
            )
            self._indices[index] = self.builder.create_index(length, exported_label)
        return self._indices[index]

    def export_definition(self, node: Node) -> Any:
        expr = super().export_definition(node)
        self.builder.record_definition(self.names[node], expr)
        return expr

    def _export_name(self, node: Node) -> Any:
        return self._build_entry(self.names[node], sort_indices(node.free))

    def _build_entry(self, array: Any, axes: Sequence[Index]) -> Any:
        position = [self.export_index(axis) for axis in axes]
        if isinstance(array, sp.MatrixSymbol):
            return self.builder.build_unevaluated(
                MatrixElement, array, *(*position, ZERO, ZERO)[:2]
            )
        return array[tuple(position)] if position else array

    def _export_node(self, node: Node, args: list[Any]) -> Any:
        builder, op = self.builder, node.op
        if isinstance(node, Index):
            return self.export_index(node)
        if op is ops.INPUT and node.free:
            return self._build_entry(node.symbol, node.axes)
        if op is ops.WHERE and args[2] is ZERO:
            guards, remainder = self._split_guards(args[0])
            value = (
                args[1]
                if remainder is sp.true
                else builder.build_piecewise([(args[1], remainder), (ZERO, sp.true)])
            )
            return builder.mul([value, *guards])
        if op is ops.MOD and all(map(self.piecewise_simplifier.is_integer, args)):
            return builder.build_modulo(*map(builder.distribute_coefficient, args))
        if op.kind in (Kind.LEAF, Kind.ELEMENTWISE):
            return super()._export_node(node, args)
        if op.kind is Kind.ARRAY_PRIMITIVE and op.closed_form is not None:
            return self._export_primitive(node, op.closed_form, args)
        body, *positions = map(builder.distribute_coefficient, args)
        if op is ops.SCATTER:
            summed_indices, keys = (
                [self.export_index(x) for x in part] for part in (node.summed_axes, node.axes)
            )
            self._record_index_ranges(keys, positions)
            clones = {index: builder.clone_index(index) for index in summed_indices}
            differences = (
                builder.substitute_indices(position, clones) - key
                for key, position in zip(keys, positions, strict=True)
            )
            guards = [
                builder.build_guard(Condition.from_expr(difference, "=="))
                for difference in differences
            ]
            return builder.build_sum(
                builder.mul([builder.substitute_indices(body, clones), *guards]), [*clones.values()]
            )
        indices = [self.export_index(index) for index in node.axes]
        if op is ops.TAKE:
            self._record_index_ranges(indices, positions)
            return builder.substitute_indices(args[0], dict(zip(indices, positions, strict=True)))
        if op is ops.SUM:
            return builder.build_sum(args[0], indices)
        if op is PRODUCT:
            return self._build_product(body, indices[0], [])
        if op is EXCLUSIVE_PRODUCT:
            other = builder.clone_index(indices[0])
            is_distinct = builder.build_guard(Condition.from_expr(other - indices[0], "!="))
            return self._build_product(
                builder.substitute_indices(body, {indices[0]: other}), other, [is_distinct]
            )
        raise UnsupportedError(f"the operation {op.name} has no closed form")

    def _split_guards(self, predicate: Any) -> tuple[list[Any], Any]:
        """Split `predicate` into Iverson brackets on integers and the remaining condition."""
        conjuncts = {
            part: self.piecewise_simplifier.parse_condition(part)
            for part in sp.And.make_args(predicate)
        }
        guards = [
            self.builder.build_guard(condition) for condition in conjuncts.values() if condition
        ]
        return guards, self.builder.build_connective(
            sp.And, (x for x in conjuncts if not conjuncts[x])
        )

    def _record_index_ranges(self, keys: Sequence[Any], positions: Sequence[Any]) -> None:
        """Record that `positions` are integers within the ranges of the indices `keys`."""
        for key, position in zip(keys, positions, strict=True):
            self.piecewise_simplifier.integer_symbols.update(
                x for x, k in get_coefficients(position).items() if x.is_Symbol and abs(k) == 1
            )
            shift, entry = position.as_coeff_Add()
            if is_entry(entry):
                last = self.builder.lengths[key] - 1
                self.piecewise_simplifier.entry_ranges.setdefault(
                    entry.args[0], (-shift, last - shift)
                )

    def _build_product(self, body: Any, index: Any, guards: list[Any]) -> Any:
        """Return the product of `body` over `index`, omitting factors where a guard is false."""
        builder = self.builder
        if isinstance(body, sp.Piecewise) and len(body.args) == 2 and body.args[1].cond is sp.true:
            (first, predicate), (second, _) = body.args
            if first is ONE:
                predicate, value = builder.build_negation(predicate), second
            else:
                value = first
            body_guards, remainder = self._split_guards(predicate)
            if (
                ONE in (first, second)
                and remainder is sp.true
                and all(isinstance(x, IversonBracket) for x in body_guards)
            ):
                body, guards = value, guards + body_guards
        exclusions = [
            x
            for x in guards
            if isinstance(x, IversonNonzero) and index in get_coefficients(x.args[0])
        ]
        if not exclusions:
            return builder.build_product(body, index, guards)
        difference = exclusions[0].args[0]
        other_guards = [guard for guard in guards if guard is not exclusions[0]]
        half_ranges = (
            builder.build_guard(Condition.from_expr(side - 1)) for side in (difference, -difference)
        )
        return builder.mul(
            self._build_product(body, index, [*other_guards, side]) for side in half_ranges
        )

    def _export_primitive(
        self, node: Node, closed_form: Callable[..., Any], args: list[Any]
    ) -> Any:
        """Return the entry of an array primitive's result, from `closed_form` of whole matrices."""
        builder = self.builder
        operand_axes, result_axes = get_core_axes(node)
        matrices = []
        for entry, axes in zip(
            map(builder.distribute_coefficient, args), operand_axes, strict=True
        ):
            clones = {index: builder.clone_index(index) for index in map(self.export_index, axes)}
            limits = map(builder.get_full_range, clones.values())
            matrix = (
                builder.build_unevaluated(
                    Entrywise, builder.substitute_indices(entry, clones), *limits
                )
                if axes
                else entry
            )
            matrices.append(matrix)
        result = closed_form(builder.build_unevaluated, *matrices)
        if isinstance(result, tuple):
            result = result[node.result_index]
        if not result_axes:
            return result
        row, column = (*map(self.export_index, result_axes), ZERO)[:2]
        # Scalar factors and transposes go outside the entry, where they can simplify.
        *scalars, matrix = result.args if isinstance(result, sp.MatMul) else [result]
        if any(factor.is_Matrix for factor in scalars):
            scalars, matrix = [], result
        if isinstance(matrix, sp.Transpose):
            matrix, row, column = matrix.arg, column, row
        return builder.mul(
            [*scalars, builder.build_unevaluated(MatrixElement, matrix, row, column)]
        )
