"""Vector functions whose outputs are polynomials, given by their coefficients."""

import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import sympy as sp

from symjac.containers.labelled import convert_to_python, is_null, read_labelled
from symjac.errors import InputError, InputTypeError
from symjac.frontend.convert_indexed import ARRAY_TYPES, get_entry_symbols, get_fixed_shape
from symjac.frontend.signature import list_variables
from symjac.function import Function
from symjac.gc_pause import pause_gc

type Terms = dict[tuple[int, ...], Any]

# (a, b, c) in P[k+1] = (a·u + b)·P[k] + c·P[k-1], by the name of the numpy.polynomial class.
_RECURRENCES: dict[str, Callable[[Any], tuple[Any, Any, Any]]] = {
    "Chebyshev": lambda k: (2 if k else 1, 0, -1),
    "Legendre": lambda k: ((2 * k + 1) / (k + 1), 0, -k / (k + 1)),
    "Laguerre": lambda k: (-1 / (k + 1), (2 * k + 1) / (k + 1), -k / (k + 1)),
    "Hermite": lambda k: (2, 0, -2 * k),
    "HermiteE": lambda k: (1, 0, -k),
}
# An expanded basis polynomial is more readable, but its cancellation error grows with the degree.
_MAX_EXPANDED_DEGREE = 3
# SymPy's canonical order dominates the construction time, and only affects display.
_MAX_ORDERED_TERMS = 100


@pause_gc()
def polynomial(outputs: Any, variables: Any = None, *, name: str = "f") -> Function:
    """Return the vector function with one polynomial for each output.

    Each is `{exponents: coefficient}`, an array whose entry `c[i, j]` multiplies θ₁ⁱθ₂ʲ, or a
    `numpy.polynomial` series or `numpy.poly1d` in θ₁. Coefficients are numbers or SymPy
    expressions. The variables default to the symbols theta_1, theta_2, ...

    >>> polynomial([{(1, 0): 2, (0, 2): 3}, [1, 0, 5]]).expr
    Matrix([[2*theta_1 + 3*theta_2**2], [5*theta_1**2 + 1]])
    """
    if isinstance(outputs, Mapping | np.poly1d) or _is_series(outputs):
        outputs = [outputs]
    if isinstance(outputs, str | set) or not isinstance(outputs, Iterable):
        raise InputTypeError(f"outputs must be a list of polynomials, not {type(outputs).__name__}")
    outputs = [x.coeffs[::-1] if isinstance(x, np.poly1d) else x for x in outputs]
    term_tables = [_read_terms(output, f"output {k}") for k, output in enumerate(outputs)]
    if variables is None:
        count = max([1, *(arity for _, arity in term_tables)])
        variables = [sp.Symbol(f"theta_{k + 1}") for k in range(count)]
    variable_list, is_single = list_variables(variables)
    inputs = [entry for variable in variable_list for entry in _list_entries(variable)]
    exprs = []
    for k, (output, (terms, arity)) in enumerate(zip(outputs, term_tables, strict=True)):
        if arity > len(inputs) or (isinstance(output, Mapping) and 0 < arity < len(inputs)):
            raise InputError(
                f"output {k} has exponents for {arity} variables, but there are {len(inputs)}; "
                "give one exponent for each variable"
            )
        if _is_series(output):
            exprs.append(_build_series(output, terms, inputs[0]))
        else:
            exprs.append(_sum_monomials(terms, inputs))
    return Function(exprs, variable_list[0] if is_single else variable_list, name=name)


def _is_series(output: Any) -> bool:
    return hasattr(output, "mapparms")


def _list_entries(variable: Any) -> list[Any]:
    if not isinstance(variable, ARRAY_TYPES):
        return [variable]
    if get_fixed_shape(variable) is None:
        raise InputError(f"the variable {variable} of a polynomial needs a shape of fixed size")
    return list(get_entry_symbols(variable).values())


def _read_terms(output: Any, label: str) -> tuple[Terms, int]:
    """Return the non-zero coefficients by exponent tuple, and the length of those tuples."""
    if isinstance(output, Mapping):
        items = [(_read_exponents(key, label), value) for key, value in output.items()]
        arities = {len(key) for key, _ in items}
        if len(arities) > 1 or len(dict(items)) < len(items):
            raise InputError(f"the exponent tuples of {label} must be distinct and of one length")
        arity = max(arities, default=0)
    else:
        array = output.coef if _is_series(output) else output
        if (labelled := read_labelled(array, label)) and not labelled.has_default_labels():
            raise InputError(
                f"{label} has labels, which may not be its exponents; pass a dict by exponents, "
                "or an array in ascending order"
            )
        if type(array) is not np.ndarray or array.dtype.kind not in "biuf":
            array = np.array(convert_to_python(array), dtype=object)
        if not array.ndim:
            raise InputTypeError(
                f"{label} must be a dict, a coefficient array or a numpy.polynomial series, not "
                f"{type(output).__name__}; for a single coefficient array c, pass [c]"
            )
        is_nonzero = np.asarray(array) != 0
        exponents = map(tuple, np.argwhere(is_nonzero).tolist())
        items = list(zip(exponents, array[is_nonzero].tolist(), strict=True))
        arity = array.ndim
    terms = {key: _convert_coefficient(value, label) for key, value in items}
    return {key: c for key, c in terms.items() if c or not c.is_Number}, arity


def _read_exponents(key: Any, label: str) -> tuple[int, ...]:
    powers = key if isinstance(key, tuple | sp.Tuple) else (key,)
    if not all(isinstance(power, numbers.Integral) and int(power) >= 0 for power in powers):
        raise InputError(f"{label} has the exponents {key!r}; each must be an integer, at least 0")
    return tuple(map(int, powers))


def _convert_coefficient(value: Any, label: str) -> Any:
    if isinstance(value, numbers.Rational):
        return sp.Rational(int(value.numerator), int(value.denominator))
    if isinstance(value, sp.Expr):
        return value
    if isinstance(value, numbers.Real):
        return sp.Float(float(value))
    if is_null(value):
        raise InputError(f"{label} has a masked or missing coefficient; fill it")
    hint = "; the rows of an array must have one length" if isinstance(value, list) else ""
    raise InputTypeError(
        f"a coefficient of {label} must be a real number or a SymPy expression, "
        f"not {type(value).__name__}{hint}"
    )


def _build_unevaluated(operation: Any, operands: Sequence[Any]) -> Any:
    """Return a sum or product of `operands` that SymPy neither sorts nor expands."""
    expr = operation._from_args([x for x in operands if x is not operation.identity], True)
    hash(expr)  # cache it while the operands' hashes are cached, which avoids deep recursion
    return expr


def _sum_products(products: list[list[Any]], ordered: bool) -> Any:
    if ordered and len(products) <= _MAX_ORDERED_TERMS:
        return sp.Add(*(sp.Mul(*factors) for factors in products))
    return _build_unevaluated(sp.Add, [_build_unevaluated(sp.Mul, factors) for factors in products])


def _sum_monomials(terms: Terms, inputs: Sequence[Any]) -> Any:
    used_powers = {(k, power) for key in terms for k, power in enumerate(key) if power}
    powers = {(k, power): inputs[k] ** power for k, power in used_powers}
    products = [
        [coefficient, *(powers[k, power] for k, power in enumerate(key) if power)]
        for key, coefficient in terms.items()
    ]
    return _sum_products(products, ordered=True)


def _build_series(series: Any, terms: Terms, x: Any) -> Any:
    """Return `series` in its own basis: conversion to powers of `x` is ill-conditioned."""
    if series.domain[0] == series.domain[1]:
        raise InputError(f"the domain {series.domain} of a series must have two different ends")
    offset, scale = series.mapparms()
    is_mapped = offset != 0 or scale != 1
    u = x
    if is_mapped:
        u = _convert_coefficient(offset, "a series") + _convert_coefficient(scale, "a series") * x
    degree = max(terms, default=(0,))[0]
    basis = _build_basis(series, u, degree)
    products = [[coefficient, basis[k]] for (k,), coefficient in terms.items()]
    return _sum_products(products, ordered=not is_mapped and degree <= _MAX_EXPANDED_DEGREE)


def _build_basis(series: Any, u: Any, degree: int) -> list[Any]:
    """Return the basis polynomials of `series` in `u`, at least up to `degree`."""
    names = [cls.__name__ for cls in type(series).__mro__]
    if "Polynomial" in names:
        return [sp.S.One, u, *(sp.Pow(u, k, evaluate=False) for k in range(2, degree + 1))]
    recurrence = next((_RECURRENCES[name] for name in names if name in _RECURRENCES), None)
    if recurrence is None:
        raise InputTypeError(f"{names[0]} is not one of the bases of numpy.polynomial")
    basis = [sp.S.Zero, sp.S.One]
    for k in range(degree):
        a, b, c = map(sp.S, recurrence(sp.Integer(k)))
        factor = _build_unevaluated(sp.Add, [_build_unevaluated(sp.Mul, [a, u]), b])
        products = [[factor, basis[-1]]]
        if k > 0:
            products.append([c, basis[-2]])
        next_polynomial = _sum_products(products, ordered=False)
        should_expand = k < _MAX_EXPANDED_DEGREE and not u.is_Add
        basis.append(next_polynomial.doit().expand() if should_expand else next_polynomial)
    return basis[1:]
