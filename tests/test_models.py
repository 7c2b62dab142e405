"""The manual's models at symbolic sizes converge to independently computed solutions."""

import runpy
from pathlib import Path

from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression


def test_example_models_converge():
    namespace = runpy.run_path(str(Path(__file__).resolve().parents[1] / "docs/examples/models.py"))
    for name, labels in (("logistic", "signs"), ("softmax", "classes")):
        reference_model = LogisticRegression(fit_intercept=False, tol=1e-10).fit(
            namespace["inputs"], namespace[labels]
        )
        assert namespace[name].success
        assert_allclose(namespace[name].x.ravel(), reference_model.coef_.ravel(), atol=1e-5)
    assert namespace["network"].fun < namespace["targets"].var() / 20
    assert namespace["gaussian"].success
    assert_allclose(
        namespace["gaussian"].x, namespace["noisy"].T @ namespace["noisy"] / 300, atol=1e-7
    )
