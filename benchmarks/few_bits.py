"""Weights of a few bits: a decoding step against the memory rate, memory, and held-out models."""

import ctypes
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np

from benchmarks.engines import (
    Infer,
    Remote,
    alternate,
    first_output,
    median_seconds,
    onnxruntime_engine,
    served,
)
from benchmarks.footprint import resident_bytes
from benchmarks.models import model_path, sample_inputs
from benchmarks.models.catalogue import FEW_BIT_MINILMS
from benchmarks.setting import Setting
from gerund.compiler import compile_model
from gerund.drivers.cpu import pages
from gerund.drivers.cpu.dsl import Code, Pointer, Val, reduce
from gerund.drivers.cpu.jit import Jit
from gerund.drivers.cpu.machine import Machine
from gerund.lower.forms import FewBitProduct
from gerund.runtime.api import LoadOptions
from gerund.runtime.decoding import Decoder, SequenceCache
from gerund.runtime.model import LoadedModel

POSITION = 64
PROMPT = 512
SEQUENCES = 8
# Far more than any cache holds. The memory rate is the best with any of these many streams.
MEMORY_BYTES = 512 << 20
STREAMS = (1, 4, 8)
MOST_ROUNDS = 5


def four_bit_step(setting: Setting) -> Iterator[str]:
    path = model_path("smollm2-int4") / "model.onnx"
    with (
        LoadedModel(compile_model(path), LoadOptions(threads=setting.threads)) as model,
        Remote(onnxruntime_engine, path, setting.threads) as peer,
        closing(Jit(Machine.host())) as jit,
    ):
        decoder = Decoder(model, 2 * PROMPT)
        start = decoder.new_cache()
        decoder.step([(start, range(POSITION))])
        caches = [decoder.copy_of(start) for _ in range(SEQUENCES)]
        shape = start.buffers[0].prefix(POSITION).shape
        memory = pages.allocate(MEMORY_BYTES)
        memory.fill(1)
        blocks = {
            "rate": partial(_memory_rate, jit, memory, setting.threads),
            "one": partial(_step_seconds, decoder, caches[:1], 1),
            "eight": partial(_step_seconds, decoder, caches, 1),
            "prompt": partial(_step_seconds, decoder, [decoder.new_cache()], PROMPT),
            "peer": partial(peer.call, _peer_seconds, decoder.pasts, shape, 1),
            "peer's prompt": partial(
                peer.call, _peer_seconds, decoder.pasts, (1, 3, 0, 64), PROMPT
            ),
        }
        found = alternate(blocks, min(setting.rounds, MOST_ROUNDS))
        weights = _weight_bytes(model)
    rate, one, eight, prompt, their_step, their_prompt = found.values()
    yield (
        f"Four-bit SmolLM2, a step at position {POSITION}: {one * 1e3:.2f} ms, where ONNX Runtime "
        f"takes {their_step / one:.2f}× as long. It reads {weights / 1e6:.0f} MB of weights at "
        f"{weights / one / 1e9:.1f} GB/s: {weights / one / rate:.0%} of the memory rate of "
        f"{rate / 1e9:.1f} GB/s."
    )
    yield (
        f"A step of {SEQUENCES} sequences takes {eight * 1e3:.1f} ms: "
        f"{SEQUENCES * one / eight:.1f}× the tokens a second."
    )
    yield (
        f"A prompt of {PROMPT} tokens, with the logits of all: {prompt * 1e3:.0f} ms, where ONNX "
        f"Runtime takes {their_prompt / prompt:.2f}× as long."
    )


def four_bit_memory(setting: Setting) -> Iterator[str]:
    path = model_path("smollm2-int4") / "model.onnx"
    size = sum(file.stat().st_size for file in path.parent.glob("model.onnx*"))
    with setting.daemon.client() as client:
        started = time.perf_counter()
        info = client.load(path, name="model", threads=setting.threads)
        pasts = [spec["name"] for spec in info.inputs if spec["name"].startswith("past")]
        client.infer("model", _inputs(pasts, (1, 3, 0, 64), 1), outputs=["logits"])
        seconds = time.perf_counter() - started
        for length in range(POSITION):
            client.infer("model", _inputs(pasts, (1, 3, length, 64), 1), outputs=["logits"])
        held = resident_bytes(info.worker_pid)
        client.unload("model")
        worker = client.load(path.parent, name="model", threads=setting.threads).worker_pid
        client.generate("model", "A gerund is", max_tokens=POSITION, ignore_stop_tokens=True)
        with_text = resident_bytes(worker)
        client.unload("model")
    yield (
        f"Four-bit SmolLM2 answers {seconds:.1f} s after its ONNX file is given. After {POSITION} "
        f"steps its worker holds {held / 1e6:.0f} MB; the file has {size / 1e6:.0f} MB. Loaded "
        f"as a folder, with its tokenizer, it holds {with_text / 1e6:.0f} MB after as many tokens."
    )


def few_bits_held_out(setting: Setting) -> Iterator[str]:
    yield "| Work | Gerund | ONNX Runtime | Speed-up | Relative L2 |"
    yield "|---|---|---|---|---|"
    for name in FEW_BIT_MINILMS:
        path = model_path(name)
        with (
            served(setting.daemon, path, threads=setting.threads) as gerund,
            Remote(onnxruntime_engine, path, setting.threads) as peer,
        ):
            engines = {"ours": gerund, "peer": peer}
            for length in (16, 128):
                inputs = sample_inputs(name, 1, length)
                found, wanted = (e.call(first_output, inputs) for e in engines.values())
                blocks = {
                    k: partial(e.call, median_seconds, inputs, 0.1) for k, e in engines.items()
                }
                ours, theirs = alternate(blocks, min(setting.rounds, MOST_ROUNDS)).values()
                error = np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
                yield (
                    f"| {name} 1×{length} | {ours * 1e3:.1f} ms | {theirs * 1e3:.1f} ms "
                    f"| {theirs / ours:.2f}× | {error:.0e} |"
                )


def _weight_bytes(model: LoadedModel) -> int:
    """As the kernels hold them, which is less than in the file if the scales fit a half type."""
    forms = (node.form for node in model.runner.graph.nodes())
    return sum(
        len(f.weights)
        * f.matrix.width
        * f.matrix.blocks
        * (f.matrix.block_bytes + f.scales.itemsize)
        for f in forms
        if isinstance(f, FewBitProduct)
    )


def _step_seconds(decoder: Decoder, caches: list[SequenceCache], tokens: int) -> float:
    def step(_: object) -> None:
        decoder.step([(cache, range(tokens)) for cache in caches])
        for cache in caches:
            cache.truncate(cache.length - tokens)

    return _median(step, {}, tokens)


def _peer_seconds(infer: Infer, pasts: list[str], shape: tuple[int, ...], tokens: int) -> float:
    return _median(infer, _inputs(pasts, shape, tokens), tokens)


def _median(run: Callable[..., object], inputs: object, tokens: int) -> float:
    timings = []
    for _ in range(30 if tokens == 1 else 1):
        started = time.perf_counter()
        run(inputs)
        timings.append(time.perf_counter() - started)
    return statistics.median(timings)


def _inputs(pasts: list[str], shape: tuple[int, ...], tokens: int) -> dict[str, np.ndarray]:
    mask = np.ones((1, shape[2] + tokens), np.int64)
    inputs = {"input_ids": np.arange(tokens)[None], "attention_mask": mask}
    return inputs | {name: np.ones(shape, np.float32) for name in pasts}


def _memory_rate(jit: Jit, memory: np.ndarray, threads: int) -> float:
    """Bytes a second that the threads read together, each from its own part."""
    starts, rates = [pages.address_of(part) for part in np.array_split(memory, threads)], []
    with ThreadPoolExecutor(threads) as pool:
        for streams in STREAMS:
            address = jit.function(f"read {streams}", partial(_write_reader, jit.machine, streams))
            read = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)(address)
            # Streams a power of two apart would compete for the same sets of each cache.
            length = (memory.size // threads // streams - 1024) // 64 * 64
            started = time.perf_counter()
            list(pool.map(read, starts, [length] * threads))
            rates.append(threads * streams * length / (time.perf_counter() - started))
    return max(rates)


def _write_reader(machine: Machine, streams: int) -> str:
    k = Code(machine)
    start, length = Pointer(k.text, "%start", np.uint8), Val(k.text, "%length", np.dtype(np.int64))
    seen = k.variable(k.zeros(8, np.int64))
    for i in k.range(0, length, 64):
        for stream in range(streams):
            line = start + (length * stream + i)
            line.prefetch(1024)
            seen.value ^= line.view(np.int64).load(0, 8)
    k.text.do(f"ret {reduce(seen.value, Val.__xor__).typed}")
    return k.text.module("ptr %start, i64 %length", "i64")
