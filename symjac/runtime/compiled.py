"""`Compiled`: a function's numeric methods, with some parameters bound."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from symjac.containers.dask_frames import compute_columns, find_shuffles
from symjac.containers.labelled import read_labelled
from symjac.containers.plain import PLAIN_TYPES
from symjac.errors import InputError, InputTypeError
from symjac.frontend.signature import format_names, get_input_name
from symjac.lowering.method import Method
from symjac.lowering.program import Kernel
from symjac.pickling import register_reducer
from symjac.runtime.arguments import CallArguments
from symjac.runtime.array_conversion import Array, as_real
from symjac.runtime.fast_path import FastPathFactory, generate_factory, get_call_signature
from symjac.runtime.kernel_cache import KernelCache
from symjac.runtime.parameters import read_parameters
from symjac.runtime.row_indexes import merge_indexes
lazy from symjac.function import Function
lazy from symjac.storage import reduce_object

MAX_CACHED_FACTORIES = 1024

# Aliases for the call path, where a global is cheaper to read than an attribute of an enum class.
_VALUE = Method.VALUE
_GRADIENT = Method.GRADIENT
_JACOBIAN = Method.JACOBIAN
_HESSIAN = Method.HESSIAN
_VALUE_AND_GRADIENT = Method.VALUE_AND_GRADIENT
_VALUE_AND_JACOBIAN = Method.VALUE_AND_JACOBIAN
_JVP = Method.JVP
_VJP = Method.VJP
_HVP = Method.HVP
_SPARSE_JACOBIAN = Method.SPARSE_JACOBIAN
_SPARSE_HESSIAN = Method.SPARSE_HESSIAN


class Compiled:
    """Numeric callables for a `Function`, each derived and compiled on first use.

    Results are fresh float64 arrays, never squeezed. Leading axes of the point, and of a parameter
    beyond its declared shape, are batch axes and broadcast as in NumPy. A point is an array or a
    mapping from variable to value; parameters come by keyword or from `bind`.
    """

    def __init__(
        self,
        function: Function,
        cache: KernelCache,
        values: Mapping[Any, Array],
        indexes: Mapping[str, Any],
        shuffles: Mapping[str, tuple[str, ...]],
        factories: dict[Any, FastPathFactory],
    ) -> None:
        # Immutable, since the fast paths cache what they read from these.
        self.function, self.kernel_cache, self.values = function, cache, frozendict(values)
        # The row indexes of the values that came from pandas.
        self.indexes = frozendict(indexes)
        # The shuffles of the values that came from Dask with an unspecified row order.
        self.shuffles = frozendict(shuffles)
        # By call signature. Shared with every binding that has the same validated values.
        self._factories = factories
        # The fast path for the most recent shapes, by method and keywords.
        self._fast_paths: dict[Any, Callable[..., Any]] = {}
        # The native entry point of `__call__`. Those of other methods shadow them as attributes.
        self._native_value: Callable[[Any], Any] | None = None

    @classmethod
    def from_function(cls, function: Function, backend: str) -> Compiled:
        return cls(function, KernelCache(function.formula, function.name, backend), {}, {}, {}, {})

    @property
    def name(self) -> str:
        return self.kernel_cache.name

    @property
    def backend(self) -> str:
        return self.kernel_cache.backend

    @property
    def variables(self) -> tuple[Any, ...]:
        return self.kernel_cache.signature.variables

    @property
    def parameters(self) -> tuple[Any, ...]:
        """The parameters that are not bound yet."""
        return tuple(x for x in self.kernel_cache.signature.parameters if x not in self.values)

    @property
    def source(self) -> str:
        """The generated code of the value and of every method used so far."""
        self.kernel_cache.get_kernel(_VALUE)
        return "\n".join(
            f"# {method}{' of a batch' if layout.axes else ''}\n{kernel.source()}"
            for (method, layout), kernel in list(self.kernel_cache.kernels.items())
        )

    def bind(self, values: Any = None, /, **named: Any) -> Compiled:
        """Return a `Compiled` with these parameters bound, by symbol or by name.

        Float64 arrays are not copied.
        """
        by_symbol: dict[Any, Any] = {}
        if type(values) is dict:  # exact keys need no label matching, which doubles the cost
            by_symbol = dict(
                zip(map(self.kernel_cache.find_symbol, values), values.values(), strict=True)
            )
        if values is not None and (
            not by_symbol or None in by_symbol or len(by_symbol) < len(values)
        ):
            if (container := read_labelled(values, "bind's argument")) is None:
                raise InputTypeError(
                    f"bind takes a mapping or a table, and keywords, not a {type(values).__name__}"
                )
            by_symbol, _ = read_parameters(self.kernel_cache, container, "bind")
        return self._bind_values(by_symbol, named)

    def _bind_values(self, by_symbol: dict[Any, Any], keywords: Mapping[Any, Any]) -> Compiled:
        cache, arrays, factories = self.kernel_cache, {}, self._factories
        indexes, shuffles = self.indexes, self.shuffles
        for key, value in keywords.items():
            if (symbol := cache.resolve_parameter(key)) in by_symbol:
                raise InputError(f"the parameter {get_input_name(symbol)} is given twice")
            by_symbol[symbol] = value
        if indexes or shuffles or not PLAIN_TYPES.issuperset(map(type, by_symbol.values())):
            by_name = {get_input_name(symbol): value for symbol, value in by_symbol.items()}
            kept = {name: names for name, names in shuffles.items() if name not in by_name}
            if shuffles := frozendict(kept | find_shuffles(by_name)):
                factories = {}  # a fast path skips the validation of the row order
            by_symbol = dict(compute_columns(by_symbol, get_input_name))
            indexes = frozendict(
                merge_indexes({get_input_name(x): by_symbol[x] for x in by_symbol}, indexes)
            )
        for symbol, value in by_symbol.items():
            array = as_real(value, get_input_name(symbol))
            if is_validated := cache.signature.inputs[symbol] in cache.validated_inputs:
                factories = {}
            if is_validated or not array.ndim:
                # Indices are validated once, and fast paths cache scalars as floats.
                array = array.copy()
                array.setflags(write=False)
            arrays[symbol] = array
        return Compiled(self.function, cache, self.values | arrays, indexes, shuffles, factories)

    def __call__(self, point: Any, /, **parameters: Any) -> Any:
        """Return the value, in the output shape."""
        if self._native_value and not parameters:
            return self._native_value(point)
        return self._run_method(_VALUE, point, parameters)

    def gradient(self, point: Any, /, **parameters: Any) -> Any:
        """Return the gradient of the only output, in the variable shape."""
        return self._run_method(_GRADIENT, point, parameters)

    def jacobian(self, point: Any, /, **parameters: Any) -> Any:
        """Return the Jacobian, in the output shape followed by the variable shape."""
        return self._run_method(_JACOBIAN, point, parameters)

    def hessian(self, point: Any, /, **parameters: Any) -> Any:
        """Return the Hessian of the only output, in the variable shape repeated twice."""
        return self._run_method(_HESSIAN, point, parameters)

    def value_and_gradient(self, point: Any, /, **parameters: Any) -> Any:
        """Return the only output as a scalar and its gradient, sharing subexpressions."""
        return self._run_method(_VALUE_AND_GRADIENT, point, parameters)

    def value_and_jacobian(self, point: Any, /, **parameters: Any) -> Any:
        """Return the value and the Jacobian, sharing subexpressions."""
        return self._run_method(_VALUE_AND_JACOBIAN, point, parameters)

    def jvp(self, point: Any, v: Any, /, **parameters: Any) -> Any:
        """Return J·v in the output shape, for `v` in the variable shape."""
        return self._run_directional(_JVP, point, v, parameters)

    def vjp(self, point: Any, v: Any, /, **parameters: Any) -> Any:
        """Return vᵀ·J in the variable shape, for `v` in the output shape."""
        return self._run_directional(_VJP, point, v, parameters)

    def hvp(self, point: Any, v: Any, /, **parameters: Any) -> Any:
        """Return H·v in the variable shape, without forming the Hessian."""
        return self._run_directional(_HVP, point, v, parameters)

    def sparse_jacobian(self, point: Any, /, **parameters: Any) -> Any:
        """Return the CSR Jacobian of the flattened outputs by the flattened variables."""
        return self._run_method(_SPARSE_JACOBIAN, point, parameters)

    def sparse_hessian(self, point: Any, /, **parameters: Any) -> Any:
        """Return the CSR Hessian with respect to the flattened variables."""
        return self._run_method(_SPARSE_HESSIAN, point, parameters)

    def ode(self, t: Any = None) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """Return `solve_ivp`'s (fun, jac) for y' = f(y). `t` is the time symbol, if f has one."""
        if t is not None and get_input_name(t) in map(get_input_name, self.variables):
            raise InputError(f"the time {get_input_name(t)} must be a parameter, not a variable")
        time_symbol = None if t is None else self.kernel_cache.find_symbol(t)
        if missing := [symbol for symbol in self.parameters if symbol != time_symbol]:
            raise InputError(f"bind {format_names(missing)} before making an ODE of {self.name}")
        return OdeCallable(self, time_symbol, _VALUE), OdeCallable(self, time_symbol, _JACOBIAN)

    def _run_method(self, method: Method, point: Any, parameters: dict[Any, Any]) -> Any:
        try:
            fast_path = self._fast_paths[(method, *parameters) if parameters else method]
        except KeyError:
            result = None
        else:
            result = fast_path(point, *parameters.values()) if parameters else fast_path(point)
        return self._run_slow_path(method, parameters, point) if result is None else result

    def _run_directional(
        self, method: Method, point: Any, v: Any, parameters: dict[Any, Any]
    ) -> Any:
        try:
            fast_path = self._fast_paths[(method, *parameters) if parameters else method]
        except KeyError:
            result = None
        else:
            result = (
                fast_path(point, v, *parameters.values()) if parameters else fast_path(point, v)
            )
        return self._run_slow_path(method, parameters, point, v) if result is None else result

    def _run_slow_path(self, method: Method, parameters: dict[Any, Any], *positional: Any) -> Any:
        """Run a call that missed the installed fast path, and install one for its signature."""
        path_key = (method, *parameters) if parameters else method
        arguments = (*positional, *parameters.values())
        call_signature = get_call_signature(arguments)
        factory_key = None
        if call_signature:
            bound_shapes = [x.shape for x in self.values.values()]
            factory_key = (path_key, call_signature, *self.values, *bound_shapes)
        if factory := self._factories.get(factory_key):
            result = self._install_fast_path(path_key, factory)(*arguments)
            if result is not None:
                return result
        call = self._validate_call(method, parameters, positional)
        is_sparse = method.spec.is_sparse
        postprocess = call.get_assembler(method) if is_sparse else call.batch.build_shape_restorer()
        kernel = call.get_kernel(method)
        run = _suppress_warnings(kernel)
        if postprocess is not None:
            run = _compose_functions(postprocess, run)
        if factory_key and (
            factory := self._build_factory(call, run, kernel, parameters, arguments)
        ):
            self._install_fast_path(path_key, factory)
            if len(self._factories) >= MAX_CACHED_FACTORIES:
                self._factories.clear()
            if not is_sparse:  # a pattern is too large to keep for every size
                self._factories[factory_key] = factory
        return run(*call.batch.arguments)

    def _build_factory(
        self,
        call: CallArguments,
        run: Callable[..., Any],
        kernel: Kernel,
        parameters: dict[Any, Any],
        arguments: tuple[Any, ...],
    ) -> FastPathFactory | None:
        """Return the fast path factory for `call`, or None if validation reads its values."""
        cache, inputs = self.kernel_cache, self.kernel_cache.signature.inputs
        symbols = list(map(cache.resolve_parameter, parameters))
        passed_inputs = [*cache.signature.point.blocks.values(), *map(inputs.get, symbols)]
        if not cache.validated_inputs.isdisjoint(passed_inputs):
            return None
        if any(key is None for key in call.keys):  # a variable is given entry by entry
            return None
        slots = {symbol: k for k, symbol in enumerate(inputs, call.leading_count)}
        if call.keys:
            arguments = (*map(arguments[0].get, call.keys), *arguments[1:])
        passed_slots = [*range(call.leading_count), *(slots[x] for x in symbols)]
        passed = dict(zip(passed_slots, arguments, strict=True))
        bound = {slots[symbol]: value for symbol, value in self.values.items()}
        is_direct = run is kernel.call and not (parameters or call.keys)
        entry = kernel.entry if is_direct else None
        return generate_factory(run, call.batch.arguments, passed, call.keys, bound, entry)

    def _install_fast_path(self, path_key: Any, factory: FastPathFactory) -> Callable[..., Any]:
        fast_path, trailing_arguments = factory.bind(*self.values.values())
        self._fast_paths[path_key] = fast_path
        if factory.entry:  # implies a call without keywords, whose `path_key` is its method
            entry = factory.entry(_FallbackMethod(self, path_key), trailing_arguments)
            # Attribute lookups are specialised only while every name is an exact `str`.
            setattr(self, "_native_value" if path_key is _VALUE else path_key.value, entry)
        return fast_path

    def _validate_call(
        self, method: Method, parameters: dict[Any, Any], positional: tuple[Any, ...]
    ) -> CallArguments:
        cache = self.kernel_cache
        if method.spec.needs_scalar_output and not cache.formula.has_one_output:
            raise InputError(
                f"{method} needs exactly one output, but {self.name} has shape "
                f"{self.function.shape}; use jacobian"
            )
        bound = self._bind_values({}, parameters) if parameters else self
        call = CallArguments(
            cache,
            bound.values,
            positional[0],
            positional[-1] if len(positional) > 1 else None,
            method,
            split_point=True,
            indexes=bound.indexes,
            shuffles=bound.shuffles,
        )
        call.validate_result_size(method)
        call.validate_index_bounds()
        return call

    def _run_value(self, point: Any) -> Any:
        return self._run_method(_VALUE, point, {})

    def __repr__(self) -> str:
        bound = f"; bound: {format_names(list(self.values))}" if self.values else ""
        unbound = f"; needs: {format_names(self.parameters)}" if self.parameters else ""
        variables = format_names(self.variables)
        return f"<Compiled {self.name}({variables}) on {self.backend}{bound}{unbound}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_object(self)


@register_reducer
class OdeCallable:
    """`solve_ivp`'s `fun` if `method` is `VALUE`, or its `jac` if `method` is `JACOBIAN`."""

    def __init__(self, compiled: Compiled, time_symbol: Any, method: Method) -> None:
        self.compiled, self.time_symbol, self.method = compiled, time_symbol, method

    def __call__(self, t: float, y: Any) -> Any:
        parameters = {} if self.time_symbol is None else {self.time_symbol: t}
        if self.method == _JACOBIAN:  # not `is`: a pickle restores a plain string
            return self.compiled._run_method(_JACOBIAN, y, parameters).reshape(len(y), len(y))
        if np.ndim(y) == 2:  # with vectorized=True, points are columns
            return self.compiled._run_method(_VALUE, y.T, parameters).reshape(y.T.shape).T
        return self.compiled._run_method(_VALUE, y, parameters).reshape(len(y))


class _FallbackMethod:
    """The Python method that a native entry point falls back to.

    It refers to its `Compiled` weakly, so no reference cycle keeps the bound arrays alive.
    """

    def __init__(self, compiled: Compiled, method: Method) -> None:
        self._owner = weakref.ref(compiled)
        self._binding = compiled.function, compiled.kernel_cache, compiled.values
        self._call_state = compiled.indexes, compiled.shuffles, compiled._factories
        self._method = getattr(Compiled, "_run_value" if method is _VALUE else method.value)
        self.__name__, self.__doc__ = method.value, self._method.__doc__

    @property
    def __self__(self) -> Compiled:
        return self._owner() or Compiled(*self._binding, *self._call_state)

    def __call__(self, /, *positional: Any, **parameters: Any) -> Any:
        return self._method(self.__self__, *positional, **parameters)


def _suppress_warnings(kernel: Kernel) -> Callable[..., Any]:
    """Return `kernel.call` without floating-point warnings.

    NaN and infinity are valid results, and an untaken branch may hold either.
    """
    return np.errstate(all="ignore")(kernel.call) if kernel.emits_warnings else kernel.call


def _compose_functions(
    postprocess: Callable[[Any], Any], run: Callable[..., Any]
) -> Callable[..., Any]:
    return lambda *arguments: postprocess(run(*arguments))
