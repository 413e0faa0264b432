"""Overflow reports: the same header and payload on the wire and on disk."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from gerund.wire.codec import Buffer, Fields
from gerund.wire.records import INPUT, VARIABLE, Payload, Record, pack_record, unpack_records

# The payload's parts in order. One that does not fit the store is cut off the end.
PARTS = ("request", "operator")
_PLAIN = ("id", "model", "checksum", "device", "optimisation", "time", "seed")


@dataclass(frozen=True, slots=True)
class OverflowReport:
    """One request that went wrong. Its records hold arrays only where those were kept."""

    id: str
    model: str
    checksum: str
    device: str
    # The level that the model was compiled at, which decides where float16 is rounded.
    optimisation: int
    time: float
    request_ids: Sequence[str]
    # What random operators drew from.
    seed: int
    # The operator to blame, with its inputs.
    record: Record
    # The request's inputs, and the variables as it found them.
    inputs: Mapping[str, Record]
    variables: Mapping[str, Record]
    # The parts whose arrays the store holds: "request" and "operator".
    parts: Sequence[str]

    @classmethod
    def from_wire(cls, header: Fields, payload: Buffer | None = None) -> Self:
        reader = None if payload is None else Payload(payload)
        request, operator = (reader if part in header["parts"] else None for part in PARTS)
        sources = unpack_records(header["sources"], request, header)
        return cls(
            **{key: header[key] for key in _PLAIN},
            request_ids=tuple(header["request_ids"]),
            record=unpack_records([header["record"]], operator, header)[0],
            inputs={r.tensor_name: r for r in sources if r.op_type == INPUT},
            variables={r.tensor_name: r for r in sources if r.op_type == VARIABLE},
            parts=tuple(header["parts"]),
        )

    def to_data(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)} | {
            "record": self.record.to_data(),
            "inputs": {name: record.to_data() for name, record in self.inputs.items()},
            "variables": {name: record.to_data() for name, record in self.variables.items()},
        }


def pack_report(
    record: Record, sources: Sequence[Record], *, arrays: bool
) -> tuple[Fields, list[Buffer]]:
    """The fields that describe a report's tensors, and its payload."""
    packed_sources = [pack_record(source, arrays=arrays) for source in sources]
    request = [blob for _, blobs in packed_sources for blob in blobs]
    packed, operator = pack_record(record, arrays=arrays)
    sizes = (sum(map(len, request)), sum(map(len, operator)))
    header = {
        "record": packed,
        "sources": [packed for packed, _ in packed_sources],
        "parts": dict(zip(PARTS, sizes, strict=True)) if arrays else {},
    }
    return header, [*request, *operator]


@dataclass(frozen=True, slots=True)
class OverflowGroup:
    """All that one operator of one model was blamed for."""

    op_name: str
    op_type: str
    # Of the latest diagnosis.
    cause: str
    message: str
    # Every request counts, with a report or without.
    count: int
    # Those of `count` that were not diagnosed, but tripped the same task as those that were.
    inferred: int
    first_time: float
    last_time: float
    last_request_ids: Sequence[str]
    # The first and the latest few, oldest first and without arrays.
    reports: Sequence[OverflowReport]
    # The id of the watch whose hits these are; empty for overflows and faults.
    watch: str = ""

    @property
    def module(self) -> str:
        return self.reports[-1].record.module if self.reports else ""

    @property
    def source(self) -> str:
        return self.reports[-1].record.source if self.reports else ""

    @classmethod
    def from_wire(cls, given: Fields) -> Self:
        known = {field.name: given[field.name] for field in fields(cls) if field.name in given}
        known["reports"] = list(map(OverflowReport.from_wire, given["reports"]))
        return cls(**known)

    def to_data(self) -> dict[str, Any]:
        data = {field.name: getattr(self, field.name) for field in fields(self)}
        data |= {"module": self.module, "source": self.source}
        return data | {"reports": [report.to_data() for report in self.reports]}
