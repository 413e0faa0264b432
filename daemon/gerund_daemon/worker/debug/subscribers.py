"""The worker's side of subscriptions: who is due in which step."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gerund.errors import Code, GerundError
from gerund.graph import Array
from gerund.runtime.debug.watchlist import Watchlist
from gerund.wire.codec import Fields
from gerund.wire.records import Span
from gerund.wire.selection import Selection, Steps
from gerund_daemon.worker.debug.budget import Budget, earnings
from gerund_daemon.worker.debug.dump_steps import Attendance, Step
from gerund_daemon.worker.debug.pace import Pace
from gerund_daemon.worker.debug.triage import Emit


@dataclass(slots=True)
class _Subscriber:
    selection: Selection
    steps: Steps | None
    step: int
    # Its queue is full: its records are counted, and not made.
    paused: bool
    budget: Budget | None
    pace: Pace | None

    def attendance(self, request_ids: Sequence[str], now: float, ahead: int = 0) -> Attendance:
        step, is_exempt = self.step + ahead, self.selection.exempts(request_ids)
        budget, pace = (None, None) if is_exempt else (self.budget, self.pace)
        due = step % self.selection.every == 0 and (not self.steps or step in self.steps)
        due = due and (pace is None or pace.allows_step(now, ahead))
        captured = not self.paused and (budget is None or budget.allows_step(ahead))
        return Attendance(self.selection, step, due, self.paused, budget, captured, pace)


class Subscribers:
    def __init__(self, watchlist: Watchlist, emit: Emit) -> None:
        self._watchlist, self._emit = watchlist, emit
        self._subscribers: dict[str, _Subscriber] = {}
        # Those that followed a reload to a model in which they match nothing. They are told at
        # its first run, since a load that fails must leave them with the old model.
        self._stranded: dict[str, str] = {}
        self._last_step: Step | None = None
        # When the run under way began, and how long the worker had waited for it.
        self._began, self._waited = time.monotonic(), 0.0

    def control(self, op: str, fields: Fields) -> Fields:
        if op == "watch":
            self._watch(fields["key"], fields)
        elif op == "pause":
            if subscriber := self._subscribers.get(fields["key"]):
                subscriber.paused = fields["paused"]
        elif op == "unwatch":
            self._subscribers.pop(fields["key"], None)
            self._stranded.pop(fields["key"], None)
            self._watchlist.remove(fields["key"])
            self._last_step = None
        else:
            raise GerundError(Code.UNSUPPORTED, f"the worker has no op {op!r}")
        return {}

    def next_step(self, inputs: Mapping[str, Array], request_ids: Sequence[str]) -> Step | None:
        if not self._get_ready(inputs):
            return None
        return Step(self._watchlist, self._attendance(request_ids), request_ids, self._emit)

    def steps_of(
        self, spans: Sequence[Span], inputs: Mapping[str, Array] | None = None
    ) -> list[Step]:
        """The next steps, if anybody subscribes. A shared run has no `inputs` of its own."""
        steps = []
        for ahead, span in enumerate(spans if self._get_ready(inputs or {}) else ()):
            attendance = self._attendance([span.request_id], ahead)
            steps.append(Step(self._watchlist, attendance, [span.request_id], self._emit, span))
        return steps

    def selections(self) -> list[Selection]:
        """Of those that watch tensors."""
        selections = (subscriber.selection for subscriber in self._subscribers.values())
        return [s for s in selections if not (s.overflow or s.profile)]

    def _attendance(self, request_ids: Sequence[str], ahead: int = 0) -> dict[str, Attendance]:
        subscribers = self._subscribers.items()
        return {key: s.attendance(request_ids, self._began, ahead) for key, s in subscribers}

    def _get_ready(self, inputs: Mapping[str, Array]) -> bool:
        """For a run on these inputs. False if nobody subscribes."""
        if self._stranded:
            self._emit({"stranded": self._stranded}, ())
            self._stranded = {}
        if self._subscribers:
            self._watchlist.turn_to(inputs)
            self._began = time.monotonic()
            if self._last_step and self._last_step.ended:
                self._waited, self._last_step = self._began - self._last_step.ended, None
        return bool(self._subscribers)

    def count(self, step: Step) -> None:
        """The step has run. One that was refused for its inputs never counts."""
        step.stop_clock()
        for subscriber in self._subscribers.values():
            subscriber.step += 1
        now = time.monotonic()
        earned = earnings(now - self._began, self._waited)
        self._last_step, self._began, self._waited = step, now, 0.0
        budgets = [s.budget for s in self._subscribers.values() if s.budget]
        for budget in budgets:
            budget.earn(earned / len(budgets))

    def _watch(self, key: str, fields: Fields) -> None:
        selection = Selection.from_wire(fields["selection"])
        try:
            self._watchlist.add(key, selection, strict=not fields["follows"])
        except GerundError as error:
            if not fields["follows"]:
                raise
            self._stranded[key] = error.message
            return
        steps = None if selection.steps is None else Steps(selection.steps)
        is_budgeted = fields.get("budgeted") and not (selection.lossless or selection.overflow)
        budget = Budget() if is_budgeted else None
        pace = Pace(selection.rate, time.monotonic()) if selection.rate else None
        self._subscribers[key] = _Subscriber(
            selection, steps, fields["step"], fields["paused"], budget, pace
        )
