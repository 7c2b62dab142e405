"""A user's numeric implementation gives the same values in a batch as in scalar calls."""

import math

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose
from scipy import special
from scipy.interpolate import CubicSpline
from sympy.utilities.lambdify import implemented_function

import symjac as sj

x, y = sp.symbols("x y")
POINTS = np.array([[3.0, 4.0], [6.0, -8.0], [0.5, 2.0]])


def use_augmented_assignment(u, v):
    total = u
    total += v
    return total * u


def catch_every_exception(u, v):
    try:
        return u * math.cos(v)
    except Exception:
        return 0 * u


SCALAR_IMPLEMENTATIONS = {
    "norm": lambda u, v: u / np.linalg.norm([u, v]),
    "maximum": lambda u, v: u - np.max([u, v]),
    "sum method": lambda u, v: u / np.exp(v).sum(),
    "dot": lambda u, v: u + np.dot(u, v),
    "constant array": lambda u, v: v * np.sum(u * np.array([1.0, 2.0, 3.0])),
    "converted": lambda u, v: v * np.asarray(u).mean(),
    "running sum": lambda u, v: np.cumsum(u).reshape(np.shape(u)) * v,
    "branch": lambda u, v: u if np.all(v > 0) else -u,
    "count": lambda u, v: (u > 0) + (v > 0),
    "handler": catch_every_exception,
}
ELEMENTWISE_IMPLEMENTATIONS = {
    "ufuncs": lambda u, v: np.hypot(u, v) * special.erf(v) ** 2,
    "where": lambda u, v: np.where((u > 1) & (v > 0), np.clip(u, 0, 2), abs(v)),
    "tables": lambda u, v: np.interp(u, [0, 5, 9], [1, 2, 0]) * np.polyval([1, 2, 3], v),
    "augmented assignment": use_augmented_assignment,
}


@pytest.mark.parametrize("name", SCALAR_IMPLEMENTATIONS | ELEMENTWISE_IMPLEMENTATIONS)
def test_batch_matches_scalar_calls(backend, name):
    implementation, calls = (SCALAR_IMPLEMENTATIONS | ELEMENTWISE_IMPLEMENTATIONS)[name], []

    def record_call(u, v):
        calls.append(1)
        return implementation(u, v)

    function = implemented_function("body", record_call)
    actual = sj.Function(function(x, y), [x, y]).compile(backend)(POINTS)
    assert_allclose(actual, [implementation(u, v) for u, v in POINTS.tolist()])
    if name in ELEMENTWISE_IMPLEMENTATIONS:
        assert len(calls) == 1


def test_scipy_interpolator_is_called_once_for_a_batch(monkeypatch):
    spline, calls = CubicSpline([0, 1, 2, 3], [0, 1, 8, 27]), []
    evaluate = CubicSpline.__call__

    def record_call(*args):
        calls.append(1)
        return evaluate(*args)

    monkeypatch.setattr(CubicSpline, "__call__", record_call)
    function = sj.Function(implemented_function("cube", spline)(x), x)
    assert_allclose(function([0.5, 1.5, 2.5]), [0.125, 3.375, 15.625])
    assert len(calls) == 1
