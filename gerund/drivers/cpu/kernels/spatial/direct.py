"""Any convolution as a matrix product, of the windows of a block of pixels with the filters."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from gerund.drivers.cpu.arguments import Arguments, Integer, Memory, Ref
from gerund.drivers.cpu.dsl import Val, fma, select
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Phase
from gerund.drivers.cpu.kernels.matmul.bfloat16 import PairDot, pack_pairs, pair_dot
from gerund.drivers.cpu.kernels.matmul.microkernel import UNROLL, narrow_width, panel_width
from gerund.drivers.cpu.kernels.spatial.filters import Filters
from gerund.drivers.cpu.kernels.spatial.patches import (
    GridAxis,
    PatchArguments,
    Patches,
    element_steps,
    window_runs,
)
from gerund.drivers.cpu.kernels.spatial.product import (
    LINE_FLOATS,
    Rows,
    RowTiles,
    Share,
    ShareArguments,
    Shares,
    ceil_div,
    first_column,
    multiply_tile,
    pack_overlapping,
    round_up,
)
from gerund.drivers.cpu.kernels.spatial.results import Epilogue, ResultArguments, Results
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import Array, DType
from gerund.graph.dtypes import BFLOAT16, FLOAT32, INT64
from gerund.graph.traced import most
from gerund.ops.core.windows import Window
from gerund.plan.tasks import Sizes

# A block's windows should stay in L2, but lower blocks would stream the weights too often.
_BLOCK_ROWS = (54, 96)

_Size = TypeVar("_Size", int, Val)


class WindowArguments(Arguments):
    weights: Memory
    bias: Memory
    share: ShareArguments
    patches: PatchArguments
    results: ResultArguments
    # Those of one group.
    channels: Integer
    filters: Integer
    # Elements between the outputs of neighbouring pixels.
    output_step: Integer
    # A window's elements, and how many of them, or of their pairs, are multiplied at a time.
    depth: Integer
    depth_step: Integer
    # Elements between the windows of neighbouring pixels.
    stride: Integer
    # Not 0 if each window is one pixel, which is then read where it lies in the image.
    in_place: Integer
    # How many panels are taken together.
    abreast: Integer


@dataclass(frozen=True)
class WindowProduct:
    image: DType
    rank: int
    epilogue: Epilogue
    width: int
    dot: PairDot | None

    def emit(self, k: TileCode, a: WindowArguments) -> None:
        width = self.width
        weights, bias = a.weights.of(FLOAT32), a.bias.of(FLOAT32)
        share, patches = Share(k, a.share), Patches(k, a.patches, self.image, self.rank)
        results = Results(k, a.results, self.epilogue)
        filters, depth, stride, in_place = a.filters, a.depth, a.stride, a.in_place
        sums = k.thread_scratch(FLOAT32)
        if self.dot:
            pairs = Rows(sums, _pair_stride(depth))
            sums = pairs.at(share.block_rows)
        windows = sums + share.block_rows * width
        outputs = (windows + select(in_place != 0, 0, share.block_rows * stride)).view(INT64)

        with k.when(share.is_new & (in_place == 0)):
            patches.gather(
                share.first_row,
                share.rows,
                share.group * a.channels,
                Rows(windows, stride),
                outputs,
                outputs + share.block_rows,
            )
        with k.when(share.is_new & (in_place != 0)):
            for row in k.range(share.rows):
                outputs[row] = (share.first_row + row) * a.output_step
        pixels = a.patches.image.of(FLOAT32) + (share.first_row * stride + share.group * a.channels)
        left = Rows(pixels.where(in_place != 0, windows), stride)
        if self.dot:
            with k.when(share.is_new):
                _round_rows(k, left, pairs, share.rows, depth)
            left, depth = pairs, depth.ceil_div(2)

        tiles = RowTiles(k, share.rows)
        # While a piece of a panel is in use, each row tile fetches its part of the next one.
        pace = k.index(width * FLOAT32.itemsize).ceil_div(tiles.count)
        for first in k.range(share.first_panel, share.end_panel, a.abreast):
            panels = a.abreast.at_most(share.end_panel - first)
            for start in k.range(0, depth.at_least(1), a.depth_step):
                length = a.depth_step.at_most(depth - start)
                pieces = weights + ((share.group * share.panels + first) * depth + start) * width
                following = (pieces + panels * length * width).view(np.uint8)
                is_first, is_last = start == 0, start + length == depth
                for tile, row, height in tiles:
                    for i in k.range(panels):
                        panel = first + i
                        channel = share.group * filters + first_column(panel, filters, width)
                        with k.when(is_last):
                            for j in k.range(row, row + height):
                                results.prefetch(outputs[j] + channel, width)
                        partial = sums + row * width
                        number = share.group * share.panels + panel
                        initial = (bias + number * width).where(is_first, partial)
                        multiply_tile(
                            k,
                            height,
                            Rows(left.at(row) + start, left.stride),
                            pieces + i * depth * width,
                            length,
                            Rows(initial, select(is_first, k.index(0), width)),
                            partial,
                            (following + (tile * panels + i) * length * pace, pace),
                            width,
                            self.dot or fma,
                        )
                        with k.when(is_last):
                            results.write_rows(
                                partial,
                                height,
                                (outputs + row).__getitem__,
                                channel,
                                filters,
                                width,
                            )


def _pair_stride(depth: _Size) -> _Size:
    """The floats between rows of bfloat16: an odd number of cache lines."""
    return ((depth + (2 * LINE_FLOATS - 1)) // (2 * LINE_FLOATS) | 1) * LINE_FLOATS


def _round_rows(k: TileCode, source: Rows, pairs: Rows, count: Val, depth: Val) -> None:
    """The zeros that a partial vector loads complete the last pair."""
    for row in k.range(count):
        for i, lanes in k.vectors(0, depth, 2 * k.lanes):
            pairs.at(row).view(BFLOAT16).store(i, source.at(row).load(i, lanes))


class _Pass(NamedTuple):
    """Outputs that use the same taps: all of them, unless the convolution is transposed."""

    # Along each axis, the remainder of the uncut output positions by the stride.
    remainders: Sizes
    # The lowest and the highest offset of a tap along each axis.
    extents: Sequence[tuple[int, int]]
    runs: Array
    # The elements of a window.
    depth: int
    weights: Array


class _Grid(NamedTuple):
    """The pixels of a pass."""

    axes: Sequence[GridAxis]
    # How many lie along each axis.
    counts: Sequence[int]
    first_output: int


class Direct:
    def __init__(
        self, filters: Filters, image: DType, epilogue: Epilogue, context: Context, *, planar: bool
    ) -> None:
        """`planar` says that the image is row-major and not channels-last."""
        self._filters, self._context, self._planar = filters, context, planar
        # Of the two, the one that multiplies fewer columns, and else the wider.
        widths = panel_width(context.machine), narrow_width(context.machine)
        self._width = min(widths, key=lambda width: round_up(filters.count, width))
        self._dot = pair_dot(context)
        self.name = "direct bf16" if self._dot else "direct"
        spec = WindowProduct(image, filters.rank, epilogue, self._width, self._dot)
        self._function = context.compile(spec)
        self._results = epilogue.arguments()
        self._can_read_in_place = (
            image == FLOAT32 and not planar and filters.taps == math.prod(filters.strides) == 1
        )
        self._bias = Ref.packed(filters.pack_bias(context, self._width))
        periods = filters.strides if filters.is_transposed else (1,) * filters.rank
        self._passes = [self._pack(r) for r in itertools.product(*map(range, periods))]

    def launch(self, image: Sizes, output: Sizes, window: Window) -> CpuLaunch:
        pads, phases, thread_bytes = window.begin, [], 0
        for each in self._passes:
            grid = self._grid(each, image, output, pads)
            if all(count > 0 for count in grid.counts):
                in_place = self._can_read_in_place and image[2:] == output[2:] and not any(pads)
                phase, scratch = self._phase(each, image, grid, in_place)
                phases.append(phase)
                thread_bytes = most(thread_bytes, scratch)
        return CpuLaunch(phases, thread_bytes=thread_bytes)

    def _pack(self, remainders: Sizes) -> _Pass:
        filters = self._filters
        # For each axis, the taps as (offset in the input, position in the kernel).
        along = [
            sorted((-(t * d // s), t) for t in range(size) if t * d % s == remainder)
            if filters.is_transposed
            else [(t * d, t) for t in range(size)]
            for size, s, d, remainder in zip(
                filters.kernel, filters.strides, filters.dilations, remainders, strict=True
            )
        ]
        taps = [tuple(zip(*tap, strict=True)) for tap in itertools.product(*along)]
        picks = [np.ravel_multi_index(position, filters.kernel) for _, position in taps]
        depth = len(taps) * filters.channels

        def arrange(weights: Array) -> Array:
            picked = weights[:, picks] if filters.is_transposed else weights
            ordered = picked.swapaxes(1, 2) if self._planar else picked
            matrix = ordered.reshape(filters.groups, depth, filters.count)
            return pack_overlapping(pack_pairs(matrix) if self._dot else matrix, self._width)

        dense = self._planar or filters.groups == 1
        offsets = [offset for offset, _ in taps]
        runs = window_runs(offsets, filters.channels, planar=self._planar, dense=dense)
        return _Pass(
            remainders,
            [(axis[0][0], axis[-1][0]) if axis else (0, 0) for axis in along],
            self._context.pack(("runs", runs.shape, runs.tobytes()), (), lambda: runs),
            depth,
            filters.pack(self._context, (self.name, self._width, self._planar, *picks), arrange),
        )

    def _grid(self, each: _Pass, image: Sizes, output: Sizes, pads: Sizes) -> _Grid:
        reads, writes = (
            element_steps(image, planar=self._planar),
            element_steps(output, planar=False),
        )
        counts, first_output = [image[0]], 0
        axes = [
            GridAxis(
                pixels=image[0],
                origin=0,
                stride=1,
                size=image[0],
                lowest=0,
                highest=0,
                input_step=reads[0],
                output_step=writes[0],
            )
        ]
        for axis, (stride, pad) in enumerate(zip(self._filters.strides, pads, strict=True)):
            count, origin, step = output[2 + axis], -pad, writes[2 + axis]
            if self._filters.is_transposed:
                origin = ceil_div(pad - each.remainders[axis], stride)
                first = each.remainders[axis] + origin * stride - pad
                first_output += first * step
                count, stride, step = ceil_div(count - first, stride), 1, step * stride
            lowest, highest = each.extents[axis]
            counts.append(count)
            axes.append(
                GridAxis(
                    pixels=count,
                    origin=origin,
                    stride=stride,
                    size=image[2 + axis],
                    lowest=lowest,
                    highest=highest,
                    input_step=reads[2 + axis],
                    output_step=step,
                )
            )
        return _Grid(axes, counts, first_output)

    def _phase(self, each: _Pass, image: Sizes, grid: _Grid, in_place: bool) -> tuple[Phase, int]:
        """With the scratch bytes that each thread needs."""
        filters, context = self._filters, self._context
        depth, (groups, panels, steps, width) = each.depth, each.weights.shape
        l1_floats, l2_floats = context.machine.l1_bytes // 4, context.machine.l2_bytes // 4
        pixels = math.prod(grid.counts)
        lowest, highest = _BLOCK_ROWS
        tallest = min(max(l2_floats // 4 // max(depth, 1), lowest), highest)
        work = pixels * each.weights.size
        shares = Shares.of(pixels, tallest, groups, panels, work, context.threads)
        # A piece of a panel stays in L1 while a block's rows pass it.
        pieces = max(ceil_div(steps * width, l1_floats), 1)
        depth_step = max(round_up(ceil_div(steps, pieces), UNROLL), 1)
        # Shallow panels are taken several abreast, so that results are written along their rows.
        abreast = max(l2_floats // 4 // max(steps * width, 1), 1) if pieces == 1 else 1
        # An odd number of cache lines spreads the rows over the cache's sets.
        lines = ceil_div(depth + context.machine.lanes, LINE_FLOATS) | 1
        stride = image[1] if in_place else lines * LINE_FLOATS
        patches = PatchArguments(
            image=Ref.input(0),
            runs=Ref.packed(each.runs),
            run_count=len(each.runs),
            elements=math.prod(image),
            channel_step=element_steps(image, planar=self._planar)[1],
            first_output=grid.first_output,
            axes=grid.axes,
        )
        arguments = WindowArguments(
            weights=Ref.packed(each.weights),
            bias=self._bias,
            share=shares.arguments(pixels, groups, panels),
            patches=patches,
            results=self._results,
            channels=filters.channels,
            filters=filters.count,
            output_step=groups * filters.count,
            depth=depth,
            depth_step=depth_step,
            stride=stride,
            in_place=in_place,
            abreast=abreast,
        )
        tiles = shares.blocks * groups * shares.chunks
        floats = width + (0 if in_place else stride) + (_pair_stride(depth) if self._dot else 0)
        row_bytes = floats * FLOAT32.itemsize + INT64.itemsize
        scratch = shares.block_rows * row_bytes + Patches.table_bytes(
            filters.rank, shares.block_rows
        )
        return self._function.phase(tiles, arguments), scratch
