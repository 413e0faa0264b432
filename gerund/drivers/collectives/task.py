"""Checks and runs a collective task, on any driver whose memory the host can reach."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn, cast

import numpy as np

from gerund.drivers.collectives.group import Group
from gerund.drivers.collectives.transport import Call
from gerund.drivers.contract import TaskFault
from gerund.drivers.guard import is_alarming
from gerund.drivers.host import buffer_array
from gerund.errors import Code, GerundError
from gerund.graph import Array
from gerund.graph.dtypes import FLOAT32, HALF_TYPES
from gerund.ops.collectives import is_collective
from gerund.ops.core.rules import NUMBER_TYPES
from gerund.plan.tasks import Buffer, CollectiveTask

REDUCTIONS = ("sum", "prod", "min", "max")
_MOST_SECONDARY_STREAMS = 64


class Collective:
    """Construction is the task's init step, which refuses all that could not run."""

    def __init__(self, task: CollectiveTask, group: Group | None, stream_count: int) -> None:
        self._task, node = task, task.node
        if group is None:
            self._refuse("it belongs to no loaded model")
        if not is_collective(node):
            self._refuse("there is no such collective")
        if task.stream not in range(stream_count):
            self._refuse(f"its stream {task.stream} is outside the model's {stream_count}")
        self._group, self._kind = group, node.op_type
        count = node.attrs.get("rank_count", group.size)
        if count != group.size:
            self._refuse(f"its rank_count is {count}, but the model runs on {group.size} devices")
        self._reduction = self._checked_reduction() if "Reduce" in self._kind else None
        self._root = self._rank("root") if self._kind in ("Broadcast", "Reduce") else None
        self._ends = None
        if self._kind in ("Send", "Receive"):
            self._ends = self._rank("source"), self._rank("destination")
            if self._ends[0] == self._ends[1]:
                self._refuse("its source and destination are the same rank")
        wanted = node.attrs.get("secondary_streams", 0)
        if wanted not in range(_MOST_SECONDARY_STREAMS + 1):
            self._refuse(
                f"it asks for {wanted} secondary streams, not 0 to {_MOST_SECONDARY_STREAMS}"
            )
        self._streams = group.secondary_streams(task.stream, wanted, stream_count)
        self._private_def = np.asarray(node.attrs.get("private_def", np.empty(0))).tobytes()

    def _checked_reduction(self) -> str:
        node = self._task.node
        reduction: str | None = node.attrs.get("reduction")
        if reduction not in REDUCTIONS:
            found = "it has no reduction" if reduction is None else f"{reduction!r} is no reduction"
            self._refuse(f"{found}: choose {', '.join(REDUCTIONS)}")
        if node.output.dtype not in NUMBER_TYPES:
            self._refuse(f"it cannot reduce {node.output.dtype}")
        return reduction

    def _rank(self, role: str) -> int:
        rank: int | None = self._task.node.attrs.get(role)
        if rank is None:
            self._refuse(f"it has no {role}")
        if rank not in range(self._group.size):
            self._refuse(f"its {role} {rank} is outside the {self._group.size} ranks")
        return rank

    def _refuse(self, problem: str) -> NoReturn:
        raise GerundError(Code.INVALID_MODEL, f"{self._task.node}: {problem}")

    def run(self, position: int, arena: Array, slots: Sequence[Array]) -> bool:
        """Says whether a reduction made a non-finite value. Raises `TaskFault` or `Stuck`."""
        task = self._task
        x, *parts = (buffer_array(buffer, arena, slots) for buffer in task.inputs if buffer)
        y = buffer_array(cast(Buffer, task.outputs[0]), arena, slots)
        try:
            if self._ends:
                self._pass_on(x, y, *self._ends)
            else:
                self._collect(x, y, parts[0].tolist() if parts else None)
        except ValueError as error:
            raise TaskFault(Code.INVALID_ARGUMENT, f"{task.node}: {error}", position) from error
        return self._reduction is not None and is_alarming(y, task.node.output)

    def _pass_on(self, x: Array, y: Array, source: int, destination: int) -> None:
        if self._kind == "Send":
            if self._group.rank == source:
                self._group.send(destination, x)
        elif self._group.rank == destination:
            sent = self._group.receive(self._task.name, source)
            if (sent.dtype, sent.shape) != (y.dtype, y.shape):
                raise ValueError(
                    f"it expects {y.dtype}{list(y.shape)}, "
                    f"but rank {source} sent {sent.dtype}{list(sent.shape)}"
                )
            y[...] = sent
        else:
            y[...] = 0

    def _collect(self, x: Array, y: Array, parts: list[int] | None) -> None:
        group = self._group
        extent: list[Any] = list(y.shape)
        counts: list[int] = []
        if self._kind in ("AllGather", "ReduceScatter"):
            x, y = (np.moveaxis(array, self._task.node.attrs.get("axis", 0), 0) for array in (x, y))
        if self._kind == "AllGather":
            parts = parts or [len(x)] * group.size
            if parts[group.rank] != len(x):
                raise ValueError(f"rank {group.rank} has {len(x)} rows, not {parts[group.rank]}")
            counts = [rows * math.prod(x.shape[1:]) for rows in parts]
            extent.append(parts)
        # Half floats are reduced in float32 and rounded once.
        dtype = FLOAT32 if self._reduction and x.dtype in HALF_TYPES else x.dtype
        in_place = y.flags.c_contiguous and y.dtype == dtype
        target = y.reshape(-1) if in_place else np.empty(y.size, dtype)
        if self._kind == "Reduce":
            target[...] = 0
        source = np.ascontiguousarray(x, dtype).reshape(-1)
        settings = self._reduction, self._root, counts, self._private_def, self._streams
        group.collect(self._task.name, Call(self._kind, source, target, *settings), extent)
        if not in_place:
            with np.errstate(over="ignore"):
                y[...] = target.reshape(y.shape)
