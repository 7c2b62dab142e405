"""Objectives whose function is a `Surrogate` of another objective's, on the same data."""

from typing import cast

import numpy as np

from symjac.function import Function
from symjac.optimize.objective import Objective
from symjac.optimize.problem import Problem
from symjac.optimize.validation import Array
from symjac.runtime.compiled import Compiled
from symjac.runtime.kernel_cache import KernelCache
from symjac.transforms.surrogates import Surrogate


def get_surrogate[T: Surrogate](objective: Objective, cls: type[T]) -> T:
    """Return the surrogate `cls` of the function of `objective`. This compiles nothing."""
    return cast(T, _get_kernel_cache(objective.problem, cls).formula)


def build_surrogate_problem(
    problem: Problem, cls: type[Surrogate], widths: Array | float, is_least_squares: bool
) -> Problem:
    """Return `problem` with the surrogate `cls`, and `widths` for its groups of kinks."""
    original, cache = problem.compiled, _get_kernel_cache(problem, cls)
    symbols = cast(Surrogate, cache.formula).width_symbols
    values = dict(zip(symbols, map(np.asarray, np.broadcast_to(widths, len(symbols))), strict=True))
    function = Function.from_formula(cache.formula, original.name)
    compiled = Compiled(function, cache, original.values | values, {}, {}, {})
    return problem.replace_function(compiled, values, is_least_squares)


def build_surrogate_objective(
    objective: Objective, cls: type[Surrogate], widths: Array | float = 0.0
) -> Objective:
    problem = objective.problem
    return objective.replace_problem(
        build_surrogate_problem(problem, cls, widths, problem.is_least_squares)
    )


def _get_kernel_cache(problem: Problem, cls: type[Surrogate]) -> KernelCache:
    parent = problem.compiled.kernel_cache
    return parent.derived_caches.get(cls) or parent.derived_caches.setdefault(
        cls, KernelCache(cls(parent.formula), parent.name, parent.backend)
    )
