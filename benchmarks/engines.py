"""Gerund and its peers behind one call, each in a process of its own."""

import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

Inputs = Mapping[str, np.ndarray]
Infer = Callable[..., dict[str, np.ndarray]]

# ONNX Runtime's threads spin for about 60 ms after a run, which would slow the next engine.
PAUSE_SECONDS = 0.2


def onnxruntime_engine(path: Path, threads: int) -> Infer:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(str(path), options)
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def openvino_engine(path: Path, threads: int, in_float32: bool = True) -> Infer:
    """Left to itself, OpenVINO computes in bfloat16 where the CPU has it."""
    # Importing OpenVINO reports usage over the network unless this package is missing.
    sys.modules["openvino_telemetry"] = None
    import openvino

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    if in_float32:
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    request = openvino.Core().compile_model(str(path), "CPU", settings).create_infer_request()

    def infer(inputs: Inputs) -> dict[str, np.ndarray]:
        results = request.infer(inputs, share_inputs=True, share_outputs=True)
        return {port.any_name: array for port, array in results.items()}

    return infer


def gerund_engine(socket: Path, name: str) -> Infer:
    from gerund_client import Client

    client = Client(socket)
    return lambda inputs, **options: client.infer(name, inputs, **options)


class Remote:
    """An engine in another process. `call(job, ...)` runs `job(infer, ...)` there."""

    def __init__(self, make: Callable[..., Infer], *arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, make, arguments), daemon=True)
        self._process.start()
        theirs.close()
        self._pipe.recv()

    def start(self, job: Callable[..., Any], *arguments: Any) -> None:
        self._pipe.send((job, arguments))

    def result(self) -> Any:
        return self._pipe.recv()

    def call(self, job: Callable[..., Any], *arguments: Any) -> Any:
        self.start(job, *arguments)
        return self.result()

    def __enter__(self) -> "Remote":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.join()


def _serve(pipe: Any, make: Callable[..., Infer], arguments: Sequence[Any]) -> None:
    infer = make(*arguments)
    pipe.send(None)
    while True:
        job, job_arguments = pipe.recv()
        pipe.send(job(infer, *job_arguments))


@contextmanager
def served(daemon: Any, path: Path, name: str = "model", **options: Any) -> Iterator[Remote]:
    """A model loaded in the daemon, and a client of it in a process of its own."""
    with daemon.client() as client:
        client.load(path, name=name, **options)
        with Remote(gerund_engine, daemon.socket, name) as remote:
            yield remote
        client.unload(name)


def first_output(infer: Infer, inputs: Inputs) -> np.ndarray:
    return np.array(next(iter(infer(inputs).values())))


def median_seconds(infer: Infer, inputs: Inputs, seconds: float = 0.4) -> float:
    """One block: a warm-up, then the median of at least three calls."""
    _timings(infer, inputs, seconds / 4, 1)
    return statistics.median(_timings(infer, inputs, seconds, 3))


def _timings(infer: Infer, inputs: Inputs, seconds: float, least: int) -> list[float]:
    timings: list[float] = []
    while len(timings) < least or sum(timings) < seconds:
        started = time.perf_counter()
        infer(inputs)
        timings.append(time.perf_counter() - started)
    return timings


def alternate(blocks: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The median of each block's results, with the order rotated from round to round."""
    names = list(blocks)
    results: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        for name in np.roll(names, turn):
            time.sleep(PAUSE_SECONDS)
            results[name].append(blocks[name]())
    return {name: statistics.median(found) for name, found in results.items()}
