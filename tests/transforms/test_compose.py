"""Compositions and fixed sizes."""

import pickle

import numpy as np
import pytest
import sympy as sp

import symjac as sj

i, j, m, n = sp.symbols("i j m n", integer=True)
a, p, q, t = sp.symbols("a p q t")
x, u = sp.IndexedBase("x", shape=(n,)), sp.IndexedBase("u", shape=(m,))
squares = sj.Function(sp.Sum(u[j] ** 2, (j, 0, m - 1)), u)
differences = sj.Function(sj.vector(x[i + 1] - a * x[i], (i, 0, n - 2)), x)


def test_chain_rule_on_circle():
    h = sj.Function(p**2 + 2 * q, [p, q]).compose(sj.Function([sp.sin(t), sp.cos(t)], t))
    assert sp.expand(h.gradient().expr - 2 * sp.sin(t) * (sp.cos(t) - 1)) == 0


def test_variables_are_substituted_simultaneously(backend):
    f = sj.Function([q, a * p**2], [p, q])
    thrice = f.compose(f).compose(f)
    assert thrice.expr == sp.Matrix([a * q**2, a**3 * p**4])
    assert thrice.parameters == (a,)
    assert thrice.compile(backend).jacobian([1.0, 3.0], a=2.0).tolist() == [[0, 12], [32, 0]]


def test_sizes_are_matched(backend):
    point = np.array([1.0, 4.0, 9.0, 16.0])
    compiled = squares.compose(differences).compile(backend).bind(a=1.0)
    assert compiled(point) == 83
    assert compiled.gradient(point).tolist() == [-6, -4, -4, 14]
    twice = differences.compose(differences)
    assert twice.shape == (n - 2,)
    assert twice.compile(backend)(point, a=1.0).tolist() == [2, 2]


def test_layouts_are_matched(backend):
    list_output = sj.Function([t, t**2, 3], t)
    assert squares.compose(list_output).compile(backend).gradient(2.0) == 36
    concatenated = sj.Function([sj.vector(2 * x[i], (i, 0, n - 1)), x[0] ** 2], x)
    assert squares.compose(concatenated).compile(backend).gradient([1.0, 2.0]).tolist() == [12, 16]
    pair = sj.Function(p * q, [p, q]).compose(differences.specialize(n=3))
    assert pair.compile(backend)([1.0, 4.0, 9.0], a=1.0) == 15
    assert sj.Function(p**2, [p]).compose(squares).compile(backend)([1.0, 2.0]) == 25


def test_outer_parameter_may_be_inner_variable(backend):
    w = sp.IndexedBase("w", shape=(2,))
    outer = sj.Function(p * sp.Sum(w[i], (i, 0, 1)), p)
    h = outer.compose(sj.Function(w[0] * w[1], w))
    assert h.parameters == ()
    assert h.compile(backend).gradient([2.0, 3.0]).tolist() == [21, 16]


@pytest.mark.parametrize("inner", [differences, sj.Function([t, t, t], t), sj.Function(t, t)])
def test_shape_mismatch_error_names_both_shapes(inner):
    with pytest.raises(sj.SymjacError, match=r"shape \(2,\).*has shape"):
        sj.Function(p * q, [p, q]).compose(inner)


def test_inactive_branch_is_guarded_across_composition(backend):
    outer = sj.Function(sp.Max(p, 1), p)
    assert outer.compose(sj.Function(sp.sqrt(t), t)).compile(backend).gradient(0.0) == 0


def test_specialize_unrolls_entries(backend):
    loss = squares.compose(differences)
    unrolled = (x[1] - a * x[0]) ** 2 + (x[2] - a * x[1]) ** 2
    assert loss.specialize(n=3).expr == unrolled
    expected = sp.Matrix([unrolled]).jacobian([x[0], x[1], x[2]])
    for jacobian in (loss.specialize({n: 3}).jacobian(), loss.jacobian().specialize(n=3)):
        assert jacobian.shape == (3,)
        assert sp.expand(jacobian.expr - expected) == sp.zeros(1, 3)
        copy = pickle.loads(pickle.dumps(jacobian))
        assert copy.compile(backend)([1.0, 4.0, 9.0], a=1.0).tolist() == [-6, -4, 10]
    with pytest.raises(sj.SymjacError):
        loss.specialize(n=3)([1.0, 2.0], a=1.0)


def test_specialize_preserves_arrays_and_other_sizes(backend):
    A, v = sp.MatrixSymbol("A", m, n), sp.MatrixSymbol("v", n, 1)
    f = sj.Function(A * v, v).specialize(n=2)
    assert (f.shape, f.variables, f.parameters) == ((m,), (v,), (A,))
    assert f.compile(backend)([1.0, 2.0], A=np.ones((3, 2))).tolist() == [3, 3, 3]
    assert f.specialize(m=1).expr == sp.Matrix([A[0, 0] * v[0, 0] + A[0, 1] * v[1, 0]])


@pytest.mark.parametrize("sizes", [{"k": 2}, {"a": 2}, {"n": 2.5}, {"n": -1}, {"n": 2, n: 3}])
def test_invalid_size_raises(sizes):
    with pytest.raises(sj.SymjacError):
        differences.specialize(sizes)


def test_index_outside_fixed_size_raises():
    with pytest.raises(sj.SymjacError, match="x is read at 2"):
        _ = sj.Function(x[2] ** 2, x).specialize(n=2).expr


def test_log_softmax_is_stable_across_composition(backend):
    total = sp.Sum(sp.exp(x[j]), (j, 0, n - 1))
    softmax = sj.Function(sj.vector(sp.exp(x[i]) / total, (i, 0, n - 1)), x)
    loss = sj.Function(-sp.Sum(sp.log(u[j]), (j, 0, m - 1)), u).compose(softmax)
    value, gradient = loss.compile(backend).value_and_gradient([1000.0, -1000.0])
    assert (value, gradient.tolist()) == (2000, [1, -1])
    sigmoid = sj.Function(1 / (1 + sp.exp(-t)), t)
    assert sj.Function(sp.log(p), p).compose(sigmoid).compile(backend)(-1000.0) == -1000
