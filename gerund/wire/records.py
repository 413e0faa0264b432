"""Dump records, and their form on the wire and in the overflow store."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, NamedTuple

import msgpack

from gerund.wire.codec import Buffer

if TYPE_CHECKING:
    from numpy.typing import NDArray

# The `op_type` of records about a request's input or a variable, which no operator made.
INPUT, VARIABLE = "Input", "Variable"
# The `task_id` and `stream_id` of a value that no task computed.
NO_TASK = -1


@dataclass(frozen=True, slots=True)
class Stats:
    """Over the finite elements. With none, `min`, `max` and `mean` are NaN."""

    min: float
    max: float
    mean: float
    l2: float
    nan_count: int
    inf_count: int
    # Counts in bins of equal width from `min` to `max`.
    histogram: Sequence[int] | None = None

    @property
    def magnitude(self) -> float:
        """The largest finite absolute value."""
        return 0.0 if math.isnan(self.min) else max(-self.min, self.max)


class TaskTime(NamedTuple):
    """`start` and `end` are seconds since the step began."""

    task_id: int
    stream_id: int
    op_name: str
    op_type: str
    kernel: str
    # The types of the operators that the task computes.
    operators: Sequence[str]
    start: float
    end: float


@dataclass(slots=True, eq=False)
class Record:
    """`kind` is tensor, overflow, step_end or gap, and decides which fields mean anything."""

    kind: str
    model: str = ""
    step: int = 0
    time: float = 0.0
    request_ids: Sequence[str] = ()

    op_name: str = ""
    op_type: str = ""
    tensor_name: str = ""
    io: str = ""
    index: int = 0
    shape: tuple[int, ...] = ()
    dtype: str = ""
    task_id: int = NO_TASK
    stream_id: int = NO_TASK
    rank: int = 0
    # The pass through each enclosing Loop or Scan, outermost first.
    iteration: tuple[int, ...] = ()
    recomputed: bool = False
    # It is an attention mask, or scores under one, so -inf is deliberate.
    masked: bool = False
    stats: Stats | None = None
    array: NDArray[Any] | None = field(default=None, repr=False)

    # An overflow: why it happened, and the operator's inputs.
    cause: str = ""
    message: str = ""
    inputs: Sequence[Record] = ()

    # A step's end: how long it ran, and with `profile` its tasks.
    seconds: float = 0.0
    tasks: Sequence[TaskTime] = ()

    # A gap: the tensor and overflow records that were lost, and the step ends.
    dropped: int = 0
    dropped_steps: int = 0
    # False if a worker or the daemon was lost, and with it the count.
    exact: bool = True

    def to_data(self) -> dict[str, Any]:
        """The fields that this kind of record has, without arrays, as data for strict JSON."""
        data = {name: getattr(self, name) for name in (*_ENVELOPE, *_FIELDS.get(self.kind, ()))}
        if self.stats:
            data["stats"] = {key: _spelled(v) for key, v in _stats_data(self.stats).items()}
        if self.inputs:
            data["inputs"] = [record.to_data() for record in self.inputs]
        if self.tasks:
            data["tasks"] = [task._asdict() for task in self.tasks]
        return {"kind": self.kind, **data}


_ENVELOPE = ("model", "step", "time", "request_ids")
_TENSOR = (
    "op_name", "op_type", "tensor_name", "io", "index", "shape", "dtype", "task_id", "stream_id",
    "rank", "iteration", "recomputed", "masked",
)  # fmt: skip
_FIELDS: Mapping[str, Sequence[str]] = {
    "tensor": _TENSOR,
    "overflow": (*_TENSOR, "cause", "message"),
    "step_end": ("seconds",),
    "gap": ("dropped", "dropped_steps", "exact", "message"),
}
_SCALARS = frozenset(f.name for f in fields(Record)) - {"stats", "array", "inputs", "tasks"}
_STATS = tuple(f.name for f in fields(Stats))


def _stats_data(stats: Stats) -> dict[str, Any]:
    return {name: value for name in _STATS if (value := getattr(stats, name)) is not None}


def _spelled(value: object) -> object:
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


class Payload:
    """The bytes of several arrays, end to end."""

    def __init__(self, content: Buffer) -> None:
        self._rest = memoryview(content)

    def take(self, size: int) -> memoryview:
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken


def pack_record(record: Record, *, arrays: bool) -> tuple[bytes, list[Buffer]]:
    """The record without its envelope, and the bytes of its arrays in order."""
    blobs: list[Buffer] = []

    def encode(record: Record) -> dict[str, Any]:
        data = {name: getattr(record, name) for name in _FIELDS[record.kind]}
        data["kind"] = record.kind
        if record.stats:
            data["stats"] = _stats_data(record.stats)
        if arrays and record.array is not None:
            blobs.append(record.array.ravel().view("uint8").data)
            data["size"] = record.array.nbytes
        if record.inputs:
            data["inputs"] = [encode(operand) for operand in record.inputs]
        if record.tasks:
            data["tasks"] = [task._asdict() for task in record.tasks]
        return data

    return msgpack.packb(encode(record)), blobs


def unpack_record(packed: bytes, payload: Payload | None, envelope: Mapping[str, Any]) -> Record:
    """Takes the record's arrays from `payload`, or with None leaves them out."""
    shared = {name: envelope[name] for name in _ENVELOPE if name in envelope}

    def decode(data: dict[str, Any]) -> Record:
        record = Record(**{key: data[key] for key in data.keys() & _SCALARS} | shared)
        if stats := data.get("stats"):
            record.stats = Stats(*map(stats.get, _STATS))
        if payload and "size" in data:
            record.array = _array(payload.take(data["size"]), record.dtype, record.shape)
        if "inputs" in data:
            record.inputs = tuple(map(decode, data["inputs"]))
        if "tasks" in data:
            record.tasks = [TaskTime(*map(task.get, TaskTime._fields)) for task in data["tasks"]]
        return record

    return decode(msgpack.unpackb(packed, use_list=False))


def _array(blob: memoryview, dtype: str, shape: tuple[int, ...]) -> NDArray[Any]:
    # Imported here, so that a reader of statistics starts without numpy.
    import ml_dtypes  # noqa: F401  (teaches numpy the name bfloat16)
    import numpy as np

    array = np.frombuffer(blob, dtype).reshape(shape)
    return array if array.flags.aligned and array.flags.writeable else array.copy()
