"""What a client knows of a `.gem` without the engine's imports, which it may not need."""

import os
from pathlib import Path

MAGIC = b"\x89GEM\r\n\x1a\n"
# Where the SHA-256 of all the file's other bytes lies.
CHECKSUM = slice(32, 64)
# Uploading a smaller file is quicker than asking whether the daemon already has it.
SMALLEST_REUSED_BYTES = 8 << 20


def is_gem(path: str | os.PathLike[str]) -> bool:
    """Whether the file starts as a `.gem` does; False if it cannot be read."""
    try:
        with Path(path).open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False
