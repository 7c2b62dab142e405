"""Derivatives to second order from sympy.diff and mpmath, and their comparison with symjac's."""

from functools import cache

import mpmath
import numpy as np
import sympy as sp

import symjac as sj

x, y, z = sp.symbols("x y z")


@cache
def get_function(expr, variables):
    """Return one `Function` for all the tests of `expr`, so that it is derived only once."""
    return sj.Function(expr, variables)


def _apply_cse(value, gradient, hessian):
    """Apply `sympy.cse` to the nested lists, which it does not traverse itself."""
    definitions, (value, gradient, hessian) = sp.cse(
        [value, sp.Matrix([gradient]), sp.Matrix(hessian)]
    )
    return definitions, [value, list(gradient), hessian.tolist()]


@cache
def _lambdify_derivatives(expr, variables):
    # SymPy's printer would rewrite sech with complex terms.
    expr = expr.replace(sp.sech, lambda a: 1 / sp.cosh(a))
    gradient = [expr.diff(v) for v in variables]
    parts = [expr, gradient, [[partial.diff(v) for v in variables] for partial in gradient]]
    return sp.lambdify(variables, parts, "mpmath", cse=lambda parts: _apply_cse(*parts))


def compute_exact_derivatives(expr, variables, point, digits=800):
    """Return the value, gradient and Hessian at `point`. `digits` must cover any cancellation."""
    return _evaluate_in_mpmath(expr, tuple(variables), tuple(point), digits)


@cache
def _evaluate_in_mpmath(expr, variables, point, digits):
    with mpmath.workdps(digits):
        results = _lambdify_derivatives(expr, variables)(*map(mpmath.mpf, point))
        with np.errstate(over="ignore"):  # an exact result may overflow float64
            return [np.array(np.array(part, object) * mpmath.mpf(1), float) for part in results]


def iterate_derivatives(f, point):
    """Yield (order, result) up to order 2 from point calls, batch calls, `jvp` and `hvp`."""
    point = np.array(point, dtype=float)
    for order, call in enumerate((f, f.gradient, f.hessian)):
        yield order, call(point.tolist())
        yield order, call(point[None])[0]
    unit_vectors = np.eye(len(point))
    yield 1, np.array([f.jvp(point, vector) for vector in unit_vectors])
    yield 2, np.array([f.hvp(point, vector) for vector in unit_vectors])


def assert_derivatives(f, point, expected, rtol=1e-11, atol=1e-290):
    for order, actual in iterate_derivatives(f, point):
        if order < len(expected):
            message = f"order {order} at {point}"
            np.testing.assert_allclose(actual, expected[order], rtol, atol, err_msg=message)


def assert_matches_mpmath(backend, expr, points, variables=(x, y), **tolerances):
    f = get_function(expr, tuple(variables)).compile(backend)
    for point in points:
        assert_derivatives(
            f, point, compute_exact_derivatives(expr, variables, point), **tolerances
        )


def build_row_sum(expr):
    """Return the `Sum` of `expr` over arrays that replace x and y, and those two arrays."""
    i, n = sp.symbols("i n", integer=True)
    xs, ys = (sp.IndexedBase(name, shape=(n,)) for name in ("xs", "ys"))
    return sp.Sum(expr.xreplace({x: xs[i], y: ys[i]}), (i, 0, n - 1)), [xs, ys]


def assert_row_sum_derivatives(backend, expr, points, expected, rtol=1e-11, atol=1e-290):
    """Check the `Sum` of `expr` over `points`. `expected` has (value, gradient, Hessian) by row."""
    total, arrays = build_row_sum(expr)
    f = get_function(total, tuple(arrays)).compile(backend)
    point = dict(zip(arrays, np.array(points, float).T, strict=True))
    values, gradients, hessians = (np.array(part) for part in zip(*expected, strict=True))
    blocks = [[np.diag(hessians[:, j, k]) for k in (0, 1)] for j in (0, 1)]
    np.testing.assert_allclose(f(point), values.sum(), rtol, atol)
    np.testing.assert_allclose(f.gradient(point), gradients.T.ravel(), rtol, atol)
    np.testing.assert_allclose(f.hessian(point), np.block(blocks), rtol, atol)


def assert_unrolled_and_sum_match_mpmath(backend, expr, points, digits=800, **tolerances):
    """Compare `expr` with mpmath at each of `points`, and as one `Sum` over all of them."""
    expected = [compute_exact_derivatives(expr, (x, y), point, digits) for point in points]
    f = get_function(expr, (x, y)).compile(backend)
    for point, parts in zip(points, expected, strict=True):
        assert_derivatives(f, point, parts, **tolerances)
    assert_row_sum_derivatives(backend, expr, points, expected, **tolerances)
