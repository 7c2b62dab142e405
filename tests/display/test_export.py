"""pdflatex compiles the textbook examples and several large results without overflow."""

import itertools
import re

import numpy as np
import pytest
import sympy as sp

import symjac as sj
from symjac.display.latex.text_metrics import estimate_size

x, y, t, x1, x2, a, b = sp.symbols("x y t x1 x2 a b")
M, N, i = sp.symbols("M N i", integer=True)
EDGE_CASE_NAMES = [
    "rate%", "a&b", "x_{a}_b", "θ", "theta", r"\input{absent}", r"\dot{\theta}_1", "x1", "x_1",
    "a b", "cost$", "n#", "x^^M", "{", "}", "\\", "~", "a\nb", "中", "é", "θ₁", "x'", "x''", "x_",
    "x__y", "x^2", r"\frac", r"\mathbf{x}_{k+1}", r"\left(", "[1]", "f", "e", "z_1", "", "x^{a}^b",
    r"\text{max speed}", r"\text{\par}", "lambda", "Alpha", "x'^2", "ẋ", "a_very_long_name" * 6,
]  # fmt: skip


def build_scalar_examples():
    c = x**2 + sp.exp(x**2)
    path = sj.Function([sp.sin(t), sp.cos(t)], t)
    derivatives = {
        "5.5": sj.Function((2 * x + 1) ** 4, x).gradient(),
        "5.6": sj.Function((x + 2 * y**3) ** 2, [x, y]).gradient(),
        "5.7": sj.Function(x1**2 * x2 + x1 * x2**3, [x1, x2]).jacobian(),
        "5.8": sj.Function(x1**2 + 2 * x2, [x1, x2], name="g").compose(path).jacobian(),
        "5.14": sj.Function(sp.sqrt(c) + sp.cos(c), x).partial(x),
        "7.2": sj.Function(x**4 + 7 * x**3 + 5 * x**2 - 17 * x + 3, x).hessian(),
        "7.1": sj.Function(x1**2 + x1 * x2 + 10 * x2**2 - 5 * x1 - 3 * x2, [x1, x2]).gradient(),
    }
    return {
        "5.3": sj.Function(x**4, x).taylor(1, 6),
        "5.4": sj.Function(sp.sin(x) + sp.cos(x), x).taylor(0, 5),
        "5.15": sj.Function(x**2 + 2 * x * y + y**3, [x, y]).taylor([1, 2], 3),
        **add_derivations(derivatives),
    }


def add_derivations(derivatives):
    pairs = [[(key, f), (f"{key} steps", f.explain())] for key, f in derivatives.items()]
    return dict(item for pair in pairs for item in pair)


def build_matrix_examples():
    A, R, Phi = (sp.MatrixSymbol(name, M, N) for name in ("A", "R", "Phi"))
    X, B = (sp.MatrixSymbol(name, N, N) for name in "XB")
    v, s, theta, p, q = (sp.MatrixSymbol(name, N, 1) for name in ("x", "s", "theta", "a", "b"))
    target, W = sp.MatrixSymbol("y", M, 1), sp.MatrixSymbol("W", M, M)
    e, r, F = target - Phi * theta, target - A * s, X * B + X.T
    return add_derivations(
        {
            "5.9": sj.Function(A * v, v).jacobian(),
            "5.11": sj.Function(e.T * e, theta, name="L").jacobian(),
            "5.12": sj.Function(A * v, A).jacobian(),
            "5.13": sj.Function(R.T * R, R, name="K").jacobian(),
            "5.100": sj.Function(sp.Trace(F), X).gradient(),
            "5.101": sj.Function(sp.Determinant(F), X).gradient(),
            "5.102": sj.Function(sp.Inverse(F), X).jacobian(),
            "5.103": sj.Function(p.T * X.inv() * q, X).gradient(),
            "5.106": sj.Function(p.T * X * q, X).gradient(),
            "5.107": sj.Function(v.T * B * v, v).jacobian(),
            "5.108": sj.Function(r.T * W * r, s).jacobian(),
        }
    )


def build_camera_model():
    variables = sp.symbols("r1:4 t1:4 f k1 k2 X1:4", real=True)
    r, shift, (f, k1, k2), point = (sp.Matrix(variables[k : k + 3]) for k in range(0, 12, 3))
    angle = sp.sqrt(r.dot(r))
    axis, cos = r / angle, sp.cos(angle)
    camera_point = (
        point * cos + axis.cross(point) * sp.sin(angle) + axis * axis.dot(point) * (1 - cos) + shift
    )
    u, v = -camera_point[0] / camera_point[2], -camera_point[1] / camera_point[2]
    scale = f * (1 + k1 * (u**2 + v**2) + k2 * (u**2 + v**2) ** 2)
    return sj.Function([scale * u, scale * v], variables)


def build_network_loss():
    n, h = sp.symbols("n h", integer=True)
    W1, W2 = sp.MatrixSymbol("W1", h, n), sp.MatrixSymbol("W2", M, h)
    b1, b2 = sp.MatrixSymbol("b1", h, 1), sp.MatrixSymbol("b2", M, 1)
    hidden = (W1 * sp.MatrixSymbol("x", n, 1) + b1).applyfunc(sp.tanh)
    error = (W2 * hidden + b2).applyfunc(lambda z: 1 / (1 + sp.exp(-z))) - sp.MatrixSymbol(
        "y", M, 1
    )
    return sj.Function(error.T * error, [W1, b1, W2, b2], name="L")


def build_large_examples():
    peaks = [sp.symbols(f"A{k} mu{k} sigma{k}") for k in range(1, 7)]
    xs, ys = (sp.IndexedBase(name, shape=(N,)) for name in "xy")
    model = sum(A * sp.exp(-((xs[i] - mu) ** 2) / (2 * s**2)) for A, mu, s in peaks)
    v = sp.symbols("x1:13")
    chained = sum(100 * (q - p**2) ** 2 + (1 - p) ** 2 for p, q in itertools.pairwise(v))
    return {
        "camera": build_camera_model().jacobian(),
        "Gaussians": sj.Function(sp.Sum((model - ys[i]) ** 2, (i, 0, N - 1)), peaks).gradient(),
        "Rosenbrock": sj.Function(chained, v).hessian(),
        "dense": sj.Function(sp.log(sum(map(sp.exp, v))), v).hessian(),
        "wide": sj.Function(sum(p * q for p, q in itertools.pairwise(v)), v).hessian(),
        **add_derivations({"network": build_network_loss().gradient()}),
    }


def build_edge_case_examples():
    names = [sp.Symbol(name) for name in EDGE_CASE_NAMES]
    f = sj.Function(sum(sp.exp(k * s) * s**2 for k, s in enumerate(names)), names, name="50% & up")
    v = sp.symbols("v:70")
    return {
        r"100% of \input{x} & co": f,
        "gradient": f.gradient(),
        "steps": sj.Function(sp.sin(names[0] * names[5]), names[:1], name=r"\end")
        .gradient()
        .explain(),
        "product": sj.Function(sp.Mul(*v) / sp.Mul(*(1 + p for p in v[:20])), v),
        "nested": sj.Function(sp.sqrt(1 + sp.sin(sum(v)) / sp.Max(*v)), v),
        "cases": sj.Function(
            sp.Piecewise(*((k * sum(v[:9]), x < k) for k in range(40)), (0, True)), x
        ),
        "unknown": sj.Function(sp.Function("g%")(sum(v), v[0] * x), v[:2]).hessian(),
        "digits": sj.Function(x / sp.factorial(120) + 7**200, x),
        "series": sj.Function(sp.exp(sp.sin(x)), x).taylor(a, 6),
    }


def build_solver_examples():
    xs = np.linspace(0, 4, 20)
    rate, unused = sp.symbols("rate% idle_&")
    residual = sj.Function(a * sp.exp(-rate * x) - y, [a, rate, unused])
    data = {x: xs, y: 3e9 * np.exp(-0.8 * xs) * (1 + 0.05 * np.sin(9 * xs))}
    v = sp.symbols("v:80")
    return [
        *(rule() for rule in (sj.GradientDescent, sj.AdaptiveDescent, sj.Momentum, sj.Nesterov)),
        *(rule() for rule in (sj.AdaGrad, sj.RMSProp, sj.Newton, sj.LBFGS, sj.LevenbergMarquardt)),
        sj.Adam(0.1 / sp.sqrt(1 + sj.step)),
        sj.Momentum(lambda step: 0.1),
        sj.least_squares(residual, [1e9, 1, 1], data=data),
        sj.minimize(sj.Function(sum((p - k) ** 2 for k, p in enumerate(v)), v), np.zeros(80)),
    ]


EXAMPLE_BUILDERS = [
    build_scalar_examples,
    build_matrix_examples,
    build_large_examples,
    build_edge_case_examples,
    build_solver_examples,
]


@pytest.mark.parametrize("examples", EXAMPLE_BUILDERS)
def test_document_compiles_without_overflow(examples, tmp_path, pdflatex):
    items = examples()
    path = sj.export_latex(items, tmp_path / "out.tex")
    pdflatex(path)
    assert len(set(re.findall(r"\\label\{(.*?)\}", path.read_text()))) == len(items)


@pytest.mark.parametrize("examples", EXAMPLE_BUILDERS)
def test_fragment_compiles_in_default_article(examples, tmp_path, pdflatex):
    sj.export_latex(examples(), tmp_path / "part.tex", standalone=False)
    (tmp_path / "main.tex").write_text(
        r"\documentclass[11pt]{article}\usepackage{amsmath,amssymb}"
        r"\begin{document}\input{part}\end{document}"
    )
    pdflatex(tmp_path / "main.tex")


def test_latex_strings_compile_in_math_mode_and_are_no_wider_than_estimated(tmp_path, pdflatex):
    items = [
        *build_scalar_examples().values(),
        *build_matrix_examples().values(),
        *build_solver_examples()[:-1],
    ]
    formulas = [item.latex() for item in items]
    lines = [
        line.removesuffix(r" \\").replace("&=", "=")
        for line in build_camera_model().jacobian().latex().split("\n")
    ]
    lines = [x for x in formulas + lines if "aligned" not in x and "hline" not in x and x[0] != "&"]
    body = [rf"\[{formula}\]" for formula in formulas]
    body += [rf"\setbox0\hbox{{$\displaystyle {x}$}}\typeout{{WIDE \the\wd0}}" for x in lines]
    preamble = r"\documentclass{article}\usepackage{amsmath,amssymb}\begin{document}"
    (tmp_path / "main.tex").write_text("\n".join([preamble, *body, r"\end{document}"]))
    widths = re.findall(r"^WIDE ([\d.]+)pt", pdflatex(tmp_path / "main.tex"), re.MULTILINE)
    assert len(widths) > 50
    for line, actual_width in zip(lines, map(float, widths), strict=True):
        assert actual_width <= estimate_size(line).width <= 1.45 * actual_width, line


def test_labels_are_unique_and_sanitized(tmp_path):
    f = sj.Function(x * y, [x, y])
    sj.export_latex([f, f, f.hessian(), ("my loss", f), ("sec:a", sj.Adam())], tmp_path / "a.tex")
    labels = re.findall(r"\\label\{(.*?)\}", (tmp_path / "a.tex").read_text())
    assert labels == ["eq:f", "eq:f-2", "eq:f-hessian", "eq:my-loss", "sec:a"]


def test_failed_export_leaves_file_unchanged(tmp_path, monkeypatch):
    path, f = tmp_path / "notes.tex", sj.Function(x, x)
    path.write_text("mine")
    for items in ([f, object()], [f, "text"], [], [f, x + 1]):
        with pytest.raises(sj.SymjacError):
            sj.export_latex(items, path)
    with pytest.raises(sj.SymjacError, match="cannot write"):
        sj.export_latex(f, tmp_path / "absent" / "notes.tex")

    def raise_disk_full(self, text, encoding):
        self.write_bytes(text[:10].encode())
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(type(path), "write_text", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        sj.export_latex(f, path)
    assert path.read_text() == "mine"
    assert list(tmp_path.iterdir()) == [path]


def test_fit_table_rounds_values_to_standard_error(tmp_path):
    residual = sj.Function(a - y, [a, b])
    fit = sj.least_squares(residual, [0, 0], data={y: [10.0, 10.2, 10.7]})
    text = sj.export_latex(fit, tmp_path / "fit.tex").read_text()
    assert "$a$ & $10.300$ & $0.208$" in text  # the mean, and s/√3
    assert re.search(r"\$b\$ .*--.*unidentifiable", text)
    assert "scaled by the residual variance" in text
    assert "<td>0.2082</td>" in fit._repr_html_()
