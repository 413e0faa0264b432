"""Depthwise convolutions of bytes: vectors along the channels, and two taps in a multiplication.

A tile first lists where each tap of its pixels lies, so strides, dilations and padding cost the
sums nothing.
"""

import math
from dataclasses import dataclass

import numpy as np

from gerund.drivers.cpu.arguments import Arguments, Memory, Ref
from gerund.drivers.cpu.dsl import Pointer, Val, Variable, select, shuffle
from gerund.drivers.cpu.kernel import Context, CpuLaunch
from gerund.drivers.cpu.kernels.matmul.integer_dots import PAIR_SUMS, WORD_DOT
from gerund.drivers.cpu.kernels.quantized.filters import Filters
from gerund.drivers.cpu.kernels.quantized.gather import (
    ImageArguments,
    image_arguments,
    shift_between,
)
from gerund.drivers.cpu.kernels.quantized.results import (
    ResultArguments,
    Results,
    result_arguments,
)
from gerund.drivers.cpu.kernels.quantized.tiling import Tiling, plan_tiles
from gerund.drivers.cpu.machine import Machine
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import Array, DType
from gerund.graph.dtypes import FLOAT32, INT32, INT64
from gerund.ops.core.windows import Window
from gerund.plan.tasks import Sizes

MOST_TAPS = 256
# The most pixels in a tile, and the taps that are listed at a time.
_PIXELS, _LISTED = 64, 4
# The pixels in a register tile. With one, each would wait for the rounding of the last.
_ABREAST = 2
# A tap takes about as long as so many multiplications of a product.
_COST = 4
_UNSIGNED = np.dtype(np.uint8)


class DepthwiseArguments(Arguments):
    image: ImageArguments
    # Its rows are the pixels of the output, and its strips the runs of channels.
    tiling: Tiling
    # [run, pair of taps, channel], with the bias before the first pair.
    weights: Memory
    # [2, tap]: how far down and across a window each tap lies.
    taps: Memory
    # A pixel of the padding.
    padding: Memory
    results: ResultArguments


@dataclass(frozen=True)
class WeighWindows:
    source: DType
    rounds: bool
    # The channels in a run: four vectors, one vector or one. The last run may overlap another.
    width: int

    def emit(self, k: TileCode, a: DepthwiseArguments) -> None:
        _, first, count = a.tiling.block(k)
        taps = a.image.down.kernel * a.image.across.kernel
        pairs, listed = taps.ceil_div(2), taps.ceil_div(_LISTED) * _LISTED
        addresses = k.thread_scratch(INT64)
        with k.when(a.tiling.is_new_block(k)):
            _list_taps(k, a, addresses, listed, first, count)
        lanes, results = min(self.width, k.lanes), Results(k, a.results, self.source, self.rounds)
        columns = range(0, self.width, lanes)
        for run in a.tiling.own_strips(k):
            channel = (run * self.width).at_most(a.image.channels - self.width)
            weights = a.weights.of(INT32) + run * (pairs + 1) * self.width
            order = _order(self.width, k.machine)
            write = results.writer([channel + i for i in columns], lanes, order=order)
            for start in k.range(0, count, _ABREAST):
                pixels = [(start + i).at_most(count - 1) for i in range(_ABREAST)]
                sums = [[k.variable(weights.load(i, lanes)) for i in columns] for _ in pixels]
                for pair in k.range(pairs):
                    factors = weights.load((pair + 1) * self.width, self.width)
                    for pixel, totals in zip(pixels, sums, strict=True):
                        self._add_pair(
                            k, addresses + pixel * listed + 2 * pair, channel, factors, totals
                        )
                for pixel, totals in zip(pixels, sums, strict=True):
                    write([total.value.to(FLOAT32) for total in totals], first + pixel)

    def _add_pair(
        self,
        k: TileCode,
        addresses: Pointer,
        channel: Val,
        pairs: Val,
        sums: list[Variable],
    ) -> None:
        """Each lane of `pairs` holds a channel's two weights, as int16."""
        sign = shift_between(self.source, _UNSIGNED)
        taps = [Pointer.at(addresses[i], _UNSIGNED) + channel for i in range(2)]
        if _order(self.width, k.machine):
            halves = _unpack(*(tap.load(0, self.width) ^ sign for tap in taps))
            values = [x.view(INT32) for half in halves for x in _unpack(half, half.like(0))]
            for total, value, factor in zip(sums, values, _cut(pairs, 4), strict=True):
                total.value = WORD_DOT.emit(k, value, factor, total.value)
            return
        for half, tap in enumerate(taps):
            words = (tap.load(0, self.width) ^ sign).to(np.int16)
            weights = shuffle(pairs.view(np.int16), range(half, 2 * self.width, 2))
            products = words.to(INT32) * weights.to(INT32)
            for total, product in zip(sums, _cut(products, len(sums)), strict=True):
                total.value += product


def _cut(whole: Val, count: int) -> list[Val]:
    lanes = whole.lanes // count
    return (
        [shuffle(whole, range(i * lanes, (i + 1) * lanes)) for i in range(count)]
        if count > 1
        else [whole]
    )


def _unpack(a: Val, b: Val) -> list[Val]:
    """Interleaves bytes within each 16 of them, which x86 does in one instruction."""
    return [
        shuffle(a, (i + n for i in range(a.lanes) if i & 8 == half for n in (0, a.lanes)), b)
        for half in (0, 8)
    ]


def _order(width: int, machine: Machine) -> list[int]:
    """The channels of a run as unpacking mixes them. Empty where taps are taken one by one."""
    if width <= machine.lanes or not machine.has(PAIR_SUMS[machine.lanes][0]):
        return []
    return list(map(int, np.arange(width).reshape(-1, 4, 4).swapaxes(0, 1).flat))


def _list_taps(
    k: TileCode, a: DepthwiseArguments, addresses: Pointer, listed: Val, first: Val, count: Val
) -> None:
    """Fills [pixel, tap]."""
    down, across, channels = a.image.down, a.image.across, a.image.channels
    padding, taps = a.padding.of(_UNSIGNED).address, a.taps.of(INT64)
    done = k.variable(0)
    with k.loop(lambda: done.value < count):
        start = done.value
        in_line = (across.output - (first + start) % across.output).at_most(count - start)
        image, top, left = a.image.corner(first + start)
        for tap in k.range(0, listed, _LISTED):
            y, x = taps.load(tap, _LISTED) + top, taps.load(listed + tap, _LISTED) + left
            offset = ((y + image * down.size) * across.size + x) * channels
            address = k.variable(offset + a.image.bytes.of(_UNSIGNED).address)
            # No column lies inside a line of the padding.
            end, column = select((y >= 0) & (y < down.size), across.size, 0), k.variable(x)
            for pixel in k.range(start, start + in_line):
                is_inside = (column.value >= 0) & (column.value < end)
                addresses.store(pixel * listed + tap, select(is_inside, address.value, padding))
                address.value += across.stride * channels
                column.value += across.stride
        done.value = start + in_line


class Depthwise:
    name = "depthwise"

    def __init__(self, filters: Filters, context: Context) -> None:
        self._filters, self._context = filters, context
        form, lanes = filters.form, context.machine.lanes
        self._width = width = next(n for n in (4 * lanes, lanes, 1) if n <= filters.total)
        order = tuple(_order(width, context.machine) or range(width))
        self._weights = filters.pack(context, ("taps", order), lambda: _arrange(filters, order))
        window = ("window", filters.kernel, filters.dilations)
        self._taps = context.pack(window, (), lambda: _places(filters))
        self._padding = filters.pack_padding(context)
        self._results = result_arguments(filters.pack_scaling(context), form.result)
        self._function = context.compile(
            WeighWindows(form.source.dtype, form.result is not None, width)
        )

    def launch(self, image: Sizes, window: Window) -> CpuLaunch:
        filters, pixels = self._filters, image[0] * math.prod(window.output)
        runs, cost = -(-filters.total // self._width), filters.total * filters.depth * _COST
        tiles, tiling = plan_tiles(self._context, 1, pixels, _PIXELS, _ABREAST, runs, cost)
        arguments = DepthwiseArguments(
            image=image_arguments(filters, image, window),
            tiling=tiling,
            weights=Ref.packed(self._weights),
            taps=Ref.packed(self._taps),
            padding=Ref.packed(self._padding),
            results=self._results,
        )
        thread_bytes = _PIXELS * self._taps[0].nbytes
        return CpuLaunch([self._function.phase(tiles, arguments)], thread_bytes=thread_bytes)


def _arrange(filters: Filters, order: Sizes) -> Array:
    source, weights, width = filters.form.source, filters.centred(), len(order)
    zero = source.zero + shift_between(source.dtype, _UNSIGNED)
    pairs = np.pad(weights, ((0, 0), (0, filters.depth % 2))).view(INT32)
    rows = np.column_stack([filters.bias(zero, weights.sum(1, INT32)), pairs])
    starts = np.arange(0, filters.total, width).clip(max=filters.total - width)
    runs: Array = rows[np.add.outer(starts, order)]
    return runs.swapaxes(1, 2)


def _places(filters: Filters) -> Array:
    kernel, dilations = (1, *filters.kernel)[-2:], (1, *filters.dilations)[-2:]
    places = np.indices(kernel, INT64).reshape(2, -1) * np.array(dilations)[:, None]
    return np.pad(places, ((0, 0), (0, -filters.depth % _LISTED)))
