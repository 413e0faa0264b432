"""Inference requests and responses, with Triton's binary-tensor extension."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import trio

from gerund.graph.dtypes import Array
from gerund.wire.codec import Buffer, Fields
from gerund.wire.messages import optional, optional_list, required
from gerund.wire.models import Outputs
from gerund.wire.strings import has_many_strings
from gerund_daemon.frontends.http.json_bodies import read_json
from gerund_daemon.frontends.http.messages import HEADER_LENGTH, JSON, Pieces, Request, Response
from gerund_daemon.frontends.http.tensors import (
    VALUES_PER_STEP,
    finite_json,
    json_values,
    read_tensor,
)
from gerund_daemon.frontends.inference_protocol.datatypes import output_datatype, to_raw
from gerund_daemon.frontends.inference_protocol.requests import (
    VERSION,
    check_parameters,
    invalid,
    timeout_of,
)
from gerund_daemon.models.gateway import Gateway
from gerund_daemon.serving.budget import Claim
from gerund_daemon.system.settings import Limits


@dataclass(slots=True)
class _Asked:
    id: str | None
    inputs: dict[str, Array]
    # Whether each output that was asked for goes back as bytes. Empty asks for all.
    outputs: dict[str, bool]
    binary_by_default: bool
    timeout: float | None

    def is_binary(self, output: str) -> bool:
        return self.outputs.get(output, self.binary_by_default)


async def infer(gateway: Gateway, request: Request) -> Response:
    # An unknown model is refused before its body is parsed.
    gateway.manager.deployment(request.model)
    asked = await read_json(request, partial(_read, request, gateway.manager.settings.limits))
    # From here the claim counts the inputs, and then the outputs, so nothing else may stay.
    request.drop_body()
    outputs = await gateway.infer(
        request.model,
        asked.inputs,
        request.claim,
        outputs=list(asked.outputs) or None,
        timeout=asked.timeout,
        request_id=asked.id,
    )
    asked.inputs.clear()
    return await _respond(request.model, asked, outputs, request.claim)


def _read(request: Request, limits: Limits, fields: Fields) -> _Asked:
    parameters = _parameters(fields)
    binary_by_default = bool(optional(parameters, "binary_data_output", bool))
    entries = optional_list(fields, "inputs", dict)
    if entries is None:
        raise invalid("the request has no 'inputs'")
    inputs: dict[str, Array] = {}
    binary = request.binary
    for entry in entries:
        name = _text(required(entry, "name", str))
        if name in inputs:
            raise invalid(f"input {name!r} is given twice")
        raw_size = optional(_parameters(entry), "binary_data_size", int)
        inputs[name] = read_tensor(name, entry, raw_size, binary, limits)
        binary = binary[raw_size or 0 :]
    if binary:
        raise invalid(f"the body ends in {len(binary)} bytes that belong to no input")

    outputs = {}
    for entry in optional_list(fields, "outputs", dict) or ():
        choice = optional(_parameters(entry), "binary_data", bool)
        name = _text(required(entry, "name", str))
        outputs[name] = binary_by_default if choice is None else choice
    request_id = optional(fields, "id", str) or request.headers.get("x-request-id")
    request_id = request_id and _text(request_id)
    return _Asked(request_id, inputs, outputs, binary_by_default, timeout_of(parameters))


async def _respond(model: str, asked: _Asked, outputs: Outputs, claim: Claim) -> Response:
    """Text takes several times a tensor's memory, so a long one is made as it leaves."""
    head: Fields = {"model_name": model, "model_version": VERSION, "id": outputs.request_id}
    if outputs.tripped:
        head["parameters"] = {"guard_tripped": True}
    entries: list[tuple[Fields, Array | None]] = []
    raw: list[Buffer] = []
    values = 0
    for name, array in outputs.items():
        entry = {"name": name, "datatype": output_datatype(name, array), "shape": array.shape}
        if asked.is_binary(name):
            is_slow = has_many_strings([array])
            raw.append(await trio.to_thread.run_sync(to_raw, array) if is_slow else to_raw(array))
            entries.append((entry | {"parameters": {"binary_data_size": len(raw[-1])}}, None))
        else:
            values += array.size + VALUES_PER_STEP * has_many_strings([array])
            entries.append((entry, array))

    if values <= VALUES_PER_STEP:
        text = [_short_json(head, entries)]
    elif raw:
        # The text's length goes in a header, so all of it must exist first.
        text = await _claimed(_json_pieces(head, entries), claim)
    else:
        return Response(headers={"content-type": JSON}, stream=_stream(_json_pieces(head, entries)))
    if not raw:
        return Response(text, {"content-type": JSON})
    headers = {"content-type": "application/octet-stream", HEADER_LENGTH: str(sum(map(len, text)))}
    return Response([*text, *raw], headers)


def _short_json(head: Fields, entries: list[tuple[Fields, Array | None]]) -> bytes:
    """What `_json_pieces` gives, in one step where the values are plain."""
    outputs = [
        entry if array is None else entry | {"data": array.ravel().tolist()}
        for entry, array in entries
    ]
    try:
        return finite_json(head | {"outputs": outputs}).encode()
    except ValueError:
        return b"".join(_json_pieces(head, entries))


def _json_pieces(head: Fields, entries: list[tuple[Fields, Array | None]]) -> Iterator[bytes]:
    """Each entry that has an array gets it as its `data`."""
    yield _left_open(head, "outputs")
    for position, (entry, array) in enumerate(entries):
        comma = b"," if position else b""
        if array is None:
            yield comma + json.dumps(entry).encode()
        else:
            yield comma + _left_open(entry, "data")
            yield from json_values(array)
            yield b"]}"
    yield b"]}"


async def _stream(pieces: Iterator[bytes]) -> Pieces:
    for piece in pieces:
        yield piece


async def _claimed(pieces: Iterator[bytes], claim: Claim) -> list[bytes]:
    text = []
    for piece in pieces:
        claim.grow(len(piece))
        text.append(piece)
        await trio.lowlevel.checkpoint()
    return text


def _left_open(fields: Fields, key: str) -> bytes:
    """The JSON of `fields` with a last member `key`, a list, up to its opening bracket."""
    return json.dumps({**fields, key: []}).encode().removesuffix(b"]}")


def _parameters(fields: Fields) -> Fields:
    parameters: Fields | None = optional(fields, "parameters", dict)
    if parameters:
        check_parameters(parameters)
    return parameters or {}


def _text(text: str) -> str:
    """JSON can spell half a surrogate pair, which no other encoding can carry."""
    return text.encode(errors="replace").decode()
