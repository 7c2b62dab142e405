"""A branch-free vector exp, accurate to one ulp.

glibc's falls back to scalar code where a result underflows, as in the tails of every Gaussian.
"""

import math

from symjac.codegen.llvm.ir_builder import (
    DOUBLE,
    INTEGER,
    ROUNDING_BIAS,
    IRBuilder,
    Value,
    as_f64,
    as_i64,
)

# log 2 in two parts. The first is short enough that its multiples are exact.
_LOG_2 = (float.fromhex("0x1.62e42feep-1"), float.fromhex("0x1.a39ef35793c76p-33"))
_DEGREE = 13


def emit_exp(builder: IRBuilder, x: Value) -> Value:
    """Emit exp(x) as 2ᵏ·exp(r), where x = k·log 2 + r."""

    def emit_fma(a: Value, b: Value, c: Value) -> Value:
        return builder.emit_intrinsic("fmuladd", a, b, c)

    # Beyond these the result is 0 or infinite. A NaN passes through both selects.
    for predicate, limit in (("olt", as_f64(-750.0)), ("ogt", as_f64(710.0))):
        x = builder.emit_select(builder.emit_compare(predicate, x, limit), limit, x)
    shifted = emit_fma(x, as_f64(1 / math.log(2)), ROUNDING_BIAS)
    k = builder.emit_binary("fsub", shifted, ROUNDING_BIAS)
    r = emit_fma(k, as_f64(-_LOG_2[1]), emit_fma(k, as_f64(-_LOG_2[0]), x))

    # (exp(r) - 1 - r) / r² by Estrin's scheme, which has a short dependency chain.
    terms = [as_f64(1 / math.factorial(n)) for n in range(2, _DEGREE + 1)]
    power = r
    while len(terms) > 1:
        pairs = [emit_fma(b, power, a) for a, b in zip(terms[::2], terms[1::2], strict=False)]
        terms = pairs + terms[2 * len(pairs) :]
        power = builder.emit_binary("fmul", power, power) if len(terms) > 1 else power
    result = builder.emit_binary(
        "fadd", emit_fma(builder.emit_binary("fmul", r, r), terms[0], r), as_f64(1.0)
    )

    # 2ᵏ in two factors, each of which is a normal number.
    bits = builder.emit_cast("bitcast", shifted, INTEGER)
    half = builder.emit_binary("lshr", bits, as_i64(1))
    for part in (half, builder.emit_binary("sub", bits, half)):
        exponent = builder.emit_binary("shl", as_i64(builder.emit_add(part, 1023)), as_i64(52))
        result = builder.emit_binary("fmul", result, builder.emit_cast("bitcast", exponent, DOUBLE))
    return result
