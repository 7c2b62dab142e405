import shutil
import subprocess

import pytest


@pytest.fixture
def pdflatex():
    """Return a function that compiles a file, asserts that it fits, and returns the log."""
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not installed (texlive-latex-base, texlive-latex-recommended)")

    def compile_document(path):
        command = ["pdflatex", "-no-shell-escape", "-interaction=nonstopmode", "-halt-on-error"]
        process = subprocess.run([*command, path.name], cwd=path.parent, capture_output=True)
        log = path.with_suffix(".log").read_text(errors="replace")
        assert process.returncode == 0, log[-1500:]
        warnings = ("Overfull", "Missing character", "too large", "multiply defined")
        assert not [line for line in log.splitlines() if any(x in line for x in warnings)]
        return log

    return compile_document
