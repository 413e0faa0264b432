"""The models that the daemon has: load, swap, unload, restore."""

import math
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import TypeVar
from weakref import WeakValueDictionary

import structlog
import trio

from gerund.errors import Code, GerundError
from gerund.wire.codec import Fields
from gerund.wire.devices import parse_devices
from gerund.wire.models import ModelInfo, ModelOptions, check_name
from gerund_daemon.models.deployment import Deployment, Site, stored_info
from gerund_daemon.models.spare import WorkerSupply
from gerund_daemon.models.store import ModelRecord, Store
from gerund_daemon.models.verification import Verification
from gerund_daemon.serving.budget import Budget
from gerund_daemon.serving.counters import Counters
from gerund_daemon.system.settings import Settings, over_limit

T = TypeVar("T")

log = structlog.get_logger()


class ModelManager:
    """A change is on disk before it shows, and shows before it is acknowledged."""

    def __init__(self, settings: Settings, store: Store, nursery: trio.Nursery) -> None:
        budget, workers = Budget(settings.limits.max_held_bytes), WorkerSupply(store.root)
        if settings.spare_worker:
            nursery.start_soon(workers.keep_spare)
        self._site = Site(settings, store, budget, workers)
        self.store = store
        self.budget = self._site.budget
        self.observers = self._site.observers
        self.version = self._site.version
        self.stopping = False
        # While a loader brings the models that the daemon was started for.
        self.expects_models = False
        self._nursery = nursery
        self._records: dict[str, ModelRecord] = {}
        self._serving: dict[str, Deployment] = {}
        # Those that serve, and those that are loading or draining.
        self._alive: set[Deployment] = set()
        self._locks = WeakValueDictionary[str, trio.Lock]()

    @property
    def settings(self) -> Settings:
        return self._site.settings

    def reconfigure(self, settings: Settings) -> None:
        self._site.settings = settings
        self.budget.limit = settings.limits.max_held_bytes

    def restore(self, records: Sequence[ModelRecord]) -> None:
        """Requests can queue at once; the models load a few at a time."""
        turns = trio.Semaphore(len(os.sched_getaffinity(0)))

        async def take_turn(deployment: Deployment) -> None:
            async with turns:
                deployment.file_complete.set()
                with suppress(GerundError):
                    await deployment.wait_ready()

        for record in records:
            self._records[record.name] = record
            if record.loaded:
                self._serving[record.name] = deployment = self._deploy(record)
                deployment.promoted = True
                self._nursery.start_soon(take_turn, deployment)

    def deployment(self, name: str, kept: str | None = None) -> Deployment:
        """Where a request goes. A sequence stays with the worker that keeps its outputs."""
        if self.stopping:
            raise _stopping()
        if deployment := self._serving.get(name):
            if kept is None or kept in deployment.dispatcher.kept:
                return deployment
            holders = (d for d in self._alive if d.name == name and kept in d.dispatcher.kept)
            return next(holders, deployment)
        self._record(name)
        raise GerundError(Code.NOT_FOUND, f"model {name!r} is stored but not loaded")

    def info(self, name: str) -> ModelInfo:
        deployment = self._serving.get(name)
        return deployment.info() if deployment else stored_info(self._record(name))

    def counters(self) -> dict[str, Counters]:
        """Those of each loaded model."""
        return {name: deployment.counters for name, deployment in sorted(self._serving.items())}

    def generation_usage(self) -> dict[str, Fields]:
        """The sequences and caches of each loaded model that has generated."""
        return {name: d.dispatcher.generations.usage for name, d in self._serving.items()}

    async def inspect(
        self, name: str, *, plan: bool = False, shapes: Fields | None = None
    ) -> Fields:
        async def describe(deployment: Deployment) -> Fields:
            described = await deployment.ask("describe", {"plan": plan, "shapes": shapes})
            return {"model": deployment.info().to_wire(), **described}

        return await self._through_swaps(name, describe)

    async def ask(self, name: str, op: str, fields: Fields) -> Fields:
        """A question for the model's worker."""
        return await self._through_swaps(name, lambda deployment: deployment.ask(op, fields))

    async def ready_info(self, name: str) -> ModelInfo:
        """Waits for a model that is starting, since only its worker knows its inputs."""

        async def when_ready(deployment: Deployment) -> ModelInfo:
            await deployment.wait_ready()
            return deployment.info()

        return await self._through_swaps(name, when_ready)

    async def _through_swaps(self, name: str, ask: Callable[[Deployment], Awaitable[T]]) -> T:
        """A question that a swap cuts short goes to the new deployment."""
        while True:
            deployment = self.deployment(name)
            try:
                return await ask(deployment)
            except GerundError:
                if self._serving.get(name) is deployment:
                    raise

    async def load(
        self,
        name: str,
        size: int,
        options: ModelOptions,
        upload: Callable[[ModelRecord], Awaitable[None]],
        verification: Verification | None = None,
    ) -> ModelInfo:
        """`upload` fills the record's file. Until the new model can serve, the old one does."""
        self._check_load(check_name(name), size, options)
        record = self.store.record(name, size, options)
        async with self._candidate(record) as deployment:
            await trio.to_thread.run_sync(self.store.reserve, record)
            await upload(record)
            return await self._put_in_service(deployment, verification)

    async def load_recent(
        self,
        name: str,
        size: int,
        options: ModelOptions,
        checksum: str,
        found: Callable[[], Awaitable[None]],
        verification: Verification | None = None,
    ) -> ModelInfo | None:
        """As `load`, from a recent file with this checksum. None if there is no whole one."""
        self._check_load(check_name(name), size, options)
        record = self.store.record(name, size, options)
        if not await trio.to_thread.run_sync(self.store.reuse, record, checksum):
            return None
        try:
            # Other loads, or a stop, may have begun meanwhile.
            self._check_load(name, size, options)
        except GerundError:
            with trio.CancelScope(shield=True):
                await self._retire(None, record, patience=0)
            raise
        async with self._candidate(record) as deployment:
            await found()
            try:
                return await self._put_in_service(deployment, verification)
            except GerundError as error:
                if error.code not in (Code.INVALID_MODEL, Code.VERSION_MISMATCH):
                    raise
        return None

    async def _put_in_service(
        self, deployment: Deployment, verification: Verification | None
    ) -> ModelInfo:
        deployment.file_complete.set()
        await trio.to_thread.run_sync(self.store.sync_file, deployment.record)
        await deployment.wait_ready()
        limit = self.settings.limits.recent_files_bytes
        await trio.to_thread.run_sync(self.store.remember, deployment.record, limit)
        if verification:
            await verification.run(deployment, self._serving.get(deployment.name))
        async with self._lock(deployment.name):
            await self._promote(deployment)
        return deployment.info()

    async def load_stored(self, name: str) -> ModelInfo:
        """Start the stored model, or swap it for a fresh start if it is loaded."""
        async with self._lock(name):
            record = self._record(name)
            self._check_load(name, record.size or 1, record.options)
            async with self._candidate(record) as deployment:
                deployment.file_complete.set()
                await deployment.wait_ready()
                await self._promote(deployment)
        return deployment.info()

    async def unload(self, name: str, *, keep_stored: bool = False) -> None:
        """Returns when accepted requests have finished and the worker is gone."""
        await trio.lowlevel.checkpoint()
        with trio.CancelScope(shield=True):
            async with self._lock(name):
                record = self._record(name)
                if keep_stored and record.damage:
                    raise GerundError(
                        Code.INVALID_MODEL, f"model {name!r} cannot be kept stored: {record.damage}"
                    )
                if keep_stored:
                    stored = replace(record, loaded=False)
                    await trio.to_thread.run_sync(self.store.commit, stored)
                    self._records[name] = stored
                else:
                    await trio.to_thread.run_sync(self.store.remove, name)
                    del self._records[name]
                deployment = self._serving.pop(name, None)
                log.info("model_unloaded", model=name)
                await self._drain([d for d in self._alive if d.name == name and d.promoted])
                await self._retire(deployment, record, patience=0)
                if deployment:
                    for observer in self.observers:
                        observer.model_unloaded(name)
                if not keep_stored:
                    for observer in self.observers:
                        await observer.model_removed(name)

    def end_session(self, session: int) -> None:
        """A client left: workers free what they kept for it."""
        for deployment in self._alive:
            deployment.dispatcher.release(session, None)

    async def stop(self) -> None:
        self.stopping = True
        await self._drain(self._alive)

    async def _drain(self, deployments: Iterable[Deployment]) -> None:
        async with trio.open_nursery() as nursery:
            for deployment in deployments:
                nursery.start_soon(deployment.drain, self.settings.limits.drain_timeout)

    def list(self) -> list[ModelInfo]:
        return [self.info(name) for name in sorted(self._records)]

    def _record(self, name: str) -> ModelRecord:
        if record := self._records.get(name):
            return record
        known = ", ".join(sorted(self._serving)[:20]) or "none"
        raise GerundError(Code.NOT_FOUND, f"no model is called {name[:200]!r} (loaded: {known})")

    def _lock(self, name: str) -> trio.Lock:
        return self._locks.setdefault(name, trio.Lock())

    def _check_load(self, name: str, size: int, options: ModelOptions) -> None:
        limits = self.settings.limits
        if self.stopping:
            raise _stopping()
        if size <= 0:
            raise GerundError(Code.INVALID_MODEL, "the model's file is empty")
        if size > limits.max_model_bytes:
            raise over_limit("the model's bytes number", size, limits, "max_model_bytes")
        threads = (options.threads or 1) * parse_devices(options.device)[1]
        if threads > limits.max_threads:
            raise over_limit("the threads asked for number", threads, limits, "max_threads")
        names = {name, *(deployment.name for deployment in self._alive)}
        if len(names) > limits.max_models:
            raise over_limit("the loaded models would number", len(names), limits, "max_models")
        if len(self._alive) >= 2 * limits.max_models:
            raise GerundError(Code.OVERLOADED, "too many loads are under way; try again")

    def _deploy(self, record: ModelRecord) -> Deployment:
        deployment = Deployment(record, self._site)
        self._alive.add(deployment)
        self._nursery.start_soon(deployment.supervise)
        return deployment

    @asynccontextmanager
    async def _candidate(self, record: ModelRecord) -> AsyncIterator[Deployment]:
        """A deployment that leaves nothing behind unless it is promoted."""
        deployment = self._deploy(record)
        try:
            yield deployment
        finally:
            if not deployment.promoted:
                with trio.CancelScope(shield=True):
                    await self._retire(deployment, record, patience=0)

    async def _promote(self, deployment: Deployment) -> None:
        name = deployment.name
        if self.stopping:
            raise _stopping()
        record = replace(deployment.record, loaded=True, loaded_at=time.time())
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(self.store.commit, record)
        old, old_record = self._serving.get(name), self._records.get(name)
        deployment.record = self._records[name] = record
        deployment.promoted = True
        self._serving[name] = deployment
        if old:
            deployment.dispatcher.counters = old.counters
            if old.state != "ready":
                old.dispatcher.hand_over(deployment.dispatcher)
        if old_record:
            self._nursery.start_soon(self._phase_out, old, old_record)
        log.info("model_swapped" if old else "model_loaded", model=name, checksum=record.checksum)

    async def _phase_out(self, old: Deployment | None, record: ModelRecord) -> None:
        """A swap fails no request, however long the old queue and its sequences take."""
        if old:
            await old.dispatcher.wait_sequences_over(self.settings.limits.drain_timeout)
        await self._retire(old, record, math.inf)

    async def _retire(
        self, deployment: Deployment | None, record: ModelRecord, patience: float
    ) -> None:
        if deployment:
            await deployment.drain(patience)
            self._alive.discard(deployment)
        users = [*self._records.values(), *(alive.record for alive in self._alive)]
        if all(user.file != record.file for user in users):
            try:
                await trio.to_thread.run_sync(self.store.discard_file, record)
            except GerundError as error:
                log.warning("file_left_behind", model=record.name, reason=error)


def _stopping() -> GerundError:
    return GerundError(Code.UNAVAILABLE, "the daemon is stopping")
