"""A `Sum` and a `Product` that keep conditions inside their inner reductions.

SymPy's constructors move every `Piecewise` that mentions their index to the top of the term, even
one that tests the index of an inner reduction, which then becomes a free symbol. `subs` and `doit`
call those constructors, so a closed form with such a `Piecewise` uses these subclasses instead.
"""

from collections.abc import Sequence
from typing import Any

import sympy as sp

from symjac.frontend.array_comprehension import ArrayComprehension
from symjac.frontend.convert_scalar import iter_subexpressions
from symjac.pickling import register_reducer


class _NestedReduction:
    __slots__ = ()
    args: tuple[Any, ...]

    def __new__(cls, term: Any, *limits: Any) -> Any:
        reduction = sp.Basic.__new__(cls, term, *(sp.Tuple(*limit) for limit in limits))
        reduction.is_commutative = True
        return reduction

    def doit(self, **hints: Any) -> Any:
        """Return the unrolled terms once the outermost limits are integers."""
        term, *inner_limits, (index, first, last) = self.args
        if not (first.is_Integer and last.is_Integer):
            return self
        body = type(self)(term, *inner_limits) if inner_limits else term
        terms = (body.subs(index, k).doit(**hints) for k in range(first, last + 1))
        return sp.Add(*terms) if isinstance(self, sp.Sum) else sp.Mul(*terms)


@register_reducer
class NestedSum(_NestedReduction, sp.Sum):  # type: ignore[misc]
    __slots__ = ()


@register_reducer
class NestedProduct(_NestedReduction, sp.Product):  # type: ignore[misc]
    __slots__ = ()


def choose_reduction_class(cls: type, term: Any, indices: Sequence[Any]) -> type:
    """Return `cls`, or its subclass if SymPy would move a condition out of an inner reduction."""
    for inner in iter_subexpressions([term]):
        if not isinstance(inner, sp.Sum | sp.Product | ArrayComprehension):
            continue
        inner_indices = {limit[0] for limit in inner.limits}
        for subexpr in iter_subexpressions([inner.args[0]]):
            if (
                isinstance(subexpr, sp.Piecewise)
                and not inner_indices.isdisjoint(iter_subexpressions(x.cond for x in subexpr.args))
                and any(operand in indices for operand in iter_subexpressions([subexpr]))
            ):
                return NestedSum if issubclass(cls, sp.Sum) else NestedProduct
    return cls
