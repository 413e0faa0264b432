"""What each type of task does on the emulator."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from gerund.drivers.collectives.group import Group
from gerund.drivers.collectives.task import Collective
from gerund.drivers.emulator.checker import AccessChecker
from gerund.drivers.handlers import TaskHandler
from gerund.drivers.host import buffer_array, buffer_bytes, run_host_task, summarise
from gerund.graph import Array
from gerund.plan.tasks import (
    CollectiveTask,
    CopyTask,
    EventRecord,
    EventWait,
    HostTask,
    StatisticsTask,
    Task,
)

T = TypeVar("T", bound=Task)


@dataclass(frozen=True, slots=True)
class Run:
    arena: Array
    slots: Sequence[Array]
    seed: int
    guard: bool
    checker: AccessChecker
    tripped: list[int]


class Handler(TaskHandler, Generic[T]):
    def __init__(self, task: T) -> None:
        self.task = task

    def waits_for(self, run: Run) -> str | None:
        """What keeps the task from running now."""
        return None

    def execute(self, run: Run, position: int) -> None:
        raise NotImplementedError


class _Host(Handler[HostTask]):
    def execute(self, run: Run, position: int) -> None:
        if run_host_task(self.task, position, run.arena, run.slots, run.seed, run.guard):
            run.tripped.append(position)


class _Copy(Handler[CopyTask]):
    def execute(self, run: Run, position: int) -> None:
        source = buffer_bytes(self.task.source, run.arena, run.slots)
        buffer_bytes(self.task.target, run.arena, run.slots)[...] = source


class _Statistics(Handler[StatisticsTask]):
    def execute(self, run: Run, position: int) -> None:
        source, target = (
            buffer_array(b, run.arena, run.slots) for b in (self.task.source, self.task.target)
        )
        target[...] = summarise(source, self.task.bins)


class _RecordEvent(Handler[EventRecord]):
    def execute(self, run: Run, position: int) -> None:
        run.checker.record(self.task.stream, self.task.event)


class _WaitForEvent(Handler[EventWait]):
    def waits_for(self, run: Run) -> str | None:
        return None if run.checker.is_recorded(self.task.event) else f"event {self.task.event}"

    def execute(self, run: Run, position: int) -> None:
        run.checker.wait(self.task.stream, self.task.event)


class _Collective(Handler[CollectiveTask]):
    def __init__(self, group: Group | None, stream_count: int, task: CollectiveTask) -> None:
        super().__init__(task)
        self._collective = Collective(task, group, stream_count)

    def execute(self, run: Run, position: int) -> None:
        if self._collective.run(position, run.arena, run.slots) and run.guard:
            run.tripped.append(position)


def handler_factory(
    group: Group | None, stream_count: int
) -> Mapping[type[Task], Callable[[Any], Handler[Any]]]:
    return {
        CollectiveTask: partial(_Collective, group, stream_count),
        HostTask: _Host,
        CopyTask: _Copy,
        StatisticsTask: _Statistics,
        EventRecord: _RecordEvent,
        EventWait: _WaitForEvent,
    }
