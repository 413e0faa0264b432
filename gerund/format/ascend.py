"""Dump files in the form that Ascend's msaccucmp reads: one for each operator and step."""

import struct
import time
from collections.abc import Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from gerund.format.dump_folder import file_name_part
from gerund.format.generated.ascend_dump_pb2 import DumpData
from gerund.graph import Array
from gerund.graph.conversion import widened
from gerund.wire.records import Record
from gerund.wire.strings import STRING, encode_strings

_DATA_TYPES = MappingProxyType({
    "float32": 1, "float16": 2, "int8": 3, "uint8": 4, "int16": 5, "uint16": 6, "int32": 7,
    "int64": 8, "uint32": 9, "uint64": 10, "bool": 11, "float64": 12, "bfloat16": 27,
})  # fmt: skip
# Row-major with any rank, which is how records hold their arrays.
_ND = 2
_MODEL_ID = 1
_LONGEST_TYPE = 40


class AscendFolder:
    """Gathers an operator's records, which arrive one after another, into its file."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / time.strftime("%Y%m%d%H%M%S")
        self._folder.mkdir(parents=True, exist_ok=True)
        self._gathered: list[Record] = []

    def add(self, record: Record) -> None:
        if self._gathered and _operator(record) != _operator(self._gathered[0]):
            self.close()
        if record.kind == "tensor":
            self._gathered.append(record)
        elif record.kind == "overflow":
            self._write(record, [*record.inputs, record])

    def close(self) -> None:
        records, self._gathered = self._gathered, []
        if records:
            self._write(records[0], records)

    def _write(self, first: Record, records: Sequence[Record]) -> None:
        folder = self._folder / str(first.rank) / first.model / str(_MODEL_ID) / str(first.step)
        folder.mkdir(parents=True, exist_ok=True)
        names = file_name_part(first.op_type)[:_LONGEST_TYPE], file_name_part(first.op_name)
        stem = ".".join([*names, str(max(first.task_id, 0)), str(max(first.stream_id, 0))])
        microseconds = int(first.time * 1e6)
        # Names that differ only in what a file's name cannot hold get different times.
        while (folder / f"{stem}.{microseconds}").exists():
            microseconds += 1
        header = DumpData(version="2.0", dump_time=microseconds, op_name=first.op_name)
        arrays = [
            _describe(header, record, record.array)
            for io in ("input", "output", "buffer")
            for record in records
            if record.io == io and record.array is not None
        ]
        packed = header.SerializeToString()
        with (folder / f"{stem}.{microseconds}").open("xb") as file:
            file.write(struct.pack("<Q", len(packed)) + packed)
            for array in arrays:
                file.write(array.ravel().view(np.uint8).data)


def _operator(record: Record) -> tuple[object, ...]:
    return record.kind, record.step, record.rank, record.op_name, record.iteration


def _describe(header: DumpData, record: Record, array: Array) -> Array:
    """Add the tensor to the header, and return it in a type that the format has."""
    if array.dtype == STRING:
        # The format has no strings, so they are stored as the bytes that they travel as.
        array = np.frombuffer(encode_strings(array), np.uint8)
    elif array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], axis=-1)
    elif array.dtype.name not in _DATA_TYPES:
        array = widened(array)
    kind = {"data_type": _DATA_TYPES[array.dtype.name], "format": _ND}
    facts: dict[str, Any] = {**kind, "shape": {"dim": array.shape}, "size": array.nbytes}
    if record.io == "input":
        header.input.add(**facts)
    elif record.io == "output":
        original = {"name": record.op_name, "output_index": record.index, **kind}
        header.output.add(original_op=original, **facts)
    else:
        header.buffer.add(size=array.nbytes)
    return array
