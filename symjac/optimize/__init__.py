"""Minimisation and fitting: one driver, and step rules that plug into it."""

from symjac.optimize.api import least_squares, minimize, root
from symjac.optimize.constraints.constraint import Constraint
from symjac.optimize.constraints.lagrangian import lagrangian
from symjac.optimize.fitting.fit import Estimate, Fit
from symjac.optimize.history import History
from symjac.optimize.learning_rate import step
from symjac.optimize.objective import Objective
from symjac.optimize.result import Interrupted, Iterate, Result
from symjac.optimize.rules.adagrad import AdaGrad
from symjac.optimize.rules.adam import Adam
from symjac.optimize.rules.adaptive_descent import AdaptiveDescent
from symjac.optimize.rules.equation import EquationRule
from symjac.optimize.rules.gradient_descent import GradientDescent
from symjac.optimize.rules.hybrid import Hybrid
from symjac.optimize.rules.lbfgs import LBFGS
from symjac.optimize.rules.levenberg_marquardt import LevenbergMarquardt
from symjac.optimize.rules.momentum import Momentum
from symjac.optimize.rules.nesterov import Nesterov
from symjac.optimize.rules.newton import Newton
from symjac.optimize.rules.protocol import StepRule
from symjac.optimize.rules.rmsprop import RMSProp
from symjac.pickling import register_reducer, set_public_module

__all__ = [
    "LBFGS",
    "AdaGrad",
    "Adam",
    "AdaptiveDescent",
    "Constraint",
    "EquationRule",
    "Estimate",
    "Fit",
    "GradientDescent",
    "History",
    "Hybrid",
    "Interrupted",
    "Iterate",
    "LevenbergMarquardt",
    "Momentum",
    "Nesterov",
    "Newton",
    "Objective",
    "RMSProp",
    "Result",
    "StepRule",
    "lagrangian",
    "least_squares",
    "minimize",
    "root",
    "step",
]

for _name in __all__:
    if _name != "step":
        set_public_module(globals()[_name])
for _class in (Constraint, Estimate, Fit, History, Iterate, Result):
    register_reducer(_class)
