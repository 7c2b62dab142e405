"""Recognises nested lists and tuples of plain numbers, which have no labels, masks or nulls."""

from itertools import chain
from typing import Any

import numpy as np

NUMBER_TYPES = frozenset(
    (float, int, bool, *(np.dtype(code).type for code in np.typecodes["AllInteger"] + "efd?"))
)
SEQUENCE_TYPES = frozenset((list, tuple))
# Values of these types have no index and no Dask graph.
PLAIN_TYPES = NUMBER_TYPES | SEQUENCE_TYPES | {np.ndarray}
# NumPy's limit. It also ends the scan of a list that contains itself.
_MAX_DIMENSIONS = 64


def is_plain_sequence(items: Any) -> bool:
    """Return True if `numpy.asarray` can lose nothing from this list or tuple."""
    for _ in range(_MAX_DIMENSIONS):
        types = set(map(type, items))
        if types <= NUMBER_TYPES:
            return True
        if types == {np.ndarray}:
            return all(item.dtype.kind in "biuf" for item in items)
        if not types <= SEQUENCE_TYPES:
            return False
        items = list(chain.from_iterable(items))
    return True
