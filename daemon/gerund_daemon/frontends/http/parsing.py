"""Bytes to the heads and bodies of HTTP/1.1 requests, with no I/O."""

from collections import deque
from dataclasses import dataclass
from http import HTTPStatus
from typing import TypeAlias

import httptools

from gerund.errors import Code
from gerund_daemon.frontends.http.messages import HttpError

MAX_HEAD_BYTES = 64 * 1024
_FRAMING = ("content-length", "transfer-encoding")


@dataclass(slots=True)
class Head:
    method: str
    target: bytes
    version: str
    # By lower-case name. The values of a repeated header are joined with commas.
    headers: dict[str, str]
    keep_alive: bool


# A head, the pieces of its body, and then an empty piece. Nothing follows an error.
Event: TypeAlias = Head | bytes | HttpError


class RequestParser:
    """`feed` appends to `events`. The `on_` methods are httptools' callbacks."""

    def __init__(self) -> None:
        self.events: deque[Event] = deque()
        # Whether a request has begun and its head is not whole.
        self.in_head = False
        self._parser = httptools.HttpRequestParser(self)
        self._target = b""
        self._headers: dict[str, str] = {}
        self._head_bytes = 0
        # Bytes fed since the last event: httptools buffers a line of any length.
        self._pending_bytes = 0
        self._declining_upgrade = False

    def feed(self, data: bytes) -> None:
        self._pending_bytes += len(data)
        while data:
            try:
                self._parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                data = self._decline_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserError as error:
                message = f"this is not valid HTTP/1.1: {error}"
                self.events.append(HttpError(HTTPStatus.BAD_REQUEST, Code.PROTOCOL_ERROR, message))
                return
        if self._pending_bytes > MAX_HEAD_BYTES:
            self.events.append(_head_too_large())

    def on_message_begin(self) -> None:
        if not self._declining_upgrade:
            self.in_head, self._target, self._headers, self._head_bytes = True, b"", {}, 0

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        # Trailers come here too, and are ignored.
        self._head_bytes += len(name) + len(value) + len(b": \r\n")
        if self.in_head and self._head_bytes <= MAX_HEAD_BYTES:
            key, text = name.decode("latin-1").lower(), value.rstrip().decode("latin-1")
            self._headers[key] = f"{self._headers[key]}, {text}" if key in self._headers else text

    def on_headers_complete(self) -> None:
        if self._declining_upgrade:
            self._declining_upgrade = False
            return
        self.in_head, self._pending_bytes, parser = False, 0, self._parser
        self._declining_upgrade = parser.should_upgrade()
        if self._head_bytes + len(self._target) > MAX_HEAD_BYTES:
            self.events.append(_head_too_large())
            return
        method, version = parser.get_method().decode(), parser.get_http_version()
        self.events.append(
            Head(method, self._target, version, self._headers, parser.should_keep_alive())
        )

    def on_body(self, piece: bytes) -> None:
        self._pending_bytes = 0
        if piece:
            self.events.append(piece)

    def on_message_complete(self) -> None:
        if not self._declining_upgrade:
            self.events.append(b"")

    def _decline_upgrade(self) -> bytes:
        """A stand-in head, which makes a new parser read the body that the old one skipped."""
        self._parser = httptools.HttpRequestParser(self)
        lines = [f"{name}: {self._headers[name]}\r\n" for name in _FRAMING if name in self._headers]
        return f"POST / HTTP/1.1\r\n{''.join(lines)}\r\n".encode("latin-1")


def _head_too_large() -> HttpError:
    message = f"a request's head or trailers may have at most {MAX_HEAD_BYTES} bytes"
    return HttpError(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, Code.RESOURCE_EXHAUSTED, message)
