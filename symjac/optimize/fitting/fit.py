"""The result of `least_squares`, with its uncertainties."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from symjac.data.dataset import MAX_COPY_SIZE
from symjac.errors import InputError, TooLargeError
from symjac.function import Function
from symjac.optimize.fitting.covariance import (
    MAX_VARIABLES,
    JacobianDecomposition,
    compute_sensitivity,
)
from symjac.optimize.fitting.linearization import Linearization, merge_statistics
from symjac.optimize.fitting.objective import FitObjective
from symjac.optimize.fitting.robust_loss import Loss, compute_robust_rss
from symjac.optimize.fitting.weights import flatten_sigma
from symjac.optimize.immutable import CopiedField, make_fields_read_only, make_read_only
from symjac.optimize.objective import MatrixForm
from symjac.optimize.problem import Problem
from symjac.optimize.result import MAX_DISPLAYED_VARIABLES, Result
from symjac.optimize.validation import Array, Mask
from symjac.runtime.compiled import Compiled

# Above this many variables, `repr` omits standard errors, which need a large factorisation.
_MAX_VARIABLES_FOR_SUMMARY = 500
# A fit copies its data and its bound arrays if they total at most this many numbers (128 MiB).
MAX_SNAPSHOT_SIZE = 2**24


class Estimate(NamedTuple):
    """A derived quantity and its standard error, of the same shape."""

    value: Any
    stderr: Any

    def __repr__(self) -> str:
        if np.ndim(self.value):
            return f"Estimate(value={self.value!r}, stderr={self.stderr!r})"
        value, error = float(self.value), float(self.stderr)
        if not (0 < error < math.inf and math.isfinite(value)):
            return f"{value:.10g} ± {error:g}"
        # Two significant digits of the error, and the value to the same decimal position.
        decimals = 1 - math.floor(math.log10(error))
        if 0 <= decimals <= 8:
            return f"{value:.{decimals}f} ± {error:.{decimals}f}"
        digits = decimals + math.floor(math.log10(max(abs(value), error)))
        return f"{value:.{min(digits, 16)}e} ± {error:.1e}"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Fit(Result):
    """A `Result` of `least_squares`. `fun` is half the sum of the loss of each residual.

    `model` is the compiled residual function and `data` holds the data columns.
    `residuals` is flat, rows × outputs, and like `jacobian` it is divided by `sigma`, which is
    None or has the same layout. `jacobian` is dense, sparse, or None where only its products were
    used. `at_bound` and `unidentifiable` flag components of the flattened `x`.

    If the data was `streamed`, those three arrays are computed on first use, by another pass over
    it, and a pickle omits them and the data.
    """

    model: Compiled
    data: CopiedField[dict[Any, Any]] = CopiedField(dict.copy)
    absolute_sigma: bool
    loss: str
    f_scale: float
    #: The sum of squares that estimates the residual variance; Huber's, under a robust loss.
    robust_rss: float
    at_bound: Mask
    #: The sum of the squared residuals, each divided by its `sigma`, and the residual count.
    rss: float
    residual_count: int
    form: MatrixForm
    streamed: bool
    is_weighted: bool
    _sigma_table: Any
    # The sufficient statistics for standard errors, if the Jacobian is not stored.
    _sufficient_statistics: Any
    # The sparse Jacobian of the active constraints, or None if the fit has no constraints.
    _active_jacobian: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        make_fields_read_only(self, "data", "at_bound")

    @classmethod
    def from_result(
        cls,
        result: Result,
        objective: FitObjective,
        absolute_sigma: bool,
        get_active_jacobian: Callable[[], Any] | None = None,
    ) -> Fit:
        """Build the `Fit` for `result`, a minimisation of `objective`."""
        problem, box, x = objective.problem, objective.box, np.ravel(result.x)
        exceeds_copy_limit = objective.is_chunked and problem.output_count * x.size > MAX_COPY_SIZE
        streamed = problem.streamed or exceeds_copy_limit
        if streamed:
            linearization = None
            sums, statistics = objective.reduce_over_chunks(
                Linearization.compute_statistics, x, combine=merge_statistics
            )
        else:
            linearization = objective.get_linearization(x)
            sums, statistics = linearization.compute_sums(), None
        rss, squared_derivative_sum, second_derivative_sum = sums
        model, data = _snapshot_inputs(problem, streamed)
        fit = cls(
            **vars(result),
            model=model,
            data=data,
            absolute_sigma=absolute_sigma,
            loss=objective.loss.name,
            f_scale=objective.loss.scale,
            robust_rss=compute_robust_rss(
                squared_derivative_sum, second_derivative_sum, problem.output_count
            ),
            at_bound=np.zeros(x.size, dtype=bool) if box is None else box.is_at_bound(x),
            rss=rss,
            residual_count=problem.output_count,
            form=objective.form,
            streamed=streamed,
            is_weighted=objective.sigma is not None,
            _sigma_table=objective.sigma,
            _sufficient_statistics=statistics,
            _active_jacobian=get_active_jacobian() if get_active_jacobian else None,
        )
        if linearization is not None:
            fit.cache_linearization(linearization.residuals, linearization.jacobian)
        return fit

    def cache_linearization(self, residuals: Array, jacobian: Any) -> None:
        """Store the values of `residuals` and `jacobian`, so that neither is computed again."""
        vars(self).update(residuals=make_read_only(residuals), _jacobian=jacobian)

    @functools.cached_property
    def residuals(self) -> Array:
        return make_read_only(self._recompute_linearization("products").residuals)

    @property
    def jacobian(self) -> Any:
        if self.form == "sparse":  # SciPy has no read-only sparse array.
            return self._jacobian.copy()
        return make_read_only(self._jacobian)

    @functools.cached_property
    def _jacobian(self) -> Any:
        return (
            None if self.form == "products" else self._recompute_linearization(self.form).jacobian
        )

    @functools.cached_property
    def sigma(self) -> Array | None:
        if not self.is_weighted:
            return None
        if self.streamed:
            self._validate_streamed_data()
        # A streamed table is the caller's array, of which `flatten_sigma` may return a view.
        return make_read_only(flatten_sigma(self._sigma_table, self.residual_count).copy())

    @property
    def dof(self) -> int:
        """The degrees of freedom: the residual count minus the rank of the Jacobian.

        That rank counts only the directions that the active bounds and constraints leave free.
        """
        return self.residual_count - self._decomposition.rank

    @property
    def unidentifiable(self) -> Mask:
        """A mask of the variables that can change, alone or jointly, at constant residuals."""
        return self._decomposition.unidentifiable

    @property
    def flags(self) -> tuple[str, ...]:
        """For each variable, "at bound", "unidentifiable" or ""."""
        return tuple(
            "at bound" if is_at_bound else "unidentifiable" if is_unidentifiable else ""
            for is_at_bound, is_unidentifiable in zip(
                self.at_bound, self.unidentifiable, strict=True
            )
        )

    @property
    def cov(self) -> Array:
        """The n×n covariance of the flattened `x`, scaled as `scaling` describes."""
        if self.status == "infeasible":
            return np.full((np.size(self.x),) * 2, np.nan)
        return self._decomposition.compute_covariance(self._variance)

    @property
    def stderr(self) -> Array:
        """Standard errors in the shape of `x`: NaN at a bound, infinite if unidentifiable."""
        errors: Array = np.sqrt(np.diag(self.cov)).reshape(np.shape(self.x))[()]
        return errors

    @property
    def scaling(self) -> str:
        """A sentence that describes how the standard errors were scaled."""
        if self.status == "infeasible":
            return "Errors are unknown: the point violates the constraints."
        if self.absolute_sigma:
            return "Errors take sigma as absolute and are not scaled by the residuals."
        if self.dof <= 0:
            return "Errors are unknown: no degrees of freedom are left to estimate the noise."
        source = (
            "rss/dof" if self.loss == "linear" else f"Huber's estimate for the {self.loss} loss"
        )
        weights = "; sigma gives relative weights only" if self.is_weighted else ""
        return (
            f"Errors are scaled by the residual variance, {source} = {self._variance:.6g}{weights}."
        )

    def compute_standard_errors(self, gradients: Any) -> Array:
        """Return standard errors of shape (...) for `gradients` (..., n) in the flattened `x`."""
        rows = np.asarray(gradients, dtype=np.float64).reshape(-1, np.size(self.x))
        if self.status == "infeasible":
            return np.full(np.shape(gradients)[:-1], np.nan)
        with np.errstate(all="ignore"):
            errors = self._decomposition.compute_standard_errors(rows, self._variance)
        return errors.reshape(np.shape(gradients)[:-1])

    def propagate(self, expr: Any, /, **parameters: Any) -> Estimate:
        """Return the value and first-order standard error of `expr` in the fitted variables.

        `parameters` gives the other symbols by keyword; arrays give an estimate for each entry. An
        identifiable combination of variables has a finite error even if the variables do not.
        """
        compiled = Function(expr, list(self.values)).compile()
        value, jacobian = compiled.value_and_jacobian(self.values, **parameters)
        return Estimate(value, self.compute_standard_errors(jacobian)[()])

    def summary(self) -> str:
        """Return the status, a table of the variables with standard errors, and `scaling`."""
        table = [("", "value", "std. error", "")]
        columns = (self.names, np.ravel(self.x), np.ravel(self.stderr), self.flags)
        for name, value, error, flag in zip(*columns, strict=True):
            table.append((name, f"{value:.10g}", f"{error:.4g}" if error < np.inf else "-", flag))
        widths = [max(len(row[k]) for row in table) for k in range(3)]
        lines = [
            f"{name:<{widths[0]}}  {value:>{widths[1]}}  {error:>{widths[2]}}  {flag}".rstrip()
            for name, value, error, flag in table
        ]
        totals = f"rss {self.rss:.10g}, {self.residual_count} residuals, dof {self.dof}"
        if self._active_jacobian is not None:
            count = self._active_jacobian.shape[0]
            totals += f", {count} active constraint{'' if count == 1 else 's'}"
        lines = [f"{self.status}: {self.message}", totals, *lines, self.scaling]
        if not self.success:
            lines.append("The fit has not converged, so its errors are unreliable.")
        return "\n".join(lines)

    def __repr__(self) -> str:
        size = np.size(self.x)
        if size > _MAX_VARIABLES_FOR_SUMMARY or self.form == "products":
            return super().__repr__()
        lines = self.summary().split("\n")
        if size > MAX_DISPLAYED_VARIABLES:
            ellipsis_line = f"... {size - MAX_DISPLAYED_VARIABLES} more; summary() lists all"
            lines[3 + MAX_DISPLAYED_VARIABLES : 3 + size] = [ellipsis_line]
        return "\n".join(lines)

    def _validate_streamed_data(self) -> Problem:
        """Return the fit's problem, after a pass that confirms that the data still gives `rss`."""
        if not self.data:
            raise InputError(
                "this copy of a fit holds none of its streamed data; to restore the data, call "
                "least_squares with the same arguments, resume=fit and maxiter=0"
            )
        problem = Problem(self.model, self.values, self.data, is_least_squares=True)
        with np.errstate(all="ignore"):
            objective = FitObjective(
                problem, None, Loss("linear", 1.0), self._sigma_table, self.form
            )
            rss = objective.reduce_over_chunks(Linearization.compute_sums, problem.x0)[0]
        if not math.isclose(rss, self.rss, rel_tol=1e-9):
            raise InputError(
                f"the data, sigma or a bound array changed after the fit: rss was {self.rss:.10g} "
                f"and is now {rss:.10g}; restore the arrays, or fit again"
            )
        return problem

    def _recompute_linearization(self, form: MatrixForm) -> Linearization:
        problem = self._validate_streamed_data()
        with np.errstate(all="ignore"):
            objective = FitObjective(problem, None, Loss("linear", 1.0), self._sigma_table, form)
            return objective.get_linearization(problem.x0)

    @functools.cached_property
    def _decomposition(self) -> JacobianDecomposition:
        x = np.ravel(self.x)
        if self.form == "products" or x.size > MAX_VARIABLES:
            raise TooLargeError(
                f"standard errors need a stored Jacobian and at most {MAX_VARIABLES} variables; "
                f"this fit has {self.residual_count} residuals and {x.size} variables"
            )
        statistics = self._sufficient_statistics
        if statistics is None:
            statistics = (
                self._jacobian if self.form == "dense" else self._jacobian.T @ self._jacobian
            )
        with np.errstate(all="ignore"):
            return compute_sensitivity(
                statistics, x, self.rss, self.at_bound, self._active_jacobian
            )

    @property
    def _variance(self) -> float:
        if self.absolute_sigma:
            return 1.0
        return self.robust_rss / self.dof if self.dof > 0 else math.nan


def _snapshot_inputs(problem: Problem, streamed: bool) -> tuple[Compiled, dict[Any, Any]]:
    """Return the model and the data columns, copying the caller's arrays if they are small."""
    model, columns = problem.compiled, problem.data.columns if problem.data else {}
    # `bind` has already copied each scalar.
    bound_arrays = {symbol: array for symbol, array in model.values.items() if array.ndim}
    copied_columns = {} if streamed else columns
    if (
        sum(array.size for array in (*bound_arrays.values(), *copied_columns.values()))
        > MAX_SNAPSHOT_SIZE
    ):
        return model, columns
    if bound_arrays:
        bound_arrays = {
            symbol: make_read_only(np.array(array)) for symbol, array in bound_arrays.items()
        }
        # `bind` would drop the pandas indexes of the arrays that it replaces.
        model = Compiled(
            model.function,
            model.kernel_cache,
            model.values | bound_arrays,
            model.indexes,
            model.shuffles,
            {},
        )
    return model, columns | {symbol: np.array(column) for symbol, column in copied_columns.items()}
