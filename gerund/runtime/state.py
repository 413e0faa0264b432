"""Variables that graphs share by name and that keep their values between runs."""

import threading
from collections.abc import Mapping

from gerund.errors import Code, GerundError
from gerund.graph import Array, format_shape


class Variables:
    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        # Held for the whole run of a graph that uses variables.
        self.lock = threading.RLock()
        self._other_ranks: dict[int, Variables] = {}

    def of_rank(self, rank: int) -> "Variables":
        """The copies that another rank in this process keeps."""
        return self._other_ranks.setdefault(rank, Variables())

    def declare(self, initial: Mapping[str, Array]) -> None:
        """Create those that are new. If one clashes with an earlier type, create none."""
        with self.lock:
            for name, new in initial.items():
                old = self.arrays.get(name, new)
                if (old.dtype, old.shape) != (new.dtype, new.shape):
                    raise GerundError(
                        Code.INVALID_MODEL,
                        f"variable {name!r} is {old.dtype}{format_shape(old.shape)} in this "
                        f"session, but the graph declares {new.dtype}{format_shape(new.shape)}",
                    )
            for name, new in initial.items():
                if name not in self.arrays:
                    self.arrays[name] = new.copy()
