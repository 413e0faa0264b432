"""HTTP/1.1 itself, as RFC 9112 has it, and answers too large to hold as text."""

import gzip
import http.client
import json
import socket
import struct
import zlib

import numpy as np
import pytest

from tests.daemon.fronts import http_request
from tests.daemon.harness import PATIENCE, wait_until
from tests.daemon.support import limited, peak_bytes, write_model
from tests.http.http_daemon import HttpDaemon, json_request, read_answer
from tests.http.short_connections import cut_connections, leftovers

GOOD = json.dumps(json_request([1, 2], [2])).encode()
POST = b"POST /v2/models/double/infer HTTP/1.1\r\nHost: test\r\n"
SIZED = b"Content-Length: %d\r\n\r\n" % len(GOOD)
CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n"
CHUNKS = b"5;note=1\r\n%b\r\n%x\r\n%b\r\n0\r\n" % (GOOD[:5], len(GOOD) - 5, GOOD[5:])
LIVE = b"GET /v2/health/live HTTP/1.1\r\nHost: test\r\n\r\n"
UPGRADE = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"


def started(daemon, *models):
    with daemon.client() as client:
        for name in models:
            client.load(write_model(daemon.folder, name), device="emulator")
    return daemon


@pytest.fixture(scope="module")
def daemon():
    with HttpDaemon() as daemon:
        yield started(daemon, "double", "fill", "mixed")
        assert "level=error" not in daemon.log()


class Wire:
    """Reads answers in turn from one connection."""

    def __init__(self, daemon):
        self.socket = daemon.connect()
        self.send = self.socket.sendall
        self.file = self.socket.makefile("rb")

    def makefile(self, _mode):
        # http.client closes its file after each answer, and would lose what it had read ahead.
        return Unclosed(self.file)

    def response(self, method="GET"):
        response = http.client.HTTPResponse(self, method=method)
        response.begin()
        return response

    def answer(self):
        return read_answer(self.response())

    def doubled(self):
        status, body = self.answer()
        return status == 200 and body["outputs"][0]["data"] == [2, 4]


class Unclosed:
    def __init__(self, file):
        self.read, self.readline, self.flush = file.read, file.readline, file.flush

    def close(self):
        pass


@pytest.fixture
def wire(daemon):
    wire = Wire(daemon)
    with wire.socket, wire.file:
        yield wire
    with daemon.client() as client:
        wait_until(lambda: client.status()["held_bytes"] == 0)


@pytest.mark.parametrize(
    "request_bytes",
    [
        POST + SIZED + GOOD,
        POST + CHUNKED + CHUNKS + b"\r\n",
        POST + CHUNKED + CHUNKS + b"Content-Encoding: gzip\r\n\r\n",
        POST + UPGRADE + SIZED + GOOD,
        POST + UPGRADE + CHUNKED + CHUNKS + b"\r\n",
        b"\r\nPOST http://test/v2/models/d%6Fuble/infer?a=b HTTP/1.1\r\nHost: test\r\n"
        + SIZED
        + GOOD,
        POST.replace(b"1.1", b"1.0") + b"Connection: keep-alive\r\n" + SIZED + GOOD,
    ],
    ids=["sized", "chunked", "trailer", "upgrade", "chunked upgrade", "whole URL", "1.0"],
)
def test_a_request_reads_the_same_pipelined_and_byte_by_byte(wire, request_bytes):
    wire.send(request_bytes * 3)
    wire.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    assert [wire.doubled() for _ in range(3)] == [True] * 3
    for byte in request_bytes:
        wire.send(bytes([byte]))
    assert wire.doubled()


def test_pipelined_answers_keep_their_order_through_refusals(wire):
    absent = POST.replace(b"double", b"absent") + SIZED + GOOD
    wire.send(POST + SIZED + GOOD + absent + LIVE.replace(b"live", b"dead") + LIVE + b"?\r\n")
    assert [wire.answer()[0] for _ in range(5)] == [200, 404, 404, 200, 400]
    assert wire.file.read() == b""


def test_head_has_the_length_and_no_body(wire):
    wire.send(LIVE.replace(b"GET", b"HEAD") + LIVE)
    assert wire.response("HEAD").getheader("content-length") == str(len('{"live": true}'))
    assert wire.answer() == (200, {"live": True})


def test_a_client_that_asks_first_is_told_to_go_on_or_why_not(wire):
    wire.send(POST + b"Expect: 100-Continue\r\n" + SIZED)
    assert wire.file.read(25) == b"HTTP/1.1 100 Continue\r\n\r\n"
    wire.send(GOOD)
    assert wire.doubled()
    wire.send(POST + b"Expect: 100-continue\r\nContent-Length: 99999999999\r\n\r\n")
    assert wire.file.readline().startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (LIVE.replace(b"Host", b"Connection: close\r\nHost"), 200),
        (b"GET /v2 HTTP/1.0\r\n\r\n", 200),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400),
        (b"GET /v2 HTTP/2.0\r\nConnection: close\r\n\r\n", 505),
        (b"GET /v2 HTTP/1.1\r\nConnection: close\r\n\r\n", 400),
        (POST + b"Content-Length: 3\r\n" + CHUNKED + b"0\r\n\r\n", 400),
        (POST + b"Content-Length: 3\r\n" + SIZED + GOOD, 400),
        (POST + CHUNKED + b"zz\r\n" + LIVE, 400),
        (POST + b"Transfer-Encoding: gzip, chunked\r\n\r\n", 501),
        (POST + b"Expect: miracles\r\n" + SIZED, 417),
        (POST + b"Cookie: " + b"x" * 70_000 + b"\r\n\r\n", 431),
        (POST + b"Cookie: " + b"x" * 300_000, 431),
        (POST + b"A: b\r\n" * 20_000, 431),
        (b"GET /" + b"x" * 300_000, 431),
        (POST + CHUNKED + b"0\r\nTrailer: " + b"x" * 600_000, 431),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_what_ends_a_connection_is_answered_first(wire, request_bytes, status):
    wire.send(request_bytes)
    assert wire.answer()[0] == status
    assert wire.file.read() == b""


def test_a_head_that_stalls_is_timed_out(daemon):
    with limited(daemon, io_timeout=0.2), daemon.connect() as sock:
        sock.sendall(POST)
        assert sock.recv(12) == b"HTTP/1.1 408"


def test_short_connections_cut_at_every_stage_leave_nothing_behind(daemon):
    before = wait_until(lambda: (found := leftovers(daemon))["http_connections"] == 1 and found)
    with limited(daemon, max_connections=64):
        cut_connections(daemon, "double", 300)
    wait_until(lambda: all(count <= before[name] for name, count in leftovers(daemon).items()))


def fill(count, **options):
    return http_request("fill", {"n": np.array([count])}, binary_answer=False, **options)


@pytest.mark.parametrize("encoding", ["identity", "gzip", "deflate"])
@pytest.mark.parametrize("version", ["1.1", "1.0"])
def test_a_long_json_answer_is_streamed_whole(wire, encoding, version):
    line = f"HTTP/{version}\r\nAccept-Encoding: {encoding}".encode()
    wire.send(fill(50_000).replace(b"HTTP/1.1", line))
    response = wire.response()
    assert response.chunked == (version == "1.1")
    decode = {"identity": bytes, "gzip": gzip.decompress, "deflate": zlib.decompress}[encoding]
    assert json.loads(decode(response.read()))["outputs"][0]["data"] == [0] * 50_000


def test_text_that_must_precede_raw_bytes_is_held_within_the_budget(daemon):
    def ask(count):
        inputs = [
            {"name": name, "datatype": datatype, "shape": [count]}
            | {"parameters": {"binary_data_size": count * size}}
            for name, datatype, size in (("x", "FP32", 4), ("n", "INT64", 8))
        ]
        outputs = [{"name": "y"}, {"name": "total", "parameters": {"binary_data": True}}]
        text = json.dumps({"inputs": inputs, "outputs": outputs}).encode()
        body = text + np.full(count, 0.1, np.float32).tobytes() + bytes(8 * count)
        headers = {"Inference-Header-Content-Length": len(text)}
        return daemon.request("POST", "/v2/models/mixed/infer", body, headers)

    with limited(daemon, max_held_bytes=100_000):
        status, body = ask(5000)
    assert status == 413 and "max_held_bytes" in body["error"]
    status, body = ask(5000)
    assert status == 200
    assert json.loads(body[:-4])["outputs"][0]["data"] == [float(np.float32(0.2))] * 5000
    assert struct.unpack("<f", body[-4:])[0] == pytest.approx(500, rel=1e-4)


def test_a_huge_json_answer_costs_no_memory_and_ends_with_its_client_or_the_daemon():
    count = 25_000_000
    with HttpDaemon() as daemon, daemon.client() as client:
        started(daemon, "fill")
        before = peak_bytes(daemon.pid)
        with daemon.connect() as sock:
            sock.sendall(fill(count))
            assert sock.recv(12) == b"HTTP/1.1 200"
            assert 4 * count <= client.status()["held_bytes"] < 4 * count + 100_000
            assert peak_bytes(daemon.pid) - before < 5 * count
        wait_until(lambda: client.status()["held_bytes"] == 0)
        with daemon.connect() as sock:
            sock.sendall(fill(count))
            assert sock.recv(12) == b"HTTP/1.1 200"
            daemon.process.terminate()
            assert daemon.process.wait(PATIENCE) == 0
