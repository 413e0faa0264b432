"""Runs one graph, stage by stage: the model's own, or a subgraph of If, Loop or Scan."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gerund.drivers.contract import TaskFault
from gerund.drivers.guard import NumpyGuard, is_alarming
from gerund.errors import Code, GerundError
from gerund.graph import Array, DType, Graph, Node, Value
from gerund.graph.containers import is_container
from gerund.graph.dtypes import FLOAT_TYPES
from gerund.lower.caches import pasts_of
from gerund.ops import evaluate
from gerund.ops.core.control import Remainder, is_control_flow, run_control_flow
from gerund.ops.core.evaluation import OPERAND_ERRORS
from gerund.plan.layouts import physical_shape, to_logical, to_physical
from gerund.plan.segments import Segment, split
from gerund.plan.tasks import Sizes
from gerund.runtime.api import Allocate
from gerund.runtime.cache import ReadyPlan
from gerund.runtime.device import Device, computes
from gerund.runtime.probe import CallProbe, Run, RunFault
from gerund.runtime.steady_loops import finish_loop


class GraphRunner:
    def __init__(self, graph: Graph, device: Device, fuse: bool) -> None:
        self.graph = device.preparation.lower(graph, device.driver, fuse=fuse)
        self.stages = split(self.graph)
        self.subgraphs = {
            subgraph: GraphRunner(subgraph, device, fuse)
            for stage in self.stages
            if isinstance(stage, Node) and is_control_flow(stage)
            for subgraph in stage.subgraphs
        }
        self.variables = [node for node in self.graph.nodes() if node.op_type == "Variable"]
        self.pasts = pasts_of(self.graph)
        # Their slots are views of buffers with spare capacity, so they are not made dense.
        self._in_place = frozenset(self.pasts.values())
        self._device = device
        self._schedule = list(
            zip(self.stages, _finished_values(self.graph, self.stages), strict=True)
        )
        # The inputs in which no task would note a NaN or Inf.
        self.unseen = [
            v
            for v in self.graph.inputs
            if device.guard and v.dtype in FLOAT_TYPES and _is_unseen(self.graph, v)
        ]

    def bad_inputs(self, inputs: Sequence[Array]) -> list[str]:
        """Those that hold NaN or Inf which no task would note."""
        if not self.unseen:
            return []
        position = self.graph.inputs.index
        return [v.name for v in self.unseen if is_alarming(inputs[position(v)], v)]

    def family(self) -> list[GraphRunner]:
        """This runner and those of all nested subgraphs."""
        return [self, *(inner for child in self.subgraphs.values() for inner in child.family())]

    def call(
        self, inputs: Sequence[Array], run: Run, places: Mapping[Value, Place] | None = None
    ) -> dict[str, Array]:
        """The outputs by name, in order. They may share memory with anything but the arena."""
        arrays = dict(zip(self.graph.inputs, inputs, strict=True))
        for node in self.variables:
            arrays[node.output] = run.variables[node.attrs["variable"]]
        probe = run.probe.enter(self.graph, arrays, run) if run.probe else None
        for stage, finished in self._schedule:
            if isinstance(stage, Segment):
                self._run_segment(stage, arrays, run, places or {}, probe)
            else:
                started = time.monotonic()
                self._run_node(stage, arrays, run)
                if probe:
                    probe.evaluated(stage, arrays, started)
            for value in finished:
                del arrays[value]
        if probe:
            probe.leave()
        outputs = self.graph.outputs.items()
        return {name: arrays[v] if v.constant is None else v.constant for name, v in outputs}

    def _run_segment(
        self,
        segment: Segment,
        arrays: dict[Value, Array],
        run: Run,
        places: Mapping[Value, Place],
        probe: CallProbe | None,
    ) -> None:
        shapes, slots = [], []
        for value in segment.inputs:
            array = arrays[value]
            shapes.append(array.shape)
            slots.append(array if value in self._in_place else to_physical(array, value.layout))
        ready = self._device.plan(segment, shapes, arrays)
        plan = ready.plan
        for value, buffer in zip(plan.fresh, ready.fresh, strict=True):
            if value in self.pasts:
                slots.append(run.caches.extend(arrays[self.pasts[value]], buffer.shape))
            elif value in places and buffer.layout is None:
                slots.append(places[value].make(buffer.dtype, buffer.shape))
            else:
                slots.append(np.empty(physical_shape(buffer.shape, buffer.layout), buffer.dtype))
        launch(segment, ready, slots, run, probe)
        for value, buffer in zip(segment.outputs, ready.outputs, strict=True):
            dense = slots[buffer.slot] if buffer.data is None else buffer.data
            arrays[value] = to_logical(dense, buffer.shape, buffer.layout)

    def _run_node(self, node: Node, arrays: dict[Value, Array], run: Run) -> None:
        inputs = [arrays.get(v, v.constant) if v else None for v in node.inputs]
        if self.variables:
            # The results may be views of the inputs, which a later Assign would change.
            inputs = [None if array is None else array.copy() for array in inputs]
        results: Sequence[Array | None]
        if is_control_flow(node):
            results = self._run_control_flow(node, inputs, run)
        else:
            guard = NumpyGuard() if self._device.guard else None
            try:
                results = evaluate(node, inputs, run.seed, observer=guard)
            except GerundError as error:
                raise RunFault(error, node.name) from error
            if guard and guard.tripped:
                run.tripped.append(node.name)
        for value, array in zip(node.outputs, results, strict=False):
            if value and array is not None:
                _check_type(node, value, array)
                arrays[value] = array

    def _run_control_flow(self, node: Node, inputs: list[Array | None], run: Run) -> list[Array]:
        def call(graph: Graph, arrays: Sequence[Array], iteration: int) -> list[Array]:
            if run.checkpoint:
                run.checkpoint()
            runner = self.subgraphs[graph]
            for value, array in zip(runner.graph.inputs, arrays, strict=True):
                _check_type(node, value, array)
            inner = run.inside(iteration, loops=node.op_type != "If")
            return list(runner.call(arrays, inner).values())

        def hurry(graph: Graph, rest: Remainder) -> list[Array] | None:
            body = self.subgraphs[graph]
            if run.probe or body.variables or body.pasts or len(body.stages) != 1:
                return None
            (stage,) = body.stages
            if not isinstance(stage, Segment) or any(v.holds_objects for v in body.graph.inputs):
                return None
            for value, array in zip(body.graph.inputs, rest.inputs, strict=True):
                _check_type(node, value, array)
            return finish_loop(body.graph, stage, self._device, run, rest)

        try:
            return run_control_flow(node, inputs, call, hurry)
        except OPERAND_ERRORS as error:
            raise GerundError(Code.INVALID_ARGUMENT, f"{node}: {error}") from error


def launch(
    segment: Segment, ready: ReadyPlan, slots: Sequence[Array], run: Run, probe: CallProbe | None
) -> None:
    """Run a plan, and note in `run` where the guard tripped."""
    plan = ready.plan
    try:
        if probe:
            tripped = probe.launch(segment, ready, slots)
        else:
            tripped = ready.program.launch(slots, run.seed)
    except TaskFault as fault:
        raise RunFault(fault, plan.tasks[fault.position].name) from fault
    run.note_tripped(plan, tripped)


@dataclass(slots=True)
class Place:
    """Where the caller wants one output."""

    name: str
    allocate: Allocate
    array: Array | None = None

    def make(self, dtype: DType, shape: Sizes) -> Array:
        self.array = self.allocate(self.name, dtype, shape)
        return self.array

    def holding(self, result: Array) -> Array:
        """The caller's array; the result is copied unless it was computed in place."""
        if self.array is not None:
            return self.array
        array = self.make(result.dtype, result.shape)
        array[...] = result
        return array


def _check_type(node: Node, value: Value, array: Array) -> None:
    """Kernels were compiled for the inferred type and rank, so data must not stray from them."""
    has_rank = value.shape is None or len(value.shape) == array.ndim or is_container(value)
    if array.dtype != value.dtype or not has_rank:
        raise GerundError(
            Code.INVALID_MODEL, f"{node}: expected {value}, got {array.dtype}{list(array.shape)}"
        )


def _is_unseen(graph: Graph, source: Value) -> bool:
    """Whether it only moves: out of the graph, or in among deliberate infinities."""
    pending = [source]
    while pending:
        value = pending.pop()
        if graph.is_output(value):
            return True
        for node in value.consumers:
            outputs = [output for output in node.outputs if output]
            if not source.masked and any(v.masked for v in outputs):
                return True
            if not computes(node):
                pending += outputs
    return False


def _finished_values(graph: Graph, stages: Sequence[Segment | Node]) -> list[list[Value]]:
    """For each stage, the values that nothing after it reads."""
    last = {value: index for index, stage in enumerate(stages) for value in stage.inputs if value}
    finished: list[list[Value]] = [[] for _ in stages]
    for value, index in last.items():
        if value.constant is None and not graph.is_output(value):
            finished[index].append(value)
    return finished
