"""Calibrate a camera, and find its pose in each view, from the corners of a chessboard."""

import numpy as np
import sympy as sp

import symjac as sj

VIEWS = 8
focal, cx, cy, k1, k2 = sp.symbols("f c_x c_y k_1 k_2")
pose = sp.IndexedBase("pose", shape=(VIEWS, 6))
view = sp.Symbol("view", integer=True)
X, Y, u, v = sp.symbols("X Y u v")

# One corner in one view. The data column `view` selects the pose.
r, translation = (sp.Matrix([pose[view, k + start] for k in range(3)]) for start in (0, 3))
angle, corner = sp.sqrt(r.dot(r)), sp.Matrix([X, Y, 0])
cross_product = r.cross(corner)
camera_point = (
    corner
    + sp.sinc(angle) * cross_product
    + sp.sinc(angle / 2) ** 2 / 2 * r.cross(cross_product)
    + translation
)
a, b = camera_point[0] / camera_point[2], camera_point[1] / camera_point[2]
scale = focal * (1 + k1 * (a**2 + b**2) + k2 * (a**2 + b**2) ** 2)
residuals = sj.Function([scale * a + cx - u, scale * b + cy - v], [focal, cx, cy, k1, k2, pose])

rng = np.random.default_rng(0)
poses = rng.uniform(-0.4, 0.4, (VIEWS, 6)) * [1, 1, 1, 0.2, 0.2, 0.2] + [0, 0, 0, 0, 0, 0.5]
true_values = {focal: 800, cx: 320, cy: 240, k1: -0.2, k2: 0.05, pose: poses}
grid = np.meshgrid(range(VIEWS), np.linspace(-0.12, 0.12, 9), np.linspace(-0.08, 0.08, 6))
data = {symbol: values.ravel() for symbol, values in zip((view, X, Y), grid, strict=True)}
pixels = residuals.bind(data, u=0, v=0)(true_values) + rng.normal(0, 0.2, (len(data[X]), 2))

frontal_poses = np.tile([0, 0, 0, 0, 0, 0.6], (VIEWS, 1))
start = {focal: 600, cx: 300, cy: 250, k1: 0, k2: 0, pose: frontal_poses}
fit = sj.least_squares(residuals, start, data={**data, u: pixels[:, 0], v: pixels[:, 1]})
print(fit.status, f"focal length {fit.values[focal]:.1f} ± {fit.stderr[0]:.1f}")
