"""Hundreds of seeded sequences of loads, swaps, unloads, crashes and restarts, with requests in
flight throughout, against a dict that says what should be. Time and the workers are simulated.
"""

import random
from collections import Counter
from dataclasses import dataclass, field

import structlog
import trio
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from gerund.errors import GerundError
from tests.daemon.simulation import RUN_SECONDS, Simulation, load, rows_of
from tests.daemon.support import fails

SEQUENCES = 200
STEPS = 12
NAMES = ("a", "b")


@dataclass(eq=False)
class Request:
    name: str
    # What it may be answered with, and how it may fail. Crashes and swaps add to both.
    factors: set
    excuses: set
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)


class Machine:
    def __init__(self, simulation, seed, seen):
        self.simulation, self.random, self.seen = simulation, random.Random(seed), seen
        self.stored, self.loaded, self.open = {}, set(), []

    async def run(self, folder):
        """Two lives of a daemon on one state folder. Each stops with requests in flight."""
        rules = [self.load, self.send, self.send, self.send, self.send, self.wait, self.wait]
        rules += [self.load_broken, self.unload, self.revive, self.crash, self.cancel]
        for _ in range(2):
            async with (
                trio.open_nursery() as self.clients,
                self.simulation.daemon(folder, "max_queue_depth = 4") as self.gateway,
            ):
                self.manager, self.submitted = self.gateway.manager, Counter()
                await self.load(self.random.choice(NAMES))
                for _ in range(STEPS):
                    await self.random.choice(rules)(self.random.choice(NAMES))
                    self.check_listing()
                if self.random.random() < 0.5:
                    await self.check_at_rest()
            assert not (self.open or self.simulation.workers or self.manager.budget.held)

    async def load(self, name):
        self.seen["swap" if name in self.loaded else "load"] += 1
        factor = self.random.randrange(2, 1000)
        if name in self.loaded and self.manager.info(name).state != "ready":
            # Only a model that cannot serve hands its queue to its successor.
            for request in self.open:
                request.factors.add(factor)
        await load(self.gateway, name, factor, max_batch=self.random.choice((1, 4)))
        self.stored[name] = factor
        self.loaded.add(name)

    async def load_broken(self, name):
        with fails("invalid_model"):
            await load(self.gateway, name, "broken")

    async def unload(self, name):
        if name not in self.stored:
            with fails("not_found"):
                await self.manager.unload(name)
            return
        keep_stored = self.random.random() < 0.5
        await self.manager.unload(name, keep_stored=keep_stored)
        self.seen["unload"] += 1
        self.loaded.discard(name)
        del self.submitted[name]
        if not keep_stored:
            del self.stored[name]

    async def revive(self, name):
        if name in self.stored:
            await self.manager.load_stored(name)
            self.loaded.add(name)

    async def crash(self, name):
        if name in self.loaded and (pid := self.manager.info(name).worker_pid):
            for request in self.open:
                if request.name == name:
                    request.excuses.add("worker_failed")
            self.simulation.workers[pid].scope.cancel()
            await trio.sleep(0.001)

    async def cancel(self, _name):
        if self.open:
            self.random.choice(self.open).scope.cancel()

    async def wait(self, _name):
        await trio.sleep(self.random.uniform(0, 2 * RUN_SECONDS))

    async def send(self, name):
        for _ in range(self.random.randint(1, 3)):
            await self.clients.start(self._request, name)

    async def _request(self, name, task_status):
        value, timeout = self.random.randrange(1, 1000), self.random.choice((None, None, 0.3))
        request = Request(name, set(), {"not_found"})
        if name in self.loaded:
            full = self.manager.info(name).queued >= 4
            request = Request(name, {self.stored[name]}, {"overloaded"} if full else set())
            request.excuses |= {"deadline_exceeded"} if timeout else set()
            self.submitted[name] += 1
        self.open.append(request)
        task_status.started()
        outcome = "cancelled"
        with request.scope, self.gateway.claim() as claim:
            try:
                outputs = await self.gateway.infer(name, rows_of(value), claim, timeout=timeout)
                assert outputs["y"].item() / value in request.factors
                outcome = "batched" if outputs.batch_size > 1 else "ok"
            except GerundError as error:
                assert error.code in request.excuses, error
                outcome = error.code
        self.seen[outcome] += 1
        self.open.remove(request)

    def check_listing(self):
        listed = {info.name: info for info in self.manager.list()}
        assert {name: int(info.checksum) for name, info in listed.items()} == self.stored
        assert {name for name, info in listed.items() if info.state != "stored"} == self.loaded

    async def check_at_rest(self):
        await trio.sleep(12 * RUN_SECONDS)
        assert not (self.open or self.manager.budget.held or self.manager.budget.open_requests)
        for name in self.loaded:
            info = self.manager.info(name)
            assert (info.state, info.requests) == ("ready", self.submitted[name])
        assert len(self.simulation.workers) == len(self.loaded)
        assert len(list((self.manager.store.root / "files").iterdir())) == len(self.stored)


# trio runs ready tasks in a random order, which pytest-trio seeds only under Hypothesis.
@settings(phases=[Phase.generate], suppress_health_check=list(HealthCheck))
@given(_=st.none())
async def test_no_sequence_loses_a_request_or_leaves_anything(
    autojump_clock, monkeypatch, tmp_path, _
):
    simulation, seen = Simulation(monkeypatch), Counter()
    with structlog.testing.capture_logs() as logged:
        for seed in range(SEQUENCES):
            try:
                await Machine(simulation, seed, seen).run(tmp_path / str(seed))
            except Exception as error:
                error.add_note(f"in the sequence of seed {seed}")
                raise
    assert [line for line in logged if line["event"] == "internal_error"] == []
    ends = {"ok", "batched", "cancelled", "not_found", "overloaded", "deadline_exceeded"}
    assert set(seen) == ends | {"worker_failed", "load", "swap", "unload"}
    assert min(seen.values()) >= 10, seen
