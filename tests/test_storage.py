import copy
import gc
import linecache
import multiprocessing
import pickle
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import sympy as sp
from sympy.utilities.lambdify import implemented_function

import symjac as sj
from symjac import storage

x, y, t = sp.symbols("x y t")
i, n = sp.symbols("i n", integer=True)
u = sp.Dummy("u", positive=True)
q = sp.Function("q", real=True)(t)
w = sp.IndexedBase("w", shape=(n,), real=True)
data = sp.IndexedBase("data")
A, v = sp.MatrixSymbol("A", 2, 2), sp.MatrixSymbol("v", 2, 1)
k = sp.Idx("k", n)
CLONE_FUNCTIONS = [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]

CASES = [
    (sp.Add(x, x, sp.Mul(2, 3, evaluate=False), evaluate=False), x, 2.0),
    ([sp.Float("0.1", 40) * x, 0.1 * sp.pi * y / 3, 10**30, 0.0], [x, y], [1.0, 2.0]),
    (sp.Matrix([[x, 0], [sp.Max(x, u), sp.Piecewise((x, (x > 0) & (u < 3)), (0, True))]]), x, 1.0),
    (sp.Derivative(q**2 * u, t) + sp.Subs(y**2, y, q), [q], [2.0]),
    (sp.Sum((w[i] - data[i]) ** 2, (i, 0, n - 1)), w, [1.0, 5.0]),
    (sp.Sum(w[k] ** 2, (k, 0, n - 1)), w, [1.0, 5.0]),
    (sj.vector(w[i] ** 2, (i, 0, n - 1)), w, [1.0, 5.0]),
    (v.T * (A + sp.Identity(2)).inv() * sp.ImmutableMatrix([[1, 2], [0, x]]) * v, v, [1.0, 2.0]),
    ((A * v).applyfunc(sp.tanh), v, [1.0, 2.0]),
    (sp.Array([[[x, y]], [[1, sp.hyper([1], [3], x)]]]), [x, y], [1.0, 2.0]),
    (x * w[0] * q, [w[0]], [2.0]),
]


@pytest.mark.parametrize("clone", CLONE_FUNCTIONS, ids=["deepcopy", "pickle"])
@pytest.mark.parametrize(("expr", "variables", "point"), CASES)
def test_round_trip(backend, clone, expr, variables, point):
    f = sj.Function(expr, variables, name="model")
    values = {s: {A: np.eye(2), data: [3.0, 4.0]}.get(s, 2.0) for s in f.parameters}
    compiled = f.compile(backend).bind(values)
    restored = clone(compiled)
    assert restored.function.formula.expr == f.formula.expr
    assert (restored.variables, restored.function.parameters) == (f.variables, f.parameters)
    assert (restored.name, restored.backend) == ("model", backend)
    np.testing.assert_allclose(restored.jacobian(point), compiled.jacobian(point), rtol=1e-14)


@pytest.mark.parametrize("clone", CLONE_FUNCTIONS, ids=["deepcopy", "pickle"])
@pytest.mark.parametrize(
    "derive",
    [
        lambda f: f.partial(t).hessian(),
        lambda f: f.jacobian([y]),
        lambda f: f.taylor({x: sp.pi, "y": 0.5}, 3),
        lambda f: f.compose(sj.Function([x * y, y], [x, y])).gradient(),
        lambda f: sj.Function(sp.Sum(t * w[i] ** 2, (i, 0, n - 1)), w).specialize(n=2),
    ],
)
def test_derived_functions_round_trip(clone, derive):
    f = derive(sj.Function(sp.sin(t * x) * y**2, [x, y]))
    np.testing.assert_array_equal(clone(f)([1, 2], t=3), f([1, 2], t=3), strict=True)


def test_numeric_bodies_pickle_only_if_importable():
    f = sj.Function(implemented_function("root", np.sqrt)(x), x)
    assert pickle.loads(pickle.dumps(f))(9) == 3

    class local(sp.Function):
        _imp_ = staticmethod(np.sqrt)

    for function in (local, implemented_function("local", lambda x: x**0.5)):
        f = sj.Function(function(x), x)
        assert copy.deepcopy(f)(9) == 3
        with pytest.raises(sj.SymjacError, match="local cannot be pickled"):
            pickle.dumps(f.compile())


def test_format_1_function_opens():
    compiled = pickle.loads((Path(__file__).parent / "function-format-1.pickle").read_bytes())
    assert compiled.variables == (w,)
    # The gradient of u·Σ (w[i] - data[i])² / 3 + max(q(t), 0.5), with u = 3 and data = [3, 4].
    np.testing.assert_allclose(compiled([1.0, 5.0]), [-4, 2])


def test_newer_format_raises():
    restore, (version, records) = storage.reduce_object(sj.Function(x, x))
    with pytest.raises(sj.SymjacError, match="upgrade symjac"):
        restore(version + 1, records)
    with pytest.raises(sj.SymjacError, match="upgrade symjac"):
        sj.Adam().__setstate__({"symjac_format": version + 1})


def test_compiled_method_runs_in_spawned_process(backend):
    compiled = sj.Function(u * q * x**2, x).compile(backend).bind({u: 2, q: 3})
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        assert list(pool.map(compiled.gradient, [1.0, 2.0])) == [12, 24]


def test_concurrent_calls_are_thread_safe(backend):
    compiled = sj.Function(sp.Sum(sp.sin(w[i] * y), (i, 0, n - 1)), w).compile(backend)

    def compute_gradient_error(size):
        point = np.linspace(0, 1, 1 + size % 7 * 3000)
        return abs(compiled.gradient(point, y=size) - size * np.cos(size * point)).max()

    with ThreadPoolExecutor(8) as pool:
        assert max(pool.map(compute_gradient_error, range(100))) < 1e-11


def test_compiled_function_is_garbage_collected(backend):
    def evaluate_and_get_weakrefs(scale):
        compiled = sj.Function(sp.gamma(x) * y * scale, [x]).compile(backend).bind(y=np.ones(3))
        compiled.hessian([2.0])
        return [
            weakref.ref(part)
            for part in (compiled, compiled.function, compiled.kernel_cache, compiled.values[y])
        ]

    evaluate_and_get_weakrefs(1)
    gc.collect()
    source_count = len(linecache.cache)
    references = [
        reference for scale in range(2, 6) for reference in evaluate_and_get_weakrefs(scale)
    ]
    gc.collect()
    assert not any(reference() is not None for reference in references)
    assert len(linecache.cache) <= source_count
