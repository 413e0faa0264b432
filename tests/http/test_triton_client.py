"""The unmodified tritonclient.http against a real daemon, and the metrics that it leaves."""

import os
import signal

import numpy as np
import pytest
import tritonclient.http as triton
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.cli import small_models
from tests.daemon.harness import wait_until
from tests.http.http_daemon import ADMIN, HttpDaemon, json_request

TYPES = ["bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]
TYPES += ["float16", "float32", "float64", "bfloat16"]


@pytest.fixture(scope="module")
def daemon():
    with HttpDaemon() as daemon, daemon.client() as client:
        client.load(small_models.affine(daemon.folder / "affine.onnx"))
        tensors = [(name, f"{name}/out", name, [None]) for name in TYPES]
        client.load(small_models.echo(daemon.folder / "echo.onnx", *tensors), device="emulator")
        yield daemon


@pytest.fixture
def client(daemon):
    with triton.InferenceServerClient(f"127.0.0.1:{daemon.port}") as client:
        yield client


def inputs(binary=True, **arrays):
    return [
        triton.InferInput(name, a.shape, np_to_triton_dtype(a.dtype)).set_data_from_numpy(a, binary)
        for name, a in arrays.items()
    ]


def metrics(daemon, model):
    """Samples by name and further label values."""
    _, text = daemon.request("GET", "/metrics")
    return {
        " ".join([sample.name, *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(text.decode())
        for sample in family.samples
        if sample.labels.pop("model", None) == model
    }


def test_health_and_metadata(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("affine")
    assert client.is_model_ready("affine", "1")
    assert not client.is_model_ready("affine", "2")
    assert not client.is_model_ready("absent")
    extensions = ["binary_tensor_data", "model_repository", "model_configuration", "statistics"]
    assert client.get_server_metadata()["extensions"] == extensions
    metadata = client.get_model_metadata("affine")
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 3]}]
    assert [output["name"] for output in metadata["outputs"]] == ["y", "z"]


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("rows", [0, 2, 30_000])
def test_infer(client, rows, binary, compression):
    x = np.arange(rows * 3, dtype=np.float32).reshape(rows, 3) / 4
    result = client.infer(
        "affine",
        inputs(binary, x=x),
        outputs=[triton.InferRequestedOutput("y", binary), triton.InferRequestedOutput("z", True)],
        request_id="r-7",
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    assert result.get_response()["id"] == "r-7"
    assert ("data" in result.get_output("y")) != binary
    np.testing.assert_array_equal(result.as_numpy("y"), 2 * x + 1)
    np.testing.assert_array_equal(result.as_numpy("z"), -x)


def test_every_datatype_in_one_request(client):
    arrays = {name: np.array([0, 1, 100]).astype(name) for name in TYPES}
    arrays["uint64"][2] = 2**64 - 1
    half = inputs(bfloat16=arrays.pop("bfloat16"))  # The client sends this type only as bytes.
    for binary in (True, False):
        wanted = [triton.InferRequestedOutput(f"{name}/out", False) for name in arrays]
        result = client.infer(
            "echo", inputs(binary, **arrays) + half, outputs=None if binary else wanted
        )
        for name, array in arrays.items():
            np.testing.assert_array_equal(result.as_numpy(f"{name}/out"), array, strict=True)
        if binary:
            assert result.as_numpy("bfloat16/out").tolist() == [0, 1, 100]


def test_errors_reach_the_client(client):
    x = np.ones((1, 3), np.float32)
    for model, arguments, status, words in [
        ("absent", {"inputs": inputs(x=x)}, "404", "absent"),
        ("affine", {"inputs": inputs(x=x.astype(np.int32))}, "400", "'x'.*float32.*int32"),
        ("affine", {"inputs": inputs(w=x)}, "400", "'w'"),
        ("affine", {"inputs": inputs(x=x), "sequence_id": 4}, "400", "sequence_id"),
        ("affine", {"inputs": inputs(x=np.ones((10**6, 3), "f")), "timeout": 1}, "504", "time-out"),
    ]:
        with pytest.raises(InferenceServerException, match=words) as caught:
            client.infer(model, **arguments)
        assert caught.value.status() == status
    assert client.infer("affine", inputs(x=x)).as_numpy("y").tolist() == [[3, 3, 3]]


def test_unload_index_and_load(daemon, client):
    def states():
        return {model["name"]: model["state"] for model in client.get_model_repository_index()}

    for change in (client.load_model, client.unload_model):
        with pytest.raises(InferenceServerException, match=r"\[401\]"):
            change("affine")
    client.unload_model("affine", headers=ADMIN)
    assert states() == {"affine": "UNAVAILABLE", "echo": "READY"}
    assert not client.is_model_ready("affine")
    assert len(daemon.request("POST", "/v2/repository/index", {"ready": True})[1]) == 1
    assert metrics(daemon, "affine") == {}

    with pytest.raises(InferenceServerException, match="only stored models"):
        client.load_model("affine", headers=ADMIN, config="{}")
    client.load_model("affine", headers=ADMIN)
    assert states() == {"affine": "READY", "echo": "READY"}
    assert client.infer("affine", inputs(x=np.ones((1, 3), "f"))).as_numpy("y").sum() == 9


def test_metrics_count_requests_from_both_doors(daemon):
    path = "/v2/models/counted/infer"
    with daemon.client() as client:
        model = client.load(daemon.folder / "affine.onnx", "counted")
        client.infer("counted", {"x": np.ones((7, 3), np.float32)})
        daemon.request("POST", path, json_request([1] * 21, [7, 3]))
        daemon.request("POST", path, json_request([1, 2], [1, 2]))
        _, answer = daemon.request("POST", path, json_request([3e38, "NaN", 0]))
        assert answer["outputs"][0]["data"] == ["Infinity", "NaN", 1]
        assert answer["parameters"] == {"guard_tripped": True}
        daemon.request("POST", "/v2/models/stranger/infer", json_request([1, 2, 3]))

        found = metrics(daemon, "counted")
        wanted = {
            "gerund_requests_total ok": 3,
            "gerund_requests_total invalid_argument": 1,
            "gerund_queue_seconds_count": 3,
            "gerund_compute_seconds_count": 3,
            "gerund_batch_size_bucket 1.0": 4,
            "gerund_overflows_total": 1,
            "gerund_dropped_records_total": 0,
            "gerund_worker_restarts_total": 0,
            "gerund_model_ready": 1,
        }
        assert {key: found[key] for key in wanted} == wanted
        assert found["gerund_plan_cache_hits_total"] >= 1
        assert found["gerund_plan_cache_misses_total"] >= 2
        assert metrics(daemon, "stranger") == {}

        os.kill(model.worker_pid, signal.SIGKILL)
        wait_until(lambda: metrics(daemon, "counted")["gerund_worker_restarts_total"] == 1)
        client.unload("counted")
