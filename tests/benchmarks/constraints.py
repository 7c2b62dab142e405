"""Constrained problems, against CasADi with IPOPT.

Run as `python -m tests.benchmarks.constraints [solved] [resolve] [cart_pole]`. The first two need
the reference files. `solved` counts the problems solved, and checks each success with CasADi's
derivatives and multipliers from non-negative least squares.
"""

import functools
import json
import operator
import runpy
import sys
from collections import Counter
from pathlib import Path
from statistics import geometric_mean, median

import casadi
import numpy as np
import sympy as sp
from scipy import linalg, optimize

import symjac as sj
from tests.benchmarks.timing import (
    format_duration,
    measure_peak_memory,
    print_report,
    time_cold_call,
    time_per_call,
)
from tests.conftest import REFERENCE
from tests.optimize.constraints.cutest import build_constrained_case

CART_POLE = runpy.run_path(str(Path(__file__).resolve().parents[2] / "docs/examples/cart_pole.py"))
QUIET_IPOPT = {
    "print_time": False,
    "show_eval_warnings": False,
    "ipopt.print_level": 0,
    "ipopt.sb": "yes",
}
CASADI_FUNCTIONS = {
    "Add": lambda *terms: functools.reduce(operator.add, terms),
    "Mul": lambda *factors: functools.reduce(operator.mul, factors),
    "Pow": operator.pow,
    "Abs": casadi.fabs,
    "StrictLessThan": operator.lt,
    "StrictGreaterThan": operator.gt,
    "LessThan": operator.le,
    "GreaterThan": operator.ge,
    "And": lambda *conditions: functools.reduce(casadi.logic_and, conditions),
    "ExprCondPair": lambda value, condition: (value, condition),
    "Piecewise": lambda *pairs: functools.reduce(
        lambda other, pair: casadi.if_else(pair[1], pair[0], other), pairs[::-1], 0
    ),
}


@functools.cache
def load_cases():
    cases = json.loads((REFERENCE / "constrained.json").read_text())
    return list(map(build_constrained_case, cases))


def build_casadi_problem(case):
    """Return `case` in SX, with common subexpressions shared."""
    x = casadi.SX.sym("x", len(case.variables))
    symbols = dict(zip(case.variables, casadi.vertsplit(x), strict=True))

    @functools.cache
    def convert(expr):
        if expr.is_Symbol:
            return symbols[expr]
        if not expr.args:
            return casadi.SX(1.0 if expr is sp.true else float(expr))
        name = type(expr).__name__
        return (CASADI_FUNCTIONS.get(name) or getattr(casadi, name))(*map(convert, expr.args))

    rows = map(convert, [*case.equalities, *case.inequalities])
    return {"x": x, "f": convert(case.objective), "g": casadi.vertcat(*rows)}


def build_checker(case):
    """Return a function that classifies a point as "minimum", "saddle", "not KKT" and so on."""
    problem, equality_count = build_casadi_problem(case), len(case.equalities)
    x, f, g = problem.values()
    weights = casadi.SX.sym("weights", g.shape[0])
    first_order = casadi.Function("first", [x], [casadi.gradient(f, x), g, casadi.jacobian(g, x)])
    hessian = casadi.Function(
        "second", [x, weights], [casadi.hessian(f - casadi.dot(weights, g), x)[0]]
    )

    def classify_point(point):
        gradient, values, jacobian = (array.full() for array in first_order(point))
        gradient, values, identity = gradient.ravel(), values.ravel(), np.eye(point.size)
        slacks = np.concatenate([values, point - case.lower, case.upper - point])
        is_equality = np.arange(slacks.size) < equality_count
        if (np.where(is_equality, -abs(slacks), slacks) < -1e-6).any():
            return "not KKT"
        normals = np.vstack([jacobian, identity, -identity])
        is_active = is_equality | (slacks <= 1e-6)
        matrix = np.vstack([normals[is_active], -normals[is_equality]]).T
        if not (np.isfinite(matrix).all() and np.isfinite(gradient).all()):
            return "not differentiable"
        norms = np.linalg.norm(matrix, axis=0) + 1e-300
        multipliers = np.zeros(slacks.size)
        if matrix.size:
            solution = optimize.nnls(matrix / norms, gradient, maxiter=100_000)[0] / norms
            multipliers[is_active] = solution[: is_active.sum()]
            multipliers[is_equality] -= solution[is_active.sum() :]
        if abs(gradient - multipliers[is_active] @ normals[is_active]).max() > 1e-6 * max(
            1, abs(gradient).max()
        ):
            return "not KKT"
        basis = linalg.null_space(np.vstack([normals[is_active], 0 * point]))
        if basis.shape[1] + is_active.sum() > point.size:
            return "minimum"  # The multipliers are not unique, so the curvature is inconclusive.
        curvature = np.nan_to_num(hessian(point, multipliers[: values.size]).full())
        lowest = np.linalg.eigvalsh(basis.T @ curvature @ basis).min(initial=0)
        return "saddle" if lowest < -1e-6 * max(1, abs(curvature).max()) else "minimum"

    return classify_point


def count_outcomes(
    title, cases, scale, start_factor, classify=lambda case, x: build_checker(case)(x)
):
    counts, notes = Counter(), []
    for case in cases:
        try:
            result = case.build_solver(scale)(start_factor * case.x0)
        except sj.SymjacError:
            outcome = "not finite at the start"
        else:
            outcome = classify(case, result.x) if result.success else result.status
            if outcome == "minimum":
                is_known = case.is_known_minimum(result.fun / scale)
                outcome = "listed minimum" if is_known else "other minimum"
        counts[outcome] += 1
        if not outcome.endswith("minimum"):
            notes.append(f"{case.name} ({outcome})")
    solved_count = counts["listed minimum"] + counts["other minimum"]
    print(
        f"  {title:<22}{solved_count} solved ({counts['listed minimum']} at a listed minimum), "
        f"{counts['not KKT'] + counts['saddle']} false successes\n    {', '.join(notes)}",
        flush=True,
    )


def benchmark_solved():
    cases = load_cases()
    print(f"CUTEst, {len(cases)} constrained problems (target: 314 solved, no false success)")
    count_outcomes("as given", cases, 1, 1)
    count_outcomes("variables reversed", [case.reverse_variables() for case in cases], 1, 1)
    count_outcomes("objective × 1e-6", cases, 1e-6, 1)
    count_outcomes("objective × 1e6", cases, 1e6, 1)
    count_outcomes("start × 10", cases, 1, 10)


def build_casadi_solver(case):
    solver = casadi.nlpsol("solver", "ipopt", build_casadi_problem(case), QUIET_IPOPT)
    upper = [0] * len(case.equalities) + [np.inf] * len(case.inequalities)
    arguments = {"x0": case.x0, "lbx": case.lower, "ubx": case.upper, "lbg": 0, "ubg": upper}
    return functools.partial(solver, **{name: casadi.DM(x) for name, x in arguments.items()})


def benchmark_resolve():
    times = []
    for case in load_cases():
        solvers = functools.partial(case.build_solver(), case.x0), build_casadi_solver(case)
        times.append([time_per_call(solve, budget=0.001) for solve in solvers])
    symjac_times, casadi_times = zip(*times, strict=True)
    print(
        f"\nRe-solve, median: symjac {format_duration(median(symjac_times))}, "
        f"CasADi {format_duration(median(casadi_times))}"
    )
    row = f"{len(times)} problems", geometric_mean(symjac_times), geometric_mean(casadi_times)
    print_report("Re-solve, geometric mean: symjac, CasADi's IPOPT", [row], target=2)


def solve_cart_pole_casadi(node_count, symbol_type, expand):
    """Return the least effort. The dynamics are one SX function, mapped over the nodes."""
    state, force = casadi.SX.sym("state", 4), casadi.SX.sym("force")
    rates = CART_POLE["compute_rates"](casadi.vertsplit(state), force, casadi.sin, casadi.cos)
    dynamics = casadi.Function("dynamics", [state, force], [casadi.vertcat(*rates)])
    nodes = symbol_type.sym("nodes", 5, node_count)
    X, u, h = nodes[:4, :], nodes[4, :], CART_POLE["DURATION"] / (node_count - 1)
    F, final_state = dynamics.map(node_count)(X, u), CART_POLE["FINAL_STATE"]
    defects = X[:, 1:] - X[:, :-1] - h / 2 * (F[:, 1:] + F[:, :-1])
    problem = {
        "x": casadi.vec(nodes),
        "f": h / 2 * (casadi.sumsqr(u[:-1]) + casadi.sumsqr(u[1:])),
        "g": casadi.vertcat(casadi.vec(defects), X[:, 0], X[:, -1] - casadi.DM(final_state)),
    }
    solver = casadi.nlpsol("solver", "ipopt", problem, {**QUIET_IPOPT, "expand": expand})
    limits = [CART_POLE["MAX_POSITION"], np.inf, np.inf, np.inf, CART_POLE["MAX_FORCE"]]
    upper, start = np.tile(limits, node_count), np.linspace(0, [*final_state, 0], node_count)
    return float(solver(x0=start.ravel(), lbx=-upper, ubx=upper, lbg=0, ubg=0)["f"])


def benchmark_cart_pole(node_count=2000):
    solve = CART_POLE["solve_swing_up"]
    result = solve(node_count)
    assert result.success
    print(f"\nCart-pole, {node_count} nodes: effort {result.fun:.6f} in {result.nit} steps")
    casadi_times = []
    for symbol_type, expand in [(casadi.SX, False), (casadi.MX, False), (casadi.MX, True)]:
        run = functools.partial(solve_cart_pole_casadi, node_count, symbol_type, expand)
        casadi_times.append(time_cold_call(run, repeats=3))
        print(
            f"  CasADi {symbol_type.__name__}, expand={expand}: effort {run():.6f} in "
            f"{format_duration(casadi_times[-1])}"
        )
    row = "expression to answer", time_cold_call(lambda: solve(node_count), 3), min(casadi_times)
    print_report("Cart-pole: symjac, CasADi's fastest form", [row], target=2)
    for count in (node_count // 2, node_count, 2 * node_count):
        peak = measure_peak_memory(functools.partial(solve, count))
        print(f"  {count} nodes: peak of {peak / 2**20:.1f} MiB in Python and NumPy")


if __name__ == "__main__":
    benchmarks = {
        "solved": benchmark_solved,
        "resolve": benchmark_resolve,
        "cart_pole": benchmark_cart_pole,
    }
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
