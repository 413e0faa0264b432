"""A soak of the three fronts, then many loads and unloads of MiniLM. Exits with 1 on a fault.

python -m benchmarks.soak
"""

import argparse
import os
import random
import signal
import sys
import time
from collections import Counter
from contextlib import aclosing, suppress
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import onnx.parser
import trio

from benchmarks.footprint import resident_bytes
from benchmarks.models import model_path, sample_inputs
from benchmarks.soak_clients import CLIENTS
from gerund.cache import cache_directory
from gerund.compiler import compile_model
from gerund.format import write_gem
from gerund_client import AsyncClient, GerundError
from tests.daemon.fronts import FrontsDaemon
from tests.daemon.harness import Daemon, wait_until

# Two files for one function, so that a request has one right answer whichever of them serves it.
DOUBLINGS = ("<float k = {2}> { y = Mul(x, k) }", "<float k = {0.5}> { y = Div(x, k) }")
MODELS = {"plain": {}, "batched": {"max_batch": 8}}
# The largest travels through shared memory.
WIDTHS, WIDTH_WEIGHTS = (4, 4000, 40_000), (96, 3, 1)
# Requests from one swap or killed worker to the next. A short soak has at least 36 of them.
CALM = 5000
SHARE_GIVEN_UP = 0.005
ALLOWED_GROWTH_MB = 20


def footprint(daemon: Daemon) -> tuple[float, int]:
    """Resident MB and open descriptors of the daemon and its workers, with no client connected."""
    with daemon.client() as client:
        wait_until(lambda: client.status()["connections"] == 1)
        wait_until(lambda: all(info.state == "ready" for info in client.list()))
        # Workers that were swapped out go, and the others hear that their clients left.
        time.sleep(1)
        pids = [daemon.pid, *(info.worker_pid for info in client.list())]
        opened = [path.readlink() for pid in pids for path in Path(f"/proc/{pid}/fd").iterdir()]
        # A worker has its cache entry open only if an earlier load made one.
        descriptors = sum(not path.is_relative_to(cache_directory("models")) for path in opened)
        return sum(map(resident_bytes, pids)) / 1e6, descriptors


class Soak:
    def __init__(self, daemon: FrontsDaemon, gems: list[Path], clients: int) -> None:
        self.daemon, self.gems, self.clients = daemon, gems, clients
        self.outcomes = {front: Counter[str]() for front in CLIENTS}
        # The daemon's alone, at the end of each run while clients are connected.
        self.megabytes: list[float] = []
        self.disturbances: Counter[str] = Counter()
        self.random = random.Random(0)
        self.sent = 0

    async def run(self, requests: int, disturbances: int) -> None:
        last = self.sent + requests
        async with trio.open_nursery() as nursery:
            for front in islice(cycle(CLIENTS), self.clients):
                nursery.start_soon(self.client, front, last)
            await self.disturb(np.linspace(self.sent, last, disturbances + 2)[1:-1])
            await self.until_sent(last - self.clients)
            self.megabytes.append(resident_bytes(self.daemon.pid) / 1e6)

    async def until_sent(self, count: float) -> None:
        while self.sent < count:  # noqa: ASYNC110
            await trio.sleep(0.02)

    async def client(self, front: str, last: int) -> None:
        async with aclosing(CLIENTS[front](self.daemon)) as client:
            while self.sent < last:
                self.sent += 1
                self.outcomes[front][await self.request(client, self.sent)] += 1

    async def request(self, client: Any, number: int) -> str:
        (width,) = self.random.choices(WIDTHS, WIDTH_WEIGHTS)
        x = np.full((1, width), number, np.float32)
        patience = self.random.random() / 200 if self.random.random() < SHARE_GIVEN_UP else None
        with trio.move_on_after(120 if patience is None else patience):
            try:
                name = self.random.choice(list(MODELS))
                request_id, y = await client.infer(name, x, str(number))
            except GerundError as error:
                return error.code
            right = request_id == str(number) and np.array_equal(y, x + x)
            return "right" if right else "WRONG"
        await client.give_up()
        return "UNANSWERED" if patience is None else "given up"

    async def disturb(self, moments: np.ndarray) -> None:
        async with AsyncClient(self.daemon.socket) as client:
            for turn, moment in enumerate(moments):
                await self.until_sent(moment)
                info = self.random.choice(await client.list())
                if turn % 2:
                    gem = self.random.choice(self.gems)
                    await client.load(gem, name=info.name, **MODELS[info.name])
                    self.disturbances["swaps"] += 1
                elif info.worker_pid:
                    with suppress(ProcessLookupError):
                        os.kill(info.worker_pid, signal.SIGKILL)
                    self.disturbances["killed workers"] += 1


def is_flat(label: str, before: tuple[float, int], after: tuple[float, int]) -> bool:
    print(f"{label}: {before[0]:.1f} -> {after[0]:.1f} MB, {before[1]} -> {after[1]} descriptors")
    return after[0] - before[0] <= ALLOWED_GROWTH_MB and after[1] <= before[1]


def soak(clients: int, requests: int) -> bool:
    with FrontsDaemon() as daemon:
        gems = [daemon.folder / f"{index}.gem" for index in range(len(DOUBLINGS))]
        for gem, body in zip(gems, DOUBLINGS, strict=True):
            signature = "g (float[B, N] x) => (float[B, N] y)"
            text = f'<ir_version: 9, opset_import: ["" : 18]> {signature} {body}'
            write_gem(compile_model(onnx.parser.parse_model(text)), gem)
        with daemon.client() as client:
            for name, options in MODELS.items():
                client.load(gems[0], name=name, **options)
        run = Soak(daemon, gems, clients)
        trio.run(run.run, requests // 10, 0)
        before = footprint(daemon)
        for tenth in range(2, 11):
            trio.run(run.run, requests * tenth // 10 - run.sent, max(requests // 10 // CALM, 4))
            outcomes = sum(run.outcomes.values(), Counter())
            print(
                f"{run.sent} requests: {dict(outcomes)}, {dict(run.disturbances)}, "
                f"daemon at {run.megabytes[-1]:.1f} MB",
                flush=True,
            )
        for front, counts in run.outcomes.items():
            print(f"{front}: {dict(counts)}")
        flat = is_flat("daemon and workers", before, footprint(daemon))
        flat &= run.megabytes[-1] - run.megabytes[1] <= ALLOWED_GROWTH_MB
        with daemon.client() as client:
            flat &= client.status()["held_bytes"] == 0
        # A killed worker takes at most its one batch with it.
        explained = outcomes["worker_failed"] <= 8 * run.disturbances["killed workers"]
        expected = set(outcomes) <= {"right", "worker_failed", "given up"}
        return flat and explained and expected and "internal_error" not in daemon.log()


def reload(times: int) -> bool:
    with Daemon() as daemon:
        gem = daemon.folder / "minilm.gem"
        write_gem(compile_model(model_path("minilm")), gem)
        before = footprint(daemon)
        with daemon.client() as client:
            for done in range(1, times + 1):
                client.load(gem)
                client.infer("minilm", sample_inputs("minilm", 1, 16))
                client.unload("minilm")
                if done % 10 == 0:
                    print(f"{done} loads and unloads", flush=True)
        no_files = not any((daemon.state_dir / "files").iterdir())
        return is_flat("daemon", before, footprint(daemon)) and no_files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=48)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--loads", type=int, default=50)
    arguments = parser.parse_args()
    passed = [
        not arguments.requests or soak(arguments.clients, arguments.requests),
        not arguments.loads or reload(arguments.loads),
    ]
    print("passed" if all(passed) else "FAILED")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
