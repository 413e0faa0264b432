"""Checks each memory access of a run against the order that streams and events prove."""

from typing import NamedTuple

from gerund.drivers.contract import TaskFault
from gerund.errors import Code
from gerund.plan.tasks import ARENA, CONSTANT, Buffer, Task


class _Access(NamedTuple):
    start: int
    stop: int
    tensor: str
    writes: bool
    task: Task
    position: int


class AccessChecker:
    def __init__(self) -> None:
        self._accesses: dict[int, list[_Access]] = {}
        # Per stream and per event: for each stream, the last position known to have finished.
        self._clocks: dict[int, dict[int, int]] = {}
        self._events: dict[int, dict[int, int]] = {}

    def is_recorded(self, event: int) -> bool:
        return event in self._events

    def record(self, stream: int, event: int) -> None:
        self._events[event] = dict(self._clocks.get(stream, {}))

    def wait(self, stream: int, event: int) -> None:
        clock = self._clocks.setdefault(stream, {})
        for other, position in self._events[event].items():
            clock[other] = max(clock.get(other, -1), position)

    def check(self, task: Task, position: int) -> None:
        """Note what the task touches. Raises `TaskFault` for a race or an unwritten read."""
        clock = self._clocks.setdefault(task.stream, {})
        clock[task.stream] = position
        for buffers, writes in ((task.reads, False), (task.writes, True)):
            for buffer in buffers:
                if buffer and buffer.slot != CONSTANT and buffer.nbytes:
                    stop = buffer.offset + buffer.nbytes
                    access = _Access(buffer.offset, stop, buffer.name, writes, task, position)
                    self._touch(buffer, access, clock)

    def _touch(self, buffer: Buffer, new: _Access, clock: dict[int, int]) -> None:
        history = self._accesses.setdefault(buffer.slot, [])
        overlapping = [old for old in history if old.start < new.stop and new.start < old.stop]
        for old in overlapping:
            if (old.writes or new.writes) and clock.get(old.task.stream, -1) < old.position:
                raise _fault(
                    new,
                    f"race: task {new.task.name!r} {_verb(new)} {new.tensor!r} and task "
                    f"{old.task.name!r} {_verb(old)} {old.tensor!r} in the same memory, "
                    "and no event orders them",
                )
        if new.writes:
            history[:] = [old for old in history if old.start < new.start or old.stop > new.stop]
        elif buffer.slot == ARENA:
            last = next((old for old in reversed(overlapping) if old.writes), None)
            if last is None or last.tensor != new.tensor or last.stop < new.stop:
                cause = f": task {last.task.name!r} left {last.tensor!r} there" if last else ""
                raise _fault(
                    new, f"task {new.task.name!r} reads {new.tensor!r} from unwritten memory{cause}"
                )
        history.append(new)


def _verb(access: _Access) -> str:
    return "writes" if access.writes else "reads"


def _fault(access: _Access, message: str) -> TaskFault:
    return TaskFault(Code.INTERNAL, message, access.position)
