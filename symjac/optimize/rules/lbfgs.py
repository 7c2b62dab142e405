"""Limited-memory BFGS."""

import math

import numpy as np

from symjac.optimize.objective import Objective
from symjac.optimize.rules.protocol import BuiltinRule, State
from symjac.optimize.rules.setting import Setting
from symjac.optimize.subproblems.line_search import run_line_search
from symjac.optimize.subproblems.roundoff import update_stall_count
from symjac.optimize.validation import EPSILON, Array, Mask, inf_norm, l2_norm
from symjac.validation import validate_count

_CorrectionPairs = tuple[tuple[Array, Array], ...]


class LBFGS(BuiltinRule):
    """Quasi-Newton steps from the last `memory` changes in the point and the gradient.

    Each step is one strong Wolfe line search (Nocedal and Wright, chapter 7). The initial
    Hessian is a diagonal that adapts to the scale of each variable (Gilbert and Lemaréchal, 1989).
    Variables in the active set are fixed for the step, and the search is projected onto the bounds.
    By default `memory` is 30 for up to 1,000 variables, where it is cheap, and 10 beyond.
    """

    full_batch_only = True
    latex_step = r"\gamma B^{-1} \nabla f"
    latex_remark = "with a line search, and curvature from recent steps"
    memory = Setting(lambda name, value: None if value is None else validate_count(name, value, 1))

    def __init__(self, memory: int | None = None) -> None:
        self.memory = memory

    def init(self, x: Array) -> State:
        return {"correction_pairs": (), "diagonal": None}

    def step(self, x: Array, state: State, objective: Objective) -> tuple[Array, State]:
        value, gradient = objective(x), objective.projected_gradient(x)
        pairs, diagonal = state["correction_pairs"], state["diagonal"]
        if not objective.gradient_inf_norm(x):
            return x, {**state, "rejected": None, "exhausted": True}
        has_diagonal = diagonal is not None
        if not has_diagonal:
            diagonal = np.full(x.size, inf_norm(gradient) / (0.1 * inf_norm(x) or 1.0))
        direction = _compute_direction(gradient, pairs, diagonal, objective.get_free_mask(x))
        if objective.box is not None:
            direction[(objective.project(x + direction) == x) & objective.box.is_at_bound(x)] = 0.0
        predicted_decrease = -0.5 * float(gradient @ direction)
        scale = np.sqrt(diagonal)
        point = run_line_search(objective, x, direction, scale) if predicted_decrease > 0 else None
        if point is None:
            # Successive failures discard the pairs, then the diagonal, and then report a stall.
            retained = diagonal if pairs else None
            state = {
                **state,
                "correction_pairs": (),
                "diagonal": retained,
                "exhausted": not has_diagonal,
            }
            return x, {**state, "rejected": objective.project(x + direction)}
        step = point - x
        gradient_change = objective.evaluate_cached(point)[1] - objective.evaluate_cached(x)[1]
        if 0 < step @ gradient_change < math.inf:
            default_memory = 30 if x.size <= 1000 else 10
            memory = self.memory or default_memory
            pairs = (*pairs, (step, gradient_change))[-memory:]
            diagonal, has_diagonal = _update_diagonal(diagonal, step, gradient_change), True
        model_decrease = predicted_decrease if state["correction_pairs"] else math.inf
        stall_state = update_stall_count(state, model_decrease, value, l2_norm(scale * x), False)
        diagonal = diagonal if has_diagonal else None
        return point, {
            **stall_state,
            "correction_pairs": pairs,
            "diagonal": diagonal,
            "rejected": None,
        }


def _compute_direction(
    gradient: Array, pairs: _CorrectionPairs, diagonal: Array, free_mask: Mask | None
) -> Array:
    """Return the search direction from the two-loop recursion on the free variables."""
    direction, coefficients = -gradient, []
    for step, gradient_change in reversed(pairs):
        if free_mask is not None:
            step, gradient_change = step * free_mask, gradient_change * free_mask
        curvature = step.dot(gradient_change)
        if free_mask is None or curvature > EPSILON * l2_norm(step) * l2_norm(gradient_change):
            weight = step.dot(direction) / curvature
            direction -= weight * gradient_change
            coefficients.append((step, gradient_change, curvature, weight))
    direction /= diagonal
    for step, gradient_change, curvature, weight in reversed(coefficients):
        direction += (weight - gradient_change.dot(direction) / curvature) * step
    return direction


def _update_diagonal(diagonal: Array, step: Array, gradient_change: Array) -> Array:
    """Rescale `diagonal` to the new correction pair, and return the diagonal of its BFGS update."""
    curvature = step.dot(gradient_change)
    diagonal = diagonal * (gradient_change.dot(gradient_change / diagonal) / curvature)
    contributions = diagonal * step * step
    retained = np.maximum(1 - contributions / contributions.sum(), EPSILON)
    updated: Array = diagonal * retained + gradient_change * (gradient_change / curvature)
    return updated
