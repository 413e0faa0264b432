"""Short HTTP connections that are cut at every stage of a request, for tests and the benchmark."""

import itertools
import socket
import struct

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from tests.daemon.fronts import http_request

# Closing with this SO_LINGER resets the connection.
RESET = struct.pack("ii", 1, 0)
GAUGES = ("held_bytes", "http_connections", "tasks", "process_open_fds")


def stages(model):
    """What to send, and how many bytes of the answer to read before leaving; None reads it all."""
    small = http_request(model, {"x": np.ones(4, np.float32)})
    streamed = http_request(model, {"x": np.ones(2100, np.float32)}, binary_answer=False)
    body_at = small.index(b"\r\n\r\n") + 4
    expecting = small[: body_at - 2] + b"Expect: 100-continue\r\n\r\n"
    closing = small.replace(b"Host", b"Connection: close\r\nHost")
    return {
        "before a byte": (b"", 0),
        "in the head": (small[:20], 0),
        "before the body": (small[:body_at], 0),
        "after 100 Continue": (expecting, 1),
        "in the body": (small[:-5], 0),
        "while it is queued or runs": (small, 0),
        "with others pipelined": (small * 3, 0),
        "in a streamed answer": (streamed, 1),
        "after a refusal": (b"nonsense\r\n", 1),
        "while kept alive": (small, 1),
        "at the end": (closing, None),
    }


def cut_connections(daemon, model, count):
    """Each stage in turn, closed politely and then reset. The whole requests must succeed."""
    port = daemon.port
    cuts = itertools.cycle(itertools.product((False, True), stages(model).values()))
    for resets, (data, reads) in itertools.islice(cuts, count):
        with socket.create_connection(("127.0.0.1", port), timeout=60) as sock:
            sock.sendall(data)
            if reads is None:
                with sock.makefile("rb") as file:
                    answer = file.read()
                assert answer.startswith(b"HTTP/1.1 200"), answer
                assert answer.endswith(np.full(4, 2, np.float32).tobytes()), answer
            elif reads:
                sock.recv(reads)
            if resets:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, RESET)


def leftovers(daemon, gauges=GAUGES):
    """What the daemon holds, with the one connection that asks."""
    families = text_string_to_metric_families(daemon.request("GET", "/metrics")[1].decode())
    found = {f.name.removeprefix("gerund_"): f.samples[0].value for f in families if f.samples}
    return {name: found[name] for name in gauges}
