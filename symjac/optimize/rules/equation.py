"""Step rules written as elementwise SymPy equations."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import sympy as sp

from symjac.codegen.numpy.backend import compile_elementwise
from symjac.errors import InputError, InputTypeError, ReadOnlyError
from symjac.optimize import learning_rate
from symjac.optimize.learning_rate import Schedule, evaluate_schedule, validate_schedule
from symjac.optimize.objective import Objective
from symjac.optimize.rules.protocol import BuiltinRule, State
from symjac.optimize.rules.setting import EquationSetting, Setting, get_settings
from symjac.optimize.validation import Array, validate_number

type Equations = tuple[tuple[sp.Symbol, sp.Expr], ...]

theta, g, gamma = sp.symbols("theta g gamma", real=True)


class EquationRule(BuiltinRule):
    """A step rule given by assignments that apply to each component of the point.

    `equations` are `(symbol, expression)` pairs, or a dict, evaluated in order. They may read

    - `EquationRule.point` (θ), which they must also assign;
    - `EquationRule.gradient` (g), taken at the point where the step starts;
    - `EquationRule.rate` (γ), the value of `lr` at this step, and `symjac.step`;
    - the keys of `state`, kept between steps; each maps to its initial value, a number or an
      expression in θ and the settings;
    - the keys of `settings`, which map to numbers;
    - any symbol assigned earlier in the same step.

    `lr` and `settings` may be assigned later; `equations` and `state` are read-only.

    >>> theta, g, rate = EquationRule.point, EquationRule.gradient, EquationRule.rate
    >>> sign_descent = EquationRule({theta: theta - rate * sp.sign(g)}, lr=0.01)
    """

    point = theta
    gradient = g
    rate = gamma
    lr = Setting(validate_schedule)
    equations: Equations
    state: frozendict[sp.Symbol, sp.Expr]

    def __init__(
        self,
        equations: Mapping[sp.Symbol, Any] | Iterable[tuple[sp.Symbol, Any]],
        lr: Schedule = 1.0,
        *,
        state: Mapping[sp.Symbol, Any] | None = None,
        settings: Mapping[sp.Symbol, float] | None = None,
        name: str | None = None,
    ) -> None:
        self.name = name or type(self).__name__
        self.lr = lr
        vars(self).update(
            equations=_read_assignments("equations", equations),
            state=frozendict(_read_assignments("state", state or {})),
            settings=self._validate_settings(settings or {}),
        )
        self._validate_symbols()

    @property
    def settings(self) -> frozendict[sp.Symbol, float]:
        """The constants of the equations. Change one with `rule.settings |= {symbol: value}`."""
        settings: frozendict[sp.Symbol, float] = vars(self)["settings"]
        return settings

    @settings.setter
    def settings(self, settings: Mapping[sp.Symbol, float]) -> None:
        validated = self._validate_settings(settings)
        if validated.keys() != self.settings.keys():
            raise InputError(
                f"the settings of {self.name} must have the keys {list(self.settings)}, not "
                f"{list(validated)}; change one with rule.settings |= {{symbol: value}}"
            )
        # Compiled steps take the settings by position, so the key order must not change.
        vars(self)["settings"] = self.settings | validated

    @property
    def arguments(self) -> tuple[sp.Symbol, ...]:
        """The inputs of one step: θ, g, γ, the step number, the state, then the settings."""
        return (theta, g, gamma, learning_rate.step, *self.state, *self.settings)

    @property
    def updates(self) -> tuple[sp.Expr, ...]:
        """The new θ and then each new state variable, in terms of `arguments`."""
        return _inline_assignments(self.equations, tuple(self.state))

    def get_update_kernel(self) -> Callable[..., Any]:
        """Return `updates` as a NumPy function of `arguments`, shared by equal equations."""
        return compile_elementwise(self.updates, self.arguments)

    def get_rates(self, state: State, step_count: int) -> Array:
        """Return γ for each of the next `step_count` steps."""
        return evaluate_schedule(self.lr, state["step"], step_count)

    def init(self, x: Array) -> State:
        initial_values = tuple(self.state.values())
        if not all(value.is_Number for value in initial_values):
            initial_values = compile_elementwise(initial_values, (theta, *self.settings))(
                x, *self.settings.values()
            )
        return {
            "step": 0,
            "state_variables": tuple(np.full(np.shape(x), v, np.float64) for v in initial_values),
        }

    def step(self, x: Array, state: State, objective: Objective) -> tuple[Array, State]:
        gradient, (rate,) = objective.gradient(x), self.get_rates(state, 1)
        x, *state_variables = self.get_update_kernel()(
            x,
            gradient,
            rate,
            float(state["step"]),
            *state["state_variables"],
            *self.settings.values(),
        )
        return self.finalize_steps(x, state_variables, state, 1, gradient.shape)

    @staticmethod
    def finalize_steps(
        x: Array,
        state_variables: Iterable[Array],
        state: State,
        step_count: int,
        shape: tuple[int, ...],
    ) -> tuple[Array, State]:
        """Return the point and state after `step_count` more steps, broadcast to `shape`.

        An equation may have produced a scalar.
        """
        x, *arrays = (
            v if np.shape(v) == shape else np.full(shape, v, float) for v in (x, *state_variables)
        )
        return x, {**state, "step": state["step"] + step_count, "state_variables": tuple(arrays)}

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("equations", "state"):
            raise ReadOnlyError(f"{name} is read-only; create a new rule with other {name}")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        if type(self) is not EquationRule:
            return super().__repr__()
        lines = [f"{self.name}(lr={getattr(self.lr, '__name__', self.lr)})"]
        lines += [f"  {symbol} <- {value}" for symbol, value in self.equations]
        lines += [f"  {symbol} starts at {value}" for symbol, value in self.state.items()]
        lines += [f"  {symbol} = {value}" for symbol, value in self.settings.items()]
        return "\n".join(lines)

    def _validate_symbols(self) -> None:
        defined_symbols = set(self.arguments)
        if len(defined_symbols) < len(self.arguments):
            raise InputError("state and settings need symbols of their own, each used once")
        for symbol, value in self.state.items():
            _validate_free_symbols(f"the first value of {symbol}", value, {theta, *self.settings})
        for symbol, value in self.equations:
            if symbol in (gamma, learning_rate.step, *self.settings):
                raise InputError(f"{symbol} is an input of the rule and cannot be assigned")
            _validate_free_symbols(f"the equation for {symbol}", value, defined_symbols)
            defined_symbols.add(symbol)
        if all(symbol != theta for symbol, _ in self.equations):
            raise InputError("no equation assigns EquationRule.point, so the rule would never move")

    def _validate_settings(self, settings: Any) -> frozendict[sp.Symbol, float]:
        aliases = {
            setting.symbol: setting
            for setting in get_settings(type(self))
            if isinstance(setting, EquationSetting)
        }
        return frozendict(
            (symbol, aliases[symbol].validate_value(value))
            if symbol in aliases
            else (symbol, validate_number(f"setting {symbol}", value))
            for symbol, value in _read_symbol_pairs("settings", settings)
        )


def _validate_free_symbols(context: str, value: sp.Expr, defined_symbols: set[sp.Symbol]) -> None:
    unknown = sorted(map(str, value.free_symbols - defined_symbols))
    if unknown:
        raise InputError(
            f"{context} reads {', '.join(unknown)}, which has no value there; list it in state or "
            "settings, or use EquationRule.point, EquationRule.gradient or EquationRule.rate"
        )


def _read_symbol_pairs(name: str, entries: Any) -> list[tuple[sp.Symbol, Any]]:
    try:
        pairs = [
            (symbol, value)
            for symbol, value in (entries.items() if isinstance(entries, Mapping) else entries)
        ]
    except TypeError, ValueError:
        raise InputTypeError(f"{name} must be a dict or (symbol, value) pairs") from None
    for symbol, _ in pairs:
        if not isinstance(symbol, sp.Symbol):
            raise InputTypeError(f"{name} must be keyed by SymPy symbols, not {symbol!r}")
    return pairs


def _read_assignments(name: str, entries: Any) -> Equations:
    pairs = _read_symbol_pairs(name, entries)
    for symbol, value in pairs:
        if not isinstance(value, sp.Expr | int | float | np.integer | np.floating):
            raise InputTypeError(f"{name}: {symbol} needs an expression or a number, not {value!r}")
    return tuple(
        (symbol, value if isinstance(value, sp.Expr) else sp.Number(value))
        for symbol, value in pairs
    )


@functools.lru_cache(maxsize=128)
def _inline_assignments(
    equations: Equations, state_symbols: tuple[sp.Symbol, ...]
) -> tuple[sp.Expr, ...]:
    assigned: dict[sp.Symbol, sp.Expr] = {}
    for symbol, value in equations:
        assigned[symbol] = value.xreplace(assigned)
    return tuple(assigned.get(symbol, symbol) for symbol in (theta, *state_symbols))
