"""Runs a decoder's next shared step in the slots of the one before.

A decoder has two caches for each layer. Checking and binding them all anew would take a fifth of a
small model's step, since its weights drive the interpreter out of the processor's caches.
"""

import operator
from collections.abc import Collection, Mapping
from itertools import compress

import numpy as np

from gerund.graph import Array, Value
from gerund.plan.layouts import to_physical
from gerund.plan.segments import Segment
from gerund.runtime.device import Device
from gerund.runtime.kv_caches import SharedCaches
from gerund.runtime.probe import Run
from gerund.runtime.runner import GraphRunner, launch


def is_repeatable(runner: GraphRunner) -> bool:
    """Whether a run is one launch, which itself writes every output."""
    segment = runner.stages[0] if len(runner.stages) == 1 else None
    return (
        isinstance(segment, Segment)
        and not (runner.variables or runner.unseen)
        and all(v in segment.outputs and v.layout is None for v in runner.graph.outputs.values())
    )


class Repeat:
    """Made after a run with these caches has succeeded. `names` are the inputs that it gave."""

    def __init__(
        self,
        runner: GraphRunner,
        device: Device,
        names: list[str],
        inputs: dict[Value, Array],
        caches: SharedCaches,
    ) -> None:
        (segment,) = runner.stages
        assert isinstance(segment, Segment)
        self._graph, self._segment, self._device = runner.graph, segment, device
        self._caches, self._names, self._arrays = caches, names, inputs
        pasts = {past.name for past in runner.pasts.values()}
        by_name = {value.name: array for value, array in inputs.items()}
        self._is_past = [name in pasts for name in names]
        self._pasts = [by_name[name] for name in names if name in pasts]
        self._slots = [self._arrays[value] for value in segment.inputs]
        self._shapes = [array.shape for array in self._slots]
        slots = {value: slot for slot, value in enumerate(segment.inputs)}
        others = set(names) - pasts
        # The other inputs, each with its slot if the plan reads it.
        self._tokens = [(v, slots.get(v)) for v in runner.graph.inputs if v.name in others]
        self._ready = ready = device.plan(segment, self._shapes, self._arrays)
        self._fresh, self._made = ready.fresh, {}
        for value, buffer in zip(ready.plan.fresh, ready.fresh, strict=True):
            if value in runner.pasts:
                self._slots.append(caches.extend(self._arrays[runner.pasts[value]], buffer.shape))
            else:
                self._made[value] = buffer
                self._slots.append(np.empty(0))

    def take(self, inputs: Mapping[str, Array], outputs: Collection[str], caches: object) -> bool:
        """Adopt these inputs if they differ only in their elements, and no output is a cache."""
        named = self._graph.outputs
        if not (
            caches is self._caches
            and list(inputs) == self._names
            and all(map(operator.is_, compress(inputs.values(), self._is_past), self._pasts))
            and all(named.get(name) in self._made for name in outputs)
        ):
            return False
        for value, _ in self._tokens:
            new, old = inputs[value.name], self._arrays[value]
            if type(new) is not np.ndarray or (new.dtype, new.shape) != (old.dtype, old.shape):
                return False
            self._arrays[value] = new
        # Another request may have fitted the plan to other sizes meanwhile.
        return self._device.plan(self._segment, self._shapes, self._arrays).fresh is self._fresh

    def run(self, outputs: Collection[str], run: Run) -> dict[str, Array]:
        slots = self._slots.copy()
        for value, slot in self._tokens:
            if slot is not None:
                slots[slot] = to_physical(self._arrays[value], value.layout)
        for buffer in self._made.values():
            slots[buffer.slot] = np.empty(buffer.shape, buffer.dtype)
        probe = run.probe.enter(self._graph, self._arrays, run) if run.probe else None
        launch(self._segment, self._ready, slots, run, probe)
        if probe:
            probe.leave()
        return {name: slots[self._made[self._graph.outputs[name]].slot] for name in outputs}
