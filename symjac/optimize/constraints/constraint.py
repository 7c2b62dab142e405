"""`Constraint`, and the parser that reads it and SymPy relations as limits on an expression."""

import math
import textwrap
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import sympy as sp

from symjac.containers.labelled import read_labelled
from symjac.errors import InputError, InputTypeError
from symjac.frontend.array_comprehension import Entrywise, EntrywiseArray
from symjac.frontend.convert_scalar import iter_subexpressions
from symjac.function import Function
from symjac.runtime.array_conversion import as_real
from symjac.runtime.compiled import Compiled
from symjac.transforms.definition import SourceDefinition

_MAX_DISPLAYED_NODES, _MAX_DISPLAYED_WIDTH = 40, 80
# The limits on lhs − rhs, by `rel_op`.
_RELATION_LIMITS = frozendict(
    {"==": (0.0, 0.0)}
    | dict.fromkeys(("<=", "<"), (-math.inf, 0.0))
    | dict.fromkeys((">=", ">"), (0.0, math.inf))
)


class Constraint:
    """The constraint `lower <= expr <= upper`, on each entry of `expr`.

    Args:
        expr: An expression, an array, a vector of symbolic length, a matrix expression, a list, a
            `Function` or a `Compiled`. It may also be a relation, which takes no limits.
        lower, upper: A number, an array that broadcasts to the shape of `expr`, an expression in
            parameters, or None for no limit. Equal limits make an equality.
    """

    def __init__(self, expr: Any, lower: Any = None, upper: Any = None) -> None:
        self.expr = tuple(expr) if isinstance(expr, list) else expr
        self.lower, self.upper = lower, upper
        #: The values from `bind`, by symbol or by name.
        self.values: Mapping[Any, Any] = frozendict()
        _parse_item(self, "Constraint")

    def bind(self, values: Any = None, /, **named: Any) -> Constraint:
        """Return this constraint with values for its parameters, by symbol or by name.

        A value with one extra leading axis repeats the constraint for each of its rows.
        """
        container = read_labelled({} if values is None else values, "bind's argument")
        if container is None:
            raise InputTypeError(
                f"bind takes a mapping or a table, and keywords, not a {type(values).__name__}"
            )
        by_label = dict(zip(container.labels, container.read_all(), strict=True)) | named
        replaced_names = set(map(str, by_label))
        kept = {key: value for key, value in self.values.items() if str(key) not in replaced_names}
        bound = Constraint(self.expr, self.lower, self.upper)
        bound.values = frozendict(kept | by_label)
        return bound

    def __repr__(self) -> str:
        limits = {"lower": self.lower, "upper": self.upper}
        arguments = [f"{name}={limit}" for name, limit in limits.items() if limit is not None]
        bound = f".bind({', '.join(f'{key}=...' for key in self.values)})" if self.values else ""
        return f"Constraint({', '.join([format_expression(self.expr), *arguments])}){bound}"


class Inequality(NamedTuple):
    """`lower <= expr <= upper`, where `expr` is SymPy, a tuple of it, a `Function` or a `Compiled`.

    A limit is a float, an array or a SymPy expression. `sign` is -1 if `expr` is the right-hand
    side of the relation `source`, which reverses the sign of its multiplier.
    """

    expr: Any
    lower: Any
    upper: Any
    source: Any
    sign: float = 1.0
    values: Mapping[Any, Any] = frozendict()


class ParsedConstraint(NamedTuple):
    """One item of `constraints`. If `is_group`, its multipliers are concatenated in a vector."""

    inequalities: list[Inequality]
    is_group: bool


def parse_constraints(constraints: Any, name: str = "constraints") -> list[ParsedConstraint]:
    """Read one constraint, a list or tuple of them, or None."""
    if constraints is None:
        return []
    if not isinstance(constraints, list | tuple):
        return [_parse_item(constraints, name)]
    return [_parse_item(item, f"{name}[{k}]") for k, item in enumerate(constraints)]


def _parse_item(item: Any, label: str) -> ParsedConstraint:
    if isinstance(item, sp.Rel):
        return ParsedConstraint([_parse_relation(item, label)], False)
    if isinstance(item, Constraint):
        inequalities, is_group = _parse_constraint(item, label)
        if item.values:
            inequalities = [x._replace(values={**item.values, **x.values}) for x in inequalities]
        return ParsedConstraint(inequalities, is_group)
    if isinstance(item, sp.And | list | tuple):
        members = item.args if isinstance(item, sp.And) else item
        parsed = [_parse_item(member, f"an item of {label}") for member in members]
        if not parsed:
            raise InputError(f"{label} is empty; leave it out")
        return ParsedConstraint([x for member in parsed for x in member.inequalities], True)
    raise _create_item_error(item, label)


def _parse_relation(relation: Any, label: str) -> Inequality:
    if relation.rel_op not in _RELATION_LIMITS:
        raise InputError(
            f"{label} is {format_expression(relation)}, which excludes a set of measure zero; "
            "choose one side, as in x >= y + margin"
        )
    (lower, upper), (lhs, rhs) = _RELATION_LIMITS[relation.rel_op], relation.args
    if isinstance(lhs, sp.IndexedBase) or isinstance(rhs, sp.IndexedBase):
        lhs, rhs = expand_array(lhs), expand_array(rhs)
    # A number becomes a limit, so relations that differ only in it share their kernels.
    if rhs.is_Number:
        limit = _convert_number(rhs, label)
        return Inequality(lhs, limit + lower, limit + upper, relation)
    if lhs.is_Number:
        limit = _convert_number(lhs, label)
        return Inequality(rhs, limit - upper, limit - lower, relation, -1.0)
    if isinstance(rhs, sp.logic.boolalg.Boolean) and not rhs.is_Symbol:
        raise InputTypeError(f"{label} compares conditions; compare numbers, as in Eq(x, y)")
    if lhs.is_Matrix != rhs.is_Matrix:
        if rhs.is_Matrix:
            return Inequality(rhs, lhs - upper, lhs - lower, relation, -1.0)
        return Inequality(lhs, rhs + lower, rhs + upper, relation)
    return Inequality(lhs - rhs, lower, upper, relation)


def _convert_number(number: Any, label: str) -> float:
    if not math.isfinite(value := float(number)):
        raise InputError(f"{label} compares with {number}; use a finite number")
    return value


def _parse_constraint(constraint: Constraint, label: str) -> ParsedConstraint:
    expr, has_limits = constraint.expr, not (constraint.lower is None is constraint.upper)
    if _is_condition(expr[0] if isinstance(expr, tuple) and expr else expr):
        parsed = _parse_item(expr, label)
        if has_limits:
            raise InputError(
                f"{label} has both a relation and limits; write Constraint(x + y, upper=1) or "
                "Constraint(x + y <= 1)"
            )
        return parsed
    accepted_types = sp.Basic | sp.MatrixBase | sp.NDimArray | np.ndarray | tuple
    if not isinstance(expr, accepted_types | Function | Compiled):
        raise InputTypeError(
            f"{label} takes a SymPy expression, a list of them, a Function or a Compiled, not "
            f"{type(expr).__name__}"
        )
    if not has_limits:
        raise InputError(f"{label} needs lower, upper or both; for an equality, lower=0, upper=0")
    lower = _convert_limit(constraint.lower, -math.inf, f"the lower limit of {label}")
    upper = _convert_limit(constraint.upper, math.inf, f"the upper limit of {label}")
    if not isinstance(lower, sp.Basic) and not isinstance(upper, sp.Basic):
        validate_limits(lower, upper, label)
    return ParsedConstraint([Inequality(freeze_expression(expr), lower, upper, expr)], False)


def _is_condition(expr: Any) -> bool:
    is_boolean = isinstance(expr, sp.logic.boolalg.Boolean | bool | np.bool_)
    return is_boolean and not isinstance(expr, sp.Symbol)


def freeze_expression(expr: Any) -> Any:
    """Return `expr` in a hashable form: tuples for lists and arrays, and immutable matrices."""
    if isinstance(expr, sp.MatrixBase):
        return expr.as_immutable()
    if isinstance(expr, np.ndarray | sp.NDimArray):
        expr = expr.tolist()
    if isinstance(expr, list | tuple | sp.Tuple):
        return tuple(map(freeze_expression, expr))
    return expand_array(expr)


def get_expression(function: Function) -> Any:
    """Return the formula of `function` in hashable form, as the user wrote it if they did."""
    formula = function.formula
    return freeze_expression(
        formula.expr if isinstance(formula, SourceDefinition) else function.expr
    )


def expand_array(expr: Any) -> Any:
    """Return the comprehension of the entries of `expr` if it is an `IndexedBase`, else `expr`."""
    if not isinstance(expr, sp.IndexedBase):
        return expr
    if expr.shape is None:
        raise InputError(f"the array {expr} needs a shape: IndexedBase('{expr}', shape=(n,))")
    # The names contain a space, so that they differ from any size in the shape.
    limits = [(sp.Symbol(f"i {k}", integer=True), 0, n - 1) for k, n in enumerate(expr.shape)]
    comprehension = Entrywise if len(limits) <= 2 else EntrywiseArray
    return comprehension(expr[tuple(limit[0] for limit in limits)], *limits)


def _convert_limit(limit: Any, default: float, name: str) -> Any:
    if limit is None:
        return default
    if isinstance(limit, list | tuple):
        limit = [default if entry is None else entry for entry in limit]
        if any(getattr(entry, "free_symbols", None) for entry in limit):
            return sp.ImmutableMatrix([sp.sympify(entry, strict=True) for entry in limit])
    if getattr(limit, "free_symbols", None):
        return freeze_expression(limit)
    array = as_real(limit, name)
    return array if array.ndim else float(array)


def validate_limits(lower: Any, upper: Any, label: str) -> None:
    """Raise `InputError` unless some number lies between each pair of limits."""
    try:
        # A column and a vector are equivalent.
        lowers, uppers = np.broadcast_arrays(*(remove_column_axis(x) for x in (lower, upper)))
    except ValueError:
        raise InputError(
            f"the limits of {label} have the shapes {np.shape(lower)} and {np.shape(upper)}, which "
            "do not broadcast"
        ) from None
    is_invalid = ~(lowers <= uppers) | (lowers == math.inf) | (uppers == -math.inf)
    if is_invalid.any():
        index = np.unravel_index(is_invalid.argmax(), is_invalid.shape)
        raise InputError(
            f"{label} has lower={lowers[index]:g} and upper={uppers[index]:g}"
            f"{format_entry(index)}, which no number satisfies; lower must be at most upper, with "
            "None for an open side"
        )


def remove_column_axis(limit: Any) -> Any:
    return limit[:, 0] if np.shape(limit)[1:] == (1,) else limit


def format_entry(index: tuple[Any, ...]) -> str:
    """Return the phrase that names the entry at `index`, or "" for a scalar."""
    return f" at entry {list(map(int, index))}" if index else ""


def _create_item_error(item: Any, label: str) -> InputError | InputTypeError:
    if isinstance(item, bool | np.bool_ | sp.logic.boolalg.BooleanAtom):
        return InputError(
            f"{label} is already {item}. Python's == compares structure, so write "
            "sympy.Eq(x*y, 1); for a vector, write symjac.Constraint(v, lower=0, upper=0). SymPy "
            "also decides a relation from assumptions such as positive=True; then write "
            "symjac.Constraint(x, lower=0)"
        )
    if isinstance(item, sp.Contains):
        return InputError(
            f"{label} is {format_expression(item)}, but constraints take no sets; for an interval, "
            "write symjac.Constraint(expr, lower=0, upper=1), or pass bounds"
        )
    if _is_condition(item):
        return InputError(
            f"{label} has the operator {type(item).__name__}, but constraints combine only with "
            "And; solve one problem for each alternative"
        )
    if isinstance(item, sp.Expr | sp.MatrixBase | sp.NDimArray | Function | Compiled):
        return InputTypeError(
            f"{label} is {format_expression(item)}, which has no limits; write sympy.Eq(expr, 0), "
            "expr >= 0 or symjac.Constraint(expr, lower=0, upper=1)"
        )
    return InputTypeError(
        f"{label} must be a SymPy relation such as x + y <= 1, or a symjac.Constraint, not "
        f"{type(item).__name__}"
    )


def format_expression(expr: Any) -> str:
    """Return a short description of `expr`. A large one is not printed, which walks a tree."""
    if isinstance(expr, Function | Compiled):
        return f"the function {expr.name}"
    if isinstance(expr, sp.IndexedBase):
        return str(expr)
    frozen = freeze_expression(expr)
    roots = frozen if isinstance(frozen, tuple) else (frozen,)
    nodes = iter_subexpressions(root for root in roots if isinstance(root, sp.Basic))
    if any(count > _MAX_DISPLAYED_NODES for count, _ in enumerate(nodes)):
        return "a long expression"
    return textwrap.shorten(str(expr), _MAX_DISPLAYED_WIDTH, placeholder=" ...")
