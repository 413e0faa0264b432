"""One page's subscriptions. They follow what it shows, and fill the history."""

from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, field, replace

import trio

from gerund.errors import GerundError
from gerund.wire.records import Record
from gerund.wire.selection import Selection
from gerund_client import AsyncClient
from gerund_client.ui.history import History, Served

_RETRY_SECONDS = 0.5


@dataclass(slots=True)
class _Feed:
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    # Set once it is live, has failed or is no longer wanted.
    settled: trio.Event = field(default_factory=trio.Event)
    problem: str = ""


class Feeds:
    def __init__(
        self,
        client: AsyncClient,
        history: History,
        nursery: trio.Nursery,
        changed: Callable[[], None],
    ) -> None:
        self._client, self._history = client, history
        self._nursery, self._changed = nursery, changed
        self._feeds: dict[tuple[Served, Selection], _Feed] = {}

    @property
    def problem(self) -> str:
        return next((feed.problem for feed in self._feeds.values() if feed.problem), "")

    def __len__(self) -> int:
        return len(self._feeds)

    @property
    def are_live(self) -> bool:
        return not self.problem and all(feed.settled.is_set() for feed in self._feeds.values())

    def follow(self, wanted: Collection[tuple[Served, Selection]]) -> None:
        for key in self._feeds.keys() - wanted:
            feed = self._feeds.pop(key)
            feed.scope.cancel()
            feed.settled.set()
        for key in wanted:
            if key not in self._feeds:
                self._feeds[key] = _Feed()
                self._nursery.start_soon(self._keep_reading, self._feeds[key], *key)

    async def settle(self) -> None:
        while waiting := [feed for feed in self._feeds.values() if not feed.settled.is_set()]:
            await waiting[0].settled.wait()

    async def _keep_reading(self, feed: _Feed, model: Served, selection: Selection) -> None:
        with feed.scope:
            while True:
                try:
                    await self._read(feed, model, selection)
                except GerundError as error:
                    self._note(feed, error.message)
                await trio.sleep(_RETRY_SECONDS)

    async def _read(self, feed: _Feed, model: Served, selection: Selection) -> None:
        async with self._client.subscribe(model.name, **asdict(selection)) as stream:
            self._note(feed, "")
            records: dict[str, Record] = {}
            async for record in stream:
                if record.kind == "tensor":
                    # Of a loop's passes, the first with NaN or Inf stays, or else the last.
                    if not _is_spoilt(records.get(record.tensor_name)):
                        records[record.tensor_name] = record
                elif record.kind == "step_end" or (record.kind == "gap" and records):
                    # A tensor that fills the queue by itself arrives, but its step's end is lost.
                    last = next(iter(records.values())) if record.kind == "gap" else record
                    self._history.add(model, replace(last, array=None), records.values())
                    self._changed()
                    records = {}

    def _note(self, feed: _Feed, problem: str) -> None:
        feed.problem = problem
        feed.settled.set()
        self._changed()


def _is_spoilt(record: Record | None) -> bool:
    if not (record and record.stats):
        return False
    return bool(record.stats.nan_count or (record.stats.inf_count and not record.masked))
