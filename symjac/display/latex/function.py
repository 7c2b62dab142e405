"""Typesets a function: in closed form if it fits, else with named subexpressions or by entry."""

import math
from collections.abc import Iterable
from typing import Any

import sympy as sp

from symjac.autodiff.jacobian import Mode
from symjac.display.latex.left_hand_side import LatexLhsFormatter
from symjac.display.latex.line_breaking import (
    DEFAULT_WIDTH,
    Equation,
    EquationLayout,
    Paragraph,
    format_math_mode,
)
from symjac.display.latex.printer import PLACEHOLDER, ExpressionPrinter
from symjac.display.latex.subexpressions import (
    ExportedArray,
    SubexpressionExporter,
    count_tree_nodes,
    select_subexpressions,
)
from symjac.display.latex.symbol_names import NameTable
from symjac.display.latex.text_metrics import estimate_size
from symjac.display.text import is_small_graph
from symjac.errors import InputTypeError
from symjac.ir.affine import get_integer_value
from symjac.ir.block_tensor import BlockKey, Tensor
from symjac.ir.node import Node, toposort_nodes
from symjac.ir.ops import ADD, DIV, MUL, POW, TAKE
from symjac.symbolic.export_scalar import export_shape
from symjac.transforms.closed_form import is_row_jacobian
from symjac.transforms.definition import Derivative
from symjac.transforms.taylor import TaylorPolynomial
lazy from symjac.function import Function

# Maximum tree size of a closed form, at a finite width and at an infinite width.
_MAX_CLOSED_FORM_NODES, _MAX_UNLIMITED_WIDTH_NODES = 1500, 20_000
# A graph up to this size is printed in the form that sympy.diff produces.
_MAX_SMALL_GRAPH_NODES = 80
_MAX_SUBEXPRESSION_SIZE = 60
_MAX_MATRIX_DIMENSION, _MAX_UNROLLED_DIMENSION = 30, 6
_NOTEBOOK_WIDTH, _MAX_NOTEBOOK_NODES = 520.0, 1500


def format_function_latex(
    f: Function, *, row: bool = False, width: float = DEFAULT_WIDTH, **unknown_options: Any
) -> str:
    reject_unknown_options("latex", unknown_options, "row and width")
    return format_math_mode(build_function_paragraphs(f, row=row, width=width))


def reject_unknown_options(
    method: str, unknown_options: Iterable[str], supported_options: str
) -> None:
    for name in unknown_options:
        raise InputTypeError(f"{method} has no option {name}; it takes {supported_options}")


def build_function_paragraphs(f: Function, *, row: bool, width: float) -> list[Paragraph]:
    typesetter = FunctionTypesetter(f, width)
    typesetter.add_function(f, row=row)
    return typesetter.layout.finalize_paragraphs()


def format_notebook_latex(f: Function) -> str | None:
    """Return the LaTeX of `f` for a notebook, or None to fall back to the plain repr.

    The fallback is for functions that would be slow to typeset or too long to read.
    """
    if not is_small_graph(f, _MAX_NOTEBOOK_NODES):
        return None
    return rf"$\displaystyle {format_function_latex(f, width=_NOTEBOOK_WIDTH)}$"


class FunctionTypesetter:
    """Typesets functions that share their symbols into one `EquationLayout`."""

    def __init__(self, f: Function, width: float) -> None:
        signature = f.formula.signature
        self.names = NameTable(
            [*f.variables, *f.parameters, *(x for x in signature.inputs if isinstance(x, sp.Basic))]
        )
        self.printer = ExpressionPrinter(self.names)
        self.printer.constants = set(f.parameters)
        self.lhs = LatexLhsFormatter(self.printer)
        self.layout = EquationLayout(self.printer, width)
        # A left-hand side cannot be broken, and can contain two variables.
        for variable in f.variables:
            if estimate_size(self.printer.to_latex(variable)).width > 0.45 * self.layout.width:
                self.layout.add_abbreviation(variable)

    def add_function(
        self,
        f: Function,
        *,
        row: bool = False,
        heading: str = "",
        left: str = "",
        is_main: bool = True,
    ) -> None:
        """Add `f`. A non-empty `left` replaces its name, and its entries are then numbered."""
        row = row and isinstance(f.formula, Derivative) and f.formula.kind == "gradient"
        name = left or self.lhs.format_lhs(f)
        if (right := self.get_single_line_form(f, name, row)) is not None:
            self.layout.add_paragraph(heading, [Equation(name, right)], is_main)
            return
        tensor = f.formula.get_tensor(Mode.SHARED)
        if len(toposort_nodes(tensor.blocks.values())) <= _MAX_SMALL_GRAPH_NODES:
            tensor = f.formula.get_tensor(Mode.CLOSED)
        exporter = SubexpressionExporter(f.formula, tensor.graph)
        definitions, tensor = self._extract_subexpressions(f, exporter, tensor)
        right = self._export_single_expression(exporter, tensor, row)
        if right is not None and (not tensor.dims or self.layout.fits_on_line(name, right)):
            self.layout.add_paragraph(heading, [Equation(name, right)], is_main)
        else:
            self._add_entries(f, exporter, tensor, heading, left, is_main)
        if definitions:
            self.layout.add_paragraph("where", self.build_definitions(exporter, definitions))

    def get_single_line_form(self, f: Function, left: str, row: bool = False) -> Any:
        """Return the closed form of `f` if it fits on one line after `left`, otherwise None."""
        max_nodes = (
            _MAX_UNLIMITED_WIDTH_NODES if self.layout.width == math.inf else _MAX_CLOSED_FORM_NODES
        )
        # SHARED is checked first because it is cheap to compute at any size.
        for mode in (Mode.SHARED, Mode.CLOSED):
            tensor = f.formula.get_tensor(mode)
            if (
                count_tree_nodes(tensor.blocks.values(), max_nodes) > max_nodes
                or _compute_depth(tensor) > _MAX_SUBEXPRESSION_SIZE
            ):
                return None
        right = self._export_single_expression(
            SubexpressionExporter(f.formula, tensor.graph), tensor, row
        )
        return right if right is not None and self.layout.fits_on_line(left, right) else None

    def _export_single_expression(
        self, exporter: SubexpressionExporter, tensor: Tensor, row: bool
    ) -> Any:
        """Return `tensor` as one expression or LaTeX matrix, or None to list its entries."""
        row = (row and len(tensor.dims) == 1) or is_row_jacobian(exporter.formula)
        if len(tensor.dims) > 2:
            return None
        shape = export_shape(exporter.graph, tensor.dims)
        max_dimension = math.inf if self.layout.width == math.inf else _MAX_MATRIX_DIMENSION
        if tensor.is_scalarized and max(shape, default=0) > max_dimension:
            return None
        if not tensor.is_scalarized and not exporter.is_unrolled:
            # One formula per block is more informative than a list of its entries.
            if any(len(dim) > 1 for dim in tensor.dims):
                return None
            (array,) = exporter.export_arrays([_get_block_and_axes(tensor, (0,) * len(shape))])
            if array.limits and not _is_unrollable(shape):
                return None
        expr = exporter.export_tensor(tensor, row)
        return self.printer.to_latex(expr) if isinstance(expr, sp.MatrixBase) else expr

    def _extract_subexpressions(
        self, f: Function, exporter: SubexpressionExporter, tensor: Tensor
    ) -> tuple[dict[Node, Node], Tensor]:
        # The powers of a Taylor polynomial stay inline; only its coefficients are extracted.
        inline_nodes = set(f.formula.signature.point.blocks.values())
        if isinstance(f.formula, TaylorPolynomial):
            for node in toposort_nodes(tensor.blocks.values()):
                if not node.free and not inline_nodes.isdisjoint(node.args):
                    inline_nodes.add(node)
        outputs = set(tensor.blocks.values())

        def should_extract(node: Node, use_count: int, node_count: int) -> bool:
            is_long = node_count > _MAX_SUBEXPRESSION_SIZE and (
                use_count > 1 or node not in outputs
            )
            is_product = node.op in (MUL, DIV) or (
                node.op is POW and get_integer_value(node.args[1])
            )
            is_simple = node.op is ADD or not any(
                arg.args and arg.op is not TAKE for arg in node.args
            )
            if is_product:
                min_node_count = 8
            elif is_simple:
                min_node_count = 5
            else:
                min_node_count = 2
            is_repeated = node_count >= min_node_count and (use_count - 1) * node_count > 7
            if node.free and exporter.is_unrolled:
                return False
            return node not in inline_nodes and (is_long or is_repeated)

        selected = select_subexpressions(
            [tensor.blocks[key] for key in _get_distinct_keys(f, tensor)], should_extract
        )
        stem = self.names.reserve_stem(*"zwuvs") if selected else ""
        definitions, tensor = exporter.extract_subexpressions(
            tensor, {x: f"z{k}" for k, x in enumerate(selected, 1)}
        )
        for k, placeholder in enumerate(definitions, 1):
            self.register_placeholder(
                placeholder, stem if len(selected) == 1 else f"{stem}_{{{k}}}"
            )
        return definitions, tensor

    def register_placeholder(
        self, placeholder: Node, tex: str, template: str = PLACEHOLDER
    ) -> None:
        """Print `placeholder` as `tex`, subscripted by any indices, inside `template`."""
        symbol = placeholder.symbol
        self.names.latex_by_symbol[symbol] = template.replace(PLACEHOLDER, tex)
        self.printer.name_templates[symbol] = (tex, template)

    def build_definitions(
        self, exporter: SubexpressionExporter, definitions: dict[Node, Node]
    ) -> list[Equation]:
        arrays = exporter.export_arrays(
            [(body, placeholder.axes) for placeholder, body in definitions.items()]
        )
        return [
            self.build_equation(placeholder.symbol, array)
            for placeholder, array in zip(definitions, arrays, strict=True)
        ]

    def build_equation(self, symbol: Any, array: ExportedArray, note: str = "") -> Equation:
        self.layout.indices.update(limit[0] for limit in array.limits)
        left = (
            self.printer.format_entry(symbol, array.indices)
            if array.limits
            else self.printer.to_latex(symbol)
        )
        return Equation(left, array.expr, note=note)

    def _add_entries(
        self,
        f: Function,
        exporter: SubexpressionExporter,
        tensor: Tensor,
        heading: str,
        left: str,
        is_main: bool,
    ) -> None:
        """Add one equation for each distinct nonzero block of `tensor`."""
        keys = _get_distinct_keys(f, tensor)
        equations = []
        arrays = exporter.export_arrays([_get_block_and_axes(tensor, key) for key in keys])
        for key, array in zip(keys, arrays, strict=True):
            self.layout.indices.update(limit[0] for limit in array.limits)
            if (
                array.limits
                or not tensor.get_block_axes(key)
                or any(len(dim) > 1 for dim in tensor.dims)
            ):
                name = self.lhs.format_entry(f, tensor, key, array.limits, left)
            else:
                name = left or self.lhs.format_lhs(f)
            equations.append(
                Equation(name, array.expr, note=self.printer.format_ranges(array.limits))
            )
        name = left or self.lhs.format_without_arguments(f)
        if not equations:
            self.layout.add_paragraph(heading, [Equation(name, "0")], is_main)
            return
        if any(len(dim) > 1 for dim in tensor.dims):
            nonzero_count = len(_get_nonzero_keys(tensor))
            nonzero = " nonzero" if nonzero_count < math.prod(map(len, tensor.dims)) else ""
            symmetric = ", which is symmetric," if len(keys) < nonzero_count else ""
            prefix = f"{heading} the" if heading else "The"
            heading = f"{prefix}{nonzero} entries of ${name}${symmetric} are"
        self.layout.add_paragraph(heading, equations, is_main)


def _is_unrollable(shape: tuple[Any, ...]) -> bool:
    return all(isinstance(length, int) and length <= _MAX_UNROLLED_DIMENSION for length in shape)


def _compute_depth(tensor: Tensor) -> int:
    depths: dict[Node, int] = {}
    for node in toposort_nodes(tensor.blocks.values()):
        depths[node] = 1 + max((depths[arg] for arg in node.args), default=0)
    return max(depths.values(), default=0)


def _get_block_and_axes(tensor: Tensor, key: BlockKey) -> tuple[Node, Any]:
    return tensor.blocks.get(key, tensor.graph.zero), tensor.get_block_axes(key)


def _get_nonzero_keys(tensor: Tensor) -> list[BlockKey]:
    return sorted(key for key, block in tensor.blocks.items() if block is not tensor.graph.zero)


def _get_distinct_keys(f: Function, tensor: Tensor) -> list[BlockKey]:
    """Return the keys of the nonzero blocks; for a Hessian, only the upper triangle."""
    half = len(tensor.dims) // 2
    is_symmetric = isinstance(f.formula, Derivative) and f.formula.kind == "hessian"
    return [
        key for key in _get_nonzero_keys(tensor) if not is_symmetric or key[:half] <= key[half:]
    ]
