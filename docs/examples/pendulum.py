"""Linearise a three-link pendulum on a cart, from `sympy.physics.mechanics`, about upright."""

import numpy as np
import sympy as sp
from sympy.physics import mechanics as me

import symjac as sj

LINKS = 3
q, u = me.dynamicsymbols(f"q:{LINKS + 1}"), me.dynamicsymbols(f"u:{LINKS + 1}")
force, t = me.dynamicsymbols("force"), me.dynamicsymbols._t
mass, length, g = sp.symbols("m l g")

ground, origin = me.ReferenceFrame("N"), me.Point("O")
origin.set_vel(ground, 0)
points = [origin.locatenew("P0", q[0] * ground.x)]
points[0].set_vel(ground, u[0] * ground.x)
for k in range(1, LINKS + 1):
    link = ground.orientnew(f"B{k}", "Axis", [q[k], ground.z])
    link.set_ang_vel(ground, u[k] * ground.z)
    points.append(points[-1].locatenew(f"P{k}", length * link.y))
    points[-1].v2pt_theory(points[-2], ground, link)

kane = me.KanesMethod(ground, q, u, kd_eqs=[a.diff(t) - b for a, b in zip(q, u, strict=True)])
loads = [(point, -mass * g * ground.y) for point in points] + [(points[0], force * ground.x)]
kane.kanes_equations([me.Particle(point.name, point, mass) for point in points], loads)

# M(x) x' = F(x, force). At rest F is zero, so A = M⁻¹ ∂F/∂x and B = M⁻¹ ∂F/∂force.
state, equilibrium = [*q, *u], np.zeros(2 * len(q))
constants = {mass: 0.5, length: 0.3}
M = sj.Function(kane.mass_matrix_full, state).bind(constants)(equilibrium)
forcing = sj.Function(kane.forcing_full, [*state, force]).bind(constants, g=9.81)
A, B = np.hsplit(np.linalg.solve(M, forcing.jacobian([*equilibrium, 0.0])), [len(state)])

print("unstable poles:", np.sort(np.linalg.eigvals(A).real)[-LINKS:].round(3))
print("B:", B.ravel().round(3))
