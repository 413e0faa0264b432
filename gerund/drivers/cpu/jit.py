"""Turns a kernel's spec into callable machine code, through the cache on disk."""

import hashlib
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from gerund.drivers.cpu.cache import ObjectCache, default_directory
from gerund.drivers.cpu.machine import Machine
from gerund.drivers.cpu.tile import Spec, TileCode

_PACKAGE = Path(__file__).parents[2]
# The folders whose source decides what code a spec stands for.
_KERNEL_SOURCES = ("drivers/cpu", "lower")


def write_tile(spec: Spec, machine: Machine, guard: bool) -> str:
    """The LLVM IR of a spec."""
    code = TileCode(machine, guard)
    spec.emit(code)
    return code.finish()


class Backend:
    """LLVM's optimiser and code generator for one machine, which need not be this one."""

    def __init__(self, machine: Machine) -> None:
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


class Jit:
    """Owns the code that it loads: addresses are good until `close`."""

    def __init__(self, machine: Machine, cache: ObjectCache | None = None) -> None:
        self.machine = machine
        # How many functions LLVM had to compile, as opposed to load.
        self.compiled = 0
        self._cache = cache or ObjectCache(default_directory())
        self._backend = Backend(machine)
        self._toolchain = f"{llvm.llvm_version_info} {machine}"
        self._addresses: dict[str, int] = {}
        # llvmlite's memory manager keeps an object's code and constants within reach of each other.
        self._engine = llvm.create_mcjit_compiler(
            llvm.parse_assembly(""), self._backend.target(), use_lmm=True
        )

    def tile_function(self, spec: Spec, guard: bool) -> int:
        description = f"{type(spec).__module__} {spec!r} {guard}"
        assert " at 0x" not in description and "..." not in description, "a repr hides something"
        return self.function(description, lambda: write_tile(spec, self.machine, guard))

    def function(self, description: str, write: Callable[[], str]) -> int:
        """The address of the function that `write` gives the IR of, if it must be asked.

        `description` starts with the name of the module that writes it, and tells it from all
        other functions.
        """
        if description not in self._addresses:
            symbol, _, code = self._find(description, write).partition(b"\0")
            if symbol.decode() not in self._addresses:
                self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
                self._engine.finalize_object()
                self._addresses[symbol.decode()] = self._engine.get_function_address(
                    symbol.decode()
                )
            self._addresses[description] = self._addresses[symbol.decode()]
        return self._addresses[description]

    def close(self) -> None:
        self._engine.close()

    def _find(self, description: str, write: Callable[[], str]) -> bytes:
        """A symbol and its object code. Stored under the IR too, which outlives an upgrade."""
        is_ours = description.startswith("gerund.")
        by_description = _digest(self._toolchain, self._source_digest, description)
        if is_ours and (entry := self._cache.get(by_description)):
            return entry
        source = write()
        by_source = _digest(self._toolchain, Path(__file__).read_text(), source)
        entry = self._cache.get(by_source)
        if entry is None:
            symbol = f"gerund_{by_source[:24]}"
            entry = symbol.encode() + b"\0" + self._backend.object_code(source, symbol)
            self.compiled += 1
            self._cache.trim()
            self._cache.put(by_source, entry)
        if is_ours:
            self._cache.put(by_description, entry)
        return entry

    @cached_property
    def _source_digest(self) -> str:
        files = (path for folder in _KERNEL_SOURCES for path in (_PACKAGE / folder).rglob("*.py"))
        return _digest(*(path.read_text("utf-8") for path in sorted(files)))


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()
