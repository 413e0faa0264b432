"""Receiving a request's body within the daemon's limits, decompressed."""

from collections.abc import Mapping
from http import HTTPStatus

from gerund.errors import Code
from gerund_daemon.frontends.http.messages import HEADER_LENGTH, HttpError
from gerund_daemon.frontends.http.reading import RequestReader
from gerund_daemon.frontends.inference_protocol.requests import invalid
from gerund_daemon.frontends.inflating import Inflater
from gerund_daemon.serving.budget import Claim
from gerund_daemon.system.settings import Limits, over_limit

# Parsed JSON takes about this many times the memory of its text.
_JSON_GROWTH = 8


class Body:
    """Making one refuses what its headers show to be too large. It is claimed as it arrives."""

    def __init__(self, headers: Mapping[str, str], limits: Limits, claim: Claim) -> None:
        self._data = bytearray()
        self._limits = limits
        self._claim = claim
        self._json_length = _length(headers, HEADER_LENGTH)
        self._inflater = _inflater(headers)
        declared = _length(headers, "content-length") or 0
        self._check(declared)
        claim.check(declared)

    async def read(self, reader: RequestReader) -> tuple[memoryview, memoryview]:
        """The JSON, and the raw bytes that follow it."""
        while piece := await reader.piece():
            if self._inflater:
                await self._inflater.feed(piece, self._append)
            else:
                self._append(piece)
        if self._inflater:
            self._inflater.finish()
        data = memoryview(self._data)
        json_length = len(data) if self._json_length is None else self._json_length
        if json_length > len(data):
            raise invalid(f"{HEADER_LENGTH} is {json_length}, but the body has {len(data)} bytes")
        self._claim.grow(_JSON_GROWTH * json_length)
        return data[:json_length], data[json_length:]

    def _append(self, piece: bytes) -> None:
        self._check(len(self._data) + len(piece))
        self._claim.grow(len(piece))
        self._data += piece

    def _check(self, size: int) -> None:
        limits = self._limits
        json_size = size if self._json_length is None else self._json_length
        if size > limits.max_frame_bytes:
            raise over_limit("the request's bytes number at least", size, limits, "max_frame_bytes")
        if json_size > limits.max_json_bytes:
            raise over_limit(
                "the JSON's bytes number at least", json_size, limits, "max_json_bytes"
            )


def _length(headers: Mapping[str, str], name: str) -> int | None:
    text = headers.get(name)
    if text is not None and not (text.isdecimal() and len(text) <= 20):
        raise invalid(f"{name} must be a number of bytes, not {text!r:.40}")
    return None if text is None else int(text)


def _inflater(headers: Mapping[str, str]) -> Inflater | None:
    encoding = headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        message = f"the content encoding {encoding!r:.40} is not supported; use gzip or deflate"
        raise HttpError(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, Code.UNSUPPORTED, message)
    return None if encoding == "identity" else Inflater()
