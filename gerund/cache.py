"""What earlier loads made, on disk. It only saves time, so no trouble with it is an error."""

import contextlib
import hashlib
import mmap
import os
import stat
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import xxhash

from gerund.errors import Code, GerundError

KERNELS_LIMIT_BYTES = 256 << 20
_MODELS_LIMIT_BYTES = 4 << 30
_CHECKSUM_BYTES = 16
# Large, because a hashing thread waits for the GIL after each piece.
_HASHED_AT_ONCE = 16 << 20
_TRIM_SECONDS = 600


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="surrogateescape")).hexdigest()


def hash_mapping(
    update: Callable[[memoryview], None], mapping: mmap.mmap, start: int, stop: int
) -> None:
    """Give a hash these bytes of a mapped file, and leave none of them resident."""
    for at in range(0, stop, _HASHED_AT_ONCE):
        update(memoryview(mapping)[max(at, start) : min(at + _HASHED_AT_ONCE, stop)])
        mapping.madvise(mmap.MADV_DONTNEED, at, _HASHED_AT_ONCE)


def digest_of_sources(paths: Iterable[Path]) -> str:
    contents = (path.read_bytes() for path in sorted(paths, key=str))
    return xxhash.xxh3_128_hexdigest(b"\0".join(contents))


# Taken on import, so that it describes the code that runs even after an upgrade on disk.
ENGINE_DIGEST = digest_of_sources(Path(__file__).parent.rglob("*.py"))


def cache_directory(kind: str) -> Path:
    if chosen := os.environ.get("GERUND_CACHE_DIR"):
        return Path(chosen) / kind
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(base) / "gerund" / kind


def models_cache() -> "DiskCache":
    """For entries that hold weights."""
    limit = os.environ.get("GERUND_CACHE_BYTES") or str(_MODELS_LIMIT_BYTES)
    if not limit.isdecimal():
        message = f"GERUND_CACHE_BYTES must be a number of bytes, not {limit!r}"
        raise GerundError(Code.INVALID_ARGUMENT, message)
    return DiskCache(cache_directory("models"), int(limit))


class DiskCache:
    """A file for each key, holding the content and then a checksum of key and content."""

    def __init__(self, directory: Path, limit_bytes: int = KERNELS_LIMIT_BYTES) -> None:
        self._directory = directory
        self._limit_bytes = limit_bytes
        self._usable = self._claim_directory()

    def get(self, key: str) -> memoryview | None:
        """The content, mapped read-only at the start of a page; None if missing or damaged."""
        if not self._usable:
            return None
        try:
            with (self._directory / key).open("rb") as file:
                status = os.fstat(file.fileno())
                # Whoever can write to a parent folder could have swapped ours since the check.
                if status.st_uid != os.geteuid() or status.st_size < _CHECKSUM_BYTES:
                    return None
                mapping = mmap.mmap(file.fileno(), status.st_size, access=mmap.ACCESS_READ)
                # Entries go in the order of their last use.
                with contextlib.suppress(OSError):
                    os.utime(file.fileno())
        except OSError:
            return None
        size = len(mapping) - _CHECKSUM_BYTES
        is_whole = _checksum(key, mapping, size) == mapping[size:]
        return memoryview(mapping)[:size] if is_whole else None

    def put(self, key: str, *parts: bytes | memoryview) -> None:
        """Keep the parts as one content, if that is within the limit."""
        size = sum(memoryview(part).nbytes for part in parts)
        if not self._usable:
            return
        if size + _CHECKSUM_BYTES <= self._limit_bytes:
            with contextlib.suppress(OSError):
                self._write(key, parts)
        # Listing the folder would cost more than a small entry does.
        if size > self._limit_bytes // 256 or not self._was_trimmed_lately():
            with contextlib.suppress(OSError):
                (self._directory / ".trimmed").touch(0o600)
                trim_folder(self._directory, self._limit_bytes)

    def _write(self, key: str, parts: Iterable[bytes | memoryview]) -> None:
        checksum = xxhash.xxh3_128(key.encode())
        handle, name = tempfile.mkstemp(dir=self._directory)
        try:
            with os.fdopen(handle, "wb") as file:
                for part in parts:
                    checksum.update(part)
                    file.write(part)
                file.write(checksum.digest())
            Path(name).replace(self._directory / key)
        finally:
            Path(name).unlink(missing_ok=True)

    def _was_trimmed_lately(self) -> bool:
        try:
            trimmed = (self._directory / ".trimmed").stat().st_mtime
        except OSError:
            return False
        return abs(time.time() - trimmed) < _TRIM_SECONDS

    def _claim_directory(self) -> bool:
        """What is in it gets executed, so nobody else may be able to write there."""
        if self._directory.is_relative_to("~"):
            # The user has no home, and this would be made in the working folder.
            return False
        try:
            self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = self._directory.stat()
        except OSError:
            return False
        shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        return status.st_uid == os.geteuid() and not shared


def trim_folder(folder: Path, limit_bytes: int) -> None:
    """Keep the newest files that fit the limit."""
    entries = [(entry.stat(), entry.path) for entry in os.scandir(folder)]
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        limit_bytes -= status.st_size
        if limit_bytes < 0 and status.st_size:
            Path(path).unlink(missing_ok=True)


def _checksum(key: str, mapping: mmap.mmap, size: int) -> bytes:
    checksum = xxhash.xxh3_128(key.encode())
    hash_mapping(checksum.update, mapping, 0, size)
    return checksum.digest()
