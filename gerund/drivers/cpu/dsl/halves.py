"""float16 and bfloat16, which exist only as bits in memory and are computed as float32."""

import numpy as np

from gerund.drivers.cpu.dsl.values import Val, select
from gerund.graph import DType
from gerund.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32


def _converts_float16(value: Val) -> bool:
    machine = value.text.machine
    return not machine.is_x86 or machine.has("f16c")


def widen(bits: Val, dtype: DType) -> Val:
    """The float32 that these uint16 stand for."""
    if dtype == BFLOAT16:
        return (bits.to(np.uint32) << 16).view(FLOAT32)
    if _converts_float16(bits):
        return bits.view(FLOAT16).to(FLOAT32)
    wide = bits.to(np.uint32)
    moved = (wide & 0x7FFF) << 13
    scaled = (moved.view(FLOAT32) * 2.0**112).view(np.uint32)
    magnitude = select(moved >= 0x7C00 << 13, moved | 0x7F800000, scaled)
    return (magnitude | ((wide & 0x8000) << 16)).view(FLOAT32)


def narrow(value: Val, dtype: DType) -> Val:
    """The uint16 bits of a float32, rounded to the nearest even."""
    bits = value.view(np.uint32)
    if dtype == BFLOAT16:
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return select(value.is_nan(), 0x7FC0, rounded).to(np.uint16)
    if _converts_float16(value):
        return value.to(FLOAT16).view(np.uint16)
    size = bits & 0x7FFFFFFF
    normal = (size - (112 << 23) + 0xFFF + ((size >> 13) & 1)) >> 13
    # Adding a half leaves a subnormal's bits, correctly rounded, at the end of the mantissa.
    subnormal = (abs(value) + 0.5).view(np.uint32) - (126 << 23)
    magnitude = select(size < 113 << 23, subnormal, normal.at_most(0x7C00))
    return (select(value.is_nan(), 0x7E00, magnitude) | ((bits >> 16) & 0x8000)).to(np.uint16)
