"""Tells a constrained minimum from another KKT point: a maximum, a saddle or an asymptote."""

import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
lazy from scipy import sparse
lazy from scipy.linalg import lapack
lazy from scipy.sparse import csgraph

from symjac.optimize.constraints.kkt import LOOSE_TOLERANCE, STRICT_TOLERANCE, KktPoint
from symjac.optimize.constraints.kkt_system import (
    MAX_DENSE_SIZE,
    KktSolver,
    assemble_dense,
    factorize_kkt,
)
from symjac.optimize.constraints.probes import (
    GROWTH_FACTORS,
    MIN_MAGNITUDE,
    SHRINK_FACTORS,
    generate_weights,
)
from symjac.optimize.linalg.factorizations import compute_right_svd
from symjac.optimize.linalg.hessian_operator import zero_nonfinite
from symjac.optimize.validation import (
    EPSILON,
    Array,
    Mask,
    all_nonzero,
    any_nonzero,
    inf_norm,
    l2_norm,
)

# A curvature below this fraction of the largest term of the Hessian counts as zero.
_FLAT_TOLERANCE = 1e-8
# A constraint is weakly active if its multiplier is below this fraction of the terms it balances.
_WEAK_TOLERANCE = 1e-9
_RANK_TOLERANCE = 1e-10
_KRYLOV_DIMENSION = 24
_PENALTY = 1e7
# A band is factorised if it has at most this many entries for each stored one.
_MAX_BAND_FILL = 16
_NO_CURVATURES = np.empty(0), np.empty((0, 0))
# A curvature also counts as zero if the Newton step along it exceeds this fraction of a unit.
_MAX_NEWTON_STEP = 1e-3
_PROBE_LENGTHS = (0.3, 0.005, 1e-4, 1e-6, 1e-8)
# The objective is followed along a curved valley at the probe with this index.
_VALLEY_PROBE_INDEX = 1
_MAX_KINK_COORDINATES = 32
_MAX_RESTORATION_STEPS = 12


class SecondOrderTest:
    """The curvature of the Lagrangian at `point`, along the strongly active constraints.

    Where it is negative or zero, the objective is evaluated at feasible points in that direction.
    `units` gives each variable's scale where it is near 0.
    """

    def __init__(self, point: KktPoint, units: Array) -> None:
        self._point, self.units = point, np.maximum(np.abs(point.x), units)
        program, constraints = point.program, point.program.constraints
        thresholds = _WEAK_TOLERANCE * point.column_magnitudes
        is_significant = np.abs(point.multiplier_terms) > thresholds[constraints.jacobian_columns]
        self._is_strong = np.zeros(constraints.size, bool)
        self._is_strong[constraints.jacobian_rows[is_significant]] = True
        self._is_active: Mask = self._is_strong | constraints.is_equality
        self._is_free = program.box.lower < program.box.upper
        if program.objective.box is not None:
            is_weak = np.abs(point.lagrangian_gradient) <= thresholds
            self._is_free &= is_weak | (point.residuals > 0)
        self._has_independent_rows = False
        self._scales = scales = self.units * self._is_free
        rows, columns = program.layout.rows, program.layout.columns
        values = point.hessian * scales[rows] * scales[columns]
        self._hessian, self._hessian_norm = (rows, columns, values), inf_norm(values) or 1.0
        gradient_scale = (point.residuals + EPSILON * point.gradient_magnitudes).dot(
            scales
        ) / _MAX_NEWTON_STEP
        self._hessian_norm = max(self._hessian_norm, gradient_scale)
        self._flat_threshold = max(_FLAT_TOLERANCE * self._hessian_norm, gradient_scale)
        #: The eigenvalues of the reduced Hessian up to that threshold, and their scaled directions.
        self._curvatures, self._directions = self._find_low_curvatures()

    @property
    def is_degenerate(self) -> bool:
        """Whether some curvature is zero or negative."""
        return bool(self._curvatures.size)

    def has_weak_rows(self) -> bool:
        """Return True if some row is nonlinear, and some is at a limit without a multiplier."""
        point, constraints = self._point, self._point.program.constraints
        if not constraints.hessian_pattern[0].size or all_nonzero(self._is_strong):
            return False
        return any_nonzero(point.is_tight & ~self._is_strong)

    def find_lower_point(self) -> Array | None:
        """Return a feasible point with a lower objective along a flat or concave direction."""
        for index, direction in enumerate(self._iter_directions(self._directions)):
            step = direction * self.units / inf_norm(direction)
            if (x := self._search_line(step, follows_valley=not index)) is not None:
                return x
        return None

    def _search_line(self, step: Array, follows_valley: bool = False) -> Array | None:
        """Return a feasible point with a lower objective, at some fraction of ±`step`."""
        point = self._point
        for index, length in enumerate(_PROBE_LENGTHS):
            is_level = True
            for x in (point.x + length * step, point.x - length * step):
                value = self._evaluate_lagrangian(x)
                if not value <= 2 * point.value - self._target_value:
                    is_level = False
                    if follows_valley and index == _VALLEY_PROBE_INDEX:
                        x = self._step_to_valley(x)
                        value = self._evaluate_lagrangian(x)
                if value < self._target_value and (lower := self._verify_descent(x)) is not None:
                    return lower
            # Only a term of higher order can hide a decrease at a shorter length.
            if is_level and index:
                break
        return None

    def find_lower_point_at_kink(self, is_kinked: Mask) -> Array | None:
        """Return a feasible point with a lower objective, by a step in the variables `is_kinked`.

        The multipliers hold only on one side of a kink, so the step may leave any inequality.
        """
        point, weights = self._point, generate_weights(is_kinked.size)
        indices = np.flatnonzero(is_kinked)[:_MAX_KINK_COORDINATES]
        directions = [np.eye(1, is_kinked.size, k)[0] for k in indices]
        directions += [weights * is_kinked, np.abs(weights) * is_kinked] * (indices.size > 1)
        is_equality, box = point.program.constraints.is_equality, point.program.box
        for direction, length, sign in itertools.product(directions, (1e-2, 1e-6), (1, -1)):
            x = point.x + sign * length * direction * self.units
            if (lower := self.probe_point(x)) is not None:
                return lower
            if (lower := self._verify_descent(box.project(x), is_equality)) is not None:
                return lower
        return None

    def is_on_asymptote(self) -> bool:
        """Return True if the objective is level away from the origin, but rises towards it.

        Along the active constraints, an analytic function does so only through rounding.
        """
        point, basis = self._point, self._directions
        if not basis.size or not point.program.is_analytic or not point.hessian.size:
            return False
        direction = basis @ ((point.x / self.units) @ basis)
        index = int(np.abs(direction).argmax())
        if not abs(direction[index]) > 1e-6:
            return False
        # This step doubles the dominant variable.
        step = direction * self.units * (point.x[index] / (direction * self.units)[index])
        if not self._measure_rise(point.x + (GROWTH_FACTORS[0] - 1) * step) <= 1:
            return False
        # Near the origin, the rounding error of this difference would change the variables' ratios.
        base = point.x - step
        base[np.abs(base) <= 1e-6 * np.abs(point.x)] = 0.0
        for factor in SHRINK_FACTORS[4::-1]:
            if not np.isnan(rise := self._measure_rise(base + factor * (point.x - base))):
                outermost = point.x + (GROWTH_FACTORS[1] - 1) * step
                return rise > 100 and self._measure_rise(outermost) <= 1
        return False

    def _measure_rise(self, x: Array) -> float:
        """Return the rise of the objective on the active set near `x`, over its rounding error.

        It is NaN if another constraint or a bound excludes that point.
        """
        point, program = self._point, self._point.program
        if not program.objective.is_feasible(x):
            return np.nan
        trial = KktPoint(program, x, point.multipliers)
        if not trial.is_finite or trial.violations[~self._is_active].any():
            return np.nan
        if (restored := self._restore_feasibility(trial, self._is_active, False)) is None:
            return np.nan
        noise = MIN_MAGNITUDE + LOOSE_TOLERANCE**2 * np.abs(point.x).dot(point.curvature_magnitudes)
        for end in (point, restored):
            terms = np.abs(end.gradient).dot(np.abs(end.x)) + abs(end.value)
            noise += 16 * EPSILON * (terms + np.abs(end.multipliers).dot(end.row_magnitudes))
        return float((self._evaluate_lagrangian(restored.x) - point.value) / noise)

    @cached_property
    def _solve_kkt(self) -> KktSolver:
        return factorize_kkt(self._point, self._is_free, self._is_active)

    def _step_to_valley(self, x: Array) -> Array:
        """Return `x` after a Newton step in the directions that have curvature at the point."""
        point, program = self._point, self._point.program
        trial = KktPoint(program, program.objective.project(x), point.multipliers)
        step, _ = self._solve_kkt(
            -trial.lagrangian_gradient, point.constraint_values - trial.constraint_values
        )
        return trial.x + step if np.isfinite(step).all() else x

    def is_saturated(self) -> bool:
        """Return True if the objective fails to rise along the gradient, despite its curvature.

        On the tail of exp(−x − y) with x ≈ −y ≫ 1, the gradient is small only relative to x.
        """
        point, (rows, columns, values) = self._point, self._hessian
        direction = -point.lagrangian_gradient * self._scales
        direction *= _PROBE_LENGTHS[1] / (inf_norm(direction) or 1.0)
        if not (values * direction[rows]).dot(direction[columns]) > 1e3 * abs(point.value):
            return False
        return self._evaluate_lagrangian(point.x + direction * self._scales) <= point.value

    def violates_necessary_condition(self) -> bool:
        """Return True if a curvature is negative, and no degenerate constraint can excuse it."""
        if not self._has_independent_rows or not (self._curvatures < -self._flat_threshold).any():
            return False
        point = self._point
        is_weak = point.is_tight & ~self._is_active
        return not (is_weak.any() or (point.program.box.is_at_bound(point.x) & self._is_free).any())

    def _find_low_curvatures(self) -> tuple[Array, Array]:
        point, (rows, columns, values) = self._point, self._hessian
        constraints, size = point.program.constraints, point.x.size
        # The active rows in the scaled free variables, each with a norm of 1 or 0.
        entries = zero_nonfinite(point.jacobian * self._scales[constraints.jacobian_columns])
        norms = np.bincount(constraints.jacobian_rows, np.abs(entries), constraints.size)
        entries *= (self._is_active / (norms + MIN_MAGNITUDE))[constraints.jacobian_rows]
        pattern, shape = (
            (constraints.jacobian_rows, constraints.jacobian_columns),
            (norms.size, size),
        )
        # If a penalty on the active set makes the Hessian positive definite, no curvature is low.
        # That test is much cheaper than the eigenvalues.
        penalty = _PENALTY * self._hessian_norm
        shifts = np.where(self._is_free, -self._flat_threshold, self._hessian_norm)
        if size + constraints.size <= MAX_DENSE_SIZE:
            hessian = assemble_dense(rows, columns, values, (size, size))
            jacobian = assemble_dense(*pattern, entries, shape)
            matrix = hessian + penalty * jacobian.T.dot(jacobian)
            matrix.ravel()[:: size + 1] += shifts
            if not lapack.dpotrf(matrix)[1]:
                return _NO_CURVATURES
            basis = self._compute_null_space(jacobian[self._is_active])
            products = hessian @ basis
        else:
            hessian = sparse.csr_array((values, (rows, columns)), (size, size))
            jacobian = sparse.csr_array((entries, pattern), shape)
            if _is_banded_positive_definite(
                hessian + sparse.diags_array(shifts), jacobian, penalty
            ):
                return _NO_CURVATURES
            basis, products = self._compute_krylov_basis()
        curvatures, vectors = np.linalg.eigh(basis.T @ products)
        is_low = curvatures <= self._flat_threshold
        return curvatures[is_low], basis @ vectors[:, is_low]

    def _compute_null_space(self, jacobian: Array) -> Array:
        """Return an orthonormal basis of the scaled steps that keep `is_active`.

        If `trial` `is_near`, the terms of each row at the point also count towards its tolerance.
        Otherwise the multipliers do not apply, so a final step reduces the error to rounding.
        """
        singular_values, vectors = compute_right_svd(jacobian[:, self._is_free])
        is_null = singular_values <= _RANK_TOLERANCE
        self._has_independent_rows = np.count_nonzero(~is_null) == len(jacobian)
        basis = np.zeros((self._is_free.size, np.count_nonzero(is_null)))
        basis[self._is_free] = vectors[:, is_null]
        return basis

    def _compute_krylov_basis(self) -> tuple[Array, Array]:
        """Return Lanczos vectors in that null space, and the Hessian times each, as columns."""
        point, units, (rows, columns, values) = self._point, self.units, self._hessian
        solve = factorize_kkt(point, self._is_free, self._is_active, units)
        basis, products = np.empty((2, _KRYLOV_DIMENSION, units.size))
        vector, zeros = generate_weights(units.size), np.zeros(self._is_active.size)
        count = 0
        while count < _KRYLOV_DIMENSION:
            norm = l2_norm(vector)
            # Projecting last keeps rounding errors from growing out of the null space.
            vector -= (basis[:count] @ vector) @ basis[:count]
            vector = solve(vector / units, zeros)[0] / units
            vector -= (basis[:count] @ vector) @ basis[:count]
            if not l2_norm(vector) > 1e-6 * norm:
                break
            basis[count] = vector / l2_norm(vector)
            products[count] = np.bincount(rows, values * basis[count, columns], units.size)
            vector = products[count].copy()
            count += 1
        return basis[:count].T, products[:count].T

    def _iter_directions(self, basis: Array) -> Iterator[Array]:
        """Yield the first column of `basis`, then combinations: x·y·z is flat on each axis."""
        yield from basis.T[:1]
        if basis.shape[1] > 1:
            x, box = self._point.x, self._point.program.box
            weights = generate_weights(x.size)
            inward = np.where(x >= box.upper, -1.0, 1.0) * np.abs(weights)
            for target in (inward, weights):
                if (direction := basis @ (target @ basis)).any():
                    yield direction

    def probe_point(self, x: Array) -> Array | None:
        """Return a feasible point near `x` if the objective is lower there."""
        is_lower = self._evaluate_lagrangian(x) < self._target_value
        return self._verify_descent(x) if is_lower else None

    def _verify_descent(self, x: Array, is_active: Mask | None = None) -> Array | None:
        """Return a feasible point near `x`, on the rows `is_active`, if the objective is lower."""
        point, program = self._point, self._point.program
        trial = self._restore_feasibility(
            KktPoint(program, program.box.project(x), point.multipliers),
            self._is_active if is_active is None else is_active,
        )
        if trial is None or not trial.value < self._target_value:
            return None
        noise = self._measure_noise(trial.x) + self._measure_noise(point.x)
        return trial.x if trial.value < self._target_value - noise else None

    def _evaluate_lagrangian(self, x: Array) -> float:
        """Predict the objective at the nearest feasible point, without finding that point."""
        point, program = self._point, self._point.program
        x = program.objective.project(x)
        change = program.constraints.evaluate(x) - point.constraint_values
        return program.objective(x) + float(point.multipliers.dot(change))

    @cached_property
    def _target_value(self) -> float:
        """The value below which a decrease is not explained by the errors of the point."""
        point, magnitudes = self._point, np.abs(self._point.x)
        first_order = abs(point.value) + np.abs(point.multipliers).dot(point.row_magnitudes)
        second_order = magnitudes.dot(point.curvature_magnitudes)
        return float(point.value - 1e-11 * first_order - LOOSE_TOLERANCE**2 * second_order)

    def _measure_noise(self, x: Array) -> float:
        """Return a bound on the rounding error of the objective, from its values next to `x`."""
        objective, perturbation = (
            self._point.program.objective,
            EPSILON * generate_weights(x.size) * x,
        )
        values = [objective(objective.project(x + 3**k * perturbation)) for k in range(8)]
        return 4 * float(np.ptp(values))

    def _restore_feasibility(
        self, trial: KktPoint, is_active: Mask, is_near: bool = True
    ) -> KktPoint | None:
        """Return a feasible point near `trial`, by Gauss-Newton steps that keep the active set."""
        program, constraints = trial.program, trial.program.constraints
        limits = np.clip(self._point.constraint_values, constraints.lower, constraints.upper)
        needs_final_step, previous_error = not is_near, np.inf
        for _ in range(_MAX_RESTORATION_STEPS):
            values = trial.constraint_values
            limits = np.where(
                is_active, limits, np.clip(values, constraints.lower, constraints.upper)
            )
            if (is_added := (trial.violations > 0) & ~is_active).any():
                is_active, previous_error = is_active | is_added, np.inf
            residuals = np.where(is_active, limits - values, 0.0)
            scales = np.maximum(trial.row_magnitudes, is_near * self._point.row_magnitudes)
            if (error := inf_norm(residuals / scales)) <= STRICT_TOLERANCE:
                if not needs_final_step or error <= EPSILON:
                    return trial
                needs_final_step = False
            elif not error < 0.9 * previous_error:
                break
            previous_error = error
            is_free = self._is_free & ~program.box.is_at_bound(trial.x)
            solve = factorize_kkt(trial, is_free, is_active, self.units)
            x = program.box.project(trial.x + solve(np.zeros(is_free.size), residuals)[0])
            if not np.isfinite(x).all():
                break
            trial = KktPoint(program, x, trial.multipliers)
        return None


def _is_banded_positive_definite(hessian: Any, jacobian: Any, penalty: float) -> bool:
    """Return True if `hessian` + penalty·JᵀJ has a narrow band, and is positive definite."""
    size = hessian.shape[0]
    max_entry_count = _MAX_BAND_FILL * (hessian.nnz + jacobian.nnz)
    if np.square(np.diff(jacobian.indptr), dtype=float).sum() > max_entry_count:
        return False
    matrix = (hessian + penalty * (jacobian.T @ jacobian)).tocsr()
    positions = np.argsort(csgraph.reverse_cuthill_mckee(matrix, symmetric_mode=True))
    entries = matrix.tocoo()
    columns = positions[entries.col]
    offsets = positions[entries.row] - columns
    bandwidth, is_lower = int(offsets.max(initial=0)) + 1, offsets >= 0
    if bandwidth * size > max_entry_count:
        return False
    band = np.zeros((bandwidth, size), order="F")
    band[offsets[is_lower], columns[is_lower]] = entries.data[is_lower]
    return not lapack.dpbtrf(band, lower=True, overwrite_ab=True)[1]
