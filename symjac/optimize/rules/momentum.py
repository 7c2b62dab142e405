"""Gradient descent with momentum: the heavy ball."""

import sympy as sp

from symjac.optimize.learning_rate import Schedule
from symjac.optimize.rules.equation import EquationRule, g, gamma, theta
from symjac.optimize.rules.setting import EquationSetting

alpha, change, previous = sp.symbols("alpha Delta theta_prev", real=True)


class Momentum(EquationRule):
    """θᵢ₊₁ = θᵢ − γᵢg + α(θᵢ − θᵢ₋₁), with α = `momentum` (Polyak, 1964).

    PyTorch and Optax accumulate gradients instead of steps. The two forms agree while the rate is
    constant and no bound is active.
    """

    momentum = EquationSetting(alpha, at_least=0, below=1)

    def __init__(self, lr: Schedule = 0.01, momentum: float = 0.9) -> None:
        super().__init__(
            {change: theta - previous, previous: theta, theta: theta - gamma * g + alpha * change},
            lr,
            state={previous: theta},
            settings={alpha: momentum},
        )
