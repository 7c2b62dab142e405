"""Graph nodes and the traversals that every pass uses.

A node is an array whose axes are its *free indices*; a scalar has none. Operands broadcast by
index, not by position. Every value is a real number or a truth value.
"""

from collections.abc import Hashable, Iterable
from fractions import Fraction
from operator import attrgetter
from typing import Any

from symjac.errors import UnsupportedError
from symjac.ir.op import Kind, Op

type Constant = int | Fraction | float
NO_INDICES: frozenset[Index] = frozenset()


class Node:
    """An interned operation on earlier nodes: equal nodes are the same object.

    The attributes declared here are stored by the subclass that the operation uses. Passes test
    `op` rather than the class; reading an attribute that a node lacks raises `AttributeError`.
    """

    __slots__ = ("args", "free", "id", "op")

    value: Constant  # ConstantNode
    expr: Any  # NumberNode
    symbol: Any  # InputNode
    axes: tuple[Index, ...]  # InputNode, ArrayNode, TableNode
    summed_axes: tuple[Index, ...]  # ArrayNode
    result_index: int  # ArrayNode
    entries: tuple[tuple[Node, ...], ...]  # TableNode

    def __init__(self, op: Op, args: tuple[Node, ...], free: frozenset[Index], id: int) -> None:
        self.op = op
        self.args = args
        self.free = free
        self.id = id

    @property
    def attributes(self) -> dict[str, Hashable]:
        """The attributes by name, in the order in which they follow `op` and `args` in its key."""
        return {name: getattr(self, name) for name in self.__slots__ if type(self) is not Node}

    def __repr__(self) -> str:
        operands = " ".join(f"%{arg.id}" for arg in self.args)
        return f"<%{self.id} {self.op.name} {operands}{self.attributes or ''}>"


class ConstantNode(Node):
    """An exact rational, a float or a truth value."""

    __slots__ = ("value",)


class NumberNode(Node):
    """Any other constant, as the SymPy expression `expr`."""

    __slots__ = ("expr",)


class InputNode(Node):
    """The value of the user's `symbol`: an array over `axes`, or a scalar."""

    __slots__ = ("symbol", "axes")  # noqa: RUF023


class ArrayNode(Node):
    """An operation along `axes`, which are the keys of a take or a scatter.

    A scatter also sums over `summed_axes`. An array primitive has one node for each
    `result_index`, and its kernel is called once for all of them.
    """

    __slots__ = ("axes", "summed_axes", "result_index")  # noqa: RUF023


class TableNode(Node):
    """A constant array over `axes`. Each of `entries` is the constants (value, *position)."""

    __slots__ = ("axes", "entries")


class Index(Node):
    """A loop index over range(size), which is empty if `size` is negative.

    `slot` distinguishes indices of equal size.
    """

    __slots__ = ("size", "slot")

    size: Node
    slot: int


by_id = attrgetter("id")


def sort_indices(indices: Iterable[Index]) -> tuple[Index, ...]:
    """Return `indices` sorted by id, an order that is the same in every process."""
    return tuple(sorted(indices, key=by_id))


def toposort_nodes(roots: Iterable[Node]) -> list[Node]:
    """Return each node reachable from `roots` once, with operands before their users."""
    visited = set(roots)
    nodes = list(visited)
    for node in nodes:
        for arg in node.args:
            if arg not in visited:
                visited.add(arg)
                nodes.append(arg)
    nodes.sort(key=by_id)
    return nodes


def find_dependents(nodes: Iterable[Node], sources: Iterable[Node]) -> set[Node]:
    """Return `sources` and each of `nodes`, given operands first, that depends on one of them."""
    dependents = set(sources)
    for node in nodes:
        if not dependents.isdisjoint(node.args):
            dependents.add(node)
    return dependents


def get_core_axes(node: Node) -> tuple[list[tuple[Index, ...]], tuple[Index, ...]]:
    """Return the core axes of each operand of an array primitive, and those of its result."""
    signature = node.op.signature
    assert signature is not None
    *operand_axes, result_axes = (
        tuple(node.axes[k] for k in array)
        for array in (*signature.operands, signature.results[node.result_index])
    )
    return operand_axes, result_axes


def get_differentiable_operands(node: Node) -> tuple[Node, ...]:
    """Return the differentiable operands of `node`. Raise if its operation has no rule."""
    op = node.op
    if op.partial is not None:
        return node.args
    if op.is_boolean or op.is_locally_constant or op.kind is Kind.LEAF:
        return ()
    if op.jvp is None:
        raise UnsupportedError(f"the operation {op.name} has no derivative rule")
    return node.args[:1] if op.kind is Kind.GATHER_SCATTER else node.args
