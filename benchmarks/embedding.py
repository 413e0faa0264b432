"""Sentences of mixed length from many clients, beside ONNX Runtime at its best."""

import base64
import http.client
import json
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from tokenizers import Tokenizer

from benchmarks.engines import Infer, Remote, alternate, onnxruntime_engine
from benchmarks.models import model_path
from benchmarks.models.sentences import SENTENCES
from benchmarks.setting import Setting
from tests.http.http_daemon import HttpDaemon

TEXTS, CLIENTS = 2000, 16
PER_REQUEST = (32, 1)
# sentence-transformers' default.
PEER_BATCH = 32


def embedding(setting: Setting) -> Iterator[str]:
    folder, texts = model_path("minilm-sentence"), mixed_sentences(TEXTS)
    tokenizer = str(folder / "tokenizer.json")
    with (
        HttpDaemon() as daemon,
        daemon.client() as client,
        Remote(onnxruntime_engine, folder / "onnx" / "model.onnx", setting.threads) as onnxruntime,
    ):
        client.load(folder, name="model", threads=setting.threads)
        vectors = {}

        def seconds(name: str, embed: partial[np.ndarray], some: Sequence[str] = texts) -> float:
            started = time.perf_counter()
            vectors[name] = embed(some)
            return time.perf_counter() - started

        sides = {f"{size}": partial(_from_clients, daemon.port, size) for size in PER_REQUEST}
        sides["peer"] = partial(onnxruntime.call, _in_sorted_batches, tokenizer)
        for name, embed in sides.items():
            seconds(name, embed, texts[:100])
        blocks = {name: partial(seconds, name, embed) for name, embed in sides.items()}
        # A block takes about ten seconds, so it has a ninth of the other parts' rounds.
        times = alternate(blocks, max(setting.rounds // 9, 1))
    peer = times.pop("peer")
    yield f"ONNX Runtime, in length-sorted batches of {PEER_BATCH}: {TEXTS / peer:.0f} sentences/s."
    for size, ours in times.items():
        yield (
            f"{CLIENTS} clients over HTTP, {size} in a request: {TEXTS / ours:.0f} sentences/s "
            f"({peer / ours:.2f}×), within {np.abs(vectors[size] - vectors['peer']).max():.0e}."
        )


def mixed_sentences(count: int) -> list[str]:
    """Of 3 to 100 words, and 20 on average, with a long tail as in prose."""
    random, words = np.random.default_rng(0), re.findall(r"\w+", " ".join(SENTENCES))
    lengths = random.lognormal(2.8, 0.6, count).clip(3, 100).astype(int)
    return [" ".join(random.choice(words, length)) + "." for length in lengths]


def _from_clients(port: int, size: int, texts: Sequence[str]) -> np.ndarray:
    """Each client waits for an answer before it takes the next texts."""
    starts, vectors = iter(range(0, len(texts), size)), {}

    def client(_: int) -> None:
        connection = http.client.HTTPConnection("127.0.0.1", port)
        for start in starts:
            body = {
                "model": "model",
                "input": texts[start : start + size],
                "encoding_format": "base64",
            }
            connection.request("POST", "/v1/embeddings", json.dumps(body).encode())
            for entry in json.load(connection.getresponse())["data"]:
                vectors[start + entry["index"]] = base64.b64decode(entry["embedding"])
        connection.close()

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(client, range(CLIENTS)))
    return np.stack([np.frombuffer(vectors[index], "<f4") for index in range(len(texts))])


def _in_sorted_batches(infer: Infer, tokenizer_file: str, texts: Sequence[str]) -> np.ndarray:
    tokenizer = Tokenizer.from_file(tokenizer_file)
    tokenizer.no_padding()
    tokens = [encoding.ids for encoding in tokenizer.encode_batch(texts)]
    order = np.argsort([len(ids) for ids in tokens])
    vectors = {}
    for start in range(0, len(order), PEER_BATCH):
        batch = order[start : start + PEER_BATCH]
        lengths = np.array([len(tokens[index]) for index in batch])
        mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
        ids = np.zeros_like(mask)
        ids[mask == 1] = np.concatenate([tokens[index] for index in batch])
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        sums = (mask[:, None].astype(np.float32) @ infer(inputs)["last_hidden_state"])[:, 0]
        vectors.update(zip(batch, sums / np.linalg.norm(sums, axis=1, keepdims=True), strict=True))
    return np.stack([vectors[index] for index in range(len(texts))])
