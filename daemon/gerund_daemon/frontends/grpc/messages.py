"""A call as its method sees it, and receiving its one message within the daemon's limits."""

import struct
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import trio
from google.protobuf.message import DecodeError, Message

from gerund.errors import Code, GerundError
from gerund.wire.codec import Buffer
from gerund_daemon.frontends.grpc.http2 import Stream
from gerund_daemon.frontends.grpc.raw_fields import malformed
from gerund_daemon.frontends.inference_protocol.requests import invalid
from gerund_daemon.frontends.inflating import Inflater
from gerund_daemon.frontends.tcp import Patience
from gerund_daemon.serving.budget import Claim
from gerund_daemon.system.settings import Limits, over_limit

M = TypeVar("M", bound=Message)

# Before each message: whether it is compressed, and its length.
PREFIX = struct.Struct(">?I")


@dataclass(slots=True)
class Call:
    message: memoryview
    # Holds the message's bytes now, and the answer's until it has left.
    claim: Claim
    # On trio's clock.
    deadline: float
    request_id: str | None
    # Encodes the answer's headers ahead of time, once the call can no longer be refused.
    begin_answer: Callable[[], None]


@dataclass(frozen=True, slots=True)
class Method:
    # Gives the pieces of the answer's message.
    handle: Callable[[Call], Awaitable[Sequence[Buffer]]]
    admin: bool = False


def parse(kind: type[M], data: Buffer) -> M:
    try:
        return kind.FromString(bytes(data))
    except DecodeError as error:
        raise malformed(error) from None


async def receive_message(stream: Stream, limits: Limits, claim: Claim) -> memoryview:
    """Decompressed, and claimed as it arrives."""
    message, patience = bytearray(), Patience(limits.io_timeout)

    def check(size: int) -> None:
        if size > limits.max_frame_bytes:
            raise over_limit("the request's bytes number at least", size, limits, "max_frame_bytes")

    def append(piece: bytes) -> None:
        check(len(message) + len(piece))
        claim.grow(len(piece))
        message.extend(piece)

    async def more() -> bytes:
        try:
            return await stream.receive(patience)
        except trio.TooSlowError:
            reason = f"the request came too slowly; io_timeout is {limits.io_timeout:g} s"
            raise GerundError(Code.DEADLINE_EXCEEDED, reason) from None

    piece = b""
    while len(piece) < PREFIX.size:
        if not (arrived := await more()):
            raise invalid("the call has no message")
        piece += arrived
    compressed, missing = PREFIX.unpack_from(piece)
    check(missing)
    claim.check(missing)
    inflater = _inflater(stream) if compressed else None
    piece = piece[PREFIX.size :]
    while True:
        if (missing := missing - len(piece)) < 0:
            raise invalid("the call has more than one message")
        if inflater:
            await inflater.feed(piece, append)
        else:
            append(piece)
        if not (piece := await more()):
            break
    if missing:
        raise invalid(f"the call ends {missing} bytes before its message does")
    if inflater:
        inflater.finish()
    return memoryview(message)


def _inflater(stream: Stream) -> Inflater:
    encoding = stream.headers.get(b"grpc-encoding", b"identity").decode("latin-1")
    if encoding not in ("gzip", "deflate"):
        reason = f"the compression {encoding!r:.40} is not supported; use gzip or deflate"
        raise GerundError(Code.UNSUPPORTED, reason)
    return Inflater()
