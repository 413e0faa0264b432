"""A job's answer, for a task that waits for it."""

from collections import deque
from typing import Self

import trio

from gerund.errors import GerundError
from gerund.wire.codec import Buffer, Fields, Frame
from gerund_daemon.serving.budget import Claim
from gerund_daemon.serving.jobs import Outcome

# What Python spends on an item that waits, beyond its payload.
_ITEM_OVERHEAD = 600


class Answer:
    """Any number of items, then a result. What has come and was not read counts in the claim.

    `async for item, payload in answer` gives the items, and raises the job's error after them.
    """

    __slots__ = ("_claim", "_items", "_outcome", "_reader")

    def __init__(self, claim: Claim) -> None:
        self._claim = claim
        self._items: deque[Frame] = deque()
        self._outcome: Outcome | None = None
        self._reader: trio.lowlevel.Task | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[Fields, Buffer]:
        await trio.lowlevel.checkpoint_if_cancelled()
        while not self._items and self._outcome is None:
            await self._arrival()
        if not self._items:
            await self.result()
            raise StopAsyncIteration
        frame = self._items.popleft()
        self._claim.settle(self._claim.size - _size_of(frame))
        return frame.header["item"], frame.payload

    @property
    def has_items(self) -> bool:
        """Whether the next item has come already."""
        return bool(self._items)

    async def result(self) -> tuple[Fields, Buffer]:
        """The result and its payload, or the job's error."""
        while self._outcome is None:
            await self._arrival()
        if isinstance(self._outcome, GerundError):
            # Several jobs may share one error, and raising it would give it a traceback.
            raise GerundError(self._outcome.code, self._outcome.message)
        return self._outcome

    def add_item(self, frame: Frame) -> None:
        """Raises if the budget has no room, which ends the job: a worker waits for no reader."""
        self._claim.grow(_size_of(frame))
        self._items.append(frame)
        self._wake()

    def finish(self, outcome: Outcome) -> None:
        self._outcome = outcome
        size = 0 if isinstance(outcome, GerundError) else len(outcome[1])
        self._claim.settle(size + sum(map(_size_of, self._items)))
        self._wake()

    async def _arrival(self) -> None:
        """As with a trio.Event, at half the cost, since one task alone reads an answer."""
        self._reader = trio.lowlevel.current_task()
        await trio.lowlevel.wait_task_rescheduled(self._stop_waiting)

    def _stop_waiting(self, _: object) -> trio.lowlevel.Abort:
        self._reader = None
        return trio.lowlevel.Abort.SUCCEEDED

    def _wake(self) -> None:
        reader, self._reader = self._reader, None
        if reader is not None:
            trio.lowlevel.reschedule(reader)


def _size_of(item: Frame) -> int:
    return len(item.payload) + _ITEM_OVERHEAD
