"""The plot of the sparsity pattern of a Jacobian or a Hessian."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from symjac.autodiff.jacobian import Mode
from symjac.display.plots.optimization import get_or_create_axes
from symjac.errors import InputError, InputTypeError
from symjac.function import Function
from symjac.ir.block_tensor import make_dense_tensor
from symjac.lowering.method import Method
from symjac.pickling import set_public_module
from symjac.runtime.compiled import Compiled
from symjac.transforms.definition import Derivative
lazy from symjac.symbolic.export_scalar import export_shape

_MAX_CELLS = 300


@set_public_module
def plot_sparsity(
    f: Any, sizes: Mapping[Any, int] | None = None, /, *, ax: Any = None, **named_sizes: int
) -> Any:
    """Draw the entries of a Jacobian or a Hessian that are not always zero.

    `f` is that derivative, a function whose Jacobian is meant, or a dense or sparse matrix.
    Symbolic sizes are given as in `specialize`, and arrays of indices by binding them.
    """
    if isinstance(f, Function | Compiled):
        function, bound_values = (f, {}) if isinstance(f, Function) else (f.function, f.values)
        rows, columns, shape = _compute_sparsity_pattern(
            function, bound_values, {**(sizes or {}), **named_sizes}
        )
    elif len(getattr(f, "shape", ())) == 2 and hasattr(f, "nonzero"):
        (rows, columns), shape = f.nonzero(), f.shape
    else:
        raise InputTypeError(f"plot_sparsity takes a Function or a matrix, not {type(f).__name__}")
    ax = get_or_create_axes(ax, "plot_sparsity")
    # Downsample a large matrix, so that every nonzero remains visible.
    height, width = (min(max(n, 1), _MAX_CELLS) for n in shape)
    cells = np.zeros((height, width))
    cells[
        np.int64(rows) * height // max(shape[0], 1), np.int64(columns) * width // max(shape[1], 1)
    ] = 1
    extent = (-0.5, shape[1] - 0.5, shape[0] - 0.5, -0.5)
    aspect = "equal" if max(shape) <= 8 * min(shape) else "auto"
    ax.imshow(
        cells, "Blues", vmin=0, vmax=1.2, extent=extent, aspect=aspect, interpolation="nearest"
    )
    ax.set(xlabel="column", ylabel="row", title=f"{shape[0]}×{shape[1]}, {len(rows)} nonzero")
    for axis in (ax.xaxis, ax.yaxis):
        axis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    return ax


def _compute_sparsity_pattern(
    f: Function, bound_values: Mapping[Any, Any], sizes: dict[Any, int]
) -> tuple[Any, Any, tuple[int, int]]:
    """Return the row and column indices of the nonzeros, and the flattened matrix's shape."""
    if not (isinstance(f.formula, Derivative) and f.formula.kind in ("jacobian", "hessian")):
        f = f.jacobian()
    formula = f.formula
    assert isinstance(formula, Derivative)
    if sizes or any(any(dim) for dim in formula.dims):
        if formula.wrt:
            raise InputError(
                "the sparsity pattern for arrays in wrt needs numeric values; evaluate the "
                "derivative and pass the matrix itself"
            )
        operand = f.operands[0].specialize(sizes) if sizes else f.operands[0]
        method = Method.SPARSE_HESSIAN if formula.kind == "hessian" else Method.SPARSE_JACOBIAN
        coo = _evaluate_at_random_point(operand, bound_values, method).tocoo()
        return coo.row, coo.col, coo.shape
    tensor = formula.get_tensor(Mode.SHARED)
    shape = [len(dim) for dim in tensor.dims]
    row_rank = len(shape) // 2 if formula.kind == "hessian" else len(formula.parent.dims)
    keys = [key for key, block in tensor.blocks.items() if block is not tensor.graph.zero]
    flat_indices = np.array(
        [np.ravel_multi_index(key, shape) if key else 0 for key in keys], dtype=int
    )
    height, width = math.prod(shape[:row_rank]), math.prod(shape[row_rank:])
    return flat_indices // width, flat_indices % width, (height, width)


def _evaluate_at_random_point(f: Function, bound_values: Mapping[Any, Any], method: Method) -> Any:
    """Return the sparse derivative `method` of `f`. Its pattern is independent of the point."""
    signature, rng = f.formula.signature, np.random.default_rng(0)
    graph = signature.point.graph

    def sample_array(dims: Any) -> Any:
        shape = export_shape(graph, dims)
        if not all(isinstance(length, int) for length in shape):
            raise InputError(f"the shape {shape} is symbolic; give each size, as in n=10")
        return rng.uniform(0.5, 1.0, shape)

    leaves = {x: signature.inputs[x] for x in f.parameters}
    values = {
        x: bound_values[x]
        if x in bound_values
        else sample_array(make_dense_tensor(graph, leaf, leaf.axes).dims)
        for x, leaf in leaves.items()
    }
    return getattr(f.bind(values), method)(sample_array(signature.point.dims))
