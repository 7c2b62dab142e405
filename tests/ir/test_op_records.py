"""Every operation's record is complete, and a record is all that a new primitive needs."""

import importlib
import pkgutil

import numpy as np
import pytest
import sympy as sp

import symjac as sj
from symjac.frontend.convert_matrix import converts_matrix
from symjac.frontend.convert_scalar import CONVERSION_RULES
from symjac.ir import ops
from symjac.ir.gather_scatter import build_take
from symjac.ir.op import Kind, LinearMap, Op, Trait
from symjac.ir.products import EXCLUSIVE_PRODUCT
from symjac.lowering.lower import FUSED_SCATTER_ADD

# Every emitter and the exporter have their own code for these kinds.
SCHEDULED_KINDS = (Kind.LEAF, Kind.GATHER_SCATTER, Kind.REDUCTION)


def find_ops():
    """Return the operations that any module defines, also inside a dict."""
    records = {}
    for module in pkgutil.walk_packages(sj.__path__, "symjac."):
        if ".llvm" not in module.name and "inner_loop" not in module.name:
            for value in list(vars(importlib.import_module(module.name)).values()):
                members = value.values() if type(value) is dict else [value]
                records.update(dict.fromkeys(x for x in members if isinstance(x, Op)))
    return list(records)


def find_missing_fields(op):
    is_lowered, is_scheduled = Trait.LOWERED in op.traits, op.kind in SCHEDULED_KINDS
    derivative_rule = op.partial if op.kind is Kind.ELEMENTWISE else op.jvp
    is_constant = op.is_boolean or op.is_locally_constant or op.kind is Kind.LEAF
    requirements = {
        "derivative": is_lowered or is_constant or derivative_rule,
        "closed form": op.closed_form
        or is_lowered
        or is_scheduled
        or Trait.NUMERIC_ONLY in op.traits,
        "numeric": op.array_impl or op.expand or is_scheduled or Trait.SYMBOLIC_ONLY in op.traits,
        "signature": (op.kind is Kind.ARRAY_PRIMITIVE) == (op.signature is not None),
        "reduction": (op.kind is Kind.REDUCTION) == (op.reduction is not None),
    }
    return [name for name, is_met in requirements.items() if not is_met]


def test_every_record_is_complete():
    records = find_ops()
    assert len(records) > 80
    assert len({op.name for op in records}) == len(records)
    incomplete = {op: fields for op in records if (fields := find_missing_fields(op))}
    # The exporter writes the limits of the first itself. The second only shares a buffer.
    assert incomplete == {EXCLUSIVE_PRODUCT: ["closed form"], FUSED_SCATTER_ADD: ["numeric"]}


def test_incomplete_record_is_detected():
    assert find_missing_fields(Op("new")) == ["derivative", "closed form", "numeric"]


@pytest.mark.parametrize("op", [op for op in find_ops() if op.scalar_impl], ids=repr)
def test_implementations_agree(op):
    operands = [1.25 if op is ops.ACOSH else 0.75, 0.5][: op.operand_count]
    if op in (ops.NOT, ops.AND, ops.OR):
        operands = [True, False][: op.operand_count]
    expected = op.scalar_impl(*operands)
    assert op.array_impl(*map(np.array, operands)) == pytest.approx(expected)
    if op.closed_form is not None:
        closed_form = op.closed_form(*map(sp.S, operands))
        assert (bool if op.is_boolean else float)(closed_form) == pytest.approx(expected)


class ScaledRows(sp.MatrixExpr):
    """One result of (A, w) -> (diag(w)·A, A·w), selected by the third argument."""

    @property
    def shape(self):
        matrix, vector, result_index = self.args
        return (vector if result_index else matrix).shape


@pytest.fixture
def primitive_calls():
    """Define a primitive with two operands and two results. Return the list of its calls."""
    calls = []

    def compute_results(matrix, vector):
        calls.append(matrix.shape)
        return vector[..., None] * matrix, np.matvec(matrix, vector)

    def build_linear_maps(g, node, k):
        (i, j), (matrix, vector) = node.axes, node.args
        row_weights = build_take(g, vector, {j: i})
        if node.result_index:
            return [LinearMap(node.args[1 - k], summed_axes=(j,))]
        return [LinearMap(matrix, {j: i}) if k else LinearMap(row_weights)]

    op = ops.define_primitive(
        "scaled_rows",
        "ij,j->ij,i",
        compute_results,
        jvp=build_linear_maps,
        closed_form=lambda build, *operands: tuple(
            build(ScaledRows, *operands, sp.S(k)) for k in (0, 1)
        ),
    )

    @converts_matrix(ScaledRows, operands=lambda expr: expr.args[:2])
    def convert_scaled_rows(algebra, expr):
        matrix, vector = map(algebra.convert_matrix, expr.args[:2])
        column = algebra.get_entry(vector, matrix.column, algebra.g.zero)
        node = algebra.g.apply_primitive(op, (matrix.node, column), matrix[1:], int(expr.args[2]))
        return matrix._replace(node=node, column=None if expr.args[2] else matrix.column)

    yield calls
    del CONVERSION_RULES[ScaledRows]


@pytest.mark.parametrize("batch_shape", [(), (700,)])
def test_primitive_with_two_operands_and_two_results(primitive_calls, batch_shape):
    n = sp.Symbol("n", integer=True)
    A, w = sp.MatrixSymbol("A", n, n), sp.MatrixSymbol("w", n, 1)

    def create_function(scaled, product):
        return sj.Function(sp.sin(sp.Trace(scaled * A)) * sp.Trace(product * product.T), [A, w])

    actual = create_function(*(ScaledRows(A, w, sp.S(k)) for k in (0, 1)))
    expected = create_function(sp.DiagMatrix(w) * A, A * w)
    rng = np.random.default_rng(0)
    point = {A: rng.normal(size=(*batch_shape, 3, 3)), w: rng.normal(size=(*batch_shape, 3))}
    np.testing.assert_allclose(actual(point), expected(point))
    assert len(primitive_calls) == 1
    for method in ("gradient", "hessian"):
        results = (getattr(f.compile(), method)(point) for f in (actual, expected))
        np.testing.assert_allclose(*results, atol=1e-9)
    round_trip = sj.Function(actual.partial(w).expr, [A, w])
    np.testing.assert_allclose(round_trip(point), expected.partial(w)(point), atol=1e-9)
