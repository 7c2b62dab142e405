"""Schedules a lowered program as nested loops, fusing producers with their consumers.

Indices nest in one fixed order. At each level a node either lives for one iteration of its loop,
or is materialized in a buffer over the indices that are not bound yet.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

from symjac.ir import ops
from symjac.ir.affine import get_integer_value
from symjac.ir.node import NO_INDICES, Index, Node, toposort_nodes
from symjac.ir.op import Kind
from symjac.lowering.lower import FUSED_SCATTER_ADD
from symjac.lowering.program import Program
from symjac.lowering.schedule import (
    AffineIndex,
    Store,
    decompose_affine_index,
    get_loop_indices,
    list_stores,
    sort_postorder,
)

# A larger stride or shift is not folded into integer address arithmetic.
MAX_INDEX_COEFFICIENT = 2**40


@dataclass(frozen=True, eq=False)
class BufferStore:
    """Writes `node` to its buffer, or if `accumulates` adds one term of a reduction or scatter."""

    node: Node
    accumulates: bool


@dataclass(frozen=True, eq=False)
class ScatterAdd:
    """Adds one term of the scatter `node` directly to an output block, after `store` has run."""

    node: Node
    store: Store


type Sink = BufferStore | Store | ScatterAdd
type Step = Node | Sink


class Loop(NamedTuple):
    """A loop over `index_`.

    `sinks` are all the writes that outlive it. Those in `new_buffers` allocate here.
    """

    index_: Index
    steps: list[Step | Loop]
    sinks: list[Sink]
    new_buffers: list[BufferStore]

    @property
    def is_innermost(self) -> bool:
        return not any(isinstance(step, Loop) for step in self.steps)

    @property
    def reductions(self) -> list[BufferStore]:
        """The reductions over the loop's own index."""
        accumulating = (
            sink for sink in self.sinks if isinstance(sink, BufferStore) and sink.accumulates
        )
        return [
            sink
            for sink in accumulating
            if not _is_scatter(sink.node) and self.index_ in sink.node.axes
        ]

    @property
    def has_write_conflicts(self) -> bool:
        """Whether different iterations may add to the same entry of a scatter."""
        accumulated = (sink.node for sink in self.sinks if not isinstance(sink, Store))
        return any(_is_scatter(node) and self.index_ in node.summed_axes for node in accumulated)

    def iterate_steps(self) -> Iterator[Step]:
        """Yield the steps of this loop and of all nested loops, in order."""
        for step in self.steps:
            yield from step.iterate_steps() if isinstance(step, Loop) else (step,)


class LoopNest:
    """The loop schedule of a lowered program. `steps` is its top level."""

    def __init__(self, program: Program) -> None:
        self.program, self.graph = program, program.graph
        self._affine_indices: dict[Node, AffineIndex] = {}
        self._dependencies: dict[Step, tuple[Node | Store, ...]] = {}
        # For each fused scatter, the `FUSED_SCATTER_ADD` node whose buffer it accumulates into.
        self.fused_scatters: dict[Node, Node] = {}
        stores = list_stores(program)
        roots = program.get_roots()
        nodes = toposort_nodes(roots) if self.graph.slot_count else []
        use_counts = Counter(chain(roots, *(node.args for node in nodes)))
        sinks = [sink for store in stores for sink in self._split_scatters(store, use_counts)]
        zero_stores = {
            sink.store
            for sink in sinks
            if isinstance(sink, ScatterAdd) and self._is_zero_fill(sink)
        }
        # The outputs that must be zero-filled, because no store writes some of their entries.
        self.zero_filled_outputs = {store.output_index for store in zero_stores}
        self.zero_filled_outputs.update(
            k for k, output in enumerate(program.outputs) if output.has_missing_blocks
        )
        self.steps = self._schedule_steps(sinks, NO_INDICES, {*zero_stores})

    def _split_scatters(self, store: Store, use_counts: Counter[Node]) -> list[Sink]:
        """Split off the scatters that only `store` sums, so that they need no buffer."""
        scatters, others, pending = [], [], [store.node]
        for term in pending:
            is_single_use = term.free and use_counts[term] == 1
            if is_single_use and term.op in (ops.ADD, FUSED_SCATTER_ADD):
                pending += term.args
            elif (
                is_single_use
                and term.op is ops.SCATTER
                and self._can_scatter_inplace(term, store.axes)
            ):
                scatters.append(term)
            else:
                others.append(term)
        if not scatters:
            return [store]
        store = replace(store, node=self.graph.add(others))
        return [store, *(ScatterAdd(scatter, store) for scatter in scatters)]

    def _can_scatter_inplace(self, scatter: Node, axes: Sequence[Index]) -> bool:
        """Return True if `scatter` should add directly to a block with `axes`.

        It is repeated along the axes that it lacks, which is profitable only if it is sparse.
        """
        summed, keys = scatter.summed_axes, scatter.axes
        if scatter.free.issuperset(axes):
            return True
        return len(summed) < len(keys) and self.program.row_indices.union(axes).isdisjoint(summed)

    def _is_zero_fill(self, scatter_add: ScatterAdd) -> bool:
        """Return True if the store only writes zeros, in no loop that the scatter could share."""
        store = scatter_add.store
        return store.node is self.graph.zero and set(scatter_add.node.axes).issuperset(store.axes)

    def get_nesting_key(self, index: Index) -> tuple[float, ...]:
        """Return the nesting sort key: blocked indices first, then the longest, best for SIMD."""
        program, size = self.program, get_integer_value(index.size)
        if index in program.blocked_indices:
            return 0, program.loop_order.index(index)
        length = math.inf if size is None else size
        if index.size in program.small_dimensions:
            length = 1
        return 1, index not in program.row_indices, -length, index.id

    def decompose_index(self, node: Node) -> AffineIndex:
        """Return the affine decomposition of the index expression `node`."""
        if node not in self._affine_indices:
            self._affine_indices[node] = decompose_affine_index(
                self.graph, node, MAX_INDEX_COEFFICIENT
            )
        return self._affine_indices[node]

    def _get_offsets(self, node: Node) -> list[Node]:
        """Return the non-affine parts of the indices of the gather or scatter `node`."""
        offsets = (self.decompose_index(index).offset for index in node.args[1:])
        return [offset for offset in offsets if offset is not None]

    def _is_argument_load(self, node: Node) -> bool:
        """Return True if `node` only loads from an argument, so that each user can repeat it."""
        if node.op is not ops.TAKE or node.args[0].args or not node.free:
            return False
        return all(not offset.args or not offset.free for offset in self._get_offsets(node))

    def _get_dependencies(self, step: Step) -> tuple[Node | Store, ...]:
        """Return the steps that must precede `step`. Leaves and argument loads are not steps."""
        if step not in self._dependencies:
            operands: Iterable[Node]
            node = get_step_node(step)
            if _is_copy(step):
                operands = (node,)
            elif node.op.kind is Kind.GATHER_SCATTER:
                operands = (node.args[0], *self._get_offsets(node))
            else:
                operands = node.args
            if node.op is FUSED_SCATTER_ADD:
                self.fused_scatters |= dict.fromkeys(node.args, node)
            dependencies: list[Node | Store] = [step.store] if isinstance(step, ScatterAdd) else []
            for operand in operands:
                if operand.args:
                    dependencies += (
                        self._get_dependencies(operand)
                        if self._is_argument_load(operand)
                        else (operand,)
                    )
            self._dependencies[step] = tuple(dependencies)
        return self._dependencies[step]

    def _get_outer_index(self, step: Step, bound: frozenset[Index]) -> Index | None:
        """Return the index of the outermost loop of `step` that is not in `bound`, or None."""
        node = get_step_node(step)
        if _is_copy(step):
            indices = frozenset(step.axes) if isinstance(step, Store) else node.free
        elif node.op is FUSED_SCATTER_ADD:
            return None
        else:
            indices = get_loop_indices(node)
        if isinstance(step, ScatterAdd):
            indices |= set(step.store.axes) - node.free
        return None if indices <= bound else min(indices - bound, key=self.get_nesting_key)

    def _schedule_steps(
        self, sinks: Sequence[Step], bound: frozenset[Index], available: set[Step]
    ) -> list[Step | Loop]:
        """Schedule `sinks` inside the loops over `bound`, omitting the steps in `available`."""
        pending: list[Step] = sort_postorder(sinks, self._get_dependencies, available)
        outer_indices = {step: self._get_outer_index(step, bound) for step in pending}
        if not any(outer_indices.values()):
            return [*pending]
        # The steps that outlive their loop, and for each step, the dependencies that must be
        # complete before its loop starts.
        materialized: set[Step] = set(sinks)
        barriers: dict[Step, set[Step]] = {}
        for step in pending:
            barriers[step] = {
                x
                for x in self._get_dependencies(step)
                if x not in available and not _can_fuse(x, step, outer_indices)
            }
            materialized |= barriers[step]
        for step in pending:
            barriers[step].update(
                x for x in self._get_dependencies(step) if x in materialized and _is_scatter(x)
            )

        steps: list[Step | Loop] = []
        scheduled = set(available)
        while pending:
            ready: set[Step] = set()
            loops: dict[Index, list[Step]] = {}
            for step in pending:
                if not barriers[step] <= scheduled:
                    continue
                if all(x in scheduled or x in ready for x in self._get_dependencies(step)):
                    if (index := outer_indices[step]) is None:
                        steps.append(step)
                        scheduled.add(step)
                    else:
                        ready.add(step)
                        if step in materialized:
                            loops.setdefault(index, []).append(step)
            if loops:
                # Inner loops go first, so that as much as possible shares one pass over the rows.
                index = max(loops, key=self.get_nesting_key)
                results = loops[index]
                if bound or index not in self.program.blocked_indices:
                    results += self._find_live_out(results, pending, scheduled)
                steps.append(self._build_loop(index, results, bound, scheduled))
                scheduled.update(results)
            pending = sort_postorder(sinks, self._get_dependencies, scheduled)
        return steps

    def _find_live_out(
        self, results: list[Step], pending: list[Step], scheduled: set[Step]
    ) -> list[Step]:
        """Return the nodes besides `results` that the loop computes and later steps need.

        An outermost loop over a blocked index recomputes them instead.
        """
        body = sort_postorder(results, self._get_dependencies, scheduled)
        body_steps = set(body)
        later_operands = {
            x for step in pending if step not in body_steps for x in self._get_dependencies(step)
        }
        later_operands.difference_update(results)
        return [
            x
            for x in body
            if isinstance(x, Node) and x in later_operands and x.op is not ops.SCATTER
        ]

    def _build_loop(
        self, index: Index, results: list[Step], bound: frozenset[Index], scheduled: set[Step]
    ) -> Loop:
        """Return the loop over `index` that computes `results`."""
        buffer_stores = [
            BufferStore(x, x.op is ops.SCATTER or (x.op.kind is Kind.REDUCTION and index in x.axes))
            for x in results
            if isinstance(x, Node)
        ]
        sinks = [*buffer_stores, *(x for x in results if not isinstance(x, Node))]
        return Loop(
            index, self._schedule_steps(sinks, bound | {index}, scheduled), sinks, buffer_stores
        )


def get_step_node(step: Step) -> Node:
    return step if isinstance(step, Node) else step.node


def _is_copy(step: Step) -> bool:
    """Return True if `step` writes a finished node, instead of computing it or a term of it."""
    return isinstance(step, Store) or (isinstance(step, BufferStore) and not step.accumulates)


def _is_scatter(step: Step) -> bool:
    return isinstance(step, Node) and step.op is ops.SCATTER


def _can_fuse(operand: Node | Store, user: Step, outer_indices: dict[Step, Index | None]) -> bool:
    """Return True if one iteration of the loop of `user` can compute all it reads of `operand`."""
    index = outer_indices[user]
    if index is None or outer_indices[operand] is not index:
        return False
    if isinstance(operand, Store):
        return index not in get_step_node(user).axes
    if index not in operand.free:
        return False
    if operand.op is ops.SCATTER and index in operand.axes:
        return False
    if isinstance(user, Node) and user.op is ops.TAKE and user.args[0] is operand:
        return index not in user.axes
    return True
