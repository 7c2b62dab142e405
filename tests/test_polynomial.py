from fractions import Fraction

import numpy as np
import pytest
import sympy as sp
from numpy import polynomial as npp

import symjac as sj
from symjac.polynomial import polynomial

BASES = [npp.Polynomial, npp.Chebyshev, npp.Legendre, npp.Laguerre, npp.Hermite, npp.HermiteE]
t1, t2, t3 = sp.symbols("theta_1:4")
a, b = sp.symbols("a b")


def test_dicts_with_symbolic_coefficients():
    f = polynomial([{(1, 0, 0): a, (0, 0, 1): Fraction(1, 3)}, {(2, 0, 0): 2, (0, 3, 0): b}, {}])
    expected = sp.Matrix([a * t1 + t3 / 3, 2 * t1**2 + b * t2**3, 0])
    assert (f.variables, f.parameters, f.shape) == ((t1, t2, t3), (a, b), (3,))
    assert f.expr == expected
    assert f.jacobian().expr == expected.jacobian([t1, t2, t3])


def test_coefficient_arrays_agree_with_numpy(backend):
    rng = np.random.default_rng(0)
    first, second, points = rng.normal(size=(6, 7, 5)), rng.normal(size=(2, 3)), rng.random((9, 3))
    compiled = polynomial([first, second.tolist()]).compile(backend)
    P = npp.polynomial
    expected = np.stack([P.polyval3d(*points.T, first), P.polyval2d(*points.T[:2], second)], axis=1)
    np.testing.assert_allclose(compiled(points), expected, rtol=1e-11)
    expected_gradient = np.stack(
        [P.polyval3d(*points.T, P.polyder(first, axis=k)) for k in range(3)], axis=1
    )
    np.testing.assert_allclose(compiled.jacobian(points)[:, 0], expected_gradient, rtol=1e-11)


@pytest.mark.parametrize("basis", BASES)
@pytest.mark.parametrize("degree", [0, 1, 3, 80])
@pytest.mark.parametrize("mapping", [{}, {"domain": [-3, 7], "window": [-0.5, 1]}])
def test_series_agree_with_numpy(backend, basis, degree, mapping):
    series = basis(np.random.default_rng(1).normal(size=degree + 1), **mapping)
    xs = np.linspace(*series.domain, 11)
    compiled = polynomial([series]).compile(backend)
    for order, method in enumerate([compiled, compiled.jacobian, compiled.hessian]):
        expected = series.deriv(order)(xs)
        actual = method(xs[:, None]).ravel()
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-11 * abs(expected).max())


def test_series_of_very_high_degree(backend):
    compiled = polynomial(npp.Chebyshev.basis(1500), a).compile(backend)
    assert compiled(np.cos(0.7))[0] == pytest.approx(np.cos(1050), abs=1e-10)
    assert compiled.jacobian(1.0)[0] == 1500**2


def test_symbolic_series_and_array_variables():
    w = sp.IndexedBase("w", shape=(2,))
    f = polynomial([npp.Legendre(np.array([a, 0, b], dtype=object)), [[0, a], [b, 0]]], w)
    expected = sp.Matrix([a + b * sp.legendre(2, w[0]), a * w[1] + b * w[0]])
    assert sp.expand(f.expr - expected).is_zero_matrix


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([{(1, -1): 2}],), "at least 0"),
        (([{(0.5,): 2}],), "integer"),
        (([{(1,): 2, (1, 1): 3}],), "one length"),
        (([{(1, 1): 2}], [a]), "2 variables"),
        (([{(1,): "a"}],), "not str"),
        (([[1j, 2]],), "complex"),
        (([[[1, 2], [3]]],), "one length"),
        (([1, 2, 3],), r"pass \[c\]"),
        (([],), "at least one output"),
    ],
)
def test_invalid_input_raises(arguments, message):
    with pytest.raises(sj.SymjacError, match=message):
        polynomial(*arguments)


def test_poly1d_has_descending_coefficients():
    quadratic = np.poly1d([3, 2, 1])
    for outputs in (quadratic, [quadratic]):
        assert sj.polynomial(outputs)([2.0]).tolist() == [3 * 4 + 2 * 2 + 1]


def test_labelled_coefficients_are_not_read_by_position():
    with pytest.raises(sj.SymjacError, match="output 0 has labels"):
        sj.polynomial([pytest.importorskip("pandas").Series({2: 3.0, 0: 1.0})])
