import pytest
import sympy as sp

import symjac as sj

a, b, c, t = sp.symbols("a b c t")


@pytest.mark.parametrize(
    ("expr", "linear_count"),
    [
        (a * sp.exp(-b * t) + c, 2),
        (a + b * t + c * t**2, 3),
        ((a + b * t) / (1 + c * t), 2),
        (a * b + c, 2),
        (a * (a + t) + b + sp.sin(c), 1),
        (a * sp.Max(t - b, 0) + sp.Piecewise((c, t > b), (0, True)), 2),
        (sp.exp(a + b + c), 0),
    ],
    ids=str,
)
def test_output_is_affine_in_the_flagged_variables(expr, linear_count):
    flags = sj.Function(expr, [a, b, c]).compile().kernel_cache.linear_point_blocks
    flagged = [variable for variable, flag in zip([a, b, c], flags, strict=True) if flag]
    assert all(sp.simplify(expr.diff(u, v)) == 0 for u in flagged for v in flagged)
    assert len(flagged) == linear_count
