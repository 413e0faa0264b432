"""LRN over channels-last images."""

import math
from dataclasses import dataclass

from gerund.drivers.cpu.arguments import Arguments, Integer, Memory, Real, Ref
from gerund.drivers.cpu.dsl import Val, fma
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Known, Shapes
from gerund.drivers.cpu.parts import maths
from gerund.drivers.cpu.parts.row_operands import SINGLE_OR_HALF
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import DType, Node
from gerund.graph.dtypes import FLOAT32
from gerund.lower.layout import lies_channels_last
from gerund.ops.core.operator import dtype_of

OP_TYPES = frozenset({"LRN"})

_USUAL_BETA = 0.75


class ResponseArguments(Arguments):
    image: Memory
    output: Memory
    pixels: Integer
    per_tile: Integer
    channels: Integer
    # How many channels on each side count as neighbours.
    before: Integer
    after: Integer
    bias: Real
    # Already divided by the size of the neighbourhood.
    alpha: Real
    beta: Real


@dataclass(frozen=True)
class NormalizeLocally:
    dtype: DType
    has_usual_beta: bool

    def emit(self, k: TileCode, a: ResponseArguments) -> None:
        image, output = a.image.of(self.dtype), a.output.of(self.dtype)
        channels, before, after = a.channels, a.before, a.after
        bias, alpha, beta = (real.to(FLOAT32) for real in (a.bias, a.alpha, a.beta))
        # A pixel's squares, between zeros.
        squares = k.thread_scratch(FLOAT32)
        for i in k.range(0, before + channels + after + k.lanes, k.lanes):
            squares.store(i, k.zeros())
        for pixel in k.range(*k.part(a.pixels, a.per_tile)):
            x, y = image + pixel * channels, output + pixel * channels
            for i, lanes in k.vectors(0, channels):
                value = x.load(i, lanes)
                squares.store(before + i, value * value)
            for i, lanes in k.vectors(0, channels):
                total = k.variable(k.zeros())
                for neighbour in k.range(before + 1 + after):
                    total.value += squares.load(i + neighbour, k.lanes)
                divisor = self._power(fma(total.value, alpha, bias), beta)
                k.note(total.value, lanes)
                k.store_noted(y, i, x.load(i, lanes) / divisor, lanes)

    def _power(self, base: Val, beta: Val) -> Val:
        if self.has_usual_beta:
            root = base.apply("sqrt")
            return root * root.apply("sqrt")
        return maths.exp(maths.log(base) * beta)


class LocalResponse:
    name = "lrn"

    def __init__(self, node: Node, context: Context) -> None:
        self._context, self._size = context, node.attrs["size"]
        self._bias, self._alpha, self._beta = _parameters(node)
        self._function = context.compile(
            NormalizeLocally(dtype_of(node), self._beta == _USUAL_BETA)
        )

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch:
        shape = inputs[0] or ()
        channels, pixels = shape[1], math.prod(shape) // shape[1]
        before, after = min((self._size - 1) // 2, channels), min(self._size // 2, channels)
        tiles, per_tile = self._context.split(pixels, 8 * channels)
        arguments = ResponseArguments(
            image=Ref.input(0),
            output=Ref.output(),
            pixels=pixels,
            per_tile=per_tile,
            channels=channels,
            before=before,
            after=after,
            bias=self._bias,
            alpha=self._alpha / self._size,
            beta=self._beta,
        )
        floats = before + channels + after + 2 * self._context.machine.lanes
        phase = self._function.phase(tiles, arguments)
        return CpuLaunch([phase], thread_bytes=floats * FLOAT32.itemsize)


def _parameters(node: Node) -> tuple[float, float, float]:
    get = node.attrs.get
    return get("bias", 1.0), get("alpha", 1e-4), get("beta", _USUAL_BETA)


def supports(node: Node) -> bool:
    return (
        node.op_type in OP_TYPES
        and not node.domain
        and dtype_of(node) in SINGLE_OR_HALF
        and node.attrs.get("size", 0) > 0
        # The power is taken through a logarithm.
        and all(parameter > 0 for parameter in _parameters(node))
        and lies_channels_last(node.input(0))
        and lies_channels_last(node.output)
    )


def prepare(node: Node, context: Context) -> LocalResponse:
    return LocalResponse(node, context)
