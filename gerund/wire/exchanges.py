"""A recorded request with its answer, as one payload that the daemon passes on unread."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import msgpack

from gerund.errors import Code, GerundError
from gerund.wire.codec import Buffer
from gerund.wire.tensors import ALIGNMENT, Array, pack, unpack

TENSOR_GROUPS = ("inputs", "outputs", "variables")

_HEADER_LENGTH = struct.Struct("<I")


@dataclass(frozen=True, slots=True)
class Exchange:
    inputs: Mapping[str, Array]
    outputs: Mapping[str, Array]
    # As the run found them.
    variables: Mapping[str, Array] = field(default_factory=dict)
    # What random operators drew from.
    seed: int = 0
    request_ids: Sequence[str] = ()
    time: float = 0.0

    def to_buffers(self) -> list[Buffer]:
        arrays = [(g, name, a) for g in TENSOR_GROUPS for name, a in getattr(self, g).items()]
        described, buffers = pack({f"{group}/{name}": array for group, name, array in arrays})
        facts = {"seed": self.seed, "request_ids": list(self.request_ids), "time": self.time}
        header = msgpack.packb(facts | {"tensors": described})
        start = _HEADER_LENGTH.pack(len(header)) + header
        return [start + bytes(-len(start) % ALIGNMENT), *buffers]

    @classmethod
    def from_buffer(cls, buffer: Buffer) -> Self:
        """Its numbers are views of the buffer."""
        view = memoryview(buffer)
        groups: dict[str, dict[str, Array]] = {group: {} for group in TENSOR_GROUPS}
        try:
            end = _HEADER_LENGTH.size + _HEADER_LENGTH.unpack_from(view)[0]
            header = msgpack.unpackb(view[_HEADER_LENGTH.size : end])
            for key, array in unpack(header["tensors"], view[end + -end % ALIGNMENT :]).items():
                group, _, name = key.partition("/")
                groups[group][name] = array
            seed, time = int(header["seed"]), float(header["time"])
            return cls(**groups, seed=seed, request_ids=tuple(header["request_ids"]), time=time)
        except (struct.error, ValueError, TypeError, LookupError, AttributeError) as error:
            message = f"a recorded request is malformed: {error!r:.200}"
            raise GerundError(Code.INVALID_ARGUMENT, message) from None
