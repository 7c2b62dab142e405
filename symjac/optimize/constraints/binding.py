"""Compiles constraint expressions in a problem's variables, and finds their parameters' values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy as sp

from symjac.containers.labelled import read_labelled
from symjac.containers.matching import describe_nearest_labels, get_matcher
from symjac.errors import InputError
from symjac.frontend.convert_indexed import ARRAY_TYPES, get_declared_shape
from symjac.frontend.convert_scalar import iter_subexpressions
from symjac.frontend.signature import get_input_name
from symjac.function import Function
from symjac.optimize.bounds import Box, parse_bounds
from symjac.optimize.constraints.block import Block, find_variable
from symjac.optimize.constraints.constraint import get_expression
from symjac.optimize.constraints.expression_cache import ExpressionKey, get_expression_cache
from symjac.optimize.problem import Problem
from symjac.optimize.validation import Array
from symjac.runtime.array_conversion import as_real, raise_if_nan
from symjac.runtime.compiled import Compiled
from symjac.runtime.kernel_cache import KernelCache
from symjac.runtime.parameters import read_parameters
from symjac.runtime.row_indexes import merge_indexes
from symjac.transforms.definition import SourceDefinition

_MAX_CACHED_BOUNDS = 100
_PLAIN_LIMIT_TYPES = frozenset((float, int, type(None)))


@dataclass
class _CompiledExpression:
    model: KernelCache
    #: The latest block whose values are all scalars, after the shapes and values that it is for.
    scalar_binding: tuple[Any, Block] | None = None


def select_objective_data(compiled: Compiled, data: Any) -> Any:
    """Return the part of `data` that the objective `compiled` reads, or None if there is none."""
    if data is None or (container := read_labelled(data, "data")) is None:
        return data
    if not container.is_mapping:
        return data if compiled.parameters else None
    return (
        read_parameters(
            compiled.kernel_cache, container, "data", tuple(compiled.kernel_cache.signature.inputs)
        )[0]
        or None
    )


class Binder:
    """Builds the `Block` of an expression or a function, for `problem` and the user's `data`.

    A parameter's value comes from the constraint, or else the objective, or else `data`.
    """

    def __init__(self, problem: Problem, data: Any) -> None:
        self.problem = problem
        self._data = None if data is None else read_labelled(data, "data")
        self._used_symbols = list(problem.compiled.kernel_cache.signature.inputs)
        self._cache = get_expression_cache(problem.compiled.kernel_cache)
        #: Whether a block has read the value of a parameter.
        self.has_read_values = False

    def bind(self, expr: Any, own_values: Mapping[Any, Any], label: str) -> Block:
        """Return the block of `expr`, which is SymPy, a tuple of it, or a function."""
        if isinstance(expr, Function | Compiled):
            function = expr if isinstance(expr, Function) else expr.function
            bound_values = expr.values if isinstance(expr, Compiled) else {}
            own_values = {**bound_values, **own_values}
            if self._has_matching_variables(function, own_values):
                model = function.compile(self.problem.compiled.backend).kernel_cache
                return Block(model, self._collect_values(model, own_values, label), self.problem)
            expr = get_expression(function)
        expression_key = ExpressionKey(expr)
        compiled: _CompiledExpression = self._cache.get(expression_key) or self._cache.add(
            expression_key, self._compile(expr)
        )
        values = self._collect_values(compiled.model, own_values, label)
        if any(value.ndim for value in values.values()):
            return Block(compiled.model, values, self.problem)
        shapes = get_array_shapes(self.problem)
        key = shapes, [value.tobytes() for value in values.values()], list(values)
        binding = compiled.scalar_binding
        if binding is None or binding[0] != key:
            copies = {symbol: value.copy() for symbol, value in values.items()}
            binding = compiled.scalar_binding = key, Block(compiled.model, copies, self.problem)
        return binding[1]

    def validate_labels_used(self, labels: Sequence[Any], name: str) -> None:
        """Raise if one of `labels` names no parameter of the objective or of a bound block."""
        symbols = self._used_symbols
        for label in labels:
            if not any(get_matcher((symbol,)).resolve_label(label) for symbol in symbols):
                text = get_input_name(label)
                names = sorted(set(map(get_input_name, symbols)))
                raise InputError(
                    f"{name} gives {text}, which is not a parameter of the objective or of a "
                    f"constraint{describe_nearest_labels(text, names, 'parameters')}"
                )

    def validate_data_used(self) -> None:
        if self._data is not None and self._data.is_mapping:
            self.validate_labels_used(self._data.labels, "data")

    def _compile(self, expr: Any) -> _CompiledExpression:
        objective = self.problem.compiled
        variables = objective.variables
        # An array without a declared shape gets its rank from its reads, so it must have some.
        if shapeless := {x for x in variables if _is_shapeless(x)}:
            unused = shapeless.difference(
                x for x in iter_subexpressions([_to_basic(expr)]) if isinstance(x, ARRAY_TYPES)
            )
            variables = tuple(x for x in variables if x not in unused)
            if not variables:
                raise InputError(f"a constraint reads none of the variables of {objective.name}")
        formula = SourceDefinition(expr, variables)
        return _CompiledExpression(KernelCache(formula, "a constraint", objective.backend))

    def _has_matching_variables(self, function: Function, own_values: Mapping[Any, Any]) -> bool:
        """Return True if the point has all variables of `function`, and no unbound parameter."""
        problem = self.problem
        indices = problem.split_by_variable(np.arange(problem.x0.size, dtype=float))
        arrays = {x.args[0] for x in indices if not isinstance(x, ARRAY_TYPES) and x.args}
        return all(find_variable(x, indices) is not None for x in function.variables) and not any(
            x not in own_values and (x in arrays or find_variable(x, indices) is not None)
            for x in function.parameters
        )

    def _collect_values(
        self, model: KernelCache, own_values: Mapping[Any, Any], label: str
    ) -> dict[Any, Array]:
        signature, problem = model.signature, self.problem
        self._used_symbols += signature.inputs
        values: dict[Any, Any] = {}
        if own_values and (container := read_labelled(dict(own_values), "bind")):
            values = read_parameters(model, container, "bind", tuple(signature.inputs))[0]
        missing = tuple(symbol for symbol in signature.parameters if symbol not in values)
        if missing:
            shared = dict(
                zip(problem.kernel_cache.signature.inputs, problem.arguments, strict=True)
            )
            shared |= problem.data.columns if problem.data else {}
            values |= {symbol: shared[symbol] for symbol in missing if symbol in shared}
            missing = tuple(symbol for symbol in missing if symbol not in shared)
        if missing and self._data is not None:
            columns = read_parameters(model, self._data, "data", missing)[0]
            values |= columns
            missing = tuple(symbol for symbol in missing if symbol not in columns)
        if missing:
            name = get_input_name(missing[0])
            is_homonym = name in map(get_input_name, (*problem.slices, *shared))
            hint = f"; the objective's {name} has other assumptions, type or shape" * is_homonym
            raise InputError(
                f"{label} has the symbol {name}, which is not a variable of "
                f"{problem.compiled.name} and has no value{hint}; list it as a variable, pass "
                f"data={{{name}: value}}, or write symjac.Constraint(relation).bind({name}=value)"
            )
        if not values:
            return values
        self.has_read_values = True
        merge_indexes({get_input_name(x): value for x, value in values.items()}, problem.indexes)
        arrays = {x: as_real(value, get_input_name(x)) for x, value in values.items()}
        for symbol, array in arrays.items():
            raise_if_nan(np.atleast_1d(array), get_input_name(symbol))
        return arrays


def get_box(bounds: Any, problem: Problem) -> Box | None:
    """Return `parse_bounds(bounds, problem)`, from the cache for a short list of plain pairs."""
    is_plain = type(bounds) is list and len(bounds) <= _MAX_CACHED_BOUNDS
    if not is_plain or not all(
        type(pair) is tuple and _PLAIN_LIMIT_TYPES.issuperset(map(type, pair)) for pair in bounds
    ):
        return parse_bounds(bounds, problem)
    cache = get_expression_cache(problem.compiled.kernel_cache)
    key = ExpressionKey("bounds", tuple(bounds), get_array_shapes(problem))
    box: Box | None = cache.get(key) or cache.add(key, parse_bounds(bounds, problem))
    return box


def get_array_shapes(problem: Problem) -> tuple[tuple[int, ...], ...]:
    """Return the shape of each array variable."""
    arrays = [x for x in problem.compiled.variables if isinstance(x, ARRAY_TYPES)]
    return tuple(map(problem.call.get_variable_shape, arrays))


def _is_shapeless(variable: Any) -> bool:
    return isinstance(variable, ARRAY_TYPES) and get_declared_shape(variable) is None


def _to_basic(expr: Any) -> Any:
    if isinstance(expr, tuple):
        return sp.Basic(*map(_to_basic, expr))
    return expr if isinstance(expr, sp.Basic) else sp.S.Zero
