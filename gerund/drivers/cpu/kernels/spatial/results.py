"""Applies a convolution's epilogue to its sums and stores them, channels last."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

from gerund.drivers.cpu.arguments import Arguments, Memory, MemoryList, Ref
from gerund.drivers.cpu.dsl import Lanes, Pointer, Val, computed_as
from gerund.drivers.cpu.kernel import Shapes
from gerund.drivers.cpu.parts.emitter import emit_expression
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import Node, Value
from gerund.lower.expression import Expression
from gerund.lower.layout import lies_channels_last
from gerund.plan.tasks import Sizes

_CACHE_LINE = 64


class Reach(Enum):
    """How an operand of the epilogue is spread over the output."""

    SCALAR = "scalar"
    CHANNEL = "channel"
    ELEMENT = "element"


def reach_of(operand: Value, rank: int) -> Reach | None:
    """None for a broadcast that the kernels do not follow."""
    if operand.shape is None or len(operand.shape) > rank:
        return None
    batch, channels, *image = (1,) * (rank - len(operand.shape)) + operand.shape
    if batch == 1 and all(size == 1 for size in image):
        return Reach.SCALAR if channels == 1 else Reach.CHANNEL
    return Reach.ELEMENT if operand.constant is None and len(operand.shape) == rank else None


class ResultArguments(Arguments):
    output: Memory
    # Those of the epilogue's expression.
    operands: MemoryList


@dataclass(frozen=True)
class Epilogue:
    expression: Expression
    # For each of the expression's operands.
    reaches: tuple[Reach, ...]

    @staticmethod
    def of(node: Node, expression: Expression) -> Epilogue | None:
        """None unless each operand is a scalar, one number a channel, or as large as the output."""
        output = node.output
        if output.shape is None or output.rank != node.input(0).rank:
            return None
        reaches = []
        for term in expression.operands:
            operand = node.input(term.index)
            reach = reach_of(operand, len(output.shape))
            sizes = zip(operand.shape or (), output.shape, strict=False)
            if reach is None or (reach is Reach.ELEMENT and any(a == 1 != b for a, b in sizes)):
                return None
            reaches.append(reach)
        return Epilogue(expression, tuple(reaches))

    def is_laid_out(self, node: Node) -> bool:
        operands = zip(self.expression.operands, self.reaches, strict=True)
        whole = (node.input(term.index) for term, reach in operands if reach is Reach.ELEMENT)
        return all(map(lies_channels_last, (node.output, *whole)))

    def fits(self, inputs: Shapes, output: Sizes) -> bool:
        """Whether sizes that were symbols at load turned out not to broadcast."""
        for term, reach in zip(self.expression.operands, self.reaches, strict=True):
            shape = inputs[term.index] or ()
            if reach is Reach.ELEMENT and shape != output:
                return False
            if reach is Reach.CHANNEL and shape[1 - len(output)] != output[1]:
                return False
        return True

    def arguments(self) -> ResultArguments:
        operands = [Ref.input(term.index) for term in self.expression.operands]
        return ResultArguments(output=Ref.output(), operands=operands)


class Results:
    """The code that finishes and stores a convolution's sums."""

    def __init__(self, k: TileCode, a: ResultArguments, epilogue: Epilogue) -> None:
        self._k = k
        self._expression = expression = epilogue.expression
        self._output = a.output.of(expression.dtype)
        operands = a.operands.exactly(len(expression.operands))
        self._operands = {
            term.index: (memory.of(term.dtype), reach)
            for term, memory, reach in zip(
                expression.operands, operands, epilogue.reaches, strict=True
            )
        }
        self._whole = [p for p, reach in self._operands.values() if reach is Reach.ELEMENT]

    def write(self, sums: Val, pixel: Val, channel: Val, lanes: Lanes) -> None:
        """`pixel` is the offset of the pixel's first channel in the output."""
        self._output.store(pixel + channel, self._finish(sums, pixel, channel, lanes), lanes)

    def _finish(self, sums: Val, pixel: Val, channel: Val, lanes: Lanes) -> Val:
        def operand(index: int) -> Val:
            pointer, reach = self._operands[index]
            if reach is Reach.SCALAR:
                return pointer[0]
            return pointer.load(pixel + channel if reach is Reach.ELEMENT else channel, lanes)

        return emit_expression(self._k, self._expression, operand, result=sums, lanes=lanes)

    def write_rows(
        self,
        sums: Pointer,
        rows: Val,
        pixel: Callable[[Val], Val],
        channel: Val,
        columns: Val,
        width: int,
    ) -> None:
        """Write rows of sums that are `width` wide, but no more than `columns` of each."""
        k = self._k
        vectors = range(0, width, k.lanes)
        # An epilogue may end in another type, which would not fit in the place of its sums.
        loads_first = self._whole and computed_as(self._output.dtype) == sums.dtype
        with k.when(columns >= width, likely=True):
            # A load waits for earlier stores to the same offset in another page, as these rows
            # often are. So where there are such loads, all of them come first.
            for row in k.range(rows):
                at, line = pixel(row), sums + row * width
                for i in vectors:
                    value = self._finish(line.load(i, k.lanes), at, channel + i, k.lanes)
                    (line if loads_first else self._output + (at + channel)).store(i, value)
            for row in k.range(rows) if loads_first else ():
                target, line = self._output + (pixel(row) + channel), sums + row * width
                for i in vectors:
                    target.store(i, line.load(i, k.lanes))
        with k.otherwise():
            for row in k.range(rows):
                for column, lanes in k.vectors(0, columns):
                    total = sums.load(row * width + column, k.lanes)
                    self.write(total, pixel(row), channel + column, lanes)

    def prefetch(self, offset: Val, count: int) -> None:
        """Start on the memory that writing `count` elements at this offset will touch."""
        for pointer in (self._output, *self._whole):
            for ahead in range(0, count, _CACHE_LINE // pointer.dtype.itemsize):
                (pointer + offset).prefetch(ahead, write=pointer is self._output)
