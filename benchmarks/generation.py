"""Four-bit SmolLM2 over HTTP, beside onnxruntime-genai and llama.cpp, each in-process."""

import http.client
import itertools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.engines import Remote, alternate
from benchmarks.llama_build import llama_folder
from benchmarks.models import model_path
from benchmarks.setting import Setting
from gerund_client import Client
from tests.http.http_daemon import HttpDaemon

SHORT_PROMPT, LONG_PROMPT, TOKENS, CLIENTS = 8, 512, 100, 8
MOST_ROUNDS, PAIRS = 3, 11
HIDDEN_STATE = "/model/layers.15/input_layernorm/output_3"
# Banned, so that every answer is as long as asked.
STOP_TOKENS = (0, 2)

# Greedy, from a prompt's ids and the number of tokens to make.
Generate = Callable[[list[int], int], None]


def generation(setting: Setting) -> Iterator[str]:
    folder, threads = model_path("smollm2-int4"), setting.threads
    makers = {"onnxruntime-genai": (_genai, folder, threads)}
    try:
        makers["llama.cpp"] = (_llama, llama_folder(), threads)
    except (OSError, subprocess.CalledProcessError) as error:
        yield f"llama.cpp is left out: {error} {getattr(error, 'stderr', '')[-500:]}"
    with ExitStack() as stack:
        daemon = stack.enter_context(HttpDaemon(admin=False))
        stack.enter_context(daemon.client()).load(folder, name="model", threads=threads)
        makers["Gerund"] = (_over_http, daemon.port)
        engines = {name: stack.enter_context(Remote(*maker)) for name, maker in makers.items()}
        watcher = stack.enter_context(Remote(_Watcher, daemon.socket))
        # Each call gets a prompt of its own, so that no cache has it.
        seeds = itertools.count()

        def timed(name: str, prompt: int, tokens: int, clients: int = 1) -> float:
            return engines[name].call(_seconds, next(seeds), prompt, tokens, clients)

        def watched(*, is_new: bool) -> float:
            """A subscriber's first request also puts the taps into the plans."""
            watcher.call(_Watcher.subscribe)
            earlier = 0 if is_new else SHORT_PROMPT + 1
            watcher.start(_Watcher.read, earlier + SHORT_PROMPT + TOKENS - 1)
            if earlier:
                timed("Gerund", SHORT_PROMPT, 2)
            seconds = timed("Gerund", SHORT_PROMPT, TOKENS)
            watcher.result()
            return seconds

        blocks = {}
        for name in engines:
            timed(name, LONG_PROMPT // 4, 4)
            blocks[f"{name} prompt"] = partial(timed, name, LONG_PROMPT, 1)
            blocks[name] = partial(timed, name, SHORT_PROMPT, TOKENS)
        seconds = alternate(blocks, min(setting.rounds, MOST_ROUNDS))
        eight = partial(timed, "Gerund", SHORT_PROMPT, TOKENS, CLIENTS)
        crowded = _ratios(eight, blocks["Gerund"])
        looked_at = {
            request: _ratios(partial(watched, is_new=request == "first"), blocks["Gerund"])
            for request in ("first", "later")
        }
    yield from _table(seconds, [name for name in engines if name != "Gerund"])
    high, middle, low = (CLIENTS / ratio for ratio in crowded)
    yield f"{CLIENTS} clients get {middle:.2f}× ({low:.2f} to {high:.2f}) one's tokens a second."
    for request, ratios in looked_at.items():
        low, middle, high = (ratio - 1 for ratio in ratios)
        yield (
            f"One layer's hidden state on every token costs a subscription's {request} request "
            f"{middle:.1%} ({low:.1%} to {high:.1%})."
        )


def _ratios(block: Callable[[], float], plain: Callable[[], float]) -> list[float]:
    """Quartiles of the block's time over the mean of the plain ones before and after it.

    A step waits for memory, whose speed on a shared machine drifts within seconds.
    """
    ratios, before = [], plain()
    for _ in range(PAIRS):
        seconds, after = block(), plain()
        ratios.append(2 * seconds / (before + after))
        before = after
    return statistics.quantiles(ratios)


def _table(seconds: dict[str, float], peers: list[str]) -> Iterator[str]:
    yield f"| | Tokens a second | A prompt of {LONG_PROMPT} tokens |\n|---|---|---|"
    for name in ("Gerund", *peers):
        yield f"| {name} | {TOKENS / seconds[name]:.0f} | {seconds[f'{name} prompt']:.2f} s |"
    ours, fastest = seconds["Gerund"], min(seconds[name] for name in peers)
    prompt = min(seconds[f"{name} prompt"] for name in peers) / seconds["Gerund prompt"]
    yield (
        f"\nGerund makes tokens {fastest / ours:.2f}× as fast as the faster peer, and reads the "
        f"prompt {prompt:.2f}× as fast."
    )


def _seconds(generate: Generate, seed: int, length: int, tokens: int, clients: int) -> float:
    prompts = np.random.default_rng(seed).integers(100, 40_000, (clients, length)).tolist()
    with ThreadPoolExecutor(clients) as threads:
        started = time.perf_counter()
        list((map if clients == 1 else threads.map)(generate, prompts, [tokens] * clients))
        return time.perf_counter() - started


class _Watcher:
    def __init__(self, socket: Path) -> None:
        self._client = Client(socket)

    def subscribe(self) -> None:
        selection = {"tensors": [HIDDEN_STATE], "data": "tensor", "lossless": True}
        self._records = self._client.subscribe("model", **selection)

    def read(self, tokens: int) -> None:
        with self._records:
            while tokens > 0:
                record = self._records.get(timeout=15)
                assert record, f"the records of {tokens} tokens never came"
                tokens -= record.array.shape[1] if record.kind == "tensor" else 0


def _over_http(port: int) -> Generate:
    def generate(prompt: list[int], tokens: int) -> None:
        request = {"model": "model", "prompt": prompt, "max_tokens": tokens, "temperature": 0}
        request |= {"logit_bias": dict.fromkeys(STOP_TOKENS, -100), "stream": True}
        request |= {"stream_options": {"include_usage": True}}
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            headers = {"content-type": "application/json"}
            connection.request("POST", "/v1/completions", json.dumps(request), headers)
            lines = connection.getresponse()
            *_, last = (json.loads(line[5:]) for line in lines if line.startswith(b"data: {"))
        assert last["usage"]["completion_tokens"] == tokens, last

    return generate


def _genai(folder: Path, threads: int) -> Generate:
    import onnxruntime_genai as genai

    config = genai.Config(str(folder))
    options = {"session_options": {"intra_op_num_threads": threads}}
    config.overlay(json.dumps({"model": {"decoder": options}}))
    model = genai.Model(config)

    def generate(prompt: list[int], tokens: int) -> None:
        settings, length = genai.GeneratorParams(model), len(prompt) + tokens
        settings.set_search_options(do_sample=False, min_length=length, max_length=length)
        generator = genai.Generator(model, settings)
        generator.append_tokens(prompt)
        for _ in range(tokens):
            generator.generate_next_token()

    return generate


def _llama(folder: Path, threads: int) -> Generate:
    sys.path.append(str(folder))
    import llama_cpp

    path = str(folder / "q4_0.gguf")
    settings = {"n_threads": threads, "n_threads_batch": threads, "verbose": False}
    # Flash attention is llama.cpp's own default, though not this package's.
    model = llama_cpp.Llama(path, n_ctx=2 * LONG_PROMPT, flash_attn=True, **settings)

    def generate(prompt: list[int], tokens: int) -> None:
        model.reset()
        for _ in range(tokens):
            model.eval(prompt)
            logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
            prompt = [int(np.ctypeslib.as_array(logits, (model.n_vocab(),)).argmax())]

    return generate
