"""The state folder: which models are loaded, with what options, and their files.

A model exists once its record is renamed into place. Every method but `record` and `path`
blocks on the disk.
"""

import errno
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

import structlog

from gerund.errors import Code, GerundError
from gerund.wire.messages import required
from gerund.wire.models import ModelOptions
from gerund_daemon.models.recent_files import RecentFiles
from gerund_daemon.system.locks import exclusive

FORMAT = 1
# What reading JSON or msgpack raises when it has the wrong form.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class ModelRecord:
    name: str
    file: str = ""
    size: int = 0
    options: ModelOptions = field(default_factory=ModelOptions)
    checksum: str = ""
    loaded_at: float = 0.0
    # False if the model is only stored.
    loaded: bool = True
    # Why the record could not be read.
    damage: str | None = None


@contextmanager
def disk_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        code = Code.RESOURCE_EXHAUSTED if full else Code.INTERNAL
        raise GerundError(code, f"cannot {doing}: {error.strerror}") from None


def write_atomically(path: Path, data: bytes) -> None:
    temporary = path.with_name(f".{path.name}.tmp")
    try:
        temporary.write_bytes(data)
        sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    sync(path.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._records = root / "models"
        self._files = root / "files"
        self._recent = RecentFiles(root / "recent")

    @contextmanager
    def opened(self) -> Iterator[list[ModelRecord]]:
        """Lock the folder, collect what a crash left behind, and give the records."""
        with ExitStack() as stack:
            with disk_errors(f"use the state folder {self.root}"):
                self.root.mkdir(parents=True, exist_ok=True)
                stack.enter_context(exclusive(self.root / "lock", f"the state folder {self.root}"))
                self._check_format()
                for folder in (self._records, self._files):
                    folder.mkdir(exist_ok=True)
                    folder.chmod(0o700)
                records = [_read_record(path) for path in sorted(self._records.glob("*.json"))]
                self._collect(records)
            yield records

    def path(self, record: ModelRecord) -> Path:
        return self._files / record.file

    @staticmethod
    def record(name: str, size: int, options: ModelOptions) -> ModelRecord:
        """For a file that is yet to be written."""
        return ModelRecord(name, f"{secrets.token_hex(12)}.gem", size, options)

    def reserve(self, record: ModelRecord) -> None:
        """Claim the file's space, so that a full disk shows before the upload."""
        with disk_errors("store the model"), self.path(record).open("xb") as file:
            if shutil.disk_usage(self._files).free < record.size:
                self._recent.clear()
            os.posix_fallocate(file.fileno(), 0, record.size)

    def reuse(self, record: ModelRecord, checksum: str) -> bool:
        """In place of `reserve` and `write`: whether a recent file could become the record's."""
        return self._recent.reuse(checksum, record.size, self.path(record))

    def remember(self, record: ModelRecord, limit_bytes: int) -> None:
        self._recent.remember(self.path(record), record.checksum, limit_bytes)

    def write(
        self, record: ModelRecord, offset: int, chunk: bytes | bytearray | memoryview
    ) -> None:
        with disk_errors("store the model"), self.path(record).open("r+b") as file:
            file.seek(offset)
            file.write(chunk)

    def sync_file(self, record: ModelRecord) -> None:
        with disk_errors("store the model"):
            sync(self.path(record))
            sync(self._files)

    def commit(self, record: ModelRecord) -> None:
        content = asdict(record)
        del content["name"], content["damage"]
        with disk_errors("store the model"):
            text = json.dumps(content, indent=2) + "\n"
            write_atomically(self._records / f"{record.name}.json", text.encode())

    def remove(self, name: str) -> None:
        with disk_errors("remove the model"):
            (self._records / f"{name}.json").unlink(missing_ok=True)
            sync(self._records)

    def discard_file(self, record: ModelRecord) -> None:
        if record.file:
            with disk_errors("remove the model's file"):
                self.path(record).unlink(missing_ok=True)

    def _check_format(self) -> None:
        marker = self.root / "format"
        if not marker.exists():
            # Whatever is in these would be collected as unused.
            if any(folder.exists() for folder in (self._records, self._files)):
                raise GerundError(
                    Code.INVALID_ARGUMENT,
                    f"{self.root} is not a Gerund state folder: it has no 'format' file",
                )
            write_atomically(marker, f"{FORMAT}\n".encode())
        found = marker.read_text("utf-8-sig", "replace").strip()
        if found != str(FORMAT):
            raise GerundError(
                Code.VERSION_MISMATCH,
                f"the state folder {self.root} has format {found[:20]!r} and this gerundd "
                f"reads format {FORMAT}; nothing was changed",
            )

    def _collect(self, records: list[ModelRecord]) -> None:
        unused = list(self._records.glob(".*.tmp"))
        # An unreadable record may own any of the files, and may yet be repaired.
        if not any(record.damage for record in records):
            used = {record.file for record in records}
            unused += (path for path in self._files.glob("*.gem") if path.name not in used)
        for path in unused:
            try:
                path.unlink()
            except OSError as error:
                log.warning("file_left_behind", reason=error)


def _read_record(path: Path) -> ModelRecord:
    try:
        content = dict(json.loads(path.read_bytes()))
        return ModelRecord(
            name=path.stem,
            file=Path(required(content, "file", str)).name,
            size=required(content, "size", int),
            options=ModelOptions.from_wire(required(content, "options", dict)),
            checksum=required(content, "checksum", str),
            loaded_at=required(content, "loaded_at", float),
            loaded=required(content, "loaded", bool),
        )
    except (OSError, GerundError, *MALFORMED) as error:
        return ModelRecord(path.stem, damage=f"its record {path} is damaged: {error}")
