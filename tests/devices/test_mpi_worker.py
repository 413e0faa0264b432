"""A model spread over real MPI processes, under the daemon and under the user's `mpiexec`."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

from gerund.format.recording import Recording
from gerund_client import GerundError
from tests.daemon.harness import Daemon, wait_until
from tests.daemon.support import Raw, fails, paused, process_state
from tests.debug.gectl_process import Watching
from tests.devices.launching import SCRIPTS, mpiexec
from tests.devices.networks import ENCODER, tokens
from tests.distances import relative_l2
from tests.runtime.support import parse, run_onnxruntime

PAIR = "cpu:0,cpu:1"


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    path = tmp_path_factory.mktemp("ranks") / "encoder.onnx"
    onnx.save(ENCODER, path)
    return path


@pytest.fixture(scope="module")
def daemon():
    with Daemon() as daemon:
        yield daemon


@pytest.fixture(scope="module")
def client(daemon):
    with daemon.client() as client:
        yield client


def ranks_of(model):
    children = Path(f"/proc/{model.worker_pid}/task/{model.worker_pid}/children")
    return list(map(int, children.read_text().split()))


def assert_answers(client, name, inputs):
    wanted = run_onnxruntime(ENCODER, inputs)["y"]
    assert relative_l2(client.infer(name, inputs, timeout=60)["y"], wanted) < 1e-5


@pytest.mark.parametrize(("cut", "axis", "parts"), [("batch", 0, (1, 2)), ("weights", 2, (8, 12))])
def test_subscribers_get_cut_tensors_whole(client, encoder, cut, axis, parts):
    client.load(encoder, name="m", device=PAIR, cut=cut)
    everything = onnx.ModelProto.FromString(ENCODER.SerializeToString())
    names = [node.output[0] for node in ENCODER.graph.node]
    everything.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names[:-1])
    wanted = run_onnxruntime(everything, tokens(3))
    unwatched = client.infer("m", tokens(3))["y"]
    with client.subscribe("m", tensors=names, data="tensor") as stream:
        np.testing.assert_array_equal(client.infer("m", tokens(3))["y"], unwatched)
        records = {r.tensor_name: r for r in (stream.get(timeout=60) for _ in names)}
    for name in names:
        assert relative_l2(records[name].array, wanted[name]) < 1e-5, name
        assert records[name].stats.max == pytest.approx(wanted[name].max(), 1e-4)
    assert (records["a"].cut_axis, records["a"].parts) == (axis, parts)
    client.unload("m")


def test_overflows_and_faults_carry_their_rank(client, tmp_path):
    text = """g (float[n,1] x, int64[n,1] i) => (float[n,1] y) <float[2] table = {1, 2}> {
      [root] r = Sqrt(x)
      [lookup] t = Gather(table, i)
      y = Add(r, t)
    }"""
    onnx.save(parse(text), tmp_path / "roots.onnx")
    client.load(tmp_path / "roots.onnx", name="roots", device=PAIR, cut="batch")
    fine = {"x": np.float32([[4], [9]]), "i": np.array([[0], [1]])}
    with client.subscribe("roots", overflow=True) as stream:
        assert client.infer("roots", fine | {"x": np.float32([[4], [-1]])}).tripped[0] == "root"
        client.infer("roots", fine | {"x": np.float32([[-4], [1]])})
        with pytest.raises(GerundError, match=r"'lookup'.*7"):
            client.infer("roots", fine | {"i": np.array([[0], [7]])})
        records = [stream.get(timeout=60) for _ in range(3)]
    assert [(r.op_name, r.rank) for r in records] == [("root", 1), ("root", 0), ("lookup", 1)]
    assert records[0].shape == (2, 1)
    assert client.infer("roots", fine)["y"].tolist() == [[3], [5]]
    client.unload("roots")


def test_a_cut_model_is_recorded_watched_and_verified(daemon, client, encoder, tmp_path):
    client.load(encoder, name="m", device=PAIR, cut="batch")
    condition = ("--type", "Softmax", "--when", "max > 0", "--json")
    with (
        Watching(daemon, "record", "m", "--out", tmp_path, "--count", 1) as recorder,
        Watching(daemon, "watch", "m", *condition) as watching,
    ):
        y = client.infer("m", tokens(3))["y"]
        recorder.text()
        report = client.overflow_report(watching.next()["report_id"])
    assert report.record.shape[0] == 3
    np.testing.assert_array_equal(report.inputs["ids"].array, tokens(3)["ids"])
    np.testing.assert_array_equal(Recording(tmp_path)[0].outputs["y"], y)

    faulty = onnx.ModelProto.FromString(ENCODER.SerializeToString())
    (weights,) = (tensor for tensor in faulty.graph.initializer if tensor.name == "wo")
    weights.CopyFrom(onnx.numpy_helper.from_array(2 * onnx.numpy_helper.to_array(weights), "wo"))
    onnx.save(faulty, tmp_path / "faulty.onnx")
    with fails("verification_failed", "First to diverge: MatMul 'project'"):
        client.load(tmp_path / "faulty.onnx", name="m", device=PAIR, cut="weights", verify=tmp_path)
    client.unload("m")


def test_ranks_sleep_when_idle_restart_together_and_leave_with_the_model(client, encoder):
    model = client.load(encoder, name="m", device=PAIR, cut="weights")
    first = ranks_of(model)
    assert len(first) == 2
    assert_answers(client, "m", tokens(2))
    mapped = Path(f"/proc/{first[0]}/maps").read_text().splitlines()
    # A file that still has its name would outlive a killed rank.
    assert not [line for line in mapped if "/dev/shm/" in line and "(deleted)" not in line]

    def wake_ups():
        status = Path(f"/proc/{first[1]}/status").read_text().splitlines()
        return sum(int(line.split()[1]) for line in status if "ctxt_switches" in line)

    def stays_asleep():
        before = wake_ups()
        time.sleep(0.2)
        return wake_ups() == before and "(sleeping)" in Path(f"/proc/{first[1]}/status").read_text()

    wait_until(stays_asleep)
    os.kill(first[1], signal.SIGKILL)
    wait_until(lambda: [m for m in client.list() if m.restarts == 1 and m.state == "ready"])
    assert_answers(client, "m", tokens(2))
    second = ranks_of(client.list()[0])
    client.unload("m")
    wait_until(lambda: not any(map(process_state, first + second)))


def test_a_rank_that_dies_fails_the_running_request(daemon, client, encoder):
    victim = ranks_of(client.load(encoder, name="m", device=PAIR, cut="weights"))[1]
    with Raw(daemon) as raw, paused(victim):
        raw.infer(1, "m", tokens(2))
        raw.settle()
        os.kill(victim, signal.SIGKILL)
        assert raw.error(1)[0] == "worker_failed"
    assert_answers(client, "m", tokens(2))
    client.unload("m")


def test_a_failed_load_says_why(client, encoder):
    with pytest.raises(GerundError, match="unknown cut 'width'"):
        client.load(encoder, name="m", device=PAIR, cut="width")


def test_gectl_run_joins_the_users_mpiexec(encoder, tmp_path):
    np.savez(tmp_path / "in.npz", **tokens(3))
    arguments = "--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npz", "--cut", "batch"
    printed = mpiexec(2, SCRIPTS / "gectl", "run", encoder, *arguments, "--json")
    assert len(printed.splitlines()) == 1
    wanted = run_onnxruntime(ENCODER, tokens(3))["y"]
    assert relative_l2(np.load(tmp_path / "out.npz")["y"], wanted) < 1e-5
