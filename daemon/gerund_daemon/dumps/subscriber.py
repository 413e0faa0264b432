"""One subscriber's queue: bounded in bytes, and exact about what it lost."""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import trio

from gerund.errors import GerundError
from gerund.wire.codec import Buffer, Fields
from gerund.wire.records import Record, pack_record
from gerund.wire.selection import Selection, Steps
from gerund_daemon.dumps.sink import Sink

# What Python spends on a queued item and on each record in it, beyond their bytes.
_ITEM_OVERHEAD = 600
_RECORD_OVERHEAD = 50
# Queued items leave together, up to about this many bytes, so that their reader wakes once.
_BURST_BYTES = 64 << 10


class Item(NamedTuple):
    """Records of one step."""

    fields: Fields
    payload: Buffer = b""

    @property
    def size(self) -> int:
        records = self.fields["records"]
        overhead = _ITEM_OVERHEAD + _RECORD_OVERHEAD * len(records)
        return sum(map(len, records)) + len(self.payload) + overhead


class Subscriber:
    """The queue takes any item while it is under its limit, so a larger tensor still arrives.

    Once full it is `paused`, and drops everything until half of it has been sent.
    """

    def __init__(
        self,
        key: str,
        model: str,
        selection: Selection,
        limit: int,
        sink: Sink,
        on_pause: Callable[["Subscriber"], None],
    ) -> None:
        self.key, self.model, self.selection, self.sink = key, model, selection, sink
        self.held = 0
        self.paused = False
        self.next_step = selection.first_step
        self.last_step = None if selection.steps is None else Steps(selection.steps).last
        self.ended = False
        # Of the model that was serving when the subscription began.
        self.checksum = ""
        self._limit, self._on_pause = limit, on_pause
        self._items: deque[Item] = deque()
        self._gap: Record | None = None
        self._error: GerundError | None = None
        self._numbers: dict[object, int] = {}
        self._arrivals = trio.lowlevel.ParkingLot()
        self._departures = trio.lowlevel.ParkingLot()

    def number(self, worker: object, step: int, *, ended: bool) -> int:
        """The number of a worker's current step. During a swap two workers count side by side."""
        if self.selection.steps is None and self.selection.every == 1:
            step = self._numbers.setdefault(worker, self.next_step)
            if ended:
                del self._numbers[worker]
        self.next_step = max(self.next_step, step + 1)
        return step

    async def wait_for_room(self, timeout: float) -> bool:
        """False if nothing at all was read for that long."""
        while self.held >= self._limit and not self.ended:
            with trio.move_on_after(timeout) as wait:
                await self._departures.park()
            if wait.cancelled_caught:
                return False
        return True

    def offer(self, item: Item, *, crowded: bool) -> bool:
        """Queue the item if it may be. `crowded` says that all queues together are full."""
        self._pause_if(self.held >= self._limit or (crowded and self.held > 0))
        if not self.paused:
            self._append(item)
        return not self.paused

    def lose(self, step: int, records: int, steps: int, message: str = "") -> None:
        """`message` says why more may have been lost than could be counted."""
        gap = self._gap = self._gap or Record("gap", step=step, time=time.time())
        gap.dropped += records
        gap.dropped_steps += steps
        if message:
            gap.message, gap.exact = message, False
        # Gaps alone must not make a queue grow without end.
        self._pause_if(self.held >= self._limit)
        if not self.paused:
            self._close_gap()

    def end(self, error: GerundError | None = None) -> None:
        """What is queued is still sent."""
        if not self.ended:
            self._close_gap()
            self.ended, self._error = True, error
            self._arrivals.unpark_all()
            self._departures.unpark_all()

    async def send_until_ended(self) -> None:
        await self.sink.send({"subscribed": {"checksum": self.checksum}})
        burst = 0
        while self._items or not self.ended:
            if not self._items:
                await self._arrivals.park()
                continue
            item = self._items.popleft()
            burst += (size := item.size)
            more = bool(self._items) and burst < _BURST_BYTES
            await self.sink.send(item.fields, (item.payload,), more)
            self.held -= size
            del item
            self._departures.unpark_all()
            if self.paused and self.held <= self._limit // 2:
                self._close_gap()
                self._pause(False)
            if not more:
                burst = 0
                # A send that fits the socket does not yield, and the queue may be long.
                await trio.lowlevel.checkpoint()
        if self._error:
            raise self._error

    def _pause_if(self, is_full: bool) -> None:
        if is_full and not (self.paused or self.selection.lossless):
            self._pause(True)

    def _pause(self, paused: bool) -> None:
        self.paused = paused
        self._on_pause(self)

    def _close_gap(self) -> None:
        gap, self._gap = self._gap, None
        if gap:
            records = [pack_record(gap, arrays=False)[0]]
            envelope = {"model": self.model, "step": gap.step, "time": gap.time}
            self._append(Item(envelope | {"records": records}))

    def _append(self, item: Item) -> None:
        self._items.append(item)
        self.held += item.size
        self._arrivals.unpark_all()
