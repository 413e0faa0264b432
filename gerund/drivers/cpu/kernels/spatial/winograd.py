"""Winograd convolution in one or two dimensions.

The weights are transformed as they are used. Stored transformed, they would be up to four times
as large, and streaming them would take longer than the multiplications that they save.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from gerund.drivers.cpu.arguments import Arguments, Integer, Memory
from gerund.drivers.cpu.dsl import Pointer, Val, fma, select
from gerund.drivers.cpu.kernels.matmul.microkernel import narrow_width
from gerund.drivers.cpu.kernels.spatial.product import (
    LINE_FLOATS,
    Rows,
    RowTiles,
    Share,
    ShareArguments,
    first_column,
    multiply_tile,
)
from gerund.drivers.cpu.kernels.spatial.results import Epilogue, ResultArguments, Results
from gerund.drivers.cpu.kernels.spatial.toom_cook import Matrix, Minimal, Row, combine, transform
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import DType
from gerund.graph.dtypes import FLOAT32, INT64

DEEPEST_SLAB = 64
# A tile's counts of outputs down and across, and the offset of the first.
PLACE_WORDS = 3


class Side(Arguments):
    """The sizes along one axis of the image."""

    tiles: Integer
    inputs: Integer
    outputs: Integer
    # The padding before the first input.
    pad: Integer
    dilation: Integer


class WinogradArguments(Arguments):
    image: Memory
    # Read in place of a pixel of padding.
    zeros: Memory
    weights: Memory
    bias: Memory
    share: ShareArguments
    results: ResultArguments
    # Those of one group.
    channels: Integer
    filters: Integer
    # Elements between neighbouring pixels.
    input_step: Integer
    output_step: Integer
    down: Side
    across: Side
    # How many channels have their transformed weights in L1 together.
    slab: Integer


@dataclass(frozen=True)
class WinogradProduct:
    image: DType
    down: Minimal
    across: Minimal
    epilogue: Epilogue

    def emit(self, k: TileCode, a: WinogradArguments) -> None:
        _Writer(k, self, a).write()


class _Writer:
    """Scratch holds a slab of weights [across, channel, filter] for one point down, the sums
    [point, tile, filter] of one panel, the inputs [slab, point, tile, channel], and the places.

    Each point is a cache line longer than it needs, so that points fall into different sets.
    """

    def __init__(self, k: TileCode, spec: WinogradProduct, a: WinogradArguments) -> None:
        self._k, self._spec = k, spec
        self._axes = spec.down, spec.across
        self._data, self._filter, self._result = zip(
            *(axis.matrices() for axis in self._axes), strict=True
        )
        self._width = narrow_width(k.machine)
        self._points = spec.down.points * spec.across.points
        self._image, self._zeros = a.image.of(spec.image), a.zeros.of(FLOAT32)
        self._weights, self._bias = a.weights.of(FLOAT32), a.bias.of(FLOAT32)
        self._share, self._results = Share(k, a.share), Results(k, a.results, spec.epilogue)
        self._channels, self._filters = a.channels, a.filters
        self._input_step, self._output_step = a.input_step, a.output_step
        self._sides, self._depth = (a.down, a.across), a.slab
        rows = self._share.block_rows
        self._slab = Rows(k.thread_scratch(FLOAT32), self._depth * self._width + LINE_FLOATS)
        self._sums = Rows(self._slab.at(spec.across.points), rows * self._width + LINE_FLOATS)
        self._transformed = Rows(self._sums.at(self._points), rows * self._depth + LINE_FLOATS)
        slabs = self._channels.ceil_div(self._depth)
        self._places = self._transformed.at(slabs * self._points).view(INT64)

    def write(self) -> None:
        k, share, slab = self._k, self._share, self._depth
        with k.when(share.is_new):
            for row in k.range(share.rows):
                self._transform_input(row)
        tiles = RowTiles(k, share.rows)
        taps = self._spec.down.taps * self._spec.across.taps
        for panel in k.range(share.first_panel, share.end_panel):
            number = share.group * share.panels + panel
            channel = share.group * self._filters + first_column(panel, self._filters, self._width)
            for start in k.range(0, self._channels, slab):
                weights = self._weights + (number * self._channels + start) * (taps * self._width)
                self._multiply(tiles, weights, start, channel)
            for row in k.range(share.rows):
                self._transform_output(row, channel, self._bias + number * self._width)

    def _locate(self, row: Val) -> tuple[Val, list[Val]]:
        """A tile's image and first output. With dilation, neighbouring tiles are interleaved."""
        rest, first = self._share.first_row + row, []
        for axis in (1, 0):
            rest, tile = divmod(rest, self._sides[axis].tiles)
            along, remainder = divmod(tile, self._sides[axis].dilation)
            first.append(along * self._sides[axis].dilation * self._axes[axis].outputs + remainder)
        return rest, first[::-1]

    def _transform_input(self, row: Val) -> None:
        k, (down, across), slab = self._k, self._axes, self._depth
        batch, first = self._locate(row)
        self._note_outputs(row, batch, first)
        top, left = (
            at * axis.stride - side.pad
            for at, axis, side in zip(first, self._axes, self._sides, strict=True)
        )
        height, width = (side.inputs for side in self._sides)
        sources = k.stack(INT64, down.span * across.span)
        image = self._image + self._share.group * self._channels
        for i in k.range(down.span):
            y = top + i * self._sides[0].dilation
            for j in k.range(across.span):
                x = left + j * self._sides[1].dilation
                inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
                pixel = image + ((batch * height + y) * width + x) * self._input_step
                sources[i * across.span + j] = pixel.where(inside, self._zeros).address
        halfway = Rows(k.stack(FLOAT32, down.points * across.span * DEEPEST_SLAB), DEEPEST_SLAB)
        for start in k.range(0, self._channels, slab):
            depth = (self._channels - start).at_most(slab)
            targets = self._transformed.at(start // slab * self._points) + row * slab
            points = Rows(targets, self._transformed.stride)

            def source(index: Val | int, start: Val = start) -> Pointer:
                return Pointer.at(sources[index], self._spec.image) + start

            if down.span > 1:
                for j in k.range(across.span):
                    column = [source(i * across.span + j) for i in range(down.span)]
                    results = [halfway.at(i * across.span + j) for i in range(down.points)]
                    self._transform_channels(self._data[0], column, results, depth)
            for i in k.range(down.points):
                read = halfway.at if down.span > 1 else source
                line = [read(i * across.span + j) for j in range(across.span)]
                results = [points.at(i * across.points + j) for j in range(across.points)]
                self._transform_channels(self._data[1], line, results, depth)

    def _transform_channels(
        self, matrix: Matrix, sources: Sequence[Pointer], targets: Sequence[Pointer], depth: Val
    ) -> None:
        k = self._k
        for channel in k.range(0, depth, k.lanes):
            values = transform(matrix, [source.load(channel, k.lanes) for source in sources])
            for target, value in zip(targets, values, strict=True):
                target.store(channel, value)

    def _multiply(self, tiles: RowTiles, weights: Pointer, start: Val, channel: Val) -> None:
        """Add the products of one slab of channels to the sums."""
        k, (down, across), slab, width = self._k, self._axes, self._depth, self._width
        depth = (self._channels - start).at_most(slab)
        floats = down.taps * across.taps * width
        # The next slab's weights are fetched evenly over all the products of this one.
        pace = k.index(floats * FLOAT32.itemsize).ceil_div(tiles.count * self._points)
        following = (weights + depth * floats).view(np.uint8)
        is_first = start == 0
        for i in k.range(down.points):
            for point, mix in enumerate(self._filter[0]):
                with k.when(i == point):
                    self._transform_weights(weights, depth, mix)
            for j in k.range(across.points):
                at = i * across.points + j
                with k.when(start + depth == self._channels):
                    self._prefetch_outputs(at, channel)
                inputs = Rows(self._transformed.at(start // slab * self._points + at), slab)
                for tile, row, height in tiles:
                    sums = self._sums.at(at) + row * width
                    multiply_tile(
                        k,
                        height,
                        Rows(inputs.at(row), slab),
                        self._slab.at(j),
                        depth,
                        Rows(
                            self._zeros.where(is_first, sums), select(is_first, k.index(0), width)
                        ),
                        sums,
                        (following + (at * tiles.count + tile) * depth * pace, pace),
                        width,
                    )

    def _transform_weights(self, weights: Pointer, depth: Val, mix: Row) -> None:
        k, (down, across), width = self._k, self._axes, self._width
        for channel in k.range(depth):
            source = weights + channel * (down.taps * across.taps * width)
            for lane in range(0, width, k.lanes):
                taps = [
                    source.load(t * width + lane, k.lanes) for t in range(down.taps * across.taps)
                ]
                mixed = [combine(mix, taps[j :: across.taps]) for j in range(across.taps)]
                for point, value in enumerate(transform(self._filter[1], mixed)):
                    self._slab.at(point).store(channel * width + lane, value)

    def _note_outputs(self, row: Val, batch: Val, first: Sequence[Val]) -> None:
        place = self._places + row * PLACE_WORDS
        for axis in (0, 1):
            left = (self._sides[axis].outputs - first[axis]).ceil_div(self._sides[axis].dilation)
            place[axis] = left.at_most(self._axes[axis].outputs)
        corner = (batch * self._sides[0].outputs + first[0]) * self._sides[1].outputs + first[1]
        place[2] = corner * self._output_step

    def _output_rows(self, row: Val) -> Iterator[tuple[Val, Val, Callable[[Val], Val]]]:
        """A run-time loop down a tile: the position, the count across, and each one's offset."""
        place = self._places + row * PLACE_WORDS
        across = self._sides[1].dilation * self._output_step
        down = self._sides[0].dilation * self._sides[1].outputs * self._output_step
        for i in self._k.range(place[0]):
            yield i, place[1], partial(fma, across, c=place[2] + i * down)

    def _prefetch_outputs(self, point: Val, channel: Val) -> None:
        """The product of each point fetches its part of what the panel's results will touch."""
        for row in self._k.range(point, self._share.rows, self._points):
            for _, count, pixel in self._output_rows(row):
                for j in self._k.range(count):
                    self._results.prefetch(pixel(j) + channel, self._width)

    def _transform_output(self, row: Val, channel: Val, bias: Pointer) -> None:
        k, (down, across), width = self._k, self._axes, self._width
        tile = k.stack(FLOAT32, down.outputs * across.outputs * width)
        for lane in k.range(0, width, k.lanes):
            sums = [
                [
                    self._sums.at(i * across.points + j).load(row * width + lane, k.lanes)
                    for j in range(across.points)
                ]
                for i in range(down.points)
            ]
            for index, value in enumerate(_transform_both(self._result, sums)):
                tile.store(index * width + lane, value + bias.load(lane, k.lanes))
        for i, count, pixel in self._output_rows(row):
            line = tile + i * (across.outputs * width)
            self._results.write_rows(line, count, pixel, channel, self._filters, width)


def _transform_both(matrices: Sequence[Matrix], block: Sequence[Sequence[Val]]) -> list[Val]:
    """`matrices[0] @ block @ matrices[1].T`, row by row."""
    columns = [transform(matrices[0], column) for column in zip(*block, strict=True)]
    return [value for row in zip(*columns, strict=True) for value in transform(matrices[1], row)]
