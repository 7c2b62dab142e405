"""The driver of `root`, which converges only where every residual is 0 to rounding."""

from typing import Any

from symjac.optimize.driver import Driver, RunOptions, StartMonitor
from symjac.optimize.fitting.objective import FitObjective
from symjac.optimize.result import Result, Status
from symjac.optimize.roots.equations import EquationSystem
from symjac.optimize.roots.residual_test import (
    compute_errors,
    evaluate_residuals,
    find_rounded_residual,
)
from symjac.optimize.stepper import FullBatchStepper
from symjac.optimize.validation import Array, inf_norm

_MESSAGES: dict[Status, str] = {
    "converged": "reached a point where every residual is 0 to working precision",
    "stalled": "can reduce the residuals no further, but they are not 0; the equations may have no "
    "real solution, or need another start",
    "completed": "ran the steps asked for without converging",
    "budget": "used its default budget without converging; raise maxiter, or try another start",
}


class RootDriver(Driver):
    """Runs a `RootRule` on the residuals of `system`."""

    monitor_class = StartMonitor

    def __init__(
        self,
        system: EquationSystem,
        stepper: FullBatchStepper,
        options: RunOptions,
        resume: Result | None,
    ) -> None:
        super().__init__(stepper, options, resume)
        self._system = system
        self._rounded_residual: tuple[int, str] | None = None

    def _get_status(self, progress_bar: Any) -> Status | None:
        x, rule_state, nit, *_ = self.state
        problem = self.objective.problem
        if inf_norm(compute_errors(problem, x)) <= 1 or (
            rule_state["is_slow"] and inf_norm(compute_errors(problem, x, is_loose=True)) <= 1
        ):
            assert isinstance(self.objective, FitObjective)
            start = self.monitor.initial_point
            self._rounded_residual = find_rounded_residual(self.objective, x, start)
            return "stalled" if self._rounded_residual else "converged"
        if rule_state.get("exhausted"):
            return "stalled"
        return self._get_limit_status() if nit >= self.iteration_limit else None

    def _evaluate_residuals(self, x: Array) -> Array:
        return evaluate_residuals(self.objective.problem, x)

    def _get_message(self, status: Status) -> str:
        return _MESSAGES.get(status) or super()._get_message(status)

    def _describe_failure(self) -> list[str]:
        residuals = self._evaluate_residuals(self.state.x)
        errors = compute_errors(self.objective.problem, self.state.x, is_loose=True)
        index, reason = self._rounded_residual or (int(errors.argmax()), "")
        name = self._system.describe_residual(index, residuals.size)
        if reason:
            cause = f"{name} only tends to 0, and {reason}"
        else:
            cause = f"the worst is {name}, at {residuals[index]:.3g}"
        return [cause, *super()._describe_failure()]

    def _get_constraint_fields(self) -> dict[str, Any]:
        return {"constraint_violation": inf_norm(self._evaluate_residuals(self.state.x))}
