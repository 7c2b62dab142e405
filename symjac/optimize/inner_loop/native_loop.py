"""Advances an equation rule in machine code, fused with the gradient and the batch's gather."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from symjac.codegen.llvm.backend import schedule_loop_nest
from symjac.codegen.numpy.backend import build_scalar_program
from symjac.data.chunk_evaluator import has_variable_dependent_index
from symjac.lowering.method import Method
from symjac.optimize.inner_loop.llvm_kernel import StepLoopSpec, build_step_loop_kernel
from symjac.optimize.objective import Objective
from symjac.optimize.rules.equation import EquationRule
from symjac.optimize.rules.protocol import State
from symjac.optimize.validation import Array, IndexArray
from symjac.runtime.kernel_cache import KernelCache

# With more variables than this, a mini-batch's matrix products are faster in BLAS.
_MAX_VARIABLES_WITHOUT_BLAS = 2048
_LOOP_KERNELS: WeakKeyDictionary[KernelCache, dict[Any, Callable[..., Any] | None]] = (
    WeakKeyDictionary()
)


def run_native_loop(
    rule: EquationRule,
    objective: Objective,
    x: Array,
    state: State,
    rates: Array,
    batches: tuple[IndexArray, int] | None,
    early_exit_gtol: float,
) -> tuple[Array, State] | None:
    """Run `run_inner_loop` natively. Return None, with no effect, if it cannot be compiled."""
    kernel = _get_loop_kernel(rule, objective, batches[1] if batches else None)
    if kernel is None:
        return None
    gradient = np.empty_like(x) if batches else objective.gradient(x)
    x, *state_variables = (np.array(array, np.float64) for array in (x, *state["state_variables"]))
    bounds = () if objective.box is None else (objective.box.lower, objective.box.upper)
    trailing_arguments = (
        float(early_exit_gtol),
        gradient,
        *state_variables,
        *rule.settings.values(),
        *map(np.array, bounds),
    )

    def run_kernel(rates: Array, first_step: int, *batch_arguments: Any) -> int:
        arguments = objective.problem.arguments
        return int(
            kernel(
                x,
                *arguments,
                *batch_arguments,
                np.ascontiguousarray(rates),
                float(first_step),
                *trailing_arguments,
            )
        )

    if batches is None:
        step_count = run_kernel(rates, state["step"])
        objective.counts.add(step_count - 1)  # The driver evaluates the last point.
    else:
        order, batch_size = batches
        step_count = min(len(order) // batch_size, len(rates))
        run_kernel(
            rates[:step_count], state["step"], order[: step_count * batch_size], float(batch_size)
        )
        if step_count < len(rates):  # An epoch's last batch may be shorter.
            last_batch = order[step_count * batch_size :]
            step_count += run_kernel(
                rates[step_count:], state["step"] + step_count, last_batch, float(len(last_batch))
            )
        objective.counts.derivatives += step_count
    return rule.finalize_steps(x, state_variables, state, step_count, x.shape)


def _get_loop_kernel(
    rule: EquationRule, objective: Objective, batch_size: int | None
) -> Callable[..., Any] | None:
    problem = objective.problem
    # These need Python at each step: for a fit's losses, to read data, and to check indices.
    if (
        type(objective) is not Objective
        or problem.streamed
        or has_variable_dependent_index(problem.kernel_cache)
    ):
        return None
    kernel_cache = problem.kernel_cache if batch_size is None else problem.batch_kernel_cache
    uses_blas = batch_size is None or problem.x0.size > _MAX_VARIABLES_WITHOUT_BLAS
    options = objective.box is not None, batch_size == 1
    kernels = _LOOP_KERNELS.setdefault(kernel_cache, {})
    key = rule.updates, rule.arguments, uses_blas, options
    if key not in kernels:
        method = Method.VALUE_AND_GRADIENT if batch_size is None else Method.GRADIENT
        program = kernel_cache.get_program(method)
        gradient = schedule_loop_nest(program, uses_blas)
        update = schedule_loop_nest(build_scalar_program(rule.updates, rule.arguments))
        if gradient is None or update is None:
            kernels[key] = None
        else:
            kernels[key] = build_step_loop_kernel(StepLoopSpec(gradient, update, *options))
    return kernels[key]
