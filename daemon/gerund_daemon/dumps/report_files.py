"""The files of the overflow store; see docs/dump-protocol.md. Every method blocks on the disk."""

import json
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import BinaryIO

import msgpack
import structlog

from gerund.errors import Code, GerundError
from gerund.wire.codec import Buffer, Fields
from gerund_daemon.models.store import MALFORMED, disk_errors, write_atomically

FORMAT = 1

_MAGIC = b"GERUNDOR"
# The magic, the format and the length of the header.
_PREFIX = struct.Struct("<8sII")
# The fields that the daemon relies on, with their types.
_BLAME = MappingProxyType(
    {"model": str, "op_name": str, "op_type": str, "is_fault": bool, "cause": str, "message": str}
    | {"watch": str}
)
_REPORT = MappingProxyType(_BLAME | {"time": float, "request_ids": list})
_COUNT = MappingProxyType(
    _BLAME
    | {"first_time": float, "last_time": float, "last_request_ids": list}
    | {"count": int, "inferred": int}
)

log = structlog.get_logger()


def stored_size(header: Fields) -> int:
    return _PREFIX.size + len(msgpack.packb(header)) + int(sum(header["parts"].values()))


class ReportFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._counts = folder / "counts.json"

    def open(self) -> tuple[list[Fields], list[Fields]]:
        """The counts and each report's header. What is damaged is skipped, and left in place."""
        with disk_errors("open the overflow store"):
            self._folder.mkdir(mode=0o700, exist_ok=True)
            counts = self._read_counts()
            for path in self._folder.glob(".*.tmp"):
                path.unlink()
            headers = []
            for path in sorted(self._folder.glob("*.report")):
                try:
                    with path.open("rb") as file:
                        headers.append(_read_header(file, path))
                except (OSError, GerundError) as error:
                    log.warning("report_unreadable", reason=error)
            return counts, headers

    def read(self, report_id: str) -> tuple[Fields, Buffer]:
        path = self._path(report_id)
        with disk_errors("read the overflow report"), path.open("rb") as file:
            return _read_header(file, path), file.read()

    def write(self, header: Fields, payload: Buffer) -> None:
        packed = msgpack.packb(header)
        content = b"".join((_PREFIX.pack(_MAGIC, FORMAT, len(packed)), packed, payload))
        with disk_errors("store the overflow report"):
            write_atomically(self._path(header["id"]), content)

    def write_counts(self, groups: list[Fields]) -> None:
        with disk_errors("store the overflow counts"):
            text = json.dumps({"format": FORMAT, "groups": groups}, indent=1) + "\n"
            write_atomically(self._counts, text.encode())

    def remove(self, report_ids: Iterable[str]) -> None:
        with disk_errors("remove an overflow report"):
            for report_id in report_ids:
                self._path(report_id).unlink(missing_ok=True)

    def _path(self, report_id: str) -> Path:
        return self._folder / f"{report_id}.report"

    def _read_counts(self) -> list[Fields]:
        try:
            content = json.loads(self._counts.read_bytes())
            _check_format(content["format"], self._counts)
            return [_typed(group, _COUNT) for group in content["groups"]]
        except FileNotFoundError:
            return []
        except (OSError, *MALFORMED) as error:
            log.warning("overflow_counts_unreadable", path=self._counts, reason=error)
            return []


def _read_header(file: BinaryIO, path: Path) -> Fields:
    try:
        magic, version, length = _PREFIX.unpack(file.read(_PREFIX.size))
        if magic != _MAGIC:
            raise ValueError("it is no overflow report")
        _check_format(version, path)
        size = path.stat().st_size
        header: Fields = msgpack.unpackb(file.read(min(length, size)))
        if header["id"] != path.stem or stored_size(header) != size:
            raise ValueError("its name or size is wrong")
        _typed(header, _REPORT)
    except (struct.error, *MALFORMED) as error:
        raise GerundError(Code.INTERNAL, f"{path} is damaged: {error}") from None
    return header


def _typed(fields: Fields, kinds: Mapping[str, type]) -> Fields:
    """Those of the fields that are named, each of which must have its type."""
    # Only a watch's hits need have this one.
    fields = {"watch": ""} | fields
    for key, kind in kinds.items():
        if type(fields[key]) is not kind:
            raise ValueError(f"{key!r} is {fields[key]!r:.40}, which is no {kind.__name__}")
    return {key: fields[key] for key in kinds}


def _check_format(found: object, path: Path) -> None:
    if type(found) is not int:
        raise ValueError(f"its format is {found!r:.20}")
    if found != FORMAT:
        raise GerundError(
            Code.VERSION_MISMATCH,
            f"{path} has format {found!r:.20} and this gerundd reads format {FORMAT}; "
            "nothing was changed",
        )
