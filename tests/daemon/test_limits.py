import struct
from contextlib import ExitStack

import msgpack
import numpy as np
import pytest

from gerund.wire.messages import hello
from tests.daemon.harness import wait_until
from tests.daemon.support import Raw, fails, info_of, paused, x_of

CONFIG = """
[limits]
max_header_bytes = 4096
max_frame_bytes = 3_000_000
max_tensor_bytes = 2_000_000
max_held_bytes = 5_000_000
max_arena_bytes = 50_000_000
max_model_bytes = 100_000
max_nesting = 6
max_queue_depth = 8
max_connections = 4
max_models = 2
max_threads = 4
io_timeout = 3
"""
MODELS = {"double": {}, "fill": {}}


def test_a_huge_frame_is_refused_before_its_payload_comes(daemon):
    header = msgpack.packb({"id": 1, "op": "infer"})
    with Raw(daemon) as raw:
        raw.socket.sendall(struct.pack("<IQ", len(header), 2**60) + header)
        code, message = raw.error(1)
    assert code == "resource_exhausted" and "max_frame_bytes is 3000000" in message


def test_the_connection_outlives_a_refused_frame(daemon):
    with Raw(daemon) as raw:
        raw.infer(1, "double", {"x": np.zeros(1_000_000, np.float32)})
        raw.send({"id": 2, "op": "list", "deep": [[[[[[1]]]]]]})
        raw.infer(3, "double", x_of(1))
        assert "max_frame_bytes" in raw.error(1)[1]
        assert "max_nesting" in raw.error(2)[1]
        assert raw.floats(3) == [2]


def test_tensors_and_memory_are_bounded(client):
    with fails("resource_exhausted", "'x'.*max_tensor_bytes"):
        client.infer("double", {"x": np.zeros(600_000, np.float32)})
    with fails("resource_exhausted", "'y'.*max_tensor_bytes"):
        client.infer("fill", {"n": [600_000]})
    with fails("resource_exhausted", "max_arena_bytes is 50,000,000"):
        client.infer("fill", {"n": [2**40]})
    assert client.infer("fill", {"n": [3]})["y"].tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("request_fields", "limit"),
    [
        ({"model": "double", "size": 100_001}, "max_model_bytes"),
        ({"model": "double", "size": 1, "options": {"threads": 5}}, "max_threads"),
        ({"model": "third", "size": 1}, "max_models"),
    ],
)
def test_a_load_past_a_limit_is_refused_before_the_upload(raw, request_fields, limit):
    with fails("resource_exhausted", limit):
        raw.call("load", **request_fields)


def test_held_bytes_are_bounded(daemon, client):
    inputs = {"x": np.ones(450_000, np.float32)}
    with Raw(daemon) as raw, paused(info_of(client, "double").worker_pid):
        raw.infer(1, "double", x_of(1))
        for call_id in (2, 3, 4):
            raw.infer(call_id, "double", inputs)
        code, message = raw.error(4)
        assert code == "overloaded" and "max_held_bytes" in message
        raw.link.close()
        wait_until(lambda: client.status()["held_bytes"] == 0)


def test_unread_replies_count_as_held(daemon, client, raw):
    served = info_of(client, "fill").requests
    for call_id in range(6):
        raw.infer(call_id, "fill", {"n": np.array([450_000])})
    wait_until(lambda: info_of(client, "fill").requests == served + 6)
    assert client.status()["held_bytes"] <= 5_000_000


def test_connections_are_bounded_with_a_few_spare_for_operators(daemon, client):
    wait_until(lambda: client.status()["connections"] == 1)
    with ExitStack() as stack:
        for _ in range(4 + 8 - 1):
            stack.enter_context(Raw(daemon))
        with daemon.client() as extra, fails("overloaded", "max_connections"):
            extra.list()
    wait_until(lambda: client.status()["connections"] == 1)


def test_silence_half_frames_stalled_uploads_and_unread_replies_time_out(daemon, client):
    with Raw(daemon, greet=False) as silent, Raw(daemon) as half, Raw(daemon) as deaf:
        half.socket.sendall(b"\x05\x00")
        deaf.infer(1, "fill", {"n": np.array([450_000])})
        with Raw(daemon) as stalled:
            stalled.send({"id": 1, "op": "load", "model": "double", "size": 10})
            assert "item" in stalled.receive().header
            assert stalled.error(1)[0] == "deadline_exceeded"
        assert silent.error(None)[0] == half.error(None)[0] == "deadline_exceeded"
        wait_until(lambda: client.status()["connections"] == 1)
    assert client.status()["held_bytes"] == 0


def test_a_long_header_ends_the_connection(daemon):
    with Raw(daemon, greet=False) as raw:
        raw.send(hello() | {"padding": "x" * 5000})
        assert "max_header_bytes" in raw.error(None)[1]


def test_tenfold_overload_is_shed_while_status_and_unload_answer(daemon, client):
    with Raw(daemon) as raw:
        with paused(info_of(client, "double").worker_pid):
            for call_id in range(90):
                raw.infer(call_id, "double", x_of(call_id))
            assert {raw.error(call_id)[0] for call_id in range(9, 90)} == {"overloaded"}
            assert client.status()["models"][0]["queued"] == 8
            client.unload("fill")
        assert [raw.floats(call_id) for call_id in range(9)] == [[2 * n] for n in range(9)]
