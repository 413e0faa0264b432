"""What kernel families are made of: generated functions, and the commands of a launch."""

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

from gerund.drivers.cuda.gpu import Handle
from gerund.drivers.cuda.library import Unfit
from gerund.drivers.cuda.resources import CudaResources
from gerund.graph import Array, Node
from gerund.graph.dtypes import FLOAT32, HALF_TYPES
from gerund.ops import Operand
from gerund.plan.layouts import Axis
from gerund.plan.tasks import ALIGNMENT, Sizes

Shapes: TypeAlias = Sequence[Sizes | None]
Known: TypeAlias = Sequence[Array | None]

SINGLE_OR_HALF = HALF_TYPES | {FLOAT32}
# As `AXES` in the prelude.
_WALK_AXES = 6
# Kernels count elements in an int, with room to step past the end.
_MOST_ELEMENTS = 2**31 - 2**16
_BLOCK = 256


class Ref(NamedTuple):
    """A place in one of a task's buffers, or a fixed address. `offset` is in bytes."""

    kind: Literal["input", "output", "scratch", "status", "table", "fixed"]
    position: int = 0
    offset: int = 0


OUTPUT = Ref("output")


class Command(NamedTuple):
    """`enqueue` takes a stream and then the address of each of `refs`."""

    enqueue: Callable[..., None]
    refs: Sequence[Ref]


@dataclass(frozen=True, slots=True)
class CudaLaunch:
    commands: Sequence[Command]
    scratch_bytes: int = 0
    # Makes the error message from a fault's detail. The default is for the only fault that an
    # elementwise expression can have.
    explain: Callable[[int], str] = lambda _: "integer division by zero"
    # Arrays that depend on the shapes. They stay on the device as long as the plan.
    tables: Sequence[Array] = ()


class Scratch:
    """Hands out a launch's scratch memory."""

    def __init__(self) -> None:
        self.size = 0

    def take(self, size: int) -> Ref:
        start, self.size = self.size, self.size + size + -size % ALIGNMENT
        return Ref("scratch", offset=start)


class Function:
    """A compiled kernel. Its body reads `a.p` and `a.n`, and sets `bad` to trip the guard.

    The compiler leaves enough registers for a block of `threads`.
    """

    def __init__(
        self,
        resources: CudaResources,
        body: str,
        pointers: int,
        integers: int,
        threads: int = _BLOCK,
    ) -> None:
        self._gpu = resources.gpu
        self._addresses = struct.Struct(f"{1 + pointers}Q")
        self._integers = struct.Struct(f"{integers}i0Q")
        self._handle = resources.function(
            f"struct Args {{ Status* status; char* p[{pointers}]; int n[{integers}]; }};\n"
            f"__device__ __forceinline__ void work(const Args& a, bool& bad) {{\n{body}\n}}\n"
            f'extern "C" __global__ void __launch_bounds__({threads})\n'
            "run(const __grid_constant__ Args a) {\n"
            "  bool bad = false;\n  work(a, bad);\n"
            f"{'  if (bad) a.status->tripped = 1;' if resources.guard else ''}\n}}\n"
        )

    def command(
        self, blocks: int, threads: int, refs: Sequence[Ref], integers: Sequence[int]
    ) -> Command:
        try:
            tail = self._integers.pack(*integers)
        except struct.error as error:
            raise Unfit("a size or stride is beyond 32 bits") from error

        def enqueue(stream: Handle, *addresses: int) -> None:
            argument = self._addresses.pack(*addresses) + tail
            self._gpu.launch(self._handle, blocks, threads, argument, stream)

        return Command(enqueue, (Ref("status"), *refs))

    def spread(self, count: int, refs: Sequence[Ref], integers: Sequence[int]) -> Command:
        """A thread for each of `count` items. The count is the first of the integers."""
        return self.command(-(-count // _BLOCK), _BLOCK, refs, (count, *integers))


class CudaKernel:
    """A family's kernel for one node. Subclasses compile and upload when they are made."""

    name: ClassVar[str]

    def __init__(self, node: Node, resources: CudaResources) -> None:
        self.node, self.resources = node, resources

    @staticmethod
    def supports(node: Node) -> bool:
        raise NotImplementedError

    def fit(self, inputs: Sequence[Sizes], outputs: Sequence[Sizes], known: Known) -> CudaLaunch:
        """As `bind`, with () for what is absent. Raises `Unfit` to ask for the host kernel."""
        raise NotImplementedError

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CudaLaunch | None:
        given, wanted = ([shape or () for shape in shapes] for shapes in (inputs, outputs))
        try:
            check_sizes(*given, *wanted)
            return self.fit(given, wanted, known)
        except Unfit:
            return None


def operands(node: Node, inputs: Sequence[Sizes], known: Known) -> list[Any]:
    """What `fit` was given, as the operators' geometry rules take it."""
    given = zip(node.inputs, inputs, known, strict=True)
    return [Operand(shape, data) if value else None for value, shape, data in given]


def clearing(resources: CudaResources, ref: Ref, size: int) -> Command:
    return Command(lambda stream, address: resources.gpu.clear(address, size, stream), [ref])


def check_sizes(*shapes: Sizes) -> None:
    if any(math.prod(shape) > _MOST_ELEMENTS for shape in shapes):
        raise Unfit("a tensor has too many elements")


def counter(axis: int | None, rank: int, step: int = 1) -> list[int]:
    """Strides with which a walk counts the position along one axis, or along none."""
    return [step * (other == axis) for other in range(rank)]


def walk_length(tensors: int) -> int:
    return 1 + _WALK_AXES * (3 + tensors)


def walk(axes: Sequence[Axis]) -> list[int]:
    """The integers with which `locate` finds an element, given axes from the innermost outwards."""
    if len(axes) > _WALK_AXES:
        raise Unfit("a tensor has too many axes")
    integers = [len(axes)]
    for size, *strides in axes:
        # Division by multiplication, which is exact for dividends below 2**31.
        shift = (size - 1).bit_length()
        magic = ((1 << shift) - size << 32) // size + 1
        integers += (size, magic - (magic >> 31 << 32), shift, *strides)
    return integers + [0] * (walk_length(len(axes[0]) - 1) - len(integers))
