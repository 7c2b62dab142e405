"""The record that declares an operation, with everything that any pass needs to know of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import reduce
from typing import TYPE_CHECKING, Any, NamedTuple

# Not lazy imports: creating the classes below would resolve those, in the middle of a cycle.
if TYPE_CHECKING:
    from symjac.ir.builder import Graph
    from symjac.ir.node import Index, Node


class Kind(Enum):
    """How an operation treats indices."""

    LEAF = auto()
    ELEMENTWISE = auto()
    REDUCTION = auto()  # combines the entries along `node.axes`, in any order
    ARRAY_PRIMITIVE = auto()  # maps arrays over the core axes `node.axes` to arrays
    GATHER_SCATTER = auto()  # moves entries; operands after the first are positions


class Trait(Enum):
    """A property of an operation that some pass relies on. Omitting one is always safe."""

    __hash__ = object.__hash__  # Enum's own is written in Python, and passes test every node.

    # The stages at which it occurs. By default it occurs at all of them.
    NUMERIC_ONLY = auto()  # never in a closed form
    SYMBOLIC_ONLY = auto()  # never compiled
    LOWERED = auto()  # created by lowering, so neither differentiated nor in a closed form

    # Algebra
    LINEAR = auto()  # in its first operand
    MULTIPLICATION = auto()
    POWER = auto()  # its first two operands are a base and an exponent
    LOGARITHM = auto()  # infinite where its operand is 0
    ODD = auto()  # in its first operand
    EVEN = auto()
    HYPERBOLIC = auto()  # sinh or cosh
    ERF = auto()
    ERFC = auto()

    # Smoothness
    FINITE_DERIVATIVE = auto()  # its value and partials are finite wherever its operands are
    SINGULAR_DERIVATIVE = auto()  # it has an infinite derivative at a finite value
    DERIVATIVE_SHARES_DOMAIN = auto()  # its partials are not finite wherever it is undefined
    HAS_POLES = auto()
    KINK = auto()  # continuous, with a jump in its derivative
    STEP = auto()  # a jump at 0

    # Behaviour at an infinite operand
    BOUNDED = auto()  # finite on both sides
    BOUNDED_ON_ONE_SIDE = auto()
    UNBOUNDED = auto()  # infinite on at least one side
    SATURATES = auto()  # its derivative decays exponentially on both sides
    SATURATES_BELOW = auto()
    EXPONENTIAL_GROWTH = auto()
    MAY_BE_UNSTABLE = auto()  # an expression around it may overflow or cancel


class LinearMap(NamedTuple):
    """One term of a JVP.

    d node = scatter(weight · take(d operand, gather_map), summed_axes, scatter_map)

    Swapping the two maps transposes it, which is all that the reverse sweep needs.
    """

    weight: Node
    gather_map: Mapping[Index, Node] = frozendict()
    summed_axes: tuple[Index, ...] = ()
    scatter_map: Mapping[Index, Node] = frozendict()


class ArraySignature(NamedTuple):
    """The core axes of each operand and result of an array primitive, as indices into `node.axes`.

    Every other free index of an operand is a batch axis.
    """

    operands: tuple[tuple[int, ...], ...]
    results: tuple[tuple[int, ...], ...]

    @classmethod
    def from_subscripts(cls, subscripts: str) -> ArraySignature:
        """Parse subscripts such as "ij,j->i". `node.axes` lists them in order of appearance."""
        letters = list(dict.fromkeys(filter(str.isalpha, subscripts)))
        operands, results = (
            tuple(tuple(map(letters.index, array)) for array in side.split(","))
            for side in subscripts.split("->")
        )
        return cls(operands, results)


class Reduction(NamedTuple):
    """The binary operation that a reduction applies, and its result on an empty range."""

    combine: Op
    identity: float


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Op:
    """An operation. A pass that needs a field that is None raises `UnsupportedError`."""

    name: str
    kind: Kind = Kind.ELEMENTWISE
    # None for any number of operands.
    operand_count: int | None = None
    # Whether the result is a truth value.
    is_boolean: bool = False
    traits: frozenset[Trait] = frozenset()
    signature: ArraySignature | None = None
    reduction: Reduction | None = None
    # (numerator, denominator), if the function is a quotient of two others. None stands for 1.
    quotient: tuple[Op | None, Op] | None = None

    # Builds an elementwise node on the given operands, with algebraic simplifications.
    simplify: Callable[[Graph, tuple[Node, ...]], Node] | None = None
    # Rewrites the node in simpler operations once no more derivatives are needed.
    expand: Callable[[Graph, Node], Node] | None = None

    # d node / d args[k], for an elementwise operation.
    partial: Callable[[Graph, Node, int], Node] | None = None
    # The linear maps that add up to the node's tangent from that of args[k], for any other kind.
    jvp: Callable[[Graph, Node, int], list[LinearMap]] | None = None
    # Outside this condition args[k] has no influence, whatever its own derivative is.
    guard: Callable[[Graph, Node, int], Node] | None = None
    # Whether derivatives treat a real result as a constant, so that it needs neither rule.
    is_locally_constant: bool = False

    # Builds the closed form from those of the operands. For an array primitive, those are SymPy
    # matrices, after a function `build(cls, *args)` that makes an unevaluated SymPy object, and
    # several results are returned as a tuple.
    closed_form: Callable[..., Any] | None = None

    # Numeric implementations, of two operands if any number is allowed. The first may raise an
    # ArithmeticError or a ValueError; the second may not, and has any core axes last.
    scalar_impl: Callable[..., Any] | None = None
    array_impl: Callable[..., Any] | None = None
    # The C library's function, which native code calls.
    libm_name: str | None = None

    def __repr__(self) -> str:
        return self.name

    def call_implementation(self, implementation: Callable[..., Any], operands: list[Any]) -> Any:
        """Apply `implementation`, which is `scalar_impl` or `array_impl`, to all `operands`."""
        if self.operand_count is None:
            return reduce(implementation, operands)
        return implementation(*operands)
