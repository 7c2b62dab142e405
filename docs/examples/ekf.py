"""The two Jacobians of a 24-state navigation filter with a quaternion attitude."""

import numpy as np
import sympy as sp

import symjac as sj


def make_vector(name, size=3):
    return sp.Matrix(sp.symbols(f"{name}:{size}", real=True))


attitude, velocity, position = make_vector("q", 4), make_vector("v"), make_vector("p")
gyro_bias, accel_bias, wind = make_vector("bg"), make_vector("ba"), make_vector("w", 2)
earth_field, body_field = make_vector("me"), make_vector("mb")
# The inertial measurements over one step.
delta_angle, delta_velocity = make_vector("dtheta"), make_vector("dv")
dt, g = sp.symbols("dt g")

q = sp.Quaternion(*attitude)
rotation = sp.Quaternion(*attitude, norm=1).to_rotation_matrix()
constant = [gyro_bias, accel_bias, earth_field, body_field, wind]
state = sp.Matrix.vstack(attitude, velocity, position, *constant)
predicted = sp.Matrix.vstack(
    (q * sp.Quaternion(1, *((delta_angle - gyro_bias) / 2))).to_Matrix(),
    velocity + rotation * (delta_velocity - accel_bias) + sp.Matrix([0, 0, g * dt]),
    position + velocity * dt,
    *constant,
)

step = sj.Function(predicted, state)
state_jacobian, sensor_jacobian = step.jacobian(), step.jacobian([delta_angle, delta_velocity])

x = np.r_[0.5, 0.5, 0.5, 0.5, np.zeros(20)]
sensors = dict(zip([*delta_angle, *delta_velocity], [1e-3, 0, 2e-3, 0, 0, -0.098], strict=True))
F, G = (f.bind(sensors, dt=0.01, g=9.81)(x) for f in (state_jacobian, sensor_jacobian))
covariance = F @ (1e-2 * np.eye(24)) @ F.T + G @ (1e-6 * np.eye(6)) @ G.T
print(F.shape, G.shape, "variance of north velocity:", covariance[4, 4])
