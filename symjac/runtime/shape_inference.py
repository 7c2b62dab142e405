"""Infers symbolic sizes from the shapes of arrays, and checks that they are consistent."""

import math
from collections.abc import Iterable

from symjac.errors import InputError
from symjac.frontend.signature import get_input_name
from symjac.ir import ops
from symjac.ir.affine import to_affine_form
from symjac.ir.block_tensor import Dimension
from symjac.ir.node import Node, toposort_nodes
from symjac.lowering.constants import evaluate_constant


class SizeEnvironment:
    """The values of the scalar inputs that sizes depend on."""

    def __init__(self) -> None:
        self.known_values: dict[Node, float] = {}
        self._sources: dict[Node, str] = {}
        self._unsolved: list[tuple[Node, int, str]] = []

    def set_value(self, node: Node, value: float) -> None:
        self.known_values[node] = value
        self._sources[node] = "the value passed"

    def find_unknowns(self, size: Node) -> list[Node]:
        """Return the inputs of `size` that have no value yet."""
        nodes = toposort_nodes([size]) if size.args else [size]
        return [node for node in nodes if node.op is ops.INPUT and node not in self.known_values]

    def __call__(self, size: Node) -> int:
        """Return the length of a range of this `size`. A reversed range is empty."""
        value = self._evaluate_node(size)
        if not math.isfinite(value) or value % 1:
            raise InputError(
                f"a size or a limit must be a whole number, but {self._describe_inputs(size)}"
            )
        return max(int(value), 0)

    def _evaluate_node(self, node: Node) -> float:
        if node.op is ops.INPUT:
            return self.known_values[node]
        if not node.args:
            return evaluate_constant(node)
        implementation = None if node.op.is_boolean else node.op.scalar_impl
        if implementation is None:
            raise InputError(f"a size or a limit cannot hold the operation {node.op.name}")
        return float(
            node.op.call_implementation(implementation, list(map(self._evaluate_node, node.args)))
        )

    def evaluate_shape(self, dims: Iterable[Dimension]) -> tuple[int, ...]:
        return tuple(
            sum(math.prod(self(index.size) for index in part) for part in dim)
            if any(dim)
            else len(dim)
            for dim in dims
        )

    def add_constraint(self, size: Node, length: int, source: str) -> None:
        """Require `size == length`, and solve every constraint that this determines.

        `source` names the axis in error messages, as in "axis 0 of X".
        """
        if not self._solve_constraint(size, length, source):
            self._unsolved.append((size, length, source))
        while solvable := [x for x in self._unsolved if self._solve_constraint(*x)]:
            self._unsolved = [x for x in self._unsolved if x not in solvable]

    def _solve_constraint(self, size: Node, length: int, source: str) -> bool:
        """Solve or validate `size == length`. Return False if it is still underdetermined."""
        if size.op is ops.INPUT and size not in self.known_values:
            self.known_values[size], self._sources[size] = float(length), source
        elif self.find_unknowns(size):
            return self._solve_affine(size, length, source)
        elif self(size) != length:
            detail = f" ({self._describe_inputs(size)})" if size.op is not ops.CONST else ""
            raise InputError(f"{source} has length {length}, but should have {self(size)}{detail}")
        return True

    def _solve_affine(self, size: Node, length: int, source: str) -> bool:
        coefficients = to_affine_form(size)
        atom, *others = [atom for atom in coefficients if atom and self.find_unknowns(atom)]
        if others or atom.op is not ops.INPUT:
            return False
        self.known_values[atom] = 0.0
        value = (length - self._evaluate_node(size)) / coefficients[atom]
        if value % 1:
            raise InputError(
                f"{source} has length {length}, which no integer {_get_input_name(atom)} gives"
            )
        self.known_values[atom], self._sources[atom] = value, source
        return True

    def _describe_inputs(self, size: Node) -> str:
        inputs = [node for node in toposort_nodes([size]) if node.op is ops.INPUT]
        return ", ".join(
            f"{_get_input_name(x)} = {self.known_values[x]:.15g} from {self._sources[x]}"
            for x in inputs
        )


def _get_input_name(node: Node) -> str:
    return get_input_name(node.symbol)
