"""Sends one step's records to the daemon, each once however many subscribers want it."""

import time
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, cast

from gerund.runtime.debug.capture import Capture
from gerund.runtime.debug.watchlist import Watchlist
from gerund.wire.codec import Buffer, Fields
from gerund.wire.records import Record, Span, pack_record
from gerund.wire.selection import Selection
from gerund_daemon.worker.debug.budget import Budget, cost
from gerund_daemon.worker.debug.pace import Pace
from gerund_daemon.worker.debug.triage import Emit, Verdict

# Records go out in events of about this size, so that the first need not wait for the last.
_EVENT_BYTES = 128 << 10
_EVENT_SECONDS = 0.005
# Records wait for the reply, unless a loop's calls pile up beyond these.
_MOST_WAITING_FRAMES = 1024
_MOST_WAITING_BYTES = 64 << 20


class Attendance(NamedTuple):
    selection: Selection
    # This step's number for that subscriber, and whether it asked for it.
    step: int
    due: bool
    paused: bool
    # None if it gets its steps whatever they cost.
    budget: Budget | None
    # Whether it gets this one's tensors. Otherwise they are counted as lost.
    captured: bool
    # None if the step does not count toward a rate.
    pace: Pace | None


class Step:
    """One run, as its subscribers see it."""

    def __init__(
        self,
        watchlist: Watchlist,
        attendance: Mapping[str, Attendance],
        request_ids: Sequence[str],
        emit: Emit,
        span: Span | None = None,
    ) -> None:
        self.verdicts: Sequence[Verdict] = ()
        self._watchlist, self._emit = watchlist, emit
        self._due = {key: a for key, a in attendance.items() if a.due}
        self._envelope: Fields = {
            "time": time.time(),
            "request_ids": list(request_ids),
            "steps": {key: a.step for key, a in attendance.items()},
            **(span.to_wire() if span else {}),
        }
        self._watching = {key: a for key, a in self._due.items() if not a.selection.overflow}
        self._group = watchlist.group(key for key, a in self._watching.items() if a.captured)
        self.recorder = watchlist.recorder(self._group, self._called) if self._watching else None
        self._seconds = 0.0
        self._has_run = False
        # When its records were all sent.
        self.ended: float | None = None
        self._captures: list[Capture] = []
        self._waiting_bytes = 0
        self._entries: list[tuple[bytes, int, str, Sequence[Hashable]]] = []
        self._blobs: list[Buffer] = []
        self._unsent_bytes = 0
        self._send_by = 0.0
        self._lost: Counter[Hashable] = Counter()
        # What the step has cost. Records are made before the reply only if a loop piles them up.
        self._delivered: Counter[str] = Counter()
        self._early_seconds, self._captured_bytes, self._sent_bytes = 0.0, 0, 0

    def stop_clock(self) -> None:
        self._has_run = True
        for attendance in self._due.values():
            if attendance.pace:
                attendance.pace.pay_for_step()
        if self.recorder:
            self._seconds = time.monotonic() - self.recorder.started

    def finish(self) -> None:
        started = time.thread_time()
        self._read_captures()
        for verdict in self.verdicts:
            self._add_overflow(verdict)
        for profile in (False, True):
            keys = [
                key
                for key, a in self._watching.items()
                if a.selection.profile == profile and a.captured
            ]
            if keys and self.recorder:
                tasks = self.recorder.times if profile else ()
                self._add(Record("step_end", seconds=self._seconds, tasks=tasks), keys)
        self._send(ended=True, lost_steps=[k for k, a in self._watching.items() if not a.captured])
        self._charge(time.thread_time() - started)
        self.ended = time.monotonic()
        # The recorder refers back to this step, and the captured tensors should go at once.
        self.recorder = None

    def _charge(self, seconds: float) -> None:
        """Each subscriber pays by its number of records."""
        records = self._delivered.total()
        whole = cost(self._early_seconds + seconds, self._captured_bytes, self._sent_bytes, records)
        for key, count in self._delivered.items():
            if (attendance := self._watching.get(key)) and attendance.budget:
                attendance.budget.pay_for_step(whole * count / records)

    def _called(self, capture: Capture) -> None:
        for key, attendance in self._watching.items():
            if not (attendance.captured and capture.is_whole):
                self._lost[key] += self._watchlist.count(key, capture)
        if not (capture.is_whole and self._group.wants(capture)):
            return
        # Sent first, so that the model's own call, which ends last, always waits for the reply.
        if len(self._captures) >= _MOST_WAITING_FRAMES or self._waiting_bytes > _MOST_WAITING_BYTES:
            started = time.thread_time()
            self._read_captures()
            self._early_seconds += time.thread_time() - started
        self._captures.append(capture)
        self._waiting_bytes += capture.nbytes
        self._captured_bytes += capture.nbytes

    def _read_captures(self) -> None:
        captures, self._captures, self._waiting_bytes = self._captures, [], 0
        self._send_by = time.monotonic() + _EVENT_SECONDS
        for capture in captures:
            for record, keys in self._group.read_out(capture):
                if record:
                    self._add(record, keys)
                else:
                    self._lost.update(keys)

    def _add_overflow(self, verdict: Verdict) -> None:
        for key, (selection, _, _, paused, *_) in self._due.items():
            filtered = selection.overflow and selection.has_patterns
            if selection.profile or (filtered and not self._watchlist.covers(key, verdict.op_name)):
                continue
            if verdict.record and not paused:
                self._add(verdict.record, [key], arrays=selection.data == "tensor")
            elif verdict.record or selection.overflow:
                self._lost[key] += 1

    def _add(self, record: Record, keys: Sequence[Hashable], *, arrays: bool = True) -> None:
        packed, blobs = pack_record(record, arrays=arrays)
        size = sum(map(len, blobs))
        if size > _EVENT_BYTES and self._entries:
            self._send()
        self._entries.append((packed, size, record.kind, keys))
        self._blobs += blobs
        if record.kind != "overflow":
            self._delivered.update(cast(Sequence[str], keys))
            self._sent_bytes += size * len(keys)
        self._unsent_bytes += len(packed) + size
        is_late = record.kind == "tensor" and time.monotonic() > self._send_by
        if self._unsent_bytes > _EVENT_BYTES or is_late:
            self._send()

    def _send(self, **more: object) -> None:
        event = self._envelope | {"entries": self._entries, "lost": dict(+self._lost), **more}
        self._emit({"dump": event, "between_runs": self._has_run}, self._blobs)
        self._entries, self._blobs, self._unsent_bytes, self._lost = [], [], 0, Counter()
        self._send_by = time.monotonic() + _EVENT_SECONDS
