"""How a call's end is told in gRPC's trailers."""

from enum import IntEnum
from types import MappingProxyType
from urllib.parse import quote

from gerund.errors import Code, GerundError
from gerund_daemon.frontends.inference_protocol.tokens import Unauthenticated

SUCCESS = ((b"grpc-status", b"0"),)

# Clients refuse trailers past 8 KiB, and one character may be escaped as twelve bytes.
_LONGEST_MESSAGE = 500
_UNESCAPED = "".join(map(chr, range(0x20, 0x7F))).replace("%", "")


class Status(IntEnum):
    CANCELLED = 1
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    UNAUTHENTICATED = 16


_STATUSES = MappingProxyType(
    {
        Code.INVALID_ARGUMENT.value: Status.INVALID_ARGUMENT,
        Code.INVALID_MODEL.value: Status.FAILED_PRECONDITION,
        Code.VERSION_MISMATCH.value: Status.FAILED_PRECONDITION,
        Code.UNSUPPORTED.value: Status.UNIMPLEMENTED,
        Code.NOT_FOUND.value: Status.NOT_FOUND,
        Code.ALREADY_EXISTS.value: Status.ALREADY_EXISTS,
        Code.PERMISSION_DENIED.value: Status.PERMISSION_DENIED,
        Code.RESOURCE_EXHAUSTED.value: Status.RESOURCE_EXHAUSTED,
        Code.NON_FINITE.value: Status.OUT_OF_RANGE,
        # The one status that clients and proxies retry.
        Code.OVERLOADED.value: Status.UNAVAILABLE,
        Code.UNAVAILABLE.value: Status.UNAVAILABLE,
        Code.DEADLINE_EXCEEDED.value: Status.DEADLINE_EXCEEDED,
        Code.CANCELLED.value: Status.CANCELLED,
    }
)


def failure(error: GerundError) -> list[tuple[bytes, bytes]]:
    status = _STATUSES.get(error.code, Status.INTERNAL)
    if isinstance(error, Unauthenticated):
        status = Status.UNAUTHENTICATED
    message = quote(error.message[:_LONGEST_MESSAGE].strip(), _UNESCAPED, errors="replace")
    return [
        (b"grpc-status", b"%d" % status),
        (b"grpc-message", message.encode()),
        (b"gerund-code", error.code.encode()),
    ]
