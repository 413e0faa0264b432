"""From an ONNX file to the first answer, in a new Python process."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.engines import alternate
from benchmarks.models import model_path, sample_inputs
from benchmarks.setting import Setting
from tests.daemon.harness import Daemon

MODELS = ("minilm", "resnet50-qdq", "distilgpt2")
# Long enough for the daemon to have a spare worker again.
PAUSE_SECONDS = 3
MOST_ROUNDS = 3

GERUND = """
import sys
from gerund_client import Client
_, model, inputs, threads, socket = sys.argv
with Client(socket) as client:
    client.load(model, name="model", threads=int(threads))
    import numpy
    client.infer("model", dict(numpy.load(inputs)))
"""
ONNXRUNTIME = """
import sys, numpy, onnxruntime
_, model, inputs, threads = sys.argv
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(threads)
onnxruntime.InferenceSession(model, options).run(None, dict(numpy.load(inputs)))
"""


def first_answer(setting: Setting) -> Iterator[str]:
    yield "| Model | ONNX Runtime | Gerund, warm cache | Gerund, empty cache |"
    yield "|---|---|---|---|"
    cache, inputs = setting.daemon.folder / "cache", setting.daemon.folder / "inputs.npz"
    env = {"GERUND_CACHE_DIR": str(cache)}
    with Daemon(env=env, spare_worker=True) as daemon:
        for name in MODELS:
            np.savez(inputs, **sample_inputs(name.removesuffix("-qdq"), length=16))
            arguments = (model_path(name), inputs, setting.threads)
            ours = partial(_load_and_unload, daemon, env, *arguments)
            # Each block leaves the cache warm, and an empty one comes first.
            blocks = {
                "cold": partial(_after_removing, (cache, daemon.state_dir / "recent"), ours),
                "warm": ours,
                "peer": partial(_seconds, ONNXRUNTIME, {}, *arguments),
            }
            times = alternate(blocks, min(setting.rounds, MOST_ROUNDS))
            peer = times["peer"]
            cells = (
                f"{seconds:.2f} s, {seconds / peer:.1f}×"
                for seconds in (times["warm"], times["cold"])
            )
            yield f"| {name} | {peer:.2f} s | {' | '.join(cells)} |"


def _after_removing(folders: Iterable[Path], block: Callable[[], float]) -> float:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
    return block()


def _load_and_unload(daemon: Daemon, env: Mapping[str, str], *arguments: Path | int) -> float:
    seconds = _seconds(GERUND, env, *arguments, daemon.socket)
    with daemon.client() as client:
        client.unload("model")
    time.sleep(PAUSE_SECONDS)
    return seconds


def _seconds(program: str, env: Mapping[str, str], *arguments: Path | int) -> float:
    started = time.perf_counter()
    command = [sys.executable, "-c", program, *map(str, arguments)]
    subprocess.run(command, env={**os.environ, **env}, check=True)
    return time.perf_counter() - started
