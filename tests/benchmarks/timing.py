"""Timing and reporting shared by the benchmarks."""

import gc
import time
import tracemalloc
from statistics import geometric_mean

from sympy.core.cache import clear_cache


def time_per_call(function, budget=0.3):
    """Return the minimum seconds per call, over rounds that total about `budget` seconds."""
    function()
    start = time.perf_counter()
    function()
    single_time = max(time.perf_counter() - start, 1e-7)
    call_count = max(1, int(budget / 10 / single_time))
    times = []
    for _ in range(10 if single_time < budget else 3):
        start = time.perf_counter()
        for _ in range(call_count):
            function()
        times.append((time.perf_counter() - start) / call_count)
    return min(times)


def time_cold_call(function, repeats=5):
    """Return the minimum seconds of `repeats` calls, each starting with SymPy's cache empty."""
    times = []
    for _ in range(repeats):
        clear_cache()
        gc.collect()
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def measure_peak_memory(function):
    """Return the peak memory, in bytes, that one call of `function` allocates."""
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def format_duration(seconds):
    for unit, scale in (("s", 1), ("ms", 1e3), ("µs", 1e6), ("ns", 1e9)):
        if seconds * scale >= 1 or unit == "ns":
            return f"{seconds * scale:.3g} {unit}"


def print_report(title, rows, target=None):
    """Print rows of (workload, symjac time, peer time) and the geometric mean of the ratios."""
    print(f"\n{title}")
    for name, symjac_time, peer_time in rows:
        print(
            f"  {name:<34}{format_duration(symjac_time):>10}{format_duration(peer_time):>10}"
            f"{peer_time / symjac_time:>9.2f}×"
        )
    mean = geometric_mean(peer_time / symjac_time for _, symjac_time, peer_time in rows)
    target_note = ""
    if target is not None:
        status = "met" if mean >= target else "MISSED"
        target_note = f"  (target {target}×: {status})"
    print(f"  {'geometric mean':<54}{mean:>9.2f}×{target_note}", flush=True)
