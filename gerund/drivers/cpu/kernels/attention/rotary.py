"""Rotary position embedding, alone and as a part of attention."""

import math
from dataclasses import dataclass

from gerund.drivers.cpu.arguments import Arguments, Integer, Memory, Ref
from gerund.drivers.cpu.dsl import Partial, Pointer, Val, fma, shuffle
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Known, Shapes
from gerund.drivers.cpu.parts.row_operands import SINGLE_OR_HALF, is_row_major
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import DType, Node
from gerund.graph.dtypes import FLOAT32, INT64
from gerund.ops.core.operator import dtype_of

OP_TYPES = frozenset({"RotaryEmbedding"})


@dataclass(frozen=True)
class Rotation:
    """Turns `pairs` pairs of a head's features by the angles of one position."""

    cos: Pointer
    sin: Pointer
    pairs: int | Val
    interleaved: bool

    def apply(self, k: TileCode, source: Pointer, target: Pointer, size: int | Val) -> None:
        (self._neighbours if self.interleaved else self._halves)(k, source, target)
        copy_features(k, source, target, self.pairs * 2, size)

    def _halves(self, k: TileCode, source: Pointer, target: Pointer) -> None:
        for i, lanes in k.vectors(0, self.pairs):
            cos, sin = self.cos.load(i, lanes), self.sin.load(i, lanes)
            real, imaginary = source.load(i, lanes), source.load(i + self.pairs, lanes)
            k.store_noted(target, i, fma(real, cos, -imaginary * sin), lanes)
            k.store_noted(target, i + self.pairs, fma(imaginary, cos, real * sin), lanes)

    def _neighbours(self, k: TileCode, source: Pointer, target: Pointer) -> None:
        half, signs = k.lanes // 2, k.vector([-1.0, 1.0] * (k.lanes // 2), FLOAT32)
        for i, lanes in k.vectors(0, self.pairs * 2):
            pair = i >> 1
            angles = k.first(self.pairs - pair, half) if isinstance(lanes, Partial) else half
            cos, sin = (
                shuffle(table.load(pair, angles), (lane // 2 for lane in range(k.lanes)))
                for table in (self.cos, self.sin)
            )
            x = source.load(i, lanes)
            partners = shuffle(x, (lane ^ 1 for lane in range(k.lanes)))
            k.store_noted(target, i, fma(x, cos, partners * signs * sin), lanes)


def copy_features(
    k: TileCode, source: Pointer, target: Pointer, start: int | Val, stop: int | Val
) -> None:
    for i, lanes in k.vectors(start, stop):
        k.store_noted(target, i, source.load(i, lanes), lanes)


class RotateArguments(Arguments):
    x: Memory
    y: Memory
    cos: Memory
    sin: Memory
    position_ids: Memory
    # How many positions `cos` and `sin` have, where `position_ids` index them.
    positions: Integer
    tokens: Integer
    per_tile: Integer
    length: Integer
    heads: Integer
    size: Integer
    pairs: Integer
    head_stride: Integer
    token_stride: Integer
    # From a batch row and a token to its position id, or without those to its row of angles.
    row_step: Integer
    token_step: Integer


@dataclass(frozen=True)
class Rotate:
    """Each tile rotates every head of some tokens."""

    dtype: DType
    # None if there are no position ids.
    index_dtype: DType | None
    interleaved: bool

    def emit(self, k: TileCode, a: RotateArguments) -> None:
        first = k.tile * a.per_tile
        for token in k.range(first, (first + a.per_tile).at_most(a.tokens)):
            row, offset = divmod(token, a.length)
            place = row * a.row_step + offset * a.token_step
            is_inside = place >= 0
            if self.index_dtype is not None:
                index = a.position_ids.of(self.index_dtype)[place].to(INT64)
                place = index + (index < 0).to(INT64) * a.positions
                is_inside = (place >= 0) & (place < a.positions)
                with k.when(~is_inside, likely=False):
                    k.fault(index)
            with k.when(is_inside):
                cos, sin = (table.of(self.dtype) + place * a.pairs for table in (a.cos, a.sin))
                rotation = Rotation(cos, sin, a.pairs, self.interleaved)
                start = row * a.heads * a.length * a.size + offset * a.token_stride
                for head in k.range(a.heads):
                    at = start + head * a.head_stride
                    rotation.apply(k, a.x.of(self.dtype) + at, a.y.of(self.dtype) + at, a.size)


class RotaryEmbedding:
    name = "rotary"

    def __init__(self, node: Node, context: Context) -> None:
        self._context, self._heads = context, node.attrs.get("num_heads", 0)
        index_dtype = dtype_of(node, 3) if node.optional_input(3) else None
        interleaved = bool(node.attrs.get("interleaved", 0))
        self._rotate = context.compile(Rotate(dtype_of(node), index_dtype, interleaved))

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch:
        x, cos, _, position_ids = (*inputs, None)[:4]
        assert x is not None and cos is not None
        if len(x) == 3:
            heads, length, size = self._heads, x[1], x[2] // self._heads
            head_stride, token_stride = size, x[2]
        else:
            heads, length, size = x[1:]
            head_stride, token_stride = length * size, size
        rows, columns = (position_ids or cos)[:2]
        tiles, per_tile = self._context.split(x[0] * length, math.prod((heads, size)))
        arguments = RotateArguments(
            x=Ref.input(0),
            y=Ref.output(),
            cos=Ref.input(1),
            sin=Ref.input(2),
            position_ids=Ref.input(3),
            positions=cos[0],
            tokens=x[0] * length,
            per_tile=per_tile,
            length=length,
            heads=heads,
            size=size,
            pairs=cos[-1],
            head_stride=head_stride,
            token_stride=token_stride,
            row_step=columns * (rows > 1),
            token_step=1 * (columns > 1),
        )
        return CpuLaunch(
            [self._rotate.phase(tiles, arguments)],
            explain=lambda index: f"the position {index} is outside cos_cache and sin_cache",
        )


def supports(node: Node) -> bool:
    return (
        (node.domain, node.op_type) == ("", "RotaryEmbedding")
        and dtype_of(node) in SINGLE_OR_HALF
        and is_row_major(node)
    )


def prepare(node: Node, context: Context) -> RotaryEmbedding:
    return RotaryEmbedding(node, context)
