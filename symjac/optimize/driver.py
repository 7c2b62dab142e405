"""The optimisation loop: termination, history, callbacks and the progress bar."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from symjac.errors import InputError, import_extra
from symjac.optimize import termination
from symjac.optimize.diagnosis import describe_failure, describe_nonfinite
from symjac.optimize.history import History
from symjac.optimize.objective import EvaluationCounts, Objective
from symjac.optimize.result import Interrupted, Iterate, Result, Status, flatten_names
from symjac.optimize.resume import get_state_names, validate_checkpoint
from symjac.optimize.rules.protocol import BuiltinRule, get_rule_name, get_state_entry
from symjac.optimize.stepper import FullBatchStepper, IterationState
from symjac.optimize.termination import ConvergenceMonitor, Decision
from symjac.optimize.validation import Array

# The target duration of one stepper call, which keeps Ctrl-C and the progress bar responsive.
_TIME_SLICE_SECONDS = 0.05

_MESSAGES: dict[Status, str] = {
    "converged": "reached a local minimum to working precision",
    "completed": "ran the steps asked for without converging",
    "budget": "used its default budget without converging; raise maxiter, or try another rule",
    "stalled": "can make no more progress, but the point is not a minimum to the precision asked "
    "for; look for a jump, a plateau or an edge of the domain, or try another rate, rule or start",
    "diverged": "diverged, and this is its last finite point; lower the learning rate, or check "
    "that the function has a minimum",
    "stopped": "was stopped",
}


@dataclass(frozen=True)
class RunOptions:
    """The validated options of a run."""

    #: The limit on further steps, and whether it comes from `maxiter` or `epochs`.
    max_steps: int
    has_explicit_limit: bool
    gtol: float | None
    callback: Callable[[Iterate], Any] | None
    history: bool
    progress: bool


class _HistoryRow(NamedTuple):
    x: Array
    fun: float
    accepted: bool
    trial: Array
    nit: int


@dataclass(frozen=True)
class StartMonitor:
    """The monitor of a driver whose convergence test needs no statistics of the run."""

    initial_point: Array

    @classmethod
    def from_initial_point(cls, objective: Objective, x: Array) -> StartMonitor:
        return cls(x)


class Driver:
    """Runs `stepper` from the problem's initial point, or from the checkpoint of `resume`."""

    monitor_class: Any = ConvergenceMonitor

    def __init__(
        self, stepper: FullBatchStepper, options: RunOptions, resume: Result | None
    ) -> None:
        self.stepper = stepper
        self.objective = objective = stepper.objective
        self.options = options
        self.history_rows: list[_HistoryRow] = []
        self._caller_errstate: Any = np.geterr()
        with np.errstate(all="ignore"):
            if resume is None:
                self.state = stepper.create_state(objective.project(objective.problem.x0.copy()))
                self._validate_initial_point()
                self.monitor = self.monitor_class.from_initial_point(objective, self.state.x)
            else:
                self._restore_checkpoint(resume)
        #: The last state at which the objective was evaluated and finite.
        self.last_finite_state = self.state
        #: The point after it, if the run has diverged.
        self._nonfinite_point: Array | None = None
        self._decision = Decision()
        # The built-in rules that use curvature may be restarted from a point that a check finds.
        self._can_restart = isinstance(stepper.rule, BuiltinRule) and getattr(
            stepper.rule, "full_batch_only", False
        )
        objective.pin_point(self.state.x)
        self.iteration_limit = self.state.nit + options.max_steps
        if options.history and not self.history_rows:
            x = self.state.x
            self.history_rows.append(_HistoryRow(x, objective(x), True, x, self.state.nit))

    def run_to_completion(self, finalize: Callable[[Result], Result]) -> Result:
        """Step until termination. Apply `finalize` to the result, also after an interrupt."""
        progress_bar = None
        if self.options.progress:
            tqdm = import_extra("tqdm.auto", "progress", "progress=True").tqdm
            total = self.iteration_limit if self.options.has_explicit_limit else None
            name = get_rule_name(self.stepper.rule)
            progress_bar = tqdm(desc=name, total=total, initial=self.state.nit, unit="step")
        try:
            with np.errstate(all="ignore"):
                try:
                    return finalize(self._build_result(self._run_loop(progress_bar)))
                except KeyboardInterrupt as interrupt:
                    # The last finite point needs no evaluation, which may be what was interrupted.
                    # With mini-batches it may be many epochs back, so the later steps are kept.
                    is_full_batch = self.stepper.steps_per_epoch == 1
                    if is_full_batch or not self.objective.is_finite(self.state.x):
                        self.state = self.last_finite_state
                    result = finalize(self._build_result("stopped", " by Ctrl-C"))
                    raise Interrupted(result) from interrupt
        finally:
            self.objective.clear_cache()
            if progress_bar is not None:
                progress_bar.close()

    def _run_loop(self, progress_bar: Any) -> Status:
        options, stepper = self.options, self.stepper
        steps_per_epoch = stepper.steps_per_epoch
        checks_each_epoch = options.history or options.callback is not None or not stepper.is_fused
        # Only the full-batch inner loop tests the gradient norm itself.
        checks_each_epoch |= steps_per_epoch > 1 and options.gtol != 0
        step_count = 1
        while (status := self._get_status(progress_bar)) is None:
            target = (self.state.nit // steps_per_epoch + 1) * steps_per_epoch
            if not checks_each_epoch:
                target += step_count // steps_per_epoch * steps_per_epoch
                if options.gtol is None:
                    target = min(target, self.monitor.next_check_iteration)
            target = min(target, self.iteration_limit)
            step_count = self._advance_to(target, step_count, progress_bar)
            if not self.objective.is_finite(self.state.x):
                unchecked_step_count = self.state.nit - self.last_finite_state.nit
                failed_point, self.state = self.state.x, self.last_finite_state
                if unchecked_step_count <= steps_per_epoch:
                    self._nonfinite_point = failed_point
                    return "diverged"
                checks_each_epoch = True  # Repeat those steps to find the last finite point.
            elif self._record_iterate(progress_bar):
                return "stopped"
        return status

    def _get_status(self, progress_bar: Any) -> Status | None:
        """Return the final status, or None if the run continues."""
        objective, gtol, (x, rule_state, nit, *_) = self.objective, self.options.gtol, self.state
        decision = Decision()
        if nit % self.stepper.steps_per_epoch == 0:
            is_stalled = bool(get_state_entry(rule_state, "exhausted"))
            decision, monitor = termination.check_convergence(
                objective, x, nit, is_stalled, self._can_restart, self.monitor, gtol
            )
            if decision.next_point is None or nit < self.iteration_limit:
                self.monitor = monitor
            else:  # A resumed run repeats this check, and then makes the move.
                decision = Decision()
        if decision.status is None and nit >= self.iteration_limit:
            default = self._get_limit_status()
            decision = termination.decide_at_limit(objective, x, self.monitor, gtol, default)
        if decision.next_point is not None:
            self.state = self.stepper.create_state(decision.next_point)._replace(nit=nit + 1)
            if progress_bar is not None:
                progress_bar.update()
            if self._record_iterate(progress_bar):
                return "stopped"
            if decision.status is None:
                return self._get_status(progress_bar)
        self._decision = decision
        return decision.status

    def _get_limit_status(self) -> Status:
        return "completed" if self.options.has_explicit_limit else "budget"

    def _advance_to(self, target: int, step_count: int, progress_bar: Any) -> int:
        """Step towards iteration `target`, at most `step_count` steps in the first time slice.

        A full-batch run returns after one slice. Return the step count for the next slice.
        """
        early_exit_gtol = termination.get_early_exit_gtol(self.monitor, self.options.gtol)
        while True:
            start_iteration, start_time = self.state.nit, time.perf_counter()
            max_steps = min(step_count, target - start_iteration)
            self.state = self.stepper.take_steps(self.state, max_steps, early_exit_gtol)
            if progress_bar is not None:
                progress_bar.update(self.state.nit - progress_bar.n)
            elapsed_seconds = time.perf_counter() - start_time + 1e-9
            steps_per_second = (self.state.nit - start_iteration) / elapsed_seconds
            step_count = max(1, min(8 * step_count, int(steps_per_second * _TIME_SLICE_SECONDS)))
            if self.state.nit >= target or self.stepper.steps_per_epoch == 1:
                return step_count

    def _record_iterate(self, progress_bar: Any) -> bool:
        """Record and report a finite iterate. Return True if the callback stops the run."""
        self.last_finite_state = x, rule_state, nit, *_ = self.state
        self.objective.pin_point(x)
        is_epoch_end = nit % self.stepper.steps_per_epoch == 0
        rejected = get_state_entry(rule_state, "rejected") if is_epoch_end else None
        accepted = rejected is None
        if self.options.history:
            trial = x if accepted else np.array(rejected)
            self.history_rows.append(_HistoryRow(x, self.objective(x), accepted, trial, nit))
        if progress_bar is not None:
            progress_bar.set_postfix_str(f"f={self.objective(x):.6g}", refresh=False)
        if self.options.callback is None:
            return False
        epoch = nit // self.stepper.steps_per_epoch
        iterate = Iterate(**self._get_iterate_fields(), epoch=epoch, accepted=accepted)
        try:
            with np.errstate(**self._caller_errstate):
                should_stop = self.options.callback(iterate)
        except StopIteration:
            return True
        return isinstance(should_stop, bool | np.bool_) and bool(should_stop)

    def _get_iterate_fields(self) -> dict[str, Any]:
        """Return the fields that `Iterate` and `Result` have in common."""
        problem, x = self.objective.problem, self._decision.refined_point
        if x is None:
            x = self.state.x
        value, gradient = self.objective.value_and_gradient(x)
        return {
            "x": problem.reshape_point(x.copy()),
            "fun": np.float64(value),
            "jac": problem.reshape_point(gradient),
            "values": problem.split_by_variable(x),
            "nit": self.state.nit,
        }

    def _build_result(self, status: Status, stop_cause: str = " by the callback") -> Result:
        name, message = get_rule_name(self.stepper.rule), self._get_message(status)
        if status == "stopped":
            message += stop_cause
        iterate_fields, counts = self._get_iterate_fields(), self.objective.counts
        nfev, njev = counts.values, counts.derivatives  # Describing a failure evaluates more.
        if status in ("budget", "stalled", "diverged", "infeasible"):
            message = "; ".join([message, *self._describe_failure()])
        # These keys are part of the stored format.
        checkpoint = {
            "iteration_state": self.state.to_dict(),
            "convergence_monitor": vars(self.monitor),
            "steps_per_epoch": self.stepper.steps_per_epoch,
            "state_variable_names": get_state_names(self.stepper.rule),
        }
        return Result(
            **iterate_fields,
            nfev=nfev,
            njev=njev,
            status=status,
            message=f"{name} {message}",
            rule=name,
            history=self._build_history(iterate_fields) if self.options.history else None,
            checkpoint=checkpoint,
            **self._get_constraint_fields(),
        )

    def _get_message(self, status: Status) -> str:
        gtol = self.options.gtol
        if status == "converged" and gtol:
            return f"brought the largest gradient component to gtol={gtol:g} or below"
        if status == "completed" and gtol == 0:
            return "ran the steps asked for"
        return _MESSAGES[status]

    def _get_constraint_fields(self) -> dict[str, Any]:
        """Return the fields of `Result` that keep their defaults without constraints."""
        return {}

    def _describe_failure(self) -> list[str]:
        if self._decision.cause:
            return [self._decision.cause]
        trial = self._nonfinite_point
        if trial is None:
            trial = get_state_entry(self.state.rule_state, "rejected")
        return describe_failure(self.objective, self.state.x, self.monitor.initial_point, trial)

    def _build_history(self, iterate_fields: dict[str, Any]) -> History:
        x, fun, accepted, trial, nit = map(np.array, zip(*self.history_rows, strict=True))
        if self._decision.refined_point is not None:
            x[-1], fun[-1] = self._decision.refined_point, iterate_fields["fun"]
            trial[-1] = x[-1] if accepted[-1] else trial[-1]
        shape = (len(self.history_rows), *np.shape(iterate_fields["x"]))
        names = flatten_names(iterate_fields["values"])
        return History(x.reshape(shape), fun, accepted, trial.reshape(shape), nit, names)

    def _validate_initial_point(self) -> None:
        if not self.objective.is_finite(self.state.x):
            raise InputError(
                f"{describe_nonfinite(self.objective, self.state.x)} at the start; check x0 and "
                "the data for NaN, and start inside the domain of "
                f"{self.objective.problem.compiled.name}"
            )

    def _restore_checkpoint(self, resume: Result) -> None:
        checkpoint, objective, history = resume.checkpoint, self.objective, resume.history
        validate_checkpoint(resume, checkpoint, self.stepper)
        state = IterationState.from_dict(checkpoint["iteration_state"])
        self.state = state._replace(x=objective.project(state.x))
        self.monitor = self.monitor_class(**checkpoint["convergence_monitor"])
        self._validate_initial_point()
        objective.counts = EvaluationCounts(resume.nfev, resume.njev)
        if self.options.history and history is not None:
            x, trial = history.x.reshape(len(history), -1), history.trial.reshape(len(history), -1)
            columns = x, history.fun, history.accepted, trial, history.nit
            rows = map(_HistoryRow._make, zip(*columns, strict=True))
            self.history_rows = [row for row in rows if row.nit % self.stepper.steps_per_epoch == 0]
