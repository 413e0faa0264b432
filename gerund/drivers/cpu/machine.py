"""The processor that kernels are generated for."""

from __future__ import annotations

import ctypes
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import llvmlite.binding as llvm

_X86_FLOAT_LANES = (("avx512f", 16), ("avx", 8))
_AT_HWCAP = 16
_AT_HWCAP2 = 26
# Features of arm64 that LLVM does not report, with their word and bit in the auxiliary vector.
_ARM_FEATURES = (("dotprod", _AT_HWCAP, 1 << 20), ("bf16", _AT_HWCAP2, 1 << 14))
_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
# Taken where the system does not tell the sizes.
_USUAL_L1, _USUAL_L2 = 32 << 10, 512 << 10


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
    # A core's data caches. They size blocks, which are arguments, so they do not key the code.
    l1_bytes: int = field(default=_USUAL_L1, repr=False)
    l2_bytes: int = field(default=_USUAL_L2, repr=False)

    @staticmethod
    def host() -> Machine:
        triple = llvm.get_process_triple()
        found = {name for name, on in llvm.get_host_cpu_features().items() if on}
        if triple.startswith("aarch64"):
            getauxval = ctypes.CDLL(None).getauxval
            found.update(name for name, word, bit in _ARM_FEATURES if getauxval(word) & bit)
        features = tuple(sorted(found))
        lanes = next((count for name, count in _X86_FLOAT_LANES if name in features), 4)
        registers = 16 if triple.startswith("x86_64") and lanes < 16 else 32
        l1, l2 = cache_sizes(_CACHES)
        cpu = llvm.get_host_cpu_name()
        return Machine(triple, cpu, features, lanes, registers, l1_bytes=l1, l2_bytes=l2)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def halves_vectors(self) -> bool:
        """Whether it takes a 512-bit vector in two halves, and so multiplies as fast as AVX2."""
        return self.cpu == "znver4"

    @property
    def multiplies_bfloat16(self) -> bool:
        return self.has("avx512bf16" if self.is_x86 else "bf16")

    def has(self, feature: str) -> bool:
        """By LLVM's name, such as "avx2", "avx512vnni", "neon" or "dotprod"."""
        return feature in self.features


def cache_sizes(folder: Path) -> tuple[int, int]:
    """The bytes of L1 and L2 for data, from a CPU's `cache` folder in sysfs."""
    sizes = {}
    for cache in folder.glob("index*"):
        with suppress(OSError, ValueError):
            if (cache / "type").read_text().strip() != "Instruction":
                kibibytes = int((cache / "size").read_text().strip().removesuffix("K"))
                sizes[int((cache / "level").read_text())] = kibibytes << 10
    # A hypervisor may make sizes up, and a very large L2 is shared by several cores.
    l1, l2 = sizes.get(1) or _USUAL_L1, sizes.get(2) or _USUAL_L2
    return min(max(l1, 16 << 10), 128 << 10), min(max(l2, 256 << 10), 2 << 20)
