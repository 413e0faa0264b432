"""Products of a group of rows with a model's weights, which linear models and SVMs share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from gerund.drivers.cpu.dsl import Pointer, Val, fma, transpose
from gerund.drivers.cpu.kernels.classical.answers import Columns, RowArguments
from gerund.drivers.cpu.parts.emitter import check
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import Array, DType, Node
from gerund.graph.dtypes import FLOAT32
from gerund.lower.expression import Check, check_for
from gerund.ops.core.operator import dtype_of


@dataclass(frozen=True)
class Features:
    """Reads a group of rows into a column for each feature."""

    dtype: DType
    read: Check

    @classmethod
    def of(cls, node: Node) -> Self:
        source = node.input(0)
        return cls(dtype_of(node), check_for(source) if source.constant is None else Check.NONE)

    def emit(self, k: TileCode, a: RowArguments, first: Val, target: Columns) -> None:
        """Lanes past the last row repeat it. `target` needs room for `k.lanes` more columns."""
        x = a.x.of(self.dtype)
        rows = [x + (first + lane).at_most(a.rows - 1) * a.features for lane in range(k.lanes)]
        for at, lanes in k.vectors(0, a.features):
            pieces = [row.load(at, lanes) for row in rows]
            for piece in pieces:
                check(k, piece, self.read)
            for offset, column in enumerate(transpose([piece.to(FLOAT32) for piece in pieces])):
                target[at + offset] = column


@dataclass(frozen=True)
class Product:
    """Weights of [columns, depth], in panels of `width` columns whose sums stay in registers."""

    panels: int
    width: int
    depth: int

    @classmethod
    def of(cls, weights: Array) -> Self:
        columns, depth = weights.shape
        # Sixteen registers hold the sums of this many columns, and their operands.
        panels = -(-columns // (48 // weights.itemsize))
        return cls(panels, -(-columns // panels), depth)

    @property
    def columns(self) -> int:
        """With those that pad the last panel."""
        return self.panels * self.width

    def pack(self, weights: Array) -> Array:
        padded = np.pad(weights, ((0, self.columns - len(weights)), (0, 0)))
        return padded.reshape(self.panels, self.width, self.depth).mT

    def emit(
        self,
        k: TileCode,
        target: Columns,
        source: Columns,
        weights: Pointer,
        span: tuple[Val, Val] | None = None,
        step: Callable[[Val, Val, Val], Val] = fma,
    ) -> None:
        """Fold `step(x, weight, sum)` over the depth, or a span of it, in the weights' type."""
        for panel in k.range(self.panels):
            own = weights + panel * (self.depth * self.width)
            sums = [k.variable(k.zeros(k.lanes, weights.dtype)) for _ in range(self.width)]
            for at in k.range(*(span or (0, self.depth))):
                x, row = source[at].to(weights.dtype), own + at * self.width
                for column, total in enumerate(sums):
                    total.value = step(x, row[column], total.value)
            for column, total in enumerate(sums):
                target[panel * self.width + column] = total.value
