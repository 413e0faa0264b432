"""The Gather operators, which copy by index and fault on an index that is out of range."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gerund.drivers.cpu.arguments import Arguments, Integer, Memory, Ref
from gerund.drivers.cpu.dsl import Val, select
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Known, Phase, Shapes
from gerund.drivers.cpu.kernels.movement.strided import Element, is_copyable
from gerund.drivers.cpu.parts.walk import Walk, WalkArguments, plan_walk
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import DType, Node
from gerund.graph.dtypes import INT64
from gerund.ops.core.operator import dtype_of
from gerund.ops.core.rules import axis_of
from gerund.ops.indexing import index_error
from gerund.plan.layouts import coalesce, strides_of

OP_TYPES = frozenset({"Gather", "GatherElements"})

# What finding a slice costs, in elements copied.
LOOKUP_COST = 16


@contextmanager
def in_range(k: TileCode, given: Val, size: Val) -> Iterator[Val]:
    """A block that runs with the index counted from the front, or else a fault."""
    given = given.to(INT64)
    index = select(given < 0, given + size, given)
    with k.when((index >= 0) & (index < size), likely=True):
        yield index
    with k.otherwise():
        k.fault(given)


class SlicesArguments(Arguments):
    output: Memory
    data: Memory
    indices: Memory
    slices: Integer
    per_tile: Integer
    # How many indices there are, the size of the axis that they pick from, and a slice's elements.
    picks: Integer
    size: Integer
    length: Integer


@dataclass(frozen=True)
class GatherSlices:
    element: Element
    index: DType

    def emit(self, k: TileCode, a: SlicesArguments) -> None:
        output, data = a.output.of(self.element.bits), a.data.of(self.element.bits)
        indices, length = a.indices.of(self.index), a.length
        for position in k.range(*k.part(a.slices, a.per_tile)):
            outer, pick = divmod(position, a.picks)
            with in_range(k, indices[pick], a.size) as index:
                source = data + (outer * a.size + index) * length
                self.element.copy(k, output + position * length, source, length, (1, 1))


class ElementsArguments(Arguments):
    output: Memory
    data: Memory
    indices: Memory
    # Of the axis that the indices pick from.
    size: Integer
    stride: Integer
    # Over the output, and the data at index 0.
    walk: WalkArguments


@dataclass(frozen=True)
class GatherElements:
    element: Element
    index: DType

    def emit(self, k: TileCode, a: ElementsArguments) -> None:
        output, data = a.output.of(self.element.bits), a.data.of(self.element.bits)
        indices, walk = a.indices.of(self.index), Walk(k, a.walk, 2)
        for (at, data_at), length, _ in walk.runs():
            for i in k.range(length):
                with in_range(k, indices[at + i], a.size) as index:
                    found = data_at + i * walk.strides[1] + index * a.stride
                    output[at + i] = self.element.load(k, data, found)


class Gather:
    name = "gather"

    def __init__(self, node: Node, context: Context) -> None:
        self._node, self._context = node, context
        spec = GatherSlices(Element.of(node.output, context), dtype_of(node, 1))
        self._function = context.compile(spec)

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch:
        data, indices = inputs
        assert data is not None and indices is not None
        axis = axis_of(self._node, len(data))
        length, picks = math.prod(data[axis + 1 :]), math.prod(indices)
        slices = math.prod(data[:axis]) * picks
        tiles, per_tile = self._context.split(slices, length + LOOKUP_COST)
        arguments = SlicesArguments(
            output=Ref.output(),
            data=Ref.input(0),
            indices=Ref.input(1),
            slices=slices,
            per_tile=per_tile,
            picks=picks,
            size=data[axis],
            length=length,
        )
        return _launch(self._function.phase(tiles, arguments), data[axis])


class GatherEach:
    name = "gather"

    def __init__(self, node: Node, context: Context) -> None:
        self._node, self._context = node, context
        spec = GatherElements(Element.of(node.output, context), dtype_of(node, 1))
        self._function = context.compile(spec)

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch:
        data, indices = inputs
        assert data is not None and indices is not None
        axis = axis_of(self._node, len(data))
        strides = strides_of(data, None)
        strides[axis] = 0
        axes = coalesce(indices, (strides_of(indices, None), strides))
        tiles, walk = plan_walk(self._context, axes, LOOKUP_COST // 2)
        arguments = ElementsArguments(
            output=Ref.output(),
            data=Ref.input(0),
            indices=Ref.input(1),
            size=data[axis],
            stride=math.prod(data[axis + 1 :]),
            walk=walk,
        )
        return _launch(self._function.phase(tiles, arguments), data[axis])


def _launch(phase: Phase, size: int) -> CpuLaunch:
    return CpuLaunch([phase], explain=lambda index: str(index_error(index, size)))


def supports(node: Node) -> bool:
    return not node.domain and node.op_type in OP_TYPES and is_copyable(node.output)


def prepare(node: Node, context: Context) -> Gather | GatherEach:
    return (Gather if node.op_type == "Gather" else GatherEach)(node, context)
