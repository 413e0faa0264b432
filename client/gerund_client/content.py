"""The bytes of a `.gem` that is being uploaded, from a file or from memory."""

import bisect
import hashlib
import itertools
import os
from collections.abc import Sequence
from io import BufferedReader
from typing import Protocol

from gerund.wire.magic import CHECKSUM


class Content(Protocol):
    size: int

    def read(self, offset: int, size: int) -> bytes | memoryview: ...

    def checksum(self) -> str:
        """That of a whole `.gem` with this content, which a damaged one's header does not give."""


class FileContent:
    def __init__(self, file: BufferedReader) -> None:
        self._file = file
        self.size = os.fstat(file.fileno()).st_size

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset)

    def checksum(self) -> str:
        start = hashlib.sha256(self.read(0, CHECKSUM.start))
        self._file.seek(CHECKSUM.stop)
        return hashlib.file_digest(self._file, lambda: start).hexdigest()


class PiecedContent:
    """A `.gem` that is known to be whole."""

    def __init__(self, pieces: Sequence[memoryview]) -> None:
        self._pieces = pieces
        *self._starts, self.size = itertools.accumulate(map(len, pieces), initial=0)

    def read(self, offset: int, size: int) -> bytes | memoryview:
        first = bisect.bisect_right(self._starts, offset) - 1
        last = bisect.bisect_left(self._starts, offset + size)
        touched = zip(self._starts[first:last], self._pieces[first:last], strict=True)
        cuts = [piece[max(offset - start, 0) : offset + size - start] for start, piece in touched]
        return cuts[0] if len(cuts) == 1 else b"".join(cuts)

    def checksum(self) -> str:
        return self.read(0, CHECKSUM.stop)[CHECKSUM].hex()
