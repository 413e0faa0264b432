"""Receiving a request's body within the daemon's limits, decompressed."""

import zlib
from collections.abc import Mapping
from http import HTTPStatus
from typing import Self

import trio
from hypercorn.typing import ASGIReceiveCallable

from gerund.errors import Code, GerundError
from gerund_daemon.frontends.http.messages import HEADER_LENGTH, HttpError, invalid
from gerund_daemon.serving.budget import Budget
from gerund_daemon.system.settings import Limits, over_limit

_STEP_BYTES = 256 * 1024
# A client that sends more slowly than this, once `io_timeout` is used up, is timed out.
_SLOWEST_BYTES_PER_SECOND = 64 * 1024
# Parsed JSON takes about this many times the memory of its text.
_JSON_GROWTH = 8
_ANY_HEADER = zlib.MAX_WBITS + 32


class Body:
    """Counts against the daemon's budget as it arrives, until the context ends."""

    def __init__(self, receive: ASGIReceiveCallable, limits: Limits, budget: Budget) -> None:
        self.data = bytearray()
        self.complete = False
        self.disconnected = False
        self._receive = receive
        self._limits = limits
        self._budget = budget
        self._held = 0
        self._patience = limits.io_timeout

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._budget.held -= self._held

    async def read(self, headers: Mapping[str, str]) -> int:
        """Fill `data`, and return how many of its first bytes are JSON."""
        json_length = _length(headers, HEADER_LENGTH)
        self._check(json_length or 0, ["max_json_bytes"])
        keys = ["max_frame_bytes"] + ["max_json_bytes"] * (json_length is None)
        declared = _length(headers, "content-length") or 0
        self._check(declared, keys)
        self._budget.check(declared)

        inflater = _inflater(headers)
        while not self.complete:
            chunk = await self._next_chunk_in_time()
            if inflater:
                await self._inflate(inflater, chunk, keys)
            else:
                self._append(chunk, keys)
        if self.disconnected:
            raise GerundError(Code.CANCELLED, "the client left")
        if inflater and not inflater.eof:
            raise invalid("the compressed body is cut short")

        json_length = len(self.data) if json_length is None else json_length
        if json_length > len(self.data):
            raise invalid(
                f"{HEADER_LENGTH} is {json_length}, but the body has {len(self.data)} bytes"
            )
        self._hold(_JSON_GROWTH * json_length)
        return json_length

    def hold_answer(self, size: int) -> None:
        """Count the answer too, while it is sent. It exists already, so it is never refused."""
        self._held += size
        self._budget.held += size

    async def next_chunk(self) -> bytes:
        message = await self._receive()
        if message["type"] != "http.request":
            self.complete = self.disconnected = True
            return b""
        self.complete = not message["more_body"]
        return message["body"]

    async def _next_chunk_in_time(self) -> bytes:
        """Waiting uses patience up, and bytes earn it back."""
        timeout, deadline = self._limits.io_timeout, trio.current_time() + self._patience
        with trio.move_on_at(deadline):
            chunk = await self.next_chunk()
            earned = len(chunk) / _SLOWEST_BYTES_PER_SECOND
            self._patience = min(deadline - trio.current_time() + earned, timeout)
            return chunk
        message = f"the body came too slowly; io_timeout is {timeout:g} s"
        raise HttpError(HTTPStatus.REQUEST_TIMEOUT, Code.DEADLINE_EXCEEDED, message)

    async def _inflate(self, inflater: "zlib._Decompress", chunk: bytes, keys: list[str]) -> None:
        """In steps, so that a small body that unpacks to a huge one is stopped early."""
        try:
            while not inflater.eof and (step := inflater.decompress(chunk, _STEP_BYTES)):
                self._append(step, keys)
                chunk = inflater.unconsumed_tail
                await trio.lowlevel.checkpoint()
        except zlib.error as error:
            raise invalid(f"the compressed body is damaged: {error}") from None
        if inflater.unused_data or (inflater.eof and chunk):
            raise invalid("bytes follow the end of the compressed body")

    def _append(self, chunk: bytes, keys: list[str]) -> None:
        self._check(len(self.data) + len(chunk), keys)
        self._hold(len(chunk))
        self.data += chunk

    def _check(self, size: int, keys: list[str]) -> None:
        for key in keys:
            if size > getattr(self._limits, key):
                raise over_limit("the request's bytes number at least", size, self._limits, key)

    def _hold(self, size: int) -> None:
        self._budget.held -= self._held
        try:
            # As a whole, to tell a request that can never fit from a busy daemon.
            self._budget.check(self._held + size)
            self._held += size
        finally:
            self._budget.held += self._held


def _length(headers: Mapping[str, str], name: str) -> int | None:
    text = headers.get(name)
    if text is not None and not (text.isdecimal() and len(text) < 20):
        raise invalid(f"{name} must be a number of bytes, not {text!r:.40}")
    return None if text is None else int(text)


def _inflater(headers: Mapping[str, str]) -> "zlib._Decompress | None":
    encoding = headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        message = f"the content encoding {encoding!r:.40} is not supported; use gzip or deflate"
        raise HttpError(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, Code.UNSUPPORTED, message)
    return None if encoding == "identity" else zlib.decompressobj(_ANY_HEADER)
