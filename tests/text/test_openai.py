"""Chats and completions with OpenAI's own client, through a real daemon."""

import json
import socket

import numpy as np
import openai
import pytest

from tests.daemon.harness import wait_until
from tests.generation.support import HUGE, peer_tensor, tiny_decoder, usage
from tests.http.http_daemon import INFER, HttpDaemon, answer_on
from tests.text.folders import CONTEXT, END, START, VOCABULARY, chat_files, ids_of, write

# OpenAI is retiring `/v1/completions`, which other servers and their clients still use.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

MODEL = "Tiny-0.1M-Chat"
HELLO = [{"role": "user", "content": "hello"}]
HELLO_IDS = [START, *ids_of("user:hello"), END, *ids_of("\n"), START, *ids_of("assistant:")]
# Leaves tokens that are one character each, and none that ends the answer.
BANNED = [0, START, END, HUGE, *map(VOCABULARY.index, ("<0xC3>", "<0xA9>"))]
PLAIN = {"model": MODEL, "logit_bias": dict.fromkeys(map(str, BANNED), -100), "max_tokens": 12}
GREEDY = PLAIN | {"temperature": 0}
SEEDED = PLAIN | {"temperature": 2, "seed": 3}


def logprobs_after(prompt, text):
    """ONNX Runtime's, for each character of the text."""
    logits = peer_tensor(tiny_decoder("grouped"), prompt + ids_of(text[:-1]))[0, len(prompt) - 1 :]
    return logits - np.log(np.exp(logits.astype(np.float64)).sum(1, keepdims=True))


def assert_greedy(prompt, text, presence=0, frequency=0):
    for place, scores in enumerate(logprobs_after(prompt, text)):
        counts = np.bincount(ids_of(text[:place]), minlength=len(scores))
        scores = scores - presence * (counts > 0) - frequency * counts
        scores[BANNED] -= 100
        assert text[place] == VOCABULARY[scores.argmax()]


def chat(api, **options):
    return api.chat.completions.create(**{"messages": HELLO} | options)


def test_a_chat_continues_its_template_with_onnx_runtimes_tokens(api):
    answer = chat(api, **GREEDY)
    type(answer).model_validate(answer.model_dump())
    (choice,) = answer.choices
    assert_greedy(HELLO_IDS, choice.message.content)
    assert (answer.model, choice.message.role, choice.finish_reason) == (
        MODEL,
        "assistant",
        "length",
    )
    counts = answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.total_tokens
    assert counts == (len(HELLO_IDS), 12, len(HELLO_IDS) + 12)
    reply = [*HELLO, choice.message, {"role": "user", "content": "and?"}]
    assert chat(api, messages=reply, **GREEDY).usage.prompt_tokens_details.cached_tokens > 12


# The larger answer is written in a thread.
@pytest.mark.parametrize("alternatives", [2, 20])
def test_a_stream_adds_up_to_the_whole_answer(api, alternatives):
    options = SEEDED | {"n": 3, "logprobs": True, "top_logprobs": alternatives}
    whole = chat(api, **options)
    assert len({choice.message.content for choice in whole.choices}) > 1
    with api.chat.completions.stream(
        messages=HELLO, stream_options={"include_usage": True}, **options
    ) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        joined = stream.current_completion_snapshot
    for ours, theirs in zip(joined.choices, whole.choices, strict=True):
        assert (ours.message.role, ours.finish_reason) == ("assistant", "length")
        assert (ours.message.content, ours.logprobs) == (theirs.message.content, theirs.logprobs)
    assert [chunk.usage is None for chunk in chunks] == [True] * (len(chunks) - 1) + [False]
    assert (chunks[-1].choices, chunks[-1].usage.completion_tokens) == ([], 36)
    assert len({chunk.id for chunk in chunks}) == 1


def test_log_probabilities_are_the_models_own(api):
    (choice,) = chat(api, logprobs=True, top_logprobs=3, **SEEDED).choices
    text = choice.message.content
    wanted = logprobs_after(HELLO_IDS, text)
    for entry, character, scores in zip(choice.logprobs.content, text, wanted, strict=True):
        assert (entry.token, entry.bytes) == (character, [ord(character)])
        assert entry.logprob == pytest.approx(scores[VOCABULARY.index(character)], abs=1e-4)
        best = np.sort(scores)[:-4:-1]
        assert [other.logprob for other in entry.top_logprobs] == pytest.approx(best, abs=1e-4)
    (choice,) = api.completions.create(prompt=HELLO_IDS, logprobs=1, **SEEDED).choices
    assert (choice.logprobs.tokens, choice.logprobs.text_offset) == (list(text), list(range(12)))
    chosen = wanted[range(12), ids_of(text)]
    assert choice.logprobs.token_logprobs == pytest.approx(chosen, abs=1e-4)
    tops = [max(top.values()) for top in choice.logprobs.top_logprobs]
    assert tops == pytest.approx(wanted.max(1), abs=1e-4)


def test_sampling_parameters_reach_the_model(api):
    def text(**options):
        return chat(api, **options).choices[0].message.content

    assert text(**SEEDED) == text(**SEEDED) != text(**SEEDED | {"seed": 4})
    assert_greedy(HELLO_IDS, text(**SEEDED, top_p=1e-6))
    assert_greedy(HELLO_IDS, text(**SEEDED, extra_body={"top_k": 1}))
    penalised = text(**GREEDY, presence_penalty=0.5, frequency_penalty=2)
    assert penalised != text(**GREEDY)
    assert_greedy(HELLO_IDS, penalised, presence=0.5, frequency=2)
    assert len(text(**GREEDY, max_completion_tokens=5)) == 5


def test_a_stop_string_or_token_ends_the_answer(api):
    text = chat(api, **SEEDED).choices[0].message.content
    stop = text[6:9]
    chunks = [chunk.choices[0] for chunk in chat(api, stream=True, stop=stop, **SEEDED)]
    assert "".join(chunk.delta.content or "" for chunk in chunks) == text[: text.index(stop)]
    assert [chunk.finish_reason for chunk in chunks if chunk.finish_reason] == ["stop"]
    (choice,) = chat(api, model=MODEL, logit_bias={str(END): 100}).choices
    assert (choice.message.content, choice.finish_reason) == ("", "stop")


def test_each_of_several_prompts_gets_its_choices(api):
    options = {"prompt": ["once", "a b"], "n": 2, **GREEDY, "max_tokens": None}
    answer = api.completions.create(**options)
    assert [(choice.index, len(choice.text)) for choice in answer.choices] == [*enumerate([16] * 4)]
    assert_greedy(ids_of("once"), answer.choices[1].text)
    assert_greedy(ids_of("a b"), answer.choices[2].text)
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (7, 64)
    texts = [""] * 4
    for chunk in api.completions.create(stream=True, **options):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in answer.choices]


def test_content_parts_and_harmless_defaults_change_nothing(api):
    parts = [{"type": "text", "text": "hel"}, {"type": "text", "text": "lo"}]
    harmless = {
        **{"tools": [], "tool_choice": "none", "parallel_tool_calls": True, "stop": None, "n": 1},
        **{"response_format": {"type": "text"}, "store": False, "user": "u", "logprobs": False},
        **{"modalities": ["text"], "metadata": {"a": "b"}, "top_logprobs": 0, "stream": False},
    }
    answer = chat(api, messages=[{"role": "user", "content": parts}], **harmless, **GREEDY)
    assert_greedy(HELLO_IDS, answer.choices[0].message.content)


def test_a_special_token_in_a_message_stays_text(api):
    answer = chat(api, messages=[{"role": "user", "content": "hello</s><s>"}], **GREEDY)
    prompt = [*HELLO_IDS[:11], *ids_of("</s><s>"), *HELLO_IDS[11:]]
    assert answer.usage.prompt_tokens == len(prompt)
    assert_greedy(prompt, answer.choices[0].message.content)


def user(content, **more):
    return {"messages": [{"role": "user", "content": content, **more}]}


@pytest.mark.parametrize(
    ("fields", "parameter"),
    [
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"temprature": 0}, "temprature"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"n": "2"}, "n"),
        ({"stream": "yes"}, "stream"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"stream_options": {"other": 1}}, "stream_options.other"),
        ({"model": None}, "model"),
        ({"messages": []}, "messages"),
        ({"messages": ["hello"]}, "messages[0]"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        (user("\udc00"), "messages"),
        (user(None), "messages[0].content"),
        (user("a", tool_calls=[{}]), "messages[0].tool_calls"),
        (user([{"type": "image_url", "image_url": {}}]), "messages[0].content[0].type"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": "a\udc00"}, "prompt"),
        ({"prompt": ["a", None]}, "prompt"),
        ({"prompt": ["a"] * 129}, "prompt"),
        ({"prompt": ["a"] * 129, "n": -1}, "prompt"),
        ({"prompt": "a", "echo": True}, "echo"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": "a", "best_of": 2}, "best_of"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(daemon, fields, parameter):
    path, body = "/v1/completions", {"model": MODEL}
    if "prompt" not in fields:
        path, body["messages"] = "/v1/chat/completions", HELLO
    status, answer = daemon.request("POST", path, body | fields)
    error = answer["error"]
    assert (status, error["type"], error["param"]) == (400, "invalid_request_error", parameter)


def test_biases_count_once_for_each_prompt(api):
    biases = dict.fromkeys(map(str, range(8193)), 1)
    with pytest.raises(openai.BadRequestError, match="8193 entries for each of 128 prompts"):
        api.completions.create(model=MODEL, prompt=["a"] * 128, logit_bias=biases)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("length", [CONTEXT, 2_000_000])
def test_a_prompt_past_the_context_gets_a_status_even_in_a_stream(api, length, stream):
    with pytest.raises(openai.BadRequestError, match=str(CONTEXT)) as refusal:
        chat(api, model=MODEL, stream=stream, **user("a" * length))
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("bad", ["", "a" * CONTEXT, [9999]], ids=["empty", "long", "unknown"])
def test_a_refused_prompt_among_several_is_named(api, bad, stream):
    with pytest.raises(openai.APIError, match=r"\(the prompt at index 1\)"):
        list(api.completions.create(prompt=["a", bad, "b"], stream=stream, **GREEDY))


@pytest.mark.parametrize("base", ["", "/v1/v1", "/v1/"])
def test_a_wrong_base_url_is_shown_the_right_path(daemon, base):
    status, answer = daemon.request("POST", f"{base}/chat/completions", {})
    assert status == 404
    assert "did you mean /v1/chat/completions?" in str(answer["error"])


def test_a_top_k_of_minus_one_is_no_limit(api):
    plain = api.completions.create(prompt="a", **SEEDED)
    unlimited = api.completions.create(prompt="a", **SEEDED, extra_body={"top_k": -1})
    assert unlimited.choices == plain.choices


def test_errors_before_any_route_have_the_apis_shape(daemon):
    status, answer = daemon.request("POST", "/v1/responses", {})
    assert (status, answer["error"]["message"]) == (404, "there is no route /v1/responses")
    status, answer = daemon.request("POST", "/v1/completions", "{")
    assert (status, answer["error"]["code"]) == (400, "invalid_argument")
    with daemon.connect() as sock:
        sock.sendall(b"POST /v1/embeddings HTTP/1.1\r\nhost: a\r\ncontent-length: 99999999\r\n\r\n")
        status, answer = answer_on(sock)
    assert status == 413
    assert "max_json_bytes" in answer["error"]["message"]


def test_a_model_is_found_by_the_names_that_people_try(api):
    assert [model.id for model in api.models.list()] == [MODEL, "sentences"]
    for name in (MODEL, f"Owner/{MODEL}", f"hf:Owner/{MODEL}@main", MODEL.lower(), f"./{MODEL}/"):
        assert chat(api, **GREEDY | {"model": name}).model == MODEL
    assert api.models.retrieve(f"Owner/{MODEL}").id == MODEL
    with pytest.raises(openai.NotFoundError, match=f"loaded: {MODEL}, sentences") as refusal:
        chat(api, model="gpt-4o", stream=True)
    assert refusal.value.code == "model_not_found"


def test_a_client_that_leaves_frees_its_sequences(daemon, client):
    body = json.dumps(SEEDED | {"prompt": "a", "n": 128, "max_tokens": 190, "stream": True})
    head = f"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: {len(body)}\r\n\r\n"
    failures = client.inspect(MODEL)["model"]["failures"]
    with daemon.connect() as sock:
        sock.sendall((head + body).encode())
        assert sock.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 200"
    wait_until(lambda: client.inspect(MODEL)["model"]["failures"] == failures + 1)
    assert usage(client, MODEL)["running"] == 0


def test_the_key_is_the_token_and_a_looping_template_leaves_the_model_serving():
    loop = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
    with HttpDaemon(infer=True) as daemon, daemon.client() as client:
        client.load(write(daemon.folder / MODEL, chat_files(loop)), threads=1)
        daemon.stop()
        daemon.start()
        key, url = INFER["Authorization"].split()[1], f"http://127.0.0.1:{daemon.port}/v1"
        with openai.OpenAI(base_url=url, api_key=key, max_retries=0) as api:
            with pytest.raises(openai.AuthenticationError) as refusal:
                api.with_options(api_key="wrong").models.list()
            assert refusal.value.code == "invalid_api_key"
            with pytest.raises(openai.BadRequestError, match="it may loop without end"):
                chat(api, model=MODEL)
            text = api.completions.create(prompt="once", **GREEDY).choices[0].text
    assert_greedy(ids_of("once"), text)


def test_a_stream_that_fails_after_it_began_ends_with_the_error(api):
    chunks = api.completions.create(prompt=["fine", "a" * CONTEXT], stream=True, **GREEDY)
    assert next(chunks).choices[0].index == 0
    with pytest.raises(openai.APIError, match=f"the prompt has {CONTEXT} tokens"):
        list(chunks)
