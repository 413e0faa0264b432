"""Constants rearranged for kernels, shared between the nodes that want the same arrangement."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from gerund.drivers.cpu import pages
from gerund.drivers.packings import Packing, packing_key
from gerund.graph import Array
from gerund.plan.tasks import ALIGNMENT

_CHUNK_BYTES = 32 << 20


class PackedConstants:
    """Copies lie one after another on huge pages, in the order that a run streams them."""

    def __init__(self, packings: list[Packing] | None = None) -> None:
        """What `packings` has is copied instead of made, and what is made is added to it."""
        self.nbytes = 0
        # The sources are held so that their addresses cannot come to mean other arrays.
        self._packed: dict[Hashable, tuple[Array, Sequence[Array]]] = {}
        self._packings = packings
        self._earlier = {packing_key(p.how, p.sources): p.result for p in packings or ()}
        self._free: Array = np.empty(0, np.uint8)

    def get(self, how: Hashable, sources: Sequence[Array], pack: Callable[[], Array]) -> Array:
        key = packing_key(how, sources)
        if key not in self._packed:
            arranged = self._earlier[key] if key in self._earlier else pack()
            copy = self._take(arranged.nbytes).view(arranged.dtype).reshape(arranged.shape)
            np.copyto(copy, arranged)
            self._packed[key] = copy, tuple(sources)
            if self._packings is not None and sources and key not in self._earlier:
                self._packings.append(Packing(how, tuple(sources), copy))
            for source in (*sources, arranged):
                pages.drop_mapped_pages(source)
        return self._packed[key][0]

    def drop_sources(self) -> None:
        """Reading one source maps some of its neighbours in again, so all go again at the end."""
        for sources in (self._earlier.values(), *(s for _, s in self._packed.values())):
            for source in sources:
                pages.drop_mapped_pages(source)

    def clear(self) -> None:
        self._packed.clear()
        self._free = np.empty(0, np.uint8)

    def _take(self, size: int) -> Array:
        if size > self._free.size:
            # A small model stays on small pages, which need no clearing of megabytes.
            is_small = self.nbytes + size < pages.HUGE_PAGE // 2
            if size > _CHUNK_BYTES // 2:
                self.nbytes += size
                return pages.allocate(size)
            self._free = pages.allocate(pages.HUGE_PAGE // 2 if is_small else _CHUNK_BYTES)
        self.nbytes += size
        taken, self._free = self._free[:size], self._free[size + -size % ALIGNMENT :]
        return taken
