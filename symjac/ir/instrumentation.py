"""Instrumentation of compiler passes, so that their results can be verified or printed."""

from collections.abc import Callable
from functools import wraps
from typing import Any

# Each is called with the name and the result of every pass that runs.
PASS_OBSERVERS: list[Callable[[str, Any], None]] = []


def compiler_pass[**P, Result](function: Callable[P, Result]) -> Callable[P, Result]:
    """Mark `function` as a pass. It returns a tensor, a program, or a tuple containing them."""

    @wraps(function)
    def run_pass(*args: P.args, **kwargs: P.kwargs) -> Result:
        result = function(*args, **kwargs)
        for observer in PASS_OBSERVERS:
            observer(function.__qualname__, result)
        return result

    return run_pass
