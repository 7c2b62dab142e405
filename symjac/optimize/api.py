"""`minimize` and `least_squares`: validate the arguments, select a rule, and run the driver."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np

from symjac.errors import InputError, InputTypeError
from symjac.function import Function
from symjac.optimize.bounds import parse_bounds
from symjac.optimize.driver import Driver, RunOptions
from symjac.optimize.fitting.fit import Fit
from symjac.optimize.fitting.objective import FitObjective
from symjac.optimize.fitting.robust_loss import Loss
from symjac.optimize.objective import (
    MAX_SMALL_PROBLEM_SIZE,
    GradientObjective,
    Objective,
    StreamedObjective,
)
from symjac.optimize.problem import Problem
from symjac.optimize.result import Iterate, Result
from symjac.optimize.resume import validate_variables
from symjac.optimize.rules.adaptive_descent import AdaptiveDescent
from symjac.optimize.rules.hybrid import Hybrid
from symjac.optimize.rules.lbfgs import LBFGS
from symjac.optimize.rules.levenberg_marquardt import LevenbergMarquardt
from symjac.optimize.rules.newton import Newton
from symjac.optimize.rules.protocol import StepRule, get_rule_name, validate_rule
from symjac.optimize.stepper import FullBatchStepper, MiniBatchStepper, is_pure_equation_rule
from symjac.optimize.validation import inf_norm, l2_norm, validate_number
from symjac.runtime.compiled import Compiled
from symjac.validation import validate_count
lazy from symjac.optimize.constraints.binding import get_box, select_objective_data
lazy from symjac.optimize.constraints.constraint_set import build_constraint_set
lazy from symjac.optimize.constraints.driver import ConstrainedDriver, UnoRule, get_solver_options
lazy from symjac.optimize.constraints.program import NonlinearProgram
lazy from symjac.optimize.constraints.uno import require_solver
lazy from symjac.optimize.roots.driver import RootDriver
lazy from symjac.optimize.roots.equations import bind_constants, parse_equations
lazy from symjac.optimize.roots.rule import ResidualObjective, RootRule

# The arguments `epochs`, `maxiter`, `gtol`, `callback`, `history` and `progress`.
type _RunSettings = tuple[int | None, int | None, float | None, Any, bool, bool]

_DEFAULT_MAX_STEPS = 10_000
_MIN_DEFAULT_EPOCHS = 10


def minimize(
    f: Function | Compiled,
    x0: Any,
    rule: StepRule | None = None,
    *,
    data: Any = None,
    batch_size: int | None = None,
    epochs: int | None = None,
    shuffle: bool = True,
    rng: Any = None,
    bounds: Any = None,
    constraints: Any = None,
    maxiter: int | None = None,
    gtol: float | None = None,
    callback: Callable[[Iterate], Any] | None = None,
    history: bool = False,
    progress: bool = False,
    resume: Result | None = None,
) -> Result:
    """Find a local minimum of `f`, which has one output, from `x0`.

    Args:
        rule: The step rule. By default `Hybrid` for up to 100 variables; for more, `Newton` if
            the Hessian is sparse and `LBFGS` if not; and `AdaptiveDescent` on mini-batches.
        data: A dict or DataFrame that maps parameters to arrays with one row per example. A
            one-example loss is summed over the rows. Memory-mapped and Dask arrays are read in
            chunks.
        batch_size: Rows in each step. An epoch's batch objectives add up to `f`.
        epochs, maxiter: Limits on the passes over the data and on the steps.
        shuffle, rng: Whether each epoch takes the rows in a new order, and its seed or generator.
        bounds: `(lower, upper)` pairs in order, or a dict of them by variable; None is no bound.
        constraints: A SymPy relation or a `Constraint`, or a list of them; needs the `constrained`
            extra. Their parameters take the values that `f` has, or values from `data`.
        gtol: Stop once no projected gradient component is larger. 0 never stops early, and None
            stops at a local minimum, to working precision.
        callback: Called with an `Iterate` after each step, or each epoch of mini-batches. It
            stops the run by returning True or raising `StopIteration`.
        history: Keep those iterates in `result.history`.
        progress: Show a progress bar; needs the `progress` extra.
        resume: A result of the same call to continue, for `maxiter` or `epochs` more.

    Raises:
        Interrupted: On Ctrl-C; a `KeyboardInterrupt` whose `result` is the run so far.
    """
    has_constraints = _has_constraints(constraints, batch_size)
    problem = _build_problem(f, x0, data, resume, False, has_constraints=has_constraints)
    box = (get_box if has_constraints else parse_bounds)(bounds, problem)
    objective = _select_objective_class(problem, rule, batch_size)(problem, box)
    settings = epochs, maxiter, gtol, callback, history, progress
    driver: Driver
    if has_constraints:
        driver = _build_constrained_driver(objective, constraints, data, rule, settings, resume)
    else:
        stepper = _build_stepper(objective, rule, batch_size, shuffle, rng, resume)
        driver = Driver(stepper, _build_options(stepper, *settings, resume), resume)
    return driver.run_to_completion(lambda result: result)


def least_squares(
    residuals: Function | Compiled,
    x0: Any,
    rule: StepRule | None = None,
    *,
    data: Any = None,
    sigma: Any = None,
    absolute_sigma: bool = False,
    loss: str = "linear",
    f_scale: float = 1.0,
    batch_size: int | None = None,
    epochs: int | None = None,
    shuffle: bool = True,
    rng: Any = None,
    bounds: Any = None,
    constraints: Any = None,
    maxiter: int | None = None,
    gtol: float | None = None,
    callback: Callable[[Iterate], Any] | None = None,
    history: bool = False,
    progress: bool = False,
    resume: Result | None = None,
) -> Fit:
    """Minimise half the sum of the squares of `residuals`, over its outputs and the data's rows.

    The default rule is `LevenbergMarquardt`. The other arguments are those of `minimize`, and:

    Args:
        sigma: The standard deviation of all residuals, of each row's, or of each one.
        absolute_sigma: Treat `sigma` as absolute. By default it gives relative weights, and the
            errors are scaled by the variance of the residuals.
        loss: "linear", or a robust loss: "huber", "soft_l1", "cauchy" or "arctan".
        f_scale: The magnitude of a weighted residual above which a robust loss downweights it.
    """
    has_constraints = _has_constraints(constraints, batch_size)
    problem = _build_problem(residuals, x0, data, resume, True, sigma, has_constraints)
    form = rule.form if isinstance(rule, LevenbergMarquardt) else None
    with np.errstate(all="ignore"):
        objective = FitObjective(
            problem, parse_bounds(bounds, problem), Loss(loss, f_scale), problem.sigma, form
        )
    settings = epochs, maxiter, gtol, callback, history, progress
    finalize = partial(Fit.from_result, objective=objective, absolute_sigma=bool(absolute_sigma))
    driver: Driver
    if has_constraints:
        driver = _build_constrained_driver(objective, constraints, data, rule, settings, resume)
        finalize = partial(finalize, get_active_jacobian=driver.get_active_jacobian)
    else:
        stepper = _build_stepper(objective, rule, batch_size, shuffle, rng, resume)
        driver = Driver(stepper, _build_options(stepper, *settings, resume), resume)
    return cast(Fit, driver.run_to_completion(finalize))


def root(
    equations: Any,
    x0: Any,
    *,
    data: Any = None,
    bounds: Any = None,
    maxiter: int | None = None,
    callback: Callable[[Iterate], Any] | None = None,
    history: bool = False,
    progress: bool = False,
    resume: Result | None = None,
) -> Result:
    """Solve `equations` from `x0`. The result is a success if every residual is 0 to rounding.

    `result.fun` is half the sum of the squared residuals, and `result.constraint_violation` is the
    largest residual. The other arguments are those of `minimize`.

    Args:
        equations: An `Eq`, an expression that should be 0, or a list of them; or a `Function` or
            a `Compiled`. There may be more or fewer equations than variables.
        x0: The start. Unless `equations` is a function, it is a dict whose keys are the variables.
    """
    system = parse_equations(equations, x0, data is not None, resume)
    function, data = bind_constants(system.function, data)
    problem = _build_problem(function, x0, data, resume, is_least_squares=True)
    with np.errstate(all="ignore"):
        objective = ResidualObjective(
            problem, parse_bounds(bounds, problem), Loss("linear", 1.0), None, None
        )
    stepper = FullBatchStepper(RootRule(), objective)
    # gtol=0 turns off the gradient tests, since the residuals decide.
    options = _build_options(stepper, None, maxiter, 0, callback, history, progress, resume)
    return RootDriver(system, stepper, options, resume).run_to_completion(lambda result: result)


def _has_constraints(constraints: Any, batch_size: int | None) -> bool:
    if constraints is None or (isinstance(constraints, list | tuple) and not constraints):
        return False
    if batch_size is not None:
        raise InputError("constraints need all the data at each step; leave out batch_size")
    return True


def _build_constrained_driver(
    objective: Objective,
    constraints: Any,
    data: Any,
    rule: Any,
    settings: _RunSettings,
    resume: Result | None,
) -> ConstrainedDriver:
    solver_options = get_solver_options(rule, objective)
    require_solver()
    with np.errstate(all="ignore"):
        constraint_set = build_constraint_set(constraints, objective.problem, data)
        program = NonlinearProgram(objective, constraint_set)
    stepper = FullBatchStepper(UnoRule(constraint_set.size, solver_options), objective)
    return ConstrainedDriver(program, stepper, _build_options(stepper, *settings, resume), resume)


def _build_problem(
    f: Any,
    x0: Any,
    data: Any,
    resume: Any,
    is_least_squares: bool,
    sigma: Any = None,
    has_constraints: bool = False,
) -> Problem:
    if not isinstance(f, Function | Compiled):
        raise InputTypeError(
            f"expected a Function or a Compiled, not {type(f).__name__}; wrap a SymPy expression "
            "as symjac.Function(expr, variables)"
        )
    if resume is not None and not isinstance(resume, Result):
        raise InputTypeError(f"resume must be an earlier result, not {type(resume).__name__}")
    if resume is not None:
        validate_variables(resume, f.variables)
        if x0 is None:
            x0 = dict(zip(f.variables, resume.values.values(), strict=True))
    compiled = f.compile() if isinstance(f, Function) else f
    if has_constraints:
        data = select_objective_data(compiled, data)
    return Problem(compiled, x0, data, is_least_squares, sigma)


def _select_objective_class(problem: Problem, rule: Any, batch_size: int | None) -> type[Objective]:
    if problem.streamed:
        return StreamedObjective
    if (
        problem.kernel_cache.backend == "numpy"
        and batch_size is None
        and is_pure_equation_rule(rule)
        and problem.kernel_cache.finite_gradient_implies_finite_value
    ):
        return GradientObjective
    return Objective


def _build_stepper(
    objective: Objective,
    rule: Any,
    batch_size: int | None,
    shuffle: bool,
    rng: Any,
    resume: Result | None,
) -> FullBatchStepper:
    row_count = objective.problem.row_count
    if batch_size is not None:
        batch_size = validate_count("batch_size", batch_size, 1)
        if row_count is None:
            raise InputError(
                "batch_size needs data; pass data={symbol: array} with one row per example"
            )
    if batch_size is None or row_count is None or batch_size >= row_count:
        return FullBatchStepper(
            _select_default_rule(objective) if rule is None else validate_rule(rule), objective
        )
    if rule is None:
        rule = AdaptiveDescent(_estimate_batch_rate(objective, row_count / batch_size, resume))
    if getattr(validate_rule(rule), "full_batch_only", False):
        raise InputError(
            f"{get_rule_name(rule)} needs all the data at each step; leave out batch_size, or use "
            "a first-order rule such as Momentum or Adam"
        )
    return MiniBatchStepper(rule, objective, batch_size, _create_generator(shuffle, rng, resume))


def _select_default_rule(objective: Objective) -> StepRule:
    if isinstance(objective, FitObjective):
        return LevenbergMarquardt()
    if objective.problem.x0.size <= MAX_SMALL_PROBLEM_SIZE:
        return Hybrid()
    return Newton() if objective.preferred_form == "sparse" else LBFGS()


def _estimate_batch_rate(objective: Objective, batch_count: float, resume: Result | None) -> float:
    """Return a learning rate from an average batch's curvature along the initial gradient."""
    if resume is None:
        x = objective.problem.x0
    else:
        x = resume.checkpoint["convergence_monitor"]["initial_point"]
    with np.errstate(all="ignore"):
        x = objective.project(x)
        gradient = objective.projected_gradient(x)
        probe_step = gradient * (-1e-3 * (inf_norm(x) or 1.0) / (inf_norm(gradient) or 1.0))
        probe_gradient = objective.projected_gradient(objective.project(x + probe_step))
        change_norm = l2_norm(probe_gradient - gradient)
    rate = 0.1 * math.sqrt(batch_count) * l2_norm(probe_step) / change_norm if change_norm else 1.0
    return rate if 0 < rate < math.inf else 1.0


def _create_generator(shuffle: bool, rng: Any, resume: Result | None) -> np.random.Generator | None:
    if resume is not None:
        rng_state = resume.checkpoint["iteration_state"]["rng_state"]
        if rng_state is None:
            return None
        bit_generator_class = getattr(np.random, rng_state["bit_generator"])
        return np.random.Generator(bit_generator_class())
    try:
        return np.random.default_rng(rng) if shuffle else None
    except TypeError, ValueError:
        raise InputError(f"rng must be a seed of 0 or more or a Generator, not {rng!r}") from None


def _build_options(
    stepper: FullBatchStepper,
    epochs: int | None,
    maxiter: int | None,
    gtol: float | None,
    callback: Any,
    history: bool,
    progress: bool,
    resume: Result | None,
) -> RunOptions:
    if callback is not None and not callable(callback):
        raise InputTypeError(f"callback must be callable, not {callback!r}")
    steps_per_epoch = stepper.steps_per_epoch
    steps_into_epoch = 0 if resume is None else resume.nit % steps_per_epoch
    limits = [] if maxiter is None else [validate_count("maxiter", maxiter, 0)]
    if epochs is not None:
        limits.append(
            max(validate_count("epochs", epochs, 0) * steps_per_epoch - steps_into_epoch, 0)
        )
    default_limit = (
        max(math.ceil(_DEFAULT_MAX_STEPS / steps_per_epoch), _MIN_DEFAULT_EPOCHS) * steps_per_epoch
        - steps_into_epoch
    )
    gtol = None if gtol is None else validate_number("gtol", gtol, at_least=0)
    return RunOptions(
        min(limits, default=default_limit), bool(limits), gtol, callback, history, progress
    )
