"""Emits each elementwise operation, with NumPy's semantics for NaN and infinity.

No instruction carries a fast-math flag, and only contractions use fused multiply-add.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

from symjac.codegen.llvm.ir_builder import BOOL, DOUBLE, IRBuilder, Value, as_f64
from symjac.codegen.llvm.jit import Target, export_libm_function
from symjac.codegen.llvm.vector_exp import emit_exp
from symjac.ir import ops
from symjac.ir.affine import is_in_range
from symjac.ir.builder import Graph
from symjac.ir.node import Node
from symjac.ir.op import Op
from symjac.lowering.constants import evaluate_constant

ZERO, HALF, ONE = as_f64(0.0), as_f64(0.5), as_f64(1.0)


def _make_binary_emitter(opcode: str) -> Callable[..., Value]:
    def emit_left_fold(builder: IRBuilder, *operands: Value) -> Value:
        return reduce(partial(builder.emit_binary, opcode), operands)

    return emit_left_fold


def _make_comparison_emitter(predicate: str) -> Callable[..., Value]:
    def emit_comparison(builder: IRBuilder, x: Value, y: Value) -> Value:
        return builder.emit_compare(predicate, x, y)

    return emit_comparison


def _make_intrinsic_emitter(name: str) -> Callable[..., Value]:
    def emit_intrinsic_call(builder: IRBuilder, x: Value) -> Value:
        return builder.emit_intrinsic(name, x)

    return emit_intrinsic_call


def _make_extremum_emitter(predicate: str) -> Callable[..., Value]:
    def emit_pair(builder: IRBuilder, x: Value, y: Value) -> Value:
        # The first select compiles to one instruction, which returns y if either operand is NaN.
        extremum = builder.emit_select(builder.emit_compare(predicate, x, y), x, y)
        return builder.emit_select(builder.emit_compare("uno", x, x), x, extremum)

    # Lowering makes these operations binary, except inside the size of an index.
    return lambda builder, *operands: reduce(partial(emit_pair, builder), operands)


def _emit_neg(builder: IRBuilder, x: Value) -> Value:
    return builder.emit_pure(x.type, f"fneg {x}", x)


def _select_by_sign(
    builder: IRBuilder, x: Value, if_negative: Value, if_zero: Value, if_positive: Value
) -> Value:
    non_positive = builder.emit_select(builder.emit_compare("olt", x, ZERO), if_negative, if_zero)
    return builder.emit_select(builder.emit_compare("ogt", x, ZERO), if_positive, non_positive)


def _emit_sign(builder: IRBuilder, x: Value) -> Value:
    return _select_by_sign(builder, x, as_f64(-1.0), builder.emit_intrinsic("fabs", x), ONE)


def _emit_heaviside(builder: IRBuilder, x: Value) -> Value:
    return _select_by_sign(builder, x, ZERO, builder.emit_binary("fadd", x, HALF), ONE)


def _emit_remainder(builder: IRBuilder, x: Value, y: Value) -> tuple[Value, Value]:
    """Return C's fmod(x, y), and whether it is nonzero with the opposite sign to `y`."""
    remainder = builder.emit_binary("frem", x, y)
    signs_differ = builder.emit_binary(
        "xor", builder.emit_compare("olt", remainder, ZERO), builder.emit_compare("olt", y, ZERO)
    )
    return remainder, builder.emit_binary(
        "and", signs_differ, builder.emit_compare("one", remainder, ZERO)
    )


def _emit_mod(builder: IRBuilder, x: Value, y: Value) -> Value:
    remainder, needs_correction = _emit_remainder(builder, x, y)
    return builder.emit_select(
        needs_correction,
        builder.emit_binary("fadd", remainder, y),
        builder.emit_intrinsic("copysign", remainder, y),
    )


def _emit_floor_divide(builder: IRBuilder, x: Value, y: Value) -> Value:
    remainder, needs_correction = _emit_remainder(builder, x, y)
    quotient = builder.emit_intrinsic(
        "rint", builder.emit_binary("fdiv", builder.emit_binary("fsub", x, remainder), y)
    )
    floor = builder.emit_select(
        needs_correction, builder.emit_binary("fsub", quotient, ONE), quotient
    )
    return builder.emit_select(
        builder.emit_compare("oeq", y, ZERO), builder.emit_binary("fdiv", x, y), floor
    )


def _emit_integer_mod(builder: IRBuilder, x: Value, y: Value) -> Value:
    quotient = builder.emit_intrinsic("floor", builder.emit_binary("fdiv", x, y))
    return builder.emit_binary("fsub", x, builder.emit_binary("fmul", quotient, y))


# The modulus of integer operands, which needs no call to fmod.
INTEGER_MOD = Op("wrap")

OP_EMITTERS: dict[Op, Callable[..., Value]] = {
    ops.ADD: _make_binary_emitter("fadd"),
    ops.MUL: _make_binary_emitter("fmul"),
    ops.DIV: _make_binary_emitter("fdiv"),
    ops.AND: _make_binary_emitter("and"),
    ops.OR: _make_binary_emitter("or"),
    ops.NOT: IRBuilder.emit_not,
    ops.NEG: _emit_neg,
    ops.LESS: _make_comparison_emitter("olt"),
    ops.LESS_EQUAL: _make_comparison_emitter("ole"),
    ops.EQUAL: _make_comparison_emitter("oeq"),
    ops.WHERE: IRBuilder.emit_select,
    ops.MAX: _make_extremum_emitter("ogt"),
    ops.MIN: _make_extremum_emitter("olt"),
    ops.ABS: _make_intrinsic_emitter("fabs"),
    ops.SQRT: _make_intrinsic_emitter("sqrt"),
    ops.FLOOR: _make_intrinsic_emitter("floor"),
    ops.CEILING: _make_intrinsic_emitter("ceil"),
    ops.SIGN: _emit_sign,
    ops.HEAVISIDE: _emit_heaviside,
    ops.MOD: _emit_mod,
    ops.FLOOR_DIVIDE: _emit_floor_divide,
    INTEGER_MOD: _emit_integer_mod,
}


class Reducer(NamedTuple):
    """The emitter of a reduction's binary operation, and its identity element."""

    combine: Callable[..., Value]
    identity: Value


def get_reducer(node: Node) -> Reducer:
    """Return the reducer of `node`. Scatters are sums."""
    combine, identity = node.op.reduction or (ops.ADD, 0.0)
    # Booleans are stored as 0 or 1.
    return Reducer(OP_EMITTERS[ops.MAX if combine is ops.OR else combine], as_f64(float(identity)))


def has_emitter(op: Op) -> bool:
    return op in OP_EMITTERS or op.libm_name is not None


def make_constant(node: Node) -> Value:
    if node.op is ops.TRUTH:
        return Value(str(node.value).lower(), BOOL)
    return as_f64(evaluate_constant(node))


def as_double(builder: IRBuilder, x: Value) -> Value:
    return x if DOUBLE in x.type else builder.emit_select(x, ONE, ZERO)


def as_boolean(builder: IRBuilder, x: Value) -> Value:
    return builder.emit_compare("one", x, ZERO) if DOUBLE in x.type else x


def emit_elementwise(
    builder: IRBuilder, target: Target, op: Op, operands: Sequence[Value]
) -> Value:
    """Emit the elementwise `op`, converting `operands` to the types that it takes."""
    if op in (ops.AND, ops.OR, ops.NOT):
        boolean_count = len(operands)
    else:
        boolean_count = 1 if op is ops.WHERE else 0
    operands = [
        as_boolean(builder, x) if k < boolean_count else as_double(builder, x)
        for k, x in enumerate(operands)
    ]
    if op in OP_EMITTERS:
        return OP_EMITTERS[op](builder, *operands)
    if op is ops.POW and operands[1] == as_f64(-1.0):
        return builder.emit_binary("fdiv", ONE, operands[0])
    assert op.libm_name is not None
    name, operands = op.libm_name, builder.broadcast_operands(*operands)
    type = operands[0].type
    if not operands[0].is_vector:
        function = export_libm_function(name)
    elif name == "exp" and target.vector_math:
        function = _define_vector_function(builder, "@vector.exp", 1, emit_exp)
    else:
        function = target.find_vector_function(name, len(operands)) or _define_vector_function(
            builder, f"@scalarized.{name}", len(operands), partial(_emit_scalarized_call, name)
        )
    return builder.emit_pure_call(type, function, *operands)


def _define_vector_function(
    parent: IRBuilder, function: str, arity: int, emit_body: Callable[..., Value]
) -> str:
    """Add the vector function `function` to `parent` on first use, and return its name."""
    if function not in parent.definitions:
        builder = IRBuilder(parent.width)
        type = builder.get_vector_type(DOUBLE)
        with builder.define_function(function, type, [type] * arity) as operands:
            builder.append_instruction(f"ret {emit_body(builder, *operands)}")
        parent.definitions |= builder.definitions
    return function


def _emit_scalarized_call(name: str, builder: IRBuilder, *operands: Value) -> Value:
    lanes = [[builder.extract_lane(x, k) for x in operands] for k in range(builder.width)]
    return builder.build_vector(
        [builder.emit_call(DOUBLE, export_libm_function(name), *arguments) for arguments in lanes]
    )


def select_op(graph: Graph, node: Node) -> Op:
    """Return the operation of `node`, or a cheaper one that is equivalent on its operands."""
    is_integer_mod = node.op is ops.MOD and node.free and is_in_range(graph, node, node.args[1])
    return INTEGER_MOD if is_integer_mod else node.op
