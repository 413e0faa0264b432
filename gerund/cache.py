"""Object code on disk. The cache only saves time, so no trouble with it is an error."""

import contextlib
import hashlib
import os
import stat
import tempfile
import time
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_LIMIT_BYTES = 256 << 20
_TRIM_SECONDS = 600


def default_directory() -> Path:
    if chosen := os.environ.get("GERUND_CACHE_DIR"):
        return Path(chosen) / "kernels"
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(base) / "gerund" / "kernels"


class ObjectCache:
    """A file per key, holding a checksum of key and code, then the code."""

    def __init__(self, directory: Path, limit_bytes: int = _LIMIT_BYTES) -> None:
        self._directory = directory
        self._limit_bytes = limit_bytes
        self._usable = self._claim_directory()

    def get(self, key: str) -> bytes | None:
        if not self._usable:
            return None
        try:
            with (self._directory / key).open("rb") as file:
                # Whoever can write to a parent folder could have swapped ours since the check.
                if os.fstat(file.fileno()).st_uid != os.geteuid():
                    return None
                entry = file.read()
        except OSError:
            return None
        code = entry[_CHECKSUM_BYTES:]
        return code if entry[:_CHECKSUM_BYTES] == _checksum(key, code) else None

    def put(self, key: str, code: bytes) -> None:
        if not self._usable:
            return
        with contextlib.suppress(OSError):
            handle, name = tempfile.mkstemp(dir=self._directory)
            try:
                with os.fdopen(handle, "wb") as file:
                    file.write(_checksum(key, code) + code)
                Path(name).replace(self._directory / key)
            finally:
                Path(name).unlink(missing_ok=True)

    def trim(self) -> None:
        """Drop the oldest entries past the size limit, unless some process did so lately."""
        stamp = self._directory / ".trimmed"
        with contextlib.suppress(OSError):
            is_recent = stamp.exists() and abs(time.time() - stamp.stat().st_mtime) < _TRIM_SECONDS
            if is_recent or not self._usable:
                return
            stamp.touch(0o600)
            entries = [(entry.stat(), entry.path) for entry in os.scandir(self._directory)]
            room = self._limit_bytes
            for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
                room -= status.st_size
                if room < 0:
                    Path(path).unlink()

    def _claim_directory(self) -> bool:
        """What is in it gets executed, so nobody else may be able to write there."""
        try:
            self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = self._directory.stat()
        except OSError:
            return False
        shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        return status.st_uid == os.geteuid() and not shared


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()
