"""Conversion of matrix expressions to nodes with a row and a column index.

All matrices of one shape get the same indices, so matrix sums need no index renaming and a matrix
that is used twice is computed once.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import sympy as sp
from sympy.matrices import expressions as mx
from sympy.matrices.expressions.applyfunc import ElementwiseApplyFunction
from sympy.matrices.expressions.matexpr import MatrixElement

from symjac.errors import InputError, OutOfRangeError, UnsupportedError
from symjac.frontend.array_comprehension import ArrayComprehension, Entrywise, Flattened
from symjac.frontend.convert_indexed import (
    bind_range,
    bind_symbol,
    convert_size,
    narrow_scope,
    read_array,
)
from symjac.frontend.convert_scalar import Converter, Scope, converts, get_no_operands
from symjac.ir.affine import build_affine_sum, get_integer_value
from symjac.ir.gather_scatter import build_scatter, build_take, stack_entries
from symjac.ir.linear_algebra import DET, INVERSE
from symjac.ir.node import Index, Node
from symjac.ir.ops import EQUAL, FLOOR_DIVIDE, MOD


class MatrixNode(NamedTuple):
    """A node with its row and column indices. An axis of size 1 has the index None."""

    node: Node
    row: Index | None = None
    column: Index | None = None


class MatrixAlgebra:
    """Builds matrix operations in one scope, with indices distinct from those of the scope."""

    def __init__(self, converter: Converter, scope: Scope) -> None:
        self.converter, self.g, self.scope = converter, converter.g, scope

    def convert_matrix(self, expr: Any) -> MatrixNode:
        return MatrixNode(
            self.converter.convert_expr(expr, self.scope), *self.scope.axes.get(id(expr), ())
        )

    def convert_size(self, size: Any) -> Node:
        return convert_size(self.converter, size, self.scope)

    def get_shape(self, matrix: MatrixNode) -> tuple[Node, Node]:
        rows, columns = (self.g.one if axis is None else axis.size for axis in matrix[1:])
        return rows, columns

    def allocate_axis(self, size: Node, *reserved: Index | None) -> Index | None:
        """Return an index of `size` that is neither in scope nor `reserved`; None for size 1."""
        if size is self.g.one:
            return None
        return self.g.get_shared_index(size, [*self.scope.indices, *filter(None, reserved)])

    def build_matrix(
        self, rows: Node, columns: Node, build_entry: Callable[[Node, Node], Node]
    ) -> MatrixNode:
        """Return the `rows`×`columns` matrix whose entry (i, j) is `build_entry(i, j)`."""
        row = self.allocate_axis(rows)
        column = self.allocate_axis(columns, row)
        return MatrixNode(build_entry(row or self.g.zero, column or self.g.zero), row, column)

    def build_matrix_like(self, expr: Any, build_entry: Callable[[Node, Node], Node]) -> MatrixNode:
        return self.build_matrix(
            self.convert_size(expr.rows), self.convert_size(expr.cols), build_entry
        )

    def get_entry(self, matrix: MatrixNode, row: Node, column: Node) -> Node:
        """Return the node of `matrix[row, column]`."""
        positions = zip(matrix[1:], (row, column), strict=True)
        return build_take(
            self.g,
            matrix.node,
            {axis: build_affine_sum(self.g, index) for axis, index in positions if axis},
        )

    def transpose_matrix(self, matrix: MatrixNode) -> MatrixNode:
        return self.build_matrix(
            *self.get_shape(matrix)[::-1], lambda i, j: self.get_entry(matrix, j, i)
        )

    def multiply_matrices(self, left: MatrixNode, right: MatrixNode) -> MatrixNode:
        rows, columns = self.get_shape(left)[0], self.get_shape(right)[1]
        return self.build_matrix(
            rows, columns, lambda i, j: self.build_product_entry(left, right, i, j)
        )

    def build_product_entry(self, left: MatrixNode, right: MatrixNode, i: Node, j: Node) -> Node:
        """Return the dot product of row `i` of `left` and column `j` of `right`."""
        g, k = self.g, self.allocate_axis(self.get_shape(left)[1], *i.free, *j.free)
        term = g.mul_pair(
            self.get_entry(left, i, k or g.zero), self.get_entry(right, k or g.zero, j)
        )
        return g.sum_over(term, filter(None, [k]))

    def build_diagonal(self, size: Node, build_entry: Callable[[Node], Node]) -> MatrixNode:
        g = self.g
        return self.build_matrix(
            size,
            size,
            lambda i, j: g.select_or_zero(g.apply_comparison(EQUAL, i, j), build_entry(i)),
        )

    def invert_matrix(self, matrix: MatrixNode) -> MatrixNode:
        if matrix.row is None or matrix.column is None:
            return MatrixNode(self.g.reciprocal(matrix.node))
        return matrix._replace(
            node=self.g.apply_over_axes(INVERSE, matrix.node, (matrix.row, matrix.column))
        )


def converts_matrix(
    *classes: type, operands: Callable[[Any], Any] | None = None
) -> Callable[[Callable[[MatrixAlgebra, Any], MatrixNode]], Any]:
    """Return a decorator that registers `convert_expr(algebra, expr)` for `classes`."""

    def register_rule(convert_expr: Callable[[MatrixAlgebra, Any], MatrixNode]) -> Any:
        @converts(*classes, operands=operands, accepts_matrices=True)
        def build_node(converter: Converter, scope: Scope, expr: Any, _: list[Node]) -> Node:
            matrix = convert_expr(MatrixAlgebra(converter, scope), expr)
            if matrix.row or matrix.column:
                scope.axes[id(expr)] = (matrix.row, matrix.column)
            return matrix.node

        return convert_expr

    return register_rule


def _get_first_operand(expr: Any) -> Any:
    return expr.args[:1]


@converts_matrix(sp.MatrixSymbol, operands=get_no_operands)
def _convert_matrix_symbol(algebra: MatrixAlgebra, expr: Any) -> MatrixNode:
    rank = 1 if expr.cols == 1 else 2
    return algebra.build_matrix_like(
        expr, lambda i, j: read_array(algebra.converter, expr, (i, j)[:rank])
    )


@converts_matrix(
    sp.MatrixBase, sp.ImmutableMatrix, sp.ImmutableSparseMatrix, operands=get_no_operands
)
def _convert_explicit_matrix(algebra: MatrixAlgebra, expr: Any) -> MatrixNode:
    def build_entry(i: Node, j: Node) -> Node:
        indexed_axes = [k for k, axis in enumerate((i, j)) if isinstance(axis, Index)]
        entries = {
            tuple(position[k] for k in indexed_axes): algebra.converter.convert_scalar(
                value, algebra.scope
            )
            for position, value in expr.todok().items()
        }
        return stack_entries(
            algebra.g, entries, tuple(axis for axis in (i, j) if isinstance(axis, Index))
        )

    return algebra.build_matrix_like(expr, build_entry)


def convert_comprehension_term(
    converter: Converter, scope: Scope, expr: ArrayComprehension
) -> tuple[Node, list[Index]]:
    """Return the node of `expr.term`, and the index of each of `expr.limits`."""
    scope = narrow_scope(converter, scope, expr, expr.limits)
    indices = []
    for limit in expr.limits:
        scope, index, in_range = bind_range(converter, scope, limit)
        if in_range is not converter.g.true:
            raise UnsupportedError(f"the length of the vector over {limit[0]} varies")
        indices.append(index)
    return converter.convert_scalar(expr.term, scope), indices


@converts_matrix(Entrywise, Flattened, operands=get_no_operands)
def _convert_comprehension(algebra: MatrixAlgebra, expr: Any) -> MatrixNode:
    g = algebra.g
    term, indices = convert_comprehension_term(algebra.converter, algebra.scope, expr)
    row_index_count = int(expr.args[1]) if isinstance(expr, Flattened) else 1
    index_groups = indices[:row_index_count], indices[row_index_count:]

    def build_entry(*flat_indices: Node) -> Node:
        index_map = {}
        for group, flat_index in zip(index_groups, flat_indices, strict=True):
            for index in group[:0:-1]:
                index_map[index] = g.apply_op(MOD, flat_index, index.size)
                flat_index = g.apply_op(FLOOR_DIVIDE, flat_index, index.size)
            index_map.update(dict.fromkeys(group[:1], flat_index))
        # The term's own indices may occur in `index_map`, so substitute simultaneously.
        return build_take(g, term, index_map)

    rows, columns = (
        build_affine_sum(g, g.mul([index.size for index in group])) for group in index_groups
    )
    return algebra.build_matrix(rows, columns, build_entry)


@converts_matrix(sp.FunctionMatrix, operands=get_no_operands)
def _convert_function_matrix(algebra: MatrixAlgebra, expr: Any) -> MatrixNode:
    def build_entry(i: Node, j: Node) -> Node:
        row, column = expr.lamda.variables
        return algebra.converter.convert_scalar(
            expr.lamda.expr,
            bind_symbol(
                algebra.converter, bind_symbol(algebra.converter, algebra.scope, row, i), column, j
            ),
        )

    return algebra.build_matrix_like(expr, build_entry)


@converts_matrix(sp.Identity, operands=get_no_operands)
def _convert_identity(algebra: MatrixAlgebra, expr: Any) -> MatrixNode:
    return algebra.build_diagonal(algebra.convert_size(expr.rows), lambda i: algebra.g.one)


@converts_matrix(sp.ZeroMatrix, sp.OneMatrix, operands=get_no_operands)
def _convert_constant_matrix(algebra: MatrixAlgebra, expr: Any) -> MatrixNode:
    value = algebra.g.one if isinstance(expr, sp.OneMatrix) else algebra.g.zero
    return algebra.build_matrix_like(expr, lambda i, j: value)


@converts_matrix(mx.DiagMatrix, mx.DiagonalMatrix)
def _convert_diagonal_matrix(algebra: MatrixAlgebra, expr: Any) -> MatrixNode:
    source = algebra.convert_matrix(expr.args[0])
    if expr.rows != expr.cols:
        raise UnsupportedError("a DiagonalMatrix must be square")
    return algebra.build_diagonal(
        algebra.convert_size(expr.rows), lambda i: algebra.get_entry(source, i, i)
    )


@converts_matrix(mx.DiagonalOf)
def _convert_diagonal_of(algebra: MatrixAlgebra, expr: Any) -> MatrixNode:
    source = algebra.convert_matrix(expr.arg)
    return algebra.build_matrix(
        algebra.convert_size(expr.rows), algebra.g.one, lambda i, j: algebra.get_entry(source, i, i)
    )


@converts_matrix(sp.MatAdd, sp.HadamardProduct)
def _convert_elementwise(algebra: MatrixAlgebra, expr: Any) -> MatrixNode:
    operands = [algebra.convert_matrix(arg) for arg in expr.args]
    if len({algebra.get_shape(operand) for operand in operands}) > 1:
        shapes = " and ".join(str(getattr(arg, "shape", ())) for arg in expr.args)
        raise InputError(f"matrices of shapes {shapes} cannot be combined entry by entry")
    combine = algebra.g.add if isinstance(expr, sp.MatAdd) else algebra.g.mul
    return operands[0]._replace(node=combine([operand.node for operand in operands]))


@converts_matrix(sp.HadamardPower)
def _convert_hadamard_power(algebra: MatrixAlgebra, expr: Any) -> MatrixNode:
    base, exponent = map(algebra.convert_matrix, expr.args)
    matrix_operand = base if base.row or base.column else exponent
    return matrix_operand._replace(node=algebra.g.power(base.node, exponent.node))


def _split_product(algebra: MatrixAlgebra, expr: Any) -> tuple[list[Node], list[MatrixNode]]:
    """Return the scalar factors and the matrix factors of the MatMul `expr`."""
    scalars = [
        algebra.converter.convert_scalar(arg, algebra.scope)
        for arg in expr.args
        if not arg.is_Matrix
    ]
    return scalars, [algebra.convert_matrix(arg) for arg in expr.args if arg.is_Matrix]


def _multiply_chain(algebra: MatrixAlgebra, chain: list[MatrixNode]) -> MatrixNode:
    # SymPy flattens (A*x).T*(A*x) to four factors; multiplying by the vectors first shares A*x.
    while len(chain) > 1:
        row_vector_pairs = [k for k in range(len(chain) - 1) if chain[k].row is None]
        column_vector_pairs = [k for k in range(len(chain) - 1) if chain[k + 1].column is None]
        candidates = [
            k for k in column_vector_pairs + row_vector_pairs if chain[k].column is not None
        ]
        k = candidates[0] if candidates else 0
        chain[k : k + 2] = [algebra.multiply_matrices(chain[k], chain[k + 1])]
    return chain[0]


@converts_matrix(sp.MatMul)
def _convert_matmul(algebra: MatrixAlgebra, expr: Any) -> MatrixNode:
    scalars, chain = _split_product(algebra, expr)
    product = _multiply_chain(algebra, chain)
    return product._replace(node=algebra.g.mul([*scalars, product.node]))


def _convert_entry(algebra: MatrixAlgebra, expr: Any, i: Node, j: Node) -> Node:
    """Return entry (`i`, `j`) of `expr`, without computing its outermost matrix product."""
    g = algebra.g
    if isinstance(expr, sp.MatAdd):
        return g.add([_convert_entry(algebra, term, i, j) for term in expr.args])
    scalars, chain = _split_product(algebra, expr) if isinstance(expr, sp.MatMul) else ([], [])
    if len(chain) < 2 or not (chain[0].row and chain[-1].column):
        return algebra.get_entry(algebra.convert_matrix(expr), i, j)
    # Split where the two factors are smallest: at a vector, or else where they are square.
    sizes = [algebra.get_shape(factor)[0] for factor in chain]
    split_index = min(
        range(1, len(chain)), key=lambda k: (sizes[k] is not g.one, sizes[k] is not sizes[0])
    )
    left, right = (
        _multiply_chain(algebra, chain[:split_index]),
        _multiply_chain(algebra, chain[split_index:]),
    )
    return g.mul([*scalars, algebra.build_product_entry(left, right, i, j)])


@converts_matrix(mx.DotProduct)
def _convert_dot_product(algebra: MatrixAlgebra, expr: Any) -> MatrixNode:
    left, right = (
        operand if operand.row else algebra.transpose_matrix(operand)
        for operand in map(algebra.convert_matrix, expr.args)
    )
    return algebra.multiply_matrices(algebra.transpose_matrix(left), right)


@converts_matrix(sp.KroneckerProduct)
def _convert_kronecker_product(algebra: MatrixAlgebra, expr: Any) -> MatrixNode:
    g = algebra.g

    def multiply_pair(left: MatrixNode, right: MatrixNode) -> MatrixNode:
        block_shape = algebra.get_shape(right)

        def build_entry(*indices: Node) -> Node:
            block_index, offset = (
                [g.apply_op(op, i, size) for i, size in zip(indices, block_shape, strict=True)]
                for op in (FLOOR_DIVIDE, MOD)
            )
            return g.mul_pair(
                algebra.get_entry(left, *block_index), algebra.get_entry(right, *offset)
            )

        rows, columns = (
            build_affine_sum(g, g.mul_pair(*sizes))
            for sizes in zip(algebra.get_shape(left), block_shape, strict=True)
        )
        return algebra.build_matrix(rows, columns, build_entry)

    return reduce(multiply_pair, map(algebra.convert_matrix, expr.args))


@converts_matrix(sp.Transpose, sp.Adjoint)
def _convert_transpose(algebra: MatrixAlgebra, expr: Any) -> MatrixNode:
    return algebra.transpose_matrix(algebra.convert_matrix(expr.arg))


@converts_matrix(sp.MatPow, operands=_get_first_operand)
def _convert_matrix_power(algebra: MatrixAlgebra, expr: Any) -> MatrixNode:
    base, exponent = (
        algebra.convert_matrix(expr.args[0]),
        algebra.converter.convert_scalar(expr.exp, algebra.scope),
    )
    if base.row is None:
        return MatrixNode(algebra.g.power(base.node, exponent))
    power = get_integer_value(exponent)
    if power is None:
        raise UnsupportedError(
            f"a matrix power needs an integer exponent, not {expr.exp}; "
            "for powers of the entries, use matrix.applyfunc"
        )
    if power == 0:
        return algebra.build_diagonal(base.row.size, lambda i: algebra.g.one)
    if power < 0:
        base = algebra.invert_matrix(base)
    result = base
    for bit in f"{abs(power):b}"[1:]:
        result = algebra.multiply_matrices(result, result)
        if bit == "1":
            result = algebra.multiply_matrices(result, base)
    return result


@converts_matrix(sp.Trace)
def _convert_trace(algebra: MatrixAlgebra, expr: Any) -> MatrixNode:
    matrix = algebra.convert_matrix(expr.arg)
    if matrix.row is None:
        return matrix
    return MatrixNode(
        algebra.g.sum_over(_convert_entry(algebra, expr.arg, matrix.row, matrix.row), (matrix.row,))
    )


@converts_matrix(sp.Determinant)
def _convert_determinant(algebra: MatrixAlgebra, expr: Any) -> MatrixNode:
    matrix = algebra.convert_matrix(expr.arg)
    return MatrixNode(algebra.g.apply_over_axes(DET, matrix.node, tuple(filter(None, matrix[1:]))))


@converts_matrix(ElementwiseApplyFunction, operands=lambda expr: (expr.expr,))
def _convert_applyfunc(algebra: MatrixAlgebra, expr: Any) -> MatrixNode:
    matrix = algebra.convert_matrix(expr.expr)
    scope = bind_symbol(algebra.converter, algebra.scope, expr.function.variables[0], matrix.node)
    return matrix._replace(node=algebra.converter.convert_scalar(expr.function.expr, scope))


@converts_matrix(
    MatrixElement,
    operands=lambda expr: expr.args[1:] if isinstance(expr.parent, sp.MatrixSymbol) else expr.args,
)
def _convert_matrix_element(algebra: MatrixAlgebra, expr: Any) -> MatrixNode:
    parent = expr.parent
    indices = [
        algebra.converter.convert_scalar(position, algebra.scope) for position in expr.args[1:]
    ]
    if parent.cols == 1 and get_integer_value(indices[1]):
        raise OutOfRangeError(f"{parent} has one column, but column {expr.j} is read")
    if isinstance(parent, sp.MatrixSymbol):
        return MatrixNode(
            read_array(algebra.converter, parent, indices[:1] if parent.cols == 1 else indices)
        )
    return MatrixNode(_convert_entry(algebra, parent, *indices))


@converts_matrix(sp.MatrixSlice, operands=_get_first_operand)
def _convert_slice(algebra: MatrixAlgebra, expr: Any) -> MatrixNode:
    g, parent = algebra.g, algebra.convert_matrix(expr.parent)
    for (start, stop, step), size in zip(expr.args[1:], expr.shape, strict=True):
        if step != 1 and (stop - start) % step != 0:
            raise UnsupportedError(
                f"SymPy counts {size} entries in the slice {start}:{stop}:{step}, which is wrong "
                "unless the step divides its length; end the slice on a multiple of the step"
            )

    def build_entry(*indices: Node) -> Node:
        row, column = (
            g.add(
                (
                    algebra.converter.convert_scalar(start, algebra.scope),
                    g.mul_pair(algebra.converter.convert_scalar(step, algebra.scope), i),
                )
            )
            for (start, _, step), i in zip(expr.args[1:], indices, strict=True)
        )
        return algebra.get_entry(parent, row, column)

    return algebra.build_matrix_like(expr, build_entry)


@converts_matrix(sp.BlockMatrix, operands=lambda expr: list(expr.blocks))
def _convert_block_matrix(algebra: MatrixAlgebra, expr: Any) -> MatrixNode:
    g = algebra.g

    def build_entry(*axes: Node) -> Node:
        scattered_blocks = []
        for (block_row, block_column), block in expr.blocks.todok().items():
            matrix = algebra.convert_matrix(block)
            starts = (sum(expr.rowblocksizes[:block_row]), sum(expr.colblocksizes[:block_column]))
            index_map = {
                axis: build_affine_sum(g, block_axis or g.zero, algebra.convert_size(start))
                for axis, block_axis, start in zip(axes, matrix[1:], starts, strict=True)
                if isinstance(axis, Index)
            }
            scattered_blocks.append(
                build_scatter(g, matrix.node, filter(None, matrix[1:]), index_map)
            )
        return g.add(scattered_blocks)

    return algebra.build_matrix_like(expr, build_entry)
