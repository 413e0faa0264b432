"""What the layers of a statically quantised model amount to, as data for drivers."""

from dataclasses import dataclass, field
from typing import NamedTuple

from gerund.graph import Array, DType, Node


class Grid(NamedTuple):
    """The numbers that a quantised tensor can hold: `(q - zero) * scale`, for q in low..high."""

    dtype: DType
    scale: float
    zero: int
    low: int
    high: int


class Residual(NamedTuple):
    """Input 1, which has the output's shape, is added to the rounded result and rounded again."""

    operand: Grid
    total: Grid


@dataclass(frozen=True, slots=True, eq=False)
class IntegerLayer:
    """A convolution, or a product with a matrix, of the bytes in input 0 and constant bytes."""

    # The Conv, Gemm or MatMul, for its attributes.
    node: Node
    source: Grid
    weights: Array = field(repr=False)
    # The axis of the weights that counts filters. The next three hold one number, or one a filter.
    filter_axis: int
    scales: Array = field(repr=False)
    zeros: Array = field(repr=False)
    bias: Array = field(repr=False)
    # None leaves the result in float32.
    result: Grid | None
    residual: Residual | None = None


@dataclass(frozen=True, slots=True, eq=False)
class IntegerPool:
    """A MaxPool, AveragePool or GlobalAveragePool from bytes to bytes."""

    node: Node
    source: Grid
    result: Grid
