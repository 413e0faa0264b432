"""Compressing answers as `Accept-Encoding` allows."""

import zlib
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing

import trio

from gerund.wire.codec import Buffer
from gerund_daemon.frontends.http.messages import EVENT_STREAM, Pieces, Response

_WINDOW_BITS = (("gzip", zlib.MAX_WBITS + 16), ("deflate", zlib.MAX_WBITS))
_SMALLEST_BYTES = 1024
# A larger answer is compressed as it leaves, so that it is never in memory twice.
_STEP_BYTES = 1 << 20


async def compress(response: Response, accepted: str) -> None:
    if not response.stream and response.size < _SMALLEST_BYTES:
        return
    offers = [offer.replace(" ", "").partition(";q=") for offer in accepted.lower().split(",")]
    names = [name for name, _, weight in offers if not weight or weight.strip("0.")]
    encoding, bits = next((entry for entry in _WINDOW_BITS if entry[0] in names), (None, 0))
    # A compressor would hold events back.
    if encoding is None or response.headers.get("content-type") == EVENT_STREAM:
        return
    response.headers |= {"content-encoding": encoding, "vary": "accept-encoding"}
    if response.stream or response.size > _STEP_BYTES:
        source = response.stream or _each_of(response.parts)
        response.parts, response.stream = (), _deflated(source, bits)
    else:
        whole = b"".join(response.parts)
        response.parts = [await trio.to_thread.run_sync(zlib.compress, whole, 1, bits)]


async def _each_of(parts: Sequence[Buffer]) -> Pieces:
    for part in parts:
        yield part


async def _deflated(source: Pieces, bits: int) -> AsyncGenerator[bytes, None]:
    deflater = zlib.compressobj(1, wbits=bits)
    async with aclosing(source):
        async for piece in source:
            for step in _steps(piece):
                yield await trio.to_thread.run_sync(deflater.compress, step)
    yield deflater.flush()


def _steps(piece: Buffer) -> Iterator[memoryview]:
    view = memoryview(piece)
    return (view[start : start + _STEP_BYTES] for start in range(0, len(view), _STEP_BYTES))
