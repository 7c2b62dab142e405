"""Pauses the garbage collector while a graph is built."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

# One token for each pause that has yet to enable collection again.
_active_pauses: set[object] = set()


@contextmanager
def pause_gc() -> Iterator[None]:
    """Disable garbage collection in the block, which allocates many nodes and no garbage.

    Only a caller that found collection enabled disables it, and that caller always enables it
    again. The last change is therefore `gc.enable()` in every interleaving of threads, with no
    lock or counter for a fork or a `KeyboardInterrupt` to leave inconsistent.
    """
    if not gc.isenabled():
        yield
        return
    token = object()
    try:
        _active_pauses.add(token)
        gc.disable()
        yield
    finally:
        try:
            gc.enable()
        finally:
            _active_pauses.discard(token)


def _end_inherited_pauses() -> None:
    """Enable collection in a forked child, where the thread that disabled it may not exist."""
    if _active_pauses:
        gc.enable()
        _active_pauses.clear()


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_end_inherited_pauses)
