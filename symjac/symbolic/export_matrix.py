"""Conversion from index notation to matrix notation.

A term is a tensor network: factors with two indices are edges, factors with one index are weights,
and summing over an index contracts the factors that share it into a matrix product.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy as sp
from sympy.matrices import expressions as mx
from sympy.matrices.expressions.applyfunc import ElementwiseApplyFunction
from sympy.matrices.expressions.matexpr import MatrixElement

from symjac.frontend.array_comprehension import Entrywise
from symjac.frontend.convert_scalar import iter_subexpressions
from symjac.ir.trampoline import Trampoline, map_recursive, run_trampoline
from symjac.symbolic.expression_builder import ONE, ZERO, is_leaf
from symjac.symbolic.matrix_product import MatrixBuilder, MatrixProduct
from symjac.symbolic.summation import BINDERS, SummationBuilder

# The conversion is recursive, and a formula beyond these limits is unreadable in any notation.
_MAX_TREE_HEIGHT = 120
_MAX_TREE_SIZE = 100_000
_ENTRY_PLACEHOLDER = sp.Dummy("d")


class _NoMatrixForm(Exception):
    """The expression can only be written in index notation."""


class _Operand(NamedTuple):
    """A column with one index, or a matrix with two. A repeated index reads the diagonal."""

    matrix: MatrixProduct
    indices: tuple[Any, ...]


class MatrixExporter:
    """A memoizing converter for the expressions that `builder` creates."""

    def __init__(self, builder: SummationBuilder) -> None:
        self.builder, self.matrices = builder, MatrixBuilder(builder)
        self._scalar_cache: dict[Any, Any] = {}
        self._product_cache: dict[Any, MatrixProduct] = {}
        self._argument_cache: dict[Any, Any] = {}

    def convert_matrix(self, expr: Any, row: Any, column: Any) -> Any:
        """Return the matrix whose entry at (`row`, `column`) is `expr`, or None if there is none.

        The index along an axis of length 1 is None.
        """
        size, height = self.builder.measure_tree(expr)
        if size > _MAX_TREE_SIZE or height > _MAX_TREE_HEIGHT:
            return None
        try:
            if row is None and column is not None:
                vector = self._convert_sum(expr, column, None)
                return self.matrices.to_expr(self.matrices.build_transpose(vector))
            product = self._convert_sum(expr, row, column)
        except _NoMatrixForm:
            return None
        return product.scale if row is None else self.matrices.to_expr(product)

    def convert_scalar(self, expr: Any) -> Any:
        """Return the scalar `expr`, with matrix notation for each subexpression that has one."""
        return run_trampoline(self._convert_subexpression, expr, self._scalar_cache)

    def _convert_subexpression(self, expr: Any) -> Trampoline:
        if is_leaf(expr):
            return expr
        if isinstance(expr, sp.Sum | Entrywise) and not self.builder.get_free_indices(expr):
            if isinstance(expr, Entrywise):
                row, column = (*expr.bound_symbols, None)[:2]
                converted = self.convert_matrix(expr.term, row, column)
            else:
                converted = self.convert_matrix(expr, None, None)
            if converted is not None:
                return converted
        args = yield from map_recursive(expr.args)
        return self.builder.rebuild_if_changed(expr, args)

    def _get_length(self, index: Any) -> Any:
        return ONE if index is None else self.builder.lengths[index]

    def _convert_sum(self, expr: Any, row: Any, column: Any) -> MatrixProduct:
        """Return the matrix with the entries `expr`, which is one term or a sum of terms."""
        key = (expr, row, column)
        if key not in self._product_cache:
            if isinstance(expr, sp.Sum) and expr.function.is_Add:
                builder, limit = self.builder, expr.limits[0]
                expr = builder.add(
                    builder.build_unevaluated(sp.Sum, term, limit) for term in expr.function.args
                )
            if expr.is_Add and row is not None:
                terms = [self._convert_sum(term, row, column) for term in expr.args]
                self._product_cache[key] = self.matrices.add(terms)
            else:
                self._product_cache[key] = self._contract_network(expr, row, column)
        return self._product_cache[key]

    def _contract_network(self, term: Any, row: Any, column: Any) -> MatrixProduct:
        builder = self.builder
        scalars, summed_indices = [], []
        factors_by_argument: dict[Any, list[Any]] = {}
        pending = [term]
        for factor in pending:
            free = builder.get_free_indices(factor)
            if factor.is_Mul:
                pending += factor.args
            elif isinstance(factor, sp.Sum) and (free or factor is term):
                body, (index, first, last) = factor.args
                summed_indices.append(builder.create_index(last - first + 1))
                if builder.get_free_indices(first) or builder.get_free_indices(last):
                    raise _NoMatrixForm
                pending.append(
                    builder.substitute_indices(body, {index: summed_indices[-1] + first})
                )
            elif not free:
                scalars.append(self.convert_scalar(factor))
            elif _is_diagonal(factor):
                value, test = factor.args[0]
                pending += [value, sp.KroneckerDelta(*test.args)]
            else:  # Elementwise functions of the same matrix are fused.
                is_delta = isinstance(factor, sp.KroneckerDelta)
                argument = factor if is_delta else self._find_elementwise_argument(factor)
                key = factor if self._is_algebraic_in(factor, argument) else argument
                factors_by_argument.setdefault(key, []).append(factor)
        operands = [self._convert_factor(builder.mul(x)) for x in factors_by_argument.values()]
        while summed_indices:
            index = min(summed_indices, key=lambda x: self._get_contraction_cost(x, operands))
            summed_indices.remove(index)
            incident = [operand for operand in operands if index in operand.indices]
            operands = [operand for operand in operands if index not in operand.indices]
            contracted = self._contract_index(index, incident)
            if contracted.indices:
                operands.append(contracted)
            else:
                scalars.append(contracted.matrix.scale)
        if row is None:
            product = MatrixProduct(ONE, ())
        else:
            product = self._assemble_matrix(operands, row, column)
        return product._replace(scale=builder.mul([product.scale, *scalars]))

    def _get_contraction_cost(self, index: Any, operands: Sequence[_Operand]) -> tuple[int, int]:
        """Return the neighbor count and the edge count of `index`."""
        edges = [x.indices for x in operands if index in x.indices and len(set(x.indices)) == 2]
        return len({frozenset(edge) for edge in edges}), len(edges)

    def _orient_edge(self, edge: _Operand, row: Any) -> MatrixProduct:
        """Return the matrix of `edge`, transposed if necessary so that `row` is its row index."""
        return edge.matrix if edge.indices[0] is row else self.matrices.build_transpose(edge.matrix)

    def _get_weights(self, index: Any, operands: Sequence[_Operand]) -> list[MatrixProduct]:
        """Return the `operands` that depend only on `index`, as columns."""
        return [
            x.matrix if len(x.indices) == 1 else self.matrices.extract_diagonal(x.matrix)
            for x in operands
            if set(x.indices) == {index}
        ]

    def _build_scaling(self, weights: Sequence[MatrixProduct]) -> list[MatrixProduct]:
        """Return the factors that scale an axis by `weights`: one diagonal matrix, or none."""
        if not weights:
            return []
        return [self.matrices.build_diagonal_matrix(self.matrices.build_hadamard(weights))]

    def _contract_index(self, index: Any, operands: Sequence[_Operand]) -> _Operand:
        """Return the sum over `index` of the product of `operands`, which all depend on it."""
        matrices = self.matrices
        ones = matrices.build_ones(self._get_length(index), ONE)
        if len(operands) == 1 and operands[0].indices == (index, index):
            return _Operand(MatrixProduct(matrices.build_trace(operands[0].matrix), ()), ())
        weights = self._get_weights(index, operands)
        edges: dict[Any, list[MatrixProduct]] = {}
        for operand in operands:
            for neighbor in set(operand.indices) - {index}:
                edges.setdefault(neighbor, []).append(self._orient_edge(operand, index))
        if not edges:
            left, *right_factors = weights or [ones]
            if not right_factors:
                base = matrices.match_hadamard_square(left)
                left, right_factors = (ones, [left]) if base is None else (base, [base])
            inner_product = matrices.build_product(
                matrices.build_transpose(left), matrices.build_hadamard(right_factors)
            )
            return _Operand(MatrixProduct(matrices.extract_scalar(inner_product), ()), ())
        if len(edges) > 2:
            raise _NoMatrixForm
        (row, left_factors), *other_edges = edges.items()
        # Σ A[k, i] B[k, i] is the diagonal of a product, and may become a trace.
        if not other_edges and not weights:
            if len(left_factors) > 1:
                left_factors, other_edges = left_factors[:1], [(row, left_factors[1:])]
            elif base := matrices.match_hadamard_square(left_factors[0]):
                left_factors, other_edges = [base], [(row, [base])]
        left = matrices.build_transpose(matrices.build_hadamard(left_factors))
        if not other_edges:
            right = matrices.build_hadamard(weights or [ones])
            return _Operand(matrices.build_product(left, right), (row,))
        ((column, right_factors),) = other_edges
        scaling = self._build_scaling(weights)
        right = matrices.build_hadamard(right_factors)
        return _Operand(matrices.build_product(left, *scaling, right), (row, column))

    def _assemble_matrix(
        self, operands: Sequence[_Operand], row: Any, column: Any
    ) -> MatrixProduct:
        """Return the elementwise product of `operands`, which depend only on `row` and `column`."""
        matrices = self.matrices
        row_weights = self._get_weights(row, operands)
        column_weights = self._get_weights(column, operands)
        edges = [self._orient_edge(x, row) for x in operands if len(set(x.indices)) == 2]
        if edges:
            row_scaling = self._build_scaling(row_weights)
            column_scaling = self._build_scaling(column_weights)
            middle = matrices.build_hadamard(edges)
            return matrices.build_product(*row_scaling, middle, *column_scaling)
        row_count, column_count = self._get_length(row), self._get_length(column)
        if not operands:
            return matrices.build_ones(row_count, column_count)
        left = matrices.build_hadamard(row_weights or [matrices.build_ones(row_count, ONE)])
        if column is None:
            return left
        right = matrices.build_hadamard(column_weights or [matrices.build_ones(column_count, ONE)])
        return matrices.build_product(left, matrices.build_transpose(right))

    def _convert_factor(self, factor: Any) -> _Operand:
        builder, matrices = self.builder, self.matrices
        free = sorted(
            builder.get_free_indices(factor), key=lambda x: (str(builder.lengths[x]), x.name)
        )
        if len(free) > 2:
            raise _NoMatrixForm
        if isinstance(factor, MatrixElement):
            return self._convert_element(factor)
        axes = (*free, None)[:2]
        if isinstance(factor, sp.KroneckerDelta) and set(factor.args) == set(free):
            if self._get_length(free[0]) != self._get_length(free[1]):
                raise _NoMatrixForm
            return _Operand(matrices.from_expr(sp.Identity(self._get_length(free[0]))), tuple(free))
        argument = self._find_elementwise_argument(factor)
        if factor.is_Add and self._is_algebraic_in(factor, argument):
            axes = self._choose_axis_order(factor, axes)
            return _Operand(self._convert_sum(factor, *axes), tuple(filter(None, axes)))
        if argument is factor:
            raise _NoMatrixForm
        axes = self._choose_axis_order(argument, axes)
        matrix = matrices.to_expr(self._convert_sum(argument, *axes))
        if factor.is_Pow and factor.base is argument:
            result = builder.build_unevaluated(
                sp.HadamardPower, matrix, self.convert_scalar(factor.exp)
            )
        else:
            body = self._replace_argument(factor, argument)
            function = builder.build_unevaluated(sp.Lambda, sp.Tuple(_ENTRY_PLACEHOLDER), body)
            result = builder.build_unevaluated(ElementwiseApplyFunction, function, matrix)
        return _Operand(matrices.from_expr(result), tuple(filter(None, axes)))

    def _choose_axis_order(self, expr: Any, axes: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return the order of the two `axes` that transposes the fewest matrices in `expr`."""
        reads = [x for x in iter_subexpressions([expr]) if isinstance(x, MatrixElement)]
        direct_count = sum(x.i is axes[0] or x.j is axes[1] for x in reads)
        transposed_count = sum(x.i is axes[1] or x.j is axes[0] for x in reads)
        return axes[::-1] if axes[1] is not None and direct_count < transposed_count else axes

    def _convert_element(self, entry: Any) -> _Operand:
        """Return the matrix, or the slice of it, that the `MatrixElement` `entry` reads."""
        builder = self.builder
        if builder.get_free_indices(entry.parent):
            raise _NoMatrixForm
        parent, indices, slices = self.convert_scalar(entry.parent), [], []
        for subscript in entry.args[1:]:
            index, *other_indices = builder.get_free_indices(subscript) or [None]
            stride = ONE if index is None else subscript.coeff(index)
            start = subscript if index is None else subscript - stride * index
            if other_indices or builder.get_free_indices(start):
                raise _NoMatrixForm
            if not (stride.is_Integer and stride > 0):
                raise _NoMatrixForm
            indices.append(index)
            slices.append(sp.Tuple(start, start + stride * self._get_length(index), stride))
        if [tuple(x) for x in slices] != [(ZERO, n, ONE) for n in parent.shape]:
            if any(x[2] != 1 for x in slices):
                raise _NoMatrixForm
            parent = builder.build_unevaluated(mx.MatrixSlice, parent, *slices)
        matrix = self.matrices.from_expr(parent)
        if indices[0] is None:
            matrix = self.matrices.build_transpose(matrix)
        return _Operand(matrix, tuple(filter(None, indices)))

    def _find_elementwise_argument(self, expr: Any) -> Any:
        """Return the innermost subexpression that contains every use of the indices of `expr`."""
        if expr not in self._argument_cache:
            argument = expr
            if not isinstance(expr, (MatrixElement, sp.Indexed, *BINDERS)):
                candidates = {
                    self._find_elementwise_argument(arg)
                    for arg in expr.args
                    if self.builder.get_free_indices(arg)
                }
                argument = candidates.pop() if len(candidates) == 1 else expr
            self._argument_cache[expr] = argument
        argument = self._argument_cache[expr]
        if not isinstance(argument, sp.Expr) or argument.is_Symbol:
            raise _NoMatrixForm
        return argument

    def _is_algebraic_in(self, expr: Any, argument: Any) -> bool:
        """Return True if `argument` occurs in `expr` under sums and products only."""
        if expr is argument:
            return True
        is_sum_or_product = expr.is_Add or expr.is_Mul
        return is_sum_or_product and any(self._is_algebraic_in(x, argument) for x in expr.args)

    def _replace_argument(self, expr: Any, argument: Any) -> Any:
        """Return `expr` with `_ENTRY_PLACEHOLDER` substituted for `argument`."""
        if expr is argument:
            return _ENTRY_PLACEHOLDER
        if not self.builder.get_free_indices(expr):
            return self.convert_scalar(expr)
        args = [self._replace_argument(arg, argument) for arg in expr.args]
        return self.builder.rebuild_expr(expr, args)


def _is_diagonal(expr: Any) -> bool:
    """Return True if `expr` is a `Piecewise` that is zero unless two indices are equal."""
    if not isinstance(expr, sp.Piecewise) or expr.args[1:] != ((ZERO, sp.true),):
        return False
    test = expr.args[0].cond
    return isinstance(test, sp.Eq) and all(isinstance(side, sp.Dummy) for side in test.args)
