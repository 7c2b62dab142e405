"""Emits an unrolled function at one point as code on Python floats, the fastest scalar type."""

import math
import struct
from collections.abc import Callable
from functools import cache, partial
from types import FunctionType
from typing import Any

import numpy as np

from symjac.codegen.numpy.source import (
    COMPARISONS,
    FunctionNames,
    Statement,
    compile_statements,
    emit_literal,
    get_source,
)
from symjac.ir.affine import get_integer_value
from symjac.ir.block_tensor import BlockKey, Tensor
from symjac.ir.node import Node, toposort_nodes
from symjac.ir.op import Kind
from symjac.ir.ops import (
    ADD,
    AND,
    DIV,
    INPUT,
    MUL,
    NEG,
    NOT,
    OR,
    POW,
    TAKE,
    TRUTH,
    WHERE,
)
from symjac.lowering.lower import lower_scalar_nodes
from symjac.lowering.program import Kernel, Program

# Python's compiler recurses over an expression, so one holds at most about this many characters.
MAX_EXPRESSION_LENGTH = 160
TERMS_PER_STATEMENT = 32


def is_scalar_program(program: Program) -> bool:
    """Return True if `program` has no indices, except constant ones into array arguments."""
    if not program.graph.slot_count:
        return True
    if program.clamps_indices or not all(output.is_scalarized for output in program.outputs):
        return False
    indexed = [x for x in program.arguments if not x.is_scalarized]
    if any(len(dim) != 1 or len(dim[0]) != 1 for x in indexed for dim in x.dims):
        return False
    array_inputs = {leaf for x in indexed for leaf in x.blocks.values()}
    return all(
        node.op is TAKE
        and node.args[0] in array_inputs
        and not node.free
        and all(get_integer_value(index) is not None for index in node.args[1:])
        for node in toposort_nodes(program.get_roots())
        if node.args and (node.op.kind is not Kind.ELEMENTWISE or node.free)
    )


class _ScalarEmitter:
    """Emits each node once, inlined into its user if it has only one."""

    def __init__(self, program: Program) -> None:
        self.graph = program.graph
        self.functions = FunctionNames(list(self.graph.custom_ops.values()))
        self.statements: list[Statement] = []
        # Each node as an atom, and, for a product or a sum, also without its parentheses.
        self.atoms: dict[Node, str] = {}
        self.products: dict[Node, str] = {}
        self.sums: dict[Node, str] = {}
        for k, argument in enumerate(program.arguments):
            self._unpack_argument(f"a{k}", argument)
        roots = program.get_roots()
        steps, self.replacements = lower_scalar_nodes(self.graph, roots)
        self._emit_steps(steps, roots)

    def _unpack_argument(self, name: str, argument: Tensor) -> None:
        if not argument.dims or not argument.is_scalarized:
            self.atoms.update(dict.fromkeys(argument.blocks.values(), name))
            return
        names = ["_"] * math.prod(map(len, argument.dims))
        for key, leaf in argument.blocks.items():
            names[_get_flat_index(argument, key)] = self.atoms[leaf] = f"x{leaf.id}"
        flat = name if len(argument.dims) == 1 else f"{name}.ravel()"
        self.statements.append((f"[{', '.join(names)}]", f"floats({flat})"))

    def _emit_steps(self, steps: list[Node], roots: list[Node]) -> None:
        """Emit `steps`. The loops run once per node, so the common cases are inlined."""
        atoms, products, sums, replacements = (
            self.atoms,
            self.products,
            self.sums,
            self.replacements,
        )
        operands = {}
        seen: set[Node] = set()
        shared: set[Node] = set()
        for root in roots:
            root = replacements.get(root, root)
            (shared if root in seen else seen).add(root)
        for node in reversed(steps):
            args = node.args
            if not replacements.keys().isdisjoint(args):
                args = tuple([replacements.get(arg, arg) for arg in args])
            operands[node] = args
            if node.op is NEG and node in shared:  # a negation is emitted again at each use
                shared.add(args[0])
            for arg in args:
                (shared if arg in seen else seen).add(arg)
        self.operands = operands

        for node in steps:
            op, args = node.op, operands[node]
            # The table for code of this precedence, or None if the code is an atom.
            precedence_table = None
            if op is MUL and len(args) == 2:
                x, y = args
                if y in products:
                    x, y = y, x
                code, precedence_table = f"{products.get(x) or atoms[x]}*{atoms[y]}", products
            elif op is ADD:
                code, precedence_table = (
                    self._join_operands(node, [self._emit_term(arg) for arg in args]),
                    sums,
                )
            elif op is NEG:
                products[node] = code = f"-{products.get(args[0]) or atoms[args[0]]}"
                atoms[node] = f"({code})"
                continue
            elif not args:
                if op is not INPUT:
                    atoms[node] = str(node.value) if op is TRUTH else emit_literal(node)
                continue
            elif op is MUL:
                code, precedence_table = (
                    self._join_operands(node, [f"*{atoms[arg]}" for arg in args]),
                    products,
                )
            elif op is DIV:
                numerator = products.get(args[0]) or atoms[args[0]]
                code, precedence_table = f"{numerator}/{atoms[args[1]]}", products
            elif op is POW and args[1] is self.graph.minus_one:
                code, precedence_table = f"1.0/{atoms[args[0]]}", products
            else:
                code = self._emit_other_op(node, args)
            if node in shared or len(code) > MAX_EXPRESSION_LENGTH:
                atoms[node] = name = f"t{node.id}"
                self.statements.append((name, code))
            elif precedence_table is None:
                atoms[node] = code
            else:
                precedence_table[node] = code
                atoms[node] = f"({code})"

    def _emit_term(self, node: Node) -> str:
        """Return `node` as a term of a sum, with its leading operator."""
        sign = "+"
        if node.op is NEG:
            sign, node = "-", self.operands[node][0]
        return f" {sign} {self.products.get(node) or self.atoms[node]}"

    def _join_operands(self, node: Node, parts: list[str]) -> str:
        """Join `parts`, which each start with an operator, over several statements if many."""
        parts[0] = parts[0].lstrip(" +*")
        if len(parts) <= TERMS_PER_STATEMENT:
            return "".join(parts)
        accumulator = ""
        for start in range(0, len(parts), TERMS_PER_STATEMENT):
            code = accumulator + "".join(parts[start : start + TERMS_PER_STATEMENT])
            accumulator = f"t{node.id}"
            self.statements.append((accumulator, code))
        return accumulator

    def get_unparenthesized_code(self, node: Node) -> str:
        node = self.replacements.get(node, node)
        return self.sums.get(node) or self.products.get(node) or self.atoms[node]

    def _emit_other_op(self, node: Node, args: tuple[Node, ...]) -> str:
        op, codes = node.op, list(map(self.get_unparenthesized_code, args))
        if op is WHERE:
            return f"({codes[1]} if {codes[0]} else {codes[2]})"
        if op in COMPARISONS:
            return f"({codes[0]} {COMPARISONS[op]} {codes[1]})"
        if op is AND or op is OR:
            return f"({f' {op.name} '.join(codes)})"
        if op is NOT:
            return f"(not {codes[0]})"
        if op is TAKE:
            index_map = dict(zip(node.axes, args[1:], strict=True))
            subscripts = "".join(f"{int(index_map[axis].value)}," for axis in args[0].axes)
            return f"entry({codes[0]}, ({subscripts}))"
        return f"{self.functions.get_name(op)}({', '.join(codes)})"


def _get_flat_index(tensor: Tensor, key: BlockKey) -> int:
    flat_index = 0
    for dim, k in zip(tensor.dims, key, strict=True):
        flat_index = flat_index * len(dim) + k
    return flat_index


def _make_packer(output: Tensor, flat_indices: list[int]) -> Callable[..., Any]:
    """Return a function that builds `output` from its nonzero entries, at `flat_indices`.

    One `struct` call is the fastest way to fill the array.
    """
    shape = tuple(map(len, output.dims))
    gaps = (
        index - previous - 1
        for previous, index in zip([-1, *flat_indices], flat_indices, strict=False)
    )
    pack_into = struct.Struct(
        "=" + "".join(f"{8 * gap}xd" if gap else "d" for gap in gaps)
    ).pack_into
    allocate = np.empty if len(flat_indices) == math.prod(shape) else np.zeros

    def pack_entries(*entries: float) -> Any:
        array: Any = allocate(shape)
        pack_into(array, 0, *entries)
        return array

    return pack_entries


def compile_scalar_kernel(program: Program) -> Kernel:
    """Compile `program`, for which `is_scalar_program` is True, to a kernel on floats."""
    emitter = _ScalarEmitter(program)
    names = emitter.functions.names
    namespace = {name: op.scalar_impl or op.array_impl for op, name in names.items()}
    namespace |= {"floats": np.ndarray.tolist, "entry": np.ndarray.item, "float64": np.float64}
    results = []
    for k, output in enumerate(program.outputs):
        entries = {
            _get_flat_index(output, key): emitter.get_unparenthesized_code(node)
            for key, node in output.blocks.items()
        }
        if output.dims:
            flat_indices = sorted(entries)
            namespace[f"array{k}"] = _make_packer(output, flat_indices)
            results.append(f"array{k}({', '.join([entries[index] for index in flat_indices])})")
        else:
            results.append(f"float64({entries.get(0, '0.0')})")
    float_function = compile_statements(
        len(program.arguments), emitter.statements, ", ".join(results), namespace
    )

    @cache
    def get_ieee_fallback() -> Callable[..., Any]:
        """Return the same code on NumPy scalars, which give infinity or NaN where Python raises."""
        code = float_function.__code__
        on_arrays = {name: op.array_impl for op, name in names.items()}
        fallback_globals = {
            **float_function.__globals__,
            **on_arrays,
            "floats": list,
            "entry": np.ndarray.__getitem__,
        }
        fallback_globals |= {"inf": np.float64("inf"), "nan": np.float64("nan")}
        return FunctionType(
            code.replace(co_consts=tuple(map(_to_numpy_scalar, code.co_consts))), fallback_globals
        )

    def call_kernel(*arguments: Any) -> Any:
        try:
            return float_function(*arguments)
        except ArithmeticError, ValueError:
            with np.errstate(all="ignore"):
                return get_ieee_fallback()(*map(_to_numpy_scalar, arguments))

    warns = any(op.scalar_impl is None or op in program.graph.custom_ops.values() for op in names)
    return Kernel(call_kernel, partial(get_source, float_function), warns)


def _to_numpy_scalar(value: Any) -> Any:
    return np.float64(value) if type(value) is float else value
