"""What stays where a model runs, from one run to the next: variables and kept outputs."""

import secrets
import sys
import threading
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from gerund.drivers.kv_buffer import KvBuffer
from gerund.errors import Code, GerundError
from gerund.graph import Array, format_shape
from gerund.runtime.api import TensorSpec
from gerund.runtime.kv_caches import KvCaches
from gerund.wire.tensors import wire_size

# What a kept value costs besides its elements, so that empty ones count too.
_ENTRY_BYTES = 1024


class Variables:
    """Graphs share them by name."""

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


class _Kept(NamedTuple):
    array: Array
    # For a key/value cache: the buffer that `array` is a prefix of.
    buffer: KvBuffer | None = None

    @property
    def nbytes(self) -> int:
        return wire_size(self.buffer.elements if self.buffer else self.array) + _ENTRY_BYTES


# By the name of the input that each value will be.
_KeptSet: TypeAlias = dict[str, _Kept]


@dataclass(slots=True)
class KeepingCall:
    """A call with `keep` or `kept`, between `KeptValues.begin` and `KeptValues.commit`."""

    owner: Hashable
    token: str | None
    keep: Mapping[str, str]
    # What to run the model with: the caller's inputs, and the kept ones for the rest.
    inputs: dict[str, Array]
    caches: KvCaches
    # The outputs that go back to the caller, and those with the kept ones (None for all).
    returned: Sequence[str]
    computed: Sequence[str] | None


class KeptValues:
    """Outputs and inputs of one model that stay to be a later call's inputs.

    A token stands for each set, and is known only to the set's owner, such as a connection.
    Nothing changes before `commit`, so a call that fails can be repeated with the same token.
    """

    def __init__(
        self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], limit: int = sys.maxsize
    ) -> None:
        self.bytes = 0
        self._input_names = dict.fromkeys(spec.name for spec in inputs)
        self._output_names = dict.fromkeys(spec.name for spec in outputs)
        self._limit = limit
        # Each set with its size.
        self._owners: dict[Hashable, dict[str, tuple[_KeptSet, int]]] = {}

    def begin(
        self,
        owner: Hashable,
        token: str | None,
        keep: Mapping[str, str],
        inputs: Mapping[str, Array],
        outputs: Collection[str] | None,
    ) -> KeepingCall:
        """`keep` maps outputs, or inputs that stay as they are, to the inputs that they become."""
        unchanged = {name for name in keep if name not in self._output_names}
        expect_names(unchanged - self._input_names.keys(), self._output_names, "output")
        expect_names(keep.values(), self._input_names, "input")
        held = {} if token is None else self._find(owner, token)[0]
        lent = [kept.buffer for name, kept in held.items() if kept.buffer and name not in unchanged]
        # Half of what is free, which leaves some for the new positions and for other sequences.
        spare_bytes = (self._limit - self.bytes) // 2 if keep else 0
        if outputs is None:
            returned, computed = [name for name in self._output_names if name not in keep], None
        else:
            returned = list(outputs)
            computed = list(dict.fromkeys([*returned, *(n for n in keep if n not in unchanged)]))
        given = {name: kept.array for name, kept in held.items()} | dict(inputs)
        caches = KvCaches(lent, spare_bytes)
        return KeepingCall(owner, token, keep, given, caches, returned, computed)

    def commit(self, call: KeepingCall, outputs: Mapping[str, Array]) -> str | None:
        """Swap the set that the call used for the one it made, or fail and change nothing."""
        held, freed = ({}, 0) if call.token is None else self._find(call.owner, call.token)
        made: _KeptSet = {}
        for source, name in call.keep.items():
            if source in self._output_names:
                made[name] = _Kept(outputs[source], call.caches.buffers.get(source))
            elif source in held and held[source].array is call.inputs[source]:
                made[name] = held[source]
            elif source in call.inputs:
                # The caller's array, or its shared memory, may be overwritten after the call.
                made[name] = _Kept(np.array(call.inputs[source]))
        room = self._limit - self.bytes + freed
        if (size := sum([kept.nbytes for kept in made.values()])) > room:
            made = self._without_spare_capacity(made, room)
            size = sum(kept.nbytes for kept in made.values())
        if call.token is not None:
            self.release(call.owner, call.token)
        if not made:
            return None
        token = secrets.token_hex(8)
        self._owners.setdefault(call.owner, {})[token] = made, size
        self.bytes += size
        return token

    def release(self, owner: Hashable, token: str | None) -> None:
        """One set, or with no token all of the owner's."""
        sets = self._owners.get(owner, {})
        for key in list(sets) if token is None else [token]:
            self.bytes -= sets.pop(key, ({}, 0))[1]
        if not sets:
            self._owners.pop(owner, None)

    def _find(self, owner: Hashable, token: str) -> tuple[_KeptSet, int]:
        try:
            return self._owners[owner][token]
        except KeyError:
            raise GerundError(
                Code.NOT_FOUND,
                "the kept outputs are gone: they were used or released, the connection was "
                "replaced, or the model was reloaded or restarted; start the sequence again",
            ) from None

    def _without_spare_capacity(self, values: _KeptSet, room: int) -> _KeptSet:
        """A call is refused only for the values themselves, and not for our room to grow."""
        size = sum(_Kept(kept.array).nbytes for kept in values.values())
        if size > room:
            raise GerundError(
                Code.RESOURCE_EXHAUSTED,
                f"kept outputs would take {self._limit - room + size} bytes; "
                f"max_kept_bytes is {self._limit}",
            )
        return {n: _Kept(kept.array.copy()) if kept.buffer else kept for n, kept in values.items()}


def expect_names(names: Collection[object], known: Collection[str], kind: str) -> None:
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise GerundError(
                Code.INVALID_ARGUMENT,
                f"the model has no {kind} {name!r}; it has {', '.join(map(repr, known))}",
            )
