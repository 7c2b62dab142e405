"""Caches the programs and kernels of a formula on one backend."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from threading import RLock
from typing import Any

from symjac.autodiff.jacobian import Mode
from symjac.errors import InputError, InputTypeError
from symjac.frontend.signature import format_names, get_input_name
from symjac.gc_pause import pause_gc
from symjac.ir import ops
from symjac.ir.linearity import find_linear_inputs
from symjac.ir.node import Index, Node, find_dependents, toposort_nodes
from symjac.ir.op import Trait
from symjac.lowering.batching import DEFAULT_LAYOUT, CallLayout, apply_layout
from symjac.lowering.bounds_check import BoundsCheck
from symjac.lowering.method import Method
from symjac.lowering.program import Kernel, Program, build_method_program, build_program
from symjac.runtime.shape_inference import SizeEnvironment
from symjac.transforms.definition import FunctionDefinition
lazy from symjac.codegen.llvm.backend import compile_native_kernel
lazy from symjac.codegen.numpy.backend import compile_numpy_kernel


def _get_emitter(backend: str) -> Callable[[Program], Kernel]:
    if backend == "numpy":
        return compile_numpy_kernel
    if backend == "native":
        compile_native = (
            compile_native_kernel  # resolves the lazy import, so a missing extra raises now
        )
        return lambda program: compile_native(program) or compile_numpy_kernel(program)
    raise InputError(f"unknown backend {backend!r}; choose 'numpy' or 'native'")


class KernelCache:
    """The kernels of `formula`, each compiled on first use and shared by every binding."""

    def __init__(self, formula: FunctionDefinition, name: str, backend: str) -> None:
        self.formula, self.signature, self.name = formula, formula.signature, name
        self.backend, self.emit_kernel = backend, _get_emitter(backend)
        self.kernels: dict[tuple[Method, CallLayout], Kernel] = {}
        # The caches of formulas derived from this one, such as its sum over data.
        self.derived_caches: dict[Any, KernelCache] = {}
        # Sparse assemblers for the latest sizes, where the pattern depends on nothing else.
        self.assemblers: dict[Method, tuple[Any, Any]] = {}
        self.validated_sizes: Any = None
        self._programs: dict[Method, Program] = {}
        self._lock = RLock()

    def get_program(self, method: Method) -> Program:
        """Return the program of `method`, lowering it on first use.

        A sparse method also caches the program of its `pattern_method`, so request it first.
        """
        if program := self._programs.get(method):
            return program
        with self._lock, pause_gc():
            if method not in self._programs:
                if method is Method.BOUNDS_CHECK:
                    check, signature = self.bounds_check, self.signature
                    program = build_program(
                        check.graph, signature, [signature.point], [check.invalid_indices]
                    )
                    program = replace(program, clamps_indices=True)
                else:
                    program = replace(
                        build_method_program(self.formula, method),
                        clamps_indices=self.bounds_check.clamps_indices,
                    )
                program = self.transform_program(program)
                if method.spec.is_sparse:
                    pattern = replace(program, outputs=program.outputs[1:])
                    if method.spec.is_weighted:
                        point, _weights, *inputs = program.arguments
                        pattern = replace(pattern, arguments=(point, *inputs))
                    self._programs[method.pattern_method] = pattern
                    program = replace(program, outputs=program.outputs[:1])
                self._programs[method] = program
            return self._programs[method]

    def transform_program(self, program: Program) -> Program:
        """Return the program to cache. Subclasses override this to rewrite each program."""
        return program

    def get_kernel(self, method: Method, layout: CallLayout = DEFAULT_LAYOUT) -> Kernel:
        if kernel := self.kernels.get(key := (method, layout)):
            return kernel
        # Auxiliary kernels run once for each size, so native compilation would not pay off.
        emit = compile_numpy_kernel if method.spec.is_auxiliary else self.emit_kernel
        if layout.is_unblocked and emit is not compile_numpy_kernel:
            kernel = self.get_kernel(method, layout._replace(is_unblocked=False))
            if kernel.entry:  # native kernels have no unblocked variant
                return kernel
        with self._lock, pause_gc():
            if key not in self.kernels:
                self.kernels[key] = emit(
                    apply_layout(self.get_program(method), self.signature, layout)
                )
            return self.kernels[key]

    def run_bounds_check(
        self, arguments: Sequence[Any], sizes: SizeEnvironment, kernel: Kernel | None = None
    ) -> None:
        """Raise `OutOfRangeError` if the formula reads an array out of bounds at `arguments`.

        `kernel` is the `BOUNDS_CHECK` kernel for their layout, if that is not the plain one. The
        caller sets `np.errstate`.
        """
        invalid_indices = (kernel or self.get_kernel(Method.BOUNDS_CHECK)).call(*arguments)
        if invalid_indices.ndim > 1:
            batch_axes = tuple(range(invalid_indices.ndim - 1))
            invalid_indices = invalid_indices.max(batch_axes, initial=-math.inf)
        self.bounds_check.validate_indices(invalid_indices, sizes)

    @cached_property
    def bounds_check(self) -> BoundsCheck:
        variables = list(self.signature.point.blocks.values())
        return BoundsCheck(self.formula.collect_reads(Mode.NUMERIC), variables)

    @cached_property
    def range_sizes(self) -> list[Node]:
        """The length of every range in the formula."""
        graph = self.formula.get_tensor(Mode.NUMERIC).graph
        nodes = graph.node_table.values() if graph.slot_count else ()
        return list(dict.fromkeys(node.size for node in nodes if isinstance(node, Index)))

    @cached_property
    def finite_gradient_implies_finite_value(self) -> bool:
        """Whether the value is finite wherever the gradient is, barring overflow."""
        nodes = toposort_nodes(self.formula.get_tensor(Mode.NUMERIC).blocks.values())
        active_nodes = find_dependents(nodes, self.signature.point.blocks.values())
        return all(Trait.DERIVATIVE_SHARES_DOMAIN in x.op.traits for x in active_nodes if x.args)

    @cached_property
    def linear_point_blocks(self) -> list[bool]:
        """A flag for each block of the point. The outputs are jointly affine in those flagged."""
        outputs = self.formula.get_tensor(Mode.NUMERIC).blocks.values()
        return find_linear_inputs(outputs, list(self.signature.point.blocks.values()))

    @cached_property
    def size_inputs(self) -> frozenset[Node]:
        return frozenset(node for node in toposort_nodes(self.range_sizes) if node.op is ops.INPUT)

    @cached_property
    def validated_inputs(self) -> frozenset[Node]:
        """The inputs whose values, not only their shapes, a call must validate."""
        return self.size_inputs | self.bounds_check.inputs

    @cached_property
    def _symbols_by_name(self) -> dict[str, list[Any]]:
        names: dict[str, list[Any]] = {}
        for symbol in self.signature.inputs:
            names.setdefault(get_input_name(symbol), []).append(symbol)
        return names

    def find_symbol(self, key: Any) -> Any:
        """Return the parameter or size for `key`, a symbol or a name, or None if there is none."""
        if not isinstance(key, str):
            return key if key in self.signature.inputs else None
        first, *others = self._symbols_by_name.get(key) or [self._find_time_function(key)]
        if others:
            raise InputError(f"several parameters are named {key}; give them by symbol")
        return first

    def _find_time_function(self, name: str) -> Any:
        """Return the only input of the form u(t) if `name` is "u", else None."""
        matches = [s for s in self.signature.inputs if get_input_name(s).startswith(f"{name}(")]
        return matches[0] if len(matches) == 1 and name != "Derivative" else None

    def resolve_parameter(self, key: Any) -> Any:
        """Return the parameter or size for `key`, or raise an error that says why it is none."""
        symbol = self.find_symbol(key)
        if symbol is not None:
            return symbol
        if not isinstance(key, str) and not hasattr(key, "free_symbols"):
            raise InputTypeError(f"a parameter is a symbol or a name, not a {type(key).__name__}")
        name = get_input_name(key)
        if name in self._symbols_by_name:
            raise InputError(
                f"the symbol {name} is not the parameter of that name: they differ in their "
                "assumptions, type or shape; use the same symbol, or the name as a string"
            )
        if name in map(get_input_name, self.signature.variables):
            raise InputError(f"{name} is a variable of {self.name}, so it belongs in the point")
        if name.partition("[")[0] in self._symbols_by_name:
            raise InputError(
                f"{name} is an entry; give all of {name.partition('[')[0]} as one array"
            )
        parameter_names = format_names(self.signature.parameters) or "it has none"
        raise InputError(f"{name} is not a parameter of {self.name} ({parameter_names})")
