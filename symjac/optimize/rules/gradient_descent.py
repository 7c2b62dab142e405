"""Plain gradient descent."""

from symjac.optimize.learning_rate import Schedule
from symjac.optimize.rules.equation import EquationRule, g, gamma, theta


class GradientDescent(EquationRule):
    """θ ← θ − γg.

    On a quadratic it diverges once `lr` is above 2 over the Hessian's largest eigenvalue.
    """

    def __init__(self, lr: Schedule = 0.01) -> None:
        super().__init__({theta: theta - gamma * g}, lr)
