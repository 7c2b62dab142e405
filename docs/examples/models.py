"""Four models at symbolic sizes: each derives, prints and trains."""

import numpy as np
import sympy as sp
from sympy import IndexedBase, Sum, exp, log

import symjac as sj

i, j, k, N, d, K = sp.symbols("i j k N d K", integer=True)
rows, features, units = (i, 0, N - 1), (j, 0, d - 1), (k, 0, K - 1)
X, y = IndexedBase("X", shape=(N, d)), IndexedBase("y", shape=(N,))
W, w = IndexedBase("W", shape=(K, d)), IndexedBase("w", shape=(d,))
b, v = IndexedBase("b", shape=(K,)), IndexedBase("v", shape=(K,))

rng = np.random.default_rng(0)
inputs = rng.normal(size=(300, 3))
noisy = inputs + rng.normal(size=inputs.shape)


def train_model(name, f, start, **options):
    print(name, f.gradient().latex(), sep="\n")
    result = sj.minimize(f, start, **options)
    print(f"{result.status} after {result.nit} steps, at {result.fun:.6g}\n")
    return result


margin = y[i] * Sum(X[i, j] * w[j], features)
loss = Sum(log(1 + exp(-margin)), rows) + Sum(w[j] ** 2, features) / 2
signs = np.sign(noisy[:, 0])
logistic = train_model("logistic", sj.Function(loss, w), np.zeros(3), data={X: inputs, y: signs})

score = Sum(W[k, j] * X[i, j], features)
loss = Sum(log(Sum(exp(score), units)) - score.subs(k, y[i]), rows)
loss += Sum(W[k, j] ** 2, features, units) / 2
classes = noisy.argmax(1)
softmax = train_model(
    "softmax", sj.Function(loss, W), np.zeros((3, 3)), data={X: inputs, y: classes}
)

loss = Sum((Sum(v[k] * sp.tanh(score + b[k]), units) - y[i]) ** 2, rows) / N
start = {W: rng.normal(size=(8, 3)) / 2, b: np.zeros(8), v: rng.normal(size=8) / 2}
targets = np.sin(inputs[:, 0]) * inputs[:, 1]
options = {"rule": sj.Adam(lr=0.02), "batch_size": 30, "epochs": 200, "rng": 0}
network = train_model(
    "network", sj.Function(loss, [W, b, v]), start, data={X: inputs, y: targets}, **options
)

S, R = sp.MatrixSymbol("S", d, d), sp.MatrixSymbol("R", N, d)
covariance = (S + S.T) / 2  # over matrices that are not symmetric, the loss has no minimum
loss = N * log(sp.Determinant(covariance)) + sp.Trace(R * covariance.I * R.T)
gaussian = train_model("Gaussian", sj.Function(loss, S), np.eye(3), data={R: noisy})
