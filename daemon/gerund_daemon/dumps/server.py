"""Passes the workers' records to subscribers, and their incidents to the report store."""

import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakSet

import structlog
import trio

from gerund.errors import Code, GerundError
from gerund.wire.codec import Buffer, Fields, Frame
from gerund.wire.records import SPAN_FIELDS
from gerund.wire.selection import Selection
from gerund_daemon.dumps.reports import ReportStore
from gerund_daemon.dumps.sink import Sink
from gerund_daemon.dumps.subscriber import Item, Subscriber
from gerund_daemon.models.deployment import Deployment
from gerund_daemon.models.manager import ModelManager
from gerund_daemon.models.observer import Observed, Observer
from gerund_daemon.system.settings import over_limit

# Statistics are small: a longer queue would only hold stale ones.
_STATISTICS_QUEUE_BYTES = 16 << 20
# All queues together hold this many times `dump_queue_bytes`.
_FULL_QUEUES = 4
_ENVELOPE = ("time", "request_ids", *SPAN_FIELDS)

log = structlog.get_logger()


class DumpServer(Observer):
    """A subscription belongs to a model's name, so it outlives any one worker."""

    def __init__(self, manager: ModelManager) -> None:
        self._manager = manager
        self._subscribers: dict[str, Subscriber] = {}
        self._keys = map(str, itertools.count())
        self._deployments = WeakSet[Observed]()
        self.reports = ReportStore(
            manager.store.root / "overflows",
            lambda: manager.settings.limits.overflow_store_bytes,
        )

    @asynccontextmanager
    async def subscription(
        self, model: str, selection: Selection, sink: Sink
    ) -> AsyncIterator[Subscriber]:
        """Records queue up within the context; the subscriber's `send_until_ended` sends them."""
        deployment = await self._ready(model)
        limits = self._manager.settings.limits
        if len(self._subscribers) >= limits.max_subscribers:
            count = len(self._subscribers) + 1
            raise over_limit("the subscribers would number", count, limits, "max_subscribers")
        limit = limits.dump_queue_bytes
        usual = limit if selection.data == "tensor" else _STATISTICS_QUEUE_BYTES
        limit = min(limit, selection.queue_bytes or usual)
        subscriber = Subscriber(next(self._keys), model, selection, limit, sink, self._paused)
        subscriber.checksum = deployment.record.checksum
        self._subscribers[subscriber.key] = subscriber
        try:
            for other in self._deployments:
                if other.name == model and other is not deployment:
                    other.tell("watch", _watch(subscriber, follows=True))
            await deployment.ask("watch", _watch(subscriber, follows=False))
            log.info("subscribed", model=model, **sink.reader, data=selection.data)
            yield subscriber
        finally:
            subscriber.end()
            del self._subscribers[subscriber.key]
            self._tell(subscriber, "unwatch")

    async def overflows(self, model: str, *, clear: bool) -> list[Fields]:
        """The model's blamed operators, as they were before any clearing."""
        groups = self.reports.groups(model)
        if not groups:
            # Reports outlive their model, but a name with neither is a mistake.
            self._manager.info(model)
        if clear:
            await self.reports.clear(model)
            for deployment in self._deployments:
                if deployment.name == model:
                    deployment.tell("cleared", {})
        return groups

    def worker_started(self, deployment: Observed) -> None:
        self._deployments.add(deployment)
        for subscriber in self._subscribers_of(deployment.name):
            deployment.tell("watch", _watch(subscriber, follows=True))

    def worker_lost(self, model: str) -> None:
        for subscriber in self._subscribers_of(model):
            message = "the model's worker was lost, and with it the records of any step under way"
            subscriber.lose(subscriber.next_step, 0, 0, message)

    def model_unloaded(self, model: str) -> None:
        for subscriber in self._subscribers_of(model):
            subscriber.end(GerundError(Code.NOT_FOUND, f"model {model!r} was unloaded"))

    async def worker_event(self, deployment: Observed, frame: Frame) -> None:
        event = frame.header["event"]
        if dump := event.get("dump"):
            for key in dump["steps"]:
                if (subscriber := self._subscribers.get(key)) and not subscriber.ended:
                    await self._deliver(subscriber, deployment, dump, frame.payload)
        elif incident := event.get("incident"):
            await self.reports.note(deployment.record, incident, frame.payload)
        for key, reason in event.get("stranded", {}).items():
            if subscriber := self._subscribers.get(key):
                message = f"model {deployment.name!r} was reloaded, and now {reason}"
                subscriber.end(GerundError(Code.INVALID_ARGUMENT, message))

    async def _deliver(
        self, subscriber: Subscriber, deployment: Observed, dump: Fields, payload: Buffer
    ) -> None:
        key, ended = subscriber.key, dump.get("ended", False)
        step = subscriber.number(deployment, dump["steps"][key], ended=ended)
        lost, lost_steps = dump["lost"].get(key, 0), int(key in dump.get("lost_steps", ()))
        records, kinds, payload = _share_of(key, dump["entries"], payload)
        if records:
            if subscriber.selection.lossless and not await self._wait_for(subscriber):
                return
            envelope = {name: dump[name] for name in _ENVELOPE if name in dump}
            item = Item(
                {"model": subscriber.model, "step": step, "records": records} | envelope, payload
            )
            held = sum(other.held for other in self._subscribers.values())
            most = _FULL_QUEUES * self._manager.settings.limits.dump_queue_bytes
            if not subscriber.offer(item, crowded=held >= most):
                lost += len(kinds) - kinds.count("step_end")
                lost_steps += kinds.count("step_end")
        if lost or lost_steps:
            subscriber.lose(step, lost, lost_steps)
            deployment.counters.dropped_records += lost
        if ended and subscriber.last_step is not None and step >= subscriber.last_step:
            subscriber.end()
            self._tell(subscriber, "unwatch")

    async def _wait_for(self, subscriber: Subscriber) -> bool:
        timeout = self._manager.settings.limits.lossless_timeout
        if not await subscriber.wait_for_room(timeout):
            log.warning("subscriber_cut_off", model=subscriber.model, **subscriber.sink.reader)
            error = GerundError(
                Code.DEADLINE_EXCEEDED,
                f"this lossless subscription held up model {subscriber.model!r} and read nothing "
                f"for {timeout:g} s (lossless_timeout), so it was cut off",
            )
            subscriber.end(error)
            subscriber.sink.cancel(error)
        return not subscriber.ended

    async def _ready(self, model: str) -> Deployment:
        while True:
            deployment = self._manager.deployment(model)
            await deployment.wait_ready()
            if deployment is self._manager.deployment(model):
                return deployment
            await trio.lowlevel.checkpoint()

    def _paused(self, subscriber: Subscriber) -> None:
        self._tell(subscriber, "pause", paused=subscriber.paused)

    def _tell(self, subscriber: Subscriber, op: str, **fields: object) -> None:
        for deployment in self._deployments:
            if deployment.name == subscriber.model:
                deployment.tell(op, {"key": subscriber.key, **fields})

    def _subscribers_of(self, model: str) -> list[Subscriber]:
        return [s for s in self._subscribers.values() if s.model == model and not s.ended]


def _watch(subscriber: Subscriber, *, follows: bool) -> Fields:
    return {
        "key": subscriber.key,
        "selection": subscriber.selection.to_wire(),
        "step": subscriber.next_step,
        "paused": subscriber.paused,
        "follows": follows,
        "budgeted": True,
    }


def _share_of(
    key: str, entries: list[tuple[bytes, int, str, list[str]]], payload: Buffer
) -> tuple[list[bytes], list[str], Buffer]:
    """A subscriber's records in an event, their kinds, and their tensors' bytes."""
    records, kinds, spans = [], [], []
    offset = 0
    for packed, size, kind, keys in entries:
        if key in keys:
            records.append(packed)
            kinds.append(kind)
            if size:
                spans.append(memoryview(payload)[offset : offset + size])
        offset += size
    # A part is copied, so that a queue holds no more memory than it counts.
    return records, kinds, payload if sum(map(len, spans)) == len(payload) else b"".join(spans)
