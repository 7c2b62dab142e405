"""Exact Jacobians from SymPy, fast compiled callables, and optimisers that use them."""

import sys

from symjac.codegen.llvm.settings import configure_native
from symjac.errors import SymjacError
from symjac.frontend.array_comprehension import vector
from symjac.frontend.cholesky import cholesky
from symjac.function import Function, gradient, hessian, jacobian
from symjac.gradient_check import check_gradient
from symjac.pickling import StoredModuleFinder, set_public_module
from symjac.polynomial import polynomial
from symjac.runtime.compiled import Compiled

# These modules take more than a third of the import time, so they load on first use.
lazy from symjac.display.latex.export import export_latex
lazy from symjac.display.plots import plot_convergence, plot_fit, plot_paths, plot_sparsity
lazy from symjac.optimize import (
    LBFGS,
    AdaGrad,
    Adam,
    AdaptiveDescent,
    Constraint,
    EquationRule,
    Estimate,
    Fit,
    GradientDescent,
    History,
    Hybrid,
    Interrupted,
    Iterate,
    LevenbergMarquardt,
    Momentum,
    Nesterov,
    Newton,
    Objective,
    Result,
    RMSProp,
    StepRule,
    lagrangian,
    least_squares,
    minimize,
    root,
    step,
)

__all__ = [
    "LBFGS",
    "AdaGrad",
    "Adam",
    "AdaptiveDescent",
    "Compiled",
    "Constraint",
    "EquationRule",
    "Estimate",
    "Fit",
    "Function",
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
    "SymjacError",
    "check_gradient",
    "cholesky",
    "configure_native",
    "export_latex",
    "gradient",
    "hessian",
    "jacobian",
    "lagrangian",
    "least_squares",
    "minimize",
    "plot_convergence",
    "plot_fit",
    "plot_paths",
    "plot_sparsity",
    "polynomial",
    "root",
    "step",
    "vector",
]

# The names that load on first use get their public module where they are defined.
for _export in (
    *(Compiled, Function, SymjacError, check_gradient, configure_native),
    *(gradient, hessian, jacobian, polynomial, vector),
):
    set_public_module(_export)
sys.meta_path.append(StoredModuleFinder)
del _export, set_public_module, StoredModuleFinder, sys
