"""Interleaves the groups of channels of a channels-last image."""

import math
from dataclasses import dataclass

import numpy as np

from gerund.drivers.cpu.arguments import Arguments, Integer, Memory, Ref
from gerund.drivers.cpu.dsl import Val, concat, shuffle
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Known, Shapes
from gerund.drivers.cpu.parts.row_operands import SINGLE_OR_HALF
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import DType, Node
from gerund.lower.fuse.channel_shuffle import ChannelShuffle
from gerund.lower.layout import lies_channels_last
from gerund.ops.core.operator import dtype_of

OP_TYPES: frozenset[str] = frozenset()

# A vector of each group has to fit in registers.
_MOST_GROUPS = 8


class InterleaveArguments(Arguments):
    image: Memory
    output: Memory
    pixels: Integer
    per_tile: Integer
    group_size: Integer


@dataclass(frozen=True)
class Interleave:
    element: DType
    groups: int

    def emit(self, k: TileCode, a: InterleaveArguments) -> None:
        image, output, size = a.image.of(self.element), a.output.of(self.element), a.group_size
        for lanes, applies in ((k.lanes, size >= k.lanes), (1, size < k.lanes)):
            with k.when(applies):
                for pixel in k.range(*k.part(a.pixels, a.per_tile)):
                    first = pixel * size * self.groups
                    for start in k.range(0, size, lanes):
                        # The last vector overlaps the one before.
                        at = start.at_most(size - lanes)
                        parts = [
                            image.load(first + g * size + at, lanes) for g in range(self.groups)
                        ]
                        for index, part in enumerate(_dealt(parts)):
                            output.store(first + at * self.groups + index * lanes, part)


def _dealt(parts: list[Val]) -> list[Val]:
    """The first lane of each vector, then the second of each, and so on."""
    count, lanes = len(parts), parts[0].lanes
    if lanes == 1:
        return parts
    while len(parts) > 1:
        parts = [
            concat(parts[i], parts[min(i + 1, len(parts) - 1)]) for i in range(0, len(parts), 2)
        ]
    picks = [i % count * lanes + i // count for i in range(count * lanes)]
    return [shuffle(parts[0], picks[i : i + lanes]) for i in range(0, len(picks), lanes)]


class Shuffle:
    name = "channel shuffle"

    def __init__(self, node: Node, groups: int, context: Context) -> None:
        self._groups, self._context = groups, context
        element = np.dtype(f"u{dtype_of(node).itemsize}")
        self._function = context.compile(Interleave(element, groups))

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch:
        shape = inputs[0] or ()
        pixels = math.prod(shape) // shape[1]
        tiles, per_tile = self._context.split(pixels, shape[1])
        arguments = InterleaveArguments(
            image=Ref.input(0),
            output=Ref.output(),
            pixels=pixels,
            per_tile=per_tile,
            group_size=shape[1] // self._groups,
        )
        return CpuLaunch([self._function.phase(tiles, arguments)])


def supports(node: Node) -> bool:
    """Whatever the layouts: fusion asks before they are chosen."""
    return (
        isinstance(node.form, ChannelShuffle)
        and 1 < node.form.groups <= _MOST_GROUPS
        and dtype_of(node) in SINGLE_OR_HALF
    )


def prepare(node: Node, context: Context) -> Shuffle | None:
    assert isinstance(node.form, ChannelShuffle)
    if not (lies_channels_last(node.input(0)) and lies_channels_last(node.output)):
        return None
    return Shuffle(node, node.form.groups, context)
