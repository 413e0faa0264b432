"""The `cuda` driver."""

import weakref
from collections.abc import Mapping, Sequence

from gerund.drivers.contract import DriverOptions
from gerund.drivers.cuda.emitter import C_TYPES
from gerund.drivers.cuda.kernel import CudaKernel
from gerund.drivers.cuda.kernels.attention import Attend
from gerund.drivers.cuda.kernels.convolution import ConvolutionKernel
from gerund.drivers.cuda.kernels.elementwise import ElementwiseKernel
from gerund.drivers.cuda.kernels.gather import Gather
from gerund.drivers.cuda.kernels.group_normalization import GroupNormalization
from gerund.drivers.cuda.kernels.indexing import GatherND, ScatterND
from gerund.drivers.cuda.kernels.matmul import MatMul
from gerund.drivers.cuda.kernels.movement import Movement
from gerund.drivers.cuda.kernels.padding import Pad
from gerund.drivers.cuda.kernels.pooling import Pool
from gerund.drivers.cuda.kernels.positions import Range, Triangle
from gerund.drivers.cuda.kernels.resize import Resize
from gerund.drivers.cuda.kernels.rows import Normalize, Reduce, Softmax
from gerund.drivers.cuda.kernels.scan import FindExtreme, RunningTotal
from gerund.drivers.cuda.kernels.statistics import Statistics
from gerund.drivers.cuda.program import CudaProgram
from gerund.drivers.cuda.resources import STREAMS, CudaResources
from gerund.graph import Node
from gerund.plan.tasks import Kernel, Task

FAMILIES: tuple[type[CudaKernel], ...] = (
    MatMul, ConvolutionKernel, Attend, Normalize, ElementwiseKernel, Softmax, Reduce, Pool, Gather,
    Movement, GroupNormalization, Pad, Resize, GatherND, ScatterND, RunningTotal, FindExtreme,
    Triangle, Range,
)  # fmt: skip


class CudaDriver:
    threads = 1
    streams = STREAMS
    # A captured graph has its sizes built in.
    run_sizes = None
    channels_last = True

    def __init__(self, ordinal: int, options: DriverOptions) -> None:
        self._resources = CudaResources(ordinal, options)
        self._close = weakref.finalize(self, self._resources.close)

    def supports(self, node: Node) -> bool:
        # Channels last is for tensor cores. Without them, cuDNN has few algorithms for it.
        laid_out = (value for value in (*node.inputs, *node.outputs) if value and value.layout)
        return all(self._resources.uses_tensor_cores(value.dtype) for value in laid_out) and any(
            family.supports(node) for family in FAMILIES
        )

    def prepare(self, nodes: Sequence[Node]) -> Mapping[Node, Kernel]:
        resources, kernels = self._resources, {}
        with resources.entered():
            for node in nodes:
                if family := next((f for f in FAMILIES if f.supports(node)), None):
                    kernels[node] = family(node, resources)
            # Weights go up now, so that it is the load that fails if they do not fit.
            for value in (value for node in kernels for value in node.inputs if value):
                if value.constant is not None:
                    resources.hold(value.constant)
            # So that a first subscriber does not wait for the compiler.
            for dtype in {v.dtype for node in nodes for v in node.outputs if v}:
                if dtype is not None and dtype in C_TYPES:
                    Statistics(resources, dtype)
        return kernels

    def reserve(self, arena_bytes: int) -> None:
        resources = self._resources
        with resources.entered():
            resources.arena.require(arena_bytes)
            resources.arena_bytes = max(resources.arena_bytes, arena_bytes)

    def trim(self) -> None:
        """Captured graphs hold addresses in the arena, so it stays."""

    def distribute(self, tasks: Sequence[Task]) -> CudaProgram:
        return CudaProgram(self._resources, tasks)

    def close(self) -> None:
        self._close()
