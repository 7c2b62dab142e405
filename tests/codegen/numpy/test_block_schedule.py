"""Blocking and batching do not change a function's results.

The unsplit results are themselves checked against a slow evaluator in tests/differential.
"""

from functools import cache

import numpy as np
import pytest
import sympy as sp

import symjac as sj
from symjac.codegen.numpy import support
from symjac.runtime import dispatch
from tests.differential.programs import generate_arguments, generate_scalable_programs

SIZE = 11


def compute_derivatives(compiled, point, parameters):
    compiled = compiled.bind(parameters)
    derivatives = list(compiled.value_and_jacobian(point))
    if not compiled.function.shape:
        derivatives.append(compiled.hessian(point))
    return derivatives


@cache
def build_case(has_matrices, seed):
    """Return a model, three sets of arguments and the unsplit result of each, for both backends."""
    program = next(generate_scalable_programs(seed, has_matrices))
    expr, variables = program.expr, program.variables
    f, rng = sj.Function(expr, variables), np.random.default_rng(seed)
    calls = [generate_arguments(f, program, SIZE, rng) for _ in range(3)]
    return expr, variables, calls, [compute_derivatives(f.compile(), *call) for call in calls]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("has_matrices", [False, True])
def test_short_blocks_and_batches_match_unblocked_point(has_matrices, seed, backend, monkeypatch):
    expr, variables, calls, expected = build_case(has_matrices, seed)
    monkeypatch.setattr(dispatch, "MAX_UNBLOCKED_LENGTH", 0)
    monkeypatch.setitem(support.NAMESPACE, "block_length", lambda *costs: 2)
    compiled = sj.Function(expr, variables).compile(backend)
    (point, parameters), *_ = calls
    points = {x: np.stack([call[0][x] for call in calls]) for x in point}
    batched_parameters = {
        x: np.stack([call[1][x] for call in calls]) for x in parameters if not x.is_integer
    }
    grid_results = compute_derivatives(
        compiled,
        {x: value[:, None] for x, value in points.items()},
        parameters | batched_parameters,
    )
    for actual_parts, expected_parts in (
        ([part[0, 0] for part in grid_results], expected[0]),
        ([part[2, 2] for part in grid_results] if batched_parameters else [], expected[2]),
        (compute_derivatives(compiled, point, parameters), expected[0]),
        (
            compute_derivatives(compiled, points, parameters | batched_parameters),
            zip(*expected, strict=True),
        ),
        ([part[0] for part in compute_derivatives(compiled, points, parameters)], expected[0]),
        (
            [
                part[0]
                for part in compute_derivatives(compiled, point, parameters | batched_parameters)
            ]
            if batched_parameters
            else [],
            expected[0],
        ),
    ):
        for part, reference in zip(actual_parts, expected_parts, strict=False):
            scale = np.abs(reference).max(initial=1)
            np.testing.assert_allclose(part, reference, rtol=1e-8, atol=1e-10 * scale)


def test_size_is_minimum_of_three(backend):
    i, m, n = sp.symbols("i m n", integer=True)
    x = sp.IndexedBase("x", shape=(n,))
    compiled = sj.Function(sp.Sum(x[i] ** 2, (i, 0, sp.Min(m, n, 3) - 1)), x).compile(backend)
    assert compiled.gradient([1, 2, 3, 4], m=2).tolist() == [2, 4, 0, 0]
    assert compiled.gradient([1, 2, 3, 4], m=9).tolist() == [2, 4, 6, 0]
