"""Turns a batch of `infer` frames into their answers."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from gerund.errors import Code, GerundError
from gerund.graph import Array, DType
from gerund.graph.dtypes import FLOAT_TYPES
from gerund.runtime.api import Allocate, RunResult
from gerund.runtime.kv_caches import KvCaches
from gerund.runtime.model import LoadedModel
from gerund.runtime.state import KeepingCall, KeptValues, expect_names
from gerund.wire.codec import Buffer, Fields, Frame
from gerund.wire.messages import failure
from gerund.wire.tensors import SHARED_BYTES, pack, unpack, wire_size
from gerund_daemon.worker.debug.debugger import Debugger
from gerund_daemon.worker.faults import as_gerund_error, log_or_exit
from gerund_daemon.worker.reclaiming import Reclaimer, trim_heap
from gerund_daemon.worker.shared_blocks import Mappings, OutputFile

Answer: TypeAlias = tuple[Fields, Sequence[Buffer]]


@dataclass(slots=True)
class _Request:
    fields: Fields
    inputs: dict[str, Array]
    # The outputs that go back, and those with the ones that stay (None for all).
    returned: Sequence[str]
    computed: Sequence[str] | None
    output_file: OutputFile | None
    keeping: KeepingCall | None = None

    def allocate(self, name: str, dtype: DType, shape: tuple[int, ...]) -> Array:
        assert self.output_file
        if name not in self.returned or (self.keeping and name in self.keeping.keep):
            return np.empty(shape, dtype)
        return self.output_file.allocate(name, dtype, shape)


class Inference:
    def __init__(self, model: LoadedModel, debugger: Debugger, limits: Fields) -> None:
        self._model, self._debugger = model, debugger
        self._max_tensor_bytes: int = limits["max_tensor_bytes"]
        self._output_names = [spec.name for spec in model.outputs]
        self._mappings = Mappings(limits["max_held_bytes"])
        self._kept = KeptValues(model.inputs, model.outputs, limits["max_kept_bytes"])
        self.reclaimer = Reclaimer(self._give_memory_back)

    @property
    def kept_bytes(self) -> int:
        return self._kept.bytes

    def release(self, session: int, token: str | None) -> None:
        before = self._kept.bytes
        self._kept.release(session, token)
        self.reclaimer.note(before - self._kept.bytes, time.monotonic())
        if token is None:
            self._mappings.release(session)

    def _give_memory_back(self) -> None:
        self._model.trim()
        self._mappings.clear()
        trim_heap()

    def answers(self, batch: Sequence[Frame]) -> Iterator[Answer]:
        """In order. A batch that fails or trips the guard is run again one request at a time."""
        if len(batch) > 1 and (together := self._run_together(batch)):
            yield from together
            return
        for frame in batch:
            try:
                answer = self._run_alone(self._read(frame))
            except Exception as error:
                log_or_exit(error)
                answer = failure(None, as_gerund_error(error)), ()
            yield answer

    def _run_alone(self, request: _Request) -> Answer:
        allocate = request.allocate if request.output_file else None
        started = time.perf_counter()
        caches = request.keeping.caches if request.keeping else None
        result = self.run(
            request.inputs, request.computed, allocate, (request.fields["request_id"],), caches
        )
        facts: Fields = {"compute_time": time.perf_counter() - started, "batch_size": 1}
        if result.tripped:
            facts["tripped"] = list(result.tripped)
        return self._answer(request, result.outputs, facts)

    def run(
        self,
        inputs: Mapping[str, Array],
        outputs: Sequence[str] | None,
        allocate: Allocate | None,
        request_ids: Sequence[str],
        caches: KvCaches | None = None,
    ) -> RunResult:
        arrays = [*inputs.values()]
        try:
            result = self._debugger.run(inputs, outputs, allocate, request_ids, caches)
            arrays += result.outputs.values()
            return result
        finally:
            nbytes = sum([a.nbytes for a in arrays if type(a) is np.ndarray])
            self.reclaimer.note(nbytes + self._model.arena_bytes_used(), time.monotonic())

    def _run_together(self, batch: Sequence[Frame]) -> list[Answer] | None:
        try:
            requests = [self._read(frame) for frame in batch]
            first, count = requests[0], len(requests)
            if not self._model.can_batch(first.inputs):
                return None
            started = time.perf_counter()
            inputs = {n: np.concatenate([r.inputs[n] for r in requests]) for n in first.inputs}
            request_ids = [request.fields["request_id"] for request in requests]
            result = self.run(inputs, first.computed, None, request_ids)
            if result.tripped:
                return None
            facts = {"compute_time": time.perf_counter() - started, "batch_size": count}
            rows = {
                name: array.reshape(count, len(array) // count, *array.shape[1:])
                for name, array in result.outputs.items()
            }
            return [
                self._answer(request, {name: rows[name][index] for name in rows}, facts)
                for index, request in enumerate(requests)
            ]
        except Exception as error:
            log_or_exit(error)
            return None

    def _read(self, frame: Frame) -> _Request:
        fields = frame.header
        shared = partial(self._mappings.get, fields["session"], frame.files)
        inputs = unpack(fields["inputs"], frame.payload, shared)
        if frame.files:
            for name, tensor in fields["inputs"].items():
                # The client could change an index or a size between its check and its use.
                array = inputs[name]
                if "file" in tensor and (
                    array.dtype not in FLOAT_TYPES or array.nbytes < SHARED_BYTES
                ):
                    inputs[name] = array.copy()
        if (outputs := fields.get("outputs")) is not None:
            expect_names(outputs, self._output_names, "output")
        index = fields.get("output_file")
        output_file = None if index is None else OutputFile(index, shared(index))
        if fields.get("keep") or "kept" in fields:
            token, keep = fields.get("kept"), fields.get("keep", {})
            call = self._kept.begin(fields["session"], token, keep, inputs, outputs)
            return _Request(fields, call.inputs, call.returned, call.computed, output_file, call)
        returned = self._output_names if outputs is None else outputs
        return _Request(fields, inputs, returned, outputs, output_file)

    def _answer(self, request: _Request, outputs: Mapping[str, Array], facts: Fields) -> Answer:
        inline, placed = {}, {}
        for name in request.returned:
            if wire_size(outputs[name]) > self._max_tensor_bytes:
                raise self._too_large(name, outputs[name])
            placed[name] = request.output_file and request.output_file.describe(name, outputs[name])
            if placed[name] is None:
                inline[name] = outputs[name]
        descriptions, buffers = pack(inline)
        result = {"outputs": placed | descriptions, **facts}
        if request.keeping and (token := self._kept.commit(request.keeping, outputs)):
            result["kept"] = token
        return {"result": result, "plan_cache": self._model.plan_cache()}, buffers

    def _too_large(self, name: str, output: Array) -> GerundError:
        return GerundError(
            Code.RESOURCE_EXHAUSTED,
            f"the bytes of the output {name!r} number {wire_size(output)}; "
            f"max_tensor_bytes is {self._max_tensor_bytes}",
        )
