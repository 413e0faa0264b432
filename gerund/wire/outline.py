"""A loaded model's graph as its file has it, without weights: what `gectl ui` draws."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import msgpack


class OutlineTensor(NamedTuple):
    name: str
    dtype: str
    # A string is a size that requests choose, and None is any rank.
    shape: Sequence[int | str] | None
    # "stored" in memory, "hidden" and so recomputed for dumps, "weight", or "absent" from dumps.
    kind: str
    is_output: bool


class OutlineOperator(NamedTuple):
    """A request's input counts as an operator of the type `Input`."""

    name: str
    op_type: str
    module: str
    source: str
    # Places in the outline's `tensors`.
    inputs: Sequence[int]
    outputs: Sequence[int]
    # The place of the If, Loop or Scan that it is inside.
    holder: int | None
    # The task that computes it, if any. Operators that were fused share one.
    task: str | None
    # How that task runs, as `inspect` says it.
    runs: str | None
    kernel: str | None


class Outline(NamedTuple):
    checksum: str
    # What the model does with text: "chat", "continue", "embed", or None without a tokenizer.
    text: str | None
    # Each after all that it reads, but for a holder's operands.
    operators: Sequence[OutlineOperator]
    tensors: Sequence[OutlineTensor]

    def pack(self) -> bytes:
        """As bytes, which the daemon passes on unread."""
        packed: bytes = msgpack.packb(self)
        return packed

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        checksum, text, operators, tensors, *_ = msgpack.unpackb(packed, use_list=False)
        return cls(
            checksum,
            text,
            [OutlineOperator(*row[: len(OutlineOperator._fields)]) for row in operators],
            [OutlineTensor(*row[: len(OutlineTensor._fields)]) for row in tensors],
        )
