"""The daemon's core in the test's own loop, with workers that are tasks and cost no process."""

import itertools
import socket
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import trio

from gerund.errors import GerundError
from gerund.wire.messages import failure
from gerund.wire.models import ModelOptions
from gerund.wire.tensors import pack, unpack
from gerund_daemon.models import manager, store
from gerund_daemon.models.gateway import Gateway
from gerund_daemon.serving.budget import Budget
from gerund_daemon.serving.channel import Channel
from gerund_daemon.system.settings import Flags, read_settings

RUN_SECONDS = 0.25
# Above any pid that the kernel gives.
FIRST_PID = 1 << 23


class PretendWorker:
    """Its model's file holds a factor, by which it multiplies `x`.

    A request that also has `items` first gets that many, each after a run's time.
    """

    def __init__(self, pid, sock):
        self.pid, self.scope = pid, trio.CancelScope()
        self._channel = Channel(sock, Budget(1 << 40))
        self._batch = []

    async def wait(self):
        return -9

    async def serve(self):
        with closing(self._channel), self.scope:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._channel.write_backlog)
                with suppress(OSError):
                    while True:
                        for frame in await self._channel.receive():
                            await self._answer(frame)
                nursery.cancel_scope.cancel()

    async def _answer(self, frame):
        header = frame.header
        if header["op"] == "infer":
            self._batch.append(unpack(header["inputs"], frame.payload))
            if "more" not in header:
                await self._run()
        elif header["op"] == "generate":
            await self._generate(header["job"], header["max_tokens"])
        elif header["op"] == "load":
            self._load(header)
        elif "id" in header:
            self._channel.send({"id": header["id"], "result": {}})

    def _load(self, request):
        text = Path(request["path"]).read_text()
        if text.isdecimal():
            self._factor = int(text)
            result = {"checksum": text, "inputs": [], "outputs": []}
            self._channel.send({"id": request["id"], "result": result})
        else:
            self._channel.send(failure(request["id"], GerundError("invalid_model", "no factor")))

    async def _generate(self, job, tokens):
        for _ in range(tokens):
            await trio.sleep(RUN_SECONDS)
            self._channel.send({"generated": {"items": []}})
        times = dict.fromkeys(("queue_time", "compute_time", "first_token_time"), 0)
        result = {"completion_tokens": tokens, **times}
        self._channel.send({"generated": {"answer": (job, {"result": result})}})

    async def _run(self):
        batch, self._batch = self._batch, []
        for number in range(int(batch[0].get("items", 0))):
            await trio.sleep(RUN_SECONDS)
            self._channel.send({"item": {"number": number}}, [b"%d" % number])
        await trio.sleep(RUN_SECONDS)
        for inputs in batch:
            outputs, buffers = pack({"y": inputs["x"] * self._factor})
            result = {"outputs": outputs, "compute_time": RUN_SECONDS, "batch_size": len(batch)}
            self._channel.send({"result": result, "plan_cache": {}}, buffers)


class Simulation:
    """Takes the place of the supply of workers, of threads and of syncing to disk."""

    def __init__(self, monkeypatch):
        self.workers = {}
        self._pids = itertools.count(FIRST_PID)
        monkeypatch.setattr(manager, "WorkerSupply", lambda _state_dir: self)
        monkeypatch.setattr(store, "sync", lambda _path: None)
        monkeypatch.setattr(trio.to_thread, "run_sync", _without_thread)

    @asynccontextmanager
    async def daemon(self, folder, limits=""):
        """Its gateway. Leaving stops it as SIGTERM would."""
        folder.mkdir(exist_ok=True)
        (folder / "gerund.toml").write_text(f"spare_worker = false\n[limits]\n{limits}")
        settings = read_settings(Flags(state_dir=folder / "state", config=folder / "gerund.toml"))
        state = store.Store(settings.state_dir)
        with state.opened() as records:
            async with trio.open_nursery() as self._nursery:
                gateway = Gateway(manager.ModelManager(settings, state, self._nursery))
                gateway.manager.restore(records)
                yield gateway
                await gateway.drain()
                self._nursery.cancel_scope.cancel()

    @asynccontextmanager
    async def worker(self, _name, _device):
        ours, theirs = socket.socketpair()
        pid = next(self._pids)
        worker = self.workers[pid] = PretendWorker(pid, theirs)
        self._nursery.start_soon(worker.serve)
        try:
            with ours:
                yield worker, ours, SimpleNamespace(relay=trio.sleep_forever)
        finally:
            self.workers.pop(pid).scope.cancel()


async def _without_thread(function, *arguments):
    await trio.lowlevel.checkpoint()
    return function(*arguments)


async def load(gateway, name, factor, **options):
    content = str(factor).encode()

    async def upload(record):
        gateway.manager.store.write(record, 0, content)

    await gateway.manager.load(name, len(content), ModelOptions(**options), upload)


def rows_of(value, rows=1):
    return {"x": np.full((rows, 1), value, np.int64)}
