"""One unary gRPC call, from its headers to its trailers."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from types import MappingProxyType

import trio

from gerund.errors import Code, GerundError
from gerund.wire.codec import Buffer
from gerund_daemon.frontends.grpc import statuses
from gerund_daemon.frontends.grpc.http2 import Connection, Stream
from gerund_daemon.frontends.grpc.messages import PREFIX, Call, Method, receive_message
from gerund_daemon.frontends.inference_protocol.requests import invalid
from gerund_daemon.frontends.inference_protocol.tokens import check_token
from gerund_daemon.models.gateway import Gateway
from gerund_daemon.serving.budget import Claim
from gerund_daemon.system.logs import internal_error

_HEAD = ((b":status", b"200"), (b"content-type", b"application/grpc"))
_FAILURE_HEAD = (*_HEAD, (b"grpc-accept-encoding", b"identity,deflate,gzip"))
_TIMEOUT = re.compile(rb"(\d{1,8})([HMSmun])")
_SECONDS = MappingProxyType({b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9})
# A model's queue keeps a request's deadline and counts it. This much later, we do for the rest.
_GRACE = 0.1


class Calls:
    def __init__(
        self, gateway: Gateway, methods: Mapping[bytes, Method], *, loopback: bool
    ) -> None:
        self._gateway, self._methods, self._loopback = gateway, methods, loopback

    async def answer(self, connection: Connection, stream: Stream) -> None:
        if not stream.headers.get(b"content-type", b"").startswith(b"application/grpc"):
            # gRPC's errors come with status 200, which other clients would take for success.
            connection.send_headers(stream, [(b":status", b"415")], last=True)
            return
        with self._gateway.claim() as claim:
            try:
                parts = await self._respond(connection, stream, claim)
            except GerundError as error:
                await refuse_call(error, connection, stream)
            except Exception as error:
                await refuse_call(internal_error(error), connection, stream)
            else:
                _begin_answer(connection, stream)
                await connection.send_body(stream, parts, claim.note_progress)
                connection.send_headers(stream, statuses.SUCCESS, last=True)
                await connection.flush()

    async def _respond(self, connection: Connection, stream: Stream, claim: Claim) -> list[Buffer]:
        method, limits = self._admit(stream), self._gateway.manager.settings.limits
        if stream.others >= limits.max_calls_per_connection:
            reason = f"max_calls_per_connection is {limits.max_calls_per_connection}; try again"
            raise GerundError(Code.OVERLOADED, f"this connection has too many calls: {reason}")
        timeout = _timeout(stream)
        deadline = trio.current_time() + timeout

        async def run() -> Sequence[Buffer]:
            request_id = stream.headers.get(b"x-request-id", b"").decode(errors="replace") or None
            message = await receive_message(stream, limits, claim)
            call = Call(
                message, claim, deadline, request_id, partial(_begin_answer, connection, stream)
            )
            del message
            return await method.handle(call)

        if timeout == math.inf:
            return _framed(await run(), claim)
        with trio.move_on_at(deadline + _GRACE):
            return _framed(await run(), claim)
        raise GerundError(Code.DEADLINE_EXCEEDED, f"the call's deadline of {timeout:g} s passed")

    def _admit(self, stream: Stream) -> Method:
        token = stream.headers.get(b"authorization", b"").decode("latin-1")
        settings = self._gateway.manager.settings.http
        # First, so that a stranger does not learn which methods there are.
        check_token(token, settings, loopback=self._loopback, admin=False)
        path = stream.headers.get(b":path", b"")
        method = self._methods.get(path)
        if method is None:
            raise GerundError(Code.UNSUPPORTED, f"there is no method {path.decode('latin-1'):.200}")
        if method.admin:
            check_token(token, settings, loopback=self._loopback, admin=True)
        return method


async def refuse_call(error: GerundError, connection: Connection, stream: Stream) -> None:
    head = () if stream.answered else _FAILURE_HEAD
    connection.send_headers(stream, [*head, *statuses.failure(error)], last=True)


def _begin_answer(connection: Connection, stream: Stream) -> None:
    if not stream.answered:
        connection.send_headers(stream, _HEAD)


def _timeout(stream: Stream) -> float:
    text = stream.headers.get(b"grpc-timeout")
    if text is None:
        return math.inf
    if match := _TIMEOUT.fullmatch(text):
        return int(match[1]) * _SECONDS[match[2]]
    raise invalid(f"grpc-timeout must be a number and a unit, such as 250m, not {text!r:.40}")


def _framed(parts: Sequence[Buffer], claim: Claim) -> list[Buffer]:
    size = sum(map(len, parts))
    if size >= 2**31:
        raise GerundError(Code.RESOURCE_EXHAUSTED, f"the answer has {size} bytes; gRPC takes 2 GiB")
    claim.settle(size)
    framed = [PREFIX.pack(False, size), *parts]
    # Each piece costs a frame.
    return [b"".join(framed)] if size < 1 << 16 else framed
