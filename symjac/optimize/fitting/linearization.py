"""Residuals and Jacobian of a set of rows at one point, and the reductions of them.

Each reduction is a sum over chunks of rows, or a merge in the case of `compute_qr_r`, so the same
code serves in-memory data, a mini-batch and a chunk on a worker.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from symjac.data.chunk_evaluator import ChunkEvaluator
from symjac.data.chunks import Chunk
from symjac.errors import UnsupportedError
from symjac.lowering.method import Method
from symjac.optimize.fitting.robust_loss import Loss
from symjac.optimize.linalg.factorizations import compute_qr_r
from symjac.optimize.linalg.hessian_operator import zero_nonfinite
from symjac.optimize.objective import MatrixForm
from symjac.optimize.validation import Array, inf_norm


class Linearization:
    """`residuals` and `jacobian` at `x`, divided by `sigma`. `jacobian` is dense, sparse or None.

    `evaluate(method, leading)` calls a method of the residual function; `leading` holds the point,
    then any direction and weights.
    """

    def __init__(
        self,
        evaluate: Callable[[Method, tuple[Array, ...]], Any],
        x: Array,
        form: MatrixForm,
        loss: Loss,
        sigma: Array | None,
    ) -> None:
        self._evaluate, self.x, self._form, self._sigma = evaluate, x, form, sigma
        if form == "dense":
            residuals, jacobian = evaluate(Method.VALUE_AND_JACOBIAN, (x,))
        else:
            residuals = evaluate(Method.VALUE, (x,))
            jacobian = evaluate(Method.SPARSE_JACOBIAN, (x,)) if form == "sparse" else None
        if jacobian is not None and sigma is not None:
            jacobian = _scale_rows(jacobian, 1 / sigma)
        self.residuals = self._divide_by_sigma(residuals)
        self.jacobian: Any = jacobian
        self.loss_terms = loss(self.residuals)

    def apply_jacobian(self, v: Array) -> Array:
        """Return Jv."""
        product: Array
        if self.jacobian is None:
            product = self._divide_by_sigma(self._evaluate(Method.JVP, (self.x, v)))
        else:
            product = self.jacobian.dot(v)
        return product

    def apply_transpose(self, v: Array) -> Array:
        """Return Jᵀv."""
        product: Array = (
            self._evaluate(Method.VJP, (self.x, self._divide_by_sigma(v)))
            if self.jacobian is None
            else self.jacobian.T.dot(v)
        )
        return product

    def compute_value_and_gradient(self) -> tuple[float, Array]:
        return self.loss_terms.value, self.apply_transpose(self.loss_terms.derivatives)

    def compute_value_gradient_and_gram(self) -> tuple[float, Array, Any]:
        return *self.compute_value_and_gradient(), self.compute_gram()

    def compute_weighted_jacobian(self) -> Any:
        """Return √W J, where W is the diagonal matrix of the robust loss's weights."""
        weights = self.loss_terms.weights
        return self.jacobian if weights is None else _scale_rows(self.jacobian, np.sqrt(weights))

    def compute_gram(self) -> Any:
        """Return JᵀWJ."""
        weighted = self.compute_weighted_jacobian()
        if self._form != "dense":
            return weighted.T @ weighted
        gram = _compute_dense_gram(weighted)
        if math.isfinite(inf_norm(gram)):
            return gram
        return _compute_dense_gram(zero_nonfinite(weighted))

    def apply_gram(self, v: Array) -> Array:
        """Return JᵀWJv."""
        return self.apply_transpose(_scale_entries(self.loss_terms.weights, self.apply_jacobian(v)))

    def compute_qr_r(self) -> Array:
        """Return R from the factorisation √W J = QR."""
        return compute_qr_r(zero_nonfinite(self.compute_weighted_jacobian()))

    def compute_second_order_correction(
        self, trial: Array, residuals: Array | None = None
    ) -> Array:
        """Return JᵀW (r(trial) − r(x) − J (trial − x)). `residuals` is r(trial), if known."""
        if residuals is None:
            residuals = self._divide_by_sigma(self._evaluate(Method.VALUE, (trial,)))
        remainder = residuals - self.residuals - self.apply_jacobian(trial - self.x)
        return self.apply_transpose(_scale_entries(self.loss_terms.weights, remainder))

    def compute_hessian(self) -> Any:
        """Return the Hessian of the summed loss, in the form of `jacobian`."""
        second_derivatives, jacobian = self.loss_terms.second_derivatives, self.jacobian
        scaled = (
            jacobian if second_derivatives is None else _scale_rows(jacobian, second_derivatives)
        )
        is_dense = self._form == "dense"
        method = Method.WEIGHTED_HESSIAN if is_dense else Method.SPARSE_WEIGHTED_HESSIAN
        return self._add_residual_curvature(jacobian.T @ scaled, method)

    def apply_hessian(self, v: Array) -> Array:
        """Return the product of the Hessian of the summed loss and `v`."""
        scaled = _scale_entries(self.loss_terms.second_derivatives, self.apply_jacobian(v))
        product: Array = self._add_residual_curvature(
            self.apply_transpose(scaled), Method.WEIGHTED_HVP, v
        )
        return product

    def _add_residual_curvature(self, total: Any, method: Method, *direction: Array) -> Any:
        """Add the term with the residuals' second derivatives to `total`."""
        weights = self._divide_by_sigma(self.loss_terms.derivatives)
        try:
            return total + self._evaluate(method, (self.x, *direction, weights))
        except UnsupportedError:  # A user's function may have only a first derivative.
            return total

    def compute_sums(self) -> tuple[float, float, float]:
        """Return Σr², Σψ² and Σψ′ over the residuals r, where ψ is the loss's derivative."""
        residuals, terms = self.residuals, self.loss_terms
        if terms.second_derivatives is None:
            second_derivative_sum = float(residuals.size)
        else:
            second_derivative_sum = float(terms.second_derivatives.sum())
        squared_derivative_sum = float(terms.derivatives @ terms.derivatives)
        return float(residuals @ residuals), squared_derivative_sum, second_derivative_sum

    def compute_statistics(self) -> tuple[tuple[float, float, float], Any]:
        """Return `compute_sums()` and the sufficient statistics of J for standard errors.

        These are the QR factor R of a dense J, JᵀJ of a sparse one, or None if J is not stored.
        """
        jacobian = self.jacobian
        if self._form == "dense":
            return self.compute_sums(), compute_qr_r(jacobian)
        return self.compute_sums(), None if jacobian is None else jacobian.T @ jacobian

    def _divide_by_sigma(self, values: Array) -> Array:
        return values if self._sigma is None else values / self._sigma


@dataclass(frozen=True)
class ChunkLinearizer:
    """Builds the `Linearization` of a chunk.

    `sigma` holds the standard deviations of one row. If `has_sigma_column`, they vary by row and
    are the chunk's last column.
    """

    evaluator: ChunkEvaluator
    form: MatrixForm
    loss: Loss
    output_count: int
    sigma: Array | None
    has_sigma_column: bool

    def linearize_chunk(self, x: Array, chunk: Chunk) -> Linearization:
        sigma = chunk.columns[-1] if self.has_sigma_column else self.sigma
        if sigma is not None:
            shape = (len(chunk.rows), self.output_count)
            sigma = (sigma if sigma.shape == shape else np.broadcast_to(sigma, shape)).ravel()

        def evaluate_chunk(method: Method, leading: tuple[Array, ...]) -> Any:
            return self.evaluator.evaluate_chunk(method, leading, chunk)

        return Linearization(evaluate_chunk, x, self.form, self.loss, sigma)

    def apply_reducer(
        self, reducer: Callable[..., Any], x: Array, arguments: tuple[Any, ...], chunk: Chunk
    ) -> Any:
        return reducer(self.linearize_chunk(x, chunk), *arguments)


def merge_qr_factors(first: Array, second: Array) -> Array:
    """Merge the QR factors R of two chunks. Unlike summing JᵀJ, this loses no digits."""
    return compute_qr_r(np.vstack([first, second]))


def merge_statistics(first: tuple[Any, Any], second: tuple[Any, Any]) -> tuple[Any, Any]:
    sums = tuple(np.add(first[0], second[0]).tolist())
    first_matrix, second_matrix = first[1], second[1]
    if isinstance(first_matrix, np.ndarray):
        return sums, merge_qr_factors(first_matrix, second_matrix)
    return sums, None if first_matrix is None else first_matrix + second_matrix


def _compute_dense_gram(matrix: Array) -> Array:
    # With few columns, BLAS's general product (gemm) is twice as fast as its symmetric one.
    gram: Array = matrix.T.dot(matrix.copy() if matrix.shape[1] < 8 else matrix)
    return gram


def _scale_entries(factors: Array | None, values: Array) -> Array:
    return values if factors is None else factors * values


def _scale_rows(matrix: Any, factors: Array) -> Any:
    if isinstance(matrix, np.ndarray):
        return matrix * factors[:, None]
    scaled = matrix.copy()
    scaled.data *= np.repeat(factors, np.diff(matrix.indptr))
    return scaled
