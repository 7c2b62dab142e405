"""Conversion of SymPy expressions to IR nodes, visiting each distinct subexpression once."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import sympy as sp

from symjac.errors import InputError, InputTypeError, UnsupportedError
from symjac.frontend.split_complex import ComplexSplitter
from symjac.ir import elementary, ops
from symjac.ir.builder import Graph
from symjac.ir.gather_scatter import collect_free_indices
from symjac.ir.node import Index, Node
from symjac.ir.ops import CONST, NUMBER, POW


class Scope:
    """The symbols bound by enclosing sums and lambdas, and the nodes converted under them."""

    def __init__(self, bindings: Mapping[Any, Node]) -> None:
        self.bindings = bindings
        self.indices = collect_free_indices(bindings.values())
        # Keyed by id, since comparing SymPy expressions traverses them as trees.
        self.nodes: dict[int, Node] = {}
        # The (row, column) indices of each matrix larger than 1×1; None for an axis of size 1.
        self.axes: dict[int, tuple[Index | None, Index | None]] = {}


class ConversionRule(NamedTuple):
    """The conversion of a SymPy class: `build(converter, scope, expr, operand_nodes)`."""

    build: Callable[[Converter, Scope, Any, list[Node]], Node]
    # The subexpressions to convert first; None means `expr.args`.
    operands: Callable[[Any], Sequence[Any]] | None = None
    accepts_matrices: bool = False


CONVERSION_RULES: dict[type, ConversionRule] = {}


def converts(
    *classes: type,
    operands: Callable[[Any], Sequence[Any]] | None = None,
    accepts_matrices: bool = False,
) -> Callable[[Callable[[Converter, Scope, Any, list[Node]], Node]], Any]:
    """Return a decorator that registers the conversion of `classes` and their subclasses."""

    def register_rule(build: Callable[[Converter, Scope, Any, list[Node]], Node]) -> Any:
        CONVERSION_RULES.update(
            dict.fromkeys(classes, ConversionRule(build, operands, accepts_matrices))
        )
        return build

    return register_rule


def get_no_operands(expr: Any) -> tuple[()]:
    return ()


class Converter:
    """Converts SymPy expressions to nodes of one graph."""

    def __init__(self, graph: Graph) -> None:
        self.g = graph
        self.root_scope = Scope({})
        self.variables: frozenset[Any] = frozenset()
        # Arrays whose entries are separate inputs, each with its entries that are variables.
        self.scalarized_arrays: dict[Any, list[Any]] = {}
        # Arrays that stay scalarized only if every read has constant indices.
        self.tentative_arrays: set[Any] = set()
        # Shapes inferred for arrays that declare none.
        self.inferred_shapes: dict[Any, tuple[Any, ...]] = {}
        self._scopes: dict[Any, Scope] = {}
        self._rules: dict[type, ConversionRule] = {}
        self._retained_objects: list[Any] = []
        self._depth = 0
        self.complex_splitter = ComplexSplitter(graph)

    def get_scope(self, bindings: Mapping[Any, Node]) -> Scope:
        """Return the interned scope for `bindings`."""
        if not bindings:
            return self.root_scope
        key = frozenset(bindings.items())
        return self._scopes.get(key) or self._scopes.setdefault(key, Scope(bindings))

    def convert_scalar(self, expr: Any, scope: Scope | None = None) -> Node:
        """Return the node of `expr`. Raise InputTypeError if it has more than one entry."""
        scope = scope or self.root_scope
        node = self.convert_expr(expr, scope)
        if id(expr) in scope.axes:
            raise InputTypeError(f"expected a scalar, but got a {_format_shape(expr)} matrix")
        return node

    def convert_expr(self, root: Any, scope: Scope) -> Node:
        """Return the node of `root`. It may be complex only in a nested call from a rule."""
        self._depth += 1
        try:
            node = self._convert_postorder(root, scope)
        finally:
            self._depth -= 1
        return (
            self.complex_splitter.get_real_part(node)
            if self.g.has_complex and not self._depth
            else node
        )

    def _convert_postorder(self, root: Any, scope: Scope) -> Node:
        self._retained_objects.append(root)  # an id is reused once its object is freed
        nodes, rules, matrix_axes = scope.nodes, self._rules, scope.axes
        stack: list[Any] = [root]
        while stack:
            expr = stack.pop()
            if type(expr) is tuple:
                expr, rule, operands = expr
            elif id(expr) in nodes:
                continue
            else:
                rule = rules.get(type(expr)) or self._find_rule(expr)
                if rule.operands is None:
                    operands = expr._args
                else:
                    operands = rule.operands(expr)
                    self._retained_objects.append(operands)
                unconverted = [operand for operand in operands if id(operand) not in nodes]
                if unconverted:
                    stack.append((expr, rule, operands))
                    stack += unconverted[::-1]
                    continue
            if matrix_axes and not rule.accepts_matrices:
                _validate_scalar_operands(expr, operands, scope)
            nodes[id(expr)] = rule.build(self, scope, expr, [nodes[id(x)] for x in operands])
        return nodes[id(root)]

    def _find_rule(self, expr: Any) -> ConversionRule:
        for cls in type(expr).__mro__:
            if cls in CONVERSION_RULES:
                return self._rules.setdefault(type(expr), CONVERSION_RULES[cls])
            # Match by name, since importing sympy.codegen is slow.
            if (cls.__module__ or "").startswith("sympy.codegen") and cls.__name__ in _CODEGEN:
                return self._rules.setdefault(type(expr), ConversionRule(_convert_codegen_function))
            if cls is sp.MatrixExpr:
                break
        raise UnsupportedError(f"{type(expr).__name__} has no numeric form in symjac")

    def get_input(self, symbol: Any) -> Node:
        """Return the input node of `symbol`, creating it on first use."""
        return self.g.inputs.get(symbol) or self.g.add_input(symbol)


def iter_subexpressions(
    roots: Iterable[Any], is_leaf: Callable[[Any], bool] | None = None
) -> Iterator[Any]:
    """Yield each distinct subexpression of `roots` once, without descending where `is_leaf`."""
    stack = list(roots)
    visited = {}
    while stack:
        expr = stack.pop()
        if id(expr) not in visited:
            visited[id(expr)] = expr
            if is_leaf is None or not is_leaf(expr):
                stack += expr.args
            yield expr


def _format_shape(matrix: Any) -> str:
    return "×".join(map(str, matrix.shape))


def _validate_scalar_operands(expr: Any, operands: Sequence[Any], scope: Scope) -> None:
    for operand in operands:
        if id(operand) in scope.axes:
            name = type(expr).__name__
            raise UnsupportedError(
                f"{name} of a {_format_shape(operand)} matrix is ambiguous; "
                "to apply a function to each entry, use matrix.applyfunc"
            )


def _are_all_constant(nodes: list[Node]) -> bool:
    return nodes[-1].op is NUMBER and all(node.op in (CONST, NUMBER) for node in nodes)


@converts(sp.Symbol, sp.Idx, operands=get_no_operands)
def _convert_symbol(converter: Converter, scope: Scope, expr: Any, _: list[Node]) -> Node:
    if expr in scope.bindings:
        return scope.bindings[expr]
    if isinstance(expr, sp.Idx):
        return converter.convert_scalar(expr.label, scope)
    return converter.get_input(expr)


@converts(sp.Number, sp.NumberSymbol, type(sp.I), type(sp.zoo), operands=get_no_operands)
def _convert_number(converter: Converter, scope: Scope, expr: Any, _: list[Node]) -> Node:
    return converter.g.convert_number(expr)


@converts(sp.Add)
def _convert_add(converter: Converter, scope: Scope, expr: Any, terms: list[Node]) -> Node:
    if _are_all_constant(terms):
        return converter.g.convert_number(expr)
    if terms[0].op is CONST and not converter.g.has_complex:
        terms = _introduce_cosm1(converter.g, terms)
    return converter.g.add(terms)


def _introduce_cosm1(g: Graph, terms: list[Node]) -> list[Node]:
    """Rewrite c - c·cos(x) in `terms` as -c·cosm1(x), to avoid cancellation.

    Doing so during conversion saves trigonometric models a separate pass.
    """
    for k, term in enumerate(terms):
        cosine = ops.strip_negation(term)
        if cosine.op is ops.MUL:
            cosine = cosine.args[-1]
        if cosine.op is not ops.COS:
            continue
        scale = g.neg(terms[0])
        if term is g.mul_pair(scale, cosine):
            cosm1_term = g.mul_pair(scale, g.apply_op(elementary.COSM1, *cosine.args))
            return [*terms[1:k], cosm1_term, *terms[k + 1 :]]
    return terms


@converts(sp.Mul)
def _convert_mul(converter: Converter, scope: Scope, expr: Any, factors: list[Node]) -> Node:
    g = converter.g
    numerators, denominators = [], []
    for factor in factors:
        if factor.op is POW and factor.args[1] is g.minus_one:
            denominators.append(factor.args[0])
        elif (
            factor.op is CONST and type(factor.value) is Fraction and _needs_division(factor.value)
        ):
            numerators.append(g.const(factor.value.numerator))
            denominators.append(g.const(factor.value.denominator))
        else:
            numerators.append(factor)
    product = g.mul(numerators)
    for divisor in denominators:
        product = g.divide(product, divisor)
    return product


def _needs_division(ratio: Fraction) -> bool:
    """Return True if division is exact where multiplying by the rounded `ratio` may not be."""
    is_small = max(abs(ratio.numerator), ratio.denominator) < 2**20
    return is_small and ratio.denominator.bit_count() > 1


@converts(sp.Pow)
def _convert_power(converter: Converter, scope: Scope, expr: Any, args: list[Node]) -> Node:
    if expr.base is sp.E:
        return converter.g.apply_op(ops.EXP, args[1])
    if isinstance(expr.base, sp.Abs) and args[0].op is POW:
        # |z|² is smooth at 0, although the square root that represents a complex |z| is not.
        return converter.g.power(args[0].args[0], converter.g.mul_pair(args[0].args[1], args[1]))
    return converter.g.power(*args)


@converts(*ops.OPS_BY_SYMPY_CLASS)
def _convert_elementary_function(
    converter: Converter, scope: Scope, expr: Any, args: list[Node]
) -> Node:
    op = next(filter(None, map(ops.OPS_BY_SYMPY_CLASS.get, type(expr).__mro__)))
    if op is ops.LOG and len(args) == 2:
        return converter.g.divide(*(converter.g.apply_op(op, arg) for arg in args))
    return converter.g.apply_op(op, *args)


_CODEGEN = elementary.CODEGEN_FUNCTIONS


def _convert_codegen_function(
    converter: Converter, scope: Scope, expr: Any, args: list[Node]
) -> Node:
    name = next(cls.__name__ for cls in type(expr).__mro__ if cls.__name__ in _CODEGEN)
    return _CODEGEN[name](converter.g, *args)


@converts(sp.sinc)
def _convert_sinc(converter: Converter, scope: Scope, expr: Any, args: list[Node]) -> Node:
    return converter.g.apply_op(elementary.SINC, args[0], converter.g.zero)


@converts(sp.frac)
def _convert_frac(converter: Converter, scope: Scope, expr: Any, args: list[Node]) -> Node:
    return converter.g.subtract(args[0], converter.g.apply_op(ops.FLOOR, args[0]))


@converts(sp.DiracDelta)
def _convert_dirac_delta(converter: Converter, scope: Scope, expr: Any, args: list[Node]) -> Node:
    """Return 0 where the argument is nonzero, and NaN at the singularity."""
    g = converter.g
    is_nonzero = g.less_than(g.zero, g.apply_op(ops.ABS, args[0]))
    return g.where(is_nonzero, g.zero, g.convert_number(sp.nan))


@converts(sp.re, sp.im, sp.arg, sp.conjugate, sp.Abs)
def _convert_complex_part(converter: Converter, scope: Scope, expr: Any, args: list[Node]) -> Node:
    g = converter.g
    real, imaginary = converter.complex_splitter.split_node(args[0])
    if isinstance(expr, sp.Abs):
        if imaginary is g.zero:
            return g.apply_op(ops.ABS, real)
        return g.power(g.add((g.square(real), g.square(imaginary))), g.const(Fraction(1, 2)))
    if isinstance(expr, sp.conjugate):
        return (
            real
            if imaginary is g.zero
            else g.subtract(real, g.mul_pair(g.convert_number(sp.I), imaginary))
        )
    if not isinstance(expr, sp.arg):
        return real if isinstance(expr, sp.re) else imaginary
    if imaginary is g.zero:
        return g.select_or_zero(g.less_than(real, g.zero), g.convert_number(sp.pi))
    return g.apply_op(ops.ATAN2, imaginary, real)


@converts(sp.Heaviside)
def _convert_heaviside(converter: Converter, scope: Scope, expr: Any, args: list[Node]) -> Node:
    g = converter.g
    x, value_at_zero = args
    step = g.apply_op(ops.HEAVISIDE, x)
    if value_at_zero.op is CONST and value_at_zero.value == 0.5:
        return step
    return g.where(g.apply_comparison(ops.EQUAL, x, g.zero), value_at_zero, step)


@converts(sp.UnevaluatedExpr)
def _convert_unevaluated_expr(
    converter: Converter, scope: Scope, expr: Any, args: list[Node]
) -> Node:
    return args[0]


@converts(sp.KroneckerDelta, operands=lambda expr: expr.args[:2])
def _convert_kronecker_delta(
    converter: Converter, scope: Scope, expr: Any, args: list[Node]
) -> Node:
    return converter.g.select_or_zero(
        converter.g.apply_comparison(ops.EQUAL, *args), converter.g.one
    )


@converts(sp.Piecewise, operands=lambda expr: [x for pair in expr.args for x in pair.args])
def _convert_piecewise(converter: Converter, scope: Scope, expr: Any, args: list[Node]) -> Node:
    if scope.bindings:
        _validate_condition_indices(expr, scope)
    result = converter.g.convert_number(sp.nan)
    for value, condition in reversed(list(zip(args[::2], args[1::2], strict=True))):
        result = converter.g.where(_as_condition(converter.g, condition), value, result)
    return result


def _validate_condition_indices(piecewise: Any, scope: Scope) -> None:
    """Raise InputError if a condition of `piecewise` uses the index of a sum in a branch.

    SymPy's Sum constructor hoists a Piecewise out of inner sums, even if it tests their indices.
    """
    condition_symbols = {x for pair in piecewise.args for x in pair.cond.free_symbols}
    unbound = condition_symbols.difference(scope.bindings)
    if not unbound:
        return
    for inner in iter_subexpressions(pair.expr for pair in piecewise.args):
        if not isinstance(inner, sp.Sum | sp.Product):
            continue
        escaped = unbound & set(inner.variables)
        if escaped:
            raise InputError(
                f"a condition on {min(escaped, key=str)} stands outside the sum over it: SymPy "
                "moves a Piecewise there when it tests the index of an outer Sum too. Write the "
                "condition as a limit, or as a factor such as Heaviside(t[j] - t[i], 1)"
            )


def _as_condition(g: Graph, node: Node) -> Node:
    """Return `node` if it is boolean, and otherwise the condition `node != 0`."""
    return (
        node if node.op.is_boolean else g.logical_not(g.apply_comparison(ops.EQUAL, node, g.zero))
    )


@converts(sp.logic.boolalg.BooleanAtom, operands=get_no_operands)
def _convert_boolean_atom(converter: Converter, scope: Scope, expr: Any, _: list[Node]) -> Node:
    return converter.g.true if expr else converter.g.false


@converts(sp.Rel)
def _convert_relation(converter: Converter, scope: Scope, expr: Any, args: list[Node]) -> Node:
    operator = expr.rel_op
    op = {"<": ops.LESS, "<=": ops.LESS_EQUAL}.get(operator.replace(">", "<"), ops.EQUAL)
    comparison = converter.g.apply_comparison(op, *(args[::-1] if ">" in operator else args))
    return converter.g.logical_not(comparison) if operator == "!=" else comparison


@converts(sp.And, sp.Or, sp.Not, sp.Xor, sp.Implies, sp.ITE, operands=lambda expr: expr.args)
def _convert_boolean_operator(
    converter: Converter, scope: Scope, expr: Any, args: list[Node]
) -> Node:
    g = converter.g
    first, *rest = (_as_condition(g, arg) for arg in args)

    def build_if_then_else(condition: Node, if_true: Node, if_false: Node) -> Node:
        return g.any_of(
            (g.all_of((condition, if_true)), g.all_of((g.logical_not(condition), if_false)))
        )

    if isinstance(expr, sp.And | sp.Or):
        return (g.all_of if isinstance(expr, sp.And) else g.any_of)((first, *rest))
    if isinstance(expr, sp.Not | sp.Implies):
        return g.any_of((g.logical_not(first), *rest))
    if isinstance(expr, sp.ITE):
        return build_if_then_else(first, *rest)
    for other in rest:
        first = build_if_then_else(first, g.logical_not(other), other)
    return first
