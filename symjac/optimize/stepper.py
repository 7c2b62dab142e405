"""Steppers, which apply a rule to all the data or to epochs of mini-batches."""

import math
from typing import Any, NamedTuple

import numpy as np

from symjac.errors import InputError
from symjac.optimize.immutable import copy_state
from symjac.optimize.inner_loop.python_loop import Batches, run_inner_loop
from symjac.optimize.objective import Objective
from symjac.optimize.rules.equation import EquationRule
from symjac.optimize.rules.protocol import StepRule
from symjac.optimize.validation import Array, IndexArray, copy_as_float64

# The stored name of each field of `IterationState`.
_CHECKPOINT_KEYS = ("point", "rule_state", "iteration", "epoch_start_point", "rng_state")


class IterationState(NamedTuple):
    """Everything that the next step depends on, as plain data."""

    x: Array
    rule_state: Any
    nit: int
    #: With mini-batches, the point and the generator's state at the start of the epoch.
    epoch_start_point: Array | None = None
    rng_state: dict[str, Any] | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under the keys that a checkpoint stores."""
        return dict(zip(_CHECKPOINT_KEYS, self, strict=True))

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> IterationState:
        return cls(*(fields[key] for key in _CHECKPOINT_KEYS))


def is_pure_equation_rule(rule: Any) -> bool:
    """Return True if `rule` only applies its equations, and so reads only gradients."""
    return isinstance(rule, EquationRule) and type(rule).step is EquationRule.step


class FullBatchStepper:
    """Steps on all the data. The driver checks the run between epochs, here after each step."""

    steps_per_epoch = 1

    def __init__(self, rule: StepRule, objective: Objective) -> None:
        self.rule = rule
        self.objective = objective
        #: Whether the inner loop can run many steps without returning to the driver.
        self.is_fused = is_pure_equation_rule(rule)

    def create_state(self, x: Array) -> IterationState:
        return IterationState(x, self.rule.init(x.copy()), 0)

    def take_steps(
        self, state: IterationState, max_steps: int, early_exit_gtol: float
    ) -> IterationState:
        """Take 1 to `max_steps` steps. Stop once the gradient norm is <= `early_exit_gtol`."""
        rule = self.rule
        if self.is_fused and isinstance(rule, EquationRule):
            rates = rule.get_rates(state.rule_state, max_steps)
            x, rule_state = run_inner_loop(
                rule,
                self.objective,
                state.x,
                state.rule_state,
                rates,
                early_exit_gtol=early_exit_gtol,
            )
            return IterationState(
                x, rule_state, state.nit + rule_state["step"] - state.rule_state["step"]
            )
        return IterationState(
            *self._apply_rule(state.x, state.rule_state, self.objective), state.nit + 1
        )

    def _apply_rule(self, x: Array, rule_state: Any, objective: Objective) -> tuple[Array, Any]:
        # The copy lets a rule update x in place without modifying the history.
        returned = self.rule.step(x.copy(), rule_state, objective)
        if (
            not isinstance(returned, tuple)
            or len(returned) != 2
            or np.shape(returned[0]) != x.shape
        ):
            raise InputError(
                f"{type(self.rule).__name__}.step must return (x, state) with x of shape {x.shape}"
            )
        point = copy_as_float64(f"the x from {type(self.rule).__name__}.step", returned[0])
        return objective.project(point), returned[1]


class MiniBatchStepper(FullBatchStepper):
    """Steps on mini-batches. Each epoch visits each row once."""

    def __init__(
        self,
        rule: StepRule,
        objective: Objective,
        batch_size: int,
        generator: np.random.Generator | None,
    ) -> None:
        super().__init__(rule, objective)
        self.row_count = objective.problem.row_count or 0
        self.batch_size = batch_size
        self.steps_per_epoch = math.ceil(self.row_count / batch_size)
        self.generator = generator
        self._accept_or_reject = getattr(rule, "accept_or_reject", None)
        self._uses_inner_loop = self.is_fused or (
            self._accept_or_reject is not None and isinstance(rule, EquationRule)
        )
        self._cached_order: tuple[Any, IndexArray, Any] | None = None

    def create_state(self, x: Array) -> IterationState:
        return (
            super().create_state(x)._replace(epoch_start_point=x, rng_state=self._get_rng_state())
        )

    def take_steps(
        self, state: IterationState, max_steps: int, early_exit_gtol: float
    ) -> IterationState:
        """Take `max_steps` steps, or the rest of the epoch if that is fewer."""
        steps_into_epoch = state.nit % self.steps_per_epoch
        step_count = min(max_steps, self.steps_per_epoch - steps_into_epoch)
        order, next_rng_state = self._get_row_order(state.rng_state)
        batch_size, rule, (x, rule_state, *_) = self.batch_size, self.rule, state
        order = order[steps_into_epoch * batch_size : (steps_into_epoch + step_count) * batch_size]
        if self._uses_inner_loop and isinstance(rule, EquationRule):
            rates = rule.get_rates(rule_state, step_count)
            x, rule_state = run_inner_loop(
                rule, self.objective, x, rule_state, rates, Batches(order, batch_size)
            )
        else:
            rule_state = copy_state(rule_state)  # An interrupt must leave `state` intact.
            for start in range(0, order.size, batch_size):
                x, rule_state = self._apply_rule(
                    x, rule_state, self.objective.select_batch(order[start : start + batch_size])
                )
        if steps_into_epoch + step_count < self.steps_per_epoch:
            return state._replace(x=x, rule_state=rule_state, nit=state.nit + step_count)
        if self._accept_or_reject is not None:
            x, rule_state = self._accept_or_reject(
                state.epoch_start_point, x, rule_state, self.objective
            )
        return IterationState(x, rule_state, state.nit + step_count, x, next_rng_state)

    def _get_row_order(self, rng_state: Any) -> tuple[IndexArray, Any]:
        """Return the epoch's row order, and the generator's state after drawing it."""
        if self._cached_order is None or self._cached_order[0] is not rng_state:
            self._cached_order = None  # An order has one entry per row, so keep only one.
            if self.generator is None:
                order = np.arange(self.row_count, dtype=np.intp)
            else:
                self.generator.bit_generator.state = rng_state
                order = self.objective.problem.draw_row_order(self.generator)
            self._cached_order = (rng_state, order, self._get_rng_state())
        return self._cached_order[1:]

    def _get_rng_state(self) -> dict[str, Any] | None:
        return None if self.generator is None else dict(self.generator.bit_generator.state)
