"""Sums of products, which are lowered to pairwise contractions."""

import pytest
import sympy as sp

import symjac as sj

x, y = sp.symbols("x y")
i = sp.Symbol("i", integer=True)


@pytest.mark.parametrize("exponent", [y, 3, -1, sp.S.Half, 2])
def test_term_count_that_cancels_coefficient_keeps_exponent(backend, exponent):
    mean = sj.Function(sp.Sum(x**exponent, (i, 0, 3)) / 4, [x, y])
    expected = float((x**exponent).subs({x: 2, y: 5}))
    assert mean.compile(backend)([2.0, 5.0]) == pytest.approx(expected)
