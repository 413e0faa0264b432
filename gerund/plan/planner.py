"""Makes a segment's plan for one set of shapes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from gerund.graph import Array, DType, Value
from gerund.ops.collectives import is_collective
from gerund.plan.binder import Binder, Block, Tensor
from gerund.plan.memory import Lifetime, aligned, assign_offsets
from gerund.plan.segments import Segment
from gerund.plan.walk import Step, Walk
from gerund.plan.streams import Schedule, schedule
from gerund.plan.tasks import (
    ARENA,
    CONSTANT,
    Buffer,
    CollectiveTask,
    CopyTask,
    EventRecord,
    EventWait,
    HostTask,
    KernelTask,
    Sizes,
    Task,
)


@dataclass(frozen=True, eq=False, slots=True)
class Plan:
    """The first slots are the segment's inputs; those after them are `fresh`."""

    tasks: Sequence[Task]
    # Where each value lies. A view's buffer bears the name of the value that owns the memory.
    buffers: Mapping[Value, Buffer]
    # For each slot that a run must allocate, an output of the segment that fills it.
    fresh: Sequence[Value]
    arena_bytes: int
    lifetimes: Sequence[Lifetime]
    # The size of the values that were evaluated while planning.
    known_bytes: int


class Planner:
    """Plans a model's segments, each by revising its last plan where the steps stay the same."""

    def __init__(self, binder: Binder, stream_count: int) -> None:
        self._binder = binder
        self._stream_count = stream_count
        self._drafts: dict[Segment, _Draft] = {}

    def plan(self, segment: Segment, shapes: Sequence[Sizes], keys: Mapping[Value, Array]) -> Plan:
        """The plan does not depend on which came before it."""
        # Taken out meanwhile, since an error leaves it half revised.
        draft = self._drafts.pop(segment, None)
        changes = draft and draft.walk.revise(shapes, keys)
        if not (draft and changes):
            walk = Walk(segment, self._binder, shapes, keys)
            draft, changes = _Draft(segment, walk, self._stream_count), (set(), [])
        plan = draft.finish(self._binder, *changes)
        self._drafts[segment] = draft
        return plan


class _Draft:
    """A walk with its streams, and the offsets, buffers and tasks that it was last given."""

    def __init__(self, segment: Segment, walk: Walk, stream_count: int) -> None:
        self.walk = walk
        self._fresh: list[Value] = []
        for value in segment.outputs:
            block = walk.tensors[value].block
            if block.slot == ARENA:
                block.slot = len(segment.inputs) + len(self._fresh)
                self._fresh.append(value)
        self._order = schedule([step.after for step in walk.steps], stream_count)
        self._scratch = [
            Block(f"{step.node.name}:scratch", 0, users=[index])
            for index, step in enumerate(walk.steps)
        ]
        self._spans = [
            (block, block.users[0], max([self._order.horizons[user] for user in block.users]))
            for block in (*walk.blocks, *self._scratch)
            if block.slot == ARENA and block.users
        ]
        self._room: list[int] | None = None
        self._arena_bytes = 0
        self._buffers: dict[Value, Buffer] = {}
        self._tasks: dict[int, Task] = {}

    def finish(self, binder: Binder, values: Iterable[Value], steps: Iterable[int]) -> Plan:
        """The plan, once these values and steps have changed. All do if offsets move."""
        walk, order = self.walk, self._order
        for step, block in zip(walk.steps, self._scratch, strict=True):
            block.nbytes = step.launch.scratch_bytes if step.launch else 0
        spans = [span for span in self._spans if span[0].nbytes]
        room = [aligned(block.nbytes) for block, _, _ in self._spans]
        lifetimes = [Lifetime(block.nbytes, first, last) for block, first, last in spans]
        if room != self._room:
            offsets, self._arena_bytes = assign_offsets(lifetimes)
            binder.check_size(self._arena_bytes, "the arena")
            for block, _, _ in self._spans:
                block.offset = 0
            for (block, _, _), offset in zip(spans, offsets, strict=True):
                block.offset = offset
            self._room, values, steps = room, walk.tensors, range(len(walk.steps))
        buffers = self._buffers = self._buffers | {v: _buffer(walk.tensors[v]) for v in values}
        for i in steps:
            self._tasks[i] = _task(
                walk.steps[i], order.streams[i], binder, buffers, self._scratch[i]
            )
        tasks = _with_events(list(self._tasks.values()), order)
        return Plan(tasks, buffers, self._fresh, self._arena_bytes, lifetimes, walk.known_bytes)


def _buffer(tensor: Tensor) -> Buffer:
    value, shape, block, data = tensor
    data = data if block.slot == CONSTANT else None
    dtype = cast(DType, value.dtype)
    return Buffer(block.name, dtype, shape, value.layout, block.slot, block.offset, data)


def _task(
    step: Step, stream: int, binder: Binder, buffers: Mapping[Value, Buffer], scratch: Block
) -> Task:
    node = step.node
    inputs = tuple([tensor and buffers[tensor.value] for tensor in step.inputs])
    outputs = tuple([tensor and buffers[tensor.value] for tensor in step.outputs])
    if step.copies:
        return CopyTask(node.name, stream, cast(Buffer, inputs[0]), cast(Buffer, outputs[0]))
    if is_collective(node):
        return CollectiveTask(node.name, stream, node, inputs, outputs)
    if step.launch is None:
        return HostTask(node.name, stream, node, inputs, outputs)
    space = None
    if scratch.nbytes:
        space = Buffer(
            scratch.name, np.dtype(np.uint8), (scratch.nbytes,), None, ARENA, scratch.offset
        )
    kernel = binder.kernels[node]
    return KernelTask(node.name, stream, node, inputs, outputs, kernel, step.launch, space)


def _with_events(work: Sequence[Task], order: Schedule) -> list[Task]:
    awaited = sorted({step for waits in order.waits for step in waits})
    events = {step: event for event, step in enumerate(awaited)}
    tasks: list[Task] = []
    for step, task in enumerate(work):
        for other in order.waits[step]:
            tasks.append(EventWait(f"wait for {work[other].name}", task.stream, events[other]))
        tasks.append(task)
        if step in events:
            tasks.append(EventRecord(f"record {task.name}", task.stream, events[step]))
    return tasks
