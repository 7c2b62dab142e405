import math
import re

import pytest
import sympy as sp

import symjac as sj
from symjac.display.latex.escaping import format_name

x, y, z, t, a = sp.symbols("x y z t a")
n, i = sp.symbols("n i", integer=True)
F = sj.Function([a * x**2 * y, sp.sin(x) + y], [x, y])
G = sj.Function(x**2 * y, [x, y], name="L")


def get_rhs(f):
    return f.latex().split(" = ", 1)[1]


@pytest.mark.parametrize(
    ("f", "left"),
    [
        (F, "f(x, y)"),
        (F.partial(x), r"\frac{\partial f}{\partial x}"),
        (G.partial(x).partial(y), r"\frac{\partial^{2} L}{\partial y \, \partial x}"),
        (G.partial(x).partial(x), r"\frac{\partial^{2} L}{\partial x^{2}}"),
        (G.gradient(), r"\nabla L"),
        (F.jacobian(), "J_{f}"),
        (F.jacobian([a, x]), r"\frac{\partial f}{\partial (a, x)}"),
        (G.hessian(), "H_{L}"),
        (G.gradient().jacobian(), r"J_{\nabla L}"),
        (sj.Function(x**3, x).hessian(), r"\frac{d^{2} f}{d x^{2}}"),
        (G.taylor([1, 1], 1), "T_{1} L(x, y)"),
        (sj.Function(sp.Symbol("f") * x, x), "F(x)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_left_hand_sides(f, left):
    assert f.latex().startswith(f"{left} = ")


def test_gradient_is_column_unless_row_is_set():
    assert get_rhs(G.gradient()) == r"\begin{bmatrix} 2 x y \\ x^{2} \end{bmatrix}"
    row = r"\begin{bmatrix} 2 x y & x^{2} \end{bmatrix}"
    assert G.gradient().latex(row=True).endswith(row)
    assert get_rhs(G.jacobian()) == row


def test_time_derivatives_use_dot_notation():
    q = sp.Function("theta1")(t)
    lagrangian = sj.Function(q.diff(t) ** 2 / 2 + q * q.diff(t, 2), [q, q.diff(t)])
    assert lagrangian.partial(q.diff(t)).latex() == (
        r"\frac{\partial f}{\partial \dot{\theta}_{1}} = \dot{\theta}_{1}"
    )
    assert get_rhs(lagrangian.partial(q)) == r"\ddot{\theta}_{1}"


def test_undefined_function_derivative_has_no_dummy_variable():
    g = sp.Function("g")
    assert get_rhs(sj.Function(g(x * y), [x, y]).partial(x)) == r"y {g}^{\prime}{\left(x y\right)}"
    derivative = sj.Function(g(z, x * y), [x, y]).partial(x)
    assert get_rhs(derivative) == r"y \partial_{2} g{\left(z, x y\right)}"


def test_named_functions_and_norms_are_recognized():
    softplus = sj.Function(sp.log(1 + sp.exp(x)), x)
    assert get_rhs(softplus) == r"\operatorname{softplus}{\left(x \right)}"
    assert get_rhs(softplus.gradient()) == r"\sigma{\left(x\right)}"
    assert "sigmoid" in sj.Function(sp.Symbol("sigma") / (1 + sp.exp(-x)), x).latex()
    w, v = sp.IndexedBase("w", shape=(n,)), sp.MatrixSymbol("v", n, 1)
    assert get_rhs(sj.Function(sp.sqrt(sp.Sum(w[i] ** 2, (i, 0, n - 1))), w)) == r"\left\|w\right\|"
    assert r"\|" not in sj.Function(sp.Sum(w[i] ** 2, (i, 1, n - 1)), w).latex()
    assert get_rhs(sj.Function(v.T * v, v)) == r"\left\|v\right\|^{2}"
    derivative = sj.Function(sp.sqrt(x**2 + y**2), [x, y]).partial(x)
    assert get_rhs(derivative) == r"\frac{x}{\left\|\left(x, y\right)\right\|}"


@pytest.mark.parametrize(
    ("expr", "expected"),
    [
        (-x / (2 * y**2), r"- \frac{x}{2 y^{2}}"),
        ((x + 1) / (y + 1), r"\frac{x + 1}{y + 1}"),
        (a * (x + 1) / (y * (y + 1)), r"\frac{a \left(x + 1\right)}{y \left(y + 1\right)}"),
        (3 * 2**x, r"3 \cdot 2^{x}"),
        ((-2) ** x + sp.S.Half**y, r"\left(-2\right)^{x} + \left(\frac{1}{2}\right)^{y}"),
        ((x**y) ** z, r"\left(x^{y}\right)^{z}"),
        (sp.Symbol("x^2") ** 3 * x, r"\left(x^{2}\right)^{3} x"),
        (y - sp.Mod(x, 2), r"y - \left(x \bmod 2\right)"),
        (sp.log(x) ** 2, r"\left(\log{\left(x \right)}\right)^{2}"),
        (sp.Symbol("e") * sp.exp(x), r"e \exp{\left(x\right)}"),
    ],
)
def test_parenthesization(expr, expected):
    assert get_rhs(sj.Function(expr, [x, y])) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("theta1", r"\theta_{1}"),
        ("θ₁", r"\theta_{1}"),
        (r"\dot{\theta}_1", r"\dot{\theta}_{1}"),
        (r"\hat\beta_{i,j}", r"\hat{\beta}_{i,j}"),
        ("xdot", r"\dot{x}"),
        ("radar", r"\mathrm{radar}"),
        ("v_max", r"v_{\mathrm{max}}"),
        ("rate%", r"\mathrm{rate\%}"),
        ("a&b", r"\mathrm{a\&b}"),
        ("x_{a}_b", r"\mathrm{x\_\{a\}\_b}"),
        (r"\input{x}", r"\mathrm{{\backslash}input\{x\}}"),
        ("^^5cinput", r"\mathrm{{\wedge}{\wedge}5cinput}"),
    ],
)
def test_format_name(name, expected):
    assert format_name(name) == expected


def test_distinct_symbols_print_distinctly():
    w = sp.IndexedBase("w", shape=(2,))
    colliding_symbols = [*sp.symbols(r"x1 x_1 x_{1} theta θ \theta q w_0 x"), sp.Dummy("x"), w[0]]
    colliding_symbols += [sp.Symbol("x", positive=True), sp.Function("q")(t)]
    cells = re.search(
        r"bmatrix\} (.*) \\end", sj.Function(colliding_symbols, colliding_symbols).latex()
    )[1]
    assert len({re.sub("[{} ]", "", cell) for cell in cells.split(r"\\")}) == len(colliding_symbols)


def test_wide_matrix_uses_array_environment():
    v = sp.symbols("x:12")
    assert r"\begin{array}{cccccccccccc}" in sj.Function(v, v).jacobian().latex()


def test_index_and_matrix_notation():
    w, A, v = (
        sp.IndexedBase("w", shape=(n,)),
        sp.MatrixSymbol("A", n, n),
        sp.MatrixSymbol("v", n, 1),
    )
    f = sj.Function(sp.Sum(a * w[i] ** 3, (i, 0, n - 1)), [w, a])
    assert (
        r"\frac{\partial f}{\partial w_{i}} &= 3 a w_{i}^{2} && 0 \leq i < n"
        in f.gradient().latex()
    )
    assert "< 1000000" in f.specialize(n=10**6).hessian().latex()
    layer = sj.Function((A * v).applyfunc(lambda d: 1 - sp.tanh(d) ** 2), v)
    assert get_rhs(layer) == r"\mathbf{1} - \tanh^{2}{\left(A v \right)}"
    assert get_rhs(sj.Function(v.T * A * v, v).jacobian()) == r"v^{\top} \left(A + A^{\top}\right)"


def test_vector_keeps_index_range_with_array_of_same_length():
    w, limits = sp.IndexedBase("w", shape=(n,)), (i, 1, n)
    f = sj.Function(sj.vector(a * i * w[i - 1], limits), [a])
    assert repr(f) == "f(a) = vector(a*i*w[i - 1], (i, 1, n))"
    assert r"1 \leq i \leq n" in f.latex()
    assert f.partial(a).expr == sj.vector(i * w[i - 1], limits)
    jacobian = sj.Function(f.expr, w).jacobian().expr
    assert [limit[1] for limit in jacobian.limits] == [1, 0]
    assert jacobian.subs(n, 2).as_explicit() == sp.diag(a, 2 * a)
    total = sj.Function(sp.Sum(w[i - 1] ** 2, limits), w)
    assert total.gradient().expr == sj.vector(2 * w[i], (i, 0, n - 1))


def test_width_controls_line_breaking_and_is_validated():
    v = sp.symbols("x:40")
    f = sj.Function(sum(sp.sin(p) for p in v), v)
    assert r"\\" in f.latex() and r"\\" not in f.latex(width=math.inf)
    for options in ({"width": 5}, {"width": "wide"}, {"rows": True}):
        with pytest.raises(sj.SymjacError, match="width"):
            f.latex(**options)


def test_taylor_polynomials_print_in_order_of_degree():
    assert get_rhs(sj.Function(x**2 + y**3, [x, y]).taylor([1, 2], 2)).startswith(
        r"9 + 2 \left(x - 1\right) + 12 \left(y - 2\right) + \left(x - 1\right)^{2} + "
    )
    assert get_rhs(sj.Function(sp.log(x), x).taylor(1, 2)) == (
        r"\left(x - 1\right) - \frac{\left(x - 1\right)^{2}}{2}"
    )


def test_output_size_is_bounded_for_deep_and_shared_graphs():
    expr = x
    for _ in range(1500):
        expr = sp.sin(expr, evaluate=False)
    shared = x
    for _ in range(24):
        shared = sp.Add(
            sp.sin(shared, evaluate=False), sp.Pow(shared, 2, evaluate=False), evaluate=False
        )
    for f in (sj.Function(expr, x).gradient(), sj.Function(shared, x).gradient()):
        assert len(repr(f)) < 100
        assert len(f.latex()) < 300_000


def test_function_repr():
    assert repr(G) == "L(x, y) = x**2*y"
    assert repr(F.jacobian()) == "J_f = [2*a*x*y, a*x**2]\n      [ cos(x),      1]"
    v = sp.symbols("x:3000")
    large = sj.Function(a * sp.Add(*v) ** 2, v).hessian()
    assert repr(large) == "<Function H_f of (x0, ..., x2999), shape (3000, 3000), parameters (a)>"
    assert large._repr_latex_() is None
    assert G._repr_latex_() == r"$\displaystyle L(x, y) = x^{2} y$"


def test_step_rule_latex():
    tex = sj.Momentum(lr=0.5, momentum=0.25).latex()
    assert r"\theta &\leftarrow \theta - \gamma g + \alpha \Delta" in tex
    assert r"\gamma &= 0.5" in tex and r"\alpha &= 0.25" in tex
    assert r"\gamma &= \frac{1}{k + 1}" in sj.GradientDescent(1 / (1 + sj.step)).latex()
    assert r"\left(1 - \beta_{1}\right) g" in sj.Adam()._repr_latex_()
    theta, g = sj.EquationRule.point, sj.EquationRule.gradient
    assert r"\operatorname{sign}" in sj.EquationRule({theta: theta - sp.sign(g)}).latex()
