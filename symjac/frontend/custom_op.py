"""Operations created on demand from a *template*: a SymPy expression in placeholders."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import sympy as sp
from sympy.core.function import AppliedUndef

from symjac.errors import UnsupportedError, import_extra
from symjac.frontend.convert_scalar import Converter
from symjac.ir.builder import Graph, get_exact_value
from symjac.ir.node import Node
from symjac.ir.op import Op, Trait
from symjac.ir.ops import CONST


class CustomOpSpec(NamedTuple):
    """How to compute and differentiate a template. Expressions use the template's placeholders."""

    name: str = "function"  # appears in generated code, so never a user-supplied name
    # A numeric implementation, or an equal expression to compute. With neither, compiling raises.
    implementation: Callable[..., Any] | None = None
    equivalent_expr: Any = None
    needs_scipy: bool = False
    # derivative(k, *operands) returns the partial derivative, or None to use SymPy's. If SymPy's
    # form is singular, it returns a pair: that form, for display, and the spec that computes it.
    derivative: Callable[..., Any] | None = None
    on_floats: Callable[..., Any] | None = None
    libm_name: str | None = None
    traits: frozenset[Trait] = frozenset()


class TemplateKey(NamedTuple):
    cls: type  # two functions may have one name
    template: Any
    operand_count: int


@cache
def get_placeholder(k: int) -> Any:
    """Return the symbol that represents operand `k` in every template."""
    return sp.Dummy("xi")


def get_placeholders(operand_count: int) -> list[Any]:
    return [get_placeholder(k) for k in range(operand_count)]


def build_derivative_pair(displayed: Any, computed: Any) -> tuple[Any, CustomOpSpec]:
    """Return a derivative shown as `displayed` and evaluated, to any order, as `computed`."""

    def differentiate_pair(k: int, *_: Any) -> tuple[Any, CustomOpSpec]:
        return build_derivative_pair(
            displayed.diff(get_placeholder(k)), computed.diff(get_placeholder(k))
        )

    return displayed, CustomOpSpec(equivalent_expr=computed, derivative=differentiate_pair)


def is_undefined_function(expr: Any) -> bool:
    """Return True if `expr` applies an undefined function that has no `_imp_`."""
    return isinstance(expr, AppliedUndef) and not hasattr(expr, "_imp_")


def instantiate_template(g: Graph, expr: Any, args: Sequence[Node]) -> Node:
    """Return the node of `expr` with its placeholders bound to `args`."""
    converter = Converter(g)
    bindings = dict(zip(get_placeholders(len(args)), args, strict=True))
    return converter.convert_scalar(expr, converter.get_scope(bindings))


def apply_template(
    g: Graph,
    template: Any,
    args: Sequence[Node],
    build_spec: Callable[[], CustomOpSpec] = CustomOpSpec,
) -> Node:
    """Return a node that applies the operation of `template` to `args`."""
    return g.make_node(get_template_op(g, template, len(args), build_spec), tuple(args))


def get_template_op(
    g: Graph, template: Any, operand_count: int, build_spec: Callable[[], CustomOpSpec | None]
) -> Op:
    """Return the operation of `template` in `g`, calling `build_spec` on first use."""
    key = TemplateKey(type(template), template, operand_count)
    if key not in g.custom_ops:
        g.custom_ops[key] = _build_op(
            template, get_placeholders(operand_count), build_spec() or CustomOpSpec()
        )
    return g.custom_ops[key]


def _build_op(template: Any, symbols: list[Any], spec: CustomOpSpec) -> Op:
    @cache
    def differentiate_template(k: int, *operands: Any) -> Any:
        explicit_derivative = None if spec.derivative is None else spec.derivative(k, *operands)
        if explicit_derivative is not None:
            return explicit_derivative
        return _substitute_operands(template, symbols, operands).diff(symbols[k])

    def build_partial(g: Graph, node: Node, k: int) -> Node:
        # Rules often depend on a constant operand, such as an order.
        operands = [
            get_exact_value(arg) if arg.op is CONST and j != k else symbols[j]
            for j, arg in enumerate(node.args)
        ]
        return _convert_derivative(g, differentiate_template(k, *operands), node.args)

    def build_closed_form(*operands: Any) -> Any:
        form = _substitute_operands(template, symbols, operands)
        if form is sp.nan and spec.equivalent_expr is not None:  # a removable singularity
            return sp.hyperexpand(_substitute_operands(spec.equivalent_expr, symbols, operands))
        return form

    def expand_node(g: Graph, node: Node) -> Node:
        if spec.equivalent_expr is not None:
            return instantiate_template(g, spec.equivalent_expr, node.args)
        if spec.implementation is None:
            raise _build_unsupported_error(template)
        if spec.needs_scipy:
            import_extra("scipy.special", "scipy", f"computing {_format_function_names(template)}")
        return node

    return Op(
        spec.name,
        operand_count=len(symbols),
        traits=spec.traits,
        libm_name=spec.libm_name,
        closed_form=build_closed_form,
        partial=build_partial,
        expand=expand_node,
        scalar_impl=spec.on_floats,
        array_impl=spec.implementation,
    )


def _convert_derivative(g: Graph, derivative: Any, args: tuple[Node, ...]) -> Node:
    """Return the node of `derivative`, an expression or an (expression, spec) pair, at `args`."""
    if isinstance(derivative, tuple):
        displayed, spec = derivative
        return apply_template(g, displayed, args, lambda: spec)
    if unknown_symbols := derivative.free_symbols.difference(get_placeholders(len(args))):
        raise UnsupportedError(
            f"a function's fdiff uses {min(map(str, unknown_symbols))}, "
            "which is not one of its arguments; pass it as an argument"
        )
    if derivative.has(sp.Derivative, sp.Integral, sp.Sum):
        return apply_template(g, derivative, args)
    return instantiate_template(g, derivative, args)


def _substitute_operands(template: Any, symbols: Sequence[Any], operands: Sequence[Any]) -> Any:
    values = dict(zip(symbols, operands, strict=True))
    bound = {x for derivative in template.atoms(sp.Derivative) for x in derivative.variables}
    substituted = template.xreplace({x: value for x, value in values.items() if x not in bound})
    # A derivative at a point that is not a symbol has to become a Subs.
    return substituted.subs([(x, value) for x, value in values.items() if x in bound])


def _format_function_names(expr: Any) -> str:
    return ", ".join(sorted({type(call).__name__ for call in expr.atoms(sp.Function)}))


def _build_unsupported_error(template: Any) -> UnsupportedError:
    """Return the error for compiling a `template` that has no implementation."""
    for derivative in sorted(template.atoms(sp.Derivative), key=sp.default_sort_key):
        call = derivative.expr
        if isinstance(call, sp.Function) and not is_undefined_function(call):
            argument_numbers = [
                k + 1 for k, arg in enumerate(call.args) if arg.has(*derivative.variables)
            ]
            return UnsupportedError(
                f"{type(call).__name__} has no known derivative by its argument "
                f"{argument_numbers[0]}; keep that argument free of the variables, or define a "
                "Function subclass with fdiff"
            )
    name = (
        type(template).__name__
        if isinstance(template, sp.Function)
        else _format_function_names(template)
    )
    return UnsupportedError(
        f"{name} has no numeric form; substitute an expression for it, list it as a variable, "
        "or define it as a Function subclass with fdiff and a numeric body _imp_"
    )
