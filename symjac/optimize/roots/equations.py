"""Reads the equations of `root` as a function whose outputs should be 0."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import sympy as sp

from symjac.errors import InputError, InputTypeError
from symjac.frontend.convert_indexed import ARRAY_TYPES
from symjac.frontend.convert_scalar import iter_subexpressions
from symjac.frontend.signature import as_sympy, format_names, get_input_name
from symjac.function import Function
from symjac.optimize.constraints.constraint import format_expression, freeze_expression
from symjac.optimize.constraints.expression_cache import ExpressionCache, ExpressionKey
from symjac.optimize.result import Result
from symjac.runtime.compiled import Compiled

_FUNCTIONS: ExpressionCache[Function] = ExpressionCache()


class EquationSystem(NamedTuple):
    """The residual function, and the user's equation for each output if they are all scalar."""

    function: Function | Compiled
    sources: tuple[Any, ...] = ()

    def describe_residual(self, index: int, count: int) -> str:
        """Return the name of residual `index`, of `count` in all."""
        if count != len(self.sources):
            return f"residual {index}"
        return f"equation {index} ({format_expression(self.sources[index])})"


def parse_equations(equations: Any, x0: Any, has_data: bool, resume: Any) -> EquationSystem:
    """Return the system for `equations`, whose variables are the keys of `x0` or of `resume`."""
    if isinstance(equations, Function | Compiled):
        return EquationSystem(equations)
    sources = equations.args if isinstance(equations, sp.And) else freeze_expression(equations)
    sources = sources if isinstance(sources, tuple) else (sources,)
    residuals = tuple(_convert_equation(source, k) for k, source in enumerate(sources))
    if not residuals:
        raise InputError("root needs at least one equation")
    start = resume.values if x0 is None and isinstance(resume, Result) else x0
    variables = _find_variables(residuals, start)
    # A list of outputs cannot hold a matrix with several columns.
    expr = residuals[0] if len(residuals) == 1 and residuals[0].is_Matrix else residuals
    key = ExpressionKey(expr, variables)
    function = _FUNCTIONS.get(key) or _FUNCTIONS.add(key, Function(expr, variables))
    if function.parameters and not has_data:
        raise InputError(
            f"x0 has no value for {format_names(function.parameters)}; add each unknown to x0, and "
            "give each constant in data"
        )
    return EquationSystem(function, sources)


def bind_constants(function: Function | Compiled, data: Any) -> tuple[Function | Compiled, Any]:
    """Return `function` with the numbers in the mapping `data` bound, and the remaining columns."""
    if not isinstance(data, Mapping):
        return function, data
    constants = {
        label: value
        for label, value in data.items()
        if isinstance(value, Real) or getattr(value, "shape", None) == ()
    }
    if not constants:
        return function, data
    columns = {label: value for label, value in data.items() if label not in constants}
    return function.bind(constants), columns or None


def _convert_equation(equation: Any, index: int) -> Any:
    if isinstance(equation, bool | np.bool_ | sp.logic.boolalg.BooleanAtom):
        raise InputError(
            f"equation {index} is already {equation}; Python's == compares structure, so write "
            "sympy.Eq(x**2, 2), or pass the expression x**2 - 2"
        )
    if isinstance(equation, sp.Eq):
        return freeze_expression(equation.lhs - equation.rhs)
    if isinstance(equation, sp.Rel):
        raise InputError(
            f"equation {index} is {format_expression(equation)}, but root takes only equalities; "
            "use bounds, or minimize with constraints"
        )
    return as_sympy(equation)


def _find_variables(residuals: tuple[Any, ...], start: Any) -> Any:
    """Return the keys of `start` as symbols, or the only symbol if `start` has no keys."""
    if isinstance(start, Mapping) and not any(isinstance(key, str) for key in start):
        return tuple(start)
    symbols = {
        x for x in iter_subexpressions(residuals) if isinstance(x, (sp.Symbol, *ARRAY_TYPES))
    }
    symbols -= {x.args[0] for x in symbols if isinstance(x, ARRAY_TYPES)}  # An array's label.
    if isinstance(start, Mapping):
        by_name = {get_input_name(symbol): symbol for symbol in symbols}
        if unknown := [key for key in start if isinstance(key, str) and key not in by_name]:
            raise InputError(f"x0 gives {unknown[0]}, which is not a symbol of the equations")
        return tuple(by_name[key] if isinstance(key, str) else key for key in start)
    if len(symbols) != 1:
        raise InputTypeError(
            "x0 must be a dict that names the unknowns, such as {x: 1, y: 3}, unless the equations "
            "are a Function"
        )
    return tuple(symbols) if np.ndim(start) else symbols.pop()
