"""Trilu: each row is a copied run and a run of zeros."""

import math
from dataclasses import dataclass

from gerund.drivers.cpu.arguments import Arguments, Integer, Memory, Ref
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Known, Shapes
from gerund.drivers.cpu.kernels.movement.strided import Element, is_copyable
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import Node
from gerund.graph.dtypes import INT64
from gerund.ops.core.operator import dtype_of

OP_TYPES = frozenset({"Trilu"})


class TriangleArguments(Arguments):
    output: Memory
    data: Memory
    shift: Memory
    # The rows of all matrices together.
    lines: Integer
    per_tile: Integer
    rows: Integer
    columns: Integer


@dataclass(frozen=True)
class KeepTriangle:
    element: Element
    upper: bool
    shifted: bool

    def emit(self, k: TileCode, a: TriangleArguments) -> None:
        output, data = a.output.of(self.element.bits), a.data.of(self.element.bits)
        rows, columns = a.rows, a.columns
        shift = a.shift.of(INT64)[0] if self.shifted else k.constant(0)
        shift = shift.at_least(-rows).at_most(columns)
        for line in k.range(*k.part(a.lines, a.per_tile)):
            target, source = output + line * columns, data + line * columns
            edge = (line % rows + shift + int(not self.upper)).at_least(0).at_most(columns)
            left, right = (k.constant(0), edge), (edge, columns)
            zeroed, (start, stop) = (left, right) if self.upper else (right, left)
            self.element.copy(k, target + start, source + start, stop - start, (1, 1))
            for i, lanes in k.vectors(*zeroed):
                target.store(i, 0, lanes)


class Triangle:
    name = "triangle"

    def __init__(self, node: Node, context: Context) -> None:
        self._context = context
        upper, shifted = bool(node.attrs.get("upper", 1)), bool(node.optional_input(1))
        element = Element.of(node.output, context)
        self._function = context.compile(KeepTriangle(element, upper, shifted))

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch:
        *batch, rows, columns = outputs[0] or ()
        lines = math.prod(batch) * rows
        tiles, per_tile = self._context.split(lines, columns)
        arguments = TriangleArguments(
            output=Ref.output(),
            data=Ref.input(0),
            shift=Ref.input(1),
            lines=lines,
            per_tile=per_tile,
            rows=rows,
            columns=columns,
        )
        return CpuLaunch([self._function.phase(tiles, arguments)])


def supports(node: Node) -> bool:
    return (
        not node.domain
        and node.op_type in OP_TYPES
        and is_copyable(node.output)
        and (node.optional_input(1) is None or dtype_of(node, 1) == INT64)
    )


def prepare(node: Node, context: Context) -> Triangle:
    return Triangle(node, context)
