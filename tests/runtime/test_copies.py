"""A copied or pickled `Compiled` behaves as the original does."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import sympy as sp
from numpy.testing import assert_array_equal

import symjac as sj

a, x, y = sp.symbols("a x y")
RESIDUAL = sj.Function(a * x - y, a)


def round_trip_pickle(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, round_trip_pickle])
def test_duplicate_keeps_index_check(duplicate):
    column = pd.Series([1.0, 2.0, 3.0], index=[5, 6, 7])
    compiled = duplicate(RESIDUAL.bind(x=column))
    assert_array_equal(compiled(2.0, y=column), [1, 2, 3])
    with pytest.raises(sj.SymjacError, match="x and y have different pandas indexes"):
        compiled(2.0, y=column[::-1])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, round_trip_pickle])
def test_duplicate_aliases_the_array_duplicated_with_it(backend, duplicate):
    original = np.ones(2)
    compiled = RESIDUAL.compile(backend).bind(x=original, y=0)
    compiled(2.0)
    array, duplicated = duplicate((original, compiled))
    for value in (3, 4):
        array[:] = value
        assert_array_equal(duplicated(2.0), [2 * value] * 2)
    assert_array_equal(compiled(2.0), [2, 2])


def test_values_cached_by_fast_paths_are_immutable():
    compiled = RESIDUAL.bind(x=1.0, y=0.0)
    with pytest.raises(TypeError):
        compiled.values[x] = np.array(5.0)
    with pytest.raises(ValueError, match="read-only"):
        compiled.values[x][...] = 5.0
