"""A gRPC call made frame by frame, so that a test can leave it at any stage."""

import struct
from contextlib import suppress
from urllib.parse import unquote

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection

from gerund.errors import GerundError

SERVICE = "/inference.GRPCInferenceService/"


def framed(message, compressed=False):
    return struct.pack(">?I", compressed, len(message)) + message


class HandMade:
    """One connection, on which the latest call is the one that is read."""

    def __init__(self, sock):
        self.socket = sock
        self.state = H2Connection(H2Configuration(header_encoding="utf-8"))
        self.state.initiate_connection()
        self._events = []
        # The daemon opens its windows at once.
        while not isinstance(self._next_event(), events.WindowUpdated):
            pass

    def start(self, method, body, headers=(), *, end=True):
        self.stream_id = self.state.get_next_available_stream_id()
        head = {":method": "POST", ":scheme": "http", ":path": SERVICE + method, ":authority": "a"}
        head |= {"content-type": "application/grpc", "te": "trailers", **dict(headers)}
        self.state.send_headers(self.stream_id, head.items())
        size = self.state.max_outbound_frame_size
        for start in range(0, len(body), size):
            self.state.send_data(self.stream_id, body[start : start + size])
        if end:
            self.state.end_stream(self.stream_id)
        self.flush()
        return self

    def answer(self):
        """The message, or a GerundError with the daemon's code. `headers` has all that came."""
        self.headers, body = {}, b""
        while True:
            event = self._next_event()
            if getattr(event, "stream_id", None) != self.stream_id:
                continue
            if isinstance(event, events.ResponseReceived | events.TrailersReceived):
                self.headers |= event.headers
            elif isinstance(event, events.DataReceived):
                body += event.data
                self.state.acknowledge_received_data(len(event.data), self.stream_id)
            elif isinstance(event, events.StreamEnded):
                break
        if self.headers.get("grpc-status", "0") != "0":
            raise GerundError(self.headers["gerund-code"], unquote(self.headers["grpc-message"]))
        return body[5:]

    def flush(self):
        # A daemon that has said its last may have closed, with its answer still to be read.
        with suppress(OSError):
            self.socket.sendall(self.state.data_to_send())

    def _next_event(self):
        while not self._events:
            self.flush()
            data = self.socket.recv(1 << 16)
            assert data, "the daemon closed the connection"
            self._events += self.state.receive_data(data)
        return self._events.pop(0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()
