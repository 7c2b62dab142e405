import multiprocessing
import warnings

import pytest

import symjac as sj
from symjac.runtime import kernel_cache

pytest.importorskip("llvmlite")


@pytest.fixture(autouse=True)
def forbid_fallback(monkeypatch):
    """Fail a test in which a native method compiles to NumPy. test_fallback.py overrides this."""

    compile_kernel = kernel_cache.compile_native_kernel

    def require_kernel(program):
        return compile_kernel(program) or pytest.fail("a native method fell back to NumPy")

    monkeypatch.setattr(kernel_cache, "compile_native_kernel", require_kernel)


@pytest.fixture
def configure():
    """Yield `configure_native`, and restore the settings after the test."""
    previous = sj.configure_native()
    yield sj.configure_native
    sj.configure_native(**previous._asdict())


@pytest.fixture(params=["host", "baseline"])
def target(request, configure):
    """Run a test with the host's vector width, then with the baseline width and scalar libm."""
    if request.param == "baseline":
        configure(vector_math=False, generic_cpu=True)


@pytest.fixture
def tiny_chunks(monkeypatch, configure):
    """Make even small inputs run in many chunks and strips, on several threads."""
    from symjac.codegen.llvm import cost_model, strips

    monkeypatch.setattr(strips, "STRIP_INSTRUCTIONS", 128)
    monkeypatch.setattr(cost_model, "CHUNK_COST", 50)
    monkeypatch.setattr(cost_model, "ACCUMULATOR_COST", 1)
    monkeypatch.setattr(cost_model, "THREAD_COST", 100)
    configure(threads=3)


@pytest.fixture
def run_in_child():
    """Run a function in a forked process, where a crash or a hang fails only its test."""
    resource = pytest.importorskip("resource")

    def run_with_limits(function):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
        function()

    def run_function(function):
        context = multiprocessing.get_context("fork")
        process = context.Process(target=run_with_limits, args=(function,), daemon=True)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            process.start()
        process.join(120)
        process.kill()
        assert process.exitcode == 0

    return run_function
