"""Decides whether Winograd's method pays for a convolution, and fits it to sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from gerund.drivers.cpu.arguments import Ref
from gerund.drivers.cpu.kernel import Context, CpuLaunch
from gerund.drivers.cpu.kernels.matmul.microkernel import TILE_ROWS, narrow_width
from gerund.drivers.cpu.kernels.spatial.filters import Filters
from gerund.drivers.cpu.kernels.spatial.product import (
    LINE_FLOATS,
    Shares,
    ceil_div,
    pack_overlapping,
    round_up,
)
from gerund.drivers.cpu.kernels.spatial.results import Epilogue
from gerund.drivers.cpu.kernels.spatial.toom_cook import MOST_POINTS, Minimal
from gerund.drivers.cpu.kernels.spatial.winograd import (
    DEEPEST_SLAB,
    PLACE_WORDS,
    Side,
    WinogradArguments,
    WinogradProduct,
)
from gerund.graph import Array, DType, Shape
from gerund.graph.dtypes import FLOAT32, INT64
from gerund.graph.traced import least, most, pick
from gerund.ops.core.windows import Window
from gerund.plan.tasks import Sizes

# Rounding errors multiply across the axes, so each of two gets fewer points than one alone.
_MOST_POINTS_OF_TWO = 6
# The transforms are unrolled, so their code grows with the points.
_MOST_POINTS_IN_ALL = 81
# What a side of the output is taken to be when only a request tells, by rank.
_USUAL_SIDE = {1: 256, 2: 28}
_OUTPUTS = (2, 4)
_BLOCK_ROWS = (30, 54)

# Costs for each point, in multiplications of the register tile.
_WEIGHT_COST = 3.5
_TRANSFORM_COST = 10.0
# Winograd must promise to take at most this part of the time.
_WORTHWHILE = 0.85


def choose_tile(
    filters: Filters, output: Shape, context: Context
) -> tuple[Minimal, Minimal] | None:
    """The transforms down and across that cost least, if they beat the direct product."""
    lanes = context.machine.lanes
    if filters.rank > 2 or filters.taps == 1 or filters.channels % lanes:
        return None
    usual = _USUAL_SIDE[filters.rank]
    sides = _as_plane([side if isinstance(side, int) else usual for side in output[2:]], 1)
    batch = output[0] if isinstance(output[0], int) else 1
    kernel, strides, dilations = (
        _as_plane(sizes, 1) for sizes in (filters.kernel, filters.strides, filters.dilations)
    )
    if any(stride > 1 < dilation for stride, dilation in zip(strides, dilations, strict=True)):
        return None
    most = MOST_POINTS if 1 in kernel else _MOST_POINTS_OF_TWO

    # Wider vectors multiply faster, but weights that do not fit in L2 arrive no sooner.
    weight_bytes = filters.taps * filters.channels * filters.count * FLOAT32.itemsize
    is_streamed = weight_bytes > context.machine.l2_bytes
    weight_cost = _WEIGHT_COST * (max(lanes // 8, 1) if is_streamed else 1)
    # The transforms would magnify the rounding of bfloat16, so only the direct product uses it.
    direct_cost = batch * math.prod(sides) * filters.taps / (2 if context.bfloat16 else 1)

    def cost(axes: Sequence[Minimal]) -> float:
        tiles: int = batch * math.prod(map(_tile_count, axes, sides, dilations))
        transforms: float = _TRANSFORM_COST * (1 / filters.channels + 1 / filters.count)
        blocks: int = ceil_div(tiles, _BLOCK_ROWS[0])
        return _points(axes) * (tiles * (1 + transforms) + blocks * weight_cost)

    options = itertools.product(
        *(_options(*axis, most) for axis in zip(kernel, strides, strict=True))
    )
    best = min((o for o in options if _points(o) <= _MOST_POINTS_IN_ALL), key=cost, default=None)
    if best is None or not cost(best) < _WORTHWHILE * direct_cost:
        return None
    return best[0], best[1]


def _options(taps: int, stride: int, most: int) -> Iterator[Minimal]:
    longest = ceil_div(taps, stride)
    yield Minimal(1, taps, stride)
    for outputs in _OUTPUTS if longest > 1 else ():
        if outputs + longest - 1 <= most:
            yield Minimal(outputs, taps, stride)


def _points(axes: Sequence[Minimal]) -> int:
    return math.prod(axis.points for axis in axes)


def _tile_count(axis: Minimal, side: int, dilation: int) -> int:
    whole, rest = divmod(side, axis.outputs * dilation)
    return whole * dilation + least(rest, dilation)


def _as_plane(sizes: Sequence[int], fill: int) -> Sizes:
    """A line is a plane of one row."""
    return (fill, *sizes)[-2:]


class Winograd:
    name = "winograd"

    def __init__(
        self,
        filters: Filters,
        image: DType,
        epilogue: Epilogue,
        context: Context,
        axes: tuple[Minimal, Minimal],
    ) -> None:
        self._filters, self._context, self._axes = filters, context, axes
        self._width = width = narrow_width(context.machine)
        self._function = context.compile(WinogradProduct(image, *axes, epilogue))

        def arrange(weights: Array) -> Array:
            by_channel = weights.swapaxes(1, 2).reshape(filters.groups, -1, filters.count)
            return pack_overlapping(by_channel, width)

        length = max(filters.channels, width)
        zeros = context.pack(("zeros", length), (), lambda: np.zeros(length, FLOAT32))
        self._zeros = Ref.packed(zeros)
        self._weights = Ref.packed(filters.pack(context, ("winograd", width), arrange))
        self._bias = Ref.packed(filters.pack_bias(context, width))
        self._results = epilogue.arguments()

    def launch(self, image: Sizes, output: Sizes, window: Window) -> CpuLaunch:
        filters, width, points = self._filters, self._width, _points(self._axes)
        sides, dilations = _as_plane(output[2:], 1), _as_plane(filters.dilations, 1)
        counts = list(map(_tile_count, self._axes, sides, dilations))
        tiles, panels = image[0] * math.prod(counts), ceil_div(filters.count, width)
        lowest, highest = _BLOCK_ROWS
        # A block's transformed inputs should leave a quarter of L2 free.
        row_bytes = points * filters.channels * FLOAT32.itemsize
        tallest = min(max(self._context.machine.l2_bytes * 3 // 4 // row_bytes, lowest), highest)
        work = tiles * points * filters.channels * output[1]
        shares = Shares.of(tiles, tallest, filters.groups, panels, work, self._context.threads)
        slab = self._slab(shares.block_rows)
        inputs, pads = _as_plane(image[2:], 1), _as_plane(window.begin, 0)
        down, across = (
            Side(
                tiles=counts[i],
                inputs=inputs[i],
                outputs=sides[i],
                pad=pads[i],
                dilation=dilations[i],
            )
            for i in range(2)
        )
        arguments = WinogradArguments(
            image=Ref.input(0),
            zeros=self._zeros,
            weights=self._weights,
            bias=self._bias,
            share=shares.arguments(tiles, filters.groups, panels),
            results=self._results,
            channels=filters.channels,
            filters=filters.count,
            input_step=image[1],
            output_step=output[1],
            down=down,
            across=across,
            slab=slab,
        )
        floats = (
            self._axes[1].points * (slab * width + LINE_FLOATS)
            + points * (shares.block_rows * width + LINE_FLOATS)
            + points * (shares.block_rows * slab + LINE_FLOATS) * ceil_div(filters.channels, slab)
        )
        places = shares.block_rows * PLACE_WORDS * INT64.itemsize
        count = shares.blocks * filters.groups * shares.chunks
        phase = self._function.phase(count, arguments)
        return CpuLaunch([phase], thread_bytes=floats * FLOAT32.itemsize + places)

    def _slab(self, rows: int) -> int:
        """How many channels are multiplied at a time: whole vectors, in nearly equal parts."""
        lanes, channels = self._context.machine.lanes, self._filters.channels
        # For a single tile of rows, transforming dominates, and is faster if the plain weights
        # stay in L1 too.
        l1_floats = self._context.machine.l1_bytes // FLOAT32.itemsize
        floats = pick(rows > TILE_ROWS, l1_floats * 3 // 4, l1_floats * 9 // 32)
        room = least(floats // (self._axes[1].points * self._width), DEEPEST_SLAB)
        slabs = ceil_div(channels, most(room // lanes, 1) * lanes)
        return round_up(ceil_div(channels, slabs), lanes)
