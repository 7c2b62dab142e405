"""Symbolic sizes against optimised hand-written NumPy: python -m tests.benchmarks.indexed"""

import numpy as np
import sympy as sp

import symjac as sj
from tests.benchmarks.timing import (
    format_duration,
    measure_peak_memory,
    print_report,
    time_cold_call,
    time_per_call,
)

i, j, k, m, N, d, K = sp.symbols("i j k m N d K", integer=True)
X, y = sp.IndexedBase("X", shape=(N, d)), sp.IndexedBase("y", shape=(N,))
W = sp.IndexedBase("W", shape=(K, d))
rng = np.random.default_rng(0)


def build_logistic(row_count, feature_count):
    w = sp.IndexedBase("w", shape=(d,))
    margin = y[i] * sp.Sum(X[i, j] * w[j], (j, 0, d - 1))
    loss = sp.Sum(sp.log(1 + sp.exp(-margin)), (i, 0, N - 1))
    inputs, labels = rng.normal(size=(row_count, feature_count)), rng.choice([-1.0, 1.0], row_count)

    def evaluate_numpy(w):
        margin = labels * (inputs @ w)
        tail = np.exp(-np.abs(margin))
        loss = np.log1p(tail).sum() - np.minimum(margin, 0).sum()
        return loss, -(labels * np.where(margin > 0, tail, 1) / (1 + tail)) @ inputs

    return loss, w, {X: inputs, y: labels}, rng.normal(size=feature_count) / 5, evaluate_numpy


def build_softmax(row_count, feature_count, class_count):
    Y = sp.IndexedBase("Y", shape=(N, K))
    score = sp.Sum(W[k, j] * X[i, j], (j, 0, d - 1))
    label_score = sp.Sum(Y[i, k] * score, (k, 0, K - 1))
    loss = sp.Sum(sp.log(sp.Sum(sp.exp(score), (k, 0, K - 1))) - label_score, (i, 0, N - 1))
    inputs, labels = (
        rng.normal(size=(row_count, feature_count)),
        np.eye(class_count)[rng.integers(class_count, size=row_count)],
    )

    def evaluate_numpy(W):
        scores = inputs @ W.T
        scores -= scores.max(1, keepdims=True)
        probabilities = np.exp(scores)
        totals = probabilities.sum(1, keepdims=True)
        probabilities /= totals
        probabilities -= labels
        return np.log(totals).sum() - np.vdot(labels, scores), probabilities.T @ inputs

    return (
        loss,
        W,
        {X: inputs, Y: labels},
        rng.normal(size=(class_count, feature_count)) / 5,
        evaluate_numpy,
    )


def build_network(row_count, feature_count, unit_count, relu=False):
    b, v = sp.IndexedBase("b", shape=(K,)), sp.IndexedBase("v", shape=(K,))
    preactivation = sp.Sum(W[k, j] * X[i, j], (j, 0, d - 1)) + b[k]
    hidden = sp.Max(0, preactivation) if relu else sp.tanh(preactivation)
    loss = sp.Sum((sp.Sum(v[k] * hidden, (k, 0, K - 1)) - y[i]) ** 2, (i, 0, N - 1))
    inputs, targets = rng.normal(size=(row_count, feature_count)), rng.normal(size=row_count)

    def evaluate_numpy(point):
        weights, (b, v) = (
            point[: -2 * unit_count].reshape(unit_count, -1),
            point[-2 * unit_count :].reshape(2, -1),
        )
        hidden = inputs @ weights.T
        hidden += b
        hidden = np.maximum(hidden, 0, out=hidden) if relu else np.tanh(hidden, out=hidden)
        errors = hidden @ v - targets
        hidden_cotangent = np.outer(2 * errors, v)
        hidden_cotangent *= hidden > 0 if relu else 1 - hidden * hidden
        parts = (hidden_cotangent.T @ inputs).ravel(), hidden_cotangent.sum(0), 2 * errors @ hidden
        return errors @ errors, np.concatenate(parts)

    start = rng.normal(size=unit_count * (feature_count + 2)) / 5
    return loss, [W, b, v], {X: inputs, y: targets, K: unit_count}, start, evaluate_numpy


def build_gaussian(size):
    S, C = sp.MatrixSymbol("S", d, d), sp.MatrixSymbol("C", d, d)
    loss = sp.log(sp.Determinant(S)) + sp.Trace(S.I * C)
    scatter, start = (np.cov(rng.normal(size=(size, 4 * size))) for _ in range(2))

    def evaluate_numpy(S):
        inverse = np.linalg.inv(S)
        ratio = inverse @ scatter
        return np.linalg.slogdet(S)[1] + np.trace(ratio), (inverse - ratio @ inverse).T

    return loss, S, {C: scatter}, start, evaluate_numpy


def build_rosenbrock(size):
    x = sp.IndexedBase("x", shape=(N,))
    loss = sp.Sum(100 * (x[i + 1] - x[i] ** 2) ** 2 + (1 - x[i]) ** 2, (i, 0, N - 2))

    def evaluate_numpy(x):
        head = x[:-1]
        coupling, offset = x[1:] - head * head, 1 - head
        gradient = np.zeros_like(x)
        gradient[:-1] = -400 * head * coupling - 2 * offset
        gradient[1:] += 200 * coupling
        return 100 * (coupling @ coupling) + offset @ offset, gradient

    return loss, x, {}, rng.uniform(0.5, 1.5, size), evaluate_numpy


def build_prefix_sum(size):
    x, target = sp.IndexedBase("x", shape=(N,)), rng.normal(size=size)
    loss = sp.Sum((sp.Sum(x[j], (j, 0, i)) - y[i]) ** 2, (i, 0, N - 1))

    def evaluate_numpy(x):
        error = np.cumsum(x) - target
        return error @ error, 2 * np.cumsum(error[::-1])[::-1]

    return loss, x, {y: target}, rng.normal(size=size), evaluate_numpy


def build_linear_filter(size, tap_count):
    w, u = sp.IndexedBase("w", shape=(d,)), sp.IndexedBase("u", shape=(N + d - 1,))
    loss = sp.Sum((sp.Sum(w[k] * u[i + k], (k, 0, d - 1)) - y[i]) ** 2, (i, 0, N - 1))
    signal, target = rng.normal(size=size + tap_count - 1), rng.normal(size=size)

    def evaluate_numpy(w):
        error = np.correlate(signal, w) - target
        return error @ error, 2 * np.correlate(signal, error)

    return loss, w, {u: signal, y: target}, rng.normal(size=tap_count), evaluate_numpy


def build_stencil(side):
    u = sp.IndexedBase("u", shape=(N, d))
    squared_differences = (u[i + 1, j] - u[i, j]) ** 2 + (u[i, j + 1] - u[i, j]) ** 2
    area = sp.Sum(sp.sqrt(1 + squared_differences), (i, 0, N - 2), (j, 0, d - 2))

    def evaluate_numpy(u):
        row_difference, column_difference = u[1:, :-1] - u[:-1, :-1], u[:-1, 1:] - u[:-1, :-1]
        cells, gradient = (
            np.sqrt(1 + row_difference * row_difference + column_difference * column_difference),
            np.zeros(u.shape),
        )
        row_difference /= cells
        column_difference /= cells
        gradient[1:, :-1] = row_difference
        gradient[:-1, 1:] += column_difference
        gradient[:-1, :-1] -= row_difference + column_difference
        return cells.sum(), gradient

    return area, u, {}, rng.normal(size=(side, side)), evaluate_numpy


PATTERNS = {
    "running sum 50": lambda: build_prefix_sum(50),
    "running sum 1,000,000": lambda: build_prefix_sum(10**6),
    "filter 200×5": lambda: build_linear_filter(200, 5),
    "filter 100,000×30": lambda: build_linear_filter(100_000, 30),
    "stencil 16×16": lambda: build_stencil(16),
    "stencil 1,000×1,000": lambda: build_stencil(1000),
}
MODELS = {
    "logistic 500×20": lambda: build_logistic(500, 20),
    "logistic 100,000×20": lambda: build_logistic(100_000, 20),
    "softmax 500×20×3": lambda: build_softmax(500, 20, 3),
    "softmax 20,000×50×10": lambda: build_softmax(20_000, 50, 10),
    "tanh network 500×10×16": lambda: build_network(500, 10, 16),
    "tanh network 20,000×50×64": lambda: build_network(20_000, 50, 64),
    "ReLU network 20,000×50×64": lambda: build_network(20_000, 50, 64, relu=True),
    "Gaussian 10×10": lambda: build_gaussian(10),
    "Gaussian 300×300": lambda: build_gaussian(300),
    "Rosenbrock 1,000,000": lambda: build_rosenbrock(10**6),
}


def compare_with_numpy(title, models, *target):
    rows, derivation_times = [], []
    for name, build in models.items():
        loss, variables, values, start, evaluate_numpy = build()
        compiled = sj.Function(loss, variables).bind(values)
        for actual, expected in zip(
            compiled.value_and_gradient(start), evaluate_numpy(start), strict=True
        ):
            np.testing.assert_allclose(actual, expected, 1e-7, 1e-7)
        time = time_per_call(lambda c=compiled, x=start: c.value_and_gradient(x))
        rows.append((name, time, time_per_call(lambda f=evaluate_numpy, x=start: f(x))))
        derivation_times.append(
            time_cold_call(lambda e=loss, v=variables: sj.Function(e, v).gradient().expr)
        )
    print_report(title, rows, *target)
    print("  slowest gradient().expr (under 50 ms):", format_duration(max(derivation_times)))


def main():
    compare_with_numpy("Value and gradient, against NumPy by hand (none under 0.6×)", MODELS, 1)
    compare_with_numpy("The same for patterns of indices", PATTERNS)

    print("\nRosenbrock's sparse Hessian (within 10 gradients, in linear memory)")
    loss, x, *_ = build_rosenbrock(1)
    compiled = sj.Function(loss, x).compile()
    for size in (10**5, 10**6):
        point = rng.uniform(0.5, 1.5, size)
        first_time = time_cold_call(lambda p=point: compiled.sparse_hessian(p), 1)
        cached_time = time_per_call(lambda p=point: compiled.sparse_hessian(p))
        gradient_ratio = cached_time / time_per_call(lambda p=point: compiled.gradient(p))
        memory = measure_peak_memory(
            lambda p=point: sj.Function(loss, x).compile().sparse_hessian(p)
        )
        print(
            f"  n = {size:>9,}: {format_duration(cached_time)}, {gradient_ratio:.1f} gradients; "
            f"first call {format_duration(first_time)} and {memory / size:.0f} bytes a variable"
        )


if __name__ == "__main__":
    main()
