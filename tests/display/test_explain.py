import dataclasses

import pytest
import sympy as sp

import symjac as sj
from symjac.ir import ops

x, y, t, a, b = sp.symbols("x y t a b", real=True)
N, i = sp.symbols("N i", integer=True)
POINT = {x: 0.7, y: 1.3, a: 0.4}
SHARED = x**2 + sp.exp(x**2)
EXAMPLES = [
    (2 * x + 1) ** 4,
    (x + 2 * y**3) ** 2,
    x**2 * y + x * y**3,
    sp.sin(a * x) / (1 + x**2),
    x ** (x * y),
    -sp.log(1 + sp.exp(-x * y)),
    sp.Piecewise((x**2, x > 0), (sp.sin(x), True)) * sp.erf(y),
    sp.sqrt(SHARED) + sp.cos(SHARED),
    x,
    a,
]


def approx_at_point(expr):
    return pytest.approx(float(expr.doit().subs(POINT)))


@pytest.mark.parametrize("expr", EXAMPLES, ids=str)
def test_every_rule_step_equals_derivative(expr):
    f = sj.Function(expr, [x, y]).partial(x)
    derivation = f.explain(method="rules")
    for step in derivation.steps:
        assert float(expr.diff(x).subs(POINT)) == approx_at_point(step.expr)
    assert derivation.steps[-1].expr is derivation.result is f.expr


def test_rules_are_named():
    steps = sj.Function(x * sp.sin(x**2) + x / (1 + x), x).partial(x).explain().steps
    assert steps[1].rule == "sum rule"
    assert set(steps[2].rule.split(", ")) == {"product rule", "quotient rule"}
    assert "chain rule" in steps[3].rule and "power rule" in steps[4].rule


def evaluate_steps(steps, inputs):
    """Evaluate `steps` in order from `inputs`, and return the values by name."""
    values = dict(inputs)
    for step in steps[:-1]:
        values[sp.Symbol(step.left)] = step.expr.doit().subs(values)
    return {str(name): number for name, number in values.items()}


@pytest.mark.parametrize("expr", EXAMPLES, ids=str)
def test_passes_compute_gradient(expr):
    values = evaluate_steps(
        sj.Function(expr, [x, y]).gradient().explain(method="passes").steps, POINT
    )
    assert float(values["f"]) == approx_at_point(expr)
    for variable in (x, y):
        assert float(values[f"∂f/∂{variable}"]) == approx_at_point(expr.diff(variable))


def test_textbook_backpropagation_example():
    derivation = sj.Function(sp.sqrt(SHARED) + sp.cos(SHARED), x).partial(x).explain()
    assert derivation.method == "passes"
    assert "v1 = x**2\n  v2 = exp(v1)\n  v3 = v1 + v2\n" in str(derivation)


def test_multiple_outputs_use_differentials():
    exprs = [sp.sin(x * y), sp.exp(x * y) + y, a]
    steps = sj.Function(exprs, [x, y]).jacobian().explain(method="passes").steps
    values = evaluate_steps(steps, {**POINT, sp.Symbol("dx"): 2, sp.Symbol("dy"): 3})
    for k, expr in enumerate(exprs, 1):
        assert float(values[f"df_{k}"]) == approx_at_point(2 * expr.diff(x) + 3 * expr.diff(y))


def test_hessian_steps_differentiate_gradient():
    expr = x**3 * sp.sin(y)
    expected_wrt = {"∂²f/∂x²": (x, x), "∂²f/∂y∂x": (x, y), "∂²f/∂y²": (y, y)}
    steps = sj.Function(expr, [x, y]).hessian().explain().steps[:-1]
    assert {step.left for step in steps} == set(expected_wrt)
    for step in steps:
        assert float(expr.diff(*expected_wrt[step.left]).subs(POINT)) == approx_at_point(step.expr)


def test_sum_over_data_has_indexed_adjoints():
    xs, ys = (sp.IndexedBase(name, shape=(N,)) for name in "xy")
    loss = sj.Function(sp.Sum((a * xs[i] + b - ys[i]) ** 2, (i, 0, N - 1)), [a, b])
    tex = loss.gradient().explain().latex()
    assert r"\frac{\partial f}{\partial v_{1,i}} &= 2 v_{1,i}" in tex


def test_composition_is_product_of_jacobians():
    inner = sj.Function([sp.sin(t) * a, sp.cos(t)], [t, a])
    f = sj.Function([x**2 + 2 * y, x * y], [x, y]).compose(inner).jacobian()
    derivation = f.explain()
    _, outer_at_inner, inner_jacobian, result = (step.expr for step in derivation.steps)
    assert sp.expand(outer_at_inner * inner_jacobian - f.expr).is_zero_matrix
    assert result is f.expr
    assert r"J_{g}(f) \cdot J_{f}" in derivation.latex()


def test_steps_use_registered_derivative_rules(monkeypatch):
    patched_op = dataclasses.replace(ops.SIN, partial=lambda g, node, k: g.const(42))
    monkeypatch.setitem(ops.OPS_BY_SYMPY_CLASS, sp.sin, patched_op)
    f = sj.Function(sp.sin(x**2), x).partial(x)
    for method in ("rules", "passes"):
        assert any(step.expr.has(42) for step in f.explain(method=method).steps[:-1])


def test_invalid_arguments_raise():
    f = sj.Function(sp.Sum(x**i, (i, 0, N)), x)
    for call, message in [
        (f.explain, "not a derivative"),
        (lambda: f.gradient().explain(method="magic"), "must be one of"),
        (lambda: f.gradient().explain(method="rules"), "passes"),
        (lambda: f.gradient().explain(method="composition"), "compose"),
        (lambda: f.gradient().explain(style="rules"), "no option style"),
    ]:
        with pytest.raises(sj.SymjacError, match=message):
            call()
