"""Frames to bytes and back, with no I/O: two lengths, a msgpack map, then raw bytes."""

import mmap
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import msgpack

from gerund.errors import Code, GerundError

Fields: TypeAlias = dict[str, Any]
# Flat bytes: len() is the size.
Buffer: TypeAlias = bytes | bytearray | memoryview
# Told a payload's size before it is allocated; raises GerundError to have it skipped.
Admit: TypeAlias = Callable[[int], None]

_PREFIX = struct.Struct("<IQ")
_PREFIX_SIZE = _PREFIX.size
# From here a payload gets pages of its own, which cost nothing until bytes arrive.
_MAPPED_PAYLOAD = 8 << 20
# The bytes that begin no msgpack map or array.
_NOT_OPENING = bytes([*range(0x80), *range(0xA0, 0xDC), *range(0xE0, 0x100)])


@dataclass(slots=True)
class Frame:
    header: Fields
    payload: Buffer = b""
    # Open files that came with the frame.
    files: Sequence[Any] = ()
    # Why the payload was skipped.
    refusal: GerundError | None = None


class Encoder:
    def __init__(self) -> None:
        self._pack = msgpack.Packer(unicode_errors="backslashreplace", buf_size=1024).pack

    def encode(self, header: Fields, payload_size: int = 0) -> bytes:
        """A frame up to its payload."""
        packed: bytes = self._pack(header)
        return _PREFIX.pack(len(packed), payload_size) + packed


class Decoder:
    """Splits the bytes of a connection into frames. It does no I/O itself.

    Bytes that are no frame raise `protocol_error`, after which the stream is useless. A frame
    that only passes a limit comes out at once with a `refusal`, and the stream goes on.
    """

    def __init__(
        self,
        max_header_bytes: int = 2**32,
        max_nesting: int | None = None,
        admit: Admit | None = None,
    ) -> None:
        self._max_header_bytes = max_header_bytes
        self._max_nesting = max_nesting
        self._admit = admit
        self._unparsed = bytearray()
        # The bytes that a header under way will have, with its prefix.
        self._awaited = 0
        self._unfinished: Frame | None = None
        self._to_skip = 0
        self.mid_frame = False
        # The part of a payload that is still to come. Read into it, then call `filled`.
        self.gap: memoryview | None = None

    @property
    def held_bytes(self) -> int:
        return len(self._unparsed) + (len(self._unfinished.payload) if self._unfinished else 0)

    def filled(self, count: int) -> list[Frame]:
        assert self.gap is not None and self._unfinished is not None
        self.gap = self.gap[count:]
        if self.gap:
            return []
        frame, self._unfinished, self.gap, self.mid_frame = self._unfinished, None, None, False
        return [frame]

    def feed(self, data: bytes) -> list[Frame]:
        # Nearly always, a read is one whole frame.
        if not self.mid_frame and len(data) >= _PREFIX_SIZE:
            header_size, payload_size = _PREFIX.unpack_from(data)
            start = _PREFIX_SIZE + header_size
            if start + payload_size == len(data) and header_size <= self._max_header_bytes:
                frame = self._begin(data[_PREFIX_SIZE:start], payload_size)
                if frame.refusal is None:
                    frame.payload = bytearray(data[start:])
                return [frame]
        return self._split(data)

    def _split(self, data: bytes) -> list[Frame]:
        # Joining a long header anew at each read would take quadratic time.
        if len(self._unparsed) + len(data) < self._awaited:
            self._unparsed += data
            return []
        frames: list[Frame] = []
        position = self._awaited = 0
        if self.mid_frame:
            data, position = self._resume(data, frames)
        end = len(data)
        while end - position >= _PREFIX_SIZE:
            header_size, payload_size = _PREFIX.unpack_from(data, position)
            if header_size > self._max_header_bytes:
                raise GerundError(
                    Code.PROTOCOL_ERROR,
                    f"a frame's header has {header_size} bytes; "
                    f"max_header_bytes is {self._max_header_bytes}",
                )
            start = position + _PREFIX_SIZE + header_size
            if start > end:
                self._awaited = start - position
                break
            frame = self._begin(data[position + _PREFIX_SIZE : start], payload_size)
            position = start + payload_size
            if frame.refusal:
                self._to_skip = max(position - end, 0)
            elif position > end:
                frame.payload = payload = _allocate(payload_size)
                payload[: end - start] = data[start:]
                self._unfinished, self.gap = frame, payload[end - start :]
                break
            else:
                frame.payload = bytearray(data[start:position])
            frames.append(frame)
        self._unparsed = bytearray(data[position:])
        self.mid_frame = position != end or bool(self._to_skip) or self.gap is not None
        return frames

    def _resume(self, data: bytes, frames: list[Frame]) -> tuple[bytes, int]:
        """Carry on with the frame under way. Returns what to parse next, and from where."""
        if self.gap is not None:
            count = min(len(self.gap), len(data))
            self.gap[:count] = data[:count]
            frames += self.filled(count)
            return data, count
        count = min(self._to_skip, len(data))
        self._to_skip -= count
        return bytes(self._unparsed) + data, count

    def _begin(self, packed: bytes, payload_size: int) -> Frame:
        try:
            header = msgpack.unpackb(packed)
        except (ValueError, TypeError) as error:
            reason = str(error) or type(error).__name__
            raise GerundError(
                Code.PROTOCOL_ERROR, f"a frame's header is not valid msgpack: {reason}"
            ) from None
        if type(header) is not dict:
            raise GerundError(Code.PROTOCOL_ERROR, "a frame's header is not a map")
        try:
            # Each level takes an opening byte, so most headers need no walk.
            if self._max_nesting and len(packed.translate(None, _NOT_OPENING)) > self._max_nesting:
                _check_nesting(header, self._max_nesting)
            if payload_size and self._admit:
                self._admit(payload_size)
        except GerundError as refusal:
            return Frame(header, refusal=GerundError(refusal.code, refusal.message))
        return Frame(header)


def _check_nesting(fields: Fields, limit: int) -> None:
    level: list[Any] = [fields]
    for _ in range(limit):
        level = [
            item
            for container in level
            for item in (container.values() if type(container) is dict else container)
            if type(item) is dict or type(item) is list
        ]
        if not level:
            return
    raise GerundError(Code.RESOURCE_EXHAUSTED, f"a message nests deeper than max_nesting, {limit}")


def _allocate(size: int) -> memoryview:
    if size < _MAPPED_PAYLOAD:
        return memoryview(bytearray(size))
    try:
        return memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))
    except (OSError, OverflowError):
        raise GerundError(
            Code.RESOURCE_EXHAUSTED, f"no memory for a frame of {size} bytes"
        ) from None
