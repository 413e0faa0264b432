"""Generation when memory is short, clients leave and workers come and go."""

import os
import signal

import msgpack
import pytest

from benchmarks.footprint import resident_bytes
from gerund_client.generation import generation_call
from tests.daemon.harness import wait_until
from tests.daemon.support import Raw, fails, info_of, limited, paused
from tests.generation.support import (
    GREEDY,
    SEEDED,
    assert_greedy,
    load,
    outcome_of,
    prompt_of,
    together,
    usage,
)

TOKEN_BYTES = 512
# Far more than a test waits for.
ENDLESS = {"n": 128, "max_tokens": 1000, "stream": True, **SEEDED}


@pytest.fixture(scope="module")
def small(daemon, models):
    with limited(daemon, max_cache_bytes=400 * TOKEN_BYTES, max_sequences=4):
        load(daemon, models["grouped"], "small")


def test_sequences_that_outgrow_the_caches_wait_and_get_the_same_tokens(daemon, client, small):
    requests = [SEEDED | {"prompt": prompt_of(20, seed), "max_tokens": 200} for seed in range(6)]
    for answer, request in zip(together(daemon, "small", requests), requests, strict=True):
        assert answer.tokens == client.generate("grouped", **request).tokens
    held = usage(client, "small")
    assert held["cache_bytes"] == 0 < held["idle_cache_bytes"] <= 400 * TOKEN_BYTES


def test_the_cache_limit_bounds_a_prompt_and_an_answer(client, small):
    with fails("resource_exhausted", "400 tokens.*max_cache_bytes is 204800"):
        client.generate("small", prompt_of(400))
    answer = client.generate("small", prompt_of(390), **GREEDY)
    assert (answer.completion_tokens, answer.finish_reason) == (10, "length")


def test_a_results_choices_are_a_payload_within_max_held_bytes(daemon, client, models):
    scored = {"prompt": [1], "max_tokens": 20, "logprobs": 20, **GREEDY}
    with limited(daemon, max_held_bytes=500_000):
        load(daemon, models["grouped"], "held")
    with Raw(daemon) as raw:
        raw.send(generation_call("held", n=2, **scored) | {"id": 1})
        reply = raw.reply(1)
    assert len(msgpack.packb(reply.header)) < 500 < len(reply.payload)
    choices = msgpack.unpackb(reply.payload)
    assert [(choice["index"], len(choice["logprobs"])) for choice in choices] == [(0, 20), (1, 20)]
    with fails("resource_exhausted", "of the 128 choices.*max_held_bytes is 500000"):
        client.generate("held", n=128, **scored)
    assert usage(client, "held")["cache_bytes"] == 0
    client.unload("held")


def test_a_killed_worker_takes_only_the_requests_that_it_had(daemon, client, models, small):
    worker = info_of(client, "small").worker_pid
    with Raw(daemon) as raw, paused(worker):
        for call_id in range(1, 6):
            raw.send(generation_call("small", prompt=[1], max_tokens=3, **GREEDY) | {"id": call_id})
        raw.settle()
        assert info_of(client, "small").queued == 1
        os.kill(worker, signal.SIGKILL)
        assert [raw.error(call_id)[0] for call_id in range(1, 5)] == ["worker_failed"] * 4
        assert_greedy(models["grouped"], [1], outcome_of(raw.reply(5)).tokens)


def test_a_swap_lets_a_running_sequence_finish(daemon, client, models, small):
    with Raw(daemon) as raw:
        with paused(old := info_of(client, "small").worker_pid):
            raw.send(generation_call("small", prompt=[1], max_tokens=50, **GREEDY) | {"id": 1})
            raw.settle()
            assert load(daemon, models["grouped"], "small").worker_pid != old
            wanted = client.generate("small", [1], max_tokens=50, **GREEDY).tokens
        assert outcome_of(raw.reply(1)).tokens == wanted


def test_a_stalled_client_holds_up_nobody_and_one_that_leaves_frees_all(client):
    with client.generate("grouped", [1], **ENDLESS | {"n": 40}) as stream:
        next(stream)
        assert len(client.generate("grouped", [2], max_tokens=20, **GREEDY).tokens) == 20
        assert usage(client, "grouped")["cache_bytes"] > 0
    wait_until(lambda: usage(client, "grouped")["cache_bytes"] == 0)
    assert usage(client, "grouped")["running"] == 0


def test_a_deadline_ends_a_generation(client):
    with fails("deadline_exceeded", "0.05 s"):
        list(client.generate("grouped", [1], timeout=0.05, **ENDLESS))
    wait_until(lambda: usage(client, "grouped")["running"] == 0)


def test_a_thousand_dropped_streams_leave_memory_flat(daemon, client, models):
    # Sequences grow until they are dropped, so without a limit the peak depends on scheduling.
    with limited(daemon, max_cache_bytes=2 << 20):
        worker = load(daemon, models["grouped"], "dropped").worker_pid

    def drop(count):
        for _ in range(count // 20):
            streams = [client.generate("dropped", [1], **ENDLESS | {"n": 1}) for _ in range(20)]
            for stream in streams:
                next(stream)
            del streams, stream
        wait_until(lambda: usage(client, "dropped")["cache_bytes"] == 0)
        return [resident_bytes(pid) for pid in (daemon.pid, worker)]

    for before, after in zip(drop(100), drop(1000), strict=True):
        assert after - before < 4 << 20
    client.unload("dropped")


def test_metrics_count_tokens(daemon, client):
    def scrape():
        lines = daemon.request("GET", "/metrics")[1].decode().splitlines()
        rows = (line.partition('{model="concat"}') for line in lines)
        return {name.removeprefix("gerund_"): float(value) for name, found, value in rows if found}

    client.generate("concat", prompt_of(30, seed=99), max_tokens=1, **GREEDY)
    before = scrape()
    client.generate("concat", prompt_of(30, seed=99), max_tokens=7, **GREEDY)
    after = scrape()
    names = ["prompt_tokens_total", "cached_tokens_total", "generated_tokens_total"]
    assert [after[n] - before[n] for n in (*names, "first_token_seconds_count")] == [30, 29, 7, 1]
    assert after["idle_cache_bytes"] == usage(client, "concat")["idle_cache_bytes"] > 0
    assert after["running_sequences"] == after["cache_bytes"] == 0
