"""Levenberg-Marquardt, for least squares."""

import math
from collections.abc import Callable

import numpy as np

from symjac.errors import InputError
from symjac.optimize.fitting.objective import FitObjective
from symjac.optimize.objective import MatrixForm, Objective, validate_form
from symjac.optimize.rules.protocol import BuiltinRule, State
from symjac.optimize.rules.setting import Setting
from symjac.optimize.subproblems.trust_region import take_trust_region_step
from symjac.optimize.validation import Array, inf_norm, l2_norm


class LevenbergMarquardt(BuiltinRule):
    """Gauss-Newton steps in a trust region scaled by the Jacobian's columns (Moré, 1978).

    A step with less than its predicted decrease gets one second-order correction, which lets it
    follow curved valleys. If large residuals make Gauss-Newton converge slowly, the model includes
    their second derivatives. `form` is the Jacobian's representation: "dense", "sparse" (needs
    SciPy), or "products" for `jvp` and `vjp`. By default it depends on the size and sparsity.
    """

    full_batch_only = True
    latex_step = r"\left(J^{\top} J + \lambda D^{2}\right)^{-1} J^{\top} r"
    latex_remark = "where the damping keeps the step in the trust region"
    form = Setting(validate_form)

    def __init__(self, form: MatrixForm | None = None) -> None:
        self.form = form

    def init(self, x: Array) -> State:
        return {"scale": None, "slow_step_count": 0}

    def step(self, x: Array, state: State, objective: Objective) -> tuple[Array, State]:
        if not isinstance(objective, FitObjective):
            raise InputError("LevenbergMarquardt needs residuals; pass them to least_squares")
        curvature, slow_step_count = objective.get_gauss_newton(x), state["slow_step_count"]
        if state["scale"] is None and _are_amplitudes_negligible(objective, x):
            point = objective.solve_linear_variables(x)
            if objective(point) < 0.9 * objective(x):
                return point, {**state, "rejected": None}
        min_scale = (
            _compute_initial_scale(x, curvature.scale) if state["scale"] is None else state["scale"]
        )
        scale = np.maximum(curvature.scale, min_scale)
        # The full Hessian must be compiled, so use it only after enough slow steps.
        if slow_step_count >= 4 + min(x.size, 20) // 2:
            gauss_newton, curvature = (
                curvature,
                objective.get_curvature(x, objective.preferred_form),
            )
            if state["rejected"] is None:
                scale = np.maximum(gauss_newton.scale, curvature.scale)
        radius = state.get("radius", np.inf)
        point, state = take_trust_region_step(
            x,
            {**state, "scale": scale},
            objective,
            curvature,
            lambda point: objective.get_gauss_newton(point).scale,
            lambda trial, solve: _correct_trial(objective, x, trial, solve, scale),
        )
        if state["rejected"] is None:
            # A step limited only by the radius does not indicate a poor model, and the full Hessian
            # would lose the small singular values of an ill-conditioned Jacobian.
            was_radius_limited = state["radius"] > 5 * radius
            is_slow = objective(point) > 0.99 * objective(x)
            if not is_slow:
                slow_step_count = 0
            elif not was_radius_limited:
                slow_step_count += 1
        return point, {**state, "slow_step_count": slow_step_count}


def _are_amplitudes_negligible(objective: FitObjective, x: Array) -> bool:
    """Return True if the terms of the linear variables are far smaller than the residuals.

    A step would then distort the nonlinear variables to make up the difference.
    """
    terms = (objective.get_gauss_newton(x).scale * x)[objective.problem.linear_mask]
    return l2_norm(terms) < 0.1 * math.sqrt(objective(x))


def _compute_initial_scale(x: Array, column_norms: Array) -> Array:
    """Return scales that limit the relative step of a variable with a small Jacobian column."""
    point_norm = inf_norm(x) or 1.0
    magnitudes = np.where(x != 0, np.maximum(np.abs(x), 1e-4 * point_norm), point_norm)
    return np.minimum(0.3 * l2_norm(column_norms * x) / magnitudes, 1e8 * column_norms)


def _correct_trial(
    objective: FitObjective, x: Array, trial: Array, solve: Callable[[Array], Array], scale: Array
) -> Array | None:
    """Return `trial` with a second-order correction, or None if that is large or not finite."""
    correction = objective.compute_second_order_correction(x, trial)
    if not np.isfinite(correction).all():
        return None
    step = solve(objective.projected_gradient(x) + correction)
    if not l2_norm((x + step - trial) * scale) < 0.5 * l2_norm((trial - x) * scale):
        return None
    return objective.project(x + step)
