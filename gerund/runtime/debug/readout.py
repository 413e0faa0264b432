"""Makes records of a captured call, recomputing the values that it never stored."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple, cast

import numpy as np

from gerund.errors import GerundError
from gerund.graph import Array, DType, Node, Value
from gerund.graph.dtypes import HALF_TYPES, ONNX_NUMBERS, dtype_name
from gerund.graph.expansions import written_type
from gerund.ops import evaluate
from gerund.runtime.debug.capture import Capture
from gerund.runtime.debug.demand import Audience, Demand
from gerund.runtime.debug.native import Recomputed
from gerund.runtime.debug.scope import Scope, Site
from gerund.runtime.debug.statistics import measure, with_histogram
from gerund.wire.records import Record, Stats

# numpy works a name out anew each time, which takes longer than the rest of a record.
_DTYPE_NAMES = MappingProxyType({dtype: dtype_name(dtype) for dtype in ONNX_NUMBERS})


class Delivery(NamedTuple):
    """A record and who wants it. None is a record that could not be recomputed."""

    record: Record | None
    watchers: Sequence[Hashable]


class Replay:
    """Imported values in one call: as the call stored them, or else recomputed from those.

    Recomputed float16 is held in float32, as it is inside a fused task.
    """

    def __init__(self, capture: Capture, native: Recomputed | None = None) -> None:
        self._native = native
        self.capture, self.scope = capture, cast(Scope, capture.scope)
        self.hidden: dict[Value, Array] = {}

    def array(self, value: Value) -> Array:
        if twin := self.scope.twins.get(value):
            return self.capture.arrays[twin] if twin.constant is None else twin.constant
        return self.hidden[value] if value.constant is None else value.constant

    def compute(self, node: Node) -> list[Array | None]:
        """The node's outputs, not rounded. Those that the call did not store are kept."""
        operands = [self.array(value) if value else None for value in self.scope.operands(node)]
        results = evaluate(node, operands, self.capture.run.seed, wide=True)
        for value, result in zip(node.outputs, results, strict=True):
            if value and result is not None and self.scope.is_hidden(value):
                self.hidden[value] = result
        return results

    def record(self, site: Site, array: Array | None = None) -> Record:
        """The site's record with that array, which is then taken to be recomputed."""
        twin = self.scope.twins.get(site.value)
        made_by = twin.producer.name if site.io == "output" and twin and twin.producer else ""
        task_id, stream_id = self.capture.place(made_by, site.node.name)
        module, source = self.capture.provenance(site.node)
        record = Record(
            "tensor",
            op_name=site.node.name,
            op_type=written_type(site.node),
            tensor_name=site.name,
            io=site.io,
            index=site.position,
            task_id=task_id,
            stream_id=stream_id,
            iteration=self.capture.run.iteration,
            masked=site.value.masked,
            module=module,
            source=source,
        )
        if twin in self.capture.cuts:
            record.cut_axis, record.parts = self.capture.cuts[twin]
        capture = self.capture
        if self._native and site.value in self._native.twins:
            capture, twin = self._native.capture, self._native.twins[site.value]
            record.recomputed = True
        if array is None and twin in capture.statistics:
            record.stats, record.array = capture.statistics[twin], capture.arrays.get(twin)
            record.shape = capture.shape(twin)
            record.dtype = _DTYPE_NAMES[cast(DType, twin.dtype)]
            return record
        if array is None and (constant := (twin or site.value).constant) is not None:
            known = self.scope.constant_statistics
            known[site.value] = known.get(site.value) or measure(constant)
            return holding(record, constant, known[site.value])
        record.recomputed = array is not None or self.scope.is_hidden(site.value)
        array = self.array(site.value) if array is None else array
        return holding(record, _as_declared(array, site.value))


def holding(record: Record, array: Array, stats: Stats | None = None) -> Record:
    record.array, record.stats = array, stats or measure(array)
    record.shape, record.dtype = array.shape, dtype_name(array.dtype)
    return record


def rounded(array: Array, value: Value) -> Array:
    """As a task would store it."""
    if value.dtype not in HALF_TYPES:
        return array
    with np.errstate(over="ignore"):
        return array.astype(value.dtype, copy=False)


def is_too_large(array: Array, value: Value) -> bool:
    """Whether storing it would turn a finite number into Inf."""
    narrow = rounded(array, value)
    return narrow is not array and bool((np.isinf(narrow) & np.isfinite(array)).any())


def _as_declared(array: Array, value: Value) -> Array:
    """In the value's type, unless that would show an Inf which the run did not have."""
    return array if is_too_large(array, value) else rounded(array, value)


def read_out(capture: Capture, demand: Demand, native: Recomputed | None) -> Iterator[Delivery]:
    """In the imported graph's order. Without `native`, numpy recomputes the hidden values."""
    replay = Replay(capture, native)
    scope = replay.scope
    lost: set[Value | None] = set()
    scratch = dict(capture.scratch)
    for node, recompute, sites, finished in demand.stops:
        if recompute and not native and not _try_computing(replay, node, lost):
            lost.update(value for value in node.outputs if value and scope.is_hidden(value))
        for site, audience in sites.items():
            yield from _deliver(None if site.value in lost else replay.record(site), audience)
        if sites and node.name in scratch:
            yield from _deliver_scratch(replay, node.name, scratch.pop(node.name), demand)
        for value in finished:
            replay.hidden.pop(value, None)
    for name, array in scratch.items():
        yield from _deliver_scratch(replay, name, array, demand)


def _deliver_scratch(replay: Replay, name: str, array: Array, demand: Demand) -> Iterator[Delivery]:
    capture, scope = replay.capture, replay.scope
    task_id, stream_id = capture.place(name)
    record = Record(
        "tensor",
        op_name=name,
        op_type=scope.tasks[name].op_type,
        tensor_name=f"{name}:scratch",
        io="buffer",
        task_id=task_id,
        stream_id=stream_id,
        iteration=capture.run.iteration,
    )
    record.module, record.source = capture.provenance(scope.tasks[name])
    return _deliver(holding(record, array), demand.scratch[name])


def _try_computing(replay: Replay, node: Node, lost: set[Value | None]) -> bool:
    # A node that passes removed as dead was never run on these inputs, and may fail on them.
    if not lost.isdisjoint(replay.scope.operands(node)):
        return False
    try:
        replay.compute(node)
    except (GerundError, MemoryError):
        return False
    return True


def _deliver(record: Record | None, audience: Audience) -> Iterator[Delivery]:
    for form, watchers in audience.items():
        shown = record
        if record and record.stats:
            stats, array = record.stats, record.array if form.arrays else None
            if not form.bins and stats.histogram:
                stats = replace(stats, histogram=None)
            elif form.bins != len(stats.histogram or ()):
                stats = with_histogram(stats, cast(Array, record.array), form.bins)
            if stats is not record.stats or array is not record.array:
                shown = replace(record, stats=stats, array=array)
        yield Delivery(shown, watchers)
