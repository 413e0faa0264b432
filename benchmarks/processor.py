"""Names the CPU that a figure was taken on."""

import os

from gerund.drivers.cpu.machine import Machine

_FEATURES = ("avx2", "avx512f", "avxvnni", "avx512vnni", "avx512bf16", "neon", "dotprod", "bf16")


def processor() -> str:
    machine = Machine.host()
    features = ", ".join(filter(machine.has, _FEATURES))
    caches = f"{machine.l1_bytes >> 10} KiB of L1 and {machine.l2_bytes >> 10} KiB of L2"
    return f"CPU: {machine.cpu} ({features}), {len(os.sched_getaffinity(0))} cores with {caches}"
