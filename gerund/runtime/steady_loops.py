"""Runs the remaining passes of a small Loop or Scan body without leaving the driver between them.

If the body is one plan and its state keeps its shape, passes differ only in where their tensors
lie. So each tensor gets a stack with a row for each pass, and a state's input is the row before
its output.
"""

import time
from collections.abc import Sequence

import numpy as np

from gerund.drivers.contract import TaskFault
from gerund.drivers.stacks import StackedProgram
from gerund.graph import Array, Graph, Value
from gerund.ops.core.control import Remainder
from gerund.plan.layouts import to_physical
from gerund.plan.segments import Segment
from gerund.runtime.cache import ReadyPlan
from gerund.runtime.device import Device
from gerund.runtime.probe import Run, RunFault

# Setting up costs as much as a few ordinary passes.
_FEWEST_PASSES = 4
# Stacks stay in the cache. A body with larger tensors gains nothing here.
_STACK_BYTES = 256 * 1024
_FIRST_HEIGHT = 32
# Stacks grow only while they take less than this, so that a run can still be ended promptly.
_SECONDS_PER_STACK = 0.002


def finish_loop(
    graph: Graph, segment: Segment, device: Device, run: Run, rest: Remainder
) -> list[Array] | None:
    """As `Hurry` says, for a lowered body that is this one segment."""
    if rest.limit is not None and rest.limit < _FEWEST_PASSES:
        return None
    arrays = dict(zip(graph.inputs, rest.inputs, strict=True))
    changing = graph.inputs[: rest.carried.stop + len(rest.scanned)]
    if any(key in changing for key in segment.keys):
        return None
    ready = device.plan(segment, [arrays[value].shape for value in segment.inputs], arrays)
    if not (isinstance(ready.program, StackedProgram) and ready.program.takes_stacks):
        return None
    loop = _SteadyLoop(graph, ready, rest)
    return loop.finish(ready.program, run) if loop.is_steady else None


class _SteadyLoop:
    def __init__(self, graph: Graph, ready: ReadyPlan, rest: Remainder) -> None:
        self._ready, self._rest, self._inputs = ready, rest, graph.inputs
        self._arrays = {
            v: to_physical(x, None) for v, x in zip(graph.inputs, rest.inputs, strict=True)
        }
        self._buffers = dict(zip(ready.segment.outputs, ready.outputs, strict=True))
        # The value that each slot is bound to.
        self._slots = [*ready.segment.inputs, *ready.plan.fresh]
        outputs, carried = list(graph.outputs.values()), len(rest.carried)
        self._carried = list(zip((graph.inputs[i] for i in rest.carried), outputs, strict=False))
        self._collected = outputs[carried:]
        scanned = sum(x[0].nbytes for x in rest.scanned)
        self._tallest = _STACK_BYTES // max(scanned + sum(b.nbytes for b in ready.fresh), 1)

    @property
    def is_steady(self) -> bool:
        for state, output in self._carried:
            source = self._source(output)
            if source is not None and source is not state and source not in self._ready.plan.fresh:
                return False
            if output in self._buffers and self._buffers[output].shape != self._arrays[state].shape:
                return False
        return self._tallest >= _FEWEST_PASSES and all(
            buffer.data is None for buffer in self._ready.outputs
        )

    def _source(self, output: Value) -> Value | None:
        """The input or the fresh slot whose bytes an output is. None for a constant."""
        if output in self._buffers:
            buffer = self._buffers[output]
            return self._slots[buffer.slot] if buffer.data is None else None
        return output if output.constant is None else None

    def finish(self, program: StackedProgram, run: Run) -> list[Array]:
        rest, plan = self._rest, self._ready.plan
        blocks: list[list[Array]] = [[] for _ in self._collected]
        done, height = 0, min(_FIRST_HEIGHT, self._tallest)
        condition = self._source(self._carried[0][1]) if rest.is_conditional else None
        while done != rest.limit and (
            not rest.is_conditional or self._arrays[self._inputs[1]].item()
        ):
            if run.checkpoint:
                run.checkpoint()
            started = time.monotonic()
            height = height if rest.limit is None else min(height, rest.limit - done)
            stacks = self._stacks(done, height)
            going = stacks[condition] if condition and condition in plan.fresh else None
            try:
                passes, tripped = program.launch_stacks(
                    [stacks[v] for v in self._slots], height, going
                )
            except TaskFault as fault:
                raise RunFault(fault, plan.tasks[fault.position].name) from fault
            run.note_tripped(plan, tripped)
            for state, output in self._carried:
                self._arrays[state] = self._rows(stacks, output, passes)[-1, ...]
            for block, output in zip(blocks, self._collected, strict=True):
                block.append(self._rows(stacks, output, passes))
            done += passes
            if time.monotonic() - started < _SECONDS_PER_STACK:
                height = min(4 * height, self._tallest)
        return [self._arrays[state] for state, _ in self._carried] + list(
            map(np.concatenate, blocks)
        )

    def _stacks(self, done: int, height: int) -> dict[Value, Array]:
        """For the next passes. A stack of one row serves them all."""
        rest, ready = self._rest, self._ready
        stacks = {value: array[None] for value, array in self._arrays.items()}
        if rest.counter is not None:
            counts = np.arange(rest.counter + done, rest.counter + done + height)
            stacks[self._inputs[0]] = counts.reshape(height, *rest.inputs[0].shape)
        for value, x in zip(self._inputs[rest.carried.stop :], rest.scanned, strict=False):
            stacks[value] = to_physical(x[done : done + height], None)
        histories = {}
        for value, buffer in zip(ready.plan.fresh, ready.fresh, strict=True):
            histories[value] = np.empty((height + 1, *buffer.shape), buffer.dtype)
            stacks[value] = histories[value][1:]
        for state, output in self._carried:
            if (source := self._source(output)) in histories:
                stacks[state] = histories[source][:-1].reshape(height, *self._arrays[state].shape)
                stacks[state][0] = self._arrays[state]
        return stacks

    def _rows(self, stacks: dict[Value, Array], output: Value, passes: int) -> Array:
        source = self._source(output)
        rows = np.asarray(output.constant)[None] if source is None else stacks[source][:passes]
        shape: Sequence[int] = (
            self._buffers[output].shape if output in self._buffers else rows.shape[1:]
        )
        return np.broadcast_to(rows.reshape(len(rows), *shape), (passes, *shape))
