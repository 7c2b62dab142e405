"""Fit two peaks on a linear baseline to a DataFrame, and estimate a peak's area and its error."""

import numpy as np
import pandas as pd
import sympy as sp

import symjac as sj

energy, counts = sp.symbols("energy counts")
a1, mu1, s1, a2, mu2, s2, base, slope = unknowns = sp.symbols("a1 mu1 s1 a2 mu2 s2 base slope")
gaussian = a1 * sp.exp(-((energy - mu1) ** 2) / (2 * s1**2))
lorentzian = a2 / (1 + ((energy - mu2) / s2) ** 2)
model = gaussian + lorentzian + base + slope * energy

table = pd.DataFrame({"energy": np.linspace(0, 10, 400), "detector": "A"})
expected = sj.Function(model, unknowns)([300, 3, 0.4, 150, 6, 0.7, 40, -2], energy=table["energy"])
table["counts"] = np.random.default_rng(0).poisson(expected)

residual = sj.Function(model - counts, unknowns)
start = [200, 2.8, 0.5, 100, 6.5, 1, 30, 0]
fit = sj.least_squares(residual, start, data=table, sigma=np.sqrt(table["counts"]))
print(fit)
print("area of the first peak:", fit.propagate(a1 * s1 * sp.sqrt(2 * sp.pi)))
