"""Sending one response, whole or as a stream of chunks."""

import time
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus

import trio

from gerund.wire.codec import Buffer
from gerund_daemon.frontends.http.messages import Pieces, Response
from gerund_daemon.frontends.tcp import Patience, TcpStream
from gerund_daemon.serving.budget import Claim

# Up to this size, copying the parts together costs less than a write for each.
_JOINED_BYTES = 256 * 1024


class ResponseWriter:
    def __init__(self, stream: TcpStream, io_timeout: float, claim: Claim) -> None:
        self._stream = stream
        self._patience = Patience(io_timeout)
        self._claim = claim

    async def go_on(self) -> None:
        """The answer to `Expect: 100-continue`."""
        await self._send(b"HTTP/1.1 100 Continue\r\n\r\n")

    async def whole(self, response: Response, *, with_body: bool) -> None:
        size = response.size
        head = _head(response, f"content-length: {size}\r\n")
        if not with_body:
            await self._send(head)
        elif size <= _JOINED_BYTES:
            await self._send(b"".join((head, *response.parts)))
        else:
            for part in (head, *response.parts):
                await self._send(part)
                await trio.lowlevel.checkpoint()

    async def stream_head(self, response: Response, *, chunked: bool) -> None:
        await self._send(_head(response, "transfer-encoding: chunked\r\n" if chunked else ""))

    async def stream_body(
        self, first: Buffer, rest: Pieces, unsent: Claim, *, chunked: bool
    ) -> None:
        """Each piece leaves at once, and the next is not made until the socket has taken it."""
        piece: Buffer | None = first
        while piece is not None:
            # An empty chunk would end the body.
            if size := len(piece):
                unsent.settle(size)
                await self._send(b"".join((b"%x\r\n" % size, piece, b"\r\n")) if chunked else piece)
                unsent.settle(0)
            await trio.lowlevel.checkpoint()
            piece = await anext(rest, None)
        if chunked:
            await self._send(b"0\r\n\r\n")

    async def _send(self, data: Buffer) -> None:
        await self._stream.send(data, self._patience, self._claim.note_progress)


def _head(response: Response, framing: str) -> bytes:
    lines = "".join([f"{name}: {value}\r\n" for name, value in response.headers.items()])
    return f"{_opening(response.status, int(time.time()))}{lines}{framing}\r\n".encode()


@lru_cache(maxsize=8)
def _opening(status: HTTPStatus, second: int) -> str:
    return f"HTTP/1.1 {status:d} {status.phrase}\r\ndate: {formatdate(second, usegmt=True)}\r\n"
