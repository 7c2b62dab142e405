"""The array primitives of linear algebra. Their axes are (row, column) of a square matrix."""

from collections.abc import Callable
from typing import Any

import numpy as np
import sympy as sp

from symjac.ir.builder import Graph
from symjac.ir.gather_scatter import build_take
from symjac.ir.node import Node
from symjac.ir.op import LinearMap, Op, Trait
from symjac.ir.ops import define_primitive
from symjac.ir.products import multiply_other_entries


def call_lapack(routine: Callable[..., Any], *operands: Any) -> Any:
    """Return `routine(*operands)`, with NaN for item matrix of a batch that LAPACK rejects."""
    try:
        return routine(*operands)
    except np.linalg.LinAlgError:
        if operands[0].ndim == 2:
            return np.full(operands[-1].shape, np.nan)
        return np.array([call_lapack(routine, *item) for item in zip(*operands, strict=True)])


def _invert_matrix(matrix: Any) -> Any:
    return call_lapack(np.linalg.inv, matrix)


def _solve_system(matrix: Any, vector: Any) -> Any:
    return call_lapack(np.linalg.solve, matrix, vector[..., None])[..., 0]


def _compute_log_determinant(matrix: Any) -> Any:
    sign, magnitude = np.linalg.slogdet(matrix)
    return magnitude + np.log(sign)


def _compute_cofactors(matrix: Any) -> Any:
    result = np.linalg.det(matrix)[..., None, None] * _invert_matrix(matrix).swapaxes(-1, -2)
    is_singular = ~np.isfinite(result).all((-1, -2)) & np.isfinite(matrix).all((-1, -2))
    if is_singular.any():
        u, singular_values, vt = np.linalg.svd(matrix[is_singular])
        signs = np.sign(np.linalg.det(u @ vt))[..., None, None]
        scales = multiply_other_entries(singular_values)
        result[is_singular] = signs * (u * scales[..., None, :]) @ vt
    return result


def _build_inverse_transpose(g: Graph, node: Node) -> Node:
    """Return A⁻ᵀ for the operand A of `node`."""
    i, j = node.axes
    return build_take(g, g.apply_over_axes(INVERSE, node.args[0], node.axes), {i: j, j: i})


def _differentiate_inverse(g: Graph, node: Node, _: int) -> list[LinearMap]:
    """d A⁻¹ = -A⁻¹ dA A⁻¹"""
    i, j = node.axes
    a, b = g.make_fresh_index(i.size), g.make_fresh_index(j.size)
    weight = g.neg(g.mul_pair(build_take(g, node, {j: a}), build_take(g, node, {i: b})))
    return [LinearMap(weight, {i: a, j: b}, (a, b))]


def _differentiate_cofactors(g: Graph, node: Node, _: int) -> list[LinearMap]:
    """With C = det A · A⁻ᵀ:  dC = tr(A⁻¹ dA) C - C dAᵀ A⁻ᵀ"""
    i, j = node.axes
    a, b = g.make_fresh_index(i.size), g.make_fresh_index(j.size)
    inverse = _build_inverse_transpose(g, node)
    trace_term = g.mul_pair(node, build_take(g, inverse, {i: a, j: b}))
    product_term = g.neg(g.mul_pair(build_take(g, node, {j: b}), build_take(g, inverse, {i: a})))
    return [LinearMap(weight, {i: a, j: b}, (a, b)) for weight in (trace_term, product_term)]


def _differentiate_determinant(g: Graph, node: Node, _: int) -> list[LinearMap]:
    """The cofactors do not divide by the determinant, so this is valid where it is zero."""
    return [LinearMap(g.apply_over_axes(COFACTOR, node.args[0], node.axes), summed_axes=node.axes)]


def _differentiate_log_determinant(g: Graph, node: Node, _: int) -> list[LinearMap]:
    return [LinearMap(_build_inverse_transpose(g, node), summed_axes=node.axes)]


def _export_cofactors(build: Callable[..., Any], matrix: Any) -> Any:
    inverse = build(sp.Inverse, matrix, sp.S.NegativeOne)
    return build(sp.MatMul, build(sp.Determinant, matrix), build(sp.Transpose, inverse))


INVERSE: Op = define_primitive(
    "inverse",
    "ij->ij",
    _invert_matrix,
    jvp=_differentiate_inverse,
    closed_form=lambda build, matrix: build(sp.Inverse, matrix, sp.S.NegativeOne),
)
COFACTOR: Op = define_primitive(
    "cofactor",
    "ij->ij",
    _compute_cofactors,
    jvp=_differentiate_cofactors,
    closed_form=_export_cofactors,
)
DET = define_primitive(
    "det",
    "ij->",
    np.linalg.det,
    jvp=_differentiate_determinant,
    closed_form=lambda build, matrix: build(sp.Determinant, matrix),
    traits=[Trait.MAY_BE_UNSTABLE],
)
LOGDET = define_primitive(
    "logdet",
    "ij->",
    _compute_log_determinant,
    jvp=_differentiate_log_determinant,
    closed_form=lambda build, matrix: build(sp.log, build(sp.Determinant, matrix)),
)
LOGABSDET = define_primitive(
    "logabsdet",
    "ij->",
    lambda matrix: np.linalg.slogdet(matrix)[1],
    jvp=_differentiate_log_determinant,
    closed_form=lambda build, matrix: build(sp.log, build(sp.Abs, build(sp.Determinant, matrix))),
)
# Σⱼ A⁻¹[i, j] b[j]
SOLVE = define_primitive("solve", "ij,j->i", _solve_system, traits=[Trait.LOWERED])
