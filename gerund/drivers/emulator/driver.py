"""Runs streams interleaved in an order drawn from the run's seed."""

import random
import time
from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np

from gerund.drivers.contract import DriverOptions, TaskFault
from gerund.drivers.emulator.checker import AccessChecker
from gerund.drivers.emulator.handlers import Run, handler_factory
from gerund.drivers.handlers import distribute_tasks, release_tasks
from gerund.errors import Code
from gerund.graph import Array, Node
from gerund.lower.forms import CachedAttention
from gerund.plan.tasks import Kernel, Task


class EmulatorDriver:
    threads = 1
    streams = 4
    # The emulator plans each set of shapes anew, so it can be the reference for size programs.
    run_sizes = None
    # The emulator accepts every fusion and layout, so running on it tests lowering too.
    channels_last = True

    def __init__(self, options: DriverOptions) -> None:
        self.guard = options.guard
        self.handlers = handler_factory(options.group, self.streams)
        self.arena: Array = np.empty(0, np.uint8)

    def supports(self, node: Node) -> bool:
        # As the reference for the other drivers, it keeps every tensor dense and apart.
        return not isinstance(node.form, CachedAttention)

    def prepare(self, nodes: Sequence[Node]) -> Mapping[Node, Kernel]:
        return {}

    def reserve(self, arena_bytes: int) -> None:
        if arena_bytes > self.arena.size:
            self.arena = np.empty(arena_bytes, np.uint8)

    def trim(self) -> None:
        self.arena = np.empty_like(self.arena)

    def distribute(self, tasks: Sequence[Task]) -> "EmulatorProgram":
        return EmulatorProgram(self, tasks)

    def close(self) -> None:
        self.arena = np.empty(0, np.uint8)


class EmulatorProgram:
    def __init__(self, driver: EmulatorDriver, tasks: Sequence[Task]) -> None:
        self._driver = driver
        self._handlers = distribute_tasks(tasks, driver.handlers)

    def launch(
        self,
        slots: Sequence[Array],
        seed: int,
        seconds: Array | None = None,
    ) -> Sequence[int]:
        run = Run(self._driver.arena, slots, seed, self._driver.guard, AccessChecker(), [])
        queues: dict[int, deque[int]] = {}
        for position, handler in enumerate(self._handlers):
            queues.setdefault(handler.task.stream, deque()).append(position)
        order = random.Random(seed)
        while waiting := [queue for queue in queues.values() if queue]:
            ready = [queue for queue in waiting if not self._handlers[queue[0]].waits_for(run)]
            if not ready:
                raise self._deadlock([queue[0] for queue in waiting], run)
            position = order.choice(ready).popleft()
            handler = self._handlers[position]
            started = time.monotonic()
            run.checker.check(handler.task, position)
            handler.execute(run, position)
            if seconds is not None:
                seconds[position] = started, time.monotonic()
        return sorted(run.tripped)

    def _deadlock(self, positions: list[int], run: Run) -> TaskFault:
        stuck = "; ".join(
            f"task {handler.task.name!r} on stream {handler.task.stream} "
            f"waits for {handler.waits_for(run)}"
            for handler in (self._handlers[position] for position in positions)
        )
        return TaskFault(Code.INTERNAL, f"deadlock: {stuck}", positions[0])

    def release(self) -> None:
        release_tasks(self._handlers)
