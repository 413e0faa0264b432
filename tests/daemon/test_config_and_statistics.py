"""Triton's two extensions, as its own clients read them over HTTP and gRPC."""

import time
from contextlib import closing

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from google.protobuf.json_format import ParseDict
from tritonclient.grpc import model_config_pb2, service_pb2

from tests.daemon.fronts import FRONTS, FrontsDaemon
from tests.daemon.support import fails


@pytest.fixture(scope="module")
def daemon(gem):
    with FrontsDaemon() as daemon:
        with daemon.client() as client:
            client.load(gem("lookup"), device="emulator", max_batch=8, max_batch_delay=0.001)
            client.load(gem("offset"), device="emulator")
        yield daemon


@pytest.fixture
def remotes(daemon):
    with (
        tritonclient.http.InferenceServerClient(f"127.0.0.1:{daemon.port}") as over_http,
        tritonclient.grpc.InferenceServerClient(daemon.grpc_address) as over_grpc,
    ):
        yield over_http, over_grpc


def config_of(remotes, *model):
    config = remotes[0].get_model_config(*model)
    # Triton's own schema refuses a key or a value that it lacks.
    assert (
        ParseDict(config, model_config_pb2.ModelConfig())
        == remotes[1].get_model_config(*model).config
    )
    return config


def statistics_of(remotes, *model):
    found = remotes[0].get_inference_statistics(*model)
    assert ParseDict(found, service_pb2.ModelStatisticsResponse()) == remotes[
        1
    ].get_inference_statistics(*model)
    return found["model_stats"]


def test_a_batched_model_leaves_out_its_first_axis(remotes):
    config = config_of(remotes, "lookup")
    assert (config["name"], config["max_batch_size"]) == ("lookup", 8)
    assert config["dynamic_batching"] == {"max_queue_delay_microseconds": 1000}
    (ids,), (y,) = config["input"], config["output"]
    assert (ids["name"], ids["data_type"], ids["dims"]) == ("ids", "TYPE_INT64", [-1])
    assert (y["name"], y["data_type"], y["dims"]) == ("y", "TYPE_FP32", [-1])


def test_any_other_model_shows_all_its_axes(remotes):
    config = config_of(remotes, "offset", "1")
    assert (config["max_batch_size"], "dynamic_batching" in config) == (0, False)
    inputs = [(tensor["name"], tensor["dims"], tensor["optional"]) for tensor in config["input"]]
    assert inputs == [("x", [-1, 1], False), ("b", [-1, 1], True)]


def test_statistics_count_every_front(daemon, remotes):
    began = time.time()
    for rows, front in enumerate(FRONTS.values(), 1):
        with closing(front(daemon, "lookup", {"ids": np.ones((rows, 2), np.int64)})) as request:
            request.outputs()
        with (
            closing(front(daemon, "lookup", {"ids": np.array([[9]])})) as request,
            fails("invalid_argument"),
        ):
            request.outputs()
    count, sizes = len(FRONTS), range(1, len(FRONTS) + 1)
    (found,) = statistics_of(remotes, "lookup", "1")
    assert (found["inference_count"], found["execution_count"]) == (sum(sizes), count)
    assert int(began * 1000) <= found["last_inference"] <= time.time() * 1000
    times = found["inference_stats"]
    assert {times[key]["count"] for key in ("success", "fail", "queue", "compute_infer")} == {count}
    assert times["success"]["ns"] > times["compute_infer"]["ns"] > 0
    batches = [
        (batch["batch_size"], batch["compute_infer"]["count"]) for batch in found["batch_stats"]
    ]
    assert batches == [(size, 1) for size in sizes]
    lookup, offset = statistics_of(remotes)
    assert (lookup, offset["name"], offset["inference_count"]) == (found, "offset", 0)


@pytest.mark.parametrize("path", ["absent/config", "absent/stats", "offset/versions/2/stats"])
def test_what_is_not_there(daemon, path):
    assert daemon.request("GET", f"/v2/models/{path}")[0] == 404


def test_a_model_called_stats_keeps_its_metadata(daemon, client, gem):
    client.load(gem("double"), "stats", device="emulator")
    assert daemon.request("GET", "/v2/models/stats")[1]["name"] == "stats"
    client.unload("stats")
