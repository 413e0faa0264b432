"""Weights as panels of steps, and the exact product of rows with such a panel.

A step is a 32-bit element of each row, four bytes or two int16, times as many weights of each of
the panel's filters.

x86 without VNNI multiplies bytes fastest with `pmaddubsw`, which adds two products in int16 and
can saturate if the two weights add up to more than 128 in size. Weights are known at load, so such
a step is rewritten. Since `x * w == (255 - x) * -w + 255 * w`, it can invert one byte of the pair
and negate its weights, which then offset their neighbours. Where that would make another filter
saturate, the step is taken twice, with one weight of each pair at a time.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gerund.drivers.cpu.dsl import Pointer, Val
from gerund.drivers.cpu.kernels.matmul.integer_dots import Dot
from gerund.drivers.cpu.kernels.matmul.microkernel import pinned
from gerund.drivers.cpu.machine import Machine
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import Array
from gerund.graph.dtypes import INT32

# The plain steps of a panel come in twos.
UNROLL = 2


def filters_per_panel(machine: Machine) -> int:
    return machine.registers // 8 * machine.lanes


class Schedule(NamedTuple):
    # int32 [step, filter], for one panel after another.
    steps: Array
    # int32 [step, 2]: the offset in a row of the bytes that a step takes, and those it inverts.
    places: Array
    # int32 [panel, 3]: its first step, how many are plain, and how many there are.
    panels: Array
    # To be added to each filter's sum.
    corrections: Array


def schedule(weights: Array, dot: Dot, width: int) -> Schedule:
    """Lays out int16 [filter, depth], whose filters fill whole panels."""
    filters, depth = weights.shape
    padded = np.zeros((filters, depth + -depth % (dot.step * UNROLL)), dot.right)
    padded[:, :depth] = weights
    panels, count = filters // width, padded.shape[1] // dot.step
    steps = padded.view(INT32).reshape(panels, width, count).swapaxes(1, 2).reshape(-1, width)
    steps = np.ascontiguousarray(steps)
    numbers, masks = np.arange(len(steps)), np.zeros(len(steps), INT32)
    corrections = np.zeros((panels, width), np.int64)
    if dot.may_saturate:
        pairs = padded.view(np.int16)
        # The low byte plus the high one.
        risky = np.abs((pairs << 8 >> 8) + (pairs >> 8)).reshape(panels, width, -1).max(1) > 128
        steps, numbers, masks = _rewrite(steps, risky.reshape(-1, 2), corrections)
        order = np.lexsort((numbers, masks != 0, numbers // count))
        steps, numbers, masks = steps[order], numbers[order], masks[order]
    totals = np.bincount(numbers // count)
    plain = np.bincount(numbers // count, masks == 0).astype(np.int64) & -UNROLL
    places = np.stack([numbers % count * 4, masks], 1).astype(INT32)
    table = np.stack([totals.cumsum() - totals, plain, totals], 1).astype(INT32)
    return Schedule(steps, places, table, corrections.ravel())


def _rewrite(steps: Array, risky: Array, corrections: Array) -> tuple[Array, Array, Array]:
    """Steps that cannot saturate, which of `steps` each stands for, and the bytes it inverts.

    `risky` is [step, pair]. `corrections` is [panel, filter], and is added to.
    """
    (chosen,) = np.nonzero(risky[:, 0] | risky[:, 1])
    pairs = steps[chosen].view(np.int8).reshape(len(chosen), steps.shape[1], 2, 2)
    first, second = pairs[..., 0].astype(np.int16), pairs[..., 1].astype(np.int16)
    stuck = ((np.abs(first - second) > 128) | (second == -128)).any(1)
    splits = (risky[chosen] & stuck).any(1)
    inverts = risky[chosen] & ~splits[:, None]
    negated = second * inverts[:, None]
    panels = chosen // (len(steps) // len(corrections))
    np.add.at(corrections, panels, 255 * (negated[..., 0] + negated[..., 1]).astype(np.int64))
    pairs[..., 1] = second - 2 * negated
    rest = pairs[splits]
    rest[..., 0] = pairs[splits, ..., 1] = 0
    steps[chosen] = pairs.view(np.int16)[..., 0].view(INT32)[..., 0]
    masks = np.zeros(len(steps) + len(rest), np.uint32)
    masks[chosen] = inverts @ np.array([0xFF << 8, 0xFF << 24], np.uint32)
    extra = rest.view(np.int16)[..., 0].view(INT32)[..., 0]
    numbers = np.concatenate([np.arange(len(steps)), chosen[splits]])
    return np.concatenate([steps, extra]), numbers, masks.view(INT32)


class Panel(NamedTuple):
    steps: Pointer
    plain: Val
    length: Val
    # Only for a `Dot` that may saturate. Otherwise the steps are in order, and all plain.
    places: Pointer | None = None
    # What each filter's sums start from.
    bias: Pointer | None = None


class Rows(NamedTuple):
    start: Pointer
    # In elements.
    stride: int | Val


def multiply(
    k: TileCode, dot: Dot, heights: Sequence[int], count: Val, rows: Rows, panel: Panel, sums: Rows
) -> None:
    """Store the products of `count` rows, in register tiles of the given heights down to 1."""
    width = filters_per_panel(k.machine)
    # The tiles share the fetching of the weights that come next.
    ahead = k.variable((panel.steps + panel.length * width).address)
    pace = k.index(UNROLL * width * INT32.itemsize).ceil_div((count // heights[0]).at_least(1))
    left_over = k.variable(count)
    source, target = k.variable(rows.start.address), k.variable(sums.start.address)
    columns = range(0, width, k.lanes)

    def tile(height: int) -> None:
        starts = []
        for _ in range(height):
            starts.append(Pointer.at(pinned(source.value), np.uint8))
            source.value = starts[-1].address + rows.stride * rows.start.dtype.itemsize
        first = [panel.bias.load(i, k.lanes) if panel.bias else k.zeros(0, INT32) for i in columns]
        totals = [list(map(k.variable, first)) for _ in starts]

        def step(number: Val, inverts: bool) -> None:
            offset = panel.places[2 * number] if panel.places else 4 * number
            right = [panel.steps.load(number * width + column, k.lanes) for column in columns]
            for start, row in zip(starts, totals, strict=True):
                left = (start + offset).view(INT32)[0].splat(k.lanes)
                if inverts and panel.places:
                    left = pinned(left) ^ panel.places[2 * number + 1]
                for total, vector in zip(row, right, strict=True):
                    total.value = dot.emit(k, left, vector, total.value)

        for number in k.range(0, panel.plain, UNROLL):
            Pointer.at(ahead.value, np.uint8).prefetch(0, locality=2)
            ahead.value += pace
            for copy in range(UNROLL):
                step(number + copy, False)
        for number in k.range(panel.plain, panel.length) if panel.places else ():
            step(number, True)
        for row in totals:
            for column, total in zip(columns, row, strict=True):
                Pointer.at(target.value, INT32).store(column, total.value)
            target.value += sums.stride * INT32.itemsize
        left_over.value -= height

    for height in heights:
        with k.loop(lambda: left_over.value >= height):  # noqa: B023
            tile(height)
