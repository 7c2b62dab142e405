"""Random expressions agree with mpmath to second order."""

import operator
import os

import numpy as np
import sympy as sp
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from tests.mpmath_oracle import compute_exact_derivatives, get_function, iterate_derivatives

x, y, t = sp.symbols("x y t")
# Each function is defined for every real operand.
UNARY = [
    sp.exp, sp.sin, sp.cos, sp.atan, sp.sinh, sp.cosh, sp.tanh, sp.sech, sp.asinh, operator.neg,
    lambda a: a**2,
    lambda a: 1 - a,
    lambda a: sp.exp(-a),
    lambda a: sp.exp(a) - 1,
    lambda a: 1 / (1 + sp.exp(-a)),
    lambda a: sp.log(1 + sp.exp(a)),
    lambda a: sp.log(1 + a**2),
    lambda a: sp.log(sp.cosh(a)),
    lambda a: sp.sqrt(2 + a**2),
]  # fmt: skip
BINARY = [
    operator.add, operator.sub, operator.mul, operator.truediv,
    lambda a, b: a * sp.exp(b),
    lambda a, b: sp.exp(a) / (sp.exp(a) + 3 * sp.exp(b)),
    lambda a, b: sp.log(a**2 + sp.exp(b)),
    lambda a, b: sp.log(1 + sp.exp(a) + sp.exp(b)) - a,
    lambda a, b: sp.log(a**2 * sp.exp(b)),
    lambda a, b: (1 + sp.exp(a)) ** b,
    lambda a, b: (a**2 + t**2) ** b,
    lambda a, b: sp.sqrt(a**2 + b**2),
    lambda a, b: sp.Piecewise((a, x > y), (b, True)),
]  # fmt: skip
expressions = st.recursive(
    st.sampled_from([x, y, t, x * y, 2 * x, x - y, y / 3, sp.Rational(-3, 2)]),
    lambda inner: (
        st.builds(lambda f, a: f(a), st.sampled_from(UNARY), inner)
        | st.builds(lambda f, a, b: f(a, b), st.sampled_from(BINARY), inner, inner)
    ),
    max_leaves=5,
)
POINTS = [(0.37, -0.81), (-1.13, 0.59), (0.71, 1.21)]


@settings(
    max_examples=int(os.environ.get("SYMJAC_EXAMPLES", "80")),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(expr=expressions, point=st.sampled_from(POINTS))
def test_agreement_with_mpmath(backend, expr, point):
    assume(not expr.has(sp.nan, sp.zoo, sp.re, sp.Abs))
    substituted = expr.xreplace({t: sp.Rational(5, 8)})
    # Large intermediates amplify rounding errors in any implementation.
    substitutions = dict(zip((x, y), point, strict=True))
    parts = [part for part in sp.postorder_traversal(substituted) if isinstance(part, sp.Expr)]
    assume(all(abs(complex(part.xreplace(substitutions))) < 1e3 for part in parts))
    expected = compute_exact_derivatives(substituted, (x, y), point, 50)
    f = get_function(expr, (x, y)).compile(backend)
    scale = max(1, *(np.abs(part).max() for part in expected))
    for order, actual in iterate_derivatives(f.bind(t=0.625) if expr.has(t) else f, point):
        np.testing.assert_allclose(actual, expected[order], 1e-9, 1e-10 * scale, equal_nan=False)
