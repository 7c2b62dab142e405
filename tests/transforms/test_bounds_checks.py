"""Out-of-bounds reads raise on every code path, and guarded reads never do."""

import numpy as np
import pytest
import sympy as sp

import symjac as sj
from symjac.errors import OutOfRangeError

i, j, m, n = sp.symbols("i j m n", integer=True)
a = sp.Symbol("a")
u, x, w = (sp.IndexedBase(name, shape=(size,)) for name, size in (("u", 3), ("x", n), ("w", m)))
PREVIOUS = sp.Piecewise((x[i - 1], i > 0), (0, True))


@pytest.mark.parametrize(
    ("expr", "variable", "message"),
    [
        (sp.Sum(u[i] ** 2, (i, 1, 3)), u, "u is read at 3"),
        (sp.Sum(x[i] ** 2, (i, 1, n)), x, "x is read at n, but .* to n - 1"),
        (sp.Sum(x[i - 1], (i, 0, n - 1)), x, "x is read at -1"),
        (sp.Sum(x[2 * i], (i, 0, n - 1)), x, r"x is read at 2\*n - 2"),
        (sp.Sum(sp.Piecewise((x[i - 2], i > 0), (0, True)), (i, 0, n - 1)), x, "read at -1"),
        (sp.Sum(x[i + j] * w[j], (j, 0, m - 1), (i, 0, n - m + 1)), x, "x is read at n,"),
        (sp.Sum(x[i], (i, 1, n)).subs(n, 10**6), x.subs(n, 10**6), "x is read at"),
    ],
)
def test_closed_form_raises_for_read_that_is_never_valid(expr, variable, message):
    gradient = sj.Function(expr, variable).gradient()
    for get_form in (lambda: gradient.expr, gradient.shared_form, gradient.latex):
        with pytest.raises(OutOfRangeError, match=message):
            get_form()
    assert repr(gradient).startswith("<Function")


@pytest.mark.parametrize(
    ("expr", "entry", "expected"),
    [
        (3 * x[500_000], 500_000, 3),
        (sp.Sum(x[i], (i, 0, m - 1)), 1, 1),
        (sp.Sum(x[3 * i], (i, 0, m - 1)), 3, 1),
        (sp.Sum(x[m - 2 * n + i], (i, 0, 1)), 0, 0),
    ],
)
def test_closed_form_accepts_read_that_some_sizes_allow(expr, entry, expected):
    assert sj.gradient(expr, x)[entry, 0].subs({m: 2, n: 10**6}).doit() == expected


def test_closed_form_preserves_parameter_reads():
    f = sj.Function(sp.Sum(a**2 * x[i], (i, 1, n)), a)
    assert f.gradient().expr == 2 * a * sp.Sum(x[i], (i, 1, n))
    with pytest.raises(OutOfRangeError, match="x is read at n"):
        _ = f.partial(x).expr


def test_derivative_validates_eliminated_read(backend):
    f = sj.Function(sp.Sum(x[i + 1], (i, 0, n - 1)), x)
    total = sj.Function(sp.Sum(w[j], (j, 0, m - 1)), w)
    identity = sj.Function(sj.vector(x[i], (i, 0, n - 1)), x)
    derived = [f.gradient(), f.hessian(), f.gradient().specialize(n=3), total.compose(f.gradient())]
    for function in (*derived, f.gradient().compose(identity)):
        with pytest.raises(OutOfRangeError, match="the index 3 is outside"):
            function.compile(backend)([1.0, 2.0, 3.0])


def test_partial_by_missing_entry_raises():
    f = sj.Function(sp.Sum(x[i], (i, 0, n - 1)), x)
    assert f.partial(x[2])([1, 2, 3]) == 1
    with pytest.raises(OutOfRangeError, match="the index 3 is outside x"):
        f.partial(x[3])([1, 2, 3])


def test_gradient_with_guarded_reads_is_valid_residual(backend):
    energy = sp.Sum((x[i] - PREVIOUS - 1) ** 2, (i, 0, n - 1))
    fit = sj.least_squares(sj.Function(energy, x).gradient().compile(backend), np.zeros(3))
    np.testing.assert_allclose(fit.x, [1, 2, 3])


def test_streamed_rows_of_derivative_are_checked():
    dask_array = pytest.importorskip("dask.array")
    level = sp.Symbol("level")
    residual = sj.Function((x[level] - 1) ** 2 + x[level + 1], x).gradient()
    with pytest.raises(OutOfRangeError, match="the index 3 is outside x"):
        sj.least_squares(residual, np.zeros(3), data={level: dask_array.arange(3, chunks=2)})
