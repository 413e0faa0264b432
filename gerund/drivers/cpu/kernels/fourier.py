"""STFT and forward DFT of a length that is known at load, as Stockham's mixed-radix FFT.

Each lane of a vector transforms another signal, so no pass shuffles, whatever the length. It
computes in float64: a quiet bin beside a loud one would otherwise be mostly rounding error.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gerund.drivers.cpu.arguments import Arguments, Integer, IntegerList, Memory, Ref
from gerund.drivers.cpu.dsl import Pointer, Val, fma, select
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Known, Shapes, operands_of
from gerund.drivers.cpu.machine import Machine
from gerund.drivers.cpu.parts.row_operands import SINGLE_OR_HALF, is_row_major
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import Array, DType, Node, is_static
from gerund.graph.dtypes import FLOAT32, FLOAT64, INT64
from gerund.ops.core.inference import operand_of
from gerund.ops.core.operator import dtype_of
from gerund.ops.core.rules import single, static
from gerund.ops.spectra import dft_extent, frame_length

OP_TYPES = frozenset({"DFT", "STFT"})

# A pass costs its radix for each element, and a thread holds two vectors of signals. Past these,
# numpy's FFT is the quicker.
_LARGEST_RADIX = 61
_LONGEST = 16384


class Placement(Arguments):
    """Elements between neighbours. Signals are counted along an outer axis and an inner one."""

    outer: Integer
    inner: Integer
    point: Integer


class FourierArguments(Arguments):
    x: Memory
    y: Memory
    # Null if there is none.
    window: Memory
    # exp(-2πi j / length) for each j.
    roots: Memory
    radices: IntegerList
    length: Integer
    source: Placement
    target: Placement
    # The points that are read, after which come zeros, and those that are written.
    given: Integer
    kept: Integer
    # 1 if the input is real, and 2 if it is complex.
    source_parts: Integer
    inner_count: Integer
    count: Integer
    per_tile: Integer


class _Complex(NamedTuple):
    real: Val
    imag: Val

    def plus(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real + other.real, self.imag + other.imag)

    def minus(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real - other.real, self.imag - other.imag)

    def times(self, other: "_Complex") -> "_Complex":
        (a, b), (c, d) = self, other
        return _Complex(fma(a, c, -(b * d)), fma(a, d, b * c))


class _Points(NamedTuple):
    """Complex numbers, or vectors of them with all real parts first."""

    start: Pointer
    lanes: int

    def at(self, index: Val) -> Pointer:
        return self.start + index * (2 * self.lanes)

    def load(self, index: Val) -> _Complex:
        point = self.at(index)
        return _Complex(point.load(0, self.lanes), point.load(self.lanes, self.lanes))

    def store(self, index: Val, value: _Complex) -> None:
        for part, vector in enumerate(value):
            self.at(index).store(part * self.lanes, vector)


def _width(machine: Machine) -> int:
    """The signals in a vector."""
    return machine.lanes // 2


@dataclass(frozen=True)
class Transform:
    dtype: DType

    def emit(self, k: TileCode, a: FourierArguments) -> None:
        width = _width(k.machine)
        halves = [k.thread_scratch(FLOAT64) + a.length * (2 * width * i) for i in (0, 1)]

        def half(number: Val) -> _Points:
            return _Points(halves[0].where((number & 1) == 0, halves[1]), width)

        start, stop = k.part(a.count, a.per_tile)
        for first in k.range(start, stop, width):
            # Spare lanes repeat the last signal.
            signals = [divmod((first + i).at_most(stop - 1), a.inner_count) for i in range(width)]
            self._read(k, a, signals, half(k.index(0)))
            stride = k.variable(1)
            for number in k.range(a.radices.count):
                radix = a.radices[number]
                _pass(k, a, radix, stride.value, half(number), half(number + 1))
                stride.value *= radix
            self._write(k, a, first, (stop - first).at_most(width), half(a.radices.count))

    def _read(
        self, k: TileCode, a: FourierArguments, signals: Sequence[tuple[Val, Val]], points: _Points
    ) -> None:
        width = points.lanes
        window, starts = a.window.of(self.dtype), k.stack(INT64, width)
        for lane, (outer, inner) in enumerate(signals):
            starts[lane] = outer * a.source.outer + inner * a.source.inner

        def gather(offset: Val) -> Val:
            vector = k.zeros(width)
            for lane in range(width):
                vector = vector.with_lane(lane, (a.x.of(self.dtype) + offset)[starts[lane]])
            return vector.to(FLOAT64)

        for j in k.range(a.length):
            real, imag = k.variable(k.zeros(width, FLOAT64)), k.variable(k.zeros(width, FLOAT64))
            with k.when(j < a.given):
                real.value = gather(j * a.source.point)
                with k.when(a.source_parts == 2):
                    imag.value = gather(j * a.source.point + 1)
            with k.when(window.address != 0):
                real.value *= window[j].to(FLOAT64)
                imag.value *= window[j].to(FLOAT64)
            points.store(j, _Complex(real.value, imag.value))

    def _write(
        self, k: TileCode, a: FourierArguments, first: Val, count: Val, points: _Points
    ) -> None:
        for lane in k.range(count):
            outer, inner = divmod(first + lane, a.inner_count)
            y = a.y.of(self.dtype) + (outer * a.target.outer + inner * a.target.inner)
            for j in k.range(a.kept):
                for part in (0, 1):
                    value = points.at(j)[part * points.lanes + lane].to(FLOAT32)
                    k.store_noted(y, j * a.target.point + part, value)


def _pass(
    k: TileCode, a: FourierArguments, radix: Val, stride: Val, x: _Points, y: _Points
) -> None:
    """Split each of `stride` interleaved transforms into `radix` shorter ones."""
    roots, apart = _Points(a.roots.of(FLOAT64), 1), a.length // radix
    for unrolled, butterfly in ((4, _four_points), (2, _two_points)):
        with k.when(radix == unrolled):
            for base in k.range(0, apart, stride):
                twiddles = [roots.load(base * i) for i in range(1, unrolled)]
                for q in k.range(stride):
                    first, *others = butterfly(
                        *(x.load(base + q + apart * i) for i in range(unrolled))
                    )
                    turned = map(_Complex.times, others, twiddles)
                    for place, value in enumerate((first, *turned)):
                        y.store(base * unrolled + q + stride * place, value)
    with k.when((radix & 1) != 0):
        for base in k.range(0, apart, stride):
            for i in k.range(radix):
                for q in k.range(stride):
                    real, imag = map(k.variable, x.load(base + q))
                    angle = k.variable(0)
                    for j in k.range(1, radix):
                        angle.value += apart * i
                        angle.value -= select(angle.value >= a.length, a.length, 0)
                        term = x.load(base + q + apart * j).times(roots.load(angle.value))
                        real.value, imag.value = _Complex(real.value, imag.value).plus(term)
                    total = _Complex(real.value, imag.value).times(roots.load(base * i))
                    y.store(base * radix + q + stride * i, total)


def _two_points(*x: _Complex) -> list[_Complex]:
    return [x[0].plus(x[1]), x[0].minus(x[1])]


def _four_points(*x: _Complex) -> list[_Complex]:
    (a, b), (c, d) = _two_points(x[0], x[2]), _two_points(x[1], x[3])
    quarter_turned = _Complex(d.imag, -d.real)
    return [a.plus(c), b.plus(quarter_turned), a.minus(c), b.minus(quarter_turned)]


class Fourier:
    name = "fourier"

    def __init__(self, node: Node, length: int, radices: Sequence[int], context: Context) -> None:
        self._node, self._length, self._radices, self._context = node, length, radices, context
        self._function = context.compile(Transform(dtype_of(node)))
        self._roots = context.pack(("roots of unity", length), (), lambda: _roots(length))

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch:
        x, y, node, length = inputs[0], outputs[0], self._node, self._length
        assert x is not None and y is not None
        operands, parts = operands_of(inputs, known), x[-1]
        operands += [None] * 2
        if node.op_type == "STFT":
            parts = parts if len(x) == 3 else 1
            (hop,) = static([single(operands[1], "frame_step")])
            source = Placement(outer=x[1] * parts, inner=hop * parts, point=parts)
            target = Placement(outer=math.prod(y[1:]), inner=y[2] * 2, point=2)
            window, given, kept, outer, inner = Ref.input(2), length, y[2], y[0], y[1]
        else:
            axis, _ = dft_extent(node, *operands[:3])
            outer, inner = math.prod(x[:axis]), math.prod(x[axis + 1 : -1])
            source, target = (
                Placement(outer=math.prod(s[axis:]), inner=s[-1], point=inner * s[-1])
                for s in (x, y)
            )
            window, given, kept = Ref.null(), x[axis], y[axis]
        lanes = _width(self._context.machine)
        tiles, per_tile = self._context.split(outer * inner, 8 * length, lanes)
        arguments = FourierArguments(
            x=Ref.input(0),
            y=Ref.output(),
            window=window,
            roots=Ref.packed(self._roots),
            radices=self._radices,
            length=length,
            source=source,
            target=target,
            given=given,
            kept=kept,
            source_parts=parts,
            inner_count=inner,
            count=outer * inner,
            per_tile=per_tile,
        )
        thread_bytes = 4 * length * lanes * FLOAT64.itemsize
        return CpuLaunch([self._function.phase(tiles, arguments)], thread_bytes=thread_bytes)


def _roots(length: int) -> Array:
    return np.exp(-2j * np.pi * np.arange(length) / length).view(FLOAT64)


def _radices(length: int) -> list[int] | None:
    """None if the length is too long, or has too large a prime factor."""
    if length > _LONGEST:
        return None
    radices = []
    for radix in (4, 2, *range(3, _LARGEST_RADIX + 1, 2)):
        while length % radix == 0:
            radices.append(radix)
            length //= radix
    return radices if length == 1 else None


def _known_length(node: Node) -> int | None:
    """None if requests decide it, or if the shape rule will refuse the node."""
    deciding = (3,) if node.op_type == "STFT" else (1, 2)
    if any(value.constant is None for value in filter(None, map(node.optional_input, deciding))):
        return None
    if any(value.shape is None for value in node.inputs if value) or (node.input(0).rank or 0) < 2:
        return None
    x = operand_of(node.input(0), {})
    given = map(node.optional_input, (2, 3) if node.op_type == "STFT" else (1, 2))
    others = [operand_of(value, {}) if value else None for value in given]
    try:
        length = (
            frame_length(x, *others) if node.op_type == "STFT" else dft_extent(node, x, *others)[1]
        )
    except ValueError:
        return None
    return int(length) if is_static((length,)) else None


def supports(node: Node) -> bool:
    if node.op_type not in OP_TYPES or node.domain or dtype_of(node) not in SINGLE_OR_HALF:
        return False
    # ONNX's test of the inverse expects numpy's own rounding errors, where the exact result is 0.
    if node.attrs.get("inverse"):
        return False
    length = _known_length(node)
    return is_row_major(node) and length is not None and _radices(length) is not None


def prepare(node: Node, context: Context) -> Fourier:
    length = _known_length(node)
    assert length is not None
    return Fourier(node, length, _radices(length) or (), context)
