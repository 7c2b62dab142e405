"""Conversion of functions without a built-in operation record, and of unevaluated forms."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import sympy as sp
from sympy.core.function import AppliedUndef

from symjac.errors import UnsupportedError
from symjac.frontend.convert_scalar import (
    CONVERSION_RULES,
    Converter,
    Scope,
    converts,
    get_no_operands,
    iter_subexpressions,
)
from symjac.frontend.custom_op import (
    CustomOpSpec,
    apply_template,
    get_placeholders,
    instantiate_template,
    is_undefined_function,
)
from symjac.frontend.log_gamma import build_log_product_template
from symjac.frontend.special_functions import GAMMA_RATIOS, build_special_op_spec
from symjac.frontend.ufunc_adapters import build_evalf_implementation, wrap_user_implementation
from symjac.ir.node import Node

# The rule for Derivative needs forward mode, so it is in symjac.autodiff.convert_derivative.


def _flatten_arguments(args: Iterable[Any]) -> list[Any]:
    """Return `args` with nested tuples, such as the parameters of hyper, flattened."""
    return [
        x for arg in args for x in (_flatten_arguments(arg) if isinstance(arg, sp.Tuple) else [arg])
    ]


def _unflatten_arguments(args: Iterable[Any], values: Iterator[Any]) -> list[Any]:
    """Return the next items of `values`, nested in tuples as `args` is."""
    return [
        tuple(_unflatten_arguments(arg, values)) if isinstance(arg, sp.Tuple) else next(values)
        for arg in args
    ]


def _build_template(call: Any, operand_count: int) -> Any:
    """Return `call` with a placeholder for each of its scalar operands."""
    args = _unflatten_arguments(call.args, iter(get_placeholders(operand_count)))
    if isinstance(call, sp.hyper | sp.meijerg):  # their constructors reorder the parameters
        return sp.Basic.__new__(type(call), *map(_restore_tuple_types, call.args, args))
    return call.func(*args)


def _restore_tuple_types(original: Any, new: Any) -> Any:
    return (
        type(original)(*map(_restore_tuple_types, original, new)) if isinstance(new, tuple) else new
    )


@converts(sp.Function, operands=lambda call: _flatten_arguments(call.args))
def _convert_function(converter: Converter, scope: Scope, call: Any, args: list[Node]) -> Node:
    if not args:
        raise UnsupportedError(f"{type(call).__name__}() has no arguments; use a Symbol instead")
    if isinstance(call, sp.SingularityFunction) and not call.args[2].is_negative:
        x, start, power = get_placeholders(3)
        return instantiate_template(
            converter.g, sp.Piecewise(((x - start) ** power, x >= start), (0, True)), args
        )
    if isinstance(call, sp.Rem):
        x, y = get_placeholders(2)
        return instantiate_template(
            converter.g, sp.Piecewise((x % -abs(y), x < 0), (x % abs(y), True)), args
        )
    template = _build_template(call, len(args))
    if type(template) is not type(call):
        return instantiate_template(converter.g, template, args)
    cls = type(call)
    has_derivative = (
        _is_sympy_builtin(cls)
        or _overrides_method(cls, "fdiff")
        or _overrides_method(cls, "_eval_derivative")
    )
    if not has_derivative and (equivalent_expr := _find_rewrite(template)) is not None:
        return instantiate_template(converter.g, equivalent_expr, args)
    return apply_template(converter.g, template, args, lambda: _build_spec(template, len(args)))


def _is_sympy_builtin(cls: type) -> bool:
    return (cls.__module__ or "").startswith("sympy.") and not hasattr(cls, "_imp_")


def _build_spec(template: Any, operand_count: int) -> CustomOpSpec:
    """Return the spec that computes and differentiates `template`."""
    cls = type(template)
    if _is_sympy_builtin(cls):
        return build_special_op_spec(template, operand_count) or CustomOpSpec()
    if hasattr(cls, "_imp_"):
        return CustomOpSpec(implementation=wrap_user_implementation(cls.__name__, cls._imp_))
    if (equivalent_expr := _find_rewrite(template)) is not None:
        return CustomOpSpec(equivalent_expr=equivalent_expr)
    # SymPy's default evalf would call an unrelated mpmath function of the same name.
    if (
        _overrides_method(cls, "_eval_evalf")
        or _overrides_method(cls, "_eval_mpmath")
        or _has_numeric_eval(cls, operand_count)
    ):
        return CustomOpSpec(
            implementation=build_evalf_implementation(template, get_placeholders(operand_count))
        )
    return CustomOpSpec()


def _overrides_method(cls: type, method: str) -> bool:
    return getattr(cls, method, None) is not getattr(sp.Function, method, None)


def _has_numeric_eval(cls: Any, operand_count: int) -> bool:
    """Return True if `cls.eval` returns a value for float arguments."""
    try:
        return cls.eval(*[sp.Float(0.375)] * operand_count) is not None
    except ArithmeticError, ValueError, TypeError:
        return False


def _find_rewrite(template: Any) -> Any:
    """Return `template` in terms of other functions, or None if its class defines no rewrite."""
    cls, prefix = type(template), "_eval_rewrite_as_"
    targets = [name.removeprefix(prefix) for name in dir(cls) if name.startswith(prefix)]
    candidates = [template.doit(), sp.expand_func(template), *map(template.rewrite, targets)]
    if _overrides_method(cls, "_eval_rewrite"):
        candidates += map(template.rewrite, (sp.exp, sp.log, sp.Piecewise, sp.sqrt, sp.sin, sp.cos))
    usable = (
        candidate for candidate in candidates if not candidate.has(cls, sp.Integral, sp.Limit)
    )
    return next(
        (candidate for candidate in usable if candidate.free_symbols <= template.free_symbols), None
    )


@converts(
    AppliedUndef,
    operands=lambda call: () if is_undefined_function(call) else _flatten_arguments(call.args),
)
def _convert_undefined_function(
    converter: Converter, scope: Scope, call: Any, args: list[Node]
) -> Node:
    if not is_undefined_function(call):
        node: Node = _convert_function(converter, scope, call, args)
        return node
    if input_node := try_convert_as_input(converter, scope, call):
        return input_node
    args = [converter.convert_scalar(arg, scope) for arg in _flatten_arguments(call.args)]
    return apply_template(converter.g, _build_template(call, len(args)), args)


def try_convert_as_input(converter: Converter, scope: Scope, expr: Any) -> Node | None:
    """Return the node of q(t), or of a derivative of it, as an independent input.

    Return None if its arguments contain a bound symbol, or if they contain a variable and `expr` is
    not a variable itself.
    """
    if expr in scope.bindings:
        return scope.bindings[expr]
    dependencies = list(iter_subexpressions(_strip_derivative(expr).args))
    if any(dependency in scope.bindings for dependency in dependencies):
        return None
    depends_on_variables = any(
        dependency in converter.variables or dependency in converter.scalarized_arrays
        for dependency in dependencies
    )
    return (
        converter.get_input(expr)
        if expr in converter.variables or not depends_on_variables
        else None
    )


@converts(sp.Subs, operands=lambda expr: expr.point.args)
def _convert_subs(converter: Converter, scope: Scope, expr: Any, values: list[Node]) -> Node:
    for variable in expr.variables:
        if not is_bindable(variable):
            raise UnsupportedError(
                f"Subs can replace a symbol or q(t), not {variable}; call doit()"
            )
    bindings = dict(zip(expr.variables, values, strict=True))
    return converter.convert_scalar(expr.expr, converter.get_scope({**scope.bindings, **bindings}))


def is_bindable(expr: Any) -> bool:
    """Return True if `expr` is a symbol, an undefined function q(t) or a derivative of one."""
    return isinstance(expr, sp.Symbol) or is_undefined_function(_strip_derivative(expr))


def _strip_derivative(expr: Any) -> Any:
    return expr.expr if isinstance(expr, sp.Derivative) else expr


_REMEDIES = {
    sp.Integral: "evaluate it with doit(), or write a quadrature rule as a Sum",
    sp.Limit: "evaluate it with doit()",
    sp.Order: "drop it with removeO()",
    sp.Lambda: "apply it to its arguments first",
    sp.integrals.transforms.IntegralTransform: "evaluate it with doit()",
}


@converts(*_REMEDIES, operands=get_no_operands)
def _raise_unevaluated(converter: Converter, scope: Scope, expr: Any, _: list[Node]) -> Node:
    remedy = next(text for cls, text in _REMEDIES.items() if isinstance(expr, cls))
    raise UnsupportedError(f"an unevaluated {type(expr).__name__} has no numeric form; {remedy}")


_DEFAULT_LOG_RULE = CONVERSION_RULES[sp.log]


def _has_gamma_factor(log: Any) -> bool:
    factors = sp.Mul.make_args(log.args[0]) if len(log.args) == 1 else ()
    return any(type(x.base if x.is_Pow else x) in GAMMA_RATIOS for x in factors)


@converts(
    sp.log,
    operands=lambda log: (
        build_log_product_template(*log.args)[1] if _has_gamma_factor(log) else log.args
    ),
)
def _convert_log(converter: Converter, scope: Scope, log: Any, args: list[Node]) -> Node:
    if not _has_gamma_factor(log):
        return _DEFAULT_LOG_RULE.build(converter, scope, log, args)
    template, _, spec = build_log_product_template(*log.args)
    return apply_template(converter.g, template, args, lambda: spec)


def validate_parameter_independence(wrt: Sequence[Any], parameters: Iterable[Any]) -> None:
    """Raise UnsupportedError if one of `parameters` is a function q(t) of a symbol in `wrt`.

    A parameter is constant, so the derivative with respect to t would silently omit its term.
    """
    for parameter in parameters:
        call = _strip_derivative(parameter)
        if (
            is_undefined_function(call)
            and parameter not in wrt
            and any(x.has(*wrt) for x in call.args)
        ):
            raise UnsupportedError(
                f"the parameter {parameter} depends on a differentiation variable; "
                "list that among the variables, or write the total derivative as sympy.Derivative"
            )
