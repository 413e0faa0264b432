"""Work whose shapes change with every call: new lengths, decoding and speech."""

import itertools
import statistics
import time
from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.engines import Infer, Inputs, Remote, alternate, onnxruntime_engine, served
from benchmarks.models import model_path, sample_inputs
from benchmarks.models.inputs import PAST_NAMES
from benchmarks.setting import Setting

TOKENS = 128
FIRST_TOKEN = 464  # "The"


def new_shapes(setting: Setting) -> Iterator[str]:
    with served(setting.daemon, model_path("minilm"), threads=setting.threads) as gerund:
        extra = []
        for length in range(5, 129, 3):
            inputs = sample_inputs("minilm", 1, length)
            first, *later = (gerund.call(_seconds, [inputs]) for _ in range(4))
            extra.append((first - min(later)) * 1e3)
    yield (
        f"A MiniLM shape not seen before adds {statistics.median(extra):.1f} ms "
        f"(median of {len(extra)}; at most {max(extra):.1f} ms)."
    )


def decoding(setting: Setting) -> Iterator[str]:
    path = model_path("distilgpt2-past")
    tokens: set[tuple[int, ...]] = set()

    def block(engine: Remote, keeps: bool) -> float:
        seconds, generated = engine.call(_generate, keeps)
        tokens.add(generated)
        return seconds

    def on_a_fresh_worker() -> float:
        with served(setting.daemon, path, "fresh", threads=setting.threads) as fresh:
            return block(fresh, True)

    with (
        served(setting.daemon, path, threads=setting.threads) as gerund,
        Remote(onnxruntime_engine, path, setting.threads) as onnxruntime,
    ):
        block(gerund, True), block(onnxruntime, False)
        blocks = {
            "first": on_a_fresh_worker,
            "later": partial(block, gerund, True),
            "peer": partial(block, onnxruntime, False),
        }
        first, later, peer = alternate(blocks, 3).values()
    yield (
        f"DistilGPT2, {TOKENS} tokens from an empty past: ONNX Runtime {peer:.2f} s; Gerund "
        f"{first:.2f} s ({first / peer:.2f}× its time) while it plans each length, then "
        f"{later:.2f} s ({later / peer:.2f}×). "
        f"The tokens {'agree' if len(tokens) == 1 else 'DIFFER'}."
    )


def speech(setting: Setting) -> Iterator[str]:
    path = model_path("piper")
    with (
        served(setting.daemon, path, threads=setting.threads) as gerund,
        Remote(onnxruntime_engine, path, setting.threads) as onnxruntime,
    ):

        def block(engine: Remote, turns: Iterator[int]) -> float:
            turn = next(turns)
            lengths = (40 + turn, 80 + turn, 120 + turn)
            return engine.call(_seconds, [sample_inputs("piper", 1, n, seed=n) for n in lengths])

        engines = {"gerund": gerund, "onnxruntime": onnxruntime}
        blocks = {key: partial(block, engine, itertools.count()) for key, engine in engines.items()}
        ours, peer = alternate(blocks, setting.rounds).values()
    yield (
        f"Piper, unseen sequences of about 40, 80 and 120 phonemes: Gerund {ours * 1e3:.0f} ms, "
        f"ONNX Runtime {peer * 1e3:.0f} ms ({ours / peer:.2f}× its time)."
    )


def _seconds(infer: Infer, requests: list[Inputs]) -> float:
    started = time.perf_counter()
    for inputs in requests:
        infer(inputs)
    return time.perf_counter() - started


def _generate(infer: Infer, keeps: bool) -> tuple[float, tuple[int, ...]]:
    """Greedy decoding. With `keeps`, the cache stays in Gerund's worker."""
    past = {name: np.empty((1, 12, 0, 64), np.float32) for name in PAST_NAMES.values()}
    tokens, kept = [FIRST_TOKEN], None
    started = time.perf_counter()
    for position in range(TOKENS):
        inputs = {
            "input_ids": np.array([tokens[-1:]]),
            "attention_mask": np.ones((1, position + 1), np.int64),
            "position_ids": np.array([[position]]),
            **past,
        }
        if keeps:
            outputs = infer(inputs, keep=PAST_NAMES, kept=kept)
            past, kept = {}, outputs.kept
        else:
            outputs = infer(inputs)
            past = {name: outputs[present] for present, name in PAST_NAMES.items()}
        tokens.append(int(outputs["logits"][0, -1].argmax()))
    return time.perf_counter() - started, tuple(tokens)
