"""The graph builder: interns nodes (hash consing), folds constants and simplifies locally."""

import copy
import math
from collections.abc import Hashable, Iterable, Sequence
from fractions import Fraction
from itertools import accumulate
from typing import Any

import numpy as np
import sympy as sp

from symjac.errors import TooLargeError, UnsupportedError
from symjac.ir.node import (
    NO_INDICES,
    ArrayNode,
    Constant,
    ConstantNode,
    Index,
    InputNode,
    Node,
    NumberNode,
    sort_indices,
)
from symjac.ir.op import Kind, Op
from symjac.ir.ops import (
    ABS,
    ADD,
    AND,
    CONST,
    DIV,
    INDEX,
    INPUT,
    LESS,
    MUL,
    NEG,
    NOT,
    NUMBER,
    OR,
    POW,
    SCALE,
    SUM,
    TRUTH,
    WHERE,
)

MAX_NODES = 5_000_000


class Graph:
    """A table of interned nodes, with the methods that build them.

    A pass builds in a `fork`, so that its nodes do not depend on which passes ran before, are
    freed with its result, and are never shared between threads while the table grows.
    """

    def __init__(self) -> None:
        self.node_table: dict[Hashable, Node] = {}
        self.inputs: dict[Hashable, Node] = {}
        # Inputs that are the length of an array, and so not negative.
        self.length_inputs: set[Node] = set()
        # The user's symbol for an index, and its start value.
        self.index_labels: dict[Index, tuple[Any, Node]] = {}
        # Operations created for user-defined and special functions that have no static record.
        self.custom_ops: dict[Hashable, Op] = {}
        self.slot_count = 0  # zero while no node has an index
        self.has_branches = False
        self.has_complex = False
        self.has_ranges = False  # whether a Sum or a Product was converted, even if unrolled
        self.has_assumptions = False  # see autodiff.singularity_guards
        # Exact constants outside about 2**±300, such as a large factorial or its reciprocal.
        self.large_constants: set[Node] = set()
        # Those outside about 2**±1000, which a float may not represent.
        self._overflowing_constants: set[Node] = set()
        # How many operands attain each maximum or minimum; all of its partials share this node.
        self.tie_counts: dict[Node, Node] = {}
        self._partial_products: dict[Node, tuple[list[Node], list[Node]]] = {}
        self.zero: Node = self.const(0)
        self.one: Node = self.const(1)
        self.minus_one: Node = self.const(-1)
        self.two: Node = self.const(2)
        self.true, self.false = self._create_truth(True), self._create_truth(False)

    def fork(self) -> Graph:
        """Return a copy that shares the existing nodes and interns new ones separately."""
        fork = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, dict | set):
                setattr(fork, name, value.copy())
        return fork

    def make_node(self, op: Op, args: tuple[Node, ...]) -> Node:
        """Return the interned elementwise node `op(*args)`, without simplification."""
        key = (op, args)
        table = self.node_table
        node = table.get(key)
        if node is None:
            free = NO_INDICES
            if self.slot_count:
                for arg in args:
                    if not arg.free <= free:
                        free = free | arg.free
            node_id = len(table)
            if node_id > MAX_NODES:
                raise TooLargeError(
                    f"the function needs more than {MAX_NODES:,} distinct operations; "
                    "write repeated terms as a Sum over an IndexedBase"
                )
            node = table[key] = Node(op, args, free, node_id)
        return node

    def intern_node(
        self,
        cls: type[Node],
        op: Op,
        args: tuple[Node, ...],
        free: frozenset[Index],
        *attributes: Hashable,
    ) -> Node:
        """Return the node of class `cls`, with one of `attributes` for each of its slots."""
        key = (op, args, *attributes)
        node = self.node_table.get(key)
        if node is None:
            node = self.node_table[key] = cls(op, args, free, len(self.node_table))
            for name, attribute in zip(cls.__slots__, attributes, strict=True):
                setattr(node, name, attribute)
        return node

    def make_array_node(
        self,
        op: Op,
        args: tuple[Node, ...],
        axes: tuple[Index, ...],
        free: frozenset[Index],
        summed_axes: tuple[Index, ...] = (),
        result_index: int = 0,
    ) -> Node:
        """Return the interned node of `op` over `axes`, without simplification."""
        return self.intern_node(ArrayNode, op, args, free, axes, summed_axes, result_index)

    def replace_operands(self, node: Node, args: tuple[Node, ...]) -> Node:
        """Return `node` on other operands, unsimplified. An array operation keeps its indices."""
        if type(node) is Node:
            return self.make_node(node.op, args)
        return self.intern_node(type(node), node.op, args, node.free, *node.attributes.values())

    # Leaves

    def const(self, value: Constant) -> Node:
        if type(value) is Fraction and value.denominator == 1:
            value = value.numerator
        # 0.5 equals 1/2, but they print differently.
        key = (float, value) if type(value) is float and value else value
        node = self.node_table.get(key)
        if node is None:
            node = self.node_table[key] = ConstantNode(CONST, (), NO_INDICES, len(self.node_table))
            node.value = value
            if type(value) is not float:
                bits = _estimate_abs_log2(value)
                if bits > 300:
                    self.large_constants.add(node)
                if bits > 1000:
                    self._overflowing_constants.add(node)
        return node

    def convert_number(self, value: Any) -> Node:
        """Return the node for the constant SymPy expression `value`, without rounding it."""
        if value.is_Integer:
            return self.const(int(value.p))
        if value.is_Rational:
            return self.const(Fraction(int(value.p), int(value.q)))
        if value.is_Float:
            sign, mantissa, exponent, bits = value._mpf_
            if 1000 < abs(exponent + bits) < 4000:
                return self.convert_number(sp.Rational(value))
            if bits <= 53 and abs(exponent + bits) <= 1000:
                return self.const(math.ldexp(-int(mantissa) if sign else int(mantissa), exponent))
        elif value is sp.zoo:
            value = sp.nan
        elif value is sp.I or (value.args and value.is_extended_real is False):
            self.has_complex = True
        return self.make_opaque_number(value)

    def make_opaque_number(self, expr: Any) -> Node:
        """Return the SymPy constant `expr` as a node that is never folded with rationals."""
        return self.intern_node(NumberNode, NUMBER, (), NO_INDICES, expr)

    def _create_truth(self, value: bool) -> Node:
        return self.intern_node(ConstantNode, TRUTH, (), NO_INDICES, value)

    def add_input(self, symbol: Hashable, axes: tuple[Index, ...] = ()) -> Node:
        """Return the input node for `symbol` over `axes`, and add it to `inputs`."""
        node = self.inputs[symbol] = self.make_input(symbol, axes)
        return node

    def make_input(self, symbol: Hashable, axes: tuple[Index, ...] = ()) -> Node:
        """Return an input node without adding it to `inputs`."""
        return self.intern_node(InputNode, INPUT, (), frozenset(axes), symbol, axes)

    def get_shared_index(self, size: Node, excluded: Iterable[Index] = ()) -> Index:
        """Return the first index of this `size` that is not in `excluded`.

        Reusing indices lets sums share subexpressions.
        """
        used_slots = {index.slot for index in excluded if index.size is size}
        return self._intern_index(size, min(set(range(len(used_slots) + 1)) - used_slots))

    def make_fresh_index(self, size: Node) -> Index:
        """Return an index of this `size` that no existing node uses."""
        return self._intern_index(size, self.slot_count)

    def _intern_index(self, size: Node, slot: int) -> Index:
        key = (INDEX, (), size, slot)
        index = self.node_table.get(key)
        if not isinstance(index, Index):
            index = self.node_table[key] = Index(INDEX, (), NO_INDICES, len(self.node_table))
            index.size, index.slot, index.free = size, slot, frozenset((index,))
            self.slot_count = max(self.slot_count, slot + 1)
        return index

    # Arithmetic. Sums and products are never flattened, which would undo sharing.

    def add(self, terms: Iterable[Node]) -> Node:
        constant: Constant = 0
        operands = []
        for term in terms:
            if term.op is CONST:
                constant += term.value
            else:
                operands.append(term)
        if constant or not operands:
            operands.append(self.const(constant))
        return operands[0] if len(operands) == 1 else self.make_node(ADD, tuple(operands))

    def neg(self, x: Node) -> Node:
        if x.op is CONST:
            return self.const(-x.value)
        return x.args[0] if x.op is NEG else self.make_node(NEG, (x,))

    def subtract(self, x: Node, y: Node) -> Node:
        return self.add((x, self.neg(y)))

    def mul_pair(self, x: Node, y: Node) -> Node:
        """Return x·y, with negations moved outwards, where a sum absorbs them at no cost."""
        if y.op is CONST:
            x, y = y, x
        if y.op is NEG:
            return self.neg(self.mul_pair(x, y.args[0]))
        if x.op is CONST:
            if x is self.one:
                return y
            if y.op is CONST:
                return self.const(_multiply_constants(x.value, y.value))
            if x is self.zero:
                return x
            if x.value < 0:
                return self.neg(self.mul_pair(self.const(-x.value), y))
            if (y.op is MUL or y.op is SCALE) and y.args[0].op is CONST:
                return self.mul_pair(self.mul_pair(x, y.args[0]), self.mul(y.args[1:]))
            return self.make_node(SCALE if x in self._overflowing_constants else MUL, (x, y))
        if x.op is NEG:
            return self.neg(self.mul_pair(x.args[0], y))
        if x.op is SCALE or y.op is SCALE:
            # Apply the scale last, or an intermediate product would underflow.
            scaled, other = (x, y) if x.op is SCALE else (y, x)
            return self.mul_pair(scaled.args[0], self.mul_pair(scaled.args[1], other))
        if x is y:
            return self.square(x)
        return self.make_node(MUL, (x, y) if x.id < y.id else (y, x))

    def mul(self, factors: Sequence[Node]) -> Node:
        """Return the product of `factors`. Its constant, if any, is a separate outer factor."""
        if len(factors) == 2:
            return self.mul_pair(*factors)
        constant: Constant = 1
        operands = []
        for factor in factors:
            if factor.op is NEG:
                constant, factor = -constant, factor.args[0]
            if factor.op is CONST:
                constant = _multiply_constants(constant, factor.value)
            else:
                operands.append(factor)
        if len(operands) > 2:
            product = self.make_node(MUL, tuple(operands))
        elif len(operands) == 2:
            product = self.mul_pair(*operands)
        else:
            product = operands[0] if operands else self.one
        return product if constant == 1 else self.mul_pair(self.const(constant), product)

    def get_partial_products(self, product: Node) -> tuple[list[Node], list[Node]]:
        """Return lists whose entries k are the products of `product.args[:k]` and of `[k:]`."""
        if product not in self._partial_products:
            prefixes = list(accumulate(product.args, self.mul_pair, initial=self.one))
            suffixes = list(accumulate(reversed(product.args), self.mul_pair, initial=self.one))
            self._partial_products[product] = prefixes, suffixes[::-1]
        return self._partial_products[product]

    def divide(self, x: Node, y: Node) -> Node:
        """Return x/y as a true division: x·(1/y) rounds twice, so 49/49 would not be 1."""
        if y is self.one:
            return x
        if x.op is NEG:
            return self.neg(self.divide(x.args[0], y))
        if x is self.one or (x.op is CONST and y.op is CONST):
            return self.mul_pair(x, self.reciprocal(y))
        return self.make_node(DIV, (x, y))

    def reciprocal(self, x: Node) -> Node:
        return self.power(x, self.minus_one)

    def square(self, x: Node) -> Node:
        return self.power(x, self.two)

    def power(self, base: Node, exponent: Node) -> Node:
        if exponent is self.one:
            return base
        if exponent is self.zero:
            return self.one
        if base.op is CONST and exponent is self.minus_one and base is not self.zero:
            return self.const(
                1 / base.value if type(base.value) is float else 1 / Fraction(base.value)
            )
        if base.op is ABS and exponent.op is CONST and exponent.value % 2 == 0:
            base = base.args[0]  # an even power of |x| is smooth
        return self.apply_op(POW, base, exponent)

    def apply_op(self, op: Op, *args: Node) -> Node:
        """Return the elementwise node `op(*args)`, folded exactly if all `args` are constant."""
        for arg in args:
            if arg.op is not CONST and arg.op is not NUMBER:
                self.has_branches |= op.guard is not None
                return self.make_node(op, args)
        if op.closed_form is None:
            return self.make_node(op, args)
        try:
            value = op.closed_form(*map(get_exact_value, args))
        except ArithmeticError, ValueError:  # such as Mod(1, 0), or Max of a NaN
            return self.make_node(op, args)
        if value is sp.zoo and all(arg.op is CONST for arg in args):
            # As at run time, where a pole has a sign: log(0) is -inf, and 1/0 is inf.
            if not isinstance(op.array_impl, np.ufunc):
                return self.make_node(op, args)
            with np.errstate(all="ignore"):
                value = sp.Float(op.array_impl(*(float(get_exact_value(arg)) for arg in args)))
        return self.convert_number(sp.nan if isinstance(value, sp.AccumBounds) else value)

    # Conditions

    def apply_comparison(self, op: Op, x: Node, y: Node) -> Node:
        if x.op is CONST and y.op is CONST:
            assert op.scalar_impl is not None
            return self.true if op.scalar_impl(x.value, y.value) else self.false
        return self.make_node(op, (x, y))

    def less_than(self, x: Node, y: Node) -> Node:
        return self.apply_comparison(LESS, x, y)

    def logical_not(self, condition: Node) -> Node:
        if condition.op is TRUTH:
            return self.false if condition.value else self.true
        return condition.args[0] if condition.op is NOT else self.make_node(NOT, (condition,))

    def all_of(self, conditions: Iterable[Node]) -> Node:
        return self._build_connective(AND, conditions, self.true)

    def any_of(self, conditions: Iterable[Node]) -> Node:
        return self._build_connective(OR, conditions, self.false)

    def _build_connective(self, op: Op, conditions: Iterable[Node], identity: Node) -> Node:
        """Return the simplified AND or OR of `conditions`, whose identity is `identity`."""
        unique = dict.fromkeys(condition for condition in conditions if condition is not identity)
        absorbing = self.logical_not(identity)
        if absorbing in unique or any(c.op is NOT and c.args[0] in unique for c in unique):
            return absorbing
        implied = {part for condition in unique if condition.op is op for part in condition.args}
        args = tuple(condition for condition in unique if condition not in implied)
        if not args:
            return identity
        return args[0] if len(args) == 1 else self.make_node(op, args)

    def where(self, condition: Node, if_true: Node, if_false: Node) -> Node:
        if condition is self.true or if_true is if_false:
            return if_true
        if condition is self.false:
            return if_false
        self.has_branches = True
        return self.make_node(WHERE, (condition, if_true, if_false))

    def select_or_zero(self, condition: Node, value: Node) -> Node:
        """Return `value` where `condition` is true, and an exact zero elsewhere."""
        return self.where(condition, value, self.zero)

    def is_select_or_zero(self, node: Node) -> bool:
        return node.op is WHERE and node.args[2] is self.zero

    # Operations over axes. Takes and scatters are built in `gather_scatter`.

    def apply_over_axes(self, op: Op, body: Node, axes: tuple[Index, ...]) -> Node:
        """Apply a reduction or an array primitive over `axes`. `body` need not depend on them."""
        if not axes:
            return body
        if op.kind is Kind.ARRAY_PRIMITIVE:
            return self.apply_primitive(op, (body,), axes)
        return self.make_array_node(op, (body,), axes, body.free.difference(axes))

    def apply_primitive(
        self, op: Op, operands: tuple[Node, ...], axes: tuple[Index, ...], result_index: int = 0
    ) -> Node:
        """Return one result of an array primitive, whose signature refers to `axes`."""
        if op.signature is None or len(operands) != len(op.signature.operands):
            raise UnsupportedError(f"the operation {op.name} has no rule for these operands")
        batch_axes = NO_INDICES.union(*(operand.free for operand in operands)).difference(axes)
        free = batch_axes.union(axes[k] for k in op.signature.results[result_index])
        return self.make_array_node(op, operands, axes, free, result_index=result_index)

    def sum_over(self, body: Node, axes: Iterable[Index]) -> Node:
        if body is self.zero:
            return body
        if body.op is NEG:
            return self.neg(self.sum_over(body.args[0], axes))
        return self.apply_over_axes(SUM, body, sort_indices(axes))


def _estimate_abs_log2(value: Any) -> int:
    """Return approximately |log₂ |value|| for a rational `value`."""
    return int(abs(value.numerator.bit_length() - value.denominator.bit_length()))


def _multiply_constants(x: Constant, y: Constant) -> Constant:
    """Return x·y, as an exact fraction if a float would overflow or underflow."""
    try:
        product = x * y
    except OverflowError:
        product = math.inf
    if type(product) is float and x and y and not 1e-300 < abs(product) < 1e300:
        return Fraction(x) * Fraction(y)
    return product


def get_exact_value(constant: Node) -> Any:
    """Return the SymPy number that a CONST or NUMBER node stores."""
    if constant.op is NUMBER:
        return constant.expr
    value = constant.value
    if type(value) is float:
        return sp.Float(value)
    return sp.Rational(*value.as_integer_ratio())
