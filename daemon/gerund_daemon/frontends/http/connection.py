"""One HTTP/1.1 connection: its requests, answered one after another."""

from collections import Counter
from contextlib import aclosing
from dataclasses import dataclass
from http import HTTPStatus

import structlog

from gerund.errors import Code, GerundError
from gerund_daemon.frontends.http.bodies import Body
from gerund_daemon.frontends.http.compression import compress
from gerund_daemon.frontends.http.messages import HttpError, Request, Response, error_response
from gerund_daemon.frontends.http.openai.errors import PATH_PREFIX, openai_error_response
from gerund_daemon.frontends.http.parsing import Head
from gerund_daemon.frontends.http.reading import RequestReader
from gerund_daemon.frontends.http.routing import Route, Router
from gerund_daemon.frontends.http.writing import ResponseWriter
from gerund_daemon.frontends.inference_protocol.requests import invalid
from gerund_daemon.frontends.inference_protocol.tokens import check_token
from gerund_daemon.frontends.tcp import ClientGone, TcpStream
from gerund_daemon.models.gateway import Gateway
from gerund_daemon.serving.budget import Claim
from gerund_daemon.system.logs import internal_error

# Most clients read no answer until they have sent their whole body, even one that is refused.
_DISCARD_SECONDS = 5
# A connection past max_connections has no slot, so it gets far less.
_REFUSAL_SECONDS = 0.1

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class HttpFront:
    """What all connections share."""

    gateway: Gateway
    router: Router
    # How many answers had each status.
    statuses: Counter[int]
    loopback: bool

    async def serve(self, stream: TcpStream) -> None:
        await _Connection(self, stream).serve()

    async def refuse(self, stream: TcpStream, error: GerundError) -> None:
        await _Connection(self, stream).end_with(error, _REFUSAL_SECONDS)


class _Connection:
    def __init__(self, front: HttpFront, stream: TcpStream) -> None:
        self._front = front
        self._manager = front.gateway.manager
        self._stream = stream
        self._io_timeout = self._manager.settings.limits.io_timeout
        self._reader = RequestReader(stream, self._io_timeout)
        self._keep_alive = True

    async def serve(self) -> None:
        while self._keep_alive:
            try:
                head = await self._reader.head()
            except HttpError as error:
                await self.end_with(error, _DISCARD_SECONDS)
                return
            with self._front.gateway.claim() as claim:
                await self._exchange(head, claim)
        await self._stream.linger(_DISCARD_SECONDS)

    async def end_with(self, error: GerundError, linger: float) -> None:
        """Answer without a request to go by."""
        response = error_response(error)
        response.headers["connection"] = "close"
        self._front.statuses[response.status] += 1
        with self._front.gateway.claim() as claim:
            await ResponseWriter(self._stream, linger, claim).whole(response, with_body=True)
        await self._stream.linger(linger)

    async def _exchange(self, head: Head, claim: Claim) -> None:
        writer = ResponseWriter(self._stream, self._io_timeout, claim)
        try:
            response = await self._respond(head, claim, writer)
            if response.stream:
                await self._send_stream(head, response, writer)
                return
        except GerundError as error:
            response = _explain(head, error)
        except ClientGone:
            raise
        except Exception as error:
            response = _explain(head, internal_error(error))
        finally:
            self._stream.end_on_hang_up(False)
        claim.settle(response.size)
        self._begin(head, response)
        await writer.whole(response, with_body=head.method != "HEAD")

    async def _respond(self, head: Head, claim: Claim, writer: ResponseWriter) -> Response:
        route, model = self._admit(head)
        body = Body(head.headers, self._manager.settings.limits, claim)
        if "expect" in head.headers and head.version == "1.1" and not self._reader.body_has_begun:
            await writer.go_on()
        request = Request(model, head.headers, *await body.read(self._reader), claim)
        del body
        self._stream.end_on_hang_up(True)
        response = await route.handle(request)
        if accepted := head.headers.get("accept-encoding"):
            await compress(response, accepted)
        return response

    def _admit(self, head: Head) -> tuple[Route, str]:
        _check_head(head)
        token, settings = head.headers.get("authorization", ""), self._manager.settings.http
        # Before routing, so that a stranger learns nothing from a 404.
        check_token(token, settings, loopback=self._front.loopback, admin=False)
        route, model = self._front.router.find(head.method, head.target)
        if route.admin:
            check_token(token, settings, loopback=self._front.loopback, admin=True)
        return route, model

    async def _send_stream(self, head: Head, response: Response, writer: ResponseWriter) -> None:
        """An error before the first piece is raised, and so still gets its own status."""
        assert response.stream
        chunked = head.version == "1.1"
        async with aclosing(response.stream) as pieces:
            first = await anext(pieces, b"")
            self._keep_alive = chunked
            self._begin(head, response)
            await writer.stream_head(response, chunked=chunked)
            if head.method == "HEAD":
                return
            try:
                with self._front.gateway.claim() as unsent:
                    await writer.stream_body(first, pieces, unsent, chunked=chunked)
            except ClientGone:
                raise
            except Exception as error:
                reason = error if isinstance(error, GerundError) else internal_error(error)
                log.info("http_stream_failed", code=reason.code, reason=reason)
                # With no last chunk, the client knows that the answer is not whole.
                raise ClientGone("the stream was cut short") from None

    def _begin(self, head: Head, response: Response) -> None:
        """Count the answer, and settle whether another request may follow it."""
        self._front.statuses[response.status] += 1
        self._reader.skip_body()
        self._keep_alive &= head.keep_alive and self._reader.at_end and not self._manager.stopping
        if not self._keep_alive:
            response.headers["connection"] = "close"
        elif head.version == "1.0":
            response.headers["connection"] = "keep-alive"


def _explain(head: Head, error: GerundError) -> Response:
    """In the shape of the API that the path belongs to, even if no route has that path."""
    return (openai_error_response if head.target.startswith(PATH_PREFIX) else error_response)(error)


def _check_head(head: Head) -> None:
    headers = head.headers
    if head.version not in ("1.1", "1.0"):
        message = f"this port speaks HTTP/1.1, not HTTP/{head.version}"
        raise HttpError(HTTPStatus.HTTP_VERSION_NOT_SUPPORTED, Code.UNSUPPORTED, message)
    if head.version == "1.1" and "host" not in headers:
        raise invalid("an HTTP/1.1 request needs a Host header")
    if (coding := headers.get("transfer-encoding")) and coding.lower() != "chunked":
        message = f"the transfer encoding {coding!r:.40} is not supported; use chunked"
        raise HttpError(HTTPStatus.NOT_IMPLEMENTED, Code.UNSUPPORTED, message)
    if (expectation := headers.get("expect")) and expectation.lower() != "100-continue":
        message = f"the expectation {expectation!r:.40} is not supported"
        raise HttpError(HTTPStatus.EXPECTATION_FAILED, Code.UNSUPPORTED, message)
