"""The Gather operators, which copy by index and fault on an index that is out of range."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gerund.drivers.cpu.dsl import Val, select
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Known, Phase, Ref, Shapes
from gerund.drivers.cpu.kernels.movement.strided import Element, is_copyable
from gerund.drivers.cpu.parts.walk import Walk, plan_walk
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import DType, Node
from gerund.graph.dtypes import INT64
from gerund.ops.core.operator import dtype_of
from gerund.ops.core.rules import axis_of
from gerund.ops.indexing import index_error
from gerund.plan.layouts import coalesce, strides_of

OP_TYPES = frozenset({"Gather", "GatherElements"})

_BUFFERS = (Ref.output(), Ref.input(0), Ref.input(1))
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


@dataclass(frozen=True)
class GatherSlices:
    element: Element
    index: DType

    def emit(self, k: TileCode) -> None:
        output, data = self.element.pointer(k), self.element.pointer(k)
        indices = k.pointer(self.index)
        slices, per_tile, picks, size, length = k.integers(5)
        first = k.tile * per_tile
        for position in k.range(first, (first + per_tile).at_most(slices)):
            outer, pick = divmod(position, picks)
            with in_range(k, indices[pick], size) as index:
                source = data + (outer * size + index) * length
                self.element.copy(k, output + position * length, source, length, (1, 1))


@dataclass(frozen=True)
class GatherElements:
    element: Element
    index: DType

    def emit(self, k: TileCode) -> None:
        output, data = self.element.pointer(k), self.element.pointer(k)
        indices = k.pointer(self.index)
        size, stride = k.integers(2)
        walk = Walk(k, 2)
        for (at, data_at), length, _ in walk.runs():
            for i in k.range(length):
                with in_range(k, indices[at + i], size) as index:
                    found = data_at + i * walk.strides[1] + index * stride
                    output[at + i] = self.element.load(k, data, found)


class Gather:
    name = "gather"

    def __init__(self, node: Node, context: Context) -> None:
        self._node = node
        self._context = context
        spec = GatherSlices if node.op_type == "Gather" else GatherElements
        self._function = context.compile(spec(Element.of(node.output, context), dtype_of(node, 1)))

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch:
        data, indices = inputs
        assert data is not None and indices is not None
        axis = axis_of(self._node, len(data))
        size, length = data[axis], math.prod(data[axis + 1 :])
        if self._node.op_type == "Gather":
            picks = math.prod(indices)
            slices = math.prod(data[:axis]) * picks
            tiles, per_tile = self._context.split(slices, length + LOOKUP_COST)
            integers = [slices, per_tile, picks, size, length]
        else:
            strides = strides_of(data, None)
            strides[axis] = 0
            axes = coalesce(indices, (strides_of(indices, None), strides))
            tiles, walk = plan_walk(self._context, axes, LOOKUP_COST // 2)
            integers = [size, length, *walk]
        return CpuLaunch(
            [Phase(self._function, tiles, _BUFFERS, integers)],
            explain=lambda index: str(index_error(index, size)),
        )


def supports(node: Node) -> bool:
    return not node.domain and node.op_type in OP_TYPES and is_copyable(node.output)


def prepare(node: Node, context: Context) -> Gather:
    return Gather(node, context)
