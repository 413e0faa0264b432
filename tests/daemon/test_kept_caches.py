"""Key/value caches that grow in place in a worker: their limit, their dumps and their overflows."""

import numpy as np
import onnx
import pytest

from gerund.format.recording import Recording
from tests.daemon.support import fails
from tests.debug.gectl_process import Watching
from tests.runtime.decoders import KEEP, SHARED, SIZE, decoder, first_inputs, step_inputs, words
from tests.runtime.support import run_onnxruntime

LIMIT = 200_000
CONFIG = f"[limits]\nmax_kept_bytes = {LIMIT}"
POSITION_BYTES = len(KEEP) * SHARED * SIZE * 4
ENTRY_BYTES = len(KEEP) * 1024


@pytest.fixture(scope="module", params=["grouped", "concat"])
def model(request, daemon, tmp_path_factory):
    model, path = decoder(request.param), tmp_path_factory.mktemp("decoder") / "decoder.onnx"
    embeddings = next(t for t in model.graph.initializer if t.name == "embeddings")
    table = onnx.numpy_helper.to_array(embeddings).copy()
    # The products of this word with itself overflow.
    table[49] *= 1e20
    embeddings.CopyFrom(onnx.numpy_helper.from_array(table, "embeddings"))
    onnx.save(model, path)
    with daemon.client() as client:
        client.load(path, name="decoder", device="cpu", threads=1)
    return model


def plain_words(count):
    return [word % 49 for word in words(count)]


def test_spare_capacity_counts_but_never_gets_a_call_refused(client, model):
    def kept_bytes():
        return client.inspect("decoder")["kept_bytes"]

    step = client.infer("decoder", first_inputs(model, [1]), keep=KEEP)
    assert kept_bytes() == 64 * POSITION_BYTES + ENTRY_BYTES
    most = (LIMIT - ENTRY_BYTES) // POSITION_BYTES
    tokens = [1, *plain_words(most - 1)]
    step = client.infer("decoder", step_inputs(model, tokens[1:-1], 1), keep=KEEP, kept=step.kept)
    assert kept_bytes() <= LIMIT
    with fails("resource_exhausted", "max_kept_bytes"):
        client.infer("decoder", step_inputs(model, [2, 3], most - 1), keep=KEEP, kept=step.kept)
    last = step_inputs(model, tokens[-1:], most - 1)
    step = client.infer("decoder", last, keep=KEEP, kept=step.kept)
    wanted = run_onnxruntime(model, first_inputs(model, tokens))["logits"][:, -1:]
    np.testing.assert_allclose(step["logits"], wanted, rtol=1e-4, atol=1e-4)
    client.release("decoder", step.kept)
    assert kept_bytes() == 0


def test_a_call_refused_after_it_appended_can_be_followed_by_another(daemon, client, model):
    step = client.infer("decoder", first_inputs(model, [1, 2]), keep=KEEP)
    with daemon.client() as other:
        room = LIMIT - client.inspect("decoder")["kept_bytes"] - ENTRY_BYTES
        other.infer("decoder", first_inputs(model, plain_words(room // POSITION_BYTES)), keep=KEEP)
        with fails("resource_exhausted", "max_kept_bytes"):
            inputs = step_inputs(model, [7] * 61, 2)
            keep = KEEP | {"logits": "input_ids"}
            client.infer("decoder", inputs, keep=keep, kept=step.kept)
    found = client.infer("decoder", step_inputs(model, [3], 2), kept=step.kept)
    wanted = run_onnxruntime(model, first_inputs(model, [1, 2, 3]))
    for name in KEEP:
        np.testing.assert_allclose(found[name], wanted[name], rtol=1e-4, atol=1e-4)


def test_dumps_show_the_past_and_the_present_at_their_lengths(client, model):
    tokens = plain_words(6)
    wanted = run_onnxruntime(model, first_inputs(model, tokens))
    step = client.infer("decoder", first_inputs(model, tokens[:5]), keep=KEEP)
    names = ["past_key_values.1.value", "present.1.value", "present.0.key"]
    with client.subscribe("decoder", tensors=names, data="tensor", lossless=True) as records:
        client.infer("decoder", step_inputs(model, tokens[5:], 5), keep=KEEP, kept=step.kept)
        dumped = {}
        for record in records:
            if record.kind == "step_end":
                break
            dumped[record.tensor_name] = record.array
    wanted[names[0]] = wanted[names[1]][:, :, :5]
    for name in names:
        np.testing.assert_allclose(dumped[name], wanted[name], rtol=1e-4, atol=1e-4)


def test_an_overflow_is_reported_with_the_past_that_replays_it(client, model):
    step = client.infer("decoder", first_inputs(model, [1, 2, 3]), keep=KEEP)
    inputs = step_inputs(model, [49], 3)
    step = client.infer("decoder", inputs, keep=KEEP, kept=step.kept)
    assert step.tripped
    group = next(g for g in client.overflows("decoder") if g.op_name == step.tripped[0])
    report = client.overflow_report(group.reports[-1].id)
    saved = {name: record.array for name, record in report.inputs.items()}
    wanted = run_onnxruntime(model, first_inputs(model, [1, 2, 3]))
    for present, past in KEEP.items():
        np.testing.assert_allclose(saved[past], wanted[present], rtol=1e-4, atol=1e-4)
    assert client.infer("decoder", saved).tripped == step.tripped


def test_a_recorded_step_holds_its_past_and_so_replays_alone(daemon, client, model, tmp_path):
    with Watching(daemon, "record", "decoder", "--out", tmp_path, "--count", 2) as recorder:
        step = client.infer("decoder", first_inputs(model, [1, 2, 3]), keep=KEEP)
        step = client.infer("decoder", step_inputs(model, [4], 3), keep=KEEP, kept=step.kept)
        client.release("decoder", step.kept)
        recorder.text()
    recorded = Recording(tmp_path)[1]
    for name, wanted in run_onnxruntime(model, dict(recorded.inputs)).items():
        np.testing.assert_allclose(recorded.outputs[name], wanted, rtol=1e-4, atol=1e-4)
    assert np.array_equal(recorded.outputs["logits"], step["logits"])
