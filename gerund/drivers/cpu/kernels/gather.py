"""Gather: copies slices by index, and faults on an index that is out of range."""

import math
from dataclasses import dataclass

import numpy as np

from gerund.drivers.cpu.dsl import select
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Known, Phase, Ref, Shapes
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import DType, Node
from gerund.graph.dtypes import INT32, INT64
from gerund.ops.operator import dtype_of

OP_TYPES = frozenset({"Gather"})


@dataclass(frozen=True)
class GatherSlices:
    element: DType
    index: DType

    def emit(self, k: TileCode) -> None:
        data, indices, output = (
            k.pointer(self.element),
            k.pointer(self.index),
            k.pointer(self.element),
        )
        slices, per_tile, picks, size, length = k.integers(5)
        first = k.tile * per_tile
        for position in k.range(first, (first + per_tile).at_most(slices)):
            outer, pick = divmod(position, picks)
            given = indices[pick].to(INT64)
            index = select(given < 0, given + size, given)
            with k.when((index >= 0) & (index < size), likely=True):
                source, target = data + (outer * size + index) * length, output + position * length
                for i, lanes in k.vectors(0, length):
                    target.store(i, source.load(i, lanes), lanes)
            with k.otherwise():
                k.fault(given)


class Gather:
    name = "gather"

    def __init__(self, node: Node, context: Context) -> None:
        self._context = context
        self._axis = node.attrs.get("axis", 0)
        element = np.dtype(f"u{dtype_of(node).itemsize}")
        self._function = context.compile(GatherSlices(element, dtype_of(node, 1)))

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch:
        data, indices = inputs
        assert data is not None and indices is not None
        axis = self._axis % len(data)
        size, length, picks = data[axis], math.prod(data[axis + 1 :]), math.prod(indices)
        slices = math.prod(data[:axis]) * picks
        tiles, per_tile = self._context.split(slices, length + 16)
        buffers = (Ref.input(0), Ref.input(1), Ref.output())
        return CpuLaunch(
            [Phase(self._function, tiles, buffers, (slices, per_tile, picks, size, length))],
            explain=lambda index: f"index {index} is out of range [{-size}, {size - 1}]",
        )


def supports(node: Node) -> bool:
    return (
        node.op_type in OP_TYPES
        and dtype_of(node).itemsize <= 8
        and dtype_of(node, 1) in (INT32, INT64)
    )


def prepare(node: Node, context: Context) -> Gather:
    return Gather(node, context)
