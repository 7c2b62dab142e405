"""Gradient descent with an adaptive step size."""

import math

import numpy as np

from symjac.optimize.learning_rate import Schedule
from symjac.optimize.objective import Objective
from symjac.optimize.rules.equation import EquationRule, g, gamma, theta
from symjac.optimize.rules.protocol import State
from symjac.optimize.rules.setting import Setting
from symjac.optimize.validation import Array, inf_norm, validate_number


class AdaptiveDescent(EquationRule):
    """θ ← θ − γg. If f decreases, accept the step and grow γ; otherwise reject it and shrink γ.

    γ is `lr` times the product of the factors so far. With mini-batches, a whole epoch is accepted
    or rejected by the loss on all the data. This is the heuristic in section 7.1.1 of Deisenroth,
    Faisal and Ong, *Mathematics for Machine Learning*.
    """

    grow = Setting(validate_number, at_least=1)
    shrink = Setting(validate_number, above=0, below=1)

    def __init__(self, lr: Schedule = 0.01, grow: float = 1.2, shrink: float = 0.5) -> None:
        super().__init__({theta: theta - gamma * g}, lr)
        self.grow, self.shrink = grow, shrink

    def init(self, x: Array) -> State:
        return {**super().init(x), "rate_factor": 1.0}

    def get_rates(self, state: State, step_count: int) -> Array:
        return super().get_rates(state, step_count) * float(state["rate_factor"])

    def step(self, x: Array, state: State, objective: Objective) -> tuple[Array, State]:
        trial, state = super().step(x, state, objective)
        return self.accept_or_reject(x, objective.project(trial), state, objective)

    def accept_or_reject(
        self, x: Array, trial: Array, state: State, objective: Objective
    ) -> tuple[Array, State]:
        """Return `trial`, reached by one step or one epoch, if it decreases f, or else `x`."""
        is_unchanged = np.array_equal(trial, x)
        if is_unchanged and not isinstance(self.lr, float):  # A schedule may be zero temporarily.
            return x, {**state, "rejected": None}
        value, trial_value = objective(x), objective(trial)
        if (
            -math.inf < trial_value < value
            and inf_norm(objective.projected_gradient(trial)) < math.inf
        ):
            factor = state["rate_factor"] * self.grow
            return trial, {**state, "rate_factor": factor, "rejected": None, "exhausted": False}
        factor = state["rate_factor"] * self.shrink
        return x, {**state, "rate_factor": factor, "rejected": trial, "exhausted": is_unchanged}
