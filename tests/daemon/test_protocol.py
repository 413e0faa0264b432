import struct

import pytest

from gerund.wire.codec import Encoder
from gerund.wire.messages import hello
from tests.daemon.support import Raw, info_of, paused, x_of

MODELS = {"double": {}}
TENSOR = {"dtype": "float32", "shape": [1], "offset": 0, "size": 4}


def test_another_protocol_is_refused_with_both_versions(daemon):
    with Raw(daemon, greet=False) as raw:
        raw.send(hello() | {"protocol": 99})
        code, message = raw.error(None)
    assert code == "version_mismatch"
    assert "protocol 99" in message and "protocol 1" in message


@pytest.mark.parametrize(
    "opening",
    [
        b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n",
        struct.pack("<IQ", 1, 0) + b"\xc1",
        (Encoder().encode({"id": 1, "op": "list"})),
        (Encoder().encode({"op": "hello"})),
        (Encoder().encode(hello() | {"files": 1})),
    ],
    ids=["http", "not msgpack", "no hello", "no id", "missing file"],
)
def test_a_stranger_is_told_why_and_dropped(daemon, opening):
    with Raw(daemon, greet=False) as raw:
        raw.socket.sendall(opening)
        assert raw.error(None)[0] == "protocol_error"
        with pytest.raises(ConnectionError):
            raw.receive()


def test_unknown_keys_and_nils_are_ignored_and_unknown_ops_named(daemon):
    with Raw(daemon) as raw:
        nils = dict.fromkeys(["outputs", "timeout", "keep", "kept", "files", "output_file"])
        raw.infer(1, "double", x_of(4), from_the_future={"a": [1]}, **nils)
        raw.send({"id": 2, "op": "teleport"})
        assert raw.floats(1) == [8]
        code, message = raw.error(2)
    assert code == "unsupported" and "teleport" in message


def test_replies_overtake_each_other_and_a_call_can_be_cancelled(daemon, client):
    with Raw(daemon) as raw:
        with paused(info_of(client, "double").worker_pid):
            for call_id in (1, 2, 3):
                raw.infer(call_id, "double", x_of(call_id))
            raw.send({"id": 2, "op": "cancel"})
            assert raw.error(2)[0] == "cancelled"
        assert (raw.floats(1), raw.floats(3)) == ([2], [6])
        raw.send({"id": 1, "op": "cancel"})
        raw.settle()


@pytest.mark.parametrize(
    "fields",
    [
        {"model": 5},
        {"inputs": [TENSOR]},
        {"inputs": {"x": 1}},
        {"inputs": {"x": TENSOR | {"shape": [2]}}},
        {"inputs": {"x": TENSOR | {"shape": [-1]}}},
        {"inputs": {"x": TENSOR | {"shape": [2**40, 2**40]}}},
        {"inputs": {"x": TENSOR | {"offset": 4}}},
        {"inputs": {"x": TENSOR | {"dtype": "object"}}},
        {"inputs": {"x": TENSOR | {"file": 0}}},
        {"outputs": ["z"]},
        {"output_file": 0},
        {"keep": {"y": [1]}},
        {"timeout": float("nan")},
        {"request_id": "r" * 257},
    ],
    ids=str,
)
def test_a_malformed_request_fails_alone(daemon, fields):
    request = {"op": "infer", "model": "double", "inputs": {"x": TENSOR}}
    with Raw(daemon) as raw:
        raw.send(request | {"id": 1} | fields, [bytes(4)])
        raw.send(request | {"id": 2}, [struct.pack("<f", 1.5)])
        assert raw.error(1)[0] == "invalid_argument"
        assert raw.floats(2) == [3]
