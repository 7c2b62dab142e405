"""Empty and reversed ranges, in code and in closed forms."""

import numpy as np
import pytest
import sympy as sp

import symjac as sj

i, j, m, n = sp.symbols("i j m n", integer=True)
a = sp.Symbol("a")
x = sp.IndexedBase("x", shape=(n,))


@pytest.mark.parametrize(
    ("expr", "sizes", "expected"),
    [
        (sp.Sum(a * i, (i, 5, 2)), {}, 0),
        (sp.Product(a + i, (i, 3, 1)), {}, 1),
        (sp.Sum(a**i, (i, m, n)), {m: 5, n: 2}, 0),
        (sp.Sum(a**i, (i, 2, n)), {n: 0}, 0),
        (sp.Sum(a**j, (j, i + 2, n), (i, 0, n)), {n: 2}, a**2),
    ],
)
def test_sympy_evaluates_reversed_range_as_empty(expr, sizes, expected):
    f = sj.Function(expr, a)
    assert f.bind(sizes)(3.0) == float(sp.S(expected).subs(a, 3))
    assert sp.simplify(f.expr.subs(sizes).doit() - expected) == 0
    assert sp.simplify(f.gradient().expr.subs(sizes).doit() - sp.diff(expected, a)) == 0


@pytest.mark.parametrize(
    "expr",
    [
        sp.Sum(x[i] * x[i + 1], (i, 0, n - 2)),
        sp.Sum(x[i] * x[j], (j, i + 1, n - 1), (i, 0, n - 1)),
        sp.Sum(x[0] ** i, (i, -m, m)),
    ],
)
def test_range_that_is_never_reversed_is_unchanged(expr):
    assert sj.Function(expr, x).expr == expr


def test_latex_omits_clamp():
    assert r"\sum_{i=m}^{n} " in sj.Function(sp.Sum(a**i, (i, m, n)), a).gradient().latex()


@pytest.mark.parametrize("entry", [0.5, 2000.0, -2000.0])
def test_logarithm_of_one_plus_empty_sum_is_zero(backend, entry):
    f = sj.Function(sp.log(1 + sp.Sum(sp.exp(x[0]), (j, 1, n - 1))), x)
    for function in (f, f.specialize(n=1)):
        compiled = function.compile(backend)
        assert (compiled([entry]), compiled.gradient([entry]), compiled.hessian([entry])) == (
            0,
            0,
            0,
        )


def test_logarithm_of_empty_sum_is_minus_infinity(backend):
    f = sj.Function(sp.log(sp.Sum(x[j] ** 2, (j, 1, n - 1))), x)
    assert f.compile(backend)([2.0]) == f.specialize(n=1).compile(backend)([2.0]) == -np.inf


def test_infinite_factor_of_empty_sum_is_dropped(backend):
    compiled = sj.Function(sp.Sum(x[j] / a, (j, 1, n - 1)), a).compile(backend)
    assert compiled.value_and_gradient(0.0, x=[1.0]) == (0, 0)


def test_reciprocal_of_fixed_empty_sum_is_infinite(backend):
    f = sj.Function(x[0] + 1 / sp.Sum(x[j], (j, 1, n - 1)) + sp.Sum(x[j], (j, 0, n - 1)), x)
    assert f.specialize(n=1).compile(backend)([2.0]) == np.inf
