"""TCP for the network fronts: binding, counting connections, and clients that are slow or gone."""

import errno
import ipaddress
import select
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import structlog
import trio

from gerund.errors import Code, GerundError
from gerund.wire.codec import Buffer
from gerund_daemon.frontends.accepting import accept_forever
from gerund_daemon.system.logs import internal_error
from gerund_daemon.system.settings import Http, Limits

# A connection with no request under way is closed after this long. Load balancers keep theirs for
# less, so that they are the ones to close it.
IDLE_SECONDS = 75

_IDLE_LOOK_SECONDS = 5
_READ_BYTES = 1 << 16
# A client that is slower than this, once `io_timeout` is used up, is timed out.
_SLOWEST_BYTES_PER_SECOND = 64 * 1024

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Listeners:
    sockets: Sequence[socket.socket]
    # Whether only this machine can reach them.
    loopback: bool


@asynccontextmanager
async def listening(protocol: str, address: str, tokens: Http) -> AsyncIterator[Listeners]:
    """Binds HOST:PORT, and logs each socket in an event such as `http_ready`."""
    with ExitStack() as stack:
        sockets: list[socket.socket] = []
        try:
            places = await _resolve(protocol, address)
            loopback = all(ipaddress.ip_address(place[0]).is_loopback for _, place in places)
            if not (loopback or tokens.token or tokens.infer_token):
                raise GerundError(
                    Code.INVALID_ARGUMENT,
                    f"{protocol} on {address} can be reached from other hosts, so it needs a "
                    "token: set http.token_file or http.infer_token_file",
                )
            for family, place in places:
                sock = socket.create_server(place, family=family, backlog=socket.SOMAXCONN)
                sockets.append(stack.enter_context(sock))
        except (OSError, UnicodeError) as error:
            # A name such as localhost may also stand for an IPv6 address that the machine lacks.
            if not sockets or getattr(error, "errno", None) == errno.EADDRINUSE:
                reason = getattr(error, "strerror", None) or error
                message = f"cannot serve {protocol} on {address}: {reason}"
                raise GerundError(Code.UNAVAILABLE, message) from error
        for sock in sockets:
            sock.setblocking(False)
            host, port, *_ = sock.getsockname()
            log.info(f"{protocol.lower()}_ready", host=host, port=port)
        yield Listeners(sockets, loopback)


async def _resolve(protocol: str, address: str) -> list[tuple[int, tuple[Any, ...]]]:
    """Each family and socket address, IPv4 first."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and len(port) < 6 and int(port) < 2**16):
        raise GerundError(
            Code.INVALID_ARGUMENT,
            f"the {protocol} address must be HOST:PORT, as in 127.0.0.1:8000, not {address!r}",
        )
    found = await trio.socket.getaddrinfo(host.strip("[]"), int(port), type=socket.SOCK_STREAM)
    return sorted({(family, place) for family, *_, place in found})


class ClientGone(ConnectionError):
    """The connection is over: it was closed or broken, or the client stopped reading."""


class Patience:
    """How long one transfer may still wait for its client. Bytes that move earn time back."""

    def __init__(self, io_timeout: float) -> None:
        self._most = self._left = io_timeout

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Raises trio.TooSlowError when the time is used up."""
        deadline = trio.current_time() + self._left
        with trio.fail_at(deadline):
            yield
        self._left = max(deadline - trio.current_time(), 0)

    def earn(self, size: int) -> None:
        self._left = min(self._left + size / _SLOWEST_BYTES_PER_SECOND, self._most)


class TcpStream:
    """One connection. Receiving and sending raise ClientGone."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = sock
        # Around the connection's task: cancelling it closes the connection.
        self.scope = trio.CancelScope()
        # Set it to 0 while waiting for a request, and to None when one comes. The server counts
        # it up, and closes the connection past IDLE_SECONDS: a timer for each request costs more.
        self.idle_seconds: int | None = None
        self._hung_up = self._ends_on_hang_up = False

    async def receive(self, most: int = _READ_BYTES) -> bytes:
        while True:
            await trio.lowlevel.wait_readable(self.socket)
            try:
                data = self.socket.recv(most)
            except BlockingIOError:
                continue
            except OSError as error:
                raise ClientGone(str(error)) from None
            if not data:
                raise ClientGone("the client closed the connection")
            return data

    async def send(self, data: Buffer, patience: Patience, moved: Callable[[], None]) -> None:
        """Gives other tasks no turn if the socket has room. `moved` hears of each write."""
        while True:
            try:
                sent = self.socket.send(data)
            except BlockingIOError:
                sent = 0
            except OSError as error:
                raise ClientGone(str(error)) from None
            moved()
            patience.earn(sent)
            if sent == len(data):
                return
            data = memoryview(data)[sent:]
            try:
                with patience.waiting():
                    await trio.lowlevel.wait_writable(self.socket)
            except trio.TooSlowError:
                raise ClientGone("the client left its answer unread") from None

    async def linger(self, seconds: float) -> None:
        """End our side, and discard what still comes.

        Closing with bytes unread would reset the connection, and the last answer with it.
        """
        with suppress(OSError), trio.move_on_after(seconds):
            self.socket.shutdown(socket.SHUT_WR)
            while True:
                await self.receive()

    def end_on_hang_up(self, ends: bool) -> None:
        """Whether the client's closing its side cancels `scope`, for when nobody is reading."""
        self._ends_on_hang_up = ends
        if ends and self._hung_up:
            self.scope.cancel()

    def hang_up(self) -> None:
        self._hung_up = True
        self.end_on_hang_up(self._ends_on_hang_up)


Serve: TypeAlias = Callable[[TcpStream], Awaitable[None]]
Refuse: TypeAlias = Callable[[TcpStream, GerundError], Awaitable[None]]


class TcpServer:
    """Runs `serve` for each connection, or `refuse` past max_connections, and then closes it."""

    def __init__(
        self, protocol: str, limits: Callable[[], Limits], serve: Serve, refuse: Refuse
    ) -> None:
        self._protocol = protocol
        self._limits = limits
        self._serve, self._refuse = serve, refuse
        self._streams: dict[int, TcpStream] = {}

    @property
    def connections(self) -> int:
        return len(self._streams)

    async def run(self, listeners: Listeners) -> None:
        # One watch for all connections, so that a request pays nothing for it.
        with select.epoll() as hang_ups:
            async with trio.open_nursery() as nursery:

                def accepted(sock: socket.socket) -> None:
                    nursery.start_soon(self._run_connection, sock, hang_ups)

                for listener in listeners.sockets:
                    nursery.start_soon(accept_forever, listener, accepted)
                nursery.start_soon(self._close_idle)
                while True:
                    await trio.lowlevel.wait_readable(hang_ups.fileno())
                    for descriptor, _ in hang_ups.poll(0):
                        self._streams[descriptor].hang_up()

    async def _close_idle(self) -> None:
        while True:
            await trio.sleep(_IDLE_LOOK_SECONDS)
            for stream in self._streams.values():
                if stream.idle_seconds is not None:
                    stream.idle_seconds += _IDLE_LOOK_SECONDS
                    if stream.idle_seconds > IDLE_SECONDS:
                        stream.scope.cancel()

    async def _run_connection(self, sock: socket.socket, hang_ups: select.epoll) -> None:
        with sock:
            try:
                stream, limit = TcpStream(sock), self._limits().max_connections
                if len(self._streams) < limit:
                    with self._counted(stream, hang_ups), stream.scope:
                        await self._serve(stream)
                else:
                    message = f"{self._protocol} is at max_connections, {limit}"
                    await self._refuse(stream, GerundError(Code.OVERLOADED, message))
            except OSError:
                pass
            except Exception as error:
                internal_error(error)

    @contextmanager
    def _counted(self, stream: TcpStream, hang_ups: select.epoll) -> Iterator[None]:
        descriptor = stream.socket.fileno()
        hang_ups.register(descriptor, select.EPOLLRDHUP | select.EPOLLONESHOT)
        self._streams[descriptor] = stream
        try:
            yield
        finally:
            del self._streams[descriptor]
            hang_ups.unregister(descriptor)
