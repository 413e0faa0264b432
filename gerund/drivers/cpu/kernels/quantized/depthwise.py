"""Depthwise convolutions of bytes: vectors along the channels, and several taps at a time.

A tile first lists where each tap of its pixels lies, so strides, dilations and padding cost the
sums nothing.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from gerund.drivers.cpu.arguments import Arguments, Memory, Ref
from gerund.drivers.cpu.dsl import Pointer, Val, Variable, select, shuffle
from gerund.drivers.cpu.kernel import Context, CpuLaunch
from gerund.drivers.cpu.kernels.matmul.integer_dots import PAIR_SUMS, WORD_DOT, Dot, byte_dot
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
# Four vectors of AVX2, which AVX-512 takes for too few channels to fill four of its own.
_NARROW_RUN = 32
_UNSIGNED = np.dtype(np.uint8)


class DepthwiseArguments(Arguments):
    image: ImageArguments
    # Its rows are the pixels of the output, and its strips the runs of channels.
    tiling: Tiling
    # [run, step of taps, channel], with the bias before the first step.
    weights: Memory
    # [2, tap]: how far down and across a window each tap lies.
    taps: Memory
    # A pixel of the padding.
    padding: Memory
    results: ResultArguments


@dataclass(frozen=True)
class WeighWindows:
    # A step is the two or four taps that it multiplies at once.
    dot: Dot
    source: DType
    rounds: bool
    # The channels in a run: four vectors, whole or half, one vector or one. The last run may
    # overlap another.
    width: int

    def emit(self, k: TileCode, a: DepthwiseArguments) -> None:
        _, first, count = a.tiling.block(k)
        taps = a.image.down.kernel * a.image.across.kernel
        steps, listed = taps.ceil_div(self.dot.step), taps.ceil_div(_LISTED) * _LISTED
        addresses = k.thread_scratch(INT64)
        with k.when(a.tiling.is_new_block(k)):
            _list_taps(k, a, addresses, listed, first, count)
        lanes = self.width // 4 if self.width > k.lanes else self.width
        results = Results(k, a.results, self.source, self.rounds)
        columns = range(0, self.width, lanes)
        for run in a.tiling.own_strips(k):
            channel = (run * self.width).at_most(a.image.channels - self.width)
            weights = a.weights.of(INT32) + run * (steps + 1) * self.width
            order = _order(self.width, k.machine)
            write = results.writer([channel + i for i in columns], lanes, order=order)
            for start in k.range(0, count, _ABREAST):
                pixels = [(start + i).at_most(count - 1) for i in range(_ABREAST)]
                sums = [[k.variable(weights.load(i, lanes)) for i in columns] for _ in pixels]
                for step in k.range(steps):
                    factors = weights.load((step + 1) * self.width, self.width)
                    for pixel, totals in zip(pixels, sums, strict=True):
                        places = addresses + (pixel * listed + self.dot.step * step)
                        self._add_step(k, places, channel, factors, totals)
                for pixel, totals in zip(pixels, sums, strict=True):
                    write([total.value.to(FLOAT32) for total in totals], first + pixel)

    def _add_step(
        self, k: TileCode, addresses: Pointer, channel: Val, factors: Val, sums: list[Variable]
    ) -> None:
        """Each lane of `factors` holds a channel's weights for these taps."""
        sign = shift_between(self.source, _UNSIGNED)
        places = [Pointer.at(addresses[i], _UNSIGNED) for i in range(self.dot.step)]
        taps = [place.load(channel, self.width) ^ sign for place in places]
        if _order(self.width, k.machine):
            for total, value, factor in zip(sums, _by_channel(taps), _cut(factors, 4), strict=True):
                total.value = self.dot.emit(k, value, factor, total.value)
            return
        for half, tap in enumerate(taps):
            weights = shuffle(factors.view(np.int16), range(half, 2 * self.width, 2))
            products = tap.to(np.int16).to(INT32) * weights.to(INT32)
            for total, product in zip(sums, _cut(products, len(sums)), strict=True):
                total.value += product


def _cut(whole: Val, count: int) -> list[Val]:
    lanes = whole.lanes // count
    return (
        [shuffle(whole, range(i * lanes, (i + 1) * lanes)) for i in range(count)]
        if count > 1
        else [whole]
    )


def _by_channel(taps: list[Val]) -> list[Val]:
    """Four vectors, in each lane of which a channel has two taps as int16, or four as bytes."""
    halves = _unpack(*taps[:2])
    if len(taps) == 2:
        pairs = [(half, half.like(0)) for half in halves]
    else:
        both = zip(halves, _unpack(*taps[2:]), strict=True)
        pairs = [(a.view(np.int16), b.view(np.int16)) for a, b in both]
    return [x.view(INT32) for pair in pairs for x in _unpack(*pair)]


def _unpack(a: Val, b: Val) -> list[Val]:
    """Interleaves elements within each 16 bytes, which x86 does in one instruction."""
    upper = 8 // a.dtype.itemsize
    return [
        shuffle(a, (i + n for i in range(a.lanes) if i & upper == half for n in (0, a.lanes)), b)
        for half in (0, upper)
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
        form, machine = filters.form, context.machine
        self._width = width = _run_width(filters.total, machine)
        order, dot = tuple(_order(width, machine) or range(width)), _choose_dot(filters, machine)
        arrange = partial(_arrange, filters, order, dot)
        self._weights = filters.pack(context, ("taps", order, dot), arrange)
        window = ("window", filters.kernel, filters.dilations)
        self._taps = context.pack(window, (), lambda: _places(filters))
        self._padding = filters.pack_padding(context)
        self._results = result_arguments(filters.pack_scaling(context), form.result)
        self._function = context.compile(
            WeighWindows(dot, form.source.dtype, form.result is not None, width)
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


def _run_width(channels: int, machine: Machine) -> int:
    widths = (4 * machine.lanes, min(4 * machine.lanes, _NARROW_RUN), machine.lanes, 1)
    return next(width for width in widths if width <= channels)


def _choose_dot(filters: Filters, machine: Machine) -> Dot:
    """Bytes, where VNNI can take them."""
    dot = byte_dot(machine)
    is_unpacked = _order(_run_width(filters.total, machine), machine)
    return dot if dot and dot.intrinsic and is_unpacked and filters.fit_int8 else WORD_DOT


def _arrange(filters: Filters, order: Sizes, dot: Dot) -> Array:
    source, weights, width = filters.form.source, filters.centred(), len(order)
    zero = source.zero + shift_between(source.dtype, _UNSIGNED)
    steps = np.pad(weights.astype(dot.right), ((0, 0), (0, -filters.depth % dot.step))).view(INT32)
    rows = np.column_stack([filters.bias(zero, weights.sum(1, INT32)), steps])
    starts = np.arange(0, filters.total, width).clip(max=filters.total - width)
    runs: Array = rows[np.add.outer(starts, order)]
    return runs.swapaxes(1, 2)


def _places(filters: Filters) -> Array:
    kernel, dilations = (1, *filters.kernel)[-2:], (1, *filters.dilations)[-2:]
    places = np.indices(kernel, INT64).reshape(2, -1) * np.array(dilations)[:, None]
    return np.pad(places, ((0, 0), (0, -filters.depth % _LISTED)))
