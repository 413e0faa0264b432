"""What a family of kernels is given at load, and what it hands back for each shape."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias

from gerund.drivers.cpu.arguments import A, Ref, flatten
from gerund.drivers.cpu.jit import Jit
from gerund.drivers.cpu.machine import Machine
from gerund.drivers.cpu.packing import PackedConstants
from gerund.drivers.cpu.spec import Spec, record_of
from gerund.drivers.cpu.tile import WRONG_LENGTH
from gerund.graph import Array, Node
from gerund.graph.traced import least, may_hold, most, pick
from gerund.ops.core.operator import Operand
from gerund.plan.tasks import Kernel, Sizes

Shapes: TypeAlias = Sequence[Sizes | None]
Known: TypeAlias = Sequence[Array | None]

# Less work than this, in elements of a cheap operator, is done sooner than it is handed over.
_SMALLEST_TILE = 8192
_TILES_PER_THREAD = 8


class Phase(NamedTuple):
    """Calls `function` for each tile, and ends before the next phase starts. `Function` makes it.

    Each thread works upwards through its own contiguous share of the tiles, then helps the
    others. A single tile runs on the calling thread and wakes nobody; zero tiles do nothing.
    """

    function: int
    tiles: int
    buffers: Sequence[Ref]
    integers: Sequence[int]


class Function(Generic[A]):
    """Compiled code that takes a record of type `A`."""

    def __init__(self, spec: Spec[A], address: int) -> None:
        self._name, self._record = type(spec).__name__, record_of(type(spec))
        self.address = address

    def phase(self, tiles: int, arguments: A) -> Phase:
        if type(arguments) is not self._record:
            given = type(arguments).__name__
            raise TypeError(f"{self._name} takes a {self._record.__name__}, not a {given}")
        return Phase(self.address, tiles, *flatten(arguments))

    def unless(self, condition: bool, other: Function[A]) -> Function[A]:
        """This one, or the other in requests that meet the condition. It adds no guard."""
        either = copy.copy(self)
        either.address = pick(condition, other.address, self.address)
        return either


@dataclass(frozen=True, slots=True)
class CpuLaunch:
    phases: Sequence[Phase]
    scratch_bytes: int = 0
    # Scratch memory for each thread.
    thread_bytes: int = 0
    # Makes the error message from the detail that a tile passed to `TileCode.fault`. The default is
    # for the only fault that an elementwise expression can have.
    explain: Callable[[int], str] = lambda _: "integer division by zero"

    def describe_fault(self, detail: int) -> str:
        if detail == WRONG_LENGTH:
            return "a list in the kernel's arguments has another length than its code expects"
        return self.explain(detail)


class Context:
    """What `prepare` works with."""

    def __init__(
        self,
        jit: Jit,
        constants: PackedConstants,
        threads: int,
        guard: bool,
        *,
        strassen: bool = True,
        bfloat16: bool = False,
    ) -> None:
        self.machine: Machine = jit.machine
        self.threads = threads
        self.guard = guard
        self.strassen = strassen
        self.bfloat16 = bfloat16
        self._jit = jit
        self._constants = constants

    def compile(self, spec: Spec[A]) -> Function[A]:
        """Equal specs share their code."""
        return Function(spec, self._jit.tile_function(spec, self.guard))

    def pack(self, how: Hashable, sources: Sequence[Array], pack: Callable[[], Array]) -> Array:
        """A dense, aligned copy of what `pack` makes of `sources`, kept until the driver closes.

        `pack` may return a strided view, and runs once per `how` and sources.
        """
        return self._constants.get(how, sources, pack)

    def scalar(self, value: Array) -> Ref:
        """One element in memory."""
        return Ref.packed(self.pack(value.tobytes(), (), lambda: value.reshape(1)))

    def split(self, count: int, cost: int = 1, multiple: int = 1) -> tuple[int, int]:
        """Cut `count` items of `cost` cheap elements each into (tiles, items per tile)."""
        worthwhile = count * cost // _SMALLEST_TILE
        is_shared = self.threads > 1 and worthwhile >= 2
        if not may_hold(is_shared):
            return least(count, 1), count
        tiles = least(most(worthwhile, 1), self.threads * _TILES_PER_THREAD)
        tiles -= tiles % self.threads * (tiles > self.threads)
        size = pick(is_shared, -(-count // (tiles * multiple)) * multiple, count)
        return -(-count // most(size, 1)), size


def thread_areas(**floats: int) -> tuple[dict[str, int], int]:
    """Lay areas of so many floats on cache lines: where each starts, in floats, and all bytes."""
    starts, end = {}, 0
    for name, count in floats.items():
        starts[name] = end
        end += -(-count // 16) * 16
    return starts, 4 * end


def operands_of(inputs: Shapes, known: Known) -> list[Any]:
    """What `bind` was given, as the operators' shape and geometry rules take it."""
    pairs = zip(inputs, known, strict=True)
    return [None if shape is None else Operand(shape, value) for shape, value in pairs]


class Family(Protocol):
    """A module of kernels."""

    # The ONNX operators that it runs, for the documentation.
    OP_TYPES: frozenset[str]

    def supports(self, node: Node) -> bool:
        """Asked of every node, with types and symbolic shapes inferred. Compiles nothing."""

    def prepare(self, node: Node, context: Context) -> Kernel | None:
        """Compile and pack for a supported node. Its `bind` returns a `CpuLaunch`."""
