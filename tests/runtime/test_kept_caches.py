"""Kept outputs in a session, and the key/value caches among them that grow in place."""

import tracemalloc

import numpy as np
import pytest

from gerund import GerundError, Session
from gerund.compiler import compile_model
from gerund.runtime.model import LoadedModel
from gerund.runtime.state import KeptValues
from tests.runtime.decoders import (
    KEEP,
    SHARED,
    SIZE,
    WORDS,
    decoder,
    first_inputs,
    step_inputs,
    words,
)
from tests.runtime.support import floats, parse, run_onnxruntime

POSITION_BYTES = SHARED * SIZE * 4


@pytest.fixture(scope="module", params=["grouped", "concat"])
def served(request):
    model = decoder(request.param)
    with Session() as session:
        session.add_graph(1, model)
        yield session, model


def assert_close(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4)


def peak_bytes(call):
    """The result, and the most that numpy and Python had allocated during the call."""
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_sequence_in_steps_matches_onnxruntime_on_the_whole(served):
    session, model = served
    tokens = words(140)
    wanted = run_onnxruntime(model, first_inputs(model, tokens))
    step = session.run_graph(1, first_inputs(model, tokens[:62]), keep=KEEP)
    assert list(step) == ["logits"]
    logits = [step["logits"]]
    # The capacity is passed at 64 and at 128.
    for start, stop in [(62, 63), (63, 64), (64, 65), (65, 139)]:
        inputs = step_inputs(model, tokens[start:stop], start)
        step = session.run_graph(1, inputs, keep=KEEP, kept=step.kept)
        logits.append(step["logits"])
    last = session.run_graph(1, step_inputs(model, tokens[139:], 139), kept=step.kept)
    assert last.kept is None
    assert_close(np.concatenate([*logits, last["logits"]], 1), wanted["logits"])
    for name in KEEP:
        assert last[name].flags.c_contiguous
        assert_close(last[name], wanted[name])


def test_a_step_at_position_900_copies_no_cache(served):
    session, model = served
    tokens = words(901)

    def advance(first, keep):
        inputs = step_inputs(model, tokens[900:], 900)
        return peak_bytes(lambda: session.run_graph(1, inputs, keep=keep, kept=first.kept))

    one_cache = 900 * POSITION_BYTES
    # The first round also plans.
    for _ in range(2):
        first = session.run_graph(1, first_inputs(model, tokens[:900]), keep=KEEP)
        step, peak = advance(first, KEEP)
    assert peak < one_cache / 2
    assert_close(
        step["logits"], run_onnxruntime(model, first_inputs(model, tokens))["logits"][:, 900:]
    )
    # The measure does see a copy, as when the caches are handed back.
    first = session.run_graph(1, first_inputs(model, tokens[:900]), keep=KEEP)
    assert advance(first, None)[1] > len(KEEP) * one_cache


def test_the_cache_stays_in_one_place_and_its_old_positions_are_not_written(served):
    _, model = served
    with LoadedModel(compile_model(model)) as loaded:
        kept = KeptValues(loaded.inputs, loaded.outputs)
        call = kept.begin(None, None, KEEP, first_inputs(model, words(900)), None)
        before = loaded.run(call.inputs, caches=call.caches).outputs
        call = kept.begin(None, kept.commit(call, before), KEEP, step_inputs(model, [3], 900), None)
        copies = {name: before[name].copy() for name in KEEP}
        after = loaded.run(call.inputs, caches=call.caches).outputs
    for name in KEEP:
        assert after[name].ctypes.data == before[name].ctypes.data
        assert after[name].shape[2] == 901
        np.testing.assert_array_equal(before[name], copies[name])


def test_a_failed_step_leaves_the_cache_as_it_was(served):
    session, model = served
    first = session.run_graph(1, first_inputs(model, [1, 2, 3]), keep=KEEP)
    # The first is refused before anything runs, and the second once the word is looked up.
    for inputs in ({}, step_inputs(model, [7, WORDS], 3)):
        with pytest.raises(GerundError):
            session.run_graph(1, inputs, keep=KEEP, kept=first.kept)
    step = session.run_graph(1, step_inputs(model, [4], 3), keep=KEEP, kept=first.kept)
    wanted = run_onnxruntime(model, first_inputs(model, [1, 2, 3, 4]))
    assert_close(step["logits"], wanted["logits"][:, 3:])
    with pytest.raises(GerundError, match="used or released"):
        session.run_graph(1, step_inputs(model, [4], 3), kept=first.kept)
    session.release(1, step.kept)
    with pytest.raises(GerundError, match="used or released"):
        session.run_graph(1, step_inputs(model, [5], 4), kept=step.kept)


def test_arrays_that_go_in_or_come_back_are_not_the_cache(served):
    session, model = served
    begun = session.run_graph(1, first_inputs(model, [1, 2]))
    pasts = {past: begun[present] for present, past in KEEP.items()}
    step = session.run_graph(1, step_inputs(model, [3], 2) | pasts, keep=KEEP, outputs=list(KEEP))
    for array in (*pasts.values(), *step.values()):
        array[...] = np.nan
    last = session.run_graph(1, step_inputs(model, [4], 3), kept=step.kept)
    wanted = run_onnxruntime(model, first_inputs(model, [1, 2, 3, 4]))
    assert_close(last["logits"], wanted["logits"][:, 3:])


def test_a_padded_batch_matches_onnxruntime(served):
    session, model = served
    mask = np.ones((2, 71), np.int64)
    mask[1, 66:70] = 0
    inputs = {name: np.tile(x, (2, 1)) for name, x in step_inputs(model, [9], 70).items()}
    inputs |= {"attention_mask": mask} | dict(
        zip(KEEP.values(), floats(4, 2, SHARED, 70, SIZE), strict=True)
    )
    found = session.run_graph(1, inputs)
    for name, wanted in run_onnxruntime(model, inputs).items():
        assert_close(found[name], wanted)


# As in optimum's merged decoders: `memory` is made by the first call and only read by later ones.
MERGED = """
merged (bool[1] later, float[1, 1, 1, 8] x, float[1, 1, P, 8] past_key,
        float[1, 1, P, 8] past_value, float[1, 1, M, 8] memory)
    => (float[] y, float[] key, float[] value, float[] made) {
    y, key, value, made = If(later) <
        then_branch = again () => (float[] y1, float[] key1, float[] value1, float[] made1) {
            negated = Neg(x)
            key1 = Concat<axis = 2>(past_key, x)
            value1 = Concat<axis = 2>(past_value, negated)
            columns = Transpose<perm = [0, 1, 3, 2]>(key1)
            scores = MatMul(x, columns)
            weights = Softmax(scores)
            mixed = MatMul(weights, value1)
            y1 = Add(mixed, memory)
            made1 = Constant<value = float[0, 1, 1, 8] {}>()
        },
        else_branch = first () => (float[] y0, float[] key0, float[] value0, float[] made0) {
            y0 = Neg(x)  key0 = Identity(x)  value0 = Neg(x)  made0 = Tanh(x)
        }>
}""".replace("float[] ", "float[A, B, C, 8] ")


def test_a_cache_grows_in_place_inside_a_branch_while_another_stays_unchanged():
    model, tokens = parse(MERGED), floats(4, 1, 1, 1, 8)
    caches = {"key": "past_key", "value": "past_value"}
    state = dict.fromkeys([*caches.values(), "memory"], np.zeros((1, 1, 1, 8), np.float32))
    token, addresses = None, []
    with LoadedModel(compile_model(model)) as loaded:
        kept = KeptValues(loaded.inputs, loaded.outputs)
        for step, x in enumerate(tokens):
            inputs = {"later": np.array([step > 0]), "x": x}
            keep = caches | {"memory" if step else "made": "memory"}
            wanted = run_onnxruntime(model, inputs | state)
            call = kept.begin(None, token, keep, inputs if step else inputs | state, None)
            found = loaded.run(call.inputs, caches=call.caches).outputs
            token = kept.commit(call, found)
            state |= {past: wanted[name] for name, past in keep.items() if name in wanted}
            for name in ("y", "key", "value"):
                assert_close(found[name], wanted[name])
            addresses.append((found["key"].ctypes.data, call.inputs["memory"].ctypes.data))
    assert addresses[1] == addresses[2] == addresses[3]


@pytest.mark.parametrize("form", ["grouped", "concat"])
def test_several_devices_keep_caches_too(form):
    model = decoder(form)

    def twice(inputs):
        return {name: np.concatenate([x, x]) for name, x in inputs.items()}

    with Session("cpu:0,cpu:1", threads=1, cut="batch") as session:
        session.add_graph(1, model)
        step = session.run_graph(1, twice(first_inputs(model, [1, 2])), keep=KEEP)
        step = session.run_graph(1, twice(step_inputs(model, [3], 2)), keep=KEEP, kept=step.kept)
    wanted = run_onnxruntime(model, twice(first_inputs(model, [1, 2, 3])))
    assert_close(step["logits"], wanted["logits"][:, 2:])


def test_an_input_is_kept_as_it_was_sent():
    with Session("emulator") as session:
        session.add_graph(
            1, parse("add (float[N] x, float[N] b) => (float[N] y) { y = Add(x, b) }")
        )
        x, b = np.float32([1, 2]), np.float32([10, 20])
        step = session.run_graph(1, {"x": x, "b": b}, keep={"b": "b"})
        b[:] = 0
        step = session.run_graph(1, {"x": step["y"]}, keep={"b": "b", "y": "x"}, kept=step.kept)
        assert session.run_graph(1, {}, kept=step.kept)["y"].tolist() == [31, 62]
        with pytest.raises(GerundError, match="no output 'z'; it has 'y'"):
            session.run_graph(1, {"x": x, "b": b}, keep={"z": "b"})
