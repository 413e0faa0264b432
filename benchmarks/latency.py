"""One request at a time: Gerund through the daemon beside the peers in-process."""

import statistics
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from benchmarks.engines import (
    Remote,
    alternate,
    first_output,
    median_seconds,
    onnxruntime_engine,
    openvino_engine,
    served,
)
from benchmarks.models import model_path, sample_inputs
from benchmarks.setting import Setting
from gerund.drivers import usable_precision

TUNED = (
    ("minilm", 1, 16),
    ("minilm", 1, 128),
    ("minilm", 8, 128),
    ("minilm-quantized", 1, 128),
    ("resnet50", 1, 0),
    ("distilgpt2", 1, 64),
)
HELD_OUT = (("dinov2-small", 1, 0), ("whisper-tiny-encoder", 1, 0))
BFLOAT16 = (("minilm", 1, 128), ("resnet50", 1, 0))


def latency(setting: Setting) -> Iterator[str]:
    return _table(setting, TUNED)


def held_out(setting: Setting) -> Iterator[str]:
    return _table(setting, HELD_OUT)


def optimized(setting: Setting) -> Iterator[str]:
    """MiniLM as ONNX Runtime's optimiser rewrites it."""
    return _table(setting, [("minilm-optimized", 1, 128)])


def bfloat16(setting: Setting) -> Iterator[str]:
    """`--precision bf16` beside OpenVINO's default. ONNX Runtime stays in float32."""
    if usable_precision("cpu", "bf16") == "bf16":
        return _table(setting, BFLOAT16, "bf16")
    return iter(["Not timed: this CPU has no bfloat16 instructions."])


def _table(
    setting: Setting, cases: Sequence[tuple[str, int, int]], precision: str = "fp32"
) -> Iterator[str]:
    yield "| Work | Gerund | ONNX Runtime | OpenVINO | Speed-up over the faster | Relative L2 |"
    yield "|---|---|---|---|---|---|"
    gains = []
    for name, batch, length in cases:
        path, inputs = model_path(name), sample_inputs(name, batch, length)
        with (
            served(setting.daemon, path, threads=setting.threads, precision=precision) as gerund,
            Remote(onnxruntime_engine, path, setting.threads) as onnxruntime,
            Remote(openvino_engine, path, setting.threads, precision == "fp32") as openvino,
        ):
            found, wanted = (engine.call(first_output, inputs) for engine in (gerund, onnxruntime))
            engines = {"gerund": gerund, "onnxruntime": onnxruntime, "openvino": openvino}
            blocks = {key: partial(e.call, median_seconds, inputs) for key, e in engines.items()}
            ours, *theirs = alternate(blocks, setting.rounds).values()
        gains.append(min(theirs) / ours)
        times = " | ".join(f"{seconds * 1e3:.1f} ms" for seconds in (ours, *theirs))
        error = np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
        size = f"{batch}×{length}" if length else f"batch {batch}"
        yield f"| {name} {size} | {times} | {gains[-1]:.2f}× | {error:.0e} |"
    yield f"\nGeometric mean: {statistics.geometric_mean(gains):.2f}×"
