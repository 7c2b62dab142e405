"""Rule attributes that are validated on every assignment."""

from collections.abc import Callable
from functools import partial
from typing import Any

import sympy as sp

from symjac.optimize.validation import validate_number


class Setting[T]:
    """A descriptor that stores `validate(name, value, **options)` in the rule's `__dict__`."""

    def __init__(self, validate: Callable[..., T], **options: Any) -> None:
        self._validate = partial(validate, **options)

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, rule: Any, owner: type | None = None) -> T:
        try:
            return self.get_value(rule)
        except KeyError, TypeError:  # On the class, or before `__init__`.
            raise AttributeError(self.name) from None

    def __set__(self, rule: Any, value: Any) -> None:
        vars(rule)[self.name] = self.validate_value(value)

    def get_value(self, rule: Any) -> T:
        value: T = vars(rule)[self.name]
        return value

    def validate_value(self, value: Any) -> T:
        return self._validate(self.name, value)


class EquationSetting(Setting[float]):
    """An alias of `rule.settings[symbol]`, within the `limits` that `validate_number` takes."""

    def __init__(self, symbol: sp.Symbol, **limits: float) -> None:
        super().__init__(validate_number, **limits)
        self.symbol = symbol

    def __set__(self, rule: Any, value: Any) -> None:
        # A subclass may assign before it calls `EquationRule.__init__`.
        settings = vars(rule).get("settings", frozendict())
        vars(rule)["settings"] = settings | {self.symbol: self.validate_value(value)}

    def get_value(self, rule: Any) -> float:
        value: float = vars(rule)["settings"][self.symbol]
        return value


def get_settings(rule_class: type) -> list[Setting[Any]]:
    """Return the settings that `rule_class` declares or inherits."""
    members = (member for base in rule_class.__mro__ for member in vars(base).values())
    return [member for member in members if isinstance(member, Setting)]
