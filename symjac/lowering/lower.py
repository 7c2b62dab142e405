"""Lowers a program to the operations that emitters support, in the cheapest order."""

from collections import Counter
from dataclasses import replace
from functools import reduce

from symjac.ir.builder import Graph
from symjac.ir.gather_scatter import build_take, get_index_renaming, rebuild_node
from symjac.ir.instrumentation import compiler_pass
from symjac.ir.linear_algebra import INVERSE, SOLVE
from symjac.ir.node import Node, TableNode, sort_indices, toposort_nodes
from symjac.ir.op import Kind, Op, Trait
from symjac.ir.ops import (
    ADD,
    ANY,
    CONST,
    MUL,
    NEG,
    NUMBER,
    POW,
    SCATTER,
    SQRT,
    SUM,
    WHERE,
    get_index_map,
)
from symjac.lowering.constants import evaluate_constant
from symjac.lowering.contraction import Contractor
from symjac.lowering.program import Program

# A sum of scatters that nothing else uses, so that all can accumulate into one array.
FUSED_SCATTER_ADD = Op("merge", traits=frozenset([Trait.LOWERED]))
# A constant array, given by its nonzero entries.
CONSTANT_TABLE = Op("table", Kind.LEAF, 0, traits=FUSED_SCATTER_ADD.traits)
# Repeated multiplication is faster than pow, and up to this exponent nearly as accurate.
MAX_EXPANDED_EXPONENT = 32


def expand_node(graph: Graph, node: Node) -> Node:
    """Return `node` in simpler operations, which may be expandable in turn, or else `node`."""
    if node.op is not POW:
        return node if node.op.expand is None else node.op.expand(graph, node)
    base, exponent = node.args
    if exponent is graph.two:
        return graph.make_node(MUL, (base, base))
    if exponent.op is not CONST or exponent is graph.minus_one:
        return node
    power = evaluate_constant(exponent)
    is_multiple_of_half = 2 * power % 1 == 0
    if abs(power) > MAX_EXPANDED_EXPONENT or not is_multiple_of_half or power != exponent.value:
        return node
    if power % 1:
        base, power = graph.make_node(SQRT, (base,)), 2 * power
    if power < 0:
        base = graph.make_node(POW, (base, graph.minus_one))
    result = base
    for bit in f"{abs(int(power)):b}"[1:]:
        result = graph.make_node(MUL, (result, result))
        if bit == "1":
            result = graph.make_node(MUL, (base, result))
    return result


def lower_scalar_nodes(graph: Graph, roots: list[Node]) -> tuple[list[Node], dict[Node, Node]]:
    """Return the nodes to compute, in order, and the step that replaces each expanded node.

    This is all the lowering that a program without indices needs, and it rebuilds nothing.
    """
    steps: list[Node] = []
    replacements: dict[Node, Node] = {}
    visited: set[Node] = set()

    def schedule_node(node: Node) -> None:
        if node in visited:
            return
        visited.add(node)
        expansion = expand_node(graph, node)
        for dependency in node.args if expansion is node else (expansion,):
            schedule_node(dependency)
        if expansion is node:
            steps.append(node)
        else:
            replacements[node] = replacements.get(expansion, expansion)

    for node in toposort_nodes(roots):
        if node.op is POW or node.op.expand is not None:
            schedule_node(node)
        elif node not in visited:
            visited.add(node)
            steps.append(node)
    return steps, replacements


@compiler_pass
def lower_program(program: Program) -> Program:
    """Return `program` with functions expanded, products binary and hoisted, sums contracted."""
    uses_solve = fuses_scatters = True
    while True:
        lowered = _Lowering(program, uses_solve, fuses_scatters).lower_outputs()
        roots = lowered.get_roots()
        nodes = toposort_nodes(roots)
        fused_scatters = [
            scatter for node in nodes if node.op is FUSED_SCATTER_ADD for scatter in node.args
        ]
        use_counts = Counter(
            [*roots, *(arg for node in nodes for arg in node.args)] if fused_scatters else ()
        )
        if {SOLVE, INVERSE} <= {node.op for node in nodes}:
            uses_solve = False  # multiplying by the inverse is cheaper than factorising again
        elif any(use_counts[scatter] > 1 for scatter in fused_scatters):
            fuses_scatters = False  # CSE unified two scatters, and a shared one needs its own array
        else:
            return lowered


class _Lowering:
    """One lowering of `program`, into a fork of its graph."""

    def __init__(self, program: Program, uses_solve: bool, fuses_scatters: bool) -> None:
        self.program, self.fuses_scatters = program, fuses_scatters
        self.graph = program.graph.fork()
        self.contractor = Contractor(self.graph, program, uses_solve)
        self.lowered: dict[Node, Node] = {}
        roots = program.get_roots()
        self.order = toposort_nodes(roots)
        self.use_counts = Counter(roots)
        # Products that only feed sums keep scalar factors outermost, for the sums to hoist.
        self.summed_only: set[Node] = set()
        used_outside_sums = set(roots)
        for node in reversed(self.order):
            self.use_counts.update(node.args)
            if node.op in (MUL, NEG) and node not in used_outside_sums:
                self.summed_only.add(node)
            elif node.op is not SUM:
                used_outside_sums.update(node.args)

    def lower_outputs(self) -> Program:
        for node in self.order:
            self._visit_node(node)
        outputs = tuple(
            output.with_blocks(
                self.graph,
                (self._fold_negation(self.lowered[block]) for block in output.blocks.values()),
            )
            for output in self.program.outputs
        )
        return replace(self.program, graph=self.graph, outputs=outputs)

    def _visit_node(self, node: Node) -> Node:
        """Return the lowered `node`. Recursion reaches only the few nodes of an expansion."""
        if node not in self.lowered:
            expansion = expand_node(self.graph, node)
            self.lowered[node] = (
                self._lower_node(node) if expansion is node else self._visit_node(expansion)
            )
        return self.lowered[node]

    def _lower_node(self, node: Node) -> Node:
        graph = self.graph
        args = tuple(map(self._visit_node, node.args))
        if node.op is MUL:
            return self._lower_product(node, args)
        if node.op is ADD:
            return self._lower_addition(node, args)
        if node.op is SUM:
            return self.contractor.lower_sum(args[0], frozenset(node.axes))
        if node.op is ANY:
            return self.contractor.lower_any(args[0], frozenset(node.axes))
        if node.op is INVERSE and (renames := get_index_renaming(args[0])):
            # One factorisation serves every renaming of the indices of a matrix.
            inverse_renames = {new: old for old, new in renames.items()}
            axes = tuple(inverse_renames.get(axis, axis) for axis in node.axes)
            if args[0].free.issuperset(node.axes):
                return build_take(
                    graph, graph.apply_over_axes(INVERSE, args[0].args[0], axes), renames
                )
        if node.op.kind is Kind.ELEMENTWISE and node.op not in (NEG, WHERE):
            args = tuple(map(self._fold_negation, args))
        if args == node.args:
            return node
        return graph.make_node(POW, args) if node.op is POW else rebuild_node(graph, node, args)

    def _fold_negation(self, node: Node) -> Node:
        """Rewrite -(k·x) as (-k)·x if k has fewer indices, which saves a pass over the array."""
        if node.op is not NEG or node.args[0].op is not MUL:
            return node
        smallest, *others = sorted(node.args[0].args, key=_count_indices)
        if smallest.free == node.free:
            return node
        return self.graph.make_node(MUL, (self.graph.neg(smallest), *others))

    def _lower_product(self, node: Node, factors: tuple[Node, ...]) -> Node:
        """Return the MUL `node`, whose lowered operands are `factors`, as binary products."""
        multiply = self.contractor.multiply_pair
        if node not in self.summed_only or not node.free:
            return reduce(multiply, sorted(factors, key=_count_indices))
        scale = array_product = self.graph.one
        for original, factor in zip(node.args, factors, strict=True):
            if factor.op is NEG:
                scale, factor = self.graph.neg(scale), factor.args[0]
            is_splittable = original in self.summed_only and factor.op is MUL
            if is_splittable and not all(part.free for part in factor.args):
                scalar, factor = sorted(factor.args, key=_count_indices)
                scale = multiply(scale, scalar)
            if factor.free:
                array_product = multiply(array_product, factor)
            else:
                scale = multiply(scale, factor)
        return multiply(scale, array_product)

    def _lower_addition(self, node: Node, terms: tuple[Node, ...]) -> Node:
        """Return the ADD `node`, whose lowered operands are `terms`, as binary additions."""
        graph = self.graph
        if not node.free:
            return graph.add(terms)
        constant_entries = {
            term for term in terms if term.free == node.free and _is_constant_entry(term)
        }
        if len(constant_entries) > 1:
            entries = tuple(term.args for term in terms if term in constant_entries)
            table = graph.intern_node(
                TableNode, CONSTANT_TABLE, (), node.free, sort_indices(node.free), entries
            )
            return reduce(
                self._add_pair, [term for term in terms if term not in constant_entries], table
            )
        fused_scatters = [
            term
            for original, term in zip(node.args, terms, strict=True)
            if original.op is term.op is SCATTER
            and self.use_counts[original] == 1
            and term.free == node.free
            and term.free.difference(term.axes).isdisjoint(self.program.blocked_indices)
        ]
        if self.fuses_scatters and len(fused_scatters) > 1:
            fused_terms = set(fused_scatters)
            terms = (
                graph.make_node(FUSED_SCATTER_ADD, tuple(fused_scatters)),
                *(x for x in terms if x not in fused_terms),
            )
        # Terms with fewer indices are added first, and so outside any loop over the others.
        return reduce(self._add_pair, sorted(terms, key=_count_indices))

    def _add_pair(self, x: Node, y: Node) -> Node:
        """Return x + y with any sign on the second term, where it becomes a subtraction."""
        graph = self.graph
        if x.op is NEG and y.op is NEG:
            return graph.neg(graph.make_node(ADD, (x.args[0], y.args[0])))
        return graph.make_node(ADD, (y, x) if x.op is NEG else (x, y))


def _is_constant_entry(node: Node) -> bool:
    """Return True if `node` scatters a constant to constant indices that are in range."""
    if node.op is not SCATTER or node.args[0].op not in (CONST, NUMBER):
        return False
    return all(
        index.op is axis.size.op is CONST and 0 <= index.value < axis.size.value
        for axis, index in get_index_map(node).items()
    )


def _count_indices(node: Node) -> int:
    return len(node.free)
