"""The Cholesky factor: its SymPy class, its operation record and its conversion."""

from typing import Any

import numpy as np
import sympy as sp
from sympy.matrices.expressions.matexpr import MatrixElement

from symjac.errors import InputError, InputTypeError, UnsupportedError
from symjac.frontend.convert_matrix import MatrixAlgebra, MatrixNode, converts_matrix
from symjac.ir import ops
from symjac.ir.builder import Graph
from symjac.ir.gather_scatter import build_take
from symjac.ir.linear_algebra import INVERSE, call_lapack
from symjac.ir.node import Node
from symjac.ir.op import LinearMap
from symjac.pickling import set_public_module


@set_public_module
class cholesky(sp.MatrixExpr):  # type: ignore[misc]
    """The lower triangular L with L·Lᵀ = A, for a positive definite matrix expression A.

    It factors the symmetric part (A + Aᵀ)/2, so a gradient by A is symmetric. Where that part is
    not positive definite, every entry is NaN.
    """

    def __new__(cls, matrix: Any) -> Any:
        if not getattr(matrix, "is_Matrix", False):
            raise InputTypeError(f"cholesky takes a SymPy matrix, not a {type(matrix).__name__}")
        if sp.expand(matrix.rows - matrix.cols) != 0:
            raise InputError(f"cholesky needs a square matrix, not one of shape {matrix.shape}")
        is_explicit = isinstance(matrix, sp.MatrixBase)
        return sp.Basic.__new__(cls, matrix.as_immutable() if is_explicit else matrix)

    @property
    def shape(self) -> tuple[Any, Any]:
        rows, columns = self.args[0].shape
        return sp.S(rows), sp.S(columns)

    def doit(self, **hints: Any) -> Any:
        """Return the explicit factor of an explicit matrix."""
        matrix = self.args[0].doit(**hints)
        # SymPy calls this while printing, so a symbol of fixed size must not be expanded.
        if not isinstance(matrix, sp.MatrixBase):
            return cholesky(matrix)
        entries = sp.Matrix(matrix)
        return ((entries + entries.T) / 2).cholesky(hermitian=False).as_immutable()

    def _eval_derivative(self, symbol: Any) -> Any:
        factor = self.doit()
        if isinstance(factor, cholesky):
            raise UnsupportedError("sympy.diff has no rule for cholesky; use Function.jacobian")
        return factor.diff(symbol)

    def _entry(self, i: Any, j: Any, **options: Any) -> Any:
        return MatrixElement(self, i, j)

    def _latex(self, printer: Any) -> str:
        return rf"\operatorname{{chol}}\left({printer._print(self.args[0])}\right)"


def _factorize_matrix(matrix: Any) -> Any:
    return call_lapack(np.linalg.cholesky, (matrix + matrix.swapaxes(-1, -2)) / 2)


def _differentiate_factor(g: Graph, factor: Node, _: int) -> list[LinearMap]:
    """dL = L Φ(L⁻¹ dA L⁻ᵀ), where Φ keeps the lower triangle and halves the diagonal."""
    i, j = factor.axes
    k, a, b = (g.make_fresh_index(i.size) for _ in range(3))
    inverse = g.apply_over_axes(INVERSE, factor, factor.axes)
    # Each of dA and dAᵀ contributes half.
    half, quarter = g.reciprocal(g.two), g.reciprocal(g.const(4))
    mask = g.where(
        g.apply_comparison(ops.EQUAL, k, j), quarter, g.select_or_zero(g.less_than(j, k), half)
    )
    left, right = build_take(g, inverse, {i: k, j: a}), build_take(g, inverse, {i: j, j: b})
    weight = g.mul([build_take(g, factor, {j: k}), mask, left, right])
    return [LinearMap(weight, reads, (k, a, b)) for reads in ({i: a, j: b}, {i: b, j: a})]


CHOLESKY = ops.define_primitive(
    "cholesky",
    "ij->ij",
    _factorize_matrix,
    jvp=_differentiate_factor,
    closed_form=lambda build, matrix: build(cholesky, matrix),
)


@converts_matrix(cholesky)
def _convert_cholesky(algebra: MatrixAlgebra, expr: Any) -> MatrixNode:
    g, matrix = algebra.g, algebra.convert_matrix(expr.args[0])
    if matrix.row is None or matrix.column is None:
        return MatrixNode(g.power(matrix.node, g.reciprocal(g.two)))
    return matrix._replace(
        node=g.apply_over_axes(CHOLESKY, matrix.node, (matrix.row, matrix.column))
    )
