"""Moves one model's jobs from the queue to its worker, and their answers back.

The worker has one batch at a time, so a crash takes only the jobs that were running. Jobs that
generate go beside those, through `Generations`.
"""

import math

import structlog
import trio

from gerund.errors import Code, GerundError
from gerund.wire.codec import Buffer, Fields, Frame
from gerund.wire.messages import error_of
from gerund.wire.models import ModelOptions
from gerund_daemon.serving.batching import JobQueue
from gerund_daemon.serving.counters import Counters
from gerund_daemon.serving.generations import Generations
from gerund_daemon.serving.jobs import Job, Outcome
from gerund_daemon.serving.process import Worker

log = structlog.get_logger()


class Dispatcher:
    """`keep_time` must run in a task for deadlines and batch delays to pass."""

    def __init__(self, name: str, options: ModelOptions) -> None:
        self.queue = JobQueue(options)
        self.generations = Generations(self._pass_item, self._finish)
        self.counters = Counters()
        # The tokens of the outputs that the worker keeps, each with its session.
        self.kept: dict[str, int] = {}
        # As of the worker's latest answer.
        self.plan_cache = {"plans": 0, "hits": 0, "misses": 0}
        self._name = name
        self._batches = options.max_batch > 1
        self._worker: Worker | None = None
        # In the order that the worker answers them.
        self._running: list[Job] = []
        # The answers still to come from a run that has been counted.
        self._rest_of_run = 0
        self._alarm = trio.CancelScope()
        self._alarm_at = math.inf
        self._idle_waiters = trio.lowlevel.ParkingLot()

    @property
    def queued(self) -> int:
        return len(self.queue) + len(self.generations.waiting)

    def attach(self, worker: Worker, max_sequences: int) -> None:
        self._worker = worker
        self.generations.attach(worker, max_sequences)
        self._dispatch(trio.current_time())

    def detach(self, error: GerundError) -> None:
        """The worker is gone: its jobs fail, and the queue waits for the next one."""
        self._worker = None
        self._rest_of_run = 0
        self.kept.clear()
        self.generations.detach(error)
        running, self._running = self._running, []
        for job in running:
            self._finish(job, error)
        self._dispatch(trio.current_time())

    def add(self, job: Job) -> None:
        now = trio.current_time()
        job.arrived = job.arrived or now
        job.abort = self._abort
        if job.timeout == 0:
            self._expire(job)
        elif job.generates:
            self.generations.add(job)
        elif self._batches or self._running or self.queue or not self._start([job], now):
            self.queue.add(job)
            self._dispatch(now)
        if job.timeout < math.inf:
            self._wake_by(job.deadline)

    def refuse(self, job: Job, error: GerundError) -> None:
        job.arrived = trio.current_time()
        self._finish(job, error)

    def hand_over(self, successor: "Dispatcher") -> None:
        for job in [*self.queue, *self.generations.waiting]:
            self.queue.discard(job)
            self.generations.discard(job)
            successor.add(job)
        self._dispatch(trio.current_time())

    def fail_waiting(self, error: GerundError) -> None:
        for job in [*self.queue, *self.generations.waiting]:
            self._abort(job, error)

    def answered(self, frame: Frame) -> None:
        """The worker sent an item or the answer of the job whose turn it is."""
        if step := frame.header.get("generated"):
            self._generated(step, frame.payload)
            return
        if "item" in frame.header:
            self._pass_item(self._running[0], frame)
            return
        job = self._running.pop(0)
        # The worker gets its next batch before this reply is passed on.
        if self.queue or self._idle_waiters:
            self._dispatch(trio.current_time())
        if "error" in frame.header and (error := error_of(frame.header)):
            self._rest_of_run = 0
            self._finish(job, error)
            return
        result, self.plan_cache = frame.header["result"], frame.header["plan_cache"]
        if self.kept:
            self.kept.pop(job.fields.get("kept", ""), None)
        if "kept" in result:
            self.kept[result["kept"]] = job.fields["session"]
            if job.reply is None:
                self.release(job.fields["session"], result["kept"])
        result["request_id"] = job.fields["request_id"]
        result["queue_time"] = job.started - job.arrived
        self._finish(job, (result, frame.payload))
        if not self._rest_of_run:
            self._rest_of_run = result["batch_size"]
            self.counters.executions[job.rows * self._rest_of_run].add(result["compute_time"])
        self._rest_of_run -= 1

    def release(self, session: int, token: str | None) -> None:
        """Free one set of kept outputs, or with no token all that the session has here."""
        if token is not None and self.kept.get(token) != session:
            return
        for key in list(self.kept) if token is None else [token]:
            if self.kept.get(key) == session:
                del self.kept[key]
        if self._worker:
            self._worker.tell("release", {"session": session, "kept": token})
        if not self.kept:
            self._idle_waiters.unpark_all()

    async def wait_sequences_over(self, patience: float) -> None:
        """Until no outputs are kept, or none have been used for `patience` seconds."""
        await self.wait_idle()
        while self.kept:
            with trio.move_on_after(patience) as pause:
                await self._idle_waiters.park()
            await self.wait_idle()
            if pause.cancelled_caught:
                return

    async def wait_idle(self) -> None:
        while self._running or self.queue or self.generations:
            await self._idle_waiters.park()

    async def keep_time(self) -> None:
        while True:
            with self._alarm:
                await trio.sleep_forever()
            self._alarm, self._alarm_at = trio.CancelScope(), math.inf
            now = trio.current_time()
            for job in [*self._running, *self.queue, *self.generations]:
                if job.reply and job.deadline <= now:
                    self._expire(job)
                elif job.reply:
                    self._wake_by(job.deadline)
            self._dispatch(now)

    def _generated(self, step: Fields, payload: Buffer) -> None:
        self.plan_cache = step.get("plan_cache", self.plan_cache)
        self.counters.tokens.update(step.get("tokens"))
        self.generations.stepped(step, payload)
        if "answer" in step and not self.generations:
            self._idle_waiters.unpark_all()

    def _wake_by(self, time: float) -> None:
        # Never moved later: an early alarm is cheaper than a timer change per request.
        if time < self._alarm_at:
            self._alarm.deadline = self._alarm_at = time

    def _dispatch(self, now: float) -> None:
        if self._running:
            return
        if not self.queue:
            if self._idle_waiters:
                self._idle_waiters.unpark_all()
            return
        batch = self.queue.next_batch(now)
        if not batch:
            self._wake_by(self.queue.due())
        elif self._start(batch, now):
            for job in batch:
                self.queue.discard(job)

    def _start(self, batch: list[Job], now: float) -> bool:
        if self._worker is None or not self._worker.run(batch, now):
            return False
        self._running = list(batch)
        for job in batch:
            job.started = now
        self.counters.batch_sizes.add(len(batch))
        return True

    def _pass_item(self, job: Job, frame: Frame) -> None:
        try:
            if job.on_item:
                job.on_item(frame)
        except GerundError as error:
            self._abort(job, GerundError(error.code, f"the answer was read too slowly: {error}"))

    def _expire(self, job: Job) -> None:
        place = "running" if job.started else "waiting for"
        message = f"the time-out of {job.timeout:g} s passed while {place} model {self._name!r}"
        self._abort(job, GerundError(Code.DEADLINE_EXCEEDED, message))

    def _abort(self, job: Job, error: GerundError) -> None:
        self.queue.discard(job)
        self._finish(job, error)
        if job.generates:
            self.generations.discard(job)
        elif job.started and self._worker and not any(other.reply for other in self._running):
            # A Loop that never ends would hold the model until its run limit.
            self._worker.abandon()
        if not self.queue:
            self._idle_waiters.unpark_all()

    def _finish(self, job: Job, outcome: Outcome) -> None:
        reply, job.reply, job.abort, job.on_item = job.reply, None, None, None
        if reply is None:
            return
        job.buffers = job.files = ()
        job.claim.settle(0)
        reply(outcome)
        seconds = trio.current_time() - job.arrived
        if not isinstance(outcome, GerundError):
            self.counters.add_success(outcome[0], seconds, job.rows)
            return
        code, request_id = outcome.code, job.fields["request_id"]
        self.counters.add_failure(code, seconds)
        # A flood of refusals must not become a flood of log lines.
        emit = log.debug if code in (Code.OVERLOADED, Code.CANCELLED) else log.info
        emit("request_failed", model=self._name, request_id=request_id, code=code, reason=outcome)
