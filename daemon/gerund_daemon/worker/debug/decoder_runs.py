"""Where dumps and the overflow guard meet generation. Each request's part of a run is a step."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from gerund.graph import Array
from gerund.runtime.api import RunResult
from gerund.runtime.debug.diagnosis import Incident, find_bad_source
from gerund.runtime.debug.token_rows import TokenRows
from gerund.runtime.debug.watchlist import Watchlist
from gerund.runtime.decoding import Decoder
from gerund.runtime.kv_caches import KvCaches
from gerund.runtime.model import new_seed
from gerund.runtime.probe import Probe, RunFault
from gerund.wire.records import Span
from gerund_daemon.worker.debug.subscribers import Subscribers
from gerund_daemon.worker.debug.triage import Triage, Verdict


class DecoderRuns(NamedTuple):
    decoder: Decoder
    watchlist: Watchlist
    rows: TokenRows
    subscribers: Subscribers
    triage: Triage
    # What makes records after the replies. A step leaves the interpreter out of the processor's
    # caches, so several steps' records cost little more than one's.
    deferred: list[Callable[[], None]]

    @property
    def is_watched_throughout(self) -> bool:
        return any(selection.rate is None for selection in self.subscribers.selections())

    def shows_every_token(self, request_id: str) -> bool:
        """Whether somebody would miss the records of the cached part of this request's prompt."""
        return any(
            s.exempts([request_id]) or (s.rate is None and (s.lossless or s.data == "tensor"))
            for s in self.subscribers.selections()
        )

    def begin(self, spans: Sequence[Span], *, share: bool = True) -> "DecoderRun":
        return DecoderRun(self, spans, share and not self.decoder.obstacle)


class DecoderRun:
    """A run that is neither accepted nor judged leaves no trace.

    Unless it `is_shared`, it can take only one span.
    """

    def __init__(self, runs: DecoderRuns, spans: Sequence[Span], share: bool) -> None:
        self.spans, self._runs = spans, runs
        self._steps = runs.subscribers.steps_of(spans) if share else []
        recorders = [step.recorder for step in self._steps]
        self._split = runs.rows.split(recorders, [len(span.tokens) for span in spans])
        self.is_shared = share and self._split is not None
        self._incident: Incident | None = None
        self._result: RunResult | None = None

    def run_model(
        self, inputs: Mapping[str, Array], outputs: Sequence[str], caches: KvCaches, _: range
    ) -> RunResult:
        probe: Probe | None = None
        if self._split and self.is_shared:
            probe = self._split.recorder
        elif steps := self._runs.subscribers.steps_of(self.spans, inputs):
            self._steps, probe = steps, steps[0].recorder
        seed = new_seed()
        try:
            result = self._runs.decoder.run_model(inputs, outputs, caches, seed=seed, probe=probe)
        except RunFault as fault:
            self._incident = Incident(inputs, seed, {}, fault.task, fault.message)
            raise
        if result.tripped:
            self._incident, self._result = Incident(inputs, seed, {}, result.tripped[0]), result
        return result

    def accept(self) -> None:
        for step in self._steps:
            self._runs.subscribers.count(step)
        if self._steps and self._split and self.is_shared:
            self._runs.deferred.append(self._split.hand_out)
        self._runs.deferred.extend(step.finish for step in self._steps)

    def judge(self) -> Sequence[Verdict]:
        """Accept a run that was not shared, and report what went wrong in it."""
        self.accept()
        # A past that is spoilt follows from an earlier token's overflow, which was reported.
        if not self._incident or find_bad_source(self._runs.watchlist.scope, self._incident):
            return ()
        (span,) = self.spans
        verdicts = self._runs.triage.judge(self._incident, self._result, [span.request_id], span)
        for step in self._steps:
            step.verdicts = verdicts
        return verdicts
