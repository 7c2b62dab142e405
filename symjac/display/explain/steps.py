"""Records and setup shared by the explanation methods."""

from typing import Any, NamedTuple

from symjac.autodiff.jacobian import Mode
from symjac.display.latex.subexpressions import SubexpressionExporter
from symjac.ir.block_tensor import Tensor
from symjac.transforms.definition import Derivative
lazy from symjac.function import Function


class Row(NamedTuple):
    """One equation, with its left-hand side in LaTeX and in plain text."""

    left_latex: str
    left_text: str
    expr: Any
    rule: str = ""


class Section(NamedTuple):
    title: str
    rows: list[Row]


class Differentiation(NamedTuple):
    """The derivative of `value`, the tensor of `operand`, with respect to `wrt`."""

    operand: Function
    value: Tensor
    wrt: Tensor
    exporter: SubexpressionExporter


def get_last_differentiation(f: Function) -> Differentiation:
    """Return the outermost differentiation of `f`. A Hessian differentiates the gradient."""
    formula = f.formula
    assert isinstance(formula, Derivative)
    operand = f.operands[0].gradient() if formula.kind == "hessian" else f.operands[0]
    value = operand.formula.get_tensor(Mode.CLOSED)
    exporter = SubexpressionExporter(formula, value.graph)
    return Differentiation(operand, value, formula.get_wrt_inputs(exporter.graph), exporter)
