"""Nesterov's accelerated gradient."""

import sympy as sp

from symjac.optimize.learning_rate import Schedule
from symjac.optimize.rules.equation import EquationRule, g, gamma, theta
from symjac.optimize.rules.setting import EquationSetting

alpha, v = sp.symbols("alpha v", real=True)


class Nesterov(EquationRule):
    """v ← αv + g, then θ ← θ − γ(g + αv), with α = `momentum`.

    θ is the look-ahead point of Sutskever et al. (2013), as in PyTorch's and Optax's SGD with
    `nesterov=True`.
    """

    momentum = EquationSetting(alpha, at_least=0, below=1)

    def __init__(self, lr: Schedule = 0.01, momentum: float = 0.9) -> None:
        super().__init__(
            {v: alpha * v + g, theta: theta - gamma * (g + alpha * v)},
            lr,
            state={v: 0},
            settings={alpha: momentum},
        )
