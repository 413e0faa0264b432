"""A handler per task type, each of which writes its task into the scheduler's table."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from gerund.drivers.cpu.kernel import ADDRESS, Context, CpuLaunch, Phase
from gerund.drivers.cpu.kernels import statistics, strided
from gerund.drivers.cpu.pages import address_of
from gerund.drivers.cpu.scheduler import Record
from gerund.drivers.handlers import TaskHandler
from gerund.graph import Array
from gerund.plan import tasks
from gerund.plan.tasks import CONSTANT, Buffer, Task

# A buffer's slot plus this is its place among a launch's bases: zero, the arena, then the slots.
_FIRST_SLOT = -CONSTANT


class Table:
    def __init__(self) -> None:
        self.words: list[int] = []
        # Where each task's records start.
        self.starts: list[int] = []
        self.most_pointers = 0
        self.thread_bytes = 0
        # Arrays whose addresses are in `words`.
        self.held: list[Array] = []

    def add(
        self, position: int, launch: CpuLaunch, buffers: Sequence[Sequence[Buffer | None]]
    ) -> None:
        """`buffers` are the inputs, the outputs and the scratch memory, as a `Ref` counts them."""
        words = self.words
        self.starts.append(len(words))
        self.thread_bytes = max(self.thread_bytes, launch.thread_bytes)
        # An empty record still gets its task timed.
        for function, tiles, refs, integers in launch.phases or [Phase(0, 0, (), ())]:
            count = len(refs)
            words += (Record.POINTERS + 2 * count + len(integers), position, function, tiles, count)
            for kind, index, offset in refs:
                if kind == ADDRESS:
                    words += (0, offset)
                elif index >= len(buffers[kind]) or (buffer := buffers[kind][index]) is None:
                    words += (0, 0)
                elif buffer.data is None:
                    words += (buffer.slot + _FIRST_SLOT, buffer.offset + offset)
                else:
                    self.held.append(np.ascontiguousarray(buffer.data))
                    words += (0, address_of(self.held[-1]) + buffer.offset + offset)
            words += integers
            self.most_pointers = max(self.most_pointers, count)


class CpuHandler(TaskHandler):
    """By itself it runs no native code: on one stream, events have nothing to order."""

    launch = CpuLaunch(())
    scratch: Buffer | None = None
    # Whether the program has to run the task in numpy.
    on_host = False

    def __init__(self, table: Table, context: Context, task: Task) -> None:
        self._table = table
        self.task = task

    def distribute(self, task_id: int) -> None:
        super().distribute(task_id)
        self._table.add(task_id, self.launch, (self.task.reads, self.task.writes, (self.scratch,)))


class _HostHandler(CpuHandler):
    on_host = True


class _KernelHandler(CpuHandler):
    def __init__(self, table: Table, context: Context, task: tasks.KernelTask) -> None:
        super().__init__(table, context, task)
        assert isinstance(task.launch, CpuLaunch)
        self.launch, self.scratch = task.launch, task.scratch


class _CopyHandler(CpuHandler):
    def __init__(self, table: Table, context: Context, task: tasks.CopyTask) -> None:
        super().__init__(table, context, task)
        self.launch = strided.copy_bytes(context, task.source.nbytes)


class _StatisticsHandler(CpuHandler):
    def __init__(self, table: Table, context: Context, task: tasks.StatisticsTask) -> None:
        super().__init__(table, context, task)
        self.on_host = task.source.dtype not in statistics.TYPES
        if not self.on_host:
            self.launch = statistics.bind(context, task.source)


def handler_factory(
    table: Table, context: Context
) -> Mapping[type[Task], Callable[[Any], CpuHandler]]:
    handlers: dict[type[Task], type[CpuHandler]] = {
        tasks.KernelTask: _KernelHandler,
        tasks.HostTask: _HostHandler,
        tasks.CopyTask: _CopyHandler,
        tasks.StatisticsTask: _StatisticsHandler,
        tasks.EventRecord: CpuHandler,
        tasks.EventWait: CpuHandler,
    }
    return {kind: partial(handler, table, context) for kind, handler in handlers.items()}
