"""TopK. A heap holds the best so far, and whole vectors that cannot enter it are passed over."""

import math
from dataclasses import dataclass

from gerund.drivers.cpu.arguments import Arguments, Integer, Memory, Ref
from gerund.drivers.cpu.dsl import Pointer, Val, computed_as, select
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Known, Shapes
from gerund.drivers.cpu.parts.emitter import NATIVE_TYPES, check
from gerund.drivers.cpu.parts.ordering import key_type, sort_key
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import DType, Node
from gerund.graph.dtypes import INT64
from gerund.lower.expression import Check, check_for
from gerund.ops.core.operator import dtype_of
from gerund.ops.core.rules import axis_of

OP_TYPES = frozenset({"TopK"})

# Keeping one element in the heap costs as much as scanning this many.
_HEAP_COST = 64
_ENTRY_BYTES = 16


class TopArguments(Arguments):
    values: Memory
    indices: Memory
    data: Memory
    # Of the axis that is searched.
    size: Integer
    stride: Integer
    wanted: Integer
    lines: Integer
    per_tile: Integer


class _Heap:
    """Pairs of a key and an index, with the highest pair, which is the worst, at the root."""

    def __init__(self, k: TileCode, dtype: DType, capacity: Val) -> None:
        self._k = k
        self.indices = k.thread_scratch(INT64)
        self.keys = (self.indices + capacity).view(dtype)

    def _exceeds(self, at: Val, key: Val, index: Val) -> Val:
        own = self.keys[at]
        return (own > key) | ((own == key) & (self.indices[at] > index))

    def sink(self, start: int | Val, count: Val, key: Val, index: Val) -> None:
        """Put a pair in the place of the one at `start`, or below it."""
        k = self._k
        hole = k.variable(start)
        child = k.variable(2 * hole.value + 1)
        with k.loop(lambda: child.value < count):
            left, right = child.value, (child.value + 1).at_most(count - 1)
            worse = left + self._exceeds(right, self.keys[left], self.indices[left]).to(INT64)
            child.value = count
            with k.when(self._exceeds(worse, key, index)):
                self.keys[hole.value] = self.keys[worse]
                self.indices[hole.value] = self.indices[worse]
                hole.value, child.value = worse, 2 * worse + 1
        self.keys[hole.value], self.indices[hole.value] = key, index


@dataclass(frozen=True)
class Top:
    dtype: DType
    largest: bool
    read: Check

    def _key(self, k: TileCode, x: Val) -> Val:
        """Lower is better. A NaN is larger than every number."""
        check(k, x, self.read)
        return ~sort_key(x) if self.largest else sort_key(x)

    def emit(self, k: TileCode, a: TopArguments) -> None:
        heap = _Heap(k, key_type(computed_as(self.dtype)), a.wanted)
        for line in k.range(*k.part(a.lines, a.per_tile)):
            outer, inner = divmod(line, a.stride)
            source = a.data.of(self.dtype) + (outer * a.size * a.stride + inner)
            for i in k.range(a.wanted):
                at = a.wanted - 1 - i
                heap.sink(at, a.wanted, self._key(k, source[at * a.stride]), at)
            self._scan(k, a, heap, source)
            for i in k.range(a.wanted):
                last, worst = a.wanted - 1 - i, heap.indices[0]
                at = (outer * a.wanted + last) * a.stride + inner
                a.indices.of(INT64)[at] = worst
                a.values.of(self.dtype)[at] = source[worst * a.stride]
                heap.sink(0, last, heap.keys[last], heap.indices[last])

    def _scan(self, k: TileCode, a: TopArguments, heap: _Heap, source: Pointer) -> None:
        for start in k.range(a.wanted, a.size, k.lanes):
            stop = k.variable((start + k.lanes).at_most(a.size))
            with k.when((a.stride == 1) & (start + k.lanes <= a.size), likely=True):
                keys = self._key(k, source.load(start, k.lanes))
                stop.value = select((keys < heap.keys[0]).any(), stop.value, start)
            for i in k.range(start, stop.value):
                key = self._key(k, source[i * a.stride])
                with k.when(key < heap.keys[0]):
                    heap.sink(0, a.wanted, key, i)


class TopK:
    name = "top_k"

    def __init__(self, node: Node, context: Context) -> None:
        self._node, self._context = node, context
        source = node.input(0)
        read = check_for(source) if source.constant is None else Check.NONE
        spec = Top(dtype_of(node), bool(node.attrs.get("largest", 1)), read)
        self._function = context.compile(spec)

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch:
        shape = inputs[0] or ()
        axis = axis_of(self._node, len(shape), -1)
        wanted, stride = (outputs[0] or ())[axis], math.prod(shape[axis + 1 :])
        lines = math.prod(shape[:axis]) * stride
        tiles, per_tile = self._context.split(lines, shape[axis] + _HEAP_COST * wanted)
        arguments = TopArguments(
            values=Ref.output(0),
            indices=Ref.output(1),
            data=Ref.input(0),
            size=shape[axis],
            stride=stride,
            wanted=wanted,
            lines=lines,
            per_tile=per_tile,
        )
        phase = self._function.phase(tiles, arguments)
        return CpuLaunch([phase], thread_bytes=_ENTRY_BYTES * wanted)


def supports(node: Node) -> bool:
    return (
        not node.domain
        and node.op_type in OP_TYPES
        and dtype_of(node) in NATIVE_TYPES
        and all(value and value.layout is None for value in (node.inputs[0], *node.outputs))
    )


def prepare(node: Node, context: Context) -> TopK:
    return TopK(node, context)
