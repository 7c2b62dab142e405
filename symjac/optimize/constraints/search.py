"""The sequence of solver runs that ends at a verified minimum, or says why none was found."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from symjac.optimize.constraints.degeneracy import find_kinked_variables, find_saturated_variables
from symjac.optimize.constraints.feasibility import (
    find_rounded_row,
    find_violated_rows,
    project_to_feasible_set,
)
from symjac.optimize.constraints.kkt import LOOSE_TOLERANCE, KktPoint
from symjac.optimize.constraints.probes import generate_weights
from symjac.optimize.constraints.refinement import ZERO_THRESHOLDS, refine_point, round_to_zero
from symjac.optimize.constraints.scaling import Scaling, compute_scaling
from symjac.optimize.constraints.second_order import SecondOrderTest
from symjac.optimize.constraints.uno import WARM_START_OPTIONS, Observer, Preset, UnoRun
from symjac.optimize.convergence.optimality import assess_point
from symjac.optimize.diagnosis import format_variables
from symjac.optimize.result import Status
from symjac.optimize.validation import Array, Mask, inf_norm

# The active-set method keeps a dense reduced Hessian, and changes one constraint at a time. It is
# the first choice up to the first number of variables and rows, and is not used above the second.
_MAX_PREFERRED_SQP_SIZE, _MAX_SQP_SIZE = 300, 2000
_MAX_RESTARTS = 3
_PERTURBATION = 0.1
# Relative to the start, a point of the first size may be on a tail, and of the second has diverged.
_SUSPICIOUS_GROWTH, _DIVERGENCE_FACTOR = 1e6, 1e18
_MAX_REFINED_VIOLATION = 1e-3
# Relative steps after the solver's last: one that shows a regular point, and one without effect.
_MAX_REGULAR_STEP, _MAX_NEGLIGIBLE_STEP = 1e-6, 1e-11
# A point whose scaled violation exceeds this has not reached the feasible set.
_FEASIBILITY_TOLERANCE = 1e-7


class _Attempt(NamedTuple):
    preset: Preset
    start: KktPoint
    units: Array
    options: Mapping[str, Any]


class _Assessment(NamedTuple):
    """A minimum, a lower point from which to continue, or why `point` is not a minimum."""

    point: KktPoint
    status: Status | None
    cause: str | None = None


class _Failure(NamedTuple):
    """The end of an attempt. Of two failures, the one with the lower `rank` is reported."""

    rank: tuple[int, float]
    status: Status
    point: KktPoint
    cause: str | None


class Search:
    """Runs Uno from `start` until a point passes the tests. `observer` gets the iterates."""

    def __init__(
        self,
        start: KktPoint,
        is_warm: bool,
        options: Mapping[str, Any],
        observer: Observer,
    ) -> None:
        self._start, self._is_warm, self._options = start, is_warm, options
        self._program, self._observer = start.program, observer
        #: Why the final point is not a minimum, if that is known.
        self.cause: str | None = None

    def run(self) -> tuple[Status, KktPoint]:
        """Return the status and the final point."""
        if self._is_warm and self.is_minimum(self._start):
            return "converged", self._start
        failures, kink_count = [], 0
        for attempt in self._iter_attempts():
            assessment = self._run_attempt(attempt)
            if assessment.status == "converged":
                return "converged", assessment.point
            failure = self._classify_failure(assessment)
            if failure.status == "stalled" and not (self._program.is_analytic or failure.cause):
                is_kinked = find_kinked_variables(failure.point, _get_magnitudes(self._start.x))
                failure = failure._replace(cause=self._describe_kink(is_kinked))
                kink_count += bool(is_kinked.any())
            failures.append(failure)
            # The other preset also assumes smooth functions, and takes far longer to fail.
            if kink_count == 2:
                break
        _, status, point, self.cause = min(failures, key=lambda failure: failure.rank)
        return status, point

    def is_minimum(self, point: KktPoint) -> bool:
        """Return True if `point` passes the tests as it is."""
        if not point.is_loosely_optimal() or find_violated_rows(point).any():
            return False
        return self._examine(point, np.ones(point.x.size), None).status == "converged"

    def _iter_attempts(self) -> Iterator[_Attempt]:
        program, start = self._program, self._start
        size = program.size + program.constraints.size
        presets: list[Preset] = ["filtersqp", "ipopt"]
        if size > _MAX_PREFERRED_SQP_SIZE:
            presets = presets[::-1] if size <= _MAX_SQP_SIZE else ["ipopt"]
        options = {**self._options, **(WARM_START_OPTIONS if self._is_warm else {})}
        for preset in presets:
            yield _Attempt(preset, start, np.ones(program.size), options)
            # A symmetric start, such as 0, may be a stationary point of the violation.
            units, options = _get_magnitudes(start.x), {}
            x = start.x + _PERTURBATION * units * generate_weights(program.size)
            perturbed = KktPoint(program, program.box.project(x), np.zeros(start.multipliers.size))
            yield _Attempt(preset, perturbed if perturbed.is_finite else start, units, options)

    def _run_attempt(self, attempt: _Attempt) -> _Assessment:
        """Run one preset, and restart it in the units of its last point while that helps."""
        preset, point, units, options = attempt
        curvature_weight, max_value = 1.0, np.inf
        for restart_count in range(_MAX_RESTARTS + 1):
            scaling = compute_scaling(point, units, curvature_weight)
            run = UnoRun(self._program, scaling, self._observer)
            x, multipliers, is_unbounded = run.solve(point.x, point.multipliers, preset, options)
            x, multipliers = round_to_zero(
                self._program, x, multipliers, scaling, ZERO_THRESHOLDS[0]
            )
            previous, point = point, KktPoint(self._program, x, multipliers)
            if not point.is_finite:
                return _Assessment(previous, "stalled")
            if is_unbounded:
                return _Assessment(point, "diverged")
            is_near = inf_norm(point.violations * scaling.rows) <= _MAX_REFINED_VIOLATION
            refined = refine_point(point, scaling) if is_near else None
            # Newton steps may lead uphill, back to a KKT point that was rejected.
            if refined is None or refined.value > max_value > point.value:
                if not _has_improved(point, previous, scaling):
                    break
                # The solver's absolute tolerances were too wide, so magnify what remains.
                units, curvature_weight = np.maximum(np.abs(x), 1e-3 * units), 1e-5
            else:
                assessment = self._examine(refined, units, None if restart_count else point.x)
                if assessment.status is not None:
                    return assessment
                point = assessment.point
                max_value = 0.5 * (refined.value + point.value)
                self._observer.report_iterate(point.x, point.multipliers)
            options = WARM_START_OPTIONS
        return _Assessment(point, "stalled")

    def _examine(self, point: KktPoint, units: Array, solver_x: Array | None) -> _Assessment:
        """Return the assessment on a KKT point, refined from `solver_x` if one run reached that."""
        if (feasible := project_to_feasible_set(point)) is None:
            return _Assessment(point, "stalled")
        program, test = self._program, SecondOrderTest(point, units)
        x = test.find_lower_point()
        if x is None and not program.is_analytic:
            x = test.find_lower_point_at_kink(find_kinked_variables(point, units))
        if x is not None:
            return _Assessment(KktPoint(program, x, point.multipliers), None)
        if test.violates_necessary_condition():
            return _Assessment(point, "stalled")
        has_grown = inf_norm(point.x) > _SUSPICIOUS_GROWTH * (inf_norm(self._start.x) or 1.0)
        if has_grown and test.is_saturated():
            return _Assessment(point, "stalled")
        # On an asymptote, each Newton step is long.
        is_regular = solver_x is not None and (
            feasible.x is solver_x
            or inf_norm((feasible.x - solver_x) / test.units) <= _MAX_REGULAR_STEP
        )
        is_suspect = test.is_degenerate or has_grown or not is_regular or test.has_weak_rows()
        if is_suspect and (row := find_rounded_row(feasible)) is not None:
            name = program.constraints.describe_row(row)
            cause = f"{name} only tends to its limit, and reaches it through rounding"
            return _Assessment(feasible, "infeasible", cause)
        if test.is_degenerate and (
            assessment := self._examine_degenerate_point(point, units, test)
        ):
            return assessment
        # So short a step keeps each KKT condition, relative to its terms.
        if (
            feasible is point
            or (np.abs(feasible.x - point.x) <= _MAX_NEGLIGIBLE_STEP * np.abs(point.x)).all()
        ):
            return _Assessment(feasible, "converged")
        return _Assessment(feasible if feasible.is_loosely_optimal() else point, "converged")

    def _examine_degenerate_point(
        self, point: KktPoint, units: Array, test: SecondOrderTest
    ) -> _Assessment | None:
        """Return the assessment on `point` if it is not a minimum, and otherwise None."""
        objective = self._program.objective
        if (is_saturated := find_saturated_variables(point, units)).any():
            names = format_variables(objective, is_saturated)
            cause = f"the derivative by {names} is zero only through rounding"
            return _Assessment(point, "stalled", cause)
        if test.is_on_asymptote():
            return _Assessment(point, "stalled", "f approaches an asymptote along the constraints")
        if not point.is_tight.any():
            assessment = assess_point(objective, point.x)
            if assessment.cause is not None:
                return _Assessment(point, "stalled", assessment.cause)
            x = assessment.descent_point
            if x is not None and (x := test.probe_point(x)) is not None:
                return _Assessment(KktPoint(self._program, x, point.multipliers), None)
        return None

    def _describe_kink(self, is_kinked: Mask) -> str:
        location = "the objective or a constraint has"
        if is_kinked.any():
            names = format_variables(self._program.objective, is_kinked)
            location = f"the derivative by {names} jumps at"
        return (
            f"{location} a kink; replace Abs(u) by a new variable t with t >= u and t >= -u, "
            "and Max(u, v) by t with t >= u and t >= v"
        )

    def _classify_failure(self, assessment: _Assessment) -> _Failure:
        start, (point, status, cause) = self._start, assessment
        assert status is not None
        if status == "infeasible":
            return _Failure((1, 0.0), status, point, cause)
        units = _get_magnitudes(start.x)
        is_violated = point.feasibility_errors > LOOSE_TOLERANCE
        # Near a point where a row's gradient vanishes, its relative error stays large.
        is_violated &= point.violations * compute_scaling(point, units).rows > LOOSE_TOLERANCE
        if is_violated.any() or project_to_feasible_set(point) is None:
            violation = point.violations.dot(compute_scaling(start, units).rows)
            status = "infeasible" if find_violated_rows(start).any() else "stalled"
            return _Failure((1, violation), status, point, cause)
        growth = inf_norm(point.x / units)
        decrease = (start.value - point.value) * compute_scaling(start, units).objective
        if max(growth, decrease if growth > _SUSPICIOUS_GROWTH else 0.0) > _DIVERGENCE_FACTOR:
            status = "diverged"
        return _Failure((0, point.value), status, point, cause)


def _get_magnitudes(x: Array) -> Array:
    return np.where(x, np.abs(x), 1.0)


def _has_improved(point: KktPoint, previous: KktPoint, scaling: Scaling) -> bool:
    """Return True if a run has moved, and has not ended at a point that is clearly infeasible."""
    violation, previous_violation = (
        inf_norm(x.violations * scaling.rows) for x in (point, previous)
    )
    if violation > _FEASIBILITY_TOLERANCE:
        return violation < 1e-3 * previous_violation
    return previous_violation > violation or point.value < previous.value
