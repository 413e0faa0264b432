"""The `cpu` driver."""

import weakref
from collections.abc import Mapping, Sequence

from gerund.drivers.contract import DriverOptions
from gerund.drivers.cpu.cpus import usable_cpus
from gerund.drivers.cpu.families import FAMILIES
from gerund.drivers.cpu.kernels import statistics
from gerund.drivers.cpu.kernels.movement import strided
from gerund.drivers.cpu.machine import Machine
from gerund.drivers.cpu.program import CpuProgram
from gerund.drivers.cpu.resources import CpuResources
from gerund.errors import Code, GerundError
from gerund.graph import Node
from gerund.graph.dtypes import FLOAT32
from gerund.plan.tasks import Kernel, Task

_MOST_THREADS = 1024


class CpuDriver:
    streams = 1
    channels_last = True

    def __init__(self, options: DriverOptions, machine: Machine | None = None) -> None:
        self.threads = usable_cpus() if options.threads is None else options.threads
        if not 1 <= self.threads <= _MOST_THREADS:
            raise GerundError(
                Code.INVALID_ARGUMENT,
                f"threads must be between 1 and {_MOST_THREADS}, not {self.threads}",
            )
        self._resources = CpuResources(machine or Machine.host(), self.threads, options)
        self._group = options.group
        self.run_sizes = self._resources.sizes.run
        # Workers must end before their code is freed, also if nobody closes the driver.
        self._close = weakref.finalize(self, self._resources.close)

    def supports(self, node: Node) -> bool:
        return any(family.supports(node) for family in FAMILIES)

    def prepare(self, nodes: Sequence[Node]) -> Mapping[Node, Kernel]:
        kernels = self._resources.jit.together(lambda: self._prepare(nodes), self.threads)
        self._resources.constants.drop_sources()
        return kernels

    def _prepare(self, nodes: Sequence[Node]) -> Mapping[Node, Kernel]:
        kernels = {}
        for node in nodes:
            families = (family for family in FAMILIES if family.supports(node))
            prepared = (family.prepare(node, self._resources.context) for family in families)
            if kernel := next(filter(None, prepared), None):
                kernels[node] = kernel
        # So that neither a plan nor a first subscriber waits for the compiler.
        self._resources.context.compile(strided.CopyBytes())
        dtypes = {FLOAT32, *(value.dtype for node in nodes for value in node.outputs if value)}
        for dtype in statistics.TYPES & dtypes:
            statistics.compile_for(self._resources.context, dtype)
        return kernels

    def reserve(self, arena_bytes: int) -> None:
        self._resources.reserve(arena_bytes)

    def trim(self) -> None:
        self._resources.trim()

    def distribute(self, tasks: Sequence[Task]) -> CpuProgram:
        return CpuProgram(self._resources, tasks, self._group)

    def close(self) -> None:
        self._close()
