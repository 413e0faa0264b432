"""The processor that kernels are generated for."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass

import llvmlite.binding as llvm

_X86_FLOAT_LANES = (("avx512f", 16), ("avx", 8))
_AT_HWCAP = 16
_HAS_DOTPROD = 1 << 20


@dataclass(frozen=True, slots=True)
class Machine:
    """`lanes` and `registers` only shape tiles, so any values give correct code on any CPU.

    Instructions follow from `features`: ask `has` before using a target's intrinsic.
    """

    triple: str
    cpu: str
    features: tuple[str, ...]
    # float32 elements in a vector register, and the number of such registers.
    lanes: int
    registers: int
    # Without LLVM's optimiser, slow code compiles several times sooner. That suits tests that run
    # hundreds of kernels once each.
    optimised: bool = True

    @staticmethod
    def host() -> Machine:
        triple = llvm.get_process_triple()
        found = {name for name, on in llvm.get_host_cpu_features().items() if on}
        # LLVM does not report this one.
        if triple.startswith("aarch64") and ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HAS_DOTPROD:
            found.add("dotprod")
        features = tuple(sorted(found))
        lanes = next((count for name, count in _X86_FLOAT_LANES if name in features), 4)
        registers = 16 if triple.startswith("x86_64") and lanes < 16 else 32
        return Machine(triple, llvm.get_host_cpu_name(), features, lanes, registers)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    def has(self, feature: str) -> bool:
        """By LLVM's name, such as "avx2", "avx512vnni", "neon" or "dotprod"."""
        return feature in self.features
