import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal

import symjac as sj
from symjac import storage

x, y, a = sp.symbols("x y a")
START = [-1.2, 1.0]
RULES = [sj.Momentum(1e-3 / (1 + sj.step / 500)), sj.AdaptiveDescent(), sj.LBFGS(), sj.Newton()]


def get_class_name(rule):
    return type(rule).__name__


class MutatingRule:
    """Gradient descent that mutates its arguments and repeats each evaluation."""

    def init(self, x):
        return [0]

    def step(self, x, state, objective):
        objective.gradient(x)[:] = np.nan
        objective(x)
        x -= 1e-3 * objective.gradient(x)
        state[0] += 1
        return x, state


def test_mutating_rule_evaluates_each_point_once_and_preserves_inputs(rosenbrock):
    start = np.array(START)
    result = sj.minimize(rosenbrock, start, MutatingRule(), maxiter=10, history=True)
    expected = sj.minimize(rosenbrock, start, sj.GradientDescent(1e-3), maxiter=10, history=True)
    assert_allclose(result.history.x, expected.history.x, rtol=1e-14)
    assert result.nfev == result.njev == 11
    assert_array_equal(start, START)


@pytest.mark.parametrize("gtol", [1e-3, 1e-9])
def test_gtol_stops_at_the_first_point_that_meets_it(quadratic, gtol):
    history = sj.minimize(
        quadratic, [-3, -1], sj.Momentum(0.02), gtol=0, maxiter=600, history=True
    ).history
    first_iteration = np.argmax(np.abs(quadratic.gradient(history.x)).max(axis=1) <= gtol)
    result = sj.minimize(quadratic, [-3, -1], sj.Momentum(0.02), gtol=gtol)
    assert (result.status, result.nit) == ("converged", first_iteration)


@pytest.mark.parametrize("rule", RULES, ids=get_class_name)
def test_gtol_zero_never_stops_early(quadratic, rule):
    result = sj.minimize(quadratic, [-3, -1], rule, gtol=0, maxiter=300)
    assert (result.status, result.success, result.nit) == ("completed", False, 300)
    assert np.isfinite(result.x).all()


def test_default_step_limit_is_not_success(rosenbrock):
    result = sj.minimize(rosenbrock, START, sj.GradientDescent(1e-4))
    assert (result.status, result.success, result.nit) == ("budget", False, 10_000)


@pytest.mark.parametrize("gtol", [None, 0, 1e-6])
def test_diverged_run_keeps_its_last_finite_point(backend, gtol):
    f = sj.Function(x**2, [x]).compile(backend)
    result = sj.minimize(f, [1.0], sj.GradientDescent(1.5), gtol=gtol)
    # Each step doubles |x|, and 2⁵¹² is the first power whose square overflows.
    assert (result.status, result.nit, result.x[0]) == ("diverged", 511, -(2.0**511))


def test_leaving_the_domain_is_divergence(backend):
    f = sj.Function(x**2 - sp.log(x), [x]).compile(backend)
    result = sj.minimize(f, [3.0], sj.GradientDescent(0.7))
    assert (result.status, result.x[0]) == ("diverged", 3.0)


@pytest.mark.parametrize("rule", RULES, ids=get_class_name)
def test_callback_and_history_do_not_change_iterates(quadratic, rule):
    expected, iterates = sj.minimize(quadratic, [-3, -1], rule), []
    recorded = sj.minimize(quadratic, [-3, -1], rule, callback=iterates.append, history=True)
    assert (recorded.status, recorded.nit) == ("converged", expected.nit)
    assert_array_equal(recorded.x, expected.x)
    assert [point.nit for point in iterates] == list(range(1, expected.nit + 1))
    assert_array_equal([point.x for point in iterates], recorded.history.x[1:])
    assert_allclose(recorded.history.fun, quadratic(recorded.history.x))


def test_callback_stops_the_run(rosenbrock):
    def raise_stop_iteration(point):
        if point.nit == 4:
            raise StopIteration

    for callback in (raise_stop_iteration, lambda point: point.nit == 4):
        result = sj.minimize(rosenbrock, START, callback=callback)
        assert (result.status, result.success, result.nit) == ("stopped", False, 4)


def test_callback_runs_under_the_callers_errstate(rosenbrock):
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        sj.minimize(rosenbrock, START, callback=lambda point: np.ones(1) / 0)


def assert_same_run(result, expected):
    assert (result.status, result.nit, result.fun) == (expected.status, expected.nit, expected.fun)
    assert_array_equal(result.x, expected.x)
    assert_array_equal(result.history.trial, expected.history.trial)


@pytest.mark.parametrize("rule", [*RULES, MutatingRule(), None], ids=get_class_name)
def test_resuming_continues_bit_for_bit(rosenbrock, rule):
    expected = sj.minimize(rosenbrock, START, rule, maxiter=100, history=True)
    first = sj.minimize(rosenbrock, START, rule, maxiter=7, history=True)
    for saved in (first, first, copy.deepcopy(first), pickle.loads(pickle.dumps(first))):
        resumed = sj.minimize(rosenbrock, None, rule, maxiter=93, history=True, resume=saved)
        assert_same_run(resumed, expected)


@pytest.mark.parametrize(
    "rule", [sj.Adam(0.01), sj.AdaptiveDescent(0.3), MutatingRule(), None], ids=get_class_name
)
@pytest.mark.parametrize("first_step_count", [13, 20])
def test_resuming_within_or_after_an_epoch(linear_regression, rule, first_step_count):
    f, data = linear_regression
    options = {"data": data, "batch_size": 5, "rng": 2, "history": True}
    expected = sj.minimize(f, [0, 0], rule, epochs=6, **options)
    saved = pickle.loads(
        pickle.dumps(sj.minimize(f, [0, 0], rule, maxiter=first_step_count, **options))
    )
    resumed = sj.minimize(
        f, [0, 0], rule, epochs=6 - first_step_count // 10, resume=saved, **options
    )
    assert_same_run(resumed, expected)


def test_format_1_result_resumes(rosenbrock):
    """The file holds the first 5 steps of this run, in the first format."""
    saved = pickle.loads((Path(__file__).parent / "result-format-1.pickle").read_bytes())
    resumed = sj.minimize(rosenbrock, START, sj.Adam(0.1), maxiter=5, history=True, resume=saved)
    expected = sj.minimize(rosenbrock, START, sj.Adam(0.1), maxiter=10, history=True)
    assert_allclose(resumed.history.x, expected.history.x, rtol=1e-12)
    restore, (_, records) = storage.reduce_object(saved)
    with pytest.raises(sj.SymjacError, match="format 99"):
        restore(99, records)


@pytest.mark.parametrize("batch_size", [None, 5])
def test_interrupt_has_a_resumable_result(linear_regression, batch_size):
    def interrupt_at_step_137(step):
        if step == 137:
            raise KeyboardInterrupt
        return 1e-4

    f, data = linear_regression
    options = {"data": data, "batch_size": batch_size, "rng": 0}
    with pytest.raises(KeyboardInterrupt) as exc_info:
        sj.minimize(f, [0, 0], sj.Momentum(interrupt_at_step_137), **options)
    result = exc_info.value.result
    assert result.status == "stopped"
    assert 0 < result.nit <= 137
    resumed = sj.minimize(
        f, None, sj.Momentum(1e-4), maxiter=150 - result.nit, resume=result, **options
    )
    assert_array_equal(
        resumed.x, sj.minimize(f, [0, 0], sj.Momentum(1e-4), maxiter=150, **options).x
    )


@pytest.mark.parametrize("rule", [None, sj.LBFGS(), sj.Newton(), sj.GradientDescent(1e-3)])
def test_interrupt_starts_no_further_evaluation(rule):
    for interrupted_call in range(4, 12):
        call_count = 0

        def compute_square(value, limit=interrupted_call):
            nonlocal call_count
            call_count += 1
            if call_count == limit:
                raise KeyboardInterrupt
            return value * value

        class square(sp.Function):
            _imp_ = staticmethod(compute_square)

            def fdiff(self, argindex=1):
                return 2 * self.args[0]

        u, v = sp.symbols("u v")
        f = sj.Function(sp.log(1 + square(u - 3)) + 100 * (v - u**2) ** 2, [u, v])
        with pytest.raises(sj.Interrupted) as exc_info:
            sj.minimize(f, [-1.2, 1], rule)
        assert call_count == interrupted_call
        assert exc_info.value.result.fun == pytest.approx(f(exc_info.value.result.x))


def test_progress_shows_a_bar(quadratic, capsys):
    pytest.importorskip("tqdm")
    sj.minimize(quadratic, [0, 0], sj.Adam(), maxiter=50, progress=True)
    assert "50/50" in capsys.readouterr().err


def test_results_take_the_shape_and_names_of_the_variables(backend):
    pytest.importorskip("pandas")
    W, target = sp.MatrixSymbol("W", 2, 2), sp.Matrix([[1, 2], [3, 4]])
    f = sj.Function(sp.Trace((W - target).T * (W - target)), W).compile(backend)
    result = sj.minimize(f, np.zeros((2, 2)), history=True)
    assert_allclose(result.values[W], [[1, 2], [3, 4]])
    assert result.jac.shape == result.history.x.shape[1:] == (2, 2)
    assert result.symbols[1] == W[0, 1]
    frame = result.history.to_frame()
    assert list(frame) == ["W[0, 0]", "W[0, 1]", "W[1, 0]", "W[1, 1]", "fun", "accepted"]
    assert frame["W[1, 0]"].iloc[-1] == result.x[1, 0]
    assert "converged" in repr(result)


class InvalidReturnRule(MutatingRule):
    def step(self, x, state, objective):
        return x


class ComplexPointRule(MutatingRule):
    def step(self, x, state, objective):
        return x + 1j, state


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x0": [1, 2, 3]}, "3 values"),
        ({"x0": [np.nan, 1]}, "NaN|finite"),
        ({"f": x**2}, "symjac.Function"),
        ({"f": sj.Function([x, y], [x, y])}, "output"),
        ({"f": sj.Function(a * x * y, [x, y])}, r"\ba\b"),
        ({"f": sj.Function(sp.log(x) + y, [x, y])}, "value is nan at the start"),
        ({"rule": sj.Adam}, r"call it, as Adam\(\)"),
        ({"rule": "BFGS"}, "init and step"),
        ({"rule": InvalidReturnRule()}, r"must return \(x, state\)"),
        ({"rule": ComplexPointRule()}, r"x from ComplexPointRule\.step has the complex value"),
        ({"rule": sj.LevenbergMarquardt()}, "least_squares"),
        ({"batch_size": 4}, "batch_size needs data"),
        ({"maxiter": -1}, "maxiter must be at least 0"),
        ({"gtol": -1}, "gtol must be"),
        ({"callback": 3}, "callback must be callable"),
        ({"resume": 3}, "resume must be"),
    ],
)
def test_invalid_arguments_raise(rosenbrock, arguments, message):
    with pytest.raises(sj.SymjacError, match=message):
        sj.minimize(**{"f": rosenbrock, "x0": START, **arguments})


def test_resume_with_another_rule_raises(quadratic):
    first = sj.minimize(quadratic, [0, 0], sj.Adam(), maxiter=2)
    with pytest.raises(sj.SymjacError, match="rule was Adam"):
        sj.minimize(quadratic, [0, 0], sj.Momentum(), resume=first)
