"""The inner loop of an equation rule, which runs many steps between the driver's checks."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from symjac.optimize.objective import Objective
from symjac.optimize.rules.equation import EquationRule
from symjac.optimize.rules.protocol import State
from symjac.optimize.validation import Array, IndexArray, inf_norm
lazy from symjac.optimize.inner_loop.native_loop import run_native_loop


class Batches(NamedTuple):
    """A sequence of mini-batches: step k takes `order[k * size : (k + 1) * size]`."""

    order: IndexArray
    size: int


def run_inner_loop(
    rule: EquationRule,
    objective: Objective,
    x: Array,
    state: State,
    rates: Array,
    batches: Batches | None = None,
    early_exit_gtol: float = -1.0,
) -> tuple[Array, State]:
    """Take a step for each of `rates`, projecting onto `objective.box`, and count the evaluations.

    Without `batches`, return early at the first new point that is not finite, or whose projected
    gradient has an infinity norm of at most `early_exit_gtol`. The returned state's "step" includes
    the steps taken. `x` and `state` are not modified, because the driver may roll back to them.
    """
    if objective.problem.kernel_cache.backend == "native":
        result = run_native_loop(rule, objective, x, state, rates, batches, early_exit_gtol)
        if result is not None:
            return result
    update, settings, box = rule.get_update_kernel(), tuple(rule.settings.values()), objective.box
    if box is not None:
        update = _add_projection(update, box.project)
    shape, state_variables, step_number = x.shape, state["state_variables"], float(state["step"])
    if batches is None:
        gradient, end_step_number = objective.evaluate_cached(x)[1], step_number + len(rates)
        for rate in rates.tolist():
            x, *state_variables = update(
                x, gradient, rate, step_number, *state_variables, *settings
            )
            step_number += 1
            if step_number == end_step_number:  # The driver evaluates the last point.
                break
            projected_gradient = gradient = objective.compute_loop_gradient(x)
            if box is not None and early_exit_gtol >= 0:
                projected_gradient = np.where(box.get_free_mask(x, gradient), gradient, 0.0)
            if not early_exit_gtol < inf_norm(projected_gradient) < math.inf:
                break
    else:
        batch_gradient, (order, size), start = objective.get_batch_gradient_kernel(), batches, 0
        for rate in rates.tolist():
            end = start + size
            gradient = batch_gradient(x, order[start:end])
            start = end
            x, *state_variables = update(
                x, gradient, rate, step_number, *state_variables, *settings
            )
            step_number += 1
        objective.counts.derivatives += len(rates)
    return rule.finalize_steps(x, state_variables, state, int(step_number) - state["step"], shape)


def _add_projection(
    update: Callable[..., Any], project: Callable[[Array], Array]
) -> Callable[..., Any]:
    def update_and_project(*arguments: Any) -> tuple[Any, ...]:
        x, *state_variables = update(*arguments)
        return project(x), *state_variables

    return update_and_project
