"""What can be known of the `cuda` driver on any machine."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

from gerund.drivers.cuda.nvrtc import Nvrtc
from gerund.errors import GerundError
from tests.cuda import simulation
from tests.cuda.support import graph_of
from tests.daemon.harness import Daemon, wait_until
from tests.debug.networks import save
from tests.drivers.nodes import sample

OPEN = (
    "from gerund.drivers import contract, open_driver; "
    "open_driver('cuda', contract.DriverOptions())"
)
CORE = (
    "tests/cuda",
    "tests/drivers/test_driver_conformance.py",
    "tests/compiler/test_rewrite_traps.py",
)


@pytest.fixture(scope="module")
def folder():
    if reason := simulation.why_no_simulation():
        pytest.skip(reason)
    return simulation.build()


def python(*arguments, env):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=env, cwd=simulation.ROOT, capture_output=True, text=True)


def test_a_missing_extra_is_named():
    ended = python("-c", f"import sys; sys.modules['cuda'] = None; {OPEN}", env=os.environ)
    assert "not installed: pip install 'gerund[cuda]'" in ended.stderr.splitlines()[-1]


def test_a_missing_gpu_is_named():
    pytest.importorskip("cuda.bindings")
    ended = python("-c", OPEN, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert "needs an NVIDIA GPU, but" in ended.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    "selection",
    [
        pytest.param(("gpu and not models", *CORE), id="core"),
        pytest.param(
            ("gpu", "-k", "not batch32", "--ignore", "tests/models"),
            id="all",
            marks=[pytest.mark.models, pytest.mark.timeout(3600)],
        ),
    ],
)
def test_the_gpu_tests_pass_in_simulation_and_their_kernels_compile(folder, selection):
    ended = python("-m", "pytest", "-q", "-m", *selection, env=simulation.environment(folder))
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert re.search(r"\d\d passed", ended.stdout), ended.stdout
    compiler = Nvrtc(90)
    for path in (folder / "kernels").glob("*.cu"):
        source = path.read_text()
        assert compiler.cubin(source[source.index("struct Args") :]).startswith(b"\x7fELF")


def test_a_sticky_fault_restarts_that_worker_alone(folder, tmp_path):
    graph, feed = graph_of(lambda b, x: b.op("Sigmoid", x), sample((2, 3, 4, 5)))
    path, fault = save(graph, tmp_path / "net"), tmp_path / "fault"
    env = simulation.environment(folder) | {"SIMULATED_GPU_FAULT": str(fault)}
    with Daemon(env=env) as daemon, daemon.client() as client:
        for name in ("hit", "spared"):
            client.load(path, name, device="cuda", tf32=True)
        wanted = client.infer("spared", feed)["y0"].tobytes()
        fault.touch()
        with pytest.raises(GerundError) as failure:
            client.infer("hit", feed)
        assert failure.value.code == "worker_failed"
        assert client.infer("hit", feed)["y0"].tobytes() == wanted
        assert {m.name: m.restarts for m in client.list()} == {"hit": 1, "spared": 0}
        wait_until(lambda: "CUDA_ERROR_ILLEGAL_ADDRESS" in daemon.log())


def test_a_product_goes_on_with_the_next_algorithm_when_one_is_refused(folder, tmp_path):
    weights = sample((5, 7), seed=1)
    graph, feed = graph_of(lambda b, x: b.op("MatMul", x, weights), sample((3, 5)))
    env = simulation.environment(folder) | {"SIMULATED_REFUSED_ALGORITHMS": "3"}
    with Daemon(env=env) as daemon, daemon.client() as client:
        client.load(save(graph, tmp_path / "net"), "net", device="cuda")
        # The plain run, the capture and a replay.
        for _ in range(3):
            np.testing.assert_allclose(client.infer("net", feed)["y0"], feed["x0"] @ weights, 1e-5)
        (segment,) = client.inspect("net", plan=True)["plan"]["segments"]
        assert "host" not in {task["kind"] for task in segment["tasks"]}
