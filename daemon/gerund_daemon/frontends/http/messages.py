"""HTTP requests and responses, apart from how they travel."""

import json
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from types import MappingProxyType
from typing import Any, TypeAlias, TypeVar

import trio

from gerund.errors import Code, GerundError

Bytes: TypeAlias = bytes | bytearray | memoryview
Result = TypeVar("Result")

HEADER_LENGTH = "inference-header-content-length"
# Less JSON than this is handled faster than a thread can be woken.
LIGHT_JSON_BYTES = 16 * 1024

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


@dataclass(frozen=True, slots=True)
class Request:
    # The model that the path names, if any.
    model: str
    # By lower-case name.
    headers: Mapping[str, str]
    # The two parts of the decompressed body.
    json: memoryview
    binary: memoryview


@dataclass(slots=True)
class Response:
    parts: Sequence[Bytes] = ()
    headers: dict[str, str] = field(default_factory=dict)
    status: HTTPStatus = HTTPStatus.OK

    @property
    def size(self) -> int:
        return sum(map(len, self.parts))


def json_response(data: object, status: HTTPStatus = HTTPStatus.OK) -> Response:
    return Response([json.dumps(data).encode()], {"content-type": "application/json"}, status)


def error_response(error: GerundError) -> Response:
    response = json_response(
        {"error": error.message, "code": error.code},
        _STATUS.get(error.code, HTTPStatus.INTERNAL_SERVER_ERROR),
    )
    if isinstance(error, HttpError):
        response.status = error.status
        response.headers |= error.headers
    if error.retryable:
        response.headers["retry-after"] = "1"
    return response


def invalid(message: str) -> GerundError:
    return GerundError(Code.INVALID_ARGUMENT, message)


def parse_object(text: Bytes) -> dict[str, Any]:
    try:
        # The parser keeps the interpreter lock except inside Python callbacks, so without
        # these a large body would stall the event loop even from another thread.
        data = json.loads(
            bytes(text),
            parse_int=lambda digits: int(digits),
            parse_float=lambda digits: float(digits),
            object_hook=lambda members: members,
        )
    except (ValueError, RecursionError) as error:
        raise invalid(f"the request is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise invalid("the request must be a JSON object")
    return data


async def off_loop_if(heavy: bool, work: Callable[..., Result], *arguments: Any) -> Result:
    return await trio.to_thread.run_sync(work, *arguments) if heavy else work(*arguments)


async def compress(response: Response, accepted: str) -> None:
    """Encode the body as the `Accept-Encoding` header allows, if that is worth a thread."""
    offers = [offer.replace(" ", "").partition(";q=") for offer in accepted.lower().split(",")]
    names = [name for name, _, weight in offers if not weight or weight.strip("0.")]
    encoding = next((name for name in ("gzip", "deflate") if name in names), None)
    if encoding is None or response.size < 1024:
        return

    def deflate() -> list[Bytes]:
        stream = zlib.compressobj(1, wbits=zlib.MAX_WBITS + (16 if encoding == "gzip" else 0))
        return [*map(stream.compress, response.parts), stream.flush()]

    response.parts = await trio.to_thread.run_sync(deflate)
    response.headers |= {"content-encoding": encoding, "vary": "accept-encoding"}
