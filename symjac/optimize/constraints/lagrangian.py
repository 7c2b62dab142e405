"""`lagrangian`: an objective and its constraints as one symbolic function."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import sympy as sp

from symjac.errors import InputError, InputTypeError
from symjac.frontend.array_comprehension import EntrywiseArray
from symjac.frontend.convert_scalar import iter_subexpressions
from symjac.frontend.signature import as_sympy, get_input_name
from symjac.function import Function
from symjac.optimize.constraints.constraint import (
    Inequality,
    get_expression,
    parse_constraints,
    remove_column_axis,
)
from symjac.runtime.compiled import Compiled

_MULTIPLIER_NAMES = ("lambda", "mu", "nu")


def lagrangian(f: Function | Compiled, constraints: Any) -> Function | Compiled:
    """Return f + Σ λₖ·(lhs − rhs), as a function of the variables and then the multipliers.

    `constraints` is as in `minimize`, and the multipliers match `result.multipliers`: `lambda_1`
    for the first constraint, an array if that is a vector. With two different limits, rhs is the
    upper one where λₖ > 0 and otherwise the lower one. If `f` or a constraint has bound
    parameters, the result is a `Compiled` with their values, whose `function` has them as symbols.
    """
    if not isinstance(f, Function | Compiled):
        raise InputTypeError(
            f"expected a Function or a Compiled, not {type(f).__name__}; wrap a SymPy expression "
            "as symjac.Function(expr, variables)"
        )
    function = f if isinstance(f, Function) else f.function
    if not function.formula.has_one_output:
        raise InputError(
            f"lagrangian needs exactly one output, but {f.name} has shape {function.shape}"
        )
    parsed = parse_constraints(constraints)
    values = _collect_bindings(f, [x for constraint in parsed for x in constraint.inequalities])
    (objective,) = _list_pieces(get_expression(function))
    objective = _get_entry(objective, (0,) * len(_get_shape(objective)))
    pieces = [[_list_pieces(x.expr) for x in constraint.inequalities] for constraint in parsed]
    limits = [
        y for constraint in parsed for x in constraint.inequalities for y in (x.lower, x.upper)
    ]
    roots = [objective, *function.variables, *limits, *(z for x in pieces for y in x for z in y)]
    used_names = _collect_names(roots)
    stem = next(
        name
        for name in _iter_names(_MULTIPLIER_NAMES)
        if used_names.isdisjoint(f"{name}_{k + 1}" for k in range(len(parsed)))
    )
    index_names = (name for name in _iter_names("ijk") if name not in used_names)
    indices = [sp.Symbol(name, integer=True) for name in itertools.islice(index_names, 8)]
    multipliers, terms = [], [objective]
    for k, (constraint, grouped_pieces) in enumerate(zip(parsed, pieces, strict=True)):
        shapes = [_get_shape(piece) for group in grouped_pieces for piece in group]
        is_flat = constraint.is_group or len(shapes) > 1
        shape = (sum(map(math.prod, shapes)),) if is_flat else shapes[0]
        name = f"{stem}_{k + 1}"
        multiplier = sp.IndexedBase(name, shape=shape) if shape else sp.Symbol(name)
        multipliers.append(multiplier)
        offset = 0
        for inequality, group in zip(constraint.inequalities, grouped_pieces, strict=True):
            terms += _build_terms(
                inequality, group, multiplier, offset if is_flat else None, indices
            )
            offset += sum(math.prod(_get_shape(piece)) for piece in group)
    result = Function(sp.Add(*terms), [*function.variables, *multipliers], name="L")
    return _bind_parameters(result, values) if values else result


def _build_terms(
    inequality: Inequality, pieces: list[Any], multiplier: Any, offset: Any, indices: list[Any]
) -> Iterator[Any]:
    """Yield the terms of `inequality`. With an `offset`, its multipliers are a part of a vector."""
    limits, start = (inequality.lower, inequality.upper), 0
    has_explicit_limit = any(isinstance(x, np.ndarray | sp.MatrixBase | tuple) for x in limits)
    for piece in pieces:
        shape = _get_shape(piece)
        ranges = [(index, 0, length - 1) for index, length in zip(indices, shape, strict=False)]
        positions: Any = [tuple(indices[: len(shape)])]
        if has_explicit_limit or isinstance(piece, sp.MatrixBase | sp.NDimArray):
            if not all(sp.S(length).is_Integer for length in shape):
                raise InputError(
                    f"a constraint of symbolic shape {shape} has an array of numbers as a limit; "
                    "for lagrangian, make that limit a symbolic array"
                )
            ranges, positions = [], np.ndindex(*map(int, shape))
        for position in positions:
            flat_index = start + sum(i * math.prod(shape[k + 1 :]) for k, i in enumerate(position))
            if offset is not None:
                weight = multiplier[offset + flat_index]
            else:
                weight = multiplier[position] if position else multiplier
            limit_position = (flat_index,) if len(pieces) > 1 else position
            lower, upper = (_get_limit_entry(limit, limit_position) for limit in limits)
            signed_weight = int(inequality.sign) * weight
            limit = _select_limit(lower, upper, signed_weight)
            term = weight * (int(inequality.sign) * (_get_entry(piece, position) - limit))
            yield sp.Sum(term, *ranges) if ranges else term
        start += math.prod(shape)


def _select_limit(lower: Any, upper: Any, weight: Any) -> Any:
    finite_limits = list(dict.fromkeys(x for x in (lower, upper) if not x.is_infinite))
    if len(finite_limits) < 2:
        return finite_limits[0] if finite_limits else sp.S.Zero
    return sp.Piecewise((upper, weight > 0), (lower, True))


def _get_limit_entry(limit: Any, position: tuple[Any, ...]) -> Any:
    """Return the entry of `limit` that broadcasts to `position`."""
    if isinstance(limit, np.ndarray):
        limit = remove_column_axis(limit) if len(position) < 2 else limit
    shape = _get_shape(limit)
    trailing_position = position[len(position) - len(shape) :]
    entry = _get_entry(
        limit, tuple(0 if n == 1 else i for i, n in zip(trailing_position, shape, strict=True))
    )
    # An integer keeps `sympy.solve` exact.
    return as_sympy(int(entry) if isinstance(entry, float) and entry.is_integer() else entry)


def _list_pieces(expr: Any) -> list[Any]:
    """Return the scalars and arrays whose concatenation is `expr`."""
    if isinstance(expr, Function | Compiled):
        expr = get_expression(expr if isinstance(expr, Function) else expr.function)
    if not isinstance(expr, tuple):
        return [as_sympy(expr)]
    if any(isinstance(item, sp.MatrixExpr) for item in expr):
        return list(map(as_sympy, expr))
    return [sp.ImmutableDenseNDimArray(expr)]


def _get_shape(expr: Any) -> tuple[Any, ...]:
    """Return the shape of `expr`, in which a column is a vector."""
    if isinstance(expr, sp.MatrixExpr):
        return tuple(expr.shape[:1] if expr.cols == 1 else expr.shape)
    return tuple(expr.shape) if isinstance(expr, sp.NDimArray | EntrywiseArray | np.ndarray) else ()


def _get_entry(expr: Any, position: tuple[Any, ...]) -> Any:
    if isinstance(expr, sp.MatrixExpr):
        return expr[(*position, 0)[:2]]
    return expr[position] if position else expr


def _collect_names(roots: Sequence[Any]) -> set[str]:
    nodes = iter_subexpressions(root for root in roots if isinstance(root, sp.Basic))
    return {node.name for node in nodes if isinstance(node, sp.Symbol | sp.MatrixSymbol)}


def _iter_names(stems: Sequence[str]) -> Iterator[str]:
    yield from stems
    yield from (f"{stems[0]}{k}" for k in itertools.count(1))


def _collect_bindings(f: Function | Compiled, inequalities: list[Inequality]) -> dict[str, Any]:
    """Return the bound values by name. The Lagrangian has one symbol for each, so one value."""
    sources = [(f, {}), *((x.expr, x.values) for x in inequalities)]
    values: dict[str, Any] = {}
    for expr, own_values in sources:
        bound = expr.values if isinstance(expr, Compiled) else {}
        by_name = {get_input_name(label): x for label, x in (*bound.items(), *own_values.items())}
        for name, value in by_name.items():
            if not np.array_equal(values.setdefault(name, value), value):
                raise InputError(
                    f"the objective and the constraints bind {name} to different values; for "
                    "lagrangian, give each its own symbol"
                )
    return values


def _bind_parameters(function: Function, values: dict[str, Any]) -> Compiled:
    compiled = function.bind(values)
    inputs = compiled.kernel_cache.signature.inputs
    for symbol, value in compiled.values.items():
        # A `MatrixSymbol` with one column also takes an array with two axes.
        rank = 2 if isinstance(symbol, sp.MatrixSymbol) else len(inputs[symbol].axes)
        if value.ndim > rank:
            raise InputError(
                f"{get_input_name(symbol)} has shape {value.shape}, which repeats a constraint for "
                "each row; for lagrangian, write that constraint as a symjac.vector"
            )
    return compiled
