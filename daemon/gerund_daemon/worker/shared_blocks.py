"""Clients' shared memory, as the worker maps it."""

import fcntl
import math
import mmap
import os
from collections.abc import Sequence

import numpy as np

from gerund.errors import Code, GerundError
from gerund.graph import Array, DType
from gerund.graph.dtypes import FLOAT_TYPES
from gerund.wire.codec import Fields
from gerund.wire.link import OpenFile
from gerund.wire.tensors import SHARED_BYTES, aligned, describe

_MAX_MAPPINGS = 128


class Mappings:
    """The latest files used. Mapping one afresh costs a page fault per page."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._bytes: dict[tuple[int, int, int], Array] = {}

    def get(self, session: int, files: Sequence[OpenFile], index: int) -> Array:
        if type(index) is not int or not 0 <= index < len(files):
            raise GerundError(Code.INVALID_ARGUMENT, f"the request came with no file {index!r}")
        fd = files[index].fd
        status = os.fstat(fd)
        key = (session, status.st_dev, status.st_ino)
        mapped = self._bytes.pop(key, None)
        if mapped is None or len(mapped) != status.st_size:
            mapped = _map(fd)
            self._make_room(len(mapped))
        self._bytes[key] = mapped
        return mapped

    def release(self, session: int) -> None:
        self._bytes = {key: mapped for key, mapped in self._bytes.items() if key[0] != session}

    def clear(self) -> None:
        self._bytes.clear()

    def _make_room(self, size: int) -> None:
        while self._bytes and (
            len(self._bytes) >= _MAX_MAPPINGS
            or size + sum(map(len, self._bytes.values())) > self._max_bytes
        ):
            del self._bytes[next(iter(self._bytes))]


def _map(fd: int) -> Array:
    try:
        # Touching a page that its owner had cut off would kill the worker with SIGBUS.
        if not fcntl.fcntl(fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
            raise ValueError("it can still shrink")
        return np.frombuffer(mmap.mmap(fd, 0), np.uint8)
    except (OSError, ValueError) as error:
        raise GerundError(
            Code.INVALID_ARGUMENT,
            f"shared memory must be a writable memfd sealed with F_SEAL_SHRINK: {error}",
        ) from None


class OutputFile:
    """Places one request's large outputs in the file that the client offered, while they fit."""

    def __init__(self, index: int, memory: Array) -> None:
        self._index = index
        self._memory = memory
        self._end = 0
        self._placed: dict[str, tuple[Array, int]] = {}

    def allocate(self, name: str, dtype: DType, shape: tuple[int, ...]) -> Array:
        # Later kernels may use an integer output as indices, so the client must not reach it.
        placed = self._place(name, dtype, shape) if dtype in FLOAT_TYPES else None
        return np.empty(shape, dtype) if placed is None else placed

    def describe(self, name: str, array: Array) -> Fields | None:
        """Where the output lies, copied there if need be; None if it must travel inline."""
        if name not in self._placed or self._placed[name][0] is not array:
            placed = self._place(name, array.dtype, array.shape)
            if placed is None:
                return None
            np.copyto(placed, array)
        return describe(array, self._placed[name][1]) | {"file": self._index}

    def _place(self, name: str, dtype: DType, shape: tuple[int, ...]) -> Array | None:
        size = dtype.itemsize * math.prod(shape)
        if dtype.hasobject or size < SHARED_BYTES or self._end + size > len(self._memory):
            return None
        array: Array = np.ndarray(shape, dtype, self._memory, self._end)
        self._placed[name] = (array, self._end)
        self._end += aligned(size)
        return array
