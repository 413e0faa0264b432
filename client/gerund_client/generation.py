"""The `generate` operation and its stream, for both clients."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from gerund.errors import Code, GerundError
from gerund.wire.codec import Fields
from gerund.wire.generation import Choice, Generated, GenerationRequest
from gerund_client.blocking import BlockingRunner
from gerund_client.operations import GRACE_SECONDS, Endpoint, Operation, Streamed, seconds_to_wait

if TYPE_CHECKING:
    from gerund_client.trio_runner import TrioRunner


def generation_call(
    name: str, timeout: float | None = None, request_id: str | None = None, **options: Any
) -> Fields:
    wanted = GenerationRequest(**{key: v for key, v in options.items() if v is not None})
    call = {"op": "generate", "model": name, "request_id": request_id, **wanted.to_wire()}
    return call if timeout is None else call | {"timeout": seconds_to_wait(timeout)}


def generate(endpoint: Endpoint, call: Fields) -> Operation[Generated]:
    frame = yield from endpoint.call(call, timeout=call.get("timeout", math.inf) + GRACE_SECONDS)
    return Generated.from_wire(frame.header["result"], frame.payload)


class _Pieces:
    """It has a connection of its own, so dropping it ends the request, as closing it does."""

    def __init__(self, path: Path, call: Fields) -> None:
        self._path = path
        self._stream: Streamed | None = Streamed(path, call)
        self._deadline = time.monotonic() + call.get("timeout", math.inf)
        # Once the last piece has been read.
        self.result: Generated | None = None

    def close(self) -> None:
        stream, self._stream = self._stream, None
        if stream:
            stream.close()

    def _next(self) -> Operation[Choice | None]:
        if not self._stream:
            return None
        try:
            patience = max(0, self._deadline - time.monotonic()) + GRACE_SECONDS
            if (frame := (yield from self._stream.get(patience))) is None:
                message = f"gerundd at {self._path} did not answer within the time-out"
                raise GerundError(Code.DEADLINE_EXCEEDED, message)
        except Exception:
            self.close()
            raise
        if "item" in frame.header:
            return Choice.from_wire(frame.header["item"])
        self.close()
        self.result = Generated.from_wire(frame.header["result"], frame.payload)
        return None


class GenerationStream(_Pieces):
    """An iterator over the pieces of a request's choices, as they are made."""

    def __init__(self, path: Path, call: Fields) -> None:
        super().__init__(path, call)
        self._run = BlockingRunner().run

    def __iter__(self) -> Iterator[Choice]:
        return self

    def __next__(self) -> Choice:
        if piece := self._run(self._next()):
            return piece
        raise StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncGenerationStream(_Pieces):
    """`GenerationStream`, awaited."""

    def __init__(self, path: Path, call: Fields, runner: TrioRunner) -> None:
        super().__init__(path, call)
        self._run = runner.run

    async def aclose(self) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Choice:
        if piece := await self._run(self._next()):
            return piece
        raise StopAsyncIteration

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()
