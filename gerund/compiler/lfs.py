"""A clone made without Git LFS has a few lines of text in the place of each large file."""

from contextlib import suppress
from pathlib import Path

from gerund.errors import Code, GerundError

# From the format's specification.
_START, _MOST_BYTES = b"version https://git-lfs.github.com/spec/", 1024


def refuse_lfs_pointer(path: Path) -> None:
    """A file that cannot be read is left to its reader, which says why."""
    with suppress(OSError):
        is_small = path.is_file() and path.stat().st_size < _MOST_BYTES
        if is_small and path.read_bytes().startswith(_START):
            raise GerundError(
                Code.INVALID_MODEL,
                f"{str(path)!r} is only a Git LFS pointer; install git-lfs, and run "
                "`git lfs install && git lfs pull` in its repository",
            )
