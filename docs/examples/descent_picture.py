"""Draw descent.png: gradient descent zig-zags down a valley, and momentum does not.

The function and the first run are Example 7.1 of *Mathematics for Machine Learning*, by
Deisenroth, Faisal and Ong. The figure is written to the current directory.
"""

import matplotlib.pyplot as plt
import sympy as sp

import symjac as sj

x1, x2 = sp.symbols("x1 x2")
f = sj.Function(x1**2 + x1 * x2 + 10 * x2**2 - 5 * x1 - 3 * x2, [x1, x2])
rules = {
    "gradient descent": sj.GradientDescent(lr=0.085),
    "momentum": sj.Momentum(lr=0.05, momentum=0.5),
}
runs = {
    name: sj.minimize(f, [-3, -1], rule, gtol=1e-3, history=True) for name, rule in rules.items()
}

figure, axes = plt.subplots(1, 2, figsize=(8, 2.8), sharey=True, layout="constrained")
for ax, color, (name, run) in zip(axes, ["tab:blue", "tab:orange"], runs.items(), strict=True):
    ax.set_prop_cycle(color=[color])
    sj.plot_paths(f, {f"{name}, {run.nit} steps": run}, ax=ax, xlim=(-4, 4), ylim=(-1.6, 1.9))
    ax.label_outer()
figure.savefig("descent.png", dpi=100)
