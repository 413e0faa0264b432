"""Passes a model's live requests, with their answers, to those who record them."""

import itertools
import math
from dataclasses import dataclass
from weakref import WeakSet

import structlog
import trio

from gerund.errors import Code, GerundError
from gerund.wire.codec import Buffer, Fields, Frame
from gerund_daemon.dumps.sink import Sink
from gerund_daemon.models.manager import ModelManager
from gerund_daemon.models.observer import Observed, Observer
from gerund_daemon.system.settings import over_limit

log = structlog.get_logger()


@dataclass(slots=True)
class _Recording:
    model: str
    most_requests: int
    max_bytes: int
    queue: trio.MemorySendChannel[Buffer]
    requests: int = 0
    bytes: int = 0
    # Requests that were left out because the reader was behind.
    skipped: int = 0
    # Bytes that wait for the reader.
    held: int = 0
    # Why it ended: "count", "max_bytes" or "unloaded".
    ended_by: str = ""

    def end(self, reason: str) -> None:
        self.ended_by = self.ended_by or reason
        self.queue.close()


class Recordings(Observer):
    """A recording belongs to a model's name. A slow reader loses requests, and delays none."""

    def __init__(self, manager: ModelManager) -> None:
        self._manager = manager
        self._recordings: dict[str, _Recording] = {}
        self._keys = map(str, itertools.count())
        self._deployments = WeakSet[Observed]()

    async def record(self, model: str, count: int, max_bytes: int, sink: Sink) -> Fields:
        """Send requests until there are `count`, or the next would pass `max_bytes` in all."""
        for name, value in (("count", count), ("max_bytes", max_bytes)):
            if value < 1:
                raise GerundError(Code.INVALID_ARGUMENT, f"{name} must be above 0, not {value}")
        await self._manager.ready_info(model)
        limits = self._manager.settings.limits
        if (number := len(self._recordings) + 1) > limits.max_subscribers:
            raise over_limit("the recordings would number", number, limits, "max_subscribers")
        queue, waiting = trio.open_memory_channel[Buffer](math.inf)
        key = next(self._keys)
        self._recordings[key] = recording = _Recording(model, count, max_bytes, queue)
        try:
            self._tell(model, "record", {"key": key, "max_bytes": max_bytes})
            log.info("recording", model=model, **sink.reader)
            await sink.send({"recording": True})
            async for exchange in waiting:
                await sink.send({"exchange": True}, (exchange,))
                recording.held -= len(exchange)
        finally:
            del self._recordings[key]
            self._tell(model, "unrecord", {"key": key})
        return {n: getattr(recording, n) for n in ("requests", "bytes", "skipped", "ended_by")}

    def worker_started(self, deployment: Observed) -> None:
        self._deployments.add(deployment)
        for key, recording in self._recordings.items():
            if recording.model == deployment.name:
                deployment.tell("record", {"key": key, "max_bytes": recording.max_bytes})

    async def worker_event(self, deployment: Observed, frame: Frame) -> None:
        if exchange := frame.header["event"].get("exchange"):
            for key in exchange["keys"]:
                if (recording := self._recordings.get(key)) and not recording.ended_by:
                    self._offer(recording, exchange["size"], frame.payload)

    def worker_lost(self, model: str) -> None:
        """Its requests got no answers, so there is nothing to record."""

    def model_unloaded(self, model: str) -> None:
        for recording in self._recordings.values():
            if recording.model == model:
                recording.end("unloaded")

    def _offer(self, recording: _Recording, size: int, payload: Buffer) -> None:
        if recording.bytes + size > recording.max_bytes:
            recording.end("max_bytes")
        elif recording.held >= self._manager.settings.limits.dump_queue_bytes:
            recording.skipped += 1
        else:
            recording.requests += 1
            recording.bytes += size
            recording.held += size
            recording.queue.send_nowait(payload)
            if recording.requests == recording.most_requests:
                recording.end("count")

    def _tell(self, model: str, op: str, fields: Fields) -> None:
        for deployment in self._deployments:
            if deployment.name == model:
                deployment.tell(op, fields)
