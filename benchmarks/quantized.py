"""Statically quantised models: Gerund through the daemon, ONNX Runtime in-process."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.engines import (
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


def quantized(setting: Setting) -> Iterator[str]:
    names = ["resnet50-qdq", "mobilenetv2-qdq", "efficientnet-lite0-qdq"]
    return _table(setting, [*names, "efficientnet-lite0-qoperator"])


def quantized_held_out(setting: Setting) -> Iterator[str]:
    return _table(setting, ["resnet18-qdq", "resnet18-qoperator"])


def _table(setting: Setting, names: Sequence[str]) -> Iterator[str]:
    yield "| Model | Gerund | ONNX Runtime | Speed-up | Gerund's L2 | ONNX Runtime's L2 |"
    yield "|---|---|---|---|---|---|"
    for name in names:
        path, inputs = model_path(name), sample_inputs(name)
        with (
            served(setting.daemon, path, threads=setting.threads) as gerund,
            Remote(onnxruntime_engine, path, setting.threads) as onnxruntime,
        ):
            engines = {"gerund": gerund, "onnxruntime": onnxruntime}
            outputs = [engine.call(first_output, inputs) for engine in engines.values()]
            blocks = {k: partial(e.call, median_seconds, inputs) for k, e in engines.items()}
            ours, theirs = alternate(blocks, setting.rounds).values()
        # A QDQ model run as it is written cannot saturate. Its QOperator twin has the same numbers.
        wanted = _unoptimized(model_path(name.replace("qoperator", "qdq")), inputs)
        errors = (f"{np.linalg.norm(y - wanted) / np.linalg.norm(wanted):.1e}" for y in outputs)
        times = f"{ours * 1e3:.2f} ms | {theirs * 1e3:.2f} ms | {theirs / ours:.2f}×"
        yield f"| {name} | {times} | {' | '.join(errors)} |"


def _unoptimized(path: Path, inputs: Inputs) -> np.ndarray:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(str(path), options).run(None, inputs)[0]
