"""The `Method` records against what `Compiled` computes."""

import numpy as np
import pytest
import sympy as sp

import symjac as sj
from symjac.lowering.method import Method, Space

x, y, z = sp.symbols("x y z")
PUBLIC_METHODS = [
    method for method in Method if not (method.spec.is_auxiliary or method.spec.is_weighted)
]


@pytest.mark.parametrize("method", PUBLIC_METHODS)
def test_spec_describes_results(method):
    spec = method.spec
    if spec.is_sparse:
        pytest.importorskip("scipy")
    expr = x * y * z if spec.needs_scalar_output else [x * y, y * z]
    compiled = sj.Function(expr, [x, y, z]).compile()
    lengths = {Space.VARIABLES: 3, Space.OUTPUTS: 2}
    arguments = [np.ones(3)]
    if spec.direction_space:
        arguments.append(np.ones(lengths[spec.direction_space]))
    result = (compiled if method is Method.VALUE else getattr(compiled, method))(*arguments)
    if spec.returns_value and spec.derivative_order:
        _, result = result
    assert result.shape == tuple(lengths[space] for space in spec.result_spaces)
    assert isinstance(result, np.ndarray) != spec.is_sparse
