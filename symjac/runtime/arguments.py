"""Validates the arguments of one call, and infers its sizes and its batch shape."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import sympy as sp

from symjac.containers.dask_frames import compute_together, find_shuffles, is_dask, is_dask_frame
from symjac.containers.matching import ArrayEntries, read_variables
from symjac.containers.plain import PLAIN_TYPES
from symjac.errors import InputError, TooLargeError
from symjac.frontend.convert_indexed import ARRAY_TYPES, get_declared_shape
from symjac.frontend.signature import format_names, get_input_name
from symjac.ir.block_tensor import Dimension
from symjac.ir.builder import Graph
from symjac.ir.node import Node, toposort_nodes
from symjac.ir.ops import INPUT
from symjac.lowering.method import Method, Space
from symjac.lowering.program import Kernel
from symjac.runtime.array_conversion import Array, as_real
from symjac.runtime.broadcast import Batch, broadcast_batch_shapes
from symjac.runtime.csr_assembly import CsrAssembler
from symjac.runtime.dispatch import choose_kernel
from symjac.runtime.kernel_cache import KernelCache
from symjac.runtime.row_indexes import merge_indexes, validate_entry_order, validate_paired_shuffles
from symjac.runtime.shape_inference import SizeEnvironment

# 16 GiB of float64.
MAX_RESULT_SIZE = 2**31
MAX_RANGE_LENGTH = 10**12


class CallArguments:
    """The validated arguments of a kernel: the point, any direction, then the signature's inputs.

    With `split_point`, a point that is given by label stays one argument for each variable. Its
    pandas indexes must then agree with `indexes`, those of `values`, and its row order with their
    Dask `shuffles`.
    """

    def __init__(
        self,
        cache: KernelCache,
        values: Mapping[Any, Array],
        point: Any,
        direction: Any = None,
        method: Method = Method.VALUE,
        name: str = "point",
        is_flat: bool = False,
        split_point: bool = False,
        indexes: Mapping[str, Any] | None = None,
        shuffles: Mapping[str, tuple[str, ...]] | None = None,
    ) -> None:
        self.kernel_cache, self.sizes, self.indexes = cache, SizeEnvironment(), indexes or {}
        signature, original_point = cache.signature, point
        if is_dask_frame(point) and point.ndim == 1:  # its index is needed, as labels or as rows
            point = compute_together({name: point})[name]
        # The arguments that are read by position, as they were given.
        positional: dict[str, Any] = {}
        if missing := [symbol for symbol in signature.parameters if symbol not in values]:
            noun = "parameters" if len(missing) > 1 else "parameter"
            raise InputError(
                f"{cache.name} needs a value for the {noun} "
                f"{format_names(missing)}; pass it by keyword or with bind, or list it as a "
                "variable"
            )
        input_arrays = {signature.inputs[symbol]: value for symbol, value in values.items()}
        for node in cache.size_inputs.intersection(input_arrays):
            if input_arrays[node].ndim:
                raise InputError(
                    f"{get_input_name(node.symbol)} is a size, so it must be one number"
                )
            self.sizes.set_value(node, float(input_arrays[node]))
        for node in signature.inputs.values():
            if node.free:
                input_arrays[node] = self._match_sizes(
                    input_arrays[node], node.symbol, _get_axis_sizes(node)
                )
        # The label of each variable, if the point is read by label.
        self.keys: list[Any] = []
        labelled = None if is_flat else self._read_labelled(point, name)
        if labelled and split_point:
            self.keys, self.arrays = labelled
            self.ranks = [len(self._get_variable_sizes(x)) for x in signature.variables]
            self.names = list(map(get_input_name, signature.variables))
        else:
            if not is_flat:
                if labelled:
                    point = self._flatten_variables(labelled[1])
                else:
                    positional[name] = point
                    point = self._read_array(point, name)
            self.arrays, self.ranks, self.names = [point], [len(signature.point.dims)], [name]
        self._is_split = self.ranks != [len(signature.point.dims)]
        for size in cache.range_sizes:
            if self.sizes(size) > MAX_RANGE_LENGTH:
                raise TooLargeError(
                    f"{cache.name} has a range of {self.sizes(size):,} terms, "
                    f"and the limit is {MAX_RANGE_LENGTH:,}"
                )
        direction_space = method.spec.direction_space
        self._direction_index = len(self.arrays) if direction_space else None
        if direction_space is Space.OUTPUTS:
            dims = cache.formula.dims
            self._append_argument(
                "v", self._read_with_shape(direction, dims, "v", "outputs"), len(dims)
            )
        elif direction_space is Space.VARIABLES:
            if labelled := self._read_labelled(direction, "v"):
                vector = self._flatten_variables(labelled[1])
            else:
                positional["v"] = direction
                vector = self._read_array(direction, "v")
            self._append_argument("v", vector, len(signature.point.dims))
        # The number of arguments that hold the point and the direction.
        self.leading_count = len(self.arrays)
        for symbol, node in signature.inputs.items():
            array = (
                input_arrays[node]
                if node in input_arrays
                else np.array(self.sizes.known_values[node])
            )
            self._append_argument(get_input_name(symbol), array, len(node.free))
        self.batch = Batch(self.arrays, self.ranks, self.names)
        is_plain = type(original_point) in PLAIN_TYPES and direction is None
        if not is_flat and (shuffles or not is_plain):
            self._validate_indexes(positional, direction)
            self._validate_shuffles(original_point, direction, shuffles or {})

    def _validate_indexes(self, positional: Mapping[str, Any], direction: Any) -> None:
        """Without batch axes, a pandas index labels the entries of a variable instead of rows."""
        rows = (
            {self.names[0]: positional.get(self.names[0])} if 0 in self.batch.batch_shapes else {}
        )
        if self._direction_index in self.batch.batch_shapes:
            rows["v"] = direction
        if rows := {name: value for name, value in rows.items() if value is not None}:
            merge_indexes(rows, self.indexes)
        variables = self.kernel_cache.signature.variables
        if len(variables) == 1 and isinstance(variables[0], ARRAY_TYPES):
            entries = {k: x for k, x in positional.items() if k not in rows or np.ndim(x) > 1}
            self.indexes = validate_entry_order(entries, self.indexes)

    def _validate_shuffles(
        self, point: Any, direction: Any, shuffles: Mapping[str, tuple[str, ...]]
    ) -> None:
        labels = zip(self.names, self.keys or [None], strict=False)
        sources = {name: _get_source(point, key) for name, key in labels}
        shuffles = {**shuffles, **find_shuffles(sources)}
        shuffles |= find_shuffles({"v": _get_source(direction, None)})
        if shuffles:
            # The axis of a single flat point runs over variables, not rows.
            first_row_argument = 0 if self.keys else self.leading_count
            arrays = {
                name: array
                for k, (name, array) in enumerate(zip(self.names, self.arrays, strict=True))
                if k >= first_row_argument or k in self.batch.batch_shapes or name in shuffles
            }
            validate_paired_shuffles(arrays, shuffles)

    def _append_argument(self, name: str, array: Array, rank: int) -> None:
        self.names.append(name)
        self.arrays.append(array)
        self.ranks.append(rank)

    def _match_sizes(self, array: Array, symbol: Any, sizes: list[Node], label: str = "") -> Array:
        """Validate the trailing axes of `array` against `sizes`, and return the array.

        A column vector may have a last axis of length 1, which is removed.
        """
        label = label or get_input_name(symbol)
        is_column = isinstance(symbol, sp.MatrixSymbol) and symbol.cols == 1
        if is_column and len(sizes) == 1 and array.ndim > 1 and array.shape[-1] == 1:
            array = array if symbol.rows == 1 and array.shape[-2] != 1 else array[..., 0]
        if array.ndim < len(sizes):
            noun = "axis" if len(sizes) == 1 else "axes"
            raise InputError(
                f"{label} has shape {array.shape}, but needs {len(sizes)} "
                f"{noun}: {get_declared_shape(symbol) or ''}"
            )
        lengths = array.shape[array.ndim - len(sizes) :]
        for axis, (size, length) in enumerate(zip(sizes, lengths, strict=True)):
            description = label if array.ndim == 1 else f"axis {axis - len(sizes)} of {label}"
            self.sizes.add_constraint(size, length, description)
        return array

    def _read_array(self, point: Any, name: str) -> Array:
        """Return `point`, which is read by position, as an array of validated shape."""
        signature = self.kernel_cache.signature
        dims, variables = signature.point.dims, signature.variables
        is_one_array = len(variables) == 1 and isinstance(
            variables[0], sp.MatrixSymbol | sp.IndexedBase
        )
        if is_one_array and len(dims) == len(sizes := self._get_variable_sizes(variables[0])):
            label = f"{get_input_name(variables[0])} (the {'direction' if name == 'v' else name})"
            return self._match_sizes(as_real(point, name), variables[0], sizes, label)
        point_sizes = signature.point.get_index_sizes()
        if unknown := [x for size in point_sizes for x in self.sizes.find_unknowns(size)]:
            raise InputError(
                f"a flat {name} does not determine the size {get_input_name(unknown[0].symbol)}; "
                f"pass a mapping from each variable ({format_names(variables)}) to its value"
            )
        return self._read_with_shape(point, dims, name, f"variables ({format_names(variables)})")

    def _read_with_shape(
        self, value: Any, dims: tuple[Dimension, ...], name: str, description: str
    ) -> Array:
        """Return `value` as an array whose trailing axes have the shape of `dims`."""
        array, shape = as_real(value, name), self.sizes.evaluate_shape(dims)
        if shape == (1,) and not array.ndim:
            return array.reshape(1)
        if array.shape[max(array.ndim - len(shape), 0) :] != shape:
            actual = f"{array.size} values" if array.ndim <= 1 else f"shape {array.shape}"
            expected = f"{shape[0]}" if len(shape) == 1 else f"{shape}"
            raise InputError(
                f"{name} has {actual} but {self.kernel_cache.name} has {expected} {description}; "
                f"for a batch, pass shape (N, {', '.join(map(str, shape))})"
            )
        return array

    def get_variable_shape(self, variable: Any) -> tuple[int, ...]:
        return tuple(map(self.sizes, self._get_variable_sizes(variable)))

    def _get_variable_sizes(self, variable: Any) -> list[Node]:
        graph = self.kernel_cache.signature.point.graph
        if variable in graph.inputs:
            return _get_axis_sizes(graph.inputs[variable])
        return [Graph().const(int(size)) for size in get_declared_shape(variable) or ()]

    def _read_labelled(self, point: Any, name: str) -> tuple[list[Any], list[Array]] | None:
        """Return each variable's label and array, or None if `point` is read by position."""
        variables = self.kernel_cache.signature.variables
        if (labelled := read_variables(point, variables, name)) is None:
            return None
        labels, values = labelled
        suffix = " (in v)" if name == "v" else ""
        by_name = {
            get_input_name(x) + suffix: value for x, value in zip(variables, values, strict=True)
        }
        self.indexes = merge_indexes(by_name, self.indexes)
        arrays = []
        for variable, value in zip(variables, values, strict=True):
            convert = _stack_entries if isinstance(value, ArrayEntries) else as_real
            array = convert(value, get_input_name(variable))
            arrays.append(self._match_sizes(array, variable, self._get_variable_sizes(variable)))
        return labels, arrays

    def _flatten_variables(self, parts: list[Array]) -> Array:
        """Concatenate one array for each variable into a flat point, broadcasting batch axes."""
        signature = self.kernel_cache.signature
        ranks = [len(self._get_variable_sizes(variable)) for variable in signature.variables]
        if ranks == [len(signature.point.dims)]:
            return parts[0]
        batch_shapes = [x.shape[: x.ndim - rank] for x, rank in zip(parts, ranks, strict=True)]
        batch_shape = broadcast_batch_shapes(
            list(zip(map(get_input_name, signature.variables), batch_shapes, strict=True))
        )
        flat_parts = []
        for part, part_batch in zip(parts, batch_shapes, strict=True):
            entry_count = math.prod(part.shape[len(part_batch) :])
            flat_parts.append(
                np.broadcast_to(part.reshape(*part_batch, entry_count), (*batch_shape, entry_count))
            )
        return np.concatenate(flat_parts, -1)

    def get_kernel(self, method: Method, batch: Batch | None = None) -> Kernel:
        return choose_kernel(
            self.kernel_cache, method, self.sizes, batch or self.batch, self._is_split
        )

    def validate_index_bounds(self) -> None:
        """Raise if the function reads an array out of bounds for these arguments."""
        cache, bounds_check, batch = self.kernel_cache, self.kernel_cache.bounds_check, self.batch
        if not bounds_check.reads:
            return
        if self._are_size_inputs(bounds_check.inputs) and self._has_validated_sizes():
            return
        if (k := self._direction_index) is not None:
            arrays, ranks, names = self.arrays, self.ranks, self.names
            # The bounds check takes no direction.
            batch = Batch(*([*x[:k], *x[k + 1 :]] for x in (arrays, ranks, names)))
        with np.errstate(all="ignore"):
            kernel = self.get_kernel(Method.BOUNDS_CHECK, batch)
            cache.run_bounds_check(batch.arguments, self.sizes, kernel)
        if all(batch.lengths):  # an empty batch has read nothing
            cache.validated_sizes = dict(self.sizes.known_values)

    def _has_validated_sizes(self) -> bool:
        return bool(self.kernel_cache.validated_sizes == self.sizes.known_values)

    def _are_size_inputs(self, inputs: set[Node]) -> bool:
        return inputs <= self.sizes.known_values.keys()

    def validate_result_size(self, method: Method) -> None:
        """Raise `TooLargeError` for an oversized dense result, before it is allocated."""
        spec = method.spec
        if spec.is_sparse:
            return
        shape = self.batch.shape
        for space in spec.result_spaces:
            shape += self._get_shape(space)
        if math.prod(shape) > MAX_RESULT_SIZE:
            raise TooLargeError(
                f"the dense {spec.result_name} of {self.kernel_cache.name} would have shape "
                f"{shape}, or "
                f"{math.prod(shape) / 2**27:,.0f} GiB; use a Compiled's sparse_jacobian or "
                "sparse_hessian, its jvp, vjp or hvp, or smaller batches"
            )

    def _get_shape(self, space: Space) -> tuple[int, ...]:
        cache = self.kernel_cache
        dims = cache.formula.dims if space is Space.OUTPUTS else cache.signature.point.dims
        return self.sizes.evaluate_shape(dims)

    def get_assembler(self, method: Method) -> Callable[[Array], Any]:
        """Return the function that converts the output of a sparse `method` to a CSR array."""
        if self.batch.batch_shapes:
            names = ", ".join(self.names[k] for k in self.batch.batch_shapes)
            raise InputError(
                f"{method} takes one point, but {names} has batch shape {self.batch.shape}; "
                "call it for each point"
            )
        cache = self.kernel_cache
        cached_sizes, assembler = cache.assemblers.get(method, (None, None))
        if cached_sizes != self.sizes.known_values:
            row_count, column_count = map(
                math.prod, map(self._get_shape, method.spec.result_spaces)
            )
            if self.count_sparse_terms(method) > MAX_RESULT_SIZE // 4:
                raise TooLargeError(
                    f"the {row_count}×{column_count} result of {method} is too dense for memory; "
                    f"use {'hvp' if method.spec.derivative_order == 2 else 'jvp or vjp'}"
                )
            with np.errstate(all="ignore"):
                coordinates = self.get_kernel(method.pattern_method).call(*self.batch.arguments)
            assembler = CsrAssembler(*coordinates, (row_count, column_count))  # type: ignore[call-arg]
            nodes = toposort_nodes(cache.get_program(method.pattern_method).get_roots())
            if self._are_size_inputs({node for node in nodes if node.op is INPUT}):
                cache.assemblers[method] = dict(self.sizes.known_values), assembler
        return assembler  # type: ignore[no-any-return]

    def count_sparse_terms(self, method: Method) -> int:
        """Return the number of terms that a sparse `method` sums, an upper bound on its nnz."""
        return self.sizes.evaluate_shape(self.kernel_cache.get_program(method).outputs[0].dims)[0]


def _get_source(point: Any, key: Any) -> Any:
    """Return what determines the row order of `point[key]`, or of `point` if `key` is None."""
    if not isinstance(point, Mapping):
        return point
    return next(filter(is_dask, point.values()), None) if key is None else point[key]


def _get_axis_sizes(array: Node) -> list[Node]:
    return [axis.size for axis in array.axes]


def _stack_entries(entries: ArrayEntries, name: str) -> Array:
    arrays = [as_real(value, name) for value in entries.values]
    batch_shape = broadcast_batch_shapes([(name, array.shape) for array in arrays])
    return np.stack(np.broadcast_arrays(*arrays), -1).reshape(batch_shape + entries.shape)
