"""The time and memory of a run on memory-mapped and Dask data, against the same data in memory.

Run as `python -m tests.benchmarks.large_data [backend]`. It writes 100 MB of temporary files.
"""

import sys
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

import dask.array as da
import numpy as np
import sympy as sp

import symjac as sj
from tests.benchmarks.rules import build_logistic, time_best_run


def build_decay(row_count):
    a, k, c, t, y = sp.symbols("a k c t y")
    rng = np.random.default_rng(0)
    times = rng.uniform(0, 4, row_count)
    values = 3 * np.exp(-1.3 * times) + 0.5 + 0.1 * rng.normal(size=row_count)
    return sj.Function(a * sp.exp(-k * t) + c - y, [a, k, c]), {t: times, y: values}


def build_data_sources(directory, data):
    mapped = {}
    for symbol, column in data.items():
        np.save(path := Path(directory, f"{symbol}{len(column)}.npy"), column.astype(np.float32))
        mapped[symbol] = np.load(path, mmap_mode="r")
    in_memory = {symbol: np.array(column, float) for symbol, column in mapped.items()}
    lazy = {
        symbol: da.from_array(x, (len(x) // 8, *x.shape[1:])) for symbol, x in in_memory.items()
    }
    return {"float64 in memory": in_memory, "float32 mapped": mapped, "Dask, 8 chunks": lazy}


def print_report(title, run, sources):
    print(title)
    for name, data in sources.items():
        seconds, _ = time_best_run(partial(run, data=data), 0)
        tracemalloc.start()
        run(data=data)
        print(f"  {name:20}{seconds:7.2f} s{tracemalloc.get_traced_memory()[1] / 1e6:8.1f} MB")
        tracemalloc.stop()


def main(backend="numpy"):
    with tempfile.TemporaryDirectory() as directory:
        f, data = build_decay(4_000_000)
        fit = partial(sj.least_squares, f.compile(backend), [1, 1, 0])
        print_report("least_squares, 4,000,000 rows", fit, build_data_sources(directory, data))
        f, data, *_ = build_logistic(800_000, 20)
        run, sources = (
            partial(sj.minimize, f.compile(backend), np.zeros(20)),
            build_data_sources(directory, data),
        )
        print_report("minimize, 800,000 × 20", run, sources)
        epoch = partial(run, sj.Adam(0.01), batch_size=128, epochs=1, rng=0)
        print_report("an epoch of Adam in batches of 128", epoch, sources)


if __name__ == "__main__":
    main(*sys.argv[1:])
