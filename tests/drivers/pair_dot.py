"""Lets any CPU run the bfloat16 kernels, by writing out the one instruction that it lacks."""

from dataclasses import dataclass

import numpy as np

from gerund.drivers.cpu.dsl import fma
from gerund.drivers.cpu.kernels.matmul import bfloat16
from gerund.drivers.cpu.machine import Machine


@dataclass(frozen=True)
class WrittenOutDot:
    """As vdpbf16ps, which adds the odd elements' product first, but it keeps subnormals."""

    def __call__(self, left, right, total):
        a, b = left.view(np.uint32), right.view(np.uint32)
        total = fma((a & 0xFFFF0000).view(np.float32), (b & 0xFFFF0000).view(np.float32), total)
        return fma((a << 16).view(np.float32), (b << 16).view(np.float32), total)


def provide_bfloat16(monkeypatch, lanes=None):
    """A CPU that has the instruction runs it, at its own width."""
    host = Machine.host()
    if not host.multiplies_bfloat16 or lanes not in (None, host.lanes):
        monkeypatch.setattr(Machine, "multiplies_bfloat16", True)
        monkeypatch.setattr(bfloat16, "PairDot", WrittenOutDot)
