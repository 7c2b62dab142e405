"""From SymPy expression to solution, against SymPy + lambdify + SciPy.

Run as `python -m tests.benchmarks.solvers [nist] [mgh] [chain]`. The first two need the reference
files. SymPy's cache is cleared before each timing. SciPy gets exact derivatives and the tolerances
that bring it closest to symjac's accuracy; where it has several methods, each is timed.
"""

import json
import sys
import time
import tracemalloc
import warnings

import numpy as np
import sympy as sp
from scipy import optimize
from sympy.core.cache import clear_cache

import symjac as sj
from tests.conftest import REFERENCE
from tests.optimize.classics import build_nist_problem, build_reference_problem

TIGHT_TOLERANCES = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15, "max_nfev": 10_000}


def time_cold_run(run, *arguments, repeats=2):
    min_time = np.inf
    for _ in range(repeats):
        clear_cache()
        start_time = time.perf_counter()
        result = run(*arguments)
        min_time = min(min_time, time.perf_counter() - start_time)
    return min_time, result


def to_real_symbols(exprs, variables):
    """Replace `variables` with real symbols, which SymPy needs to differentiate `Abs`."""
    real = {v: sp.Symbol(v.name, real=True) for v in variables}
    return [e.xreplace(real) for e in exprs], list(real.values())


def fit_nist_symjac(residual, variables, data, start):
    return sj.least_squares(sj.Function(residual, variables), start, data=data).x


def fit_nist_scipy(residual, variables, data, start, method):
    arguments, columns = [variables, *data], list(data.values())
    value = sp.lambdify(arguments, residual, "numpy", cse=True)
    partials = sp.lambdify(arguments, [residual.diff(v) for v in variables], "numpy", cse=True)

    def jacobian(x):
        matrix = np.empty((len(columns[0]), len(x)))
        for k, column in enumerate(partials(x, *columns)):
            matrix[:, k] = column
        return matrix

    return optimize.least_squares(
        lambda x: value(x, *columns), start, jacobian, method=method, **TIGHT_TOLERANCES
    ).x


def benchmark_nist():
    solvers = {
        "symjac": (fit_nist_symjac,),
        "SciPy lm": (fit_nist_scipy, "lm"),
        "SciPy trf": (fit_nist_scipy, "trf"),
    }
    runs = {name: [] for name in solvers}
    for case in json.loads((REFERENCE / "nist.json").read_text()):
        residual, variables, data = build_nist_problem(case)
        data = {symbol: np.array(column) for symbol, column in data.items()}
        for start in (case["start1"], case["start2"]):
            for name, (solve, *method) in solvers.items():
                seconds, x = time_cold_run(solve, residual, variables, data, start, *method)
                error = np.abs(x / case["certified_values"] - 1).max()
                runs[name].append((seconds, -np.log10(max(error, 1e-11))))
    print("NIST, 54 runs")
    symjac_time = sum(seconds for seconds, _ in runs["symjac"])
    for name, rows in runs.items():
        seconds, digits = np.transpose(rows)
        print(
            f"  {name:22}{seconds.sum():7.3f} s {seconds.sum() / symjac_time:6.1f}×   "
            f"digits: least {digits.min():.1f}, mean {digits.mean():.1f}, "
            f"10 or more in {(digits >= 10).sum()}"
        )


def fit_with_symjac(residuals, total, variables, start):
    return sj.least_squares(sj.Function(residuals, variables), start).rss


def fit_with_scipy(residuals, total, variables, start):
    value = sp.lambdify([variables], residuals, "numpy", cse=True)
    jacobian = sp.lambdify([variables], sp.Matrix(residuals).jacobian(variables), "numpy", cse=True)
    return 2 * optimize.least_squares(value, start, jacobian, method="lm", **TIGHT_TOLERANCES).cost


def minimize_with_symjac(residuals, total, variables, start):
    return sj.minimize(sj.Function(total, variables), start).fun


def minimize_with_scipy(residuals, total, variables, start):
    exprs = (total, [total.diff(v) for v in variables])
    lambdified = sp.lambdify([variables], [exprs[0], *exprs[1]], "numpy", cse=True)

    def value_and_gradient(x):
        value, *gradient = lambdified(x)
        return value, np.array(gradient)

    options = {"gtol": 1e-10}
    return optimize.minimize(
        value_and_gradient, start, jac=True, method="BFGS", options=options
    ).fun


def benchmark_mgh():
    problems = [
        build_reference_problem(case) for case in json.loads((REFERENCE / "mgh.json").read_text())
    ]
    print(f"Moré-Garbow-Hillstrom, {len(problems)} problems")
    for solvers in (
        {"symjac least_squares": fit_with_symjac, "SciPy lm": fit_with_scipy},
        {"symjac minimize": minimize_with_symjac, "SciPy BFGS": minimize_with_scipy},
    ):
        totals = {name: np.zeros(2) for name in solvers}
        for problem in problems:
            residuals, variables = to_real_symbols(problem.residuals, problem.variables)
            total = sp.Add(*(r**2 for r in residuals))
            for name, solve in solvers.items():
                seconds, minimum = time_cold_run(solve, residuals, total, variables, problem.start)
                totals[name] += seconds, problem.is_solved(minimum)
        symjac_time = next(iter(totals.values()))[0]
        for name, (seconds, solved) in totals.items():
            print(
                f"  {name:22}{seconds:7.3f} s {seconds / symjac_time:6.1f}×   solved {solved:.0f}"
            )


def minimize_chain_symjac(size, gtol):
    i, n = sp.symbols("i n", integer=True)
    x = sp.IndexedBase("x", shape=(n,))
    f = sp.Sum(100 * (x[i + 1] - x[i] ** 2) ** 2 + (1 - x[i]) ** 2, (i, 0, n - 2))
    return sj.minimize(sj.Function(f, x), np.full(size, 1.2), gtol=gtol).x


def minimize_chain_scipy(size, gtol):
    options = {"gtol": gtol, "ftol": 0}
    return optimize.minimize(
        optimize.rosen,
        np.full(size, 1.2),
        jac=optimize.rosen_der,
        method="L-BFGS-B",
        options=options,
    ).x


def benchmark_chain(size=100_000):
    print(f"Chained Rosenbrock, n = {size}")
    for gtol in (1e-5, 1e-8):
        symjac_time = None
        for name, solve in {
            "symjac": minimize_chain_symjac,
            "SciPy L-BFGS-B": minimize_chain_scipy,
        }.items():
            seconds, x = time_cold_run(solve, size, gtol, repeats=3)
            if symjac_time is None:
                symjac_time = seconds
            gradient_norm = np.abs(optimize.rosen_der(x)).max()
            print(
                f"  {name:22}{seconds:7.3f} s {seconds / symjac_time:6.1f}×   "
                f"gradient {gradient_norm:.1e}"
            )
    for length in (size // 10, size):
        tracemalloc.start()
        minimize_chain_symjac(length, None)
        print(f"  symjac's peak at n = {length}: {tracemalloc.get_traced_memory()[1] / 1e6:.1f} MB")
        tracemalloc.stop()


SECTIONS = {"nist": benchmark_nist, "mgh": benchmark_mgh, "chain": benchmark_chain}

if __name__ == "__main__":
    warnings.simplefilter("ignore", RuntimeWarning)  # SciPy's trial points overflow.
    for section, run_section in SECTIONS.items():
        if section in sys.argv[1:] or not sys.argv[1:]:
            run_section()
