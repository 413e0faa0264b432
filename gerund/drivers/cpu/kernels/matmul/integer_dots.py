"""The instructions that multiply small integers and add them up in 32-bit lanes."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np

from gerund.drivers.cpu.dsl import Code, Val
from gerund.drivers.cpu.kernels.matmul.microkernel import TILE_ROWS, pinned
from gerund.drivers.cpu.machine import Machine
from gerund.graph import Array, DType
from gerund.graph.dtypes import INT32

_U8, _I8, _I16 = np.dtype(np.uint8), np.dtype(np.int8), np.dtype(np.int16)

# By lanes: the feature that an instruction needs, and LLVM's name for it, given its bits.
_BYTE_DOTS = (
    (16, "avx512vnni", _U8, "llvm.x86.avx512.vpdpbusd.{}"),
    (8, "avxvnni", _U8, "llvm.x86.avx512.vpdpbusd.{}"),
    (4, "dotprod", _I8, "llvm.aarch64.neon.sdot.v4i32.v16i8"),
)
PAIR_SUMS = MappingProxyType(
    {
        16: ("avx512bw", "llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
        8: ("avx2", "llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
        4: ("ssse3", "llvm.x86.ssse3.pmadd.ub.sw.128", "llvm.x86.sse2.pmadd.wd"),
    }
)


@dataclass(frozen=True)
class Dot:
    """Adds to each lane the dot product of the `left` and `right` elements that fill a lane."""

    left: DType
    right: DType
    # The intrinsic that does all of it, if there is one.
    intrinsic: str = ""
    tallest: int = TILE_ROWS

    @property
    def step(self) -> int:
        return 4 // self.left.itemsize

    @property
    def may_saturate(self) -> bool:
        """Whether it adds pairs of products in int16, which not all weights allow."""
        return self.left == _U8 and not self.intrinsic

    def emit(self, k: Code, left: Val, right: Val, total: Val) -> Val:
        a, b, lanes = left.view(self.left), right.view(self.right), total.lanes
        if self.intrinsic:
            return k.call(self.intrinsic.format(32 * lanes), INT32, lanes, total, a, b)
        feature, of_bytes, of_words = PAIR_SUMS[lanes]
        if not k.machine.has(feature):
            low = ((left << 16) >> 16) * ((right << 16) >> 16)
            return total + low + (left >> 16) * (right >> 16)
        if self.left == _U8:
            a = k.call(of_bytes, _I16, 2 * lanes, a, b)
            b = a.like(1)
        return pinned(total + k.call(of_words, INT32, lanes, a, b))


# Without a fused instruction, products need registers of their own.
WORD_DOT = Dot(_I16, _I16, tallest=TILE_ROWS - 1)


def byte_dot(machine: Machine) -> Dot | None:
    """The machine's way to multiply bytes, if it has one."""
    for lanes, feature, left, intrinsic in _BYTE_DOTS:
        if machine.lanes == lanes and machine.has(feature):
            return Dot(left, _I8, intrinsic)
    has_pairs = machine.has(PAIR_SUMS[machine.lanes][0])
    return Dot(_U8, _I8, tallest=WORD_DOT.tallest) if has_pairs else None


def choose_dot(machine: Machine, matrices: Sequence[Array]) -> Dot:
    """The fastest way that is exact for these int16 weights, whatever they are multiplied by."""
    dot = byte_dot(machine)
    if dot is None or any(weights.min() < -128 or weights.max() > 127 for weights in matrices):
        return WORD_DOT
    return dot if not dot.may_saturate or all(map(_pairs_fit_int16, matrices)) else WORD_DOT


def _pairs_fit_int16(weights: Array) -> bool:
    """255 times 128 fits, and two weights of opposite sign only offset each other."""
    even = len(weights) & -2
    return bool((np.abs(weights[:even:2] + weights[1:even:2]) <= 128).all())
