"""`pause_gc` restores garbage collection under threads, interrupts and forks."""

import gc
import itertools
import os
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from symjac import gc_pause
from symjac.gc_pause import pause_gc

TIMEOUT_SECONDS = 30


@pytest.fixture(autouse=True)
def enabled_collector():
    gc.enable()
    yield
    gc.enable()


def intercept_gc_calls(monkeypatch, around_call):
    """Run each call that `gc_pause` makes to `gc` as `around_call(function)`."""
    functions = {
        function.__name__: lambda function=function: around_call(function)
        for function in (gc.isenabled, gc.disable, gc.enable)
    }
    monkeypatch.setattr(gc_pause, "gc", SimpleNamespace(**functions))


class SteppedThread(threading.Thread):
    """Runs one empty pause, and blocks before each `gc` call until `run_next_call`."""

    def __init__(self):
        super().__init__(daemon=True)
        self.may_continue, self.is_blocked = threading.Semaphore(0), threading.Semaphore(0)
        self.is_finished = False
        self.start()
        assert self.is_blocked.acquire(timeout=TIMEOUT_SECONDS)

    def run(self):
        with pause_gc():
            pass
        self.is_finished = True
        self.is_blocked.release()

    def call_when_scheduled(self, function):
        self.is_blocked.release()
        assert self.may_continue.acquire(timeout=TIMEOUT_SECONDS)
        return function()

    def run_next_call(self):
        if not self.is_finished:
            self.may_continue.release()
            assert self.is_blocked.acquire(timeout=TIMEOUT_SECONDS)


def test_every_interleaving_of_two_threads_enables_collection(monkeypatch):
    intercept_gc_calls(
        monkeypatch, lambda call: threading.current_thread().call_when_scheduled(call)
    )
    # A pause makes at most three calls: isenabled, disable and enable.
    for schedule in set(itertools.permutations([0, 0, 0, 1, 1, 1])):
        threads = [SteppedThread(), SteppedThread()]
        for index in schedule:
            threads[index].run_next_call()
        assert all(thread.is_finished for thread in threads)
        assert gc.isenabled(), schedule


@pytest.mark.parametrize("interrupted_call", [gc.isenabled, gc.disable, gc.enable])
def test_keyboard_interrupt_after_any_call_enables_collection(monkeypatch, interrupted_call):
    def call_then_interrupt(function):
        result = function()
        if function is interrupted_call:
            raise KeyboardInterrupt
        return result

    intercept_gc_calls(monkeypatch, call_then_interrupt)
    with pytest.raises(KeyboardInterrupt), pause_gc():
        pass
    assert gc.isenabled()


def test_nested_pause_ends_with_the_outer_block():
    with pause_gc():
        with pause_gc():
            pass
        assert not gc.isenabled()
    assert gc.isenabled()


def test_pause_does_not_enable_collection_that_the_caller_disabled():
    gc.disable()
    with pause_gc():
        pass
    assert not gc.isenabled()


@contextmanager
def pause_in_other_thread():
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)

    def hold_pause():
        with pause_gc():
            barrier.wait()
            barrier.wait()

    thread = threading.Thread(target=hold_pause)
    thread.start()
    barrier.wait()
    try:
        yield
    finally:
        barrier.wait()
        thread.join()


def is_enabled_in_forked_child():
    if not (process_id := os.fork()):
        os._exit(gc.isenabled())
    return os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]) == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs os.fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_forked_child_inherits_the_setting_but_no_pause():
    with pause_in_other_thread():
        assert is_enabled_in_forked_child()
        assert not gc.isenabled()
    gc.disable()
    assert not is_enabled_in_forked_child()
