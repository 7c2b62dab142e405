"""Weighted sums of a function's outputs, whose Hessians are the terms of a Lagrangian's."""

from symjac.autodiff.jacobian import Mode
from symjac.frontend.signature import AuxiliarySymbol
from symjac.ir.block_tensor import Tensor, make_scalar_tensor
from symjac.ir.instrumentation import compiler_pass
from symjac.transforms.definition import FunctionDefinition


class WeightedSum(FunctionDefinition):
    """Σᵢ Σₖ wₖᵢ cᵢᵏ over the outputs c of `parent`, for k from 1 to `degree`.

    The weights wₖ are the `tensor_arguments`, each in the shape of the outputs. With degree 1 they
    are Lagrange multipliers. With degree 2, the sum can match Σᵢ ρ(cᵢ) to second order for any ρ.
    """

    def __init__(self, parent: FunctionDefinition, degree: int) -> None:
        super().__init__()
        self.parent, self.signature, self.dims = parent, parent.signature, ()
        self._outputs = outputs = parent.get_tensor(Mode.NUMERIC)
        self._graph = graph = outputs.graph.fork()
        self.tensor_arguments = tuple(
            outputs.with_blocks(
                graph,
                [
                    graph.add_input(
                        AuxiliarySymbol("weight", (power, key)), outputs.get_block_axes(key)
                    )
                    for key in outputs.blocks
                ],
            )
            for power in range(1, degree + 1)
        )

    @compiler_pass
    def build_tensor(self, mode: Mode) -> Tensor:
        graph, outputs = self._graph.fork(), self._outputs
        terms = [
            graph.sum_over(
                graph.mul_pair(weights.blocks[key], graph.power(block, graph.const(power))),
                outputs.get_block_axes(key),
            )
            for power, weights in enumerate(self.tensor_arguments, 1)
            for key, block in outputs.blocks.items()
        ]
        return make_scalar_tensor(graph, graph.add(terms))

    def collect_reads(self, mode: Mode) -> Tensor:
        return self.parent.collect_reads(mode)
