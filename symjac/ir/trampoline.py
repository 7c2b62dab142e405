"""A trampoline: memoized recursion on an explicit stack, without a depth limit."""

from collections.abc import Callable, Generator, Hashable, Iterable
from typing import Any

# A generator that yields the argument of each recursive call and is sent that call's result.
type Trampoline = Generator[Any, Any, Any]


def run_trampoline(
    function: Callable[[Any], Trampoline], argument: Hashable, cache: dict[Any, Any]
) -> Any:
    """Return the result of the recursive generator `function` for `argument`.

    Results are memoized in `cache`, so `function` runs once for each distinct argument.
    """
    if argument in cache:
        return cache[argument]
    stack, result = [(argument, function(argument))], None
    while stack:
        key, generator = stack[-1]
        try:
            callee_key = generator.send(result)
        except StopIteration as stop:
            result = cache[key] = stop.value
            stack.pop()
        else:
            result = cache.get(callee_key)
            if result is None:
                stack.append((callee_key, function(callee_key)))
    return result


def map_recursive(keys: Iterable[Any]) -> Trampoline:
    """Return the result of a recursive call for each of `keys`; use with `yield from`."""
    results = []
    for key in keys:
        results.append((yield key))
    return results
