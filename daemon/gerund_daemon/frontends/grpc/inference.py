"""`ModelInfer`. Inputs come as raw bytes or typed contents; outputs go back as raw bytes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import trio

from gerund.graph.dtypes import Array
from gerund.wire.codec import Buffer, Fields
from gerund.wire.models import Outputs
from gerund.wire.strings import has_many_strings
from gerund_daemon.frontends.grpc.contents import from_contents
from gerund_daemon.frontends.grpc.generated import inference_pb2 as pb
from gerund_daemon.frontends.grpc.messages import Call, parse
from gerund_daemon.frontends.grpc.raw_fields import as_fields, split_off
from gerund_daemon.frontends.inference_protocol.datatypes import (
    from_raw,
    input_dtype,
    output_datatype,
    to_raw,
)
from gerund_daemon.frontends.inference_protocol.requests import (
    VERSION,
    check_parameters,
    check_version,
    invalid,
    timeout_of,
)
from gerund_daemon.models.gateway import Gateway
from gerund_daemon.system.settings import Limits, over_limit

# Less than this, of what is read element by element, is done before a thread would have woken.
_LIGHT_BYTES = 16 * 1024
# A number in typed contents may take one byte on the wire, and eight once it is parsed.
_PARSED_GROWTH = 8


@dataclass(slots=True)
class _Asked:
    model: str
    id: str
    inputs: dict[str, Array]
    outputs: list[str]
    timeout: float | None


async def infer(gateway: Gateway, call: Call) -> Sequence[Buffer]:
    asked = await _receive(gateway, call)
    timeout = min(asked.timeout or math.inf, max(call.deadline - trio.current_time(), 0))
    outputs = await gateway.infer(
        asked.model,
        asked.inputs,
        call.claim,
        outputs=asked.outputs or None,
        timeout=None if timeout == math.inf else timeout,
        request_id=asked.id or call.request_id,
        on_queued=call.begin_answer,
    )
    asked.inputs.clear()
    if has_many_strings(outputs.values()):
        return await trio.to_thread.run_sync(_write, asked.model, outputs)
    return _write(asked.model, outputs)


async def _receive(gateway: Gateway, call: Call) -> _Asked:
    limits = gateway.manager.settings.limits
    stretches, raw = split_off(call.message, pb.InferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER)
    # From here only the inputs keep the message alive.
    call.message = memoryview(b"")
    size = sum(map(len, stretches))
    if size > limits.max_json_bytes:
        raise over_limit(
            "beside raw contents the request's bytes number", size, limits, "max_json_bytes"
        )
    call.claim.grow(_PARSED_GROWTH * size)
    request = parse(pb.InferRequest, b"".join(stretches))
    check_version(request.model_version)
    # An unknown model is refused before its inputs are converted.
    gateway.manager.deployment(request.model_name)
    if size > _LIGHT_BYTES or any(
        len(data) > _LIGHT_BYTES and tensor.datatype == "BYTES"
        for data, tensor in zip(raw, request.inputs, strict=False)
    ):
        return await trio.to_thread.run_sync(_read, request, raw, limits)
    return _read(request, raw, limits)


def _read(request: pb.InferRequest, raw: Sequence[Buffer], limits: Limits) -> _Asked:
    if raw and len(raw) != len(request.inputs):
        raise invalid(f"the request has {len(request.inputs)} inputs, but {len(raw)} raw contents")
    inputs: dict[str, Array] = {}
    for position, tensor in enumerate(request.inputs):
        name, shape = tensor.name, tensor.shape[:]
        if name in inputs:
            raise invalid(f"input {name!r} is given twice")
        _parameters(tensor.parameters)
        dtype = input_dtype(name, tensor.datatype, shape, limits)
        if not raw:
            inputs[name] = from_contents(tensor, dtype)
        elif tensor.HasField("contents") and tensor.contents.ListFields():
            raise invalid(f"input {name!r} has both typed and raw contents")
        else:
            inputs[name] = from_raw(name, dtype, shape, raw[position])
    outputs = []
    for output in request.outputs:
        _parameters(output.parameters)
        outputs.append(output.name)
    timeout = timeout_of(_parameters(request.parameters))
    return _Asked(request.model_name, request.id, inputs, outputs, timeout)


def _parameters(given: Mapping[str, pb.Parameter]) -> Fields:
    if not given:
        return {}
    parameters = {key: value for key in given for _, value in given[key].ListFields()}
    check_parameters(parameters)
    return parameters


def _write(model: str, outputs: Outputs) -> list[Buffer]:
    response = pb.InferResponse(model_name=model, model_version=VERSION, id=outputs.request_id)
    if outputs.tripped:
        response.parameters["guard_tripped"].flag = True
    for name, array in outputs.items():
        response.outputs.add(name=name, datatype=output_datatype(name, array), shape=array.shape)
    raw = as_fields(
        pb.InferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER, map(to_raw, outputs.values())
    )
    return [response.SerializeToString(), *raw]
