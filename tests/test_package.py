"""The package as a whole: what importing it loads, and how it does without its extras."""

import subprocess
import sys
from pathlib import Path

import symjac as sj

ROOT = Path(__file__).resolve().parents[1]
EXTRAS = ("scipy", "matplotlib", "pandas", "llvmlite", "tqdm", "dask", "distributed", "unopy")


def run(code):
    return subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True
    ).stdout


def test_importing_loads_no_extra():
    loaded = f"[x for x in {EXTRAS} if x in sys.modules]"
    assert run(f"import sys; from symjac import *; print(*{loaded})") == "\n"


def test_every_public_name_loads_and_is_listed():
    listed = run("import symjac; print(set(symjac.__all__) <= set(dir(symjac)))")
    assert listed == "True\n"
    assert all(callable(getattr(sj, name)) or name == "step" for name in sj.__all__)
    assert not hasattr(sj, "minimise")


def test_sympy_and_numpy_alone_do_the_main_job_and_name_what_else_is_needed():
    output = run(f"""
import runpy, sys
sys.modules.update(dict.fromkeys({EXTRAS}))
globals().update(runpy.run_path("docs/examples/quickstart.py"))
print(sj.least_squares(sj.Function(a * x - y, [a]), [0.0], data={{x: xs, y: ys}}).status)
print(sj.root(x**2 - 2, {{x: 1}}).status)
for attempt in (
    lambda: f.compile("native")([1, 2], a=3),
    lambda: compiled.sparse_jacobian([1, 2]),
    lambda: sj.Function(sp.besselj(0, x), x)(1.0),
    lambda: sj.plot_sparsity(f.jacobian()),
    lambda: sj.minimize(sj.Function(x**2, [x]), [1.0], progress=True),
    lambda: sj.minimize(sj.Function(x**2, [x]), [2.0], constraints=x >= 1),
):
    try:
        attempt()
    except sj.SymjacError as error:
        print(str(error).split("'")[-2])
""")
    extras = ["native", "scipy", "scipy", "plot", "progress", "constrained"]
    assert output.split()[-8:] == ["converged", "converged", *extras]


def test_the_api_page_lists_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in sj.__all__ if f"`{name}" not in page] == []
