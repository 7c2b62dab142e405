"""Schedules a program for NumPy: what is computed in full, and what in blocks in which loop."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from symjac.ir import ops
from symjac.ir.gather_scatter import get_attribute_indices, get_index_renaming
from symjac.ir.node import Index, Node, sort_indices
from symjac.ir.op import Kind
from symjac.lowering.lower import CONSTANT_TABLE, FUSED_SCATTER_ADD, lower_program
from symjac.lowering.program import Program
from symjac.lowering.schedule import (
    AffineIndex,
    Store,
    decompose_affine_index,
    get_loop_indices,
    list_stores,
    sort_postorder,
)

# Up to this many passes over a full result cost less than computing blocks and copying them.
MAX_INPLACE_PASSES = 3


@dataclass(frozen=True, eq=False)
class BlockLoop:
    """Steps that run on one block of the range of `index` at a time.

    Operands from outside the loop are materialized, and sliced along `index`. The `results` outlive
    the loop: reductions accumulate, scatters add in place, and the others are filled by block.
    """

    index: Index
    steps: list[Node | Store]
    results: list[Node]


class BlockSchedule:
    """A lowered program as topologically sorted `steps`, which run after those in `sizes`."""

    def __init__(self, program: Program) -> None:
        self.program = program = lower_program(program)
        self.graph = program.graph
        self._affine_indices: dict[Node, AffineIndex] = {}
        self._operands: dict[Node | Store, tuple[Node, ...]] = {}
        self._outer_indices: dict[Node | Store, Index | None] = {}
        streamed = () if program.is_unblocked else program.loop_order
        self._ranks = {index: rank for rank, index in enumerate(streamed)}
        stores = [_absorb_renaming(store) for store in list_stores(program)]
        order: list[Node | Store] = sort_postorder(stores, self.get_operands)
        # For each fused scatter, the `FUSED_SCATTER_ADD` node whose array it accumulates into.
        self.fused_scatters = {
            part: step
            for step in order
            if isinstance(step, Node) and step.op is FUSED_SCATTER_ADD
            for part in step.args
        }
        self.indices = self._collect_indices(order)
        self.sizes: list[Node | Store] = sort_postorder(
            [i.size for i in self.indices], self.get_operands
        )
        self.materialized = self._find_materialized(order)
        self.steps = self._schedule_steps(order)

    def decompose_index(self, node: Node) -> AffineIndex:
        """Return the affine decomposition of the index expression `node`, without its modulus."""
        if node not in self._affine_indices:
            dividend = node if get_modulus(node) is None else node.args[0]
            self._affine_indices[node] = decompose_affine_index(self.graph, dividend)
        return self._affine_indices[node]

    def get_operands(self, step: Node | Store) -> tuple[Node, ...]:
        """Return the values that `step` reads.

        An addition reads a negated term unsigned, and subtracts it. The affine part of an index
        expression is never a value.
        """
        if step not in self._operands:
            if isinstance(step, Store):
                operands: tuple[Node, ...] = (step.node,)
            elif step.op.kind is Kind.GATHER_SCATTER:
                parts: list[Node | None] = []
                for index in step.args[1:]:
                    parts += [self.decompose_index(index).offset, get_modulus(index)]
                operands = (step.args[0], *filter(None, parts))
            elif step.op is ops.ADD:
                operands = tuple(map(ops.strip_negation, step.args))
            else:
                operands = step.args
            self._operands[step] = operands
        return self._operands[step]

    def is_view(self, node: Node) -> bool:
        """Return True if `node` is a gather that only slices: each index strides along one axis."""
        if node.op is not ops.TAKE:
            return False
        result_indices = list(node.args[0].free.difference(node.axes))
        for strides, _, offset in map(self.decompose_index, node.args[1:]):
            if len(strides) > 1 or (offset and offset.free):
                return False
            result_indices += strides
        return len(result_indices) == len(set(result_indices))

    def _get_outer_index(self, step: Node | Store) -> Index | None:
        """Return the outermost blocked index along which `step` can be split, or None."""
        if step not in self._outer_indices:
            indices: Iterable[Index]
            if isinstance(step, Store):
                indices = step.axes
            elif step.op in (ops.INPUT, FUSED_SCATTER_ADD, CONSTANT_TABLE):
                indices = ()
            else:
                indices = get_loop_indices(step)
            ranked = [index for index in indices if index in self._ranks]
            self._outer_indices[step] = min(ranked, key=self._ranks.__getitem__, default=None)
        return self._outer_indices[step]

    def _collect_indices(self, order: list[Node | Store]) -> tuple[Index, ...]:
        tensors = (*self.program.arguments, *self.program.outputs)
        indices = {
            index
            for tensor in tensors
            for dim in tensor.dims
            for segment in dim
            for index in segment
        }
        for step in order:
            if isinstance(step, Node):
                indices.update(step.free, get_attribute_indices(step))
            else:
                indices.update(step.axes)
        return sort_indices(indices)

    def _get_fusable_operands(self, step: Node | Store) -> list[Node]:
        """Return the operands of `step` that can be computed block by block in its loop."""
        index = self._get_outer_index(step)
        operands = self.get_operands(step)
        if isinstance(step, Node) and step.op is ops.TAKE and index in step.axes:
            operands = tuple(x for x in operands[1:] if x is not step.args[0])
        return [
            node
            for node in operands
            if index in node.free
            and self._get_outer_index(node) is index
            and not (node.op is ops.SCATTER and index in node.axes)
        ]

    def _should_block(self, step: Node | Store) -> bool:
        """Return True if running `step` in blocks would avoid a full-size temporary."""
        if isinstance(step, Store):
            is_only_block = len(self.program.outputs[step.output_index].blocks) == 1
            if not is_only_block or not step.node.free:
                return self._get_outer_index(step) is not None
            return bool(self._get_fusable_operands(step)) and self._should_block(step.node)
        return bool(self._get_temporaries(step)) and not self._is_computable_inplace(
            step, MAX_INPLACE_PASSES
        )

    def _get_temporaries(self, node: Node) -> set[Node]:
        """Return the fusable operands of `node` that need an array of their own."""
        return {
            x
            for x in self._get_fusable_operands(node)
            if not self.is_view(x) or self._get_fusable_operands(x)
        }

    def _is_computable_inplace(self, node: Node, max_passes: int) -> bool:
        """Return True if `max_passes` passes over the result array suffice to compute `node`."""
        if not max_passes or node.op.kind is not Kind.ELEMENTWISE or is_boolean(node):
            return False
        temporaries = self._get_temporaries(node)
        return len(temporaries) < 2 and all(
            x.free == node.free and self._is_computable_inplace(x, max_passes - 1)
            for x in temporaries
        )

    def _find_materialized(self, order: list[Node | Store]) -> set[Node | Store]:
        """Return the steps whose full result must exist, not only one block at a time."""
        materialized: set[Node | Store] = {step for step in order if isinstance(step, Store)}
        for step in reversed(order):
            in_loop = step not in materialized or self._should_block(step)
            materialized.update(
                set(self.get_operands(step)).difference(
                    self._get_fusable_operands(step) if in_loop else ()
                )
            )
        return materialized

    def _schedule_steps(self, pending: list[Node | Store]) -> list[Node | Store | BlockLoop]:
        """Return the steps of `pending` in execution order, grouped into loops."""
        steps: list[Node | Store | BlockLoop] = []
        scheduled, ready = set(self.sizes), set(self.sizes)
        while pending := [step for step in pending if step not in scheduled]:
            waiting = []
            sinks: dict[Index, list[Node | Store]] = {}
            for step in pending:
                if not ready.issuperset(self.get_operands(step)):
                    waiting.append(step)
                elif step not in self.materialized:
                    ready.add(step)
                elif (index := self._get_outer_index(step)) and self._should_block(step):
                    sinks.setdefault(index, []).append(step)
                    waiting.append(step)
                else:
                    steps.append(step)
                    scheduled.add(step)
                    ready.add(step)
            if sinks:
                # Inner loops go first, so that as much as possible shares one pass over the rows.
                index = max(sinks, key=self._ranks.__getitem__)
                if index not in self.program.row_indices:
                    sinks[index] += self._materialize_reductions(
                        index, waiting, ready, scheduled, sinks[index]
                    )
                body = sort_postorder(sinks[index], self.get_operands, scheduled)
                steps.append(
                    BlockLoop(index, body, [x for x in sinks[index] if isinstance(x, Node)])
                )
                scheduled.update(sinks[index])
                ready.update(sinks[index])
            pending = waiting
        return steps

    def _materialize_reductions(
        self,
        index: Index,
        waiting: list[Node | Store],
        ready: set[Node | Store],
        scheduled: set[Node | Store],
        sinks: list[Node | Store],
    ) -> list[Node]:
        """Materialize and return the inner reductions that only a later loop needs.

        That loop then need not recompute them or their operands.
        """
        roots = [x for step in waiting for x in self._get_fusable_operands(step) if x in ready]
        later_nodes = sort_postorder(
            roots, lambda x: self._get_fusable_operands(x) if x.op in (ops.MUL, ops.NEG) else ()
        )
        reductions = [
            x
            for x in later_nodes
            if x.op.kind is Kind.REDUCTION
            and self._get_outer_index(x) is index
            and x not in scheduled
        ]
        reduction_operands = [x for step in reductions for x in self.get_operands(step)]
        computed = set(sort_postorder([*sinks, *reduction_operands], self.get_operands, scheduled))
        retained = [node for node in reductions if node not in computed]
        self.materialized.update(retained)
        return retained


def get_modulus(node: Node) -> Node | None:
    """Return m if the index expression `node` is x mod m for a loop-invariant m, else None."""
    if node.op is ops.MOD and not node.args[1].free:
        return node.args[1]
    return None


def is_boolean(node: Node) -> bool:
    return (node.args[0] if node.op is ops.TAKE else node).op.is_boolean


def _absorb_renaming(store: Store) -> Store:
    """Fold an index renaming into `store`, so that the renamed value is not materialized."""
    inverse_renames = {new: old for old, new in get_index_renaming(store.node).items()}
    axes = tuple(inverse_renames.get(axis, axis) for axis in store.axes)
    if inverse_renames and len(set(axes)) == len(store.axes):
        return replace(store, node=store.node.args[0], axes=axes)
    return store
