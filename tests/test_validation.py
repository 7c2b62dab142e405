"""Every integer argument accepts and rejects the same values."""

import numpy as np
import pytest
import sympy as sp

import symjac as sj
from symjac.errors import InputError, InputTypeError

x = sp.Symbol("x", real=True)
i, n = sp.symbols("i n", integer=True)
u = sp.IndexedBase("u", shape=(n,))


def apply_maxiter(value):
    return sj.minimize(sj.Function(x**2, x), 1.0, sj.GradientDescent(), maxiter=value).nit


def apply_memory(value):
    return sj.LBFGS(value).memory


def apply_order(value):
    return int(sp.degree(sj.Function(sp.exp(x), x).taylor(0, value).expr, x))


def apply_size(value):
    function = sj.Function(sp.Sum(u[i] ** 2, (i, 0, n - 1)), u)
    return function.specialize(n=value).gradient().shape[0]


def apply_threads(value):
    previous = sj.configure_native(threads=value)
    return sj.configure_native(threads=previous.threads).threads


@pytest.fixture(params=[apply_maxiter, apply_memory, apply_order, apply_size, apply_threads])
def apply_argument(request):
    """A function that passes its argument to symjac and returns the integer that took effect."""
    return request.param


@pytest.mark.parametrize("value", [2, 2.0, np.int32(2), np.float32(2), sp.Integer(2)], ids=repr)
def test_integer_value_is_accepted(apply_argument, value):
    actual = apply_argument(value)
    assert actual == 2
    assert type(actual) is int


@pytest.mark.parametrize(
    "value", [2.5, np.inf, np.nan, True, np.True_, "2", np.array([1, 2])], ids=repr
)
def test_non_integer_raises_type_error(apply_argument, value):
    with pytest.raises(InputTypeError, match="must be a whole number"):
        apply_argument(value)


@pytest.mark.parametrize("value", [-1, -1.0])
def test_value_below_minimum_raises(apply_argument, value):
    with pytest.raises(InputError, match=r"must be at least [01], not -1$"):
        apply_argument(value)
