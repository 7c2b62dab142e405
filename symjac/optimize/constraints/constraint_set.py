"""All the constraints of a problem, as one vector function with limits."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import sympy as sp

from symjac.errors import InputError, SymjacError
from symjac.optimize.constraints.binding import Binder, get_array_shapes
from symjac.optimize.constraints.block import Block, BlockStack
from symjac.optimize.constraints.constraint import (
    Inequality,
    ParsedConstraint,
    format_entry,
    format_expression,
    parse_constraints,
    remove_column_axis,
    validate_limits,
)
from symjac.optimize.constraints.expression_cache import ExpressionKey, get_expression_cache
from symjac.optimize.constraints.sparse_kernel import HessianLayout
from symjac.optimize.linalg.hessian_operator import zero_nonfinite
from symjac.optimize.problem import Problem
from symjac.optimize.validation import Array, Mask


class _Rows(NamedTuple):
    """The rows of one `Inequality`: the first one's index, and their shape."""

    start: int
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.size)


class ConstraintSet:
    """`lower <= c(x) <= upper`, with the COO patterns of the derivatives of c.

    The Hessian pattern is a lower triangle, and may repeat an entry.
    """

    def __init__(self, constraints: Sequence[ParsedConstraint], binder: Binder) -> None:
        self._constraints = constraints
        self._inequalities = [x for constraint in constraints for x in constraint.inequalities]
        self._owners = [k for k, x in enumerate(constraints) for _ in x.inequalities]
        self._blocks: list[Block] = []
        self.size = 0
        rows = self._add_shared_block(binder)
        for k, inequality in enumerate(self._inequalities):
            if k not in rows:
                block = binder.bind(inequality.expr, inequality.values, self._get_label(k))
                rows[k] = _Rows(self._add_block(block), block.shape)
        self._rows = [rows[k] for k in range(len(rows))]
        self.lower, self.upper, self._signs = np.empty((3, self.size))
        for k, inequality in enumerate(self._inequalities):
            self._assign_limits(k, binder)
            if inequality.values:
                binder.validate_labels_used(list(inequality.values), self._get_label(k))
        binder.validate_data_used()
        self.is_equality = self.lower == self.upper
        function = self._blocks[0] if len(self._blocks) == 1 else BlockStack(self._blocks)
        self.jacobian_rows, self.jacobian_columns = function.jacobian_pattern
        self.hessian_pattern = function.hessian_pattern
        self.evaluate, self.evaluate_jacobian = function.evaluate, function.evaluate_jacobian
        self.evaluate_hessian = function.evaluate_hessian
        #: The layout of the latest problem, which the next reuses if its objective is the same.
        self.hessian_layout: HessianLayout | None = None

    def _add_shared_block(self, binder: Binder) -> dict[int, _Rows]:
        """Compile the scalars and columns together, so that they share subexpressions and calls.

        Return their rows by inequality, or {} if each needs a block of its own.
        """
        segment_counts = {
            k: count
            for k, x in enumerate(self._inequalities)
            if not x.values and (count := _count_segments(x.expr))
        }
        if not segment_counts:
            return {}
        exprs = [self._inequalities[k].expr for k in segment_counts]
        leaves = tuple(leaf for x in exprs for leaf in (x if type(x) is tuple else (x,)))
        try:
            block = binder.bind(leaves, {}, "a constraint")
        except SymjacError:  # A separate block raises it again, and names its constraint.
            return {}
        if block.has_rows:
            return {}
        rows, start, lengths = {}, self._add_block(block), iter(block.segment_lengths)
        for (k, count), expr in zip(segment_counts.items(), exprs, strict=True):
            length = sum(islice(lengths, count))
            rows[k] = _Rows(start, (length,) if type(expr) is tuple or expr.is_Matrix else ())
            start += length
        return rows

    def _add_block(self, block: Block) -> int:
        """Append the rows of `block`, and return the index of the first."""
        start, self.size = self.size, self.size + block.size
        self._blocks.append(block)
        return start

    def _assign_limits(self, index: int, binder: Binder) -> None:
        inequality, rows = self._inequalities[index], self._rows[index]
        lower, upper = inequality.lower, inequality.upper
        if type(lower) is not float or type(upper) is not float:
            label = self._get_label(index)
            lower, upper = (
                _evaluate_limit(limit, inequality, rows.shape, binder, label)
                for limit in (lower, upper)
            )
            validate_limits(lower, upper, label)
            lower, upper = lower.ravel(), upper.ravel()
        span = rows.span
        self.lower[span], self.upper[span], self._signs[span] = lower, upper, inequality.sign

    def _get_label(self, index: int) -> str:
        return f"constraints[{self._owners[index]}]"

    def compute_violations(self, values: Array) -> Array:
        """Return the distance of each of `values` from its limits."""
        return np.maximum(np.maximum(self.lower - values, values - self.upper), 0.0)

    @cached_property
    def is_analytic(self) -> Mask:
        """A mask of the rows whose block has neither a kink nor a jump."""
        flags = [block.desaturated.is_analytic for block in self._blocks]
        return np.repeat(flags, [block.size for block in self._blocks])

    @cached_property
    def has_kinks(self) -> bool:
        return not self.is_analytic.all()

    @cached_property
    def can_saturate(self) -> bool:
        return any(block.desaturated.can_saturate for block in self._blocks)

    def evaluate_term_magnitudes(self, x: Array) -> Array:
        """Return the sum of the magnitudes of the terms of each row, or 0 if that is not finite."""
        return zero_nonfinite(np.concatenate([b.evaluate_term_magnitudes(x) for b in self._blocks]))

    def evaluate_desaturated_gradient(self, x: Array, multipliers: Array) -> Array:
        """Return a gradient of Σ multipliers·c in which no term underflows."""
        gradient, start = np.zeros(x.size), 0
        for block in self._blocks:
            gradient += block.evaluate_desaturated_gradient(x, multipliers[start:][: block.size])
            start += block.size
        return gradient

    def split_multipliers(self, multipliers: Array) -> tuple[Any, ...]:
        """Return the multipliers of each constraint as given, in its shape and with its sign."""
        signed = multipliers * self._signs + 0.0  # The sum turns −0 into 0.
        parts = (
            signed[rows.span].reshape(rows.shape) if rows.shape else signed[rows.start]
            for rows in self._rows
        )
        return tuple(
            np.concatenate(list(islice(parts, len(inequalities))), axis=None)
            if is_group
            else next(parts)
            for inequalities, is_group in self._constraints
        )

    def describe_row(self, row: int) -> str:
        """Return the position and the text of the constraint that has `row`, and its entry."""
        index, rows = next(x for x in enumerate(self._rows) if 0 <= row - x[1].start < x[1].size)
        entry = format_entry(np.unravel_index(row - rows.start, rows.shape))
        text = format_expression(self._inequalities[index].source)
        return f"{self._get_label(index)} ({text}){entry}"


def build_constraint_set(constraints: Any, problem: Problem, data: Any) -> ConstraintSet:
    """Parse, compile and bind the argument `constraints`.

    SymPy relations are immutable, so the set is reused if it holds no parameter's value.
    """
    items = tuple(constraints) if isinstance(constraints, list | tuple) else (constraints,)
    cache, key = get_expression_cache(problem.compiled.kernel_cache), None
    if data is None and all(isinstance(item, sp.Rel) for item in items):
        key = ExpressionKey(items, get_array_shapes(problem))
        if isinstance(cached := cache.get(key), ConstraintSet):
            return cached
    binder = Binder(problem, data)
    constraint_set = ConstraintSet(parse_constraints(constraints), binder)
    if key is not None and not binder.has_read_values:
        cache.add(key, constraint_set)
    return constraint_set


def _count_segments(expr: Any) -> int:
    """Return the number of segments that `expr` adds to a list of outputs, or 0 if it cannot."""
    if type(expr) is tuple:
        counts = [0 if type(item) is tuple else _count_segments(item) for item in expr]
        return sum(counts) if all(counts) else 0
    if not isinstance(expr, sp.Expr):
        return 0
    if not expr.is_Matrix:
        return 1
    if expr.cols != 1:
        return 0
    return int(expr.rows) if isinstance(expr, sp.MatrixBase) else 1


def _evaluate_limit(
    limit: Any, inequality: Inequality, shape: tuple[int, ...], binder: Binder, label: str
) -> Array:
    """Return `limit` as an array of `shape`."""
    if isinstance(limit, sp.Basic | tuple):
        block = binder.bind(limit, inequality.values, label)
        if block.jacobian_pattern[0].size:
            raise InputError(
                f"{label} has the limit {format_expression(limit)}, which depends on the "
                "variables; subtract it from the expression, and use the limit 0"
            )
        limit = block.evaluate(binder.problem.x0).reshape(block.shape)
    try:
        return np.broadcast_to(remove_column_axis(limit) if len(shape) < 2 else limit, shape)
    except ValueError:
        raise InputError(
            f"{label} has shape {shape}, but its limit has shape {np.shape(limit)}"
        ) from None
