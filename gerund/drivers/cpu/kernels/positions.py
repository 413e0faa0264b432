"""Range, with which models count positions."""

from dataclasses import dataclass

from gerund.drivers.cpu.arguments import Arguments, Integer, Memory, Ref
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Known, Shapes
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import DType, Node
from gerund.graph.dtypes import FLOAT32, FLOAT64, INT32, INT64
from gerund.ops.core.operator import dtype_of

OP_TYPES = frozenset({"Range"})
_TYPES = frozenset({INT32, INT64, FLOAT32, FLOAT64})


class RangeArguments(Arguments):
    output: Memory
    start: Memory
    delta: Memory
    count: Integer
    per_tile: Integer


@dataclass(frozen=True)
class Count:
    dtype: DType

    def emit(self, k: TileCode, a: RangeArguments) -> None:
        output = a.output.of(self.dtype)
        start, delta = a.start.of(self.dtype)[0], a.delta.of(self.dtype)[0]
        lane = k.vector(range(k.lanes), INT64)
        for i, lanes in k.vectors(*k.part(a.count, a.per_tile)):
            output.store(i, start + (lane + i).to(self.dtype) * delta, lanes)


class Range:
    name = "range"

    def __init__(self, node: Node, context: Context) -> None:
        self._context = context
        self._function = context.compile(Count(dtype_of(node)))

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch:
        (count,) = outputs[0] or ()
        tiles, per_tile = self._context.split(count)
        arguments = RangeArguments(
            output=Ref.output(),
            start=Ref.input(0),
            delta=Ref.input(2),
            count=count,
            per_tile=per_tile,
        )
        return CpuLaunch([self._function.phase(tiles, arguments)])


def supports(node: Node) -> bool:
    return not node.domain and node.op_type in OP_TYPES and dtype_of(node) in _TYPES


def prepare(node: Node, context: Context) -> Range:
    return Range(node, context)
