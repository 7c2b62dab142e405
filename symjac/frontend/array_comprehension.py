"""Array comprehensions: vectors, matrices and arrays defined by a formula for their entries."""

import math
from collections.abc import Mapping, Sequence
from itertools import count, product
from typing import Any

import sympy as sp
from sympy.matrices.expressions.matexpr import MatrixElement
from sympy.printing.pretty.stringpict import prettyForm

from symjac.errors import InputError, InputTypeError, OutOfRangeError
from symjac.pickling import register_reducer


class ArrayComprehension:
    """A `term` whose indices run over `limits`, each (index, first, last) as in `Sum`."""

    __slots__ = ()
    args: tuple[Any, ...]
    shape: Any
    func: Any
    as_explicit: Any

    @property
    def term(self) -> Any:
        return self.args[0]

    @property
    def limits(self) -> tuple[Any, ...]:
        return tuple(arg for arg in self.args[1:] if isinstance(arg, sp.Tuple))

    @property
    def lengths(self) -> list[Any]:
        lengths = (last - first + 1 for _, first, last in self.limits)
        return [max(n, sp.S.Zero) if n.is_Number else n for n in lengths]

    @property
    def bound_symbols(self) -> list[Any]:
        return [limit[0] for limit in self.limits]

    @property
    def free_symbols(self) -> set[Any]:
        bound_symbols = _include_idx_labels(self.bound_symbols)
        # SymPy lists an entry such as x[i] as a symbol too; it is bound if its index is.
        free = {x for x in self.term.free_symbols if not x.has(*bound_symbols)}
        return free.union(*(bound.free_symbols for limit in self.limits for bound in limit[1:]))

    def _get_term_at(self, *subscripts: Any) -> Any:
        """Return the term at `subscripts`, which are zero-based along each index."""
        pairs = zip(self.limits, subscripts, strict=True)
        values = {
            name: first + k
            for (index, first, _), k in pairs
            for name in _include_idx_labels([index])
        }
        return _substitute_symbols(self.term, values, {})

    def _eval_subs(self, old: Any, new: Any) -> Any:
        if isinstance(old, sp.Symbol) and isinstance(new, sp.Expr):
            return _substitute_symbols(self, {old: new}, {})
        renamed = (
            self._rename_bound_symbols(new.free_symbols) if isinstance(new, sp.Basic) else self
        )
        is_bound = old.has(*_include_idx_labels(self.bound_symbols))
        trailing_args = [
            sp.Tuple(arg[0], *(bound._subs(old, new) for bound in arg[1:])) if arg.args else arg
            for arg in renamed.args[1:]
        ]
        return self.func(renamed.term if is_bound else renamed.term._subs(old, new), *trailing_args)

    def _rename_bound_symbols(self, symbols: set[Any]) -> Any:
        """Return an equivalent comprehension whose bound indices differ from `symbols`."""
        renames = _choose_renames(self.bound_symbols, symbols, self)
        if not renames:
            return self
        trailing_args = [
            sp.Tuple(renames.get(x[0], x[0]), *x[1:]) if x.args else x for x in self.args[1:]
        ]
        return self.func(_substitute_symbols(self.term, renames, {}), *trailing_args)

    def doit(self, **hints: Any) -> Any:
        """Return the explicit entries if all lengths are integers, and `self` otherwise."""
        if all(length.is_Integer for length in self.lengths):
            return self.as_explicit().applyfunc(lambda entry: entry.doit(**hints))
        return self

    def _sympystr(self, printer: Any) -> str:
        is_vector = type(self) is Entrywise and len(self.limits) == 1
        name = "vector" if is_vector else type(self).__name__
        return f"{name}({', '.join(map(printer._print, self.args))})"

    def _latex(self, printer: Any) -> str:
        ranges = [tuple(map(printer._print, limit)) for limit in self.limits]
        body = rf"\left[{printer._print(self.term)}\right]"
        if len(ranges) == 1:
            return body + "_{{{}={}}}^{{{}}}".format(*ranges[0])
        subscript = r",\ ".join(rf"{first} \le {index} \le {last}" for index, first, last in ranges)
        body = f"{body}_{{{subscript}}}"
        return rf"\operatorname{{flat}}{body}" if isinstance(self, Flattened) else body

    def _pretty(self, printer: Any) -> Any:
        form = prettyForm(*printer._print(self.term).parens("[", "]"))
        for k, limit in enumerate(self.limits):
            index, first, last = map(printer._print, limit)
            form = prettyForm(*form.right(", " if k else " for ", index, " = ", first, "..", last))
        return form


@register_reducer
class Entrywise(ArrayComprehension, sp.MatrixExpr):  # type: ignore[misc]
    """The column, or with two limits the matrix, whose entries are `term` over the limits."""

    def __new__(cls, term: Any, *limits: Any) -> Any:
        return sp.Basic.__new__(cls, term, *(sp.Tuple(*limit) for limit in limits))

    @property
    def shape(self) -> tuple[Any, Any]:
        rows, columns, *_ = *self.lengths, sp.S.One
        return rows, columns

    def _entry(self, i: Any, j: Any, **options: Any) -> Any:
        return self._get_term_at(*(i, j)[: len(self.limits)])

    def as_explicit(self) -> Any:
        return sp.ImmutableMatrix(*_get_concrete_shape(self.shape), self._entry)


@register_reducer
class Flattened(ArrayComprehension, sp.MatrixExpr):  # type: ignore[misc]
    """`Flattened(term, r, *limits)`: the first r indices are the row in C order.

    The remaining indices are the column.
    """

    def __new__(cls, term: Any, row_rank: Any, *limits: Any) -> Any:
        return sp.Basic.__new__(cls, term, sp.S(row_rank), *(sp.Tuple(*limit) for limit in limits))

    @property
    def _row_lengths(self) -> list[Any]:
        return self.lengths[: self.args[1]]

    @property
    def _column_lengths(self) -> list[Any]:
        return self.lengths[self.args[1] :]

    @property
    def shape(self) -> tuple[Any, Any]:
        return sp.Mul(*self._row_lengths), sp.Mul(*self._column_lengths)

    def _entry(self, i: Any, j: Any, **options: Any) -> Any:
        return self._get_term_at(
            *unravel_index(i, self._row_lengths), *unravel_index(j, self._column_lengths)
        )

    def as_explicit(self) -> Any:
        return sp.ImmutableMatrix(*_get_concrete_shape(self.shape), self._entry)


@register_reducer
class EntrywiseArray(ArrayComprehension, sp.Basic):  # type: ignore[misc]
    """The array of rank three or more whose entries are `term` over the limits."""

    _iterable = False

    def __new__(cls, term: Any, *limits: Any) -> Any:
        return sp.Basic.__new__(cls, term, *(sp.Tuple(*limit) for limit in limits))

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(self.lengths)

    def __getitem__(self, subscripts: Any) -> Any:
        if not isinstance(subscripts, tuple) or len(subscripts) != len(self.limits):
            raise InputError(f"an array of shape {self.shape} takes {len(self.limits)} indices")
        for k, length in zip(map(sp.S, subscripts), self.shape, strict=True):
            if k.is_negative or (k - length).is_nonnegative:
                raise OutOfRangeError(f"{subscripts} is outside an array of shape {self.shape}")
        return self._get_term_at(*subscripts)

    def as_explicit(self) -> Any:
        shape = _get_concrete_shape(self.shape)
        return sp.ImmutableDenseNDimArray(
            [self._get_term_at(*k) for k in product(*map(range, shape))], shape
        )


def unravel_index(flat_index: Any, lengths: Sequence[Any]) -> list[Any]:
    """Return the subscript along each axis for `flat_index` in C order, as NumPy does."""
    strides = [math.prod(lengths[k + 1 :]) for k in range(len(lengths))]
    quotients = [
        flat_index if stride == 1 else sp.floor(sp.S(flat_index) / stride) for stride in strides
    ]
    return [*quotients[:1], *map(sp.Mod, quotients[1:], lengths[1:])]


def _get_concrete_shape(shape: Sequence[Any]) -> list[int]:
    if not all(length.is_Integer for length in shape):
        raise InputError(f"the shape {tuple(shape)} is symbolic; substitute its sizes first")
    return list(map(int, shape))


def _include_idx_labels(indices: Sequence[Any]) -> list[Any]:
    # SymPy lets Idx("i") bind the plain symbol i too.
    return [*indices, *(index.label for index in indices if isinstance(index, sp.Idx))]


def _choose_renames(indices: Sequence[Any], incoming: set[Any], expr: Any) -> dict[Any, Any]:
    """Return a fresh symbol for each of `indices` that would capture an `incoming` symbol."""
    renames = {}
    conflicts = [
        index for index in indices if not incoming.isdisjoint(_include_idx_labels([index]))
    ]
    if conflicts:
        used_names = {str(symbol) for symbol in incoming | expr.atoms(sp.Symbol)}
        for index in conflicts:
            candidates = (f"{index}{k}" for k in count(1))
            name = next(candidate for candidate in candidates if candidate not in used_names)
            used_names.add(name)
            renames.update(
                dict.fromkeys(_include_idx_labels([index]), sp.Symbol(name, integer=True))
            )
    return renames


def _substitute_symbols(expr: Any, values: Mapping[Any, Any], cache: dict[int, Any]) -> Any:
    """Return `expr` with its free symbols replaced simultaneously by `values`.

    An unreachable `Piecewise` branch is never evaluated. `cache` is keyed by `id`.
    """
    if expr in values or not expr.args:
        return values.get(expr, expr)
    if id(expr) in cache:
        return cache[id(expr)]
    if isinstance(expr, sp.Piecewise):
        args = []
        for value, condition in expr.args:
            condition = _substitute_symbols(condition, values, cache)
            if condition is not sp.false:
                args.append((_substitute_symbols(value, values, cache), condition))
            if condition is sp.true:
                break
        result = sp.Piecewise(*args) if args else sp.nan
    elif isinstance(expr, sp.Sum | sp.Product | ArrayComprehension):
        incoming = set().union(*(value.free_symbols for value in values.values()))
        inner_values, trailing_args = dict(values), []
        for arg in reversed(expr.args[1:]):
            if arg.args:
                outer_values = values if isinstance(expr, ArrayComprehension) else inner_values
                bounds = [_substitute_symbols(bound, outer_values, {}) for bound in arg[1:]]
                inner_values = {
                    old: new
                    for old, new in inner_values.items()
                    if old not in _include_idx_labels(arg[:1])
                }
                renames = _choose_renames(arg[:1], incoming, expr)
                inner_values |= renames
                arg = sp.Tuple(renames.get(arg[0], arg[0]), *bounds)
            trailing_args.append(arg)
        # Sum's constructor would move a Piecewise out of an inner sum, away from its index.
        result = sp.Basic.__new__(
            type(expr), _substitute_symbols(expr.args[0], inner_values, {}), *trailing_args[::-1]
        )
        if not isinstance(expr, ArrayComprehension):
            result.is_commutative = expr.is_commutative
    else:
        args = [_substitute_symbols(arg, values, cache) for arg in expr.args]
        is_unchanged = all(new is old for new, old in zip(args, expr.args, strict=True))
        result = expr if is_unchanged else expr.func(*args)
    cache[id(expr)] = result
    return result


def vector(term: Any, limits: tuple[Any, Any, Any]) -> Entrywise:
    """Return the column of `term` over the inclusive `limits = (i, first, last)`, as in `Sum`."""
    if not isinstance(limits, tuple | list | sp.Tuple) or len(limits) != 3:
        raise InputTypeError("vector takes a term and limits (i, first, last)")
    term, index, first, last = (_to_scalar_expr(value) for value in (term, *limits))
    if not isinstance(index, sp.Symbol | sp.Idx):
        raise InputTypeError(f"the index of a vector must be a symbol, not {type(index).__name__}")
    if _include_idx_labels([index])[-1] in first.free_symbols | last.free_symbols:
        raise InputError(f"the limits of a vector cannot depend on its own index {index}")
    column: Entrywise = Entrywise(term, (index, first, last))
    return column


def _to_scalar_expr(value: Any) -> Any:
    try:
        expr = sp.sympify(value, strict=True)
    except sp.SympifyError:
        expr = None
    if not isinstance(expr, sp.Expr) or (expr.is_Matrix and expr.shape != (1, 1)):
        raise InputTypeError(
            f"a vector's term and limits are scalar SymPy expressions, not {type(value).__name__}"
        )
    return MatrixElement(expr, 0, 0) if expr.is_Matrix else expr
