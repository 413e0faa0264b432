"""Makes a segment's plan for one set of shapes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from gerund.graph import Array, DType, Value
from gerund.ops.collectives import is_collective
from gerund.plan.memory import Lifetime, assign_offsets
from gerund.plan.segments import Segment
from gerund.plan.steps import Binder, Block, Step, Tensor, Walk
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


def make_plan(
    segment: Segment,
    binder: Binder,
    shapes: Sequence[Sizes],
    keys: Mapping[Value, Array],
    stream_count: int,
) -> Plan:
    walk = Walk(segment, binder, shapes, keys)
    fresh: list[Value] = []
    for value in segment.outputs:
        block = walk.tensors[value].block
        if block.slot == ARENA:
            block.slot = len(segment.inputs) + len(fresh)
            fresh.append(value)
    scratch = {
        index: Block(f"{step.node.name}:scratch", step.launch.scratch_bytes, users=[index])
        for index, step in enumerate(walk.steps)
        if step.launch and step.launch.scratch_bytes
    }
    order = schedule([step.after for step in walk.steps], stream_count)
    blocks = [b for b in (*walk.blocks, *scratch.values()) if b.slot == ARENA and b.nbytes]
    lifetimes = [
        Lifetime(b.nbytes, b.users[0], max([order.horizons[user] for user in b.users]))
        for b in blocks
    ]
    offsets, arena_bytes = assign_offsets(lifetimes)
    binder.check_size(arena_bytes, "the arena")
    for block, offset in zip(blocks, offsets, strict=True):
        block.offset = offset
    buffers = {value: _buffer(tensor) for value, tensor in walk.tensors.items()}
    tasks = [
        _task(step, order.streams[index], binder, buffers, scratch.get(index))
        for index, step in enumerate(walk.steps)
    ]
    return Plan(
        _with_events(tasks, order), buffers, fresh, arena_bytes, lifetimes, walk.known_bytes
    )


def _buffer(tensor: Tensor) -> Buffer:
    value, shape, block, data = tensor
    data = data if block.slot == CONSTANT else None
    dtype = cast(DType, value.dtype)
    return Buffer(block.name, dtype, shape, value.layout, block.slot, block.offset, data)


def _task(
    step: Step, stream: int, binder: Binder, buffers: Mapping[Value, Buffer], scratch: Block | None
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
    space = scratch and Buffer(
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
