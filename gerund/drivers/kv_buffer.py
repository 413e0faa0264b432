"""The memory of a key/value cache, as the runtime allocates it and attention kernels read it."""

import math
from enum import IntEnum

import numpy as np

from gerund.drivers.cpu.pages import address_of
from gerund.graph import Array, DType
from gerund.plan.tasks import ALIGNMENT, Sizes

HEADER_WORDS = ALIGNMENT // 8


class Header(IntEnum):
    """The int64 words that lie right before a cache's first element."""

    # How many positions each head has room for.
    CAPACITY = 0
    # The positions below this were there before the step. A kernel that pads leaves them alone.
    SETTLED = 1
    # Zero, unless sequences share the step. Then each batch row is one token, and this is the
    # address of two int64 for each: the number of its sequence, and its position there.
    TOKENS = 2
    # With `TOKENS`: the address of one int64 for each sequence, the address of its own cache.
    SEQUENCES = 3


class KvBuffer:
    """Keys or values as [batch, head, capacity, feature]. Nothing clears unused positions."""

    __slots__ = ("_latest", "address", "elements", "header")

    def __init__(self, shape: Sizes, dtype: DType) -> None:
        size = math.prod(shape) * dtype.itemsize
        memory = np.empty(size + 2 * ALIGNMENT, np.uint8)
        start = -address_of(memory) % ALIGNMENT
        self.header: Array = np.ndarray(HEADER_WORDS, np.int64, memory, start)
        self.header[:] = 0
        self.header[Header.CAPACITY] = shape[2]
        self.elements: Array = np.ndarray(shape, dtype, memory, start + ALIGNMENT)
        self.address = address_of(self.elements)
        self._latest = self.elements

    @staticmethod
    def holding(past: Array, capacity: int) -> "KvBuffer":
        """A new buffer that begins with a copy of `past`."""
        batch, heads, length, features = past.shape
        buffer = KvBuffer((batch, heads, capacity, features), past.dtype)
        buffer.elements[:, :, :length] = past
        return buffer

    @property
    def capacity(self) -> int:
        return int(self.elements.shape[2])

    def prefix(self, length: int) -> Array:
        """A view of the first positions."""
        self._latest = self.elements[:, :, :length]
        return self._latest

    def begins_with(self, array: Array) -> bool:
        """Whether `array` is a `prefix` of this buffer."""
        own = self.elements
        return array is self._latest or (
            array.strides == own.strides
            and array.shape[:2] == own.shape[:2]
            and array.shape[3] == own.shape[3]
            and address_of(array) == self.address
        )
