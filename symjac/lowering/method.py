"""The methods that a kernel can implement, and their properties."""

from enum import Enum, StrEnum, auto
from typing import NamedTuple, Self


class Space(Enum):
    """The shape that a group of array axes has: that of the variables, or of the outputs."""

    VARIABLES = auto()
    OUTPUTS = auto()


class MethodSpec(NamedTuple):
    """The properties of a `Method`."""

    # The name of the last result, for error messages.
    result_name: str
    # The axes of the last result. A sparse result flattens each space into one axis.
    result_spaces: tuple[Space, ...] = ()
    derivative_order: int = 0
    # Whether the first result is the function's value.
    returns_value: bool = False
    needs_scalar_output: bool = False
    # The shape of the direction, which follows the point, or None if the method takes none.
    direction_space: Space | None = None
    is_sparse: bool = False
    # Whether it differentiates a weighted sum of the outputs. The weights follow any direction.
    is_weighted: bool = False
    # Whether the kernel only prepares or validates the calls of other kernels.
    is_auxiliary: bool = False


_VALUE = MethodSpec("value", (Space.OUTPUTS,), returns_value=True)
_GRADIENT = MethodSpec("gradient", (Space.VARIABLES,), 1, needs_scalar_output=True)
_JACOBIAN = MethodSpec("jacobian", (Space.OUTPUTS, Space.VARIABLES), 1)
_HESSIAN = MethodSpec("hessian", (Space.VARIABLES, Space.VARIABLES), 2, needs_scalar_output=True)
_JVP = MethodSpec("jvp", (Space.OUTPUTS,), 1, direction_space=Space.VARIABLES)
_VJP = MethodSpec("vjp", (Space.VARIABLES,), 1, direction_space=Space.OUTPUTS)
_HVP = MethodSpec(
    "hvp", (Space.VARIABLES,), 2, needs_scalar_output=True, direction_space=Space.VARIABLES
)
_PATTERN = MethodSpec("sparsity pattern", is_auxiliary=True)


class Method(StrEnum):
    """What a kernel computes. Unless auxiliary or weighted, it names a method of `Compiled`.

    `VALUE` is the exception: it is `Compiled.__call__`.
    """

    spec: MethodSpec

    def __new__(cls, name: str, spec: MethodSpec) -> Self:
        member = str.__new__(cls, name)
        member._value_, member.spec = name, spec
        return member

    VALUE = "value", _VALUE
    GRADIENT = "gradient", _GRADIENT
    JACOBIAN = "jacobian", _JACOBIAN
    HESSIAN = "hessian", _HESSIAN
    VALUE_AND_GRADIENT = "value_and_gradient", _GRADIENT._replace(returns_value=True)
    VALUE_AND_JACOBIAN = "value_and_jacobian", _JACOBIAN._replace(returns_value=True)
    JVP = "jvp", _JVP
    VJP = "vjp", _VJP
    HVP = "hvp", _HVP
    SPARSE_JACOBIAN = "sparse_jacobian", _JACOBIAN._replace(is_sparse=True)
    SPARSE_HESSIAN = "sparse_hessian", _HESSIAN._replace(is_sparse=True)
    WEIGHTED_HESSIAN = "weighted_hessian", _HESSIAN._replace(is_weighted=True)
    WEIGHTED_HVP = "weighted_hvp", _HVP._replace(is_weighted=True)
    SPARSE_WEIGHTED_HESSIAN = (
        "sparse_weighted_hessian",
        _HESSIAN._replace(is_sparse=True, is_weighted=True),
    )
    SPARSE_JACOBIAN_PATTERN = "sparse_jacobian_pattern", _PATTERN
    SPARSE_HESSIAN_PATTERN = "sparse_hessian_pattern", _PATTERN
    SPARSE_WEIGHTED_HESSIAN_PATTERN = "sparse_weighted_hessian_pattern", _PATTERN
    BOUNDS_CHECK = "bounds_check", MethodSpec("invalid indices", is_auxiliary=True)

    @property
    def pattern_method(self) -> Method:
        """The method that returns the row and column indices of this sparse method's terms."""
        return _PATTERN_METHODS[self]


_PATTERN_METHODS = {
    Method.SPARSE_JACOBIAN: Method.SPARSE_JACOBIAN_PATTERN,
    Method.SPARSE_HESSIAN: Method.SPARSE_HESSIAN_PATTERN,
    Method.SPARSE_WEIGHTED_HESSIAN: Method.SPARSE_WEIGHTED_HESSIAN_PATTERN,
}
