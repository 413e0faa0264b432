"""What the search needs to know of a narrow type."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import onnx

from gerund.graph import Array

# Gives float32 values as the narrow type would hold them, in float32 again.
Rounding: TypeAlias = Callable[[Array], Array]


@dataclass(frozen=True, eq=False)
class Candidate:
    """An operator that can be converted, and which of its tensors that would round."""

    position: int
    node: onnx.NodeProto
    operands: Mapping[str, Rounding]
    results: Mapping[str, Rounding]
    # Of its float32 constants, scalars aside.
    weight_bytes: int


class Scheme(Protocol):
    # A tensor that passes this magnitude keeps the operators that touch it in float32.
    largest: float
    candidates: Sequence[Candidate]

    def convert(self, chosen: Collection[Candidate]) -> onnx.ModelProto:
        """The model with these operators converted, and the same inputs and outputs."""
