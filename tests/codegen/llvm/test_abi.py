"""The validation of CPython's and NumPy's struct offsets."""

import weakref

import pytest

import symjac as sj
from symjac.codegen.llvm import abi, cpython_abi


def test_offsets_match_this_interpreter():
    assert abi._find_invalid_field(abi.OFFSETS) is None


@pytest.mark.parametrize("field", abi.Offsets._fields)
def test_wrong_offset_is_detected(field):
    for error in (-1, 1, 2):
        offsets = abi.OFFSETS._replace(**{field: getattr(abi.OFFSETS, field) + error})
        with pytest.raises(sj.SymjacError, match=f"{field} is not at word offset"):
            abi.validate_offsets(offsets)


def test_backend_does_not_load_with_wrong_offset(monkeypatch):
    monkeypatch.setattr(cpython_abi, "OFFSETS", abi.OFFSETS._replace(array_shape=0))
    with pytest.raises(sj.SymjacError, match="array_shape"):
        cpython_abi._load_runtime()


def test_method_definition_outlives_module_globals():
    """At exit, the globals of a module are cleared before the objects that point into them."""

    def unique_name():
        pass

    function = cpython_abi.make_builtin(unique_name, cpython_abi.MachineCode(0, None, 0), 1)
    definition = weakref.ref(cpython_abi._METHODS.pop(("unique_name", "")))
    assert definition() is not None
    assert function.__name__ == "unique_name"
