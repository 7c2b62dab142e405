"""The forms of `constraints`, the sources of their parameters, and their errors."""

import gc
import pickle
import weakref

import numpy as np
import pandas as pd
import pytest
import sympy as sp
from numpy.testing import assert_allclose

import symjac as sj
from symjac.runtime.kernel_cache import KernelCache

x, y, z, p = sp.symbols("x y z p")
i, n = sp.symbols("i n", integer=True)
w, t = sp.IndexedBase("w", shape=(n,)), sp.IndexedBase("t", shape=(n,))
TARGETS = np.array([3.0, -1.0, 0.5, 2.0])
DISTANCE = sj.Function((x - 2) ** 2 + (y - 1) ** 2 + z**2, [x, y, z])
PROJECTION = sj.Function(sp.Sum((w[i] - t[i]) ** 2, (i, 0, n - 1)) / 2, w)


def minimize_distance(constraints, **options):
    return sj.minimize(DISTANCE, [0, 0, 1], constraints=constraints, **options)


def project_targets(constraints, backend="numpy", **options):
    f = PROJECTION.compile(backend).bind(t=TARGETS)
    return sj.minimize(f, np.zeros(4), constraints=constraints, **options)


@pytest.mark.parametrize(
    ("constraint", "multiplier"),
    [
        (x + y <= 1, 2),
        (x + y < 1, 2),
        (sp.Ge(1, x + y), -2),
        (sp.Eq(1, x + y), -2),
        (sp.Eq(x, 1 - y), 2),
        (1 - y >= x, -2),
        (sj.Constraint(x + y, upper=1), 2),
        (sj.Constraint(x + y, -5, 1), 2),
        (sj.Constraint(-x - y, lower=-1), -2),
        (sj.Constraint(x + y <= p).bind(p=1), 2),
        (sj.Constraint(x + y, upper=p**2).bind({p: -1}), 2),
        (sj.Constraint(sj.Function(2 * x + 2 * y, [y, x]), upper=2), 1),
        (sj.Constraint(sj.Function(x + p * y, [x, y]).bind(p=1), upper=1), 2),
        (sj.Constraint(sj.Function(x + y, x), upper=1), 2),
        (sj.Constraint(sj.Function((x + y) ** 2 / 2, [y, x]).partial(x), upper=1), 2),
    ],
    ids=str,
)
def test_multiplier_has_the_sign_of_lhs_minus_rhs(constraint, multiplier):
    result = minimize_distance(constraint)
    assert result.success and result.constraint_violation < 1e-12
    assert_allclose(result.x, [1, 0, 0], atol=1e-12)
    assert result.multipliers == pytest.approx((multiplier,))


@pytest.mark.parametrize(
    "constraint",
    [
        sp.Eq(sp.Matrix([x, y]), sp.Matrix([1, -1])),
        [x <= 1, y <= -1],
        sp.And(x <= 1, y <= -1),
        sj.Constraint([x, y], upper=[1, -1]),
        sj.Constraint(sp.Matrix([x, y]), [None, -1], np.array([[1], [-1]])),
        sj.Constraint([x, y], upper=[p, -p]).bind(p=1),
        sj.Constraint(sj.Function([x, y], [y, x]), upper=[1, -1]),
    ],
    ids=str,
)
def test_vector_constraint_has_one_array_of_multipliers(constraint):
    result = minimize_distance([z >= -1, constraint])
    assert_allclose(result.x, [1, -1, 0], atol=1e-12)
    assert result.multipliers[0] == 0
    assert_allclose(result.multipliers[1], [2, 4])


def test_projection_onto_the_simplex_at_a_symbolic_size(backend):
    result = project_targets([sp.Eq(sp.Sum(w[i], (i, 0, n - 1)), 2), w >= 0], backend)
    assert_allclose(result.x, [1.5, 0, 0, 0.5], atol=1e-12)
    assert result.multipliers[0] == pytest.approx(1.5)
    assert_allclose(result.multipliers[1], [0, -2.5, -1, 0], atol=1e-12)


def test_constraint_reads_the_objectives_parameters_sizes_and_entries():
    halves = sj.vector(t[i] / n, (i, 1, n - 2))
    constraints = [
        sp.Eq(sj.vector(w[i], (i, 1, n - 2)), halves),
        w[n - 1] <= 1,
        sj.Constraint(sj.Function(w[0], [w[0]]), upper=2),
    ]
    assert_allclose(project_targets(constraints).x, [2, -0.25, 0.125, 1])


def test_matrix_constraint_keeps_its_shape(backend):
    X, A = sp.MatrixSymbol("X", 2, 3), sp.MatrixSymbol("A", 2, 3)
    target = np.arange(6.0).reshape(2, 3)
    f = sj.Function(sp.trace((X - A).T * (X - A)) / 2, X).compile(backend).bind(A=target)
    constraints = [sj.Constraint(2 * X, upper=[2, 6, 8]), X[0, 1] >= 2]
    result = sj.minimize(f, np.zeros((2, 3)), constraints=constraints)
    assert_allclose(result.x, [[0, 2, 2], [1, 3, 4]], atol=1e-12)
    assert_allclose(result.multipliers[0], [[0, 0, 0], [1, 0.5, 0.5]], atol=1e-12)


def test_array_without_a_declared_shape_may_be_unused():
    v = sp.IndexedBase("v")
    f = sj.Function(sp.Sum((v[i] - x) ** 2, (i, 0, n - 1)) + x**2, [v, x])
    result = sj.minimize(f, {v: np.zeros(3), x: 0}, constraints=x >= 1)
    assert_allclose(result.x, 1)


def test_one_function_is_bound_to_different_values():
    distance = sj.Function((x - p) ** 2, [x])
    constraints = [sj.Constraint(distance.bind(p=center), upper=4) for center in (-1, -2)]
    assert minimize_distance(constraints).x[0] == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("container", [dict, pd.DataFrame])
def test_data_gives_a_parameter_that_only_a_constraint_has(container):
    s, signs = sp.IndexedBase("s", shape=(n,)), np.array([1.0, -1.0, 1.0, -1.0])
    balance = sp.Eq(sp.Sum(s[i] * w[i], (i, 0, n - 1)), 0)
    data = container({"t": TARGETS, "s": signs})
    result = sj.minimize(PROJECTION, np.zeros(4), data=data, constraints=balance)
    assert_allclose(result.x, TARGETS - signs * (signs @ TARGETS) / 4)
    only_signs = project_targets(balance, data=container({"s": signs}))
    assert_allclose(only_signs.x, result.x)


def test_rows_of_data_repeat_a_constraint():
    result = minimize_distance([x + y <= p, z >= 1], data={p: [3.0, 1.0, 2.0]})
    assert_allclose(result.multipliers[0], [0, 2, 0], atol=1e-12)
    assert result.multipliers[1] == pytest.approx(-2)


@pytest.mark.parametrize("constraints", [None, [], ()])
def test_no_constraints_is_the_unconstrained_run(constraints):
    result = minimize_distance(constraints)
    assert result.rule != "Uno" and (result.multipliers, result.constraint_violation) == ((), 0.0)


def test_equal_constraints_reuse_every_kernel(monkeypatch):
    def solve(limit):
        sp.core.cache.clear_cache()
        return minimize_distance([x**2 + sp.sin(y) <= limit, sj.Constraint([x * z, y], -3, 3)])

    solve(1)
    get_kernel, kernel_counts = KernelCache.get_kernel, []

    def count_new_kernels(cache, *arguments):
        previous_count, kernel = len(cache.kernels), get_kernel(cache, *arguments)
        kernel_counts.append(len(cache.kernels) - previous_count)
        return kernel

    monkeypatch.setattr(KernelCache, "get_kernel", count_new_kernels)
    result = solve(2)
    assert result.x[0] ** 2 + np.sin(result.x[1]) == pytest.approx(2)
    assert kernel_counts and not any(kernel_counts)


def test_equal_constraints_with_shared_subexpressions_compare_in_linear_time():
    def build_constraint():
        expr = x
        for _ in range(40):
            expr = sp.Basic.__new__(sp.atan2, expr, sp.Basic.__new__(sp.cos, expr))
            hash(expr)
        return sj.Constraint(expr, upper=10)

    assert all(minimize_distance(build_constraint()).success for _ in range(2))


def test_cache_neither_goes_stale_nor_keeps_data():
    s, limits = sp.IndexedBase("s", shape=(n,)), np.ones(4)
    constraint = sj.Constraint(sj.vector(w[i] - s[i], (i, 0, n - 1)), upper=0)
    for value in (1.0, 0.0):
        limits[:] = value
        assert_allclose(project_targets(constraint, data={s: limits}).x, TARGETS.clip(None, value))
    reference = weakref.ref(limits)
    del limits
    gc.collect()
    assert reference() is None
    for value in (1.0, 2.0):
        assert minimize_distance(x <= p, data={p: value}).x[0] == pytest.approx(value)
    for size in (2, 3):
        result = sj.minimize(PROJECTION.bind(t=np.ones(size)), np.zeros(size), constraints=w <= 0)
        assert result.multipliers[0].shape == (size,)


def test_constraint_pickles():
    constraint = pickle.loads(pickle.dumps(sj.Constraint([x + p * y], upper=[1]).bind(p=1)))
    assert_allclose(minimize_distance(constraint).x, [1, 0, 0], atol=1e-12)


@pytest.mark.parametrize(
    ("constraints", "options", "message"),
    [
        ([x >= 0, x * y == 1], {}, r"constraints\[1\] is already False.*sympy.Eq"),
        (sp.true, {}, "already True"),
        (sp.Ne(x, y), {}, "choose one side"),
        (sp.Or(x > 1, y > 1), {}, "only with And"),
        (sp.Eq(x + sp.I * y, 1), {}, "complex"),
        (x - y, {}, "has no limits; write sympy.Eq"),
        (DISTANCE, {}, "has no limits"),
        ("x >= 0", {}, "not str"),
        ([[]], {}, "is empty"),
        ([y >= 0, x <= p], {}, r"constraints\[1\] has the symbol p.*data=.*bind"),
        (x <= p, {"data": {p: 1, "q": 2}}, "data gives q"),
        (x <= p, {"data": {p: np.nan}}, "NaN"),
        (sj.Constraint(x <= 1).bind(q=1), {}, "gives q, which is not a parameter"),
        (sj.Constraint([x, y], upper=[1, 2, 3]), {}, r"shape \(2,\), but its limit"),
        (sj.Constraint(x, upper=y), {}, "depends on the variables"),
        (sj.Constraint(x, 1, p).bind(p=0), {}, "lower=1 and upper=0"),
        (sp.log(x) >= 1, {}, r"log\(x\) >= 1\) is not finite at the start"),
        (x >= 1, {"rule": sj.Adam()}, "Adam cannot handle constraints"),
        (x >= 1, {"rule": sj.LevenbergMarquardt()}, "cannot handle constraints"),
        (x >= 1, {"batch_size": 2}, "leave out batch_size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_constraints_raise(constraints, options, message):
    with pytest.raises(sj.SymjacError, match=message):
        minimize_distance(constraints, **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((x,), "needs lower, upper or both"),
        (([x, y], [0, 2], 1), r"lower=2 and upper=1 at entry \[1\]"),
        ((x, np.nan), "lower=nan"),
        ((x >= 0, 0), "both a relation and limits"),
        (("x", 0), "not str"),
    ],
)
def test_invalid_constraint_raises_on_construction(arguments, message):
    with pytest.raises(sj.SymjacError, match=message):
        sj.Constraint(*arguments)
