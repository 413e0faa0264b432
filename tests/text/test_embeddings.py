"""Embeddings through a real daemon, against ONNX Runtime on each text alone."""

import base64
import io
import itertools
import os
import signal
from types import SimpleNamespace

import numpy as np
import onnx
import openai
import pytest
import trio

from gerund_client import AsyncClient, GerundError
from gerund_daemon.frontends.http.openai import embeddings as route
from gerund_daemon.worker.text.grouping import group_by_length
from gerund_daemon.worker.text.pooling import pooled
from tests.cli.gectl import gectl
from tests.daemon.harness import wait_until
from tests.runtime.support import run_onnxruntime
from tests.text.folders import END, FEATURES, MAX_TOKENS, START, ids_of, tiny_encoder

TEXTS = ["a cat", "the quick brown fox", "hi", "a dog", "is it raining there?", "ok."]


def expected(text):
    ids = np.array([[START, *ids_of(text.lower())[: MAX_TOKENS - 2], END]])
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    mean = run_onnxruntime(tiny_encoder(), inputs)["last_hidden_state"][0].mean(0)
    return mean / np.linalg.norm(mean)


def assert_embeds(vectors, texts):
    np.testing.assert_allclose(vectors, [*map(expected, texts)], atol=1e-6)


def test_texts_of_mixed_length_share_runs_and_keep_their_order(client):
    with client.subscribe("sentences", ops=["residual"], data="tensor") as stream:
        found = client.embed("sentences", TEXTS, request_id="mine")
        records = [stream.get(timeout=60) for _ in range(4)]
    assert_embeds(found, TEXTS)
    assert (found.tokens, found.truncated) == ([len(text) + 2 for text in TEXTS], [])
    tensors = [record for record in records if record.kind == "tensor"]
    assert [record.array.shape for record in tensors] == [(2, 22, FEATURES), (4, 7, FEATURES)]
    assert list(tensors[0].request_ids) == ["mine", "mine"]


@pytest.mark.parametrize("length", [MAX_TOKENS - 2, MAX_TOKENS - 1, 3_000_000])
def test_a_long_text_is_cut_inside_its_frame_and_reported(client, length):
    texts = ["A Cat", ("abc" * 1_000_000)[:length]]
    found = client.embed("sentences", texts)
    assert_embeds(found.vectors, [text[:100] for text in texts])
    assert found.tokens == [7, MAX_TOKENS]
    assert found.truncated == [1] * (length > MAX_TOKENS - 2)


async def test_waiting_requests_share_a_batch_and_a_bad_one_fails_alone(daemon, client):
    found = {}

    def info():
        return next(model for model in client.list() if model.name == "sentences")

    async def ask(text):
        try:
            found[text] = await many.embed("sentences", text, truncate=False)
        except GerundError as error:
            found[text] = error

    async def ask_behind_a_busy_worker(texts):
        worker = info().worker_pid
        async with trio.open_nursery() as nursery:
            os.kill(worker, signal.SIGSTOP)
            try:
                for text in texts:
                    nursery.start_soon(ask, text)
                await trio.to_thread.run_sync(wait_until, lambda: info().queued == len(texts) - 1)
            finally:
                os.kill(worker, signal.SIGCONT)

    async with AsyncClient(daemon.socket) as many:
        await ask_behind_a_busy_worker(TEXTS)
        assert sorted(result.batch_size for result in found.values()) == [1, 5, 5, 5, 5, 5]
        assert_embeds([found[text][0] for text in TEXTS], TEXTS)
        await ask_behind_a_busy_worker([*TEXTS, "x" * 50, "y" * 50])
    assert str(found["x" * 50]) == "text 0 is past the model's limit of 24 tokens"
    assert_embeds([found[text][0] for text in TEXTS], TEXTS)


def test_an_overflow_is_reported_with_its_own_text(client, api):
    found = client.embed("sentences", ["a cat", "oh no!", "a dog"], request_id="loud")
    assert found.tripped[0] == "score"
    assert_embeds(found[::2], ["a cat", "a dog"])
    (group,) = client.overflows("sentences")
    report = client.overflow_report(group.reports[0].id)
    assert report.inputs["input_ids"].array.tolist() == [[START, *ids_of("oh no!"), END]]
    with pytest.raises(openai.UnprocessableEntityError, match="gectl overflow sentences"):
        api.embeddings.create(model="sentences", input="oh no!")


@pytest.mark.parametrize("encoding", [openai.omit, "float", "base64"])
def test_openais_client_gets_the_same_vectors(api, encoding):
    texts = [*TEXTS, "z" * 50] * 40
    answer = api.embeddings.create(model="sentences", input=texts, encoding_format=encoding)
    vectors = [entry.embedding for entry in answer.data]
    if encoding == "base64":
        vectors = [np.frombuffer(base64.b64decode(text), "<f4") for text in vectors]
    assert_embeds(vectors[-7:], texts[-7:])
    assert [entry.index for entry in answer.data] == list(range(len(texts)))
    assert [entry.truncated for entry in answer.data] == [len(text) == 50 for text in texts]
    tokens = sum(min(len(text) + 2, MAX_TOKENS) for text in texts)
    assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (tokens, tokens)


def test_one_text_and_token_ids_are_inputs_too(api):
    ids = [START, *ids_of("a cat"), END]
    for given in ("a cat", ids, [ids]):
        answer = api.embeddings.create(model="sentences", input=given, dimensions=FEATURES)
        assert_embeds([entry.embedding for entry in answer.data], ["a cat"])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"input": []}, "'input' must have 1 to 2048 texts, and has 0"),
        ({"input": ["a"] * 2049}, "has 2049"),
        ({"input": ["a", ""]}, "'input' at index 1 is empty"),
        ({"input": "a\ud83d"}, "the lone surrogate U+D83D"),
        ({"input": ["a", None]}, "at index 1 must be text or a list of token ids"),
        ({"input": [1, 2.5]}, "holds 2.5, which is no token id"),
        ({"input": [9906]}, "the token id 9906 is not among this model's 50"),
        ({"input": 7}, "'input' must be a text or a list of them"),
        ({"input": None}, "'input' is missing"),
        ({"dimensions": 4}, "'dimensions' can only be 8 for this model, not 4"),
        ({"encoding_format": "hex"}, "'encoding_format' must be float or base64"),
        ({"input": "a" * 50, "truncate": False}, "past the model's limit of 24 tokens"),
        ({"model": "Tiny-0.1M-Chat"}, "this model cannot embed text"),
    ],
)
def test_bad_input_is_refused_with_its_cause(daemon, fields, message):
    body = {"model": "sentences", "input": "a"} | fields
    status, answer = daemon.request("POST", "/v1/embeddings", body)
    assert status == 400
    assert message in answer["error"]["message"]


def test_a_bare_onnx_file_says_that_it_has_no_tokenizer(client, tmp_path):
    onnx.save(tiny_encoder(), tmp_path / "bare.onnx")
    client.load(tmp_path / "bare.onnx", threads=1)
    with pytest.raises(GerundError, match=r"load a folder that has its tokenizer\.json"):
        client.embed("bare", "a cat")
    client.unload("bare")


def test_gectl_embeds_arguments_and_piped_lines(daemon, tmp_path, monkeypatch):
    command = ("--socket", daemon.socket, "embed", "sentences")
    assert_embeds(gectl(*command, *TEXTS, "--json").json["embeddings"], TEXTS)
    assert "cut 1 text at the model's limit of 24 tokens" in gectl(*command, "z" * 50).err
    piped = "\ufeff" + "\r\n".join(TEXTS * 3) + "\n\n" + "\r".join(TEXTS * 3) + "\r\n\r\n"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(piped.encode())))
    gectl(*command, "-o", tmp_path / "out.npy")
    assert_embeds(np.load(tmp_path / "out.npy"), TEXTS * 6)


def test_each_pooling_mode_by_arithmetic():
    rows = np.array([[1.0, 8], [3, 0], [5, 4], [7, 0]])
    modes = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
    assert pooled(rows, modes).tolist() == [1, 8, 7, 8, 4, 3, 8, 6, 5, 2, 7, 0]


def test_groups_cost_no_more_than_any_other_split_of_the_sorted_texts():
    def cost(groups):
        return sum(7 + len(group) * max(group) for group in groups)

    for lengths in np.random.default_rng(0).integers(1, 60, (20, 7)):
        groups = group_by_length(lengths, padding=True)
        assert sorted(index for group in groups for index in group) == list(range(7))
        cuts = (c for n in range(7) for c in itertools.combinations(range(1, 7), n))
        least = min(cost(np.split(np.sort(lengths), list(cut))) for cut in cuts)
        assert cost([lengths[group] for group in groups]) == least
    assert group_by_length([5, 6, 5], padding=False) == [[1], [0, 2]]
    assert max(map(len, group_by_length([100] * 50, padding=True))) == 10


async def test_a_client_that_leaves_stops_the_writing_of_a_large_answer(monkeypatch):
    written, connection = [], trio.CancelScope()

    def leave_at_first(vector):
        trio.from_thread.run_sync(connection.cancel)
        written.append(vector)
        return b""

    async def embed(*_):
        vectors = np.ones((2048, 384), np.float32)
        return SimpleNamespace(vectors=vectors, truncated=[], tokens=[1], request_id="")

    monkeypatch.setattr(route, "pack_vectors", leave_at_first)
    monkeypatch.setattr(route, "find_model", lambda _, name: name)
    body = b'{"model": "any", "input": "text", "encoding_format": "base64"}'
    request = SimpleNamespace(json=body, binary=b"", claim=None, drop_body=lambda: None)
    with connection:
        await route.embeddings(SimpleNamespace(manager=None, embed=embed), request)
    assert (connection.cancelled_caught, len(written)) == (True, 1)
