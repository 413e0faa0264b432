"""Turns a kernel's spec into callable machine code, through the cache on disk."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from gerund.cache import ENGINE_DIGEST, DiskCache, cache_directory, digest, digest_of_sources
from gerund.drivers.cpu.arguments import load
from gerund.drivers.cpu.backend import Backend
from gerund.drivers.cpu.machine import Machine
from gerund.drivers.cpu.spec import Spec, record_of
from gerund.drivers.cpu.tile import TileCode

_BACKEND_DIGEST = digest_of_sources([Path(__file__).with_name("backend.py")])


def write_tile(spec: Spec[Any], machine: Machine, guard: bool) -> str:
    """The LLVM IR of a spec."""
    code = TileCode(machine, guard)
    spec.emit(code, load(code, record_of(type(spec))))
    return code.finish()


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
