"""A distributed list of tasks: one native call for each stretch between host kernels."""

import time
from array import array
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from gerund.drivers.collectives.group import Group
from gerund.drivers.contract import TaskFault
from gerund.drivers.cpu.device import Device
from gerund.drivers.cpu.pages import address_of
from gerund.drivers.cpu.table import CollectiveHandler, Table, handler_factory
from gerund.drivers.handlers import distribute_tasks, release_tasks
from gerund.drivers.host import buffer_array, run_host_task, summarise
from gerund.errors import Code, GerundError
from gerund.graph import Array
from gerund.graph.dtypes import FLOAT64
from gerund.plan.tasks import NodeTask, StatisticsTask, Task


class CpuProgram:
    def __init__(self, device: Device, tasks: Sequence[Task], group: Group | None) -> None:
        self._device = device
        table = Table(device.last_entries)
        handlers = distribute_tasks(tasks, handler_factory(table, device.context, group))
        self._handlers = handlers
        self._entries = device.last_entries = table.finish()
        self._on_host = [i for i, handler in enumerate(handlers) if handler.on_host]
        records = [entry.records for entry in self._entries]
        self._starts = [0, *accumulate(map(len, records))]
        self._records = np.frombuffer(b"".join(records), np.int64).copy()
        most_pointers = max([entry.most_pointers for entry in self._entries], default=0)
        self._pointers = np.empty(most_pointers, np.int64)
        self._tripped = np.empty(len(tasks), np.int64)
        self._addresses = [address_of(a) for a in (self._records, self._pointers, self._tripped)]
        self._released = False
        with device.lock:
            device.pool.reserve_scratch(max([h.launch.thread_bytes for h in handlers], default=0))

    def launch(
        self,
        slots: Sequence[Array],
        seed: int,
        seconds: Array | None = None,
    ) -> Sequence[int]:
        start, stop = 0, len(self._handlers)
        if seconds is not None:
            assert seconds.dtype == FLOAT64 and seconds.flags.c_contiguous
            assert seconds.shape[0] >= stop and seconds.shape[1:] == (2,)
        with self._device.lock:
            if self._device.closed or self._released:
                raise GerundError(Code.UNAVAILABLE, "the model has been unloaded")
            bases = array("Q", [0, self._device.arena_address, *map(address_of, slots)])
            tripped: list[int] = []
            for position in self._on_host:
                tripped += self._replay(start, position, bases, seconds)
                tripped += self._run_on_host(position, slots, seed, seconds)
                start = position + 1
            return tripped + self._replay(start, stop, bases, seconds)

    def release(self) -> None:
        with self._device.lock:
            self._released = True
            release_tasks(self._handlers)
            self._handlers, self._entries = [], []

    def _replay(
        self, start: int, stop: int, bases: "array[int]", seconds: Array | None
    ) -> list[int]:
        if start >= stop:
            return []
        pool = self._device.pool
        records, pointers, tripped = self._addresses
        result = pool.replay(
            pool.address,
            records + self._starts[start],
            records + self._starts[stop],
            bases.buffer_info()[0],
            pointers,
            tripped,
            None if seconds is None else address_of(seconds),
        )
        if result < 0:
            handler = self._handlers[-1 - result]
            assert isinstance(handler.task, NodeTask)
            message = f"{handler.task.node}: {handler.launch.describe_fault(pool.fault_detail)}"
            raise TaskFault(Code.INVALID_ARGUMENT, message, -1 - result)
        return self._tripped[:result].tolist() if result else []

    def _run_on_host(
        self, position: int, slots: Sequence[Array], seed: int, seconds: Array | None
    ) -> list[int]:
        handler = self._handlers[position]
        task, arena = handler.task, self._device.arena
        began, tripped = time.monotonic(), False
        if isinstance(handler, CollectiveHandler):
            tripped = handler.collective.run(position, arena, slots) and self._device.context.guard
        elif isinstance(task, StatisticsTask):
            source, target = (buffer_array(b, arena, slots) for b in (task.source, task.target))
            target[...] = summarise(source, task.bins)
        else:
            assert isinstance(task, NodeTask)
            tripped = run_host_task(task, position, arena, slots, seed, self._device.context.guard)
        if seconds is not None:
            seconds[position] = began, time.monotonic()
        return [position] if tripped else []
