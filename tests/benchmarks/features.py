"""Each calling convention and feature, against the equivalent SymPy or NumPy code.

python -m tests.benchmarks.features [section ...]
"""

import os
import pickle
import subprocess
import sys
import tempfile

import numpy as np
import sympy as sp
from scipy import sparse

import symjac as sj
from tests.benchmarks import workloads
from tests.benchmarks.timing import (
    format_duration,
    measure_peak_memory,
    print_report,
    time_cold_call,
    time_per_call,
)

x, y, z, a = sp.symbols("x y z a")
TINY = workloads.Workload([a * x**2 * y + sp.sin(x) * sp.exp(z)], [x, y, z], np.array([1.0, 2, 3]))
SCALARS = {
    "3 variables": TINY._replace(exprs=[TINY.exprs[0].subs(a, 3)]),
    "6 atoms": workloads.build_lennard_jones(6),
}


def benchmark_shortcuts():
    rows = []
    for size, (exprs, variables, _) in SCALARS.items():
        matrix = sp.Matrix(exprs)
        for name, symjac_function, sympy_function in (
            ("jacobian", sj.jacobian, lambda m, v: m.jacobian(v)),
            ("gradient", sj.gradient, lambda m, v: m.jacobian(v).T),
            ("hessian", sj.hessian, sp.hessian),
        ):
            times = [
                time_cold_call(lambda f=f, m=matrix, v=variables: f(m, v), 3)
                for f in (symjac_function, sympy_function)
            ]
            rows.append((f"sj.{name}, {size}", *times))
    print_report("Shortcuts, against SymPy", rows)


def benchmark_methods():
    for backend in ("numpy", "native"):
        rows = []
        for size, model in SCALARS.items():
            (expr,), variables, point = model
            c = sj.Function(expr, variables).compile(backend)
            jacobian, v = sp.Matrix([expr]).jacobian(variables), point / 7

            def lambdify_with_cse(expr, variables=variables):
                return sp.lambdify([variables], expr, "numpy", cse=True)

            value, gradient, hessian = (
                lambdify_with_cse(expr),
                lambdify_with_cse(list(jacobian)),
                lambdify_with_cse(jacobian.jacobian(variables)),
            )
            value_and_gradient, as_list, points = (
                lambdify_with_cse([expr, *jacobian]),
                point.tolist(),
                model.sample_points(30),
            )
            batches = list(map(model.sample_points, range(20, 40)))
            scope = locals()
            for name, symjac_code, peer_code in (
                ("value", "c(point)", "value(point)"),
                ("value of a list", "c(as_list)", "value(as_list)"),
                ("30 values", "c(points)", "value(points.T)"),
                ("20 lengths", "[c(p) for p in batches]", "[value(p.T) for p in batches]"),
                ("gradient", "c.gradient(point)", "np.array(gradient(point))"),
                ("both", "c.value_and_gradient(point)", "np.array(value_and_gradient(point))"),
                ("hessian", "c.hessian(point)", "hessian(point)"),
                ("hvp", "c.hvp(point, v)", "hessian(point) @ v"),
                ("jvp", "c.jvp(point, v)", "v @ gradient(point)"),
                ("sparse", "c.sparse_hessian(point)", "sparse.csr_array(hessian(point))"),
            ):
                calls = (
                    eval(f"lambda: {code}", {"np": np, "sparse": sparse, **scope})
                    for code in (symjac_code, peer_code)
                )
                rows.append((f"{name}, {size}", *(time_per_call(call, 0.05) for call in calls)))
        print_report(f"Methods on {backend}, against lambdify(cse=True)", rows)


def benchmark_parameters():
    (expr,), variables, point = TINY
    f, lambdified = sj.Function(expr, variables), sp.lambdify([variables, a], expr, "numpy")
    rows = []
    for backend in ("numpy", "native"):
        c = f.compile(backend)
        for name, value in (
            ("a number", 3.0),
            ("100 numbers", np.ones(100)),
            ("10⁶ numbers", np.ones(10**6)),
        ):
            symjac_time = time_per_call(lambda c=c, value=value: c(point, a=value), 0.05)
            rows.append(
                (
                    f"{backend}, {name}",
                    symjac_time,
                    time_per_call(lambda v=value: lambdified(point, v), 0.05),
                )
            )
        bind_time = time_per_call(lambda c=c: c.bind(a=3.0)(point), 0.05)
        rows.append(
            (
                f"{backend}, bind and call",
                bind_time,
                time_per_call(lambda: lambdified(point, 3.0), 0.05),
            )
        )
    rows.append(
        (
            "f(point, a=3.0)",
            time_per_call(lambda: f(point, a=3.0)),
            time_per_call(lambda: lambdified(point, 3.0)),
        )
    )
    print_report("A parameter by keyword, against lambdify", rows)


def benchmark_grids():
    (expr,), variables, _ = SCALARS["3 variables"]
    lambdified, sample = sp.lambdify(variables, expr, "numpy"), np.random.default_rng(0).random
    points = {"a point": {"x": 1.0, "y": 2.0, "z": 3.0}}
    for side in (10, 1000):
        size = f"{side:,}×{side:,}"
        points[f"columns of {side**2:,}"] = {name: sample(side**2) for name in "xyz"}
        points[f"a mesh of {size}"] = {
            "x": sample((side, side)),
            "y": 2.0,
            "z": sample((side, side)),
        }
        points[f"an open grid of {size}"] = {"x": sample((side, 1)), "y": 2.0, "z": sample(side)}
    for backend in ("numpy", "native"):
        c = sj.Function(expr, variables).compile(backend)
        rows = [
            (
                name,
                time_per_call(lambda c=c, p=p: c(p), 0.05),
                time_per_call(lambda p=p: lambdified(**p), 0.05),
            )
            for name, p in points.items()
        ]
        print_report(f"A mapping on {backend}, against lambdify by keyword", rows)


def benchmark_polynomials():
    rows, rng = [], np.random.default_rng(0)
    for degree in (3, 30):
        coefficients, points = rng.normal(size=(degree + 1,) * 2), rng.uniform(-1, 1, (10**4, 2))

        def run_sympy(c=coefficients):
            expr = sp.Add(*(value * x**i * y**j for (i, j), value in np.ndenumerate(c)))
            return sp.lambdify([[x, y]], sp.Matrix([expr]).jacobian([x, y]))([0.5, 0.5])

        first_result_time = time_cold_call(
            lambda c=coefficients: sj.polynomial([c]).compile().jacobian([0.5, 0.5]), 3
        )
        rows.append(
            (f"degree {degree}, to first Jacobian", first_result_time, time_cold_call(run_sympy, 1))
        )
        f = sj.polynomial([coefficients])
        numpy_time = time_per_call(
            lambda p=points, c=coefficients: np.polynomial.polynomial.polyval2d(*p.T, c)
        )
        rows.append(
            (
                f"degree {degree}, 10,000 values",
                time_per_call(lambda f=f, p=points: f(p)),
                numpy_time,
            )
        )
    print_report("sj.polynomial in two variables, against SymPy and numpy.polynomial", rows)


def benchmark_pickling():
    rows = []
    for name, model in (
        ("camera", workloads.build_camera()),
        ("Rosenbrock 3,000", workloads.build_rosenbrock(3000)),
    ):
        pair = sj.Function(model.exprs, model.variables), (model.exprs, model.variables)
        rows.append(
            (name, *(time_cold_call(lambda v=v: pickle.loads(pickle.dumps(v)), 3) for v in pair))
        )
    print_report("A round trip through pickle, against that of the SymPy expressions", rows)


def benchmark_scaling():
    print("\nTen times the size: time and memory to the first result")
    for name, compute_result in (
        ("gradient", lambda f, p: f.compile().gradient(p)),
        ("sparse Hessian", lambda f, p: f.compile().sparse_hessian(p)),
        ("gradient of a batch", lambda f, p: f.compile().gradient([p, p])),
        ("native gradient", lambda f, p: f.compile("native").gradient(p)),
        ("native batch", lambda f, p: f.compile("native").gradient([p, p])),
        ("gradient().expr", lambda f, p: f.gradient().expr),
        ("shared_form()", lambda f, p: f.gradient().shared_form()),
        ("repr", lambda f, p: repr(f.gradient())),
    ):
        costs = []
        for exprs, variables, point in map(workloads.build_rosenbrock, (200, 2000)):

            def run_case(
                exprs=exprs, variables=variables, point=point, compute_result=compute_result
            ):
                return compute_result(sj.Function(exprs[0], variables), point)

            costs.append((time_cold_call(run_case, 2), measure_peak_memory(run_case)))
        (small_time, small_memory), (large_time, large_memory) = costs
        growth = f"{large_time / small_time:>7.1f}× time{large_memory / small_memory:>7.1f}× memory"
        print(
            f"  {name:<24}{format_duration(small_time):>10}{format_duration(large_time):>10}"
            f"{growth}"
        )


def benchmark_import():
    code = (
        "import sys, time, numpy, sympy; start = time.perf_counter(); import symjac;"
        "print(time.perf_counter() - start)"
    )
    with tempfile.TemporaryDirectory() as cache:
        # An installed package has its bytecode cached.
        environment = {**os.environ, "PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        times = [
            float(subprocess.check_output([sys.executable, "-c", code], env=environment))
            for _ in range(6)
        ]
    print("\nimport symjac, after SymPy and NumPy (under 50 ms):", format_duration(min(times)))


SECTIONS = {
    "shortcuts": benchmark_shortcuts,
    "methods": benchmark_methods,
    "parameters": benchmark_parameters,
    "grids": benchmark_grids,
    "polynomials": benchmark_polynomials,
    "pickling": benchmark_pickling,
    "tenfold": benchmark_scaling,
    "importing": benchmark_import,
}

if __name__ == "__main__":
    for section, run_section in SECTIONS.items():
        if section in sys.argv or not sys.argv[1:]:
            run_section()
