"""The models that the benchmarks time, and their conversion to CasADi."""

import functools
import operator
from itertools import combinations
from typing import NamedTuple

import numpy as np
import sympy as sp


class Workload(NamedTuple):
    exprs: list
    variables: list
    centre: np.ndarray

    def sample_points(self, count, seed=0):
        noise = np.random.default_rng(seed).uniform(-0.1, 0.1, (count, len(self.variables)))
        return self.centre + noise


def build_camera():
    """Return a 2×12 bundle-adjustment model: Rodrigues rotation, projection, radial distortion."""
    variables = sp.symbols("r1:4 t1:4 f k1 k2 X1:4", real=True)
    r, t, (f, k1, k2), point = (sp.Matrix(variables[k : k + 3]) for k in range(0, 12, 3))
    angle = sp.sqrt(r.dot(r))
    axis = r / angle
    rotated = point * sp.cos(angle) + axis.cross(point) * sp.sin(angle)
    camera_point = rotated + axis * axis.dot(point) * (1 - sp.cos(angle)) + t
    u, v = -camera_point[0] / camera_point[2], -camera_point[1] / camera_point[2]
    radius = u**2 + v**2
    scale = f * (1 + k1 * radius + k2 * radius**2)
    centre = [0.3, -0.2, 0.4, 0.1, 0.2, -5, 500, 0.1, 0.01, 0.5, -0.4, 1]
    return Workload([scale * u, scale * v], list(variables), np.array(centre))


def build_arm(joint_count=7):
    """Return the pose of a serial arm from its Denavit-Hartenberg parameters. 12×7."""
    q = sp.symbols(f"q1:{joint_count + 1}", real=True)
    pose = sp.eye(4)
    for k, angle in enumerate(q):
        c, s, twist = sp.cos(angle), sp.sin(angle), (-1) ** k
        a, d = 0.08 * (k % 3), 0.3 + 0.02 * k if k % 2 == 0 else 0
        pose *= sp.Matrix(
            [[c, 0, s * twist, a * c], [s, 0, -c * twist, a * s], [0, twist, 0, d], [0, 0, 0, 1]]
        )
    return Workload(list(pose[:3, :]), list(q), np.linspace(0.2, 1.4, joint_count))


def build_lennard_jones(atom_count=13):
    """Return the energy of a cluster. 1×39."""
    x = sp.symbols(f"x:{3 * atom_count}", real=True)
    terms = []
    for i, j in combinations(range(atom_count), 2):
        squared = sum((x[3 * i + k] - x[3 * j + k]) ** 2 for k in range(3))
        terms.append(4 * (squared**-6 - squared**-3))
    side = int(np.ceil(atom_count ** (1 / 3)))
    lattice = 1.2 * np.array(list(np.ndindex(side, side, side))[:atom_count])
    return Workload([sp.Add(*terms)], list(x), lattice.ravel())


def build_rosenbrock(n=300):
    """Return the chained Rosenbrock function, unrolled. 1×300."""
    x = sp.symbols(f"x:{n}", real=True)
    terms = [100 * (x[i + 1] - x[i] ** 2) ** 2 + (1 - x[i]) ** 2 for i in range(n - 1)]
    return Workload([sp.Add(*terms)], list(x), np.full(n, 0.8))


def build_quadrotor():
    """Return the dynamics of a quadrotor with quaternion attitude and quadratic drag. 13×17."""
    variables = sp.symbols("p1:4 v1:4 q0:4 w1:4 u1:5", real=True)
    v, (q0, *axis), w = sp.Matrix(variables[3:6]), variables[6:10], sp.Matrix(variables[10:13])
    axis, thrusts = sp.Matrix(axis), [2.1 * u**2 for u in variables[13:]]
    lift = sp.Matrix([0, 0, sum(thrusts)])
    lift += 2 * axis.cross(axis.cross(lift) + q0 * lift)
    acceleration = (lift - 0.1 * sp.sqrt(v.dot(v)) * v) / 1.3 - sp.Matrix([0, 0, 9.81])
    inertia = sp.diag(0.011, 0.012, 0.021)
    a, b, c, d = thrusts
    torque = sp.Matrix([0.2 * (b - d), 0.2 * (c - a), 0.02 * (a - b + c - d)])
    angular_acceleration = inertia.inv() * (torque - w.cross(inertia * w))
    exprs = [
        *v,
        *acceleration,
        -axis.dot(w) / 2,
        *((q0 * w + axis.cross(w)) / 2),
        *angular_acceleration,
    ]
    return Workload(exprs, list(variables), np.linspace(0.3, 1.1, 17))


def build_reactions(species_count=12):
    """Return a ring of reversible reactions with Arrhenius rates and a heat balance. 13×13."""
    *c, temperature = variables = sp.symbols(f"c:{species_count} T", real=True)
    rates = [
        (1.5 + k) * sp.exp(-(2.0 + 0.3 * k) / temperature) * c[k] * c[(k + 3) % species_count]
        - 0.4 * temperature**0.7 * c[(k + 1) % species_count] / (1 + 0.5 * c[k])
        for k in range(species_count)
    ]
    exprs = [rates[k - 1] - rates[k] - rates[k - 3] for k in range(species_count)]
    heat = sum((0.2 + 0.1 * k) * rate for k, rate in enumerate(rates)) / sum(c)
    return Workload([*exprs, heat], list(variables), np.linspace(0.5, 2.0, species_count + 1))


WORKLOADS = {
    "camera": build_camera,
    "arm": build_arm,
    "Lennard-Jones": build_lennard_jones,
    "Rosenbrock": build_rosenbrock,
    "quadrotor": build_quadrotor,
    "reactions": build_reactions,
}


class DataWorkload(NamedTuple):
    """The loss of one example, and its data by symbol."""

    loss: sp.Expr
    variables: list
    start: np.ndarray
    data: dict


def build_gaussian_peaks(row_count, peak_count=3):
    x, y = sp.symbols("x y", real=True)
    variables = sp.symbols(f"p:{3 * peak_count}", real=True)
    triples = zip(variables[::3], variables[1::3], variables[2::3], strict=True)
    model = sum(a * sp.exp(-((x - mu) ** 2) / (2 * sigma**2)) for a, mu, sigma in triples)
    rng = np.random.default_rng(0)
    data = {x: rng.uniform(0, 2 * peak_count, row_count), y: rng.uniform(0, 1, row_count)}
    start = np.ravel([[1.0, 2 * k + 1.0, 0.7] for k in range(peak_count)])
    return DataWorkload((model - y) ** 2, list(variables), start, data)


def build_logistic(row_count, feature_count=20):
    x, w = sp.symbols(f"x:{feature_count}", real=True), sp.symbols(f"w:{feature_count}", real=True)
    y = sp.Symbol("y", real=True)
    loss = sp.log(1 + sp.exp(-y * sum(a * b for a, b in zip(w, x, strict=True))))
    rng = np.random.default_rng(0)
    data = {symbol: rng.normal(size=row_count) for symbol in x} | {
        y: rng.choice([-1.0, 1.0], row_count)
    }
    return DataWorkload(loss, list(w), rng.normal(size=feature_count) / 5, data)


def to_casadi(exprs, variables):
    """Return the SX vectors of variables and outputs, converting shared subexpressions once."""
    import casadi

    x = casadi.SX.sym("x", len(variables))
    symbols = dict(zip(variables, casadi.vertsplit(x), strict=True))
    cache = {}

    def convert_expr(expr):
        if id(expr) not in cache:
            args = [convert_expr(arg) for arg in expr.args]
            if not args:
                cache[id(expr)] = symbols[expr] if expr.is_Symbol else float(expr)
            elif expr.is_Add or expr.is_Mul:
                cache[id(expr)] = functools.reduce(
                    operator.add if expr.is_Add else operator.mul, args
                )
            elif expr.is_Pow:
                cache[id(expr)] = args[0] ** args[1]
            else:
                cache[id(expr)] = getattr(casadi, type(expr).__name__)(*args)
        return cache[id(expr)]

    return x, casadi.vertcat(*map(convert_expr, exprs))
