"""Pickles name only `symjac` and `symjac.storage`, and every committed format opens."""

import copy
import io
import pickle
import pkgutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import sympy as sp

import symjac as sj
from symjac.display.latex.notation import Series, sigmoid, softplus
from symjac.storage.schemas import SCHEMAS, find_kind
from tests.stored_objects import MODEL, ROSENBROCK, START, build_samples, x, y

pytest.importorskip("scipy")
SAMPLES = build_samples()


class RecordingUnpickler(pickle.Unpickler):
    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.module_names = set()

    def find_class(self, module, name):
        if module.partition(".")[0] == "symjac":
            self.module_names.add(module)
        return super().find_class(module, name)


def load_through_public_modules(data):
    unpickler = RecordingUnpickler(data)
    value = unpickler.load()
    assert unpickler.module_names <= {"symjac", "symjac.storage"}
    return value


def round_trip(value):
    return load_through_public_modules(pickle.dumps(value))


@cache
def load_samples(version):
    return pickle.loads((Path(__file__).parent / f"objects-format-{version}.pickle").read_bytes())


def assert_behavior(name, sample, expected_values):
    _, use_sample = SAMPLES[name]
    for actual, expected in zip(use_sample(sample), expected_values, strict=True):
        if np.asarray(expected).dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=1e-12)
        else:
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("name", SAMPLES)
def test_duplicate_behaves_as_the_original(name):
    sample, use_sample = SAMPLES[name]
    expected_values = use_sample(sample)
    for duplicate in (round_trip, copy.deepcopy, copy.copy):
        assert_behavior(name, duplicate(sample), expected_values)


@pytest.mark.parametrize("name", [name for name in SAMPLES if name.startswith(("run_", "fit_"))])
def test_checkpoint_is_stored_exactly(name):
    result = SAMPLES[name][0][1]
    np.testing.assert_equal(round_trip(result).checkpoint, result.checkpoint)


@pytest.mark.parametrize("name", SAMPLES)
def test_format_2_opens(name):
    assert_behavior(name, *load_samples(2)[name])


# Format 1 could not store the callables of `Compiled.ode`.
@pytest.mark.parametrize("name", [name for name in SAMPLES if not name.startswith("ode")])
def test_format_1_opens_and_converts_to_the_current_format(name):
    sample, expected_values = load_samples(1)[name]
    assert_behavior(name, sample, expected_values)
    assert_behavior(name, round_trip(sample), expected_values)


def test_objects_of_format_1_are_immutable():
    samples = {name: sample for name, (sample, _) in load_samples(1).items()}
    for array in (samples["fit"].x, samples["fit"].jacobian, samples["history"].fun):
        assert not array.flags.writeable
    rule = copy.copy(samples["run_of_Momentum"][0])
    assert isinstance(rule.settings, frozendict)
    rule.momentum = 0
    assert list(rule.settings.values()) == [0]


@pytest.mark.parametrize("name", sj.__all__)
def test_exported_class_or_function_is_stored_by_its_public_name(name):
    assert round_trip(getattr(sj, name)) == getattr(sj, name)


def test_methods_are_stored_after_use(backend):
    compiled = MODEL.compile(backend).bind(a=3)
    for _ in range(2):  # The first call installs a fast path, which may replace the method.
        expected = compiled.jacobian([1.0, 2.0])
    np.testing.assert_array_equal(round_trip(compiled.jacobian)([1.0, 2.0]), expected)
    assert round_trip(sj.Function.jacobian) is sj.Function.jacobian


def test_objects_in_one_pickle_share_their_function():
    first, second = round_trip([MODEL.bind(a=1), MODEL.bind(a=2)])
    assert first.function is second.function


@pytest.mark.parametrize("expr", [sigmoid(x), softplus(x * y), Series(y, x, sp.S.One)], ids=str)
def test_notation_of_derivation_steps_is_stored(expr):
    assert round_trip(expr) == expr


def test_array_variable_with_assumptions_is_a_key_after_loading():
    array = sp.IndexedBase(sp.Symbol("w"), shape=(2,), real=True)
    result = sj.minimize(sj.Function(array[0] ** 2 + array[1] ** 2, array), [1, 2], maxiter=0)
    assert round_trip(result).values[array].tolist() == [1, 2]


def list_error_classes(base=sj.SymjacError):
    subclasses = [cls for cls in base.__subclasses__() if cls.__module__.startswith("symjac.")]
    return [base, *(cls for subclass in subclasses for cls in list_error_classes(subclass))]


def test_every_error_keeps_its_class_and_notes():
    sj.export_latex  # noqa: B018 - loads the module that defines `WriteError`
    for error_class in list_error_classes():
        error = error_class("message")
        error.add_note("note")
        restored = round_trip(error)
        assert type(restored) is error_class
        assert (str(restored), restored.__notes__) == ("message", ["note"])


def test_error_is_stored_by_schema_after_importing_dask():
    pytest.importorskip("distributed")
    assert type(round_trip(sj.errors.InputError("message"))) is sj.errors.InputError


class UserError(sj.SymjacError):
    pass


class SlottedRule(sj.Momentum):
    __slots__ = ("label",)


def test_user_subclasses_keep_their_class():
    assert type(round_trip(UserError("message"))) is UserError
    rule = SlottedRule(momentum=0.5)
    rule.label = "slotted"
    restored = round_trip(rule)
    assert (type(restored), restored.momentum, restored.label) == (
        SlottedRule,
        0.5,
        "slotted",
    )


class WrappedRule:
    """Nests a built-in rule's state in its own, beside keys that equal stored names."""

    def init(self, point):
        return {"phase": [sj.Hybrid().init(point)], "entries": 7}

    def step(self, point, state, objective):
        point, inner_state = sj.Hybrid().step(point, state["phase"][0], objective)
        return point, {**state, "phase": [inner_state]}


def test_nested_rule_state_is_stored_under_stable_names():
    result = sj.minimize(ROSENBROCK, START, WrappedRule(), maxiter=3)
    assert b"stall_count" in pickle.dumps(result)
    np.testing.assert_equal(round_trip(result).checkpoint, result.checkpoint)


@pytest.mark.parametrize("kind", SCHEMAS)
def test_schema_names_its_class(kind):
    assert find_kind(pkgutil.resolve_name(SCHEMAS[kind].class_path)) == kind
