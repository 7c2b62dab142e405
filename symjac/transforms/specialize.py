"""Specialization of a function definition to constant sizes."""

from collections.abc import Mapping
from typing import Any

from symjac.autodiff.jacobian import Mode
from symjac.errors import InputError
from symjac.frontend.signature import Signature, get_input_name
from symjac.ir.block_tensor import Tensor
from symjac.ir.builder import Graph
from symjac.ir.clone import GraphCloner
from symjac.ir.instrumentation import compiler_pass
from symjac.ir.node import Index, Node, toposort_nodes
from symjac.ir.ops import INPUT
from symjac.transforms.definition import FunctionDefinition
from symjac.validation import validate_count


class Specialization(FunctionDefinition):
    """`parent` with the integer `sizes`, keyed by symbol or name, substituted.

    Closed forms are unrolled; compiled code still operates on arrays.
    """

    is_unrolled = True

    def __init__(self, parent: FunctionDefinition, sizes: Mapping[Any, Any]) -> None:
        super().__init__()
        self.parent, self.sizes = parent, dict(sizes)
        signature, graph = parent.signature, Graph()
        size_values = _resolve_sizes(signature, self.sizes)
        substitutions = {leaf: (graph.const(size), ()) for leaf, size in size_values.items()}
        self._cloner = GraphCloner(signature.point.graph, graph, substitutions)
        point = self._cloner.clone_tensor(signature.point)
        self._cloner.clone_nodes(list(signature.inputs.values()))
        inputs = {
            symbol: graph.inputs[symbol]
            for symbol, leaf in signature.inputs.items()
            if leaf not in size_values
        }
        self.signature = Signature(signature.variables, point, inputs)
        self.dims = self._cloner.clone_tensor(Tensor(graph, parent.dims, {})).dims

    def build_tensor(self, mode: Mode) -> Tensor:
        return self._substitute_sizes(self.parent.get_tensor(mode))

    def collect_reads(self, mode: Mode) -> Tensor:
        return self._substitute_sizes(self.parent.collect_reads(mode))

    @compiler_pass
    def _substitute_sizes(self, tensor: Tensor) -> Tensor:
        graph = self.signature.point.graph.fork()
        return self._cloner.fork_cloner(tensor.graph, graph).clone_tensor(tensor)


def _resolve_sizes(signature: Signature, sizes: Mapping[Any, Any]) -> dict[Node, int]:
    """Validate `sizes`, and return their values keyed by input node."""
    indices = [
        node for node in signature.point.graph.node_table.values() if isinstance(node, Index)
    ]
    size_inputs = [
        node for node in toposort_nodes(index.size for index in indices) if node.op is INPUT
    ]
    size_values: dict[Node, int] = {}
    for key, value in sizes.items():
        if isinstance(key, str):
            name = key
            matches = [leaf for leaf in size_inputs if get_input_name(leaf.symbol) == key]
        else:
            name = get_input_name(key)
            matches = [leaf for leaf in size_inputs if leaf.symbol == key]
        if len(matches) > 1:
            raise InputError(f"several sizes are named {name}; pass a mapping keyed by symbol")
        if not matches:
            names = ", ".join(sorted(get_input_name(leaf.symbol) for leaf in size_inputs))
            raise InputError(
                f"{name} is not one of the function's symbolic sizes ({names or 'it has none'}); "
                "to fix a parameter, use bind"
            )
        size = validate_count(f"the size {name}", value, 0)
        previous_size = size_values.setdefault(matches[0], size)
        if previous_size != size:
            raise InputError(f"the size {name} is given twice, as {previous_size} and {size}")
    return size_values
