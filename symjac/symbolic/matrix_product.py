"""Matrix algebra for display: products, sums and transposes in conventional order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy as sp
from sympy.matrices import expressions as mx
from sympy.matrices.expressions.matexpr import MatrixElement

from symjac.symbolic.expression_builder import ONE, ZERO, SympyBuilder


class MatrixProduct(NamedTuple):
    """The scalar `scale` times the product of the matrices `factors`."""

    scale: Any
    factors: tuple[Any, ...]


class MatrixBuilder:
    """A builder of unevaluated matrix expressions, which SymPy's constructors would expand."""

    def __init__(self, builder: SympyBuilder) -> None:
        self.builder = builder

    def from_expr(self, matrix: Any) -> MatrixProduct:
        operands = matrix.args if isinstance(matrix, sp.MatMul) else [matrix]
        scale = self.builder.mul(operand for operand in operands if not operand.is_Matrix)
        return MatrixProduct(scale, tuple(operand for operand in operands if operand.is_Matrix))

    def to_expr(self, product: MatrixProduct) -> Any:
        operands = product.factors if product.scale is ONE else (product.scale, *product.factors)
        if product.scale is ZERO:
            return sp.ZeroMatrix(operands[1].rows, operands[-1].cols)
        return (
            operands[0]
            if len(operands) == 1
            else self.builder.build_unevaluated(sp.MatMul, *operands)
        )

    def _to_unscaled_expr(self, product: MatrixProduct) -> Any:
        return self.to_expr(MatrixProduct(ONE, product.factors))

    def build_ones(self, row_count: Any, column_count: Any) -> MatrixProduct:
        return MatrixProduct(ONE, (sp.OneMatrix(row_count, column_count),))

    def build_product(self, *operands: MatrixProduct) -> MatrixProduct:
        factors = [factor for operand in operands for factor in operand.factors]
        nontrivial = [factor for factor in factors if not isinstance(factor, sp.Identity)]
        scale = self.builder.mul(operand.scale for operand in operands)
        return MatrixProduct(scale, tuple(nontrivial or factors[:1]))

    def build_transpose(self, product: MatrixProduct) -> MatrixProduct:
        factors = tuple(map(self._transpose_factor, product.factors[::-1]))
        return MatrixProduct(product.scale, factors)

    def _transpose_factor(self, matrix: Any) -> Any:
        if isinstance(matrix, sp.Transpose):
            return matrix.arg
        if isinstance(matrix, sp.Identity | mx.DiagMatrix):
            return matrix
        if isinstance(matrix, sp.OneMatrix):
            return sp.OneMatrix(*matrix.shape[::-1])
        if isinstance(matrix, sp.MatAdd):
            terms = {self.to_expr(self.build_transpose(self.from_expr(x))) for x in matrix.args}
            if terms == set(matrix.args):
                return matrix
        return self.builder.build_unevaluated(sp.Transpose, matrix)

    def add(self, terms: Sequence[MatrixProduct]) -> MatrixProduct:
        """Return the sum of `terms`, with like terms collected and common factors extracted."""
        scales: dict[tuple[Any, ...], Any] = {}
        for scale, factors in terms:
            if factors in scales:
                scale = self.builder.add([scales[factors], scale])
            scales[factors] = scale
        nonzero = [
            MatrixProduct(scale, factors) for factors, scale in scales.items() if scale is not ZERO
        ]
        if len(nonzero) < 2:
            return nonzero[0] if nonzero else MatrixProduct(ZERO, terms[0].factors)
        for k, first in enumerate(nonzero):
            for second in nonzero[k + 1 :]:
                if factored := self._extract_common_factors(first, second):
                    others = [x for x in nonzero if x is not first and x is not second]
                    return self.add([factored, *others])
        nonzero.sort(
            key=lambda term: (
                term.scale.as_coeff_Mul()[0].is_negative,
                -len(term.factors),
                _count_transposes(term),
            )
        )
        return MatrixProduct(
            ONE, (self.builder.build_unevaluated(sp.MatAdd, *map(self.to_expr, nonzero)),)
        )

    def _extract_common_factors(
        self, first: MatrixProduct, second: MatrixProduct
    ) -> MatrixProduct | None:
        """Return A B C + A D C as A (B + D) C, or None without a common prefix or suffix."""
        a, b = first.factors, second.factors
        max_prefix = min(len(a), len(b)) - 1
        prefix = next((k for k in range(max_prefix) if a[k] != b[k]), max_prefix)
        max_suffix = max_prefix - prefix
        suffix = next((k for k in range(max_suffix) if a[-1 - k] != b[-1 - k]), max_suffix)
        if prefix + suffix == 0:
            return None
        common = first.scale if first.scale == second.scale else ONE
        middle_terms = []
        for scale, factors in (first, second):
            middle_factors = factors[prefix : len(factors) - suffix]
            middle_terms.append(MatrixProduct(ONE if scale == common else scale, middle_factors))
        middle = self.add(middle_terms)
        left, right = MatrixProduct(common, a[:prefix]), MatrixProduct(ONE, a[len(a) - suffix :])
        return self.build_product(left, middle, right)

    def build_hadamard(self, operands: Sequence[MatrixProduct]) -> MatrixProduct:
        if len(operands) == 1:
            return operands[0]
        scale = self.builder.mul(operand.scale for operand in operands)
        matrices = [self._to_unscaled_expr(operand) for operand in operands]
        if all(isinstance(matrix, sp.Transpose) for matrix in matrices):
            transposes = [self.build_transpose(operand) for operand in operands]
            return self.build_transpose(self.build_hadamard(transposes))
        return MatrixProduct(
            scale, (self.builder.build_unevaluated(sp.HadamardProduct, *matrices),)
        )

    def match_hadamard_square(self, product: MatrixProduct) -> MatrixProduct | None:
        """Return A if `product` is the elementwise square of A, and None otherwise."""
        matrix = self.to_expr(product)
        if isinstance(matrix, sp.Transpose):
            base = self.match_hadamard_square(self.from_expr(matrix.arg))
            return None if base is None else self.build_transpose(base)
        is_square = isinstance(matrix, sp.HadamardPower) and matrix.exp == 2
        return self.from_expr(matrix.base) if is_square else None

    def build_diagonal_matrix(self, column: MatrixProduct) -> MatrixProduct:
        return MatrixProduct(column.scale, (mx.DiagMatrix(self._to_unscaled_expr(column)),))

    def extract_diagonal(self, product: MatrixProduct) -> MatrixProduct:
        diagonal = self.builder.build_unevaluated(mx.DiagonalOf, self._to_unscaled_expr(product))
        return MatrixProduct(product.scale, (diagonal,))

    def build_trace(self, product: MatrixProduct) -> Any:
        product = min(product, self.build_transpose(product), key=_count_transposes)
        trace = self.builder.build_unevaluated(sp.Trace, self._to_unscaled_expr(product))
        return self.builder.mul([product.scale, trace])

    def extract_scalar(self, product: MatrixProduct) -> Any:
        """Return the entry of the 1-by-1 `product`."""
        product = min(product, self.build_transpose(product), key=_count_transposes)
        entry = self.builder.build_unevaluated(
            MatrixElement, self._to_unscaled_expr(product), ZERO, ZERO
        )
        return self.builder.mul([product.scale, entry])


def _count_transposes(product: MatrixProduct) -> int:
    return sum(isinstance(factor, sp.Transpose) for factor in product.factors)
