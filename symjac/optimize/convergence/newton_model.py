"""The quadratic model of the objective at a point, and the first-order test that it gives.

The Newton step estimates the remaining distance independently of the rule's last step. It is
invariant under scaling f, adding a constant to f, and changing the variables' units.
"""

import functools
import math
from collections.abc import Iterator

import numpy as np

from symjac.optimize.linalg.hessian_operator import (
    HessianOperator,
    get_probe_vectors,
    replace_zero_scales,
    scatter_free_values,
)
from symjac.optimize.objective import Objective
from symjac.optimize.subproblems.active_set import find_coarse_variables
from symjac.optimize.validation import EPSILON, Array, Mask, inf_norm

#: Comparing values of f locates a minimum to about √ε, or worse if it is ill-conditioned.
STEP_RTOL = 1e-6
#: The relative error of a term of f or of its gradient, after many operations.
TERM_RTOL = 1e-13
#: A relative change in f below this is indistinguishable from rounding error.
VALUE_RTOL = 20 * TERM_RTOL
# The rounding error of a gradient with few operations, as a fraction of `gradient_noise`.
_MIN_NOISE_RATIO = 4 * EPSILON / TERM_RTOL
# The fractions of the Newton step at which f is compared with the model. In a curved valley only
# short steps agree with it, and amid rounding error only long ones.
_STEP_FRACTIONS = (0.5, 0.1, 1e-2, 1e-4, 1e-6, 1e-8)


class NewtonModel:
    """The model of `objective` at `x` with `curvature`, in the free variables that are not `fixed`.

    `step` is the step to its stationary point, or None if it has none.
    """

    def __init__(
        self,
        objective: Objective,
        x: Array,
        curvature: HessianOperator,
        fixed: Mask | None = None,
    ) -> None:
        self.objective, self.x, self.curvature = objective, x, curvature
        self.value, free_mask = objective(x), objective.get_free_mask(x)
        if fixed is not None:
            free_mask = ~fixed if free_mask is None else free_mask & ~fixed
        self.free_mask: Mask = np.ones(x.size, bool) if free_mask is None else free_mask
        self._reduced = curvature if free_mask is None else curvature.restrict_to(free_mask)
        self.gradient = np.where(self.free_mask, objective.projected_gradient(x), 0.0)
        self._magnitudes = np.where(self.free_mask, np.abs(x), 0.0)
        self._measured_noise = 0.0
        noise_magnitudes = np.abs(x) if fixed is None else self._magnitudes
        self.gradient_noise = curvature.estimate_gradient_noise(
            self.value, noise_magnitudes, TERM_RTOL
        )

    @functools.cached_property
    def step(self) -> Array | None:
        free = self.free_mask
        if not self.gradient.any():
            return np.zeros(self.x.size)
        # An iterative solver stops once its residual is within the noise.
        for noise in (_MIN_NOISE_RATIO * self.gradient_noise, self.gradient_noise):
            step = self._reduced.compute_newton_step(self.gradient[free], noise[free])
            if step is not None:
                break
        if step is None or not math.isfinite(inf_norm(step) + inf_norm(self.gradient_noise)):
            return None
        return scatter_free_values(step, free)

    @functools.cached_property
    def resolution(self) -> float:
        """The second-order change in f that rounding the variables causes."""
        return EPSILON**2 * float(self.curvature.abs_matvec(self._magnitudes) @ self._magnitudes)

    @property
    def value_noise(self) -> float:
        """A generous estimate of the rounding error of f, were it a sum of squares."""
        error = 10 * math.sqrt(self.resolution)
        estimate = VALUE_RTOL * abs(self.value) + error * (error + math.sqrt(abs(self.value)))
        return max(estimate, self._measured_noise)

    def measure_cancellation(self) -> bool:
        """Return True if f is 0 within its roughness over a short `step`; update `value_noise`."""
        assert self.step is not None
        for multiple in (1, 10, 100):
            step = multiple * self.step
            if get_relative_norm(step, np.abs(self.x) + STEP_RTOL * inf_norm(self.x)) > 0.01:
                break
            points = (self.objective.project(self.x + k * step) for k in np.linspace(-1, 1, 9))
            roughness = inf_norm(np.diff([*map(self.objective, points)], 4))
            if roughness > max(
                self.value_noise, self.get_predicted_decrease(), 0.01 * abs(self.value)
            ):
                self._measured_noise = roughness
                return True
        return False

    def solve(self, gradient: Array, rtol: float) -> Array:
        """Return the step for another `gradient`, in the range of the Hessian."""
        step = self._reduced.compute_range_space_step(gradient[self.free_mask], rtol)
        return scatter_free_values(step, self.free_mask)

    def project_onto_null_space(self, v: Array, is_strict: bool = False) -> Array:
        projection = self._reduced.project_onto_null_space(v[self.free_mask], is_strict)
        return scatter_free_values(projection, self.free_mask)

    def find_null_vector(self, is_strict: bool = False) -> Array | None:
        """Return a random vector in the Hessian's numerical null space, or None."""
        probe = get_probe_vectors(self.x.size)[2] / replace_zero_scales(self.curvature.scale)
        projection = self.project_onto_null_space(probe, is_strict)
        return projection if projection.any() else None

    def find_negative_curvature(self) -> Array | None:
        direction = self._reduced.find_negative_curvature()
        return None if direction is None else scatter_free_values(direction, self.free_mask)

    def is_stationary(self) -> bool:
        """Return True if the step and the decrease that it predicts are both negligible."""
        value, decrease = abs(self.value), self.get_predicted_decrease()
        if not math.isfinite(decrease + self.resolution):
            return False
        if 0 < value < 1e6 * self.resolution and self._is_next_to_pole():
            return False
        is_short = self.is_step_short()
        # Where a sum of squares is about zero, the model is mostly rounding error, so f decides.
        is_near_zero = max(value, decrease) <= 1000 * self.resolution or (
            value <= 1e7 * self.resolution
            and self.is_gradient_noise()
            and (decrease > self.resolution or not is_short)
        )
        if is_near_zero and (self.value >= 1e-6 * self.resolution or not value):
            return self.find_descent_point() is None
        if is_short:
            return self.is_decrease_negligible()
        # Rounding error in the gradient makes a long step where the Hessian is ill-conditioned, or
        # where a variable is near zero. Values of f must then be accurate enough to check it.
        if not (self.is_gradient_noise(1.0) or self._is_step_noise()):
            return False
        if decrease <= VALUE_RTOL * value + self.resolution:
            return self.is_decrease_negligible()
        return self.value_noise <= 1000 * VALUE_RTOL * value and not self.is_decrease_real()

    def _is_next_to_pole(self) -> bool:
        """Return True if the curvature, which makes `resolution` large, lasts only a few floats."""
        step, index = np.zeros(self.x.size), (self.curvature.scale * self._magnitudes).argmax()
        step[index] = 32 * EPSILON * self._magnitudes[index]
        points = [self.x + step, self.x - step]
        if not all(map(self.objective.is_feasible, points)):
            return False
        rise = sum(map(self.objective, points)) - 2 * self.value
        curvature = abs(float(step @ self.curvature.matvec(step)))
        return curvature > 1e-3 * abs(self.value) and not rise > 0.25 * curvature

    def is_gradient_noise(self, ratio: float = _MIN_NOISE_RATIO) -> bool:
        """Return True if the gradient is within `ratio` times `gradient_noise`."""
        return get_relative_norm(self.gradient, self.gradient_noise) <= ratio

    def is_step_short(self) -> bool:
        return self.step is not None and get_relative_norm(self.step, np.abs(self.x)) <= STEP_RTOL

    def _is_step_noise(self) -> bool:
        """Return True if rounding error in the gradient explains the long components of `step`."""
        assert self.step is not None
        is_long = np.abs(self.step) > STEP_RTOL * np.abs(self.x)
        product = self.curvature.matvec(np.where(is_long, self.step, 0.0))
        return bool((np.abs(product) <= self.gradient_noise)[is_long].all())

    def get_predicted_decrease(self) -> float:
        return math.inf if self.step is None else 0.5 * abs(float(self.gradient @ self.step))

    def is_step_within_noise(self) -> bool:
        """Return True if `step` is negligible by the estimates of rounding error alone."""
        tolerance = VALUE_RTOL * abs(self.value) + self.resolution
        return self.get_predicted_decrease() <= tolerance and (
            self.is_step_short() or self._is_step_noise()
        )

    def is_decrease_negligible(self) -> bool:
        """Return True if the decrease that `step` predicts is within rounding error."""
        excess = self.get_predicted_decrease() - VALUE_RTOL * abs(self.value)
        if excess > self.resolution:
            return not self.is_decrease_real()
        if self.resolution <= VALUE_RTOL * abs(self.value):
            return True
        # A variable such as an absolute frequency rounds so coarsely that it would hide the rest.
        fixed = ~self.free_mask | find_coarse_variables(self.curvature.scale, self._magnitudes)
        if excess <= 0 or fixed.all():
            return True
        return NewtonModel(self.objective, self.x, self.curvature, fixed).is_decrease_negligible()

    def find_descent_point(self) -> Array | None:
        """Return a point along `step` where f falls significantly, and as predicted, or None."""
        if self.step is None:
            return None
        for fraction in (1.0, *_STEP_FRACTIONS[:3]):
            predicted = fraction * (2 - fraction) * self.get_predicted_decrease()
            point = self.objective.project(self.x + fraction * self.step)
            if not predicted > VALUE_RTOL * abs(self.value) + self.resolution:
                return None
            if self.objective.is_finite(point) and (
                0.5 < (self.value - self.objective(point)) / predicted < 2
            ):
                return point
            # Along a valley, the linear variables must follow a curve that the step leaves.
            point = self.objective.solve_linear_variables(point)
            if self.value - self.objective(point) > max(0.1 * predicted, 2 * self.value_noise):
                return point if self.objective.is_finite(point) else None
        return None

    def is_decrease_real(self, uses_gradients: bool = True) -> bool:
        """Return True if f, or its gradient, follows the model over some fraction of `step`.

        Otherwise the step is the effect of a rounding error that `gradient_noise` underestimates.
        """
        if self.step is None:
            return True
        for fraction in _STEP_FRACTIONS:
            step = fraction * self.step
            is_value_consistent, is_gradient_consistent = self._compare_with_model(step)
            if is_value_consistent or (uses_gradients and is_gradient_consistent):
                # A single match may be a coincidence.
                second = self._compare_with_model(-step)
                if (is_value_consistent and second[0]) or (
                    uses_gradients and is_gradient_consistent and second[1]
                ):
                    return True
                if self.objective.box is not None and self.objective.box.is_at_bound(self.x).any():
                    return any(self._compare_with_model(0.7 * step))
        return False

    def _compare_with_model(self, step: Array) -> tuple[bool, bool]:
        """Return whether f, and whether its directional derivative, change as predicted."""
        point = self.objective.project(self.x + step)
        step = point - self.x
        derivative = float(self.gradient @ step)
        if not derivative:
            return False, False
        value, gradient = self.objective.evaluate_cached(point)
        curvature = float(step @ self.curvature.matvec(step))
        value_error = value - self.value - derivative - 0.5 * curvature
        derivative_error = float(np.where(step, gradient, 0.0) @ step) - derivative - curvature
        return (
            abs(value_error) < 0.2 * abs(derivative),
            abs(derivative_error) < 0.1 * min(abs(curvature), abs(derivative)),
        )


def iter_models(objective: Objective, x: Array) -> Iterator[NewtonModel]:
    """Yield the models at `x`, cheapest first. The last has the exact Hessian."""
    for curvature in objective.iter_curvatures(x):
        yield NewtonModel(objective, x, curvature)


def get_relative_norm(step: Array, magnitudes: Array) -> float:
    return inf_norm(np.where(step == 0, 0.0, step / magnitudes))
