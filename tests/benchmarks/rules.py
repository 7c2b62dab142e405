"""Each rule on a small and a large problem, against a plain NumPy loop or SciPy.

Run as `python -m tests.benchmarks.rules [backend]`. Functions are compiled beforehand, and the
peers get hand-written derivatives. SciPy's tolerances are those that reach symjac's accuracy.
"""

import sys
import time
from functools import partial

import numpy as np
import sympy as sp
from scipy import optimize, special

import symjac as sj
from tests.benchmarks.workloads import build_rosenbrock

TIGHT_TOLERANCES = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15}
STEPS = 200


def time_best_run(run, seconds=0.5):
    run()
    times = []
    while len(times) < 2 or sum(times) < seconds:
        start_time = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - start_time)
    return min(times), result


def compare_solvers(label, run_symjac, run_peer):
    (symjac_time, x), (peer_time, expected) = (
        time_best_run(lambda: run_symjac().x),
        time_best_run(run_peer),
    )
    error = np.abs(x - expected).max() / np.abs(expected).max()
    print(
        f"{label:44}{peer_time * 1e3:10.2f}{symjac_time * 1e3:10.2f}"
        f"{peer_time / symjac_time:7.2f}×{error:10.0e}"
    )


def build_logistic(row_count, feature_count):
    i, j, N = sp.symbols("i j N", integer=True)
    w = sp.IndexedBase("w", shape=(feature_count,))
    X, y = sp.IndexedBase("X", shape=(N, feature_count)), sp.IndexedBase("y", shape=(N,))
    score = sp.Sum(X[i, j] * w[j], (j, 0, feature_count - 1))
    loss = sp.Sum(sp.log(1 + sp.exp(-y[i] * score)), (i, 0, N - 1)) / N
    rng = np.random.default_rng(0)
    A = rng.normal(size=(row_count, feature_count))
    signs = np.sign(A @ rng.normal(size=feature_count) + 5 * rng.normal(size=row_count))

    def gradient(x):
        return (-signs * special.expit(-signs * (A @ x))) @ A / row_count

    def value_and_gradient(x):
        margin = -signs * (A @ x)
        return np.logaddexp(0, margin).mean(), (-signs * special.expit(margin)) @ A / row_count

    def hessian(x):
        p = special.expit(A @ x)
        return (A.T * (p * (1 - p))) @ A / row_count

    return sj.Function(loss, w), {X: A, y: signs}, gradient, value_and_gradient, hessian


def run_descent(gradient, x):
    for _ in range(STEPS):
        x = x - 0.01 * gradient(x)
    return x


def run_momentum(gradient, x):
    velocity = 0.0
    for _ in range(STEPS):
        velocity = 0.9 * velocity - 0.01 * gradient(x)
        x = x + velocity
    return x


def run_nesterov(gradient, x):
    v = 0.0
    for _ in range(STEPS):
        g = gradient(x)
        v = 0.9 * v + g
        x = x - 0.01 * (g + 0.9 * v)
    return x


def run_adagrad(gradient, x):
    squares = 0.0
    for _ in range(STEPS):
        g = gradient(x)
        squares = squares + g * g
        x = x - 0.01 * g / (np.sqrt(squares) + 1e-10)
    return x


def run_rmsprop(gradient, x):
    mean = 0.0
    for _ in range(STEPS):
        g = gradient(x)
        mean = 0.9 * mean + 0.1 * g * g
        x = x - 0.001 * g / (np.sqrt(mean) + 1e-8)
    return x


def run_adaptive_descent(value_and_gradient, x):
    rate, (value, g) = 0.01, value_and_gradient(x)
    for _ in range(STEPS):
        trial = x - rate * g
        trial_value, trial_gradient = value_and_gradient(trial)
        if trial_value < value:
            x, value, g, rate = trial, trial_value, trial_gradient, 1.2 * rate
        else:
            rate *= 0.5
    return x


def run_adam(gradient, x):
    m = v = 0.0
    for k in range(1, STEPS + 1):
        g = gradient(x)
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        x = x - 0.01 * (m / (1 - 0.9**k)) / (np.sqrt(v / (1 - 0.999**k)) + 1e-8)
    return x


def benchmark_logistic(backend, row_count, feature_count):
    f, data, gradient, value_and_gradient, hessian = build_logistic(row_count, feature_count)
    start, size = np.zeros(feature_count), f"{row_count:,} × {feature_count}"
    run_symjac = partial(sj.minimize, f.compile(backend), start, data=data)
    for rule, loop in (
        (sj.GradientDescent(0.01), partial(run_descent, gradient)),
        (sj.Momentum(0.01, 0.9), partial(run_momentum, gradient)),
        (sj.Nesterov(0.01, 0.9), partial(run_nesterov, gradient)),
        (sj.AdaGrad(0.01), partial(run_adagrad, gradient)),
        (sj.RMSProp(0.001), partial(run_rmsprop, gradient)),
        (sj.Adam(0.01), partial(run_adam, gradient)),
        (sj.AdaptiveDescent(0.01), partial(run_adaptive_descent, value_and_gradient)),
    ):
        run = partial(run_symjac, rule, maxiter=STEPS, gtol=0)
        compare_solvers(f"{type(rule).__name__}, {size}", run, partial(loop, start))

    def run_scipy(method, **options):
        hessian_function = hessian if method == "trust-exact" else None
        options["gtol"] = 1e-8
        return optimize.minimize(
            value_and_gradient, start, (), method, True, hessian_function, options=options
        ).x

    for name, rule, run_peer in [
        ("LBFGS / L-BFGS-B", sj.LBFGS(), partial(run_scipy, "L-BFGS-B", ftol=0)),
        ("Newton / trust-exact", sj.Newton(), partial(run_scipy, "trust-exact")),
        ("default / BFGS", None, partial(run_scipy, "BFGS")),
    ]:
        compare_solvers(f"{name}, {size}", partial(run_symjac, rule, gtol=1e-8), run_peer)


def benchmark_rosenbrock(backend, size):
    """Time a function so cheap to evaluate that optimiser overhead dominates."""
    (expr,), variables, _ = build_rosenbrock(size)
    lambdified = sp.lambdify([variables], [expr, *sj.gradient(expr, variables)], cse=True)
    f, start = sj.Function(expr, variables).compile(backend), np.full(size, 0.5)

    def value_and_gradient(x):
        value, *gradient = lambdified(x)
        return value, np.array(gradient)

    def run_scipy(bounds):
        options = {"gtol": 1e-8, "ftol": 0}
        return optimize.minimize(
            value_and_gradient, start, (), "L-BFGS-B", True, bounds=bounds, options=options
        ).x

    for name, bounds in (("Rosenbrock", None), ("bounded", optimize.Bounds(0.1, 0.8))):
        run_symjac = partial(sj.minimize, f, start, bounds=bounds)
        compare_solvers(
            f"default / L-BFGS-B, {name} {size}", run_symjac, partial(run_scipy, bounds)
        )


def benchmark_fits(backend, row_count):
    a, k, c, t, y = sp.symbols("a k c t y")
    rng, start = np.random.default_rng(0), np.array([1.0, 1.0, 0.0])
    times = rng.uniform(0, 4, row_count)
    values = 3 * np.exp(-1.3 * times) + 0.5 + 0.1 * rng.normal(size=row_count)
    f = sj.Function(a * sp.exp(-k * t) + c - y, [a, k, c]).compile(backend)
    run_symjac = partial(sj.least_squares, f, start, data={t: times, y: values})

    def compute_residuals(x, indices=slice(None)):
        return x[0] * np.exp(-x[1] * times[indices]) + x[2] - values[indices]

    def jacobian(x, indices=slice(None)):
        decay = np.exp(-x[1] * times[indices])
        return np.column_stack([decay, -x[0] * times[indices] * decay, np.ones(len(decay))])

    def run_scipy(**options):
        return optimize.least_squares(
            compute_residuals, start, jacobian, **TIGHT_TOLERANCES, **options
        ).x

    def run_minibatches(x=start):
        for indices in np.random.default_rng(0).permutation(row_count).reshape(-1, 25):
            x = x - 1e-3 * compute_residuals(x, indices) @ jacobian(x, indices)
        return x

    compare_solvers(
        f"least_squares / lm, {row_count:,}", run_symjac, partial(run_scipy, method="lm")
    )
    robust = {"loss": "huber", "f_scale": 0.1}
    compare_solvers(
        f"huber / trf, {row_count:,}", partial(run_symjac, **robust), partial(run_scipy, **robust)
    )
    epoch = partial(run_symjac, sj.GradientDescent(1e-3), batch_size=25, epochs=1, rng=0)
    compare_solvers(f"least_squares in batches of 25, {row_count:,}", epoch, run_minibatches)


def main(backend="numpy"):
    print(f"{'ms':44}{'peer':>10}{'symjac':>10}{'speed':>8}{'differ':>10}")
    for row_count, feature_count in ((100, 5), (100_000, 20)):
        benchmark_logistic(backend, row_count, feature_count)
    for size in (2, 10, 50):
        benchmark_rosenbrock(backend, size)
    for row_count in (100, 10_000, 1_000_000):
        benchmark_fits(backend, row_count)


if __name__ == "__main__":
    main(*sys.argv[1:])
