"""Sealed memfds that carry large tensors. Reusing one saves a page fault per page."""

import fcntl
import mmap
import os
import threading
import weakref

import numpy as np

from gerund.wire.link import OpenFile
from gerund.wire.tensors import Array

_MOST_BLOCKS = 32
_SMALLEST = 1 << 20
_SEALS = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL


class SharedBlock:
    def __init__(self, size: int) -> None:
        self.file = OpenFile(os.memfd_create("gerund", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING))
        os.fchmod(self.file.fd, 0o600)
        os.ftruncate(self.file.fd, size)
        fcntl.fcntl(self.file.fd, fcntl.F_ADD_SEALS, _SEALS)
        self.size = size
        self._memory = mmap.mmap(self.file.fd, size)
        self._lease: weakref.ref[Array] | None = None

    @property
    def free(self) -> bool:
        return self._lease is None or self._lease() is None

    def lease(self) -> Array:
        """The bytes. The block is taken while this array or any view of it lives."""
        array = np.frombuffer(self._memory, np.uint8)
        self._lease = weakref.ref(array)
        return array


class BlockPool:
    def __init__(self) -> None:
        self._blocks: list[SharedBlock] = []
        self._lock = threading.Lock()
        self._pid = os.getpid()

    def take(self, size: int) -> tuple[SharedBlock, Array] | None:
        """None if the caller still holds arrays from every block, or none can be made."""
        with self._lock:
            if self._pid != os.getpid():
                self._blocks, self._pid = [], os.getpid()
            for block in self._blocks:
                if block.size >= size and block.free:
                    return block, block.lease()
            self._blocks = [block for block in self._blocks if not block.free]
            if len(self._blocks) >= _MOST_BLOCKS:
                return None
            try:
                # Pages cost nothing until they are touched, so leave room to grow.
                block = SharedBlock(max(1 << (2 * size - 1).bit_length(), _SMALLEST))
            except OSError:
                return None
            self._blocks.append(block)
            return block, block.lease()

    def retire(self, block: SharedBlock) -> None:
        """For a request that was given up: a worker may still read or write its memory."""
        with self._lock:
            if block in self._blocks:
                self._blocks.remove(block)
