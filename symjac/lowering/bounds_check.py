"""Builds the program that checks array reads before a kernel runs."""

import math
from collections.abc import Callable, Sequence

from symjac.errors import OutOfRangeError
from symjac.ir.block_tensor import BlockKey, Tensor
from symjac.ir.node import Node, toposort_nodes
from symjac.ir.ops import INPUT
from symjac.rewrite.array_reads import find_unproven_reads


class BoundsCheck:
    """The reads under the scalar `source` that cannot be proved to be in range at every size.

    `invalid_indices` has one entry per read: an out-of-range index, or -inf if there is none. A
    read is checked only where those of its guards that do not depend on `variables` are true.
    """

    def __init__(self, source: Tensor, variables: Sequence[Node]) -> None:
        graph = source.graph.fork() if source.blocks else source.graph
        self.graph = graph
        self.reads = find_unproven_reads(graph, source, variables)
        self.clamps_indices = any(read.is_guarded for read in self.reads)
        invalid_indices: dict[BlockKey, Node] = {}
        for k, read in enumerate(self.reads):
            # Emitters slice for an unguarded read even if another range around it is empty.
            is_slice = read.position.free and not read.is_guarded
            invalid_indices[(k,)] = read.build_invalid_index(
                graph, graph.true if is_slice else read.is_live
            )
        self.invalid_indices = Tensor(graph, (((),) * len(invalid_indices),), invalid_indices)
        self.inputs = {
            node for node in toposort_nodes(invalid_indices.values()) if node.op is INPUT
        }

    def validate_indices(
        self, invalid_indices: Sequence[float], get_size: Callable[[Node], int]
    ) -> None:
        """Raise `OutOfRangeError` for the first of `invalid_indices` that is not -inf."""
        for read, index in zip(self.reads, invalid_indices, strict=True):
            if index == -math.inf:
                continue
            message = (
                f"the index {index:.15g} is outside {read.format_array()}, which takes whole "
                f"numbers from 0 to {get_size(read.axis.size) - 1}"
            )
            if index < 0:
                message += "; a negative index does not wrap, so use Mod for that"
            raise OutOfRangeError(message)
