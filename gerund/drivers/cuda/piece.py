"""A stretch of tasks between host kernels, with its transfers: what one CUDA graph holds."""

import ctypes
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gerund.drivers.contract import DeviceLost, TaskFault
from gerund.drivers.cuda.gpu import Handle
from gerund.drivers.cuda.handlers import STATUS, DeviceHandler, Mirror
from gerund.drivers.cuda.resources import CudaResources
from gerund.errors import Code, GerundError
from gerund.graph import Array
from gerund.plan.tasks import Buffer, EventRecord, EventWait, NodeTask

# The event that forks and joins streams. The planner's are numbered from 0.
_HANDOVER = -1


class _Extent(NamedTuple):
    """Bytes of a slot, and where they lie in both the mirror and the staging."""

    slot: int
    start: int
    size: int
    offset: int


class Piece:
    """Its first run enqueues each task, which lets the libraries load their kernels. The second
    captures the graph that later runs replay, until memory moves.
    """

    def __init__(
        self,
        resources: CudaResources,
        mirror: Mirror,
        handlers: Sequence[DeviceHandler],
        first: int,
    ) -> None:
        self._resources = resources
        self._handlers = dict(enumerate(handlers, first))
        self._statuses = first * STATUS.itemsize, len(handlers) * STATUS.itemsize
        self._has_work = any(handler.launch.commands for handler in handlers)
        self._is_warm = False
        self._captured_at: tuple[int, ...] = ()

        def extents(buffers: Sequence[Buffer | None]) -> list[_Extent]:
            bound = (b for b in buffers if b and b.slot >= 0 and b.nbytes)
            return [_Extent(b.slot, b.offset, b.nbytes, mirror.offset(b)) for b in bound]

        self._uploads: dict[_Extent, None] = {}
        last_writers: dict[_Extent, int] = {}
        for position, handler in self._handlers.items():
            read = extents(handler.task.reads)
            self._uploads.update(dict.fromkeys(e for e in read if e not in last_writers))
            last_writers.update(dict.fromkeys(extents(handler.task.writes), position))
        self._downloads: dict[int, list[_Extent]] = {}
        for extent, position in last_writers.items():
            self._downloads.setdefault(position, []).append(extent)

    def run(self, slots: Sequence[Array], seconds: Array | None) -> list[int]:
        """The positions where the guard tripped. The device is idle afterwards."""
        if not self._has_work and seconds is None:
            return []
        resources, began = self._resources, time.monotonic()
        gpu, main, staging = resources.gpu, resources.streams[0], resources.staging.address
        for extent in self._uploads:
            ctypes.memmove(staging + extent.offset, _address(slots, extent), extent.size)
        try:
            if self._is_warm and seconds is None and self._capture():
                gpu.replay(resources.graphs[self], main)
            else:
                began = time.monotonic()
                self._enqueue(branching=False, timed=seconds is not None)
        except GerundError:
            # A library's failure may be a sticky fault, which only the stream tells.
            gpu.synchronise(main)
            raise
        gpu.synchronise(main)
        self._is_warm = True
        if seconds is not None:
            self._read_times(seconds, began)
        return self._collect(slots)

    def release(self) -> None:
        self._captured_at = ()
        if self in self._resources.graphs:
            self._resources.gpu.destroy_graph(self._resources.graphs.pop(self))

    def _capture(self) -> bool:
        """Whether there is a graph for the memory as it is now."""
        resources = self._resources
        memory = (
            resources.arena.generation,
            resources.mirror.generation,
            resources.staging.generation,
        )
        if memory != self._captured_at:
            self.release()
            try:
                resources.graphs[self] = resources.gpu.capture(
                    resources.streams[0], lambda: self._enqueue(branching=True, timed=False)
                )
            except DeviceLost:
                raise
            except GerundError:
                # Any thread that waits for the whole GPU breaks a capture. A failure of our own
                # comes again when the tasks are enqueued without one.
                return False
            self._captured_at = memory
        return True

    def _enqueue(self, *, branching: bool, timed: bool) -> None:
        """Without `branching` all goes on one stream, since the tasks' order is a valid one."""
        resources, gpu = self._resources, self._resources.gpu
        main, mirror, staging = (
            resources.streams[0],
            resources.mirror.address,
            resources.staging.address,
        )
        statuses, status_bytes = self._statuses
        gpu.clear(mirror + statuses, status_bytes, main)
        for _, _, size, offset in self._uploads:
            gpu.upload(mirror + offset, staging + offset, size, main)
        numbers = {handler.task.stream for handler in self._handlers.values()} - {0}
        branches = (
            [resources.copy_stream, *(resources.streams[n] for n in numbers)] if branching else []
        )
        for branch in branches:
            self._order(main, branch)
        # The events of earlier pieces have happened, and are no part of this graph.
        recorded: set[int] = set()
        for position, handler in self._handlers.items():
            task = handler.task
            stream = resources.streams[task.stream] if branching else main
            if branching and isinstance(task, EventRecord):
                gpu.record(resources.event(task.event), stream)
                recorded.add(task.event)
            elif isinstance(task, EventWait) and task.event in recorded:
                gpu.wait(stream, resources.event(task.event))
            if timed:
                gpu.record(resources.event(2 * position, timed=True), stream)
            handler.enqueue(stream)
            if timed:
                gpu.record(resources.event(2 * position + 1, timed=True), stream)
            if branching and position in self._downloads:
                self._order(stream, resources.copy_stream)
                stream = resources.copy_stream
            for _, _, size, offset in self._downloads.get(position, ()):
                gpu.download(staging + offset, mirror + offset, size, stream)
        for branch in branches:
            self._order(branch, main)
        gpu.download(staging + statuses, mirror + statuses, status_bytes, main)

    def _order(self, earlier: Handle, later: Handle) -> None:
        event = self._resources.event(_HANDOVER)
        self._resources.gpu.record(event, earlier)
        self._resources.gpu.wait(later, event)

    def _read_times(self, seconds: Array, began: float) -> None:
        resources, ended = self._resources, time.monotonic()
        origin = resources.event(2 * min(self._handlers), timed=True)
        for position in self._handlers:
            for edge in (0, 1):
                event = resources.event(2 * position + edge, timed=True)
                moment = began + resources.gpu.seconds_between(origin, event)
                seconds[position, edge] = min(moment, ended)

    def _collect(self, slots: Sequence[Array]) -> list[int]:
        """Hand over what was written before the first fault, if there is one."""
        staging, (start, size) = self._resources.staging.address, self._statuses
        raw, first = ctypes.string_at(staging + start, size), start // STATUS.itemsize
        statuses = np.frombuffer(raw, STATUS)
        is_clean = raw.count(0) == size
        faults = [] if is_clean else (first + np.flatnonzero(statuses["faulted"])).tolist()
        for position, extents in self._downloads.items():
            if not faults or position < faults[0]:
                for extent in extents:
                    ctypes.memmove(_address(slots, extent), staging + extent.offset, extent.size)
        if faults:
            handler, detail = self._handlers[faults[0]], statuses["detail"][faults[0] - first]
            assert isinstance(handler.task, NodeTask)
            message = f"{handler.task.node}: {handler.launch.explain(int(detail))}"
            raise TaskFault(Code.INVALID_ARGUMENT, message, faults[0])
        return [] if is_clean else [first + int(i) for i in np.flatnonzero(statuses["tripped"])]


def _address(slots: Sequence[Array], extent: _Extent) -> int:
    array = slots[extent.slot]
    assert array.flags.c_contiguous and extent.start + extent.size <= array.nbytes
    return array.ctypes.data + extent.start
