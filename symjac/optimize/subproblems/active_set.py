"""The trust-region subproblem, for variables that have bounds and finite precision.

Both are handled alike: a variable that cannot take its step is fixed at the step that it can take,
and the model is minimised again over the others.
"""

from typing import NamedTuple

import numpy as np

from symjac.optimize.bounds import Box
from symjac.optimize.linalg.hessian_operator import (
    HessianOperator,
    TrustRegionStep,
    scatter_free_values,
)
from symjac.optimize.objective import Objective
from symjac.optimize.validation import EPSILON, Array, Mask

_MAX_PASSES = 8
# A variable is coarse if rounding it changes f at least this fraction as much as any other does.
_COARSE_RATIO = 1e-6


def find_coarse_variables(scale: Array, x: Array) -> Mask:
    """Return a mask of the variables whose rounding matters most, such as an absolute frequency."""
    errors = (scale * x) ** 2
    is_coarse: Mask = errors >= _COARSE_RATIO * errors.max()
    return is_coarse


class Subproblem(NamedTuple):
    """The model gᵀp + ½pᵀHp at `x`. See `HessianOperator.solve_trust_region` for the fields."""

    x: Array
    hessian: HessianOperator
    gradient: Array
    noise: Array
    scale: Array
    radius: float
    rtol: float

    def solve(self, objective: Objective) -> TrustRegionStep:
        """Return a step within the bounds of `objective`, outside its active set at `x`."""
        x, box = self.x, objective.box
        free_mask, negligible = objective.get_free_mask(x), 1e-3 * EPSILON * abs(objective(x))
        free = np.ones(x.size, bool) if free_mask is None else free_mask
        if box is None:
            step = self.hessian.solve_trust_region(*self[2:])
        else:
            step = self._solve_within_box(box, free, np.zeros(x.size))
        for _ in range(_MAX_PASSES):
            rounded = (x + step.displacement) - x
            error = (rounded - step.displacement) * self.hessian.scale
            if not error.dot(error) > 0.1 * step.predicted_decrease + negligible:
                break
            free = free & ~find_coarse_variables(self.hessian.scale, np.where(free, x, 0.0))
            if not free.any():
                break
            unbounded = Box(np.full(x.size, -np.inf), np.full(x.size, np.inf))
            candidate = self._solve_within_box(box or unbounded, free, np.where(free, 0.0, rounded))
            if not candidate.predicted_decrease > 0:
                break
            step = candidate._replace(is_truncated=candidate.is_truncated or step.is_truncated)
        return step

    def _solve_within_box(self, box: Box, free: Mask, fixed_step: Array) -> TrustRegionStep:
        """Return a step that is `fixed_step` outside `free`, by an active-set method."""
        x, hessian, gradient, noise, scale, radius, rtol = self
        # Overshooting by a rounding error makes the projection land exactly on a bound.
        min_step, max_step = ((side - x) * (1 + 4 * EPSILON) for side in (box.lower, box.upper))
        candidates: list[TrustRegionStep] = []

        def add_candidate(displacement: Array, is_truncated: bool) -> None:
            decrease = -float(displacement @ (gradient + 0.5 * hessian.matvec(displacement)))
            is_truncated = is_truncated or not decrease > 0
            candidates.append(TrustRegionStep(displacement, decrease, is_truncated))

        for pass_index in range(_MAX_PASSES):
            if not free.any():
                break
            reduced_hessian = hessian if free.all() else hessian.restrict_to(free)
            has_moved = fixed_step.any()
            model_gradient = gradient + hessian.matvec(fixed_step) if has_moved else gradient
            step = reduced_hessian.solve_trust_region(
                model_gradient[free], noise[free], scale[free], radius, rtol
            )
            unclipped = fixed_step + scatter_free_values(step.displacement, free)
            clipped = np.clip(unclipped, min_step, max_step)
            crosses_bound = clipped != unclipped
            if pass_index == 0 and not (has_moved or crosses_bound.any()):
                return TrustRegionStep(unclipped, step.predicted_decrease, step.is_truncated)
            add_candidate(clipped, step.is_truncated)
            if not crosses_bound.any():
                break
            if pass_index == 0 and not gradient[crosses_bound].any():
                # Along negative curvature, both signs are descent directions.
                add_candidate(np.clip(-unclipped, min_step, max_step), step.is_truncated)
            # Clipping may increase the model, but truncating the step at the first bound cannot.
            is_blocked = crosses_bound & (clipped == 0)
            if not is_blocked.any():
                fraction = (clipped[crosses_bound] / unclipped[crosses_bound]).min()
                add_candidate(unclipped * fraction, True)
            free = free & ~(is_blocked if is_blocked.any() else crosses_bound)
            fixed_step = np.where(free, 0.0, clipped)
        return max(
            candidates,
            key=lambda step: step.predicted_decrease,
            default=TrustRegionStep(fixed_step, 0.0, False),
        )
