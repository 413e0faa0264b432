"""Generates kernels for processors that this one need not be, and finds their inner loops."""

import re
from typing import NamedTuple

from gerund.drivers.cpu.backend import Backend
from gerund.drivers.cpu.families import FAMILIES
from gerund.drivers.cpu.jit import write_tile
from gerund.drivers.cpu.kernel import Context
from gerund.drivers.cpu.machine import Machine
from gerund.drivers.cpu.packing import PackedConstants
from tests.lower.lowering import lowered, tasks

_AVX512 = ("avx", "avx2", "avx512bw", "avx512dq", "avx512f", "avx512vl", "f16c", "fma", "sse2")
_MULTIPLY = re.compile(r"\t(vfmadd231ps|vdpbf16ps|fmla|bfdot)\t(.*)")


def _x86(cpu, l1_kib, l2_kib, *more):
    caches = {"l1_bytes": l1_kib << 10, "l2_bytes": l2_kib << 10}
    return Machine("x86_64-unknown-linux-gnu", cpu, (*_AVX512, *more), 16, 32, **caches)


def _arm(cpu, *more):
    caches = {"l1_bytes": 64 << 10, "l2_bytes": 1 << 20}
    return Machine("aarch64-unknown-linux-gnu", cpu, ("dotprod", "neon", *more), 4, 32, **caches)


MACHINES = {
    "zen4": _x86("znver4", 32, 1024, "avx512bf16"),
    "ice-lake": _x86("icelake-server", 48, 1280),
    "sapphire-rapids": _x86("sapphirerapids", 48, 2048, "avx512bf16"),
    "neoverse-n1": _arm("neoverse-n1"),
    "neoverse-v2": _arm("neoverse-v2", "bf16"),
}


class Specs(list):
    """Stands in for the JIT. A function's address is its place in this list."""

    def __init__(self, machine):
        self.machine = machine

    def tile_function(self, spec, guard):
        self.append(spec)
        return len(self) - 1

    def named(self, name):
        return next(spec for spec in self if type(spec).__name__ == name)


def prepare(model, machine, threads=2, **options):
    """The kernel of a model's one fused task, and the specs that it would compile."""
    specs = Specs(machine)
    (node,) = (node for node in tasks(lowered(model, _Native())) if node.form)
    context = Context(specs, PackedConstants(), threads, guard=True, **options)
    return next(f for f in FAMILIES if f.supports(node)).prepare(node, context), specs


class _Native:
    channels_last = True

    def supports(self, node):
        return any(family.supports(node) for family in FAMILIES)


class Loop(NamedTuple):
    text: str
    # The mnemonic and the operands of each multiplication.
    multiplications: list[tuple[str, str]]
    accumulators: set[str]

    @property
    def is_unrolled(self):
        return len(self.multiplications) >= 3 * len(self.accumulators)

    @property
    def is_tile(self):
        """Whether it is a register tile's loop, and not a transform or an epilogue."""
        return self.is_unrolled or len(self.multiplications) == len(self.accumulators) >= 12


def multiplying_loops(spec, machine):
    """The loops of one basic block that multiply and add."""
    assembly = Backend(machine).assembly(write_tile(spec, machine, guard=True))
    assembly = re.sub(r"\t(#|//)(NO_)?APP\n", "", assembly)
    loops = []
    for label, block in re.findall(r"^(\.LBB\w+):.*\n((?:\t.*\n)+)", assembly, re.MULTILINE):
        body, jump, _ = block.partition(f"{label}\n")
        if jump and (found := _MULTIPLY.findall(body)):
            place = -1 if machine.is_x86 else 0
            targets = {operands.split(", ")[place] for _, operands in found}
            loops.append(Loop(body + jump, found, targets))
    return loops
