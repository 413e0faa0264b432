"""A distributed list of tasks: a CUDA graph for each stretch between host kernels."""

import contextlib
import time
from collections.abc import Sequence
from itertools import groupby
from typing import cast

from gerund.drivers.contract import DeviceLost
from gerund.drivers.cuda.handlers import DeviceHandler, HostHandler, Mirror, handler_factory
from gerund.drivers.cuda.piece import Piece
from gerund.drivers.cuda.resources import CudaResources
from gerund.drivers.handlers import distribute_tasks, release_tasks
from gerund.errors import Code, GerundError
from gerund.graph import Array
from gerund.plan.tasks import Task


class CudaProgram:
    def __init__(self, resources: CudaResources, tasks: Sequence[Task]) -> None:
        self._resources, self._mirror = resources, Mirror(tasks)
        with resources.entered():
            self._handlers = distribute_tasks(tasks, handler_factory(resources, self._mirror))
        self._stages = self._split()
        self._released = False

    def launch(
        self,
        slots: Sequence[Array],
        seed: int,
        seconds: Array | None = None,
    ) -> Sequence[int]:
        resources, tripped = self._resources, []
        with resources.entered():
            if self._released:
                raise GerundError(Code.UNAVAILABLE, "the model has been unloaded")
            # The arena too, which a failed attempt to grow it leaves empty.
            resources.arena.require(resources.arena_bytes)
            resources.mirror.require(self._mirror.size)
            resources.staging.require(self._mirror.size)
            for position, stage in self._stages:
                if isinstance(stage, Piece):
                    tripped += stage.run(slots, seconds)
                    continue
                began = time.monotonic()
                if stage.run(position, slots, seed):
                    tripped.append(position)
                if seconds is not None:
                    seconds[position] = began, time.monotonic()
        return tripped

    def release(self) -> None:
        resources = self._resources
        with resources.lock, contextlib.suppress(DeviceLost):
            self._released = True
            stages, handlers, self._stages, self._handlers = self._stages, self._handlers, [], []
            if not resources.closed:
                with resources.entered():
                    for _, stage in stages:
                        stage.release()
                    release_tasks(handlers)

    def _split(self) -> list[tuple[int, Piece | HostHandler]]:
        """Each stage, after the position where it starts."""
        stages: list[tuple[int, Piece | HostHandler]] = []
        chosen = enumerate(self._handlers)
        for on_host, group in groupby(chosen, lambda pair: isinstance(pair[1], HostHandler)):
            members = list(group)
            if on_host:
                stages += cast(list[tuple[int, HostHandler]], members)
            else:
                first, handlers = members[0][0], [cast(DeviceHandler, h) for _, h in members]
                stages.append((first, Piece(self._resources, self._mirror, handlers, first)))
        return stages
