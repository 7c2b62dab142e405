"""The native backend against SymEngine (LLVM), JAX and CasADi.

Run as `python -m tests.benchmarks.native [batches] [points] [sums] [steps] [first] [corners]`.
Every peer's result is checked against symjac's, and each row is compared with the fastest variant
of the fastest peer. In `corners` the peer is the default backend.
"""

import functools
import operator
import sys
import time
from statistics import geometric_mean

import casadi
import jax
import jax.numpy as jnp
import numpy as np
import optax
import symengine
import sympy as sp

import symjac as sj
from tests.benchmarks import workloads
from tests.benchmarks.timing import format_duration, time_cold_call, time_per_call

jax.config.update("jax_enable_x64", True)
MODELS = {name: build() for name, build in workloads.WORKLOADS.items()}
THREADS = sj.configure_native().threads
POINTS, ROWS, STEP_ROWS, EPOCHS = 100_000, 1_000_000, 65_536, 4
RATE, MOMENTUM = 1e-4, 0.9
# Within this factor of just reading its input and filling its output, a row is bound by memory.
MEMORY_BOUND = 1.5


def print_report(title, rows, target):
    """Print `rows` of (workload, symjac time, {peer: time}, memory traffic time or None)."""
    print(f"\n{title}")
    ratios, compute_bound_ratios = [], []
    for name, symjac_time, peers, traffic_time in rows:
        ratios.append(min(peers.values()) / symjac_time)
        if not traffic_time or symjac_time > MEMORY_BOUND * traffic_time:
            compute_bound_ratios.append(ratios[-1])
        peer_summary = ", ".join(
            f"{peer} {format_duration(seconds)}" for peer, seconds in peers.items()
        )
        memory = (
            f"; {symjac_time / traffic_time:.2f} times the memory traffic alone"
            if traffic_time
            else ""
        )
        print(
            f"  {name:<28}{format_duration(symjac_time):>10}{ratios[-1]:>8.2f}×   "
            f"{peer_summary}{memory}"
        )
    mean = geometric_mean(ratios)
    status = "met" if mean >= target else "MISSED"
    print(f"  {'geometric mean':<38}{mean:>8.2f}×   (target {target}×: {status})")
    if compute_bound_ratios and len(compute_bound_ratios) < len(ratios):
        compute_bound_mean = geometric_mean(compute_bound_ratios)
        print(f"  {'without the rows bound by memory':<38}{compute_bound_mean:>8.2f}×")
    sys.stdout.flush()


def time_peers(variants, expected, budget=0.2):
    """Return each peer's minimum time over `variants`, which are (peer, call, result converter)."""
    times = {}
    for peer, call, to_array in variants:
        np.testing.assert_allclose(
            np.reshape(to_array(call()), expected.shape), expected, 1e-7, 1e-8
        )
        single_time = time_call(call)[1]
        seconds = single_time if single_time > 2 * budget else time_per_call(call, budget)
        times[peer] = min(times.get(peer, np.inf), seconds)
    return times


def time_memory_traffic(inputs, shape):
    """Return the time for one NumPy thread to read `inputs` once and fill an array of `shape`."""
    return time_per_call(lambda: ([x.max() for x in inputs], np.empty(shape).fill(1.0)), 0.1)


# The peers, all from the same SymPy input


def to_jax(exprs, values):
    """Evaluate `exprs` on the JAX `values`, keyed by symbol, tracing shared subexpressions once."""
    cache = {}

    def convert_expr(expr):
        if id(expr) not in cache:
            args = [convert_expr(arg) for arg in expr.args]
            if not args:
                number = int if expr.is_Integer else float
                cache[id(expr)] = values[expr] if expr.is_Symbol else number(expr)
            elif expr.is_Add or expr.is_Mul:
                combine = operator.add if expr.is_Add else operator.mul
                cache[id(expr)] = functools.reduce(combine, args)
            elif expr.is_Pow and expr.exp.is_Rational and expr.exp.q == 2:
                cache[id(expr)] = jnp.sqrt(args[0]) ** expr.exp.p
            elif expr.is_Pow:
                cache[id(expr)] = args[0] ** args[1]
            else:
                cache[id(expr)] = getattr(jnp, type(expr).__name__)(*args)
        return cache[id(expr)]

    return [convert_expr(sp.sympify(expr)) for expr in exprs]


def build_jax_jacobian(model):
    def evaluate_outputs(x):
        return jnp.stack(to_jax(model.exprs, dict(zip(model.variables, x, strict=True))))

    return (jax.jacrev if len(model.exprs) < len(model.variables) else jax.jacfwd)(evaluate_outputs)


def build_symengine_jacobian(model):
    variables = symengine.Matrix(model.variables)
    matrix = symengine.Matrix(model.exprs).jacobian(variables)
    return symengine.Lambdify(list(variables), matrix, backend="llvm", cse=True)


def build_casadi_jacobian(model):
    x, outputs = workloads.to_casadi(model.exprs, model.variables)
    transposed = casadi.densify(casadi.jacobian(outputs, x)).T  # CasADi stores by column
    return casadi.Function("J", [x], [transposed], {"cse": True})


def bind_casadi_buffers(function, arguments, shape):
    """Return a callable that runs a CasADi `function` on NumPy buffers, without slow conversion."""
    buffer, run = function.buffer()

    def call_with_buffers():
        result = np.empty(shape)
        for k, argument in enumerate(arguments):
            buffer.set_arg(k, memoryview(argument))
        buffer.set_res(0, memoryview(result))
        run()
        return result

    return call_with_buffers


def compile_native(model):
    return sj.Function(model.exprs, model.variables).compile("native")


def time_call(function):
    start_time = time.perf_counter()
    return function(), time.perf_counter() - start_time


@functools.cache
def build_peer_jacobians(name):
    """Return each peer's Jacobian of the model `name`, and JAX's time to its first result."""
    model = MODELS[name]
    jax_function = jax.jit(build_jax_jacobian(model))
    _, seconds = time_call(lambda: np.asarray(jax_function(model.centre)))
    return build_symengine_jacobian(model), build_casadi_jacobian(model), jax_function, seconds


# Benchmark sections


def benchmark_batches():
    rows = []
    for name, model in MODELS.items():
        points, compiled = model.sample_points(POINTS), compile_native(model)
        expected, device_points = compiled.jacobian(points), jnp.asarray(points)
        symengine_function, casadi_function, *_ = build_peer_jacobians(name)
        jax_function = jax.jit(jax.vmap(build_jax_jacobian(model)))
        mapped = casadi_function.map(POINTS // THREADS).map(THREADS, "thread", THREADS)
        variants = [
            ("SymEngine", functools.partial(symengine_function, points), np.asarray),
            ("JAX", lambda f=jax_function, x=device_points: f(x).block_until_ready(), np.asarray),
            ("CasADi", bind_casadi_buffers(mapped, [points], expected.shape), np.asarray),
        ]
        peers = {peer: t / POINTS for peer, t in time_peers(variants, expected).items()}
        seconds = time_per_call(lambda c=compiled, x=points: c.jacobian(x), 0.5)
        rows.append(
            (name, seconds / POINTS, peers, time_memory_traffic([points], expected.shape) / POINTS)
        )
    print_report(f"Batch Jacobians: time for each of {POINTS:,} points", rows, 3)


def benchmark_points():
    rows = []
    for name, model in MODELS.items():
        point, compiled = model.sample_points(1)[0], compile_native(model)
        expected = compiled.jacobian(point)
        symengine_function, casadi_function, jax_function, _ = build_peer_jacobians(name)

        def call_unchecked(run=symengine_function.unsafe_real, x=point, shape=expected.shape):
            result = np.empty(shape)
            run(x, result.reshape(-1))
            return result

        variants = [
            ("SymEngine", lambda f=symengine_function, x=point: f(x), np.asarray),
            ("SymEngine", call_unchecked, np.asarray),
            ("JAX", lambda f=jax_function, x=point: np.asarray(f(x)), np.asarray),
            ("CasADi", bind_casadi_buffers(casadi_function, [point], expected.shape), np.asarray),
        ]
        seconds = time_per_call(lambda c=compiled, x=point: c.jacobian(x), 0.2)
        rows.append((name, seconds, time_peers(variants, expected, 0.1), None))
    print_report("The Jacobian at one point, as a fresh array", rows, 2)


def concatenate_result(result):
    return np.append(*result)


def build_peer_sums(workload):
    """Return peer variants that sum the unrolled per-example loss and gradient over the data."""
    symbols, table = list(workload.data), np.column_stack(list(workload.data.values()))
    row_count, count = len(table), len(workload.variables)

    def compute_loss(w, columns):
        values = dict(zip([*workload.variables, *symbols], [*w, *columns], strict=True))
        return to_jax([workload.loss], values)[0].sum()

    jax_function, columns = (
        jax.jit(jax.value_and_grad(compute_loss)),
        list(map(jnp.asarray, table.T)),
    )
    inputs = symengine.Matrix([*workload.variables, *symbols])
    term = symengine.sympify(workload.loss)
    terms = [term, *(term.diff(x) for x in list(inputs)[:count])]
    symengine_function = symengine.Lambdify(list(inputs), terms, backend="llvm", cse=True)
    # SymEngine needs a copy of the point in each row. Building those rows is not timed.
    repeated, ones = np.hstack([np.tile(workload.start, (row_count, 1)), table]), np.ones(row_count)
    x, term = workloads.to_casadi([workload.loss], [*workload.variables, *symbols])
    value_and_gradient = casadi.vertcat(term, casadi.gradient(term, x)[:count])
    row_function = casadi.Function("f", [x[:count], x[count:]], [value_and_gradient], {"cse": True})
    chunk_function = row_function.map("share", "serial", row_count // THREADS, [0], [0])
    casadi_function = bind_casadi_buffers(
        chunk_function.map(THREADS, "thread", THREADS),
        [np.tile(workload.start, THREADS), table],
        (THREADS, count + 1),
    )
    return [
        ("SymEngine", lambda: ones @ symengine_function(repeated), np.asarray),
        (
            "JAX",
            lambda: jax.block_until_ready(jax_function(workload.start, columns)),
            concatenate_result,
        ),
        ("CasADi", lambda: casadi_function().sum(0), np.asarray),
    ]


def compile_as_sum(workload):
    """Compile the per-example loss as an explicit `Sum`, and bind its data columns."""
    i, N = sp.symbols("i N", integer=True)
    bases = {x: sp.IndexedBase(f"{x}s", shape=(N,)) for x in workload.data}
    total = sp.Sum(workload.loss.xreplace({x: base[i] for x, base in bases.items()}), (i, 0, N - 1))
    columns = {bases[x]: column for x, column in workload.data.items()}
    return sj.Function(total, workload.variables).compile("native").bind(columns)


def compile_matrix_logistic(workload):
    """Return the compiled logistic loss on a feature matrix, its data, and the same loss in JAX."""
    *features, signs = workload.data.values()
    i, j, N = sp.symbols("i j N", integer=True)
    w = sp.IndexedBase("w", shape=(len(features),))
    X, y = sp.IndexedBase("X", shape=(N, len(features))), sp.IndexedBase("y", shape=(N,))
    score = sp.Sum(X[i, j] * w[j], (j, 0, len(features) - 1))
    total = sp.Sum(sp.log(1 + sp.exp(-y[i] * score)), (i, 0, N - 1))
    data = {X: np.column_stack(features), y: signs}
    return sj.Function(total, w).compile("native"), data, compute_jax_logistic


def compute_jax_logistic(w, X, y):
    return jnp.log1p(jnp.exp(-y * (X @ w))).sum()


def compute_jax_peaks(p, x, y):
    model = sum(a * jnp.exp(-((x - mu) ** 2) / (2 * sigma**2)) for a, mu, sigma in p.reshape(-1, 3))
    return ((model - y) ** 2).sum()


def build_jax_variant(loss, start, arrays):
    """Return a variant in idiomatic JAX, which is often faster than a translation from SymPy."""
    run, arrays = jax.jit(jax.value_and_grad(loss)), list(map(jnp.asarray, (start, *arrays)))
    return "JAX", lambda: jax.block_until_ready(run(*arrays)), concatenate_result


def benchmark_sums():
    def measure_row(name, compiled, start, variants, inputs):
        expected = concatenate_result(compiled.value_and_gradient(start))
        peers = variants if isinstance(variants, dict) else time_peers(variants, expected)
        seconds = time_per_call(lambda: compiled.value_and_gradient(start), 0.5)
        return name, seconds, peers, time_memory_traffic(inputs, len(start))

    workload = workloads.build_gaussian_peaks(ROWS)
    variants = [
        *build_peer_sums(workload),
        build_jax_variant(compute_jax_peaks, workload.start, workload.data.values()),
    ]
    rows = [
        measure_row(
            "Gaussian peaks",
            compile_as_sum(workload),
            workload.start,
            variants,
            workload.data.values(),
        )
    ]
    workload = workloads.build_logistic(ROWS)
    compiled, data, loss = compile_matrix_logistic(workload)
    variants = [*build_peer_sums(workload), build_jax_variant(loss, workload.start, data.values())]
    rows.append(
        measure_row(
            "logistic, 20 columns",
            compile_as_sum(workload),
            workload.start,
            variants,
            workload.data.values(),
        )
    )
    rows.append(
        measure_row(
            "logistic, a matrix", compiled.bind(data), workload.start, rows[-1][2], data.values()
        )
    )
    print_report(f"Loss and gradient over {ROWS:,} rows", rows, 3)

    i, n = sp.symbols("i n", integer=True)
    x = sp.IndexedBase("x", shape=(n,))
    chained = sp.Sum(100 * (x[i + 1] - x[i] ** 2) ** 2 + (1 - x[i]) ** 2, (i, 0, n - 2))
    start = np.random.default_rng(0).uniform(0.7, 0.9, ROWS)
    variant = build_jax_variant(
        lambda x: (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum(), start, []
    )
    rows = [
        measure_row(
            "Rosenbrock", sj.Function(chained, x).compile("native"), start, [variant], [start]
        )
    ]
    print_report(f"Value and gradient in {ROWS:,} variables", rows, 0.9)


def build_optax_variant(loss, start, arrays, size):
    """Return a variant that runs all epochs in one `lax.scan`. Only symjac's shuffling is timed."""
    rule, rng = optax.sgd(RATE, MOMENTUM), np.random.default_rng(0)
    order = np.concatenate([rng.permutation(STEP_ROWS) for _ in range(EPOCHS)]).reshape(-1, size)

    @jax.jit
    def run_epochs(start, order, *arrays):
        def take_step(carry, rows):
            point, state = carry
            updates, state = rule.update(jax.grad(loss)(point, *(x[rows] for x in arrays)), state)
            return (optax.apply_updates(point, updates), state), None

        return jax.lax.scan(take_step, (start, rule.init(start)), order)[0][0]

    arguments = list(map(jnp.asarray, (start, order, *arrays)))
    return "Optax", lambda: run_epochs(*arguments).block_until_ready(), np.asarray


def benchmark_steps():
    peaks, logistic = workloads.build_gaussian_peaks(STEP_ROWS), workloads.build_logistic(STEP_ROWS)
    compiled = sj.Function(peaks.loss, peaks.variables).compile("native")
    cases = {
        "Gaussian peaks": (peaks.start, compiled, peaks.data, compute_jax_peaks),
        "logistic": (logistic.start, *compile_matrix_logistic(logistic)),
    }
    rows = []
    for name, (start, compiled, data, loss) in cases.items():
        for size in (1, 32):
            options = {"data": data, "batch_size": size, "epochs": EPOCHS, "rng": 0, "gtol": 0}
            rule = sj.Momentum(RATE, MOMENTUM)
            run = functools.partial(sj.minimize, compiled, start, rule, **options)
            peers = time_peers([build_optax_variant(loss, start, data.values(), size)], run().x)
            count = EPOCHS * STEP_ROWS // size
            peers = {peer: seconds / count for peer, seconds in peers.items()}
            rows.append((f"{name}, batch {size}", time_per_call(run, 0.5) / count, peers, None))
    print_report(f"A momentum step, over {EPOCHS} epochs of {STEP_ROWS:,} rows", rows, 3)


def benchmark_first_result():
    # Each library loads its compiler before any is timed.
    warmup_model = workloads.build_rosenbrock(2)
    compile_native(warmup_model).jacobian(warmup_model.centre)
    jax.jit(build_jax_jacobian(warmup_model))(warmup_model.centre)
    rows = []
    for name, model in MODELS.items():
        peers = {
            "SymEngine": time_cold_call(lambda m=model: build_symengine_jacobian(m)(m.centre), 3),
            "JAX": build_peer_jacobians(name)[-1],
        }
        seconds = time_cold_call(lambda m=model: compile_native(m).jacobian(m.centre), 3)
        rows.append((name, seconds, peers, None))
    print_report("SymPy expression to first native Jacobian", rows, 1)


def benchmark_corners():
    """Time cases of low arithmetic intensity, where NumPy makes one or two BLAS or memory calls."""
    i, j, n, N = sp.symbols("i j n N", integer=True)
    x, X = sp.IndexedBase("x", shape=(n,)), sp.IndexedBase("X", shape=(N, n))
    a, b = sp.symbols("a b")
    random, rows = np.random.default_rng(0).random, []

    def add_case(name, expr, variables, method, point, **values):
        f = sj.Function(expr, variables)
        default, native = (
            functools.partial(getattr(f.compile(backend).bind(**values), method), point)
            for backend in ("numpy", "native")
        )
        peers = time_peers([("NumPy", default, np.asarray)], native())
        time.sleep(0.2)  # BLAS's threads spin for a while after a call
        rows.append((name, time_per_call(native, 0.2), peers, None))

    chained = sp.Sum(100 * (x[i + 1] - x[i] ** 2) ** 2 + (1 - x[i]) ** 2, (i, 0, n - 2))
    for size in (300, 1000, 3000):
        add_case(f"banded Hessian, {size:,}", chained, x, "hessian", random(size))
    score = sp.Sum(X[i, j] * x[j], (j, 0, n - 1))
    product, squares = sj.vector(score, (i, 0, N - 1)), sp.Sum(score**2, (i, 0, N - 1))
    for shape in ((5, 200_000), (1000, 1000), (20_000, 50)):
        size, point, matrix = "{:,}×{:,}".format(*shape), random(shape[1]), random(shape)
        add_case(f"Xx, {size}", product, x, "__call__", point, X=matrix)
        add_case(f"∇|Xx|², {size}", squares, x, "gradient", point, X=matrix)
    add_case("the same, X by column", squares, x, "gradient", point, X=np.asfortranarray(matrix))
    evens = sp.Sum(x[2 * i] ** 2, (i, 0, N - 1))
    add_case("∇Σ x[2i]², 30,000", evens, x, "gradient", random(30_000), N=15_000)
    ring = sp.Sum(x[i] * x[sp.Mod(i + 1, n)] ** 2, (i, 0, n - 1))
    add_case(f"a ring, {ROWS:,}", ring, x, "__call__", random(ROWS))
    add_case("∇ab, 10,000 points", a * b, [a, b], "gradient", random((10_000, 2)))
    print_report("Corners, against the default backend", rows, 1)


SECTIONS = {
    "first": benchmark_first_result,
    "points": benchmark_points,
    "batches": benchmark_batches,
    "sums": benchmark_sums,
    "steps": benchmark_steps,
    "corners": benchmark_corners,
}

if __name__ == "__main__":
    print(f"symjac's time on {THREADS} threads, and its speed relative to the fastest peer")
    for section in sys.argv[1:] or SECTIONS:
        SECTIONS[section]()
