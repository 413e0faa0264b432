"""A distributed list of tasks: one native call for each stretch between host kernels."""

import time
from array import array
from collections.abc import Sequence
from functools import partial

import numpy as np

from gerund.drivers.collectives.group import Group
from gerund.drivers.contract import TaskFault
from gerund.drivers.cpu.pages import address_of, addresses_of
from gerund.drivers.cpu.resources import CpuResources
from gerund.drivers.cpu.table import CollectiveHandler, Rows, Table, handler_factory
from gerund.drivers.handlers import distribute_tasks, release_tasks
from gerund.drivers.host import buffer_array, run_host_task, summarise
from gerund.errors import Code, GerundError
from gerund.graph import Array
from gerund.graph.dtypes import FLOAT64
from gerund.plan.tasks import NodeTask, StatisticsTask, Task


class CpuProgram:
    def __init__(self, resources: CpuResources, tasks: Sequence[Task], group: Group | None) -> None:
        self._resources = resources
        table = Table()
        handlers = distribute_tasks(tasks, handler_factory(table, resources.context, group))
        self._handlers = handlers
        self._on_host = [i for i, handler in enumerate(handlers) if handler.on_host]
        self._rows: Rows | None = table.finish()
        self._starts = [self._rows.address + start for start in table.starts]
        self._pointers = np.empty(table.most_pointers, np.int64)
        self._tripped = np.empty(len(tasks), np.int64)
        self._addresses = [address_of(a) for a in (self._pointers, self._tripped)]
        self._has_scratch = False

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
        with self._resources.lock:
            self._fit()
            bases = array("Q", [0, self._resources.arena_address, *addresses_of(slots)])
            tripped: list[int] = []
            for position in self._on_host:
                tripped += self._replay(start, position, bases, seconds)
                tripped += self._run_on_host(position, slots, seed, seconds)
                start = position + 1
            return tripped + self._replay(start, stop, bases, seconds)

    @property
    def takes_stacks(self) -> bool:
        return not self._on_host

    def launch_stacks(
        self, stacks: Sequence[Array], count: int, going: Array | None
    ) -> tuple[int, Sequence[int]]:
        with self._resources.lock:
            self._fit()
            firsts = [0, self._resources.arena_address, *map(address_of, stacks)]
            strides = [0, 0, *(stack.strides[0] if len(stack) > 1 else 0 for stack in stacks)]
            bases = np.arange(count)[:, None] * strides + firsts
            first, step = address_of(bases), bases.strides[0]
            pool, tripped = self._resources.pool, set[int]()
            replay = partial(pool.replay, pool.address, self._starts[0], self._starts[-1])
            pointers, notes = self._addresses
            flags = None if going is None else going.reshape(count).data
            for row in range(count):
                if result := replay(first + row * step, pointers, notes, None):
                    tripped.update(self._outcome(result))
                if flags and not flags[row]:
                    break
            return row + 1, sorted(tripped)

    def release(self) -> None:
        with self._resources.lock:
            release_tasks(self._handlers)
            self._handlers, self._rows = [], None

    def _fit(self) -> None:
        """Bring the table and the scratch memory up to the latest sizes."""
        if self._resources.closed or self._rows is None:
            raise GerundError(Code.UNAVAILABLE, "the model has been unloaded")
        if self._rows.refresh(self._resources.sizes) or not self._has_scratch:
            # If this fails, the next launch must try again.
            self._has_scratch = False
            self._resources.pool.reserve_scratch(int(self._rows.thread_bytes))
            self._has_scratch = True

    def _replay(
        self, start: int, stop: int, bases: "array[int]", seconds: Array | None
    ) -> list[int]:
        if start >= stop:
            return []
        pool = self._resources.pool
        pointers, tripped = self._addresses
        result = pool.replay(
            pool.address,
            self._starts[start],
            self._starts[stop],
            bases.buffer_info()[0],
            pointers,
            tripped,
            None if seconds is None else address_of(seconds),
        )
        return self._outcome(result) if result else []

    def _outcome(self, result: int) -> list[int]:
        """Where the guard tripped in a replay that returned this."""
        if result < 0:
            handler = self._handlers[-1 - result]
            assert isinstance(handler.task, NodeTask)
            detail = self._resources.pool.fault_detail
            message = f"{handler.task.node}: {handler.launch.describe_fault(detail)}"
            raise TaskFault(Code.INVALID_ARGUMENT, message, -1 - result)
        tripped: list[int] = self._tripped[:result].tolist()
        return tripped

    def _run_on_host(
        self, position: int, slots: Sequence[Array], seed: int, seconds: Array | None
    ) -> list[int]:
        handler = self._handlers[position]
        task, arena = handler.task, self._resources.arena
        began, tripped = time.monotonic(), False
        if isinstance(handler, CollectiveHandler):
            tripped = (
                handler.collective.run(position, arena, slots) and self._resources.context.guard
            )
        elif isinstance(task, StatisticsTask):
            source, target = (buffer_array(b, arena, slots) for b in (task.source, task.target))
            target[...] = summarise(source, task.bins)
        else:
            assert isinstance(task, NodeTask)
            tripped = run_host_task(
                task, position, arena, slots, seed, self._resources.context.guard
            )
        if seconds is not None:
            seconds[position] = began, time.monotonic()
        return [position] if tripped else []
