"""Makes a segment's plan for given sizes: plain ones, or traced ones that stand for many."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from gerund.graph import Array, DType, Value
from gerund.graph.traced import is_traced
from gerund.ops.collectives import is_collective
from gerund.plan.binder import Binder, Block, Tensor
from gerund.plan.memory import Lifetime, lay_out_arena
from gerund.plan.segments import Segment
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
from gerund.plan.walk import Walk, Work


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
    stream_count: int,
    shapes: Sequence[Sizes],
    keys: Mapping[Value, Array],
) -> Plan:
    walk = Walk(segment, binder, shapes, keys)
    fresh: list[Value] = []
    for value in segment.outputs:
        block = walk.tensors[value].block
        if block.slot == ARENA:
            block.slot = len(segment.inputs) + len(fresh)
            fresh.append(value)
    order = schedule([work.after for work in walk.work], stream_count)
    scratch = [
        Block(f"{w.node.name}:scratch", w.launch.scratch_bytes if w.launch else 0, users=[index])
        for index, w in enumerate(walk.work)
    ]
    blocks = [b for b in (*walk.blocks, *scratch) if b.slot == ARENA and b.users and _has_bytes(b)]
    lifetimes = [
        Lifetime(block.nbytes, block.users[0], max([order.horizons[user] for user in block.users]))
        for block in blocks
    ]
    offsets, arena_bytes = lay_out_arena(lifetimes)
    binder.check_size(arena_bytes, "the arena")
    for block, offset in zip(blocks, offsets, strict=True):
        block.offset = offset
    buffers = {value: _buffer(tensor) for value, tensor in walk.tensors.items()}
    tasks = [
        _task(work, stream, binder, buffers, space)
        for work, stream, space in zip(walk.work, order.streams, scratch, strict=True)
    ]
    tasks = _with_events(tasks, order)
    return Plan(tasks, buffers, fresh, arena_bytes, lifetimes, walk.known_bytes)


def _has_bytes(block: Block) -> bool:
    return is_traced(block.nbytes) or block.nbytes > 0


def _buffer(tensor: Tensor) -> Buffer:
    value, shape, block, data = tensor
    data = data if block.slot == CONSTANT else None
    dtype = cast(DType, value.dtype)
    return Buffer(block.name, dtype, shape, value.layout, block.slot, block.offset, data)


def _task(
    work: Work, stream: int, binder: Binder, buffers: Mapping[Value, Buffer], scratch: Block
) -> Task:
    node = work.node
    inputs = tuple([tensor and buffers[tensor.value] for tensor in work.inputs])
    outputs = tuple([tensor and buffers[tensor.value] for tensor in work.outputs])
    if work.copies:
        return CopyTask(node.name, stream, cast(Buffer, inputs[0]), cast(Buffer, outputs[0]))
    if is_collective(node):
        return CollectiveTask(node.name, stream, node, inputs, outputs)
    if work.launch is None:
        return HostTask(node.name, stream, node, inputs, outputs)
    space = None
    if _has_bytes(scratch):
        space = Buffer(
            scratch.name, np.dtype(np.uint8), (scratch.nbytes,), None, ARENA, scratch.offset
        )
    kernel = binder.kernels[node]
    return KernelTask(node.name, stream, node, inputs, outputs, kernel, work.launch, space)


def _with_events(work: Sequence[Task], order: Schedule) -> list[Task]:
    awaited = sorted({index for waits in order.waits for index in waits})
    events = {index: event for event, index in enumerate(awaited)}
    tasks: list[Task] = []
    for index, task in enumerate(work):
        for other in order.waits[index]:
            tasks.append(EventWait(f"wait for {work[other].name}", task.stream, events[other]))
        tasks.append(task)
        if index in events:
            tasks.append(EventRecord(f"record {task.name}", task.stream, events[index]))
    return tasks
