"""The default backend: kernels made by `sympy.lambdify`."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from symjac.autodiff.jacobian import Mode
from symjac.codegen.numpy.emit_array import compile_array_kernel, compile_elementwise_function
from symjac.codegen.numpy.emit_scalar import compile_scalar_kernel, is_scalar_program
from symjac.ir.block_tensor import make_scalar_tensor
from symjac.lowering.program import Kernel, Program
from symjac.transforms.definition import SourceDefinition


def compile_numpy_kernel(program: Program) -> Kernel:
    """Compile `program` to code on Python floats if it has no indices, else to array code."""
    return (
        compile_scalar_kernel(program)
        if is_scalar_program(program)
        else compile_array_kernel(program)
    )


def build_scalar_program(exprs: Sequence[Any], symbols: Sequence[Any]) -> Program:
    """Return the program of the scalar `exprs`, with one argument for each of `symbols`."""
    definition = SourceDefinition(list(exprs), list(symbols))
    # Step rules tolerate rounding, and a stable 1 - βᵗ would double the cost of Adam's update.
    value = definition.get_tensor(Mode.SHARED)
    graph = value.graph
    arguments = tuple(
        make_scalar_tensor(graph, leaf) for leaf in definition.signature.point.blocks.values()
    )
    outputs = tuple(
        make_scalar_tensor(graph, value.blocks.get((k,), graph.zero)) for k in range(len(exprs))
    )
    return Program(graph, arguments, outputs)


@lru_cache(maxsize=128)
def compile_elementwise(
    exprs: tuple[Any, ...], symbols: tuple[Any, ...]
) -> Callable[..., tuple[Any, ...]]:
    """Compile the scalar `exprs` to one unchecked function of `symbols`, which broadcast."""
    return compile_elementwise_function(build_scalar_program(exprs, symbols))
