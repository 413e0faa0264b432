"""Large model files that were stored lately, so that loading one again needs no upload.

Writing a file and syncing it to disk takes longer than all the rest of a load. Each entry is a
hard link that is named by the file's checksum. Every method blocks on the disk, and none fails.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from gerund.cache import trim_folder
from gerund.wire.magic import SMALLEST_REUSED_BYTES


class RecentFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def remember(self, file: Path, checksum: str, limit_bytes: int) -> None:
        """`file` is on disk, and a worker has found it to match the checksum."""
        with suppress(OSError):
            if SMALLEST_REUSED_BYTES <= file.stat().st_size <= limit_bytes:
                self._folder.mkdir(mode=0o700, exist_ok=True)
                (self._folder / checksum).unlink(missing_ok=True)
                os.link(file, self._folder / checksum)
                os.utime(file)
                trim_folder(self._folder, limit_bytes)

    def reuse(self, checksum: str, size: int, file: Path) -> bool:
        """Whether `file` could be made as a link to an entry. The entry may be damaged."""
        with suppress(OSError):
            # A client's text is looked up among the names, and never becomes a path by itself.
            for entry in self._folder.iterdir():
                if entry.name == checksum and entry.stat().st_size == size:
                    os.link(entry, file)
                    return True
        return False

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
