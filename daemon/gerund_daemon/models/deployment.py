"""One load of a model: its queue, and the worker that is kept running for it."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from importlib.metadata import version

import structlog
import trio

from gerund.errors import Code, GerundError
from gerund.wire.codec import Buffer, Fields, Frame
from gerund.wire.models import ModelInfo
from gerund_daemon.models.launch import is_mpi_group
from gerund_daemon.models.observer import Observer
from gerund_daemon.models.spare import WorkerSupply
from gerund_daemon.models.store import ModelRecord, Store
from gerund_daemon.serving.budget import Budget
from gerund_daemon.serving.channel import Channel
from gerund_daemon.serving.counters import Counters
from gerund_daemon.serving.dispatcher import Dispatcher
from gerund_daemon.serving.jobs import Job
from gerund_daemon.serving.process import Worker
from gerund_daemon.serving.stops import wait_stopped
from gerund_daemon.system.logs import internal_error
from gerund_daemon.system.settings import Settings

_FIRST_BACK_OFF = 0.05
_LONGEST_BACK_OFF = 30.0
# A worker that lived this long was not part of a crash loop.
_STABLE_AFTER = 30.0
# Starting again cannot mend these.
_PERMANENT = frozenset(
    {Code.INVALID_MODEL, Code.INVALID_ARGUMENT, Code.UNSUPPORTED, Code.VERSION_MISMATCH}
)

log = structlog.get_logger()


@dataclass(slots=True)
class Site:
    """What all deployments share."""

    settings: Settings
    store: Store
    budget: Budget
    workers: WorkerSupply
    observers: list[Observer] = field(default_factory=list)
    version: str = field(default_factory=lambda: version("gerund"))


def stored_info(record: ModelRecord) -> ModelInfo:
    return ModelInfo(
        record.name, "stored", record.options, record.checksum, record.size, record.loaded_at
    )


class Deployment:
    """Does nothing until `supervise` runs in a task."""

    def __init__(self, record: ModelRecord, site: Site) -> None:
        self.name = record.name
        self.record = record
        self.state = "starting"
        # Whether the manager has put it in service.
        self.promoted = False
        self.dispatcher = Dispatcher(record.name, record.options)
        # The worker imports its code during the upload, and loads once this is set.
        self.file_complete = trio.Event()
        self._site = site
        self._worker: Worker | None = None
        self._signature: Fields = {}
        self._restarts = 0
        self._error: GerundError | None = None
        self._changed = trio.Event()
        self._scope = trio.CancelScope()
        self._stopped = trio.Event()

    @property
    def counters(self) -> Counters:
        return self.dispatcher.counters

    def info(self) -> ModelInfo:
        counters = self.counters
        return replace(
            stored_info(self.record),
            state=self.state,
            worker_pid=self._worker.pid if self._worker else None,
            queued=self.dispatcher.queued,
            restarts=self._restarts,
            plan_cache=self.dispatcher.plan_cache,
            last_error=self._error.message if self._error else None,
            requests=counters.outcomes.total(),
            failures=counters.failed.count,
            overflows=counters.overflows,
            request_seconds=counters.succeeded.seconds,
            **self._signature,
        )

    def submit(self, job: Job) -> None:
        """The job's `reply` is called exactly once, perhaps before this returns."""
        depth = self._site.settings.limits.max_queue_depth
        try:
            if self.state == "failed":
                raise self._failure()
            if self.dispatcher.queued >= depth:
                raise GerundError(
                    Code.OVERLOADED,
                    f"model {self.name!r} has a full queue (max_queue_depth is {depth}); try again",
                )
            job.claim.resize(job.size)
        except GerundError as error:
            self.dispatcher.refuse(job, error)
        else:
            self.dispatcher.add(job)

    async def wait_ready(self) -> None:
        """Raises what made the model fail, if it does."""
        while self.state != "ready":
            if self.state == "failed":
                assert self._error
                raise GerundError(self._error.code, self._error.message)
            await self._changed.wait()

    async def ask(self, op: str, fields: Fields, buffers: Sequence[Buffer] = ()) -> Fields:
        while self._worker is None:
            if self.state == "failed":
                raise self._failure()
            await self._changed.wait()
        return await self._worker.ask(op, fields, buffers)

    def tell(self, op: str, fields: Fields) -> None:
        if self._worker:
            self._worker.tell(op, fields)

    async def drain(self, patience: float) -> None:
        """Give accepted requests so many seconds to finish, then `stop`."""
        with trio.move_on_after(patience):
            await self.dispatcher.wait_idle()
            if self._worker:
                # Its answer comes after any report that the worker is still writing.
                with suppress(GerundError):
                    await self._worker.ask("ping", {})
        await self.stop()

    async def stop(self) -> None:
        self._scope.cancel()
        with trio.CancelScope(shield=True):
            await self._stopped.wait()

    async def supervise(self) -> None:
        try:
            with self._scope:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self.dispatcher.keep_time)
                    await self._keep_worker_running()
        finally:
            error = GerundError(Code.UNAVAILABLE, f"model {self.name!r} was stopped")
            self.dispatcher.detach(error)
            self.dispatcher.fail_waiting(error)
            self._enter("failed", error)
            self._stopped.set()

    async def _keep_worker_running(self) -> None:
        if self.record.damage:
            self._fail(GerundError(Code.INVALID_MODEL, self.record.damage))
            return
        back_off = _FIRST_BACK_OFF
        while True:
            started = trio.current_time()
            error = await self._run_worker()
            if self.state == "ready":
                self._lose_worker(error)
                if trio.current_time() - started > _STABLE_AFTER:
                    back_off = _FIRST_BACK_OFF
            else:
                self._fail(error)
                if error.code in _PERMANENT:
                    return
            await trio.sleep(back_off)
            back_off = min(back_off * 2, _LONGEST_BACK_OFF)

    async def _run_worker(self) -> GerundError:
        """One worker's life, and what ended it."""
        launch = self._site.workers.worker(self.name, self.record.options.device)
        try:
            async with launch as (process, sock, output):
                channel = Channel(sock, self._site.budget)
                worker = Worker(process, channel)
                try:
                    return await _first_error(
                        channel.write_backlog,
                        output.relay,
                        partial(self._listen, worker),
                        partial(self._enforce_limit, worker),
                        partial(self._notice_stop, worker),
                        partial(self._bring_up, worker),
                    )
                finally:
                    self._worker = None
                    worker.close()
        except GerundError as error:
            return error

    async def _listen(self, worker: Worker) -> None:
        cause = await worker.listen(self.dispatcher.answered, self._pass_on)
        if is_mpi_group(self.record.options.device):
            cause = "lost one of its ranks"
        raise GerundError(Code.WORKER_FAILED, f"the worker of model {self.name!r} {cause}")

    async def _pass_on(self, frame: Frame) -> None:
        for observer in self._site.observers:
            await observer.worker_event(self, frame)

    async def _enforce_limit(self, worker: Worker) -> None:
        await worker.wait_overdue(self._time_limit)
        limit = "run limit" if self.state == "ready" else "load_timeout"
        raise GerundError(
            Code.WORKER_FAILED,
            f"the worker of model {self.name!r} passed its {limit} of {self._time_limit():g} s",
        )

    async def _notice_stop(self, worker: Worker) -> None:
        await wait_stopped(worker.pid, lambda: self._site.settings.limits.stopped_timeout)
        raise GerundError(
            Code.WORKER_FAILED,
            f"the worker of model {self.name!r} was stopped by a signal, and stayed so for the "
            f"stopped_timeout of {self._site.settings.limits.stopped_timeout:g} s",
        )

    def _time_limit(self) -> float:
        limits = self._site.settings.limits
        if self.state != "ready":
            return limits.load_timeout
        return self.record.options.run_limit or limits.run_limit

    async def _bring_up(self, worker: Worker) -> None:
        await self.file_complete.wait()
        request = {
            "version": self._site.version,
            "path": str(self._site.store.path(self.record)),
            "options": self.record.options.to_wire(),
            "limits": asdict(self._site.settings.limits),
        }
        self._signature = await worker.ask("load", request)
        self.record = replace(self.record, checksum=self._signature["checksum"])
        self._worker = worker
        for observer in self._site.observers:
            observer.worker_started(self)
        self._enter("ready", self._error)
        self.dispatcher.attach(worker, self._site.settings.limits.max_sequences)
        log.info("worker_ready", model=self.name, pid=worker.pid)

    def _lose_worker(self, error: GerundError) -> None:
        log.error("worker_lost", model=self.name, reason=error)
        self._restarts += 1
        self.counters.lost_workers += 1
        self._enter("restarting", error)
        self.dispatcher.detach(error)
        for observer in self._site.observers:
            observer.worker_lost(self.name)

    def _fail(self, error: GerundError) -> None:
        log.error("model_failed", model=self.name, code=error.code, reason=error)
        self._enter("failed", error)
        self.dispatcher.fail_waiting(self._failure())

    def _failure(self) -> GerundError:
        assert self._error
        code = self._error.code if self._error.code in _PERMANENT else Code.UNAVAILABLE
        return GerundError(code, f"model {self.name!r} failed to start: {self._error}")

    def _enter(self, state: str, error: GerundError | None) -> None:
        self.state, self._error = state, error
        self._changed.set()
        self._changed = trio.Event()


async def _first_error(*tasks: Callable[[], Awaitable[None]]) -> GerundError:
    """Run the tasks until one raises. A bug in one costs a worker, never the daemon."""
    errors: list[GerundError] = []

    async def watch(task: Callable[[], Awaitable[None]]) -> None:
        try:
            await task()
            return
        except GerundError as error:
            errors.append(GerundError(error.code, error.message))
        except Exception as error:
            errors.append(internal_error(error))
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for task in tasks:
            nursery.start_soon(watch, task)
    return errors[0]
