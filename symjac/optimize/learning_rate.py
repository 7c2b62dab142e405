"""Learning rates that are constant or depend on the step number."""

from collections.abc import Callable
from typing import Any

import numpy as np
import sympy as sp

from symjac.codegen.numpy.backend import compile_elementwise
from symjac.errors import InputError
from symjac.optimize.validation import Array, copy_as_float64, validate_number

#: The number of steps already taken, for use in a learning rate or a rule's equations.
step = sp.Symbol("step", integer=True, nonnegative=True)

type Schedule = float | sp.Expr | Callable[[int], float]


def validate_schedule(name: str, lr: Any) -> Schedule:
    """Return `lr` as a positive float, an expression in `step`, or a callable."""
    if isinstance(lr, sp.Expr) and not isinstance(lr, sp.Lambda) and lr.free_symbols:
        unknown = sorted(map(str, lr.free_symbols - {step}))
        if unknown:
            raise InputError(
                f"{name} may depend only on symjac.step, but it has the symbol {', '.join(unknown)}"
            )
        return lr
    return lr if callable(lr) else validate_number(name, lr, above=0)


def evaluate_schedule(lr: Schedule, first_step: int, step_count: int) -> Array:
    """Return the learning rates of `step_count` consecutive steps, from `first_step`."""
    if isinstance(lr, float):
        return np.full(step_count, lr)
    if isinstance(lr, sp.Expr) and not isinstance(lr, sp.Lambda):
        rates = np.empty(step_count)
        (rates[:],) = compile_elementwise((lr,), (step,))(
            np.arange(first_step, first_step + step_count, dtype=np.float64)
        )
    else:
        rates = copy_as_float64(
            "lr's results", [lr(k) for k in range(first_step, first_step + step_count)]
        )
        if rates.ndim != 1:
            raise InputError(f"lr must give one number for a step, not shape {rates.shape[1:]}")
    invalid = np.flatnonzero(~(np.isfinite(rates) & (rates >= 0)))
    if invalid.size:
        raise InputError(
            f"lr is {rates[invalid[0]]:g} at step {first_step + invalid[0]}; it must be "
            "finite and not negative, and steps are counted from 0"
        )
    return rates
