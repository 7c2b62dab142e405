"""The Cholesky factor against NumPy, and its derivatives against sympy.diff."""

import pickle
from functools import cache

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose

import symjac as sj

n = sp.Symbol("n", integer=True)
A, v = sp.MatrixSymbol("A", n, n), sp.MatrixSymbol("v", n, 1)
LOSS = (v.T * sj.cholesky(A) * v).applyfunc(sp.sin)
VECTOR = np.array([0.3, -1.2, 0.7])


def create_matrix(size, seed=0):
    factor = np.random.default_rng(seed).normal(size=(size, size))
    return factor @ factor.T + np.eye(size)


@cache
def get_expected_derivatives():
    """Return the gradient of `LOSS` at a 3×3 matrix, and its Hessian's first row."""
    entries = sp.Matrix(3, 3, sp.symbols("a:9"))
    factor = ((entries + entries.T) / 2).cholesky(hermitian=False)
    gradient = sp.Matrix([sp.sin(factor.T.multiply(sp.Matrix(VECTOR)).dot(VECTOR))])
    gradient = gradient.jacobian(list(entries))
    point = dict(zip(entries, map(sp.Float, create_matrix(3).flat), strict=True))
    derivatives = gradient, gradient[:, :1].jacobian(list(entries))
    return [np.array(x.xreplace(point), float).reshape(3, 3) for x in derivatives]


@pytest.mark.parametrize("size", [1, 2, 7])
def test_value_matches_numpy(backend, size):
    matrices = np.stack([create_matrix(size, seed) for seed in range(3)])
    compiled = sj.Function(sj.cholesky(A), A).compile(backend)
    assert_allclose(compiled(matrices), np.linalg.cholesky(matrices))


def test_indefinite_matrix_gives_nan_for_itself_only():
    factors = sj.Function(sj.cholesky(A), A)([[[1, 2], [2, 1]], [[4, 0], [0, 9]]])
    assert np.isnan(factors[0]).all()
    assert factors[1].tolist() == [[2, 0], [0, 3]]


def test_derivatives_match_sympy(backend):
    gradient, hessian_row = get_expected_derivatives()
    compiled = sj.Function(LOSS, A).compile(backend).bind(v=VECTOR)
    direction = np.arange(9.0).reshape(3, 3)
    assert_allclose(compiled.gradient(create_matrix(3)), gradient)
    assert_allclose(compiled.jvp(create_matrix(3), direction), np.vdot(gradient, direction))
    assert_allclose(compiled.hessian(create_matrix(3))[0, 0], hessian_row)


def test_closed_form_prints_pickles_and_is_valid_input():
    gradient = sj.Function(LOSS, A).gradient()
    assert r"\operatorname{chol}" in gradient.latex()
    data = pickle.dumps(gradient.expr)
    assert b"frontend" not in data
    actual = sj.Function(pickle.loads(data), A)(create_matrix(3), v=VECTOR)
    assert_allclose(actual, get_expected_derivatives()[0])


def test_fixed_size_symbol_is_not_expanded():
    X = sp.MatrixSymbol("X", 3, 3)
    assert sj.cholesky(X).doit() == sj.cholesky(X)
    assert "cholesky(X)" in str(sj.gradient(sp.Trace(sj.cholesky(X)), X))


def test_explicit_matrix_of_scalars():
    x, y = sp.symbols("x y")
    factor = sj.cholesky(sp.Matrix([[x, y], [y, 5]]))
    assert factor.doit()[1, 0] == y / sp.sqrt(x)
    assert sp.diff(factor[1, 0], y) == 1 / sp.sqrt(x)
    assert_allclose(sj.Function(factor[1, 0], [x, y]).compile().gradient([4, 2]), [-1 / 8, 1 / 2])
    assert sj.Function(sj.cholesky(sp.Matrix([[x]])), x)(9.0) == 3


@pytest.mark.parametrize(("matrix", "message"), [(v, "square"), (np.eye(2), "SymPy matrix")])
def test_invalid_argument_raises(matrix, message):
    with pytest.raises(sj.SymjacError, match=message):
        sj.cholesky(matrix)
