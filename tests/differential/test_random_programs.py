"""Random programs against the slow evaluator. `long_run.py` runs many more."""

import pickle

import numpy as np
import pytest
import sympy as sp
from sympy.matrices.expressions.matexpr import MatrixElement

import symjac as sj
from tests.differential.evaluator import evaluate
from tests.differential.programs import Program, i, j, k, m, n, s, t
from tests.differential.routes import (
    ROUTES,
    Case,
    check_routes,
    check_sympy_evaluation,
    get_bindings,
    sample_routes,
)

x, y, group = (sp.IndexedBase(name, shape=(n,)) for name in ("x", "y", "group"))
z, A = sp.IndexedBase("z", shape=(2 * n,)), sp.MatrixSymbol("A", n, n)
X, v = sp.MatrixSymbol("X", n, n), sp.MatrixSymbol("v", n, 1)
ALL = (i, 0, n - 1)
FORMULA_ROUTES = [name for name in ROUTES if not name.startswith(("numpy", "native"))]


def select_cases(*cases):
    *guarded, default = cases
    return sp.Piecewise(*guarded, (default, True))


# Each of these was once wrong on some route.
REGRESSIONS = {
    "term count cancels coefficient": (sp.Sum(s**t, (i, 0, 3)) / 4, [s, t]),
    "boundary entry under a guard": (
        sp.Sum(select_cases((x[i + 1] * y[i], i < n - 1), x[0] * x[n - 1] * y[i]) * x[i], ALL),
        x,
    ),
    "guarded linear read": (sp.Sum(select_cases((x[i - 1], i > 0), 0), ALL), x),
    "guarded vector": (sj.vector(select_cases((x[i - 1] * x[i], i > 0), 0), ALL), x),
    "guarded shared part": (
        sp.log(sp.Product(select_cases((2, i >= n - 1), 2 + sp.sin(x[i] * x[i + 1])), ALL)),
        x,
    ),
    "parity of a strided index": (
        sp.Sum(select_cases((z[n], sp.Eq(sp.Mod(i, 2), 1)), z[2 * i] * z[2 * n - 2]), ALL),
        z,
    ),
    "empty range under a log": (sp.log(1 + sp.Sum(sp.exp(x[0] ** 2), (i, 1, n - 2))), x),
    "fixed reversed range under a log": (sp.log(1 + sp.Sum(sp.exp(s * t), (i, 0, -2))), [s, t]),
    "log of an empty sum in an empty sum": (
        sp.Sum(s * x[j] * sp.log(sp.Sum(x[k] ** 2, (k, 0, i - 1))), (j, 0, i - 1), ALL),
        [x, s],
    ),
    "mean over an empty range": (sp.Sum(s * x[j] ** 2 / i, (j, 0, i - 1), ALL), [x, s]),
    "read that an empty range guards": (sp.Sum(s * x[i - 1] * x[j], (j, 0, i - 1), ALL), [x, s]),
    "reversed inner range": (sp.Sum(x[i] * x[j], (j, i + 2, n - 1), ALL), x),
    "range between two sizes": (sp.Sum(s**i, (i, m, n - 1)), s),
    "ring with a triangular sum": (
        sp.Sum(x[sp.Mod(i + 1, n)] * sp.Sum(y[j - 1] * y[j], (j, i + 1, n - 1)), ALL),
        [x, y],
    ),
    "index data in a running sum": (
        sj.vector(sp.Sum(y[n - 1] * sp.Sum(x[group[k]] * x[k], (k, 0, i)), (j, 1, n - 1)), ALL),
        [x, y],
    ),
    "scatters that lowering merges": (
        sp.Sum(
            y[i + 1] * sp.Sum(y[j] * sp.Sum(y[i] * y[k], (k, 0, n - 1)), (j, 0, n - 1)),
            (i, 0, n - 2),
        ),
        [x, y],
    ),
    "condition on an inner index": (sp.Sum(sp.Product(x[j], (j, 0, i)), ALL), x),
    "pairs ranked by data": (
        sp.Sum(select_cases((x[i] * sp.sin(s * x[j]), y[j] > y[i]), 0), (j, 0, n - 1), ALL),
        s,
    ),
    "entry of a mapped product": (MatrixElement((X.T * A).applyfunc(sp.sin), 0, n - 1), [X, v]),
    "diagonal matrix": (
        sp.Determinant(sp.DiagonalMatrix(X).applyfunc(sp.sin) + 5 * sp.Identity(n)),
        X,
    ),
}
# These have no machine code: they need a product's derivative, a running sum, BLAS or LAPACK.
NUMPY_FALLBACKS = (
    "condition on an inner index",
    "index data in a running sum",
    "entry of a mapped product",
    "diagonal matrix",
)


def assert_routes_agree(case, names):
    for error in check_routes(case, names).values():
        raise error


def create_case(name):
    sizes = [{n: 1, m: 3}, {n: 2, m: 1}, {n: 3, m: 2}]
    return Case(1, Program(*REGRESSIONS[name], [x, y, z, group, A, X, v, s, t], sizes))


@pytest.mark.parametrize("first_seed", range(0, 60, 10))
def test_sampled_routes_agree(first_seed):
    comparison_count = native_count = 0
    for seed in range(first_seed, first_seed + 10):
        assert_routes_agree(case := Case(seed), sample_routes(seed, 5))
        comparison_count += case.comparison_count
        native_count += case.native_count
    assert comparison_count >= 50
    assert native_count >= 5


def test_sampled_routes_cover_every_route():
    assert {name for seed in range(60) for name in sample_routes(seed, 5)} == set(ROUTES)


@pytest.mark.parametrize(
    ("route", "seed_count"), [("numpy __call__", 250), ("numpy derivative 1", 120)]
)
def test_cheap_route_agrees_on_many_programs(route, seed_count):
    for seed in range(seed_count):
        assert_routes_agree(Case(seed), [route])


@pytest.mark.parametrize("name", REGRESSIONS)
def test_regression_agrees_in_closed_form(name):
    case = create_case(name)
    assert_routes_agree(case, FORMULA_ROUTES)
    assert case.comparison_count >= 2 * len(FORMULA_ROUTES)


@pytest.mark.parametrize(
    "name", ["condition on an inner index", "pairs ranked by data", "reversed inner range"]
)
def test_sympy_evaluates_closed_form(name):
    case = create_case(name)
    for order in range(3):
        check_sympy_evaluation(case, order)
    expr = case.get_derivative(2).expr
    assert pickle.loads(pickle.dumps(expr)) == expr


@pytest.mark.parametrize("name", REGRESSIONS)
def test_regression_agrees_in_compiled_form(name, backend):
    case = create_case(name)
    routes = ["value_and_jacobian", "hessian", "derivative 1", "derivative 2", "specialize 0"]
    assert_routes_agree(case, [f"{backend} {route}" for route in routes])
    if backend == "native" and name not in NUMPY_FALLBACKS:
        assert case.native_count > 0


@pytest.mark.parametrize("name", ["boundary entry under a guard", "diagonal matrix"])
def test_evaluator_agrees_with_sympy_diff(name):
    case = create_case(name)
    sizes, values, expected = case.trials[1]
    (variable,) = case.variables
    entries = sp.symbols(f"entry:{values[variable].size}")
    bindings = get_bindings(values, sizes)
    bindings[variable] = np.array(entries).reshape(values[variable].shape)
    unrolled = evaluate(case.program.expr, bindings)
    point = dict(zip(entries, values[variable].flat, strict=True))
    derivatives = sp.Matrix([unrolled]), sp.Matrix([unrolled]).jacobian(entries)
    for derivative, array in zip(
        (*derivatives, sp.hessian(unrolled, entries)), expected, strict=True
    ):
        np.testing.assert_allclose(np.array(derivative.subs(point), float).ravel(), array.ravel())


def test_slightly_wrong_result_is_reported():
    case = create_case("guarded vector")
    case.function = sj.Function(case.program.expr * (1 + 1e-6), x)
    names = ["numpy jacobian", "numpy batch 0", "expr 1", "shared_form 2"]
    assert list(check_routes(case, names)) == names
