"""JIT-compiles IR for this process, and resolves the C functions that it calls."""

import ctypes
import os
import platform
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from symjac.codegen.llvm.settings import configure_native
from symjac.errors import import_extra

llvm = import_extra("llvmlite.binding", "native", 'compile("native")')
llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

IS_POSIX = os.name == "posix"
C_LIBRARY = ctypes.CDLL(None if IS_POSIX else "ucrtbase")
# The ISA letter in the mangled names of glibc's vector functions, by vector width.
_VECTOR_ISA = {8: "e", 4: "d", 2: "b"}
_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
_PERMANENT_ENGINES: list[Any] = []


def export_symbol(name: str, target: Any) -> str:
    """Register `target`, an address or a ctypes function or pointer. Return its IR name."""
    llvm.add_symbol(f"symjac.{name}", ctypes.cast(target, ctypes.c_void_p).value)
    return f"@symjac.{name}"


@cache
def export_libm_function(name: str) -> str:
    return export_symbol(name, getattr(C_LIBRARY, name))


@cache
def _load_libmvec() -> Any:
    try:
        return ctypes.CDLL("libmvec.so.1") if _IS_X86 else None
    except OSError:
        return None


class Target:
    """A processor, and the number of doubles in its vectors."""

    def __init__(self, generic_cpu: bool, vector_math: bool) -> None:
        self.vector_math, self.width = vector_math, 2
        cpu, features = "generic", ""
        if not generic_cpu:
            host_features = llvm.get_host_cpu_features()
            cpu, features = llvm.get_host_cpu_name(), host_features.flatten()
            if host_features.get("avx512dq"):
                self.width = 8
            elif host_features.get("avx2"):
                self.width = 4
        self.has_masks = self.width == 8
        self._machine = self._create_target_machine(cpu, features)

    @staticmethod
    def _create_target_machine(cpu: str = "", features: str = "") -> Any:
        target = llvm.Target.from_triple(llvm.get_process_triple())
        return target.create_target_machine(cpu, features, opt=1, jit=True)

    def find_vector_function(self, name: str, arity: int) -> str | None:
        """Return the IR name of glibc's vector variant of the libm function `name`, or None."""
        symbol = f"_ZGV{_VECTOR_ISA[self.width]}N{self.width}{'v' * arity}_{name}"
        function = getattr(_load_libmvec(), symbol, None) if self.vector_math else None
        return export_symbol(symbol, function) if function else None

    def load_module(self, source: str, names: Sequence[str]) -> tuple[Any, list[int]]:
        """Compile `source`. Return the engine that owns the code, and the addresses of `names`."""
        # A context never frees a constant, so each module has its own.
        with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
            module.triple = self._machine.triple
            module.data_layout = str(self._machine.target_data)
            module.verify()
            self._run_passes(module)
            object_code = self._machine.emit_object(module)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._create_target_machine())
        engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
        engine.finalize_object()
        return engine, [engine.get_function_address(name) for name in names]

    def publish_module(self, source: str, names: Sequence[str], suffix: str = "") -> list[str]:
        """Load `source` permanently, and return the IR names by which modules call `names`.

        A declared `@symjac.` function that is not yet exported is resolved in CPython or the C
        library.
        """
        for name in re.findall(r"declare \w+ @symjac\.(\w+)", source):
            if not llvm.address_of_symbol(f"symjac.{name}"):
                export_symbol(
                    name, getattr(ctypes.pythonapi if name[:2] == "Py" else C_LIBRARY, name)
                )
        owner, addresses = self.load_module(source, names)
        _PERMANENT_ENGINES.append(owner)
        return [
            export_symbol(name + suffix, address)
            for name, address in zip(names, addresses, strict=True)
        ]

    def _run_passes(self, module: Any) -> None:
        """Run inlining and SROA only: the builder has done CSE, hoisting and vectorisation."""
        options = llvm.create_pipeline_tuning_options(speed_level=0)
        passes = llvm.create_new_module_pass_manager()
        passes.add_always_inliner_pass()
        passes.add_sroa_pass()
        passes.run(module, llvm.create_pass_builder(self._machine, options))


_get_target = cache(Target)


def get_current_target() -> Target:
    settings = configure_native()
    return _get_target(settings.generic_cpu, settings.vector_math)
