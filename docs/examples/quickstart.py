"""Derive, print LaTeX, compile and optimise."""

import numpy as np
import sympy as sp

import symjac as sj

x, y, a = sp.symbols("x y a")

f = sj.Function([a * x**2 * y, sp.sin(x) + y], [x, y])
print(f.jacobian().expr)
print(f.jacobian().latex())

compiled = f.compile().bind(a=3.0)
print(compiled.jacobian([1.0, 2.0]))
print(compiled.jacobian(np.ones((1000, 2))).shape)

# The loss of one example; the optimiser sums it over the rows of the data.
rng = np.random.default_rng(0)
xs = rng.normal(size=1000)
ys = 2.5 * xs + 0.1 * rng.normal(size=1000)
loss = sj.Function((a * x - y) ** 2, [a])
rule = sj.Momentum(lr=1e-3, momentum=0.9)
print(sj.minimize(loss, [0.0], rule, data={x: xs, y: ys}, batch_size=32, epochs=20, rng=0))
