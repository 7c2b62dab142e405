"""Validates that a call continues the run whose result it was given as `resume`.

A checkpoint is positional, and a user's rule state cannot be permuted, so a mismatch raises.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from symjac.errors import InputError
from symjac.frontend.signature import format_names
from symjac.optimize.result import Result
from symjac.optimize.rules.equation import EquationRule
from symjac.optimize.rules.protocol import StepRule, get_rule_name
from symjac.optimize.stepper import FullBatchStepper


def validate_variables(resume: Result, variables: Sequence[Any]) -> None:
    """Raise `InputError` unless `variables` are those of `resume`, in the same order."""
    previous = list(resume.values)
    if previous == list(variables):
        return
    previous_names, names = list(map(str, previous)), list(map(str, variables))
    # A `Dummy` created again in another process equals its original only by name.
    if previous_names == names and len(set(names)) == len(names):
        return
    if sorted(previous_names) == sorted(names):
        remedy = "list them in the same order, or start a new run with x0=result.values"
    else:
        remedy = "pass the same function, or start a new run"
    raise InputError(
        f"resume continues a run whose variables were ({format_names(previous)}), but here they "
        f"are ({format_names(variables)}); {remedy}"
    )


def validate_checkpoint(
    resume: Result, checkpoint: dict[str, Any], stepper: FullBatchStepper
) -> None:
    """Raise `InputError` unless `stepper` has the layout of `checkpoint`, which is `resume`'s."""
    problem, state_names = stepper.objective.problem, get_state_names(stepper.rule)
    shapes = zip(resume.values.values(), problem.split_by_variable(problem.x0).items(), strict=True)
    comparisons = [
        ("rule", resume.rule, get_rule_name(stepper.rule)),
        # Format 1 did not record the names.
        ("rule state", checkpoint.get("state_variable_names", state_names), state_names),
        ("number of batches in an epoch", checkpoint["steps_per_epoch"], stepper.steps_per_epoch),
        *(
            (f"shape of {variable}", np.shape(previous), np.shape(current))
            for previous, (variable, current) in shapes
            if np.shape(previous) != np.shape(current)
        ),
    ]
    for label, previous, current in comparisons:
        if previous != current:
            raise InputError(
                f"resume continues a run whose {label} was {previous}, but here it is {current}; "
                "pass the same arguments, or start a new run from result.x"
            )


def get_state_names(rule: StepRule) -> tuple[str, ...] | None:
    """Return the names of an equation rule's state variables, in the order of their arrays."""
    return tuple(symbol.name for symbol in rule.state) if isinstance(rule, EquationRule) else None
