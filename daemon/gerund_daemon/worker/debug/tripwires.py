"""The worker's side of watches. Each is a subscriber whose records never leave this process."""

import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from gerund.graph import Array
from gerund.runtime.debug.diagnosis import Incident
from gerund.wire.codec import Buffer, Fields
from gerund.wire.drift import Drift, Moments
from gerund.wire.records import SPAN_FIELDS, Record, unpack_records
from gerund.wire.watches import Watch
from gerund_daemon.worker.debug.triage import Allowance, Emit, Triage, tokens_text

# The daemon's own subscribers have numbers as keys.
_KEY_PREFIX = "watch-"
# Each watch gets this many reports in a row, and then one now and then.
_BURST_REPORTS = 8
_REPORTS_PER_SECOND = 0.2


class _Tripwire:
    def __init__(self, watch: Watch) -> None:
        self.watch = watch
        self.checked = 0
        # Why it cannot look at this model.
        self.problem = ""
        self.reports = Allowance(_BURST_REPORTS)
        self._drifts = {name: Drift(baseline) for name, baseline in watch.baselines.items()}
        self.begin_step()

    def begin_step(self) -> None:
        # The first tensor of the step to trip it, as the record of a report.
        self.hit: Record | None = None
        self._moments: dict[str, tuple[Record, Moments | None]] = {}

    def look_at(self, record: Record) -> None:
        when = self.watch.when
        if when and not self.hit and (evidence := when.evidence(record)):
            self.hit = _blamed(record, "watch", f"has {evidence}, so {when.text!r} holds")
        # Of a loop only the first pass counts, as in the baseline.
        if record.tensor_name in self._drifts and record.tensor_name not in self._moments:
            self._moments[record.tensor_name] = record, Moments.of(record)

    def end_step(self) -> None:
        self.checked += 1
        for name, (record, moments) in self._moments.items():
            if moments and (evidence := self._drifts[name].add(moments)):
                self.hit = self.hit or _blamed(record, "drift", f"has drifted: {evidence}")
                for drift in self._drifts.values():
                    drift.start_afresh()
                return


def _blamed(record: Record, cause: str, finding: str) -> Record:
    message = f"The tensor {record.tensor_name!r} of {record.op_type} {record.op_name!r} {finding}"
    return replace(record, kind="overflow", cause=cause, message=message)


class Tripwires:
    """Stands between the subscribers' steps and the daemon: give them its `emit`."""

    def __init__(self, triage: Triage, emit: Emit) -> None:
        self._triage, self._emit = triage, emit
        self._tripwires: dict[str, _Tripwire] = {}
        # The runs whose records are yet to come, with their requests' ids.
        self._runs: deque[tuple[list[str], Incident]] = deque()
        self._step_time = 0.0

    def add(self, watch: Watch) -> None:
        self._tripwires[subscriber_key(watch.id)] = _Tripwire(watch)

    def remove(self, watch_id: str) -> None:
        self._tripwires.pop(subscriber_key(watch_id), None)

    def states(self) -> Fields:
        tripwires = self._tripwires.values()
        return {t.watch.id: {"checked": t.checked, "problem": t.problem} for t in tripwires}

    def note_run(
        self,
        inputs: Mapping[str, Array],
        seed: int,
        variables: Mapping[str, Array],
        request_ids: Sequence[str],
    ) -> None:
        if self._tripwires:
            # Records are read after the reply, when the client may reuse its shared memory.
            copies = {name: array.copy() for name, array in inputs.items()}
            self._runs.append((list(request_ids), Incident(copies, seed, variables, "")))

    def forget_runs(self) -> None:
        self._runs.clear()

    def emit(self, event: Fields, buffers: Sequence[Buffer]) -> None:
        if self._tripwires:
            for key, reason in event.get("stranded", {}).items():
                if key in self._tripwires:
                    self._tripwires[key].problem = reason
            if dump := event.get("dump"):
                self._read(dump)
                if dump["steps"].keys() <= self._tripwires.keys():
                    return
        self._emit(event, buffers)

    def _read(self, dump: Fields) -> None:
        if dump["time"] != self._step_time:
            self._step_time = dump["time"]
            for tripwire in self._tripwires.values():
                tripwire.begin_step()
        ended: list[_Tripwire] = []
        for packed, _, kind, keys in dump["entries"]:
            tripwires = [self._tripwires[key] for key in keys if key in self._tripwires]
            if kind == "step_end":
                ended += tripwires
            elif kind == "tensor" and tripwires:
                (record,) = unpack_records([packed], None, dump)
                for tripwire in tripwires if record.stats else ():
                    tripwire.look_at(record)
        if dump.get("ended"):
            self._end_step(ended, dump)

    def _end_step(self, tripwires: Iterable[_Tripwire], dump: Fields) -> None:
        # A generation's steps have no inputs of their own.
        is_known = bool(self._runs) and self._runs[0][0] == dump["request_ids"]
        run = self._runs.popleft()[1] if is_known else None
        for tripwire in tripwires:
            tripwire.end_step()
            if tripwire.hit:
                self._report(tripwire, tripwire.hit, run, dump)
            tripwire.begin_step()

    def _report(self, tripwire: _Tripwire, hit: Record, run: Incident | None, dump: Fields) -> None:
        event = {key: dump[key] for key in ("time", "request_ids", *SPAN_FIELDS) if key in dump}
        if tokens := dump.get("tokens"):
            hit.message += f" ({tokens_text(tokens, dump['position'])})"
        event |= {key: getattr(hit, key) for key in ("op_name", "op_type", "cause", "message")}
        event |= {"is_fault": False, "watch": tripwire.watch.id}
        payload: Sequence[Buffer] = ()
        if tripwire.reports.is_left(time.monotonic(), _REPORTS_PER_SECOND):
            tripwire.reports.spend(1)
            event["report"], payload = self._triage.report(run or Incident({}, 0, {}, ""), hit)
            if run is None:
                event["report"]["parts"] = {}
        self._emit({"incident": event}, payload)


def subscriber_key(watch_id: str) -> str:
    return _KEY_PREFIX + watch_id
