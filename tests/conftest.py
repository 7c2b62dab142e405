import json
import os
from pathlib import Path

# Before NumPy loads: OpenBLAS's threads busy-wait, which starves the other test processes.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest

import symjac as sj
from symjac.ir.instrumentation import PASS_OBSERVERS
from tests.differential.verification import verify_pass

REFERENCE = Path(__file__).resolve().parents[2] / "shared" / "reference"


def pytest_addoption(parser):
    parser.addoption(
        "--baseline-cpu",
        action="store_true",
        help="compile native code for a generic CPU, with vector math off",
    )


def pytest_configure(config):
    PASS_OBSERVERS.append(verify_pass)
    if config.getoption("--baseline-cpu"):
        sj.configure_native(vector_math=False, generic_cpu=True)


@pytest.fixture(params=["numpy", "native"])
def backend(request):
    """Run a test once for each backend."""
    if request.param == "native":
        pytest.importorskip("llvmlite")
    return request.param


@pytest.fixture(scope="session")
def reference():
    """Return a loader for JSON files of reference results, which are not part of the project."""

    def load_reference(name):
        if not (REFERENCE / name).exists():
            pytest.skip(f"the reference file {name} is not in {REFERENCE}")
        return json.loads((REFERENCE / name).read_text())

    return load_reference
