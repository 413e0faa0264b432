"""Trees and SVMs on a thousand rows: Gerund through the daemon, ONNX Runtime in-process."""

import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from benchmarks.engines import (
    Infer,
    Inputs,
    Remote,
    alternate,
    median_seconds,
    onnxruntime_engine,
    served,
)
from benchmarks.models import model_path
from benchmarks.setting import Setting

TUNED = ("forest", "lightgbm")
HELD_OUT = ("xgboost", "extra-trees", "svc")


def classical(setting: Setting) -> Iterator[str]:
    return _table(setting, TUNED)


def classical_held_out(setting: Setting) -> Iterator[str]:
    return _table(setting, HELD_OUT)


def _table(setting: Setting, names: Sequence[str]) -> Iterator[str]:
    # Its libraries take seconds to import, which each engine's process would spend again.
    from benchmarks.models.classical import request

    yield "| Model | Gerund | ONNX Runtime | Speed-up | Relative L2 |"
    yield "|---|---|---|---|---|"
    for name in names:
        path, inputs = model_path(name), request(name)
        with (
            served(setting.daemon, path, threads=setting.threads) as gerund,
            tempfile.NamedTemporaryFile(suffix=".onnx") as plain,
        ):
            onnx.save(_without_zipmap(onnx.load(path)), plain.name)
            with Remote(onnxruntime_engine, Path(plain.name), setting.threads) as onnxruntime:
                engines = {"gerund": gerund, "onnxruntime": onnxruntime}
                found, wanted = (engine.call(_scores, inputs) for engine in engines.values())
                blocks = {k: partial(e.call, median_seconds, inputs) for k, e in engines.items()}
                ours, theirs = alternate(blocks, setting.rounds).values()
        error = np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
        times = f"{ours * 1e3:.2f} ms | {theirs * 1e3:.2f} ms | {theirs / ours:.2f}×"
        yield f"| {name} | {times} | {error:.0e} |"


def _scores(infer: Infer, inputs: Inputs) -> np.ndarray:
    return np.array(list(infer(inputs).values())[-1])


def _without_zipmap(model: onnx.ModelProto) -> onnx.ModelProto:
    """So that ONNX Runtime gives a tensor too, and is not timed making a dict for each row.

    The outputs' types go as well: it would log a warning in every run about LightGBM's.
    """
    for node in model.graph.node:
        if node.op_type == "ZipMap":
            node.CopyFrom(onnx.helper.make_node("Identity", node.input, node.output))
    for output in model.graph.output:
        output.ClearField("type")
    return model
