"""Each kind of task, with its buffers resolved to places in device memory."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gerund.drivers.cuda.emitter import C_TYPES
from gerund.drivers.cuda.gpu import Handle
from gerund.drivers.cuda.kernel import OUTPUT, Command, CudaLaunch, Ref
from gerund.drivers.cuda.kernels import statistics
from gerund.drivers.cuda.library import Unfit
from gerund.drivers.cuda.resources import CudaResources, Region
from gerund.drivers.handlers import TaskHandler
from gerund.drivers.host import buffer_array, run_host_task, summarise
from gerund.graph import Array
from gerund.plan.tasks import (
    ARENA,
    Buffer,
    CopyTask,
    EventRecord,
    EventWait,
    HostTask,
    KernelTask,
    StatisticsTask,
    Task,
)

# As `Status` in the prelude.
STATUS = np.dtype([("tripped", "i4"), ("faulted", "i4"), ("detail", "i8")])


class Place(NamedTuple):
    """An offset into a region, which may move, or else a fixed address."""

    region: Region | None
    offset: int

    @property
    def address(self) -> int:
        return self.offset + (self.region.address if self.region else 0)


class Mirror:
    """How a program lays out the device's mirror and staging: task statuses, then slots."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self.size = 0
        self._take(len(tasks) * STATUS.itemsize)
        sizes: dict[int, int] = {}
        for task in tasks:
            scratch = task.scratch if isinstance(task, KernelTask) else None
            for buffer in (*task.reads, *task.writes, scratch):
                if buffer and buffer.slot >= 0:
                    end = buffer.offset + buffer.nbytes
                    sizes[buffer.slot] = max(end, sizes.get(buffer.slot, 0))
        self._slots = {slot: self._take(size) for slot, size in sizes.items()}
        measuring = {task.stream for task in tasks if isinstance(task, StatisticsTask)}
        self.partial_sums = {stream: self._take(statistics.SCRATCH_BYTES) for stream in measuring}

    def offset(self, buffer: Buffer) -> int:
        return self._slots[buffer.slot] + buffer.offset

    def _take(self, size: int) -> int:
        start, self.size = self.size, self.size + size + -size % 256
        return start


class DeviceHandler(TaskHandler):
    """Commands on a stream. An event has none: the piece that holds it orders the streams."""

    def __init__(
        self, task: Task, launch: CudaLaunch, resources: CudaResources, mirror: Mirror
    ) -> None:
        self.task, self.launch = task, launch
        self._resources, self._mirror = resources, mirror
        self._held: list[Array] = []
        self._commands: list[tuple[Callable[..., None], list[Place]]] = []

    def distribute(self, task_id: int) -> None:
        super().distribute(task_id)
        self._commands = [
            (command.enqueue, [self._place(ref, task_id) for ref in command.refs])
            for command in self.launch.commands
        ]

    def enqueue(self, stream: Handle) -> None:
        for enqueue, places in self._commands:
            enqueue(stream, *[place.address for place in places])

    def release(self) -> None:
        super().release()
        self._commands = []
        while self._held:
            self._resources.drop(self._held.pop())

    def _place(self, ref: Ref, position: int) -> Place:
        task, resources = self.task, self._resources
        if ref.kind == "fixed":
            return Place(None, ref.offset)
        if ref.kind == "status":
            return Place(resources.mirror, position * STATUS.itemsize)
        if ref.kind == "table":
            return self._hold(self.launch.tables[ref.position], ref.offset)
        if ref.kind != "scratch":
            buffer = (task.reads if ref.kind == "input" else task.writes)[ref.position]
        elif isinstance(task, KernelTask):
            buffer = task.scratch
        else:
            return Place(resources.mirror, self._mirror.partial_sums[task.stream])
        assert buffer is not None
        if buffer.data is not None:
            return self._hold(buffer.data, buffer.offset + ref.offset)
        if buffer.slot == ARENA:
            return Place(resources.arena, buffer.offset + ref.offset)
        return Place(resources.mirror, self._mirror.offset(buffer) + ref.offset)

    def _hold(self, array: Array, offset: int) -> Place:
        address = self._resources.hold(array)
        self._held.append(array)
        return Place(None, address + offset)


class HostHandler(TaskHandler):
    """Runs between pieces, when slots are current on the host. Arena tensors travel for it."""

    def __init__(self, task: HostTask | StatisticsTask, resources: CudaResources) -> None:
        self.task, self._resources = task, resources

    def run(self, position: int, slots: Sequence[Array], seed: int) -> bool:
        task, resources, arrays = self.task, self._resources, list(slots)

        def on_host(buffer: Buffer | None, *, is_read: bool) -> Any:
            if buffer is None or buffer.slot != ARENA:
                return buffer
            arrays.append(np.empty(buffer.nbytes, np.uint8))
            if is_read:
                resources.read(resources.arena.address + buffer.offset, arrays[-1])
            return buffer._replace(slot=len(arrays) - 1, offset=0)

        inputs = tuple(on_host(buffer, is_read=True) for buffer in task.reads)
        outputs = tuple(on_host(buffer, is_read=False) for buffer in task.writes)
        no_arena, tripped = np.empty(0, np.uint8), False
        if isinstance(task, HostTask):
            moved = replace(task, inputs=inputs, outputs=outputs)
            tripped = run_host_task(moved, position, no_arena, arrays, seed, resources.guard)
        else:
            source, target = (buffer_array(b, no_arena, arrays) for b in (*inputs, *outputs))
            target[...] = summarise(source, task.bins)
        for buffer, local in zip(task.writes, outputs, strict=True):
            if buffer and buffer.slot == ARENA:
                resources.write(resources.arena.address + buffer.offset, arrays[local.slot])
        return tripped


def handler_factory(
    resources: CudaResources, mirror: Mirror
) -> Mapping[type[Task], Callable[[Any], DeviceHandler | HostHandler]]:
    def with_commands(task: Task, commands: Sequence[Command] = ()) -> DeviceHandler:
        return DeviceHandler(task, CudaLaunch(commands), resources, mirror)

    def kernel(task: KernelTask) -> DeviceHandler:
        assert isinstance(task.launch, CudaLaunch)
        return DeviceHandler(task, task.launch, resources, mirror)

    def copy(task: CopyTask) -> DeviceHandler:
        def enqueue(stream: Handle, target: int, source: int) -> None:
            resources.gpu.copy(target, source, task.source.nbytes, stream)

        return with_commands(
            task, [Command(enqueue, (OUTPUT, Ref("input")))] * bool(task.source.nbytes)
        )

    def measure(task: StatisticsTask) -> DeviceHandler | HostHandler:
        if task.source.dtype not in C_TYPES:
            return HostHandler(task, resources)
        try:
            kernels = statistics.Statistics(resources, task.source.dtype)
            return with_commands(task, kernels.commands(math.prod(task.source.shape), task.bins))
        except Unfit:
            return HostHandler(task, resources)

    return {
        KernelTask: kernel,
        CopyTask: copy,
        StatisticsTask: measure,
        HostTask: lambda task: HostHandler(task, resources),
        EventRecord: with_commands,
        EventWait: with_commands,
    }
