"""Turns a kernel's spec into callable machine code, through the cache on disk."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import llvmlite.binding as llvm

from gerund.cache import ENGINE_DIGEST, DiskCache, cache_directory, digest, digest_of_sources
from gerund.drivers.cpu.arguments import load
from gerund.drivers.cpu.backend import Backend
from gerund.drivers.cpu.compile_farm import CompileFarm
from gerund.drivers.cpu.machine import Machine
from gerund.drivers.cpu.spec import Spec, record_of
from gerund.drivers.cpu.tile import TileCode

_Prepared = TypeVar("_Prepared")
_BACKEND_DIGEST = digest_of_sources([Path(__file__).with_name("backend.py")])


def write_tile(spec: Spec[Any], machine: Machine, guard: bool) -> str:
    """The LLVM IR of a spec."""
    code = TileCode(machine, guard)
    spec.emit(code, load(code, record_of(type(spec))))
    return code.finish()


class _Batch(NamedTuple):
    """Functions that are compiled together."""

    farm: CompileFarm
    # By description.
    symbols: dict[str, str]
    # By symbol.
    codes: dict[str, bytes]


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
        if cached := self._cached(description):
            return cached
        batch = _Batch(CompileFarm(self.machine, 1), {}, {})
        self._order(batch, description, write())
        return self._collect(batch)[description]

    def _cached(self, description: str) -> tuple[str, bytes] | None:
        entry = self._cache.get(digest(self._toolchain, ENGINE_DIGEST, description))
        if entry is None:
            return None
        symbol, _, code = bytes(entry).partition(b"\0")
        return symbol.decode(), code

    def _order(self, batch: _Batch, description: str, source: str) -> None:
        """Code is kept under its IR as well, so that an upgrade compiles only what it changed."""
        symbol = f"gerund_{digest(self._toolchain, _BACKEND_DIGEST, source)[:32]}"
        batch.symbols[description] = symbol
        if (entry := self._cache.get(symbol)) is None:
            batch.farm.add(symbol, source)
        else:
            batch.codes[symbol] = bytes(entry)

    def _collect(self, batch: _Batch) -> dict[str, tuple[str, bytes]]:
        for symbol, code in batch.farm.finish().items():
            batch.codes[symbol] = code
            self._cache.put(symbol, code)
            self.compiled += 1
        built = {name: (symbol, batch.codes[symbol]) for name, symbol in batch.symbols.items()}
        for description, (symbol, code) in built.items():
            # The engine's digest says nothing about code that another package writes.
            if description.startswith("gerund."):
                key = digest(self._toolchain, ENGINE_DIGEST, description)
                self._cache.put(key, symbol.encode() + b"\0", code)
        return built


class Jit(Compiler):
    """Owns the code that it loads: addresses are good until `close`."""

    def __init__(self, machine: Machine, cache: DiskCache | None = None) -> None:
        super().__init__(machine, cache)
        self._by_description: dict[str, int] = {}
        self._by_symbol: dict[str, int] = {}
        # During `together`, the functions that are yet to be compiled.
        self._deferred: _Batch | None = None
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
        if description in self._by_description:
            return self._by_description[description]
        if self._deferred is None:
            return self._load(description, *self.object_code(description, write))
        if description not in self._deferred.symbols:
            if cached := self._cached(description):
                return self._load(description, *cached)
            self._order(self._deferred, description, write())
        return 0

    def together(self, prepare: Callable[[], _Prepared], processes: int) -> _Prepared:
        """What `prepare` makes, with the functions that it lacks compiled side by side.

        If it lacks any, it runs twice: the first time only to tell which they are.
        """
        self._deferred = batch = _Batch(CompileFarm(self.machine, processes), {}, {})
        try:
            prepared = prepare()
            built = self._collect(batch)
        finally:
            self._deferred = None
            batch.farm.close()
        if not built:
            return prepared
        for description, (symbol, code) in built.items():
            self._load(description, symbol, code)
        return prepare()

    def _load(self, description: str, symbol: str, code: bytes) -> int:
        if symbol not in self._by_symbol:
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
            self._by_symbol[symbol] = self._engine.get_function_address(symbol)
        self._by_description[description] = self._by_symbol[symbol]
        return self._by_symbol[symbol]

    def close(self) -> None:
        self._engine.close()
