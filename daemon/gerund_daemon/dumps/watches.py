"""The daemon's watches: tells each worker its own, and counts and passes on their hits."""

import secrets
from collections import defaultdict
from collections.abc import AsyncIterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from weakref import WeakSet

import structlog
import trio

from gerund.errors import Code, GerundError
from gerund.wire.codec import Buffer, Fields, Frame
from gerund.wire.drift import FEWEST_BASELINE_REQUESTS, Baseline, Moments
from gerund.wire.watches import Watch
from gerund_daemon.dumps.sink import Sink
from gerund_daemon.dumps.watch_files import WatchFiles
from gerund_daemon.models.manager import ModelManager
from gerund_daemon.models.observer import Observed, Observer
from gerund_daemon.system.settings import over_limit

# A reader that is further behind misses hits, which still count and leave reports.
_UNREAD_HITS = 256
_HIT_FIELDS = ("time", "request_ids", "op_name", "op_type", "cause", "message", "report_id")

log = structlog.get_logger()


@dataclass(slots=True)
class _Entry:
    watch: Watch
    is_stored: bool = False
    hits: int = 0
    # To the caller that a watch lasts for, unless it is stored.
    reader: trio.MemorySendChannel[Fields] | None = field(default=None, repr=False)

    def describe(self) -> Fields:
        return self.watch.summary() | {"stored": self.is_stored, "hits": self.hits}


class Watches(Observer):
    """A watch belongs to a model's name. Observe after the `DumpServer`, which saves reports."""

    def __init__(self, manager: ModelManager) -> None:
        self._manager = manager
        self._files = WatchFiles(manager.store.root / "watches")
        self._entries: dict[str, _Entry] = {}
        self._deployments = WeakSet[Observed]()

    async def restore(self) -> None:
        for watch in await trio.to_thread.run_sync(self._files.read_all):
            self._entries[watch.id] = _Entry(watch, is_stored=True)

    async def define(self, request: Fields, baseline: AsyncIterable[Buffer] | None) -> Watch:
        """A new watch. Its baseline comes from running these recorded requests on the model."""
        given = {key: request.get(key) for key in ("model", "selection", "when")}
        watch = Watch.from_wire(given | {"id": secrets.token_hex(4)})
        if baseline is None:
            if watch.when is None:
                raise GerundError(Code.INVALID_ARGUMENT, "a watch needs a condition or a baseline")
            return watch
        samples = defaultdict[str, list[Moments]](list)
        question = {"selection": watch.selection.to_wire()}
        async for exchange in baseline:
            deployment = self._manager.deployment(watch.model)
            answer = await deployment.ask("measure", question, (exchange,))
            for name, moments in answer["moments"].items():
                samples[name].append(Moments(*moments))
        return replace(watch, baselines=await trio.to_thread.run_sync(_baselines, samples))

    async def store(self, watch: Watch) -> Fields:
        """It then lasts until it is removed, or its model is."""
        entry = _Entry(watch)
        try:
            await self._start(entry)
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(self._files.write, watch)
                entry.is_stored = True
                if watch.id not in self._entries:
                    await trio.to_thread.run_sync(self._files.remove, watch)
                    raise GerundError(Code.NOT_FOUND, f"model {watch.model!r} was unloaded")
        finally:
            if not entry.is_stored:
                self._stop(entry)
        return entry.describe()

    async def follow(self, watch: Watch, sink: Sink) -> Fields:
        """Send its hits until it is removed or the model unloaded. It ends with this call."""
        reader, hits = trio.open_memory_channel[Fields](_UNREAD_HITS)
        entry = _Entry(watch, reader=reader)
        try:
            await self._start(entry)
            await sink.send({"watching": entry.describe()})
            async for hit in hits:
                await sink.send({"hit": hit})
        finally:
            self._stop(entry)
        return entry.describe()

    async def describe(self, model: str) -> list[Fields]:
        states = {}
        if self._manager.info(model).state == "ready":
            states = await self._manager.deployment(model).ask("tripwire_states", {})
        unknown = {"checked": 0, "problem": ""}
        return [e.describe() | states.get(e.watch.id, unknown) for e in self._entries_of(model)]

    async def remove(self, model: str, watch_id: str) -> None:
        entry = self._entries.get(watch_id)
        if entry is None or entry.watch.model != model:
            known = ", ".join(e.watch.id for e in self._entries_of(model)) or "none"
            message = f"model {model!r:.200} has no watch {watch_id!r:.60} (it has: {known})"
            raise GerundError(Code.NOT_FOUND, message)
        with trio.CancelScope(shield=True):
            if entry.is_stored:
                await trio.to_thread.run_sync(self._files.remove, entry.watch)
            self._stop(entry)

    def worker_started(self, deployment: Observed) -> None:
        self._deployments.add(deployment)
        for entry in self._entries_of(deployment.name):
            deployment.tell("set_tripwire", {"watch": entry.watch.to_wire(), "follows": True})

    async def worker_event(self, deployment: Observed, frame: Frame) -> None:
        incident = frame.header["event"].get("incident")
        if incident and "watch" in incident:
            deployment.counters.watch_hits += 1
            if entry := self._entries.get(incident["watch"]):
                entry.hits += 1
                if entry.reader:
                    with suppress(trio.WouldBlock):
                        entry.reader.send_nowait({key: incident.get(key) for key in _HIT_FIELDS})

    def worker_lost(self, model: str) -> None:
        """The next one is told of the watches when it starts."""

    def model_unloaded(self, model: str) -> None:
        for entry in self._entries_of(model):
            if not entry.is_stored:
                self._stop(entry)

    async def model_removed(self, model: str) -> None:
        for entry in self._entries_of(model):
            try:
                await self.remove(model, entry.watch.id)
            except GerundError as error:
                log.warning("watch_left_behind", model=model, reason=error)

    async def _start(self, entry: _Entry) -> None:
        watch, limits = entry.watch, self._manager.settings.limits
        await self._manager.ready_info(watch.model)
        if (count := len(self._entries_of(watch.model)) + 1) > limits.max_subscribers:
            raise over_limit("the model's watches would number", count, limits, "max_subscribers")
        serving, fields = self._manager.deployment(watch.model), watch.to_wire()
        self._entries[watch.id] = entry
        for other in self._deployments:
            if other.name == watch.model and other is not serving:
                other.tell("set_tripwire", {"watch": fields, "follows": True})
        await serving.ask("set_tripwire", {"watch": fields, "follows": False})
        log.info("watch_added", model=watch.model, watch=watch.id)

    def _stop(self, entry: _Entry) -> None:
        if self._entries.pop(entry.watch.id, None):
            for deployment in self._deployments:
                if deployment.name == entry.watch.model:
                    deployment.tell("clear_tripwire", {"watch": entry.watch.id})
        if entry.reader:
            entry.reader.close()

    def _entries_of(self, model: str) -> list[_Entry]:
        return [entry for entry in self._entries.values() if entry.watch.model == model]


def _baselines(samples: Mapping[str, Sequence[Moments]]) -> dict[str, Baseline]:
    enough = {name: s for name, s in samples.items() if len(s) >= FEWEST_BASELINE_REQUESTS}
    if not enough:
        raise GerundError(
            Code.INVALID_ARGUMENT,
            f"a baseline needs {FEWEST_BASELINE_REQUESTS} requests in which a selected tensor has "
            f"finite values, and this one has {max(map(len, samples.values()), default=0)}",
        )
    return {name: Baseline.of(moments) for name, moments in enough.items()}
