"""`generate` on the socket, with token ids for prompts."""

import numpy as np
import pytest
import trio

from gerund_client import AsyncClient
from tests.daemon.support import fails
from tests.generation.support import (
    GREEDY,
    HUGE,
    SAFE,
    SEEDED,
    assert_close,
    assert_greedy,
    load,
    peer_tensor,
    prompt_of,
    records_until,
    together,
    usage,
)
from tests.runtime.decoders import WORDS, first_inputs
from tests.runtime.support import parse

FORMS = ["grouped", "concat", "turns"]


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("length", [1, 13, 300])
def test_greedy_tokens_are_onnx_runtimes(client, models, name, length):
    prompt = prompt_of(length, seed=length)
    answer = client.generate(name, prompt, max_tokens=70, **GREEDY)
    assert_greedy(models[name], prompt, answer.tokens)
    assert (answer.prompt_tokens, answer.completion_tokens) == (length, 70)
    assert (answer.finish_reason, answer.text, answer.tripped) == ("length", "", ())
    assert 0 <= answer.queue_time < answer.first_token_time
    assert (usage(client, name)["takes_turns"] is None) == (name != "turns")


@pytest.mark.parametrize("name", ["grouped", "concat"])
@pytest.mark.parametrize("options", [GREEDY, SEEDED | {"top_p": 0.9}], ids=["greedy", "seeded"])
def test_seven_others_change_no_token_and_no_bit_of_a_logprob(daemon, client, name, options):
    first = 100 + 10 * options["temperature"]
    prompts = [prompt_of(n, seed=first + i) for i, n in enumerate((1, 5, 12, 13, 40, 65, 200, 9))]
    options = options | {"max_tokens": 30, "logprobs": 0}
    answers = together(daemon, name, [options | {"prompt": prompt} for prompt in prompts])
    for among_others, prompt in zip(answers, prompts, strict=True):
        stream = client.generate(name, prompt, stream=True, **options)
        pieces = list(stream)
        assert stream.result.choices == among_others.choices
        assert [s for piece in pieces for s in piece.logprobs] == among_others.choices[0].logprobs
        assert [piece.finish_reason for piece in pieces] == [None] * 29 + ["length"]


def test_log_probabilities_are_the_models_own(client, models):
    prompt = prompt_of(6)
    (choice,) = client.generate("grouped", prompt, max_tokens=5, logprobs=3, **SEEDED).choices
    logits = peer_tensor(models["grouped"], prompt + choice.tokens[:-1])[0, 5:].astype(float)
    wanted = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    for token, score, row in zip(choice.tokens, choice.logprobs, wanted, strict=True):
        assert [s.token for s in (score, *score.top)] == [token, *np.argsort(-row)[:3]]
        assert_close([s.logprob for s in (score, *score.top)], row[[token, *np.argsort(-row)[:3]]])


def test_choices_differ_and_a_returned_seed_repeats_them(client):
    options = {"max_tokens": 20, "temperature": 8, **SAFE}
    answer = client.generate("grouped", prompt_of(30), n=70, **options)
    assert [choice.index for choice in answer.choices] == list(range(70))
    assert len({tuple(choice.tokens) for choice in answer.choices}) == 70
    assert (answer.prompt_tokens, answer.completion_tokens) == (30, 1400)
    again = client.generate("grouped", prompt_of(30), n=2, seed=answer.seed, **options)
    assert again.choices == answer.choices[:2]
    assert client.generate("grouped", prompt_of(30), **options).tokens != answer.tokens


@pytest.mark.parametrize("name", FORMS)
def test_the_next_turn_reuses_the_cache_and_a_stranger_leaves_it(client, models, name):
    opening = prompt_of(80, seed=7)
    first = client.generate(name, opening, max_tokens=10, **GREEDY)
    stranger = [*opening[:20], (opening[20] + 1) % HUGE, 3]
    other = client.generate(name, stranger, max_tokens=10, **GREEDY)
    turn = opening + first.tokens + prompt_of(15)
    second = client.generate(name, turn, max_tokens=10, **GREEDY)
    assert (other.cached_tokens, second.cached_tokens) == (20, 89)
    assert_greedy(models[name], stranger, other.tokens)
    assert_greedy(models[name], turn, second.tokens)


def test_a_long_prompt_is_read_in_pieces_while_others_go_on(daemon, client):
    requests = [{"prompt": [1], "max_tokens": 40}, {"prompt": prompt_of(700), "max_tokens": 1}]
    with client.subscribe("grouped", tensors=["x1"], lossless=True) as subscription:
        together(daemon, "grouped", [request | GREEDY for request in requests])
        records = records_until(subscription, 740)
    assert [len(record.tokens) for record in records[:20]] == [1, 64] * 10


def test_inference_is_served_between_steps(client, models):
    inputs = first_inputs(models["grouped"], [1, 2])
    with client.generate("grouped", [1], n=128, max_tokens=1000, stream=True, **SEEDED) as stream:
        next(stream)
        assert_close(
            client.infer("grouped", inputs)["logits"], peer_tensor(models["grouped"], [1, 2])
        )
        assert usage(client, "grouped")["running"] > 0


def test_a_model_on_two_devices_takes_turns(daemon, client, models):
    load(daemon, models["grouped"], "spread", device="cpu:0,cpu:1")
    answer = client.generate("spread", prompt_of(20), max_tokens=5, **GREEDY)
    assert_greedy(models["grouped"], prompt_of(20), answer.tokens)
    assert "several devices" in usage(client, "spread")["takes_turns"]
    client.unload("spread")


def test_a_model_that_is_no_decoder_is_refused(daemon, client):
    load(daemon, parse("m (float[N] x) => (float[N] y) { y = Neg(x) }"), "negate")
    with fails("unsupported", "cannot generate text: it has no past"):
        client.generate("negate", [1])
    client.unload("negate")


def test_the_async_client(daemon, client):
    wanted = client.generate("grouped", np.array([1, 2]), max_tokens=9, **SEEDED).tokens

    async def main():
        async with AsyncClient(daemon.socket) as other:
            whole = await other.generate("grouped", [1, 2], max_tokens=9, request_id="r", **SEEDED)
            stream = await other.generate("grouped", [1, 2], max_tokens=9, stream=True, **SEEDED)
            streamed = [token async for piece in stream for token in piece.tokens]
        assert whole.tokens == streamed == stream.result.tokens == wanted
        assert whole.request_id == "r"

    trio.run(main)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either 'prompt' or 'messages'"),
        ({"prompt": []}, "'prompt' is empty"),
        ({"prompt": ""}, "'prompt' is empty"),
        ({"messages": []}, "'messages' is empty"),
        ({"prompt": "a\ud83d"}, "lone surrogate U\\+D83D"),
        ({"messages": [{"role": "user", "content": "\udc00"}]}, "lone surrogate U\\+DC00"),
        ({"messages": [{"content": {1: 2}}]}, "plain data"),
        ({"prompt": "text"}, "no tokenizer"),
        ({"prompt": [1, -1]}, "holds -1"),
        ({"prompt": [[1]]}, "no token id"),
        ({"prompt": [1, WORDS]}, "token 50; the model's ids end at 49"),
        ({"prompt": [1] * 2048}, "2048 tokens, and leaves no room"),
        ({"prompt": [1], "logit_bias": {WORDS: 1}}, "'logit_bias' holds the token 50"),
        ({"prompt": [1], "logit_bias": {"x": 1}}, "the key 'x'"),
        ({"prompt": [1], "temperature": float("nan")}, "'temperature' must be a number"),
        ({"prompt": [1], "max_tokens": 0}, "'max_tokens' must be a whole number"),
        ({"prompt": [1], "n": True}, "'n' must be"),
        ({"prompt": [1], "stop": ["x"] * 65}, "at most 64 strings"),
    ],
)
def test_a_bad_request_is_told_why(client, options, message):
    with fails("invalid_argument", message):
        client.generate("grouped", **options)
