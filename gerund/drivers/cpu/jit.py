"""Turns a kernel's spec into callable machine code, through the cache on disk."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from gerund.cache import ENGINE_DIGEST, DiskCache, cache_directory, digest, digest_of_sources
from gerund.drivers.cpu.arguments import load
from gerund.drivers.cpu.machine import Machine
from gerund.drivers.cpu.spec import Spec, record_of
from gerund.drivers.cpu.tile import TileCode

_BACKEND_DIGEST = digest_of_sources([Path(__file__)])


def write_tile(spec: Spec[Any], machine: Machine, guard: bool) -> str:
    """The LLVM IR of a spec."""
    code = TileCode(machine, guard)
    spec.emit(code, load(code, record_of(type(spec))))
    return code.finish()


class Backend:
    """LLVM's optimiser and code generator for one machine, which need not be this one."""

    def __init__(self, machine: Machine) -> None:
        if machine.triple == llvm.get_process_triple():
            # Each further target costs resident memory.
            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
        else:
            llvm.initialize_all_targets()
            llvm.initialize_all_asmprinters()
        self._machine = machine

    def target(self) -> Any:
        machine = self._machine
        features = [f"+{name}" for name in machine.features]
        # A hypervisor may hide features that the CPU's name implies. Each of these also takes
        # along all that build on it.
        optional = ("avx", "avx2", "fma", "f16c", "avx512f") if machine.is_x86 else ("sve",)
        features += [f"-{name}" for name in optional if not machine.has(name)]
        return llvm.Target.from_triple(machine.triple).create_target_machine(
            machine.cpu, ",".join(features), opt=3, reloc="pic", codemodel="small"
        )

    def object_code(self, source: str, symbol: str = "entry") -> bytes:
        return bytes(self._emit(source, symbol, "emit_object"))

    def assembly(self, source: str) -> str:
        return str(self._emit(source, "entry", "emit_assembly"))

    def _emit(self, source: str, symbol: str, method: str) -> Any:
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        # Kernels come vectorised and unrolled; doing it again only costs compile time.
        options.loop_vectorization = options.slp_vectorization = False
        options.loop_unrolling = options.loop_interleaving = False
        # The loader reserves an object's pages up front but overlooks the table through which it
        # calls libraries. One writable byte makes it reserve a page that the table fits into.
        source = source.replace("@entry(", f"@{symbol}(") + f"\n@{symbol}_room = global i8 1"
        with (
            self.target() as target,
            llvm.create_context() as context,
            llvm.parse_assembly(source, context) as module,
            llvm.create_pass_builder(target, options) as builder,
        ):
            module.triple, module.data_layout = self._machine.triple, str(target.target_data)
            module.verify()
            with builder.getModulePassManager() as passes:
                passes.run(module, builder)
            return getattr(target, method)(module)


class Compiler:
    """A `Backend` behind the cache."""

    def __init__(self, machine: Machine, cache: DiskCache | None = None) -> None:
        self.machine = machine
        self.backend = Backend(machine)
        # How many functions were not in the cache.
        self.compiled = 0
        self._cache = cache or DiskCache(cache_directory("kernels"))
        self._toolchain = f"{llvm.llvm_version_info} {machine}"

    def object_code(self, description: str, write: Callable[[], str]) -> tuple[str, bytes]:
        """The symbol and code of the function that `write` gives the IR of, if it must be asked.

        `description` starts with the name of the module that writes it, and tells it from all
        other functions.
        """
        key = digest(self._toolchain, ENGINE_DIGEST, description)
        is_ours = description.startswith("gerund.")
        entry: bytes | memoryview | None = self._cache.get(key) if is_ours else None
        if entry is None:
            entry = self._entry_for(write())
            if is_ours:
                self._cache.put(key, entry)
        symbol, _, code = bytes(entry).partition(b"\0")
        return symbol.decode(), code

    def _entry_for(self, source: str) -> bytes | memoryview:
        """Kept under the IR as well, so that an upgrade compiles only what it changed."""
        key = digest(self._toolchain, _BACKEND_DIGEST, source)
        entry: bytes | memoryview | None = self._cache.get(key)
        if entry is None:
            symbol = f"gerund_{key[:24]}"
            entry = symbol.encode() + b"\0" + self.backend.object_code(source, symbol)
            self.compiled += 1
            self._cache.put(key, entry)
        return entry


class Jit(Compiler):
    """Owns the code that it loads: addresses are good until `close`."""

    def __init__(self, machine: Machine, cache: DiskCache | None = None) -> None:
        super().__init__(machine, cache)
        self._by_description: dict[str, int] = {}
        self._by_symbol: dict[str, int] = {}
        # llvmlite's memory manager keeps an object's code and constants within reach of each other.
        self._engine = llvm.create_mcjit_compiler(
            llvm.parse_assembly(""), self.backend.target(), use_lmm=True
        )

    def tile_function(self, spec: Spec[Any], guard: bool) -> int:
        description = f"{type(spec).__module__} {spec!r} {guard}"
        assert " at 0x" not in description and "..." not in description, "a repr hides something"
        return self.function(description, lambda: write_tile(spec, self.machine, guard))

    def function(self, description: str, write: Callable[[], str]) -> int:
        """The address of what `object_code` gives."""
        if description not in self._by_description:
            symbol, code = self.object_code(description, write)
            if symbol not in self._by_symbol:
                self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
                self._engine.finalize_object()
                self._by_symbol[symbol] = self._engine.get_function_address(symbol)
            self._by_description[description] = self._by_symbol[symbol]
        return self._by_description[description]

    def close(self) -> None:
        self._engine.close()
