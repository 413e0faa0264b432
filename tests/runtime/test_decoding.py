"""Steps over several sequences, against ONNX Runtime on each whole sequence."""

import numpy as np
import pytest

from gerund.compiler import compile_model
from gerund.errors import GerundError
from gerund.runtime.api import LoadOptions
from gerund.runtime.decoding import Decoder
from gerund.runtime.model import LoadedModel
from tests.runtime.decoders import CONTEXT, KEEP, SHARED, SIZE, WORDS, decoder, first_inputs, words
from tests.runtime.support import load, run_onnxruntime


@pytest.fixture(scope="module", params=["grouped", "concat"])
def loaded(request):
    model = decoder(request.param)
    with LoadedModel(compile_model(model)) as loaded:
        yield loaded, model


def wanted_logits(model, tokens):
    return run_onnxruntime(model, first_inputs(model, tokens))["logits"][0]


def assert_close(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4)


def run_schedule(steps, texts, schedule, share=True):
    """Each row of `schedule` is a step, with how many more tokens each sequence gets."""
    caches, logits = [steps.new_cache() for _ in texts], [[] for _ in texts]
    for counts in schedule:
        taking_part = [i for i, count in enumerate(counts) if count]
        work = [(caches[i], texts[i][caches[i].length :][: counts[i]]) for i in taking_part]
        result = steps.step(work, share=share)
        assert not result.tripped
        for i, rows in zip(taking_part, result.logits, strict=True):
            logits[i].append(rows)
    return [np.concatenate(rows) for rows in logits]


SCHEDULE = [(63, 0, 0), (1, 20, 0), (1, 50, 3), (1, 1, 1), (0, 60, 1), (1, 1, 0)]
TEXTS = [words(count, seed=count) for count in map(sum, zip(*SCHEDULE, strict=True))]


def test_sequences_join_and_leave_shared_steps(loaded):
    steps = Decoder(loaded[0], CONTEXT)
    assert steps.obstacle is None
    for text, logits in zip(TEXTS, run_schedule(steps, TEXTS, SCHEDULE), strict=True):
        assert_close(logits, wanted_logits(loaded[1], text))


def test_neither_neighbours_nor_the_cuts_of_a_prompt_change_a_bit(loaded):
    steps = Decoder(loaded[0], CONTEXT)
    for text, among_others in zip(TEXTS, run_schedule(steps, TEXTS, SCHEDULE), strict=True):
        (alone,) = run_schedule(steps, [text], [(len(text) - 2,), (1,), (1,)], share=False)
        np.testing.assert_array_equal(among_others, alone)


def test_a_shared_step_is_one_run_with_a_row_for_each_token(loaded):
    steps, runs = Decoder(loaded[0], CONTEXT), []

    def run(inputs, outputs, caches, places):
        runs.append((inputs["input_ids"].tolist(), list(places)))
        return loaded[0].run(inputs, outputs=outputs, caches=caches)

    work = [(steps.new_cache(), [1, 2]), (steps.new_cache(), [3])]
    steps.step(work, run=run)
    steps.step(work, run=run, share=False)
    assert runs == [([[1], [2], [3]], [0, 1]), ([[1, 2]], [0]), ([[3]], [1])]


def test_shared_steps_plan_nothing_as_the_sequences_grow(loaded):
    steps = Decoder(loaded[0], CONTEXT)
    work = [(steps.new_cache(), [1]), (steps.new_cache(), [2])]
    steps.step(work)
    planned = loaded[0].plan_cache()["misses"]
    for _ in range(70):
        steps.step(work)
    assert loaded[0].plan_cache()["misses"] == planned


def test_a_truncated_cache_and_its_copy_go_their_own_ways(loaded):
    steps, text = Decoder(loaded[0], CONTEXT), words(70)
    cache = steps.new_cache()
    steps.step([(cache, text)])
    assert cache.nbytes == 128 * steps.bytes_per_token == 128 * len(KEEP) * SHARED * SIZE * 4
    cache.truncate(66)
    twin = steps.copy_of(cache)
    endings = [[5, 6], [7]]
    result = steps.step(list(zip((cache, twin), endings, strict=True)))
    for ending, logits in zip(endings, result.logits, strict=True):
        assert_close(logits, wanted_logits(loaded[1], text[:66] + ending)[66:])
    with pytest.raises(ValueError, match="67 tokens has no prefix of 68"):
        twin.truncate(68)


@pytest.mark.parametrize("share", [True, False])
def test_a_step_that_fails_moves_no_length(loaded, share):
    steps = Decoder(loaded[0], 8)
    first, second = steps.new_cache(), steps.new_cache()
    steps.step([(first, [1, 2]), (second, [3])])
    for tokens, message in (
        ([WORDS], "is outside"),
        ([1] * 8, "context is 8"),
        ([], "one token"),
    ):
        with pytest.raises(GerundError, match=message):
            steps.step([(first, [9]), (second, tokens)], share=share)
    assert (first.length, second.length) == (2, 1)
    logits = steps.step([(first, [4]), (second, [5])]).logits
    assert_close(logits[0], wanted_logits(loaded[1], [1, 2, 4])[2:])


@pytest.mark.parametrize(
    ("model", "device", "reason"),
    [
        (decoder("grouped"), "emulator", "appends to 'past_key_values.0.key' in place"),
        (decoder("concat", window=40), "cpu", "not plainly causal"),
        (decoder("concat", position_ids=False), "cpu", "depend on the past's length"),
    ],
)
def test_other_decoders_take_turns(model, device, reason):
    with LoadedModel(compile_model(model), LoadOptions(device)) as loaded:
        steps = Decoder(loaded, CONTEXT)
        assert reason in steps.obstacle
        for text, logits in zip(TEXTS, run_schedule(steps, TEXTS, SCHEDULE), strict=True):
            assert_close(logits, wanted_logits(model, text))


def test_a_model_that_is_no_decoder_is_refused():
    with (
        load("m (float[N] x) => (float[N] y) { y = Neg(x) }") as model,
        pytest.raises(GerundError, match="cannot generate text: it has no past"),
    ):
        Decoder(model, 8)
