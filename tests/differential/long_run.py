"""Runs the differential test on many programs: python -m tests.differential.long_run 0 20000"""

import argparse
import sys
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from symjac.ir.instrumentation import PASS_OBSERVERS
from tests.differential.routes import ROUTES, Case, check_routes, sample_routes
from tests.differential.verification import verify_pass


def initialize_worker():
    PASS_OBSERVERS.append(verify_pass)
    warnings.simplefilter("error", RuntimeWarning)


def run_seed(seed, route_count, prefix):
    """Return the counts for one program, and a line for each of its first two disagreements."""
    names = [name for name in sample_routes(seed, len(ROUTES)) if prefix in name][:route_count]
    case = Case(seed)
    failures = check_routes(case, names)
    counts = Counter(
        programs=1,
        compared_programs=case.comparison_count > 0,
        routes=len(names),
        comparisons=case.comparison_count,
        machine_code_routes=case.native_count,
        disagreements=len(failures),
    )
    return counts, [format_failure(seed, name, error) for name, error in failures.items()][:2]


def format_failure(seed, route, error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = " ".join(str(error).split())[:160]
    return f"seed {seed}, {route}: {type(error).__name__} in {frame.name}: {message}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first_seed", type=int)
    parser.add_argument("stop_seed", type=int)
    parser.add_argument("--routes", type=int, default=len(ROUTES), help="routes for each program")
    parser.add_argument("--match", default="", help="only routes whose name contains this text")
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    totals = Counter()
    run = partial(run_seed, route_count=options.routes, prefix=options.match)
    with ProcessPoolExecutor(options.workers, initializer=initialize_worker) as pool:
        for counts, lines in pool.map(
            run, range(options.first_seed, options.stop_seed), chunksize=5
        ):
            totals.update(counts)
            for line in lines:
                print(line, flush=True)
            if totals["programs"] % 1000 == 0:
                print(dict(totals), flush=True)
    print(dict(totals))
    return totals["disagreements"] > 0


if __name__ == "__main__":
    sys.exit(main())
