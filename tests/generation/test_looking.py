"""Dumps and the overflow guard while sequences share steps."""

import numpy as np
import pytest

from tests.cli.gectl import gectl
from tests.daemon.support import fails
from tests.debug.gectl_process import Watching
from tests.generation.support import (
    GREEDY,
    HUGE,
    SEEDED,
    assert_close,
    assert_greedy,
    load,
    peer_tensor,
    prompt_of,
    records_until,
    together,
)
from tests.runtime.decoders import HEADS

PROMPTS = [prompt_of(length, seed=length) for length in (1, 7, 90)]
NEW_TOKENS = 6


def watch(daemon, client, name, **selection):
    """For each prompt, the tokens that were run and their records."""
    requests = [SEEDED | {"prompt": p, "max_tokens": NEW_TOKENS, "logprobs": 0} for p in PROMPTS]
    unwatched = together(daemon, name, requests)
    with client.subscribe(name, data="tensor", lossless=True, **selection) as subscription:
        answers = together(daemon, name, requests)
        records = records_until(subscription, sum(len(p) + NEW_TOKENS - 1 for p in PROMPTS))
    for number, (prompt, answer) in enumerate(zip(PROMPTS, answers, strict=True)):
        assert answer.tokens == unwatched[number].tokens
        assert name == "turns" or answer.choices == unwatched[number].choices
        tokens = prompt + answer.tokens[:-1]
        own = [record for record in records if record.request_ids == [str(number)]]
        assert all(list(r.tokens) == tokens[r.position :][: len(r.tokens)] for r in own)
        yield tokens, own


@pytest.mark.parametrize(
    ("name", "tensor", "axis"),
    [
        ("grouped", "x1", 1),
        ("grouped", "logits", 1),
        ("concat", "mixed1", 1),
        ("concat", "qturned1", 2),
        ("turns", "x1", 1),
    ],
)
def test_each_request_gets_the_rows_that_it_alone_gives(daemon, client, models, name, tensor, axis):
    for tokens, records in watch(daemon, client, name, tensors=[tensor]):
        joined = np.concatenate([record.array for record in records], axis)
        assert_close(joined, peer_tensor(models[name], tokens, tensor))
        for record in records:
            assert record.shape == record.array.shape and record.shape[axis] == len(record.tokens)
            assert record.stats.max == record.array.max()


@pytest.mark.parametrize("name", ["grouped", "concat"])
def test_attention_weights_which_no_kernel_stores(daemon, client, models, name):
    for tokens, records in watch(daemon, client, name, types=["Softmax"]):
        # The two forms have the same weights, and only this one has a tensor to ask for.
        wanted = [peer_tensor(models["concat"], tokens, f"weights{layer}") for layer in range(2)]
        assert sum(len(record.tokens) for record in records) == 2 * len(tokens)
        for number, record in enumerate(records):
            start, stop = record.position, record.position + len(record.tokens)
            assert record.shape == (1, HEADS, stop - start, stop) and record.recomputed
            assert_close(record.array, wanted[number % 2][:, :, start:stop, :stop])


def test_hidden_states_are_watched_in_a_run_that_stays_shared(daemon, client):
    def runs():
        cache = client.inspect("grouped")["runtime"]["plan_cache"]
        return cache["hits"] + cache["misses"]

    with client.subscribe("grouped", tensors=["x1"], every=3, lossless=True) as subscription:
        before = runs()
        together(daemon, "grouped", [GREEDY | {"prompt": [n], "max_tokens": 10} for n in range(8)])
        # Ten runs, where taking turns would be eighty. A run may look its plan up twice.
        assert 10 <= runs() - before <= 20
        assert [record.step for record in records_until(subscription, 27)] == list(range(0, 80, 3))


@pytest.mark.parametrize(
    ("name", "operator"), [("grouped", "GroupQueryAttention"), ("concat", "MatMul")]
)
def test_an_overflow_names_its_request_and_token_and_spares_others(
    daemon, client, models, name, operator
):
    spoilt = [*prompt_of(37), HUGE, *prompt_of(9)]
    requests = [GREEDY | {"prompt": p, "max_tokens": 5} for p in (PROMPTS[1], spoilt, PROMPTS[2])]
    with client.subscribe(name, overflow=True) as subscription:
        before, error, after = together(daemon, name, requests)
        record = subscription.get(60)
    assert_greedy(models[name], PROMPTS[1], before.tokens)
    assert_greedy(models[name], PROMPTS[2], after.tokens)
    assert error.code == "non_finite" and f"token {HUGE} at position 37" in error.message
    assert (record.request_ids, record.tokens, record.position) == (["1"], [HUGE], 37)
    assert record.op_type == operator and record.op_name in error.message

    (group,) = client.overflows(name)
    assert (group.op_name, group.count) == (record.op_name, 1)
    report = client.overflow_report(group.reports[0].id)
    assert (report.record.position, report.inputs["past_key_values.0.key"].shape[2]) == (37, 37)
    assert "at position 37" in gectl("--socket", daemon.socket, "overflow", name).out
    replayed = client.infer(name, {key: given.array for key, given in report.inputs.items()})
    assert replayed.tripped[0] == record.op_name


def test_a_watch_s_hit_names_its_request_and_tokens(daemon, client, models):
    load(daemon, models["grouped"], "watched")
    options = ("--tensor", "x1", "--when", "l2 > 0", "--json")
    with Watching(daemon, "watch", "watched", *options) as watching:
        answer = client.generate("watched", PROMPTS[1], max_tokens=2, request_id="r", **GREEDY)
        prompt, token = watching.next(), watching.next()
    assert prompt["request_ids"] == token["request_ids"] == ["r"]
    assert prompt["message"].endswith("(the tokens at positions 0 to 6)")
    assert token["message"].endswith(f"(token {answer.tokens[0]} at position 7)")
    record = client.overflow_report(token["report_id"]).record
    assert (list(record.tokens), record.position) == (answer.tokens[:1], 7)

    with Watching(daemon, "record", "watched", "--out", daemon.folder / "none") as recorder:
        assert "generations are not recorded" in recorder.process.stderr.readline()
    client.unload("watched")


def test_a_kernel_that_refuses_a_position_fails_only_that_request(daemon, client, models):
    with fails("invalid_argument", "position 1100 is outside cos_cache"):
        client.generate("grouped", prompt_of(1090), **GREEDY)
    answer = client.generate("grouped", [3], max_tokens=3, **GREEDY)
    assert_greedy(models["grouped"], [3], answer.tokens)
