"""Decompressing a request in steps, so that a small one that unpacks to a huge one stops early."""

import zlib
from collections.abc import Callable

import trio

from gerund_daemon.frontends.inference_protocol.requests import invalid

_STEP_BYTES = 256 * 1024
_ANY_HEADER = zlib.MAX_WBITS + 32


class Inflater:
    """For gzip and deflate."""

    def __init__(self) -> None:
        self._stream = zlib.decompressobj(_ANY_HEADER)

    async def feed(self, piece: bytes, append: Callable[[bytes], None]) -> None:
        stream = self._stream
        try:
            while not stream.eof:
                step, piece = stream.decompress(piece, _STEP_BYTES), stream.unconsumed_tail
                if not step:
                    break
                append(step)
                await trio.lowlevel.checkpoint()
        except zlib.error as error:
            raise invalid(f"the compressed body is damaged: {error}") from None
        if stream.unused_data or (stream.eof and piece):
            raise invalid("bytes follow the end of the compressed body")

    def finish(self) -> None:
        if not self._stream.eof:
            raise invalid("the compressed body is cut short")
