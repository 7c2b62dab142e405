import numpy as np
import pytest
import sympy as sp

import symjac as sj


@pytest.fixture
def quadratic(backend):
    """Example 7.1 of *Mathematics for Machine Learning*; its minimum is at (97/39, 1/39)."""
    x, y = sp.symbols("x y")
    return sj.Function(x**2 + x * y + 10 * y**2 - 5 * x - 3 * y, [x, y]).compile(backend)


@pytest.fixture
def rosenbrock(backend):
    x, y = sp.symbols("x y")
    return sj.Function((1 - x) ** 2 + 100 * (y - x**2) ** 2, [x, y]).compile(backend)


@pytest.fixture
def linear_regression(backend):
    """The squared error of a straight line at one example, and 50 noisy examples."""
    a, b, x, y = sp.symbols("a b x y")
    rng = np.random.default_rng(1)
    xs = rng.normal(size=50)
    data = {x: xs, y: 2 * xs - 1 + 0.1 * rng.normal(size=50)}
    return sj.Function((a * x + b - y) ** 2, [a, b]).compile(backend), data
