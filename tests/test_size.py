import math
import pickle

import numpy as np
import pytest
import sympy as sp

import symjac as sj
from symjac.ir import builder

x = sp.Symbol("x")


def build_unevaluated(cls, *args):
    """Bypass SymPy's constructors, which recurse and take quadratic time on deep expressions."""
    expr = sp.Basic.__new__(cls, *args)
    if cls in (sp.Add, sp.Mul):
        expr.is_commutative = True
    hash(expr)
    return expr


def build_long_sum(n):
    terms = [build_unevaluated(sp.Pow, x, sp.Integer(k)) for k in range(1, n + 1)]
    return build_unevaluated(sp.Add, *terms), sum(k * 0.5 ** (k - 1) for k in range(1, n + 1))


def build_long_product(n):
    factors = [build_unevaluated(sp.Add, x, sp.Float(0.5 + 1 / k**2)) for k in range(1, n + 1)]
    values = [1 + 1 / k**2 for k in range(1, n + 1)]
    return build_unevaluated(sp.Mul, *factors), math.prod(values) * sum(
        1 / value for value in values
    )


def build_deep_chain(n):
    expr, value, derivative = x, 0.5, 1.0
    for _ in range(n):
        expr, value, derivative = (
            build_unevaluated(sp.sin, expr),
            math.sin(value),
            derivative * math.cos(value),
        )
    return expr, derivative


def build_shared_chain(n):
    expr, value, derivative = x, 0.5, 1.0
    for _ in range(n):
        expr = build_unevaluated(
            sp.Mul, build_unevaluated(sp.sin, expr), build_unevaluated(sp.cos, expr)
        )
        value, derivative = math.sin(2 * value) / 2, derivative * math.cos(2 * value)
    return expr, derivative


def build_deep_piecewise(n):
    pair = sp.functions.elementary.piecewise.ExprCondPair
    expr = x
    for k in range(n):
        active_branch = build_unevaluated(
            pair,
            build_unevaluated(sp.sin, expr),
            build_unevaluated(sp.StrictLessThan, expr, sp.Integer(k + 1)),
        )
        expr = build_unevaluated(
            sp.Piecewise,
            active_branch,
            build_unevaluated(pair, build_unevaluated(sp.log, x), sp.true),
        )
    return expr, build_deep_chain(n)[1]


@pytest.fixture(
    scope="module",
    params=[
        build_long_sum,
        build_long_product,
        build_deep_chain,
        build_shared_chain,
        build_deep_piecewise,
    ],
)
def large_function(request):
    """An unpickled function, which both backends compile, and its derivative at 0.5."""
    expr, derivative = request.param(1500)
    return pickle.loads(pickle.dumps(sj.Function(expr, x))), derivative


def test_large_expressions(backend, large_function):
    f, derivative = large_function
    compiled = f.compile(backend)
    assert compiled.gradient(0.5) == pytest.approx(derivative, rel=1e-9)
    assert compiled.gradient([0.5, 0.5]) == pytest.approx([derivative] * 2, rel=1e-9)
    assert compiled.hessian(0.5) == pytest.approx(
        (compiled.gradient(0.500001) - compiled.gradient(0.499999)) / 2e-6, 1e-4
    )
    assert len(repr(f)) + len(repr(f.gradient())) < 2000


def test_exceeding_max_nodes_raises(monkeypatch):
    monkeypatch.setattr(builder, "MAX_NODES", 5000)
    xs = sp.symbols("x:200")
    f = sj.Function(sp.sin(sp.Add(*(s**2 for s in xs))), xs)
    with pytest.raises(sj.SymjacError, match="5,000 distinct operations"):
        f.hessian()([0.0] * 200)


@pytest.mark.parametrize("is_smooth", [True, False])
def test_maximum_of_1200_unrolled_terms(is_smooth):
    variables, point = sp.symbols("v:1200"), np.sin(np.arange(1200))
    weights = np.exp(point) if is_smooth else point == point.max()
    if is_smooth:
        expr, expected = sp.log(sp.Add(*map(sp.exp, variables))), np.log(weights.sum())
    else:
        expr, expected = sp.Max(*variables, evaluate=False), point.max()
    value, gradient = sj.Function(expr, variables).compile().value_and_gradient(point)
    np.testing.assert_allclose([value, *gradient], [expected, *weights / weights.sum()])
