"""Decides which incidents are diagnosed and reported, so that a flood does not stall serving."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from gerund.graph import Array
from gerund.graph.dtypes import STRING
from gerund.runtime.api import RunResult
from gerund.runtime.debug.diagnosis import Incident, diagnose, find_bad_source
from gerund.runtime.debug.findings import Findings, source_record
from gerund.runtime.debug.origins import find_origins
from gerund.runtime.debug.watchlist import Watchlist
from gerund.wire.codec import Buffer, Fields
from gerund.wire.models import ModelOptions
from gerund.wire.records import INPUT, VARIABLE, Record, Span
from gerund.wire.reports import pack_report
from gerund_daemon.worker.faults import as_gerund_error, log_or_exit

Emit: TypeAlias = Callable[[Fields, Sequence[Buffer]], None]

# Each tripping task may be diagnosed for this long in a row; then all share a part of the time.
_BURST_SECONDS = 0.5
_SHARE_OF_TIME = 0.05
_MOST_LOOKS = 256
# Each operator gets this many reports in a row, and then one now and then.
_BURST_REPORTS = 8
_REPORTS_PER_SECOND = 0.2


class Culprit(NamedTuple):
    op_name: str
    op_type: str
    is_fault: bool


class Verdict(NamedTuple):
    op_name: str
    explanation: str
    # None if the incident was not diagnosed.
    record: Record | None


@dataclass(slots=True)
class Allowance:
    """A token bucket that starts full, and may be overdrawn once."""

    most: float
    _spent: float = 0.0
    _updated: float = 0.0

    def is_left(self, now: float, rate: float) -> bool:
        self._spent = max(0.0, self._spent - (now - self._updated) * rate)
        self._updated = now
        return self._spent < self.most

    def spend(self, amount: float) -> None:
        self._spent += amount

    def was_short_since(self, when: float) -> bool:
        return self._spent >= self.most and self._updated >= when


class _Symptom:
    """The incidents that began in one task.

    A fused task holds several operators, and one may fail all the time and another rarely. So
    requests that look new have time of their own, which a flood cannot use up.
    """

    def __init__(self) -> None:
        self.usual, self.novel = Allowance(_BURST_SECONDS), Allowance(_BURST_SECONDS)
        self._culprits: Counter[Culprit] = Counter()
        self._by_look: dict[Hashable, Culprit] = {}

    def allowance(self, look: Hashable) -> Allowance:
        return self.usual if look in self._by_look else self.novel

    def likeliest(self, look: Hashable) -> Culprit | None:
        return self._by_look.get(look) or max(
            self._culprits, key=self._culprits.__getitem__, default=None
        )

    def learn(self, look: Hashable, culprit: Culprit) -> None:
        self._culprits[culprit] += 1
        self._by_look[look] = culprit
        if len(self._by_look) > _MOST_LOOKS:
            del self._by_look[next(iter(self._by_look))]


def _look(inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> Hashable:
    """Each input's extremes, roughly, and whether it holds a zero; what is wrong in each output."""
    arrays = [array for _, array in sorted(inputs.items()) if array.size and array.dtype != STRING]
    results = [array for array in outputs.values() if array.dtype != STRING]
    extremes = (float(extreme.real) for a in arrays for extreme in (a.min(), a.max()))
    return (
        *((x > 0, x < 0, math.frexp(x)[1] // 2) for x in extremes),
        *(bool(array.all()) for array in arrays),
        *((bool(np.isnan(a).any()), bool(np.isinf(a).any())) for a in results),
    )


def tokens_text(tokens: Sequence[int], position: int) -> str:
    """Where in its sequence a step of a generation lies."""
    if len(tokens) == 1:
        return f"token {tokens[0]} at position {position}"
    return f"the tokens at positions {position} to {position + len(tokens) - 1}"


class Triage:
    """Tells the daemon of every incident before the request's reply goes out."""

    def __init__(self, watchlist: Watchlist, options: ModelOptions, emit: Emit) -> None:
        self._watchlist, self._options, self._emit = watchlist, options, emit
        self._symptoms: dict[Hashable, _Symptom] = {}
        self._reports: dict[Culprit, Allowance] = {}
        self._known_origins: dict[tuple[str, ...], Sequence[str]] = {}
        self._sorting = Allowance(_BURST_SECONDS)

    def judge(
        self,
        incident: Incident,
        result: RunResult | None,
        request_ids: Sequence[str],
        span: Span | None = None,
    ) -> list[Verdict]:
        """A verdict on the first thing that went wrong, and on each that did not follow from it.

        Without those, an overflow early in every run would hide a rare NaN later in one.
        """
        self._watchlist.turn_to(incident.inputs)
        source = find_bad_source(self._watchlist.scope, incident)
        outputs, tripped = (result.outputs, tuple(result.tripped)) if result else ({}, ())
        look = None if source else (tripped, _look(incident.inputs, outputs))
        event: Fields = {"time": time.time(), "request_ids": list(request_ids)}
        event |= span.to_wire() if span else {}
        key = source or (incident.task, incident.output, bool(incident.fault))
        verdicts = [self._judge(incident, key, look, event, ())]
        for task in self._origins(incident, tripped) if len(tripped) > 1 else ():
            if source or task != incident.task:
                later = replace(incident, task=task, is_later=True)
                blamed = [verdict.op_name for verdict in verdicts]
                verdict = self._judge(later, (task, "", False), look, event, blamed)
                verdicts += [verdict] if verdict.op_name not in blamed else []
        return verdicts

    def start_afresh(self) -> None:
        """The reports have been cleared, so the next incidents are the first again."""
        self._symptoms.clear()
        self._reports.clear()

    def _origins(self, incident: Incident, tripped: tuple[str, ...]) -> Sequence[str]:
        """Runs in which the same tasks trip are taken to have gone wrong in the same places."""
        now = time.monotonic()
        if tripped not in self._known_origins and self._sorting.is_left(now, self._share(now)):
            self._emit({"between_runs": True}, ())
            self._known_origins[tripped] = ()
            # The request has its answer, and must get it whatever happens here.
            with contextlib.suppress(Exception):
                self._known_origins[tripped] = find_origins(self._watchlist, incident, tripped)
            if len(self._known_origins) > _MOST_LOOKS:
                del self._known_origins[next(iter(self._known_origins))]
            self._sorting.spend(time.monotonic() - now)
        return self._known_origins.get(tripped, ())

    def _share(self, now: float) -> float:
        """The part of the time that each flood may take."""
        allowances = (a for s in self._symptoms.values() for a in (s.usual, s.novel))
        floods = sum(a.was_short_since(now - 60) for a in (*allowances, self._sorting))
        return _SHARE_OF_TIME / max(1, floods)

    def _judge(
        self,
        incident: Incident,
        key: Hashable,
        look: Hashable,
        event: Fields,
        counted: Collection[str],
    ) -> Verdict:
        """`counted` are the operators under which this request counts already."""
        symptom = self._symptoms.setdefault(key, _Symptom())
        seconds, now = symptom.allowance(look), time.monotonic()
        has_time = seconds.is_left(now, self._share(now))
        culprit = symptom.likeliest(look)
        # A run can go wrong in many places, so the familiar later ones are replayed only to report.
        is_minor = incident.is_later and seconds is symptom.usual
        if culprit and (not has_time or (is_minor and not self._may_report(culprit, now))):
            if culprit.op_name not in counted:
                self._emit({"incident": event | culprit._asdict()}, ())
            blamed = f"{culprit.op_type} {culprit.op_name!r}"
            return Verdict(culprit.op_name, f"requests like it were traced to {blamed}", None)

        # The replay gets a run limit of its own.
        self._emit({"between_runs": True}, ())
        record = self._diagnose(incident)
        if tokens := event.get("tokens"):
            record.message += f" ({tokens_text(tokens, event['position'])})"
        culprit = Culprit(record.op_name, record.op_type, bool(incident.fault))
        symptom.learn(look, culprit)
        if culprit.op_name not in counted:
            event = event | culprit._asdict() | {"cause": record.cause, "message": record.message}
            payload: Sequence[Buffer] = ()
            if self._may_report(culprit, now):
                self._reports[culprit].spend(1)
                event["report"], payload = self.report(incident, record)
            self._emit({"incident": event}, payload)
        seconds.spend(time.monotonic() - now)
        return Verdict(record.op_name, record.message, record)

    def _may_report(self, culprit: Culprit, now: float) -> bool:
        reports = self._reports.setdefault(culprit, Allowance(_BURST_REPORTS))
        return reports.is_left(now, _REPORTS_PER_SECOND)

    def _diagnose(self, incident: Incident) -> Record:
        try:
            return diagnose(self._watchlist, incident)
        except Exception as error:
            # The request has its answer, and must get it whatever happens here.
            log_or_exit(error)
            reason = as_gerund_error(error).message
            record = Findings(None).unexplained((), incident.task, incident.fault)
            return replace(
                record, message=f"{incident.fault or 'NaN or Inf'}; no diagnosis: {reason}"
            )

    def report(self, incident: Incident, record: Record) -> tuple[Fields, Sequence[Buffer]]:
        sources = [
            source_record(kind, name, array)
            for kind, arrays in ((INPUT, incident.inputs), (VARIABLE, incident.variables))
            for name, array in arrays.items()
        ]
        # An operator's tensors can give a request away too, so the option covers both.
        header, payload = pack_report(record, sources, arrays=self._options.save_inputs)
        level = self._watchlist.model.compiled.optimisation
        return header | {"seed": incident.seed, "optimisation": level}, payload
