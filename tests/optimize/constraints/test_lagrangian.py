import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose

import symjac as sj

x, y = sp.symbols("x y")
i, n = sp.symbols("i n", integer=True)


def test_textbook_exercise_is_solved_exactly():
    L = sj.lagrangian(sj.Function(x + y, [x, y]), sp.Eq(x**2 + y**2, 2))
    assert L.variables == (x, y, sp.Symbol("lambda_1")) and r"\lambda_{1}" in L.latex()
    half = sp.Rational(1, 2)
    assert set(sp.solve(L.gradient().expr, L.variables)) == {(1, 1, -half), (-1, -1, half)}


def test_multipliers_do_not_collide_with_the_users_symbols():
    taken, parameter = sp.Symbol("lambda_2", positive=True), sp.Symbol("mu_1")
    L = sj.lagrangian(sj.Function(x * taken, [x, taken]), [x >= parameter, sp.Le(2, x * taken)])
    first, second = sp.symbols("nu_1 nu_2")
    assert L.variables[2:] == (first, second) and L.parameters == (parameter,)
    assert L.expr == x * taken + first * (x - parameter) + second * (2 - x * taken)


def test_gradient_vanishes_at_the_solvers_point_and_multipliers():
    w, X = sp.IndexedBase("w", shape=(n,)), sp.MatrixSymbol("X", 2, 2)
    objective = sp.Sum((w[i] - i) ** 2, (i, 0, n - 1)) + sp.trace(X.T * X) + x**2 + (y - 3) ** 2
    f = sj.Function(objective, [w, X, x, y])
    constraints = [
        sj.Constraint(w, 0.5, 2.5),
        sj.Constraint(X, lower=np.array([[1, -1], [2, 3]])),
        sj.Constraint([x, sj.vector(w[i] + y, (i, 1, 2))], upper=3.5),
        [sp.Le(1, x), y <= 2],
        sj.Constraint(sj.Function([x * y, x], [y, x]), [None, -1], [1.5, 4]),
    ]
    start = {w: np.zeros(4), X: np.zeros((2, 2)), x: 0, y: 0}
    result, L = sj.minimize(f, start, constraints=constraints), sj.lagrangian(f, constraints)
    point = dict(zip(L.variables, [*result.values.values(), *result.multipliers], strict=True))
    value, gradient = L.compile().value_and_gradient(point)
    assert result.success and value == pytest.approx(result.fun)
    assert_allclose(gradient[: result.x.size], 0, atol=1e-10)


def test_invalid_arguments_raise():
    p, f = sp.Symbol("p"), sj.Function(x, [x])
    with pytest.raises(sj.SymjacError, match="wrap a SymPy expression"):
        sj.lagrangian(x**2, x >= 1)
    with pytest.raises(sj.SymjacError, match="exactly one output"):
        sj.lagrangian(sj.Function([x, x], [x]), x >= 1)
    with pytest.raises(sj.SymjacError, match="bind p to different values"):
        sj.lagrangian(f, [sj.Constraint(x >= p).bind(p=value) for value in (1, 2)])


def test_bound_parameters_keep_their_values():
    a, b, c = sp.symbols("a b c")
    f, constraint = sj.Function(b * x**2, [x]), sj.Constraint(x >= a).bind(a=3)
    assert sj.lagrangian(f, constraint)([4, -6], b=1) == 10
    L = sj.lagrangian(
        f.bind(b=2), [constraint, sj.Constraint(sj.Function(c * x, [x]).bind(c=5), 0)]
    )
    assert L([4, -6, 1]) == 46 and set(L.function.parameters) == {a, b, c}
    w, t = sp.IndexedBase("w", shape=(n,)), sp.IndexedBase("t", shape=(n,))
    total = sj.Constraint(sp.Sum(w[i] * t[i], (i, 0, n - 1)) <= 1).bind(t=[1, 2])
    L = sj.lagrangian(sj.Function(w[0], w), total)
    assert L(dict(zip(L.variables, [np.ones(2), 10], strict=True))) == 21
    with pytest.raises(sj.SymjacError, match="bind b to different values"):
        sj.lagrangian(f.bind(b=2), sj.Constraint(x >= b).bind(b=3))
    with pytest.raises(sj.SymjacError, match="repeats a constraint"):
        sj.lagrangian(f, constraint.bind(a=[1, 2]))
