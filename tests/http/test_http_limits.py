"""Bad, large, slow and unauthorised requests are refused, and the daemon serves on."""

import contextlib
import gzip
import json

import pytest

from gerund.errors import GerundError
from gerund_daemon.frontends.inference_protocol.tokens import check_token
from gerund_daemon.system.settings import Http
from tests.cli import small_models
from tests.daemon.harness import wait_until
from tests.daemon.support import limited
from tests.http.http_daemon import ADMIN, INFER, HttpDaemon, answer_on, json_request

PATH = "/v2/models/affine/infer"
LENGTH = "Inference-Header-Content-Length"
GZIP = {"Content-Encoding": "gzip"}
GOOD = json.dumps(json_request([1, 2, 3])).encode()
LIMITS = "max_frame_bytes = 40_000_000\nmax_json_bytes = 200_000\nmax_tensor_bytes = 30_000_000"


@pytest.fixture(scope="module")
def daemon():
    with HttpDaemon(limits=LIMITS) as daemon, daemon.client() as client:
        client.load(small_models.affine(daemon.folder / "affine.onnx"), device="emulator")
        yield daemon


def status(daemon):
    with daemon.client() as client:
        return client.status()


def assert_serves_on(daemon):
    assert daemon.request("POST", PATH, GOOD)[1]["outputs"][0]["data"] == [3, 5, 7]
    wait_until(lambda: status(daemon)["held_bytes"] == 0)
    assert "level=error" not in daemon.log()


def binary(shape, size, sent):
    tensor = {"name": "x", "datatype": "FP32", "shape": shape}
    fields = {"inputs": [tensor | {"parameters": {"binary_data_size": size}}]}
    head = json.dumps(fields | {"parameters": {"binary_data_output": True}}).encode()
    return head + bytes(sent), {LENGTH: len(head)}


def post(body, headers=None, length=None):
    headers = {"Host": "test", "Content-Length": length or len(body), **(headers or {})}
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"POST {PATH} HTTP/1.1\r\n{lines}\r\n".encode() + body


BAD_REQUESTS = [
    (b"{", {}, 400, "not valid JSON"),
    (b"[" * 100_000, {}, 400, "not valid JSON"),
    (b"[]", {}, 400, "JSON object"),
    ({}, {}, 400, "no 'inputs'"),
    ({"inputs": [3]}, {}, 400, "'inputs' must be a list"),
    ({"inputs": [{"name": "x", "datatype": "TEXT", "shape": [1]}]}, {}, 400, "datatype 'TEXT'"),
    ({"inputs": json_request([1, 2, 3])["inputs"] * 2}, {}, 400, "given twice"),
    (json_request([1, 2]), {}, 400, "its data has 2 values"),
    (json_request([[1], [2], [3]]), {}, 400, "its data has [3, 1]"),
    (json_request([1, 2, 1e39]), {}, 400, "cannot hold"),
    (json_request([1, 2, 3], [-1, 3]), {}, 400, "'shape'"),
    (json_request([], [0, 2**62, 2**62]), {}, 400, "cannot have the shape"),
    (json_request([], [2**40, 3]), {}, 413, "max_tensor_bytes"),
    (json_request([1, 2, 3], outputs=[{"name": "\ud800"}]), {}, 400, "output"),
    (json_request([1, 2, 3], parameters={"timeout": 10**400}), {}, 400, "'timeout'"),
    (*binary([1, 3], 12, sent=8), 400, "8 are left"),
    (*binary([1, 3], 12, sent=16), 400, "4 bytes that belong to no input"),
    (*binary([1, 3], -4, sent=12), 400, "binary_data_size of input 'x' is -4"),
    (*binary([1, 3], 8, sent=8), 400, "takes 12 bytes"),
    (GOOD, {LENGTH: "many"}, 400, "number of bytes"),
    (GOOD, {LENGTH: 9999}, 400, "the body has"),
    (GOOD, GZIP, 400, "damaged"),
    (gzip.compress(GOOD)[:-5], GZIP, 400, "cut short"),
    (gzip.compress(GOOD) + b"more", GZIP, 400, "bytes follow"),
    (GOOD, {"Content-Encoding": "br"}, 415, "gzip"),
    (GOOD + b" " * 3_000_000, {}, 413, "max_json_bytes"),
    (gzip.compress(GOOD + b" " * 3_000_000), GZIP, 413, "max_json_bytes"),
    (gzip.compress(bytes(41_000_000), 1), GZIP | {LENGTH: 2}, 413, "max_frame_bytes"),
]


@pytest.mark.parametrize(
    ("body", "headers", "wanted", "words"), BAD_REQUESTS, ids=[case[3] for case in BAD_REQUESTS]
)
def test_a_bad_request_is_told_why(daemon, body, headers, wanted, words):
    code, answer = daemon.request("POST", PATH, body, headers)
    assert code == wanted
    assert words in answer["error"]
    assert_serves_on(daemon)


def test_unknown_routes_and_methods(daemon):
    assert daemon.request("GET", "/v3/models")[0] == 404
    assert daemon.request("GET", PATH)[0] == 405
    assert daemon.request("GET", "/v2/models/%ff%0a/ready")[0] == 404
    assert_serves_on(daemon)


def test_a_body_past_the_limit_is_refused_before_it_is_sent(daemon):
    with daemon.connect() as sock:
        sock.sendall(post(b"", {LENGTH: 2}, length=10**12))
        assert answer_on(sock)[0] == 413
    assert_serves_on(daemon)


def test_connections_past_the_limit_get_a_retryable_error(daemon):
    with daemon.connect(), daemon.connect(), limited(daemon, max_connections=2):
        wait_until(lambda: daemon.request("GET", "/v2")[1].get("code") == "overloaded")
    wait_until(lambda: daemon.request("GET", "/v2")[0] == 200)


@pytest.mark.parametrize(
    ("tokens", "loopback", "offered", "may_infer", "may_manage"),
    [
        ({}, True, "", True, False),
        ({}, False, "Bearer ", False, False),
        ({"token": "a"}, True, "", True, False),
        ({"token": "a"}, True, "bearer a", True, True),
        ({"token": "a"}, False, "", False, False),
        ({"token": "a"}, False, "Basic a", False, False),
        ({"token": "a"}, False, "Bearer aa", False, False),
        ({"token": "a"}, False, "Bearer \xe9", False, False),
        ({"token": "a"}, False, "Bearer a", True, True),
        ({"token": "a", "infer_token": "i"}, False, "Bearer i", True, False),
        ({"infer_token": "i"}, True, "", False, False),
    ],
)
def test_what_a_token_allows(tokens, loopback, offered, may_infer, may_manage):
    def allowed(admin):
        with contextlib.suppress(GerundError):
            check_token(offered, Http(**tokens), loopback=loopback, admin=admin)
            return True
        return False

    assert (allowed(admin=False), allowed(admin=True)) == (may_infer, may_manage)


def test_an_infer_token_guards_every_route():
    with HttpDaemon(infer=True) as daemon:
        for path in ("/v2/health/live", "/metrics", "/v2"):
            codes = [daemon.request("GET", path, None, who)[0] for who in ({}, INFER, ADMIN)]
            assert codes == [401, 200, 200]
        path = "/v2/repository/models/absent/unload"
        codes = [daemon.request("POST", path, None, who)[0] for who in ({}, INFER, ADMIN)]
        assert codes == [401, 403, 404]
        with daemon.connect():
            assert daemon.stop() == 0


def test_off_loopback_the_daemon_does_not_start_without_a_token():
    with contextlib.closing(HttpDaemon(host="0.0.0.0", admin=False)) as daemon:
        daemon.spawn()
        assert daemon.process.wait() == 1
        assert "needs a token" in daemon.log()
