"""Tasks, the memory that they name, and the kernels that a driver gives the planner."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol, TypeAlias

from gerund.graph import Array, DType, Layout, Node
from gerund.graph.traced import current

ARENA = -1
CONSTANT = -2
ALIGNMENT = 64

Sizes: TypeAlias = tuple[int, ...]


class Buffer(NamedTuple):
    """A dense tensor in memory: `shape` is logical and `layout` orders its axes.

    `slot` is `ARENA` (at `offset`, a multiple of `ALIGNMENT`), `CONSTANT` (`data`, in any strides)
    or the index of an array that is bound at each launch. Only the arena is aligned beyond the
    element size, and nothing is padded: a kernel must not touch a byte past the end.

    For a driver that runs size programs, the sizes, the offset and the elements of `data` may be
    traced integers.
    """

    name: str
    dtype: DType
    shape: Sizes
    layout: Layout
    slot: int
    offset: int = 0
    data: Array | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def settled(self) -> Buffer:
        """In plain numbers, for the request in hand."""
        name, dtype, shape, layout, slot, offset, data = self
        if data is not None:
            data = data.astype(dtype, copy=False)
        sizes = tuple([size if type(size) is int else current(size) for size in shape])
        return Buffer(name, dtype, sizes, layout, slot, current(offset), data)


class Launch(Protocol):
    """A kernel fitted to sizes. Beyond its scratch memory, it is the driver's own business."""

    @property
    def scratch_bytes(self) -> int: ...


class Kernel(Protocol):
    """A node's compiled code and packed weights, good for every shape."""

    @property
    def name(self) -> str: ...

    def bind(
        self,
        inputs: Sequence[Sizes | None],
        outputs: Sequence[Sizes | None],
        known: Sequence[Array | None],
    ) -> Launch | None:
        """Fit the kernel to logical shapes that passed the shape rule; compiles nothing.

        `known` has each input's value if the planner knows it, as it does for constants and for
        what the operator `needs`. Some output is not empty. None asks for the host kernel.
        On `cpu` the sizes are traced integers, so nothing of them may outlive the launch.
        """


@dataclass(frozen=True, slots=True)
class Task:
    kind: ClassVar[str]

    name: str
    stream: int

    @property
    def reads(self) -> Sequence[Buffer | None]:
        return ()

    @property
    def writes(self) -> Sequence[Buffer | None]:
        return ()


@dataclass(frozen=True, slots=True)
class NodeTask(Task):
    """Computes a node. Outputs never overlap inputs."""

    node: Node
    inputs: tuple[Buffer | None, ...]
    outputs: tuple[Buffer | None, ...]

    @property
    def reads(self) -> Sequence[Buffer | None]:
        return self.inputs

    @property
    def writes(self) -> Sequence[Buffer | None]:
        return self.outputs


@dataclass(frozen=True, slots=True)
class HostTask(NodeTask):
    """Runs the node's numpy kernel."""

    kind = "host"


@dataclass(frozen=True, slots=True)
class CollectiveTask(NodeTask):
    """Moves tensors between ranks, as the node's type and attributes say."""

    kind = "collective"


@dataclass(frozen=True, slots=True)
class KernelTask(NodeTask):
    kind = "kernel"

    kernel: Kernel
    launch: Launch
    scratch: Buffer | None


@dataclass(frozen=True, slots=True)
class _Transfer(Task):
    source: Buffer
    target: Buffer

    @property
    def reads(self) -> Sequence[Buffer | None]:
        return (self.source,)

    @property
    def writes(self) -> Sequence[Buffer | None]:
        return (self.target,)


@dataclass(frozen=True, slots=True)
class CopyTask(_Transfer):
    """Copies the bytes of `source` as they lie."""

    kind = "copy"


@dataclass(frozen=True, slots=True)
class StatisticsTask(_Transfer):
    """Writes six float64 to `target`: min, max, sum and sum of squares of the finite elements
    of `source`, then its counts of NaN and of Inf. With no finite element min is +inf and max -inf.

    Any further elements of `target` get a histogram: the counts in equal bins from min to max.
    """

    kind = "statistics"

    @property
    def bins(self) -> int:
        return self.target.shape[0] - 6


@dataclass(frozen=True, slots=True)
class EventRecord(Task):
    kind = "event_record"

    event: int


@dataclass(frozen=True, slots=True)
class EventWait(Task):
    kind = "event_wait"

    event: int
