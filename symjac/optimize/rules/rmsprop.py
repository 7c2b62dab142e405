"""RMSProp."""

import sympy as sp

from symjac.optimize.learning_rate import Schedule
from symjac.optimize.rules.equation import EquationRule, g, gamma, theta
from symjac.optimize.rules.setting import EquationSetting

epsilon, rho, s = sp.symbols("epsilon rho s", real=True)


class RMSProp(EquationRule):
    """s ← ρs + (1 − ρ)g², then θ ← θ − γg / (√s + ε), with ρ = `decay` (Tieleman and Hinton, 2012).

    Optax puts ε under the root unless it is given `eps_in_sqrt=False`.
    """

    decay = EquationSetting(rho, at_least=0, below=1)
    eps = EquationSetting(epsilon, at_least=0)

    def __init__(self, lr: Schedule = 0.001, decay: float = 0.9, eps: float = 1e-8) -> None:
        super().__init__(
            {s: rho * s + (1 - rho) * g**2, theta: theta - gamma * g / (sp.sqrt(s) + epsilon)},
            lr,
            state={s: 0},
            settings={rho: decay, epsilon: eps},
        )
