"""Expands nested sums and products and collects like terms, up to a limit on the term count."""

from collections.abc import Collection, Iterable

from symjac.ir.affine import get_integer_value
from symjac.ir.builder import Graph
from symjac.ir.node import Constant, Node
from symjac.ir.ops import ADD, CONST, MUL, NEG, POW

# Integer powers of atoms, which are the nodes that are not expanded.
_Monomial = frozenset[tuple[Node, int]]
_Polynomial = dict[_Monomial, Constant]
_MAX_TERMS = 64


class TermCollector:
    """Collects like terms in nodes of graph `g`. The nodes in `atoms` are not expanded."""

    def __init__(self, g: Graph, atoms: Collection[Node]) -> None:
        self.g, self.atoms = g, atoms
        self._polynomials: dict[Node, _Polynomial] = {}

    def collect_terms(self, root: Node) -> Node:
        """Return `root` expanded, with like terms collected."""
        return self._build_node(self._get_polynomial(root))

    def is_identically_zero(self, root: Node) -> bool:
        """Return True if all terms of `root` cancel."""
        return not any(self._get_polynomial(root).values())

    def _get_polynomial(self, root: Node) -> _Polynomial:
        stack = [root]
        while stack:
            node = stack.pop()
            if node in self._polynomials:
                continue
            if node.op not in (ADD, MUL, NEG) or node.free or node in self.atoms:
                self._polynomials[node] = _make_atom(node)
            elif missing := [arg for arg in node.args if arg not in self._polynomials]:
                stack += [node, *missing]
            else:
                self._polynomials[node] = self._combine_operands(node)
        return self._polynomials[root]

    def _combine_operands(self, node: Node) -> _Polynomial:
        result, *others = (self._polynomials[arg] for arg in node.args)
        if node.op is NEG:
            return {monomial: -coefficient for monomial, coefficient in result.items()}
        if node.op is ADD:
            result = _sum_like_terms(term for part in (result, *others) for term in part.items())
        else:
            for other in others:
                if len(result) * len(other) > 4 * _MAX_TERMS:
                    return _make_atom(node)
                result = _sum_like_terms(
                    (_multiply_monomials(left, right), a * b)
                    for left, a in result.items()
                    for right, b in other.items()
                )
        return result if len(result) <= _MAX_TERMS else _make_atom(node)

    def _build_node(self, polynomial: _Polynomial) -> Node:
        g = self.g

        def build_term(monomial: _Monomial, coefficient: Constant) -> Node:
            ordered = sorted(monomial, key=lambda pair: pair[0].id)
            return g.mul([g.const(coefficient), *(g.power(x, g.const(k)) for x, k in ordered)])

        return g.add([build_term(*item) for item in polynomial.items()])


def _make_atom(node: Node) -> _Polynomial:
    if node.op is CONST:
        return {frozenset(): node.value}
    if node.op is POW and (exponent := get_integer_value(node.args[1])):
        return {frozenset([(node.args[0], exponent)]): 1}
    return {frozenset([(node, 1)]): 1}


def _multiply_monomials(left: _Monomial, right: _Monomial) -> _Monomial:
    powers = dict(left)
    for node, exponent in right:
        powers[node] = powers.get(node, 0) + exponent
    return frozenset(pair for pair in powers.items() if pair[1])


def _sum_like_terms(terms: Iterable[tuple[_Monomial, Constant]]) -> _Polynomial:
    total: _Polynomial = {}
    for monomial, coefficient in terms:
        total[monomial] = total.get(monomial, 0) + coefficient
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}
