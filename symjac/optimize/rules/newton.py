"""Newton's method in a trust region."""

import numpy as np

from symjac.optimize.linalg.hessian_operator import replace_zero_scales
from symjac.optimize.objective import MatrixForm, Objective, validate_form
from symjac.optimize.rules.protocol import BuiltinRule, State
from symjac.optimize.rules.setting import Setting
from symjac.optimize.subproblems.active_set import Subproblem
from symjac.optimize.subproblems.trust_region import take_trust_region_step
from symjac.optimize.validation import Array, inf_norm, l2_norm

_MAX_CORRECTIONS = 5


class Newton(BuiltinRule):
    """Solve Hp = −g with the exact Hessian, within a trust region.

    Steps follow negative curvature away from a saddle. `form` is the representation of H: "dense",
    "sparse" (needs SciPy), or "products" for conjugate gradients on `hvp`. By default it depends on
    the size and sparsity of the problem. See Nocedal and Wright, chapters 4 and 7.
    """

    full_batch_only = True
    latex_step = r"\left(H_{f} + \lambda D^{2}\right)^{-1} \nabla f"
    latex_remark = "where the damping keeps the step in the trust region"
    form = Setting(validate_form)

    def __init__(self, form: MatrixForm | None = None) -> None:
        self.form = form

    def init(self, x: Array) -> State:
        return {"scale": np.zeros(np.shape(x))}

    def step(self, x: Array, state: State, objective: Objective) -> tuple[Array, State]:
        form = self.form or objective.preferred_form
        curvature = objective.get_curvature(x, form)
        if state.get("rejected") is None:
            # At an inflection point the curvature vanishes, so the gradient sets the scale.
            gradient_scale = np.sqrt(np.abs(objective.projected_gradient(x)) / (inf_norm(x) or 1.0))
            scale = np.maximum(np.maximum(curvature.scale, gradient_scale), 0.5 * state["scale"])
            state = {**state, "scale": scale}
        return take_trust_region_step(
            x,
            state,
            objective,
            curvature,
            lambda point: objective.get_curvature(point, form).scale,
            lambda trial, _: _correct_trial(objective, form, x, trial, state["scale"]),
        )


def _correct_trial(
    objective: Objective, form: MatrixForm, x: Array, trial: Array, scale: Array
) -> Array | None:
    """Return `trial`, which has left a curved valley, after Newton steps back to its floor."""
    scale = replace_zero_scales(scale)
    point, radius = trial, 0.25 * l2_norm((trial - x) * scale)
    target = objective(x) + 0.5 * float(objective.projected_gradient(x) @ (trial - x))
    for _ in range(_MAX_CORRECTIONS):
        curvature, gradient = (
            objective.get_curvature(point, form),
            objective.projected_gradient(point),
        )
        subproblem = Subproblem(point, curvature, gradient, np.zeros(x.size), scale, radius, 0.01)
        step = subproblem.solve(objective)
        if step.predicted_decrease < 0.5 * (objective(point) - objective(x)):
            break
        point = objective.project(point + step.displacement)
        if not objective.is_finite(point) or objective(point) < target:
            break
        # The distance from the floor shrinks quadratically, and a long step would leave it again.
        radius *= 0.1
    return None if point is trial else point
