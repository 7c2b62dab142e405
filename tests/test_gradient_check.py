import numpy as np
import pytest
import sympy as sp

import symjac as sj
from symjac.gradient_check import GradientMismatchError, check_gradient

x, y, a = sp.symbols("x y a")


def make_sine_with_derivative_error(error):
    class PerturbedSine(sp.Function):
        _imp_ = staticmethod(np.sin)

        def fdiff(self, argindex=1):
            return (1 + error) * sp.cos(self.args[0])

    return PerturbedSine


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
@pytest.mark.parametrize("point", [0, 0.7])
def test_rejects_slightly_wrong_fdiff(backend, scale, point):
    def check_with_error(error):
        f = sj.Function(y * make_sine_with_derivative_error(error)(x / scale), [y, x])
        return check_gradient(f.compile(backend), [2.0, point * scale])

    assert check_with_error(0).numerical[1] == pytest.approx(2 * np.cos(point) / scale, rel=1e-8)
    with pytest.raises(GradientMismatchError, match="by x"):
        check_with_error(1e-6)


@pytest.mark.parametrize(
    ("expr", "point"),
    [
        (sp.log(x), 1e-30),
        (sp.sqrt(x), 1e40),
        (sp.exp(x), 700),
        (sp.sin(x), 1e8),
        (sp.sin(x) + 1e12, 1),
        (sp.sin(1e6 * x), 0.3),
        (x + 1e-8 * sp.exp(-((x / 1e-8) ** 2)), 1e-8),
        ((x - 1) ** 2, 1),
        (x**3, 0),
        (sp.cos(x), np.pi),
        (sp.expand((x - 1) ** 6), 1.01),
        (1 - sp.cos(x), 1e-5),
        (sp.tanh(x), 25),
        (sp.Abs(x), 1e-9),
        (sp.floor(x), 0.999),
        (1 / (x - 1), 1 + 1e-7),
        (sp.asin(x), 0.999999),
    ],
)
def test_accepts_correct_derivatives_at_extreme_scales(backend, expr, point):
    check_gradient(sj.Function(expr, x).compile(backend), point)


def test_vectors_parameters_and_mappings():
    f = sj.Function([a * x * y, sp.sin(x)], [x, y])
    expected = [[6, 3], [np.cos(1), 0]]
    np.testing.assert_allclose(
        check_gradient(f, {"y": 2, x: 1}, a=3).numerical, expected, atol=1e-8
    )
    assert check_gradient(f, [1, 2], a=[3, 4, 5]).numerical.shape == (3, 2, 2)


@pytest.mark.parametrize(
    ("point", "message"), [([-1.0], "not finite"), ([0.0], "both sides"), ([[1.0], [2.0]], "batch")]
)
def test_invalid_point_raises(point, message):
    with pytest.raises(sj.SymjacError, match=message):
        check_gradient(sj.Function(sp.sqrt(x), [x]), point)
