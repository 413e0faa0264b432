"""Puts cut tensors together again, so that rank 0's watchers see one whole model."""

from collections.abc import Mapping, Sequence

import numpy as np

from gerund.drivers.contract import Driver
from gerund.graph import Array, Graph, Node, Value
from gerund.plan.segments import Segment
from gerund.runtime.cache import ReadyPlan
from gerund.runtime.debug.capture import Capture, Recorder
from gerund.runtime.debug.demand import Needs
from gerund.runtime.debug.instrument import TappedPrograms
from gerund.runtime.debug.statistics import measure
from gerund.runtime.probe import CallProbe, Run
from gerund.runtime.runner import GraphRunner


class PartCapture:
    """The probe on ranks other than 0, which copies the parts that rank 0 asks for."""

    def __init__(self, runner: GraphRunner, driver: Driver) -> None:
        self._runner, self._programs = runner, TappedPrograms(driver)
        self._values = {value.name: value for value in runner.graph.values()}
        self._needs = Needs()
        self._capture: Capture | None = None

    def watching(self, names: Sequence[str]) -> "PartCapture | None":
        """The probe for the next run, if that is to copy anything."""
        wanted = {self._values[name] for name in names}
        if wanted != self._needs.copies:
            self._programs.clear()
            self._needs = Needs(copies=wanted)
        return self if wanted else None

    def enter(self, graph: Graph, arrays: Mapping[Value, Array], run: Run) -> CallProbe:
        recorder = Recorder({self._runner: (None, self._needs)}, self._programs, lambda _: None)
        capture = recorder.enter(graph, arrays, run)
        if graph is self._runner.graph:
            self._capture = capture
        return capture

    def parts(self) -> dict[str, Array]:
        capture, self._capture = self._capture, None
        return {value.name: array for value, array in (capture.arrays if capture else {}).items()}


class Joiner:
    """Stands in for rank 0's recorder, and holds its capture back until the other parts arrive."""

    def __init__(self, recorder: Recorder, runner: GraphRunner, axes: Mapping[Value, int]) -> None:
        self._recorder, self._runner = recorder, runner
        self._needs = needs = recorder.needs_of(runner)
        self._axes = {
            v: axis for v, axis in axes.items() if v in needs.statistics or v in needs.copies
        }
        needs.copies.update(self._axes)
        self.names = [value.name for value in self._axes]
        self._capture: Capture | None = None

    def enter(self, graph: Graph, arrays: Mapping[Value, Array], run: Run) -> CallProbe:
        capture = self._recorder.enter(graph, arrays, run)
        if graph is not self._runner.graph:
            return capture
        self._capture = capture
        return _HeldBack(capture)

    def join(self, parts: Sequence[Mapping[str, Array]]) -> None:
        """`parts` has an entry for each rank. After a fault, some values are not among them."""
        if (capture := self._capture) is None:
            return
        for value, axis in self._axes.items():
            own = capture.arrays.pop(value, None)
            if own is not None and all(value.name in theirs for theirs in parts[1:]):
                pieces = [own, *(theirs[value.name] for theirs in parts[1:])]
                whole = capture.arrays[value] = np.concatenate(pieces, axis)
                capture.cuts[value] = axis, tuple(piece.shape[axis] for piece in pieces)
                if value in self._needs.statistics:
                    capture.statistics[value] = measure(whole)

    def leave(self, tripped: Sequence[str]) -> None:
        if self._capture:
            self._capture.run.tripped[:] = tripped
            self._capture.leave()


class _HeldBack:
    def __init__(self, capture: Capture) -> None:
        self._capture = capture

    def launch(self, segment: Segment, ready: ReadyPlan, slots: Sequence[Array]) -> Sequence[int]:
        return self._capture.launch(segment, ready, slots)

    def evaluated(self, node: Node, arrays: Mapping[Value, Array], started: float) -> None:
        self._capture.evaluated(node, arrays, started)

    def leave(self) -> None:
        pass
