"""Strings through a real daemon: each front, batches, limits, dumps, reports and `gectl`."""

import json

import grpc
import numpy as np
import onnx
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc import service_pb2, service_pb2_grpc

from gerund.format.dump_folder import DumpFolder, read_dump
from gerund.wire.tensors import unpack
from tests.cli.gectl import gectl
from tests.daemon.fronts import FrontsDaemon
from tests.daemon.support import Raw, fails, info_of, paused
from tests.debug.networks import read_step
from tests.runtime.support import parse

TEXTS = ["", "sí", "a\0", "\0b", "日本語🙂", 'say "hi"\n']
TAGS = """tags (string[n] text, float[n] x) => (string[n] echo, string[n] tag, float[n] y)
    <string blank = {"blank"}, string empty = {""}> {
    echo = Identity(text)  is_empty = Equal(text, empty)
    [choose] tag = Where(is_empty, blank, text)  [logarithm] y = Log(x) }"""
TAGGED = ["blank", *TEXTS[1:]]
ONES = np.ones(len(TEXTS), np.float32)
LIMIT = 2_000_000


@pytest.fixture(scope="module")
def daemon():
    limits = f"max_tensor_bytes = {LIMIT}"
    with FrontsDaemon(limits=limits) as daemon, pytest.MonkeyPatch.context() as patch:
        patch.setenv("GERUND_SOCKET", str(daemon.socket))
        onnx.save(parse(TAGS, 19), daemon.folder / "tags.onnx")
        daemon.loading = gectl("load", daemon.folder / "tags.onnx", "--max-batch", 2)
        yield daemon
        assert "internal_error" not in daemon.log()


def test_loading_warns_of_operators_in_numpy(daemon, client):
    assert "warning: Equal, Where run in numpy" in daemon.loading.err
    assert info_of(client, "tags").slow_operators == {"numpy": ["Equal", "Where"]}


def test_on_the_emulator_it_warns_only_of_the_reference(daemon, tmp_path):
    text = """g (int64 n, float low) => (y) <int64 length = {16}, float high = {4000}> {
        m = MelWeightMatrix(n, length, length, low, high)  y = Neg(m) }"""
    onnx.save(parse(text), tmp_path / "mel.onnx")
    warnings = gectl("load", tmp_path / "mel.onnx", "--device", "emulator").err.splitlines()
    assert [line.split(", ")[0] for line in warnings] == [
        "gectl: warning: MelWeightMatrix runs in onnx.reference"
    ]


@pytest.mark.parametrize("copies", [0, 1, 5000])
def test_the_socket(client, copies):
    inputs = {"text": np.array(TEXTS * copies, object), "x": np.tile(ONES, copies)}
    # The second request offers shared memory for the outputs.
    for _ in range(2):
        outputs = client.infer("tags", inputs)
        assert outputs["echo"].tolist() == TEXTS * copies
        assert outputs["tag"].tolist() == TAGGED * copies


def test_what_cannot_be_sent_is_named(client):
    with fails("invalid_argument", r"'text' holds '\\udc80' at \[1\], which has a lone surrogate"):
        client.infer("tags", {"text": ["a", "\udc80"], "x": ONES[:2]})
    with fails("invalid_argument", "'x' .* has the wrong type: got str"):
        client.infer("tags", {"text": ["a"], "x": ["1"]})


def test_limits_count_the_bytes_of_the_text(client):
    with fails("resource_exhausted", f"'text' number {LIMIT + 4}"):
        client.infer("tags", {"text": ["é" * (LIMIT // 2)], "x": ONES[:1]})
    blanks = LIMIT // 8
    with fails("resource_exhausted", f"'tag' number {9 * blanks}"):
        client.infer("tags", {"text": [""] * blanks, "x": np.ones(blanks, np.float32)})


def test_strings_of_different_lengths_share_a_batch(daemon, client):
    with Raw(daemon) as raw:
        with paused(info_of(client, "tags").worker_pid):
            raw.infer(9, "tags", {"text": np.array(TEXTS, object), "x": ONES})
            for call_id, text in enumerate(["", "a\0"]):
                raw.infer(call_id, "tags", {"text": np.array([text], object), "x": ONES[:1]})
            raw.settle()
        for call_id, tag in enumerate(["blank", "a\0"]):
            reply = raw.reply(call_id)
            result = reply.header["result"]
            assert result["batch_size"] == 2
            assert unpack(result["outputs"], reply.payload)["tag"].tolist() == [tag]


@pytest.mark.parametrize("copies", [1, 1000])
@pytest.mark.parametrize("front", ["json", "binary", "grpc"])
def test_tritons_clients(daemon, front, copies):
    triton = tritonclient.grpc if front == "grpc" else tritonclient.http
    address = daemon.grpc_address if front == "grpc" else f"127.0.0.1:{daemon.port}"
    form = {} if front == "grpc" else {"binary_data": front == "binary"}
    texts = np.array([text.encode() for text in TEXTS * copies], object)
    inputs = [
        triton.InferInput(name, array.shape, datatype).set_data_from_numpy(array, **form)
        for name, datatype, array in (
            ("text", "BYTES", texts),
            ("x", "FP32", np.tile(ONES, copies)),
        )
    ]
    with triton.InferenceServerClient(address) as client:
        result = client.infer("tags", inputs, outputs=[triton.InferRequestedOutput("tag", **form)])
    wanted = [text if front == "json" else text.encode() for text in TAGGED]
    assert result.as_numpy("tag").tolist() == wanted * copies


@pytest.mark.parametrize(
    ("given", "raw", "problem"),
    [
        ({"data": ["\ud800"]}, b"", "has a lone surrogate"),
        ({"data": [7]}, b"", "holds 7 at [0], which is not a string"),
        ({"data": ["a", "b"]}, b"", "its data has 2 values"),
        ({"parameters": {"binary_data_size": 5}}, b"\1\0\0\0\xff", "is not valid UTF-8"),
        ({"parameters": {"binary_data_size": 5}}, b"\2\0\0\0a", "end inside string 0"),
    ],
)
def test_bad_strings_over_http(daemon, given, raw, problem):
    head = json.dumps({"inputs": [{"name": "text", "datatype": "BYTES", "shape": [1], **given}]})
    headers = {"Inference-Header-Content-Length": str(len(head))}
    status, body = daemon.request("POST", "/v2/models/tags/infer", head.encode() + raw, headers)
    assert status == 400
    assert problem in body["error"]


def test_http_describes_them_as_bytes(daemon):
    assert daemon.request("GET", "/v2/models/tags")[1]["inputs"][0]["datatype"] == "BYTES"


def test_a_dump_has_the_strings_and_their_lengths(client, tmp_path):
    with client.subscribe("tags", ops=["choose"], mode="all", data="tensor") as stream:
        client.infer("tags", {"text": TEXTS, "x": ONES})
        records = read_step(stream)
    tag = records[-1]
    assert (tag.dtype, tag.array.tolist(), tag.stats.min, tag.stats.max) == ("str", TAGGED, 2, 9)
    folder = DumpFolder(tmp_path)
    for record in records:
        folder.add(record)
    folder.close()
    assert [r.array.tolist() for r in read_dump(tmp_path)] == [r.array.tolist() for r in records]


def test_a_report_keeps_the_strings_for_a_replay(daemon, client, tmp_path):
    assert client.infer("tags", {"text": TEXTS, "x": -ONES}).tripped == ["logarithm"]
    gectl("overflow", "tags", "--out", tmp_path)
    (inputs,) = tmp_path.glob("*/inputs.npz")
    replay = gectl("run", daemon.folder / "tags.onnx", "--inputs", inputs, "--json").json
    assert (replay["tripped"], replay["outputs"]["echo"]["data"]) == (["logarithm"], TEXTS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_gectl_reads_and_writes_json(daemon, tmp_path, encoding):
    text = json.dumps({"text": TEXTS, "x": ONES.tolist()}, ensure_ascii=False)
    (tmp_path / "in.json").write_text(text, encoding)
    gectl("infer", "tags", "--inputs", tmp_path / "in.json", "-o", tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text())["tag"] == TAGGED


def test_gectl_and_numpys_files(daemon, tmp_path):
    def infer(texts, *options, status=0):
        np.save(tmp_path / "in.npy", texts)
        given = f"text={tmp_path / 'in.npy'}"
        return gectl("infer", "tags", "-i", given, "--random", *options, status=status)

    infer(["", "sí"], "-o", tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as saved:
        assert saved["tag"].tolist() == ["blank", "sí"]
    assert r"['blank' 'a\x1b']" in infer(["", "a\x1b"]).out
    assert "save strings with .astype(str)" in infer(np.array(["a"], object), status=1).err
    assert "holds 1 at [0], which is not a string" in infer([1], status=1).err


def test_a_npy_file_never_loses_a_nul(daemon, tmp_path):
    (tmp_path / "in.json").write_text(json.dumps({"text": ["a\0"], "x": [1]}))
    options = "--inputs", tmp_path / "in.json", "--only", "echo", "-o", tmp_path / "out.npy"
    assert "use .json" in gectl("infer", "tags", *options, status=2).err


def test_made_up_strings_and_a_comparison(daemon, tmp_path):
    path = daemon.folder / "tags.onnx"
    assert gectl("compare", path, "--shape", "text=4", "--json").json["first"] is None
    onnx.save(parse(TAGS.replace('{"blank"}', '{"void"}'), 19), tmp_path / "other.onnx")
    (tmp_path / "in.json").write_text(json.dumps({"text": ["a", ""], "x": [1, 1]}))
    shown = gectl("compare", path, tmp_path / "other.onnx", "--inputs", tmp_path / "in.json").out
    assert "Where 'choose' (it differs in 1 string, first 'blank' against 'void')" in shown


def test_typed_contents_over_grpc(daemon):
    def infer(*texts):
        text = {"name": "text", "datatype": "BYTES", "contents": {"bytes_contents": texts}}
        x = {"name": "x", "datatype": "FP32", "contents": {"fp32_contents": [1] * len(texts)}}
        inputs = [tensor | {"shape": [len(texts)]} for tensor in (text, x)]
        request = service_pb2.ModelInferRequest(model_name="tags", inputs=inputs)
        return tritonclient.grpc.InferResult(stub.ModelInfer(request)).as_numpy("tag").tolist()

    with grpc.insecure_channel(daemon.grpc_address) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        assert infer(*map(str.encode, TEXTS)) == [text.encode() for text in TAGGED]
        with pytest.raises(grpc.RpcError, match=r"at \[1\], which is not valid UTF-8"):
            infer(b"a", b"\xff")
