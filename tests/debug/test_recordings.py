"""`gectl record`, and the commands that take a recording."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import ml_dtypes
import numpy as np
import pytest

from gerund.format.recording import INDEX, Recording, RecordingWriter
from gerund.runtime.agreement import tensor_error
from gerund.wire.exchanges import Exchange
from tests.cli.gectl import gectl
from tests.daemon.fronts import FRONTS, FrontsDaemon
from tests.daemon.support import fails
from tests.debug.gectl_process import Watching
from tests.debug.networks import save, with_weights
from tests.runtime.support import run_onnxruntime


def layers(factor=1.0, given="x"):
    """`factor` spoils 'second', and the Exp after it magnifies the damage."""
    first, second = np.random.default_rng(0).normal(0, 0.5, (2, 16, 16)).astype(np.float32)
    return with_weights(
        f"""
        layers (float[n, 16] {given}) => (float[n, 16] y) {{
            [first] a = MatMul({given}, v)
            [active] b = Relu(a)
            [second] c = MatMul(b, w)
            [grow] y = Exp(c)
        }}
        """,
        v=first,
        w=second * np.float32(factor),
    )


def request(seed, rows=2):
    return {"x": np.random.default_rng(seed).standard_normal((rows, 16), np.float32)}


@pytest.fixture(scope="module")
def daemon():
    with FrontsDaemon() as daemon, daemon.client() as client:
        client.load(save(layers(), daemon.folder / "layers"), max_batch=8, max_batch_delay=0.05)
        yield daemon


@pytest.fixture(scope="module")
def recording(daemon):
    """One request through each front, then four at once, which are batched."""
    folder, count = daemon.folder / "traffic", len(FRONTS) + 4
    with Watching(daemon, "record", "layers", "--out", folder, "--count", count) as recorder:
        for seed, front in enumerate(FRONTS.values()):
            with closing(front(daemon, "layers", request(seed, rows=3))) as sent:
                sent.outputs()
        with daemon.client() as client, ThreadPoolExecutor(4) as pool:

            def ask(seed):
                client.infer("layers", request(seed), request_id=f"seed-{seed}")

            list(pool.map(ask, range(10, 14)))
        assert f"Saved {count} requests" in recorder.text()
    return folder


def load(daemon, model, *options, status):
    path = save(model, daemon.folder / "new")
    return gectl("load", path, *options, "--socket", daemon.socket, status=status)


def test_each_request_of_each_front_is_saved_with_its_answer(recording):
    exchanges = list(Recording(recording))
    for seed, exchange in enumerate(exchanges[: len(FRONTS)]):
        assert np.array_equal(exchange.inputs["x"], request(seed, rows=3)["x"])
    batched = {exchange.request_ids: exchange.inputs["x"] for exchange in exchanges[len(FRONTS) :]}
    for seed in range(10, 14):
        assert np.array_equal(batched[f"seed-{seed}",], request(seed)["x"])
    for exchange in exchanges:
        expected = run_onnxruntime(layers(), dict(exchange.inputs))["y"]
        np.testing.assert_allclose(exchange.outputs["y"], expected, rtol=1e-4)


def test_a_recording_ends_before_its_size_limit(daemon, tmp_path):
    # A request and its answer take 0.39 MiB, and travel in shared memory.
    arguments = ("record", "layers", "--out", tmp_path, "--max-size", 1, "--json")
    with Watching(daemon, *arguments) as recorder, daemon.client() as client:
        for seed in range(4):
            client.infer("layers", request(seed, rows=3200))
        (result,) = recorder.rest()
    assert (result["requests"], result["ended_by"]) == (2, "max_bytes")
    for seed, exchange in enumerate(Recording(tmp_path)):
        assert np.array_equal(exchange.inputs["x"], request(seed, rows=3200)["x"])
    assert "holds a recording already" in gectl(*arguments, status=1).out


# The smaller fault passes the tolerance only at the operator after it.
@pytest.mark.parametrize("factor", [1.5, 1.0008])
def test_a_faulty_model_is_stopped_and_its_operator_named(daemon, recording, factor):
    with daemon.client() as client:
        (before,) = client.list()
        shown = load(daemon, layers(factor), "--name", "layers", "--verify", recording, status=1)
        (after,) = client.list()
    assert "First to diverge: MatMul 'second'" in shown.err and "old model still" in shown.err
    assert (after.checksum, after.worker_pid) == (before.checksum, before.worker_pid)


def test_a_model_within_the_tolerance_is_loaded(daemon, recording):
    options = ("--name", "layers", "--verify", recording, "--json")
    near = load(daemon, layers(1.0008), *options, "--tolerance", 0.05, status=0).json
    assert near["verified"]["requests"] == len(FRONTS) + 4 and near["verified"]["error"] > 1e-3
    assert load(daemon, layers(), *options, status=0).json["verified"]["error"] < 1e-6


def test_a_model_that_refuses_the_recorded_requests_is_not_loaded(daemon, recording):
    failure = load(daemon, layers(given="z"), "--verify", recording, "--json", status=1).json
    assert failure["error"]["code"] == "verification_failed"
    assert "refuses recorded request number 1" in failure["error"]["message"]
    assert [m["name"] for m in gectl("list", "--json", "--socket", daemon.socket).json] == [
        "layers"
    ]


def test_bench_sends_the_recorded_requests_in_turn(daemon, recording, tmp_path):
    count = len(FRONTS) + 4
    with Watching(daemon, "record", "layers", "--out", tmp_path, "--count", count) as recorder:
        options = ("--inputs", recording, "-n", count, "--warmup", 0, "--socket", daemon.socket)
        gectl("bench", "layers", *options)
        recorder.text()
    for sent, recorded in zip(Recording(tmp_path), Recording(recording), strict=True):
        assert np.array_equal(sent.inputs["x"], recorded.inputs["x"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "has format 2"),
        ({"inputs": {"x": {"file": "../x.npy", "dtype": "float32"}}}, "lies outside it"),
        ({"outputs": None}, "not a whole recording"),
        ({"inputs": {"x": {"dtype": "float32"}}}, f"line 1 of {INDEX}: 'file' is missing"),
    ],
)
def test_a_damaged_recording_is_refused(daemon, recording, tmp_path, change, message):
    folder = shutil.copytree(recording, tmp_path / "copy")
    first = json.loads((folder / INDEX).read_text().splitlines()[0])
    (folder / INDEX).write_text(json.dumps(first | change))
    options = ("--inputs", folder, "--socket", daemon.socket)
    assert message in gectl("infer", "layers", *options, status=1).err


def test_what_is_no_recording_is_told_apart_from_a_damaged_one(tmp_path):
    for folder, lack in ((tmp_path, f"it has no {INDEX}"), (tmp_path / "x", "no such folder")):
        with fails("invalid_argument", f"is not a recording.*{lack}"):
            Recording(folder)


def test_an_edited_index_may_have_notes_and_a_broken_line_is_named(tmp_path):
    RecordingWriter(tmp_path).add(Exchange(request(0), {}))
    line = (tmp_path / INDEX).read_text().replace('"dtype"', '"note": "mine", "dtype"').strip()
    (tmp_path / INDEX).write_bytes(f"\ufeff{line}\r\n\r\n".encode())
    np.testing.assert_array_equal(Recording(tmp_path)[0].inputs["x"], request(0)["x"])
    (tmp_path / INDEX).write_text(f"{line}\n\n{line[:-9]}")
    with fails("invalid_argument", f"line 3 of {INDEX}"):
        Recording(tmp_path)


def test_requests_stay_private_in_a_folder_that_others_can_read(tmp_path):
    tmp_path.chmod(0o755)
    RecordingWriter(tmp_path).add(Exchange(request(0), {}))
    assert [path.stat().st_mode & 0o077 for path in tmp_path.iterdir()] == [0, 0]


def test_every_kind_of_tensor_comes_back_as_it_was(tmp_path):
    tensors = {
        "../text": np.array([["é", "a\0"]], object),
        "narrow": np.array([1.5, -2], ml_dtypes.bfloat16),
        "scalar": np.array(True),
        "empty": np.zeros((0, 3), np.int64),
    }
    sent = Exchange(tensors, {}, {"count": np.array(3)}, 2**63 - 1, ["id"], 5.0)
    RecordingWriter(tmp_path).add(Exchange.from_buffer(b"".join(sent.to_buffers())))
    (found,) = Recording(tmp_path)
    assert (found.seed, found.request_ids, found.variables) == (sent.seed, ("id",), {"count": 3})
    for name, array in tensors.items():
        np.testing.assert_array_equal(found.inputs[name], array, strict=True)


@pytest.mark.parametrize(
    ("found", "expected", "error"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([3e200, 4.5e200], [3e200, 4e200], 0.1),
        ([np.nan, 1.0], [np.nan, 1.0], 0),
        ([np.nan, 1.0], [1.0, 1.0], np.inf),
        ([1.0], [0.0], np.inf),
        ([1e-9], [0.0], 0),
        ([1.0], [1.0, 1.0], np.inf),
        ([1000, 5, 6, 7], [1001, 5, 6, 7], 0.25),
    ],
)
def test_the_error_of_an_output(found, expected, error):
    assert tensor_error(np.array(found), np.array(expected)) == pytest.approx(error)
