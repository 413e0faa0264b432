"""A handler per task type, each of which writes its task into the scheduler's table."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from gerund.drivers.collectives.group import Group
from gerund.drivers.collectives.task import Collective
from gerund.drivers.cpu.arguments import ADDRESS, INPUT, OUTPUT, SCRATCH
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Phase
from gerund.drivers.cpu.kernels import statistics
from gerund.drivers.cpu.kernels.movement import strided
from gerund.drivers.cpu.pages import address_of
from gerund.drivers.cpu.scheduler import Column
from gerund.drivers.cpu.sizes import SizeInterpreter
from gerund.drivers.handlers import TaskHandler
from gerund.graph import Array
from gerund.graph.dtypes import INT64
from gerund.graph.traced import Traced, is_traced, most
from gerund.plan import tasks
from gerund.plan.tasks import CONSTANT, Buffer, Task

# A buffer's slot plus this is its place among a launch's bases: zero, the arena, then the slots.
_FIRST_SLOT = -CONSTANT


class Table:
    """Every phase of a program, as words for the native code. Some may follow the request."""

    def __init__(self) -> None:
        # Where each task's rows start, in bytes, and then where the last ones end.
        self.starts = [0]
        self.most_pointers = 0
        self._words: list[int] = []
        self._thread_bytes = 0
        # Arrays whose addresses are in the table, by the buffer that each is made from.
        self._held: dict[tuple[str, int], Array] = {}
        # Those of them that hold traced integers, each with those.
        self._size_tensors: list[tuple[Array, Array]] = []

    def add(self, task: Task, launch: CpuLaunch, scratch: Buffer | None) -> None:
        buffers = {INPUT: task.reads, OUTPUT: task.writes, SCRATCH: (scratch,)}
        words, position = self._words, len(self.starts) - 1
        # An empty row still gets its task timed.
        for phase in launch.phases or [Phase(0, 0, (), ())]:
            refs, integers = phase.buffers, phase.integers
            count = len(refs)
            length = Column.POINTERS + 2 * count + len(integers)
            words += (length, position, phase.function, phase.tiles, count)
            for kind, index, offset in refs:
                if kind == ADDRESS:
                    words += (0, offset)
                elif index >= len(buffers[kind]) or (buffer := buffers[kind][index]) is None:
                    words += (0, 0)
                elif buffer.data is None:
                    words += (buffer.slot + _FIRST_SLOT, buffer.offset + offset)
                else:
                    words += (0, address_of(self._hold(buffer)) + buffer.offset + offset)
            words += integers
            self.most_pointers = max(self.most_pointers, count)
        self.starts.append(len(words) * INT64.itemsize)
        if is_traced(launch.thread_bytes) or launch.thread_bytes:
            self._thread_bytes = most(self._thread_bytes, launch.thread_bytes)

    def _hold(self, buffer: Buffer) -> Array:
        assert buffer.data is not None
        key = buffer.name, id(buffer.data)
        if key not in self._held:
            if buffer.data.dtype == buffer.dtype:
                self._held[key] = np.ascontiguousarray(buffer.data)
            else:
                self._held[key] = np.empty(buffer.data.shape, buffer.dtype)
                self._size_tensors.append((self._held[key], buffer.data))
        return self._held[key]

    def finish(self) -> "Rows":
        return Rows(self._words, self._thread_bytes, self._size_tensors, list(self._held.values()))


class Rows:
    """A finished table in native memory, which `refresh` keeps up with its size program."""

    def __init__(
        self,
        words: Sequence[int | Traced],
        thread_bytes: int,
        size_tensors: Sequence[tuple[Array, Array]],
        held: Sequence[Array],
    ) -> None:
        self.thread_bytes = thread_bytes
        self._size_tensors, self._held = size_tensors, held
        traced = {at: word for at, word in enumerate(words) if type(word) is Traced}
        self._words = np.array([0 if type(word) is Traced else word for word in words], INT64)
        self.address = address_of(self._words)
        routes = (
            (word.position, self.address + at * INT64.itemsize) for at, word in traced.items()
        )
        self._routes = array("q", chain.from_iterable(routes))
        numbers = chain(traced.values(), [thread_bytes], *(data.flat for _, data in size_tensors))
        programs = {number.program for number in numbers if type(number) is Traced}
        assert len(programs) <= 1, "a traced integer was kept from another plan"
        self._sizes = programs.pop() if programs else None
        self._values: object = ()

    def refresh(self, interpreter: SizeInterpreter) -> bool:
        """Says whether the sizes are new."""
        values = self._sizes.values if self._sizes else None
        if values is self._values:
            return False
        if self._sizes:
            interpreter.deliver(self._sizes, self._routes)
            for target, data in self._size_tensors:
                target[...] = data
        self._values = values
        return True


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
