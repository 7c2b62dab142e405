"""The kind and the field names under which each of symjac's classes is stored.

Kinds and field names are part of the format and never change. The class paths and the attributes
that fields are read from are not stored, so they follow the code.
"""

import pkgutil
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

from symjac.storage.checkpoints import decode_checkpoint, encode_checkpoint

type Getter = str | Callable[[Any], Any]


class Opaque(NamedTuple):
    """A field value that is left to pickle, which preserves its identity and its exact types."""

    value: Any


class Schema(NamedTuple):
    """How to store the class at `class_path`, which is imported only to restore an instance.

    `fields` maps each stored name to an attribute path or a function of the instance. `build`
    takes the class and the field values by name; by default they are passed on in order.
    """

    class_path: str
    fields: Mapping[str, Getter]
    build: Callable[..., Any] | None = None

    def get_fields(self, instance: Any) -> dict[str, Any]:
        return {
            name: (attrgetter(getter) if isinstance(getter, str) else getter)(instance)
            for name, getter in self.fields.items()
        }

    def build_instance(self, fields: Mapping[str, Any]) -> Any:
        cls = pkgutil.resolve_name(self.class_path)
        if self.build is None:
            return cls(*(fields[name] for name in self.fields))
        return self.build(cls, **fields)


def find_kind(cls: type) -> str | None:
    """Return the kind of exactly `cls`, or None if it has no schema."""
    return _KINDS.get(f"{cls.__module__}:{cls.__qualname__}")


def _map_attributes(*names: str) -> dict[str, Getter]:
    return {name: name for name in names}


def _get_opaque(name: str) -> Getter:
    return lambda instance: Opaque(getattr(instance, name))


def _build_compiled(
    _: type,
    function: Any,
    backend: str,
    parameters: dict[Any, Any],
    pandas_indexes: dict[str, Any],
    dask_shuffles: Any = (),
) -> Any:
    compiled = function.compile(backend).bind(parameters)
    compiled.indexes, compiled.shuffles = frozendict(pandas_indexes), frozendict(dask_shuffles)
    return compiled


def _build_error(cls: type, args: tuple[Any, ...], attributes: dict[str, Any]) -> Any:
    error = cls(*args)
    vars(error).update(attributes)
    return error


_RESULT_FIELDS = {
    **_map_attributes("x", "fun", "jac", "values", "nit", "nfev", "njev", "status", "message"),
    **_map_attributes("rule", "history", "multipliers", "constraint_violation"),
    "checkpoint": lambda result: Opaque(encode_checkpoint(result.checkpoint)),
}


def _build_result(cls: type, checkpoint: dict[str, Any], **fields: Any) -> Any:
    return cls(checkpoint=decode_checkpoint(checkpoint), **fields)


# A streamed fit is stored without its per-row arrays.
_FIT_FIELDS = {
    **_RESULT_FIELDS,
    **_map_attributes("absolute_sigma", "loss", "f_scale", "at_bound", "rss", "streamed"),
    **_map_attributes("is_weighted", "robust_rss", "residual_count"),
    "model": _get_opaque("model"),
    "jacobian_form": "form",
    "sufficient_statistics": "_sufficient_statistics",
    "active_jacobian": _get_opaque("_active_jacobian"),
    "data": lambda fit: {} if fit.streamed else fit.data,
    "sigma_table": lambda fit: None if fit.streamed else fit._sigma_table,
    "residuals": lambda fit: None if fit.streamed else fit.residuals,
    "jacobian": lambda fit: Opaque(None if fit.streamed else fit.jacobian),
}


def _build_fit(cls: type, residuals: Any, jacobian: Any, **fields: Any) -> Any:
    for name in ("jacobian_form", "sufficient_statistics"):
        fields[str(_FIT_FIELDS[name])] = fields.pop(name)
    fields["_active_jacobian"] = fields.pop("active_jacobian", None)
    fit = _build_result(cls, _sigma_table=fields.pop("sigma_table"), **fields)
    if residuals is not None:
        fit.cache_linearization(residuals, jacobian)
    return fit


_FUNCTION_SCHEMAS = {
    "function": Schema(
        "symjac:Function",
        {"definition": "formula", "name": "name", "operands": "operands"},
        lambda cls, definition, name, operands: cls.from_formula(definition, name, *operands),
    ),
    "source_definition": Schema(
        "symjac.transforms.definition:SourceDefinition",
        {
            "expression": "expr",
            "variables": lambda definition: (
                definition.variables[0] if definition.is_single_variable else definition.variables
            ),
        },
    ),
    "derivative": Schema(
        "symjac.transforms.definition:Derivative",
        {"operand": "parent", "kind": "kind", "wrt": "wrt_argument"},
    ),
    "taylor_polynomial": Schema(
        "symjac.transforms.taylor:TaylorPolynomial",
        {"operand": "parent", "expansion_point": "expansion_point", "order": "order"},
    ),
    "composition": Schema(
        "symjac.transforms.compose:Composition", _map_attributes("outer", "inner")
    ),
    "specialization": Schema(
        "symjac.transforms.specialize:Specialization", {"operand": "parent", "sizes": "sizes"}
    ),
    # Dask sends these to its workers.
    **{
        kind: Schema(f"symjac.transforms.surrogates:{class_name}", {"operand": "parent"})
        for kind, class_name in [
            ("smoothed", "Smoothed"),
            ("kink_magnitude", "KinkMagnitude"),
            ("desaturated", "Desaturated"),
        ]
    },
    "compiled": Schema(
        "symjac:Compiled",
        {
            "function": _get_opaque("function"),
            "backend": "backend",
            "parameters": "values",
            "pandas_indexes": "indexes",
            "dask_shuffles": "shuffles",
        },
        _build_compiled,
    ),
    "ode_callable": Schema(
        "symjac.runtime.compiled:OdeCallable",
        {
            "compiled": _get_opaque("compiled"),
            "time_symbol": "time_symbol",
            "method": lambda ode_callable: str(ode_callable.method),
        },
    ),
}

_EXPRESSION_SCHEMAS = {
    **{
        kind: Schema(
            f"symjac.frontend.array_comprehension:{class_name}",
            _map_attributes("term", "limits"),
            lambda cls, term, limits: cls(term, *limits),
        )
        for kind, class_name in [
            ("matrix_comprehension", "Entrywise"),
            ("array_comprehension", "EntrywiseArray"),
        ]
    },
    **{
        kind: Schema(
            f"symjac.symbolic.nested_reductions:{class_name}",
            {"term": "function", "limits": "limits"},
            lambda cls, term, limits: cls(term, *limits),
        )
        for kind, class_name in [("nested_sum", "NestedSum"), ("nested_product", "NestedProduct")]
    },
    "flattened_comprehension": Schema(
        "symjac.frontend.array_comprehension:Flattened",
        {"term": "term", "row_index_count": lambda expr: expr.args[1], "limits": "limits"},
        lambda cls, term, row_index_count, limits: cls(term, row_index_count, *limits),
    ),
    # The steps of a derivation can contain these.
    **{
        name: Schema(
            f"symjac.display.latex.notation:{name}",
            _map_attributes("args"),
            lambda cls, args: cls(*args, evaluate=False),
        )
        for name in ("sigmoid", "softplus")
    },
    "ordered_sum": Schema(
        "symjac.display.latex.notation:Series", {"terms": "args"}, lambda cls, terms: cls(*terms)
    ),
}

_RESULT_SCHEMAS = {
    "result": Schema("symjac:Result", _RESULT_FIELDS, _build_result),
    "fit": Schema("symjac:Fit", _FIT_FIELDS, _build_fit),
    "history": Schema(
        "symjac:History",
        {**_map_attributes("x", "fun", "accepted", "trial", "nit"), "names": _get_opaque("names")},
    ),
    "iterate": Schema(
        "symjac:Iterate", _map_attributes("x", "fun", "jac", "values", "nit", "epoch", "accepted")
    ),
    "constraint": Schema(
        "symjac:Constraint",
        _map_attributes("expr", "lower", "upper", "values"),
        lambda cls, expr, lower, upper, values: cls(expr, lower, upper).bind(values),
    ),
    "estimate": Schema("symjac:Estimate", _map_attributes("value", "stderr")),
    "gradient_check": Schema(
        "symjac.gradient_check:GradientCheck", _map_attributes("exact", "numerical", "uncertainty")
    ),
    "native_settings": Schema(
        "symjac.codegen.llvm.settings:NativeSettings",
        _map_attributes("threads", "vector_math", "generic_cpu"),
    ),
    "derivation": Schema(
        "symjac.display.explain.derivation:Derivation",
        {"function": _get_opaque("function"), "method": "method"},
    ),
    "derivation_step": Schema(
        "symjac.display.explain.derivation:Step", _map_attributes("left", "expr", "rule")
    ),
}

_ERROR_SCHEMAS = {
    kind: Schema(
        class_path,
        {"args": _get_opaque("args"), "attributes": _get_opaque("__dict__")},
        _build_error,
    )
    for kind, class_path in {
        "error": "symjac:SymjacError",
        "input_error": "symjac.errors:InputError",
        "input_type_error": "symjac.errors:InputTypeError",
        "read_only_error": "symjac.errors:ReadOnlyError",
        "out_of_range_error": "symjac.errors:OutOfRangeError",
        "unsupported_error": "symjac.errors:UnsupportedError",
        "too_large_error": "symjac.errors:TooLargeError",
        "missing_extra_error": "symjac.errors:MissingExtraError",
        "gradient_mismatch_error": "symjac.gradient_check:GradientMismatchError",
        "not_additive_error": "symjac.transforms.minibatch:NotAdditiveError",
        "write_error": "symjac.display.latex.export:WriteError",
    }.items()
}

SCHEMAS = frozendict(_FUNCTION_SCHEMAS | _EXPRESSION_SCHEMAS | _RESULT_SCHEMAS | _ERROR_SCHEMAS)
_KINDS = {schema.class_path: kind for kind, schema in SCHEMAS.items()}
