import itertools
import math

import mpmath
import numpy as np
import pytest
import sympy as sp

import symjac as sj

x, y, z, a, b = sp.symbols("x y z a b")
n = sp.Symbol("n", integer=True, positive=True)
i = sp.Symbol("i", integer=True)


def build_reference_taylor(expr, variables, centre, order):
    total = 0
    for powers in itertools.product(range(order + 1), repeat=len(variables)):
        if sum(powers) <= order:
            term = expr.diff(*zip(variables, powers, strict=False)).subs(
                dict(zip(variables, centre, strict=False))
            )
            offsets = (
                (v - c) ** k / math.factorial(k)
                for v, c, k in zip(variables, centre, powers, strict=False)
            )
            total += term * sp.Mul(*offsets)
    return total


@pytest.mark.parametrize(
    ("expr", "variables", "centre", "order", "text"),
    [
        (x**4, x, 1, 6, "1 + 4*(x - 1) + 6*(x - 1)**2 + 4*(x - 1)**3 + (x - 1)**4"),
        (sp.sin(x) + sp.cos(x), x, 0, 5, "1 + x - x**2/2 - x**3/6 + x**4/24 + x**5/120"),
        (
            x**2 + 2 * x * y + y**3,
            [x, y],
            [1, 2],
            3,
            "13 + 6*(x - 1) + 14*(y - 2) + (x - 1)**2 + 2*(x - 1)*(y - 2) + 6*(y - 2)**2"
            " + (y - 2)**3",
        ),
    ],
)
def test_textbook_examples_print_in_degree_order(expr, variables, centre, order, text):
    polynomial = sj.Function(expr, variables).taylor(centre, order)
    assert sp.expand(polynomial.expr - sp.parse_expr(text)) == 0
    assert text in " ".join(repr(polynomial).split())


def test_closed_form_is_exact_and_in_powers_of_offset():
    terms = sj.Function(x**4, x).taylor(1, 2).expr.args
    assert {term.as_coeff_Mul() for term in terms} == {(1, 1), (4, x - 1), (6, (x - 1) ** 2)}
    assert sp.expand(sj.Function(x**4, x).taylor(1, 30).expr) == x**4
    assert not sj.Function(sp.exp(sp.sin(x)), x).taylor(sp.pi / 3, 4).expr.has(sp.Float)


@pytest.mark.parametrize("centre", [(1, 2), (sp.Rational(1, 2), sp.pi), (a, b)])
@pytest.mark.parametrize(
    "expr",
    [sp.exp(x * y) / (1 + x), sp.atan2(y, x), x**y, sp.log(z + x * y) * sp.sin(y), sp.tanh(x - y)],
)
def test_several_variables_by_total_degree(expr, centre):
    actual = sj.Function(expr, [x, y]).taylor(centre, 3).expr
    values = {x: 0.3, y: 1.4, z: 2.5, a: 0.7, b: 1.1}
    expected = build_reference_taylor(expr, [x, y], centre, 3)
    assert float(actual.subs(values)) == pytest.approx(float(expected.subs(values)), rel=1e-11)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, t: m.exp(m.sin(t)),
        lambda m, t: m.tan(t) / m.sqrt(1 + t**2),
        lambda m, t: m.log(1 + m.exp(t)) * m.asin(t),
        lambda m, t: t**t,
    ],
)
def test_high_order_against_mpmath(function, backend):
    with mpmath.workdps(60):
        coefficients = mpmath.taylor(lambda t: function(mpmath, t), mpmath.mpf(0.5), 25)
        # The offset is large enough for every term to be significant.
        expected = float(mpmath.polyval(coefficients[::-1], 0.75))
    actual = sj.Function(function(sp, x), x).taylor(0.5, 25).compile(backend)(1.25)
    assert actual == pytest.approx(expected, rel=1e-10)


def test_exact_coefficients_at_high_order():
    coefficient = sj.Function(sp.tan(x), x).taylor(0, 61).expr.coeff(x, 61)
    assert coefficient == 2**62 * (2**62 - 1) * abs(sp.bernoulli(62)) / sp.factorial(62)


def test_vector_output_with_symbolic_expansion_point(backend):
    exprs = [sp.sin(x * y), z * sp.exp(x) + y**3]
    polynomial = sj.Function(exprs, [x, y]).taylor({x: a, "y": b}, 2)
    assert polynomial.parameters == (a, b, z)
    expected = sp.Matrix([build_reference_taylor(e, [x, y], [a, b], 2) for e in exprs]).jacobian(
        [x, y]
    )
    assert sp.expand(polynomial.jacobian().expr - expected).is_zero_matrix
    actual = polynomial.compile(backend).jacobian([0.2, 0.9], a=1.0, b=0.5, z=3.0)
    np.testing.assert_allclose(
        actual, np.array(expected.subs({x: 0.2, y: 0.9, a: 1, b: 0.5, z: 3}), float)
    )


def test_many_variables_compile_without_enumerating_monomials(backend):
    v = sp.symbols("v:60")
    actual = sj.Function(sp.exp(sum(v)), v).taylor(0, 8).compile(backend)(np.full(60, 0.05))
    assert actual == pytest.approx(sum(3.0**k / math.factorial(k) for k in range(9)))


def test_arrays_of_symbolic_size(backend):
    w, w0 = (sp.IndexedBase(name, shape=(n,)) for name in ("w", "w0"))
    f = sj.Function(sp.log(sp.Sum(sp.exp(w[i]), (i, 0, n - 1))), w)
    centre, h, compiled = np.array([0.1, -0.4, 0.9]), np.array([0.3, 0.2, -0.5]), f.compile(backend)
    expected = (
        compiled(centre) + compiled.gradient(centre) @ h + h @ compiled.hessian(centre) @ h / 2
    )
    assert f.taylor(w0, 2).compile(backend)(centre + h, w0=centre) == pytest.approx(expected)


def test_matrix_variable(backend):
    X = sp.MatrixSymbol("X", 2, 2)
    h = np.array([[0.1, 0.2], [-0.3, 0.4]])
    actual = sj.Function(X.inv(), X).taylor(np.eye(2), 3).compile(backend)(np.eye(2) + h)
    np.testing.assert_allclose(actual, np.eye(2) - h + h @ h - h @ h @ h)


@pytest.mark.parametrize(
    ("expr", "centre"),
    [
        (sp.sin(a * x) / x, 0),
        ((1 - sp.cos(x)) / x**2, 0),
        (x / (sp.exp(x) - 1), 0),
        (1 / x - 1 / sp.sin(x), 0),
        (sp.log(sp.sin(x) / x) / x**2, 0),
        (sp.log(x) / (x - 1), 1),
        (sp.sin(x - a) / (x - a), a),
        ((x**3 - a**3) / (x - a), a),
        (x * sp.cot(x), 0),
        (sp.coth(x) - 1 / x, 0),
        (x * sp.csc(x) + x * sp.csch(x), 0),
        (sp.cos(x) * sp.tan(x), sp.pi / 2),
    ],
)
def test_removable_singularities(expr, centre, backend):
    actual, expected = (
        sj.Function(expr, x).taylor(centre, 5),
        sp.series(expr, x, centre, 6).removeO(),
    )
    assert sp.expand(actual.expr - expected) == 0
    values = dict.fromkeys(actual.parameters, 2.0)
    assert actual.compile(backend).bind(values)(0.5) == pytest.approx(
        float(expected.subs({x: 0.5, a: 2}))
    )


@pytest.mark.parametrize(
    "expr",
    [
        sp.Piecewise((sp.sin(x) / x, sp.Ne(x, 0)), (1, True)),
        sp.Piecewise((1, sp.Eq(x, 0)), (sp.sin(x) / x, True)),
    ],
)
def test_single_point_branch_does_not_affect_derivatives(expr, backend):
    actual = sj.Function(expr, x).taylor(0, 4)
    assert actual.expr == 1 - x**2 / 6 + x**4 / 120
    assert actual.compile(backend)(1.0) == pytest.approx(1 - 1 / 6 + 1 / 120)


@pytest.mark.parametrize(
    "term", [x**i / sp.factorial(i), (-1) ** i * x ** (2 * i + 1) / (i + 1), sp.sin(x) ** i]
)
def test_power_series_at_its_centre(term, backend):
    actual = sj.Function(sp.Sum(term, (i, 0, n)), x).taylor(0, 3)
    expected = build_reference_taylor(sum(term.subs(i, k) for k in range(6)), [x], [0], 3)
    assert sp.expand(actual.expr.subs(n, 5).doit() - expected) == 0
    assert actual.compile(backend)(0.5, n=5) == pytest.approx(float(expected.subs(x, 0.5)))


def test_only_active_branch_is_expanded():
    f = sj.Function(sp.Piecewise((sp.log(x), x > 1), (sp.exp(x), True)) + abs(x - 2), x)
    assert f.taylor(0, 2).expr == 3 + x**2 / 2


@pytest.mark.parametrize(
    ("expr", "centre", "order", "message"),
    [
        (sp.log(x), 0, 1, "no finite real value"),
        (sp.sin(x) / x**2, 0, 1, "no finite real value"),
        (sp.log(x), -1, 1, "no finite real value"),
        (1 / (2 * x - sp.pi), sp.pi / 2, 1, "no finite real value"),
        (x ** sp.Rational(5, 2), 0, 3, "derivative of order 3"),
        (1 / (x - a), a, 1, "no finite real value"),
        (sp.log(x - a), a, 1, "no finite real value"),
        (sp.Piecewise((0, sp.Eq(x, 0)), (x * sp.log(x), True)), 0, 1, "no finite real value"),
        (sp.Sum(x**i, (i, -1, n)), 0, 1, "no finite real value"),
        (x, [1, 2], 1, "2 values"),
        (x, {y: 1}, 1, "y, which is not one of the variables"),
        (x, "1", 1, "SymPy expression"),
        (x, float("nan"), 1, "finite and real"),
        (x, x + 1, 1, "holds the variable"),
        (x, 0, -1, "at least 0"),
        (x, 0, 1.5, "whole number"),
    ],
)
def test_invalid_input_raises(expr, centre, order, message):
    with pytest.raises(sj.SymjacError, match=message):
        sj.Function(expr, x).taylor(centre, order)


def test_specialized_function_takes_numeric_point():
    i, n = sp.symbols("i n", integer=True)
    u = sp.IndexedBase("u", shape=(n,))
    cubic = sj.Function(sp.Sum(u[i] ** 3, (i, 0, n - 1)), u).specialize(n=2)
    assert cubic.taylor([1, 2], 1)([2, 4]) == 9 + 3 * 1 + 12 * 2
