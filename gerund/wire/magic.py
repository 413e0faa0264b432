"""Tells a `.gem` from other files without the engine's imports, which a client may not need."""

import os
from pathlib import Path

MAGIC = b"\x89GEM\r\n\x1a\n"


def is_gem(path: str | os.PathLike[str]) -> bool:
    """Whether the file starts as a `.gem` does; False if it cannot be read."""
    try:
        with Path(path).open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False
