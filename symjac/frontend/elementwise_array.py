"""An array wrapper that restricts a user's numeric implementation to elementwise operations.

An implementation is written for scalars. Given plain arrays, `norm([u, v])` or `u / u.sum()` would
mix the entries of a batch and still broadcast to the expected shape.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

_ELEMENTWISE_FUNCTIONS = frozenset(
    (
        *(np.where, np.clip, np.round, np.sinc, np.i0, np.real, np.imag, np.angle, np.isclose),
        *(np.nan_to_num, np.zeros_like, np.ones_like, np.full_like, np.copy),
    )
)
# Functions that are elementwise in the argument at this position, and take tables in the others.
_LOOKUP_FUNCTIONS = frozendict({np.interp: 0, np.polyval: 1, np.digitize: 0})


class NotElementwise(BaseException):
    """The implementation needs scalars. Not an `Exception`, so its handlers do not catch this."""


class ElementwiseArray(NDArrayOperatorsMixin):
    """Supports operators, ufuncs and a few NumPy functions. Any other use raises."""

    __slots__ = ("_values",)

    def __init__(self, values: Any) -> None:
        self._values = values

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        operands = list(map(_unwrap_operand, inputs))
        # NumPy adds booleans with `or`, whereas Python's True + True is 2.
        adds_booleans = ufunc is np.add and np.result_type(*operands) == np.bool_
        if method != "__call__" or ufunc.signature or options or adds_booleans:
            raise NotElementwise
        result = ufunc(*operands)
        return tuple(map(ElementwiseArray, result)) if ufunc.nout > 1 else ElementwiseArray(result)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function in _LOOKUP_FUNCTIONS:
            # An ElementwiseArray in another position raises when NumPy converts it.
            position, operands = _LOOKUP_FUNCTIONS[function], list(arguments)
            if position >= len(operands) or operands[position] is not self:
                raise NotElementwise
            operands[position] = self._values
        elif function in _ELEMENTWISE_FUNCTIONS and options.keys().isdisjoint(("out", "copy")):
            operands = list(map(_unwrap_operand, arguments))
            options = {key: _unwrap_operand(value) for key, value in options.items()}
        else:
            raise NotElementwise
        result = function(*operands, **options)
        if not isinstance(result, np.ndarray) or result.shape != self._values.shape:
            raise NotElementwise
        return ElementwiseArray(result)

    def _raise_not_elementwise(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NotElementwise

    __array__ = __bool__ = __float__ = __complex__ = __index__ = _raise_not_elementwise

    def _decline_augmented_assignment(self, other: Any) -> Any:
        """Python then evaluates `u += v` as `u = u + v`, as it does for floats."""
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = _decline_augmented_assignment


def _unwrap_operand(operand: Any) -> Any:
    if isinstance(operand, ElementwiseArray):
        return operand._values
    if np.ndim(operand):  # a constant array would broadcast along the batch
        raise NotElementwise
    return operand


def evaluate_elementwise(implementation: Callable[..., Any], arrays: Any) -> Any:
    """Return `implementation(*arrays)` for equal-shape `arrays`, or None if it needs scalars."""
    try:
        result = implementation(*map(ElementwiseArray, arrays))
    except NotElementwise, Exception:  # a real error is raised again by the scalar calls
        return None
    return result._values if isinstance(result, ElementwiseArray) else None
