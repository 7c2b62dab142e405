"""Closed forms without indices."""

import mpmath
import pytest
import sympy as sp

import symjac as sj
from symjac.frontend.convert_scalar import iter_subexpressions
from tests.benchmarks.workloads import (
    build_arm,
    build_lennard_jones,
    build_quadrotor,
    build_rosenbrock,
)

x, y, a = sp.symbols("x y a")


@pytest.mark.parametrize(
    "expr",
    [
        (2 * x + 1) ** 4,
        (x + 2 * y**3) ** 2,
        x**2 * y + x * y**3,
        a * sp.exp(-x * y) * sp.sin(x),
        sp.sqrt(x**2 + y**2),
        sp.log(x / y) + sp.tanh(x),
        1 / (x + y) + sp.sqrt(2) * sp.exp(x) * sp.exp(y),
        sp.Piecewise((x**2, x > 0), (x * y, x > -1), (y, True)),
    ],
)
def test_jacobian_equals_sympy_structurally(expr):
    assert sj.jacobian(expr, [x, y]) == sp.Matrix([expr]).jacobian([x, y])


@pytest.mark.parametrize(
    "model", [build_arm(3), build_lennard_jones(3), build_rosenbrock(5), build_quadrotor()]
)
def test_jacobian_is_correct_and_no_larger_than_sympy(model):
    actual = sj.jacobian(model.exprs, model.variables)
    expected = sp.Matrix(model.exprs).jacobian(model.variables)
    point = dict(zip(model.variables, map(sp.Float, model.centre), strict=True))
    assert (actual.xreplace(point) - expected.xreplace(point)).norm() < 1e-9
    assert sp.count_ops(list(actual)) <= 1.2 * sp.count_ops(list(expected))


def test_layouts():
    assert sj.Function([x * y, 2], [x, y]).expr == sp.Matrix([x * y, 2])
    assert sj.Function([[x, y], [1, a]], [x, y]).expr == sp.Matrix([[x, y], [1, a]])
    assert sj.gradient(x * y, [x, y]) == sp.Matrix([y, x])
    assert sj.jacobian(x + 2 * y, [x, y]) == sp.Matrix([[1, 2]])
    assert sj.jacobian(x**2, x) == 2 * x
    second = sj.Function([x * y, x**2], [x, y]).jacobian().jacobian()
    assert second.expr == sp.Array([[[0, 1], [1, 0]], [[2, 0], [0, 0]]])


def test_plain_symbols_are_real():
    hessian = sj.hessian(sp.Abs(x) * sp.Max(x, y) + sp.sign(y) * sp.Abs(x - y) ** 3, [x, y])
    assert not hessian.has(sp.re, sp.im, sp.DiracDelta, sp.Derivative)
    assert hessian.subs({x: 3, y: 1}) == sp.Matrix([[14, -12], [-12, 12]])


def apply_repeatedly(step, depth, start):
    for _ in range(depth):
        start = step(start)
    return start


@pytest.mark.parametrize(
    ("depth", "step", "numeric"),
    [
        (1500, lambda t: sp.sin(t, evaluate=False), mpmath.sin),
        (
            24,
            lambda t: sp.sin(t, evaluate=False) * sp.cos(t, evaluate=False) + t / 2,
            lambda t: mpmath.sin(t) * mpmath.cos(t) + t / 2,
        ),
    ],
)
def test_deep_and_shared_expressions(depth, step, numeric):
    gradient = sj.Function(apply_repeatedly(step, depth, x), x).gradient()
    expected = float(mpmath.diff(lambda t: apply_repeatedly(numeric, depth, t), 0.3))
    assert sj.Function(gradient.expr, x)(0.3) == pytest.approx(expected)
    definitions, reduced = gradient.shared_form()
    assert sum(1 for _ in iter_subexpressions([value for _, value in definitions])) < 60 * depth
    values = {x: sp.Float(0.3)}
    for name, value in definitions:
        values[name] = value.xreplace(values)
    assert float(reduced.xreplace(values)) == pytest.approx(expected)


def test_shared_names_do_not_collide_with_user_symbols():
    t0, t1 = sp.symbols("t0 t1")
    f = sj.Function(sp.sin(t0 * t1) * sp.exp(t0 * t1), [t0, t1]).gradient()
    definitions, reduced = f.shared_form()
    assert definitions
    assert {name.name for name, _ in definitions}.isdisjoint({"t0", "t1"})
    assert sp.expand(reduced.subs(definitions[::-1]) - f.expr) == sp.zeros(2, 1)
