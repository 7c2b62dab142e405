"""Closed forms use conventional index and matrix notation."""

import pickle

import numpy as np
import pytest
import sympy as sp

import symjac as sj
from tests.differential.evaluator import evaluate

i, j, k, m, n = sp.symbols("i j k m n", integer=True)
x = sp.IndexedBase("x", shape=(n,))
A, W, X = sp.MatrixSymbol("A", m, n), sp.MatrixSymbol("W", m, m), sp.MatrixSymbol("X", n, n)
a, c, v = (sp.MatrixSymbol(name, n, 1) for name in "acv")
b = sp.MatrixSymbol("b", m, 1)


def build_sum(term, first=0, last=n - 1, index=i):
    return sp.Sum(term, (index, first, last))


def test_boundary_cases_are_first_last_and_interior():
    term = sj.gradient(build_sum(x[i] * x[i + 1] ** 2, last=n - 2), x).term
    assert term.args == (
        (0, sp.Eq(n, 1)),
        (x[1] ** 2, sp.Eq(i, 0)),
        (2 * x[n - 2] * x[n - 1], sp.Eq(i, n - 1)),
        (2 * x[i - 1] * x[i] + x[i + 1] ** 2, True),
    )


@pytest.mark.parametrize(
    ("loss", "entry"),
    [
        (build_sum(x[i] ** 3), 3 * x[i] ** 2),
        (build_sum(x[i - 1] ** 3, 1, n), 3 * x[i] ** 2),
        (
            build_sum(x[i] * x[sp.Mod(i + 1, n)]),
            x[sp.Mod(i + 1, n)] + x[sp.Mod(i - 1, n, evaluate=False)],
        ),
        (
            build_sum(build_sum(x[i] * x[j] ** 2, last=i, index=j)),
            2 * x[i] * build_sum(x[j], i, index=j) + build_sum(x[j] ** 2, last=i, index=j),
        ),
        (
            sp.Product(x[i], (i, 0, n - 1)),
            sp.Product(x[j], (j, 0, i - 1)) * sp.Product(x[j], (j, i + 1, n - 1)),
        ),
    ],
)
def test_redundant_guards_are_removed(loss, entry):
    assert sj.gradient(loss, x) == sj.vector(entry, (i, 0, n - 1))


def test_pair_potential_has_no_piecewise():
    assert not sj.gradient(build_sum(build_sum(1 / (x[i] - x[j]), i + 1, index=j)), x).has(
        sp.Piecewise
    )


def test_vector_preserves_index_and_lower_limit():
    jacobian = sj.jacobian(sj.vector(x[k] ** 2 - x[k - 1], (k, 1, n - 1)), x)
    assert jacobian.limits[0] == (k, 1, n - 1)
    assert jacobian.subs(n, 3).doit().tolist() == [
        [-1, 2 * x.subs(n, 3)[1], 0],
        [0, -1, 2 * x.subs(n, 3)[2]],
    ]


@pytest.mark.parametrize(
    ("expr", "variable", "text"),
    [
        ((A * v - b).T * (A * v - b), v, "2*A.T*(A*v - b)"),
        (sp.Trace(X * a * c.T), X, "c*a.T"),
        (sp.Determinant(X), X, "Determinant(X)*(X**(-1)).T"),
        (sp.log(sp.Determinant(X)), X, "(X**(-1)).T"),
        (a.T * X.I * c, X, "-(X**(-1)).T*a*c.T*(X**(-1)).T"),
        (a.T * X * c, X, "a*c.T"),
        (v.T * X * v, v, "(X + X.T)*v"),
        ((b - A * v).T * W * (b - A * v), v, "-A.T*(W + W.T)*(-A*v + b)"),
        (c.T * sp.HadamardProduct(a, v), v, "HadamardProduct(a, c)"),
    ],
)
def test_matrix_gradients(expr, variable, text, backend):
    gradient = sj.Function(expr, variable).gradient()
    assert str(gradient.expr) == text
    rng = np.random.default_rng(0)
    values = {s: rng.normal(size=s.subs({m: 4, n: 3}).shape) for s in (A, W, X, a, b, c, v)}
    values[X] += 4 * np.eye(3)
    compiled = gradient.compile(backend).bind({s: values[s] for s in gradient.parameters})
    expected = evaluate(gradient.expr, values | {m: 4, n: 3}).astype(float)
    np.testing.assert_allclose(compiled(values[variable]).ravel(), expected.ravel())


def test_matrix_jacobians():
    assert sj.jacobian(A * v, v) == A
    assert str(sj.jacobian(v.T * X * v, v)) == "v.T*(X + X.T)"
    assert sj.hessian((A * v - b).T * (A * v - b), v) == 2 * A.T * A


def test_results_of_rank_three_and_four():
    jacobian = sj.jacobian(A * v, A)
    assert jacobian.shape == (m, m, n)
    assert jacobian[i, j, k] == sp.Piecewise((v[k, 0], sp.Eq(j, i)), (0, True))
    p, q = sp.symbols("p q", integer=True)
    gram = sj.jacobian(A.T * A, A)
    assert gram.shape == (n, n, m, n)
    assert gram[p, q, i, j] == sp.KroneckerDelta(j, p) * A[i, q] + sp.KroneckerDelta(j, q) * A[i, p]


def test_vector_indexing_and_substitution_avoid_capture():
    t = sp.Symbol("t")
    prefix_sums = sj.vector(t * build_sum(x[j] * x[i], last=i, index=j), (i, 0, n - 1))
    assert sp.expand(prefix_sums[j, 0].subs(j, 1).doit()) == t * x[0] * x[1] + t * x[1] ** 2
    assert prefix_sums.subs(t, i)[0, 0].doit() == i * x[0] ** 2
    assert prefix_sums.subs(i, 5) == prefix_sums
    assert {n, t} <= prefix_sums.free_symbols
    assert prefix_sums.free_symbols.isdisjoint({i, j, x[i]})
    assert pickle.loads(pickle.dumps(prefix_sums)) == prefix_sums


def test_vector_printing():
    squares = sj.vector(i**2, (i, 1, n))
    assert str(squares) == "vector(i**2, (i, 1, n))"
    assert sp.latex(squares) == r"\left[i^{2}\right]_{i=1}^{n}"
    assert "for i = 1..n" in sp.pretty(squares)
    assert squares.subs(n, 3).as_explicit() == sp.Matrix([1, 4, 9])


@pytest.mark.parametrize(
    "arguments", [("i", (i, 0, n)), (i, (i, 0)), (i, (2, 0, n)), (i, (i, 0, i)), (v, (i, 0, n))]
)
def test_invalid_vector_raises(arguments):
    with pytest.raises(sj.SymjacError):
        sj.vector(*arguments)


def test_shared_form_with_indices():
    inner = build_sum(X[i, j] * v[j, 0], index=j)
    gradient = sj.Function(build_sum(sp.exp(inner) * sp.sin(inner)), v).gradient()
    definitions, reduced = gradient.shared_form()
    values = {X: np.array([[1.0, 2.0], [0.5, -1.0]]), v: np.array([0.3, 0.2]), n: 2}
    assert definitions
    for name, value in definitions:
        values[name] = evaluate(value, values)
    actual = evaluate(reduced, values).astype(float).ravel()
    np.testing.assert_allclose(actual, gradient(values[v], X=values[X]))


def test_flat_index_is_solved_for_row_and_column():
    flat = sp.IndexedBase("F", shape=(m * n,))
    loss = build_sum(build_sum(x[i] * flat[m * i + j] ** 2, last=m - 1, index=j))
    assert sj.gradient(loss, flat).term == 2 * flat[i] * x[sp.floor(i / m)]


def test_explicit_matrix_gives_explicit_gradient():
    s, t = sp.symbols("s t")
    loss = sp.log(sp.Determinant(sp.ImmutableMatrix([[s, t], [t, 2]])))
    assert sj.gradient(loss, [s, t]) == sp.Matrix([2, -2 * t]) / (2 * s - t**2)


def test_mod_of_real_values_is_preserved():
    loss = build_sum(sp.Mod(2 * x[i], 1) ** 2)
    assert sj.gradient(loss, x)[0, 0].subs(x[0], sp.Rational(3, 4)) == 2


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_boundary_cases_at_grid_corners(size):
    grid = sp.IndexedBase("G", shape=(n, n))
    vertical_terms = build_sum(build_sum(grid[i, j] * grid[i + 1, j] ** 2, last=n - 2), index=j)
    loss = (
        vertical_terms
        + build_sum(grid[i, n - 1] ** 3, last=n - 2)
        + build_sum(grid[i, i] ** 2, 1, n - 2)
    )
    entries = np.array(sp.symbols(f"g:{size * size}")).reshape(size, size)
    unrolled = sum(entries[:-1].ravel() * entries[1:].ravel() ** 2) + sum(entries[:-1, -1] ** 3)
    unrolled += sum(entries.diagonal()[1:-1] ** 2)
    actual = evaluate(sj.gradient(loss, grid), {grid: entries, n: size})
    assert list(map(sp.expand, actual.flat)) == [sp.diff(unrolled, entry) for entry in entries.flat]


def test_sum_of_diagonals_becomes_sum_of_traces():
    s = sp.Symbol("s")
    derivative = sj.gradient(s * sp.Trace(X * X + X.T), s)
    assert derivative == sp.Trace(X) + sp.Trace(sp.MatMul(X, X))


def test_data_condition_remains_inside_its_sum():
    group, y = sp.IndexedBase("g", shape=(m,)), sp.IndexedBase("y", shape=(m,))
    inner = build_sum(x[group[j]] * y[j] ** k, last=m - 1, index=j)
    hessian = sj.hessian(build_sum(inner**2, 1, 2, index=k), x)
    values = {group: np.array([0, 1, 1]), y: np.array([1, 2, 3]), m: 3, n: 2}
    assert evaluate(hessian[1, 1], values) == 2 * (5**2 + 13**2)


def test_trace_determinant_and_inverse_by_scalar():
    s, B = sp.Symbol("s"), sp.MatrixSymbol("B", n, n)
    F = X + s * B
    assert sj.jacobian(sp.Trace(F), s) == sp.Trace(B)
    assert str(sj.jacobian(sp.Determinant(F), s)) == "Determinant(s*B + X)*Trace((s*B + X)**(-1)*B)"
    assert str(sj.jacobian(F.I, s)) == "-(s*B + X)**(-1)*B*(s*B + X)**(-1)"
