"""The driver of a constrained run, in which the solver runs the loop and reports each iterate."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy from scipy import sparse

from symjac.errors import InputError
from symjac.optimize.constraints.feasibility import find_violated_rows
from symjac.optimize.constraints.kkt import LOOSE_TOLERANCE, KktPoint
from symjac.optimize.constraints.program import NonlinearProgram
from symjac.optimize.constraints.search import Search
from symjac.optimize.driver import Driver, RunOptions, StartMonitor
from symjac.optimize.fitting.objective import FitObjective
from symjac.optimize.objective import Objective
from symjac.optimize.result import Result, Status
from symjac.optimize.rules.hybrid import Hybrid
from symjac.optimize.rules.lbfgs import LBFGS
from symjac.optimize.rules.levenberg_marquardt import LevenbergMarquardt
from symjac.optimize.rules.newton import Newton
from symjac.optimize.rules.protocol import State, get_rule_name, validate_rule
from symjac.optimize.stepper import FullBatchStepper, IterationState
from symjac.optimize.validation import Array, inf_norm

_MESSAGES: dict[Status, str] = {
    "converged": "reached a point that satisfies the KKT conditions to working precision",
    "infeasible": "found no feasible point; relax the constraints, or try another start",
    "stalled": "can make no more progress, but the point is not a verified minimum; look for a "
    "kink, an asymptote or a constraint whose gradient vanishes, or try another start",
    "diverged": "diverged; the objective appears to have no minimum on the feasible set",
}


@dataclass(frozen=True)
class UnoRule:
    """Stands for Uno where the driver expects a rule. Its state holds the rows' multipliers."""

    row_count: int
    options: dict[str, Any]
    name = "Uno"

    def init(self, x: Array) -> State:
        return {"multipliers": np.zeros(self.row_count)}

    def step(self, x: Array, state: State, objective: Objective) -> tuple[Array, State]:
        raise NotImplementedError("Uno runs its own loop")


def get_solver_options(rule: Any, objective: Objective) -> dict[str, Any]:
    """Return Uno's options for `rule`, which chooses between exact and approximate Hessians."""
    if rule is None or isinstance(validate_rule(rule), Newton | Hybrid):
        return {}
    if isinstance(rule, LevenbergMarquardt) and isinstance(objective, FitObjective):
        return {}
    if isinstance(rule, LBFGS):
        memory = {"quasi_newton_memory_size": rule.memory} if rule.memory else {}
        return {"hessian_model": "LBFGS", **memory}
    raise InputError(
        f"{get_rule_name(rule)} cannot handle constraints; leave out rule, or pass Newton() or "
        "LBFGS(). For limits on single variables, any rule accepts bounds"
    )


class _RunEnded(Exception):
    """Unwinds the solver. Its argument is the status, or None at the iteration limit."""


class ConstrainedDriver(Driver):
    """Runs a `Search` on `program`, and records its iterates as `Driver` records a rule's."""

    monitor_class = StartMonitor

    def __init__(
        self,
        program: NonlinearProgram,
        stepper: FullBatchStepper,
        options: RunOptions,
        resume: Result | None,
    ) -> None:
        self._program, self._is_warm = program, resume is not None
        self._point: KktPoint | None = None
        self._progress_bar: Any = None
        self._search_cause: str | None = None
        self._is_observed = options.history or options.progress or options.callback is not None
        super().__init__(stepper, options, resume)

    def _validate_initial_point(self) -> None:
        constraints, multipliers = self._program.constraints, self.state.rule_state["multipliers"]
        if multipliers.size != constraints.size:
            raise InputError(
                f"resume continues a run with {multipliers.size} scalar constraints, but here "
                f"there are {constraints.size}; pass the same ones, or start from result.x"
            )
        # A derivative may be infinite at a bound, from which the solver moves inwards.
        point = self._get_point()
        if not math.isfinite(point.value + inf_norm(point.x)):
            super()._validate_initial_point()
        if not point.is_finite:
            row = int(np.isfinite(point.constraint_values).argmin())
            raise InputError(
                f"{constraints.describe_row(row)} is not finite at the start; start inside its "
                "domain"
            )

    def get_active_jacobian(self) -> Any:
        """Return the gradients of the rows that are active at the current point, as a CSR array."""
        point, constraints = self._get_point(), self._program.constraints
        is_active = constraints.is_equality | (
            (point.multipliers != 0)
            & (point.row_residuals <= LOOSE_TOLERANCE**0.5 * point.row_magnitudes)
        )
        entries = point.jacobian, (constraints.jacobian_rows, constraints.jacobian_columns)
        return sparse.csr_array(entries, (constraints.size, point.x.size))[is_active]

    def _get_point(self) -> KktPoint:
        """Return the current iterate with its derivatives."""
        x, multipliers = self.state.x, self.state.rule_state["multipliers"]
        point = self._point
        if point is None or point.x is not x or point.multipliers is not multipliers:
            point = self._point = KktPoint(self._program, x, multipliers)
        return point

    def _run_loop(self, progress_bar: Any) -> Status:
        self._progress_bar, rule = progress_bar, self.stepper.rule
        assert isinstance(rule, UnoRule)
        search = Search(self._get_point(), self._is_warm, rule.options, self)
        try:
            self._check_limits()
            status, point = search.run()
            self._search_cause = search.cause
            if point.x.tobytes() != self.state.x.tobytes():
                self._record_step(point.x, point.multipliers)
        except _RunEnded as end:
            if end.args[0] is not None:
                return end.args[0]  # type: ignore[no-any-return]
            if not self.options.gtol and search.is_minimum(self._get_point()):
                return "converged"
            return self._get_limit_status()
        self._point = point
        self.state = self.state._replace(x=point.x, rule_state={"multipliers": point.multipliers})
        if self.options.gtol and status == "converged" and not self._meets_gtol():
            return "stalled"
        return status

    def can_skip_iterates(self, step_count: int) -> bool:
        needs_each = self._is_observed or self.options.gtol
        return not needs_each and self.state.nit + step_count < self.iteration_limit

    def report_iterate(self, x: Array, multipliers: Array, step_count: int = 1) -> None:
        self._record_step(x, multipliers, step_count)
        self._check_limits()

    def _record_step(self, x: Array, multipliers: Array, step_count: int = 1) -> None:
        self.state = IterationState(x, {"multipliers": multipliers}, self.state.nit + step_count)
        if not self._is_observed:
            self.last_finite_state = self.state
            return
        if self._progress_bar is not None:
            self._progress_bar.update(step_count)
        if self._record_iterate(self._progress_bar):
            raise _RunEnded("stopped")

    def _check_limits(self) -> None:
        if self.options.gtol and self._meets_gtol():
            raise _RunEnded("converged")
        if self.state.nit >= self.iteration_limit:
            raise _RunEnded(None)

    def _meets_gtol(self) -> bool:
        return self._get_point().compute_absolute_error() <= (self.options.gtol or 0.0)

    def _get_message(self, status: Status) -> str:
        if status == "converged" and self.options.gtol:
            return f"brought the KKT residuals to gtol={self.options.gtol:g} or below"
        return _MESSAGES.get(status) or super()._get_message(status)

    def _describe_failure(self) -> list[str]:
        point, causes = self._get_point(), super()._describe_failure()
        if self._search_cause:
            causes.insert(0, self._search_cause)
        if (is_violated := find_violated_rows(point)).any():
            row = int(np.where(is_violated, point.violations, 0.0).argmax())
            description = self._program.constraints.describe_row(row)
            causes.insert(0, f"{description} is violated by {point.violations[row]:.3g}")
        return causes

    def _get_constraint_fields(self) -> dict[str, Any]:
        point = self._get_point()
        return {
            "multipliers": self._program.constraints.split_multipliers(point.multipliers),
            "constraint_violation": inf_norm(point.violations),
        }
