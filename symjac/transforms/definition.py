"""Function definitions: a source expression or a transformation, converted to IR on demand."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, Literal

import sympy as sp
from sympy.matrices.expressions.matexpr import MatrixElement

from symjac.autodiff import (
    convert_derivative,  # noqa: F401  (registers its conversion)
    jacobian,
)
from symjac.autodiff.jacobian import Mode
from symjac.errors import InputError, OutOfRangeError
from symjac.frontend.convert_function import validate_parameter_independence
from symjac.frontend.convert_indexed import get_entry_symbols
from symjac.frontend.convert_scalar import Converter
from symjac.frontend.signature import (
    Signature,
    build_input_tensor,
    convert_definition,
    format_names,
    get_input_name,
    list_variables,
)
from symjac.gc_pause import pause_gc
from symjac.ir.affine import get_integer_value
from symjac.ir.block_tensor import BlockKey, Dimension, Tensor, make_scalar_tensor
from symjac.ir.builder import Graph
from symjac.ir.node import Node
from symjac.rewrite.array_reads import has_unproven_reads
from symjac.rewrite.stabilize import stabilize_tensor
lazy from symjac.symbolic.static_bounds import validate_static_bounds


class FunctionDefinition(ABC):
    """An unnamed function. The nodes of `signature` are valid in the graph of every tensor."""

    signature: Signature
    # The block layout of the output, known without building the tensor.
    dims: tuple[Dimension, ...]
    # Whether closed forms are unrolled into entries even where the graph has array nodes.
    is_unrolled = False
    # Inputs that are laid out as block tensors. Kernels take them before the signature's inputs.
    tensor_arguments: tuple[Tensor, ...] = ()

    def __init__(self) -> None:
        self._tensors: dict[Mode, Tensor] = {}

    def get_tensor(self, mode: Mode) -> Tensor:
        """Return the IR of the output for `mode`, built on first use and then cached."""
        if mode not in self._tensors:
            with pause_gc():
                if mode is not Mode.NUMERIC:
                    self.validate_closed_form(mode)
                self._tensors.setdefault(mode, self.build_tensor(mode))
        return self._tensors[mode]

    @abstractmethod
    def build_tensor(self, mode: Mode) -> Tensor:
        """Build the IR of the output for `mode`, without caching."""

    @abstractmethod
    def collect_reads(self, mode: Mode) -> Tensor:
        """Return a scalar that performs every array read in the source, under its guards.

        Bounds are checked on this. A derivative drops some reads, and moves others away from
        their guards. The scalar has no block if every read is known to be in range.
        """

    def validate_closed_form(self, mode: Mode, wrt: Iterable[Node] = ()) -> None:
        """Raise for a read that is always out of range, if the closed form could drop its term.

        Reads of the parameters other than `wrt` stay as in the source expression, unless unrolled.
        """
        parameters = () if self.is_unrolled else self.signature.inputs.values()
        variables = self.signature.point.blocks.values()
        validate_static_bounds(self.collect_reads(mode), variables, {*parameters} - {*wrt})

    def create_empty_reads(self) -> Tensor:
        return Tensor(self.signature.point.graph, (), {})

    @property
    def has_one_output(self) -> bool:
        return Tensor(self.signature.point.graph, self.dims, {}).has_one_entry


class SourceDefinition(FunctionDefinition):
    """The source expression `expr`, as a function of `variables`."""

    def __init__(self, expr: Any, variables: Any) -> None:
        super().__init__()
        self.variables, self.is_single_variable = list_variables(variables)
        self.unstabilized_tensor, self.signature = convert_definition(
            expr, self.variables, self.is_single_variable
        )
        self.dims = self.unstabilized_tensor.dims
        self.expr = _freeze_expression(expr)

    def build_tensor(self, mode: Mode) -> Tensor:
        return stabilize_tensor(self.unstabilized_tensor, numeric=mode is Mode.NUMERIC)

    def validate_closed_form(self, mode: Mode, wrt: Iterable[Node] = ()) -> None:
        """Do nothing: the source expression drops no term."""

    def collect_reads(self, mode: Mode) -> Tensor:
        value = self.get_tensor(mode)
        if not has_unproven_reads(value):
            return self.create_empty_reads()
        graph = value.graph.fork()
        block_sums = (
            graph.sum_over(block, value.get_block_axes(key)) for key, block in value.blocks.items()
        )
        return make_scalar_tensor(graph, graph.add(block_sums))


def _freeze_expression(expr: Any) -> Any:
    """Return an immutable copy of `expr`, unaffected by later mutation of a list or matrix."""
    if isinstance(expr, sp.MatrixBase):
        return expr.as_immutable()
    if isinstance(expr, sp.NDimArray) and 0 in expr.shape:  # SymPy's `tolist` fails on it.
        return sp.ImmutableDenseNDimArray([], expr.shape)
    if isinstance(expr, sp.NDimArray) or not isinstance(expr, sp.Basic):
        expr = expr.tolist() if hasattr(expr, "tolist") else expr
    return (
        tuple(map(_freeze_expression, expr)) if isinstance(expr, list | tuple | sp.Tuple) else expr
    )


type DerivativeKind = Literal["partial", "gradient", "jacobian", "hessian"]


class Derivative(FunctionDefinition):
    """A derivative of `parent` with respect to the symbols `wrt`, by default its variables."""

    def __init__(self, parent: FunctionDefinition, kind: DerivativeKind, wrt: Any = None) -> None:
        super().__init__()
        self.parent, self.kind = parent, kind
        self.signature, self.is_unrolled = parent.signature, parent.is_unrolled
        self.wrt: tuple[Any, ...] | None = None
        self.is_single_wrt = False
        if wrt is not None:
            self.wrt, self.is_single_wrt = _normalize_wrt(wrt)
        if self.wrt:
            validate_parameter_independence(self.wrt, self.signature.parameters)
        wrt_inputs = self.get_wrt_inputs(self.signature.point.graph)
        self._entry_index = self._find_entry_index()
        wrt_dims = () if self._entry_index else wrt_inputs.dims
        if kind == "gradient":
            self.dims = wrt_dims
        elif kind == "hessian":
            self.dims = wrt_inputs.dims + wrt_dims
        else:
            self.dims = parent.dims + wrt_dims

    @property
    def wrt_argument(self) -> Any:
        """The constructor's `wrt` argument: None, one symbol or a tuple of symbols."""
        return self.wrt[0] if self.wrt and self.is_single_wrt else self.wrt

    def build_tensor(self, mode: Mode) -> Tensor:
        value = self.parent.get_tensor(mode)
        graph = value.graph.fork()
        wrt_inputs = self.get_wrt_inputs(graph)
        if self.kind in ("gradient", "hessian"):
            gradient = jacobian.gradient(graph, value, wrt_inputs, mode)
            if self.kind == "gradient":
                return gradient
            return jacobian.hessian(graph, gradient, wrt_inputs, mode)
        derivative = jacobian.jacobian(graph, value, wrt_inputs, mode)
        if self._entry_index:
            converter = Converter(graph)
            positions = [converter.convert_scalar(index) for index in self._entry_index]
            return jacobian.select_wrt_entry(graph, derivative, positions)
        return derivative

    def validate_closed_form(self, mode: Mode, wrt: Iterable[Node] = ()) -> None:
        super().validate_closed_form(
            mode, self.get_wrt_inputs(self.signature.point.graph).blocks.values()
        )

    def collect_reads(self, mode: Mode) -> Tensor:
        reads = self.parent.collect_reads(mode)
        if not self._entry_index:
            return reads
        graph = reads.graph.fork()
        array = self.get_wrt_inputs(graph)
        positions = [Converter(graph).convert_scalar(index) for index in self._entry_index]
        entry = jacobian.select_wrt_entry(graph, array, positions)
        return make_scalar_tensor(
            graph, graph.add((reads.as_scalar(graph), entry.as_scalar(graph)))
        )

    def _get_input_node(self, symbol: Any) -> Node | None:
        return self.signature.point.graph.inputs.get(symbol)

    def _find_entry_index(self) -> tuple[Any, ...]:
        """Return the index if `wrt` is one entry of an array input node, or else ()."""
        if not self.wrt or self._get_input_node(self.wrt[0]):
            return ()
        if not isinstance(self.wrt[0], sp.Indexed | MatrixElement):
            return ()
        array, *indices = self.wrt[0].args
        axes = self.signature.point.graph.inputs[array].axes
        for index, axis in zip(indices, axes, strict=False):
            size = get_integer_value(axis.size)
            if not index.is_Integer:
                raise InputError(
                    f"{self.wrt[0]} has a symbolic index; take the derivative by {array} "
                    "and index its expr"
                )
            if index < 0 or (size is not None and index >= size):
                raise OutOfRangeError(f"{self.wrt[0]} is outside {array}")
        return tuple(indices[: len(axes)])

    def get_wrt_inputs(self, graph: Graph) -> Tensor:
        """Return the input nodes to differentiate with respect to, in the layout of `wrt`."""
        if self.wrt is None:
            return self.signature.point
        leaves: list[Node | dict[BlockKey, Node]] = []
        for symbol in self.wrt:
            if leaf := self._get_input_node(symbol):
                leaves.append(leaf)
            elif symbol in self.signature.variables:  # An unrolled array.
                leaves.append(
                    {key: graph.inputs[entry] for key, entry in get_entry_symbols(symbol).items()}
                )
            elif (
                self.is_single_wrt
                and symbol.args
                and (leaf := self._get_input_node(symbol.args[0]))
            ):
                leaves.append(leaf)
            else:
                raise self._create_unknown_symbol_error(symbol)
        for size in self.signature.sizes:
            if size in leaves:
                raise InputError(
                    f"{get_input_name(size.symbol)} is a size, which has no derivative"
                )
        return build_input_tensor(graph, leaves, self.is_single_wrt)

    def _create_unknown_symbol_error(self, symbol: Any) -> InputError:
        if symbol.args and self._get_input_node(symbol.args[0]):
            return InputError(
                f"take the derivative by {symbol} alone, or by all of {symbol.args[0]}"
            )
        names = format_names([*self.signature.variables, *self.signature.parameters])
        return InputError(
            f"{get_input_name(symbol)} is not one of the variables and parameters ({names})"
        )


def _normalize_wrt(wrt: Any) -> tuple[tuple[Any, ...], bool]:
    """Return the symbols in `wrt`, and whether it is one symbol rather than a sequence."""
    if isinstance(wrt, sp.Indexed | MatrixElement):
        return (wrt,), True
    return list_variables(wrt)
