"""Runs the IR verifier on the result of a compiler pass."""

from symjac.ir.block_tensor import Tensor
from symjac.ir.verifier import InvalidIRError, verify_ir
from symjac.lowering.program import Program


def verify_pass(pass_name, result):
    try:
        if isinstance(result, Program):
            inputs = {leaf for argument in result.arguments for leaf in argument.blocks.values()}
            outputs = [Tensor(result.graph, x.dims, x.blocks) for x in result.outputs]
            verify_ir(*outputs, inputs=inputs)
        else:
            parts = result if isinstance(result, tuple) else [result]
            verify_ir(*(part for part in parts if isinstance(part, Tensor)))
    except InvalidIRError as error:
        error.add_note(f"after the pass {pass_name}")
        raise
