"""Time LaTeX, worked steps and Taylor polynomials: python -m tests.benchmarks.display"""

import tempfile
from pathlib import Path

import sympy as sp

import symjac as sj
from tests.benchmarks.timing import format_duration, print_report, time_cold_call
from tests.benchmarks.workloads import build_camera, build_rosenbrock


def main():
    exprs, variables, _ = build_camera()
    with tempfile.TemporaryDirectory() as output_directory:
        path = Path(output_directory) / "camera.tex"

        def export_jacobian():
            sj.export_latex(sj.Function(exprs, variables).jacobian(), path)

        print(
            "Camera Jacobian, expression to file (under 1 s):",
            format_duration(time_cold_call(export_jacobian, 1)),
        )

    rows = []
    for name, (exprs, variables, _) in {
        "Rosenbrock 3": build_rosenbrock(3),
        "Rosenbrock 30": build_rosenbrock(30),
        "camera": build_camera(),
    }.items():

        def derive_jacobian(exprs=exprs, variables=variables):
            return sj.Function(exprs, variables).jacobian()

        sympy_time = time_cold_call(
            lambda e=exprs, v=variables: sp.latex(sp.Matrix(e).jacobian(v)), 2
        )
        rows.append(
            (f"latex, {name}", time_cold_call(lambda f=derive_jacobian: f().latex(), 2), sympy_time)
        )
        explain_time = time_cold_call(lambda f=derive_jacobian: f().explain().latex(), 2)
        rows.append((f"explain, {name}", explain_time, sympy_time))
    print_report(
        "Expression to a Jacobian's LaTeX, against sympy.latex, which shows no steps", rows
    )

    x = sp.Symbol("x")
    rows = [
        (
            f"{expr}, order 8",
            time_cold_call(lambda e=expr: sj.Function(e, x).taylor(0, 8).expr),
            time_cold_call(lambda e=expr: sp.series(e, x, 0, 9), 1),
        )
        for expr in (sp.exp(sp.sin(x)), sp.tan(x) / sp.sqrt(1 + x), x / (sp.exp(x) - 1))
    ]
    print_report("Taylor polynomial, against sympy.series", rows)


if __name__ == "__main__":
    main()
