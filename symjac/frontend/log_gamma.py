"""The logarithm of a product of gamma functions, computed without overflow in the product."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import sympy as sp

from symjac.frontend.custom_op import CustomOpSpec, build_derivative_pair, get_placeholder
from symjac.frontend.special_functions import GAMMA_RATIOS, import_scipy_special

# For each factor: its base's class (None if not a gamma ratio) and the indices of its operands.
type Factors = list[tuple[Any, range]]


def build_log_product_template(product: Any) -> tuple[Any, list[Any], CustomOpSpec]:
    """Return the template, operands and spec of log(`product`)."""
    operands: list[Any] = []
    factors: Factors = []
    for factor in sp.Mul.make_args(product):
        base, power = factor.args if factor.is_Pow else (factor, sp.S.One)
        if isinstance(factor, sp.exp):
            base, power = sp.E, factor.args[0]
        elif factor.is_Number and factor > 0:  # it may overflow a float, as 200! does
            base, power = sp.E, sp.log(factor, evaluate=False)
        cls = type(base) if type(base) in GAMMA_RATIOS else None
        factor_operands = [*(base.args if cls else [base]), power]
        factors.append((cls, range(len(operands), len(operands) + len(factor_operands))))
        operands += factor_operands

    def differentiate_log(k: int, *symbols: Any) -> Any:
        cls, operand_indices = next(factor for factor in factors if k in factor[1])
        *args, power = (symbols[j] for j in operand_indices)
        if k == operand_indices[-1]:
            return sp.log(cls(*args) if cls else args[0])
        if cls is None:
            ratio = power / args[0]  # x**0 is constant, also at x = 0
            return build_derivative_pair(ratio, sp.Piecewise((0, sp.Eq(power, 0)), (ratio, True)))
        numerator_args, denominator_args = GAMMA_RATIOS[cls](*args)
        terms = [
            sign * x.diff(symbols[k]) * sp.polygamma(0, x)
            for sign, gamma_args in ((1, numerator_args), (-1, denominator_args))
            for x in gamma_args
            if x.has(symbols[k])
        ]
        return power * sp.Add(*terms)

    powers = []
    for cls, operand_indices in factors:
        *args, power = map(get_placeholder, operand_indices)
        powers.append((cls(*args) if cls else args[0]) ** power)
    spec = CustomOpSpec(
        "log_gammas",
        lambda *xs: _evaluate_log_product(factors, xs),
        needs_scipy=True,
        derivative=differentiate_log,
    )
    return sp.log(sp.Mul(*powers)), operands, spec


def _evaluate_log_product(factors: Factors, operands: Sequence[Any]) -> Any:
    log_abs, sign = 0.0, 1.0
    for cls, operand_indices in factors:
        *args, power = (operands[k] for k in operand_indices)
        if cls is None:
            log_abs = log_abs + import_scipy_special().xlogy(power, np.abs(args[0]))
            sign = sign * np.power(np.sign(args[0]), power)
        else:
            factor_log_abs, factor_sign = _evaluate_log_abs_and_sign(cls, args)
            log_abs, sign = log_abs + power * factor_log_abs, sign * np.power(factor_sign, power)
    return np.where(sign >= 0, log_abs, np.nan)[()]


def _evaluate_log_abs_and_sign(cls: type, args: list[Any]) -> tuple[Any, Any]:
    """Return log|f| and the sign of f, where f is the gamma ratio `cls(*args)`."""
    special = import_scipy_special()
    numerator_args, denominator_args = GAMMA_RATIOS[cls](*args)
    log_abs = sum(map(special.gammaln, numerator_args)) - sum(
        map(special.gammaln, denominator_args)
    )
    sign: Any = 1.0
    for x in numerator_args + denominator_args:
        sign = sign * np.where((x < 0) & (x % 2 > 1), -1.0, 1.0)
    # The difference of large logarithms cancels; betaln avoids forming it.
    if cls is sp.beta:
        log_abs = special.betaln(*args)
    elif cls is sp.binomial:
        log_abs = np.where(
            numerator_args[0] > 0,
            -special.betaln(*denominator_args) - np.log(numerator_args[0]),
            log_abs,
        )
    return log_abs, sign
