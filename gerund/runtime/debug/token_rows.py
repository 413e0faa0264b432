"""Shows each sequence of a decoder's shared run as if it had run alone.

There each token is a batch row, so a tensor of [tokens, 1, hidden] is cut into some of
[1, the sequence's tokens, hidden]. Pasts, masks and lengths are not real in such a run.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import cast

from gerund.graph import Dim, Value
from gerund.runtime.debug.capture import Capture, Recorder
from gerund.runtime.debug.demand import Needs
from gerund.runtime.debug.watchlist import Watchlist
from gerund.runtime.sharing import dependent_on_the_past

# Subscribers that skip steps come together in many ways.
_MOST_UNIONS = 32


class Split:
    """One shared run, which `recorder` watches for the recorders of its sequences."""

    def __init__(
        self,
        recorders: Sequence[Recorder | None],
        counts: Sequence[int],
        token_axes: Mapping[Value, int],
    ) -> None:
        self.recorder: Recorder | None = None
        self.captures: list[Capture] = []
        self._recorders, self._counts, self._token_axes = recorders, counts, token_axes

    def hand_out(self) -> None:
        """Give each sequence's recorder its part of the run."""
        for whole in self.captures:
            stops = accumulate(self._counts)
            for recorder, count, stop in zip(self._recorders, self._counts, stops, strict=True):
                if recorder:
                    arrays = {
                        value: array[stop - count : stop].swapaxes(0, self._token_axes[value])
                        for value, array in whole.arrays.items()
                    }
                    recorder.take_part_of(whole, arrays)
        # The recorder refers back to this list, and the copies should go at once.
        self.captures.clear()


class TokenRows:
    def __init__(self, watchlist: Watchlist) -> None:
        self._watchlist, self._runner = watchlist, watchlist.model.runner
        # Tapped programs are found by the identity of their needs, so these are kept.
        self._unions: dict[frozenset[Needs], Needs | None] = {}

    def split(self, recorders: Sequence[Recorder | None], counts: Sequence[int]) -> Split | None:
        """None if the recorders want something that only a run of one sequence has."""
        wanted = frozenset(recorder.needs_of(self._runner) for recorder in recorders if recorder)
        if not wanted:
            return Split((), (), {})
        if wanted not in self._unions:
            if len(self._unions) >= _MOST_UNIONS:
                del self._unions[next(iter(self._unions))]
            self._unions[wanted] = self._union(wanted)
        if (needs := self._unions[wanted]) is None:
            return None
        split, watchlist = Split(recorders, counts, self._token_axes), self._watchlist
        split.recorder = Recorder(
            {self._runner: (watchlist.scope, needs)},
            watchlist.programs,
            split.captures.append,
            next(filter(None, recorders)).most_bytes,
        )
        return split

    def _union(self, wanted: frozenset[Needs]) -> Needs | None:
        """Statistics are taken from each sequence's part of a copy."""
        values = {value for needs in wanted for value in needs.copies | needs.statistics}
        values = {value for value in values if value.constant is None}
        if self._runner.subgraphs or any(needs.scratch for needs in wanted):
            return None
        if not values <= self._token_axes.keys():
            return None
        timing = any(needs.timing for needs in wanted)
        return Needs(copies=values, timing=timing, provenances=next(iter(wanted)).provenances)

    @cached_property
    def _token_axes(self) -> dict[Value, int]:
        """The values that can be cut, each with the axis that one sequence has its tokens on."""
        graph = self._runner.graph
        tokens = next(value for value in graph.inputs if value.name == "input_ids")
        if tokens.rank != 2:
            return {}
        batch, length = cast(Sequence[Dim], tokens.shape)
        unreal, axes = dependent_on_the_past(graph), {}
        for value in graph.values():
            free = {i: dim for i, dim in enumerate(value.shape or ()) if not isinstance(dim, int)}
            is_by_token = [*free.values()] in ([batch, length], [batch * length])
            if is_by_token and 0 in free and value not in unreal:
                axes[value] = max(free)
        return axes
