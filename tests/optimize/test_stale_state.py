"""Rule settings, resumed runs and returned arrays are used as given, or raise."""

import copy
import pickle
from collections import ChainMap
from types import MappingProxyType

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal

import symjac as sj
from symjac.errors import InputError, ReadOnlyError

a, b, c, x, y, z, m, v, beta, gain = sp.symbols("a b c x y z m v beta gain")
i, n, k = sp.symbols("i n k", integer=True)
theta, g, rate = sj.EquationRule.point, sj.EquationRule.gradient, sj.EquationRule.rate
QUARTIC = (x - 1) ** 4 + 3 * (y - 2) ** 2 + x * y
OBJECTIVE = sj.Function(QUARTIC, [x, y])
RESIDUAL = sj.Function(a * x + b - y, [a, b])
INPUTS = np.arange(6.0)
OUTPUTS = 2 * INPUTS + np.sin(INPUTS)
EXPECTED_STDERR = np.sqrt(np.diag(np.polyfit(INPUTS, OUTPUTS, 1, cov=True)[1]))


def round_trip(value):
    return pickle.loads(pickle.dumps(value))


def run_steps(rule, backend="numpy", **options):
    return sj.minimize(OBJECTIVE.compile(backend), [0.5, 0.5], rule, maxiter=6, **options)


def fit_line(**options):
    return sj.least_squares(RESIDUAL, [0, 0], data={x: INPUTS, y: OUTPUTS}, **options)


def build_equation_rule(settings=frozendict({beta: 0.5, gain: 1}), state=frozendict({m: 0, v: 1})):
    equations = {m: beta * m + g, v: v / 2, theta: theta - rate * gain * m * v}
    return sj.EquationRule(equations, 0.01, state=state, settings=settings)


@pytest.mark.parametrize(
    ("rule_class", "name", "value"),
    [
        (sj.GradientDescent, "lr", 0.05 / (1 + sj.step)),
        (sj.AdaptiveDescent, "lr", 1),
        (sj.AdaptiveDescent, "grow", 2),
        (sj.Momentum, "momentum", 0),
        (sj.Nesterov, "momentum", 0.2),
        (sj.AdaGrad, "eps", 0.5),
        (sj.RMSProp, "decay", 0.2),
        (sj.RMSProp, "eps", 0.5),
        (sj.Adam, "beta1", 0.2),
        (sj.Adam, "beta2", 0.2),
        (sj.Adam, "eps", 0.5),
        (sj.LBFGS, "memory", 1),
    ],
)
def test_setting_assigned_after_first_use_takes_effect(backend, rule_class, name, value):
    rule, expected = rule_class(), rule_class(**{name: value})
    default_point = run_steps(rule, backend).x
    setattr(rule, name, value)
    assert (repr(rule), rule.latex()) == (repr(expected), expected.latex())
    assert_array_equal(run_steps(rule, backend).x, run_steps(expected, backend).x)
    assert not np.array_equal(run_steps(rule, backend).x, default_point)


@pytest.mark.parametrize(
    ("rule_class", "name", "value"),
    [
        (sj.Momentum, "momentum", 1),
        (sj.Adam, "lr", -1),
        (sj.AdaptiveDescent, "shrink", 2),
        (sj.LBFGS, "memory", 0),
        (sj.Newton, "form", "banded"),
        (sj.LevenbergMarquardt, "form", "banded"),
    ],
)
def test_invalid_assignment_raises_and_keeps_the_setting(rule_class, name, value):
    rule = rule_class()
    with pytest.raises(InputError, match=name):
        setattr(rule, name, value)
    assert repr(rule) == repr(rule_class())


@pytest.mark.parametrize(
    "name", ["learning_rate", "momentum", "rate", "step", "equations", "state"]
)
@pytest.mark.parametrize("build_rule", [sj.Adam, sj.Hybrid, build_equation_rule])
def test_assignment_without_effect_raises(build_rule, name):
    with pytest.raises(ReadOnlyError, match=name):
        setattr(build_rule(), name, 0.1)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, round_trip])
def test_settings_are_replaced_by_symbol(backend, duplicate):
    original = build_equation_rule()
    rule = duplicate(original)
    for mapping in (rule.settings, rule.state):
        with pytest.raises(TypeError):
            mapping[beta] = 0
    rule.settings = {gain: 2, beta: 0.25}
    expected = build_equation_rule({beta: 0.25, gain: 2})
    assert_array_equal(run_steps(rule, backend).x, run_steps(expected, backend).x)
    assert original.settings == {beta: 0.5, gain: 1}
    with pytest.raises(InputError, match="must have the keys"):
        rule.settings |= {z: 1}


def test_settings_mapping_and_named_setting_agree():
    rule = sj.Momentum()
    (symbol,) = rule.settings
    rule.settings |= {symbol: 0.25}
    assert rule.momentum == 0.25
    with pytest.raises(InputError, match="momentum"):
        rule.settings |= {symbol: 2}


def test_callback_can_change_a_setting():
    rule = sj.GradientDescent(0.25)
    result = sj.minimize(
        sj.Function(x**2, x), 1.0, rule, maxiter=2, callback=lambda _: setattr(rule, "lr", 0.125)
    )
    assert result.x == (1 - 2 * 0.25) * (1 - 2 * 0.125)


class CountingMomentum(sj.Momentum):
    def __init__(self, momentum):
        self.momentum, self.call_count = momentum, 0
        super().__init__(self.get_rate, self.momentum)

    def get_rate(self, step):
        return 0.01

    def step(self, point, state, objective):
        self.call_count += 1
        return super().step(point, state, objective)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, round_trip])
def test_subclass_keeps_its_own_attributes(duplicate):
    rule = duplicate(CountingMomentum(0.5))
    assert_allclose(run_steps(rule).x, run_steps(sj.Momentum(0.01, 0.5)).x, rtol=1e-14)
    assert rule.call_count == 6


class MappingStateRule:
    def __init__(self, mapping_type):
        self.mapping_type = mapping_type

    def init(self, point):
        return self.mapping_type({"count": 0})

    def step(self, point, state, objective):
        count = state["count"] + 1
        entries = {"count": count, "rejected": point + count, "exhausted": count >= 4}
        return point, self.mapping_type(entries)


@pytest.mark.parametrize("mapping_type", [frozendict, MappingProxyType, ChainMap])
@pytest.mark.parametrize("batch_size", [None, 3])
def test_rule_state_may_be_any_mapping(mapping_type, batch_size):
    rule, options = MappingStateRule(mapping_type), {"batch_size": batch_size, "history": True}
    first = fit_line(rule=rule, maxiter=2, **options)
    result = fit_line(rule=rule, resume=round_trip(first), **options)
    assert (result.status, result.nit) == ("stalled", 4)
    assert_array_equal(result.history.trial[-1], [4, 4])
    assert type(result.checkpoint["iteration_state"]["rule_state"]) is mapping_type


@pytest.mark.parametrize("start", [None, [0, 0]])
@pytest.mark.parametrize(
    ("variables", "remedy"), [([y, x], "same order"), ([x, z], "same function")]
)
@pytest.mark.parametrize("solve", [sj.minimize, sj.least_squares])
def test_resume_with_other_variables_raises(solve, variables, remedy, start):
    first = solve(OBJECTIVE, [3, 7], maxiter=1)
    other = sj.Function(QUARTIC.subs(y, z) if z in variables else QUARTIC, variables)
    with pytest.raises(InputError, match=rf"variables were \(x, y\).*{remedy}"):
        solve(other, start, resume=first)


def test_resume_matches_recreated_dummies_only_by_unique_name():
    def build_objective(first, second):
        return sj.Function(QUARTIC.subs({x: first, y: second}), [first, second])

    first = sj.minimize(build_objective(sp.Dummy("p"), sp.Dummy("q")), [3, 7], maxiter=0)
    recreated = build_objective(sp.Dummy("p"), sp.Dummy("q"))
    assert_array_equal(sj.minimize(recreated, None, resume=first, maxiter=0).x, [3, 7])
    dummies = sp.Dummy("p"), sp.Dummy("p")
    first = sj.minimize(build_objective(*dummies), [3, 7], maxiter=0)
    with pytest.raises(InputError, match="same order"):
        sj.minimize(build_objective(*dummies[::-1]), None, resume=first)


def test_resume_with_other_array_shapes_raises():
    u, w = sp.IndexedBase("u", shape=(n,)), sp.IndexedBase("w", shape=(k,))
    squares = sp.Sum(u[i] ** 2, (i, 0, n - 1)) + sp.Sum(w[i] ** 4, (i, 0, k - 1))
    objective = sj.Function(squares, [u, w])
    first = sj.minimize(objective, {u: [1, 2], w: [3, 4, 5]}, maxiter=0)
    with pytest.raises(InputError, match=r"shape of u was \(2,\), but here it is \(3,\)"):
        sj.minimize(objective, {u: [1, 2, 3], w: [4, 5]}, resume=first)


def test_resume_with_reordered_rule_state_raises():
    first = run_steps(build_equation_rule())
    with pytest.raises(InputError, match="rule state was"):
        run_steps(build_equation_rule(state={v: 1, m: 0}), resume=first)


def overwrite_contents(value):
    """Overwrite every writable array, and clear every dict, that is reachable from `value`."""
    if isinstance(value, np.ndarray):
        if value.flags.writeable:
            value[...] = 1
    elif isinstance(value, dict):
        overwrite_contents(list(value.values()))
        value.clear()
    elif isinstance(value, list | tuple):
        for item in value:
            overwrite_contents(item)
    elif isinstance(value, sj.Result | sj.History | sj.Iterate):
        overwrite_contents([getattr(value, name) for name in dir(value) if name[0] != "_"])
    elif hasattr(value, "indptr"):
        value.data[:] = 1


@pytest.mark.parametrize("duplicate", [lambda fit: fit, copy.deepcopy, round_trip])
@pytest.mark.parametrize("form", ["dense", "sparse"])
def test_mutating_a_fit_does_not_change_later_results(form, duplicate):
    options = {"rule": sj.LevenbergMarquardt(form), "sigma": np.full(6, 2.0), "history": True}
    fit, expected = duplicate(fit_line(**options)), fit_line(**options)
    overwrite_contents([fit.jacobian, fit.residuals, fit.x, fit.at_bound, fit.values])
    assert_allclose(fit.stderr, EXPECTED_STDERR)
    overwrite_contents(fit)
    assert (fit.summary(), fit.latex()) == (expected.summary(), expected.latex())
    assert fit.propagate(a * b) == expected.propagate(a * b)
    for name in ("x", "jac", "residuals", "sigma", "cov", "unidentifiable"):
        assert_array_equal(getattr(fit, name), getattr(expected, name))
    assert_array_equal(fit.data[y], OUTPUTS)
    assert_array_equal(fit.history.x, expected.history.x)


@pytest.mark.parametrize("rule_class", [sj.Adam, sj.Hybrid])
def test_mutating_results_and_iterates_does_not_change_the_run(backend, rule_class):
    options = {"backend": backend, "history": True}
    expected = run_steps(rule_class(), resume=run_steps(rule_class(), **options), **options)
    first = run_steps(rule_class(), callback=overwrite_contents, **options)
    overwrite_contents(first)
    actual = run_steps(rule_class(), resume=first, **options)
    assert_array_equal(actual.history.x, expected.history.x)
    assert_array_equal(actual.history.fun, expected.history.fun)


def test_result_is_read_only_and_valid_input(backend):
    result = run_steps(sj.Adam(), backend, history=True)
    with pytest.raises(ValueError, match="read-only"):
        result.x[0] = 1
    with pytest.raises(AttributeError):
        result.x = np.zeros(2)
    assert OBJECTIVE.compile(backend)(result.x) == pytest.approx(result.fun)
    assert float(QUARTIC.evalf(subs=result.values)) == pytest.approx(result.fun)
    frame = result.history.to_frame()
    frame.iloc[0, 0] = frame.loc[0, "fun"] = 9
    assert result.history.x[0, 0] == 0.5


def test_mutating_arguments_does_not_change_a_fit():
    offset = sp.IndexedBase("offset", shape=(1,))
    start, inputs, outputs, offsets = np.zeros(2), INPUTS.copy(), OUTPUTS.copy(), np.zeros(1)
    sigma, bounds = np.ones(6), {a: (np.array(-9.0), np.array(9.0))}
    residual = sj.Function(a * x + b + offset[0] - y, [a, b]).bind(offset=offsets)
    data = {x: inputs, y: outputs}
    fit = sj.least_squares(residual, start, data=data, sigma=sigma, bounds=bounds, history=True)
    for array in (start, inputs, outputs, offsets, sigma, *bounds[a]):
        array += 5
    assert_allclose(fit.stderr, EXPECTED_STDERR)
    assert_array_equal(fit.sigma, np.ones(6))
    assert_array_equal(fit.history.x[0], [0, 0])
    assert_allclose(fit.model.bind(fit.data)(fit.x), fit.residuals)
    assert_allclose(sj.least_squares(fit.model, fit.x, data=fit.data).x, fit.x)


@pytest.mark.parametrize("name", ["residuals", "jacobian", "sigma"])
def test_streamed_fit_raises_if_its_data_changed(tmp_path, name):
    inputs = np.memmap(tmp_path / "inputs", np.float64, "w+", shape=300_000)
    inputs[:] = np.linspace(0, 1, len(inputs))
    fit = sj.least_squares(RESIDUAL, [0, 0], data={x: inputs, y: np.sin(inputs)}, sigma=2)
    assert fit.streamed and np.shares_memory(fit.data[x], inputs)
    inputs[-1] = 2
    with pytest.raises(InputError, match="changed after the fit"):
        getattr(fit, name)
    inputs[-1] = 1
    assert len(getattr(fit, name)) == len(inputs)
