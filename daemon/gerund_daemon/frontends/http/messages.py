"""HTTP requests and responses, apart from how they travel."""

import json
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from types import MappingProxyType
from typing import TypeAlias

from gerund.errors import Code, GerundError
from gerund.wire.codec import Buffer
from gerund_daemon.frontends.inference_protocol.tokens import Unauthenticated
from gerund_daemon.serving.budget import Claim

Pieces: TypeAlias = AsyncGenerator[Buffer, None]

HEADER_LENGTH = "inference-header-content-length"
JSON = "application/json"
EVENT_STREAM = "text/event-stream"

_STATUS = MappingProxyType(
    {
        Code.INVALID_ARGUMENT.value: HTTPStatus.BAD_REQUEST,
        Code.INVALID_MODEL.value: HTTPStatus.BAD_REQUEST,
        Code.UNSUPPORTED.value: HTTPStatus.BAD_REQUEST,
        Code.VERSION_MISMATCH.value: HTTPStatus.BAD_REQUEST,
        Code.PERMISSION_DENIED.value: HTTPStatus.FORBIDDEN,
        Code.NOT_FOUND.value: HTTPStatus.NOT_FOUND,
        Code.ALREADY_EXISTS.value: HTTPStatus.CONFLICT,
        Code.RESOURCE_EXHAUSTED.value: HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
        Code.NON_FINITE.value: HTTPStatus.UNPROCESSABLE_ENTITY,
        Code.OVERLOADED.value: HTTPStatus.SERVICE_UNAVAILABLE,
        Code.UNAVAILABLE.value: HTTPStatus.SERVICE_UNAVAILABLE,
        Code.DEADLINE_EXCEEDED.value: HTTPStatus.GATEWAY_TIMEOUT,
    }
)


class HttpError(GerundError):
    """A failure whose status does not follow from its code."""

    def __init__(self, status: HTTPStatus, code: str, message: str, **headers: str) -> None:
        super().__init__(code, message)
        self.status = status
        self.headers = {name.replace("_", "-"): value for name, value in headers.items()}


@dataclass(slots=True)
class Request:
    # The model that the path names, if any.
    model: str
    # By lower-case name.
    headers: Mapping[str, str]
    # The two parts of the decompressed body.
    json: memoryview
    binary: memoryview
    # Holds the body's bytes now, and the answer's until it has left.
    claim: Claim

    def drop_body(self) -> None:
        self.json = self.binary = memoryview(b"")


@dataclass(slots=True)
class Response:
    parts: Sequence[Buffer] = ()
    headers: dict[str, str] = field(default_factory=dict)
    status: HTTPStatus = HTTPStatus.OK
    # In place of `parts`: a body that is made as it leaves. It is cancelled or closed when the
    # client goes. An error before its first piece gets a status; a later one cuts the connection.
    stream: Pieces | None = None

    @property
    def size(self) -> int:
        return sum(map(len, self.parts))


def json_response(data: object, status: HTTPStatus = HTTPStatus.OK) -> Response:
    return Response([json.dumps(data).encode()], {"content-type": JSON}, status)


def error_response(error: GerundError) -> Response:
    response = json_response(
        {"error": error.message, "code": error.code},
        _STATUS.get(error.code, HTTPStatus.INTERNAL_SERVER_ERROR),
    )
    if isinstance(error, HttpError):
        response.status = error.status
        response.headers |= error.headers
    elif isinstance(error, Unauthenticated):
        response.status = HTTPStatus.UNAUTHORIZED
        response.headers["www-authenticate"] = "Bearer"
    if error.retryable:
        response.headers["retry-after"] = "1"
    return response
