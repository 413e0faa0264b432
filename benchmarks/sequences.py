"""Work whose shapes change with every call: new lengths, decoding and speech."""

import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import onnx

from benchmarks.engines import Infer, Inputs, Remote, alternate, onnxruntime_engine, served
from benchmarks.footprint import resident_bytes
from benchmarks.models import model_path, sample_inputs
from benchmarks.models.inputs import PAST_NAMES
from benchmarks.models.sentences import spoken_sentences
from benchmarks.setting import Setting
from tests.runtime.support import DECODER, floats, parse

TOKENS = 200
FIRST_TOKEN = 464  # "The"
LENGTHS = range(8, 128, 3)
# Each round loads both engines anew.
MOST_ROUNDS = 5


def new_shapes(setting: Setting) -> Iterator[str]:
    path, lengths = model_path("minilm"), random.Random(0).sample(LENGTHS, len(LENGTHS))
    requests = [sample_inputs("minilm", 1, length) for length in lengths]
    comparison = _compare_when_new(setting, path, lambda engine, _: engine.call(_seconds, requests))
    yield f"MiniLM, {len(lengths)} lengths that never repeat: {comparison}."
    with served(setting.daemon, path, threads=setting.threads) as gerund:
        low, extra, high = statistics.quantiles(gerund.call(_extra_seconds, 1000), n=4)
    yield (
        f"MiniLM takes {extra * 1e6:.0f} µs longer for a new length than for the same again "
        f"(quartiles {low * 1e6:.0f} and {high * 1e6:.0f} µs)."
    )
    with setting.daemon.client() as client:
        client.load(path, name="model", threads=setting.threads)
        ratios = []
        for shape in [(b, length) for b in (1, 2, 8) for length in (*lengths[:10], 2, 300, 512)]:
            inputs = sample_inputs("minilm", *shape)
            client.infer("model", inputs)
            used, own = (
                client.inspect("model", plan=True, shapes=shapes)["plan"]["segments"][0]
                for shapes in (None, dict.fromkeys(inputs, shape))
            )
            ratios.append(used["arena_bytes"] / own["arena_bytes"])
        plans = client.inspect("model")["runtime"]["plan_cache"]["plans"]
        client.unload("model")
    yield (
        f"Over {len(ratios)} shapes and {plans} plans, its arena is at most {max(ratios):.2f}× "
        "that of a plan for the one shape."
    )
    yield _memory_over_shapes(setting)


def decoding(setting: Setting) -> Iterator[str]:
    tokens: set[tuple[int, ...]] = set()

    def block(engine: Remote, is_ours: bool) -> float:
        seconds, generated = engine.call(_generate, is_ours)
        tokens.add(generated)
        return seconds

    comparison = _compare_when_new(setting, model_path("distilgpt2-past"), block)
    yield (
        f"DistilGPT2, {TOKENS} tokens from an empty past: {comparison}. "
        f"The tokens {'agree' if len(tokens) == 1 else 'DIFFER'}."
    )


def speech(setting: Setting) -> Iterator[str]:
    path, requests = model_path("piper"), spoken_sentences()
    comparison = _compare_when_new(setting, path, lambda engine, _: engine.call(_seconds, requests))
    yield f"Piper, {len(requests)} unseen sentences: {comparison}."


def _compare_when_new(setting: Setting, path: Path, block: Callable[[Remote, bool], float]) -> str:
    """Time `block` on a new worker and on a new session, whose first requests count too."""

    def ours() -> float:
        with served(setting.daemon, path, threads=setting.threads) as engine:
            return block(engine, True)

    def peer() -> float:
        with Remote(onnxruntime_engine, path, setting.threads) as engine:
            return block(engine, False)

    mine, theirs = alternate(
        {"ours": ours, "peer": peer}, min(setting.rounds, MOST_ROUNDS)
    ).values()
    return f"Gerund {mine:.3f} s, ONNX Runtime {theirs:.3f} s, {theirs / mine:.2f}× as fast"


def _extra_seconds(infer: Infer, pairs: int) -> list[float]:
    """Lengths are short, so that noise hides little. A plan remembers only the latest one."""
    # Made beforehand: after a pause, any request takes longer.
    requests = [[sample_inputs("minilm", 1, length)] for length in range(4, 13)]
    turns = islice(cycle(requests), pairs)
    return [_seconds(infer, request) - _seconds(infer, request) for request in turns]


def _memory_over_shapes(setting: Setting) -> str:
    """On one small layer of a decoder, since so many shapes of a real model take half an hour."""
    resident: list[str] = []
    with tempfile.TemporaryDirectory() as folder, setting.daemon.client() as client:
        onnx.save(parse(DECODER), path := Path(folder, "layer.onnx"))
        worker = client.load(path, name="model", threads=setting.threads).worker_pid
        # The largest comes first, so that the arena has its full size from the start.
        for past in range(100, 0, -1):
            for new in range(100, 0, -1):
                client.infer("model", {"x": floats(1, new, 16), "past": floats(1, past, 16)})
            if past % 25 == 1:
                resident.append(f"{resident_bytes(worker) / 1e6:.1f}")
        client.unload("model")
    return f"A worker holds {', '.join(resident)} MB after each quarter of 10,000 shapes."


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
