"""How often the default rule succeeds on unconstrained problems, and whether it is right to.

Run as `python -m tests.benchmarks.status`. It needs the reference files. Each success is checked
with CasADi's derivatives.
"""

import json

import casadi
import numpy as np

from tests.benchmarks.constraints import build_casadi_problem, count_outcomes
from tests.conftest import REFERENCE
from tests.optimize.constraints.cutest import build_constrained_case


def classify_point(case, point):
    """Return "minimum", "saddle", "not KKT" or "not differentiable"."""
    x, f, _ = build_casadi_problem(case).values()
    derivatives = casadi.Function("derivatives", [x], casadi.hessian(f, x))(point)
    hessian, gradient = derivatives[0].full(), derivatives[1].full().ravel()
    is_free = ~((point <= case.lower) & (gradient >= 0) | (point >= case.upper) & (gradient <= 0))
    hessian, gradient = hessian[np.ix_(is_free, is_free)], gradient[is_free]
    if not np.isfinite([*hessian.flat, *gradient]).all():
        return "not differentiable"
    # Where the curvature is large, the gradient at the nearest float is too.
    rounding_error = 16 * np.finfo(float).eps * np.abs(hessian) @ np.abs(point[is_free])
    if (np.abs(gradient) > 1e-6 + rounding_error).any():
        return "not KKT"
    lowest = np.linalg.eigvalsh(hessian).min(initial=0)
    return "saddle" if lowest < -1e-6 * np.abs(hessian).max(initial=1) else "minimum"


if __name__ == "__main__":
    records = json.loads((REFERENCE / "unconstrained.json").read_text())
    cases = list(map(build_constrained_case, records))
    reversed_cases = [case.reverse_variables() for case in cases]
    print(f"CUTEst, {len(cases)} problems with at most bounds (target: 321, no false success)")
    count_outcomes("as given", cases, 1, 1, classify_point)
    count_outcomes("reversed, × 1e-6", reversed_cases, 1e-6, 1, classify_point)
    count_outcomes("reversed, × 1e6", reversed_cases, 1e6, 1, classify_point)
    count_outcomes("start × 10", cases, 1, 10, classify_point)
