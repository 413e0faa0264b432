"""3×3 convolutions by Winograd's F(4×4, 3×3), exactly, with a quarter of the multiplications.

The transformed bytes and weights fit into int16. The weights are scaled to be whole, so a result
comes out 576 times too large, modulo 2**32. Multiplying by the inverse of 9 and shifting by six
bits undoes that for any sum that fits into the 26 bits that remain.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gerund.drivers.cpu.arguments import Arguments, Integer, Memory, Ref
from gerund.drivers.cpu.dsl import Pointer, Val
from gerund.drivers.cpu.kernel import Context, CpuLaunch
from gerund.drivers.cpu.kernels.matmul.integer_dots import WORD_DOT, byte_dot
from gerund.drivers.cpu.kernels.quantized.filters import Filters
from gerund.drivers.cpu.kernels.quantized.gather import ImageArguments, image_arguments
from gerund.drivers.cpu.kernels.quantized.panels import Panel, Rows, filters_per_panel, multiply
from gerund.drivers.cpu.kernels.quantized.results import (
    ResultArguments,
    Results,
    result_arguments,
)
from gerund.drivers.cpu.kernels.quantized.tiling import Tiling, plan_tiles
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import Array, DType, Shape
from gerund.graph.dtypes import FLOAT32, INT32
from gerund.ops.core.windows import Window
from gerund.plan.tasks import Sizes

# The sides of a patch of the output, and of the input that it reads.
_OUT, _IN = 4, 6
_POINTS = _IN * _IN
_INVERSE_OF_NINE = pow(9, -1, 1 << 32)
_LARGEST_SUM = (1 << 25) - 1

_HEIGHT = 4
# int16 between patches, so that the rows of a tile fall into different sets of the cache.
_SPARE = 32
_MOST_PATCHES = 28
_BLOCK_BYTES = 300 << 10
# With fewer channels the transforms cost what they save. With more, weights that are eight times
# as large take too long to read.
_CHANNELS = range(32, 385)
# A multiplication costs this much more than a direct one: it is of int16, and needs transforms.
_OVERHEAD = 1.7


def _to_points(d: Sequence[Val]) -> list[Val]:
    even, odd = d[4] - d[2] * 4, d[3] - d[1] * 4
    near, far = d[4] - d[2], (d[3] - d[1]) * 2
    first, last = (d[0] - d[2]) * 4 + near, (d[5] - d[3]) - far * 2
    return [first, even + odd, even - odd, near + far, near - far, last]


def _from_points(m: Sequence[Val]) -> list[Val]:
    a, b, c, d = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [m[0] + a + c, b + d * 2, a + c * 4, b + d * 8 + m[5] * 4]


def _filter_points(taps: Array) -> Array:
    """Along axis 1. `_from_points` makes up for the last being a quarter of its true size."""
    a, b, c = taps.swapaxes(0, 1)
    near, far = a + c, a + 4 * c
    return np.stack([6 * a, -4 * (near + b), -4 * (near - b), far + 2 * b, far - 2 * b, 6 * c], 1)


class WinogradArguments(Arguments):
    # Its windows are the patches.
    image: ImageArguments
    tiling: Tiling
    height: Integer
    width: Integer
    # [panel, point, step, filter]
    steps: Memory
    bias: Memory
    # A pixel of the padding.
    padding: Memory
    results: ResultArguments


@dataclass(frozen=True)
class MultiplyPatches:
    source: DType
    rounds: bool

    def emit(self, k: TileCode, a: WinogradArguments) -> None:
        width, channels = filters_per_panel(k.machine), a.image.channels
        _, first, count = a.tiling.block(k)
        # [patch, point, filter] and [patch, point, channel].
        sums = k.thread_scratch(INT32)
        points = (sums + _MOST_PATCHES * _POINTS * width).view(np.int16)
        stride = channels * _POINTS + _SPARE
        with k.when(a.tiling.is_new_block(k)):
            for patch in k.range(count):
                self._transform(k, a, first + patch, points + patch * stride)
        results, steps = Results(k, a.results, self.source, self.rounds), channels // 2
        for strip in a.tiling.own_strips(k):
            for point in k.range(_POINTS):
                weights = a.steps.of(INT32) + (strip * _POINTS + point) * steps * width
                rows = Rows(points + point * channels, stride)
                target = Rows(sums + point * width, _POINTS * width)
                panel = Panel(width, weights, steps, steps)
                multiply(k, WORD_DOT, (_HEIGHT, 1), count, rows, panel, target)
            for patch in k.range(count):
                _write(
                    k, a, results, sums + patch * (_POINTS * width), first + patch, strip * width
                )

    def _transform(self, k: TileCode, a: WinogradArguments, number: Val, target: Pointer) -> None:
        lanes, channels = 2 * k.lanes, a.image.channels
        image, top, left = a.image.corner(number)
        height, width = a.image.down.size, a.image.across.size
        pixels, half = k.stack(np.int64, _POINTS), k.stack(np.int16, _POINTS * lanes)
        for row in k.range(_IN):
            for column in k.range(_IN):
                y, x = top + row, left + column
                pixel = (
                    a.image.bytes.of(self.source) + ((image * height + y) * width + x) * channels
                )
                is_inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
                pixels[row * _IN + column] = pixel.where(
                    is_inside, a.padding.of(self.source)
                ).address
        for channel in k.range(0, channels, lanes):
            for row in k.range(_IN):
                sources = [Pointer.at(pixels[row * _IN + i], self.source) for i in range(_IN)]
                line = [source.load(channel, lanes).to(np.int16) for source in sources]
                for i, value in enumerate(_to_points(line)):
                    half.store((row + i * _IN) * lanes, value)
            for column in k.range(_IN):
                line = [half.load((column * _IN + i) * lanes, lanes) for i in range(_IN)]
                for i, value in enumerate(_to_points(line)):
                    target.store((column + i * _IN) * channels + channel, value)


def _write(
    k: TileCode, a: WinogradArguments, results: Results, sums: Pointer, number: Val, channel: Val
) -> None:
    """Transforms a patch's sums in place, and writes the pixels that lie inside the output."""
    width = filters_per_panel(k.machine)

    def transform(line: Pointer, apart: int) -> None:
        for i, value in enumerate(
            _from_points([line.load(i * apart, k.lanes) for i in range(_IN)])
        ):
            line.store(i * apart, value)

    for at in k.range(0, _IN * width, k.lanes):
        transform(sums + at, _IN * width)
    for y in k.range(_OUT):
        for column in range(0, width, k.lanes):
            transform(sums + y * (_IN * width) + column, width)
    image, top, left = a.image.corner(number)
    top, left = top + a.image.down.begin, left + a.image.across.begin
    bias = a.bias.of(INT32) + channel
    for adds in results.variants():
        write = results.writer([channel + i for i in range(0, width, k.lanes)], k.lanes, adds)
        for y in k.range((a.height - top).at_most(_OUT)):
            for x in k.range((a.width - left).at_most(_OUT)):
                totals = []
                for i in range(0, width, k.lanes):
                    scaled = sums.load((y * _IN + x) * width + i, k.lanes)
                    total = (scaled * _INVERSE_OF_NINE >> 6) + bias.load(i, k.lanes)
                    totals.append(total.to(FLOAT32))
                pixel = (image * a.height + top + y) * a.width + left + x
                write(totals, pixel)


class Winograd:
    name = "winograd"

    def __init__(self, filters: Filters, context: Context) -> None:
        self._filters, self._context = filters, context
        form, width = filters.form, filters_per_panel(context.machine)
        source = form.source
        self._steps = filters.pack(context, ("points", width), lambda: _arrange(filters, width))
        self._bias = filters.pack(
            context, "bias", lambda: filters.bias(source.zero, filters.centred().sum(1, INT32))
        )
        self._padding = filters.pack_padding(context)
        self._results = result_arguments(filters.pack_scaling(context), form.result, form.residual)
        self._function = context.compile(MultiplyPatches(source.dtype, form.result is not None))

    def launch(self, image: Sizes, window: Window) -> CpuLaunch:
        filters, width = self._filters, filters_per_panel(self._context.machine)
        down, across = (-(-size // _OUT) for size in window.output)
        patches = window._replace(strides=(_OUT, _OUT), output=(down, across))
        patch_bytes = 2 * (_POINTS * filters.channels + _SPARE)
        block = min(_BLOCK_BYTES // patch_bytes & -_HEIGHT, _MOST_PATCHES)
        rows, cost = image[0] * down * across, _POINTS * filters.channels * filters.count
        tiles, tiling = plan_tiles(
            self._context, 1, rows, block, _HEIGHT, filters.count // width, cost
        )
        arguments = WinogradArguments(
            image=image_arguments(filters, image, patches),
            tiling=tiling,
            height=window.output[0],
            width=window.output[1],
            steps=Ref.packed(self._steps),
            bias=Ref.packed(self._bias),
            padding=Ref.packed(self._padding),
            results=self._results,
        )
        thread_bytes = _MOST_PATCHES * _POINTS * width * INT32.itemsize + block * patch_bytes
        return CpuLaunch([self._function.phase(tiles, arguments)], thread_bytes=thread_bytes)


def _arrange(filters: Filters, width: int) -> Array:
    pairs = filters.centred().view(INT32).reshape(-1, width, 9, filters.channels // 2)
    taps = np.ascontiguousarray(pairs.transpose(0, 2, 3, 1)).view(np.int16)
    lines = _filter_points(taps.reshape(len(taps), 3, -1))
    return _filter_points(lines.reshape(len(taps) * _IN, 3, -1))


def suits_winograd(filters: Filters, output: Shape, context: Context) -> bool:
    machine = context.machine
    dot = byte_dot(machine)
    sizes = [size for size in output[2:] if isinstance(size, int)]
    direct, points = np.prod([3 * n for n in sizes]), np.prod([-(-n // _OUT) * _IN for n in sizes])
    if (
        (dot and not dot.may_saturate)
        or (filters.kernel, filters.strides, filters.dilations) != ((3, 3), (1, 1), (1, 1))
        or filters.groups > 1
        or filters.channels not in _CHANNELS
        or filters.channels % (2 * machine.lanes)
        or filters.count % filters_per_panel(machine)
        or (len(sizes) == 2 and (points * _OVERHEAD > direct or points < 8 * _POINTS))
    ):
        return False

    def is_exact() -> Array:
        largest = 255 * int(np.abs(filters.centred()).sum(1, INT32).max())
        return np.array([filters.fit_int8 and largest <= _LARGEST_SUM])

    return bool(filters.pack(context, "suits winograd", is_exact)[0])
