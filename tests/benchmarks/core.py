"""Derivation and the NumPy backend against SymPy and CasADi: python -m tests.benchmarks.core"""

import sys

import casadi
import numpy as np
import sympy as sp

import symjac as sj
from tests.benchmarks import workloads
from tests.benchmarks.timing import measure_peak_memory, print_report, time_cold_call, time_per_call

MODELS = {name: build() for name, build in workloads.WORKLOADS.items()}


def build_function(model):
    return sj.Function(model.exprs, model.variables)


def derive_sympy_jacobian(model):
    return sp.Matrix(model.exprs).jacobian(model.variables)


def run_sympy(model):
    jacobian = sp.lambdify(model.variables, derive_sympy_jacobian(model), "numpy", cse=True)
    return jacobian(*model.centre)


def run_casadi(model):
    x, outputs = workloads.to_casadi(model.exprs, model.variables)
    return casadi.Function("J", [x], [casadi.jacobian(outputs, x)])(model.centre).full()


def benchmark_first_result(with_sympy=True):
    rows = {"SymPy": [], "CasADi": []}
    for name, model in MODELS.items():
        np.testing.assert_allclose(
            build_function(model).compile().jacobian(model.centre), run_casadi(model), 1e-9, 1e-11
        )
        time = time_cold_call(lambda m=model: build_function(m).compile().jacobian(m.centre), 15)
        rows["CasADi"].append((name, time, time_cold_call(lambda m=model: run_casadi(m), 15)))
        if with_sympy:
            rows["SymPy"].append((name, time, time_cold_call(lambda m=model: run_sympy(m), 1)))
    if with_sympy:
        print_report(
            "Expression to first Jacobian, against jacobian + lambdify", rows["SymPy"], 100
        )
    print_report("Expression to first Jacobian, against CasADi SX", rows["CasADi"], 1)


def count_tree_nodes(matrix):
    return sum(sum(1 for _ in sp.preorder_traversal(entry)) for entry in matrix)


def benchmark_closed_forms():
    rows, sizes = [], []
    for name, model in MODELS.items():
        time = time_cold_call(lambda m=model: build_function(m).jacobian().expr, 3)
        rows.append((name, time, time_cold_call(lambda m=model: derive_sympy_jacobian(m), 1)))
        sizes.append(
            count_tree_nodes(build_function(model).jacobian().expr)
            / count_tree_nodes(derive_sympy_jacobian(model))
        )
    print_report("jacobian().expr, against Matrix.jacobian", rows, 15)
    print("  size relative to SymPy's (at most 1.2):", ", ".join(f"{x:.2f}" for x in sizes))


def benchmark_calls(count=100_000):
    point_rows, batch_rows = [], []
    for name, model in MODELS.items():
        compiled, matrix = build_function(model).compile(), derive_sympy_jacobian(model)
        # Python floats are the fastest arguments for a lambdified function.
        matrix_function = sp.lambdify([model.variables], matrix, "numpy", cse=True)
        point = model.sample_points(1)[0]
        time = time_per_call(lambda c=compiled, p=point: c.jacobian(p))
        point_rows.append(
            (name, time, time_per_call(lambda f=matrix_function, p=point: f(p.tolist())))
        )

        entry_function = sp.lambdify(model.variables, list(matrix), "numpy", cse=True)
        points = model.sample_points(count)

        def evaluate_stacked(entry_function=entry_function, points=points, shape=matrix.shape):
            columns = np.broadcast_arrays(*entry_function(*np.ascontiguousarray(points.T)))
            return np.stack(columns, -1).reshape(-1, *shape)

        np.testing.assert_allclose(compiled.jacobian(points), evaluate_stacked(), 1e-7, 1e-9)
        time = time_per_call(lambda c=compiled, p=points: c.jacobian(p))
        batch_rows.append((name, time / count, time_per_call(evaluate_stacked) / count))
    print_report("One point, against lambdify(cse=True)", point_rows, 1.5)
    print_report(f"A batch of {count:,}, per point, against the same, stacked", batch_rows, 2.5)


def benchmark_data_sums(count=10**6):
    rows, memory = [], []
    for name, build in (
        ("Gaussian peaks", workloads.build_gaussian_peaks),
        ("logistic", workloads.build_logistic),
    ):
        loss, variables, start, data = build(count)
        i, n = sp.symbols("i N", integer=True)
        arrays = {symbol: sp.IndexedBase(symbol.name) for symbol in data}
        total = sp.Sum(loss.xreplace({s: array[i] for s, array in arrays.items()}), (i, 0, n - 1))
        compiled = sj.Function(total, variables).bind({arrays[s]: data[s] for s in data})
        terms = [loss, *(loss.diff(variable) for variable in variables)]
        peer = sp.lambdify([*variables, *data], terms, "numpy", cse=True)

        def evaluate_peer(peer=peer, start=start, data=data):
            return [term.sum() for term in peer(*start.tolist(), *data.values())]

        def evaluate_symjac(compiled=compiled, start=start):
            return compiled.value_and_gradient(start)

        np.testing.assert_allclose(np.hstack(evaluate_symjac()), evaluate_peer(), 1e-9)
        rows.append((name, time_per_call(evaluate_symjac), time_per_call(evaluate_peer)))
        memory.append(measure_peak_memory(evaluate_symjac) / 1e6)
    print_report(f"Loss and gradient over {count:,} rows, against the same, summed", rows, 2.5)
    print("  MB beyond the data (under 50):", ", ".join(f"{x:.1f}" for x in memory))


def benchmark_growth():
    print("\nTime to first Jacobian for ten times the model (at most 15×)")
    for name, build, small, large in (
        ("Rosenbrock", workloads.build_rosenbrock, 300, 3000),
        ("Lennard-Jones", workloads.build_lennard_jones, 13, 40),
        ("reactions", workloads.build_reactions, 12, 120),
    ):
        times = [
            time_cold_call(lambda m=model: build_function(m).compile().jacobian(m.centre))
            for model in (build(small), build(large))
        ]
        print(f"  {name:<34}{times[1] / times[0]:>9.1f}×")


SECTIONS = {
    "first_result": benchmark_first_result,
    "closed_forms": benchmark_closed_forms,
    "calls": benchmark_calls,
    "data_sums": benchmark_data_sums,
    "growth": benchmark_growth,
}

if __name__ == "__main__":
    for section in sys.argv[1:] or SECTIONS:
        SECTIONS[section]()
