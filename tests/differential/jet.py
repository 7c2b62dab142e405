"""Second-order forward-mode numbers: a value with its dense gradient and Hessian."""

import math
from functools import total_ordering

import numpy as np


@total_ordering
class Jet:
    def __init__(self, value, gradient, hessian):
        self.value, self.gradient, self.hessian = value, gradient, hessian

    def apply(self, value, first_derivative, second_derivative):
        """Return a function of this number, given its value and derivatives at `self.value`."""
        curvature = second_derivative * np.outer(self.gradient, self.gradient)
        return Jet(
            value, first_derivative * self.gradient, first_derivative * self.hessian + curvature
        )

    def __add__(self, other):
        if isinstance(other, np.ndarray):
            return NotImplemented
        if not isinstance(other, Jet):
            return Jet(self.value + other, self.gradient, self.hessian)
        return Jet(
            self.value + other.value, self.gradient + other.gradient, self.hessian + other.hessian
        )

    def __mul__(self, other):
        if isinstance(other, np.ndarray):
            return NotImplemented
        if not isinstance(other, Jet):
            return Jet(self.value * other, self.gradient * other, self.hessian * other)
        cross = np.outer(self.gradient, other.gradient)
        return Jet(
            self.value * other.value,
            self.value * other.gradient + other.value * self.gradient,
            self.value * other.hessian + other.value * self.hessian + cross + cross.T,
        )

    def __pow__(self, exponent):
        if isinstance(exponent, Jet):
            return apply_function("exp", exponent * apply_function("log", self))
        factors = 1, exponent, exponent * (exponent - 1)
        return self.apply(
            *(c and c * math.pow(self.value, exponent - k) for k, c in enumerate(factors))
        )

    def __rpow__(self, base):
        return apply_function("exp", self * math.log(base))

    def __truediv__(self, other):
        return self * other**-1

    def __rtruediv__(self, other):
        return other * self**-1

    def __neg__(self):
        return self * -1

    def __sub__(self, other):
        return self + -other

    def __eq__(self, other):
        return self.value == getattr(other, "value", other)

    def __lt__(self, other):
        return self.value < getattr(other, "value", other)

    __radd__, __rmul__, __hash__ = __add__, __mul__, object.__hash__


def get_sign(x):
    return (x > 0) - (x < 0)


# The value and the first two derivatives of each function, by its SymPy name.
FUNCTIONS = {
    "sin": lambda x: (math.sin(x), math.cos(x), -math.sin(x)),
    "cos": lambda x: (math.cos(x), -math.sin(x), -math.cos(x)),
    "exp": lambda x: (math.exp(x),) * 3,
    "log": lambda x: (math.log(x), 1 / x, -1 / x**2),
    "tanh": lambda x: (math.tanh(x), math.cosh(x) ** -2, -2 * math.tanh(x) / math.cosh(x) ** 2),
    "sinh": lambda x: (math.sinh(x), math.cosh(x), math.sinh(x)),
    "cosh": lambda x: (math.cosh(x), math.sinh(x), math.cosh(x)),
    "Abs": lambda x: (abs(x), get_sign(x), 0),
    **dict.fromkeys(["re", "conjugate"], lambda x: (x, 1, 0)),
    "im": lambda x: (0, 0, 0),
    "sign": lambda x: (get_sign(x), 0, 0),
}


def apply_function(name, x):
    """Return the function called `name` of `x`, which is a `Jet` or a plain number."""
    return x.apply(*FUNCTIONS[name](x.value)) if isinstance(x, Jet) else FUNCTIONS[name](x)[0]


def create_variables(values):
    """Return one independent `Jet` for each of `values`."""
    count = len(values)
    return [
        Jet(float(x), row, np.zeros((count, count)))
        for x, row in zip(values, np.eye(count), strict=True)
    ]


def split_derivatives(entries, variable_count):
    """Return the values (m,), Jacobian (m, n) and Hessians (m, n, n) of m numbers."""
    zero = Jet(0.0, np.zeros(variable_count), np.zeros((variable_count, variable_count)))
    jets = [zero + entry for entry in entries]
    return (
        np.array([jet.value for jet in jets], float),
        np.array([jet.gradient for jet in jets]).reshape(len(jets), *zero.gradient.shape),
        np.array([jet.hessian for jet in jets]).reshape(len(jets), *zero.hessian.shape),
    )
