"""Takes statistics, copies and times from a run as it goes."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import numpy as np

from gerund.graph import Array, Graph, Node, Value
from gerund.graph.provenance import Provenance
from gerund.graph.traced import current
from gerund.ops.core.control import is_control_flow
from gerund.plan.layouts import to_logical
from gerund.plan.planner import Plan
from gerund.plan.segments import Segment
from gerund.plan.tasks import CopyTask, KernelTask, NodeTask
from gerund.runtime.cache import ReadyPlan
from gerund.runtime.debug.demand import Needs
from gerund.runtime.debug.instrument import TappedProgram, TappedPrograms
from gerund.runtime.debug.scope import Scope, names_in
from gerund.runtime.debug.statistics import from_sums, measure
from gerund.runtime.probe import Run
from gerund.runtime.runner import GraphRunner
from gerund.wire.records import NO_TASK, Stats, TaskTime
from gerund.wire.tensors import wire_size


class Recorder:
    """The probe for one run. It hands each call of a graph to `finished` as that call ends."""

    def __init__(
        self,
        needs: Mapping[GraphRunner, tuple[Scope | None, Needs]],
        programs: TappedPrograms,
        finished: Callable[[Capture], None],
        most_bytes: float = math.inf,
    ) -> None:
        self.programs, self.finished, self.most_bytes = programs, finished, most_bytes
        self.started = time.monotonic()
        # Task ids count on through segments and iterations.
        self.task_count = 0
        self.times: list[TaskTime] = []
        # The calls that have not ended, outermost first.
        self.open: list[Capture] = []
        self._needs = {runner.graph: wanted for runner, wanted in needs.items()}

    def needs_of(self, runner: GraphRunner) -> Needs:
        return self._needs[runner.graph][1] if runner.graph in self._needs else Needs()

    def enter(self, graph: Graph, arrays: Mapping[Value, Array], run: Run) -> Capture:
        scope, needs = self._needs.get(graph) or (None, Needs())
        capture = Capture(self, scope, needs, run)
        # A decoder has an input for each cache, and comes here for every token.
        for value in arrays.keys() & needs.copies | arrays.keys() & needs.statistics:
            capture.keep(value, arrays[value])
        self.open.append(capture)
        return capture

    def take_part_of(self, whole: Capture, arrays: Mapping[Value, Array]) -> None:
        """Record a call that another recorder has captured, as if it had had these tensors."""
        assert whole.scope
        part = self.enter(whole.scope.runner.graph, arrays, whole.run)
        part.is_whole, part.plans, part._places = whole.is_whole, whole.plans, whole._places
        self.times = whole._recorder.times
        part.leave()


class Capture:
    """What was captured from one call of one graph, by lowered value."""

    def __init__(self, recorder: Recorder, scope: Scope | None, needs: Needs, run: Run) -> None:
        self.scope, self.run = scope, run
        self.arrays: dict[Value, Array] = {}
        self.statistics: dict[Value, Stats] = {}
        self.scratch: dict[str, Array] = {}
        # For values put together from several ranks: the axis, and each rank's size along it.
        self.cuts: dict[Value, tuple[int, tuple[int, ...]]] = {}
        self.nbytes = 0
        # False if the copies would have taken too much memory, so that the call ran untapped.
        self.is_whole = True
        self.plans: list[Plan] = []
        self._recorder, self._needs = recorder, needs
        # Of the values that tasks measured.
        self._shapes: dict[Value, tuple[int, ...]] = {}
        self._places: list[tuple[int, Mapping[str, tuple[int, int]]]] = []

    def place(self, *names: str) -> tuple[int, int]:
        """The task and stream id of the first of these operators that a task computes."""
        for name in names:
            for first_id, places in self._places:
                if name in places:
                    position, stream = places[name]
                    return first_id + position, stream
        return NO_TASK, NO_TASK

    def provenance(self, node: Node) -> Provenance:
        """A lowered node has that of the imported one which it is named after, or computes."""
        known = self._needs.provenances
        if node.name in known:
            return known[node.name]
        inner = (known[name] for name in sorted(names_in(node)) if name in known)
        return next(inner, None) or node.provenance

    def is_spoilt(self, value: Value) -> bool:
        """Whether the value's statistics show NaN or Inf that is not meant to be there."""
        stats = None if value.cleaned else self.statistics.get(value)
        return bool(stats and (stats.nan_count or (stats.inf_count and not value.masked)))

    def keep(self, value: Value, array: Array) -> None:
        if value in self._needs.copies:
            self.arrays[value] = array.copy()
            self.nbytes += wire_size(array)
        if value in self._needs.statistics:
            self.statistics[value] = measure(array, self._needs.bins.get(value, 0))
            # Only the shape is left of it.
            self.arrays.setdefault(value, np.broadcast_to(False, array.shape))

    def launch(self, segment: Segment, ready: ReadyPlan, slots: Sequence[Array]) -> Sequence[int]:
        plan, needs, recorder = ready.plan, self._needs, self._recorder
        first_id = recorder.task_count
        recorder.task_count += len(plan.tasks)
        self.plans.append(plan)
        if not (needs.statistics or needs.copies or needs.scratch or needs.timing):
            return ready.program.launch(slots, self.run.seed)
        program = recorder.programs.get(segment, ready, needs)
        if self.nbytes + program.copy_bytes > recorder.most_bytes:
            self.is_whole = False
            return ready.program.launch(slots, self.run.seed)
        self._places.append((first_id, program.places))
        for value in program.unwritten:
            buffer = plan.buffers[value].settled()
            dense = buffer.data
            if dense is None:
                dense = slots[buffer.slot] if buffer.nbytes else np.empty(0, buffer.dtype)
            self.keep(value, to_logical(dense, buffer.shape, buffer.layout))
        sums = [np.empty(6 + bins) for _, bins in program.measured]
        seconds = np.zeros((program.length, 2)) if needs.timing else None
        tripped = program.launch(
            [*slots, *sums, *self._make_room(program, plan)], self.run.seed, seconds
        )
        for values, row in zip(program.measured.values(), sums, strict=True):
            for value in values:
                self._shapes[value] = tuple(map(current, plan.buffers[value].shape))
            stats = from_sums(row.tolist(), math.prod(self._shapes[values[0]]))
            self.statistics.update(dict.fromkeys(values, stats))
        if seconds is not None:
            self._note_times(plan, first_id, seconds[program.own_positions] - recorder.started)
        return tripped

    def shape(self, value: Value) -> tuple[int, ...]:
        return self.arrays[value].shape if value in self.arrays else self._shapes[value]

    def _make_room(self, program: TappedProgram, plan: Plan) -> list[Array]:
        """The arrays that copy tasks fill. They are kept now, since a later task may fault."""
        targets = []
        for values in program.copied.values():
            first = plan.buffers[values[0]].settled()
            targets.append(np.empty(math.prod(first.shape), first.dtype))
            for value in values:
                buffer = plan.buffers[value].settled()
                self.arrays[value] = to_logical(targets[-1], buffer.shape, buffer.layout)
        for name, (_, buffer) in program.scratch.items():
            targets.append(np.empty(buffer.settled().nbytes, np.uint8))
            self.scratch[name] = targets[-1]
        self.nbytes += sum(target.nbytes for target in targets)
        return targets

    def _note_times(self, plan: Plan, first_id: int, seconds: Array) -> None:
        for position, (task, span) in enumerate(zip(plan.tasks, seconds.tolist(), strict=True)):
            module, source = "", ""
            if isinstance(task, NodeTask):
                module, source = self.provenance(task.node)
                kernel = task.kernel.name if isinstance(task, KernelTask) else "numpy"
                work = task.node.op_type, kernel, _operators(task.node)
            elif isinstance(task, CopyTask):
                work = "Copy", "copy", []
            else:
                continue
            start, end = span
            self._recorder.times.append(
                TaskTime(
                    first_id + position, task.stream, task.name, *work, start, end, module, source
                )
            )

    def evaluated(self, node: Node, arrays: Mapping[Value, Array], started: float) -> None:
        recorder = self._recorder
        # The time of control flow is that of the tasks inside it.
        if not is_control_flow(node):
            task_id = recorder.task_count
            recorder.task_count += 1
            self._places.append((task_id, {node.name: (0, 0)}))
            if self._needs.timing:
                span = started - recorder.started, time.monotonic() - recorder.started
                work = node.op_type, "numpy", [node.op_type]
                place = self.provenance(node)
                recorder.times.append(TaskTime(task_id, 0, node.name, *work, *span, *place))
        for value in node.outputs:
            if value in arrays:
                self.keep(cast(Value, value), arrays[cast(Value, value)])

    def leave(self) -> None:
        self._recorder.open.pop()
        if self.scope:
            self._recorder.finished(self)


def _operators(node: Node) -> list[str]:
    return [inner.op_type for inner in (node.body.nodes() if node.body else [node])]
