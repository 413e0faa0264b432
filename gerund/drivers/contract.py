"""All that the runtime asks of a device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from gerund.drivers.collectives.group import Group
from gerund.drivers.packings import Packing
from gerund.errors import Code, GerundError
from gerund.graph import Array, Node
from gerund.graph.traced import SizeProgram
from gerund.lower.target import Target
from gerund.plan.tasks import Kernel, Task

# Runs a size program on these inputs, and says whether they passed its guards. Only then do its
# traced integers take the new values.
RunSizes: TypeAlias = Callable[[SizeProgram, Sequence[int]], bool]


@dataclass(frozen=True, slots=True)
class DriverOptions:
    # None is every CPU that the process may use.
    threads: int | None = None
    # Whether tasks note non-finite values.
    guard: bool = True
    # The model's ranks, for collective tasks.
    group: Group | None = None
    # Whether a GPU may round the factors of float32 products to TF32.
    tf32: bool = False
    # Those of an earlier load, which the driver may use and add to.
    packings: list[Packing] | None = None
    # Whether `cpu` may use Strassen's scheme, which mixes the rounding errors of a sequence's rows.
    strassen: bool = True
    # "bf16" makes `cpu` round the factors of products and convolutions. See `usable_precision`.
    precision: str = "fp32"


class DeviceLost(GerundError):
    """The device cannot be used again by this process."""

    def __init__(self, message: str) -> None:
        super().__init__(Code.WORKER_FAILED, f"{message}; the device is lost to this process")


class TaskFault(GerundError):
    """A task could not do its work, such as a Gather with an index out of range."""

    def __init__(self, code: str, message: str, position: int) -> None:
        super().__init__(code, message)
        self.position = position


class Program(Protocol):
    """Distributed tasks, ready to replay. A task's position in the list is its id."""

    def launch(
        self,
        slots: Sequence[Array],
        seed: int,
        seconds: Array | None = None,
    ) -> Sequence[int]:
        """Run the tasks and return the positions where the guard tripped.

        `slots` are the arrays for the buffers that are bound at launch: dense, but for the caches
        of `CachedAttention`. `seed` feeds random operators. If given, the float64 array
        `seconds[position]` gets each task's start and end on the clock of `time.monotonic`.
        Raises `TaskFault`, after which the program still works.
        """

    def release(self) -> None:
        """Free what distributing made. Safe to call twice."""


class Driver(Target, Protocol):
    """One loaded model's device: its kernels, threads and arena. One launch runs at a time."""

    @property
    def threads(self) -> int:
        """How many CPU threads a launch may use."""

    @property
    def streams(self) -> int:
        """How many streams the planner may use."""

    @property
    def run_sizes(self) -> RunSizes | None:
        """With it, tasks hold traced integers, and a launch uses their latest values.

        Without it, each set of shapes gets a plan of its own, in plain integers.
        """

    def prepare(self, nodes: Sequence[Node]) -> Mapping[Node, Kernel]:
        """Compile and pack at load. Nodes that are left out run as host kernels."""

    def reserve(self, arena_bytes: int) -> None:
        """Make the arena at least this large. Its contents go; programs stay valid."""

    def trim(self) -> None:
        """Give the arena's and scratch memory's pages to the system. Both stay usable."""

    def distribute(self, tasks: Sequence[Task]) -> Program:
        """Initialise and distribute each task once. A failure releases what was made."""

    def close(self) -> None:
        """Free everything. Safe to call twice."""
