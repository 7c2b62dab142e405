"""Broadcasts the leading axes of a call's arrays against each other, without expanding any."""

import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from symjac.errors import InputError
from symjac.runtime.array_conversion import Array


class Batch:
    """The batch axes of `arrays`: those before the last `ranks[k]` axes of `arrays[k]`.

    Adjacent axes that the same arrays have are coalesced, and axes of length 1 are dropped. For
    each remaining axis, `axes` lists the arrays that have it by index, and `lengths` its length.
    """

    def __init__(self, arrays: Sequence[Array], ranks: Sequence[int], names: Sequence[str]) -> None:
        # The batch shape of each array that has batch axes, by argument index.
        self.batch_shapes = {
            k: array.shape[: array.ndim - rank]
            for k, (array, rank) in enumerate(zip(arrays, ranks, strict=True))
            if array.ndim > rank
        }
        self.shape = broadcast_batch_shapes(
            [(names[k], shape) for k, shape in self.batch_shapes.items()]
        )
        axes, self.lengths = [], []
        nonunit_axes = [axis for axis in range(-len(self.shape), 0) if self.shape[axis] != 1]
        for array_indices, group in groupby(nonunit_axes, self._find_varying_arrays):
            axes.append(array_indices)
            self.lengths.append(math.prod(self.shape[axis] for axis in group))
        self.axes = tuple(axes)
        self.arrays = list(arrays)
        for k, shape in self.batch_shapes.items():
            lengths = [
                n for n, array_indices in zip(self.lengths, axes, strict=True) if k in array_indices
            ]
            self.arrays[k] = arrays[k].reshape((*lengths, *arrays[k].shape[len(shape) :]))

    def _find_varying_arrays(self, axis: int) -> tuple[int, ...]:
        """Return the indices of the arrays that vary along the negative batch `axis`."""
        return tuple(k for k, x in self.batch_shapes.items() if len(x) >= -axis and x[axis] != 1)

    @property
    def arguments(self) -> list[Any]:
        return [*map(to_kernel_argument, self.arrays), *map(float, self.lengths)]

    def loop_over_outer_axes(self, run: Callable[..., Any], inner_axis: int) -> Callable[..., Any]:
        """Extend `run`, a kernel for the batch axis `inner_axis`, by a loop over the others."""
        axes, lengths, array_count = self.axes, self.lengths, len(self.arrays)
        outer_shape = [1 if axis == inner_axis else n for axis, n in enumerate(lengths)]
        array_axes = [
            [axis for axis, array_indices in enumerate(axes) if k in array_indices]
            for k in range(array_count)
        ]

        def run_batch(*arguments: Any) -> Any:
            results: list[Array] = []
            for outer_index in np.ndindex(*outer_shape):
                index = (*outer_index[:inner_axis], slice(None), *outer_index[inner_axis + 1 :])
                slices = [
                    to_kernel_argument(x[tuple(index[axis] for axis in array_axes[k])])
                    if array_axes[k]
                    else x
                    for k, x in enumerate(arguments[:array_count])
                ]
                output = run(*slices, float(lengths[inner_axis]))
                parts = output if type(output) is tuple else (output,)
                if not results:
                    results = [np.empty((*lengths, *part.shape[1:])) for part in parts]
                for result, part in zip(results, parts, strict=True):
                    result[index] = part
            return tuple(results) if type(output) is tuple else results[0]

        return run_batch

    def build_shape_restorer(self) -> Callable[[Any], Any] | None:
        """Return a function that reshapes results to the batch shape, or None if they have it."""
        shape, axis_count = self.shape, len(self.axes)

        def restore_shape(result: Any) -> Any:
            if type(result) is tuple:
                return tuple(map(restore_shape, result))
            return result.reshape(shape + result.shape[axis_count:])

        return restore_shape if len(shape) > axis_count else None


def to_kernel_argument(array: Array) -> Any:
    return array if array.ndim else float(array)


def broadcast_batch_shapes(shapes: list[tuple[str, tuple[int, ...]]]) -> tuple[int, ...]:
    """Return the broadcast of `shapes`, a list of (argument name, batch shape)."""
    if len(distinct := {shape for _, shape in shapes if shape}) < 2:
        return distinct.pop() if distinct else ()
    try:
        return np.broadcast_shapes(*distinct)
    except ValueError:
        description = ", ".join(f"{name} has {shape}" for name, shape in shapes if shape)
        raise InputError(f"the batch shapes do not broadcast: {description}") from None
