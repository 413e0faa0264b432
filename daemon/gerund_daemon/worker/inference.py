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
from gerund.runtime.model import LoadedModel
from gerund.wire.codec import Buffer, Fields, Frame
from gerund.wire.messages import failure
from gerund.wire.tensors import SHARED_BYTES, pack, unpack, wire_size
from gerund_daemon.worker.debug.debugger import Debugger
from gerund_daemon.worker.faults import as_gerund_error
from gerund_daemon.worker.kept import KeptValues
from gerund_daemon.worker.segments import Mappings, OutputFile

Answer: TypeAlias = tuple[Fields, Sequence[Buffer]]


@dataclass(slots=True)
class _Request:
    fields: Fields
    inputs: dict[str, Array]
    # Outputs that go back, outputs that stay (with the inputs that they become), and both.
    returned: Sequence[str]
    keep: Mapping[str, str]
    computed: Sequence[str] | None
    output_file: OutputFile | None

    def allocate(self, name: str, dtype: DType, shape: tuple[int, ...]) -> Array:
        assert self.output_file
        if name in self.keep or name not in self.returned:
            return np.empty(shape, dtype)
        return self.output_file.allocate(name, dtype, shape)


class Inference:
    def __init__(self, model: LoadedModel, debugger: Debugger, limits: Fields) -> None:
        self._debugger = debugger
        self._can_batch = model.can_batch
        self._plan_cache = model.plan_cache
        self._max_tensor_bytes: int = limits["max_tensor_bytes"]
        self._input_names = [spec.name for spec in model.inputs]
        self._output_names = [spec.name for spec in model.outputs]
        self._mappings = Mappings(limits["max_held_bytes"])
        self._kept = KeptValues(limits["max_kept_bytes"])

    @property
    def kept_bytes(self) -> int:
        return self._kept.bytes

    def release(self, session: int, token: str | None) -> None:
        self._kept.release(session, token)
        if token is None:
            self._mappings.release(session)

    def answers(self, batch: Sequence[Frame]) -> Iterator[Answer]:
        """In order. A batch that fails or trips the guard is run again one request at a time."""
        if len(batch) > 1 and (together := self._run_together(batch)):
            yield from together
            return
        for frame in batch:
            try:
                answer = self._run_alone(self._read(frame))
            except Exception as error:
                answer = failure(None, as_gerund_error(error)), ()
            yield answer

    def _run_alone(self, request: _Request) -> Answer:
        allocate = request.allocate if request.output_file else None
        started = time.perf_counter()
        result = self._debugger.run(
            request.inputs, request.computed, allocate, (request.fields["request_id"],)
        )
        facts: Fields = {"compute_time": time.perf_counter() - started, "batch_size": 1}
        if result.tripped:
            facts["tripped"] = list(result.tripped)
        return self._answer(request, result.outputs, facts)

    def _run_together(self, batch: Sequence[Frame]) -> list[Answer] | None:
        try:
            requests = [self._read(frame) for frame in batch]
            first, count = requests[0], len(requests)
            if not self._can_batch(first.inputs):
                return None
            started = time.perf_counter()
            inputs = {n: np.concatenate([r.inputs[n] for r in requests]) for n in first.inputs}
            request_ids = [request.fields["request_id"] for request in requests]
            result = self._debugger.run(inputs, first.computed, None, request_ids)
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
            as_gerund_error(error)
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
        if "kept" in fields:
            inputs = self._kept.get(fields["session"], fields["kept"]) | inputs
        returned = computed = fields.get("outputs")
        keep = fields.get("keep", {})
        if returned is not None:
            _check_names(returned, self._output_names, "output")
        if keep:
            _check_names(list(keep), self._output_names, "output")
            _check_names(list(keep.values()), self._input_names, "input")
            if returned is None:
                returned = [name for name in self._output_names if name not in keep]
            else:
                computed = list(dict.fromkeys([*returned, *keep]))
        index = fields.get("output_file")
        output_file = None if index is None else OutputFile(index, shared(index))
        returned = self._output_names if returned is None else returned
        return _Request(fields, inputs, returned, keep, computed, output_file)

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
        if request.keep or "kept" in request.fields:
            values = {name: outputs[output] for output, name in request.keep.items()}
            session, used = request.fields["session"], request.fields.get("kept")
            if token := self._kept.replace(session, used, values):
                result["kept"] = token
        return {"result": result, "plan_cache": self._plan_cache()}, buffers

    def _too_large(self, name: str, output: Array) -> GerundError:
        return GerundError(
            Code.RESOURCE_EXHAUSTED,
            f"the bytes of the output {name!r} number {wire_size(output)}; "
            f"max_tensor_bytes is {self._max_tensor_bytes}",
        )


def _check_names(names: Sequence[object], known: Sequence[str], kind: str) -> None:
    for name in names:
        if name not in known:
            raise GerundError(
                Code.INVALID_ARGUMENT,
                f"the model has no {kind} {name!r}; it has {', '.join(map(repr, known))}",
            )
