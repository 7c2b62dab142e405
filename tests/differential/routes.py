"""Every route from a program to numbers, each compared with the slow evaluator."""

import random
from contextlib import nullcontext
from functools import cached_property, partial
from typing import NamedTuple
from unittest import mock

import numpy as np
import sympy as sp

import symjac as sj
from symjac.codegen.numpy import support
from symjac.errors import OutOfRangeError
from symjac.runtime import dispatch
from tests.codegen.llvm.execution import runs_machine_code
from tests.differential.evaluator import Scope, create_array, evaluate
from tests.differential.jet import create_variables, split_derivatives
from tests.differential.programs import generate_program, generate_values

# Larger derivatives come from ill-conditioned data, where a fixed tolerance means nothing.
MAX_MAGNITUDE = 1e8


class Trial(NamedTuple):
    """Data for a program, and its (value, Jacobian, Hessians) there; None for an invalid read."""

    sizes: dict
    values: dict
    expected: tuple | None


class Case:
    """A program, by default the random one of `seed`, with its functions and expected results."""

    def __init__(self, seed, program=None):
        self.seed, self.program = seed, program or generate_program(seed)
        self.rng = np.random.default_rng(seed)
        variables = self.program.variables
        self.variables = variables if isinstance(variables, list) else [variables]
        # How many comparisons were made, and for how many routes machine code ran.
        self.comparison_count = self.native_count = 0

    @cached_property
    def function(self):
        return sj.Function(self.program.expr, self.program.variables)

    @cached_property
    def trials(self):
        return list(filter(None, map(self.create_trial, self.program.sizes)))

    def create_trial(self, sizes):
        """Return new data at `sizes`, or None if the program has no finite value there."""
        values = generate_values(self.program, sizes, self.rng)
        jets = iter(create_variables(point := self.flatten_point(values)))
        bindings = get_bindings(values, sizes)
        for variable in self.variables:
            entries = [next(jets) for _ in range(values[variable].size)]
            bindings[variable] = create_array(entries, values[variable].shape)[()]
        try:
            entries = evaluate_entries(self.program.expr, bindings, allow_reversed=True)
        except IndexError:
            assert self.program.has_shifted_read
            return Trial(sizes, values, None)
        except ValueError, ArithmeticError:  # the logarithm of an empty sum
            return None
        expected = split_derivatives(entries, len(point))
        is_moderate = all(np.all(np.abs(array) < MAX_MAGNITUDE) for array in expected)
        return Trial(sizes, values, expected) if is_moderate else None

    def flatten_point(self, values):
        return np.concatenate([values[variable].ravel() for variable in self.variables])

    def get_derivative(self, order):
        f = self.function
        if order == 0:
            return f
        if f.shape:
            return f.jacobian() if order == 1 else f.jacobian().jacobian()
        return self.scalar_derivatives[order - 1]

    @cached_property
    def scalar_derivatives(self):
        f = self.function
        if self.seed % 3:
            return f.gradient(), f.hessian()
        return f.jacobian(), f.gradient().jacobian()

    def bind(self, function, backend, trial):
        """Return the compiled function with its parameters bound, and the point."""
        values = trial.values | trial.sizes
        compiled = function.compile(backend).bind({x: values[x] for x in function.parameters})
        return compiled, {variable: values[variable] for variable in function.variables}

    def has_negative_length(self, trial):
        """Return True if the output is a vector over a reversed range: SymPy has no such shape."""
        output = self.program.expr[-1] if type(self.program.expr) is list else self.program.expr
        return bool(output.is_Matrix and sp.S(output.rows).subs(trial.sizes) < 0)

    def compare(self, trial, compute_actual, get_expected, is_closed_form=False):
        """Assert that `compute_actual()` is `get_expected(*trial.expected)`, or is refused."""
        if is_closed_form and (trial.expected is None or self.has_negative_length(trial)):
            return  # A formula for all sizes need not be valid at this one.
        refusal = IndexError if is_closed_form else OutOfRangeError
        try:
            actual = compute_actual()
        except refusal:
            # A shifted read is refused even under an empty range or an untaken branch on data,
            # and a closed form may have it as a factor of an empty sum.
            if not self.program.has_shifted_read:
                raise
        else:
            assert trial.expected is not None, "an out-of-range read was not refused"
            expected = get_expected(*trial.expected)
            scale = max(np.abs(array).max(initial=1) for array in trial.expected)
            actual = np.array(actual, float)
            assert actual.size == expected.size, f"shape {actual.shape}, expected {expected.shape}"
            np.testing.assert_allclose(
                actual.ravel(), expected.ravel(), 1e-8, 1e-10 * scale, err_msg=f"at {trial.sizes}"
            )
        self.comparison_count += 1

    def compare_order(self, trial, order, compute_actual, is_closed_form=False):
        self.compare(trial, compute_actual, lambda *expected: expected[order], is_closed_form)


def get_bindings(values, sizes):
    return {symbol: array.astype(object)[()] for symbol, array in values.items()} | sizes


def evaluate_entries(expr, bindings, allow_reversed=False):
    parts = [
        evaluate(x, bindings, allow_reversed) for x in (expr if type(expr) is list else [expr])
    ]
    return [x for part in parts for x in (part.flat if isinstance(part, np.ndarray) else [part])]


def join_arrays(arrays):
    return np.concatenate([np.ravel(array) for array in arrays])


def get_direction(shape):
    return np.cos(1.0 + np.arange(np.prod(shape, dtype=int))).reshape(shape)


# The expected result of each method, from the value v, the Jacobian J and the Hessians H.
EXPECTED_RESULTS = {
    "__call__": lambda v, J, H: v,
    "jacobian": lambda v, J, H: J,
    "value_and_jacobian": lambda v, J, H: join_arrays([v, J]),
    "sparse_jacobian": lambda v, J, H: J,
    "jvp": lambda v, J, H: J @ get_direction(J.shape[1]),
    "vjp": lambda v, J, H: get_direction(len(v)) @ J,
}
SCALAR_METHODS = {
    "gradient": lambda v, J, H: J,
    "value_and_gradient": lambda v, J, H: join_arrays([v, J]),
    "hessian": lambda v, J, H: H,
    "sparse_hessian": lambda v, J, H: H,
    "hvp": lambda v, J, H: H @ get_direction(J.shape[1]),
}
EXPECTED_RESULTS |= SCALAR_METHODS


def call_method(case, function, backend, method, trial):
    compiled, point = case.bind(function, backend, trial)
    arguments = [point]
    if method == "vjp":
        shape = [max(int(sp.S(length).subs(trial.sizes)), 0) for length in function.shape]
        if type(case.program.expr) is list:  # the length of a reversed range is negative
            shape = compiled(point).shape
        arguments.append(get_direction(shape))
    elif method in ("jvp", "hvp"):
        is_list = isinstance(case.program.variables, list)
        shape = case.flatten_point(point).shape if is_list else point[case.variables[0]].shape
        arguments.append(get_direction(shape))
    result = getattr(compiled, method)(*arguments)
    if backend == "native" and trial is case.trials[-1]:
        case.native_count += runs_machine_code(getattr(compiled, method), *arguments)
    if method.startswith("sparse"):
        return result.toarray()
    return join_arrays(result) if isinstance(result, tuple) else result


def check_method(case, backend, method):
    if method in SCALAR_METHODS and case.function.shape:
        method = "jacobian"
    for trial in case.trials:
        compute = partial(call_method, case, case.function, backend, method, trial)
        case.compare(trial, compute, EXPECTED_RESULTS[method])


def check_derivative_function(case, backend, order):
    function = case.get_derivative(order)
    for trial in case.trials:
        case.compare_order(
            trial, order, partial(call_method, case, function, backend, "__call__", trial)
        )


def check_batch(case, backend, order):
    """Batch the variables and the parameters, at the largest sizes."""
    method = ["__call__", "jacobian", "jacobian" if case.function.shape else "hessian"][order]
    trials = [case.create_trial(trial.sizes) for trial in case.trials[-1:] * 2] + case.trials[-1:]
    if not trials or not all(trial and trial.expected for trial in trials):
        return
    rows = [0, 1, 2, 1, 0]  # more than one vector of four
    values = {x: np.stack([trials[row].values[x] for row in rows]) for x in trials[0].values}
    expected = [np.stack([trials[row].expected[k] for row in rows]) for k in range(3)]
    batch = Trial(trials[0].sizes, values, expected)
    compute = partial(call_method, case, case.function, backend, method, batch)
    case.compare(batch, compute, EXPECTED_RESULTS[method])


def specialize_function(function, sizes):
    symbols = {node.symbol for node in function.compile().kernel_cache.size_inputs}
    return function.specialize({size: value for size, value in sizes.items() if size in symbols})


def check_specialized(case, backend, order):
    for trial in case.trials[case.seed % 2 :: 2]:
        function = specialize_function(case.get_derivative(order), trial.sizes)
        case.compare_order(
            trial, order, partial(call_method, case, function, backend, "__call__", trial)
        )


def check_closed_form(case, order, specialize=False):
    function = case.get_derivative(order)

    def evaluate_form(trial):
        expr = (specialize_function(function, trial.sizes) if specialize else function).expr
        return evaluate_entries(expr, get_bindings(trial.values, trial.sizes))

    for trial in case.trials[:2] if specialize else case.trials:
        case.compare_order(trial, order, partial(evaluate_form, trial), is_closed_form=True)


def check_sympy_evaluation(case, order):
    """SymPy's own `subs` and `doit` give a closed form the same value.

    This is not one of `ROUTES`, since `doit` may search for a symbolic sum without end.
    """

    def evaluate_form(trial):
        expr = case.get_derivative(order).expr.subs(trial.sizes).doit()
        values = {symbol.subs(trial.sizes): array for symbol, array in trial.values.items()}
        return evaluate_entries(expr, get_bindings(values, {}))

    for trial in case.trials:
        case.compare_order(trial, order, partial(evaluate_form, trial), is_closed_form=True)


def check_shared_form(case, order):
    function, forms = case.get_derivative(order), []

    def evaluate_form(trial):
        forms[:] = forms or function.shared_form()
        definitions, reduced = forms
        bindings = get_bindings(trial.values, trial.sizes)
        for symbol, definition in definitions:
            bindings[symbol] = Scope(bindings, False).evaluate_entry(definition)
        return evaluate_entries(reduced, bindings)

    for trial in case.trials:
        case.compare_order(trial, order, partial(evaluate_form, trial), is_closed_form=True)


def check_round_trip(case, order):
    """A closed form is valid input, and has the same values."""
    functions = []

    def call_closed_form(trial):
        functions[:] = functions or [sj.Function(case.get_derivative(order).expr, case.variables)]
        return call_method(case, functions[0], "numpy", "__call__", trial)

    for trial in case.trials:
        case.compare_order(trial, order, partial(call_closed_form, trial), is_closed_form=True)


def check_derivative_method(case, backend):
    """The methods of a derivative give the next derivative."""
    method = ["jacobian", "sparse_jacobian", "jvp"][case.seed % 3]
    for trial in case.trials:
        compute = partial(call_method, case, case.get_derivative(1), backend, method, trial)
        case.compare(trial, compute, SCALAR_METHODS["hvp" if method == "jvp" else "hessian"])


def check_composition(case, backend):
    """The sum of squares of a vector, which is the value or else the gradient."""
    order = 0 if case.function.shape else 1
    inner = case.get_derivative(order)
    if len(inner.shape) != 1 or inner.shape == (1,):
        return
    index, length = sp.symbols("index length", integer=True)
    entries = sp.IndexedBase("entries", shape=(length,))
    outer = sj.Function(sp.Sum(entries[index] ** 2, (index, 0, length - 1)), entries)
    function = outer.compose(inner)

    def get_expected(*derivatives):
        vector = derivatives[order].ravel()
        jacobian = derivatives[order + 1].reshape(len(vector), derivatives[1].shape[1])
        return join_arrays([vector @ vector, 2 * vector @ jacobian])

    for trial in case.trials:
        if not case.has_negative_length(trial):
            compute = partial(call_method, case, function, backend, "value_and_gradient", trial)
            case.compare(trial, compute, get_expected)


def check_taylor(case, backend):
    """The quadratic about a symbolic point, at an offset of 0.25 in every entry."""
    centers = {x: x.subs(sp.Symbol(x.name), sp.Symbol(f"{x.name}0")) for x in case.variables}
    centers |= {x: sp.MatrixSymbol(f"{x.name}0", *x.shape) for x in centers if x.is_Matrix}

    def call_polynomial(trial):
        values = trial.values | {centers[x]: trial.values[x] for x in centers}
        values |= {x: trial.values[x] + 0.25 for x in centers}
        function = case.function.taylor(centers, 2)
        return call_method(case, function, backend, "__call__", trial._replace(values=values))

    for trial in case.trials[-1:]:
        case.compare(
            trial,
            partial(call_polynomial, trial),
            lambda v, J, H: v + J.sum(1) / 4 + H.sum((1, 2)) / 32,
        )


def create_routes():
    routes = {}
    for backend in ("numpy", "native"):
        for method in EXPECTED_RESULTS:
            routes[f"{backend} {method}"] = partial(check_method, backend=backend, method=method)
        routes[f"{backend} derivative method"] = partial(check_derivative_method, backend=backend)
        routes[f"{backend} compose"] = partial(check_composition, backend=backend)
        routes[f"{backend} taylor"] = partial(check_taylor, backend=backend)
        for order in range(3):
            options = {"backend": backend, "order": order}
            if order:
                routes[f"{backend} derivative {order}"] = partial(
                    check_derivative_function, **options
                )
            routes[f"{backend} batch {order}"] = partial(check_batch, **options)
            routes[f"{backend} specialize {order}"] = partial(check_specialized, **options)
    for order in range(3):
        routes[f"expr {order}"] = partial(check_closed_form, order=order)
        routes[f"specialize expr {order}"] = partial(
            check_closed_form, order=order, specialize=True
        )
        routes[f"shared_form {order}"] = partial(check_shared_form, order=order)
        routes[f"round trip {order}"] = partial(check_round_trip, order=order)
    return routes


ROUTES = create_routes()


def sample_routes(seed, count):
    """Return the names of `count` routes, which vary with `seed`."""
    return random.Random(f"routes {seed}").sample(list(ROUTES), count)


def check_routes(case, names):
    """Return {route name: exception} for each of the routes `names` that disagrees."""
    failures = {}
    # Odd seeds run the code for long arrays, in blocks of two rows.
    uses_blocks = case.seed % 2
    with (
        mock.patch.object(dispatch, "MAX_UNBLOCKED_LENGTH", 0) if uses_blocks else nullcontext(),
        mock.patch.dict(support.NAMESPACE, {"block_length": lambda *costs: 2}),
    ):
        for name in names:
            try:
                ROUTES[name](case)
            except Exception as error:
                if isinstance(error, OutOfRangeError) and case.program.has_shifted_read:
                    continue  # A read at a constant index is refused by the constructor.
                error.add_note(f"seed {case.seed}, route {name!r}: {case.program.expr}")
                failures[name] = error
    return failures
