"""History, callbacks, limits, interrupts and warm starts of a constrained run."""

import pickle

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal

import symjac as sj

x, y = sp.symbols("x y")
ROSENBROCK = sj.Function((1 - x) ** 2 + 100 * (y - x**2) ** 2, [x, y])
MINIMUM = [0.786415154168, 0.617698312523]


def solve(x0=(-1.2, 1.0), constraints=x**2 + y**2 <= 1, **options):
    return sj.minimize(ROSENBROCK, x0, constraints=constraints, **options)


def test_observers_do_not_change_the_path(capsys):
    iterates, plain = [], solve()
    observed = solve(history=True, callback=iterates.append, progress=True)
    assert_array_equal(observed.x, plain.x)
    assert observed.nit == plain.nit == len(iterates) == len(observed.history) - 1
    assert_array_equal(observed.history.x, [[-1.2, 1], *(iterate.x for iterate in iterates)])
    assert_allclose(observed.history.fun, ROSENBROCK(observed.history.x))
    assert_array_equal(observed.history.x[-1], observed.x)
    assert "Uno" in capsys.readouterr().err


def test_callback_may_solve_another_problem():
    def solve_another_problem(iterate):
        assert solve([2, 2], [x + y >= 3, x <= 1]).success

    assert_allclose(solve(callback=solve_another_problem).x, MINIMUM)


def test_limits_end_the_run_on_its_path():
    path = solve(history=True).history.x
    for step_count in (0, 3):
        result = solve(maxiter=step_count)
        assert (result.status, result.nit) == ("completed", step_count)
        assert_array_equal(result.x, path[step_count])
    stopped = solve(callback=lambda iterate: iterate.nit == 2)
    assert (stopped.status, stopped.nit) == ("stopped", 2)
    loose = solve(gtol=1e-2)
    assert loose.success and loose.nit < len(path) - 1 and "gtol=0.01" in loose.message
    residual = loose.jac + 2 * loose.multipliers[0] * loose.x
    assert max(*abs(residual), loose.constraint_violation) <= 1e-2


def test_resume_is_a_warm_start_after_pickling():
    first = pickle.loads(pickle.dumps(solve(maxiter=12, history=True)))
    rest = solve(None, resume=first, history=True)
    assert rest.success and len(rest.history) == rest.nit + 1 and rest.nfev > first.nfev
    assert_allclose(rest.x, MINIMUM)
    assert solve(None, resume=rest).nit == rest.nit
    # A Newton step needs the multiplier for the constraint's curvature.
    f = sj.Function(x + y, [x, y])
    earlier = sj.minimize(f, [1, 0], constraints=x**2 + y**2 <= 2)
    warm = sj.minimize(f, None, constraints=x**2 + y**2 <= 2.01, resume=earlier)
    assert warm.success and warm.nit - earlier.nit <= 4


def test_resume_needs_the_same_kind_of_run():
    with pytest.raises(sj.SymjacError, match="1 scalar constraints, but here there are 2"):
        solve(None, [x >= 0, y >= 0], resume=solve())
    with pytest.raises(sj.SymjacError, match="rule was Uno"):
        solve(None, None, resume=solve())


def test_interrupt_gives_a_result_that_resumes():
    def interrupt(iterate):
        if iterate.nit == 4:
            raise KeyboardInterrupt

    with pytest.raises(sj.Interrupted) as caught:
        solve(callback=interrupt)
    result = caught.value.result
    assert (result.status, result.nit) == ("stopped", 4)
    assert_allclose(solve(None, resume=result).x, MINIMUM)


def test_interrupt_inside_an_evaluation_keeps_the_last_iterate():
    class Interrupting(sp.Function):
        @staticmethod
        def _imp_(value):
            if np.any(value > 0.5):
                raise KeyboardInterrupt
            return value

        def fdiff(self, argindex=1):
            return sp.S.One

    with pytest.raises(sj.Interrupted) as caught:
        solve(constraints=Interrupting(x) <= 2)
    result = caught.value.result
    assert result.nit > 0 and -1.2 < result.x[0] <= 0.5 and result.fun == ROSENBROCK(result.x)


def test_exceptions_propagate_intact():
    error = ValueError("from the user's code")

    def raise_error(_):
        raise error

    with pytest.raises(ValueError) as caught:
        solve(callback=raise_error)
    assert caught.value is error

    class Fragile(sp.Function):
        @staticmethod
        def _imp_(value):
            if np.any(value > 0):
                raise RuntimeError("from the user's function")
            return value

        def fdiff(self, argindex=1):
            return sp.S.One

    with pytest.raises(RuntimeError, match="user's function"):
        solve(constraints=Fragile(x) <= 0.5)


@pytest.mark.parametrize("rule", [sj.Newton(), sj.Hybrid(), sj.LBFGS(memory=4)], ids=repr)
def test_second_order_rules_are_accepted(rule):
    assert_allclose(solve(rule=rule).x, MINIMUM)


def test_result_is_immutable_and_prints_its_multipliers():
    result = pickle.loads(pickle.dumps(solve(constraints=sj.Constraint([x, y], upper=0.5))))
    assert not result.multipliers[0].flags.writeable
    assert_allclose(result.multipliers[0], [1, 0], atol=1e-12)
    assert "violation: 0" in repr(result) and "multipliers[0]: [1. 0.]" in repr(result)
    assert "Largest constraint violation 0" in result._repr_html_()
