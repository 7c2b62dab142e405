"""Adam."""

import sympy as sp

from symjac.optimize.learning_rate import Schedule, step
from symjac.optimize.rules.equation import EquationRule, g, gamma, theta
from symjac.optimize.rules.setting import EquationSetting

beta_1, beta_2, epsilon, m, v, m_hat, v_hat = sp.symbols(
    "beta_1 beta_2 epsilon m v mhat vhat", real=True
)


class Adam(EquationRule):
    """Algorithm 1 of Kingma and Ba (2015), as in PyTorch and Optax.

    m and v are running means of g and g². With m̂ and v̂ corrected for their start at zero,
    θ ← θ − γm̂ / (√v̂ + ε).
    """

    beta1 = EquationSetting(beta_1, at_least=0, below=1)
    beta2 = EquationSetting(beta_2, at_least=0, below=1)
    eps = EquationSetting(epsilon, at_least=0)

    def __init__(
        self, lr: Schedule = 0.001, beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-8
    ) -> None:
        super().__init__(
            {
                m: beta_1 * m + (1 - beta_1) * g,
                v: beta_2 * v + (1 - beta_2) * g**2,
                m_hat: m / (1 - beta_1 ** (step + 1)),
                v_hat: v / (1 - beta_2 ** (step + 1)),
                theta: theta - gamma * m_hat / (sp.sqrt(v_hat) + epsilon),
            },
            lr,
            state={m: 0, v: 0},
            settings={beta_1: beta1, beta_2: beta2, epsilon: eps},
        )
