"""Lowers sums of products to pairwise contractions, which emitters send to BLAS."""

from functools import reduce
from itertools import combinations, product
from typing import NamedTuple

from symjac.ir.block_tensor import build_element_count
from symjac.ir.builder import Graph
from symjac.ir.gather_scatter import build_take, collect_free_indices, get_index_renaming
from symjac.ir.linear_algebra import INVERSE, SOLVE
from symjac.ir.node import Index, Node, sort_indices
from symjac.ir.op import Kind, Op, Trait
from symjac.ir.ops import ADD, AND, ANY, CONST, DIV, EQUAL, MUL, NEG, POW, SUM, strip_negation
from symjac.lowering.prefix_sum import build_bounded_sum, match_index_bound
from symjac.lowering.program import Program

# Σ a·b over its axes, which both operands have. An optional third operand is a mask: where it is
# false, `a` is zero, and the terms count as zero even if `b` is not finite.
CONTRACT = Op(
    "contract", Kind.REDUCTION, traits=frozenset([Trait.LOWERED]), reduction=SUM.reduction
)


class _Operand(NamedTuple):
    """A factor that is zero where `support` is false, and makes the entire term zero there."""

    value: Node
    support: Node


class Contractor:
    """Lowers sums whose bodies are already lowered, with products built by `multiply_pair`."""

    def __init__(self, graph: Graph, program: Program, uses_solve: bool) -> None:
        self.graph, self.rows, self.small_sizes, self.uses_solve = (
            graph,
            program.row_indices,
            program.small_dimensions,
            uses_solve,
        )
        # Products that contain an outer product, which a sum should never materialize.
        self.outer_products: set[Node] = set()

    def multiply_pair(self, x: Node, y: Node) -> Node:
        """Return x·y with any sign outermost, and record whether it contains an outer product."""
        graph = self.graph
        if x.op is NEG or y.op is NEG:
            x, y = (x, y) if x.op is NEG else (y, x)
            return graph.neg(self.multiply_pair(x.args[0], y))
        product = graph.make_node(MUL, (x, y)) if x is y else graph.mul_pair(x, y)
        if product.op is POW and product.args[1] is graph.two and product not in (x, y):
            # The builder folded equal factors into a square, which a contraction cannot split.
            product = graph.make_node(MUL, product.args[:1] * 2)
        if (
            x in self.outer_products
            or y in self.outer_products
            or len(product.free) > max(len(x.free), len(y.free))
        ):
            self.outer_products.add(product)
        return product

    def _split_factors(
        self, body: Node, summed: frozenset[Index], mask: Node | None = None
    ) -> list[Node]:
        """Return the factors of `body`, which is summed over the indices `summed`.

        Factors with equal indices stay together, as their product may be shared. So does a product
        that `mask` is to be applied to.
        """
        factors, pending = [], [body]
        while pending:
            node = pending.pop()
            is_masked = mask is not None and mask.free == node.free != body.free
            if is_masked or (node.free.isdisjoint(summed) and node not in self.outer_products):
                factors.append(node)
            elif node.op is NEG:
                factors.append(self.graph.minus_one)
                pending.append(node.args[0])
            elif node.op is MUL and (
                node in self.outer_products or node.args[0].free != node.args[1].free
            ):
                pending += node.args[::-1]
            elif node.op is DIV and node.args[1].free.isdisjoint(summed):
                factors.append(self.graph.reciprocal(node.args[1]))
                pending.append(node.args[0])
            else:
                factors.append(node)
        return factors

    def _multiply_all(self, factors: list[Node]) -> Node:
        """Return the product of `factors`, starting with those that have the fewest indices."""
        return reduce(
            self.multiply_pair, sorted(factors, key=lambda factor: len(factor.free)), self.graph.one
        )

    def lower_sum(self, body: Node, summed: frozenset[Index]) -> Node:
        """Return the sum of `body` over the indices `summed`."""
        return self._sum_factors(self._split_factors(body, summed), summed)

    def lower_any(self, condition: Node, summed: frozenset[Index]) -> Node:
        """Return the OR of `condition` over the indices `summed`, by a prefix sum if possible."""
        graph = self.graph
        indicator = graph.select_or_zero(condition, graph.one)
        true_count = (
            self._lower_to_prefix_sum(indicator, [], summed)
            if graph.is_select_or_zero(indicator)
            else None
        )
        return (
            graph.less_than(graph.zero, true_count)
            if true_count
            else graph.apply_over_axes(ANY, condition, sort_indices(summed))
        )

    def _sum_factors(self, factors: list[Node], summed: frozenset[Index]) -> Node:
        """Return the sum of the product of `factors`, with the invariant ones hoisted."""
        graph = self.graph
        for k, factor in enumerate(factors):
            if diagonal := self._match_diagonal(factor, summed):
                rest = [
                    *factors[:k],
                    *self._split_factors(factor.args[1], summed),
                    *factors[k + 1 :],
                ]
                return self._sum_factors(
                    [build_take(graph, x, diagonal) for x in rest], summed.difference(diagonal)
                )
            if graph.is_select_or_zero(factor):
                bounded_sum = self._lower_to_prefix_sum(
                    factor, [*factors[:k], *factors[k + 1 :]], summed
                )
                if bounded_sum is not None:
                    return bounded_sum
            if factor.op is ADD and self._should_distribute(factor, summed, len(factors) == 1):
                others = [*factors[:k], *factors[k + 1 :]]
                return graph.add(
                    self._sum_factors([*self._split_factors(x, summed), *others], summed)
                    for x in factor.args
                )
        invariant = [factor for factor in factors if factor.free.isdisjoint(summed)]
        dependent = [factor for factor in factors if not factor.free.isdisjoint(summed)]
        if unused := summed - collect_free_indices(dependent):
            # An empty sum is zero even if its term is not finite.
            repeat_count = build_element_count(graph, sort_indices(unused))
            total = self.multiply_pair(repeat_count, self._sum_factors(factors, summed - unused))
            return graph.select_or_zero(graph.less_than(graph.zero, repeat_count), total)
        if not dependent:
            return self._multiply_all(invariant)
        # For the same reason, a factor outside a range that may be empty is zero when it is.
        sizes = [
            index.size for index in sort_indices(summed) if index.size not in graph.length_inputs
        ]
        has_terms = graph.all_of(graph.less_than(graph.zero, size) for size in sizes)
        invariant = [x if x.op is CONST else graph.select_or_zero(has_terms, x) for x in invariant]
        return self._multiply_all([*invariant, self._contract_factors(dependent, summed)])

    def _should_distribute(
        self, factor: Node, summed: frozenset[Index], is_only_factor: bool
    ) -> bool:
        """Return True if the ADD node `factor` contains a diagonal or a large outer product."""
        if factor.free.isdisjoint(summed):
            return False
        has_outer_product = not self.outer_products.isdisjoint(map(strip_negation, factor.args))
        if has_outer_product and (is_only_factor or len(factor.free) > 2):
            return True
        return any(
            self._match_diagonal(x, summed)
            for term in factor.args
            for x in self._split_factors(term, summed)
        )

    def _match_diagonal(self, factor: Node, summed: frozenset[Index]) -> dict[Index, Node]:
        """If `factor` is zero unless two indices are equal, map the summed one to the other."""
        if self.graph.is_select_or_zero(factor) and factor.args[0].op is EQUAL:
            i, j = factor.args[0].args
            if isinstance(i, Index) and isinstance(j, Index) and i.size is j.size and i is not j:
                if j in summed:
                    return {j: i}
                if i in summed:
                    return {i: j}
        return {}

    def _lower_to_prefix_sum(
        self, masked: Node, others: list[Node], summed: frozenset[Index]
    ) -> Node | None:
        """Return the sum of `masked` times `others` as a read of a prefix sum, or None.

        The mask must bound a summed index by other indices, which the terms do not depend on.
        """
        graph, (condition, value, _) = self.graph, masked.args
        conjuncts = condition.args if condition.op is AND else (condition,)
        for conjunct, index in product(conjuncts, sort_indices(summed & condition.free)):
            if index.size in self.small_sizes:
                continue
            index_bound = match_index_bound(graph, conjunct, index)
            if index_bound is None:
                continue
            inner_conjuncts, outer_conjuncts = _partition_by_index(
                [x for x in conjuncts if x is not conjunct], index
            )
            inner_factors, outer_factors = _partition_by_index(
                self._split_factors(value, summed), index
            )
            inner_others, outer_others = _partition_by_index(others, index)
            if not index_bound.bound.free.isdisjoint(
                collect_free_indices([*inner_conjuncts, *inner_factors, *inner_others])
            ):
                continue
            term = graph.select_or_zero(
                graph.all_of(inner_conjuncts), self._multiply_all(inner_factors)
            )
            total, has_terms = build_bounded_sum(
                graph, self._multiply_all([term, *inner_others]), index_bound
            )
            total = graph.select_or_zero(
                graph.all_of([has_terms, *outer_conjuncts]),
                self._multiply_all([total, *outer_factors]),
            )
            return self._sum_factors(
                [*outer_others, *self._split_factors(total, summed - {index})], summed - {index}
            )
        return None

    def _group_by_indices(self, factors: list[Node]) -> list[Node]:
        """Return one product for each group of `factors` with equal free indices."""
        groups: dict[frozenset[Index], list[Node]] = {}
        for factor in factors:
            groups.setdefault(factor.free, []).append(factor)
        return [self._multiply_all(group) for group in groups.values()]

    def _contract_factors(self, factors: list[Node], summed: frozenset[Index]) -> Node:
        """Return the sum of the product of `factors`, which all depend on `summed`."""
        operands = self._group_by_indices(factors)
        if len(operands) > 1:
            return self._contract_greedily(
                [_Operand(operand, self.graph.true) for operand in operands], summed
            ).value
        (body,) = operands
        if body.op is MUL and body.args[0].free == body.args[1].free:
            return self._contract_greedily(
                [_Operand(operand, self.graph.true) for operand in body.args], summed
            ).value
        return (
            self._contract_masked(body, summed)
            if self.graph.is_select_or_zero(body)
            else self.graph.sum_over(body, summed)
        )

    def _contract_masked(self, body: Node, summed: frozenset[Index]) -> Node:
        """Lower Σ where(c, a·b, 0) to a contraction of where(c, a, 0) with b, if smaller."""
        graph = self.graph
        condition, value = body.args[:2]
        factors = self._split_factors(value, summed, condition)
        covering = [factor.free for factor in factors if condition.free <= factor.free]
        mask_indices = min(covering, key=self._estimate_log_size, default=condition.free)
        if mask_indices == body.free:
            return graph.sum_over(body, summed)
        masked = graph.select_or_zero(
            condition, self._multiply_all([x for x in factors if x.free <= mask_indices])
        )
        others = self._group_by_indices([x for x in factors if not x.free <= mask_indices])
        operands = [
            _Operand(masked, condition),
            *(_Operand(operand, graph.true) for operand in others),
        ]
        return self._contract_greedily(operands, summed).value

    def _contract_greedily(self, operands: list[_Operand], summed: frozenset[Index]) -> _Operand:
        """Contract `operands` two at a time, the pair with the smallest result first."""

        def get_contracted_indices(pair: tuple[int, int]) -> frozenset[Index]:
            others = collect_free_indices(
                operand.value for k, operand in enumerate(operands) if k not in pair
            )
            return (summed & collect_free_indices(operands[k].value for k in pair)) - others

        def estimate_cost(pair: tuple[int, int]) -> tuple[int, int]:
            pair_indices = collect_free_indices(operands[k].value for k in pair)
            return self._estimate_log_size(
                pair_indices - get_contracted_indices(pair)
            ), self._estimate_log_size(pair_indices)

        while len(operands) > 1:
            a, b = min(combinations(range(len(operands)), 2), key=estimate_cost)
            first, second = (a, b) if operands[b].support is self.graph.true else (b, a)
            contracted = self._contract_pair(
                operands[first], operands[second].value, get_contracted_indices((a, b))
            )
            operands = [operand for k, operand in enumerate(operands) if k not in (a, b)] + [
                contracted
            ]
        return operands[0]

    def _estimate_log_size(self, indices: frozenset[Index]) -> int:
        """Return roughly the logarithm of the number of entries of an array over `indices`."""
        log_size = 0
        for index in indices:
            if index in self.rows:
                log_size += 3
            elif index.size.op is CONST:
                log_size += 1
            else:
                log_size += 2
        return log_size

    def _contract_pair(self, operand: _Operand, b: Node, summed: frozenset[Index]) -> _Operand:
        """Return the sum of `operand` times `b` over `summed`, with its support."""
        graph = self.graph
        a, support = operand
        a, b = (
            graph.sum_over(a, summed & a.free - b.free),
            graph.sum_over(b, summed & b.free - a.free),
        )
        support = graph.apply_over_axes(ANY, support, sort_indices(support.free - a.free))
        summed = summed & a.free & b.free
        if not summed:
            return _Operand(graph.select_or_zero(support, self.multiply_pair(a, b)), support)
        free = (a.free | b.free) - summed
        if support is not graph.true:
            value = graph.make_array_node(CONTRACT, (a, b, support), sort_indices(summed), free)
            return _Operand(
                value, graph.apply_over_axes(ANY, support, sort_indices(support.free & summed))
            )
        if self.uses_solve:
            solution = self._match_solve(a, b, summed) or self._match_solve(b, a, summed)
            if solution is not None:
                return _Operand(solution, support)
        return _Operand(
            graph.make_array_node(CONTRACT, (a, b), sort_indices(summed), free), support
        )

    def _match_solve(self, inverse: Node, vector: Node, summed: frozenset[Index]) -> Node | None:
        """Return `inverse` times `vector` as a linear solve, or None if it is not of that form."""
        renames = get_index_renaming(inverse)
        source = inverse.args[0] if renames else inverse
        if source.op is not INVERSE or len(summed) != 1:
            return None
        (j,) = summed
        axes = [renames.get(axis, axis) for axis in source.axes]
        if j not in axes:
            return None
        # Transposing both the matrix and its inverse changes nothing, so j may be either axis.
        i = axes[1 - axes.index(j)]
        if not vector.free <= inverse.free - {i}:
            return None
        matrix = build_take(self.graph, source.args[0], renames)
        return self.graph.apply_primitive(SOLVE, (matrix, vector), (i, j))


def _partition_by_index(nodes: list[Node], index: Index) -> tuple[list[Node], list[Node]]:
    """Return the nodes that depend on `index`, and those that do not."""
    return [node for node in nodes if index in node.free], [
        node for node in nodes if index not in node.free
    ]
