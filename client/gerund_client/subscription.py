"""A live stream of dump records, for both clients."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from gerund.wire.records import Payload, Record, unpack_records
from gerund.wire.selection import Selection
from gerund_client.blocking import BlockingRunner
from gerund_client.operations import Operation, Streamed, seconds_to_wait

if TYPE_CHECKING:
    from gerund_client.trio_runner import TrioRunner


class _Feed:
    """The records of one connection."""

    def __init__(self, path: Path, model: str, selection: Selection) -> None:
        self._path = path
        self._request = {"op": "subscribe", "model": model, **selection.to_wire()}
        self._stream: Streamed | None = None
        self._records: deque[Record] = deque()
        self._live = self._ended = False

    @property
    def finished(self) -> bool:
        """Whether no record is to come: `steps` are done, or it failed or was closed."""
        return self._ended and not self._records

    def close(self) -> None:
        self._ended = True
        self._records.clear()
        if self._stream:
            self._stream.close()

    def _open(self, timeout: float = math.inf) -> Operation[None]:
        if not (self._live or self._ended):
            self._stream = self._stream or Streamed(self._path, self._request)
            try:
                self._live = (yield from self._stream.get(timeout)) is not None
            except BaseException:
                self.close()
                raise

    def _get(self, timeout: float | None) -> Operation[Record | None]:
        wait = seconds_to_wait(timeout)
        deadline = time.monotonic() + wait
        yield from self._open(wait)
        while self._live and not (self._records or self._ended):
            assert self._stream
            try:
                frame = yield from self._stream.get(max(0, deadline - time.monotonic()))
            except Exception:
                self.close()
                raise
            if frame is None:
                return None
            self._ended = "item" not in frame.header
            item, payload = frame.header.get("item", {}), Payload(frame.payload)
            self._records += unpack_records(item.get("records", ()), payload, item)
        return self._records.popleft() if self._records else None


class Subscription(_Feed):
    """Live from the start. Iterating ends when it is `finished`."""

    def __init__(self, path: Path, model: str, selection: Selection) -> None:
        super().__init__(path, model, selection)
        self._run = BlockingRunner().run
        self._run(self._open())

    def get(self, timeout: float | None = None) -> Record | None:
        """The next record, or None on a time-out or when `finished`.

        After the last record it raises `not_found` if the model was unloaded, and `unavailable`
        if the daemon went away.
        """
        return self._records.popleft() if self._records else self._run(self._get(timeout))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Record:
        if record := self.get():
            return record
        raise StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncSubscription(_Feed):
    """`Subscription`, awaited. It is live once it has been entered or awaited."""

    def __init__(self, path: Path, model: str, selection: Selection, runner: TrioRunner) -> None:
        super().__init__(path, model, selection)
        self._run = runner.run

    async def get(self, timeout: float | None = None) -> Record | None:
        return await self._run(self._get(timeout))

    async def aclose(self) -> None:
        self.close()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Record:
        if record := await self.get():
            return record
        raise StopAsyncIteration

    async def __aenter__(self) -> Self:
        await self._run(self._open())
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()
