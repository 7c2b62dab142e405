"""Migrates format 1, in which most objects were stored as their class and instance attributes."""

import pkgutil
from collections.abc import Callable
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Self

from symjac.function import Function
from symjac.storage.checkpoints import convert_rule_state
from symjac.storage.schemas import SCHEMAS
lazy from symjac.optimize.rules.equation import EquationRule
lazy from symjac.optimize.rules.setting import EquationSetting, get_settings

# For each module that has moved, the names that pickles take from it and their current paths.
MOVED_NAMES: dict[str, dict[str, str]] = {
    "symjac.backends.compiled": {
        "Compiled": "symjac:Compiled",
        "restore_compiled": f"{__name__}:restore_compiled",
    },
    "symjac.backends.native.settings": {
        "NativeSettings": SCHEMAS["native_settings"].class_path,
        "configure_native": "symjac:configure_native",
    },
    "symjac.backends.rows": {"NotAdditiveError": SCHEMAS["not_additive_error"].class_path},
    "symjac.check": {
        "GradientCheck": SCHEMAS["gradient_check"].class_path,
        "GradientMismatchError": SCHEMAS["gradient_mismatch_error"].class_path,
        "check_gradient": "symjac:check_gradient",
    },
    "symjac.display.export": {
        "WriteError": SCHEMAS["write_error"].class_path,
        "export_latex": "symjac:export_latex",
    },
    "symjac.display.fit_plot": {"plot_fit": "symjac:plot_fit"},
    "symjac.display.notation": {
        "Series": SCHEMAS["ordered_sum"].class_path,
        "sigmoid": SCHEMAS["sigmoid"].class_path,
        "softplus": SCHEMAS["softplus"].class_path,
    },
    "symjac.display.sparsity_plot": {"plot_sparsity": "symjac:plot_sparsity"},
    "symjac.display.working": dict.fromkeys(("Row", "Section"), f"{__name__}:RecomputedRecord"),
    "symjac.graph.vector": {
        "Entrywise": SCHEMAS["matrix_comprehension"].class_path,
        "EntrywiseArray": SCHEMAS["array_comprehension"].class_path,
        "Flattened": SCHEMAS["flattened_comprehension"].class_path,
        "vector": "symjac:vector",
    },
    "symjac.optimize.fit": {"Estimate": "symjac:Estimate", "Fit": "symjac:Fit"},
    "symjac.optimize.solve": {
        "least_squares": "symjac:least_squares",
        "minimize": "symjac:minimize",
    },
}

# The class names in "symjac" records, and their kinds in `SCHEMAS`.
_CLASS_KINDS = {
    "Given": "source_definition",
    "Derivative": "derivative",
    "Taylor": "taylor_polynomial",
    "Composition": "composition",
    "Specialization": "specialization",
    "Entrywise": "matrix_comprehension",
    "EntrywiseArray": "array_comprehension",
    "Flattened": "flattened_comprehension",
}

# The tables below map each key of format 1 to its name in format 2. Neither side may change.
_RESULT_NAMES = {
    "scatter": "robust_rss",
    "count": "residual_count",
    "form": "jacobian_form",
    "_sigma": "sigma_table",
    "_digest": "sufficient_statistics",
}
_ITERATION_STATE_NAMES = {
    "x": "point",
    "state": "rule_state",
    "nit": "iteration",
    "anchor": "epoch_start_point",
    "shuffler": "rng_state",
}
_MONITOR_NAMES = {
    "start": "initial_point",
    "start_value": "initial_value",
    "start_slope": "initial_gradient_norm",
    "sizes": "max_magnitudes",
    "steepest": "max_gradient_norm",
    "alarm": "gradient_threshold",
    "review": "next_check_iteration",
    "reviewed": "last_checked_point",
    "least_value": "min_value",
    "least_slope": "min_gradient_norm",
}
_STALL_NAMES = {"strikes": "stall_count", "least": "min_predicted_decrease"}
_TRUST_REGION_NAMES = {**_STALL_NAMES, "steepest": "max_scaled_gradient_norm"}
# The state of a built-in rule may be nested in that of a user's rule, so it is recognised by its
# keys. For each kind: the keys that it always has, and those that format 2 renames.
_RULE_STATES: dict[str, tuple[set[str], dict[str, str]]] = {
    "equation": ({"step", "held"}, {"held": "state_variables", "factor": "rate_factor"}),
    "lbfgs": ({"pairs", "diagonal"}, {**_STALL_NAMES, "pairs": "correction_pairs"}),
    "hybrid": (
        {"turn", "left", "inner", "stuck"},
        {
            "turn": "phase",
            "left": "remaining_steps",
            "inner": "inner_state",
            "stuck": "previous_phase_stalled",
            "first_slope": "initial_gradient_norm",
        },
    ),
    "levenberg_marquardt": ({"scale", "slow"}, {**_TRUST_REGION_NAMES, "slow": "slow_step_count"}),
    "newton": ({"scale", "radius"}, _TRUST_REGION_NAMES),
}

#: The record kinds that only format 1 has.
BUILDERS: frozendict[str, Callable[..., Any]] = frozendict(
    symjac=lambda name: pkgutil.resolve_name(SCHEMAS[_CLASS_KINDS[name]].class_path),
    function=lambda name, formula, *operands: Function.from_formula(formula, name, *operands),
)


class _MovedModuleLoader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        for name, path in MOVED_NAMES.get(module.__name__, {}).items():
            setattr(module, name, pkgutil.resolve_name(path))


def find_moved_module(name: str) -> ModuleSpec | None:
    """Return the spec of a module in `MOVED_NAMES` or of a package above one, or else None."""
    if not any(f"{moved}.".startswith(f"{name}.") for moved in MOVED_NAMES):
        return None
    return ModuleSpec(name, _MovedModuleLoader(), is_package=name not in MOVED_NAMES)


class RecomputedRecord:
    """A placeholder for an intermediate result that `Derivation` recomputes."""

    def __new__(cls, *fields: Any) -> Self:
        return super().__new__(cls)


def restore_compiled(function: Function, backend: str, values: list[tuple[Any, Any]]) -> Any:
    return function.compile(backend).bind(dict(values))


def set_derivation_state(derivation: Any, state: dict[str, Any]) -> None:
    derivation.__init__(state["function"], state["method"])


def set_history_state(history: Any, state: dict[str, Any]) -> None:
    vars(history).update(vars(SCHEMAS["history"].build_instance(state)))


def set_result_state(result: Any, state: dict[str, Any]) -> None:
    """Initialise a `Result` or a `Fit` from its state, through the schema of format 2."""
    fields = _rename_keys(state, _RESULT_NAMES)
    fields.pop("format", None)
    fields["checkpoint"] = _migrate_checkpoint(fields["checkpoint"])
    if fields["history"] is not None:
        fields["history"] = SCHEMAS["history"].build_instance(fields["history"])
    if "model" in fields:
        restored = SCHEMAS["fit"].build_instance({"residuals": None, "jacobian": None, **fields})
    else:
        restored = SCHEMAS["result"].build_instance(fields)
    vars(result).update(vars(restored))


def _migrate_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return `checkpoint` as format 2 stores it."""
    renamed = {
        "iteration_state": _rename_keys(checkpoint["cursor"], _ITERATION_STATE_NAMES),
        "convergence_monitor": _rename_keys(checkpoint["watch"], _MONITOR_NAMES),
        "steps_per_epoch": checkpoint["round_steps"],
    }
    return convert_rule_state(renamed, _migrate_rule_state)


def _migrate_rule_state(cls: type, entries: dict[str, Any]) -> Any:
    for required_keys, names in _RULE_STATES.values():
        if required_keys <= entries.keys():
            return cls(_rename_keys(entries, names))
    return cls(entries)


def _rename_keys(entries: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    return {names.get(key, key): value for key, value in entries.items()}


def migrate_rule(rule: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes of `rule` in the current format."""
    if not isinstance(rule, EquationRule):
        return attributes
    # These attributes duplicated entries of `settings`, which is what the steps read.
    aliases = {x.name for x in get_settings(type(rule)) if isinstance(x, EquationSetting)}
    return {
        name: frozendict(value) if name in ("state", "settings") else value
        for name, value in attributes.items()
        if name not in aliases
    }
