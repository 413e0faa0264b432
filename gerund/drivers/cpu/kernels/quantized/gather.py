"""Copies the windows of a channels-last image into rows, in the type that a `Dot` takes."""

import numpy as np

from gerund.drivers.cpu.arguments import Arguments, Integer, Memory, Ref
from gerund.drivers.cpu.dsl import Pointer, Val, select
from gerund.drivers.cpu.kernels.quantized.filters import Filters
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import DType
from gerund.ops.core.windows import Window
from gerund.plan.tasks import Sizes

# Elements copied at a time. So many may be written past the last row.
CHUNK = 32


class Axis(Arguments):
    size: Integer
    kernel: Integer
    stride: Integer
    dilation: Integer
    begin: Integer
    output: Integer


class ImageArguments(Arguments):
    bytes: Memory
    size: Integer
    channels: Integer
    zero: Integer
    down: Axis
    across: Axis

    def corner(self, number: Val) -> tuple[Val, Val, Val]:
        """A window's image and where it starts in that, which may be in the padding."""
        line, x = divmod(number, self.across.output)
        image, y = divmod(line, self.down.output)
        down, across = self.down, self.across
        return image, y * down.stride - down.begin, x * across.stride - across.begin


def image_arguments(filters: Filters, image: Sizes, window: Window) -> ImageArguments:
    """An image with one axis counts as a single line."""
    axes = [Axis(size=1, kernel=1, stride=1, dilation=1, begin=0, output=1)]
    size = image[0] * image[1]
    for length, kernel, stride, dilation, begin, _, output in zip(image[2:], *window, strict=True):
        size *= length
        axes.append(
            Axis(
                size=length,
                kernel=kernel,
                stride=stride,
                dilation=dilation,
                begin=begin,
                output=output,
            )
        )
    return ImageArguments(
        bytes=Ref.input(0),
        size=size,
        channels=image[1],
        zero=filters.form.source.zero,
        down=axes[-2],
        across=axes[-1],
    )


def shift_between(source: DType, staged: DType) -> int:
    """What staging adds to a byte to fit it into a type of the other sign."""
    return 0 if staged.itemsize > 1 else int(np.iinfo(staged).min - np.iinfo(source).min)


class Gather:
    """Rows are [tap, channel] with no gaps, and take `channels` from `first_channel` on."""

    def __init__(
        self, k: TileCode, a: ImageArguments, source: DType, first_channel: Val, channels: Val
    ) -> None:
        self._k, self._a, self._bytes = k, a, a.bytes.of(source)
        self._first_channel, self._channels = first_channel, channels

    def rows(self, target: Pointer, first: Val, count: Val) -> None:
        k, a = self._k, self._a
        is_dense = self._channels == a.channels
        for axis in (a.down, a.across):
            is_dense &= (axis.kernel == 1) & (axis.stride == 1) & (axis.size == axis.output)
        with k.when(is_dense):
            self._copy(target, first * a.channels, count * a.channels)
        with k.otherwise():
            depth = a.down.kernel * a.across.kernel * self._channels
            done, output = k.variable(0), a.across.output
            with k.loop(lambda: done.value < count):
                row = done.value
                in_line = (output - (first + row) % output).at_most(count - row)
                done.value = row + self._windows(target + row * depth, first + row, in_line)

    def _windows(self, target: Pointer, first: Val, most: Val) -> Val:
        """Copies a window, and those after it in its line that lie inside too. Gives how many."""
        k, a, channels = self._k, self._a, self._channels
        down, across = a.down, a.across
        image, top, left = a.corner(first)
        # Taps that lie side by side in memory are copied as one piece.
        is_joined = (channels == a.channels) & (across.dilation == 1)
        taps, pieces = select(is_joined, across.kernel, 1), select(is_joined, 1, across.kernel)
        length, step = taps * channels, across.stride * a.channels
        corner = ((image * down.size + top) * across.size + left) * a.channels + self._first_channel
        line = down.dilation * across.size * a.channels
        room = (across.size - left - taps) * a.channels
        room = room.at_most(a.size - (corner + (down.kernel - 1) * line + length + CHUNK))
        is_inside = is_joined & (top >= 0) & (left >= 0) & (room >= 0)
        is_inside &= top + (down.kernel - 1) * down.dilation < down.size
        count = select(is_inside, (room // step + 1).at_most(most), 1)
        with k.when(is_inside):
            for i in k.range(count):
                for row in k.range(down.kernel):
                    to = target + (i * down.kernel + row) * length
                    self._copy_chunks(to, corner + i * step + row * line, length)
        with k.otherwise():
            for number in k.range(down.kernel * pieces):
                row, piece = divmod(number, pieces)
                y, x = top + row * down.dilation, left + piece * across.dilation
                low = (-x).at_least(0).at_most(taps)
                high = (across.size - x).at_least(low).at_most(taps)
                high = select((y >= 0) & (y < down.size), high, low)
                start = corner + row * line + (piece * across.dilation + low) * a.channels
                to = target + number * length
                self._pad(to, low * channels)
                self._copy(to + low * channels, start, (high - low) * channels)
                self._pad(to + high * channels, (taps - high) * channels)
        return count

    def _pad(self, target: Pointer, count: Val) -> None:
        zero = _staged(self._a.zero.to(self._bytes.dtype), target.dtype)
        for i in self._k.range(0, count, CHUNK):
            target.store(i, zero, CHUNK)

    def _copy(self, target: Pointer, start: Val, count: Val) -> None:
        """Reads nothing past the image's end."""
        whole = count.at_most((self._a.size - start) & -CHUNK).at_least(0)
        self._copy_chunks(target, start, whole)
        for i in self._k.range(whole, count):
            target[i] = _staged(self._bytes[start + i], target.dtype)

    def _copy_chunks(self, target: Pointer, start: Val, count: Val) -> None:
        for i in self._k.range(0, count, CHUNK):
            target.store(i, _staged(self._bytes.load(start + i, CHUNK), target.dtype))


def _staged(x: Val, dtype: DType) -> Val:
    return (x.to(np.uint8) ^ 128).to(dtype) if shift_between(x.dtype, dtype) else x.to(dtype)
