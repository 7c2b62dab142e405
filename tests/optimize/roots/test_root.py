import pickle

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal

import symjac as sj

x, y, z = sp.symbols("x y z")
i, n = sp.symbols("i n", integer=True)
u = sp.IndexedBase("u", shape=(n,))
CIRCLE_AND_LINE = [sp.Eq(x**2 + y**2, 8), x - y]


@pytest.mark.parametrize(
    ("equations", "x0", "expected", "tolerance"),
    [
        (CIRCLE_AND_LINE, {y: 3, x: 1}, [2, 2], 1e-14),
        (sp.Eq(sp.Matrix([x * y, x]), sp.Matrix([6, 2])), {"x": 1, "y": 1}, [2, 3], 1e-14),
        (sp.cos(x) - x, 1.0, 0.7390851332151607, 1e-14),
        (sp.atan(x), {x: 10}, [0], 0),
        (sp.sqrt(x), {x: 1}, [0], 0),
        (x**2 - 1e-40, {x: 1}, [1e-20], 1e-14),
        # Equations of very different scale.
        (
            [1e12 * (x**2 - 2), 1e-12 * (y**3 - x)],
            {x: 1, y: 3},
            [2 ** (1 / 2), 2 ** (1 / 6)],
            1e-14,
        ),
        ([x - 1, y - 2, 1e-9 * (x * y - 2)], {x: 4, y: 3}, [1, 2], 1e-14),
        # Roots that resemble an asymptote or an underflow.
        ([x + sp.exp(-y) - 1, y - 50], {x: 0, y: 0}, [1, 50], 1e-14),
        (x + sp.exp(-y) - 1, {x: 1, y: 50}, [1, 50], 0),
        (sp.Max(0, 2 - sp.exp(x)), {x: 0.7}, [0.7], 0),
        (y * sp.exp(-x), {x: 800, y: 0}, [800, 0], 0),
        (sp.tanh(x) - 1 + 1e-9, {x: 1}, [10.7082065], 1e-6),
        (x / (1 + x) - 1 + 1e-9, {x: 1}, [1e9], 1e-5),
        ([x - y - 1, x - 1e13], {x: 0, y: 0}, [1e13, 1e13 - 1], 1e-15),
        # Multiple roots.
        (x**2, {x: 1}, [0], 0),
        ((x - 1) ** 5, {x: 3}, [1], 1e-10),
        (x**2 - 0.2 * x + 0.01, {x: 3}, [0.1], 1e-6),
        ([x + 10 * y, (y - 2 * z) ** 2, (x - z) ** 2], {x: 3, y: -1, z: 1}, [0, 0, 0], 0),
    ],
    ids=str,
)
def test_root_matches_closed_form(equations, x0, expected, tolerance):
    result = sj.root(equations, x0)
    assert result.success and result.x.shape == np.shape(expected)
    assert_allclose(result.x, expected, rtol=tolerance)


@pytest.mark.parametrize("x0", [(1, 3), (0, 0)])
def test_underdetermined_system_also_from_a_stationary_start(x0):
    result = sj.root(x**2 + y**2 - 1, {x: x0[0], y: x0[1]})
    assert result.success and np.hypot(*result.x) == pytest.approx(1, abs=1e-14)


@pytest.mark.parametrize(
    ("equations", "x0", "message"),
    [
        ([x - 1, 1e-12 * (y**2 + 1)], {x: 3, y: 1}, "the worst is equation 1"),
        (x**2 + 1e-20, {x: 1}, "at 1e-20"),
        ([x - 1, x - 1 - 1e-9], {x: 0}, "5e-10"),
        (sj.Function([x**2 + 1], [x]), [2.0], "residual 0, at 1"),
        (sp.exp(x), {x: -600}, "has underflowed"),
        (1 / sp.cos(x), {x: np.pi / 2}, "equation 0 (1/cos(x))"),
        (sp.exp(-x), {x: 800}, "has underflowed"),
        (sp.exp(-(x**2)), {x: 30}, "has underflowed"),
        (sp.exp(-((x - 50) ** 2)), {x: 0}, "has underflowed"),
        (sp.sqrt(x**2 + 1) - x, {x: 1}, "only tends to 0"),
        (x / (1 + x) - 1, {x: 1}, "only tends to 0"),
        (sp.atan(x) - sp.pi / 2, {x: 1}, "only tends to 0"),
        (sp.tanh(x) - 1, {x: 100}, "only tends to 0"),
        ([sp.tanh(x) - y, y - 1], {x: 1, y: 0}, "only tends to 0"),
        ([sp.sqrt(x**2 + 1) - x, y - 1], {x: 1, y: 0}, "equation 0"),
        ([sp.sqrt(x**2 + 1) - y, x - y], {x: 1e9, y: 1e9}, "only tends to 0"),
        ([x - y - 1, x - y, x - 1e13], {x: 0, y: 0}, "0.5"),
        (sp.sin(x) - 2, {x: 1e17}, "equation 0"),
    ],
    ids=str,
)
def test_failure_names_the_worst_equation(equations, x0, message):
    result = sj.root(equations, x0)
    assert result.status == "stalled" and message in result.message


def test_large_sparse_system(backend):
    interior = u[i - 1] - 2 * u[i] + u[i + 1] + sp.exp(u[i]) / (n - 1) ** 2
    bratu = sj.Function([u[0], sj.vector(interior, (i, 1, n - 2)), u[n - 1]], u)
    result = sj.root(bratu.compile(backend), np.zeros(20_001))
    theta = sp.nsolve(x - sp.sqrt(2) * sp.cosh(x / 4), 1)
    assert result.success and result.constraint_violation < 1e-15
    assert result.x[10_000] == pytest.approx(float(2 * sp.log(sp.cosh(theta / 4))), rel=1e-6)


def test_options_of_the_driver():
    assert sj.root(x**2 - 4, {x: 1}, bounds=(None, 0)).values == {x: pytest.approx(-2)}
    assert sj.root(y * x - 2 * y, {x: 0}, data={y: [1, 2]}).values == {x: pytest.approx(2)}
    assert sj.root(x**2 - y, {x: 1}, data={y: 4}).values == {x: pytest.approx(2)}
    assert sj.root(y * (x - z), {x: 0}, data={y: [1, 2], "z": 3}).values == {x: pytest.approx(3)}
    full = sj.root(CIRCLE_AND_LINE, {x: 1, y: 30}, history=True)
    first = sj.root(CIRCLE_AND_LINE, {x: 1, y: 30}, maxiter=2, history=True)
    assert first.status == "completed"
    rest = sj.root(CIRCLE_AND_LINE, None, resume=pickle.loads(pickle.dumps(first)), history=True)
    assert_array_equal(rest.history.x, full.history.x)
    assert sj.root(CIRCLE_AND_LINE, {x: 1, y: 30}, callback=lambda _: True).status == "stopped"


@pytest.mark.parametrize(
    ("equations", "x0", "message"),
    [
        (x**2 == 2, {x: 1}, "already False"),
        (x >= 2, {x: 1}, "only equalities"),
        ("x - 2", {x: 1}, "SymPy expression"),
        ([], {x: 1}, "at least one equation"),
        (CIRCLE_AND_LINE, [1, 3], "must be a dict"),
        (CIRCLE_AND_LINE, {x: 1}, "no value for y"),
        (x - 1, {"q": 1}, "x0 gives q"),
    ],
)
def test_invalid_equations_raise(equations, x0, message):
    with pytest.raises(sj.SymjacError, match=message):
        sj.root(equations, x0)
