"""AdaGrad."""

import sympy as sp

from symjac.optimize.learning_rate import Schedule
from symjac.optimize.rules.equation import EquationRule, g, gamma, theta
from symjac.optimize.rules.setting import EquationSetting

epsilon, s = sp.symbols("epsilon s", real=True)


class AdaGrad(EquationRule):
    """s ← s + g², then θ ← θ − γg / (√s + ε) (Duchi, Hazan and Singer, 2011).

    Optax puts ε under the root and starts s at 0.1.
    """

    eps = EquationSetting(epsilon, at_least=0)

    def __init__(self, lr: Schedule = 0.01, eps: float = 1e-10) -> None:
        super().__init__(
            {s: s + g**2, theta: theta - gamma * g / (sp.sqrt(s) + epsilon)},
            lr,
            state={s: 0},
            settings={epsilon: eps},
        )
