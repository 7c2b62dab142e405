"""The Karush-Kuhn-Tucker conditions at a point, as a componentwise backward error.

Each condition's residual is divided by the sum of the magnitudes of its own terms. Multiplying the
objective, a constraint or a variable by a constant changes both by the same factor.
"""

import math
from functools import cached_property

import numpy as np

from symjac.optimize.constraints.program import NonlinearProgram
from symjac.optimize.linalg.hessian_operator import zero_nonfinite
from symjac.optimize.validation import Array, Mask, inf_norm

#: The error of a point that needs no refinement.
STRICT_TOLERANCE = 1e-12
#: The error that is accepted if refinement does not reach `STRICT_TOLERANCE`.
LOOSE_TOLERANCE = 1e-9
# The objective's gradient has a wider tolerance than the other terms, which can be made
# arbitrarily large by multipliers that cancel, or by shifting a variable.
_GRADIENT_WEIGHT = 1e3
_MAX_CURVATURE_RATIO = 10.0
# The relative Newton step that is accepted in a direction that is flat to rounding.
_FLAT_STEP_TOLERANCE = 1e-4
_NEGLIGIBLE_FRACTION = 1e-12
_TINY = float(np.finfo(np.float64).tiny)
# The attributes of a `KktPoint` that do not depend on the multipliers.
_PRIMAL_ATTRIBUTES = frozenset(
    (
        "program",
        "x",
        "value",
        "gradient",
        "constraint_values",
        "violations",
        "is_finite",
        "jacobian",
        "row_magnitudes",
    )
)


class KktPoint:
    """A point within the bounds, its multipliers, and the derivatives there.

    A positive multiplier belongs to the upper limit of its row, and a negative one to the lower.
    """

    def __init__(self, program: NonlinearProgram, x: Array, multipliers: Array) -> None:
        self.program, self.x, self.multipliers = program, x, multipliers
        constraints = program.constraints
        self.value, self.gradient = program.objective.evaluate_cached(x)
        self.constraint_values = values = program.evaluate_constraints(x)
        self.violations = constraints.compute_violations(values)
        self.is_finite = math.isfinite(self.value + values.dot(values))
        if self.is_finite:
            self.jacobian = program.evaluate_jacobian(x)
        else:
            self.jacobian = np.full(constraints.jacobian_rows.size, np.nan)

    def replace_multipliers(self, multipliers: Array) -> KktPoint:
        """Return this point with other multipliers, without evaluating the functions again."""
        point = object.__new__(KktPoint)
        vars(point).update({k: v for k, v in vars(self).items() if k in _PRIMAL_ATTRIBUTES})
        point.multipliers = multipliers
        return point

    @cached_property
    def hessian(self) -> Array:
        """The entries of the Lagrangian's Hessian at the rows and columns of `program.layout`."""
        lower_triangle = self.program.evaluate_hessian(self.x, 1.0, self.multipliers)
        return lower_triangle[self.program.layout.lower_indices]

    @cached_property
    def row_magnitudes(self) -> Array:
        """|J||x| + |c|."""
        constraints = self.program.constraints
        terms = np.abs(zero_nonfinite(self.jacobian) * self.x[constraints.jacobian_columns])
        sums = np.bincount(constraints.jacobian_rows, terms, constraints.size)
        return sums + (np.abs(self.constraint_values) + _TINY)

    @property
    def feasibility_errors(self) -> Array:
        return self.violations / self.row_magnitudes

    @property
    def is_tight(self) -> Mask:
        """A mask of the rows that are at a limit, or beyond it."""
        constraints, values = self.program.constraints, self.constraint_values
        distances = np.minimum(values - constraints.lower, constraints.upper - values)
        return distances <= LOOSE_TOLERANCE * self.row_magnitudes

    @cached_property
    def row_residuals(self) -> Array:
        """The distance from each row to the limit that its multiplier selects, or its violation."""
        constraints = self.program.constraints
        limits = np.where(self.multipliers > 0, constraints.upper, constraints.lower)
        return np.where(self.multipliers, np.abs(limits - self.constraint_values), self.violations)

    @cached_property
    def multiplier_terms(self) -> Array:
        """λᵢJᵢⱼ for each entry of J. It is 0 for an inactive row, even if Jᵢⱼ is infinite."""
        weights = self.multipliers[self.program.constraints.jacobian_rows]
        return np.where(weights, weights * self.jacobian, 0.0)

    @cached_property
    def lagrangian_gradient(self) -> Array:
        columns = self.program.constraints.jacobian_columns
        return self.gradient + np.bincount(columns, self.multiplier_terms, self.x.size)

    @cached_property
    def curvature_magnitudes(self) -> Array:
        """|H||x|, with a limit on the constraints' part wherever the objective has a slope.

        Near a point without multipliers, where a row's gradient vanishes, huge multipliers would
        otherwise excuse any residual.
        """
        program, size = self.program, self.x.size
        terms = np.abs(self.hessian * self.x[program.layout.columns])
        sums = np.bincount(program.layout.grouped_rows, terms, 2 * size)
        objective_part, constraint_part = sums[:size] + _TINY, sums[size:]
        if not program.constraints.hessian_pattern[0].size:
            return objective_part
        limits = _MAX_CURVATURE_RATIO * (objective_part + self.gradient_magnitudes)
        return objective_part + np.where(
            self.gradient, np.minimum(constraint_part, limits), constraint_part
        )

    @cached_property
    def _objective_diagonal(self) -> Array:
        """The magnitude of each diagonal entry of the objective's Hessian."""
        rows, columns = self.program.layout.grouped_rows, self.program.layout.columns
        return np.bincount(columns, np.abs(self.hessian) * (rows == columns), self.x.size)

    @cached_property
    def gradient_magnitudes(self) -> Array:
        """|∇f| + |J|ᵀ|λ|, with the weight of ∇f."""
        columns = self.program.constraints.jacobian_columns
        sums = np.bincount(columns, np.abs(self.multiplier_terms), self.x.size)
        return zero_nonfinite(_GRADIENT_WEIGHT * np.abs(self.gradient) + sums)

    @cached_property
    def column_magnitudes(self) -> Array:
        """The magnitude of the terms of each component of the Lagrangian's gradient."""
        return self.gradient_magnitudes + self.curvature_magnitudes

    @cached_property
    def residuals(self) -> Array:
        """The magnitude of each component of the Lagrangian's projected gradient."""
        box, gradient = self.program.objective.box, self.lagrangian_gradient
        if box is None:
            return np.abs(gradient)
        return np.where(box.get_free_mask(self.x, gradient), np.abs(gradient), 0.0)

    @property
    def errors(self) -> Array:
        """The stationarity error of each variable, then the error of each row at its limits."""
        return np.concatenate(
            (self.residuals / self.column_magnitudes, self.row_residuals / self.row_magnitudes)
        )

    @cached_property
    def error(self) -> float:
        """The largest of `errors`; infinite if it or a function is not finite."""
        error = inf_norm(self.errors)
        return error if self.is_finite and math.isfinite(error) else math.inf

    def compute_absolute_error(self) -> float:
        """Return the largest unscaled residual of stationarity, feasibility and complementarity."""
        complementarity = np.minimum(self.row_residuals, np.abs(self.multipliers))
        return inf_norm(np.concatenate((self.residuals, self.violations, complementarity)))

    def is_loosely_optimal(self) -> bool:
        """Return True if each error is within `LOOSE_TOLERANCE`, or is that of vanishing terms.

        A condition whose terms all vanish at the solution has a relative error near 1 at any other
        point. It may instead hold once the negligible variables and multipliers are set to 0.
        """
        if self.error <= LOOSE_TOLERANCE or self.error == math.inf:
            return self.error <= LOOSE_TOLERANCE
        is_unmet = ~(np.fmin(self.errors, self._zero_negligible_terms().errors) <= LOOSE_TOLERANCE)
        size = self.x.size
        is_unmet[:size] &= ~self._find_flat_variables()
        if not is_unmet.any() or self._has_negligible_gap(is_unmet):
            return True
        return not is_unmet[size:].any() and self._is_gradient_noise(is_unmet[:size])

    def _find_flat_variables(self) -> Mask:
        """Return a mask of the variables that are as near a singular minimum as Newton steps get.

        The curvature of (x − 1)⁴ is lost beside that of other terms well before x is accurate.
        """
        magnitudes = np.abs(self.x)
        gradient_changes = self._objective_diagonal * magnitudes
        is_negligible: Mask = (
            self.residuals * magnitudes <= LOOSE_TOLERANCE** 2 * gradient_changes.dot(magnitudes)
        )
        return is_negligible & (self.residuals <= _FLAT_STEP_TOLERANCE * gradient_changes)

    def _has_negligible_gap(self, is_selected: Mask) -> bool:
        """Return True if the selected conditions miss only complementarity, by a negligible gap.

        An interior-point method ends this way where many limits are nearly active.
        """
        box, gradient = self.program.box, self.lagrangian_gradient
        distances = np.where(gradient > 0, self.x - box.lower, box.upper - self.x)
        row_gaps = np.abs(self.multipliers) * self.row_residuals
        row_gaps[self.feasibility_errors > LOOSE_TOLERANCE] = math.inf
        gap = np.concatenate((self.residuals * distances, row_gaps))[is_selected].sum()
        # Adding a constant to f inflates the first scale, and shifting a variable the second.
        scale = min(abs(self.value), np.abs(self.gradient * self.x).sum())
        return bool(gap <= LOOSE_TOLERANCE * scale)

    def _is_gradient_noise(self, is_selected: Mask) -> bool:
        """Return True if the selected gradient components are the rounding errors of their sums.

        Each must change sign over a step that is too short to change the objective's value.
        """
        diagonal = self._objective_diagonal
        lengths = LOOSE_TOLERANCE * np.sqrt(abs(self.value) / diagonal)
        if not (self.residuals <= diagonal * lengths)[is_selected].all():
            return False
        signs = np.sign(self.lagrangian_gradient)
        x = self.program.box.project(self.x - np.where(is_selected, signs * lengths, 0.0))
        gradient = KktPoint(self.program, x, self.multipliers).lagrangian_gradient
        return bool(((signs * gradient < 0) | self.program.box.is_at_bound(x))[is_selected].all())

    def _zero_negligible_terms(self) -> KktPoint:
        """Return this point with 0 for each variable and multiplier that is negligible.

        It must be so both beside the others of its kind, and as a term of the Lagrangian. Neither
        suffices: the first depends on units, and the second is 0 for a constant objective.
        """
        x, multipliers, constraints = self.x, self.multipliers, self.program.constraints
        variable_terms = np.abs(x) * self.column_magnitudes
        threshold = _NEGLIGIBLE_FRACTION * variable_terms.sum() / _GRADIENT_WEIGHT
        is_zero = np.abs(x) <= _NEGLIGIBLE_FRACTION * inf_norm(x)
        x = self.program.box.project(np.where(is_zero & (variable_terms <= threshold), 0.0, x))
        norms = np.bincount(
            constraints.jacobian_rows, np.abs(self.multiplier_terms), constraints.size
        )
        is_zero = (
            norms <= _NEGLIGIBLE_FRACTION * inf_norm(self.column_magnitudes) / _GRADIENT_WEIGHT
        )
        is_zero &= np.abs(multipliers) * self.row_magnitudes <= threshold
        return KktPoint(self.program, x, np.where(is_zero, 0.0, multipliers))
