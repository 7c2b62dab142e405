"""Selects the layout, and so the kernel, for a call's sizes."""

import math

from symjac.ir.ops import CONST
from symjac.lowering.batching import MIN_INNER_AXIS_LENGTH, CallLayout
from symjac.lowering.method import Method
from symjac.lowering.program import Kernel
from symjac.runtime.broadcast import Batch
from symjac.runtime.kernel_cache import KernelCache
from symjac.runtime.shape_inference import SizeEnvironment

# Up to these sizes of every axis and every intermediate, a loop over blocks is only overhead.
MAX_UNBLOCKED_LENGTH = 512
MAX_UNBLOCKED_SIZE = 2**14
# An intermediate in a block may have this many entries, or as many as the batch has.
MAX_BLOCK_SIZE = 2**18
# A block should span an axis that is long enough for NumPy to vectorise efficiently.
MIN_INNER_LENGTH = 32
# One row of a block should fit the CPU cache.
MAX_ROW_SIZE = 2**15


def choose_kernel(
    cache: KernelCache, method: Method, sizes: SizeEnvironment, batch: Batch, is_split: bool
) -> Kernel:
    """Return the kernel of `method` that takes `batch.arguments`."""
    shapes, lengths = cache.get_program(method).shapes, batch.lengths
    value_shapes = [[*map(sizes, shape)] for shape in shapes] or [[]]
    layout = CallLayout(is_split, batch.axes)
    if not (shapes or lengths):
        return cache.get_kernel(method, layout)
    if len(lengths) > 1 and (batch_size := math.prod(lengths)):
        longest_axis = lengths.index(max(lengths))
        outer = 0 if math.prod(lengths[1:]) <= MAX_ROW_SIZE else longest_axis
        inner = len(lengths) - 1 if lengths[-1] >= MIN_INNER_LENGTH else longest_axis
        # Blocks divide one axis only, so the others multiply the size of each intermediate.
        min_block_size = batch_size // lengths[outer] * max(map(math.prod, value_shapes))
        if min_block_size > max(MAX_BLOCK_SIZE, batch_size):
            kernel = cache.get_kernel(method, CallLayout(is_split, (batch.axes[inner],)))
            return kernel._replace(call=batch.loop_over_outer_axes(kernel.call, inner), entry=None)
        layout = layout._replace(outer_axis=outer, inner_axis=inner)
    value_shapes = [lengths + value for value in value_shapes]
    if all(
        max(x) <= MAX_UNBLOCKED_LENGTH and math.prod(x) <= MAX_UNBLOCKED_SIZE for x in value_shapes
    ):
        return cache.get_kernel(method, layout._replace(is_unblocked=True))
    symbolic = (size for shape in shapes for size in shape if size.op is not CONST)
    small_sizes = frozenset(size for size in symbolic if sizes(size) < MIN_INNER_AXIS_LENGTH)
    return cache.get_kernel(method, layout._replace(small_dimensions=small_sizes))
