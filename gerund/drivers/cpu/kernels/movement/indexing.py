"""GatherND and ScatterND, whose indices are tuples that each name a slice."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gerund.drivers.cpu.arguments import Arguments, Integer, IntegerList, Items, Memory, Ref
from gerund.drivers.cpu.dsl import Pointer, Val
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Known, Shapes
from gerund.drivers.cpu.kernels.movement.gather import LOOKUP_COST, in_range
from gerund.drivers.cpu.kernels.movement.strided import Copier, Element, is_copyable
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import DType, Node
from gerund.ops.core.operator import dtype_of
from gerund.ops.indexing import named_slices

OP_TYPES = frozenset({"GatherND", "ScatterND"})


@contextmanager
def _slice_at(k: TileCode, batch: Val, indices: Pointer, sizes: Items[Val]) -> Iterator[Val]:
    """A block that runs with the number of the slice, if every index is in range."""
    number, valid = k.variable(batch), k.variable(0)
    for axis in k.range(sizes.count):
        with in_range(k, indices[axis], sizes[axis]) as index:
            number.value = number.value * sizes[axis] + index
            valid.value += 1
    with k.when(valid.value == sizes.count):
        yield number.value


class MoveArguments(Arguments):
    target: Memory
    source: Memory
    indices: Memory
    slices: Integer
    per_tile: Integer
    per_batch: Integer
    # The elements of a slice.
    length: Integer
    # Of the axes that a tuple of indices picks from.
    sizes: IntegerList


@dataclass(frozen=True)
class MoveSlices:
    """Between a list of slices and the places in a tensor that the indices name."""

    element: Element
    index: DType
    scatters: bool

    def emit(self, k: TileCode, a: MoveArguments) -> None:
        target, source = a.target.of(self.element.bits), a.source.of(self.element.bits)
        indices, length = a.indices.of(self.index), a.length
        for i in k.range(*k.part(a.slices, a.per_tile)):
            with _slice_at(k, i // a.per_batch, indices + i * a.sizes.count, a.sizes) as place:
                to, start = (place, i) if self.scatters else (i, place)
                self.element.copy(k, target + to * length, source + start * length, length, (1, 1))


class Indexing:
    def __init__(self, node: Node, context: Context) -> None:
        scatters = node.op_type == "ScatterND"
        self.name = "scatter" if scatters else "gather"
        self._node, self._context = node, context
        self._copier = Copier(context, node.output) if scatters else None
        spec = MoveSlices(Element.of(node.output, context), dtype_of(node, 1), scatters)
        self._function = context.compile(spec)

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch:
        data, indices = inputs[:2]
        assert data is not None and indices is not None
        named = named_slices(self._node, data, indices)
        slices, per_batch, length, sizes = named
        phases = []
        if self._copier:
            phases.append(
                self._copier.phase([math.prod(data)], Ref.output(), [1], Ref.input(0), [1])
            )
            # One tile, so that of two updates to one place the later always wins.
            tiles, per_tile, source = 1, slices, Ref.input(2)
        else:
            tiles, per_tile = self._context.split(slices, length + len(sizes) * LOOKUP_COST)
            source = Ref.input(0)
        arguments = MoveArguments(
            target=Ref.output(),
            source=source,
            indices=Ref.input(1),
            slices=slices,
            per_tile=per_tile,
            per_batch=per_batch,
            length=length,
            sizes=sizes,
        )
        phases.append(self._function.phase(tiles, arguments))
        return CpuLaunch(phases, explain=named.explain)


def supports(node: Node) -> bool:
    return (
        not node.domain
        and node.op_type in OP_TYPES
        and is_copyable(node.output)
        and node.attrs.get("reduction", "none") == "none"
        and not (node.op_type == "ScatterND" and "batch_dims" in node.attrs)
    )


def prepare(node: Node, context: Context) -> Indexing:
    return Indexing(node, context)
