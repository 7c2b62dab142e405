"""The protocol between the driver and a step rule."""

import inspect
from collections.abc import Mapping
from typing import Any, ClassVar, Protocol

from symjac.errors import InputTypeError, ReadOnlyError
from symjac.optimize.objective import Objective
from symjac.optimize.rules.setting import Setting, get_settings
from symjac.optimize.validation import Array
lazy from symjac.display.latex.step_rules import format_rule_latex
lazy from symjac.storage import get_rule_state, set_rule_state

type State = dict[str, Any]


class StepRule(Protocol):
    """Any object with `init` and `step`. It holds settings only; its state is plain data.

    Points are flat arrays. If the state is a mapping, the driver reads two optional entries:

    - `"rejected"`: the point that the last step tried and rejected, or None;
    - `"exhausted"`: true once further steps cannot improve the point.

    A rule may also set `full_batch_only = True` if it does not support mini-batches.
    """

    def init(self, x: Array) -> Any:
        """Return the state before the first step from `x`."""

    def step(self, x: Array, state: Any, objective: Objective) -> tuple[Array, Any]:
        """Return the next point and state."""


class BuiltinRule:
    """Base of symjac's rules. Each constructor argument is a `Setting` of the same name.

    A rule that has no equations sets two class attributes for `latex`: `latex_step`, the math-mode
    term s in θ ← θ − s, and optionally `latex_remark`, the plain text that follows it.
    """

    latex_step: ClassVar[str | None] = None
    latex_remark: ClassVar[str | None] = None

    def __setattr__(self, name: str, value: Any) -> None:
        cls = type(self)
        is_declared = isinstance(inspect.getattr_static(cls, name, None), Setting | property)
        # A user's subclass may keep attributes of its own.
        is_builtin = cls.__module__.partition(".")[0] == "symjac"
        if is_builtin and not is_declared and name not in ("name", "full_batch_only"):
            names = ", ".join(setting.name for setting in get_settings(cls)) or "none"
            raise ReadOnlyError(f"{cls.__name__} has no setting {name}; its settings are: {names}")
        super().__setattr__(name, value)

    def __getstate__(self) -> Any:
        return get_rule_state(self)

    def __setstate__(self, state: Any) -> None:
        set_rule_state(self, state)

    def __repr__(self) -> str:
        arguments = []
        for name in inspect.signature(type(self)).parameters:
            if hasattr(self, name):
                value = getattr(self, name)
                arguments.append(f"{name}={getattr(value, '__name__', None) or repr(value)}")
        return f"{type(self).__name__}({', '.join(arguments)})"

    def latex(self, **options: Any) -> str:
        """Return one step and the rule's settings, as a math-mode string."""
        return format_rule_latex(self, **options)

    def _repr_latex_(self) -> str:
        return f"$\\displaystyle {self.latex()}$"


def validate_rule(rule: Any) -> StepRule:
    if isinstance(rule, type):
        raise InputTypeError(f"rule is the class {rule.__name__}; call it, as {rule.__name__}()")
    if not (callable(getattr(rule, "init", None)) and callable(getattr(rule, "step", None))):
        raise InputTypeError(
            f"rule must have init and step methods, as symjac.LBFGS() has; not {rule!r}"
        )
    validated: StepRule = rule
    return validated


def get_rule_name(rule: StepRule) -> str:
    return str(getattr(rule, "name", type(rule).__name__))


def get_state_entry(state: Any, key: str) -> Any:
    """Return the optional entry `key` of a rule's `state`, or None."""
    return state.get(key) if isinstance(state, Mapping) else None
