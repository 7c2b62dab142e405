"""Swing up a pole on a cart with the least effort, by trapezoidal collocation."""

import numpy as np
import sympy as sp

import symjac as sj

CART_MASS, POLE_MASS, LENGTH, GRAVITY = 1.0, 0.3, 0.5, 9.81
DURATION, MAX_FORCE, MAX_POSITION = 2.0, 20.0, 2.0
# Position, angle from the bottom, and their rates.
FINAL_STATE = [1.0, np.pi, 0.0, 0.0]


def compute_rates(state, force, sin=sp.sin, cos=sp.cos):
    _, angle, velocity, spin = state
    s, c = sin(angle), cos(angle)
    mass = CART_MASS + POLE_MASS * s**2
    push = force + POLE_MASS * LENGTH * spin**2 * s
    acceleration = (push + POLE_MASS * GRAVITY * s * c) / mass
    spin_rate = -(push * c + (CART_MASS + POLE_MASS) * GRAVITY * s) / (LENGTH * mass)
    return [velocity, spin, acceleration, spin_rate]


def solve_swing_up(node_count, backend="numpy"):
    n, k = sp.symbols("n k", integer=True)
    X, u = sp.IndexedBase("X", shape=(n, 4)), sp.IndexedBase("u", shape=(n,))
    h, intervals = DURATION / (n - 1), (k, 0, n - 2)

    left, right = (compute_rates([X[i, j] for j in range(4)], u[i]) for i in (k, k + 1))
    defects = [
        sj.vector(X[k + 1, j] - X[k, j] - h / 2 * (left[j] + right[j]), intervals) for j in range(4)
    ]
    effort = sj.Function(sp.Sum(h / 2 * (u[k] ** 2 + u[k + 1] ** 2), intervals), [X, u])

    state_limits = np.array([MAX_POSITION, np.inf, np.inf, np.inf])
    return sj.minimize(
        effort.compile(backend),
        {X: np.linspace(0, FINAL_STATE, node_count), u: np.zeros(node_count)},
        bounds={X: (-state_limits, state_limits), u: (-MAX_FORCE, MAX_FORCE)},
        constraints=[
            sj.Constraint(defects, lower=0, upper=0),
            [sp.Eq(X[0, j], 0) for j in range(4)],
            [sp.Eq(X[n - 1, j], FINAL_STATE[j]) for j in range(4)],
        ],
    )


if __name__ == "__main__":
    result = solve_swing_up(200)
    assert result.success
    print(result)
