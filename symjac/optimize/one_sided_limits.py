"""The value and gradient at a bound where a formula is singular, as √x and x·log(x) are at 0."""

import math
from collections.abc import Callable

import numpy as np

from symjac.optimize.bounds import Box
from symjac.optimize.validation import Array

# Relative distances from the bound. The last stands for the limit; the others are for modelling.
_OFFSETS = (1e-8, 1e-32, 1e-128)


def compute_one_sided_limits(
    evaluate: Callable[[Array], tuple[float, Array]],
    box: Box,
    x: Array,
    value: float,
    gradient: Array,
) -> tuple[float, Array, Array]:
    """Return `value` and `gradient` with limits from inside `box` where they are not finite.

    An infinite derivative that points inwards is replaced by a finite one of the same sign, with
    which a step can leave the bound. Also return the point inside at which that was evaluated.
    """
    inward = (x <= box.lower).astype(float) - (x >= box.upper)
    if not inward.any() or math.isinf(value):
        return value, gradient, x
    lengths = np.minimum(np.where(x == 0, 1.0, np.abs(x)), box.upper - box.lower)
    points = [
        np.where(inward, x + inward * np.maximum(offset * lengths, np.abs(np.spacing(x))), x)
        for offset in _OFFSETS
    ]
    values, gradients = zip(*map(evaluate, points), strict=True)
    if math.isnan(value):
        if not abs(values[-1] - values[-2]) <= 1e-6 * abs(values[-1] - values[0]):
            return value, gradient, x
        value = values[-1]
    is_singular, limit = ~np.isfinite(gradient), gradients[-1]
    has_signs_of_limit = [(np.sign(g) == np.sign(limit))[is_singular].all() for g in gradients]
    index = int(np.argmax(has_signs_of_limit))
    is_outward_infinite = (inward * limit > 0) & (np.abs(limit) > 2 * np.abs(gradients[0]))
    replacement = np.where(is_outward_infinite, np.copysign(np.inf, limit), gradients[index])
    return value, np.where(is_singular, replacement, gradient), points[index]
