"""`gectl generate`, and text through the client, on a model with a token for each character."""

import io
import json
import sys

import pytest
from onnx.helper import make_attribute

from tests.cli.gectl import gectl
from tests.generation.support import GREEDY, assert_greedy, prompt_of, tiny_decoder
from tests.text.folders import CONTEXT, END, VOCABULARY, chat_files, ids_of, write

LETTERS = {"logit_bias": dict.fromkeys(ids_of("abcdef"), 100), "temperature": 8, "seed": 1}
SHORT = ("--temperature", 0, "--max-tokens", 6)


@pytest.fixture(scope="module", autouse=True)
def chat(daemon):
    with daemon.client() as client:
        client.load(write(daemon.folder / "chat", chat_files()), threads=1)


def spelled(tokens):
    return "".join(VOCABULARY[token] for token in tokens)


def test_a_stop_string_ends_the_text_and_no_part_of_it_is_streamed(client):
    whole = client.generate("chat", "hello", max_tokens=60, **LETTERS)
    assert whole.text == spelled(whole.tokens) and whole.finish_reason == "length"
    stop = whole.text[30:34]
    pieces = list(client.generate("chat", "hello", stop=stop, stream=True, **LETTERS))
    wanted = whole.text.partition(stop)[0]
    assert "".join(piece.text for piece in pieces) == wanted
    assert spelled(token for piece in pieces for token in piece.tokens) == wanted
    assert pieces[-1].finish_reason == "stop"


def test_a_stop_token_counts_but_is_not_shown(client):
    answer = client.generate("chat", "hello", logit_bias={END: 100})
    assert (answer.text, answer.tokens, answer.finish_reason) == ("", [], "stop")
    assert answer.completion_tokens == 1
    answer = client.generate("chat", "hello", logit_bias={END: 100}, ignore_stop_tokens=True)
    assert (answer.tokens, answer.finish_reason) == ([END] * (CONTEXT - 5), "length")


def ask(client, *turns):
    roles = ("user", "assistant")
    messages = [{"role": roles[i % 2], "content": text} for i, text in enumerate(turns)]
    return client.generate("chat", messages=messages, temperature=0, max_tokens=6)


def test_the_prompt_is_a_message_unless_it_is_raw(daemon, client, monkeypatch):
    run = ("--socket", daemon.socket, "generate", "chat", *SHORT)
    wanted = ask(client, "hi")
    assert gectl(*run, "hi").out.strip() == wanted.text.strip()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfhi\r\n")))
    piped = gectl(*run, "--json").json
    assert (piped["text"], piped["prompt_tokens"]) == (wanted.text, wanted.prompt_tokens)
    assert gectl(*run, "--raw", "--json", "hi").json["prompt_tokens"] == 2
    assert "the prompt is empty" in gectl(*run, "", status=1).err


def test_a_chat_remembers_its_turns(daemon, client, monkeypatch):
    typed = io.StringIO(f"hi\n\n{'x' * CONTEXT}\nand?\n")
    typed.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", typed)
    outcome = gectl("--socket", daemon.socket, "generate", "chat", *SHORT, "--json")
    first, second = (json.loads(line.lstrip("> ")) for line in outcome.out.splitlines()[:2])
    wanted = ask(client, "hi", first["text"], "and?")
    assert (second["text"], second["prompt_tokens"]) == (wanted.text, wanted.prompt_tokens)
    assert second["cached_tokens"] >= first["prompt_tokens"]
    assert "leaves no room for an answer" in outcome.err


def test_a_folder_whose_caches_evict_generates_with_its_window(daemon, client):
    def with_attributes(**attributes):
        model = tiny_decoder("grouped")
        for node in model.graph.node:
            if node.op_type == "GroupQueryAttention":
                node.attribute.extend(map(make_attribute, attributes, attributes.values()))
        return model

    evicting = with_attributes(local_window_size=4, sliding_window_cache=1)
    client.load(write(daemon.folder / "window", chat_files() | {"model.onnx": evicting}), threads=1)
    options = {"max_tokens": 20, "ignore_stop_tokens": True, **GREEDY}
    tokens = client.generate("window", prompt_of(15), **options).tokens
    assert_greedy(with_attributes(local_window_size=4), prompt_of(15), tokens)
