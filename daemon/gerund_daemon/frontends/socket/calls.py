"""What the handler of an operation is given."""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import trio

from gerund.errors import Code, GerundError
from gerund.wire.codec import Buffer, Fields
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
        self._arrivals, self.chunks = trio.open_memory_channel[Buffer](CHUNKS_AHEAD)

    @property
    def reader(self) -> Fields:
        return {"uid": self.peer.uid, "pid": self.peer.pid}

    async def send(self, item: Fields, buffers: Sequence[Buffer] = ()) -> None:
        """Stream an item, and wait until the socket has taken all of it."""
        self._channel.send({"id": self.fields["id"], "item": item}, buffers)
        await self._channel.flushed()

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


@dataclass(frozen=True, slots=True)
class Operation:
    # Returns the result, or raises GerundError.
    handler: Callable[[Call], Awaitable[Fields]]
    admin: bool
