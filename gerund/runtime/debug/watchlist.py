"""Who watches a loaded model, and what."""

import contextlib
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping

from gerund.errors import Code, GerundError
from gerund.graph import Array
from gerund.plan.tasks import KernelTask
from gerund.runtime.api import LoadOptions
from gerund.runtime.debug.capture import Capture, Recorder
from gerund.runtime.debug.demand import Demand, Watcher
from gerund.runtime.debug.instrument import TappedPrograms
from gerund.runtime.debug.matching import Match, match
from gerund.runtime.debug.native import NativeReplay
from gerund.runtime.debug.readout import Delivery, read_out
from gerund.runtime.debug.scope import Scope
from gerund.runtime.model import LoadedModel
from gerund.wire.records import Record
from gerund.wire.selection import Selection

# Watchers that skip steps come together in many ways.
_MOST_GROUPS = 32
# A call's copies may take this part of the model's memory limit: looking must not end a run.
_PART_OF_MEMORY = 4


class Group:
    """The watchers of one step."""

    def __init__(
        self, root: Scope, watchers: Mapping[Hashable, Watcher], options: LoadOptions
    ) -> None:
        self._demands = {scope: Demand(scope, watchers) for scope in root.family()}
        self.needs = {scope.runner: (scope, d.needs) for scope, d in self._demands.items()}
        self._root, self._native = root, NativeReplay(root, self._demands[root], options)

    def close(self) -> None:
        """It can still read captures out, in numpy."""
        self._native.close()

    def wants(self, capture: Capture) -> bool:
        assert capture.scope
        return bool(self._demands[capture.scope].stops)

    def read_out(self, capture: Capture) -> Iterator[Delivery]:
        assert capture.scope
        is_root, started = capture.scope is self._root, time.thread_time()
        native = self._native.run(capture) if is_root else None
        yield from read_out(capture, self._demands[capture.scope], native)
        if is_root and not native:
            self._native.note_numpy_time(time.thread_time() - started)


class Watchlist:
    """For the one thread that runs the model."""

    def __init__(self, model: LoadedModel) -> None:
        self.model = model
        # Of the model and of its fallback, once a request has run on that.
        self._own = self._other = _scope_and_programs(model)
        self.scope, self.programs = self._own
        self._watchers: dict[Hashable, Watcher] = {}
        self._groups: dict[tuple[Hashable, ...], Group] = {}

    @property
    def own_scope(self) -> Scope:
        """That of the model, even if its fallback served the last request."""
        return self._own[0]

    def turn_to(self, inputs: Mapping[str, Array]) -> None:
        """Look from now on at the graph that runs this request: the model's or its fallback's."""
        serving = self.model.serving(inputs)
        if serving.runner is self.scope.runner:
            return
        if serving is not self.model and serving.runner is not self._other[0].runner:
            self._other = _scope_and_programs(serving)
        self.programs.clear()
        self.scope, self.programs = self._own if serving is self.model else self._other
        self._drop_groups()
        for key, watcher in self._watchers.items():
            matches = {}
            # A selection may name a value that only the other graph can show.
            with contextlib.suppress(GerundError):
                matches = self._match(watcher.selection, strict=False)
            self._watchers[key] = Watcher(watcher.selection, matches)

    def _match(self, selection: Selection, *, strict: bool) -> dict[Scope, Match]:
        return {} if selection.profile else match(self.scope, selection, strict=strict)

    def add(self, key: Hashable, selection: Selection, *, strict: bool = True) -> None:
        matches = self._match(selection, strict=strict)
        self.remove(key)
        self._watchers[key] = Watcher(selection, matches)

    def remove(self, key: Hashable) -> None:
        if self._watchers.pop(key, None):
            self._drop_groups()
            self.programs.clear()

    def _drop_groups(self) -> None:
        while self._groups:
            self._groups.popitem()[1].close()

    def group(self, keys: Iterable[Hashable]) -> Group:
        members = tuple(keys)
        if members not in self._groups:
            if len(self._groups) >= _MOST_GROUPS:
                self._groups.pop(next(iter(self._groups))).close()
            watchers = {key: self._watchers[key] for key in members}
            self._groups[members] = Group(self.scope, watchers, self.model.options)
        return self._groups[members]

    def recorder(self, group: Group, finished: Callable[[Capture], None]) -> Recorder:
        most_bytes = self.model.device.memory_limit // _PART_OF_MEMORY
        return Recorder(group.needs, self.programs, finished, most_bytes)

    def covers(self, key: Hashable, op_name: str) -> bool:
        matches = self._watchers[key].matches.values()
        return any(site.node.name == op_name for found in matches for site in found.sites)

    def count(self, key: Hashable, capture: Capture) -> int:
        """How many records the watcher gets from this call, whether it was captured or not."""
        assert capture.scope
        sites, scratch = self._watchers[key].matches.get(capture.scope, ((), ()))
        tasks = (task for plan in capture.plans for task in plan.tasks) if scratch else ()
        buffers = (t for t in tasks if isinstance(t, KernelTask) and t.scratch)
        return len(sites) + sum(task.name in scratch for task in buffers)


def _scope_and_programs(model: LoadedModel) -> tuple[Scope, TappedPrograms]:
    return Scope.of_model(model.compiled.source, model.runner), TappedPrograms(model.device.driver)


def dump_run(
    model: LoadedModel,
    inputs: Mapping[str, Array],
    selection: Selection,
    seed: int = 0,
    variables: Mapping[str, Array] | None = None,
) -> Iterator[Record]:
    """Run the model once in this process. Hidden values are recomputed as they are asked for."""
    watchlist = Watchlist(model)
    watchlist.turn_to(inputs)
    watchlist.add(None, selection)
    group = watchlist.group([None])
    captures: list[Capture] = []
    try:
        model.run(
            inputs, seed=seed, probe=watchlist.recorder(group, captures.append), variables=variables
        )
    finally:
        watchlist.remove(None)
    if not all(capture.is_whole for capture in captures):
        raise GerundError(
            Code.RESOURCE_EXHAUSTED,
            "these tensors do not fit in memory at once; use a smaller input",
        )
    return (record for capture in captures for record, _ in group.read_out(capture) if record)
