"""Splitting of nodes that contain a complex constant into real and imaginary parts."""

import math
import random
from collections import defaultdict
from itertools import product
from typing import Any

import sympy as sp

from symjac.errors import UnsupportedError
from symjac.ir import elementary, ops
from symjac.ir.affine import get_integer_value
from symjac.ir.builder import Graph
from symjac.ir.gather_scatter import rebuild_node
from symjac.ir.node import Index, Node, sort_indices, toposort_nodes
from symjac.ir.op import Kind, Trait
from symjac.ir.products import PRODUCT

type ComplexPair = tuple[Node, Node]
_PRIME = 2**127 - 1


class ComplexSplitter:
    """Computes and caches the real and imaginary parts of a graph's nodes. Inputs are real."""

    def __init__(self, g: Graph) -> None:
        self.g = g
        self._pairs: dict[Node, ComplexPair] = {}

    def split_node(self, root: Node) -> ComplexPair:
        """Return the real and imaginary parts of `root`."""
        if not self.g.has_complex:
            return root, self.g.zero
        for node in toposort_nodes([root]):
            if node not in self._pairs:
                self._pairs[node] = self._split_operation(
                    node, [self._pairs[arg] for arg in node.args]
                )
        return self._pairs[root]

    def get_real_part(self, node: Node) -> Node:
        """Return the real part of `node`. Raise unless its imaginary part is identically zero."""
        x, y = self.split_node(node)
        if not _is_identically_zero(y):
            raise UnsupportedError(
                "the expression is complex, but symjac computes real values; "
                "take its re, im, Abs or arg"
            )
        return x

    def _split_operation(self, node: Node, pairs: list[ComplexPair]) -> ComplexPair:
        g, op = self.g, node.op
        if op is ops.NUMBER and (node.expr.has(sp.I) or node.expr.is_extended_real is False):
            x, y = map(g.convert_number, node.expr.as_real_imag())
            return x, y
        reals = tuple(x for x, _ in pairs)
        if all(y is g.zero for _, y in pairs):
            real_node = node if reals == node.args else rebuild_node(g, node, reals)
            return real_node, g.zero
        z = x, y = pairs[0]
        if op is ops.ADD:
            return g.add(reals), g.add(y for _, y in pairs)
        if Trait.LINEAR in op.traits and all(y is g.zero for _, y in pairs[1:]):
            return rebuild_node(g, node, reals), rebuild_node(g, node, (y, *reals[1:]))
        if op is ops.WHERE:
            return g.where(*reals), g.where(x, pairs[1][1], pairs[2][1])
        if op is ops.MUL or op is ops.SCALE:
            for factor in pairs[1:]:
                z = self._multiply_pairs(z, factor)
            return z
        if op is ops.DIV:
            return self._divide_pairs(*pairs)
        if op is ops.POW:
            return self._build_power(*pairs)
        if op is ops.EQUAL:
            return g.all_of(
                g.apply_comparison(op, a, b) for a, b in zip(*pairs, strict=True)
            ), g.zero
        if op is PRODUCT:
            log_modulus, angle = self._build_log(z)
            return self._build_exp(
                (g.sum_over(log_modulus, node.axes), g.sum_over(angle, node.axes))
            )
        if op is ops.EXP or op is ops.LOG:
            return self._build_exp(z) if op is ops.EXP else self._build_log(z)
        if op in (ops.SIN, ops.COS, ops.SINH, ops.COSH):
            return self._build_sin_or_cos(op, z)
        if op.quotient and op.quotient[0]:
            return self._divide_pairs(*(self._build_sin_or_cos(part, z) for part in op.quotient))
        if all(_is_identically_zero(y) for _, y in pairs):
            return rebuild_node(g, node, reals), g.zero
        raise UnsupportedError(
            f"{op.name} of a complex value has no numeric form; write it with re and im"
        )

    def _multiply_pairs(self, left: ComplexPair, right: ComplexPair) -> ComplexPair:
        g, (a, b), (c, d) = self.g, left, right
        return g.subtract(g.mul_pair(a, c), g.mul_pair(b, d)), g.add(
            (g.mul_pair(a, d), g.mul_pair(b, c))
        )

    def _build_squared_modulus(self, z: ComplexPair) -> Node:
        return self.g.add(map(self.g.square, z))

    def _divide_pairs(self, numerator: ComplexPair, denominator: ComplexPair) -> ComplexPair:
        g, divisor = self.g, denominator[0]
        if denominator[1] is not g.zero:
            numerator, divisor = (
                self._multiply_pairs(numerator, (divisor, g.neg(denominator[1]))),
                self._build_squared_modulus(denominator),
            )
        x, y = (part if part is g.zero else g.divide(part, divisor) for part in numerator)
        return x, y

    def _build_power(self, base: ComplexPair, exponent: ComplexPair) -> ComplexPair:
        g = self.g
        power = get_integer_value(exponent[0]) if exponent[1] is g.zero else None
        if not power:
            return self._build_exp(self._multiply_pairs(exponent, self._build_log(base)))
        result = base
        for bit in f"{abs(power):b}"[1:]:
            result = self._multiply_pairs(result, result)
            if bit == "1":
                result = self._multiply_pairs(result, base)
        return result if power > 0 else self._divide_pairs((g.one, g.zero), result)

    def _build_exp(self, z: ComplexPair) -> ComplexPair:
        g = self.g
        modulus = g.apply_op(ops.EXP, z[0])
        return g.mul_pair(modulus, g.apply_op(ops.COS, z[1])), g.mul_pair(
            modulus, g.apply_op(ops.SIN, z[1])
        )

    def _build_log(self, z: ComplexPair) -> ComplexPair:
        g = self.g
        return g.apply_op(ops.LOG, g.apply_op(elementary.HYPOT, *z)), g.apply_op(
            ops.ATAN2, z[1], z[0]
        )

    def _build_sin_or_cos(self, op: Any, z: ComplexPair) -> ComplexPair:
        """Apply sin, cos, sinh or cosh: f(x + iy) = f(x)·even(y) + i·f'(x)·odd(y)."""
        g, (x, y) = self.g, z
        even, odd = (ops.COSH, ops.SINH) if op in (ops.SIN, ops.COS) else (ops.COS, ops.SIN)
        value = g.make_node(op, (x,))
        derivative = op.partial(g, value, 0)
        return g.mul_pair(g.apply_op(op, x), g.apply_op(even, y)), g.mul_pair(
            derivative, g.apply_op(odd, y)
        )


def _is_identically_zero(root: Node) -> bool:
    """Return True if `root` is identically zero by algebra and the parity of its functions.

    It is evaluated modulo a large prime, with three values for every index, and with inputs and
    functions replaced by random values.
    """
    rng = random.Random(0)
    random_values: dict[Any, int] = defaultdict(lambda: rng.randrange(_PRIME))
    values: dict[Node, dict[tuple[int, ...], int]] = {}

    def enumerate_assignments(indices: Any) -> list[dict[Index, int]]:
        choices = product(range(3), repeat=len(indices))
        return [dict(zip(sort_indices(indices), choice, strict=True)) for choice in choices]

    def get_value(node: Node, assignment: dict[Index, int]) -> int:
        return values[node][tuple(assignment[index] for index in sort_indices(node.free))]

    for node in toposort_nodes([root]):
        values[node] = {}
        for assignment in enumerate_assignments(node.free):
            key = tuple(assignment.values())
            if node.op.kind is Kind.ELEMENTWISE or node.op is ops.CONST:
                value = _evaluate_modulo_prime(
                    node, [get_value(arg, assignment) for arg in node.args], random_values
                )
            elif node.op is ops.SUM:
                value = sum(
                    get_value(node.args[0], assignment | inner)
                    for inner in enumerate_assignments(node.axes)
                )
            elif Trait.LINEAR in node.op.traits and not any(values[node.args[0]].values()):
                value = 0
            else:
                value = random_values[node, key]
            values[node][key] = value % _PRIME
    return not any(values[root].values())


def _evaluate_modulo_prime(node: Node, args: list[int], random_values: dict[Any, int]) -> int:
    op = node.op
    if op is ops.CONST:
        numerator, denominator = node.value.as_integer_ratio()
        return int(numerator * pow(denominator, -1, _PRIME))
    if op is ops.ADD or op is ops.NEG:
        return sum(args) if op is ops.ADD else -args[0]
    if op is ops.MUL or op is ops.SCALE:
        return math.prod(args)
    if op is ops.DIV and args[1]:
        return args[0] * pow(args[1], -1, _PRIME)
    if op is ops.POW and args[0] and (power := get_integer_value(node.args[1])):
        return pow(args[0], power, _PRIME)
    if op is ops.WHERE and args[1] == args[2]:
        return args[1]
    if (Trait.ODD in op.traits or Trait.EVEN in op.traits) and args[0] > _PRIME // 2:
        sign = -1 if Trait.ODD in op.traits else 1
        return sign * random_values[op, _PRIME - args[0], *args[1:]]
    return random_values[op, *args]
