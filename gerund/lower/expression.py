"""Elementwise work as plain data, for any device to turn into code."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np

from gerund.graph import DType, Value
from gerund.graph.dtypes import FLOAT_TYPES

# The three kinds of leaf.
OPERAND = "Operand"
CONSTANT = "Constant"
RESULT = "Result"


class Check(Enum):
    """Which numbers trip the guard."""

    NONE = "none"
    # NaN, +inf and -inf.
    FINITE = "finite"
    # NaN and +inf.
    MASKED = "masked"


def check_for(value: Value) -> Check:
    """Which numbers in this value trip the overflow guard."""
    if value.dtype not in FLOAT_TYPES or value.cleaned:
        return Check.NONE
    return Check.MASKED if value.masked else Check.FINITE


@dataclass(frozen=True, slots=True)
class Term:
    """A leaf, or an ONNX operator applied to the earlier terms that `args` numbers.

    Min, Max and Add take two arguments; Clip, Sum and Mean are spelled with them. A term of
    float16 or bfloat16 is held in float32, and only a Cast rounds it.
    """

    op: str
    dtype: DType
    args: tuple[int, ...] = ()
    # The operator's attributes, with defaults filled in.
    params: tuple[tuple[str, float | int | str], ...] = ()
    # For `OPERAND`, the position among the fused node's inputs.
    index: int = 0
    # For `CONSTANT`. Bytes, so that 0.0 differs from -0.0 and NaN equals itself.
    literal: bytes = b""
    # The overflow guard's check of this term, needed where a later term could hide a NaN or Inf.
    check: Check = Check.NONE

    def param(self, name: str) -> Any:
        return dict(self.params)[name]

    @property
    def constant(self) -> Any:
        """The value of a `CONSTANT` as a Python number."""
        return np.frombuffer(self.literal, self.dtype).item()


@dataclass(frozen=True, slots=True)
class Expression:
    """Terms in dependency order; the last is the output, to whose shape operands broadcast.

    In an epilogue, `RESULT` is what the producer computed, not yet rounded.
    """

    terms: tuple[Term, ...]
    # The overflow guard's check of the output, after it is rounded to `dtype`.
    stored: Check

    @property
    def dtype(self) -> DType:
        return self.terms[-1].dtype

    @property
    def operands(self) -> tuple[Term, ...]:
        """The `OPERAND` terms. No two have the same `index`."""
        return tuple(term for term in self.terms if term.op == OPERAND)


@dataclass(frozen=True, slots=True)
class Elementwise:
    """The form of a node whose one output is an expression of its inputs."""

    expression: Expression
