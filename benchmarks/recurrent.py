"""Recurrent models through the daemon, and audio models in a `Session`, beside ONNX Runtime."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.engines import (
    Infer,
    Inputs,
    Remote,
    alternate,
    first_output,
    median_seconds,
    onnxruntime_engine,
    served,
)
from benchmarks.models import model_path, sample_inputs
from benchmarks.setting import Setting

_HEAD = (
    "| Work | Gerund | ONNX Runtime | Speed-up | Relative L2 |",
    "|---|---|---|---|---|",
)


def recurrent(setting: Setting) -> Iterator[str]:
    return _through_the_daemon(setting, [("lstm", 1, 100)])


def recurrent_held_out(setting: Setting) -> Iterator[str]:
    return _through_the_daemon(setting, [("deep-gru", 1, 200), ("deep-gru", 16, 50)])


def audio(setting: Setting) -> Iterator[str]:
    return _in_a_session(setting, ["silero-vad", "basic-pitch"])


def audio_held_out(setting: Setting) -> Iterator[str]:
    return _in_a_session(setting, ["denoiser", "keyword-spotter"])


def _through_the_daemon(setting: Setting, cases: Sequence[tuple[str, int, int]]) -> Iterator[str]:
    yield from _HEAD
    for name, batch, length in cases:
        path, inputs = model_path(name), sample_inputs(name, batch, length)
        with served(setting.daemon, path, threads=setting.threads) as gerund:
            yield f"| {name} {batch}×{length} | {_compare(setting, gerund, path, inputs)} |"


def _in_a_session(setting: Setting, names: Sequence[str]) -> Iterator[str]:
    yield from _HEAD
    for name in names:
        path = model_path(name)
        with Remote(_session_engine, path, setting.threads) as gerund:
            yield f"| {name} | {_compare(setting, gerund, path, sample_inputs(name))} |"


def _session_engine(path: Path, threads: int) -> Infer:
    from gerund import Session

    session = Session(threads=threads)
    session.add_graph("model", path)
    return partial(session.run_graph, "model")


def _compare(setting: Setting, gerund: Remote, path: Path, inputs: Inputs) -> str:
    with Remote(onnxruntime_engine, path, setting.threads) as onnxruntime:
        engines = {"gerund": gerund, "onnxruntime": onnxruntime}
        found, wanted = (engine.call(first_output, inputs) for engine in engines.values())
        blocks = {key: partial(e.call, median_seconds, inputs) for key, e in engines.items()}
        ours, theirs = alternate(blocks, setting.rounds).values()
    error = np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
    return f"{ours * 1e3:.3f} ms | {theirs * 1e3:.3f} ms | {theirs / ours:.2f}× | {error:.0e}"
