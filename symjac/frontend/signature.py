"""Conversion of a user's expression and variables to tensors and a signature."""

import math
import numbers
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import sympy as sp
from sympy.core.function import AppliedUndef
from sympy.matrices.expressions.matexpr import MatrixElement

from symjac.errors import InputError, InputTypeError
from symjac.frontend import convert_function  # noqa: F401  (registers its conversions)
from symjac.frontend.array_comprehension import EntrywiseArray
from symjac.frontend.convert_indexed import (
    ARRAY_TYPES,
    AxisLength,
    DynamicIndexError,
    OutOfRangeRead,
    get_array_input,
    get_declared_shape,
    get_entry_symbols,
    get_fixed_shape,
    infer_shapes,
)
from symjac.frontend.convert_matrix import MatrixAlgebra, convert_comprehension_term
from symjac.frontend.convert_scalar import Converter
from symjac.gc_pause import pause_gc
from symjac.ir.affine import to_affine_form
from symjac.ir.block_tensor import BlockKey, Segment, Tensor, make_dense_tensor, make_scalar_tensor
from symjac.ir.builder import Graph
from symjac.ir.instrumentation import compiler_pass
from symjac.ir.node import Index, Node, toposort_nodes
from symjac.ir.ops import INPUT

# Small arrays that are only read at fixed positions compile best as separate scalars.
MAX_SCALARIZED_SIZE = 10_000
_MAX_DISPLAYED_NAMES = 12


@dataclass(frozen=True, eq=False)
class Signature:
    """The inputs of a function, shared with its derivatives."""

    variables: tuple[Any, ...]
    # The variables' input nodes, laid out as in a point.
    point: Tensor
    # Every other input by symbol, sizes included.
    inputs: Mapping[Any, Node]

    @cached_property
    def sizes(self) -> frozenset[Node]:
        """The inputs whose values can be inferred from the shapes of arrays."""
        arrays = [*self.point.blocks.values(), *self.inputs.values()]
        affine_sizes = [to_affine_form(axis.size) for array in arrays for axis in array.axes]
        known: set[Node] = set()
        for _ in affine_sizes:
            for affine_size in affine_sizes:
                unknown = [atom for atom in affine_size if atom and atom not in known]
                if len(unknown) == 1 and unknown[0].op is INPUT:
                    known.update(unknown)
        return frozenset(known)

    @cached_property
    def parameters(self) -> tuple[Any, ...]:
        symbols = (symbol for symbol, node in self.inputs.items() if node not in self.sizes)
        return tuple(sorted(symbols, key=get_input_name))


def get_input_name(symbol: Any) -> str:
    """Return the user-facing name of the input `symbol`."""
    if isinstance(symbol, AxisLength):
        return symbol.name
    return str(symbol.name if isinstance(symbol, (sp.Symbol, *ARRAY_TYPES)) else symbol)


def format_names(symbols: Sequence[Any]) -> str:
    """Return the names of `symbols`, comma-separated and truncated for an error message."""
    names = ", ".join(map(get_input_name, symbols[:_MAX_DISPLAYED_NAMES]))
    return f"{names}, ..." if len(symbols) > _MAX_DISPLAYED_NAMES else names


@pause_gc()
@compiler_pass
def convert_definition(
    expr: Any, variables: tuple[Any, ...], is_single: bool
) -> tuple[Tensor, Signature]:
    """Convert `expr` in a new graph. Return its value and its signature."""
    tentative_arrays = {v for v in variables if isinstance(v, ARRAY_TYPES) and _is_scalarizable(v)}
    shapes: dict[Any, tuple[Any, ...]] = {}
    while True:
        converter = Converter(Graph())
        converter.variables, converter.tentative_arrays, converter.inferred_shapes = (
            frozenset(variables),
            tentative_arrays,
            shapes,
        )
        converter.scalarized_arrays = {array: [] for array in tentative_arrays}
        for variable in variables:
            if array := _get_parent_array(variable):
                converter.scalarized_arrays.setdefault(array, []).append(variable)
        try:
            # Convert the variables first: node ids decide the order of terms in sums.
            for variable in variables:
                if not isinstance(variable, ARRAY_TYPES):
                    converter.convert_scalar(variable)
            value = _convert_output(converter, expr)
        except DynamicIndexError as error:
            tentative_arrays.remove(error.args[0])
            continue
        if shapes:
            break
        # Convert once more if any shape can be inferred.
        shapes = infer_shapes(value)
        if not shapes:
            break
    point = _convert_point(converter, variables, is_single)
    return value, make_signature(variables, point, value)


def make_signature(variables: tuple[Any, ...], point: Tensor, value: Tensor) -> Signature:
    """Return the signature whose other inputs are the graph's inputs outside `point`."""
    leaves = set(point.blocks.values())
    inputs = {symbol: node for symbol, node in value.graph.inputs.items() if node not in leaves}
    entries = [
        symbol
        for symbol in inputs
        if isinstance(symbol, OutOfRangeRead) or _get_parent_array(symbol)
    ]
    used = set(toposort_nodes(value.blocks.values())) if entries else set()
    for symbol in entries:
        if inputs[symbol] not in used:
            del inputs[symbol]
        elif isinstance(symbol, OutOfRangeRead):
            raise symbol.error
    nodes = value.graph.node_table.values() if value.graph.slot_count else ()
    for node in toposort_nodes(index.size for index in nodes if isinstance(index, Index)):
        if node in leaves:
            raise InputError(
                f"{get_input_name(node.symbol)} is a size or a limit, so not a variable"
            )
    _validate_unique_names(variables, inputs, value)
    return Signature(variables, point, inputs)


def _validate_unique_names(
    variables: Sequence[Any], inputs: Mapping[Any, Node], value: Tensor
) -> None:
    """Raise InputError if an unused variable has the same name as one of `inputs`."""
    names = {get_input_name(symbol) for symbol in inputs if not isinstance(symbol, sp.Dummy)}
    if not names:
        return
    for variable in variables:
        if get_input_name(variable) in names and not isinstance(variable, sp.Dummy):
            used = {
                node.symbol for node in toposort_nodes(value.blocks.values()) if node.op is INPUT
            }
            if variable not in used | {_get_parent_array(symbol) for symbol in used}:
                raise InputError(
                    f"two different symbols are named {get_input_name(variable)}: the variable and "
                    "the one in the expression differ in their assumptions, type or shape; "
                    "use the same symbol for both"
                )


def list_variables(variables: Any) -> tuple[tuple[Any, ...], bool]:
    """Return `variables` as a flat tuple, and whether it was a single variable, not a list."""
    if isinstance(variables, set | frozenset | sp.FiniteSet):
        raise InputTypeError("a set of variables has no order; pass a list")
    is_single = not isinstance(variables, sp.MatrixBase | sp.NDimArray | sp.Tuple) and (
        isinstance(variables, sp.Basic | str) or not hasattr(variables, "__iter__")
    )
    if isinstance(variables, sp.NDimArray | np.ndarray):
        variables = sp.flatten(variables)
    flat_variables: list[Any] = []
    for variable in [variables] if is_single else variables:
        is_nested = isinstance(variable, list | tuple | sp.MatrixBase | sp.NDimArray | np.ndarray)
        flat_variables += list_variables(variable)[0] if is_nested else [variable]
    if not flat_variables:
        raise InputError("a function needs at least one variable")
    seen = set()
    for variable in flat_variables:
        if not _is_variable(variable):
            actual = repr(variable) if isinstance(variable, str) else type(variable).__name__
            raise InputTypeError(
                "a variable must be a symbol, an array, an entry such as w[0], or q(t); "
                f"got {actual}"
            )
        if variable in seen:
            raise InputError(f"the variable {get_input_name(variable)} is listed more than once")
        seen.add(variable)
    for variable in flat_variables:
        if _get_parent_array(variable) in seen:
            raise InputError(
                f"{variable} is listed both by itself and in {_get_parent_array(variable)}"
            )
    return tuple(flat_variables), is_single


def _is_variable(variable: Any) -> bool:
    if isinstance(variable, (sp.Symbol, *ARRAY_TYPES)):
        return True
    if isinstance(variable, sp.Derivative):
        variable = variable.expr
    return isinstance(variable, AppliedUndef) or _get_parent_array(variable) is not None


def _get_parent_array(entry: Any) -> Any:
    """Return the array of `entry` if it is a read at constant indices, else None."""
    if isinstance(entry, sp.Indexed | MatrixElement):
        array, *position = entry.args
        if isinstance(array, ARRAY_TYPES) and all(
            index.is_Integer and index >= 0 for index in position
        ):
            return array
    return None


def _is_scalarizable(array: Any) -> bool:
    shape = get_fixed_shape(array)
    return shape is not None and math.prod(shape) <= MAX_SCALARIZED_SIZE


def _convert_point(converter: Converter, variables: tuple[Any, ...], is_single: bool) -> Tensor:
    g = converter.g
    leaves: list[Node | dict[BlockKey, Node]] = []
    for variable in variables:
        if variable in converter.tentative_arrays:
            leaves.append(
                {
                    key: converter.get_input(entry)
                    for key, entry in get_entry_symbols(variable).items()
                }
            )
        elif not isinstance(variable, ARRAY_TYPES):
            leaves.append(converter.convert_scalar(variable))
        elif get_declared_shape(variable) or variable in g.inputs:
            leaves.append(get_array_input(converter, variable))
        else:
            raise InputError(
                f"the variable {variable} needs a shape: IndexedBase('{variable}', shape=(n,))"
            )
    return build_input_tensor(g, leaves, is_single)


def build_input_tensor(
    g: Graph, inputs: Sequence[Node | dict[BlockKey, Node]], is_single: bool
) -> Tensor:
    """Return `inputs` as a tensor: in its own shape if `is_single`, else flat and concatenated.

    A scalarized array is passed as a dict of its entries.
    """
    first = inputs[0]
    if is_single and isinstance(first, dict):
        return Tensor(g, tuple(((),) * (last + 1) for last in max(first, default=(-1,))), first)
    leaves = [leaf for x in inputs for leaf in (x.values() if isinstance(x, dict) else [x])]
    if is_single:
        return make_dense_tensor(g, leaves[0], leaves[0].axes)
    segments = tuple(leaf.axes for leaf in leaves)
    return Tensor(g, (segments,), {(k,): leaf for k, leaf in enumerate(leaves)})


def as_sympy(value: Any) -> Any:
    """Return `value`, a SymPy object or a number, as SymPy. Strings are never parsed."""
    if isinstance(value, sp.Poly):
        return value.as_expr()
    if isinstance(value, sp.Basic | sp.MatrixBase):
        return value
    if isinstance(value, numbers.Number) and not isinstance(value, bool):
        return sp.sympify(value, strict=True)
    remedy = "; build it from SymPy symbols" if isinstance(value, str | bytes) else ""
    raise InputTypeError(f"expected a SymPy expression, but got {type(value).__name__}{remedy}")


def _convert_output(converter: Converter, expr: Any) -> Tensor:
    g = converter.g
    if isinstance(expr, sp.NDimArray) and 0 in expr.shape:  # SymPy cannot list it
        return Tensor(g, tuple(((),) * int(length) for length in expr.shape), {})
    if isinstance(expr, np.ndarray | sp.NDimArray):
        expr = expr.tolist()
    if isinstance(expr, sp.MatrixBase):
        if expr.cols == 1:
            dims = (((),) * expr.rows,)
            entries = {position[:1]: entry for position, entry in sorted(expr.todok().items())}
        else:
            dims = tuple(((),) * size for size in expr.shape)
            entries = dict(sorted(expr.todok().items()))
        return Tensor(
            g,
            dims,
            {key: _convert_numeric_output(converter, entry) for key, entry in entries.items()},
        )
    if isinstance(expr, list | tuple | sp.Tuple):
        return _convert_output_list(converter, expr)
    expr = as_sympy(expr)
    if isinstance(expr, EntrywiseArray):
        return make_dense_tensor(
            g, *convert_comprehension_term(converter, converter.root_scope, expr)
        )
    if not expr.is_Matrix:
        return make_scalar_tensor(g, _convert_numeric_output(converter, expr))
    node, row, column = MatrixAlgebra(converter, converter.root_scope).convert_matrix(expr)
    if column is None:
        return make_scalar_tensor(g, node) if row is None else make_dense_tensor(g, node, (row,))
    return Tensor(g, (((row,) if row else (),), ((column,),)), {(0, 0): node})


def _convert_output_list(converter: Converter, items: Any) -> Tensor:
    """Concatenate the scalars and columns in `items` to a vector, or stack nested lists."""
    if not len(items):
        raise InputError("a function needs at least one output")
    outputs = [_convert_output(converter, item) for item in items]
    if any(isinstance(item, list | tuple | sp.Tuple) for item in items):
        if len({output.dims for output in outputs}) > 1 or not outputs[0].is_scalarized:
            raise InputError("nested lists of outputs must all have one length")
        blocks = {
            (k, *key): x for k, output in enumerate(outputs) for key, x in output.blocks.items()
        }
        return Tensor(converter.g, (((),) * len(outputs), *outputs[0].dims), blocks)
    segments: list[Segment] = []
    blocks = {}
    for output in outputs:
        if len(output.dims) > 1:
            raise InputError("a list of outputs holds scalars and columns, not wider matrices")
        for key, block in output.blocks.items():
            blocks[(len(segments) + sum(key),)] = block
        segments += output.dims[0] if output.dims else [()]
    return Tensor(converter.g, (tuple(segments),), blocks)


def _convert_numeric_output(converter: Converter, expr: Any) -> Node:
    node = converter.convert_scalar(expr)
    if node.op.is_boolean:
        raise InputTypeError(
            f"a {type(expr).__name__} is a condition, not a number; for an equation, pass lhs - rhs"
        )
    return node


class AuxiliarySymbol(NamedTuple):
    """The symbol of a compiler-generated input, such as a direction or a batch of an input."""

    role: str
    key: Hashable = None

    def __str__(self) -> str:
        return self.role
