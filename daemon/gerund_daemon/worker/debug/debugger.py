"""Where dumps and the overflow guard meet the worker's runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from gerund.errors import Code, GerundError
from gerund.format.model import CompiledModel
from gerund.graph import Array
from gerund.graph.dtypes import STRING
from gerund.runtime.api import Allocate, RunResult
from gerund.runtime.debug.diagnosis import Incident
from gerund.runtime.debug.outlining import outline_of
from gerund.runtime.debug.token_rows import TokenRows
from gerund.runtime.debug.watchlist import Watchlist
from gerund.runtime.decoding import Decoder
from gerund.runtime.kv_caches import KvCaches
from gerund.runtime.model import LoadedModel, new_seed
from gerund.runtime.probe import RunFault
from gerund.wire.codec import Fields
from gerund.wire.exchanges import Exchange
from gerund.wire.models import ModelOptions
from gerund.wire.watches import Watch
from gerund_daemon.worker.debug.decoder_runs import DecoderRuns
from gerund_daemon.worker.debug.recorders import Recorders
from gerund_daemon.worker.debug.replays import Replays
from gerund_daemon.worker.debug.subscribers import Subscribers
from gerund_daemon.worker.debug.triage import Emit, Triage, Verdict
from gerund_daemon.worker.debug.tripwires import Tripwires, subscriber_key


class Debugger:
    def __init__(
        self,
        model: LoadedModel,
        compiled: CompiledModel,
        options: ModelOptions,
        emit: Emit,
        checkpoint: Callable[[], None],
    ) -> None:
        self._model = model
        self._checkpoint = checkpoint
        self._reject_non_finite = options.reject_non_finite
        self._watchlist = watchlist = Watchlist(model)
        self._triage = Triage(watchlist, options, emit)
        self._tripwires = Tripwires(self._triage, emit)
        self._subscribers = Subscribers(watchlist, self._tripwires.emit)
        self._recorders, self._replays = Recorders(emit), Replays(model, emit)
        self._deferred: list[Callable[[], None]] = []

    def run(
        self,
        inputs: Mapping[str, Array],
        outputs: Sequence[str] | None,
        allocate: Allocate | None,
        request_ids: Sequence[str],
        caches: KvCaches | None = None,
    ) -> RunResult:
        """A batch that goes wrong leaves no trace, since its requests are run again singly."""
        seed, variables = new_seed(), self._model.snapshot_variables()
        step = self._subscribers.next_step(inputs, request_ids)
        probe = step.recorder if step else None
        result = incident = None
        failure: GerundError | None = None
        try:
            result = self._model.run(
                inputs,
                outputs=outputs,
                allocate=allocate,
                seed=seed,
                probe=probe,
                checkpoint=self._checkpoint,
                caches=caches,
            )
        except RunFault as fault:
            failure, incident = fault, Incident(inputs, seed, variables, fault.task, fault.message)
        else:
            rejected = _non_finite_output(result) if self._reject_non_finite else None
            if rejected is not None:
                message = f"the output {rejected!r} holds NaN or Inf"
                failure = GerundError(Code.NON_FINITE, message)
            if result.tripped or failure:
                task = result.tripped[0] if result.tripped else ""
                incident = Incident(inputs, seed, variables, task, output=rejected or "")
        verdicts: Sequence[Verdict] = ()
        if not incident or len(request_ids) == 1:
            if step:
                self._subscribers.count(step)
                self._deferred.append(step.finish)
                self._tripwires.note_run(inputs, seed, variables, request_ids)
            if result and not failure:
                self._recorders.note(inputs, variables, result, request_ids)
            if incident:
                verdicts = self._triage.judge(incident, result, request_ids)
                if step:
                    step.verdicts = verdicts
        return _outcome(result, failure, verdicts)

    def decoder_runs(self, decoder: Decoder) -> DecoderRuns:
        rows = TokenRows(self._watchlist)
        return DecoderRuns(
            decoder, self._watchlist, rows, self._subscribers, self._triage, self._deferred
        )

    def after_replies(self) -> None:
        """The run's replies are on their way, so work done here delays only later requests."""
        deferred = self._deferred.copy()
        self._deferred.clear()
        try:
            for work in deferred:
                work()
        finally:
            self._tripwires.forget_runs()

    def control(self, op: str, fields: Fields) -> Fields:
        if op == "cleared":
            self._triage.start_afresh()
            return {}
        if op == "outline":
            return {"outline": outline_of(self._watchlist).pack()}
        if op in ("record", "unrecord"):
            return self._recorders.control(op, fields)
        if op in ("replay", "sketch", "locate", "measure"):
            return self._replays.answer(op, Exchange.from_buffer(fields["payload"]), fields)
        if op == "set_tripwire":
            return self._set_tripwire(Watch.from_wire(fields["watch"]), fields["follows"])
        if op == "clear_tripwire":
            self._tripwires.remove(fields["watch"])
            return self._subscribers.control("unwatch", {"key": subscriber_key(fields["watch"])})
        if op == "tripwire_states":
            return self._tripwires.states()
        return self._subscribers.control(op, fields)

    def _set_tripwire(self, watch: Watch, follows: bool) -> Fields:
        subscriber = {"key": subscriber_key(watch.id), "selection": watch.selection.to_wire()}
        self._subscribers.control(
            "watch", subscriber | {"step": 0, "paused": False, "follows": follows}
        )
        self._tripwires.add(watch)
        return {}


def _non_finite_output(result: RunResult) -> str | None:
    numbers = ((name, a) for name, a in result.outputs.items() if a.dtype != STRING)
    return next((name for name, a in numbers if not np.isfinite(a).all()), None)


def _outcome(
    result: RunResult | None, failure: GerundError | None, verdicts: Sequence[Verdict]
) -> RunResult:
    if failure and verdicts and failure.code == Code.NON_FINITE:
        raise GerundError(failure.code, f"{failure.message}: {verdicts[0].explanation}")
    if failure:
        raise failure
    assert result
    if blamed := [verdict.op_name for verdict in verdicts]:
        return replace(result, tripped=list(dict.fromkeys([*blamed, *result.tripped])))
    return result
