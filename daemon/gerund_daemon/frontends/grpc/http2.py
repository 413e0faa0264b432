"""HTTP/2 on trio. h2 keeps the protocol's state; this file waits, and bounds every wait."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from typing import TypeAlias

import trio
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError
from h2.settings import SettingCodes, Settings

from gerund.wire.codec import Buffer
from gerund_daemon.frontends.tcp import IDLE_SECONDS, ClientGone, Patience, TcpStream
from gerund_daemon.system.settings import Limits

Headers: TypeAlias = Sequence[tuple[bytes, bytes]]

_FRAME_BYTES = 1 << 16
# How far a client may send ahead. Streams take their data as it comes, so none of it piles up.
_WINDOW_BYTES = 16 << 20
# h2 checks a frame's length only once it has all of it.
_MOST_UNPARSED_BYTES = 4 * _FRAME_BYTES
# Seconds that a client gets to read our last frames. Closing before it would discard them.
_LINGER = 1.0
_WINDOW_EVENTS = (events.WindowUpdated, events.RemoteSettingsChanged)


class _State(H2Connection):
    # The default remembers 7 MB of finished streams for each connection.
    MAX_CLOSED_STREAMS = 256


class Stream:
    """One request, as its task sees it. The task is cancelled if the client gives up."""

    __slots__ = ("_arrived", "_chunks", "answered", "ended", "headers", "id", "others", "scope")

    def __init__(self, stream_id: int, headers: dict[bytes, bytes], others: int) -> None:
        self.id, self.headers = stream_id, headers
        # How many were under way on the connection when it began.
        self.others = others
        self.scope = trio.CancelScope()
        # Whether the request is all here, and whether its answer's headers have been sent.
        self.ended = self.answered = False
        self._chunks: deque[bytes] = deque()
        self._arrived: trio.Event | None = None

    async def receive(self, patience: Patience) -> bytes:
        """The body's next bytes, or none at its end."""
        while not (self._chunks or self.ended):
            self._arrived = trio.Event()
            with patience.waiting():
                await self._arrived.wait()
        chunk = self._chunks.popleft() if self._chunks else b""
        patience.earn(len(chunk))
        return chunk

    def deliver(self, data: bytes, *, ended: bool) -> None:
        self.ended = ended
        if data:
            self._chunks.append(data)
        if self._arrived is not None:
            self._arrived.set()


class Connection:
    """Runs `handle` in a task for each stream."""

    def __init__(
        self,
        tcp: TcpStream,
        handle: Callable[["Connection", Stream], Awaitable[None]],
        limits: Limits,
    ) -> None:
        self._tcp, self._handle, self._io_timeout = tcp, handle, limits.io_timeout
        # Past this h2 ends the connection, so it leaves room for calls that are only refused.
        most_streams = 2 * limits.max_calls_per_connection + 100
        # Headers are only ever looked up, and ours are constants: checking them would buy nothing.
        self._state = _State(
            H2Configuration(
                client_side=False,
                header_encoding=None,
                validate_inbound_headers=False,
                normalize_inbound_headers=False,
                validate_outbound_headers=False,
                normalize_outbound_headers=False,
            )
        )
        self._state.max_inbound_frame_size = _FRAME_BYTES
        self._state.local_settings = Settings(
            client=False,
            initial_values={
                SettingCodes.MAX_CONCURRENT_STREAMS: min(most_streams, 2**31 - 1),
                SettingCodes.MAX_HEADER_LIST_SIZE: self._state.DEFAULT_MAX_HEADER_LIST_SIZE,
                SettingCodes.MAX_FRAME_SIZE: _FRAME_BYTES,
                SettingCodes.INITIAL_WINDOW_SIZE: _WINDOW_BYTES,
            },
        )
        self._streams: dict[int, Stream] = {}
        self._unsent = bytearray()
        self._writing = trio.Lock()
        self._window_opened = trio.lowlevel.ParkingLot()
        self._last_used = trio.current_time()
        self._scope = trio.CancelScope()

    async def serve(self) -> None:
        """Until the client leaves, idles or breaks the protocol. The caller closes the socket."""
        self._state.initiate_connection()
        self._state.increment_flow_control_window(_WINDOW_BYTES)
        try:
            with self._scope:
                async with trio.open_nursery() as tasks:
                    tasks.start_soon(self._end_when_idle)
                    await self.flush()
                    await self._read(tasks)
        finally:
            with trio.move_on_after(_LINGER, shield=True), suppress(OSError, trio.TooSlowError):
                await self._take_leave()

    def send_headers(self, stream: Stream, headers: Headers, *, last: bool = False) -> None:
        """They leave with the next `flush`, unless the client has given up."""
        with suppress(ProtocolError):
            self._state.send_headers(stream.id, headers, end_stream=last)
        stream.answered = True

    async def send_body(
        self, stream: Stream, parts: Iterable[Buffer], note_progress: Callable[[], None]
    ) -> None:
        """Raises `trio.TooSlowError` if the client is too slow to make room."""
        state, patience, unflushed = self._state, Patience(self._io_timeout), 0
        for part in parts:
            rest = memoryview(part)
            while rest:
                room = state.local_flow_control_window(stream.id)
                if room <= 0 or unflushed >= _FRAME_BYTES:
                    patience.earn(unflushed)
                    await self._make_room(stream, patience)
                    note_progress()
                    unflushed = 0
                    continue
                size = min(room, len(rest), state.max_outbound_frame_size, 4 * _FRAME_BYTES)
                state.send_data(stream.id, rest[:size])
                rest, unflushed = rest[size:], unflushed + size

    async def flush(self) -> None:
        """A failure ends the connection. Cancelling leaves the rest to the next caller."""
        self._unsent += self._state.data_to_send()
        try:
            self._write()
            if self._unsent:
                await self._write_rest()
        except (OSError, trio.TooSlowError):
            self._scope.cancel()
            await trio.lowlevel.checkpoint()

    async def _make_room(self, stream: Stream, patience: Patience) -> None:
        with patience.waiting():
            await self.flush()
            # Even with room, others get a turn between the frames of a large answer.
            await trio.lowlevel.checkpoint()
            while self._state.local_flow_control_window(stream.id) <= 0:
                await self._window_opened.park()

    def _write(self) -> None:
        if self._unsent:
            with suppress(BlockingIOError):
                del self._unsent[: self._tcp.socket.send(self._unsent)]

    async def _write_rest(self) -> None:
        async with self._writing:
            while self._unsent:
                with trio.fail_after(self._io_timeout):
                    await trio.lowlevel.wait_writable(self._tcp.socket)
                self._write()

    async def _read(self, tasks: trio.Nursery) -> None:
        """Reads until requests begin, and then serves one while a new task reads on.

        That way a request reaches its worker without first waiting for a task to start.
        """
        try:
            first, *others = await self._next_streams()
        except (OSError, ProtocolError):
            self._scope.cancel()
            return
        tasks.start_soon(self._read, tasks)
        for stream in others:
            tasks.start_soon(self._run, stream)
        await self._run(first)

    async def _next_streams(self) -> list[Stream]:
        opened: list[Stream] = []
        unparsed = 0
        while not opened:
            data = await self._tcp.receive(2 * _FRAME_BYTES)
            happened = self._state.receive_data(data)
            for event in happened:
                self._dispatch(event, opened)
            replies = self._state.data_to_send()
            self._unsent += replies
            if self._unsent:
                # A client that leaves our frames unread is not read from either.
                await self.flush()
            unparsed = 0 if happened or replies else unparsed + len(data)
            if unparsed > _MOST_UNPARSED_BYTES:
                raise ClientGone("the client sent an overlong frame")
        return opened

    def _dispatch(self, event: events.Event, opened: list[Stream]) -> None:
        if isinstance(event, events.RequestReceived):
            opened.append(Stream(event.stream_id, dict(event.headers), len(self._streams)))
            self._streams[event.stream_id] = opened[-1]
        elif isinstance(event, events.DataReceived):
            self._state.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            if stream := self._streams.get(event.stream_id):
                stream.deliver(event.data, ended=False)
        elif isinstance(event, events.StreamEnded):
            if stream := self._streams.get(event.stream_id):
                stream.deliver(b"", ended=True)
        elif isinstance(event, events.StreamReset):
            if stream := self._streams.pop(event.stream_id, None):
                stream.scope.cancel()
        elif isinstance(event, _WINDOW_EVENTS):
            if self._window_opened:
                self._window_opened.unpark_all()
        elif isinstance(event, events.ConnectionTerminated):
            raise ClientGone("the client said goodbye")

    async def _run(self, stream: Stream) -> None:
        # A stream that was reset, or a connection that failed, refuses whatever is still sent.
        with stream.scope, suppress(ProtocolError):
            try:
                if stream.id in self._streams:
                    await self._handle(self, stream)
            except trio.TooSlowError:
                self._state.reset_stream(stream.id, ErrorCodes.CANCEL)
            else:
                if not stream.ended:
                    # The answer is complete, so the client may stop sending.
                    self._state.reset_stream(stream.id, ErrorCodes.NO_ERROR)
        self._streams.pop(stream.id, None)
        self._last_used = trio.current_time()
        await self.flush()

    async def _end_when_idle(self) -> None:
        while True:
            await trio.sleep(IDLE_SECONDS / 8)
            if not self._streams and trio.current_time() >= self._last_used + IDLE_SECONDS:
                self._scope.cancel()

    async def _take_leave(self) -> None:
        self._state.close_connection()
        self._unsent += self._state.data_to_send()
        await self._write_rest()
        await self._tcp.linger(_LINGER)
