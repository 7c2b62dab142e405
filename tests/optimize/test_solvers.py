import sys
import tracemalloc

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose

import symjac as sj
from tests.optimize.classics import (
    PROBLEM_NAMES,
    build_classic_problem,
    build_nist_problem,
    build_reference_problem,
)

x, y = sp.symbols("x y")
i, n = sp.symbols("i n", integer=True)
u = sp.IndexedBase("u", shape=(n,))
CHAINED_ROSENBROCK = sp.Sum(100 * (u[i + 1] - u[i] ** 2) ** 2 + (1 - u[i]) ** 2, (i, 0, n - 2))


def build_functions(problem):
    """Return `problem`, its residuals and their sum of squares."""
    residuals, variables = problem.residuals, problem.variables
    sum_of_squares = sj.Function(sp.Add(*(r**2 for r in residuals)), variables)
    return problem, sj.Function(residuals, variables), sum_of_squares


def assert_solved(problem, residuals, sum_of_squares, backend):
    fit = sj.least_squares(residuals.compile(backend), problem.start)
    assert fit.success
    assert problem.is_solved(fit.rss)
    for rule in (None, sj.Newton(), sj.LBFGS()):
        result = sj.minimize(sum_of_squares.compile(backend), problem.start, rule)
        assert result.success
        assert problem.is_solved(result.fun)


@pytest.fixture(scope="module", params=PROBLEM_NAMES)
def classic_problem(request):
    return build_functions(build_classic_problem(request.param))


@pytest.fixture(scope="module", params=range(18))
def reference_problem(request, reference):
    return build_functions(build_reference_problem(reference("mgh.json")[request.param]))


def test_classic_problems(backend, classic_problem):
    assert_solved(*classic_problem, backend)


def test_reference_problems(backend, reference_problem):
    assert_solved(*reference_problem, backend)


@pytest.mark.parametrize("case_index", range(27))
def test_nist_certified_values(backend, reference, case_index):
    case = reference("nist.json")[case_index]
    residual, variables, data = build_nist_problem(case)
    compiled = sj.Function(residual, variables).compile(backend)
    for start in ("start1", "start2"):
        fit = sj.least_squares(compiled, case[start], data=data)
        assert fit.success
        assert_allclose(fit.x, case["certified_values"], rtol=1e-10)
        if case["name"] != "Lanczos1":  # Its residuals are rounding errors.
            assert_allclose(fit.stderr, case["certified_std_devs"], rtol=1e-6)


@pytest.mark.parametrize("start", [[1, 0], [0, 0], [1, 1e-3]])
@pytest.mark.parametrize("rule", [sj.Newton(), None], ids=repr)
def test_newton_escapes_saddle(backend, rule, start):
    f = sj.Function(x**2 + (y**2 - 1) ** 2, [x, y]).compile(backend)
    result = sj.minimize(f, start, rule)
    assert result.success
    assert_allclose(np.abs(result.x), [0, 1], atol=1e-12)


def test_default_rule_handles_nonsmooth_minimum_and_tiny_start(backend):
    nonsmooth = sj.Function(abs(x - 1) + y**2, [x, y]).compile(backend)
    assert_allclose(sj.minimize(nonsmooth, [3.3, 1]).x, [1, 0], atol=1e-7)
    smooth = sj.Function((x - 5) ** 2 + sp.cosh(y - 1), [x, y]).compile(backend)
    for rule in (None, sj.Newton()):
        assert_allclose(sj.minimize(smooth, [1e-100, 1e-100], rule).x, [5, 1])


def test_short_step_across_upward_discontinuity_is_rejected(backend):
    f = sj.Function(sp.Piecewise((x**2 - 5, x > 1), (x**2, True)), [x]).compile(backend)
    result = sj.minimize(f, [3.0], sj.Newton())
    assert result.status == "stalled"
    assert result.fun == pytest.approx(-4)


def test_newton_solves_a_quadratic_in_one_step(quadratic):
    assert_allclose(sj.minimize(quadratic, [-3, -1], sj.Newton(), maxiter=1).x, [97 / 39, 1 / 39])


@pytest.mark.parametrize("rule", [sj.Newton(), sj.LBFGS(), sj.AdaptiveDescent(50.0)], ids=repr)
def test_trial_outside_domain_is_rejected(backend, rule):
    f = sj.Function(x - sp.log(x) + y - 2 * sp.sqrt(y), [x, y]).compile(backend)
    result = sj.minimize(f, [30, 200], rule, history=True)
    assert result.success
    assert_allclose(result.x, [1, 1], rtol=1e-6)
    assert np.isfinite(result.history.fun).all()


@pytest.mark.parametrize("rule", [None, sj.Newton("products"), sj.LBFGS()], ids=repr)
def test_chained_rosenbrock_uses_linear_memory(backend, rule):
    f, size = sj.Function(CHAINED_ROSENBROCK, u).compile(backend), 20_000
    sj.minimize(f, np.full(200, 1.2), rule)  # Compiling and importing are not measured.
    tracemalloc.start()
    result = sj.minimize(f, np.full(size, 1.2), rule)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.success
    assert_allclose(result.x, 1, rtol=1e-9)
    assert peak < 150 * 8 * size


@pytest.mark.parametrize("form", ["sparse", "products"])
def test_sparse_and_matrix_free_newton_handle_indefinite_hessian(backend, form):
    f = sj.Function(CHAINED_ROSENBROCK, u).compile(backend)
    result = sj.minimize(f, np.tile([0.3, 1.5], 15), sj.Newton(form))
    assert result.success
    assert np.abs(result.jac).max() < 1e-9
    assert np.linalg.eigvalsh(f.hessian(result.x))[0] > 0


@pytest.mark.parametrize("is_cyclic", [False, True], ids=["banded", "general"])
def test_sparse_newton_factors_an_ill_conditioned_hessian(backend, is_cyclic):
    size = 3000
    energy = sp.Sum((u[i + 1] - u[i]) ** 2, (i, 0, n - 2)) + u[0] ** 2
    energy += (u[n - 1] - u[0]) ** 2 if is_cyclic else u[n - 1] ** 2
    f = sj.Function(energy - sp.Sum(u[i], (i, 0, n - 1)), u).compile(backend)
    result = sj.minimize(f, np.zeros(size))
    assert result.success
    assert "Newton" in result.message
    assert result.nit < 10
    k = np.arange(size)
    expected = (size + k * (size - k) / 2) / 2 if is_cyclic else (k + 1) * (size - k) / 4
    assert_allclose(result.x, expected, rtol=1e-8)


def test_large_problems_need_no_scipy(backend, monkeypatch):
    for module in [name for name in sys.modules if name.startswith("scipy.")] + ["scipy"]:
        monkeypatch.setitem(sys.modules, module, None)
    result = sj.minimize(sj.Function(CHAINED_ROSENBROCK, u).compile(backend), np.full(500, 1.2))
    assert result.success
    assert "LBFGS" in result.message
    residuals = sj.Function(sj.vector(u[i] ** 3 - 8, (i, 0, n - 1)), u).compile(backend)
    assert_allclose(sj.least_squares(residuals, np.linspace(1, 3, 1500)).x, 2)
