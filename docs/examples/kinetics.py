"""Integrate Robertson's stiff reactions with `solve_ivp` and an exact Jacobian."""

import sympy as sp
from scipy.integrate import solve_ivp

import symjac as sj

a, b, c = sp.symbols("a b c")
k1, k2, k3 = sp.symbols("k1:4")
decay, pairing, recovery = k1 * a, k2 * b**2, k3 * b * c

rates = sj.Function([recovery - decay, decay - pairing - recovery, pairing], [a, b, c])
fun, jac = rates.bind(k1=0.04, k2=3e7, k3=1e4).ode()
solution = solve_ivp(fun, (0, 40), [1, 0, 0], method="Radau", jac=jac, rtol=1e-8, atol=1e-12)
print("concentrations at t = 40:", solution.y[:, -1])
