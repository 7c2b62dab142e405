"""The constrained CUTEst problems of the reference file."""

from typing import NamedTuple

import numpy as np
import sympy as sp

import symjac as sj


class ConstrainedCase(NamedTuple):
    """`equalities` are 0 and `inequalities` are at least 0."""

    name: str
    variables: tuple
    objective: sp.Expr
    equalities: list
    inequalities: list
    lower: np.ndarray
    upper: np.ndarray
    x0: np.ndarray
    minima: list

    def reverse_variables(self):
        fields = ("variables", "lower", "upper", "x0")
        return self._replace(**{name: getattr(self, name)[::-1] for name in fields})

    def build_solver(self, scale=1, backend="numpy"):
        """Return `solve(x0)`, which minimises `scale` times the objective."""
        objective = self.objective if scale == 1 else sp.Mul(scale, self.objective, evaluate=False)
        f = sj.Function(objective, self.variables).compile(backend)
        constraints = [sp.Eq(expr, 0, evaluate=False) for expr in self.equalities]
        constraints += [sp.Ge(expr, 0, evaluate=False) for expr in self.inequalities]
        bounds = None
        if np.isfinite([self.lower, self.upper]).any():
            bounds = list(zip(self.lower.tolist(), self.upper.tolist(), strict=True))
        return lambda x0: sj.minimize(f, x0, bounds=bounds, constraints=constraints)

    def is_known_minimum(self, value):
        return any(abs(value - minimum) <= 1e-6 * max(1, abs(minimum)) for minimum in self.minima)


def build_constrained_case(case):
    """Parse a `case` of the reference file, whose formulas are strings."""
    return ConstrainedCase(
        case["name"],
        sp.symbols(f"x1:{case['n'] + 1}"),
        sp.sympify(case["objective"]),
        list(map(sp.sympify, case["equalities"])),
        list(map(sp.sympify, case["inequalities"])),
        np.array([-np.inf if limit is None else limit for limit in case["lower"]], float),
        np.array([np.inf if limit is None else limit for limit in case["upper"]], float),
        np.array(case["x0"], float),
        case["minima"],
    )
