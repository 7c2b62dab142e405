"""Adapters to ufunc semantics: float64 results, NaN for non-real values, no domain errors."""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import mpmath
import numpy as np
import sympy as sp

from symjac.errors import InputTypeError, SymjacError, UnsupportedError
from symjac.frontend.elementwise_array import evaluate_elementwise

type Implementation = Callable[..., Any]
# Many functions are only defined at an Integer, but exact values at large ones cost too much.
_MAX_EXACT_INTEGER = 200
_THREAD_STATE = threading.local()
# SymPy's evalf sets mpmath's global precision as it goes.
_EVALF_LOCK = threading.RLock()


def to_real_array(values: Any) -> Any:
    """Return `values` as a new float64 array, with NaN where a value is not real."""
    values = np.asarray(values)
    if values.dtype.kind == "c":
        return np.where(values.imag == 0, values.real, np.nan).astype(float)
    return values.astype(float)


def vectorize_scalar_function(implementation: Implementation) -> Implementation:
    """Return a function of broadcast arrays that calls the scalar `implementation` per entry."""

    def evaluate_arrays(*operands: Any) -> Any:
        entries = np.broadcast(*operands)
        values = [implementation(*map(float, entry)) for entry in entries]
        return to_real_array(values).reshape(entries.shape)[()]

    return evaluate_arrays


def build_evalf_implementation(template: Any, symbols: Sequence[Any]) -> Implementation:
    """Return an implementation of `template` by SymPy's arbitrary-precision evalf.

    It is slow, but defined wherever the function is.
    """

    def to_sympy_number(x: float) -> Any:
        is_small_integer = x.is_integer() and abs(x) <= _MAX_EXACT_INTEGER
        return sp.Integer(int(x)) if is_small_integer else sp.Float(x, 30)

    def evaluate_floats(*operands: float) -> float:
        if any(map(math.isnan, operands)):
            return math.nan
        try:
            with _EVALF_LOCK:
                substituted = template.xreplace(
                    dict(zip(symbols, map(to_sympy_number, operands), strict=True))
                )
                value = complex(sp.N(substituted, 25))
        except ArithmeticError, ValueError, TypeError, mpmath.libmp.NoConvergence:
            return math.nan  # a pole, or a point where SymPy leaves the function unevaluated
        return _to_real_or_nan(value)

    return vectorize_scalar_function(evaluate_floats)


def build_finite_difference_implementation(name: str, orders: Sequence[int]) -> Implementation:
    """Return the partial derivative of `orders` of `mpmath.<name>`, by high-precision differences.

    The implementation returns NaN where two step sizes disagree.
    """

    def evaluate_floats(*operands: float) -> float:
        mp = _get_thread_context()
        try:
            coarse, fine = (
                complex(mp.diff(getattr(mp, name), operands, orders, h=h)) for h in (2**-50, 2**-60)
            )
            # At a pole or a discontinuity, the difference quotient diverges as h decreases.
            return (
                _to_real_or_nan(fine)
                if abs(coarse - fine) <= 1e-12 * abs(fine) + 1e-25
                else math.nan
            )
        except ArithmeticError, ValueError, mpmath.libmp.NoConvergence:
            return math.nan

    return vectorize_scalar_function(evaluate_floats)


def _get_thread_context() -> Any:
    """Return this thread's mpmath context. Precision is context state, so none is shared."""
    if not hasattr(_THREAD_STATE, "context"):
        _THREAD_STATE.context = mpmath.mp.clone()
        _THREAD_STATE.context.dps = 40
    return _THREAD_STATE.context


def _to_real_or_nan(value: complex) -> float:
    return value.real if abs(value.imag) <= 1e-22 * abs(value.real) else math.nan


def add_domain_fallback(
    primary: Implementation, domain: Implementation, fallback: Implementation
) -> Implementation:
    """Return an implementation that calls `primary` where `domain` is True, else `fallback`."""

    def evaluate_arrays(*operands: Any) -> Any:
        operands = tuple(map(np.asarray, operands))
        in_domain = domain(*operands)
        if np.all(in_domain):
            return primary(*operands)
        in_domain, *entries = np.broadcast_arrays(in_domain, *operands)
        values = np.empty(in_domain.shape)
        values[in_domain] = primary(*(x[in_domain] for x in entries))
        values[~in_domain] = fallback(*(x[~in_domain] for x in entries))
        return values[()]

    return evaluate_arrays


def wrap_user_implementation(name: str, implementation: Implementation) -> Implementation:
    """Wrap a user's `implementation` of the function `name` with ufunc semantics.

    It may accept only scalars, raise outside its domain or return integers.
    """

    def evaluate_floats(*operands: float) -> complex:
        try:
            value = implementation(*operands)
        except ArithmeticError, ValueError:
            # An untaken branch is evaluated too, so a domain error has to be a NaN.
            return math.nan
        except SymjacError:
            raise
        except Exception as error:
            raise UnsupportedError(
                f"the numeric body of {name} raised {error!r} at {operands}"
            ) from error
        try:
            return complex(value + 0)
        except (TypeError, ValueError) as error:
            raise InputTypeError(
                f"the numeric body of {name} must return one number, not {type(value).__name__}"
            ) from error

    evaluate_per_entry = vectorize_scalar_function(evaluate_floats)

    # SciPy's interpolators convert their argument, but those of one variable are elementwise.
    is_interpolator = type(implementation).__module__.startswith("scipy.interpolate")

    def evaluate_arrays(*operands: Any) -> Any:
        arrays = [np.asarray(x, dtype=float) for x in np.broadcast_arrays(*operands)]
        if arrays[0].size > 1:
            if is_interpolator and len(arrays) == 1:
                values = _evaluate_interpolator(implementation, arrays[0])
            else:
                values = evaluate_elementwise(implementation, arrays)
            if values is not None and values.dtype.kind in "biufc":
                return to_real_array(values)
        return evaluate_per_entry(*operands)

    return evaluate_arrays


def _evaluate_interpolator(interpolator: Implementation, points: Any) -> Any:
    try:
        values = np.asarray(interpolator(points))
    except ValueError:  # some point is outside its domain
        return None
    return values if values.shape == points.shape else None
