"""Dump records, and their form on the wire and in the overflow store."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from operator import attrgetter
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import msgpack

from gerund.wire.codec import Buffer

if TYPE_CHECKING:
    from numpy.typing import NDArray

# The `op_type` of records about a request's input or a variable, which no operator made.
INPUT, VARIABLE = "Input", "Variable"
# The `task_id` and `stream_id` of a value that no task computed.
NO_TASK = -1


@dataclass(slots=True)
class Stats:
    """A tensor's statistics, over its finite elements. With none, min, max and mean are NaN."""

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
    module: str = ""
    source: str = ""


class Span(NamedTuple):
    """The tokens of one generating sequence that a step takes."""

    request_id: str
    tokens: Sequence[int]
    # The first one's place in the sequence.
    position: int
    # Which of the request's `n` sequences it is.
    choice: int

    def to_wire(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SPAN_FIELDS}


# What a span adds to the envelope of its step's records.
SPAN_FIELDS = ("tokens", "position", "choice")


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
    # With several devices, rank 0 reports every tensor, and an overflow has the rank that met it.
    rank: int = 0
    # A tensor that was cut: along which axis, and each rank's size there.
    cut_axis: int | None = None
    parts: tuple[int, ...] = ()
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

    # While generating: the ids of the tensor's rows, and the rest of the step's `Span`.
    tokens: Sequence[int] = ()
    position: int = 0
    choice: int = 0

    # Where the operator is in the author's program, if the model says; `source` is `file.py:line`.
    module: str = ""
    source: str = ""

    def to_data(self) -> dict[str, Any]:
        """The fields that this kind of record has, without arrays, as data for strict JSON."""
        data = {name: getattr(self, name) for name in (*_ENVELOPE, *_FIELDS.get(self.kind, ()))}
        if self.tokens:
            data.update((name, getattr(self, name)) for name in SPAN_FIELDS)
        if self.stats:
            pairs = zip(_STATS, _stats_values(self.stats), strict=True)
            data["stats"] = {key: _spelled(value) for key, value in pairs if value is not None}
        if self.inputs:
            data["inputs"] = [record.to_data() for record in self.inputs]
        if self.tasks:
            data["tasks"] = [task._asdict() for task in self.tasks]
        return {"kind": self.kind, **data}


# What the records of a step share, in the order of `Record`.
_ENVELOPE = MappingProxyType({"model": "", "step": 0, "time": 0.0, "request_ids": ()})
_TENSOR = (
    "op_name", "op_type", "tensor_name", "io", "index", "shape", "dtype", "task_id", "stream_id",
    "rank", "cut_axis", "parts", "iteration", "recomputed", "masked", "module", "source",
)  # fmt: skip
_FIELDS: Mapping[str, Sequence[str]] = MappingProxyType(
    {
        "tensor": ("kind", *_TENSOR),
        "overflow": ("kind", *_TENSOR, "cause", "message"),
        "step_end": ("kind", "seconds"),
        "gap": ("kind", "dropped", "dropped_steps", "exact", "message"),
    }
)
# Records come by the thousand each second, so what can be is looked up once.
_GETTERS = MappingProxyType({kind: attrgetter(*names) for kind, names in _FIELDS.items()})
_DEFAULTS = MappingProxyType({kind: get(Record("")) for kind, get in _GETTERS.items()})
_KNOWN = frozenset(name for names in _FIELDS.values() for name in names)
_STATS = tuple(f.name for f in fields(Stats))
_stats_values = attrgetter(*_STATS)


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
    return msgpack.packb(_encode(record, blobs if arrays else None)), blobs


def _encode(record: Record, blobs: list[Buffer] | None) -> dict[str, Any]:
    kind = record.kind
    columns = zip(_FIELDS[kind], _GETTERS[kind](record), _DEFAULTS[kind], strict=True)
    data = {name: value for name, value, default in columns if value != default}
    if record.stats:
        data["stats"] = _stats_values(record.stats)
    if blobs is not None and record.array is not None:
        blobs.append(_blob(record.array))
        data["size"] = len(blobs[-1])
    if record.inputs:
        data["inputs"] = [_encode(operand, blobs) for operand in record.inputs]
    if record.tasks:
        data["tasks"] = [task._asdict() for task in record.tasks]
    return data


def _blob(array: NDArray[Any]) -> Buffer:
    if not array.dtype.hasobject:
        return array.ravel().view("uint8").data
    from gerund.wire.strings import encode_strings

    return encode_strings(array)


def unpack_records(
    packed: Iterable[bytes], payload: Payload | None, envelope: Mapping[str, Any]
) -> list[Record]:
    """Takes the records' arrays from `payload`, or with None leaves them out."""
    shared = [envelope.get(name, default) for name, default in _ENVELOPE.items()]
    span = {name: envelope[name] for name in SPAN_FIELDS if name in envelope}

    def decode(data: dict[str, Any]) -> Record:
        rest = {key: data.pop(key) for key in data.keys() - _KNOWN}
        record = Record(data.pop("kind"), *shared, **(data | span if span else data))
        if "stats" in rest:
            record.stats = Stats(*rest["stats"][: len(_STATS)])
        if payload and "size" in rest:
            record.array = _array(payload.take(rest["size"]), record.dtype, record.shape)
        if "inputs" in rest:
            record.inputs = tuple(map(decode, rest["inputs"]))
        if "tasks" in rest:
            record.tasks = [
                TaskTime(*(task.get(name, "") for name in TaskTime._fields))
                for task in rest["tasks"]
            ]
        return record

    return [decode(msgpack.unpackb(item, use_list=False)) for item in packed]


def _array(blob: memoryview, dtype: str, shape: tuple[int, ...]) -> NDArray[Any]:
    # Imported here, so that a reader of statistics starts without numpy.
    import ml_dtypes  # noqa: F401  (teaches numpy the name bfloat16)
    import numpy as np

    from gerund.wire.strings import STRING_NAME, decode_strings

    if dtype == STRING_NAME:
        return decode_strings(blob, shape)
    array = np.frombuffer(blob, dtype).reshape(shape)
    return array if array.flags.aligned and array.flags.writeable else array.copy()
