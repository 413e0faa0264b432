"""Gives a run's attention nodes the buffers that they append keys and values to."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from gerund.drivers.cpu.pages import address_of
from gerund.drivers.kv_buffer import Header, KvBuffer
from gerund.graph import Array, DType
from gerund.graph.dtypes import INT64
from gerund.plan.tasks import Sizes

_SMALLEST_GROWTH = 64


def roomy(length: int) -> int:
    """A capacity for that many positions: 64, 128, 192, 256, 384, 512, 768, 1024 and so on.

    Growing by a share of the length keeps the copying for each position constant.
    """
    step = max(_SMALLEST_GROWTH, 1 << length.bit_length() >> 2)
    return (length // step + 1) * step


class KvCaches:
    """For one run. A past that is a prefix of a `lent` buffer grows in place; others are copied.

    The run writes only beyond the length of such a past, so a run that fails changes nothing.
    New buffers get spare capacity, as far as `spare_bytes` go.
    """

    def __init__(self, lent: Iterable[KvBuffer] = (), spare_bytes: int = 0) -> None:
        # Both by the identity of the allocation, which every view of it has as its `base`.
        self._lent = {id(buffer.elements.base): buffer for buffer in lent}
        self._written: dict[int, KvBuffer] = {}
        self._spare_bytes = spare_bytes
        # By name, the buffer of each output that is a prefix of one.
        self.buffers: dict[str, KvBuffer] = {}

    def extend(self, past: Array, shape: Sizes) -> Array:
        """The array of that shape for a node's `present` output. It begins with `past`."""
        # Taken out, since a second node with the same past must not append in the same place.
        buffer = self._lent.pop(id(past.base), None)
        if buffer and shape[2] <= buffer.capacity and buffer.begins_with(past):
            buffer.header[Header.SETTLED] = past.shape[2]
        else:
            buffer = KvBuffer.holding(past, self._capacity(shape, past.itemsize))
        self._written[id(buffer.elements.base)] = buffer
        return buffer.prefix(shape[2])

    def claim(self, name: str, result: Array) -> bool:
        """Whether a result needs no copy, being a cache of this run that no other output has."""
        buffer = self._written.pop(id(result.base), None) if self._written else None
        if buffer and buffer.begins_with(result):
            self.buffers[name] = buffer
        return name in self.buffers

    def _capacity(self, shape: Sizes, itemsize: int) -> int:
        length, position_bytes = shape[2], math.prod((*shape[:2], shape[3], itemsize))
        spare = min(roomy(length) - length, self._spare_bytes // max(1, position_bytes))
        self._spare_bytes -= spare * position_bytes
        return length + spare


class SharedCaches(KvCaches):
    """For runs in which each batch row is one token of some sequence, with that one's cache.

    The run is given the empty `pasts`. Its presents hold no elements, only a header that leads
    the kernels to two tables, which the caller fills first. The caller also sees to the room.
    """

    def __init__(self, pasts: Sequence[tuple[Sizes, DType]]) -> None:
        super().__init__()
        rows = pasts[0][0][0]
        self.pasts = [np.empty(shape, dtype) for shape, dtype in pasts]
        # For each row: the number of its sequence, and its position there.
        self.tokens: Array = np.zeros((rows, 2), INT64)
        # For each past and sequence: `KvBuffer.address`.
        self.sequences: Array = np.zeros((len(pasts), rows), INT64)
        self._presents = {}
        for past, addresses in zip(self.pasts, self.sequences, strict=True):
            buffer = KvBuffer((1, 1, 1, 1), past.dtype)
            buffer.header[Header.TOKENS] = address_of(self.tokens)
            buffer.header[Header.SEQUENCES] = address_of(addresses)
            shape = (*past.shape[:2], 1, past.shape[3])
            self._presents[id(past)] = np.broadcast_to(buffer.elements, shape)

    def extend(self, past: Array, shape: Sizes) -> Array:
        return self._presents[id(past)]
