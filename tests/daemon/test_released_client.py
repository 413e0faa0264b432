"""The first release's own code, taken from the repository's history, beside today's daemon."""

import json
import os
import subprocess
import sys
from pathlib import Path

import onnx.parser
import pytest

from tests.daemon.harness import Daemon
from tests.daemon.support import GRAPHS, x_of

RELEASE = "f2dc25a"
ROOT = Path(__file__).parents[2]

PROGRAM = """
import json, sys
import numpy as np, trio
import gerund_client
from gerund_client import AsyncClient, Client, GerundError

def floats(*values):
    return np.array(values, np.float32)

async def later():
    async with AsyncClient() as client:
        return (await client.infer("square", {"x": floats(-4)}))["y"].tolist()

seen = {"source": gerund_client.__file__}
with Client() as client:
    client.load("square.onnx", threads=1)
    client.load("history.onnx", device="emulator")
    with client.subscribe("square", data="tensor", tensors=["y"]) as stream:
        seen["small"] = client.infer("square", {"x": floats(3)}, timeout=60)["y"].tolist()
        seen["dumped"] = stream.get(60).array.tolist()
    # The second answer comes through shared memory too.
    large = {"x": np.full(1 << 18, 5, np.float32)}
    seen["large"] = [np.unique(client.infer("square", large)["y"]).tolist() for _ in range(2)]
    seen["awaited"] = trio.run(later)
    keep = {"present": "past"}
    step = client.infer("history", {"past": floats(1, 2), "x": floats(3)}, keep=keep)
    step = client.infer("history", {"x": floats(4)}, keep=keep, kept=step.kept)
    client.release("history", step.kept)
    seen["kept"] = step["total"].tolist()
    seen["tripped"] = len(client.infer("square", {"x": floats(2.0**100)}).tripped)
    while not (groups := client.overflows("square")):
        pass
    seen["report"] = client.overflow_report(groups[0].reports[0].id).inputs["x"].array.tolist()
    client.unload("history", keep_stored=True)
    try:
        client.infer("history", {})
    except GerundError as error:
        seen["refusal"] = error.code
    seen["states"] = {model.name: model.state for model in client.list()}
print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A folder with the release's packages and two models, and the variables to run it with."""
    folder = tmp_path_factory.mktemp("release")
    packages = ["gerund", "daemon", "client"]
    archive = subprocess.run(["git", "archive", RELEASE, *packages], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy lacks the history back to {RELEASE}")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    for name in ("square", "history"):
        text = f'<ir_version: 9, opset_import: ["" : 18]> {name} {GRAPHS[name]}'
        model = onnx.parser.parse_model(text)
        # Records then have a module, which the release does not know of.
        model.graph.node[0].name = "/block/Mul"
        onnx.save(model, folder / f"{name}.onnx")
    path = f"{folder}:{folder}/daemon:{folder}/client"
    return folder, {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": ""}


def run_released(release, daemon, *arguments):
    folder, variables = release
    env = os.environ | variables | {"GERUND_SOCKET": str(daemon.socket)}
    ended = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=env, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def test_the_released_client_and_commands_work(release):
    with Daemon() as daemon:
        assert json.loads(run_released(release, daemon, "-c", PROGRAM)) == {
            "source": str(release[0] / "client/gerund_client/__init__.py"),
            **{"small": [9], "dumped": [9], "large": [[25], [25]], "awaited": [16], "kept": 10},
            **{"tripped": 1, "report": [2.0**100], "refusal": "not_found"},
            "states": {"history": "stored", "square": "ready"},
        }
        for line, wanted in {
            "status --limits": "max_queue_depth",
            "inspect square --plan": "Mul",
        }.items():
            assert wanted in run_released(release, daemon, "-m", "gerund_client.cli", *line.split())


def test_a_state_folder_that_the_released_daemon_wrote_opens(release):
    daemon = Daemon(env=release[1])
    daemon.command.insert(1, "-P")
    # The harness sets keys that the release lacks.
    daemon.config.write_text("")
    with daemon:
        load = "load square.onnx --max-batch 4 --device emulator"
        run_released(release, daemon, "-m", "gerund_client.cli", *load.split())
        assert daemon.stop() == 0
        daemon.env = os.environ
        daemon.start()
        with daemon.client() as client:
            assert client.infer("square", x_of(3))["y"].tolist() == [9]
            (model,) = client.list()
            assert (model.options.max_batch, model.options.device) == (4, "emulator")
