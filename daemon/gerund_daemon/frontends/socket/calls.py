"""What the handler of an operation is given."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass

import trio

from gerund.errors import Code, GerundError
from gerund.wire.codec import Buffer, Fields
from gerund.wire.messages import required
from gerund_daemon.serving.channel import Channel
from gerund_daemon.system.access import Peer

# How many chunks a handler may ask for before it reads the first.
CHUNKS_AHEAD = 2


class Call:
    """One request. A `cancel` from the client, or its leaving, cancels the handler's task."""

    def __init__(self, fields: Fields, peer: Peer, session: int, channel: Channel) -> None:
        self.fields = fields
        self.peer = peer
        self.session = session
        self.scope = trio.CancelScope()
        self.error = GerundError(Code.CANCELLED, "the request was cancelled")
        self._channel = channel
        self._arrivals, self._chunks = trio.open_memory_channel[Buffer](CHUNKS_AHEAD)

    @property
    def reader(self) -> Fields:
        return {"uid": self.peer.uid, "pid": self.peer.pid}

    async def send(self, item: Fields, buffers: Sequence[Buffer] = (), more: bool = False) -> None:
        """Stream an item, and wait until the socket has taken all of it, unless `more` follow."""
        self._channel.send({"id": self.fields["id"], "item": item}, buffers, more=more)
        await self._channel.flushed()

    async def next_chunk(self, io_timeout: float) -> Buffer:
        with trio.move_on_after(io_timeout):
            return await self._chunks.receive()
        raise GerundError(
            Code.DEADLINE_EXCEEDED, f"the upload stalled; io_timeout is {io_timeout:g} s"
        )

    def exchanges(self, field: str, io_timeout: float) -> AsyncIterator[Buffer]:
        """Asks the client in turn for the recorded requests, of which `field` gives the number."""
        if (count := required(self.fields, field, int)) < 1:
            raise GerundError(Code.INVALID_ARGUMENT, f"{field!r} must be above 0, not {count}")
        return _Exchanges(self, count, io_timeout)

    def wait_for_slow_reader(self) -> None:
        """Lift the time-out on unread replies, for a handler that bounds its own backlog."""
        self._channel.write_timeout = math.inf

    def cancel(self, error: GerundError | None = None) -> None:
        self.error = error or self.error
        self.scope.cancel()

    def chunk_arrived(self, chunk: Buffer) -> None:
        try:
            self._arrivals.send_nowait(chunk)
        except trio.WouldBlock:
            self.cancel(GerundError(Code.PROTOCOL_ERROR, "a chunk came that was not asked for"))


class _Exchanges(AsyncIterator[Buffer]):
    """Not a generator, which would need closing by a reader that stops early."""

    def __init__(self, call: Call, count: int, io_timeout: float) -> None:
        self._call, self._io_timeout = call, io_timeout
        self._positions = iter(range(count))

    async def __anext__(self) -> Buffer:
        if (position := next(self._positions, None)) is None:
            raise StopAsyncIteration
        await self._call.send({"exchange": position})
        return await self._call.next_chunk(self._io_timeout)


@dataclass(frozen=True, slots=True)
class Operation:
    # Returns the result, or raises GerundError.
    handler: Callable[[Call], Awaitable[Fields]]
    admin: bool
