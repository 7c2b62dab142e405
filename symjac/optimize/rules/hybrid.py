"""Alternating phases of L-BFGS and Newton's method."""

from symjac.optimize.objective import Objective
from symjac.optimize.rules.lbfgs import LBFGS
from symjac.optimize.rules.newton import Newton
from symjac.optimize.rules.protocol import BuiltinRule, State
from symjac.optimize.validation import Array

_RULES = (LBFGS(), Newton())
_FIRST_PHASE_STEPS = 20


class Hybrid(BuiltinRule):
    """Twenty steps of `LBFGS`, then `Newton`, then alternating phases of increasing length.

    Far from a minimum, a line search is less likely to follow an unbounded valley, and it is more
    robust at nonsmooth points. Near one, the exact Hessian converges quickly whatever the
    conditioning, and it escapes saddles. This is the default of `minimize` for small problems.
    """

    name = "LBFGS with Newton"
    full_batch_only = True
    latex_step = r"B^{-1} \nabla f"
    latex_remark = "with curvature from L-BFGS and from the Hessian, in turns"

    def init(self, x: Array) -> State:
        return {
            "phase": 0,
            "remaining_steps": _FIRST_PHASE_STEPS,
            "inner_state": _RULES[0].init(x),
            "previous_phase_stalled": False,
        }

    def step(self, x: Array, state: State, objective: Objective) -> tuple[Array, State]:
        phase = state["phase"]
        initial_norm = state.get("initial_gradient_norm") or objective.gradient_inf_norm(x)
        x, inner_state = _RULES[phase % 2].step(x, state["inner_state"], objective)
        is_stalled = inner_state["exhausted"]
        has_newton_converged = (
            is_stalled and phase % 2 == 1 and objective.gradient_inf_norm(x) <= 1e-6 * initial_norm
        )
        state = {
            **state,
            "remaining_steps": state["remaining_steps"] - 1,
            "inner_state": inner_state,
            "initial_gradient_norm": initial_norm,
            "rejected": inner_state["rejected"],
            "exhausted": has_newton_converged or (is_stalled and state["previous_phase_stalled"]),
        }
        if (is_stalled or state["remaining_steps"] <= 0) and not state["exhausted"]:
            state.update(
                phase=phase + 1,
                remaining_steps=200 * (phase + 1),
                inner_state=_RULES[(phase + 1) % 2].init(x),
                previous_phase_stalled=is_stalled,
            )
        return x, state
