"""Weights as panels of steps, and the exact product of rows with such a panel.

A step is a 32-bit element of each row, four bytes or two int16, times as many weights of each of
the panel's filters.

x86 without VNNI multiplies bytes fastest with `pmaddubsw`, which adds two products in int16 and
can saturate if the two weights add up to more than 128 in size. Weights are known at load, so such
a step is rewritten. Since `x * w == (255 - x) * -w + 255 * w`, a lane can invert one byte of the
pair and negate its weight, which then offsets its neighbour. A vector of masks says which lanes
do. The filters in one lane share it, and where one needs what would make another saturate, the
step is taken twice, with one weight of each pair at a time.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gerund.drivers.cpu.dsl import Pointer, Val
from gerund.drivers.cpu.kernels.matmul.integer_dots import Dot
from gerund.drivers.cpu.kernels.matmul.microkernel import pinned, prefetch_lines
from gerund.drivers.cpu.machine import Machine
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import Array
from gerund.graph.dtypes import INT32

# The plain steps of a panel come in twos.
UNROLL = 2
# So many tiles prefetch every line of the next panel between them.
_FEWEST_TILES = 2


def filters_per_panel(machine: Machine) -> int:
    """The most."""
    return machine.registers // 8 * machine.lanes


def fitting_width(machine: Machine, filters: int) -> int:
    """The width of panel that multiplies the fewest columns, and else the wider.

    One vector is only for filters that fit into it, since its tile has too few sums.
    """
    if filters <= machine.lanes:
        return machine.lanes
    widths = range(filters_per_panel(machine), machine.lanes, -machine.lanes)
    # Each width is a kernel to compile, so a narrower one must save a tenth.
    padded = {width: filters + -filters % width for width in widths}
    return min(widths, key=lambda width: padded[width] * (10 if width == widths[0] else 11))


class Schedule(NamedTuple):
    # int32, for one panel after another: its plain steps, and then the others, each with its masks.
    words: Array
    # int32 [step]: the offset in a row of the bytes that a step takes.
    places: Array
    # int32 [panel, 4]: its first word, its first step, how many are plain, and how many there are.
    panels: Array
    # To be added to each filter's sum.
    corrections: Array


def schedule(weights: Array, dot: Dot, width: int, lanes: int) -> Schedule:
    """Lays out int16 [filter, depth], whose filters fill whole panels."""
    filters, depth = weights.shape
    padded = np.zeros((filters, depth + -depth % (dot.step * UNROLL)), dot.right)
    padded[:, :depth] = weights
    panels, count = filters // width, padded.shape[1] // dot.step
    steps = padded.view(INT32).reshape(panels, width, count).swapaxes(1, 2).reshape(-1, width)
    steps = np.ascontiguousarray(steps)
    numbers, masks = np.arange(len(steps)), np.zeros((len(steps), lanes), INT32)
    corrections = np.zeros((panels, width), np.int64)
    if dot.may_saturate:
        steps, numbers, masks = _rewrite(steps, lanes, corrections)
    inverts = masks.any(1)
    order = np.lexsort((numbers, inverts, numbers // count))
    totals = np.bincount(numbers // count)
    plain = np.bincount(numbers // count, ~inverts).astype(np.int64) & -UNROLL
    firsts, sizes = totals.cumsum() - totals, totals * width + (totals - plain) * lanes
    vectors = np.hstack([steps, masks])[order].reshape(len(steps), -1, lanes)
    is_kept = np.ones(vectors.shape[:2], bool)
    is_kept[:, -1] = np.arange(len(steps)) >= np.repeat(firsts + plain, totals)
    table = np.stack([sizes.cumsum() - sizes, firsts, plain, totals], 1).astype(INT32)
    places = (numbers[order] % count * 4).astype(INT32)
    words = vectors.reshape(-1, lanes).compress(is_kept.ravel(), 0).ravel()
    return Schedule(words, places, table, corrections.ravel())


def _rewrite(steps: Array, lanes: int, corrections: Array) -> tuple[Array, Array, Array]:
    """Steps that cannot saturate, which of `steps` each stands for, and each one's masks.

    `corrections` is [panel, filter], and is added to.
    """
    width, pairs = steps.shape[1], steps.view(np.int16)
    # The low byte plus the high one.
    (chosen,) = np.nonzero(np.abs((pairs << 8 >> 8) + (pairs >> 8)).max(1) > 128)
    # [step, vector, lane and pair]
    pairs = pairs[chosen].reshape(len(chosen), width // lanes, 2 * lanes)
    first, second = pairs << 8 >> 8, pairs >> 8
    risky = (np.abs(first + second) > 128).any(1)
    stuck = ((np.abs(first - second) > 128) | (second == -128)).any(1)
    splits = (risky & stuck).any(1)
    inverts = risky & ~splits[:, None]
    negated = second * inverts[:, None]
    shifts = (negated[..., ::2] + negated[..., 1::2]).reshape(-1, width).astype(np.int64)
    panels, starts = np.unique(chosen // (len(steps) // len(corrections)), return_index=True)
    corrections[panels] += 255 * np.add.reduceat(shifts, starts)
    rest = (second[splits] << 8).view(INT32).reshape(-1, width)
    second[splits] = 0
    steps[chosen] = (first & 0xFF | (second - 2 * negated) << 8).view(INT32).reshape(-1, width)
    masks = np.zeros((len(steps) + len(rest), lanes), INT32)
    masks[chosen] = (inverts * np.uint16(0xFF << 8)).view(INT32)
    numbers = np.concatenate([np.arange(len(steps)), chosen[splits]])
    return np.concatenate([steps, rest]), numbers, masks


class Panel(NamedTuple):
    width: int
    words: Pointer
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
    width = panel.width
    # The tiles share the fetching of the weights that come next.
    rewritten = panel.words + panel.plain * width
    ahead = k.variable((rewritten + (panel.length - panel.plain) * (width + k.lanes)).address)
    pass_bytes = UNROLL * width * INT32.itemsize
    pace = k.index(pass_bytes).ceil_div((count // heights[0]).at_least(1))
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

        def step(number: Val, words: Pointer, inverts: bool) -> None:
            offset = panel.places[number] if panel.places else 4 * number
            right = [words.load(column, k.lanes) for column in columns]
            for start, row in zip(starts, totals, strict=True):
                left = (start + offset).view(INT32)[0].splat(k.lanes)
                if inverts:
                    left ^= words.load(width, k.lanes)
                for total, vector in zip(row, right, strict=True):
                    total.value = dot.emit(k, left, vector, total.value)

        def fetch() -> None:
            prefetch_lines(ahead.value, pass_bytes // _FEWEST_TILES)
            ahead.value += pace

        for number in k.range(0, panel.plain, UNROLL):
            fetch()
            for copy in range(UNROLL):
                step(number + copy, panel.words + (number + copy) * width, False)
        for number in k.range(panel.plain, panel.length) if panel.places else ():
            fetch()
            step(number, rewritten + (number - panel.plain) * (width + k.lanes), True)
        for row in totals:
            for column, total in zip(columns, row, strict=True):
                Pointer.at(target.value, INT32).store(column, total.value)
            target.value += sums.stride * INT32.itemsize
        left_over.value -= height

    for height in heights:
        with k.loop(lambda: left_over.value >= height):  # noqa: B023
            tile(height)
