"""The IR printer and verifier, and passes that meet an operation without a rule."""

import pytest
import sympy as sp

import symjac as sj
from symjac.autodiff.jacobian import Mode, gradient, jacobian, jvp
from symjac.autodiff.taylor_series import TaylorExpansion
from symjac.errors import UnsupportedError
from symjac.frontend.signature import convert_definition
from symjac.ir import ops
from symjac.ir.block_tensor import make_dense_tensor, make_scalar_tensor, rewrite_tensor
from symjac.ir.builder import Graph
from symjac.ir.gather_scatter import rebuild_node
from symjac.ir.instrumentation import PASS_OBSERVERS
from symjac.ir.linear_algebra import SOLVE
from symjac.ir.op import ArraySignature, Kind, Op
from symjac.ir.printer import format_ir
from symjac.ir.verifier import InvalidIRError, verify_ir
from symjac.lowering.batching import apply_layout
from symjac.lowering.lower import lower_program
from symjac.lowering.program import build_program
from symjac.symbolic.export_tensor import TensorExporter

i, n = sp.symbols("i n", integer=True)
x = sp.IndexedBase("x", shape=(n,))
NEIGHBOR_SUM = sp.Sum(sp.sin(x[i]) * x[i + 1], (i, 0, n - 2))


class MatrixGraph:
    """A graph with a 2×2 input `matrix` over `axes`, and a scalar input `number`."""

    def __init__(self):
        self.g = g = Graph()
        self.axes = (g.make_fresh_index(g.two), g.make_fresh_index(g.two))
        self.matrix = g.add_input(sp.MatrixSymbol("A", 2, 2), self.axes)
        self.number = g.add_input(sp.Symbol("a"))
        self.condition = g.less_than(self.number, g.one)

    def apply_new_op(self, kind):
        """Return a scalar that uses an operation of this `kind`, for which no pass has a rule."""
        signature = (
            ArraySignature.from_subscripts("ij->ij") if kind is Kind.ARRAY_PRIMITIVE else None
        )
        g, op = self.g, Op("new_op", kind, signature=signature)
        if kind is Kind.ELEMENTWISE:
            return g.sum_over(g.make_node(op, (self.matrix,)), self.axes)
        node = g.apply_over_axes(op, self.matrix, self.axes)
        return g.sum_over(node, node.free)


def test_printer_lists_nodes_in_order_with_their_indices():
    g = Graph()
    index = g.get_shared_index(g.add_input(n))
    total = g.sum_over(g.mul_pair(g.const(3), g.add_input(x, (index,))), [index])
    assert format_ir(make_scalar_tensor(g, total)).splitlines() == [
        "%6 = input symbol=n",
        "i7 = range %6",
        "%9[i7] = input symbol=x axes=(i7)",
        "%10[i7] = mul 3 %9",
        "%11 = sum %10 axes=(i7)",
        "out0 = %11",
    ]


def test_every_stage_is_observed(backend):
    names = []
    PASS_OBSERVERS.append(lambda name, result: names.append(name))
    try:
        sj.Function(sp.log(NEIGHBOR_SUM), x).compile(backend).gradient([1.0, 2.0])
    finally:
        PASS_OBSERVERS.pop()
    stages = (
        convert_definition,
        rewrite_tensor,
        jacobian,
        build_program,
        apply_layout,
        lower_program,
    )
    assert {stage.__qualname__ for stage in stages} <= set(names)


@pytest.mark.parametrize(
    ("message", "build_node"),
    [
        ("unbound index", lambda m: m.matrix),
        ("is a condition", lambda m: m.condition),
        ("not interned", lambda m: m.g.fork().apply_op(ops.SIN, m.number)),
        ("expected 2 operands", lambda m: m.g.make_node(ops.DIV, (m.number,))),
        ("at least 2 operands", lambda m: m.g.make_node(ops.ADD, (m.number,))),
        ("expected real operands", lambda m: m.g.make_node(ops.ADD, (m.number, m.condition))),
        ("a condition and two", lambda m: m.g.make_node(ops.WHERE, (m.number,) * 3)),
        (
            "not those of the operands",
            lambda m: m.g.make_array_node(ops.SIN, (m.matrix,), (), frozenset()),
        ),
        (
            "do not follow",
            lambda m: m.g.make_array_node(ops.SUM, (m.matrix,), m.axes[:1], frozenset()),
        ),
        (
            "not an index of",
            lambda m: m.g.make_array_node(ops.TAKE, (m.number, m.g.one), m.axes[:1], frozenset()),
        ),
        (
            "one position",
            lambda m: m.g.make_array_node(ops.TAKE, (m.matrix, m.g.one), m.axes, frozenset()),
        ),
        (
            "core axis",
            lambda m: m.g.sum_over(m.g.apply_primitive(SOLVE, (m.matrix,) * 2, m.axes), m.axes),
        ),
    ],
)
def test_verifier_rejects_malformed_node(message, build_node):
    graph = MatrixGraph()
    with pytest.raises(InvalidIRError, match=message):
        verify_ir(make_scalar_tensor(graph.g, build_node(graph)))


def test_verifier_rejects_input_that_is_not_an_argument():
    graph = MatrixGraph()
    verify_ir(make_scalar_tensor(graph.g, graph.number), inputs=[graph.number])
    with pytest.raises(InvalidIRError, match="not an argument"):
        verify_ir(make_scalar_tensor(graph.g, graph.number), inputs=[graph.matrix])


@pytest.mark.parametrize("kind", [Kind.ELEMENTWISE, Kind.REDUCTION, Kind.ARRAY_PRIMITIVE])
def test_operation_without_rules_raises_in_every_pass(kind):
    graph = MatrixGraph()
    g, root = graph.g, graph.apply_new_op(kind)
    value, wrt = make_scalar_tensor(g, root), make_dense_tensor(g, graph.matrix, graph.axes)
    for differentiate in (
        lambda: gradient(g, value, wrt, Mode.NUMERIC),
        lambda: jvp(g, value, wrt, wrt),
        lambda: TaylorExpansion(g, {graph.matrix: graph.number}, [], Mode.NUMERIC).compute_series(
            [root], 1
        ),
    ):
        with pytest.raises(UnsupportedError, match="new_op has no derivative rule"):
            differentiate()
    with pytest.raises(UnsupportedError, match="new_op has no closed form"):
        TensorExporter(g).export_tensor(value)


def test_rebuilding_never_drops_an_operand():
    graph = MatrixGraph()
    operands = (graph.matrix, graph.number)
    node = graph.g.make_array_node(Op("new_op", Kind.REDUCTION), operands, graph.axes, frozenset())
    with pytest.raises(UnsupportedError, match="new_op has no rule to rebuild"):
        rebuild_node(graph.g, node, operands)
