"""Instrumented task lists: a plan's own tasks, with statistics and copies between them."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import cast

from gerund.drivers.contract import Driver, TaskFault
from gerund.graph import Array, Value
from gerund.graph.dtypes import FLOAT64
from gerund.plan.planner import Plan
from gerund.plan.segments import Segment
from gerund.plan.tasks import Buffer, CopyTask, KernelTask, NodeTask, StatisticsTask, Task
from gerund.runtime.cache import ReadyPlan
from gerund.runtime.debug.demand import Needs
from gerund.runtime.debug.scope import names_in

# How many instrumented lists a model keeps, over all plans and groups of watchers.
_MOST_PROGRAMS = 64


class TappedProgram:
    """Runs like the plan's program, given more slots: one for each of `measured` and `copied`.

    A tap follows the task that writes its tensor, on that stream and before any event, so it
    finishes before the memory is reused.
    """

    def __init__(self, segment: Segment, plan: Plan, needs: Needs, driver: Driver) -> None:
        writers = {
            buffer.name: position
            for position, task in enumerate(plan.tasks)
            if isinstance(task, NodeTask | CopyTask)
            for buffer in task.writes
            if buffer and buffer.nbytes and buffer.slot not in range(len(segment.inputs))
        }
        made = {v: plan.buffers[v] for node in segment.nodes for v in node.outputs if v}
        # The values that each tapped block of memory holds; a view shares its owner's tap.
        self.copied: dict[str, list[Value]] = {}
        # Likewise, by the block and the number of bins.
        self.measured: dict[tuple[str, int], list[Value]] = {}
        # Values that no task writes: planned, empty, or a view of an input.
        self.unwritten: list[Value] = []
        for value, buffer in made.items():
            if value not in needs.copies and value not in needs.statistics:
                continue
            if buffer.name not in writers:
                self.unwritten.append(value)
                continue
            if value in needs.copies or buffer.dtype.kind == "c":
                self.copied.setdefault(buffer.name, []).append(value)
            if value in needs.statistics and buffer.dtype.kind != "c":
                key = buffer.name, needs.bins.get(value, 0)
                self.measured.setdefault(key, []).append(value)
        self.scratch = {
            task.name: (position, task.scratch)
            for position, task in enumerate(plan.tasks)
            if isinstance(task, KernelTask) and task.scratch and task.name in needs.scratch
        }
        sources = [made[values[0]] for values in self.copied.values()]
        self.copy_bytes = sum(buffer.nbytes for buffer in sources)
        self.places = _places(plan, made, writers)

        taps: dict[int, list[Task]] = {}
        slots = iter(range(len(segment.inputs) + len(plan.fresh), 2**31))

        def tap(
            kind: type[CopyTask | StatisticsTask], source: Buffer, position: int, bins: int = 0
        ) -> None:
            name = f"{kind.kind} of {source.name}" + f" in {bins} bins" * bool(bins)
            target = source._replace(name=name, slot=next(slots), offset=0)
            if kind is StatisticsTask:
                target = target._replace(dtype=FLOAT64, shape=(6 + bins,), layout=None)
            task = kind(name, plan.tasks[position].stream, source, target)
            taps.setdefault(position, []).append(task)

        for (name, bins), values in self.measured.items():
            tap(StatisticsTask, made[values[0]], writers[name], bins)
        for source in sources:
            tap(CopyTask, source, writers[source.name])
        for position, buffer in self.scratch.values():
            tap(CopyTask, buffer, position)

        tasks: list[Task] = []
        # For each task here, the position in the plan of the task that it is or follows.
        self._origins: list[int] = []
        self.own_positions: list[int] = []
        for position, task in enumerate(plan.tasks):
            self.own_positions.append(len(tasks))
            tasks += (task, *taps.get(position, ()))
            self._origins += [position] * (len(tasks) - len(self._origins))
        self.length = len(tasks)
        self._program = driver.distribute(tasks)

    def launch(
        self,
        slots: Sequence[Array],
        seed: int,
        seconds: Array | None = None,
    ) -> Sequence[int]:
        """The positions that it returns or raises are the plan's."""
        try:
            tripped = self._program.launch(slots, seed, seconds)
        except TaskFault as fault:
            raise TaskFault(fault.code, fault.message, self._origins[fault.position]) from fault
        return [self._origins[position] for position in tripped]

    def release(self) -> None:
        self._program.release()


def _places(
    plan: Plan, made: dict[Value, Buffer], writers: dict[str, int]
) -> dict[str, tuple[int, int]]:
    """For each operator's name, the position and stream of the task that computes it."""
    positions = {
        value.producer.name: writers[buffer.name]
        for value, buffer in made.items()
        if value.producer and buffer.name in writers
    }
    for position, task in enumerate(plan.tasks):
        if isinstance(task, NodeTask):
            positions.update(dict.fromkeys(names_in(task.node), position))
    return {name: (position, plan.tasks[position].stream) for name, position in positions.items()}


class TappedPrograms:
    """Distributes each instrumented list once, and keeps those that were used last."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._used: OrderedDict[tuple[ReadyPlan, Needs], None] = OrderedDict()

    def get(self, segment: Segment, ready: ReadyPlan, needs: Needs) -> TappedProgram:
        if needs not in ready.tapped:
            self._shrink(_MOST_PROGRAMS - 1)
            # The taps' sizes join the plan's size program, so that they too fit every shape.
            with ready.sizes.recording():
                ready.tapped[needs] = TappedProgram(segment, ready.plan, needs, self._driver)
        self._used[ready, needs] = None
        self._used.move_to_end((ready, needs))
        return cast(TappedProgram, ready.tapped[needs])

    def clear(self) -> None:
        self._shrink(0)

    def _shrink(self, count: int) -> None:
        while len(self._used) > count:
            (ready, needs), _ = self._used.popitem(last=False)
            ready.tapped.pop(needs).release()
