import math

import numpy as np
import pytest
import sympy as sp
from sympy.utilities.lambdify import implemented_function

import symjac as sj

x, y, t = sp.symbols("x y t")
q, g = sp.Function("q")(t), sp.Function("g")


class SqrtWithFdiff(sp.Function):
    def fdiff(self, argindex=1):
        return self / (2 * self.args[0])


class ScalarImplementation(SqrtWithFdiff):
    _imp_ = staticmethod(math.sqrt)


class ArrayImplementation(SqrtWithFdiff):
    _imp_ = staticmethod(lambda x: np.power(x, 0.5))


class Evalf(SqrtWithFdiff):
    def _eval_evalf(self, prec):
        return sp.sqrt(self.args[0])._eval_evalf(prec)


class Eval(SqrtWithFdiff):
    @classmethod
    def eval(cls, x):
        return sp.sqrt(x) if x.is_Number else None


class RewriteWithFdiff(SqrtWithFdiff):
    def _eval_rewrite_as_Pow(self, x, **hints):
        return sp.sqrt(x)


class Rewrite(sp.Function):
    def _eval_rewrite(self, rule, args, **hints):
        return sp.sqrt(args[0]) if rule is sp.sqrt else None


@pytest.mark.parametrize(
    "sqrt_class",
    [ScalarImplementation, ArrayImplementation, Evalf, Eval, RewriteWithFdiff, Rewrite],
)
def test_user_functions(backend, sqrt_class):
    compiled = sj.Function(sqrt_class(x) + sqrt_class(9, evaluate=False), x).compile(backend)
    np.testing.assert_allclose(compiled([4, -1, 16]), [5, np.nan, 7])
    assert np.isnan(compiled(-1))
    assert compiled.gradient(4) == pytest.approx(1 / 4)
    assert compiled.hessian([4, 4]) == pytest.approx([-1 / 32] * 2)


def test_implementations_with_same_name_and_integer_results(backend):
    first, second = implemented_function("exp", lambda x: 10**18), implemented_function("exp", int)
    compiled = sj.Function(y * first(x) * second(x), [x, y]).compile(backend)
    assert compiled([100.5, 1]) == 1e20
    assert compiled([[100.5, 1], [2, 3]]).tolist() == [1e20, 6e18]
    assert compiled.function.partial(y).compile(backend)([2, 3]) == 2e18
    with pytest.raises(sj.SymjacError, match="exp has no known derivative"):
        compiled.gradient([1, 1])


@pytest.mark.parametrize("implementation", [lambda x: {}[x], lambda x: None, lambda x: [x, x], str])
def test_error_names_faulty_implementation(backend, implementation):
    with pytest.raises(sj.SymjacError, match="body of faulty"):
        sj.Function(implemented_function("faulty", implementation)(x), x).compile(backend)(1.0)


def test_builtin_name_does_not_supply_implementation(backend):
    with pytest.raises(sj.SymjacError, match="gamma has no numeric form"):
        sj.Function(type("gamma", (sp.Function,), {"__module__": __name__})(x), x).compile(backend)(
            1
        )


@pytest.mark.parametrize(
    "expr",
    [
        sp.Derivative(sp.sin(x * y), x, 2, y),
        x * sp.Derivative(x * sp.Derivative(sp.exp(x * y), y), x),
        sp.Subs(sp.Derivative(sp.sin(t * y), t), t, x**2),
        sp.Subs(x**2 * y, (x, y), (y, x)),
        sp.Sum(sp.Derivative(x**t * y, x), (t, 1, 3)),
        sp.Derivative(sp.besselj(1, x * y), x),
        sp.Lambda(t, t**2 * y)(x),
    ],
    ids=str,
)
def test_unevaluated_forms(backend, expr):
    substituted = (
        expr.expr.xreplace({x: y, y: x}) if expr.func is sp.Subs and len(expr.point) > 1 else expr
    )
    expected = [float(substituted.doit().diff(v).subs({x: 0.7, y: 1.3})) for v in (x, y)]
    f = sj.Function(expr, [x, y])
    assert f.parameters == ()
    np.testing.assert_allclose(f.compile(backend).gradient([0.7, 1.3]), expected, rtol=1e-12)


def test_derivative_has_real_semantics_and_preserves_sharing(backend):
    assert sj.Function(sp.Derivative(sp.Abs(x) ** 3, x), x).compile(backend)(-2) == -12
    modulus = sp.Derivative(sp.Abs(x + 4 * sp.I), x)
    imaginary_part = sp.im(sp.Derivative(sp.exp(sp.I * x), x), evaluate=False)
    assert sj.Function([modulus, imaginary_part], x).compile(backend)(3) == pytest.approx(
        [0.6, math.cos(3)]
    )
    r = x
    for _ in range(40):
        r = 2.75 * r * (1 - r) + sp.sin(r) / 10
    unevaluated = sp.Expr.__new__(sp.Derivative, r, sp.Tuple(x, 1))
    actual = sj.Function(unevaluated, x).compile(backend)(0.3)
    assert actual == pytest.approx(sj.Function(r, x).compile(backend).gradient(0.3))


def test_euler_lagrange_equation(backend):
    velocity, acceleration = q.diff(t), q.diff(t, 2)
    lagrangian = (2 + sp.sin(q)) * velocity**2 / 2 + sp.cos(q)
    residual = sp.Derivative(sp.Derivative(lagrangian, velocity), t) - sp.Derivative(lagrangian, q)
    f = sj.Function(residual, [q, velocity])
    assert f.parameters == (acceleration,)
    expected = (2 + math.sin(0.5)) * 3 + math.cos(0.5) * 2 + math.sin(0.5)
    assert f.compile(backend).bind({acceleration: 3})([0.5, 2]) == pytest.approx(expected)


def test_derivatives_of_field_are_parameters():
    u = g(y, t)
    assert set(sj.Function(x * sp.Derivative(u**2, t), x).parameters) == {u, u.diff(t)}


@pytest.mark.parametrize(
    ("expr", "variable"),
    [
        (x * g(x), x),
        (g(x**2, y), x),
        (g(x, x), x),
        (g(q), q),
        (t * q.diff(t), t),
        (g(x).diff(x), x),
    ],
    ids=str,
)
def test_undefined_function_of_variable_is_not_constant(backend, expr, variable):
    f = sj.Function(expr, variable)
    with pytest.raises(sj.SymjacError, match=r"[gq] has no numeric form"):
        f.compile(backend).bind(dict.fromkeys(f.parameters, 1.0)).gradient(1.0)

    def substitute_polynomials(form):
        cubic = form.replace(g, lambda *args: args[0] ** 3 * args[-1] ** 2)
        return cubic.subs(q, t**3).doit().expand()

    assert substitute_polynomials(f.partial(variable).expr) == substitute_polynomials(
        expr.diff(variable)
    )


def test_undefined_function_of_index_or_parameter_is_not_constant(backend):
    with pytest.raises(sj.SymjacError, match="g has no numeric form"):
        sj.Function(sp.Sum(x * g(t), (t, 1, 3)), x).compile(backend)(1.0)
    with pytest.raises(sj.SymjacError, match=r"q\(t\) depends"):
        sj.Function(x * t * q, x).partial(t)


@pytest.mark.parametrize(
    ("expr", "remedy"),
    [
        (sp.Integral(t * x, (t, 0, 1)), "quadrature"),
        (sp.Limit(x * t, t, 0), "doit"),
        (x + sp.Order(x**2), "removeO"),
        (sp.Lambda(t, x), "apply"),
        (sp.Derivative(sp.sin(x), (x, y)), "order"),
    ],
)
def test_unsupported_expression_error_suggests_remedy(expr, remedy):
    with pytest.raises(sj.SymjacError, match=remedy):
        sj.Function(expr, x)


@pytest.mark.parametrize(
    "name",
    ["lambda", "None", r"\dot{\theta}_1", "θ", "ℌ", "e", "pi", "gamma", "a0", "a b", "1/0)\n#"],
)
def test_arbitrary_symbol_names(backend, name):
    s = sp.Symbol(name)
    expr = sp.gamma(s) * sp.E * sp.pi * x
    expected = 2 * math.e * math.pi
    assert sj.Function(expr, [x, s]).compile(backend).gradient([1, 3])[0] == pytest.approx(expected)
    assert sj.Function(expr, x).compile(backend)(1, **{name: 3}) == pytest.approx(expected)


def test_distinct_symbols_with_same_name(backend):
    first, second = sp.Symbol("k"), sp.Symbol("k", positive=True)
    compiled = sj.Function(x * (first - 2 * second), x).compile(backend)
    assert compiled.bind({first: 1, second: 5})(1.0) == -9
    with pytest.raises(sj.SymjacError, match="k"):
        compiled(1.0, k=1)
