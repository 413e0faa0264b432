"""Decoding steps in this process: late in a sequence, and shared by eight sequences."""

import statistics
import time
from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.engines import Infer, Remote, alternate, onnxruntime_engine
from benchmarks.models import model_path
from benchmarks.setting import Setting
from gerund.compiler import compile_model
from gerund.runtime.api import LoadOptions
from gerund.runtime.decoding import Decoder
from gerund.runtime.model import LoadedModel

EARLY, LATE = 100, 900
SEQUENCES = 8
STEPS = 8


def shared_steps(setting: Setting) -> Iterator[str]:
    path = model_path("smollm2-fp32") / "model.onnx"
    with (
        LoadedModel(compile_model(path), LoadOptions(threads=setting.threads)) as model,
        Remote(onnxruntime_engine, path, setting.threads) as peer,
    ):
        decoder = Decoder(model, LATE + STEPS)
        prompt = decoder.new_cache()
        decoder.step([(prompt, range(LATE))])
        shape = prompt.buffers[0].prefix(LATE).shape

        def ours(lengths: range) -> float:
            caches = []
            for length in lengths:
                caches.append(decoder.copy_of(prompt))
                caches[-1].truncate(length)
            return _median_seconds(partial(decoder.step, [(cache, [1]) for cache in caches]))

        blocks = {
            "late": partial(ours, range(LATE, LATE + 1)),
            "peer": partial(peer.call, _late_step, decoder.pasts, shape),
            "one": partial(ours, range(EARLY, EARLY + 1)),
            "eight": partial(ours, range(EARLY - 35, EARLY + 45, 10)),
        }
        late, theirs, one, eight = alternate(blocks, min(setting.rounds, 5)).values()
    yield (
        f"Float32 SmolLM2, a step at position {LATE}: {late * 1e3:.1f} ms; ONNX Runtime, which "
        f"copies the caches, takes {theirs / late:.2f}× as long."
    )
    yield (
        f"Near position {EARLY}, a step of one sequence takes {one * 1e3:.1f} ms, and one of "
        f"{SEQUENCES} of different lengths {eight * 1e3:.1f} ms: "
        f"{SEQUENCES * one / eight:.1f}× the tokens a second."
    )


def _late_step(infer: Infer, pasts: list[str], shape: tuple[int, ...]) -> float:
    inputs = {"input_ids": np.array([[1]]), "attention_mask": np.ones((1, LATE + 1), np.int64)}
    inputs |= {name: np.ones(shape, np.float32) for name in pasts}
    return _median_seconds(partial(infer, inputs))


def _median_seconds(step: partial[object]) -> float:
    timings = []
    for _ in range(STEPS):
        started = time.perf_counter()
        step()
        timings.append(time.perf_counter() - started)
    return statistics.median(timings)
