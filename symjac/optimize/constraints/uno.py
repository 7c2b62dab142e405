"""One run of the Uno solver on a scaled problem."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
lazy import unopy

from symjac.errors import import_extra
from symjac.optimize.constraints.program import NonlinearProgram
from symjac.optimize.constraints.scaling import Scaling
from symjac.optimize.validation import Array, any_nonzero

type Preset = Literal["filtersqp", "ipopt"]

# The objective is scaled to this magnitude, and the rows to 1.
_OBJECTIVE_MAGNITUDE = 10.0
_MAX_SQP_ITERATIONS = 500
_COMMON_OPTIONS = {
    "logger": "SILENT",
    # Python's own handler then raises `KeyboardInterrupt` in the next callback.
    "handle_interrupts": False,
    # Otherwise each run searches the library path for optional solvers.
    "linear_solver": "MUMPS",
    "acceptable_tolerance": 1e-8,
    "acceptable_iteration_threshold": 3,
}
_OPTIONS: Mapping[Preset, Mapping[str, Any]] = {
    "filtersqp": {
        **_COMMON_OPTIONS,
        "primal_tolerance": 1e-12,
        "dual_tolerance": 1e-11,
        "TR_decrease_factor": 4.0,
        "max_iterations": _MAX_SQP_ITERATIONS,
    },
    "ipopt": {
        **_COMMON_OPTIONS,
        "primal_tolerance": 1e-10,
        "dual_tolerance": 1e-10,
        # An indefinite Hessian is shifted by its own magnitude first, which saves factorisations.
        "primal_regularization_initial_factor": _OBJECTIVE_MAGNITUDE,
        "max_iterations": 1000,
        # The problem is scaled already, and Uno equilibrates a linear system if it needs that.
        "use_function_scaling": False,
        "MUMPS_use_scaling": False,
        # A function may be undefined beyond its bounds.
        "bound_relaxation_factor": 0.0,
    },
}
#: Keeps an interior-point run near a start that is already close to a solution.
WARM_START_OPTIONS = frozendict(
    barrier_initial_parameter=1e-6,
    barrier_push_variable_to_interior_k1=1e-6,
    barrier_push_variable_to_interior_k2=1e-6,
)
# An interior-point run ends after this many successive iterations at one point.
_MAX_REPEATED_ITERATES = 20
# Configured solvers that are not running. Creating one takes as long as several iterations.
_SOLVER_POOLS: dict[tuple[Any, ...], list[Any]] = {}


class UnoOutcome(NamedTuple):
    """The last iterate of a run, unscaled, and whether the iterates grew without bound."""

    x: Array
    multipliers: Array
    is_unbounded: bool


def require_solver() -> None:
    """Raise `MissingExtraError` unless the modules that this package imports lazily exist."""
    for module in ("unopy", "scipy"):
        import_extra(module, "constrained", "a constrained problem")


class Observer(Protocol):
    """The receiver of a run's iterates. It ends the run by raising an exception."""

    def report_iterate(self, x: Array, multipliers: Array, step_count: int = 1) -> None:
        """Record the iterate that `step_count` more steps have reached."""

    def can_skip_iterates(self, step_count: int) -> bool:
        """Return True if only the last of up to `step_count` iterates needs a report."""


class UnoRun:
    """Passes `program` to Uno, and the accepted iterates to `observer`.

    Uno rejects a trial point at which a function or a first derivative is not finite.
    """

    def __init__(self, program: NonlinearProgram, scaling: Scaling, observer: Observer) -> None:
        scaling = Scaling(_OBJECTIVE_MAGNITUDE * scaling.objective, *scaling[1:])
        self._program, self._scaling, self._observer = program, scaling, observer
        constraints, units = program.constraints, scaling.variables
        self._gradient_factors = scaling.objective * units
        self._jacobian_factors = scaling.rows[constraints.jacobian_rows]
        self._hessian_factors: Array | None = None
        if any_nonzero(units != 1):
            self._jacobian_factors *= units[constraints.jacobian_columns]
            self._hessian_factors = (
                units[program.layout.lower_rows] * units[program.layout.lower_columns]
            )
        self._multiplier_factors = scaling.rows / scaling.objective
        self._error: BaseException | None = None
        self._point_key, self._detects_repeats = b"", False
        self._value = 0.0
        self._report_count = self._repeat_count = 0
        self._point = self._reported_point = self._gradient_point = self._gradient = np.empty(0)

    def solve(
        self, x: Array, multipliers: Array, preset: Preset, options: Mapping[str, Any]
    ) -> UnoOutcome:
        """Run from `x` and `multipliers`. An exception from any callback propagates unchanged."""
        # A callback takes a noticeable part of the time of a small SQP iteration.
        is_silent = preset == "filtersqp" and self._observer.can_skip_iterates(_MAX_SQP_ITERATIONS)
        self._detects_repeats = preset == "ipopt"
        solver_pool = _SOLVER_POOLS.setdefault((preset, is_silent, *options.items()), [])
        try:
            solver = solver_pool.pop()
        except IndexError:
            solver = _create_solver(preset, options)
        if not is_silent:
            solver.set_notify_acceptable_iterate_callback(
                self._guard_callback(self._report_iterate)
            )
        result = solver.optimize(self._build_model(x, multipliers))
        if not is_silent:  # An idle solver must not keep the user's data alive.
            solver.set_notify_acceptable_iterate_callback(_ignore_iterate)
        solver_pool.append(solver)
        outcome = UnoOutcome(
            self._unscale_point(result.primal_solution),
            result.constraint_dual_solution * self._multiplier_factors,
            result.solution_status in (unopy.UNBOUNDED_OBJECTIVE, unopy.DIVERGING_ITERATE),
        )
        # Uno also counts a last iteration that fails, for which it calls no callback.
        unreported_count = result.number_iterations - self._report_count
        if unreported_count > 0 and (is_silent or self._error is None):
            self._observer.report_iterate(outcome.x, outcome.multipliers, unreported_count)
        if self._error is not None:
            try:
                raise self._error
            finally:
                self._error = None  # Its traceback refers to this object.
        return outcome

    def _build_model(self, x: Array, multipliers: Array) -> Any:
        program, guard = self._program, self._guard_callback
        constraints, box, (_, row_factors, units) = program.constraints, program.box, self._scaling
        model = unopy.Model(unopy.PROBLEM_NONLINEAR, x.size, box.lower / units, box.upper / units)
        model.set_objective(
            unopy.MINIMIZE, guard(self._evaluate_objective), guard(self._evaluate_gradient)
        )
        if constraints.size:
            lower, upper = constraints.lower * row_factors, constraints.upper * row_factors
            # Uno prints a warning for a row whose limits it takes as both infinite.
            upper[np.minimum(upper, -lower) >= unopy.INFINITY] = 0.1 * unopy.INFINITY
            model.set_constraints(
                constraints.size,
                guard(self._evaluate_constraints),
                lower,
                upper,
                constraints.jacobian_rows.size,
                constraints.jacobian_rows,
                constraints.jacobian_columns,
                guard(self._evaluate_jacobian),
            )
            if any_nonzero(multipliers):
                model.set_initial_dual_iterate(multipliers / self._multiplier_factors)
        model.set_lagrangian_hessian(
            program.layout.lower_rows.size,
            unopy.LOWER_TRIANGLE,
            program.layout.lower_rows,
            program.layout.lower_columns,
            guard(self._evaluate_hessian),
        )
        model.set_lagrangian_sign_convention(unopy.MULTIPLIER_POSITIVE)
        model.set_initial_primal_iterate(x / units)
        return model

    def _guard_callback(self, callback: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `callback` to stop Uno on an exception, which it might take for a rejected step."""

        def run_guarded(z: Array, *arguments: Any) -> Any:
            try:
                x = self._point if z.tobytes() == self._point_key else self._unscale_point(z)
                return callback(x, *arguments)
            except unopy.UserTermination:
                raise
            except BaseException as error:
                self._error = error
                raise unopy.UserTermination from None

        return run_guarded

    def _unscale_point(self, z: Array) -> Array:
        """Return the point for `z`, which the callbacks at one iterate share."""
        self._point_key = z.tobytes()
        if self._hessian_factors is None:
            self._point = z.copy()
        else:  # Rounding may take the product beyond a bound.
            self._point = self._program.objective.project(z * self._scaling.variables)
        return self._point

    def _evaluate_objective(self, x: Array, _: Any) -> float:
        if x is not self._gradient_point:
            self._value, self._gradient = self._program.objective.evaluate_cached(x)
            self._gradient_point = x
        return self._value * self._scaling.objective

    def _evaluate_gradient(self, x: Array, output: Array, _: Any) -> None:
        if x is not self._gradient_point:
            self._evaluate_objective(x, None)
        np.multiply(self._gradient, self._gradient_factors, output)

    def _evaluate_constraints(self, x: Array, output: Array, _: Any) -> None:
        np.multiply(self._program.evaluate_constraints(x), self._scaling.rows, output)

    def _evaluate_jacobian(self, x: Array, output: Array, _: Any) -> None:
        np.multiply(self._program.evaluate_jacobian(x), self._jacobian_factors, output)

    def _evaluate_hessian(
        self, x: Array, objective_weight: float, multipliers: Array, output: Array, _: Any
    ) -> None:
        objective_factor, row_factors, _ = self._scaling
        values = self._program.evaluate_hessian(
            x, objective_weight * objective_factor, multipliers * row_factors
        )
        output[:] = values if self._hessian_factors is None else values * self._hessian_factors

    def _report_iterate(
        self, x: Array, _: Array, __: Array, multipliers: Array, *___: float
    ) -> None:
        self._repeat_count = self._repeat_count + 1 if x is self._reported_point else 0
        if self._detects_repeats and self._repeat_count == _MAX_REPEATED_ITERATES:
            raise unopy.UserTermination
        self._reported_point, self._report_count = x, self._report_count + 1
        self._observer.report_iterate(x, multipliers * self._multiplier_factors)


def _create_solver(preset: Preset, options: Mapping[str, Any]) -> Any:
    solver = unopy.UnoSolver()
    solver.set_preset(preset)
    for name, value in {**_OPTIONS[preset], **options}.items():
        solver.set_option(name, value)
    return solver


def _ignore_iterate(*_: Any) -> None:
    pass
