"""Waiting for the parts of one connection's requests, each within its time limit."""

from http import HTTPStatus

import trio

from gerund.errors import Code
from gerund_daemon.frontends.http.messages import HttpError
from gerund_daemon.frontends.http.parsing import Head, RequestParser
from gerund_daemon.frontends.tcp import Patience, TcpStream

_BODY_READ_BYTES = 256 * 1024


class RequestReader:
    """Nothing is read from the socket while an earlier request waits, which bounds pipelining."""

    def __init__(self, stream: TcpStream, io_timeout: float) -> None:
        self._stream = stream
        self._io_timeout = io_timeout
        self._parser = RequestParser()
        self._events = self._parser.events
        self._patience: Patience | None = None
        # Whether the latest request has been read to its end.
        self.at_end = True

    async def head(self) -> Head:
        """The connection is closed if the client stays silent."""
        self.at_end, self._patience = False, None
        if self._events:
            await trio.lowlevel.checkpoint()
        else:
            self._stream.idle_seconds = 0
            while not (self._events or self._parser.in_head):
                self._parser.feed(await self._stream.receive())
            self._stream.idle_seconds = None
        if not self._events:
            with trio.move_on_after(self._io_timeout):
                while not self._events:
                    self._parser.feed(await self._stream.receive())
            if not self._events:
                raise self._too_slow("head")
        head = self._events.popleft()
        if isinstance(head, HttpError):
            raise head
        assert isinstance(head, Head)
        return head

    @property
    def body_has_begun(self) -> bool:
        return bool(self._events)

    async def piece(self) -> bytes:
        """The body's next bytes, or none at its end."""
        while not self._events:
            self._patience = patience = self._patience or Patience(self._io_timeout)
            try:
                with patience.waiting():
                    data = await self._stream.receive(_BODY_READ_BYTES)
            except trio.TooSlowError:
                raise self._too_slow("body") from None
            patience.earn(len(data))
            self._parser.feed(data)
        piece = self._events.popleft()
        if isinstance(piece, HttpError):
            self._events.clear()
            raise piece
        assert isinstance(piece, bytes)
        self.at_end = not piece
        return piece

    def skip_body(self) -> None:
        """Drop what has come of a refused request. If that is all of it, the connection is good."""
        while not self.at_end and self._events and isinstance(self._events[0], bytes):
            self.at_end = not self._events.popleft()

    def _too_slow(self, part: str) -> HttpError:
        message = f"the request's {part} came too slowly; io_timeout is {self._io_timeout:g} s"
        return HttpError(HTTPStatus.REQUEST_TIMEOUT, Code.DEADLINE_EXCEEDED, message)
