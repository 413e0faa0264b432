"""Inference requests and responses, with Triton's binary-tensor extension."""

import json
from dataclasses import dataclass

from gerund.errors import Code, GerundError
from gerund.graph.dtypes import Array
from gerund.wire.codec import Fields
from gerund.wire.messages import optional, optional_list, required
from gerund.wire.models import Outputs
from gerund_daemon.frontends.http.messages import (
    HEADER_LENGTH,
    Bytes,
    Request,
    Response,
    invalid,
    parse_object,
)
from gerund_daemon.frontends.http.tensors import describe_tensor, json_values, read_tensor
from gerund_daemon.system.settings import Limits, over_limit

# Triton's other extensions. Ignoring one of these would give an answer to another question.
_UNSUPPORTED = ("classification", "shared_memory_region", "sequence_id")


@dataclass(frozen=True, slots=True)
class InferRequest:
    id: str | None
    inputs: dict[str, Array]
    # Whether each output that was asked for goes back as bytes. Empty asks for all.
    outputs: dict[str, bool]
    binary_by_default: bool
    timeout: float | None

    def is_binary(self, output: str) -> bool:
        return self.outputs.get(output, self.binary_by_default)


def read_request(request: Request, limits: Limits) -> InferRequest:
    fields = parse_object(request.json)
    parameters = _parameters(fields)
    binary_by_default = bool(optional(parameters, "binary_data_output", bool))
    microseconds = optional(parameters, "timeout", int) or 0
    if not 0 <= microseconds < 2**63:
        raise invalid("'timeout' must be a number of microseconds")

    entries = optional_list(fields, "inputs", dict)
    if entries is None:
        raise invalid("the request has no 'inputs'")
    inputs: dict[str, Array] = {}
    binary = request.binary
    for entry in entries:
        name = _text(required(entry, "name", str))
        if name in inputs:
            raise invalid(f"input {name!r} is given twice")
        _parameters(entry)
        inputs[name], taken = read_tensor(name, entry, binary, limits)
        binary = binary[taken:]
    if binary:
        raise invalid(f"the body ends in {len(binary)} bytes that belong to no input")

    outputs = {}
    for entry in optional_list(fields, "outputs", dict) or ():
        choice = optional(_parameters(entry), "binary_data", bool)
        outputs[_text(required(entry, "name", str))] = (
            binary_by_default if choice is None else choice
        )
    request_id = optional(fields, "id", str) or request.headers.get("x-request-id")
    timeout = microseconds / 1e6 or None
    return InferRequest(
        request_id and _text(request_id), inputs, outputs, binary_by_default, timeout
    )


def write_response(head: Fields, asked: InferRequest, outputs: Outputs, limits: Limits) -> Response:
    head = {**head, "id": outputs.request_id}
    if outputs.tripped:
        head["parameters"] = {"guard_tripped": True}
    text: list[Bytes] = [_left_open(head, "outputs")]
    raw: list[Bytes] = []
    size = 0
    for position, (name, array) in enumerate(outputs.items()):
        entry = describe_tensor(name, array)
        text.append(b"," * bool(position))
        if asked.is_binary(name):
            entry["parameters"] = {"binary_data_size": array.nbytes}
            text.append(json.dumps(entry).encode())
            raw.append(array.reshape(-1).view("B").data)
            continue
        text.append(_left_open(entry, "data"))
        for piece in json_values(array):
            text.append(piece)
            if (size := size + len(piece)) > limits.max_frame_bytes:
                raise over_limit("the JSON answer's bytes pass", size, limits, "max_frame_bytes")
        text.append(b"]}")
    text.append(b"]}")
    if not raw:
        return Response(text, {"content-type": "application/json"})
    headers = {"content-type": "application/octet-stream", HEADER_LENGTH: str(sum(map(len, text)))}
    return Response(text + raw, headers)


def _left_open(fields: Fields, key: str) -> bytes:
    """The JSON of `fields` with a last member `key`, a list, up to its opening bracket."""
    return json.dumps({**fields, key: []}).encode().removesuffix(b"]}")


def _parameters(fields: Fields) -> Fields:
    parameters: Fields = optional(fields, "parameters", dict) or {}
    for key in _UNSUPPORTED:
        if parameters.get(key):
            raise GerundError(Code.UNSUPPORTED, f"the parameter {key!r} is not supported")
    return parameters


def _text(text: str) -> str:
    """JSON can spell half a surrogate pair, which no other encoding can carry."""
    return text.encode(errors="replace").decode()
