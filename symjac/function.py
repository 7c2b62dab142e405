"""`Function`, the symbolic object that users differentiate, and one-call wrappers for the REPL."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from symjac.errors import InputError, InputTypeError
from symjac.runtime.compiled import Compiled
from symjac.transforms.definition import (
    Derivative,
    DerivativeKind,
    FunctionDefinition,
    SourceDefinition,
)
lazy from symjac.display.explain import Derivation, explain
lazy from symjac.display.latex.function import format_function_latex, format_notebook_latex
lazy from symjac.display.text import format_function_text
lazy from symjac.storage import reduce_object
lazy from symjac.symbolic.export_scalar import export_shape
lazy from symjac.transforms.closed_form import export_closed_form, export_shared_form
lazy from symjac.transforms.compose import Composition
lazy from symjac.transforms.specialize import Specialization
lazy from symjac.transforms.taylor import TaylorPolynomial


class Function:
    """A scalar, vector or matrix function of ordered variables. It is immutable.

    Every other free symbol of `expr` is a parameter, and all symbols are real. A Jacobian's shape
    is the output shape followed by the variable shape.

    >>> f = Function([a*x**2*y, sp.sin(x) + y], [x, y])
    >>> f.jacobian().expr
    Matrix([[2*a*x*y, a*x**2], [cos(x), 1]])
    """

    def __init__(self, expr: Any, variables: Any, *, name: str = "f") -> None:
        if not isinstance(name, str):
            raise InputTypeError(f"name must be a string, not {type(name).__name__}")
        self._initialize_fields(SourceDefinition(expr, variables), name, ())

    def _initialize_fields(
        self, formula: FunctionDefinition, name: str, operands: tuple[Function, ...]
    ) -> None:
        self._formula, self._name, self._operands = formula, name, operands
        self._compiled: dict[str, Compiled] = {}

    @classmethod
    def from_formula(cls, formula: FunctionDefinition, name: str, *operands: Function) -> Function:
        """Return the function defined by `formula`, which derives from the functions `operands`."""
        function = cls.__new__(cls)
        function._initialize_fields(formula, name, operands)
        return function

    @property
    def formula(self) -> FunctionDefinition:
        return self._formula

    @property
    def operands(self) -> tuple[Function, ...]:
        """The functions that this one was derived or composed from."""
        return self._operands

    @property
    def name(self) -> str:
        return self._name

    @property
    def variables(self) -> tuple[Any, ...]:
        return self._formula.signature.variables

    @property
    def parameters(self) -> tuple[Any, ...]:
        """The other free symbols, sorted by name, except sizes inferred from array shapes."""
        return self._formula.signature.parameters

    @property
    def shape(self) -> tuple[Any, ...]:
        """The output shape: integers, or SymPy expressions where a size is symbolic."""
        return export_shape(self._formula.signature.point.graph, self._formula.dims)

    # Derivatives

    def partial(self, variable: Any) -> Function:
        """Return the derivative with respect to one variable or parameter.

        For a scalar `variable`, it has the output shape.
        """
        if isinstance(variable, list | tuple | set):
            raise InputTypeError("partial takes one variable; for several, use jacobian(wrt)")
        return self._build_derivative("partial", variable)

    def jacobian(self, wrt: Any = None) -> Function:
        """Return the derivative with respect to the variables, or to `wrt`.

        `wrt` may name parameters.
        """
        return self._build_derivative("jacobian", wrt)

    def gradient(self) -> Function:
        """Return the derivative of the only output, in the variable shape."""
        return self._build_derivative("gradient")

    def hessian(self) -> Function:
        """Return the second derivative of the only output, in the variable shape twice."""
        return self._build_derivative("hessian")

    def _build_derivative(self, kind: DerivativeKind, wrt: Any = None) -> Function:
        if kind in ("gradient", "hessian") and not self._formula.has_one_output:
            raise InputError(
                f"{kind} needs exactly one output, but {self.name} has shape {self.shape}; "
                "use jacobian"
            )
        return Function.from_formula(Derivative(self._formula, kind, wrt), self.name, self)

    def taylor(self, at: Any, order: int) -> Function:
        """Return the Taylor polynomial about the point `at`, up to total degree `order`."""
        return Function.from_formula(TaylorPolynomial(self._formula, at, order), self.name, self)

    def compose(self, inner: Function) -> Function:
        """Return this function of the outputs of `inner`, in the variables of `inner`."""
        if not isinstance(inner, Function):
            raise InputTypeError(f"compose takes a Function, not {type(inner).__name__}")
        formula = Composition(self._formula, inner._formula)
        return Function.from_formula(formula, f"{self.name}∘{inner.name}", self, inner)

    def specialize(self, sizes: Mapping[Any, int] | None = None, /, **named: int) -> Function:
        """Return the function unrolled at fixed `sizes`, given by symbol or by name."""
        return Function.from_formula(
            Specialization(self._formula, {**(sizes or {}), **named}), self.name, self
        )

    # Formulas

    @cached_property
    def expr(self) -> Any:
        """Plain SymPy in the user's own symbols. Vectors and gradients are columns."""
        return export_closed_form(self._formula)

    def shared_form(self) -> tuple[list[tuple[Any, Any]], Any]:
        """Return (definitions, reduced) as `sympy.cse` does, linear in the size of the graph."""
        return export_shared_form(self._formula)

    def latex(self, **options: Any) -> str:
        """Return a math-mode LaTeX string, including the left-hand side."""
        return format_function_latex(self, **options)

    def explain(self, **options: Any) -> Derivation:
        """Return the step-by-step derivation of this derivative."""
        return explain(self, **options)

    def __repr__(self) -> str:
        return format_function_text(self)

    def _repr_latex_(self) -> str | None:
        return format_notebook_latex(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_object(self)

    # Numeric evaluation

    def compile(self, backend: str = "numpy") -> Compiled:
        """Return numeric callables, from `sympy.lambdify` or, with "native", from LLVM."""
        if backend not in self._compiled:
            self._compiled[backend] = Compiled.from_function(self, backend)
        return self._compiled[backend]

    def bind(self, values: Any = None, /, **named: Any) -> Compiled:
        """Return `compile().bind(values, **named)`."""
        return self.compile().bind(values, **named)

    def __call__(self, point: Any, /, **parameters: Any) -> Any:
        """Return `compile()(point, **parameters)`."""
        return self.compile()(point, **parameters)


def jacobian(expr: Any, variables: Any) -> Any:
    """Return the Jacobian of `expr` with respect to `variables`, as plain SymPy."""
    return Function(expr, variables).jacobian().expr


def gradient(expr: Any, variables: Any) -> Any:
    """Return the gradient of `expr` with respect to `variables`, as plain SymPy."""
    return Function(expr, variables).gradient().expr


def hessian(expr: Any, variables: Any) -> Any:
    """Return the Hessian of `expr` with respect to `variables`, as plain SymPy."""
    return Function(expr, variables).hessian().expr
