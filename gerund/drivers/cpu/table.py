"""A handler per task type, each of which writes its task into the scheduler's table."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gerund.drivers.collectives.group import Group
from gerund.drivers.collectives.task import Collective
from gerund.drivers.cpu.arguments import ADDRESS, INPUT, OUTPUT, SCRATCH
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Phase
from gerund.drivers.cpu.kernels import statistics
from gerund.drivers.cpu.kernels.movement import strided
from gerund.drivers.cpu.pages import address_of
from gerund.drivers.cpu.scheduler import Record
from gerund.drivers.handlers import TaskHandler
from gerund.graph import Array
from gerund.plan import tasks
from gerund.plan.tasks import CONSTANT, Buffer, Task

# A buffer's slot plus this is its place among a launch's bases: zero, the arena, then the slots.
_FIRST_SLOT = -CONSTANT


class Entry(NamedTuple):
    """A task's records in the table."""

    task: Task
    records: bytes
    most_pointers: int
    # Arrays whose addresses are in the records.
    held: Sequence[Array]


def _encode(task: Task, position: int, launch: CpuLaunch, scratch: Buffer | None) -> Entry:
    buffers = {INPUT: task.reads, OUTPUT: task.writes, SCRATCH: (scratch,)}
    words: list[int] = []
    held = []
    # An empty record still gets its task timed.
    phases = launch.phases or [Phase(0, 0, (), ())]
    for function, tiles, refs, integers in phases:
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
                held.append(np.ascontiguousarray(buffer.data))
                words += (0, address_of(held[-1]) + buffer.offset + offset)
        words += integers
    most_pointers = max([len(phase.buffers) for phase in phases])
    return Entry(task, array("q", words).tobytes(), most_pointers, held)


class Table:
    """`earlier` is the last program's: a revised plan has most of its tasks in the same places."""

    def __init__(self, earlier: Sequence[Entry]) -> None:
        self.entries: list[Entry] = []
        self._earlier = iter(earlier)

    def add(self, task: Task, launch: CpuLaunch, scratch: Buffer | None) -> None:
        entry = next(self._earlier, None)
        if entry is None or entry.task is not task:
            entry = _encode(task, len(self.entries), launch, scratch)
        self.entries.append(entry)

    def finish(self) -> list[Entry]:
        """Lets go of the earlier entries, which the handlers would otherwise keep alive."""
        self._earlier = iter(())
        return self.entries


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
        self._table.add(self.task, self.launch, self.scratch)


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
            self.launch = statistics.bind(context, task.source, task.bins)


class CollectiveHandler(CpuHandler):
    on_host = True

    def __init__(
        self, table: Table, context: Context, group: Group | None, task: tasks.CollectiveTask
    ) -> None:
        super().__init__(table, context, task)
        self.collective = Collective(task, group, stream_count=1)


def handler_factory(
    table: Table, context: Context, group: Group | None
) -> Mapping[type[Task], Callable[[Any], CpuHandler]]:
    handlers: dict[type[Task], type[CpuHandler]] = {
        tasks.KernelTask: _KernelHandler,
        tasks.HostTask: _HostHandler,
        tasks.CopyTask: _CopyHandler,
        tasks.StatisticsTask: _StatisticsHandler,
        tasks.EventRecord: CpuHandler,
        tasks.EventWait: CpuHandler,
    }
    return {
        tasks.CollectiveTask: partial(CollectiveHandler, table, context, group),
        **{kind: partial(handler, table, context) for kind, handler in handlers.items()},
    }
