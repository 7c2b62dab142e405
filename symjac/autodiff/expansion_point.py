"""Parse the expansion point of a Taylor polynomial, and evaluate nodes exactly at that point."""

import math
from collections.abc import Mapping, Sequence
from itertools import islice, product
from typing import Any

import sympy as sp

from symjac.containers.labelled import convert_to_python
from symjac.containers.matching import ArrayEntries, read_variables
from symjac.errors import InputError
from symjac.frontend.convert_indexed import (
    ARRAY_TYPES,
    get_array_input,
    get_declared_shape,
    get_entry_symbol,
    get_entry_symbols,
    get_fixed_shape,
)
from symjac.frontend.convert_matrix import MatrixAlgebra
from symjac.frontend.convert_scalar import Converter
from symjac.frontend.signature import Signature, as_sympy, format_names, get_input_name
from symjac.ir.affine import get_integer_value
from symjac.ir.builder import Graph, get_exact_value
from symjac.ir.gather_scatter import build_take, rebuild_node, stack_entries
from symjac.ir.node import Node, toposort_nodes
from symjac.ir.op import Kind, Trait
from symjac.ir.ops import ADD, CONST, DIV, NUMBER, TRUTH, WHERE
from symjac.rewrite.collect_terms import TermCollector

# A value for each input node of the variables.
type Point = dict[Node, Node]
# SymPy evaluates a constant as a tree, so larger ones stay in the graph, which has CSE.
_MAX_CONSTANT_SIZE = 40


def normalize_point(variables: Sequence[Any], at: Any) -> Any:
    """Return a copy of `at` as a dict by variable, or as nested tuples in the variables' order."""
    if (labelled := read_variables(at, variables, "at")) is None:
        return _convert_to_tuples(convert_to_python(at))
    values = [x.values if isinstance(x, ArrayEntries) else x for x in labelled[1]]
    return dict(zip(variables, _convert_to_tuples(convert_to_python(values)), strict=True))


def _convert_to_tuples(value: Any) -> Any:
    if value is None:
        raise InputError("at has a masked or missing value; fill it")
    return tuple(map(_convert_to_tuples, value)) if isinstance(value, list) else value


def convert_point(g: Graph, signature: Signature, at: Any) -> Point:
    """Convert `at`, a result of `normalize_point`, to a node for each variable input."""
    converter, variables = Converter(g), signature.variables
    point: Point = {}
    for variable, value in zip(variables, _split_by_variable(variables, at), strict=True):
        point |= _convert_variable_value(converter, variable, value)
    variable_nodes = {*point, *filter(None, map(g.inputs.get, variables))}
    for node in toposort_nodes(point.values()):
        if node in variable_nodes:
            raise InputError(
                f"at holds the variable {get_input_name(node.symbol)}; use another symbol"
            )
        if not _is_finite_real(node):
            raise InputError(f"at must be finite and real, but it holds {get_exact_value(node)}")
    return {leaf: point[leaf] for leaf in signature.point.blocks.values()}


def _flatten_tuples(at: Any) -> list[Any]:
    if not isinstance(at, tuple):
        return [at]
    return [entry for part in at for entry in _flatten_tuples(part)]


def _count_entries(variable: Any) -> int | None:
    """Return the number of entries of `variable`, or None if its shape is symbolic."""
    shape = get_fixed_shape(variable) if isinstance(variable, ARRAY_TYPES) else ()
    return None if shape is None else math.prod(shape)


def _split_by_variable(variables: Sequence[Any], at: Any) -> list[Any]:
    """Return the part of `at` that belongs to each of `variables`."""
    names = format_names(variables)
    if isinstance(at, Mapping):
        return [at[variable] for variable in variables]
    if len(variables) == 1 or (not isinstance(at, tuple) and at == 0):
        return [at] * len(variables)
    entries, counts = _flatten_tuples(at), [_count_entries(variable) for variable in variables]
    if None not in counts and len(entries) == sum(filter(None, counts)):
        remaining = iter(entries)
        return [tuple(islice(remaining, count)) for count in counts]
    if isinstance(at, tuple) and len(at) == len(variables):
        return list(at)
    raise InputError(
        f"at has {len(entries)} values, which do not fit the variables ({names}); "
        "give one for each entry, or a mapping from variable to value"
    )


def _convert_variable_value(converter: Converter, variable: Any, value: Any) -> Point:
    g, entries = converter.g, [as_sympy(entry) for entry in _flatten_tuples(value)]
    if not isinstance(variable, ARRAY_TYPES):
        if len(entries) != 1:
            raise InputError(f"at has {len(entries)} values for the one variable {variable}")
        return {g.inputs[variable]: converter.convert_scalar(entries[0])}
    leaf = g.inputs.get(variable)
    shape = get_declared_shape(variable) or ()
    axes = leaf.axes if leaf else tuple(g.make_fresh_index(g.const(int(n))) for n in shape)
    # After `specialize`, the axes have fixed lengths although the declared shape is symbolic.
    lengths = [length for axis in axes if (length := get_integer_value(axis.size)) is not None]
    if len(entries) == 1 and (entries[0].is_Matrix or isinstance(entries[0], sp.IndexedBase)):
        array_node = _convert_array_value(converter, variable, entries[0], axes)
    elif not isinstance(value, tuple):
        array_node = converter.convert_scalar(entries[0])
    elif len(lengths) == len(axes) and len(entries) == math.prod(lengths):
        entry_nodes = dict(
            zip(product(*map(range, lengths)), map(converter.convert_scalar, entries), strict=True)
        )
        if not leaf:
            return {
                g.inputs[get_entry_symbol(variable, index)]: node
                for index, node in entry_nodes.items()
            }
        array_node = stack_entries(g, entry_nodes, axes)
    else:
        raise InputError(
            f"at has {len(entries)} values for {variable}, whose shape is {shape}; where a size "
            "is symbolic, give one number or an array symbol"
        )
    if leaf:
        return {leaf: array_node}
    return {
        g.inputs[entry]: build_take(
            g, array_node, dict(zip(axes, map(g.const, index), strict=True))
        )
        for index, entry in get_entry_symbols(variable).items()
    }


def _convert_array_value(
    converter: Converter, variable: Any, array: Any, axes: tuple[Any, ...]
) -> Node:
    """Return the node of the SymPy `array`, indexed by the `axes` of `variable`."""
    if isinstance(array, ARRAY_TYPES):
        node = get_array_input(converter, array, len(get_declared_shape(array) or axes))
        array_axes = node.axes
    else:
        node, *matrix_axes = MatrixAlgebra(converter, converter.root_scope).convert_matrix(array)
        array_axes = tuple(filter(None, matrix_axes))
    is_declared = not isinstance(array, sp.IndexedBase) or array.shape is not None
    if is_declared and [axis.size for axis in array_axes] != [axis.size for axis in axes]:
        raise InputError(f"at has shape {array.shape}, but {variable} has shape {variable.shape}")
    return build_take(converter.g, node, dict(zip(array_axes, axes, strict=True)))


def _is_constant(node: Node | None) -> bool:
    return node is not None and node.op in (CONST, NUMBER)


def _is_finite_real(node: Node) -> bool:
    if node.op is CONST:
        return type(node.value) is not float or math.isfinite(node.value)
    if node.op is not NUMBER:
        return True
    value = node.expr
    return not value.has(sp.nan, sp.zoo, sp.oo, -sp.oo) and value.is_extended_real is not False


class PointEvaluator:
    """A memoised exact evaluator of nodes at `point`.

    `active` holds the evaluated nodes that depend on the variables. If `preserve_steps` is true, a
    step function whose operand is exactly zero is left unevaluated.
    """

    def __init__(self, g: Graph, point: Point, preserve_steps: bool = False) -> None:
        self.g, self.preserve_steps = g, preserve_steps
        self.node_values: dict[Node, Node | None] = {}
        self.active = set(point)
        self._sizes: dict[Node, int] = {}
        self._collector = TermCollector(g, ())
        self.node_values |= zip(point, self.evaluate_nodes(list(point.values())), strict=True)

    def evaluate_nodes(self, roots: Sequence[Node]) -> list[Node | None]:
        """Return the value of each of `roots`, or None where it is not finite and real."""
        cache, pending = self.node_values, list(roots)
        while pending:
            node = pending.pop()
            if node in cache:
                continue
            if missing := [arg for arg in node.args if arg not in cache]:
                pending += [node, *missing]
            elif not self.active.isdisjoint(node.args):
                self.active.add(node)
                cache[node] = self._evaluate_node(node)
            elif node.args and all(_is_constant(cache[arg]) for arg in node.args):
                cache[node] = self._evaluate_node(node)
            else:
                cache[node] = node if _is_finite_real(node) else None
        return [cache[root] for root in roots]

    def get_live_operand_indices(self, node: Node) -> Sequence[int]:
        """Return the indices of the operands that affect `node`, omitting an untaken branch."""
        condition = self.node_values[node.args[0]] if node.op is WHERE else None
        if condition and condition.op is TRUTH:
            return [1 if condition.value else 2]
        return range(len(node.args))

    def _evaluate_node(self, node: Node) -> Node | None:
        g, live_indices = self.g, self.get_live_operand_indices(node)
        args = tuple(filter(None, (self.node_values[node.args[k]] for k in live_indices)))
        if len(args) < len(live_indices) or (node.op is DIV and args[1] is g.zero):
            return None
        if len(args) < len(node.args):
            return args[0]
        if self.preserve_steps and Trait.STEP in node.op.traits and args[0] is g.zero:
            return node
        if node.op.kind is not Kind.ELEMENTWISE or not all(map(_is_constant, args)):
            value = rebuild_node(g, node, args)
            if node.op is ADD and self._collector.is_identically_zero(
                value
            ):  # such as x - a at x = a
                return g.zero
            return value
        size = 1 + sum(self._sizes.get(arg, 1) for arg in args)
        if size > _MAX_CONSTANT_SIZE:
            return g.make_node(node.op, args)
        try:
            value = rebuild_node(g, node, args)
        except ZeroDivisionError:
            return None
        if value.args and node.op.closed_form:  # SymPy reduces 2·π/2 - π to zero.
            exact = node.op.closed_form(*map(get_exact_value, args))
            if node.op.is_boolean:
                return {sp.true: g.true, sp.false: g.false}.get(exact, value)
            value = g.convert_number(exact)
        if value.op is NUMBER:
            self._sizes[value] = size
        return value if _is_finite_real(value) else None
