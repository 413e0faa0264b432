"""The unmodified tritonclient.grpc against a real daemon, and calls that no client would make."""

import gzip
import random
import sys
from contextlib import contextmanager
from pathlib import Path

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from google.protobuf.message import DecodeError
from h2.events import ConnectionTerminated
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from gerund.errors import GerundError
from gerund_daemon.frontends.grpc.generated import inference_pb2
from gerund_daemon.frontends.grpc.raw_fields import split_off
from tests.cli import small_models
from tests.daemon.fronts import FrontsDaemon, grpc_request
from tests.daemon.grpc_by_hand import HandMade, framed
from tests.daemon.harness import Daemon, wait_until
from tests.daemon.support import fails, info_of, limited, paused, x_of

ADMIN = {"authorization": "Bearer admin-token-for-tests"}
TYPED = {
    "bool": "bool_contents",
    **{f"int{bits}": "int_contents" for bits in (8, 16, 32)},
    **{f"uint{bits}": "uint_contents" for bits in (8, 16, 32)},
    **{"int64": "int64_contents", "uint64": "uint64_contents"},
    **{"float32": "fp32_contents", "float64": "fp64_contents"},
}


@pytest.fixture(scope="module")
def daemon(gem):
    with FrontsDaemon() as daemon, daemon.client() as client:
        client.load(gem("double"), device="emulator")
        tensors = [(name, f"{name}/out", name, [None]) for name in TYPED]
        client.load(small_models.echo(daemon.folder / "echo.onnx", *tensors), device="emulator")
        yield daemon
        wait_until(lambda: client.status()["held_bytes"] == 0)
        assert "internal_error" not in daemon.log()


@pytest.fixture
def remote(daemon):
    with triton.InferenceServerClient(daemon.grpc_address) as remote:
        yield remote


@pytest.fixture
def stub(daemon):
    with grpc.insecure_channel(daemon.grpc_address) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


@pytest.fixture
def by_hand(daemon):
    with HandMade(daemon.connect_grpc()) as connection:
        yield connection


def inputs(**arrays):
    return [
        triton.InferInput(name, a.shape, np_to_triton_dtype(a.dtype)).set_data_from_numpy(a)
        for name, a in arrays.items()
    ]


@contextmanager
def refused(status, match):
    with pytest.raises((InferenceServerException, grpc.RpcError), match=match) as caught:
        yield
    assert f"StatusCode.{status}" in str(caught.value)


def extremes(name):
    if name == "bool":
        return np.array([True, False])
    limits = np.finfo(name) if "float" in name else np.iinfo(name)
    return np.array([limits.min, limits.max], name)


def typed(**changes):
    tensors = {
        name: {"name": name, "datatype": np_to_triton_dtype(np.dtype(name)), "shape": [2]}
        | {"contents": {field: extremes(name).tolist()}}
        | changes.get(name, {})
        for name, field in TYPED.items()
    }
    return service_pb2.ModelInferRequest(model_name="echo", inputs=tensors.values())


def test_health_and_metadata(remote):
    assert remote.is_server_live() and remote.is_server_ready()
    asked = [("double", ""), ("double", "1"), ("double", "2"), ("absent", "")]
    assert [remote.is_model_ready(*model) for model in asked] == [True, True, False, False]
    assert remote.get_server_metadata().name == "gerund"
    metadata = remote.get_model_metadata("double", as_json=True)
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": ["-1"]}]
    with refused("NOT_FOUND", "no model is called '100% é'"):
        remote.get_model_metadata("100% é")
    with refused("UNIMPLEMENTED", "there is no method .*TraceSetting"):
        remote.get_trace_settings()


@pytest.mark.parametrize(
    ("size", "compression"),
    [(0, None), (3, None), (5_000_000, None), (300_000, "gzip"), (300_000, "deflate")],
)
def test_infer(remote, size, compression):
    x = np.arange(size, dtype=np.float32)
    result = remote.infer(
        "double", inputs(x=x), "1", request_id="r-7", compression_algorithm=compression
    )
    np.testing.assert_array_equal(result.as_numpy("y"), 2 * x)
    assert (result.get_response().id, dict(result.get_response().parameters)) == ("r-7", {})


def test_an_answer_says_that_the_guard_tripped(remote):
    response = remote.infer("double", inputs(**x_of(3e38))).get_response()
    assert response.parameters["guard_tripped"].bool_param


def test_every_datatype_travels_raw_and_typed(remote, stub):
    arrays = {name: extremes(name) for name in TYPED}
    for result in (
        remote.infer("echo", inputs(**arrays)),
        triton.InferResult(stub.ModelInfer(typed())),
    ):
        for name, array in arrays.items():
            np.testing.assert_array_equal(result.as_numpy(f"{name}/out"), array, strict=True)
    chosen = remote.infer(
        "echo", inputs(**arrays), outputs=[triton.InferRequestedOutput("int8/out")]
    )
    assert [output.name for output in chosen.get_response().outputs] == ["int8/out"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"contents": {"int_contents": [1, 128]}}, "128 out of bounds for int8"),
        ({"contents": {"int64_contents": [1, 2]}}, "takes int_contents, not int64_contents"),
        ({"shape": [3]}, r"shape \[3\], but its data has 2 values"),
        ({"shape": [-2]}, "sizes from 0 up"),
        ({"datatype": "FP16"}, "only in raw_input_contents"),
        ({"datatype": "INT9"}, "use one of BOOL"),
        ({"name": "bool"}, "given twice"),
    ],
)
def test_a_wrong_tensor_is_named(stub, change, reason):
    with refused("INVALID_ARGUMENT", reason):
        stub.ModelInfer(typed(int8=change))


def test_raw_contents_must_fit_the_inputs(stub):
    for change, reason in (
        (lambda r: r.raw_input_contents.append(b""), "1 inputs, but 2 raw contents"),
        (lambda r: r.inputs[0].shape.append(2), "takes 8 bytes, but it has 4"),
        (lambda r: r.inputs[0].contents.fp32_contents.append(1), "both typed and raw"),
    ):
        change(request := grpc_request("double", x_of(1)))
        with refused("INVALID_ARGUMENT", reason):
            stub.ModelInfer(request)


def test_extensions_that_would_change_the_answer_are_refused(remote):
    with refused("UNIMPLEMENTED", "sequence_id"):
        remote.infer("double", inputs(**x_of(1)), sequence_id=5)
    with refused("UNIMPLEMENTED", "classification"):
        remote.infer("double", inputs(**x_of(1)), outputs=[triton.InferRequestedOutput("y", 2)])


def test_a_cancelled_call_leaves_the_queue_and_spares_its_neighbours(stub, remote, client):
    with paused(info_of(client, "double").worker_pid):
        calls = [stub.ModelInfer.future(grpc_request("double", x_of(v))) for v in range(4)]
        wait_until(lambda: info_of(client, "double").queued == 3)
        with refused("DEADLINE_EXCEEDED", "while waiting"):
            remote.infer("double", inputs(**x_of(1)), timeout=1000)
        last = stub.ModelInfer.future(grpc_request("double", x_of(9)))
        wait_until(lambda: info_of(client, "double").queued == 4)
        last.cancel()
        wait_until(lambda: info_of(client, "double").queued == 3)
    answers = [triton.InferResult(call.result()).as_numpy("y").tolist() for call in calls]
    assert answers == [[0], [2], [4], [6]]


def test_limits(daemon, client, stub, by_hand):
    big = grpc_request("double", {"x": np.zeros(100_000, np.float32)})
    with limited(daemon, max_frame_bytes=100_000, max_json_bytes=200, max_tensor_bytes=400):
        for request, compression, limit in (
            (big, None, "max_frame_bytes"),
            (big, grpc.Compression.Gzip, "max_frame_bytes"),
            (typed(), None, "max_json_bytes"),
            (grpc_request("double", x_of(*range(101))), None, "max_tensor_bytes"),
        ):
            with refused("RESOURCE_EXHAUSTED", limit):
                stub.ModelInfer(request, compression=compression)
        # By its announcement alone.
        with fails("resource_exhausted", "max_frame_bytes"):
            by_hand.start("ModelInfer", b"\0\xff\xff\xff\xff", end=False).answer()
    with limited(daemon, max_calls_per_connection=1):
        by_hand.start("ModelInfer", b"\0", end=False)
        with fails("overloaded", "max_calls_per_connection"):
            by_hand.start("ServerLive", framed(b"")).answer()
    with (
        limited(daemon, max_connections=2),
        HandMade(daemon.connect_grpc()) as third,
        fails("overloaded", "max_connections"),
    ):
        third.start("ServerLive", framed(b"")).answer()
    assert third.headers["grpc-status"] == str(grpc.StatusCode.UNAVAILABLE.value[0])


def test_malformed_calls_fail_alone(by_hand):
    whole = framed(grpc_request("double", x_of(1)).SerializeToString())
    zipped = {"grpc-encoding": "gzip"}
    for body, headers, reason in (
        (b"", {}, "no message"),
        (whole[:-1], {}, "ends 1 bytes before"),
        (whole * 2, {}, "more than one message"),
        (framed(b"\x0a\x02\xff\xff"), {}, "no valid protobuf"),
        (framed(b"\x3a\x09"), {}, "ends within a field"),
        (framed(b"junk", True), zipped, "damaged"),
        (framed(gzip.compress(whole[5:])[:-1], True), zipped, "cut short"),
        (framed(b"", True), {"grpc-encoding": "zstd"}, "'zstd' is not supported"),
        (whole, {"grpc-timeout": "soon"}, "grpc-timeout must be"),
    ):
        with pytest.raises(GerundError, match=reason):
            by_hand.start("ModelInfer", body, headers).answer()
    by_hand.start("ModelInfer", whole, {"content-type": "text/plain"}).answer()
    assert by_hand.headers == {":status": "415"}
    answer = by_hand.start("ModelInfer", whole, {"x-request-id": "mine"}).answer()
    assert service_pb2.ModelInferResponse.FromString(answer).id == "mine"


def test_calls_and_connections_cut_at_any_stage_leave_nothing(daemon, client, by_hand):
    def descriptors():
        return len(list(Path(f"/proc/{daemon.pid}/fd").iterdir()))

    client.status()
    before, draw = descriptors(), random.Random(0)
    body = framed(grpc_request("double", x_of(*range(50))).SerializeToString())
    for _ in range(100):
        size = draw.choice([0, 3, 100, len(body)])
        by_hand.start("ModelInfer", body[:size], end=False)
        if size == len(body):
            by_hand.state.end_stream(by_hand.stream_id)
        by_hand.state.reset_stream(by_hand.stream_id)
        with HandMade(daemon.connect_grpc()) as other:
            other.start("ModelInfer", body[:size], end=draw.random() < 0.5)
            other.socket.sendall(draw.randbytes(draw.choice([0, 9, 200])))
    with daemon.connect_grpc() as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
        while stranger.recv(999):
            pass
    assert by_hand.start("ServerLive", framed(b"")).answer() == b"\x08\x01"
    wait_until(lambda: client.status()["held_bytes"] == 0 and descriptors() <= before)


def test_an_overlong_frame_ends_the_connection_before_it_is_whole(by_hand):
    by_hand.socket.sendall(b"\xff\xff\xff\0\0\0\0\0\1" + bytes(1 << 19))
    last_words = b"".join(iter(lambda: by_hand.socket.recv(999), b""))
    assert isinstance(by_hand.state.receive_data(last_words)[-1], ConnectionTerminated)


def test_raw_contents_are_split_off_as_protobuf_would_read_them():
    draw = random.Random(1)
    request = grpc_request("m", {"a": np.arange(40), "b": np.arange(0), "c": np.arange(3)})
    # With fields of every wire type that a later version of the protocol might add.
    whole = b"\xa0\x06\x80\x01\xa1\x06" + bytes(8) + request.SerializeToString() + b"\xa5\x06abcd"
    for trial in range(2000):
        data = bytearray(whole)
        for _ in range(trial % 3):
            data[draw.randrange(len(data))] = draw.randrange(256)
        try:
            stretches, raw = split_off(memoryview(data), 7)
            wanted = inference_pb2.InferRequest.FromString(bytes(data))
        except (GerundError, DecodeError):
            assert trial % 3
            continue
        found = inference_pb2.InferRequest.FromString(b"".join(stretches))
        assert not found.raw_input_contents
        found.raw_input_contents.extend(map(bytes, raw))
        assert found.SerializeToString(deterministic=True) == wanted.SerializeToString(
            deterministic=True
        )


def test_tokens_are_those_of_http(gem):
    infer = {"authorization": "Bearer infer-token-for-tests"}
    with (
        FrontsDaemon(infer=True) as daemon,
        daemon.client() as client,
        triton.InferenceServerClient(daemon.grpc_address) as remote,
    ):
        client.load(gem("double"), device="emulator")
        for headers in (None, {"authorization": "Bearer wrong"}):
            with refused("UNAUTHENTICATED", "token|Bearer"):
                remote.is_server_live(headers)
        assert remote.infer("double", inputs(**x_of(2)), headers=infer).as_numpy("y") == [4]
        with refused("PERMISSION_DENIED", "may not load or unload"):
            remote.unload_model("double", infer)
        remote.unload_model("double", ADMIN)
        (entry,) = remote.get_model_repository_index(infer).models
        assert (entry.name, entry.state) == ("double", "UNAVAILABLE")
        with refused("UNIMPLEMENTED", "only stored models"):
            remote.load_model("double", ADMIN, config="{}")
        remote.load_model("double", ADMIN)
        assert remote.is_model_ready("double", headers=infer)


@pytest.mark.parametrize(
    ("address", "prelude", "reason"),
    [
        ("127.0.0.1:0", "sys.modules['h2'] = None", "needs its extra: pip install 'gerund[grpc]'"),
        ("0.0.0.0:0", "pass", "gRPC on 0.0.0.0:0 can be reached from other hosts"),
    ],
)
def test_the_daemon_says_why_it_cannot_serve_grpc(address, prelude, reason):
    daemon = Daemon("--grpc", address)
    program = f"import sys; {prelude}; from gerund_daemon.main import main; main()"
    daemon.command[:3] = [sys.executable, "-c", program]
    with pytest.raises(AssertionError, match="gerundd exited") as caught, daemon:
        pass
    assert reason in str(caught.value).splitlines()[1]
