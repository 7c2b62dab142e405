"""The cost of a mini-batch step, against a hand-written NumPy loop.

Run as `python -m tests.benchmarks.steps [backend]`. Both sides shuffle, gather and take the same
steps; symjac also evaluates the full loss after each epoch.
"""

import sys
import time

import numpy as np
import sympy as sp

import symjac as sj

ROWS, EPOCHS, RATE, MOMENTUM = 4096, 10, 1e-4, 0.9


def build_logistic(rng, feature_count=20):
    i, j, N = sp.symbols("i j N", integer=True)
    w = sp.IndexedBase("w", shape=(feature_count,))
    X, y = sp.IndexedBase("X", shape=(N, feature_count)), sp.IndexedBase("y", shape=(N,))
    score = sp.Sum(X[i, j] * w[j], (j, 0, feature_count - 1))
    loss = sp.Sum(sp.log(1 + sp.exp(-y[i] * score)), (i, 0, N - 1))
    A, signs = rng.normal(size=(ROWS, feature_count)), rng.choice([-1.0, 1.0], ROWS)

    def gradient(point, rows):
        batch, sign = A[rows], signs[rows]
        return (-sign / (1 + np.exp(sign * (batch @ point)))) @ batch

    return sj.Function(loss, w), {X: A, y: signs}, np.zeros(feature_count), gradient


def build_decay(rng):
    a, k, c, t, y = sp.symbols("a k c t y")
    times = rng.uniform(0, 4, ROWS)
    values = 3 * np.exp(-1.3 * times) + 0.5 + 0.1 * rng.normal(size=ROWS)

    def gradient(point, rows):
        amplitude, rate, baseline = point.tolist()
        batch = times[rows]
        exponential = np.exp(-rate * batch)
        error = amplitude * exponential + baseline - values[rows]
        return 2 * np.array(
            [error @ exponential, -amplitude * ((error * exponential) @ batch), error.sum()]
        )

    f = sj.Function((a * sp.exp(-k * t) + c - y) ** 2, [a, k, c])
    return f, {t: times, y: values}, np.ones(3), gradient


def run_numpy(gradient, point, size):
    rng, velocity = np.random.default_rng(0), np.zeros_like(point)
    for _ in range(EPOCHS):
        order = rng.permutation(ROWS)
        for start in range(0, ROWS, size):
            velocity = MOMENTUM * velocity - RATE * gradient(point, order[start : start + size])
            point = point + velocity
    return point


def run_symjac(compiled, data, point, size):
    rule = sj.Momentum(RATE, MOMENTUM)
    return sj.minimize(compiled, point, rule, data=data, batch_size=size, epochs=EPOCHS, rng=0).x


def time_call(run, *arguments):
    start_time = time.perf_counter()
    result = run(*arguments)
    return time.perf_counter() - start_time, result


def main(backend="numpy"):
    print(f"{'µs a step':24}{'by hand':>9}{'symjac':>9}{'speed':>8}")
    ratios = []
    for name, build_workload in (("logistic", build_logistic), ("decay", build_decay)):
        f, data, start, gradient = build_workload(np.random.default_rng(0))
        compiled = f.compile(backend)
        for size in (1, 32):
            numpy_time = symjac_time = np.inf
            for _ in range(3 if size == 1 else 20):
                seconds, expected = time_call(run_numpy, gradient, start, size)
                numpy_time = min(numpy_time, seconds)
                seconds, actual = time_call(run_symjac, compiled, data, start, size)
                symjac_time = min(symjac_time, seconds)
            np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-9)
            ratios.append(numpy_time / symjac_time)
            unit = 1e6 * size / (EPOCHS * ROWS)
            label = f"{name}, batch {size}"
            print(f"{label:24}{numpy_time * unit:9.2f}{symjac_time * unit:9.2f}{ratios[-1]:7.2f}×")
    print(f"geometric mean {np.exp(np.mean(np.log(ratios))):.2f}× (target 0.7×)")


if __name__ == "__main__":
    main(*sys.argv[1:])
