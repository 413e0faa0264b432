"""A compiled model on a device, ready to serve."""

import contextlib
import os
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from gerund.drivers.collectives.group import Group
from gerund.drivers.collectives.threads import connect_threads
from gerund.errors import Code, GerundError
from gerund.format.model import CompiledModel
from gerund.graph import Array, DType, Symbol, is_static
from gerund.lower.cut.deploy import bound_to_rank
from gerund.lower.cut.rows import check_rows_independent
from gerund.ops.classical.categories import output_classes
from gerund.plan.segments import Segment
from gerund.plan.tasks import Sizes
from gerund.runtime.api import Allocate, LoadOptions, RunResult
from gerund.runtime.assumptions import Assumptions
from gerund.runtime.description import describe_nodes, describe_stages
from gerund.runtime.device import Device
from gerund.runtime.empty_reductions import affected_names
from gerund.runtime.fallback import Fallback
from gerund.runtime.kv_caches import KvCaches, SharedCaches
from gerund.runtime.probe import Probe, Run
from gerund.runtime.repeats import Repeat, is_repeatable
from gerund.runtime.runner import GraphRunner, Place
from gerund.runtime.signature import (
    InputCheck,
    check_names,
    check_shapes,
    input_specs,
    output_specs,
)
from gerund.runtime.state import Variables


class LoadedModel:
    """Owns a driver, its kernels and one arena. Runs from several threads take turns."""

    rank = 0
    # The rank on which the last run first tripped the guard or faulted.
    troubled_rank = 0

    def __init__(
        self,
        compiled: CompiledModel,
        options: LoadOptions | None = None,
        variables: Variables | None = None,
        group: Group | None = None,
    ) -> None:
        self.compiled = compiled
        self.options = options or LoadOptions()
        self.variables = variables or Variables()
        original = compiled.original or compiled
        self.inputs, self._request_check = input_specs(original.source), InputCheck(original.source)
        self.outputs = output_specs(compiled.graph)
        self._lock = threading.Lock()
        self._closed = False
        self._repeat: Repeat | None = None
        group = group or Group(*connect_threads(1))
        self.device = Device(self.options, group)
        self._assumptions = Assumptions(compiled)
        load = partial(LoadedModel, options=self.options, variables=self.variables, group=group)
        self._fallback = Fallback(original, load)
        try:
            self._load()
        except BaseException:
            self._fallback.close()
            self.device.close()
            raise

    def _load(self) -> None:
        graph = self.compiled.graph
        self.runner = GraphRunner(
            bound_to_rank(graph, self.rank), self.device, fuse=self.compiled.optimisation > 0
        )
        self._input_check = InputCheck(self.runner.graph)
        runners = self.runner.family()
        self.device.prepare(s for r in runners for s in r.stages if isinstance(s, Segment))
        fixed = all(is_static(value.shape) for value in graph.inputs)
        for shapes in [{}] if fixed else self.compiled.shapes:
            if self._serving(shapes) is not self:
                continue
            for segment, sizes in self._first_segment(shapes).items():
                self.device.plan(segment, sizes, {})
        declared = {n.attrs["variable"]: n.attrs["initial"] for r in runners for n in r.variables}
        self.variables.declare(declared)
        self._declared = tuple(declared)
        self._variable_lock = self.variables.lock if declared else contextlib.nullcontext()

    def run(
        self,
        inputs: Mapping[str, Array],
        *,
        outputs: Collection[str] | None = None,
        allocate: Allocate | None = None,
        seed: int | None = None,
        probe: Probe | None = None,
        variables: Mapping[str, Array] | None = None,
        checkpoint: Callable[[], None] | None = None,
        caches: KvCaches | None = None,
    ) -> RunResult:
        """Compute `outputs`, or all of them, each into an array of its own from `allocate`.

        `variables` stand in for the model's own, which the run then neither reads nor assigns.
        `checkpoint` may raise to end the run before a pass of a subgraph, unless the model has
        variables, which that would leave half assigned.
        A key/value cache is not from `allocate`. With `caches` it may be a view of a larger buffer.
        """
        seed = new_seed() if seed is None else seed
        if isinstance(caches, SharedCaches) and outputs and not allocate:
            with self._lock:
                if self._repeat and self._repeat.take(inputs, outputs, caches):
                    run = Run(seed, {}, probe, caches=caches)
                    return self._result(self._repeat.run(outputs, run), run)
        if not self._is_as_assumed(inputs):
            with self._lock:
                return self._serving(self._checked_shapes(inputs)).run(
                    inputs,
                    outputs=outputs,
                    allocate=allocate,
                    seed=seed,
                    probe=probe,
                    variables=variables,
                    checkpoint=checkpoint,
                    caches=caches,
                )
        named = self.runner.graph.outputs
        arrays = self._input_check.bind(inputs)
        if outputs:
            check_names("output", outputs, named)
        places, by_value = {}, {}
        for name in named if outputs is None else outputs:
            places[name] = by_value[named[name]] = Place(name, allocate or _new_array)
        variables = self.variables.arrays if variables is None else variables
        tripped = self.runner.bad_inputs(arrays)
        run = Run(seed, variables, probe, None if self._declared else checkpoint, tripped)
        run.caches = caches = caches or run.caches
        with self._lock, self._variable_lock:
            self._check_open()
            try:
                found = self.runner.call(arrays, run, by_value)
                results = {
                    name: found[name] if caches.claim(name, found[name]) else p.holding(found[name])
                    for name, p in places.items()
                }
            except MemoryError as error:
                raise GerundError(Code.RESOURCE_EXHAUSTED, f"out of memory: {error}") from error
            if isinstance(caches, SharedCaches) and outputs and is_repeatable(self.runner):
                given = dict(zip(self.runner.graph.inputs, arrays, strict=True))
                self._repeat = Repeat(self.runner, self.device, list(inputs), given, caches)
        return self._result(results, run)

    def _result(self, outputs: dict[str, Array], run: Run) -> RunResult:
        tripped = run.tripped
        if run.empty_reductions:
            excused = affected_names(self.runner, run.empty_reductions)
            tripped = [name for name in tripped if name not in excused]
        return RunResult(outputs, run.seed, list(dict.fromkeys(tripped)) if tripped else [])

    def _is_as_assumed(self, inputs: Mapping[str, Array]) -> bool:
        if not self._assumptions:
            return True
        return not self._assumptions.departures({name: np.shape(x) for name, x in inputs.items()})

    def serving(self, inputs: Mapping[str, Array]) -> "LoadedModel":
        """This model or its fallback: the one whose graph runs such a request."""
        if self._is_as_assumed(inputs):
            return self
        with self._lock:
            return self._serving(self._checked_shapes(inputs))

    def _checked_shapes(self, inputs: Mapping[str, Array]) -> dict[str, Sizes]:
        return {name: array.shape for name, array in self._request_check.given(inputs).items()}

    def _serving(self, shapes: Mapping[str, Sizes]) -> "LoadedModel":
        self._check_open()
        departures = self._assumptions.departures(shapes)
        return self._fallback.model_for(departures, shapes) if departures else self

    def arena_bytes_used(self) -> int:
        """The most of an arena that the runs since the last call have needed."""
        used, self.device.arena_bytes_used = self.device.arena_bytes_used, 0
        return max(used, self._fallback.model.arena_bytes_used()) if self._fallback.model else used

    def trim(self) -> None:
        """Give the memory that runs work in back to the system. Later runs take what they touch."""
        with self._lock:
            self._check_open()
            self.device.driver.trim()
            if self._fallback.model:
                self._fallback.model.trim()

    def follow(self) -> None:
        """On a rank other than 0: do as rank 0 says, until it closes the model."""

    def check_batchable(self) -> None:
        """Raises unless axis 0 of every input and output is made of independent rows."""
        check_rows_independent(self.compiled.graph)

    def can_batch(self, inputs: Mapping[str, Array]) -> bool:
        """Whether what `check_batchable` proved holds for requests like this one."""
        # An input's default has rows for one request, not for each.
        return len(inputs) == len(self.runner.graph.inputs) and self._is_as_assumed(inputs)

    def snapshot_variables(self) -> dict[str, Array]:
        """Copies of the variables that this model uses, for a replay."""
        if not self._declared:
            return {}
        with self._variable_lock:
            return {name: self.variables.arrays[name].copy() for name in self._declared}

    def describe(self) -> dict[str, Any]:
        return {
            "device": self.options.device,
            "threads": self.device.driver.threads,
            "guard": self.options.guard,
            "precision": self.device.precision,
            "arena_bytes": self.device.arena_bytes,
            "plan_cache": self.plan_cache(),
            "fallback": self._fallback.describe(),
            "kernels": describe_nodes(self.runner, self.device),
            "classes": output_classes(self.compiled.source),
        }

    def plan_cache(self) -> dict[str, int]:
        plans = self.device.plans
        return {"plans": len(plans), "hits": plans.hits, "misses": plans.misses}

    def describe_plan(self, shapes: Mapping[str, Sequence[int]] | None = None) -> dict[str, Any]:
        """The plan for `shapes`, else the one used last, else that with every free size at 1."""
        with self._lock:
            given = {name: tuple(sizes) for name, sizes in (shapes or {}).items()}
            if (serving := self._serving(given)) is not self:
                return serving.describe_plan(shapes)
            wanted = self._first_segment(given) if given or not self.device.plans else {}
            previews = {first: self.device.preview(first, wanted[first]) for first in wanted}
            return describe_stages(self.runner, self.device, previews)

    def _first_segment(self, given: Mapping[str, Sequence[int]]) -> dict[Segment, list[Sizes]]:
        """The first segment with its inputs' shapes, if shapes alone decide its plan."""
        graph = self.runner.graph
        check_names("input", given, [value.name for value in graph.inputs])
        named = {
            dim: size
            for value in graph.inputs
            for dim, size in zip(value.shape or (), given.get(value.name, ()), strict=False)
        }
        shapes = {
            value: tuple(given[value.name])
            if value.name in given
            else tuple(named.get(d, 1) if isinstance(d, Symbol) else d for d in value.shape or ())
            for value in graph.inputs
        }
        check_shapes(graph, shapes.values())
        shapes.update((node.output, node.attrs["initial"].shape) for node in self.runner.variables)
        first = self.runner.stages[0] if self.runner.stages else None
        if isinstance(first, Segment) and not first.keys:
            return {first: [shapes[value] for value in first.inputs]}
        return {}

    def _check_open(self) -> None:
        if self._closed:
            raise GerundError(Code.NOT_FOUND, "the model has been unloaded")

    def close(self) -> None:
        """Wait for the run in progress and free the device. Safe to call twice."""
        with self._lock:
            self._closed, self._repeat = True, None
            self._fallback.close()
            self.device.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def new_seed() -> int:
    return int.from_bytes(os.urandom(8)) >> 1


def _new_array(name: str, dtype: DType, shape: Sizes) -> Array:
    return np.empty(shape, dtype)
